"""Writes a synthetic MIMIC-IV directory.

It has the full release's proportions: about 4,600 chart rows per stay, stays with a median of two days, values charted
in bursts, and three rows in five holding text.
"""

from pathlib import Path

import numpy as np
import polars as pl
from isal import igzip

_ROWS_PER_HOUR, _BURST_SIZE, _ITEM_COUNT = 56, 8, 1_500
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_TEXT_VALUES = ["Intact", "SR (Sinus Rhythm)", "None", "Obeys Commands", "Clear", "Warm, dry", "Not applicable", "Yes"]


def write_mimic(mimic_directory: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    (mimic_directory / "hosp").mkdir()
    (mimic_directory / "icu").mkdir()
    stays = _generate_stays(row_count, rng)
    for name, table in _generate_small_tables(stays, rng).items():
        (mimic_directory / f"{name}.csv.gz").write_bytes(
            igzip.compress(table.write_csv(datetime_format=_TIME_FORMAT).encode())
        )
    with igzip.open(mimic_directory / "icu/chartevents.csv.gz", "wb", compresslevel=3) as file:
        for index, stay_batch in enumerate(stays.iter_slices(200)):
            chartevents = _generate_chartevents(stay_batch, rng).head(row_count)
            file.write(chartevents.write_csv(include_header=not index, datetime_format=_TIME_FORMAT).encode())
            row_count -= len(chartevents)


def _generate_stays(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    hours = np.clip(rng.lognormal(np.log(47), 1.05, row_count // 1000 + 10), 2, 2400)
    bursts = np.ceil(hours * _ROWS_PER_HOUR / _BURST_SIZE).astype(int)
    indices = np.arange(np.searchsorted(bursts.cumsum() * _BURST_SIZE, row_count) + 1)
    intime = np.datetime64("2110-01-01", "ms") + rng.integers(2_500_000_000, size=len(indices)) * 1000
    return pl.DataFrame(
        {
            "subject_id": 10_000_000 + indices,
            "hadm_id": 20_000_000 + rng.permutation(indices),
            "stay_id": 30_000_000 + rng.permutation(indices),
            "intime": intime,
            "outtime": intime + (hours[indices] * 3600).astype(int) * 1000,
            "bursts": bursts[indices],
        }
    )


def _sample_event_times(stays: pl.DataFrame, counts: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
    """Return `counts[i]` rows for stay `i`, each with a random `time` in the stay, truncated to the minute."""
    rows = stays[np.repeat(np.arange(len(stays)), counts)]
    offset = (pl.col("outtime") - pl.col("intime")) * pl.Series(rng.random(len(rows)))
    return rows.select("subject_id", "hadm_id", "stay_id", time=(pl.col("intime") + offset).dt.truncate("1m"))


def _generate_chartevents(stays: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    bursts = _sample_event_times(stays, stays["bursts"].to_numpy(), rng)
    bursts = bursts.select(
        pl.exclude("time"),
        caregiver_id=rng.integers(1, 99_999, len(bursts)),
        charttime="time",
        storetime=pl.col("time") + pl.duration(minutes=pl.lit(rng.geometric(1 / 30, len(bursts)))),
    )
    rows = bursts[np.repeat(np.arange(len(bursts)), _BURST_SIZE)]
    item_indices = (_ITEM_COUNT * rng.random(len(rows)) ** 4).astype(int)
    is_numeric = pl.Series(item_indices % 5 < 2)
    value = pl.when(is_numeric).then(pl.Series((rng.normal(1, 0.15, len(rows)) * (item_indices % 120 + 4)).astype(int)))
    text = pl.Series(_TEXT_VALUES).gather((item_indices + rng.geometric(0.7, len(rows))) % len(_TEXT_VALUES))
    return rows.with_columns(
        itemid=220_000 + item_indices,
        value=pl.coalesce(value.cast(pl.String), text),
        valuenum=value,
        valueuom=pl.when(is_numeric).then(pl.Series(["bpm", "mmHg", "%", "mEq/L"]).gather(item_indices % 4)),
        warning=0,
    )


def _generate_small_tables(stays: pl.DataFrame, rng: np.random.Generator) -> dict[str, pl.DataFrame]:
    doses = _sample_event_times(stays, stays["bursts"].to_numpy() // 5, rng)
    diagnoses = _sample_event_times(stays, np.full(len(stays), 20), rng)
    codes = pl.DataFrame({"icd_code": [f"{code:04}" for code in range(10_000)], "icd_version": 9})
    items = pl.DataFrame({"itemid": 220_000 + np.arange(4_000), "category": "Medications"})
    care_unit = pl.lit("MICU")
    return {
        "icu/icustays": stays.drop("bursts").with_columns(first_careunit=care_unit, last_careunit=care_unit),
        "icu/d_items": items.with_columns(label=pl.format("Charted item {}", "itemid")),
        "icu/inputevents": doses.rename({"time": "starttime"}).with_columns(
            endtime=pl.col("starttime") + pl.duration(hours=2),
            itemid=223_000 + rng.integers(300, size=len(doses)),
            amount=rng.lognormal(3, 1, len(doses)),
            amountuom=pl.lit("mg"),
            patientweight=80,
            statusdescription=pl.lit("FinishedRunning"),
        ),
        "hosp/patients": stays.select(
            "subject_id", gender=pl.lit("F"), anchor_age=60, anchor_year=pl.col("intime").dt.year()
        ),
        "hosp/admissions": stays.select(
            "subject_id",
            "hadm_id",
            admittime="intime",
            dischtime="outtime",
            deathtime=None,
            insurance=pl.lit("Other"),
            race=pl.lit("WHITE"),
            hospital_expire_flag=0,
        ),
        "hosp/diagnoses_icd": diagnoses.select("subject_id", "hadm_id").hstack(
            codes[rng.integers(9_000, size=len(diagnoses))]
        ),
        "hosp/d_icd_diagnoses": codes.with_columns(long_title=pl.format("Diagnosis {}", "icd_code")),
    }
