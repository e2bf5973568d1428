"""Plots a scaled chart as a labelled matplotlib figure, for previews and explanations."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart

_TITLE_STYLE: dict[str, Any] = {"fontsize": 7, "parse_math": False, "weight": "bold", "va": "bottom"}
_LABEL_STYLE: dict[str, Any] = {"fontsize": 6, "parse_math": False, "va": "top"}


def create_labelled_figure(chart: ScaledChart, layout: Layout, start_hours: float = 0.0) -> Figure:
    """Return a figure with the model's grid and scales, plus names, units and value ranges.

    `start_hours` is the hour at the left edge of a time axis.

    All panels share one Axes, in which a grid cell is a unit square and the origin is at the top left. That renders
    ten times faster than one Axes per panel, and lets an overlay cover the whole grid.
    """
    row_count, column_count = layout.row_count, layout.column_count
    figure = Figure(figsize=(max(1.75 * column_count, 7), row_count * (1.25 if column_count > 1 else 0.7) + 0.2))
    axes = figure.add_axes((0.005, 0.005, 0.99, 0.99), xlim=(0, column_count), ylim=(row_count, 0))
    axes.set_axis_off()
    bounds = [get_panel_bounds(layout, index) for index in range(len(layout.panels))]
    borders = np.array([[(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0), (np.nan,) * 2] for x0, x1, y0, y1 in bounds])
    axes.plot(*borders.reshape(-1, 2).T, color="0.75", linewidth=0.6)

    present_indices = np.unique(chart.series)
    for panel_index, panel in enumerate(layout.panels):
        left, right, top, bottom = bounds[panel_index]
        axes.text(left, top - 0.02, truncate_text(panel.name, max(27, 110 // column_count)), **_TITLE_STYLE)
        if panel_index >= len(layout.panels) - column_count or not panel.has_time_axis:
            low, high = (limit + start_hours * panel.has_time_axis for limit in panel.x_limits)
            x_label = f"{low:g} to {high:g} {panel.x_unit}"
            axes.text(right, bottom + 0.01, x_label, ha="right", color="0.4", **_LABEL_STYLE)
        series_indices = present_indices[layout.arrays.panel[present_indices] == panel_index]
        for label_row, series_index in enumerate(series_indices):
            _plot_series(axes, layout, series_index, chart.select_points(chart.series == series_index), label_row)
    return figure


def get_panel_bounds(layout: Layout, panel_index: int) -> tuple[float, float, float, float]:
    """Return (left, right, top, bottom) of a panel's plot area, in the data coordinates of the labelled figure."""
    row, column = divmod(panel_index, layout.column_count)
    return column + 0.03, column + 0.97, row + (0.15 if layout.column_count > 1 else 0.24), row + 0.9


def _plot_series(axes: Axes, layout: Layout, series_index: int, points: ScaledChart, label_row: int) -> None:
    series = layout.series[series_index]
    panel = layout.panels[series.panel]
    left, right, top, bottom = get_panel_bounds(layout, series.panel)

    def compute_y(heights: np.ndarray) -> np.ndarray:
        return bottom - (0.04 + 0.92 * heights) * (bottom - top)

    colour = tuple(0.75 * channel for channel in series.colour)  # darkened, because pale text is unreadable
    marker = "." if series.kind == "samples" else ""
    axes.plot(left + points.x * (right - left), compute_y(points.y), color=colour, linewidth=0.8, marker=marker, ms=3)
    if series.values and label_row == 0 and panel.guides:
        guide_y = compute_y(np.repeat([series.compute_height(guide) for guide in panel.guides], 3))
        axes.plot(np.tile([left, right, np.nan], len(panel.guides)), guide_y, "--", color="0.55", linewidth=0.5)
    if np.isfinite(points.value).any():
        low, high = (f"{value:.4g}" for value in (np.nanmin(points.value), np.nanmax(points.value)))
        value_range = high if low == high or series.kind == "cumulative" else f"{low} to {high}"
        prefix = "" if series.name == panel.name else f"{series.name[:24]} "
        label = f"{prefix}{value_range} {series.unit}"
        axes.text(left + 0.01, top + 0.02 + 0.09 * label_row, label, color=colour, **_LABEL_STYLE)


def truncate_text(text: str, max_length: int) -> str:
    """Collapse whitespace, and truncate with an ellipsis to at most `max_length` characters."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
