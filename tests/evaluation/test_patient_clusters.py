"""Tests and intervals where patients have several stays."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from synthetic_results import make_task

from vitimm_core.evaluation.bootstrap import bootstrap_threshold_free_metrics, sample_bootstrap_weights
from vitimm_core.evaluation.comparison import RunPredictions
from vitimm_core.evaluation.delong import compute_paired_delong_test
from vitimm_core.evaluation.significance import compute_paired_t_test, count_clusters
from vitimm_core.evaluation.subgroups import compare_subgroup
from vitimm_core.report.comparison import write_comparison
from vitimm_core.storage.csv import read_csv
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.influence import compute_auroc_statistic

BINARY = make_task("binary")


def compute_clustered_p_value(labels, scores, patients):
    statistics = ([compute_auroc_statistic(labels, model_scores)] for model_scores in scores)
    cluster_count = count_clusters(BINARY, labels[:, None], patients)
    return compute_paired_delong_test(*statistics, labels[:, None], patients, cluster_count)[1]


def make_clustered_scores(seed, patient_count=24, positive_count=9):
    """Return two equally good models' scores, whose errors are mostly per patient, on 1 to 20 stays of each."""
    rng = np.random.default_rng(seed)
    patients = np.arange(patient_count).repeat(rng.geometric(0.25, patient_count).clip(max=20))
    labels = (patients < positive_count).astype(float)
    errors = rng.normal(size=(2, patient_count))[:, patients] + rng.normal(0, 0.3, (2, len(patients)))
    return patients, labels, labels + errors


@pytest.mark.parametrize(("patient_count", "positive_count"), [(24, 9), (100, 30)])
def test_type_i_error_is_nominal_for_equally_good_models(patient_count, positive_count):
    p_values = []
    for seed in range(300):
        patients, labels, scores = make_clustered_scores(seed, patient_count, positive_count)
        weights = sample_bootstrap_weights(patients, 200)
        first, second = (
            bootstrap_threshold_free_metrics(BINARY, labels, model_scores, weights) for model_scores in scores
        )
        cluster_count = count_clusters(BINARY, labels[:, None], patients)
        p_values.append(
            {
                "DeLong": compute_clustered_p_value(labels, scores, patients),
                "bootstrap": first.test_difference(second, "auroc", cluster_count)[1],
                "t-test": compute_paired_t_test(*scores, patients),
                "subgroup": compare_subgroup(BINARY, labels[:, None], scores[:1].T, patients % 2 == 0, patients)[2],
            }
        )
    table = pd.DataFrame(p_values, dtype=float)
    rates = (table < 0.05).sum() / table.count()
    assert rates.between(0.01, 0.085).all(), rates


@pytest.mark.parametrize("seed", range(4))
def test_comparison_intervals_agree_with_their_p_values(seed, tmp_path):
    patients, labels, scores = make_clustered_scores(seed, 40, 15)
    stays = pd.DataFrame({"stay_id": np.arange(len(patients)).astype(str), "subject_id": patients.astype(str)})
    calibration = Calibration(kind="binary", slope=[1], intercept=[0], thresholds=[0.5])
    runs = [
        RunPredictions(
            name=f"run {index}",
            model="trees",
            modalities=["cxr"],
            task=BINARY,
            calibration=calibration,
            stays=stays,
            targets=labels,
            scores=expit(scores[index % 2] + gain * labels),
        )
        for index, gain in enumerate([0, 0.5, 1, 1.5, -0.5])
    ]
    write_comparison(runs, tmp_path)
    outcomes = set()
    for name in ("auroc", "auprc", "balanced_accuracy"):
        table = read_csv(tmp_path / f"task1_{name}_tests.csv")
        tests = {"First less second": "Bootstrap p"} | ({"DeLong difference": "DeLong p"} if name == "auroc" else {})
        for difference, p_column in tests.items():
            excludes_zero = (table[f"{difference} low"] > 0) | (table[f"{difference} high"] < 0)
            assert excludes_zero.tolist() == (table[p_column] < 0.05).tolist()
            outcomes |= set(excludes_zero)
    assert outcomes == {True, False}


def test_repeating_every_stay_does_not_lower_the_p_value():
    rng = np.random.default_rng(0)
    labels = (np.arange(200) < 80).astype(float)
    scores = labels * [[1], [0.6]] + rng.normal(size=(2, 200))
    p_values = []
    for patients in (np.arange(200), np.arange(200).repeat(6)):
        p_values.append(compute_clustered_p_value(labels[patients], scores[:, patients], patients))
    assert p_values[0] <= p_values[1] == approx(p_values[0], abs=0.01)


def test_delong_test_is_undefined_with_two_positive_patients():
    patients, labels, scores = make_clustered_scores(0, 24, 2)
    assert compute_clustered_p_value(labels, scores, patients) is None
