"""A chart's layout: its grid and the scale of each series, fitted on the training split and equal for all stays.

A height is a scaled value: 0 at the bottom of a panel, and 1 at its top.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import BaseModel

from vitimm_core.chart import Chart, Marker, Panel, Series, SeriesKind
from vitimm_core.concepts.units import list_distinct_units
from vitimm_core.errors import UserError
from vitimm_core.limits import check_limit
from vitimm_core.rendering.chart_survey import ChartSurvey, make_series_key
from vitimm_core.rendering.series_scales import SeriesScales
from vitimm_core.rendering.waveform_panels import MEASURE_UNITS, BandStatistics, DerivedPanel, WaveformSurvey

_QUANTILE_COUNT = 129
_MIN_QUANTILE = 0.002
_EDGE_Z_SCORE = 2.95  # from a panel's centre to its edge, under the rank scale
_MAX_LEVEL_COUNT = 15


class PanelLayout(BaseModel):
    name: str
    guides: list[float]
    x_limits: tuple[float, float]
    x_unit: str
    has_time_axis: bool
    """Whether x is in hours since the start of the window."""


class SeriesLayout(BaseModel):
    name: str
    panel: int
    """An index into `Layout.panels`."""
    slot: int
    """The series' index within its panel."""
    kind: SeriesKind
    unit: str
    colour: tuple[float, float, float]
    marker: Marker
    values: list[float]
    heights: list[float]
    """The knots of a piecewise linear scale from `values` to `heights`. Both are empty for an autoscaled waveform."""
    median: float
    mean: float
    std: float
    levels: list[float]
    """The distinct values of an ordinal series, which has only a few integer values. Otherwise empty."""
    source: int | None = None
    """For a derived series, the index into `Layout.series` of the waveform that it is computed from."""
    measure: str = ""
    """For a derived series, its key in `MEASURE_UNITS`."""
    band_statistics: BandStatistics = []
    """Empty unless `measure` is `peaks`."""
    concept: str = ""

    def compute_height(self, value: float) -> float:
        """Scale `value`, which is in `unit`, to a height in [0, 1]."""
        return float(np.interp(value, self.values, self.heights)) if self.values else 0.5


@dataclass(frozen=True)
class SeriesArrays:
    """Attributes of `Layout.series` as arrays of shape (series_count,), which `ScaledChart.series` indexes."""

    panel: np.ndarray
    slot: np.ndarray
    has_time_axis: np.ndarray
    is_cumulative: np.ndarray
    is_waveform: np.ndarray
    is_derived: np.ndarray
    source: np.ndarray
    """The index of a derived series' waveform, and any other series' own index."""


class Layout(BaseModel):
    panels: list[PanelLayout]
    """In row-major order."""
    series: list[SeriesLayout]
    """The plugin's series, and then the derived ones."""
    column_count: int

    @property
    def row_count(self) -> int:
        return math.ceil(len(self.panels) / self.column_count)

    @cached_property
    def slot_count(self) -> int:
        """The largest number of series in one panel."""
        return 1 + max(series.slot for series in self.series)

    @cached_property
    def series_indices(self) -> dict[tuple[str, str], int]:
        """The index into `series` of each of the plugin's series, by its key from `make_series_key`."""
        return {
            make_series_key(self.panels[series.panel].name, series.name): index
            for index, series in enumerate(self.series)
            if series.source is None
        }

    @cached_property
    def derived_indices(self) -> dict[int, list[int]]:
        """For each waveform that has derived series, their indices into `series`."""
        indices = defaultdict(list)
        for index, series in enumerate(self.series):
            if series.source is not None:
                indices[series.source].append(index)
        return dict(indices)

    @cached_property
    def knots(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each series, its (values, heights) as arguments for `np.interp`."""
        return [(np.array(series.values), np.array(series.heights)) for series in self.series]

    @cached_property
    def scales(self) -> SeriesScales:
        return SeriesScales(self.knots, [self.panels[series.panel].x_limits for series in self.series])

    @cached_property
    def has_waveforms(self) -> bool:
        return any(series.kind == "waveform" for series in self.series)

    @cached_property
    def arrays(self) -> SeriesArrays:
        kinds = np.array([series.kind for series in self.series])
        sources = [index if series.source is None else series.source for index, series in enumerate(self.series)]
        return SeriesArrays(
            panel=np.array([series.panel for series in self.series]),
            slot=np.array([series.slot for series in self.series]),
            has_time_axis=np.array([self.panels[series.panel].has_time_axis for series in self.series]),
            is_cumulative=kinds == "cumulative",
            is_waveform=kinds == "waveform",
            is_derived=np.array([series.source is not None for series in self.series]),
            source=np.array(sources),
        )


def fit_layout(
    charts: Iterable[Chart],
    scale: Literal["rank", "zscore"],
    window: float,
    init_layout: Layout | None = None,
    error_subject: str = "The plugin",
    waveform_panels: bool = False,
) -> Layout:
    """Fit a layout on the `charts` of the training stays. `window` is the length of the time axis, in hours.

    The grid of `init_layout` is kept if it has all the panels of `charts`. `error_subject` starts an error message.
    With `waveform_panels`, each waveform that has a rhythm gets derived panels.
    """
    from matplotlib.colors import TABLEAU_COLORS, to_hex

    survey = ChartSurvey(window, waveform_panels)
    for chart in charts:
        survey.add_chart(chart)
        check_limit("variables", max(len(survey.series), len(survey.panels)), f"{error_subject}'s chart")
    panels, column_count, unit_counts = survey.panels, survey.column_count, survey.count_units()
    if not survey.series:
        raise UserError(f"{error_subject} returned a Chart with no series for every training stay. Add a Series.")

    init_panels = {panel.name.casefold(): Panel(panel.name) for panel in init_layout.panels} if init_layout else {}
    keeps_init_grid = panels.keys() <= init_panels.keys()
    derived = _build_derived_panels(survey.waveforms, panels, survey.series, error_subject)
    if keeps_init_grid:
        derived = {name: item for name, item in derived.items() if name in init_panels}
    panels, column_count = _add_derived_panels(panels, derived, column_count)
    if init_layout and keeps_init_grid:
        panels, column_count = init_panels | panels, init_layout.column_count
    series_layouts, palette = {}, list(TABLEAU_COLORS)
    for panel_index, (panel_key, panel) in enumerate(panels.items()):
        keys = [key for key in survey.series if key[0] == panel_key]
        for slot, key in enumerate(keys):
            series, values = survey.series[key], survey.get_values(key)
            units = list_distinct_units(unit_counts[key], series.name)
            colour = series.colour or palette[(panel_index if len(keys) == 1 else slot) % len(palette)]
            series = replace(series, unit=units[0]) if units else series
            series_layouts[key] = _fit_series(series, values, panel, scale, panel_index, slot, colour)
    source_indices = {key: index for index, key in enumerate(series_layouts)}
    panel_indices, derived_layouts = {name: index for index, name in enumerate(panels)}, []
    for name, (key, (measure, panel, band_statistics)) in derived.items():
        (series,), colour = panel.series, to_hex(series_layouts[key].colour)
        # Scaled like a measurement, so that the fill shows how this stay differs from the training stays.
        fitted = _fit_series(replace(series, kind="samples"), series.y, panel, scale, panel_indices[name], 0, colour)
        update = {"source": source_indices[key], "measure": measure, "band_statistics": band_statistics}
        derived_layouts.append(fitted.model_copy(update=update | {"kind": series.kind}))
    return Layout(
        panels=[_make_panel_layout(panel, window) for panel in panels.values()],
        series=[*series_layouts.values(), *derived_layouts],
        column_count=min(column_count or _choose_column_count(len(panels)), len(panels)),
    )


type _DerivedPanels = dict[str, tuple[tuple[str, str], DerivedPanel]]
"""By case-folded name, each derived panel after the series key of its waveform."""


def _build_derived_panels(
    surveys: dict[tuple[str, str], WaveformSurvey],
    panels: dict[str, Panel],
    series_by_key: dict[tuple[str, str], Series],
    error_subject: str,
) -> _DerivedPanels:
    derived: _DerivedPanels = {}
    series_counts = Counter(panel_key for panel_key, _ in series_by_key)
    for key, series in series_by_key.items():
        panel = panels[key[0]]
        label = panel.name if series_counts[key[0]] == 1 else f"{panel.name} {series.name}"
        for item in surveys[key].build_panels(label, series.unit, panel.x_unit) if key in surveys else ():
            if (name := item.panel.name.casefold()) in panels or name in derived:
                raise UserError(f"{error_subject}'s panel '{item.panel.name}' has a derived panel's name. Rename it.")
            derived[name] = key, item
    return derived


def _add_derived_panels(
    panels: dict[str, Panel], derived: _DerivedPanels, column_count: int | None
) -> tuple[dict[str, Panel], int | None]:
    """Return all panels, by case-folded name and in the grid's order, and the column count.

    If each of `panels` has the derived panels of one waveform, they follow it in its row. Otherwise they follow the
    plugin's grid, which keeps its order.
    """
    groups = {name: {name: panel} for name, panel in panels.items()}
    for name, (key, item) in derived.items():
        groups[key[0]][name] = item.panel
    group_length = 1 + len(MEASURE_UNITS)
    if any(len(group) != group_length for group in groups.values()):
        return panels | {name: item.panel for name, (_, item) in derived.items()}, column_count
    column_count = None if len(groups) == 1 else group_length * max(math.isqrt(len(groups) // group_length), 1)
    return {name: panel for group in groups.values() for name, panel in group.items()}, column_count


def _choose_column_count(panel_count: int) -> int:
    """Choose the roughly square grid with the fewest empty cells, because they also cost encoder time."""
    side = math.ceil(math.sqrt(panel_count))
    return min(range(side, side + side // 3 + 1), key=lambda column_count: -panel_count % column_count)


def _make_panel_layout(panel: Panel, window: float) -> PanelLayout:
    return PanelLayout(
        name=panel.name,
        guides=list(panel.guides),
        x_limits=panel.x_limits or (0, window),
        x_unit=panel.x_unit,
        has_time_axis=panel.x_limits is None,
    )


def _fit_series(
    series: Series, values: np.ndarray, panel: Panel, scale: str, panel_index: int, slot: int, colour: str
) -> SeriesLayout:
    from matplotlib.colors import to_rgb

    values = values if len(values) else np.zeros(1)
    mean, std = float(values.mean()), float(values.std()) or 1.0
    unique_values, counts = np.unique(values, return_counts=True)
    heights = [0.0, 1.0]
    if panel.limits:
        knots = list(panel.limits)
    elif series.kind == "waveform":
        knots, heights = [], []
    elif series.kind == "cumulative":
        knots = [0.0, max(float(np.percentile(values, 95)), 0) or 1.0]
    elif scale == "zscore":
        knots = [mean - 3 * std, mean + 3 * std]
    else:
        knots, heights = _fit_rank_scale(unique_values, counts)
    is_ordinal = series.kind == "samples" and 1 < len(counts) <= _MAX_LEVEL_COUNT and not (unique_values % 1).any()
    return SeriesLayout(
        name=series.name,
        panel=panel_index,
        slot=slot,
        kind=series.kind,
        unit=series.unit,
        colour=to_rgb(colour),
        marker=series.marker,
        values=knots,
        heights=heights,
        median=float(np.median(values)) if series.kind == "samples" else 0.0,
        mean=mean,
        std=std,
        levels=unique_values.tolist() if is_ordinal else [],
        concept=series.concept,
    )


def _fit_rank_scale(unique_values: np.ndarray, counts: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the knots (values, heights) of a rank-based inverse normal transform. Ties get their mid-rank."""
    normal = NormalDist()
    quantiles = (counts.cumsum() - counts / 2) / counts.sum()
    if len(unique_values) > _QUANTILE_COUNT:
        min_z_score = normal.inv_cdf(_MIN_QUANTILE)
        z_scores = np.linspace(min_z_score, -min_z_score, _QUANTILE_COUNT)
        upper_indices = np.searchsorted(quantiles, [normal.cdf(z_score) for z_score in z_scores])
        indices = np.unique(np.clip([upper_indices - 1, upper_indices], 0, len(quantiles) - 1))
        unique_values, quantiles = unique_values[indices], quantiles[indices]
    quantiles = quantiles.clip(_MIN_QUANTILE, 1 - _MIN_QUANTILE)
    return unique_values.tolist(), [0.5 + normal.inv_cdf(quantile) / (2 * _EDGE_Z_SCORE) for quantile in quantiles]
