"""One stay's chart as flat arrays of scaled points: the input of augmentation, rendering and feature extraction."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vitimm_core.chart import Chart, Series
from vitimm_core.packed_chart import PackedChart
from vitimm_core.rendering.chart_mismatches import ChartMismatches as ChartMismatches
from vitimm_core.rendering.chart_mismatches import match_layout_series
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.waveform_panels import (
    MEASURE_UNITS,
    decimate_trace,
    resample_signal,
    select_trace,
    standardize_bands,
)

_AUTOSCALE_MARGIN = 0.05
_CARRIED_HOURS = 24
_OUT_OF_RANGE = "points outside the chart's x range"


class ScaledChart(NamedTuple):
    """Each array has shape (point_count,). Points are sorted by series, and then by x."""

    series: np.ndarray
    """Indices into `Layout.series`."""
    x: np.ndarray
    """From 0 at the panel's left edge to 1 at its right edge."""
    y: np.ndarray
    """Heights in [0, 1], and NaN in a waveform's gaps."""
    value: np.ndarray
    """The unscaled values, in each series' unit."""
    cutoff_x: float = 1.0
    """The x of the cut-off: its hour divided by the window's length."""

    def select_points(self, mask: np.ndarray | slice) -> ScaledChart:
        """Return the points that `mask` selects: a boolean mask, an array of indices or a slice."""
        return ScaledChart(self.series[mask], self.x[mask], self.y[mask], self.value[mask], self.cutoff_x)

    def merge_series(self, other: ScaledChart) -> ScaledChart:
        """Return the points of both charts, which must have no series in common."""
        series, x, y, value = (np.concatenate(pair) for pair in zip(self[:4], other[:4], strict=True))
        return ScaledChart(series, x, y, value, self.cutoff_x).select_points(np.argsort(series, kind="stable"))


class ChartBatch(NamedTuple):
    """The concatenated points of several charts, which vectorized code processes in one pass.

    A line is a series of one chart that has points. Lines are sorted by chart, and then by series.
    """

    x: np.ndarray
    y: np.ndarray
    """As in `ScaledChart`, with shape (point_count,)."""
    line_bounds: np.ndarray
    """The index of each line's first point, followed by point_count."""
    line_series: np.ndarray
    line_charts: np.ndarray
    """Each line's index into `Layout.series`, and the index of its chart, with shape (line_count,)."""
    cutoff_x: np.ndarray
    """With shape (chart_count,)."""

    @classmethod
    def from_charts(cls, charts: Sequence[ScaledChart], omits_zeros: np.ndarray | None = None) -> ChartBatch:
        """Concatenate `charts`, of which there must be at least one.

        `omits_zeros` has shape (series_count,), and marks the series whose points of value 0 are left out.
        """
        *columns, values, cutoff_x = zip(*charts, strict=True)
        chart_ends = np.cumsum(list(map(len, values)))
        point_series, x, y = map(np.concatenate, columns)
        if omits_zeros is not None:
            indices = np.flatnonzero(~omits_zeros.take(point_series) | (np.concatenate(values) != 0))
            point_series, x, y, chart_ends = (
                point_series[indices],
                x[indices],
                y[indices],
                indices.searchsorted(chart_ends),
            )
        is_bound = np.ones(len(point_series) + 1, bool)
        np.not_equal(point_series[1:], point_series[:-1], out=is_bound[1:-1])
        is_bound[chart_ends] = True
        bounds = np.flatnonzero(is_bound)
        line_series, line_charts = point_series[bounds[:-1]].astype(np.intp), chart_ends.searchsorted(bounds[1:])
        return cls(x, y, bounds, line_series, line_charts, np.array(cutoff_x, float))


type BuildChartBatch = Callable[[Sequence[ScaledChart]], ChartBatch]


def find_group_bounds(group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last index, inclusive, of each run of consecutive equal values in `group_ids`."""
    if not len(group_ids):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    boundaries = np.flatnonzero(group_ids[1:] != group_ids[:-1])
    return np.concatenate([[0], boundaries + 1]), np.concatenate([boundaries, [len(group_ids) - 1]])


def scale_chart(
    chart: Chart,
    layout: Layout,
    cutoff_x: float = 1.0,
    mismatches: ChartMismatches | None = None,
    masked_series_indices: Collection[int] = (),
) -> ScaledChart:
    """Scale the raw values of `chart` by `layout`, and record their differences in `mismatches`.

    `masked_series_indices` are the indices into `layout.series` of series to omit.
    """
    mismatches = mismatches or ChartMismatches()
    packed, series = match_layout_series(chart.pack(), layout, mismatches, masked_series_indices)
    if layout.has_waveforms and len(series):
        series, raw_x, value, y = _scale_lines(packed, series, layout, mismatches, masked_series_indices)
    else:
        raw_x, value = packed.x, packed.y.astype(np.float32)
        y = layout.scales.compute_heights(series, value)
    scaled = ScaledChart(series, x := layout.scales.scale_x(series.astype(np.intp), raw_x), y, value, cutoff_x)

    is_finite, is_in_range = np.isfinite(value), (x >= 0) & (x <= 1)
    if np.count_nonzero(is_finite & is_in_range) < len(x):
        scaled.y[~is_finite] = scaled.value[~is_finite] = np.nan
        is_valid = is_finite | layout.arrays.is_waveform[series]  # a waveform keeps NaN as a gap
        mismatches.dropped_counts[_OUT_OF_RANGE] += int((is_valid & ~is_in_range).sum())
        scaled = scaled.select_points(is_valid & is_in_range)
    sort_keys = scaled.series * 2.0 + scaled.x
    if np.count_nonzero(sort_keys[1:] < sort_keys[:-1]):
        scaled = scaled.select_points(np.argsort(sort_keys, kind="stable"))
    return scaled


def carry_earlier_points(chart: Chart) -> Chart:
    """Return `chart` with each series' last sample of the `_CARRIED_HOURS` before hour 0 moved to hour 0."""
    packed = chart.pack()
    if not np.count_nonzero(is_early := packed.x < 0):
        return Chart.from_packed(packed)
    table, series, x, y, _ = packed
    is_sampled = table.has_time_axis & (table.kinds == "samples")
    indices = np.flatnonzero(is_early & (x >= -_CARRIED_HOURS) & np.isfinite(y) & is_sampled[series])
    indices = indices[np.lexsort([y[indices], x[indices], series[indices]])]
    is_carried = np.zeros(len(x), bool)
    is_carried[indices[find_group_bounds(series[indices])[1]]] = True
    packed = PackedChart(table, series, np.where(is_carried, 0, x), y, None)
    return Chart.from_packed(packed.select_points(np.argsort(series * 2 - is_carried, kind="stable")))


def shift_time_axis(chart: Chart, start_hours: float) -> Chart:
    """Return `chart` with x in hours since `start_hours`, in the panels that have a time axis."""
    if not start_hours:
        return chart
    packed = chart.pack()
    return Chart.from_packed(packed._replace(x=packed.x - (packed.table.has_time_axis * start_hours)[packed.series]))


def _scale_lines(
    chart: PackedChart,
    indices: np.ndarray,
    layout: Layout,
    mismatches: ChartMismatches,
    masked_series_indices: Collection[int],
) -> tuple[np.ndarray, ...]:
    """Return the series, raw x, values and heights of a chart with waveforms, which are scaled one line at a time.

    `indices` has each point's index into `layout.series`.
    """
    lines = [(np.empty(0, np.int16), np.empty(0), *np.empty((2, 0), np.float32))]
    for first in find_group_bounds(chart.series)[0]:
        series = chart.extract_series(chart.series[first])
        for index, x, y in _iter_lines(series, int(indices[first]), layout, mismatches):
            if len(y) and index not in masked_series_indices:
                knots, value = layout.knots[index], np.asarray(y, np.float32)
                heights = np.interp(value, *knots) if len(knots[0]) else _autoscale(value)
                lines.append((np.full(len(y), index, np.int16), x, value, heights.astype(np.float32, copy=False)))
    return tuple(map(np.concatenate, zip(*lines, strict=True)))


def _iter_lines(
    series: Series, index: int, layout: Layout, mismatches: ChartMismatches
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield (index into `layout.series`, raw x, raw y) for `series`, which is at `index`, and its derived series."""
    if index not in layout.derived_indices:
        yield index, series.x, series.y
        return
    x, y = select_trace(series, layout.panels[layout.series[index].panel].x_limits)
    if len(x) < len(series.x):
        mismatches.dropped_counts[_OUT_OF_RANGE] += len(series.x) - len(x)
    yield index, *decimate_trace(x, y)
    if not (signal := resample_signal(x, y)):
        if np.isfinite(y).any():
            mismatches.dropped_counts["derived panels of waveforms too short to analyse"] += len(MEASURE_UNITS)
        return
    curves = signal.compute_curves()
    for derived_index in layout.derived_indices[index]:
        derived = layout.series[derived_index]
        curve, (low, high) = curves[derived.measure], layout.panels[derived.panel].x_limits
        is_in_range = (curve.x >= low) & (curve.x <= high)  # another sample rate or length gives other bands
        yield derived_index, curve.x[is_in_range], standardize_bands(*curve, derived.band_statistics)[is_in_range]


def _autoscale(values: np.ndarray) -> np.ndarray:
    """Min-max scale `values` to heights, with a margin at both ends."""
    finite_values = values[np.isfinite(values)]
    if not len(finite_values) or (low := finite_values.min()) == (high := finite_values.max()):
        return np.full(len(values), 0.5)
    return _AUTOSCALE_MARGIN + (values - low) * ((1 - 2 * _AUTOSCALE_MARGIN) / (high - low))
