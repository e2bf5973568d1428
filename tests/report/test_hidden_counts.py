"""Searches a report for metrics whose digits determine a count that it hides."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from synthetic_results import make_result, make_run_predictions

from vitimm_core.report import write_report
from vitimm_core.report.comparison import write_comparison

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def read_table(directory, name):
    return pd.read_csv(directory / "report" / f"{name}.csv", dtype=str, keep_default_na=False)


def is_number(cell):
    return cell.replace(".", "", 1).isdigit()


def find_class_sizes(auroc, stay_counts, tolerance=5e-5):
    """Return each (stays, positives) for which some ranking without ties has this AUROC."""
    return {
        (stay_count, positive_count)
        for stay_count in stay_counts
        for positive_count in range(1, stay_count)
        if abs(round(auroc * (pairs := positive_count * (stay_count - positive_count))) / pairs - auroc) <= tolerance
    }


def find_hidden_count_candidates(rows, stay_count, positive_count):
    """Return the numbers of positives that the table allows in its last group, which is small."""
    totals = {(0, 0)}
    for row in rows[:-1].itertuples():
        stay_counts = [int(row.Stays)] if row.Stays.isdigit() else range(int(row.Stays[1:]) - 4, int(row.Stays[1:]))
        sizes = {(stays, positives) for stays in stay_counts for positives in range(stays + 1)}
        if row.Positive.isdigit():
            sizes = {size for size in sizes if size[1] == int(row.Positive)}
        if is_number(row.AUROC):
            sizes &= find_class_sizes(float(row.AUROC), stay_counts)
        totals = {
            (stay_total + stays, positive_total + positives)
            for stay_total, positive_total in totals
            for stays, positives in sizes
        }
    return {
        positive_count - positive_total
        for stay_total, positive_total in totals
        if 0 <= positive_count - positive_total <= min(4, stay_count - stay_total)
    }


def make_test_only_result(kind, stay_count, seed=0):
    result = make_result(kind, stay_count, split_fractions=(0, 0, 1), seed=seed)
    result.stays["subject_id"] = result.stays["stay_id"]
    return replace(result, history=[], facts=result.facts[[]], subgroup_columns=result.subgroup_columns[[]])


def test_search_recovers_a_count_from_an_auroc_with_four_digits():
    rows = pd.DataFrame({"Stays": ["60", "20"], "Positive": "hidden", "AUROC": [f"{611 / (17 * 43):.4f}", "hidden"]})
    assert find_hidden_count_candidates(rows, 80, 19) == {2}


@pytest.mark.parametrize("seed", range(3))
def test_subgroup_table_does_not_determine_a_small_positive_count(seed, tmp_path):
    result, rng = make_test_only_result("binary", 160, seed), np.random.default_rng(seed)
    labels = result.targets[:, 0]
    for index in range(12):
        groups = rng.choice(["a", "b"][: 1 + index % 2], 160).astype(object)
        positive_count, negative_count = (2, 1) if index % 3 == 0 else (rng.integers(1, 5), 20)
        for label, count in ((1, positive_count), (0, negative_count)):
            groups[rng.choice(np.flatnonzero(labels == label), count, replace=False)] = "z"
        result.subgroup_columns[f"ward {index}"] = groups
    write_report(result, tmp_path)
    table = read_table(tmp_path, "subgroups")
    for _, rows in table[table["By"].str.startswith("ward")].groupby("By"):
        assert len(find_hidden_count_candidates(rows, 160, int(labels.sum()))) >= 4, rows
    assert table["AUROC"].map(is_number).any()


@pytest.mark.parametrize("rare_label", [1, 0])
def test_metrics_are_hidden_with_a_hidden_class_size(rare_label, tmp_path):
    result = make_test_only_result("binary", 60)
    result.targets[:, 0] = np.where(np.arange(60) < 3, rare_label, 1 - rare_label)
    write_report(result, tmp_path)
    assert set(read_table(tmp_path, "performance")["Test"][:-1]) == {"hidden"}
    for name in ("masking", "subgroups"):
        assert not read_table(tmp_path, name)["AUROC"].map(is_number).any()
    assert not list(tmp_path.glob("report/*.svg"))
    assert not re.search(r"AUROC\D{0,20}[01]\.\d", (tmp_path / "report.html").read_text("utf-8"))


@pytest.mark.parametrize("kind", ["multilabel", "multiclass"])
def test_hidden_auroc_cannot_be_derived_from_the_mean_or_a_curve(kind, tmp_path):
    result = make_test_only_result(kind, 120)
    result.targets[:] = np.eye(3)[np.repeat([0, 1, 2], [40, 78, 2])]
    write_report(result, tmp_path)
    table = read_table(tmp_path, "performance_by_output")
    assert table["AUROC"].map(is_number).tolist() == [False, True, False]
    assert len(set(read_table(tmp_path, "roc")["Line"])) == 1


def test_threshold_is_hidden_with_a_hidden_training_prevalence(tmp_path):
    result = make_result(stay_count=400, split_fractions=(0.2, 0.1, 0.7))
    result.targets[:80, 0] = np.arange(80) < 3
    write_report(result, tmp_path)
    assert read_table(tmp_path, "performance")["Test"].iloc[-1] == "hidden"


def test_few_patients_are_not_reported_as_few_stays(tmp_path):
    labels = (np.arange(53) < 23).astype(float)[:, None]
    patients = np.where(np.arange(53) < 23, np.arange(53) % 2, np.arange(53)).astype(str)
    result = replace(make_test_only_result("binary", 53), targets=labels)
    result.stays["subject_id"] = patients
    write_report(result, tmp_path)
    runs = [
        replace(make_run_predictions(name, noise_std=1, stay_count=53), stays=result.stays, targets=labels)
        for name in "ab"
    ]
    write_comparison(runs, tmp_path / "comparison")
    for page in (tmp_path / "report.html", tmp_path / "comparison" / "compare.html"):
        assert "53 test stays of 32 patients; positive: the stays of fewer than 5 patients" in page.read_text("utf-8")
    assert pd.read_csv(tmp_path / "comparison" / "table1.csv")["AUROC"].tolist() == ["hidden"] * 2
