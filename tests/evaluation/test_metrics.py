import json
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from synthetic_results import TASK_KINDS, make_task, sample_logits_and_targets

from vitimm_core.evaluation.metrics import compute_metrics
from vitimm_core.tasks.calibration import Calibration


def make_calibrated_scores(kind, stay_count=500):
    task = make_task(kind)
    logits, targets = sample_logits_and_targets(task, stay_count)
    calibration = Calibration.fit(task, logits, targets)
    return task, calibration, targets, calibration.compute_scores(logits)


@pytest.mark.parametrize("decimals", [1, 12])
def test_binary_metrics_agree_with_scikit_learn_with_and_without_ties(decimals):
    task, calibration, targets, scores = make_calibrated_scores("binary")
    labels, risks = targets[:, 0], scores[:, 0].round(decimals)
    actual = compute_metrics(task, calibration, labels, risks)
    assert (
        actual["auroc"]
        == task.compute_validation_metrics(risks, targets)["val_auroc"]
        == approx(metrics.roc_auc_score(labels, risks))
    )
    assert actual["auprc"] == approx(metrics.average_precision_score(labels, risks))
    assert actual["brier"] == approx(metrics.brier_score_loss(labels, risks))
    predicted = risks >= calibration.thresholds[0]
    assert actual["balanced_accuracy"] == approx(metrics.balanced_accuracy_score(labels, predicted))
    assert (actual["stays"], actual["positives"]) == (500, labels.sum())


def test_integer_weight_equals_repeating_the_stay():
    task, calibration, targets, scores = make_calibrated_scores("binary")
    scores = scores.round(2)
    weights = np.random.default_rng(0).poisson(1, (500, 3))
    overall, _ = task.compute_weighted_metrics(calibration, targets, scores, weights.astype(np.float32))
    for column, copies in enumerate(weights.T):
        expected = compute_metrics(task, calibration, targets.repeat(copies, 0), scores.repeat(copies, 0))
        for name in ("auroc", "auprc", "balanced_accuracy", "brier"):
            assert overall[name][column] == approx(expected[name], rel=1e-5)


def test_calibration_line_agrees_with_logistic_regression():
    task, calibration, targets, scores = make_calibrated_scores("binary")
    logits = 2 * special.logit(scores) + 1
    actual = compute_metrics(task, calibration, targets, special.expit(logits))
    regression = LogisticRegression(alpha=0, tol=1e-10).fit(logits, targets[:, 0])
    assert actual["calibration_slope"] == approx(regression.coef_[0, 0], rel=1e-4)
    assert special.expit(logits + actual["calibration_intercept"]).mean() == approx(targets.mean())


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_calibration_error_accepts_a_vector_or_a_column(shape):
    task, calibration, *_ = make_calibrated_scores("binary")
    actual = compute_metrics(task, calibration, np.reshape([0, 1], shape), np.reshape([0.2, 0.8], shape))
    assert actual["ece"] == approx(0.2)


def test_macro_average_excludes_unknown_targets_and_undefined_outputs():
    task, calibration, targets, scores = make_calibrated_scores("multilabel")
    targets[:, 2], targets[:100, 1] = 0, np.nan
    actual = compute_metrics(task, calibration, targets, scores)
    aurocs = [
        metrics.roc_auc_score(targets[start:, output], scores[start:, output]) for output, start in enumerate([0, 100])
    ]
    assert actual["auroc"] == approx(np.mean(aurocs))
    assert (actual["labels"], actual["labels_defined"]) == (3, 2)


def test_multiclass_metrics_agree_with_scikit_learn():
    task, calibration, targets, scores = make_calibrated_scores("multiclass")
    actual, classes, predicted = (
        compute_metrics(task, calibration, targets, scores),
        targets.argmax(1),
        scores.argmax(1),
    )
    assert actual["auroc"] == approx(metrics.roc_auc_score(classes, scores, multi_class="ovr"))
    assert actual["accuracy"] == approx(metrics.accuracy_score(classes, predicted))
    assert actual["balanced_accuracy"] == approx(metrics.balanced_accuracy_score(classes, predicted))
    assert actual["brier"] == approx(metrics.brier_score_loss(classes, scores))
    assert task.compute_loss(np.log(scores), targets) == approx(metrics.log_loss(classes, scores))


def test_regression_metrics_agree_with_scikit_learn():
    task, calibration, targets, scores = make_calibrated_scores("regression")
    actual = compute_metrics(task, calibration, targets, scores)
    assert actual["mae"] == approx(metrics.mean_absolute_error(targets, scores))
    assert actual["rmse"] ** 2 == approx(metrics.mean_squared_error(targets, scores))
    assert actual["rmse"] ** 2 == approx(task.compute_loss(scores, targets))
    assert actual["r2"] == approx(metrics.r2_score(targets, scores))
    assert actual["calibration_slope"] == approx(stats.linregress(scores[:, 0], targets[:, 0]).slope)


def test_loss_excludes_unknown_targets():
    task, _, targets, scores = make_calibrated_scores("binary")
    targets[:50] = np.nan
    assert task.compute_loss(special.logit(scores), targets) == approx(metrics.log_loss(targets[50:], scores[50:]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stay_count", [0, 1, 4])
@pytest.mark.parametrize("kind", TASK_KINDS)
def test_metrics_of_tiny_splits_are_finite_or_none(kind, stay_count):
    actual = compute_metrics(*make_calibrated_scores(kind, stay_count))
    assert json.loads(json.dumps(actual, allow_nan=False))["stays"] == stay_count
    assert stay_count > 1 or actual["r2" if kind == "regression" else "auroc"] is None


def test_importing_metrics_loads_no_heavy_library():
    code = "import sys, vitimm_core.evaluation.metrics; print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"scipy", "sklearn", "matplotlib", "torch"} & set(module_names.split())
