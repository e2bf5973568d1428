"""Drawing samples of a corpus: their charts with some variables hidden, and the forecasts that they are trained on."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from vitimm_core.models.fusion.patient_context import encode_context
from vitimm_core.pretraining.corpus import Corpus
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.rendering.time_axis import AXIS_HOURS

_MEAN_INTERVALS = ((0, 4), (4, 12), (12, 36))
_EXTREME_HORIZONS = (6, 24)
LEVEL_FORECAST_COUNT = len(_MEAN_INTERVALS) + 2 * len(_EXTREME_HORIZONS)
FORECAST_COUNT = LEVEL_FORECAST_COUNT + len(_MEAN_INTERVALS)
_MIN_POSITIVE_FRACTION = 0.12
_HIDING_PROBABILITY, _MAX_HIDDEN_FRACTION = 0.6, 0.4
_THINNING_PROBABILITY, _MAX_THINNED_FRACTION = 0.25, 0.7
_TRUNCATION_PROBABILITY, _MIN_LOOKBACK_HOURS = 0.1, 6
_HIDDEN_FACT_PROBABILITY = 0.03


class SampleBatch(NamedTuple):
    charts: list[ScaledChart]
    context: np.ndarray
    """Samples × `CONTEXT_FEATURE_COUNT`."""
    forecasts: np.ndarray
    """Samples × series × `FORECAST_COUNT`, with NaN where unknown. The first `LEVEL_FORECAST_COUNT` are heights about
    zero: the mean in each interval, then the extremes. The others are 1 if the series has a point in that interval."""


def compute_sample_weights(corpus: Corpus) -> np.ndarray:
    """Return the probability of drawing each sample, which is 0 for a validation stay.

    A data set's weight grows with the square root of its stay count, and a stay's with that of its length, so that
    neither a large data set nor a long stay dominates. The positives of a rare outcome are drawn more often.
    """
    parts = corpus.stays["part"].to_numpy()[corpus.sample_stays]
    weights = corpus.is_train_sample / np.sqrt(np.bincount(corpus.sample_stays))[corpus.sample_stays]
    for labels in corpus.labels.T:
        positive_weight, negative_weight = (weights[labels == value].sum() for value in (1, 0))
        if positive_weight:
            odds = _MIN_POSITIVE_FRACTION / (1 - _MIN_POSITIVE_FRACTION)
            weights[labels == 1] *= max(odds * negative_weight / positive_weight, 1)
    part_weights = np.sqrt(np.bincount(corpus.stays["part"], corpus.stays["is_train"]))
    weights *= (part_weights / np.bincount(parts, weights))[parts]
    return weights / weights.sum()


def build_samples(corpus: Corpus, indices: np.ndarray, rng: np.random.Generator | None) -> SampleBatch:
    """Return the samples at `indices`. With `rng`, each loses some variables, points or early hours, as at a hospital
    that records less."""
    stays, cutoff_hours, count = corpus.sample_stays[indices], corpus.sample_hours[indices], len(indices)
    lengths, series_count = np.diff(corpus.offsets)[stays], len(corpus.layout.series)
    samples = np.repeat(np.arange(count), lengths)
    point_indices = np.arange(lengths.sum()) + (corpus.offsets[stays] - lengths.cumsum() + lengths)[samples]
    series, hours, known_hours, y, value = (column[point_indices] for column in corpus.points)
    rows, ages = samples * series_count + series, cutoff_hours[samples] - hours
    is_visible = (known_hours <= cutoff_hours[samples]) & (ages <= AXIS_HOURS)
    age, sex = (corpus.stays[name].to_numpy(float)[stays] for name in ("age", "sex"))
    if rng:
        hidden_fractions = rng.uniform(0, _MAX_HIDDEN_FRACTION, count) * (rng.random(count) < _HIDING_PROBABILITY)
        is_visible &= (rng.random((count, series_count)) >= hidden_fractions[:, None]).ravel()[rows]
        thinned_fractions = rng.uniform(0, _MAX_THINNED_FRACTION, count) * (rng.random(count) < _THINNING_PROBABILITY)
        is_visible &= rng.random(len(rows)) >= thinned_fractions[samples]
        is_complete = rng.random(count) >= _TRUNCATION_PROBABILITY
        is_visible &= is_complete[samples] | (ages <= rng.uniform(_MIN_LOOKBACK_HOURS, AXIS_HOURS, count)[samples])
        age[rng.random(count) < _HIDDEN_FACT_PROBABILITY], sex[rng.random(count) < _HIDDEN_FACT_PROBABILITY] = np.nan, 0
    points = ScaledChart(series, (1 - ages / AXIS_HOURS).astype("f4"), y, value).select_points(is_visible)
    bounds = np.searchsorted(samples[is_visible], np.arange(count + 1))
    charts = [points.select_points(slice(start, stop)) for start, stop in pairwise(bounds)]
    context = torch.from_numpy(np.column_stack([np.nan_to_num(age), np.isfinite(age), sex, cutoff_hours]).astype("f4"))
    remaining_hours = np.repeat(corpus.stays["end_hours"].to_numpy()[stays] - cutoff_hours, series_count)
    forecasts = _compute_forecasts(rows, -ages, 5 * (y - 0.5), remaining_hours)
    return SampleBatch(charts, encode_context(context).numpy(), forecasts.reshape(count, series_count, -1))


def _compute_forecasts(
    rows: np.ndarray, future_hours: np.ndarray, heights: np.ndarray, remaining_hours: np.ndarray
) -> np.ndarray:
    """Return a row for each item of `remaining_hours`. The other arguments have an item for each point."""
    forecasts = np.full((FORECAST_COUNT, len(remaining_hours)), np.nan, np.float32)
    for index, (start, stop) in enumerate(_MEAN_INTERVALS):
        mask = (future_hours > start) & (future_hours <= stop)
        counts = np.bincount(rows[mask], minlength=len(remaining_hours))
        np.divide(np.bincount(rows[mask], heights[mask], len(counts)), counts, forecasts[index], where=counts > 0)
        forecasts[LEVEL_FORECAST_COUNT + index] = np.where(remaining_hours >= stop, counts > 0, np.nan)
    for index, horizon in enumerate(_EXTREME_HORIZONS):
        mask = (future_hours > 0) & (future_hours <= horizon)
        np.fmin.at(forecasts[len(_MEAN_INTERVALS) + 2 * index], rows[mask], heights[mask])
        np.fmax.at(forecasts[len(_MEAN_INTERVALS) + 2 * index + 1], rows[mask], heights[mask])
    return forecasts.T
