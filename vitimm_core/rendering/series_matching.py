"""Which series of two layouts are the same variable, so that weights and scales can follow the variable."""

from collections import Counter

from vitimm_core.concepts.units import list_distinct_units
from vitimm_core.rendering.layout import Layout, SeriesLayout

ONSET_HEIGHTS = [0.0, 0.5]
"""The heights of 0 and 1, for an indicator whose weights have seen only its ones. The renderer omits its zeros."""
_FIXED_HEIGHTS = [0.0, 1.0]


def get_transfer_key(series: SeriesLayout) -> str:
    """Return the series' concept or, without one, its case-folded name with a prefix."""
    return series.concept or f"name/{series.name.casefold()}"


def list_pretrainable_series(layout: Layout) -> list[SeriesLayout]:
    """Return the measurements that are alone in a panel with a time axis and a rank scale."""
    return [
        series
        for series in layout.series
        if series.kind == "samples"
        and series.heights != _FIXED_HEIGHTS
        and layout.panels[series.panel].has_time_axis
        and (layout.arrays.panel == series.panel).sum() == 1
    ]


def match_panels(layout: Layout, reference: Layout, by_key_only: bool = False) -> dict[int, int]:
    """Return, by index into `layout.panels`, the panel of `reference` that draws the same variables in the same way.

    Panels match by name or else by their series' keys. With `by_key_only`, the panels' names do not count.
    """
    groups, reference_groups = _group_by_panel(layout), _group_by_panel(reference)
    indices_by_name = {panel.name.casefold(): index for index, panel in enumerate(reference.panels)}
    indices_by_keys = {_list_keys(group): index for index, group in enumerate(reference_groups)}
    matches: dict[int, int] = {}
    for index, (panel, group) in enumerate(zip(layout.panels, groups, strict=True)):
        named_index = None if by_key_only else indices_by_name.get(panel.name.casefold())
        for other in (named_index, indices_by_keys.get(_list_keys(group)) if group else None):
            if other is not None and all(map(_are_compatible, group, reference_groups[other])):
                matches.setdefault(index, other)
    return matches


def adopt_scales(layout: Layout, reference: Layout, matches: dict[int, int]) -> Layout:
    """Return `layout` with the rank scales of `reference` in the panels of `matches`, which is from `match_panels`."""
    scales = {(series.panel, series.slot): series for series in reference.series if series.heights != _FIXED_HEIGHTS}
    series_list = []
    for series in layout.series:
        other = scales.get((matches.get(series.panel, -1), series.slot))
        if other and series.kind == "samples" and series.heights != _FIXED_HEIGHTS and not series.measure:
            scale = other.model_dump(include={"values", "heights", "median"})
            if _gains_zeros(series, other):
                scale |= {"values": [0.0, 1.0], "heights": ONSET_HEIGHTS}
            series = series.model_copy(update=scale)
        series_list.append(series)
    return Layout(panels=layout.panels, series=series_list, column_count=layout.column_count)


def _group_by_panel(layout: Layout) -> list[list[SeriesLayout]]:
    groups: list[list[SeriesLayout]] = [[] for _ in layout.panels]
    for series in layout.series:
        groups[series.panel].append(series)
    return groups


def _list_keys(group: list[SeriesLayout]) -> tuple[str, ...]:
    return tuple(map(get_transfer_key, group))


def _gains_zeros(series: SeriesLayout, reference: SeriesLayout) -> bool:
    """Return whether `series` is an indicator that has zeros, and `reference` recorded only its ones."""
    return reference.values == [1] and series.values in ([0, 1], [0])


def _are_compatible(series: SeriesLayout, reference: SeriesLayout) -> bool:
    has_other_concept = series.concept and reference.concept and series.concept != reference.concept
    has_other_unit = len(list_distinct_units(Counter([series.unit, reference.unit]), series.name)) > 1
    # A reference that only ever had one value draws every value at the same height.
    loses_values = (
        len(reference.values) == 1 and series.values != reference.values and not _gains_zeros(series, reference)
    )
    return series.kind == reference.kind and not (has_other_concept or has_other_unit or loses_values)
