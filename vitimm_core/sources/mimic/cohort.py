"""Reads the ICU stays with their facts and mortality labels, and applies the benchmark's cohort rules."""

from collections import Counter
from pathlib import Path

import pandas as pd
import polars as pl

from vitimm_core.errors import BadFile
from vitimm_core.sources.mimic.layout import require_table
from vitimm_core.sources.readers.published_csv import USE_PUBLISHED_FILE, ColumnTypes, compute_hours_since, read_table

RULE_TRANSFERRED = "changed care unit"
RULE_READMITTED = "several ICU stays in the admission"
RULE_UNDER_18 = "under 18"
RULE_NO_END = "no recorded end"
EXCLUSION_RULES = [RULE_TRANSFERRED, RULE_READMITTED, RULE_UNDER_18, RULE_NO_END]

_ID, _TEXT, _TIME = pl.Int64, pl.String, pl.Datetime
_STAY_COLUMNS = {"stay_id": _ID, "subject_id": _ID, "hadm_id": _ID, "intime": _TIME, "outtime": _TIME}
_CARE_UNIT_COLUMNS = {"first_careunit": _TEXT, "last_careunit": _TEXT}
_PATIENT_COLUMNS = {"subject_id": _ID, "gender": _TEXT, "anchor_age": _ID, "anchor_year": _ID}
_ADMISSION_COLUMNS = {
    "hadm_id": _ID,
    "admittime": _TIME,
    "dischtime": _TIME,
    "deathtime": _TIME,
    "insurance": _TEXT,
    "race|ethnicity": _TEXT,
    "hospital_expire_flag": pl.Int8,
}
_ETHNIC_GROUPS = {
    "WHITE": "white",
    "PORTUGUESE": "white",
    "BLACK": "black",
    "HISPANIC": "hispanic",
    "SOUTH": "hispanic",
    "ASIAN": "asian",
    "AMERICAN": "american indian or alaska native",
    "NATIVE": "pacific islander",
    "MULTIPLE": "other",
    "OTHER": "other",
}


def read_icu_stays(root: Path) -> pl.DataFrame:
    """Return `icu/icustays`, sorted by patient and time."""
    path = require_table(root, "icu/icustays")
    stays = _read_keyed_table(path, _STAY_COLUMNS | _CARE_UNIT_COLUMNS)
    if stays.is_empty() or stays["intime"].null_count():
        raise BadFile(path, "it has no stays, or a stay without an intime. Download it again.")
    # Match the row order of the published chartevents, so that each of its chunks is written to few event blocks.
    return stays.sort("subject_id", "intime", "stay_id")


def read_admissions(root: Path) -> pl.DataFrame:
    """Return `hosp/admissions`, with one row per `hadm_id`."""
    return _read_keyed_table(require_table(root, "hosp/admissions"), _ADMISSION_COLUMNS)


def join_patients_and_admissions(
    stays: pl.DataFrame, admissions: pl.DataFrame, root: Path, dropped: Counter[str]
) -> pl.DataFrame:
    """Left-join `admissions` and `hosp/patients` to `stays`, and count the unmatched stays in `dropped`."""
    patients = _read_keyed_table(require_table(root, "hosp/patients"), _PATIENT_COLUMNS)
    no_patient, no_admission = stays.join(patients, "subject_id", "anti"), stays.join(admissions, "hadm_id", "anti")
    dropped["ages and sexes of stays that hosp/patients does not list"] += len(no_patient)
    dropped["outcomes and facts of stays that hosp/admissions does not list"] += len(no_admission)
    stays = stays.join(admissions, on="hadm_id", how="left", maintain_order="left")
    return stays.join(patients, on="subject_id", how="left", maintain_order="left")


def build_stay_table(stays: pl.DataFrame) -> pd.DataFrame:
    """Return `Tables.stays` for the joined `stays`."""
    year = pl.coalesce("admittime", "intime").dt.year()
    age = pl.col("anchor_age") + year - pl.col("anchor_year")
    is_same_unit = pl.col("first_careunit").eq_missing(pl.col("last_careunit"))
    excluded = pl.coalesce(
        pl.when(~is_same_unit).then(pl.lit(RULE_TRANSFERRED)),
        # The benchmark counts an admission's stays after removing those that changed care unit.
        pl.when(is_same_unit.sum().over("hadm_id") > 1).then(pl.lit(RULE_READMITTED)),
        pl.when(age < 18).then(pl.lit(RULE_UNDER_18)),
        pl.when(pl.col("outtime").is_null()).then(pl.lit(RULE_NO_END)),
        pl.lit(""),
    )
    race_prefix = pl.col("race").str.to_uppercase().str.extract(r"^([A-Z]+)")
    return stays.select(
        pl.col("stay_id", "subject_id").cast(pl.String),
        start="intime",
        end_hours=compute_hours_since("outtime"),
        outcome_hours=pl.when(pl.col("hospital_expire_flag") == 1).then(compute_hours_since("deathtime")),
        excluded=excluded,
        age=age.cast(pl.Float64),
        sex=pl.col("gender").str.head(1).str.to_uppercase().replace_strict({"F": "female", "M": "male"}, default=None),
        ethnicity=race_prefix.replace_strict(_ETHNIC_GROUPS, default=None),
        insurance="insurance",
    ).to_pandas()


def compute_mortality_labels(stays: pl.DataFrame, dropped: Counter[str]) -> pl.Series:
    """Return `hospital_expire_flag` for each stay, and count its conflicts with `deathtime` in `dropped`."""
    flag = stays["hospital_expire_flag"]
    conflict_count = ((flag == 1) != stays["deathtime"].is_not_null()).sum()
    dropped["death times that disagree with hospital_expire_flag (the flag decides)"] += int(conflict_count)
    return flag.cast(pl.Float64).alias("mortality")


def _read_keyed_table(path: Path, columns: ColumnTypes) -> pl.DataFrame:
    """Read a table whose first column must be a unique, non-null key."""
    table = read_table(path, columns)
    key = table.to_series()
    if key.null_count() or key.n_unique() < len(key):
        raise BadFile(path, f"a {key.name} is missing or duplicated. {USE_PUBLISHED_FILE}")
    return table
