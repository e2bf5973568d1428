"""Reads ICD billing codes, as events that are known at discharge and as phenotyping labels."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

from vitimm_core.errors import BadFile
from vitimm_core.sources.mimic.layout import find_table
from vitimm_core.sources.mimic.phenotypes import PHENOTYPES, find_phenotype
from vitimm_core.sources.readers.published_csv import USE_PUBLISHED_FILE, ColumnTypes, compute_hours_since, read_table

_CODE_COLUMNS = {"icd_code": pl.String, "icd_version": pl.Int8}


def read_codes(root: Path, stays: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
    """Return every diagnosis of the patients in `stays`, with its title. A missing table is read as empty."""
    path, titles_path = find_table(root, "hosp/diagnoses_icd"), find_table(root, "hosp/d_icd_diagnoses")
    is_cohort_patient = pl.col("subject_id").is_in(stays["subject_id"].implode())
    rows = _read_code_table(path, {"subject_id": pl.Int64, "hadm_id": pl.Int64}, is_cohort_patient)
    codes = rows.drop_nulls()
    dropped["diagnoses with no code, version or admission"] += len(rows) - len(codes)
    titles = _read_code_table(titles_path, {"long_title": pl.String}).unique(list(_CODE_COLUMNS), keep="first")
    if path:
        _check_leading_zeros(path, codes, titles)
    return codes.join(titles, on=list(_CODE_COLUMNS), how="left")


def _read_code_table(path: Path | None, extra_columns: ColumnTypes, predicate: pl.Expr | bool = True) -> pl.DataFrame:
    columns = {**_CODE_COLUMNS, **extra_columns}
    table = read_table(path, columns, predicate) if path else pl.DataFrame(schema=columns)
    return table.with_columns(pl.col("icd_code").str.replace(".", "", literal=True).str.to_uppercase())


def _check_leading_zeros(path: Path, codes: pl.DataFrame, titles: pl.DataFrame) -> None:
    """Raise `BadFile` if a spreadsheet stripped leading zeros, which turns 0389 (sepsis) into 389 (hearing loss)."""
    used_codes, dictionary_codes = (
        set(table.filter(icd_version=9)["icd_code"].drop_nulls().unique()) for table in (codes, titles)
    )
    stripped_codes = {code.lstrip("0") for code in dictionary_codes} - dictionary_codes
    suspect_codes = [code for code in used_codes if len(code) < 3 or code in stripped_codes]
    if suspect_codes and not any(code.startswith("0") for code in used_codes):
        raise BadFile(path, f"ICD-9 codes such as '{min(suspect_codes)}' lack leading zeros. {USE_PUBLISHED_FILE}")


def iter_diagnosis_events(codes: pl.DataFrame, stays: pl.DataFrame, admissions: pl.DataFrame) -> Iterator[pa.Table]:
    """Yield each stay's diagnoses: earlier admissions' at their discharge, the current admission's at infinity."""
    # Because of data-entry errors, a few discharge times precede their admission time.
    coding_time = pl.when(pl.col("dischtime").is_not_null()).then(pl.max_horizontal("dischtime", "admittime"))
    codes = codes.join(admissions.select("hadm_id", coding_time=coding_time), on="hadm_id", how="left")
    is_current_admission = pl.col("hadm_id") == pl.col("hadm_id_right")
    is_earlier_admission = pl.col("coding_time") < pl.col("admittime")
    code = pl.format("icd{}/{}", "icd_version", "icd_code")
    for stay_chunk in stays.select("stay_id", "subject_id", "hadm_id", "admittime", "intime").iter_slices(10_000):
        pairs = stay_chunk.join(codes, on="subject_id").filter(is_current_admission | is_earlier_admission)
        yield pairs.select(
            "stay_id",
            kind=pl.lit("diagnosis"),
            code=code,
            variable=pl.coalesce("long_title", code),
            hours=pl.when(is_current_admission).then(math.inf).otherwise(compute_hours_since("coding_time")),
        ).to_arrow()


def compute_phenotype_labels(codes: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Return one row per stay and one 0/1 column per phenotype. An admission without codes is null, not 0."""
    distinct_codes = codes.select(list(_CODE_COLUMNS)).unique()
    phenotypes = [find_phenotype(code, version) or "" for code, version in distinct_codes.iter_rows()]
    distinct_codes = distinct_codes.with_columns(phenotype=pl.Series(phenotypes, dtype=pl.String))
    indicators = [(pl.col("phenotype") == name).any().cast(pl.Float64).alias(name) for name in PHENOTYPES]
    labels = codes.join(distinct_codes, on=list(_CODE_COLUMNS)).group_by("hadm_id").agg(indicators)
    return stays.select("hadm_id").join(labels, on="hadm_id", how="left", maintain_order="left").drop("hadm_id")
