"""Collects the panels, units and values of the training stays' charts, on which a layout is fitted."""

from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vitimm_core.chart import Chart, Panel, Series
from vitimm_core.packed_chart import PackedChart, SeriesTable
from vitimm_core.rendering.waveform_panels import WaveformSurvey

type SeriesKey = tuple[str, str]
_MAX_PENDING_CHART_COUNT = 256


def make_series_key(panel_name: str, series_name: str) -> SeriesKey:
    """Return the case-insensitive key that identifies a series across stays."""
    return panel_name.casefold(), series_name.casefold()


class _TableSummary(NamedTuple):
    """Each array has an item for each entry of a `SeriesTable`."""

    series_indices: np.ndarray
    """Indices into `ChartSurvey.series`."""
    unit_indices: np.ndarray
    """Indices into the distinct pairs of a series key and a unit."""
    x_starts: np.ndarray
    x_stops: np.ndarray
    is_cumulative: np.ndarray | None
    """None if no entry is cumulative."""
    waveform_entries: list[int]


class ChartSurvey:
    """Its dictionaries are in order of first appearance. `window` is the length of the time axis, in hours."""

    def __init__(self, window: float, analyses_waveforms: bool) -> None:
        self.panels: dict[str, Panel] = {}
        """By case-folded name."""
        self.series: dict[SeriesKey, Series] = {}
        self.waveforms: dict[SeriesKey, WaveformSurvey] = defaultdict(WaveformSurvey)
        self.column_count: int | None = None
        self._window, self._analyses_waveforms = window, analyses_waveforms
        self._series_indices: dict[SeriesKey, int] = {}
        self._unit_indices: dict[tuple[SeriesKey, str], int] = {}
        self._summaries: WeakKeyDictionary[SeriesTable, _TableSummary] = WeakKeyDictionary()
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._unit_counts: Counter[int] = Counter()
        self._values: dict[int, list[np.ndarray]] = defaultdict(list)

    def add_chart(self, chart: Chart) -> None:
        packed = chart.pack()
        if (summary := self._summaries.get(packed.table)) is None:
            summary = self._summaries[packed.table] = self._add_table(packed.table)
        point_counts = np.bincount(packed.series, minlength=len(summary.unit_indices))
        if self._analyses_waveforms:
            for entry in filter(point_counts.__getitem__, summary.waveform_entries):
                key = make_series_key(*(item.name for item in packed.table.entries[entry]))
                x_limits = self.panels[key[0]].x_limits or (0, self._window)
                self.waveforms[key].add_series(packed.extract_series(entry), x_limits)
        entries, values = _select_values(packed, summary)
        self._pending.append((summary.series_indices[entries], values, summary.unit_indices[point_counts > 0]))
        if len(self._pending) == _MAX_PENDING_CHART_COUNT:
            self._flush_pending()

    def get_values(self, key: SeriesKey) -> np.ndarray:
        """Return the series' finite values within its x range; for a cumulative series, each stay's maximum."""
        self._flush_pending()
        return np.concatenate([np.empty(0), *self._values[self._series_indices[key]]])

    def count_units(self) -> dict[SeriesKey, Counter[str]]:
        """Return, for each series, the number of charts that have points in each unit."""
        self._flush_pending()
        unit_counts: dict[SeriesKey, Counter[str]] = defaultdict(Counter)
        for (key, unit), index in self._unit_indices.items():
            unit_counts[key][unit] = self._unit_counts[index]
        return unit_counts

    def _add_table(self, table: SeriesTable) -> _TableSummary:
        self.column_count = self.column_count or table.columns
        for panel in table.panels:
            self.panels.setdefault(panel.name.casefold(), panel)
        rows = []
        for panel, series in table.entries:
            self.series.setdefault(key := make_series_key(panel.name, series.name), series)
            series_index = self._series_indices.setdefault(key, len(self._series_indices))
            unit_index = self._unit_indices.setdefault((key, series.unit), len(self._unit_indices))
            # No value of a waveform is within this range, because its scale is not fitted.
            x_limits = (np.nan, np.nan) if series.kind == "waveform" else panel.x_limits or (0, self._window)
            rows.append((series_index, unit_index, *x_limits))
        series_indices, unit_indices, x_starts, x_stops = np.array(rows, float).reshape(-1, 4).T
        is_cumulative = table.kinds == "cumulative"
        return _TableSummary(
            series_indices.astype(np.int16),
            unit_indices.astype(np.intp),
            x_starts,
            x_stops,
            is_cumulative if is_cumulative.any() else None,
            np.flatnonzero(table.kinds == "waveform").tolist(),
        )

    def _flush_pending(self) -> None:
        if self._pending:
            series, values, unit_indices = map(np.concatenate, zip(*self._pending, strict=True))
            groups = np.split(values[series.argsort(kind="stable")], np.bincount(series).cumsum()[:-1])
            for index, group in enumerate(groups):
                self._values[index].append(group)
            self._unit_counts.update(dict(enumerate(np.bincount(unit_indices).tolist())))
            self._pending = []


def _select_values(chart: PackedChart, summary: _TableSummary) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries and the float32 values that `ChartSurvey.get_values` includes."""
    entries, values = chart.series, np.asarray(chart.y, np.float32)
    if len(summary.waveform_entries) == len(summary.x_starts):
        return entries[:0].copy(), values[:0].copy()
    mask = np.isfinite(values) & (chart.x >= summary.x_starts[entries]) & (chart.x <= summary.x_stops[entries])
    entries, values = entries[mask], values[mask]
    if summary.is_cumulative is None or not len(entries):
        return entries, values
    starts = np.flatnonzero(np.r_[True, entries[1:] != entries[:-1]] | ~summary.is_cumulative[entries])
    return entries[starts], np.maximum.reduceat(values, starts)
