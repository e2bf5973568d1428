"""Writes synthetic exports in eICU, OMOP and FHIR format, with 1,000 rows for each stay of three days."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from isal import igzip

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_ROWS_PER_STAY, _STAY_MINUTES, _VARIABLE_COUNT = 1000, 4320, 100
_CHUNK_ROW_COUNT = 500_000
_START, _END = pl.col("start"), pl.col("start") + timedelta(minutes=_STAY_MINUTES)
_NAME, _CONCEPT_ID = pl.format("Measurement {}", "variable"), pl.col("variable") + 2_000_000_000
# The share of the rows of vitalPeriodic that have each column is roughly that of eICU's demo.
_FILL_RATES = {"temperature": 0.07, "sao2": 0.88, "heartrate": 0.99, "respiration": 0.85, "cvp": 0.12, "etco2": 0.04}
_FILL_RATES |= dict.fromkeys(("systemicsystolic", "systemicdiastolic", "systemicmean"), 0.14)
_FILL_RATES |= dict.fromkeys(("pasystolic", "padiastolic", "pamean"), 0.02)
_FILL_RATES |= dict.fromkeys(("st1", "st2", "st3"), 0.4) | {"icp": 0.01}


def write_csv_chunks(path: Path, chunks: Iterable[pl.DataFrame]) -> None:
    with igzip.open(path, "wb", compresslevel=1) as file:
        for index, chunk in enumerate(chunks):
            file.write(chunk.write_csv(include_header=index == 0, datetime_format=TIME_FORMAT).encode())


def write_eicu(directory: Path, row_count: int) -> None:
    """Write `vitalPeriodic`, eICU's largest table, with all its columns."""
    stays, rng = _generate_stays(row_count), np.random.default_rng(0)
    constants = {"age": 60, "hospitalid": 1, "gender": pl.lit("Male")}
    for prefix in ("hospital", "unit"):
        constants |= {f"{prefix}dischargeoffset": _STAY_MINUTES, f"{prefix}dischargestatus": pl.lit("Alive")}
    stays.select(patientunitstayid="stay", uniquepid="stay", **constants).write_csv(directory / "patient.csv")

    def build_chunk(rows: pl.DataFrame) -> pl.DataFrame:
        values = {
            name: pl.when(pl.Series(rng.random(len(rows)) < rate)).then(pl.Series(rng.integers(30, 100, len(rows))))
            for name, rate in _FILL_RATES.items()
        }
        return rows.select(vitalperiodicid="id", patientunitstayid="stay", observationoffset="minutes", **values)

    write_csv_chunks(directory / "vitalPeriodic.csv.gz", map(build_chunk, _iter_rows(stays, row_count)))


def write_omop(directory: Path, row_count: int) -> None:
    """Write `measurement` with the columns of CDM 5.3."""
    stays = _generate_stays(row_count)
    stays.select(person_id="stay", gender_concept_id=8507, year_of_birth=1960).write_csv(directory / "person.csv")
    times = {"visit_start_datetime": _START, "visit_end_datetime": _END}
    visits = stays.select(visit_occurrence_id="stay", person_id="stay", visit_concept_id=32037, **times)
    visits.write_csv(directory / "visit_occurrence.csv", datetime_format=TIME_FORMAT)
    concepts = pl.DataFrame({"variable": range(_VARIABLE_COUNT)}).select(
        concept_id=_CONCEPT_ID, concept_name=_NAME, vocabulary_id=pl.lit("Local"), concept_code="variable"
    )
    concepts.write_csv(directory / "concept.csv")
    columns = {
        **{"measurement_id": "id", "person_id": "stay", "measurement_concept_id": _CONCEPT_ID},
        **{"measurement_date": pl.col("time").dt.date(), "measurement_datetime": "time", "measurement_time": None},
        **{"measurement_type_concept_id": 32817, "operator_concept_id": None, "value_as_number": "value"},
        **{"value_as_concept_id": None, "unit_concept_id": 8840, "range_low": None, "range_high": None},
        **{"provider_id": None, "visit_occurrence_id": "stay", "visit_detail_id": None},
        **{"measurement_source_value": "variable", "measurement_source_concept_id": 0},
        **{"unit_source_value": pl.lit("mg/dL"), "value_source_value": "value"},
    }
    write_csv_chunks(
        directory / "measurement.csv.gz", (rows.select(**columns) for rows in _iter_rows(stays, row_count))
    )


def write_fhir(directory: Path, row_count: int) -> None:
    """Write a bulk export of encounters and observations."""
    stays, time_format = _generate_stays(row_count), "%FT%TZ"
    with (directory / "Encounter.ndjson").open("w") as encounter_file:
        for stay, start, end in stays.select("stay", _START, end=_END).iter_rows():
            encounter = {"resourceType": "Encounter", "id": str(stay), "class": {"code": "IMP"}}
            encounter |= {"type": [{"text": "ICU"}], "subject": {"reference": f"Patient/{stay}"}}
            period = {"start": f"{start:{time_format}}", "end": f"{end:{time_format}}"}
            print(json.dumps(encounter | {"period": period}), file=encounter_file)
    coding = pl.struct(system=pl.lit("http://example.org/items"), code=pl.col("variable").cast(str), display=_NAME)
    columns = {
        "resourceType": pl.lit("Observation"),
        "id": pl.col("id").cast(str),
        "status": pl.lit("final"),
        "subject": pl.struct(reference=pl.format("Patient/{}", "stay")),
        "code": pl.struct(coding=pl.concat_list(coding)),
        "effectiveDateTime": pl.col("time").dt.strftime(time_format),
        "issued": (pl.col("time") + timedelta(minutes=30)).dt.strftime(time_format),
        "valueQuantity": pl.struct("value", unit=pl.lit("mg/dL")),
    }
    with igzip.open(directory / "Observation.ndjson.gz", "wb", compresslevel=1) as file:
        file.writelines(rows.select(**columns).write_ndjson().encode() for rows in _iter_rows(stays, row_count))


def _generate_stays(row_count: int) -> pl.DataFrame:
    """Return each `stay` and its `start`, within ten years."""
    minutes = np.random.default_rng(0).integers(0, 3650 * 1440, -(-row_count // _ROWS_PER_STAY))
    stays = pl.DataFrame({"stay": 1_000_000 + np.arange(len(minutes)), "minutes": minutes})
    return stays.select("stay", start=datetime(2014, 1, 1) + pl.duration(minutes="minutes"))


def _iter_rows(stays: pl.DataFrame, row_count: int) -> Iterator[pl.DataFrame]:
    """Yield measurements in the order of `stays`, at random times."""
    rng = np.random.default_rng(1)
    for offset in range(0, row_count, _CHUNK_ROW_COUNT):
        ids = np.arange(offset, min(offset + _CHUNK_ROW_COUNT, row_count))
        limits = {"minutes": _STAY_MINUTES, "variable": _VARIABLE_COUNT, "value": 2000}
        columns = {name: rng.integers(0, limit, len(ids)) for name, limit in limits.items()}
        rows = stays[ids // _ROWS_PER_STAY].with_columns(id=ids, **columns)
        yield rows.with_columns(time=_START + pl.duration(minutes="minutes"), value=(pl.col("value") / 10).round(1))
