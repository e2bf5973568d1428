"""The report and metrics.json where a stay has several cut-offs, folds or seeds."""

import re
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import roc_auc_score
from synthetic_results import TASK_KINDS, make_hourly_result

from vitimm_core.evaluation.summary import summarize_result
from vitimm_core.report import write_report
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def read_table(directory, name):
    table = read_csv(directory / "report" / f"{name}.csv")
    return table.set_index(table.columns[0])


def build_test_frame(result):
    return result.stays.assign(label=result.targets[:, 0], risk=result.scores[:, 0]).query("split == 'test'")


def compute_expected_alarms(samples, threshold):
    """A plain loop over the definitions in docs/report.md, for hourly samples."""
    leads, event_count, false_count, true_count, hours, event_free_alarms = [], 0, 0, 0, 0, []
    for _, stay in samples.groupby("stay_id"):
        rows = list(stay.sort_values("hours").itertuples())
        hours += rows[-1].hours - rows[0].hours + 1
        false_count += sum(row.risk >= threshold and row.label == 0 for row in rows)
        true_count += sum(row.risk >= threshold and row.label == 1 for row in rows)
        if not any(row.label for row in rows):
            event_free_alarms.append(any(row.risk >= threshold for row in rows))
        for run in [list(run) for label, run in groupby(rows, lambda row: row.label) if label]:
            onset = getattr(run[0], "onset_hours", run[-1].hours)
            event_count += run[0].hours <= onset
            leads += [onset - row.hours for row in run if row.risk >= threshold and row.hours <= onset][:1]
    return {
        "events": event_count,
        "event_recall": len(leads) / event_count,
        "median_lead_hours": np.median(leads),
        "false_alarms_per_patient_day": false_count / (hours / 24),
        "alarm_precision": true_count / (true_count + false_count),
        "event_free_stays_alarmed": np.mean(event_free_alarms),
    }


@pytest.mark.parametrize("has_onsets", [True, False])
def test_alarm_metrics_equal_a_plain_loop_in_any_row_order(has_onsets):
    result, rng = make_hourly_result(stay_count=200), np.random.default_rng(0)
    if has_onsets:
        last_hours = result.stays["hours"].where(result.targets[:, 0] == 1).groupby(result.stays["stay_id"])
        result.stays["onset_hours"] = last_hours.transform("max") - 3
    else:
        result.targets[rng.random(len(result.targets)) < 0.01] = 1  # several events in a stay
    order = rng.permutation(len(result.stays))
    result = replace(result, stays=result.stays.iloc[order], targets=result.targets[order], scores=result.scores[order])
    records = summarize_result(result)["alarms"]
    assert len(records) == 5 and records[1]["threshold"] == result.calibration.thresholds[0]
    for record in records:
        expected = compute_expected_alarms(build_test_frame(result), record["threshold"])
        assert {name: record[name] for name in expected} == approx(expected)


def test_tables_count_samples_stays_and_patients(tmp_path):
    result = make_hourly_result(stay_count=600)
    result.baseline_scores = {"Last lactate": result.targets[:, 0] + np.sin(np.arange(len(result.targets)))}
    write_report(result, tmp_path)
    page, metrics, test = (
        (tmp_path / "report.html").read_text("utf-8"),
        summarize_result(result),
        build_test_frame(result),
    )
    stay_count, patient_count = test["stay_id"].nunique(), test["subject_id"].nunique()
    assert f"On {len(test):,} test samples from {stay_count} stays of {patient_count} patients" in page
    assert read_table(tmp_path, "cohort_flow").loc["Test split", "Stays"] == str(stay_count)
    sample_flow = read_table(tmp_path, "sample_flow")
    assert int(sample_flow.loc["Test split", "Samples"]) == len(test)
    assert sample_flow["Samples"].iloc[1:3].tolist() == ["40", "<5 patients"]
    characteristics = read_table(tmp_path, "characteristics")["Test"]
    event_count = test.groupby("stay_id")["label"].max().sum()
    assert characteristics["Outcome at any cut-off"].startswith(f"{event_count:.0f} (")
    assert characteristics["Outcome, in samples"].startswith(f"{test['label'].sum():.0f} (")
    assert "0.7 h before the cut-off" in page and not re.search(r"stay-\d|person-\d|\bnan\b", page)

    evening = test.query("12 <= hours < 24")
    auroc, row = roc_auc_score(evening["label"], evening["risk"]), read_table(tmp_path, "performance_by_hour").iloc[3]
    record = metrics["by_hour"][3]
    assert (row.name, record["first_hours"], record["last_hours"]) == ("12 to under 24", 12, 23)
    assert (record["auroc"], float(row["AUROC"])) == (approx(auroc), approx(auroc, abs=1e-4))
    assert (row["Samples"], row["Stays"]) == (len(evening), evening["stay_id"].nunique())
    assert sum(record["samples"] for record in metrics["by_hour"]) == len(test)

    auroc = roc_auc_score(test["label"], result.baseline_scores["Last lactate"][test.index])
    assert metrics["baselines"]["Last lactate"]["auroc"] == approx(auroc)
    assert read_table(tmp_path, "baselines").loc["Last lactate", "AUROC"] == approx(auroc, abs=1e-4)


def test_repeating_each_sample_for_a_second_seed_changes_no_count_and_no_interval(tmp_path):
    result = make_hourly_result(stay_count=200, split_fractions=(0, 0.2, 0.8)).select_split("test")
    result.stays["fold"] = pd.factorize(result.stays["subject_id"])[0] % 2
    frame_names = ("stays", "facts", "modality_presence", "subgroup_columns")
    repeated = replace(
        result,
        **{name: pd.concat([getattr(result, name)] * 2, ignore_index=True) for name in frame_names},
        **{name: np.tile(getattr(result, name), (2, 1)) for name in ("targets", "scores")},
        ablation_scores={},
    )
    repeated.stays["seed"] = np.repeat([0, 1], len(result.stays))
    for name, item in (("once", result), ("twice", repeated)):
        write_report(item, tmp_path / name)
    for name in ("cohort_flow", "sample_flow", "characteristics", "performance", "performance_by_hour", "alarms"):
        pd.testing.assert_frame_equal(*(read_table(tmp_path / item, name) for item in ("once", "twice")), atol=2e-3)
    once, twice = summarize_result(result), summarize_result(repeated)
    assert twice["test"] == approx(once["test"]) and twice["spread"]["seeds"]["auroc"]["std"] == 0
    assert [(record["seed"], record["fold"]) for record in twice["folds"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    page = (tmp_path / "twice/report.html").read_text("utf-8")
    assert "Performance by fold and seed" in page and "applied unchanged" not in page


def test_the_many_samples_of_a_few_patients_stay_hidden(tmp_path):
    result = make_hourly_result(stay_count=100)
    positive_ids = build_test_frame(result).query("label == 1")["stay_id"].unique()
    result.targets[result.stays["stay_id"].isin(positive_ids[3:])] = 0
    write_report(result, tmp_path)
    assert (read_table(tmp_path, "alarms").drop(columns=["Risk", "Notice"]) == "hidden").all(axis=None)
    assert (read_table(tmp_path, "performance_by_hour")[["Positive", "AUROC"]] == "hidden").all(axis=None)
    assert (read_table(tmp_path, "performance_by_hour")["Stays"] >= 5).all()
    assert "positive: the samples of fewer than 5 patients" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("kind", TASK_KINDS[1:])
def test_every_task_type_has_metrics_by_hour(kind, tmp_path):
    result = make_hourly_result(kind, stay_count=60)
    write_report(result, tmp_path)
    metrics, table = summarize_result(result), read_table(tmp_path, "performance_by_hour")
    assert table["Samples"].sum() == metrics["test"]["samples"] == (result.stays["split"] == "test").sum()
    assert metrics["by_hour"][0][result.task.primary_metric] == approx(
        float(table.filter(regex="^(AUROC|Mean absolute error)$").iat[0, 0]), abs=1e-3
    )
    assert len(metrics.get("alarms", [])) == (3 if kind == "multilabel" else 0)
