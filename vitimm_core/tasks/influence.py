"""Statistics with each stay's influence value, as in DeLong's variance of an AUROC.

In this form the paired and the unpaired test are both one subtraction, and a mean over outputs has the mean of
their influence values. Summing a patient's values allows for repeated stays.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Statistic:
    value: float
    influences: np.ndarray
    """One for each stay, scaled so that their squares sum to the variance. NaN if it cannot be estimated."""

    @classmethod
    def from_mean(cls, statistics: list[Statistic]) -> Statistic:
        """Return the mean of those `statistics` that are defined."""
        defined = [statistic for statistic in statistics if not np.isnan(statistic.value)]
        if not defined:
            return cls(np.nan, np.array([np.nan]))
        influences = np.mean([statistic.influences for statistic in defined], axis=0)
        return cls(float(np.mean([statistic.value for statistic in defined])), influences)

    def __sub__(self, other: Statistic) -> Statistic:
        return Statistic(self.value - other.value, self.influences - other.influences)

    def compute_standard_error(self, patients: np.ndarray | None = None) -> float:
        """`patients` has an integer code for each stay. By default the stays are independent."""
        if np.isnan(self.value):
            return np.nan
        influences = self.influences if patients is None else np.bincount(patients, self.influences)
        return float(np.sqrt(influences @ influences))


def compute_auroc_statistic(labels: np.ndarray, scores: np.ndarray) -> Statistic:
    """Return the AUROC of one output, over the stays whose label is not NaN."""
    is_positive, is_negative = labels == 1, labels == 0
    influences = np.zeros(len(labels))
    if not is_positive.any() or not is_negative.any():
        return Statistic(np.nan, influences)
    placements = _compute_placements(scores[is_positive], scores[is_negative])
    influences[is_positive] = _scale_deviations(placements)
    influences[is_negative] = _scale_deviations(1 - _compute_placements(scores[is_negative], scores[is_positive]))
    return Statistic(float(placements.mean()), influences)


def compute_mae_statistic(labels: np.ndarray, predictions: np.ndarray) -> Statistic:
    """Return the mean absolute error of one output, over the stays whose label is not NaN."""
    is_known, influences = ~np.isnan(labels), np.zeros(len(labels))
    if not is_known.any():
        return Statistic(np.nan, influences)
    errors = np.abs(labels - predictions)[is_known]
    influences[is_known] = _scale_deviations(errors)
    return Statistic(float(errors.mean()), influences)


def _compute_placements(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the fraction of `reference` below each of `scores`. A tie counts half."""
    ordered = np.sort(reference)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(reference))


def _scale_deviations(values: np.ndarray) -> np.ndarray:
    count = len(values)
    return (values - values.mean()) / (np.sqrt(count * (count - 1)) if count > 1 else np.nan)
