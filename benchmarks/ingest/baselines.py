"""The scripts that a competent user would write: `python baselines.py FORMAT RAW_DIRECTORY OUTPUT_DIRECTORY`.

Each reads only the columns that it needs, in chunks, and writes each chunk's events as Parquet, with their stay, name,
hours, value and unit. It knows the formats in advance, validates nothing, maps no concepts and does not group by stay.
"""

import gzip
import json
import sys
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

_CHUNK_ROW_COUNT = 1_000_000
_HOUR = pd.Timedelta(hours=1)
_HISTORY_HOURS = 168


def iter_csv_chunks(path: Path, dtypes: dict[str, Any]) -> Iterator[pd.DataFrame]:
    return pd.read_csv(
        path, usecols=list(dtypes), dtype=dtypes, keep_default_na=False, na_values=[""], chunksize=_CHUNK_ROW_COUNT
    )


def compute_hours(times: pd.Series, starts: pd.Series) -> pd.Series:
    return (pd.to_datetime(times, format="ISO8601") - starts) / _HOUR


def iter_mimic_events(directory: Path) -> Iterator[pd.DataFrame]:
    intime = pd.read_csv(directory / "icu/icustays.csv.gz", index_col="stay_id", parse_dates=["intime"])["intime"]
    labels = pd.read_csv(directory / "icu/d_items.csv.gz", index_col="itemid", dtype={"label": "category"})["label"]
    keys = {"stay_id": "int32", "itemid": "int32"}
    dtypes = {"charttime": object, "storetime": object, "value": "category", "valuenum": float, "valueuom": "category"}
    for rows in iter_csv_chunks(directory / "icu/chartevents.csv.gz", keys | dtypes):
        starts = rows["stay_id"].map(intime)
        rows["hours"] = compute_hours(rows.pop("charttime"), starts)
        rows["known_hours"] = compute_hours(rows.pop("storetime"), starts)
        rows = rows[(rows["hours"] >= -_HISTORY_HOURS) & rows["value"].notna() & (rows["valuenum"] != 999_999)]
        yield rows.assign(variable=rows["itemid"].map(labels), value=rows["value"].where(rows["valuenum"].isna()))
    dtypes = {"starttime": object, "endtime": object, "amount": float}
    dtypes |= {"amountuom": "category", "statusdescription": "category"}
    for rows in iter_csv_chunks(directory / "icu/inputevents.csv.gz", keys | dtypes):
        starts = rows["stay_id"].map(intime)
        rows["hours"], rows["end_hours"] = (compute_hours(rows.pop(key), starts) for key in ("starttime", "endtime"))
        rows = rows[(rows.pop("statusdescription") != "Rewritten") & (rows["amount"] > 0)]
        yield rows.assign(variable=rows["itemid"].map(labels))


def iter_table_events(directory: Path) -> Iterator[pd.DataFrame]:
    starts = pd.read_csv(directory / "stays.csv", index_col="stay_id", parse_dates=["start"])["start"]
    if (path := next(directory.glob("events.*"))).suffix == ".parquet":
        chunks = (batch.to_pandas() for batch in pq.ParquetFile(path).iter_batches(_CHUNK_ROW_COUNT))
    else:
        chunks = pd.read_csv(path, chunksize=_CHUNK_ROW_COUNT, low_memory=False)
    for rows in chunks:
        rows["hours"] = compute_hours(rows.pop("time"), rows["stay_id"].map(starts))
        events = rows if "variable" in rows else rows.melt(["stay_id", "hours"]).dropna()
        numbers = pd.to_numeric(events["value"], errors="coerce")
        yield events.assign(value=numbers, text=events["value"].where(numbers.isna()))


def iter_eicu_events(directory: Path) -> Iterator[pd.DataFrame]:
    stay_ids = pd.read_csv(directory / "patient.csv")["patientunitstayid"]
    names = pd.read_csv(path := directory / "vitalPeriodic.csv.gz", nrows=0).columns[3:]
    dtypes = {"patientunitstayid": "int32", "observationoffset": "int32"} | dict.fromkeys(names, float)
    for rows in iter_csv_chunks(path, dtypes):
        rows = rows[rows["patientunitstayid"].isin(stay_ids)]
        rows["hours"] = rows.pop("observationoffset") / 60
        yield rows.melt(["patientunitstayid", "hours"]).dropna()


def iter_omop_events(directory: Path) -> Iterator[pd.DataFrame]:
    visits = pd.read_csv(directory / "visit_occurrence.csv", parse_dates=["visit_start_datetime", "visit_end_datetime"])
    visits = visits[["person_id", "visit_occurrence_id", "visit_start_datetime", "visit_end_datetime"]]
    names = pd.read_csv(directory / "concept.csv", index_col="concept_id")["concept_name"].astype("category")
    dtypes = {"person_id": "int64", "measurement_concept_id": "int32", "measurement_datetime": object}
    dtypes |= {"value_as_number": "float64", "value_source_value": "category", "unit_source_value": "category"}
    for rows in iter_csv_chunks(directory / "measurement.csv.gz", dtypes):
        rows["time"] = pd.to_datetime(rows.pop("measurement_datetime"), format="ISO8601")
        rows = select_rows_in_stays(rows.merge(visits), "visit_start_datetime", "visit_end_datetime")
        yield rows.assign(variable=rows["measurement_concept_id"].map(names))


def iter_fhir_events(directory: Path) -> Iterator[pd.DataFrame]:
    encounters = map(json.loads, (directory / "Encounter.ndjson").read_text().splitlines())
    records = [(item["id"], item["subject"]["reference"], *item["period"].values()) for item in encounters]
    stays = pd.DataFrame(records, columns=["stay_id", "subject", "start", "end"])
    stays = stays.assign(**{name: pd.to_datetime(stays[name], format="ISO8601") for name in ("start", "end")})
    with gzip.open(directory / "Observation.ndjson.gz", "rt") as file:
        for lines in batched(file, _CHUNK_ROW_COUNT // 10, strict=False):
            records = [
                (
                    item["subject"]["reference"],
                    item["code"]["coding"][0]["code"],
                    item["code"]["coding"][0]["display"],
                    item["effectiveDateTime"],
                    item["issued"],
                    item["valueQuantity"]["value"],
                    item["valueQuantity"]["unit"],
                )
                for item in map(json.loads, lines)
                if item["status"] not in ("entered-in-error", "cancelled")
            ]
            rows = pd.DataFrame(records, columns=["subject", "code", "variable", "time", "issued", "value", "unit"])
            rows = rows.assign(time=pd.to_datetime(rows["time"], format="ISO8601")).merge(stays)
            rows["known_hours"] = compute_hours(rows.pop("issued"), rows["start"])
            yield select_rows_in_stays(rows, "start", "end")


def select_rows_in_stays(rows: pd.DataFrame, start_column: str, end_column: str) -> pd.DataFrame:
    """Return the `rows` whose `time` is in the timeline of the stay that they are joined to, with their `hours`."""
    times = rows.pop("time")
    rows["hours"] = (times - rows.pop(start_column)) / _HOUR
    is_inside = (rows["hours"] >= -_HISTORY_HOURS) & (times <= rows.pop(end_column))
    return rows[is_inside]


def main(format_name: str, raw_directory: str, output_directory: str) -> None:
    readers = {"mimic": iter_mimic_events, "tables": iter_table_events, "eicu": iter_eicu_events}
    readers |= {"omop": iter_omop_events, "fhir": iter_fhir_events}
    Path(output_directory).mkdir()
    for index, events in enumerate(readers[format_name](Path(raw_directory))):
        events.to_parquet(Path(output_directory, f"{index}.parquet"), index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
