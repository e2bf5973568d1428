"""Applies the cut-off. No other package builds a `Stay` from a dataset, so temporal leakage is prevented here.

A sample is a stay at a time. The functions take the samples' ascending `rows` of the dataset, in which a stay may be
repeated, and `sample_hours`, the cut-off of each. If that is None, all samples have the cut-off's own `hours`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from vitimm_core.data.concurrency import map_in_threads
from vitimm_core.data.cutoff.events import BlockEvents, encode_categories
from vitimm_core.data.cutoff.facts import build_facts, count_unreadable_facts, read_fact_columns
from vitimm_core.data.cutoff.pairs import group_rows_by_block, iter_sample_chunks
from vitimm_core.data.cutoff.rule import UNBOUNDED_HOURS, Cutoff
from vitimm_core.data.cutoff.studies import (
    StudySelector,
    count_unreadable_study_fields,
    fit_study_fields,
    list_study_field_columns,
    read_study_field_cells,
)
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.event_arrays import EventArrays, EventTable
from vitimm_core.stay import EVENT_COLUMNS, Facts, Stay

__all__ = [
    "UNBOUNDED_HOURS",
    "BlockEvents",
    "Cutoff",
    "StudySelector",
    "count_unreadable_facts",
    "count_unreadable_study_fields",
    "encode_categories",
    "fit_study_fields",
    "group_rows_by_block",
    "iter_block_events",
    "iter_visible_stays",
    "list_study_field_columns",
    "read_fact_columns",
    "read_study_field_cells",
    "read_visible_facts",
]


def iter_visible_stays(
    dataset: PreparedDataset, rows: Sequence[int] | np.ndarray, cutoff: Cutoff, sample_hours: np.ndarray | None = None
) -> Iterator[Stay]:
    """Yield each sample's stay, as it was known at the sample's cut-off."""
    rows = np.asarray(rows, dtype=np.int64)
    sample_hours, stay_ids = cutoff.resolve_hours(rows, sample_hours), dataset.stays["stay_id"].iloc[rows].tolist()
    study_selector, fact_columns = StudySelector(dataset, cutoff), read_fact_columns(dataset, rows, cutoff)
    for block, block_events in iter_block_events(dataset, rows, cutoff):
        block_rows, block_hours, block_ids = rows[block], sample_hours[block], stay_ids[block]
        block_columns = {name: column[block] for name, column in fact_columns.items()}
        block_facts = build_facts(block_columns, block_events.select_facts(), block_rows, block_hours)
        block_events = block_events.hide_facts()
        record_rows = np.sort(np.r_[block_events.columns["stay"], study_selector.study_rows], kind="stable")
        for chunk in iter_sample_chunks(block_rows, record_rows):
            events = block_events.select_encoded(block_rows[chunk], block_hours[chunk])
            studies = study_selector.select_studies(block_rows[chunk], block_hours[chunk])
            table = EventTable({name: events[name] for name in EVENT_COLUMNS}, block_events.categories)
            bounds = np.searchsorted(events["sample"], np.arange(chunk.stop - chunk.start + 1)).tolist()
            samples = zip(block_ids[chunk], block_facts[chunk], block_hours[chunk].tolist(), strict=True)
            for index, (stay_id, facts, hours) in enumerate(samples):
                arrays = EventArrays(table, slice(bounds[index], bounds[index + 1]))
                yield Stay.from_arrays(stay_id, arrays, studies.get(index, []), facts, cutoff.window, hours)


def read_visible_facts(
    dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff, sample_hours: np.ndarray | None = None
) -> tuple[list[Facts], Counter[str]]:
    """Return each sample's `Stay.facts`, and the numbers of records before and after each stay's last cut-off."""
    sample_hours, fact_columns = cutoff.resolve_hours(rows, sample_hours), read_fact_columns(dataset, rows, cutoff)
    is_last = np.diff(rows, append=-1) != 0
    facts, audit_counts = list[Facts](), Counter[str]()
    study_selector = StudySelector(dataset, replace(cutoff, is_sliding=False))
    study_selector.filter_table(rows[is_last], sample_hours[is_last], audit_counts)

    def read_block(block: slice) -> tuple[slice, BlockEvents, Counter[str]]:
        events, last_indices = BlockEvents.read(dataset, np.unique(rows[block]), cutoff), is_last[block].nonzero()[0]
        counts = events.count_events(rows[block][last_indices], sample_hours[block][last_indices])
        return block, events.select_facts(), counts

    for block, fact_events, counts in map_in_threads(read_block, _list_block_slices(dataset, rows)):
        block_columns = {name: column[block] for name, column in fact_columns.items()}
        facts += build_facts(block_columns, fact_events, rows[block], sample_hours[block])
        audit_counts += counts
    return facts, +audit_counts


def iter_block_events(
    dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff
) -> Iterator[tuple[slice, BlockEvents]]:
    """Yield, for each block, the slice of `rows` that is in it and the events of those stays."""
    for block in _list_block_slices(dataset, rows):
        yield block, BlockEvents.read(dataset, np.unique(rows[block]), cutoff)


def _list_block_slices(dataset: PreparedDataset, rows: np.ndarray) -> list[slice]:
    bounds = [0, *accumulate(map(len, group_rows_by_block(dataset, rows)))]
    return list(map(slice, bounds, bounds[1:]))
