"""The patient timeline: a stay's series and studies on one time axis, with a lane for each.

A series' lane depends only on what its chart declares (`Series.kind`, `Panel.guides`) and on its frequency.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitimm_core.explanation.formatting import format_number, format_value_range
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.samples import Sample
from vitimm_core.rendering.figure import truncate_text
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart, find_group_bounds
from vitimm_core.stay import Stay

# Lengths are in inches.
_FIGURE_WIDTH, _LEFT_MARGIN, _RIGHT_MARGIN, _HEADING_HEIGHT, _VERTICAL_MARGIN = 9.0, 1.75, 1.45, 0.3, 0.42
_AXES_WIDTH = _FIGURE_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN
_MAX_FREQUENT_INTERVAL_HOURS = 3.0  # separates vitals from labs, which even the sickest patients seldom have this often
_MIN_FREQUENT_VALUE_COUNT = 3
_MAX_STEP_HOURS = 0.1  # a shorter rise can be a step: MIMIC records a bolus as an infusion of one minute
_MIN_LABEL_SPACING = 0.055  # as a fraction of the time axis
_TEXT_STYLE: dict[str, Any] = {"fontsize": 8, "parse_math": False, "va": "center"}


class _LaneType(NamedTuple):
    heading: str
    color: str
    height: float
    render_lane: Callable[[Axes, _Lane, float], str]
    """Renders a lane centred on the given y, and returns its summary for the right margin."""


@dataclass(frozen=True)
class _Lane:
    type: _LaneType
    name: str
    unit: str
    hours: np.ndarray
    values: np.ndarray
    start_hours: float
    """The hour at which the time axis starts."""
    guides: Sequence[float] = ()
    """Exactly two guides are taken as the normal range."""


def build_timeline_figure(stay: Stay, modalities: Sequence[FittedModality], sample: Sample) -> Figure | None:
    """Return the timeline of the charts in `sample` and the studies of `stay`, or None if it would have no lane."""
    start_hours = modalities[0].compute_window_start(stay.cutoff, stay.window) if modalities else stay.window_start
    all_lanes = [lane for modality in modalities for lane in _iter_chart_lanes(modality, sample, stay, start_hours)]
    all_lanes += _build_study_lanes(stay, start_hours)
    if not all_lanes:
        return None
    lanes_by_type = {key: lanes for key in _LANE_TYPES if (lanes := [lane for lane in all_lanes if lane.type is key])}
    axes_height = sum(_HEADING_HEIGHT + len(lanes) * lane_type.height for lane_type, lanes in lanes_by_type.items())
    figure = Figure(figsize=(_FIGURE_WIDTH, axes_height + 2 * _VERTICAL_MARGIN - 0.2))
    axes = _add_time_axes(figure, start_hours, stay.window, axes_height)
    top = 0.0
    for (heading, color, height, render_lane), lanes in lanes_by_type.items():
        top += _HEADING_HEIGHT
        _add_margin_text(axes, -_LEFT_MARGIN + 0.05, top - 0.11, heading, color=color, weight="bold", fontsize=9)
        for index, lane in enumerate(lanes):
            if index % 2 == 0:
                axes.axhspan(top, top + height, color="#f1f4f8", linewidth=0, zorder=0)
            summary = render_lane(axes, lane, top + height / 2)
            _add_margin_text(axes, -0.08, top + height / 2, truncate_text(lane.name, 27), ha="right")
            _add_margin_text(axes, _AXES_WIDTH + 0.08, top + height / 2, summary, color="#566170")
            top += height
    return figure


def _iter_chart_lanes(modality: FittedModality, sample: Sample, stay: Stay, start_hours: float) -> Iterator[_Lane]:
    charts = [image for image in sample.images.get(modality.name, ()) if isinstance(image, ScaledChart)]
    if not (layout := modality.layout) or not charts:
        return
    chart = reduce(partial(_merge_charts, layout), charts)
    chart = chart.select_points(layout.arrays.has_time_axis[chart.series] & np.isfinite(chart.value))
    min_frequent_count = max(min(stay.cutoff, stay.window) / _MAX_FREQUENT_INTERVAL_HOURS, _MIN_FREQUENT_VALUE_COUNT)
    for first, last in zip(*find_group_bounds(chart.series), strict=True):
        series = layout.series[chart.series[first]]
        hours, values = (
            start_hours + chart.x[first : last + 1].astype(float) * stay.window,
            chart.value[first : last + 1],
        )
        is_frequent = len(hours) >= min_frequent_count or series.kind == "waveform"
        lane_type = _CUMULATIVE if series.kind == "cumulative" else _FREQUENT if is_frequent else _OCCASIONAL
        yield _Lane(lane_type, series.name, series.unit, hours, values, start_hours, layout.panels[series.panel].guides)


def _merge_charts(layout: Layout, earlier: ScaledChart, later: ScaledChart) -> ScaledChart:
    """Return the points of both charts that are on the time axis, ordered by series and then by x.

    Totals cannot be interleaved, so a cumulative series in `later` replaces that in `earlier`.
    """
    is_replaced = layout.arrays.is_cumulative[earlier.series] & np.isin(earlier.series, later.series)
    series, x, y, value = map(np.concatenate, zip(earlier.select_points(~is_replaced)[:4], later[:4], strict=True))
    chart = ScaledChart(series, x, y, value)
    chart = chart.select_points(layout.arrays.has_time_axis[chart.series])
    return chart.select_points(np.lexsort([chart.x, chart.series]))


def _build_study_lanes(stay: Stay, start_hours: float) -> list[_Lane]:
    hours_by_kind: dict[str, list[float]] = {}
    for study in stay.studies:
        hours_by_kind.setdefault(study.kind, []).append(study.hours)
    return [
        _Lane(_STUDIES, kind, "", np.array(hours), np.ones(len(hours)), start_hours)
        for kind, hours in hours_by_kind.items()
    ]


def _add_time_axes(figure: Figure, start_hours: float, window: float, axes_height: float) -> Axes:
    """Add axes whose x is in hours, and whose y is in inches from the top."""
    scale = np.tile(figure.get_size_inches(), 2)
    axes = figure.add_axes(tuple((_LEFT_MARGIN, _VERTICAL_MARGIN, _AXES_WIDTH, axes_height) / scale))
    axes.set(xlim=(start_hours - 0.025 * window, start_hours + 1.025 * window), ylim=(axes_height, 0), yticks=[])
    ticks = start_hours + np.linspace(0, window, 9)
    axes.set_xticks(ticks, [f"{hour:g}".replace("-", "−") for hour in ticks])
    axes.set_xlabel("Hours since the stay's start", fontsize=8)
    axes.tick_params(labelsize=8, labeltop=True, length=0)
    axes.spines[:].set_visible(False)
    axes.vlines(ticks[::2], 0, axes_height, color="#d9dee5", linewidth=0.6, zorder=1)
    if start_hours < 0:
        axes.axvline(0, color="#566170", linewidth=0.8, linestyle="--", zorder=1)
    return axes


def _add_margin_text(axes: Axes, x_inches: float, y: float, text: str, **style: Any) -> None:
    """Add `text` at `x_inches` from the left end of the time axis."""
    axes.text(x_inches / _AXES_WIDTH, y, text, transform=axes.get_yaxis_transform(), **_TEXT_STYLE | style)


def _render_frequent_lane(axes: Axes, lane: _Lane, center_y: float) -> str:
    """Render a line that spans its own range."""
    low, high = lane.values.min(), lane.values.max()
    scaled_values = (lane.values - (low + high) / 2) / ((high - low) or 1)
    y = center_y - 0.75 * lane.type.height * scaled_values
    axes.plot(lane.hours, y, color=lane.type.color, linewidth=1, marker="." if len(y) < 30 else "", ms=3)
    return format_value_range(lane.values, lane.unit)


def _render_occasional_lane(axes: Axes, lane: _Lane, center_y: float) -> str:
    """Render a tick and a label for each value, in bold if abnormal. Of overlapping labels, only the latest is kept."""
    min_spacing, last_label_hour = _MIN_LABEL_SPACING * (axes.get_xlim()[1] - lane.start_hours), np.inf
    low, high = map(np.float32, sorted(lane.guides) if len(lane.guides) == 2 else (-np.inf, np.inf))
    for hour, value in zip(lane.hours[::-1], lane.values[::-1], strict=True):
        if last_label_hour - hour >= min_spacing:
            last_label_hour, weight = hour, "normal" if low <= value <= high else "bold"
            label = format_number(value)
            axes.text(hour, center_y, label, ha="center", color=lane.type.color, weight=weight, **_TEXT_STYLE)
    axes.plot(lane.hours, np.full(len(lane.hours), center_y + 0.08), "|", color=lane.type.color, ms=2.5)
    return format_value_range(lane.values, lane.unit)


def _render_cumulative_lane(axes: Axes, lane: _Lane, center_y: float) -> str:
    """Render a step as a square whose area shows the amount, and a slope as a bar whose thickness shows the rate."""
    amounts, durations = np.diff(lane.values, prepend=0), np.diff(lane.hours, prepend=lane.hours[0])
    is_long, color = durations > _MAX_STEP_HOURS, lane.type.color
    max_rate = np.max(amounts[is_long] / durations[is_long], initial=0)
    is_step = ~is_long & (amounts > 2 * max_rate * durations)
    is_slope = (amounts > 0) & ~is_step
    if is_step.any():
        areas = 6 + 44 * amounts[is_step] / amounts[is_step].max()
        axes.scatter(lane.hours[is_step], np.full(is_step.sum(), center_y), areas, color, marker="s", lw=0, zorder=3)
    if is_slope.any():
        rates, ends = amounts[is_slope] / durations[is_slope], lane.hours[is_slope]
        thicknesses = 1 + 7 * rates / rates.max()
        axes.hlines([center_y] * len(ends), ends - durations[is_slope], ends, color, linewidths=thicknesses, alpha=0.6)
    return f"{format_value_range(lane.values[-1:], lane.unit)} in all"


def _render_study_lane(axes: Axes, lane: _Lane, center_y: float) -> str:
    """Render a cross for each study, and one arrowhead at the start of the axis for all that precede it."""
    is_prior = lane.hours < lane.start_hours
    for hours, marker in ((lane.hours[~is_prior], "x"), (np.full(int(is_prior.any()), lane.start_hours), "<")):
        axes.plot(hours, np.full(len(hours), center_y), marker, color=lane.type.color, ms=5)
    prior_count = f", of them {is_prior.sum()} before hour {lane.start_hours:g}" if is_prior.any() else " in all"
    return f"{len(is_prior)}{prior_count}"


_FREQUENT = _LaneType("Frequent values", "#0072b2", 0.3, _render_frequent_lane)
_OCCASIONAL = _LaneType("Occasional values", "#007a5a", 0.19, _render_occasional_lane)
_CUMULATIVE = _LaneType("Cumulative amounts", "#b35900", 0.19, _render_cumulative_lane)
_STUDIES = _LaneType("Studies", "#1b2430", 0.19, _render_study_lane)
_LANE_TYPES = (_FREQUENT, _OCCASIONAL, _CUMULATIVE, _STUDIES)
