"""Compares the MIMIC-IV demo's raw tables with its MEDS, OMOP and FHIR releases, value by value.

    VITIMM_TEST_DATA=DIR python -m benchmarks.format_agreement [--details]

A record is a patient, a time within an ICU stay, a concept, a unit and a value. Each record that only one side has is
classified by looking up its MIMIC item in the release's own files, without ViTiMM's reader.
"""

import argparse
import gzip
from datetime import UTC
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl

from benchmarks.common import require_dataset_directory
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.sources.preparation import DataSpec, open_data

ROW_KEY = ["patient", "time", "item"]
RECORD_KEY = ["patient", "time", "concept", "concept_unit"]
RELATIVE_TOLERANCE = 1e-4  # MEDS stores float32
FHIR_TIME_ZONE = ZoneInfo("America/New_York")
PATIENT_COLUMNS = {"omop": "person_source_value", "fhir": "patient_identifier"}


def read_stays(dataset: PreparedDataset) -> pl.DataFrame:
    """Return each stay's row, MIMIC `patient`, `start` (UTC for FHIR), local interval, label and facts."""
    stays, source = dataset.stays, dataset.manifest.source
    end = stays["start"] + pd.to_timedelta(stays["end_hours"], "h")
    columns = {
        "stay": range(len(stays)),
        "patient": dataset.get_column(PATIENT_COLUMNS[source]) if source in PATIENT_COLUMNS else stays["subject_id"],
        "start": stays["start"].dt.tz_localize(None),
        "local_start": convert_to_local_time(stays["start"], source),
        "local_end": convert_to_local_time(end, source),
        **{name: dataset.get_column(name) for name in ("mortality", "age", "sex")},
    }
    return pl.from_pandas(pd.DataFrame(columns)).with_columns(pl.col("stay").cast(pl.Int32))


def convert_to_local_time(times: pd.Series, source: str) -> pd.Series:
    """Return naive clock times, to the second. FHIR's `times` are in UTC."""
    times = times.dt.tz_localize(None).dt.round("s").dt.as_unit("us")
    if source != "fhir":
        return times
    # pandas gives wrong offsets for some of MIMIC's shifted dates, which lie up to two centuries ahead.
    local_times = {
        time: time.to_pydatetime().replace(tzinfo=UTC).astimezone(FHIR_TIME_ZONE).replace(tzinfo=None)
        for time in times.drop_duplicates().dropna()
    }
    return times.map(local_times).dt.as_unit("us")


def read_events(dataset: PreparedDataset, stays: pl.DataFrame) -> pl.DataFrame:
    """Return the timed events with `patient`, local `time` and, where the code is MIMIC's, `item`."""
    events = pl.read_parquet(dataset.list_block_paths()).filter(pl.col("hours").is_finite())
    events = events.with_columns(pl.col(pl.Categorical).cast(pl.String)).join(stays, "stay")
    times = pd.Series(events["start"].to_numpy()) + pd.to_timedelta(events["hours"].to_numpy(), "h")
    local_times = convert_to_local_time(times, dataset.manifest.source)
    return events.select(
        "patient",
        "variable",
        pl.col("kind").fill_null("measurement"),
        pl.col("concept", "concept_unit").fill_null(""),
        "concept_value",
        time=pl.Series(local_times),
        end_time=pl.Series(local_times) + pl.duration(seconds=((pl.col("end_hours") - pl.col("hours")) * 3600).round()),
        item=pl.col("code").str.extract(r"mimic/(\d+)"),
    )


def read_meds_rows(directory: Path) -> pl.DataFrame:
    rows = pl.read_parquet(directory / "data/**/*.parquet", columns=["subject_id", "time", "code"])
    return rows.select(
        "time", patient=pl.col("subject_id").cast(pl.String), item=pl.col("code").str.extract(r"//(\d+)")
    )


def read_omop_rows(directory: Path) -> pl.DataFrame:
    persons, rows = (
        pl.read_csv(directory / f"1_omop_data_csv/{name}.csv", infer_schema=False) for name in ("person", "measurement")
    )
    return rows.join(persons, "person_id").select(
        patient="person_source_value",
        time=pl.col("measurement_datetime").str.to_datetime(),
        item="measurement_source_value",
    )


def read_fhir_rows(directory: Path) -> pl.DataFrame:
    def extract_fields(pattern: str, **fields: str) -> pl.DataFrame:
        texts = (gzip.decompress(path.read_bytes()) for path in directory.glob(f"fhir/{pattern}.ndjson.gz"))
        expressions = {name: pl.col("line").str.extract(regex) for name, regex in fields.items()}
        return pl.concat(pl.read_lines(text, name="line").select(**expressions) for text in texts)

    patients = extract_fields("MimicPatient", id=r'"id": "(.+?)"', patient=r'"value": "(\d+)"')
    rows = extract_fields(
        "Mimic[OMP][ber][sdo]*",  # observations, medications and procedures
        id=r'"Patient/(.+?)"',
        time=r'"(?:effectiveDateTime|start)": "(.{19})',
        item=r'"code": "(\d{5,6})"',
    )
    return rows.join(patients, "id").select("patient", "item", pl.col("time").str.to_datetime(strict=False))


def select_records(events: pl.DataFrame, intervals: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct values of concepts within `intervals`. Drugs without an amount are orders, and have none."""
    records = events.filter(pl.col("concept") != "", pl.col("concept_value").is_not_null()).join(intervals, "patient")
    records = records.filter(pl.col("time").is_between("first_time", "last_time", closed="none"))
    return records.unique([*RECORD_KEY, "item", "concept_value"]).drop("first_time", "last_time").with_row_index()


def classify_records(records: pl.DataFrame, other_records: pl.DataFrame, other_rows: pl.DataFrame) -> pl.DataFrame:
    """Add `result`. `other_rows` has the `ROW_KEY` of every row that the other side holds."""
    is_close = pl.col("concept_value").is_close(pl.col("concept_value_right"), rel_tol=RELATIVE_TOLERANCE)

    def find_equal_records(time: pl.Expr, other_time: pl.Expr) -> pl.DataFrame:
        shifted_records = other_records.with_columns(time=other_time)
        return records.with_columns(time=time).join(shifted_records, RECORD_KEY).filter(is_close)

    time, end_time = pl.col("time"), pl.col("end_time")
    # A clock skips 02:00 to 03:00 on the second Sunday of March.
    is_skipped = (
        (time.dt.month() == 3) & time.dt.day().is_between(8, 14) & (time.dt.weekday() == 7) & (time.dt.hour() == 2)
    )
    valid_time = pl.when(is_skipped).then(time.dt.offset_by("1h")).otherwise(time)
    is_same_item = (pl.col("item") == pl.col("item_right")).fill_null(True)
    masks = {
        "equal": find_equal_records(time, time),
        "equal, at the interval's end": pl.concat(
            [find_equal_records(time, end_time), find_equal_records(end_time, time)]
        ),
        "equal, after a clock change": find_equal_records(valid_time, valid_time),
        "no such row": records.join(other_rows, ROW_KEY, "anti").filter(pl.col("item").is_not_null()),
        "another value": records.join(other_records, RECORD_KEY).filter(is_same_item),
    }
    results = (
        pl.when(pl.col("index").is_in(rows["index"].to_list())).then(pl.lit(name)) for name, rows in masks.items()
    )
    return records.with_columns(result=pl.coalesce(*results, pl.lit("not read as this concept")))


def compare_stays(raw_stays: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Print how the stays agree, and return the intervals that both sides cover."""
    pairs = raw_stays.join(stays, "patient").with_columns(
        first_time=pl.max_horizontal("local_start", "local_start_right"),
        last_time=pl.min_horizontal("local_end", "local_end_right"),
    )
    pairs = pairs.filter(pl.col("first_time") < pl.col("last_time"))
    counts = {
        name: pairs.filter(pl.col(name).eq_missing(pl.col(f"{name}_right")))["stay"].n_unique()
        for name in ("local_start", "local_end", "mortality", "age", "sex")
    }
    print(
        f"{len(stays)} stays; {pairs['stay'].n_unique()} of the {len(raw_stays)} raw stays overlap one. Equal: {counts}"
    )
    return pairs.select("patient", "first_time", "last_time")


def print_results(title: str, records: pl.DataFrame, detail_count: int) -> None:
    print(f"  {title}: {len(records):,} records")
    for (result,), rows in sorted(records.partition_by("result", as_dict=True).items(), key=lambda item: item[0]):
        print(f"    {len(rows):>8,}  {result}")
        counts = rows.group_by("kind", "concept", "item", "variable").len().sort("len", "concept", descending=True)
        for row in counts.head(0 if str(result).startswith("equal") else detail_count).rows():
            print(f"{row[-1]:>20,}  {' / '.join(str(cell) for cell in row[:-1] if cell)}")


def compare_formats(detail_count: int) -> dict[str, Any]:
    """Print the comparison, and return each format's classified records: the raw tables' and its own."""
    raw_dataset = open_data(DataSpec(require_dataset_directory("mimic-iv-demo")))
    raw_stays = read_stays(raw_dataset)
    raw_events, results = read_events(raw_dataset, raw_stays), {}
    for name, read_rows in {"meds": read_meds_rows, "omop": read_omop_rows, "fhir": read_fhir_rows}.items():
        directory = require_dataset_directory(f"mimic-iv-demo-{name}")
        dataset = open_data(DataSpec(directory))
        print(f"\n{name}: ", end="")
        stays = read_stays(dataset)
        intervals = compare_stays(raw_stays, stays)
        raw_records, records = (
            select_records(events, intervals) for events in (raw_events, read_events(dataset, stays))
        )
        results[name] = (
            classify_records(raw_records, records, read_rows(directory)),
            classify_records(records, raw_records, raw_events.select(ROW_KEY)),
        )
        for title, classified_records in zip(("raw tables", name), results[name], strict=True):
            print_results(title, classified_records, detail_count)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", action="store_true", help="list the 25 most frequent items of each difference")
    compare_formats(25 if parser.parse_args().details else 0)
