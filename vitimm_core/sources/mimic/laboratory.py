"""Streams `hosp/labevents` and `hosp/microbiologyevents`, whose rows are joined to stays by patient and time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

from vitimm_core.sources.mimic.items import ItemDictionary
from vitimm_core.sources.mimic.timeline import join_by_patient
from vitimm_core.sources.readers.published_csv import compute_hours_since, read_table, stream_table
from vitimm_core.sources.readers.row_filters import filter_rows

_LAB_COLUMNS = {
    "subject_id": pl.Int64,
    "itemid": pl.Int32,
    "charttime": pl.Datetime,
    "storetime": pl.Datetime,
    "value": pl.String,
    "valuenum": pl.Float64,
    "valueuom": pl.String,
    "comments?": pl.String,
}
_SPECIMEN_COLUMNS = {
    "subject_id": pl.Int64,
    "micro_specimen_id": pl.Int64,
    "chartdate": pl.String,
    "charttime": pl.Datetime,
    "spec_type_desc": pl.String,
    "test_name": pl.String,
}
_MASKED_TEXT = "___"
# De-identification moved many results to the start of the comment: "<0.01.  CTROPNT > 0.10 ...", "NEG." or "2+*."
_COMMENT_RESULT = r"^([<>]=? ?\d*\.?\d+|[A-Za-z]+(?: [A-Za-z]+)?|[1-4]\+)[* ]?\.(?:\s|$)"
_CULTURE_TEST = r"(?i)culture|gram stain"
_SCREENING_SPECIMEN = r"(?i)screen|staph aureus swab|infection control|stem cell"


def read_lab_events(
    path: Path, items_path: Path | None, stays: pl.DataFrame, dropped: Counter[str]
) -> Iterator[pa.Table]:
    """Yield chunks of measurements. `items_path` is `hosp/d_labitems`, which names them."""
    items = ItemDictionary(_read_lab_names(items_path) if items_path else {})
    value = pl.col("value").replace([_MASKED_TEXT, ""], None)
    text = pl.when(pl.col("valuenum").is_null()).then(value.fill_null(pl.col("comments").str.extract(_COMMENT_RESULT)))
    conditions = {
        "labevents rows with no time or item": pl.col("charttime").is_not_null() & pl.col("itemid").is_not_null(),
        "labevents rows with no value": pl.col("valuenum").is_not_null() | pl.col("text").is_not_null(),
    }
    for chunk in stream_table(path, _LAB_COLUMNS):
        rows = filter_rows(chunk.with_columns(text=text).drop("value", "comments"), conditions, dropped)
        pairs, outside_count = join_by_patient(rows, stays, "charttime")
        dropped["labevents rows outside every stay's timeline"] += outside_count
        columns = {"known_hours": compute_hours_since("storetime"), "value": "valuenum", "unit": "valueuom"}
        yield items.add_names(pairs.select("stay_id", "itemid", "hours", "text", **columns))


def _read_lab_names(path: Path) -> dict[int, str | None]:
    """A test of another fluid than blood has the fluid in its name, because labels such as Glucose repeat."""
    items = read_table(path, {"itemid": pl.Int32, "label": pl.String, "fluid": pl.String})
    fluid = pl.col("fluid").str.to_lowercase()
    name = pl.when(fluid != "blood").then(pl.format("{} ({})", "label", fluid)).otherwise("label")
    return dict(items.select("itemid", name).iter_rows())


def read_cultures(path: Path, stays: pl.DataFrame, dropped: Counter[str]) -> pa.Table:
    """Return an event for each specimen that was taken for a culture, without the result, which comes days later."""
    rows = read_table(path, _SPECIMEN_COLUMNS)
    day_end = (
        pl.col("chartdate").str.head(10).str.to_datetime("%Y-%m-%d", time_unit="us", strict=False).dt.offset_by("1d")
    )
    is_culture = pl.col("test_name").str.contains(_CULTURE_TEST).any().over("micro_specimen_id")
    is_culture &= ~pl.col("spec_type_desc").str.contains(_SCREENING_SPECIMEN).fill_null(False)
    specimens = rows.with_columns(time=pl.coalesce("charttime", day_end), is_culture=is_culture).unique(
        "micro_specimen_id", keep="first", maintain_order=True
    )
    conditions = {
        "microbiology specimens with no time": pl.col("time").is_not_null(),
        "microbiology specimens for screening, serology or another test than a culture": pl.col("is_culture"),
    }
    pairs, outside_count = join_by_patient(filter_rows(specimens, conditions, dropped), stays, "time")
    dropped["microbiology specimens outside every stay's timeline"] += outside_count
    constants = {"kind": "procedure", "variable": "Culture", "code": "mimic/culture", "value": 1.0}
    columns = {name: pl.lit(value) for name, value in constants.items()}
    return pairs.select("stay_id", "hours", text="spec_type_desc", **columns).to_arrow()
