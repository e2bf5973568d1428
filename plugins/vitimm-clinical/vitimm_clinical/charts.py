"""Assigns a stay's series to the panels of a grid. The assignment depends only on the series' keys, and is cached."""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import ClassVar, NamedTuple

import numpy as np

from vitimm_clinical.catalogue import SHARED_PANEL_VARIABLE_NAMES
from vitimm_clinical.grid import Grid, format_panel_name, get_level_key, get_panel_index, has_variable
from vitimm_clinical.measurements import Measurements, SeriesKey, compute_point_order
from vitimm_core import Chart, Panel, Series

_CACHE_SIZE = 4096


class _Line(NamedTuple):
    """One use of a key's points in a panel."""

    panel_index: int
    """-1 if the grid has dropped the panel."""
    unit: str
    """Empty for the panel's own unit."""
    level_value: bool | None = None
    """In a level's panel, the value of every point: whether the key has that level."""
    drops_zeros: bool = False


class _Assignment(NamedTuple):
    """The series of `template` that draw a list of keys."""

    template: Chart
    series_indices: np.ndarray
    """For each numeric key, its series, or -1 if it has none. For a level's key, -1."""
    onset_key_indices: list[int]
    """The keys whose line `drops_zeros`."""
    level_lines: list[tuple[int, int, bool]]
    """(key index, series index, `level_value`) for each line of a level's key."""
    has_merged_series: bool


class ChartBuilder:
    """Builds the charts of one grid."""

    _latest: ClassVar["ChartBuilder | None"] = None

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._concepts = {index: concept for concept, index in grid.get("concepts", {}).items()}
        self._get_assignment = lru_cache(_CACHE_SIZE)(self._assign_keys)
        self._get_lines = lru_cache(_CACHE_SIZE)(self._list_lines)
        self._get_panel = lru_cache(_CACHE_SIZE)(self._build_panel)
        self._get_template = lru_cache(_CACHE_SIZE)(self._build_template)

    @classmethod
    def from_grid(cls, grid: Grid) -> "ChartBuilder":
        """Return a builder of `grid`. Consecutive calls with the same object share one, and so its caches."""
        builder = cls._latest
        if builder is None or builder.grid is not grid:
            builder = cls._latest = cls(grid)
        return builder

    def build_chart(self, data: Measurements) -> Chart | None:
        """Return a panel for each `PanelSpec` of the grid, then one for each variable that training did not contain."""
        if not (assignment := self._get_assignment(tuple(map(tuple, data["keys"])), data["is_coded"])):
            return None
        points, offsets = np.asarray(data["points"]), np.array(data["offsets"])
        series = assignment.series_indices.repeat(offsets[1:] - offsets[:-1])
        for key_index in assignment.onset_key_indices:
            key_points = slice(offsets[key_index], offsets[key_index + 1])
            series[key_points][points[1, key_points] == 0] = -1
        parts = []
        for key_index, series_index, level_value in assignment.level_lines:
            level_points = points[:, offsets[key_index] : offsets[key_index + 1]] * [[1], [level_value], [1]]
            parts.append((np.full(level_points.shape[1], series_index), level_points))
        if np.count_nonzero(is_drawn := series >= 0) < len(series):
            series, points = series[is_drawn], points.compress(is_drawn, axis=1)
        if parts:
            series, points = map(np.hstack, zip((series, points), *parts, strict=True))
        if assignment.has_merged_series:
            order = compute_point_order(series, points[:2])
            series, points = series[order], points.take(order, axis=1)
        return assignment.template.replace_points(series, points[0], points[1], points[2])

    def _assign_keys(self, keys: tuple[tuple[str, ...], ...], is_coded: bool) -> _Assignment | None:
        lines, units_by_panel = [], defaultdict[int, list[str]](list)
        unknown_series: dict[str, tuple[int, str, str]] = {}
        for key_index, key in enumerate(keys):
            if (key_lines := self._get_lines(key, is_coded)) is None:
                name = self._name_unknown_series(SeriesKey(*key))
                unknown_series[name.casefold()] = key_index, name, SeriesKey(*key).unit
            for line in key_lines or ():
                lines.append((key_index, line))
                if line.unit not in (units := units_by_panel[line.panel_index]):
                    units.append(line.unit)
        if not lines and all(level or name in SHARED_PANEL_VARIABLE_NAMES for name, _, _, level in keys):
            # The stay has only rare words, or variables that share a panel and that the fitted grid does not have.
            return None
        template, panel_starts = self._get_template(
            frozenset(
                (index, (*units,)) for index, units in units_by_panel.items() if self._has_other_units(index, units)
            ),
            tuple((name, unit) for _, name, unit in unknown_series.values()),
        )
        series_indices, level_lines, drawn_indices = [-1] * len(keys), [], []
        for key_index, line in lines:
            if line.panel_index >= 0:
                series_index = panel_starts[line.panel_index] + units_by_panel[line.panel_index].index(line.unit)
                drawn_indices.append(series_index)
                if line.level_value is not None:
                    level_lines.append((key_index, series_index, line.level_value))
                else:
                    series_indices[key_index] = series_index
        for series_index, (key_index, _, _) in enumerate(unknown_series.values(), panel_starts[-1]):
            series_indices[key_index] = series_index
        has_merged_series = len(set(drawn_indices)) < len(drawn_indices)
        onset_key_indices = [key_index for key_index, line in lines if line.drops_zeros]
        return _Assignment(template, np.array(series_indices), onset_key_indices, level_lines, has_merged_series)

    def _list_lines(self, fields: tuple[str, ...], is_coded: bool) -> list[_Line] | None:
        """Return the lines that draw `SeriesKey(*fields)`, or None if it is a number that the grid does not know."""
        key, grid = SeriesKey(*fields), self.grid
        if key.level:
            # Each level's panel has a point for every result: 1 if it is that level, and 0 if it is another.
            levels = grid.get("levels", {}).get(get_level_key(key.concept, key.name), {})
            return [_Line(index, "", level == key.level.casefold()) for level, index in levels.items()]
        if (index := get_panel_index(grid, key, is_coded)) is None:
            return None
        # The core checks the unit against the training split's. In coded data, `get_panel_index` has matched it.
        unit = "" if is_coded and not key.concept else key.unit
        return [_Line(index, unit, drops_zeros=key.concept in grid.get("onset_concepts", ()))]

    def _has_other_units(self, panel_index: int, units: list[str]) -> bool:
        """Return whether the panel needs other series than one in its own unit."""
        return panel_index >= 0 and (len(units) > 1 or units[0] not in ("", self.grid["cells"][panel_index]["unit"]))

    def _name_unknown_series(self, key: SeriesKey) -> str:
        """An unseen unit goes in the panel's name, so that its values are not scaled as the training unit's."""
        is_taken = any(panel_spec["name"].casefold() == key.name.casefold() for panel_spec in self.grid["cells"])
        return format_panel_name(key.name, key.unit) if is_taken or has_variable(self.grid, key.name) else key.name

    def _build_template(
        self, panel_units: frozenset[tuple[int, tuple[str, ...]]], unknown_series: tuple[tuple[str, str], ...]
    ) -> tuple[Chart, list[int]]:
        """Return a chart with no points, and the index of the first series of each grid panel and of those after."""
        units_by_panel = dict(panel_units)
        panels = [self._get_panel(index, units_by_panel.get(index, ("",))) for index in range(len(self.grid["cells"]))]
        panel_starts = [0, *accumulate(len(panel.series) for panel in panels)]
        panels += [Panel(name, [Series(name, unit=unit)]) for name, unit in unknown_series]
        return Chart(panels, self.grid["columns"]), panel_starts

    def _build_panel(self, index: int, units: tuple[str, ...]) -> Panel:
        spec, concept = self.grid["cells"][index], self._concepts.get(index, "")
        series = [
            Series(spec["name"], unit=unit or spec["unit"], colour=spec["colour"], concept=concept) for unit in units
        ]
        return Panel(spec["name"], series, spec["limits"] and (spec["limits"][0], spec["limits"][1]), spec["guides"])
