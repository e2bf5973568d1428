"""The unit stays of eICU, with their facts and labels."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import polars as pl

from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.eicu.database import STAY_ID, Database, convert_to_hours
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.table_search import find_table_files
from vitimm_core.sources.readers.typed_columns import Columns, iter_column_chunks

_PATIENT_COLUMNS: Columns = {
    STAY_ID: "id",
    "uniquepid": "id",
    "hospitalid": "id",
    **dict.fromkeys(("age", "gender", "hospitaldischargestatus", "unitdischargestatus"), "text"),
    **dict.fromkeys(("hospitaldischargeoffset", "unitdischargeoffset"), "number"),
    **dict.fromkeys(("ethnicity?", "unittype?", "unitadmitsource?", "unitstaytype?", "apacheadmissiondx?"), "text"),
    **dict.fromkeys(("admissionheight?", "admissionweight?", "hospitaladmitoffset?"), "number"),
}
_APACHE_COLUMNS: Columns = {STAY_ID: "id", "apacheversion": "text", "predictedhospitalmortality": "number"}
_DEIDENTIFIED_AGE = 90.0
# The terms of the other sources, where they have one.
_ICU_TYPES = {
    "micu": "medical",
    "sicu": "surgical",
    "med-surg icu": "medical-surgical",
    "neuro icu": "neurological",
    **dict.fromkeys(("cardiac icu", "ccu-cticu"), "coronary care"),
    **dict.fromkeys(("csicu", "cticu"), "cardiac surgery recovery"),
}
_ETHNIC_GROUPS = {
    "caucasian": "white",
    "african american": "black",
    "native american": "american indian or alaska native",
    "other/unknown": None,
}


def is_patient_table(path: Path) -> bool:
    """Return whether the table in `path` has eICU's stay and patient ids."""
    with suppress(UserError):
        columns: Columns = {STAY_ID: "text", "uniquepid": "text"}
        return next(iter_column_chunks([path], columns, ReaderOptions(), Counter()), None) is not None
    return False


def read_patients(database: Database) -> pl.DataFrame:
    """Return the table `patient`, with the 0/1 columns `mortality` and `icu_mortality`."""
    patients, path = (
        database.read_table("patient", _PATIENT_COLUMNS),
        find_table_files(database.directory, "patient")[0],
    )
    if patients.is_empty() or patients[STAY_ID].has_nulls():
        raise BadFile(path, f"it has no rows, or a row without a {STAY_ID}. Download it again.")
    for name, column in {"mortality": "hospitaldischargestatus", "icu_mortality": "unitdischargestatus"}.items():
        statuses = patients[column].str.to_lowercase()
        for status in statuses.filter(~statuses.is_in(["alive", "expired"])):
            raise BadFile(path, f"{column} is '{status}'. It must be Alive, Expired or empty.")
        patients = patients.with_columns((statuses == "expired").cast(pl.Float64).alias(name))
    conflict_count = len(patients.filter(mortality=0, icu_mortality=1))
    database.dropped["deaths in the unit of patients who left hospital alive (the hospital's status decides)"] += (
        conflict_count
    )
    return patients


def build_stay_table(patients: pl.DataFrame) -> pd.DataFrame:
    """Return `Tables.stays`. The facts are those that are known at unit admission."""
    is_unit_death = (pl.col("icu_mortality") == 1) & pl.col("mortality").ne_missing(0)
    death_offset = pl.min_horizontal(
        pl.when(is_unit_death).then("unitdischargeoffset"),
        pl.when(pl.col("mortality") == 1).then("hospitaldischargeoffset"),
    )
    age = pl.col("age")
    age_years = age.str.replace(",", ".").cast(pl.Float64, strict=False)
    return patients.select(
        stay_id=STAY_ID,
        subject_id="uniquepid",
        end_hours=convert_to_hours(pl.col("unitdischargeoffset")),
        outcome_hours=convert_to_hours(death_offset),
        age=pl.when(age.str.starts_with(">")).then(_DEIDENTIFIED_AGE).otherwise(age_years),
        sex=pl.col("gender").str.head(1).str.to_uppercase().replace_strict({"F": "female", "M": "male"}, default=None),
        height="admissionheight",
        weight="admissionweight",
        ethnicity=pl.col("ethnicity").str.to_lowercase().replace(_ETHNIC_GROUPS),
        icu_type=pl.col("unittype").str.to_lowercase().replace(_ICU_TYPES),
        admission_source=pl.col("unitadmitsource").str.to_lowercase(),
        hours_in_hospital_before=(0 - convert_to_hours(pl.col("hospitaladmitoffset"))).clip(0),
    ).to_pandas()


def build_label_table(patients: pl.DataFrame, database: Database) -> pd.DataFrame:
    """Return `Tables.labels`: the outcomes, the site, and the columns that are assigned after admission."""
    prediction = pl.col("predictedhospitalmortality")
    scores = database.read_table("apachePatientResult", _APACHE_COLUMNS)
    scores = scores.filter(pl.col("apacheversion").str.to_lowercase() == "iva", prediction >= 0)  # -1 is missing
    hospitals = database.read_table("hospital", {"hospitalid": "id", "region?": "text"})
    rows = patients.join(scores.unique(STAY_ID, keep="last"), on=STAY_ID, how="left", maintain_order="left")
    rows = rows.join(hospitals.unique("hospitalid"), on="hospitalid", how="left", maintain_order="left")
    return rows.select(
        pl.col(STAY_ID).alias("stay_id"),
        "mortality",
        "icu_mortality",
        "hospitalid",
        "region",
        "unitstaytype",
        "apacheadmissiondx",
        apache_iva_mortality=prediction,
        hospital_end_hours=convert_to_hours(pl.col("hospitaldischargeoffset")),
    ).to_pandas()
