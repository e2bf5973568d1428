"""Metrics of one output under many weightings of the stays at once, which vectorizes the bootstrap.

`labels` has the shape (stays,), and a stay whose label is NaN is excluded. `weights` has the shape
(stays, resamples). Each metric has one value for each resample, NaN where it is undefined.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from vitimm_core.tasks.logistic import logit, make_log_loss, minimize_objective, sigmoid

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Metrics = dict[str, np.ndarray]
_CALIBRATION_BIN_COUNT = 10
_MAX_CHUNK_SIZE = 2**23  # thresholds × resamples


@dataclass(frozen=True)
class ClusterWeights:
    """The weights `table[clusters]`, stored once for each cluster because a patient can have hundreds of samples."""

    clusters: np.ndarray
    """Each stay's row of `table`."""
    table: np.ndarray
    """(clusters, resamples)"""

    def __len__(self) -> int:
        return len(self.clusters)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.clusters[rows], self.table)


type Weights = np.ndarray | ClusterWeights


def compute_ratio(numerators: np.ndarray, denominators: np.ndarray, weights: Weights) -> np.ndarray:
    """Return the weighted sum of `numerators` over that of `denominators`, for each resample."""
    return _divide(*_compute_sums([numerators, denominators], np.ones(len(weights), bool), weights))


def compute_means(columns: list[np.ndarray], mask: np.ndarray, weights: Weights) -> np.ndarray:
    """Return the weighted mean of each of `columns` over the stays in `mask`: (columns, resamples)."""
    count, *sums = _compute_sums([mask, *columns], mask, weights)
    return _divide(np.array(sums), count)


def compute_macro_average(by_output: list[Metrics]) -> Metrics:
    """Return the unweighted mean of each metric over the outputs for which it is defined."""
    stacked = {name: np.array([metrics[name] for metrics in by_output]) for name in by_output[0]}
    return {name: _divide(np.nansum(rows, axis=0), (~np.isnan(rows)).sum(axis=0)) for name, rows in stacked.items()}


def compute_ranking_metrics(labels: np.ndarray, scores: np.ndarray, weights: Weights) -> Metrics:
    """Return the AUROC, and the AUPRC as average precision. Only the positives' scores are needed as thresholds."""
    positive_rows, negative_rows = np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)
    thresholds, positive_bins = np.unique(-scores[positive_rows], return_inverse=True)
    tied_bins, strict_bins = (thresholds.searchsorted(-scores[negative_rows], side) for side in ("left", "right"))
    weights = _convert_to_clusters(weights)
    matrices = [_count_by_bin(positive_bins, len(thresholds), weights[positive_rows])] + [
        _count_by_bin(bins, len(thresholds) + 1, weights[negative_rows])
        for bins in ([tied_bins] if np.array_equal(tied_bins, strict_bins) else [tied_bins, strict_bins])
    ]
    chunk_count = 1 + len(thresholds) * weights.table.shape[1] // _MAX_CHUNK_SIZE
    chunks = [
        _compute_ranking_chunk(*(matrix @ table for matrix in matrices))
        for table in np.array_split(weights.table, min(chunk_count, weights.table.shape[1]), axis=1)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _compute_ranking_chunk(positives: np.ndarray, negatives: np.ndarray, strict: np.ndarray | None = None) -> Metrics:
    """Each array has the weights at each descending threshold. In `strict`, a tied negative is at the next one."""
    false_positives = _accumulate_rows(negatives)
    strict = false_positives if strict is None else _accumulate_rows(strict)
    negative_count = false_positives[-1]
    pair_count = positives.sum(axis=0, dtype=float) * negative_count
    discordant = np.mean([np.einsum("ij,ij->j", positives, rows[:-1]) for rows in (false_positives, strict)], axis=0)
    true_positives = _accumulate_rows(positives.copy())
    precisions = true_positives / np.maximum(true_positives + false_positives[:-1], 1)
    auprc = _divide(np.einsum("ij,ij->j", positives, precisions) * negative_count, pair_count)
    return {"auroc": 1 - _divide(discordant, pair_count), "auprc": auprc}


def compute_confusion_metrics(labels: np.ndarray, is_predicted: np.ndarray, weights: Weights) -> Metrics:
    """Return the metrics of the decisions `is_predicted`, a mask of the stays that are predicted positive."""
    (sensitivity,) = compute_means([is_predicted], labels == 1, weights)
    (specificity,) = compute_means([~is_predicted], labels == 0, weights)
    balanced_accuracy = (sensitivity + specificity) / 2
    return {"balanced_accuracy": balanced_accuracy, "sensitivity": sensitivity, "specificity": specificity}


def compute_calibration_error(labels: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """Return the expected calibration error over bins of equal width, unweighted, with the shape (1,)."""
    is_known = ~np.isnan(labels)
    bins = np.minimum((risks[is_known] * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    errors = np.bincount(bins, weights=(risks - labels)[is_known])
    return _divide(np.abs(errors).sum(keepdims=True), is_known.sum())


def compute_calibration_metrics(labels: np.ndarray, risks: np.ndarray, weights: Weights) -> Metrics:
    """Return the Brier score, the calibration error and the calibration line.

    The slope is that of a logistic regression on the logit. The intercept is fitted with the slope fixed at 1.
    """
    logits, is_known = logit(risks), ~np.isnan(labels)
    positives, negatives = logits[labels == 1], logits[labels == 0]
    slope = intercept = np.nan
    if len(positives) and len(negatives):
        intercept = _fit_first_coefficient(np.ones((len(labels), 1)), logits, labels, weights)
        # Where the classes are separable, the slope is infinite.
        if positives.min() < negatives.max() and negatives.min() < positives.max():
            slope = _fit_first_coefficient(np.vander(logits, 2), np.zeros(len(labels)), labels, weights)
    has_both_classes = _compute_sums([labels == 0, labels == 1], is_known, weights).all(axis=0)
    return {
        "brier": compute_means([(risks - labels) ** 2], is_known, weights)[0],
        "ece": compute_calibration_error(labels, risks),
        "calibration_slope": np.where(has_both_classes, slope, np.nan),
        "calibration_intercept": np.where(has_both_classes, intercept, np.nan),
    }


def compute_regression_metrics(labels: np.ndarray, predictions: np.ndarray, weights: Weights) -> Metrics:
    """Return the metrics of a numeric output. The calibration intercept is the mean residual."""
    is_known = ~np.isnan(labels)
    # Centred, so that a large mean does not cancel the variance in single precision.
    y, x = (column - (np.median(column[is_known]) if is_known.any() else 0) for column in (labels, predictions))
    residuals = labels - predictions
    mae, mse, bias, mean_y, mean_x, mean_yy, mean_xx, mean_xy = compute_means(
        [np.abs(residuals), residuals**2, residuals, y, x, y * y, x * x, x * y], is_known, weights
    )

    def compute_variance(mean_square: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return np.where(mean_square - mean**2 > 1e-5 * mean_square, mean_square - mean**2, 0)

    return {
        "mae": mae,
        "rmse": np.sqrt(mse),
        "r2": 1 - _divide(mse, compute_variance(mean_yy, mean_y)),
        "calibration_slope": _divide(mean_xy - mean_x * mean_y, compute_variance(mean_xx, mean_x)),
        "calibration_intercept": bias,
    }


def _fit_first_coefficient(design: np.ndarray, offset: np.ndarray, labels: np.ndarray, weights: Weights) -> np.ndarray:
    """Fit a logistic regression once, and update its first coefficient by one Newton step for each resample."""
    is_known = ~np.isnan(labels)
    objective = make_log_loss(design[is_known], labels[is_known], offset[is_known])
    coefficients = minimize_objective(objective, np.zeros(design.shape[1]))
    risks = sigmoid(design @ coefficients + offset)
    information = (design.T * risks * (1 - risks) * is_known) @ design
    influences = design @ np.linalg.pinv(information)[0] * (labels - risks)
    return coefficients[0] + _compute_sums([influences], is_known, weights)[0] - influences[is_known].sum()


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _convert_to_clusters(weights: Weights) -> ClusterWeights:
    return weights if isinstance(weights, ClusterWeights) else ClusterWeights(np.arange(len(weights)), weights)


def _compute_sums(columns: list[np.ndarray], mask: np.ndarray, weights: Weights) -> np.ndarray:
    weights = _convert_to_clusters(weights)
    sums = [np.bincount(weights.clusters, np.where(mask, column, 0), len(weights.table)) for column in columns]
    return (np.array(sums, weights.table.dtype) @ weights.table).astype(float)


def _count_by_bin(bins: np.ndarray, bin_count: int, weights: ClusterWeights) -> "csr_array":
    """Return the number of stays of each cluster in each bin: (bins, clusters)."""
    from scipy.sparse import csr_array

    ones = np.ones(len(bins), weights.table.dtype)
    return csr_array((ones, (bins, weights.clusters)), shape=(bin_count, len(weights.table)))


def _accumulate_rows(rows: np.ndarray) -> np.ndarray:
    # Along axis 0 of a wide array, cumsum is several times slower than adding each row to the next in place.
    if rows.shape[1] < 200:
        return rows.cumsum(axis=0)
    for previous, row in pairwise(rows):
        row += previous
    return rows
