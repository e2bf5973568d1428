"""Matches the series of one stay's chart with those of the layout, and records the differences."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vitimm_core.packed_chart import PackedChart, SeriesTable
from vitimm_core.rendering.chart_survey import make_series_key
from vitimm_core.rendering.layout import Layout


@dataclass
class ChartMismatches:
    """The differences between one chart and its layout."""

    units: list[tuple[int, str]] = field(default_factory=list)
    """(index into `Layout.series`, unit) for each series whose unit string differs from the layout's."""
    unknown_series: list[str] = field(default_factory=list)
    """The names of the series that the layout lacks."""
    dropped_counts: Counter[str] = field(default_factory=Counter)
    """The number of dropped points, by reason."""


class _LayoutMatch(NamedTuple):
    layout: Layout
    indices: np.ndarray
    """For each entry of a `SeriesTable`, its index into `layout.series`, or -1."""
    mismatched_entries: list[int]
    """The entries that the layout lacks, or has in another unit."""


def match_layout_series(
    chart: PackedChart, layout: Layout, mismatches: ChartMismatches, masked_series_indices: Collection[int]
) -> tuple[PackedChart, np.ndarray]:
    """Return `chart` without its masked and unknown series, and each point's index into `layout.series`, as int16."""
    match = chart.table.layout_match
    if match is None or match.layout is not layout:
        match = chart.table.layout_match = _match_table(chart.table, layout)
    indices = match.indices[chart.series]
    if not (match.mismatched_entries or masked_series_indices):
        return chart, indices
    point_counts = np.bincount(chart.series, minlength=len(match.indices)).tolist()
    for entry in filter(point_counts.__getitem__, match.mismatched_entries):
        index, series = int(match.indices[entry]), chart.table.entries[entry][1]
        if index < 0:
            mismatches.dropped_counts["points of series that no training stay has"] += point_counts[entry]
            mismatches.unknown_series.append(series.name)
        elif index not in masked_series_indices:
            mismatches.units.append((index, series.unit))
    is_kept = np.ones(len(layout.series) + 1, bool)
    is_kept[[*masked_series_indices, -1]] = False
    keep_mask = is_kept[indices]
    return chart.select_points(keep_mask), indices[keep_mask]


def _match_table(table: SeriesTable, layout: Layout) -> _LayoutMatch:
    indices, mismatched_entries = [], []
    for entry, (panel, series) in enumerate(table.entries):
        indices.append(index := layout.series_indices.get(make_series_key(panel.name, series.name), -1))
        if index < 0 or series.unit != layout.series[index].unit:
            mismatched_entries.append(entry)
    return _LayoutMatch(layout, np.array(indices, np.int16), mismatched_entries)
