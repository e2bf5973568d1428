"""An unreadable file is reported as such. From Python 3.14, `Path.is_file` and `exists` report it as absent."""

import pandas as pd
import pytest
from sources.minimal_mimic import write_minimal_mimic, write_text_file
from synthetic_data import make_cohort, write_cohort
from unprivileged import run_unprivileged

STUDY_DIRECTORY = "files/p10/p10000001"


def assert_permission_is_reported(locked_directory, *arguments):
    locked_directory.chmod(0)
    try:
        result = run_unprivileged(*arguments)
    finally:
        locked_directory.chmod(0o700)
    assert result.returncode == 2, result.stdout + result.stderr
    assert "Permission denied" in result.stderr and str(locked_directory) in result.stderr


@pytest.mark.parametrize("locked_name", ["images", "reports"])
def test_unreadable_radiographs_and_reports_do_not_count_as_missing(tmp_path, locked_name):
    header = "dicom_id,subject_id,study_id,ViewPosition,StudyDate,StudyTime"
    write_text_file(tmp_path / "images/mimic-cxr-2.0.0-metadata.csv", f"{header}\na,10000001,51,AP,21560101,512.3")
    write_text_file(tmp_path / "images" / STUDY_DIRECTORY / "s51/a.jpg", "")
    write_text_file(tmp_path / "reports" / STUDY_DIRECTORY / "s51.txt", "FINDINGS: Clear.")
    flags = ["--cxr", tmp_path / "images", "--cxr-reports", tmp_path / "reports", "--out", tmp_path / "out"]
    locked_directory = tmp_path / locked_name / STUDY_DIRECTORY
    assert_permission_is_reported(locked_directory, "prepare", write_minimal_mimic(tmp_path / "raw"), *flags)


def test_data_in_an_unreadable_directory_does_not_count_as_missing(tmp_path):
    data_directory = write_cohort(make_cohort(10), tmp_path / "locked/data")
    assert_permission_is_reported(tmp_path / "locked", "prepare", data_directory, "--out", tmp_path / "out")


def test_an_unreadable_run_does_not_count_as_missing(tmp_path):
    write_text_file(tmp_path / "locked/run/run.json", "{}")
    assert_permission_is_reported(tmp_path / "locked", "export", tmp_path / "locked/run", "--out", tmp_path / "out")


def test_an_unreadable_meds_shard_does_not_drop_its_patients(tmp_path):
    (tmp_path / "meds/metadata").mkdir(parents=True)
    for subject_id, split_name in enumerate(["train", "held_out"]):
        (shard_directory := tmp_path / "meds/data" / split_name).mkdir(parents=True)
        event = {"subject_id": subject_id, "time": pd.Timestamp("2150-01-01"), "code": "HR", "numeric_value": 80.0}
        pd.DataFrame([event]).to_parquet(shard_directory / "0.parquet")
    assert_permission_is_reported(shard_directory, "prepare", tmp_path / "meds", "--out", tmp_path / "out")
