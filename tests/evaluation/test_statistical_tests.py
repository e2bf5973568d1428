import numpy as np
import pytest
from pytest import approx
from scipy import special, stats
from sklearn import metrics
from synthetic_results import make_task, sample_logits_and_targets

from vitimm_core.evaluation.bootstrap import (
    bootstrap_metrics,
    bootstrap_threshold_free_metrics,
    sample_bootstrap_weights,
)
from vitimm_core.evaluation.curves import compute_decision_curve, compute_precision_recall_curve, compute_roc_curve
from vitimm_core.evaluation.delong import compute_delong_p_value
from vitimm_core.evaluation.metrics import compute_metrics
from vitimm_core.evaluation.significance import apply_holm_correction, compute_paired_t_test
from vitimm_core.evaluation.subgroups import compare_subgroup
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.influence import compute_auroc_statistic

BINARY = make_task("binary")


def test_delong_matches_the_published_example():
    # Rachel Draelos, "Comparing AUCs of Machine Learning Models with DeLong's Test" (2020), from R's pROC.
    labels = np.repeat([0, 1], [6, 7])
    first = compute_auroc_statistic(labels, np.array([10, 20, 5, 30, 10, 60, 60, 70, 80, 99, 80, 67, 50]) / 100)
    second = compute_auroc_statistic(labels, np.array([30, 60, 20, 10, 10, 90, 23, 70, 90, 40, 77, 30, 89]) / 100)
    assert (first.value, second.value) == approx((0.9642857, 0.7380952))
    assert compute_delong_p_value([first], [second]) == approx(0.09453, abs=5e-6)
    assert compute_delong_p_value([first], [first]) == 1


def test_unpaired_test_sums_the_variances_of_both_groups():
    scores, targets = sample_logits_and_targets(BINARY, 600)
    mask, aurocs, variance = np.arange(600) < 250, [], 0
    for group in (mask, ~mask):
        is_concordant = scores[group][targets[group] == 1][:, None] > scores[group][targets[group] == 0]
        aurocs.append(is_concordant.mean())
        variance += stats.sem(is_concordant.mean(axis=0)) ** 2 + stats.sem(is_concordant.mean(axis=1)) ** 2
    estimate, _, p_value = compare_subgroup(BINARY, targets, scores, mask, np.arange(600))
    assert estimate.value == approx(aurocs[0])
    assert p_value == approx(2 * stats.norm.sf(abs(aurocs[0] - aurocs[1]) / np.sqrt(variance)))


@pytest.mark.parametrize("kind", ["binary", "multilabel", "regression"])
def test_subgroup_test_has_nominal_type_i_error_with_repeated_stays(kind):
    task, patients = make_task(kind), np.arange(400).repeat(2)
    rejected = []
    for seed in range(300):
        scores, targets = (array[patients] for array in sample_logits_and_targets(task, 400, seed))
        rejected.append(compare_subgroup(task, targets, scores, patients < 200, patients)[2] < 0.05)
    assert np.mean(rejected) == approx(0.05, abs=0.035)


@pytest.mark.parametrize(("kind", "size"), [("binary", 40), ("multilabel", 20), ("regression", 6)])
def test_subgroup_test_controls_type_i_error_for_small_subgroups(kind, size):
    task, patients = make_task(kind), np.arange(400)
    cohorts = (sample_logits_and_targets(task, 400, seed) for seed in range(300))
    p_values = [compare_subgroup(task, targets, scores, patients < size, patients)[2] for scores, targets in cohorts]
    assert np.mean([p_value < 0.05 for p_value in p_values if p_value is not None]) < 0.06


def test_bootstrap_intervals_have_nominal_coverage_with_repeated_stays():
    logits, targets = sample_logits_and_targets(BINARY, 200_000, seed=999)
    calibration = Calibration(kind="binary", slope=[1], intercept=[0], thresholds=[0.2])
    expected = compute_metrics(BINARY, calibration, targets, special.expit(logits))
    patients = np.arange(400).repeat(np.arange(400) % 3 + 1)
    weights = sample_bootstrap_weights(patients)
    names = ["auroc", "auprc", "balanced_accuracy", "brier", "calibration_slope", "calibration_intercept"]
    is_covered = []
    for seed in range(300):
        logits, targets = (array[patients] for array in sample_logits_and_targets(BINARY, 400, seed))
        estimates, _ = bootstrap_metrics(BINARY, calibration, targets, special.expit(logits), weights)
        is_covered.append([estimates[name].low <= expected[name] <= estimates[name].high for name in names])
    assert np.mean(is_covered, axis=0) == approx(0.95, abs=0.035)


def test_bootstrap_resamples_patients_independently_of_row_order():
    patient_ids = np.array(["b", "a", "b", "c"])
    weights, reversed_weights = (
        item.table[item.clusters] for item in map(sample_bootstrap_weights, (patient_ids, patient_ids[::-1]))
    )
    assert np.array_equal(weights[0], weights[2]) and (weights[1:].sum(axis=0) == 3).all()
    assert np.array_equal(reversed_weights, weights[::-1])


def test_paired_bootstrap_agrees_with_delong():
    logits, targets = sample_logits_and_targets(BINARY, 800)
    noisy_logits = logits + np.random.default_rng(1).normal(0, 0.6, logits.shape)
    weights = sample_bootstrap_weights(np.arange(800))
    first, second = (
        bootstrap_threshold_free_metrics(BINARY, targets, scores, weights) for scores in (logits, noisy_logits)
    )
    delong_p_value = compute_delong_p_value(
        *([compute_auroc_statistic(targets[:, 0], scores[:, 0])] for scores in (logits, noisy_logits))
    )
    _, bootstrap_p_value = first.test_difference(second, "auroc")
    assert stats.norm.isf(bootstrap_p_value / 2) == approx(stats.norm.isf(delong_p_value / 2), rel=0.1)
    assert first.test_difference(first, "auroc")[1] == 1


def test_one_positive_gives_an_estimate_without_an_interval():
    ranks = np.arange(10)
    estimate = bootstrap_threshold_free_metrics(BINARY, ranks == 7, ranks, sample_bootstrap_weights(ranks))["auroc"]
    assert (estimate.value, estimate.low) == (approx(7 / 9), None)


def test_holm_correction_skips_undefined_tests():
    assert apply_holm_correction([0.04, None, 0.01, 0.03, 0.9]) == approx([0.09, None, 0.04, 0.09, 0.9])


def test_paired_t_test_agrees_with_scipy():
    first, second = np.random.default_rng(0).random((2, 40))
    assert compute_paired_t_test(first, second, np.arange(40)) == approx(stats.ttest_rel(first, second).pvalue)
    assert compute_paired_t_test(first, first, np.arange(40)) == 1


def test_curves_at_every_threshold_agree_with_scikit_learn():
    scores, labels = (array[:, 0] for array in sample_logits_and_targets(BINARY, 100))
    thresholds = np.sort(scores)[1:]
    false_positive_rate, true_positive_rate, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    curve = compute_roc_curve(labels, scores, thresholds)
    assert curve.to_numpy() == approx(np.c_[false_positive_rate, true_positive_rate])
    precision, recall, _ = metrics.precision_recall_curve(labels, scores)
    curve = compute_precision_recall_curve(labels, scores, thresholds)
    assert curve.to_numpy() == approx(np.c_[recall, precision][-2::-1])


def test_net_benefit_weights_false_positives_by_the_threshold_odds():
    points = compute_decision_curve(np.array([1, 1, 0, 0, 0]), np.array([0.9, 0.1, 0.5, 0.1, 0.1]), np.array([0.2]))
    assert points.iloc[0].tolist() == approx([0.2, (1 - 0.25) / 5, (2 - 3 * 0.25) / 5])
