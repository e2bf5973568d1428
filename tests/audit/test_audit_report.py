"""The audit and the terminal state what was checked, and what could not be."""

import numpy as np
import pytest
from audit_helpers import make_noise_cohort, read_audit, read_page_head, train_run

import vitimm_core
from vitimm_core.storage.csv import read_csv

ENDED_EARLY = "Stays in the cohort that ended before the cut-off"


def test_audit_reports_unknown_without_patient_ids_or_end_times(tmp_path):
    frames = make_noise_cohort()
    run = train_run(frames | {"stays": frames["stays"].drop(columns="end")}, tmp_path / "run")
    audit = read_audit(run.folder)
    assert audit[["Training and test", "Training and validation", ENDED_EARLY]].tolist() == ["unknown"] * 3
    assert set(read_csv(run.folder / "report/cohort_flow.csv")["Patients"].dropna()) == {"unknown"}
    assert "test stays of an unknown number of patients" in read_page_head(run.folder)
    vitimm_core.evaluate(run, make_noise_cohort(seed=1), out=tmp_path / "evaluation")
    assert read_audit(tmp_path / "evaluation")["Other stays of the same patient ids"] == "unknown"


@pytest.mark.parametrize("stays_per_patient", [1, 2])
def test_audit_reports_counts_with_patient_ids_and_end_times(stays_per_patient, tmp_path, capsys):
    frames = make_noise_cohort()
    stays = frames["stays"].assign(subject_id=np.arange(200) // stays_per_patient)
    run = train_run(frames | {"stays": stays}, tmp_path / "run")
    assert read_audit(run.folder)[["Training and test", ENDED_EARLY]].tolist() == ["0", "0"]
    positives = stays.query("died == 1")
    counts = f"positive (1) in {len(positives)} stays of {positives['subject_id'].nunique()} patients"
    assert f"Label 'died' (binary): {counts}" in capsys.readouterr().out
    assert "Training has fewer" not in read_page_head(run.folder)


def test_blank_patient_ids_and_the_positive_class_are_reported(tmp_path, capsys):
    frames = make_noise_cohort()
    stays = frames["stays"].assign(mrn=[f"p{row // 2}" if row >= 30 else "" for row in range(200)])
    stays["died"] = stays["died"].map({0: "Alive", 1: "Expired"})
    run = train_run(frames | {"stays": stays}, tmp_path / "run")
    assert read_audit(run.folder).filter(like="blank patient id").tolist() == ["unknown", "30"]
    assert "Label 'died' (binary): positive (Expired) in" in capsys.readouterr().out
    assert "positive: Expired" in read_page_head(run.folder)
    columns = read_csv(run.folder / "report/columns.csv").set_index("Column")["Read as"]
    assert columns["mrn"] == "subject_id"


def test_few_positive_training_patients_cause_a_warning(tmp_path, capsys):
    frames, rows = make_noise_cohort(), np.arange(200)
    stays = frames["stays"].assign(subject_id=np.where(rows < 60, rows % 6, rows), died=rows < 60)
    run = train_run(frames | {"stays": stays}, tmp_path / "run")
    output = capsys.readouterr().out
    assert ") in 60 stays of 6 patients" in output
    for text in (output, read_page_head(run.folder)):
        assert "Training has fewer than 10 positive patients for 'died'" in text


@pytest.mark.parametrize("model", ["trees", "vitimm"])
def test_mean_risk_follows_the_training_prevalence_if_validation_is_small(model, tmp_path):
    frames, rows = make_noise_cohort(500), np.arange(500)
    splits = np.repeat(["train", "val", "test"], [400, 50, 50])
    stays = frames["stays"].assign(split=splits, died=rows % 5 < np.where(splits == "val", 2, 1))
    run = train_run(frames | {"stays": stays}, tmp_path / "run", model=model)
    risks = read_csv(run.folder / "predictions.csv").query("split == 'test'")["probability"]
    assert risks.mean() == pytest.approx(0.22, abs=0.035)
