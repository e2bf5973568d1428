"""Streams the event tables of MIMIC-IV's `icu` module, whose rows have a `stay_id`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.sources.mimic.items import PLACEHOLDER_VALUE, ItemDictionary
from vitimm_core.sources.mimic.layout import require_table
from vitimm_core.sources.mimic.timeline import HISTORY_HOURS
from vitimm_core.sources.readers.published_csv import (
    STRIP_STRINGS,
    ColumnTypes,
    compute_hours_since,
    read_table,
    stream_table,
)
from vitimm_core.sources.readers.row_filters import filter_rows

_DRUG_CATEGORIES = ["Medications", "Antibiotics"]
_WEIGHT_ITEM_IDS = [226512, 224639]
_WEIGHT_RANGE_KG = (20, 400)
_HAS_TIME_AND_ITEM = pl.col("hours").is_not_null() & pl.col("itemid").is_not_null()
_BEFORE_TIMELINE = f"from over {HISTORY_HOURS // 24} days before the stay"
_POINT_COLUMNS = {"stay_id": pl.Int64, "charttime": pl.Datetime, "storetime": pl.Datetime, "itemid": pl.Int32}
_CHART_COLUMNS = _POINT_COLUMNS | {"value": pl.String, "valuenum": pl.Float64, "valueuom": pl.String}
_OUTPUT_COLUMNS = _POINT_COLUMNS | {"value": pl.Float64, "valueuom": pl.String}
_INTERVAL_COLUMNS = {
    "stay_id": pl.Int64,
    "starttime": pl.Datetime,
    "endtime": pl.Datetime,
    "itemid": pl.Int32,
    "statusdescription": pl.String,
}
_INPUT_COLUMNS = _INTERVAL_COLUMNS | {
    "amount": pl.Float64,
    "amountuom": pl.String,
    "patientweight": pl.Float64,
    "rate?": pl.Float64,
    "rateuom?": pl.String,
}


class EventReader:
    """Reads the events of `stays`, and counts the rows that it discards in `dropped`."""

    def __init__(self, root: Path, stays: pl.DataFrame, dropped: Counter[str]) -> None:
        columns = {"itemid": pl.Int32, "label": pl.String, "category": pl.String}
        items = read_table(require_table(root, "icu/d_items"), columns)
        self.items = ItemDictionary(dict(items.select("itemid", "label").iter_rows()))
        self.drug_item_ids = items.filter(pl.col("category").is_in(_DRUG_CATEGORIES))["itemid"].to_list()
        self.stay_starts = stays.select("stay_id", "intime")
        self.dropped = dropped
        self._first_hours: list[pl.DataFrame] = []

    def read_chartevents(self, path: Path) -> Iterator[pa.Table]:
        """Yield chunks of measurements, and of the fact `weight`."""
        value, hours, known_hours = pl.col("valuenum"), pl.col("hours"), compute_hours_since("storetime")
        conditions = {
            "chartevents rows with no time, item or known stay_id": _HAS_TIME_AND_ITEM,
            f"chartevents rows {_BEFORE_TIMELINE}": hours >= -HISTORY_HOURS,
            "chartevents values of 999999 (a placeholder)": value.ne_missing(PLACEHOLDER_VALUE),
            "chartevents rows with no value": value.is_not_null() | (pl.col("value").str.len_bytes() > 0),
        }
        # The admission weight is often charted in the hours before ICU admission.
        is_weight = pl.any_horizontal(pl.col("itemid") == item for item in _WEIGHT_ITEM_IDS) & (hours >= -24)
        visible_hours = pl.when(hours >= 0).then(pl.max_horizontal("hours", "known_hours"))
        for chunk in prefetch_chunks(stream_table(path, _CHART_COLUMNS), 4):
            rows = self._add_hours(chunk, "charttime")
            weights = rows.filter(is_weight).select("stay_id", "hours", value=value, known_hours=known_hours)
            yield self._build_weight_facts(weights)
            events = filter_rows(rows, conditions, self.dropped).select(
                "stay_id",
                "itemid",
                "hours",
                known_hours=known_hours,
                value=value,
                unit="valueuom",
                text=pl.when(value.is_null()).then("value"),
            )
            self._first_hours.append(events.select("stay_id", visible_hours).group_by("stay_id").min())
            yield self.items.add_names(events)

    def get_first_measurement_hours(self) -> np.ndarray:
        """Return `Tables.stays["first_measurement_hours"]`, once `read_chartevents` is exhausted."""
        first_hours = pl.concat(self._first_hours).group_by("stay_id").min()
        stays = self.stay_starts.join(first_hours, on="stay_id", how="left", maintain_order="left")
        return stays["hours"].fill_null(np.inf).to_numpy()

    def read_outputevents(self, path: Path) -> Iterator[pa.Table]:
        """Yield chunks of measurements: the volumes of urine and of drains."""
        conditions = {
            "outputevents rows with no time, item or known stay_id": _HAS_TIME_AND_ITEM,
            f"outputevents rows {_BEFORE_TIMELINE}": pl.col("hours") >= -HISTORY_HOURS,
            "outputevents rows with no value, or 999999": pl.col("value") != PLACEHOLDER_VALUE,
        }
        for chunk in stream_table(path, _OUTPUT_COLUMNS):
            rows = filter_rows(self._add_hours(chunk, "charttime"), conditions, self.dropped)
            columns = {"known_hours": compute_hours_since("storetime"), "unit": "valueuom"}
            yield self.items.add_names(rows.select("stay_id", "itemid", "hours", "value", **columns))

    def read_inputevents(self, path: Path) -> Iterator[pa.Table]:
        """Yield chunks of amounts, of the drugs' rates, and of the fact `weight`."""
        hours, is_drug = pl.col("hours"), pl.col("itemid").is_in(self.drug_item_ids)
        kind = pl.when(is_drug).then(pl.lit("medication")).otherwise(pl.lit("input"))
        has_amount = pl.col("amount").is_between(0, np.inf, closed="none")
        columns = ("stay_id", "itemid", "hours", "end_hours")
        for rows in self._iter_intervals(path, "inputevents", _INPUT_COLUMNS):
            rows = filter_rows(rows, {"inputevents rows with no amount": has_amount}, self.dropped)
            rows_in_stay = rows.filter((hours >= 0) | (pl.col("end_hours") > 0))
            weights = rows_in_stay.group_by("stay_id", value="patientweight", maintain_order=True).agg(hours.min())
            yield self._build_weight_facts(weights)
            yield self.items.add_names(rows.select(*columns, kind=kind, value="amount", unit="amountuom"))
            rates = rows.filter(is_drug, pl.col("rate").is_finite(), pl.col("rateuom").is_not_null())
            yield self.items.add_names(rates.select(*columns, kind=pl.lit("rate"), value="rate", unit="rateuom"))

    def read_procedureevents(self, path: Path) -> Iterator[pa.Table]:
        """Yield chunks of procedures. They have no value: the table's is the duration, which reveals the end."""
        for rows in self._iter_intervals(path, "procedureevents", _INTERVAL_COLUMNS):
            yield self.items.add_names(rows.select("stay_id", "itemid", "hours", "end_hours", kind=pl.lit("procedure")))

    def _iter_intervals(self, path: Path, table_name: str, columns: ColumnTypes) -> Iterator[pl.DataFrame]:
        """Yield chunks of the valid rows of a table with `_INTERVAL_COLUMNS`, with their `hours` and `end_hours`."""
        end_hours = pl.col("end_hours")
        conditions = {
            f"{table_name} rows with no time, item or known stay_id": _HAS_TIME_AND_ITEM & end_hours.is_not_null(),
            f"{table_name} rows {_BEFORE_TIMELINE}": end_hours >= -HISTORY_HOURS,
            f"{table_name} rows that were cancelled": pl.col("statusdescription").ne_missing("Rewritten"),
            f"{table_name} rows that end before they start": end_hours >= pl.col("hours"),
        }
        for chunk in stream_table(path, columns):
            rows = self._add_hours(chunk.with_columns(STRIP_STRINGS), "starttime")
            yield filter_rows(rows.with_columns(end_hours=compute_hours_since("endtime")), conditions, self.dropped)

    def _add_hours(self, rows: pl.DataFrame, time_column: str) -> pl.DataFrame:
        """Add the columns `intime` and `hours`, the time from `intime` to `time_column`.

        A stay's rows are mostly contiguous, so `intime` is looked up once per run-length-encoded run of `stay_id`.
        """
        runs = rows["stay_id"].rle().struct.unnest()
        starts = runs.join(self.stay_starts, left_on="value", right_on="stay_id", how="left", maintain_order="left")
        intime = starts["intime"].to_numpy().repeat(runs["len"])
        hours = (rows[time_column].to_numpy() - intime) / np.timedelta64(1, "h")
        return rows.hstack([pl.Series("intime", intime), pl.Series("hours", hours, nan_to_null=True)])

    def _build_weight_facts(self, rows: pl.DataFrame) -> pa.Table:
        plausible_rows = rows.filter(pl.col("value").is_between(*_WEIGHT_RANGE_KG))
        self.dropped["implausible values of the fact 'weight'"] += rows["value"].count() - len(plausible_rows)
        return plausible_rows.with_columns(kind=pl.lit("fact"), variable=pl.lit("weight"), unit=pl.lit("kg")).to_arrow()
