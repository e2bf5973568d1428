"""A stay's events as NumPy arrays. Selecting from a DataFrame takes longer than all else that most plugins do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

type Label = tuple[Any, ...]
_MAX_KEY_COUNT = 2**62


def factorize_rows(columns: Sequence[np.ndarray], sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank among the distinct rows of `columns`, and the index of one row of each rank.

    Each of `columns` holds integer codes, from 0 to its item of `sizes`, exclusive.
    """
    keys, key_count = np.zeros(len(columns[0]), np.int64), 1
    for column, size in zip(columns, sizes, strict=True):
        if key_count * size > _MAX_KEY_COUNT:
            keys, key_count = pd.factorize(keys, sort=True)[0], len(keys)
        if size > 1:
            keys *= size
            keys += column
            key_count *= size
    ranks, distinct_keys = pd.factorize(keys, sort=True)
    example_rows = np.empty(len(distinct_keys), np.intp)
    example_rows[ranks] = np.arange(len(ranks))
    return ranks, example_rows


class EventTable:
    """The events of many samples, which share the work of `EventArrays.factorize` and `EventArrays.to_frame`."""

    def __init__(self, columns: Mapping[str, np.ndarray], categories: Mapping[str, np.ndarray]) -> None:
        """A column that has `categories`, which are sorted, holds indices into them."""
        self.columns, self._categories = columns, categories
        self._labels: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}

    def get_values(self, name: str, rows: slice | np.ndarray) -> np.ndarray:
        """Return a new array."""
        column = self.columns[name][rows]
        return self._categories[name].take(column) if name in self._categories else column.copy()

    def get_labels(self, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index into an object array of the sorted, distinct tuples of `names`, and that array."""
        if names not in self._labels:
            codes, categories = zip(*map(self._encode_column, names), strict=True)
            ranks, rows = factorize_rows(codes, list(map(len, categories)))
            labels = zip(*(self.get_values(name, rows).tolist() for name in names), strict=True)
            self._labels[names] = ranks, np.fromiter(labels, object, len(rows))
        return self._labels[names]

    @cached_property
    def frame(self) -> pd.DataFrame:
        columns = {name: self.get_values(name, slice(None)) for name in self.columns}
        return pd.DataFrame({name: pd.Series(column, dtype=column.dtype) for name, column in columns.items()})

    def _encode_column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name in self._categories:
            return self.columns[name], self._categories[name]
        return pd.factorize(self.columns[name], sort=True, use_na_sentinel=False)


class EventArrays:
    """The rows of `Stay.events`. Indexing it by a column's name gives a new array."""

    __slots__ = ("_rows", "_table")

    def __init__(self, table: EventTable, rows: slice | np.ndarray) -> None:
        self._table, self._rows = table, rows

    @classmethod
    def from_frame(cls, events: pd.DataFrame) -> EventArrays:
        """Return the rows of `events`."""
        return cls(EventTable({name: column.to_numpy() for name, column in events.items()}, {}), slice(0, len(events)))

    def __len__(self) -> int:
        return self._rows.stop - self._rows.start if isinstance(self._rows, slice) else len(self._rows)

    def __contains__(self, name: str) -> bool:
        return name in self._table.columns

    def __getitem__(self, name: str) -> np.ndarray:
        return self._table.get_values(name, self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds only its own rows of the table."""
        return EventArrays.from_frame, (self.to_frame(),)

    def select_rows(self, selection: np.ndarray) -> EventArrays:
        """Return the rows that `selection` selects: a boolean mask or an array of indices."""
        rows = np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows
        return EventArrays(self._table, rows[selection])

    def factorize(self, *names: str) -> tuple[np.ndarray, list[Label]]:
        """Return each row's index into the sorted list of the distinct tuples of the columns `names`, and that list."""
        ranks, labels = self._table.get_labels(names)
        ranks, is_present = ranks[self._rows], np.zeros(len(labels), bool)
        is_present[ranks] = True
        present_ranks, indices = is_present.nonzero()[0], np.empty(len(labels), np.intp)
        indices[present_ranks] = np.arange(len(present_ranks))
        return indices[ranks], labels[present_ranks].tolist()

    def to_frame(self) -> pd.DataFrame:
        """Return a new DataFrame of the rows, indexed from 0."""
        frame = self._table.frame.iloc[self._rows].copy()
        frame.index = pd.RangeIndex(len(frame))
        return frame
