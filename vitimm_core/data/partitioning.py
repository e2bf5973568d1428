"""An external merge sort that groups rows by stay, in bounded memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.errors import UserError
from vitimm_core.storage.spool import SpoolEntry, TableSpool

BLOCK_ROW_COUNT = 500_000
"""The most rows of one block, unless a single stay has more."""
BUFFER_ROW_COUNT = 2_000_000
_SEGMENT_ROW_COUNT, _MAX_SEGMENT_FACTOR = 16_384, 8
_SHARED_NULL_COUNT = 2**19
_SMALL_DICTIONARY_BYTE_COUNT = 2**14


@dataclass(frozen=True)
class _Segment:
    """Consecutive rows of a sorted buffer, without the columns that are null in the whole buffer."""

    first_stay: int
    content: pa.Table | SpoolEntry


class StayPartitioner:
    """Takes tables of one schema, with a column `stay` of stay rows in any order, and yields blocks of whole stays."""

    def __init__(self, stay_count: int) -> None:
        self._row_counts = np.zeros(stay_count, np.int64)
        self._buffer: list[pa.Table] = []
        self._buffer_row_count = 0
        self._segments: list[_Segment] = []
        self._spool, self._schema = TableSpool(), pa.schema([])
        self._pending_flush: Future[None] | None = None

    def add_table(self, table: pa.Table) -> None:
        self._schema = table.schema
        for offset in range(0, len(table), BUFFER_ROW_COUNT):
            self._buffer.append(table.slice(offset, BUFFER_ROW_COUNT))
            self._buffer_row_count += len(self._buffer[-1])
            if self._buffer_row_count >= BUFFER_ROW_COUNT:
                self._flush_buffer(is_last=False)

    def iter_blocks(self) -> Iterator[tuple[int, list[pa.Table]]]:
        """Yield each block's first stay row and its rows. The blocks cover all stays, and may be empty.

        A stay's rows keep the order in which they were added. Call this once, after the last `add_table`.
        """
        self._flush_buffer(is_last=True)
        starts = _compute_block_starts(self._row_counts)
        pending = sorted(enumerate(self._segments), key=lambda item: -item[1].first_stay)
        loaded: dict[int, pa.Table] = {}
        self._segments = []
        for start, stop in zip(starts, [*starts[1:], len(self._row_counts)], strict=False):
            while pending and pending[-1][1].first_stay < stop:
                index, segment = pending.pop()
                content = segment.content
                loaded[index] = self._spool.read_table(content) if isinstance(content, SpoolEntry) else content
            tables = []
            for index in sorted(loaded):
                table = loaded.pop(index)
                if row_count := int(np.searchsorted(table["stay"].to_numpy(), stop)):
                    tables.append(_add_null_columns(table.slice(0, row_count), self._schema))
                if row_count < len(table):
                    loaded[index] = table.slice(row_count)
            yield start, tables

    def _flush_buffer(self, is_last: bool) -> None:
        """Start `_add_segments` in a thread once the previous call has finished. If `is_last`, wait for it."""
        if self._pending_flush:
            self._pending_flush.result()
        if self._buffer:
            pool, buffer, self._buffer, self._buffer_row_count = ThreadPoolExecutor(1), self._buffer, [], 0
            self._pending_flush = pool.submit(self._add_segments, buffer, is_last)
            pool.shutdown(wait=False)
            if is_last:
                self._pending_flush.result()

    def _add_segments(self, buffer: list[pa.Table], is_last: bool) -> None:
        """Sort the tables of `buffer`, which is emptied to release them, and spool them unless `is_last`."""
        table = pa.concat_tables(buffer)
        buffer.clear()
        names = [name for name in table.column_names if table[name].null_count < len(table)]
        table = _combine_chunks(table.select(names))
        stays = table["stay"].to_numpy()
        self._row_counts += np.bincount(stays, minlength=len(self._row_counts))
        if (stays[1:] < stays[:-1]).any():
            table = pc.take(table, _compute_stable_order(stays), boundscheck=False)
        # The merge loads one segment of each buffer that overlaps a stay. A buffer that spans a small range of stays
        # overlaps few others, so its segments can be longer.
        span_ratio = min(len(self._row_counts) // (int(np.ptp(stays)) + 1), _MAX_SEGMENT_FACTOR)
        step = len(table) if is_last else _SEGMENT_ROW_COUNT * span_ratio
        for offset in range(0, len(table), step):
            rows = table.slice(offset, step)
            content = (
                rows if is_last else self._spool.write_table(compact_dictionaries(rows, _SMALL_DICTIONARY_BYTE_COUNT))
            )
            self._segments.append(_Segment(rows["stay"][0].as_py(), content))


def iter_sorted_blocks(tables: Iterable[pa.Table]) -> Iterator[tuple[int, list[pa.Table]]]:
    """Like `StayPartitioner.iter_blocks`, for non-empty `tables` whose rows are already sorted by stay."""
    start, last_stay, parts = 0, 0, []
    for table in tables:
        stays = table["stay"].to_numpy()
        if stays[0] < last_stay or (stays[1:] < stays[:-1]).any():
            raise UserError("The source set has_sorted_events, but its events are not in the order of its stays.")
        last_stay = stays[-1]
        parts.append(table)
        while sum(map(len, parts)) > BLOCK_ROW_COUNT:
            rows = pa.concat_tables(parts)
            stays = rows["stay"].to_numpy()
            if (stop := int(max(stays[BLOCK_ROW_COUNT], stays[0] + 1))) > last_stay:
                break
            row_count = int(np.searchsorted(stays, np.int32(stop)))
            yield start, [rows.slice(0, row_count)]
            start, parts = stop, [rows.slice(row_count)]
    yield start, parts


def compact_dictionaries(table: pa.Table, min_byte_count: int = 0) -> pa.Table:
    """Return `table` in one chunk, with only the used values in each dictionary of over `min_byte_count` bytes."""
    columns = []
    for array in (column.chunk(0) for column in _combine_chunks(table).columns):
        is_large = pa.types.is_dictionary(array.type) and array.dictionary.nbytes > min_byte_count
        columns.append(compact_dictionary(array) if is_large else array)
    return pa.table(columns, schema=table.schema)


def compact_dictionary(array: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `array` with only the dictionary values that its rows use, if it has several."""
    if len(array.dictionary) <= 1:
        return array
    is_used = np.bincount(array.indices.drop_null().to_numpy(), minlength=len(array.dictionary)) > 0
    if is_used.all():
        return array
    indices = pa.array((is_used.cumsum() - 1).clip(0), array.indices.type).take(array.indices)
    return pa.DictionaryArray.from_arrays(indices, array.dictionary.filter(is_used), safe=False)


def make_nulls(row_count: int, dtype: pa.DataType) -> pa.Array:
    """Return an array of nulls. Those of up to `_SHARED_NULL_COUNT` rows share one buffer."""
    return _make_shared_nulls(dtype)[:row_count] if row_count <= _SHARED_NULL_COUNT else pa.nulls(row_count, dtype)


@cache
def _make_shared_nulls(dtype: pa.DataType) -> pa.Array:
    return pa.nulls(_SHARED_NULL_COUNT, dtype)


def _add_null_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    names = set(table.column_names)
    columns = [table[item.name] if item.name in names else make_nulls(len(table), item.type) for item in schema]
    return pa.table(columns, schema=schema)


def _compute_stable_order(stays: np.ndarray) -> np.ndarray:
    """Return `stays.argsort(kind="stable")`, which is a radix sort only for 16 bits."""
    if np.ptp(stays) < 2**16:
        return (stays - stays.min()).astype(np.uint16).argsort(kind="stable")
    return np.sort(stays.astype(np.int64) << 32 | np.arange(len(stays))) & 0xFFFFFFFF


def _combine_chunks(table: pa.Table) -> pa.Table:
    return pa.table([_combine_column(column) for column in table.columns], schema=table.schema)


def _combine_column(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if column.null_count == len(column):
        return make_nulls(len(column), column.type)
    return (column.unify_dictionaries() if pa.types.is_dictionary(column.type) else column).combine_chunks()


def _compute_block_starts(row_counts: np.ndarray) -> list[int]:
    """Return the first stay of each block. A stay with no rows counts as one, which bounds a block's stays."""
    offsets, starts = np.r_[0, np.maximum(row_counts, 1).cumsum()], [0]
    while starts[-1] < len(row_counts):
        stop = int(np.searchsorted(offsets, offsets[starts[-1]] + BLOCK_ROW_COUNT, "right")) - 1
        starts.append(max(stop, starts[-1] + 1))
    return starts[:-1]
