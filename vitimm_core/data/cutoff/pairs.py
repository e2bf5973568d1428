"""Pairs each sample with the records of its stay, in chunks of bounded size."""

from collections.abc import Iterator

import numpy as np

from vitimm_core.data.dataset import PreparedDataset

_MAX_PAIR_COUNT = 1_000_000


def group_rows_by_block(dataset: PreparedDataset, rows: np.ndarray) -> list[np.ndarray]:
    """Split the ascending `rows` into one array for each block, the stays whose events share a file."""
    starts = np.flatnonzero(np.diff(dataset.find_block_indices(rows))) + 1
    return np.split(rows, starts) if len(rows) else []


def pair_with_records(sample_rows: np.ndarray, record_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (sample indices, record indices) of all pairs with the same stay row. `record_rows` is ascending."""
    starts, stops = np.searchsorted(record_rows, [sample_rows, sample_rows + 1])
    counts = stops - starts
    sample_indices = np.repeat(np.arange(len(sample_rows)), counts)
    return sample_indices, np.arange(len(sample_indices)) + (stops - counts.cumsum())[sample_indices]


def iter_sample_chunks(sample_rows: np.ndarray, record_rows: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of `sample_rows`, each with about `_MAX_PAIR_COUNT` pairs of `pair_with_records`."""
    starts, stops = np.searchsorted(record_rows, [sample_rows, sample_rows + 1])
    chunk_indices = np.cumsum(stops - starts) // _MAX_PAIR_COUNT
    bounds = [0, *(np.flatnonzero(np.diff(chunk_indices)) + 1).tolist(), len(sample_rows)]
    yield from map(slice, bounds, bounds[1:])
