"""Calibration parameters, fitted on held-out stays: the map from logits to scores, thresholds and quantiles."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from vitimm_core.tasks.base import TASK_TYPES, Task, TaskKind
from vitimm_core.tasks.logistic import Objective, logit, make_log_loss, minimize_objective, sigmoid

CONFORMAL_COVERAGE = 0.9
_SLOPE_PRIOR_RATE = 3.0  # a gamma prior with its mode at 1: it weighs as much as a few stays, and excludes 0
_INTERCEPT_PRIOR_VARIANCE = 4.0  # large enough to undo a class weight of 50
_IN_SAMPLE_BIAS_STD = 0.05  # of the mean risk's shift from fitted to new stays, in logits
_MAX_PREVALENCE_Z_SCORE = 3.5


class LabelledLogits(NamedTuple):
    """Two arrays of the shape (stays, outputs), or (stays,) for one output."""

    logits: np.ndarray
    targets: np.ndarray

    def select_output(self, output: int) -> LabelledLogits:
        """Return one output's values for the stays whose target is known."""
        is_known = ~np.isnan(self.targets[:, output])
        return LabelledLogits(self.logits[is_known, output], self.targets[is_known, output])

    def select_labelled(self) -> LabelledLogits:
        """Return the stays whose targets are all known."""
        is_known = ~np.isnan(self.targets).any(axis=1)
        return LabelledLogits(self.logits[is_known], self.targets[is_known])

    def concatenate(self, other: LabelledLogits) -> LabelledLogits:
        return LabelledLogits(np.r_[self.logits, other.logits], np.r_[self.targets, other.targets])


class Calibration(BaseModel):
    """An affine map of each output's logits, plus decision thresholds and conformal quantiles."""

    kind: TaskKind
    slope: list[float]
    intercept: list[float]
    thresholds: list[float] = []
    """For each binary output, the lowest probability that is predicted positive."""
    quantiles: list[list[float | None]] = []
    """The largest error that a conformal set admits, or None if there are too few validation stays. A binary output
    has two quantiles, for negatives and positives. A numeric output has one, and so has a whole multi-class task."""

    @staticmethod
    def fit(
        task: Task,
        logits: np.ndarray,
        targets: np.ndarray,
        training_pair: tuple[np.ndarray, np.ndarray] | None = None,
        is_out_of_fold: bool = False,
    ) -> Calibration:
        """Fit on the validation `logits` and `targets`, and on the same two in `training_pair`, each (stays, outputs).

        If `is_out_of_fold`, the training logits are pooled with validation's. Otherwise the model was fitted to
        those stays, so they only shrink the mean risk towards the training prevalence. Conformal quantiles use
        validation alone.
        """
        logits, targets = task.reshape_outputs(logits), task.reshape_outputs(targets)
        validation = LabelledLogits(logits, np.where(np.isfinite(logits), targets, np.nan))
        training = LabelledLogits(*training_pair or (logits[:0], targets[:0]))
        return task.fit_calibration(validation, training, is_out_of_fold)

    @property
    def error_limits(self) -> np.ndarray:
        """`quantiles` as an array, infinite where there is no bound."""
        return np.nan_to_num(np.array(self.quantiles, float), nan=np.inf)

    def reorder_outputs(self, order: list[int]) -> Calibration:
        """Return the calibration whose output `i` is this one's output `order[i]`."""
        per_output = {name: values for name, values in self if name != "kind" and len(values) == len(order)}
        return self.model_copy(update={name: [values[i] for i in order] for name, values in per_output.items()})

    def absorb_offset(self, offset: float) -> Calibration:
        """Return the calibration that maps logits as this one maps `logits + offset`."""
        intercept = [value + slope * offset for value, slope in zip(self.intercept, self.slope, strict=True)]
        return self.model_copy(update={"intercept": intercept})

    def calibrate_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return `logits * slope + intercept`, of the shape (stays, outputs)."""
        return np.asarray(logits, float).reshape(-1, len(self.slope)) * self.slope + self.intercept

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities, or the predicted values, of the shape (stays, outputs)."""
        return TASK_TYPES[self.kind].convert_to_scores(self.calibrate_logits(logits))


def fit_with_prior(objectives: list[Objective], initial_parameters: list[float]) -> list[float]:
    """Return the slope, and the intercept if `initial_parameters` has one, that minimize `objectives` plus priors."""

    # The optimizer works on the logarithm of the slope, which keeps the slope positive.
    def compute_negative_log_posterior(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, intercept = np.exp(parameters[0]), parameters[1:]
        value = _SLOPE_PRIOR_RATE * (slope - parameters[0]) + intercept @ intercept / (2 * _INTERCEPT_PRIOR_VARIANCE)
        gradient = np.r_[_SLOPE_PRIOR_RATE * (1 - 1 / slope), intercept / _INTERCEPT_PRIOR_VARIANCE]
        for term_value, term_gradient in (objective(np.r_[slope, intercept]) for objective in objectives):
            value, gradient = value + term_value, gradient + term_gradient
        gradient[0] *= slope
        return value, gradient

    initial_point = np.r_[np.log(initial_parameters[0]), initial_parameters[1:]]
    log_slope, *intercept = minimize_objective(compute_negative_log_posterior, initial_point).tolist()
    return [math.exp(log_slope), *intercept]


def compute_conformal_quantile(errors: np.ndarray) -> float | None:
    """Return the split-conformal quantile of `errors`, or None if they are too few for `CONFORMAL_COVERAGE`."""
    rank = math.ceil((len(errors) + 1) * CONFORMAL_COVERAGE - 1e-9)
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else None


def fit_platt_scaling(
    validation: LabelledLogits, training: LabelledLogits, is_out_of_fold: bool
) -> tuple[float, float, float]:
    """Return the slope, intercept and threshold of one binary output. See `Calibration.fit` on `training`."""
    penalties = []
    if _have_equal_prevalence(validation.targets, training.targets):
        if is_out_of_fold:
            validation = validation.concatenate(training)
        else:
            penalties = [_make_prevalence_penalty(*training)]
    logits, labels = validation
    if len(np.unique(labels)) < 2:
        return (1.0, *_match_prevalence(*training)) if len(training.targets) else (1.0, 0.0, 0.5)
    slope, intercept = fit_with_prior([make_log_loss(np.vander(logits, 2), labels), *penalties], [1.0, 0.0])
    return slope, intercept, _select_threshold(labels, sigmoid(logits * slope + intercept))


def _have_equal_prevalence(labels: np.ndarray, train_labels: np.ndarray) -> bool:
    """Return whether chance explains the difference. It does not where the user balanced the training split."""
    if len(np.unique(train_labels)) < 2 or not len(labels):
        return False
    prevalence = np.r_[labels, train_labels].mean()
    variance = prevalence * (1 - prevalence) * (1 / len(labels) + 1 / len(train_labels))
    return bool(abs(labels.mean() - train_labels.mean()) <= _MAX_PREVALENCE_Z_SCORE * np.sqrt(variance))


def _make_prevalence_penalty(logits: np.ndarray, labels: np.ndarray) -> Objective:
    """Return a normal prior that the training stays' mean risk is their prevalence, on the logit scale."""
    prevalence, design = labels.mean(), np.vander(logits, 2)
    precision = 1 / (_IN_SAMPLE_BIAS_STD**2 + 1 / (len(labels) * prevalence * (1 - prevalence)))

    def compute_penalty(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        risks = sigmoid(design @ parameters)
        mean_risk = risks.mean().clip(1e-12, 1 - 1e-12)
        error = float(logit(mean_risk) - logit(prevalence))
        jacobian = (risks * (1 - risks)) @ design / (len(risks) * mean_risk * (1 - mean_risk))
        return precision * error**2 / 2, precision * error * jacobian

    return compute_penalty


def _match_prevalence(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the intercept at which the mean risk is the smoothed prevalence, and that prevalence."""
    prevalence = (labels.sum() + 0.5) / (len(labels) + 1)
    objective = make_log_loss(np.ones((len(logits), 1)), np.full(len(logits), prevalence), logits)
    return float(minimize_objective(objective, np.zeros(1))[0]), float(prevalence)


def _select_threshold(labels: np.ndarray, risks: np.ndarray) -> float:
    """Of the thresholds within half a standard error of the best Youden index, return the nearest to the mean risk.

    For calibrated probabilities the optimum is the mean risk, and the sample's own optimum is noisy.
    """
    positives, negatives = np.sort(risks[labels == 1]), np.sort(risks[labels == 0])
    levels = np.unique(risks)
    candidates: np.ndarray = np.r_[risks.mean(), (levels[1:] + levels[:-1]) / 2]
    miss_rate = positives.searchsorted(candidates) / len(positives)
    specificity = negatives.searchsorted(candidates) / len(negatives)
    youden = specificity - miss_rate
    variance = miss_rate * (1 - miss_rate) / len(positives) + specificity * (1 - specificity) / len(negatives)
    best = youden.argmax()
    acceptable = candidates[youden >= youden[best] - np.sqrt(variance[best]) / 2]
    return float(acceptable[np.abs(acceptable - risks.mean()).argmin()])
