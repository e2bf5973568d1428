"""Joins the radiographs of MIMIC-CXR-JPG and the ECGs of MIMIC-IV-ECG to stays, by patient and time."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.mimic.layout import find_csv_file, find_project, list_projects
from vitimm_core.sources.mimic.reports import find_reports, list_report_files, read_reports
from vitimm_core.sources.mimic.timeline import join_by_patient
from vitimm_core.sources.readers.published_csv import USE_PUBLISHED_FILE, read_table
from vitimm_core.storage.files import is_file

_CXR_COLUMNS = {
    "dicom_id": pl.String,
    "subject_id": pl.Int64,
    "study_id": pl.Int64,
    "viewposition": pl.String,
    "studydate": pl.String,
    "studytime": pl.Float64,
}
_ECG_COLUMNS = {"subject_id": pl.Int64, "study_id": pl.Int64, "ecg_time": pl.Datetime, "path": pl.String}
_STATEMENT_COLUMNS = [f"report_{index}" for index in range(18)]


def _find_cxr_index(directory: Path) -> Path | None:
    return find_csv_file(directory, "mimic-cxr-*metadata")


def _find_ecg_index(directory: Path) -> Path | None:
    return find_csv_file(directory, "record[_-]list")


@dataclass(frozen=True)
class CxrCollection:
    """A MIMIC-CXR-JPG directory, its metadata table and, if available, its reports."""

    root: Path
    index_path: Path
    reports_path: Path | None
    kind = "cxr"

    @classmethod
    def from_directory(cls, directory: Path, reports_path: Path | None) -> Self:
        """Locate the collection at or under `directory`. `reports_path` is the value of `--cxr-reports`."""
        message = "has no mimic-cxr-2.0.0-metadata.csv.gz. Set --cxr to the directory of MIMIC-CXR-JPG."
        root, index_path = find_project(directory, _find_cxr_index, message)
        if reports_path is None:
            # In a mirror, the reports' project is a sibling of the images' project.
            projects = list_projects(directory, find_reports)
            siblings = [project for project in projects if project.parent.name == "mimic-cxr"]
            reports_path = find_reports(siblings[-1] if siblings else root)
        elif not is_file(reports_path):
            message = "has no reports. Set --cxr-reports to their zip file, directory or mimic_cxr_sectioned.csv."
            _, reports_path = find_project(reports_path, find_reports, message)
        return cls(root, index_path, reports_path)

    def _read_index(self, stays: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
        """Return a row for each pair of a stay and a radiograph in its timeline."""
        # StudyTime is HHMMSS as a number, without leading zeros. Rounding it could give second 60, so truncate it.
        time_of_day = pl.col("studytime").floor().cast(pl.Int64, strict=False).cast(pl.String).str.zfill(6)
        radiographs = read_table(self.index_path, _CXR_COLUMNS).with_columns(
            time=(pl.col("studydate") + time_of_day).str.to_datetime("%Y%m%d%H%M%S", time_unit="us", strict=False)
        )
        if len(invalid_rows := radiographs.drop_nulls(["studydate", "studytime"]).filter(pl.col("time").is_null())):
            date, time = invalid_rows.select("studydate", "studytime").row(0)
            problem = f"StudyDate '{date}' with StudyTime {time} is not YYYYMMDD with HHMMSS.S."
            raise BadFile(self.index_path, f"{problem} {USE_PUBLISHED_FILE}")
        subject_id = pl.col("subject_id").cast(pl.String)
        study_path = pl.format("files/p{}/p{}/s{}", subject_id.str.head(2), subject_id, "study_id")
        return _join_to_stays(radiographs, stays, dropped, "radiographs").with_columns(
            study=study_path,
            path=pl.format("{}/{}.jpg", study_path, "dicom_id"),
            view=pl.col("viewposition").str.to_uppercase().fill_null(""),
        )

    def list_files(self, stays: pl.DataFrame) -> list[Path]:
        """Return the files that `read_studies` depends on, whether they exist or not."""
        rows = self._read_index(stays, Counter())
        report_files = list_report_files(self.reports_path, rows["study"].unique()) if self.reports_path else []
        return [self.index_path, *report_files, *(self.root / path for path in rows["path"])]

    def read_studies(self, stays: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
        """Return `Tables.studies` rows for the downloaded radiographs in each stay's timeline, with their reports."""
        radiographs = self._read_index(stays, dropped)
        radiographs = _filter_downloaded(radiographs, self.root, [".jpg"], dropped, "radiographs")
        study_paths = radiographs["study"].unique().to_list()
        texts = read_reports(self.reports_path, study_paths) if self.reports_path else {}
        dropped["reports that were not found (their radiographs are kept)"] += len(study_paths) - len(texts)
        text = pl.Series([texts.get(study, "") for study in radiographs["study"]], dtype=pl.String)
        kind = pl.lit(self.kind)
        return radiographs.select("stay_id", "path", "hours", "view", text=text, kind=kind, root=kind)


@dataclass(frozen=True)
class EcgCollection:
    """A MIMIC-IV-ECG directory, its record list and, if available, its machine statements."""

    root: Path
    index_path: Path
    statements_path: Path | None
    kind = "ecg"

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Locate the collection at or under `directory`."""
        message = "has no record_list.csv. Set --ecg to the directory of MIMIC-IV-ECG."
        root, index_path = find_project(directory, _find_ecg_index, message)
        return cls(root, index_path, find_csv_file(root, "machine_measurements"))

    def _read_index(self, stays: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
        """Return a row for each pair of a stay and an ECG in its timeline."""
        records = read_table(self.index_path, _ECG_COLUMNS).rename({"ecg_time": "time"})
        return _join_to_stays(records, stays, dropped, "ECGs").with_columns(pl.col("path") + ".hea")

    def list_files(self, stays: pl.DataFrame) -> list[Path]:
        """Return the files that `read_studies` depends on, whether they exist or not."""
        headers = [self.root / path for path in self._read_index(stays, Counter())["path"]]
        signals = [header.with_suffix(".dat") for header in headers]
        return [self.index_path, *filter(None, [self.statements_path]), *headers, *signals]

    def read_studies(self, stays: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
        """Return `Tables.studies` rows for the downloaded ECGs in each stay's timeline, with their statements."""
        records = self._read_index(stays, dropped)
        records = _filter_downloaded(records, self.root, [".hea", ".dat"], dropped, "ECGs")
        texts = {}
        if self.statements_path:
            columns = {"study_id": pl.Int64} | dict.fromkeys(_STATEMENT_COLUMNS, pl.String)
            table = read_table(self.statements_path, columns, pl.col("study_id").is_in(records["study_id"].implode()))
            texts = {study_id: _join_statements(statements) for study_id, *statements in table.iter_rows()}
        ids_without_text = set(records["study_id"]) - set(texts)
        dropped["statements that were not found (their ECGs are kept)"] += len(ids_without_text)
        text = pl.Series([texts.get(study_id, "") for study_id in records["study_id"]], dtype=pl.String)
        kind = pl.lit(self.kind)
        return records.select("stay_id", "path", "hours", text=text, text_known_hours="hours", kind=kind, root=kind)


type StudyCollection = CxrCollection | EcgCollection


def find_collections(root: Path, cxr: Path | None, cxr_reports: Path | None, ecg: Path | None) -> list[StudyCollection]:
    """Return the collections at the paths `cxr` and `ecg`, which default to `root/cxr` and `root/ecg`."""
    cxr = cxr or (root / "cxr" if list_projects(root / "cxr", _find_cxr_index) else None)
    ecg = ecg or (root / "ecg" if list_projects(root / "ecg", _find_ecg_index) else None)
    if cxr_reports and not cxr:
        raise UserError("--cxr-reports needs --cxr, the directory of MIMIC-CXR-JPG, which has the reports' times.")
    cxr_collections = [CxrCollection.from_directory(cxr, cxr_reports)] if cxr else []
    return [*cxr_collections, *([EcgCollection.from_directory(ecg)] if ecg else [])]


def _join_statements(statements: list[str | None]) -> str:
    trimmed = ((statement or "").strip().rstrip(".") for statement in statements)
    return " ".join(f"{statement}." for statement in trimmed if statement)


def _join_to_stays(rows: pl.DataFrame, stays: pl.DataFrame, dropped: Counter[str], noun: str) -> pl.DataFrame:
    """Pair each stay with its patient's `rows` in its timeline. `noun` names the studies in `dropped`."""
    complete_rows = rows.drop_nulls([name for name in rows.columns if name != "viewposition"])
    dropped[f"{noun} listed with no time or no file name"] += len(rows) - len(complete_rows)
    pairs, outside_count = join_by_patient(complete_rows, stays, "time")
    dropped[f"{noun} outside every stay's timeline"] += outside_count
    return pairs


def _filter_downloaded(
    rows: pl.DataFrame, root: Path, suffixes: list[str], dropped: Counter[str], noun: str
) -> pl.DataFrame:
    """Return the `rows` whose path exists under `root` with each of `suffixes`."""
    file_exists = [all(is_file((root / path).with_suffix(suffix)) for suffix in suffixes) for path in rows["path"]]
    dropped[f"{noun} that are listed but were not downloaded"] += file_exists.count(False)
    return rows.filter(pl.Series(file_exists, dtype=pl.Boolean))
