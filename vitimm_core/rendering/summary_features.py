"""Summary statistics of a chart's series, as tabular features for boosted trees and linear models."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ChartBatch, ScaledChart, find_group_bounds

_X_INTERVALS = ((0.0, 1.0), (0.0, 0.5), (0.5, 1.0), (0.75, 1.0))
_RECENT_X_INTERVALS = ((0.0, 1.0), (0.5, 1.0), (0.75, 1.0), (0.875, 1.0))
_STATISTIC_COUNT = 9
_CHUNK_SIZE = 64  # the charts summarized together, so that their arrays stay in the CPU cache
SUMMARY_FEATURE_COUNT = len(_X_INTERVALS) * _STATISTIC_COUNT + 1
PRIMARY_FEATURE_MASK = np.isin(np.arange(SUMMARY_FEATURE_COUNT), [1, 3, 5, 6, 8])
"""Selects a series' last value, mean, minimum, maximum and log count over the whole window."""
RECENT_PRIMARY_FEATURE_MASK = PRIMARY_FEATURE_MASK | np.isin(
    np.arange(SUMMARY_FEATURE_COUNT), [7, 11, 20, 21, 26, 30, 32, 33, 36]
)
"""For `favours_recent`. It adds the spread, the changes over the last half and quarter, the last quarter's mean and
count, the last eighth's mean and extremes, and the x of the last point."""


def extract_summary_features(
    charts: Sequence[ScaledChart | None], layout: Layout, favours_recent: bool = False
) -> np.ndarray:
    """Return features of shape (len(charts), series_count, SUMMARY_FEATURE_COUNT), with NaN where there is no point.

    They are computed from heights, which are bounded, so that no outlier dominates. Each series has nine statistics
    for the whole window, each half and the last quarter, followed by the x of its last point. A waveform has the nine
    statistics of its whole length, followed by its mean in 28 equal bins. With `favours_recent`, the intervals are the
    whole window and its last half, quarter and eighth.
    """
    series_count = len(layout.series)
    table = np.full((len(charts) * series_count, SUMMARY_FEATURE_COUNT), np.nan, np.float32)
    intervals = _RECENT_X_INTERVALS if favours_recent else _X_INTERVALS
    present = ((index, chart) for index, chart in enumerate(charts) if chart is not None)
    for chunk in batched(present, _CHUNK_SIZE):
        chart_indices, chunk_charts = zip(*chunk, strict=True)
        batch = ChartBatch.from_charts(chunk_charts)
        point_counts = np.diff(batch.line_bounds)
        rows = (np.array(chart_indices)[batch.line_charts] * series_count + batch.line_series).repeat(point_counts)
        is_waveform = layout.arrays.is_waveform[batch.line_series].repeat(point_counts)
        mask = slice(None) if (is_finite := np.isfinite(batch.y)).all() else is_finite
        _write_features(table, intervals, rows[mask], batch.x[mask], batch.y[mask], is_waveform[mask])
    return table.reshape(len(charts), series_count, SUMMARY_FEATURE_COUNT)


def fill_absent_series(features: np.ndarray, layout: Layout, series_indices: Sequence[int]) -> None:
    """Give each absent series of `series_indices` the features of its training median, in place.

    `features` is from `extract_summary_features`. The counts stay NaN, so the absence can still be learnt.
    """
    has_points = ~np.isnan(features[:, :, 0])
    for index in series_indices:
        height = layout.series[index].compute_height(layout.series[index].median)
        statistics = [height, height, 0, height, height, height, height, 0, np.nan]
        features[~has_points[:, index] & has_points.any(axis=1), index, :-1] = statistics * len(_X_INTERVALS)


def _write_features(
    table: np.ndarray,
    intervals: Sequence[tuple[float, float]],
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    is_waveform: np.ndarray,
) -> None:
    """All arguments but `table` and `intervals` have an entry for each point."""
    # Heights are not negative, so the bits of their float32 values sort as the values do.
    keys = rows << 32 | np.abs(y, dtype=np.float32).view(np.uint32)
    for index, (start, stop) in enumerate(intervals):
        mask = (x >= start) & (x <= stop)
        if index:
            mask &= ~is_waveform
        if len(interval_keys := keys[mask]):
            columns = slice(index * _STATISTIC_COUNT, (index + 1) * _STATISTIC_COUNT)
            interval_rows, statistics = _compute_statistics(interval_keys)
            table[interval_rows, columns] = statistics
    _, last = find_group_bounds(rows)
    table[rows[last], -1] = x[last]
    if is_waveform.any():
        bin_count = SUMMARY_FEATURE_COUNT - _STATISTIC_COUNT
        bins = np.minimum((x * bin_count).astype(int), bin_count - 1)
        flat_indices = (rows * SUMMARY_FEATURE_COUNT + _STATISTIC_COUNT + bins)[is_waveform]
        first, last = find_group_bounds(flat_indices)
        table.ravel()[flat_indices[first]] = np.add.reduceat(y[is_waveform].astype(float), first) / (last - first + 1)


def _compute_statistics(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct table rows of `keys`, and the statistics of each. `keys` is sorted in place.

    Each key holds a point's table row in its upper 32 bits, and its float32 height in the lower ones.
    """
    first, last = find_group_bounds(keys >> 32)
    counts, y = last - first + 1, _extract_heights(keys)
    mean = np.add.reduceat(y, first) / counts
    std = np.sqrt(np.add.reduceat((y - np.repeat(mean, counts)) ** 2, first) / counts)
    keys.sort()
    ranks = np.array([first, (first + last) // 2, (first + last + 1) // 2, last])
    minimum, lower_median, upper_median, maximum = _extract_heights(keys[ranks])
    median, first_y, last_y = (lower_median + upper_median) / 2, y[first], y[last]
    statistics = [first_y, last_y, last_y - first_y, mean, median, minimum, maximum, std, np.log(counts)]
    return keys[first] >> 32, np.array(statistics, np.float32).T


def _extract_heights(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.uint32).view(np.float32).astype(float)
