"""The fast path for many cut-offs: a stay's chart is rendered once, and each sample is a slice of its points.

It applies to a plugin with `SLICEABLE = True`. Each command compares it with the plain path, which runs the plugin at
every cut-off, on some of its own samples. Any difference selects the plain path.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.chart import Chart
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import UNBOUNDED_HOURS, Cutoff, iter_block_events
from vitimm_core.modalities.codec import encode_value
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.loading import LoadedModality
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import RenderRecord, hash_output, make_render_key, render_modality
from vitimm_core.rendering.scaled_chart import ChartMismatches
from vitimm_core.rendering.timeline_chart import TimelineChart
from vitimm_core.storage.files import hash_values
from vitimm_core.storage.source_hash import hash_stage_source

_SPACED_CHECK_COUNT = 200
_MAX_PENDING_CHECK_COUNT = 200
_MIN_SAMPLES_PER_STAY = 2


class _StayRecord(NamedTuple):
    content_hash: str
    unit_mismatches: list[tuple[int, str]]
    unknown_series: list[str]
    dropped_counts: dict[str, int]


def should_slice(modality: Modality, cohort: Cohort) -> bool:
    """Return whether `modality` opts in to the fast path, and `cohort` has enough samples for each stay to gain."""
    is_chart_only = not {"describe", "encode_features"} & set(modality.hooks)
    return modality.is_sliceable and is_chart_only and len(cohort.rows) >= _MIN_SAMPLES_PER_STAY * len(cohort.stay_rows)


def load_timelines(modality: Modality, cohort: Cohort, cutoff: Cutoff, workers: int | None) -> LoadedModality:
    """Load each stay of `cohort` once, at its last cut-off and with no look-back."""
    last_samples, cutoff = cohort.select_samples(cohort.is_last_sample), replace(cutoff, window=UNBOUNDED_HOURS)
    return LoadedModality.build(modality, cohort.dataset, last_samples.rows, cutoff, workers, last_samples.hours)


class SlicedCharts:
    """The chart and the record of each sample, with the interface of the `MemmapStore` of `render_modality`."""

    def __init__(
        self, store: MemmapStore[_StayRecord], stay_indices: np.ndarray, hours: np.ndarray, window: float
    ) -> None:
        """`store` holds a `TimelineChart` for each stay. `stay_indices` and `hours` have an item for each sample."""
        self._store, self._stay_indices, self._hours, self._window = store, stay_indices, hours, window
        self._last_read: tuple[int, TimelineChart] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SlicedCharts, (self._store, self._stay_indices, self._hours, self._window)

    def __getitem__(self, index: int) -> tuple[Any, ...] | None:
        chart = self.get_timeline(self._stay_indices[index]).slice_window(self._hours[index], self._window)
        return tuple(chart) if len(chart.x) else None

    @cached_property
    def records(self) -> list[RenderRecord]:
        records, no_counts = [], dict[str, int]()
        bounds = np.searchsorted(self._stay_indices, np.arange(len(self._store.records) + 1))
        for stay_index, (content_hash, units, unknown_series, dropped_counts) in enumerate(self._store.records):
            hours = self._hours[bounds[stay_index] : bounds[stay_index + 1]]
            latest_hours = self.get_timeline(stay_index).find_latest_hours(hours)
            for hour, latest_hour in zip(hours.tolist(), latest_hours.tolist(), strict=True):
                is_present, key = latest_hour >= hour - self._window, f"{content_hash}@{hour}-{self._window}"
                offset = latest_hour - hour if is_present else None
                records.append(RenderRecord("", is_present, offset, key, units, unknown_series, dropped_counts, 1))
                dropped_counts = no_counts  # counted once for each stay
        return records

    def get_timeline(self, stay_index: int) -> TimelineChart:
        last_read = self._last_read
        if last_read is None or last_read[0] != stay_index:
            self._last_read = last_read = stay_index, TimelineChart(*self._store[stay_index])
        return last_read[1]


def slice_charts(
    timelines: LoadedModality, fitted: FittedModality, cohort: Cohort, cutoff: Cutoff, workers: int | None
) -> SlicedCharts | None:
    """Return the samples' charts from `load_timelines`, or None if any differs from the plain path's."""
    arrays = fitted.layout.arrays if fitted.layout else None
    if not arrays or fitted.is_list or not arrays.has_time_axis.all() or arrays.is_waveform.any():
        return None
    assert cohort.hours is not None
    key = hash_values(hash_stage_source(__name__), make_render_key(timelines, fitted))
    encode, title = partial(_render_timelines, timelines, fitted), f"Rendering {fitted.name}"
    is_fork_safe = timelines.modality.is_fork_safe
    store = MemmapStore.build("rendered", key, _StayRecord, encode, len(timelines.rows), workers, title, is_fork_safe)
    charts = SlicedCharts(store, np.searchsorted(timelines.rows, cohort.rows), cohort.hours, cutoff.window)

    indices = _choose_checked_samples(cohort, cutoff)
    rows, hours = cohort.rows[indices], cohort.hours[indices]
    plain_charts = render_modality(
        LoadedModality.build(timelines.modality, cohort.dataset, rows, cutoff, 0, hours), fitted, 0
    )
    are_equal = all(
        plain_charts.get_bytes(index) == encode_value(charts[sample]) for index, sample in enumerate(indices)
    )
    return charts if are_equal else None


def _render_timelines(
    timelines: LoadedModality, fitted: FittedModality, indices: range
) -> Iterator[tuple[bytes, _StayRecord]]:
    assert fitted.layout
    modality = timelines.modality
    for stay_id, data in timelines.iter_data(indices):
        items = [] if data is None else modality.render(data, fitted.render_shape, fitted.stats, stay_id).items
        chart, mismatches = next((item for item in items if isinstance(item, Chart)), Chart([])), ChartMismatches()
        with modality.wrap_hook_errors("render", stay_id):
            timeline = TimelineChart.from_chart(chart, fitted.layout, mismatches, fitted.masked_series_indices)
        encoded, counts = encode_value(tuple(timeline)), mismatches.dropped_counts
        yield encoded, _StayRecord(hash_output(encoded), mismatches.units, mismatches.unknown_series, counts)


def _choose_checked_samples(cohort: Cohort, cutoff: Cutoff) -> np.ndarray:
    """Return the indices of evenly spaced samples, and of those at which the fast path could reveal the future.

    The latter are, for each variable, one sample at which a result is pending and one at which an interval is open.
    """
    keys = cohort.rows + 1j * np.asarray(cohort.hours)  # complex numbers sort by their real and then imaginary part
    index_by_cause: dict[tuple[str, str], int] = {}
    for _, block in iter_block_events(cohort.dataset, cohort.stay_rows, cutoff):
        events = block.columns
        for column in ("known_hours", "end_hours"):
            late = np.flatnonzero((events[column] > events["hours"]) & np.isfinite(events["hours"]))
            samples = np.searchsorted(keys, events["stay"][late] + 1j * events["hours"][late]).clip(max=len(keys) - 1)
            is_open = (keys.real[samples] == events["stay"][late]) & (keys.imag[samples] >= events["hours"][late])
            is_open &= keys.imag[samples] < events[column][late]
            is_open &= keys.imag[samples] - cutoff.window <= events["hours"][late]
            # The fast path loads a stay at its last cut-off, so only what is visible by then can reach a slice.
            last_hours = keys.imag[np.searchsorted(cohort.rows, events["stay"][late], "right") - 1]
            is_open &= (events["known_hours"][late] <= last_hours) & (keys.imag[samples] < last_hours)
            codes, first_indices = np.unique(events["variable"][late][is_open], return_index=True)
            for name, sample in zip(block.categories["variable"][codes], samples[is_open][first_indices], strict=True):
                index_by_cause.setdefault((column, name), sample)
    spaced_indices = np.linspace(0, len(keys) - 1, _SPACED_CHECK_COUNT).astype(int)
    return np.union1d(spaced_indices, np.array(list(index_by_cause.values())[:_MAX_PENDING_CHECK_COUNT], int))
