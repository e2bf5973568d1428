import numpy as np
import pytest
from pytest import approx
from scipy.special import expit, softmax
from synthetic_results import TASK_KINDS, make_task, sample_logits_and_targets

from vitimm_core.evaluation.ensemble_weights import fit_ensemble_weights
from vitimm_core.evaluation.metrics import compute_metrics
from vitimm_core.tasks.calibration import Calibration

BINARY = make_task("binary")


def test_platt_scaling_removes_the_offset_of_a_class_weight():
    logits, targets = sample_logits_and_targets(BINARY, 540)
    calibration = Calibration.fit(BINARY, logits + np.log(5.8), targets)
    assert np.abs(calibration.compute_scores(logits + np.log(5.8)) - expit(logits)).mean() < 0.03


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [np.nan] * 4])
@pytest.mark.parametrize("scale", [0, 1, 500])
def test_prior_keeps_the_slope_positive_with_four_stays(labels, scale):
    calibration = Calibration.fit(BINARY, scale * np.array([-2, -1, 1, 2]), np.array(labels))
    assert (0.2 if scale <= 1 else 0) < calibration.slope[0] < 2
    assert abs(calibration.intercept[0]) < 4 and 0 < calibration.thresholds[0] < 1
    assert Calibration.model_validate_json(calibration.model_dump_json()) == calibration


def test_temperature_scaling_corrects_overconfident_logits():
    task = make_task("multiclass")
    logits, targets = sample_logits_and_targets(task, 3000)
    calibration = Calibration.fit(task, 4 * logits, targets)
    assert calibration.slope == approx([0.25] * 3, rel=0.1)
    assert calibration.compute_scores(logits) == approx(softmax(logits * calibration.slope, axis=1))


def test_regression_calibration_is_the_identity():
    values, targets = sample_logits_and_targets(task := make_task("regression"), 50)
    assert np.array_equal(Calibration.fit(task, values, targets).compute_scores(values), values)


def test_threshold_separates_separable_classes():
    logits, labels = np.linspace(0, 0.1, 40), np.arange(40) >= 35
    calibration = Calibration.fit(BINARY, logits, labels)
    assert compute_metrics(BINARY, calibration, labels, calibration.compute_scores(logits))["balanced_accuracy"] == 1


def test_threshold_generalizes_better_than_the_sample_optimum():
    logits, targets = sample_logits_and_targets(BINARY, 5000, seed=999)
    gains = []
    for seed in range(60):
        val_logits, labels = sample_logits_and_targets(BINARY, 60, seed)
        calibration = Calibration.fit(BINARY, val_logits, labels)
        risks, scores = calibration.compute_scores(val_logits)[:, 0], calibration.compute_scores(logits)

        def compute_youden_index(threshold, risks, labels):
            return (risks[labels == 1] >= threshold).mean() - (risks[labels == 0] >= threshold).mean()

        optimum = max(risks, key=lambda threshold: compute_youden_index(threshold, risks, labels[:, 0]))
        gains.append(
            compute_youden_index(calibration.thresholds[0], scores, targets)
            - compute_youden_index(optimum, scores, targets)
        )
    assert np.mean(gains) > 0


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_conformal_sets_reach_their_nominal_coverage(kind):
    task, rates = make_task(kind), []
    for seed in range(60):
        logits, targets = sample_logits_and_targets(task, 900, seed)
        calibration = Calibration.fit(task, logits[:400], targets[:400])
        coverage = task.compute_coverage(calibration, targets[400:], calibration.compute_scores(logits[400:]))
        strata = [targets[400:] == 0, targets[400:] == 1] if calibration.thresholds else [coverage >= 0]
        rates.append([coverage[stratum].mean() for stratum in strata])
    assert np.mean(rates, axis=0) == approx(0.905, abs=0.015)


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_ensemble_weight_of_the_better_member_grows_with_the_stay_count(kind):
    task, weights = make_task(kind), {}
    for stay_count in (4, 2000):
        logits, targets = sample_logits_and_targets(task, stay_count)
        noisy_logits = logits + np.random.default_rng(1).normal(0, 2, logits.shape)
        weights[stay_count] = fit_ensemble_weights(task, [logits, noisy_logits], targets)
        assert sum(weights[stay_count]) == approx(1) and min(weights[stay_count]) >= 0
    assert 0.25 < weights[4][0] < weights[2000][0] > 0.85


def test_identical_members_have_equal_ensemble_weights():
    logits, targets = sample_logits_and_targets(BINARY, 100)
    assert fit_ensemble_weights(BINARY, [logits] * 3, targets) == approx([1 / 3] * 3, abs=1e-4)


def sample_split(stay_count, positive_count, seed):
    """Return calibrated logits and their targets, conditional on `positive_count`."""
    logits, targets = sample_logits_and_targets(BINARY, 20_000, seed)
    counts = ((1, positive_count), (0, stay_count - positive_count))
    rows = np.concatenate([np.flatnonzero(targets == label)[:count] for label, count in counts])
    return logits[rows], targets[rows]


@pytest.mark.parametrize("is_out_of_fold", [False, True])
def test_training_prevalence_corrects_a_small_validation_split(is_out_of_fold):
    training, validation = sample_split(710, 142, seed=0), sample_split(90, 29, seed=1)
    validation_only = Calibration.fit(BINARY, *validation)
    with_training = Calibration.fit(BINARY, *validation, training, is_out_of_fold)
    assert validation_only.compute_scores(training[0]).mean() > 0.26
    assert with_training.compute_scores(training[0]).mean() == approx((142 + 29) / 800, abs=0.012)


@pytest.mark.parametrize("is_out_of_fold", [False, True])
def test_balanced_training_split_does_not_shift_the_mean_risk(is_out_of_fold):
    training, validation = sample_split(700, 350, seed=0), sample_split(300, 60, seed=1)
    calibration = Calibration.fit(BINARY, *validation, training, is_out_of_fold)
    assert calibration.compute_scores(validation[0]).mean() == approx(0.2, abs=0.01)
