"""A chart as flat arrays of raw points, so that the core's cost does not grow with the number of series."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from vitimm_core.chart import Chart, Panel, Series


class SeriesTable:
    """A chart's series in order, whatever their points. All charts from one `Chart.replace_points` share a table."""

    def __init__(self, chart: Chart) -> None:
        self.panels, self.columns = list(chart.panels), chart.columns
        self.entries = [(panel, series) for panel in self.panels for series in panel.series]
        self.layout_match: Any = None
        """The last result of `rendering.chart_mismatches`, which depends only on the table and the layout."""

    @cached_property
    def has_time_axis(self) -> np.ndarray:
        return np.array([not panel.x_limits for panel, _ in self.entries], bool)

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.array([series.kind for _, series in self.entries], str)


class PackedChart(NamedTuple):
    """Each array has shape (point_count,). Points are sorted by series, and keep their order within it."""

    table: SeriesTable
    series: np.ndarray
    """Indices into `table.entries`."""
    x: np.ndarray
    y: np.ndarray
    known_x: np.ndarray | None
    """None if it equals `x`."""

    @classmethod
    def from_series(cls, table: SeriesTable) -> PackedChart:
        """Concatenate the points that the series of `table` hold."""
        lengths = [len(series.y) for _, series in table.entries]
        lines = [series for (_, series), length in zip(table.entries, lengths, strict=True) if length]
        if not lines:
            return cls(table, np.empty(0, np.intp), np.empty(0), np.empty(0, np.float32), None)
        x, known_x = _convert_coordinates(np.concatenate([line.x for line in lines]), "x"), None
        y = np.concatenate([np.asarray(line.y, np.float32) for line in lines])
        if any(line.known_x is not None for line in lines):
            known_x = np.concatenate([line.x if line.known_x is None else line.known_x for line in lines])
            known_x = _convert_coordinates(known_x, "known_x")
        return cls(table, np.arange(len(lengths)).repeat(lengths), x, _check_dimensions(y, "y"), known_x)

    @classmethod
    def from_points(cls, table: SeriesTable, series_indices: Any, x: Any, y: Any, known_x: Any) -> PackedChart:
        """The arguments are those of `Chart.replace_points`."""
        series = np.asarray(series_indices, np.intp)
        x, y = _convert_coordinates(x, "x"), _convert_coordinates(y, "y")
        known_x = None if known_x is None else _convert_coordinates(known_x, "known_x")
        if not series.shape == x.shape == y.shape == (x if known_x is None else known_x).shape:
            raise ValueError("series_indices, x, y and known_x must have the same length")
        if np.count_nonzero(is_invalid := series.view(np.uintp) >= len(table.entries)):
            raise ValueError(
                f"series_indices has {series[is_invalid][0]}, and the chart has {len(table.entries)} series"
            )
        order = series.astype(np.min_scalar_type(len(table.entries))).argsort(kind="stable")  # a radix sort if narrow
        return cls(table, series, x, y, known_x).select_points(order)

    def select_points(self, mask: np.ndarray) -> PackedChart:
        """Return the points that `mask` selects: a boolean mask or an array of indices."""
        known_x = None if self.known_x is None else self.known_x[mask]
        return PackedChart(self.table, self.series[mask], self.x[mask], self.y[mask], known_x)

    def extract_series(self, index: int) -> Series:
        """Return the series at `index` of `table.entries`, with its points."""
        points = slice(*self.series.searchsorted([index, index + 1]))
        known_x = None if self.known_x is None else self.known_x[points]
        return replace(self.table.entries[index][1], x=self.x[points], y=self.y[points], known_x=known_x)

    def build_panels(self) -> list[Panel]:
        series = map(self.extract_series, range(len(self.table.entries)))
        return [replace(panel, series=[next(series) for _ in panel.series]) for panel in self.table.panels]


def _convert_coordinates(values: Any, name: str) -> np.ndarray:
    if (array := np.asarray(values)).dtype.kind in "mM":
        raise TypeError(f"a series' {name} has the type {array.dtype}. Convert it to numbers, such as hours")
    return _check_dimensions(array.astype(float, copy=False), name)


def _check_dimensions(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim != 1:
        raise ValueError(f"a series' {name} has {array.ndim} dimensions, and must have 1")
    return array
