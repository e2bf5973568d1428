"""A chart of a whole stay, from which the chart at any cut-off is sliced."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from vitimm_core.chart import Chart
from vitimm_core.rendering.chart_mismatches import ChartMismatches, match_layout_series
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart


class TimelineChart(NamedTuple):
    """Each array has shape (point_count,). Points are sorted by series, and then by hour.

    `series`, `y` and `value` are as in `ScaledChart`.
    """

    series: np.ndarray
    hours: np.ndarray
    known_hours: np.ndarray
    """The first cut-off at which each point is visible."""
    y: np.ndarray
    value: np.ndarray

    @classmethod
    def from_chart(
        cls, chart: Chart, layout: Layout, mismatches: ChartMismatches, masked_series_indices: Collection[int]
    ) -> TimelineChart:
        """The arguments are those of `scale_chart`. Every panel of `layout` must have a time axis and no waveform."""
        packed, series = match_layout_series(chart.pack(), layout, mismatches, masked_series_indices)
        hours, value = packed.x, packed.y.astype(np.float32)
        known_hours = hours if packed.known_x is None else np.fmax(hours, packed.known_x)
        order = np.lexsort([hours, series])
        order = order[np.isfinite(value + hours)[order]]
        series, value = series[order], value[order]
        return cls(series, hours[order], known_hours[order], layout.scales.compute_heights(series, value), value)

    def slice_window(self, cutoff_hours: float, window: float) -> ScaledChart:
        """Return the points that are known at `cutoff_hours` and are in the `window` hours that end there."""
        start_hours = cutoff_hours - window
        indices = ((self.known_hours <= cutoff_hours) & (self.hours >= start_hours)).nonzero()[0]
        x = ((self.hours[indices] - start_hours) / window).astype(np.float32)
        return ScaledChart(self.series[indices], x, self.y[indices], self.value[indices])

    def find_latest_hours(self, cutoff_hours: np.ndarray) -> np.ndarray:
        """Return the hour of the latest point that is known at each of `cutoff_hours`, or minus infinity."""
        order = np.argsort(self.known_hours)
        running_maxima = np.maximum.accumulate(np.r_[-np.inf, self.hours[order]])
        return running_maxima[np.searchsorted(self.known_hours[order], cutoff_hours, "right")]
