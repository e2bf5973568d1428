import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browser import has_horizontal_overflow
from pytest import approx
from synthetic_results import TASK_KINDS, make_result

from vitimm_core.evaluation.metrics import compute_metrics
from vitimm_core.report import write_report
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def render_page(result, directory):
    write_report(result, directory)
    return (directory / "report.html").read_text(encoding="utf-8")


def read_table(directory, name, index):
    return read_csv(directory / "report" / f"{name}.csv").set_index(index)


def read_all_text(directory):
    return "".join(path.read_text(encoding="utf-8") for path in directory.rglob("*.*"))


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_report_has_the_test_metrics_and_no_patient_data(kind, tmp_path):
    result = make_result(kind)
    page = render_page(result, tmp_path)
    is_test = (result.stays["split"] == "test").to_numpy()
    name, title = ("mae", "Mean absolute error") if kind == "regression" else ("auroc", "AUROC")
    value = compute_metrics(result.task, result.calibration, result.targets[is_test], result.scores[is_test])[name]
    row = read_table(tmp_path, "performance", "Measure").loc[title]
    assert f"{value:.3f}" in page and row["Test low"] < float(row["Test"]) == approx(value, abs=1e-3)
    assert not re.search(r"stay-\d|person-\d|someone|\bnan\b", read_all_text(tmp_path))
    assert "default-src 'none'" in page and not re.search(r'<script|<link|https?:|href="[^#]|src=', page)
    assert all("synthetic" in path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.*"))
    assert read_table(tmp_path, "masking", "Withheld").loc["text", "Change"] == 0


@pytest.mark.parametrize("kind", TASK_KINDS)
@pytest.mark.parametrize(
    ("stay_count", "split_fractions"), [(54, (0.72, 0.08, 0.2)), (12, (0.8, 0.2, 0)), (1, (0, 0, 1))]
)
def test_report_is_written_for_tiny_cohorts(kind, stay_count, split_fractions, tmp_path):
    page = render_page(replace(make_result(kind, stay_count, split_fractions=split_fractions), history=[]), tmp_path)
    assert ("Performance is undefined" in page) == (stay_count < 54)
    assert not re.search(r"\bnan\b", read_all_text(tmp_path))


def test_external_evaluation_without_facts_and_with_unknown_labels(tmp_path):
    result = make_result(stay_count=200, split_fractions=(0, 0, 1))
    result.targets[:20] = np.nan
    minimal = replace(
        result, facts=pd.DataFrame(), subgroup_columns=pd.DataFrame(), modality_presence=pd.DataFrame(), cohort_flow=[]
    )
    page = render_page(minimal, tmp_path)
    assert "applied unchanged" in page and "On 180 test stays" in page and "Validation split" not in page


def test_metrics_are_undefined_without_positives(tmp_path):
    result = make_result(stay_count=54)
    result.targets[:] = 0
    assert "On 10 test stays of 9 patients; positive: 0 stays." in render_page(result, tmp_path)
    assert read_table(tmp_path, "performance", "Measure").loc["AUROC", "Test"] == "undefined"


def test_empty_subgroup_is_undefined_and_the_others_are_tested(tmp_path):
    result = make_result(stay_count=1000)
    result.subgroup_columns["ward"] = np.where(np.arange(1000) < 50, "closed", np.tile(["east", "west"], 500))
    write_report(result, tmp_path)
    rows = read_table(tmp_path, "subgroups", "Group")
    assert (str(rows.loc["closed", "Stays"]), rows.loc["closed", "AUROC"]) == ("0", "undefined")
    assert 0 < float(rows.loc["east", "p"]) <= float(rows.loc["east", "Holm p"])


def test_small_groups_are_unnamed_and_cannot_be_derived_by_subtraction(tmp_path):
    result = make_result(stay_count=1000, split_fractions=(0, 0, 1))
    result.facts["ethnicity"] = np.repeat(["Ruritanian", "asian", "white"], [2, 298, 700])
    result.subgroup_columns["bed"] = result.stays["stay_id"]
    result.targets[:2, 0] = [0, 1]
    write_report(result, tmp_path)
    assert not re.search(r"Ruritanian|stay-\d", read_all_text(tmp_path))
    characteristics = read_table(tmp_path, "characteristics", "Characteristic").loc["ethnicity"]
    assert characteristics["Test"].tolist() == ["≤300", "700 (70%)", "<5"]
    subgroups = read_table(tmp_path, "subgroups", "By").loc["ethnicity"]
    assert subgroups["Stays"].tolist() == ["≤300", "700", "<5"]
    assert subgroups["Positive"].tolist()[::2] == ["hidden"] * 2 and subgroups["AUROC"].iloc[2] == "hidden"
    assert read_table(tmp_path, "cohort_flow", "Step")["Stays"].tolist()[:3] == [">1,083", "83", "<5"]


def test_each_step_of_a_curve_aggregates_at_least_five_stays(tmp_path):
    result = make_result(stay_count=80, split_fractions=(0, 0, 1))
    write_report(result, tmp_path)
    positives = result.targets.sum()
    points = read_table(tmp_path, "roc", "Line")[["1 − specificity", "Sensitivity"]].to_numpy()
    assert len(points) > 5 and np.diff(points @ [80 - positives, positives]).round().min() >= 5


def test_audit_counts_a_patient_in_two_splits(tmp_path):
    result = make_result(stay_count=100)
    result.stays.loc[99, "subject_id"] = "person-0"
    write_report(result, tmp_path)
    counts = read_table(tmp_path, "leak_audit", "Of")["Found"]
    assert (counts["Training and test"], counts["Training and validation"]) == ("<5", "0")


def test_user_text_is_escaped_and_long_words_fit_a_narrow_window(tmp_path):
    unusual_text = "=<script>$\\nope{$ 死\x01" + "x" * 90
    result = make_result("multilabel")
    result.task.columns[0] = unusual_text
    result.subgroup_columns[unusual_text] = np.tile([unusual_text, "plain"], 300)
    page = render_page(
        replace(
            result,
            name=unusual_text,
            notices=[unusual_text],
            settings={unusual_text: unusual_text},
            source=unusual_text,
        ),
        tmp_path,
    )
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "$\\nope{$" in "".join(ElementTree.parse(tmp_path / "report" / "roc.svg").getroot().itertext())
    assert not re.search(r'(^|,)"?=<', read_all_text(tmp_path / "report"), re.MULTILINE)
    assert not has_horizontal_overflow(tmp_path / "report.html", 360)


def test_overflow_check_detects_a_wide_page(tmp_path):
    (tmp_path / "wide.html").write_text('<div style="width: 400px">wide</div>')
    assert has_horizontal_overflow(tmp_path / "wide.html", 360)


def test_small_count_of_a_characteristic_is_marked_as_patients(tmp_path):
    result = make_result(stay_count=200, split_fractions=(0, 0, 1))
    result.facts["ethnicity"] = np.repeat(["rare", "common"], [2, 198])
    characteristics = render_page(result, tmp_path).partition("Characteristics by split")[2]
    assert re.search(r'&lt;5</span>\s*<span class="interval">patients', characteristics)
