"""`Chart.from_events`: groups rows of `Stay.events` into panels and series."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vitimm_core.chart import Chart, Panel, Series

if TYPE_CHECKING:
    from vitimm_core.event_arrays import EventArrays

type _PanelKey = tuple[str, tuple[tuple[str, str], ...]]
"""A panel's name, and the unit and the concept of each of its series."""

_CONCEPT_COLUMNS = ("concept", "concept_value", "concept_unit", "part", "original_value")


def build_event_chart(events: pd.DataFrame | EventArrays) -> Chart:
    """See `Chart.from_events`."""
    names, hours, values, units = (_get_column(events, name) for name in ("variable", "hours", "value", "unit"))
    concepts = np.full(len(names), "", object)
    if all(name in events for name in _CONCEPT_COLUMNS):
        is_raw = _compute_changed_mask(values, _get_column(events, "original_value"))
        if is_raw.any():
            is_raw = np.isin(names, names[is_raw])
        if (is_part := ((parts := _get_column(events, "part")) > 0) & ~is_raw).any():
            names = names.astype(object)
            names[is_part] = [f"{name} ({part:g})" for name, part in zip(names[is_part], parts[is_part], strict=True)]
        values, units, concepts = (
            np.where(is_raw, raw, _get_column(events, name))
            for raw, name in ((values, "concept_value"), (units, "concept_unit"), (concepts, "concept"))
        )
    series_indices, panel_keys = _assign_series(names, units, concepts)
    known_hours = _get_column(events, "known_hours") if "known_hours" in events else hours
    return _build_template(panel_keys).replace_points(series_indices, hours, values, known_hours)


def compute_edited_mask(events: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows whose `concept_value` was not computed from their current `value`."""
    return _compute_changed_mask(events["value"].to_numpy(float), events["original_value"].to_numpy(float))


def _compute_changed_mask(values: np.ndarray, original_values: np.ndarray) -> np.ndarray:
    values, original_values = np.asarray(values, float), np.asarray(original_values, float)
    return (values != original_values) & ~(np.isnan(values) & np.isnan(original_values))


def _get_column(events: Any, name: str) -> np.ndarray:
    return np.asarray(events[name])


def _assign_series(
    names: np.ndarray, units: np.ndarray, concepts: np.ndarray
) -> tuple[np.ndarray, tuple[_PanelKey, ...]]:
    """Return each row's series index, and the panels. A panel's name and a series' concept are their first row's."""
    name_codes, unit_codes = (pd.factorize(column, use_na_sentinel=False)[0] for column in (names, units))
    _, first_rows, groups = np.unique(name_codes * len(units) + unit_codes, return_index=True, return_inverse=True)
    panels: dict[str, tuple[str, dict[str, str]]] = {}
    for row in np.sort(first_rows).tolist():
        panels.setdefault(names[row].casefold(), (names[row], {}))[1].setdefault(units[row], concepts[row])
    panels = dict(sorted(panels.items()))
    series_keys = ((key, unit) for key, (_, concepts_by_unit) in panels.items() for unit in concepts_by_unit)
    index_by_key = {key: index for index, key in enumerate(series_keys)}
    group_series = np.array([index_by_key[names[row].casefold(), units[row]] for row in first_rows.tolist()], int)
    return group_series[groups], tuple((name, tuple(series.items())) for name, series in panels.values())


@lru_cache(maxsize=1024)
def _build_template(panel_keys: tuple[_PanelKey, ...]) -> Chart:
    return Chart(list(map(_build_panel, panel_keys)))


@lru_cache(maxsize=4096)
def _build_panel(key: _PanelKey) -> Panel:
    name, series = key
    return Panel(name, [Series(name, unit=unit, concept=concept) for unit, concept in series])
