"""`RawTable`: the unparsed cells of a table, and errors that name a cell's column and row."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.chunk_store import TEXT_DTYPE as TEXT_DTYPE
from vitimm_core.sources.readers.chunk_store import Arrays, ChunkStore, StoredChunk
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.storage.spool import SpoolEntry

_MISSING_WORDS = ("na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "null")
MISSING_MARKERS = ("", *_MISSING_WORDS, "\\n", "-", "--", "–", "—", ".", "?")
_MAX_MARKER_BYTE_COUNT = max(len(marker.encode()) for marker in MISSING_MARKERS)
_SAMPLE_CELL_COUNT = 100
_DISTINCT_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class TableHint:
    """Identifies a table's header row, separator and worksheet in a file that may contain more than the table."""

    name: str
    """The name of the table in messages, and the preferred worksheet title."""
    id_pattern: str
    """A regular expression for the normalized header of a column that the table is expected to have."""

    def is_header_row(self, cells: Sequence[str]) -> bool:
        # One match for the whole row, because this runs on a hundred rows for each candidate separator.
        return bool(re.search(f"(?:^|\0)(?:{self.id_pattern})(?:\0|$)", normalize_header("\0".join(cells))))


@dataclass
class RawTable:
    """A table in memory, a table on disk, or one chunk of a table on disk. A table in memory is its own only chunk.

    The methods that return a value for each row apply to a chunk. `iter_chunks`, `summarize`, `check_rows`,
    `take_rows`, `is_unique` and the samples cover the whole table, also when they are called on a chunk. A parser that
    makes its decisions through those, whatever its own chunk holds, gives the same result for any chunk size.
    """

    name: str
    """The file's path or a description of the DataFrame, for messages."""
    frame: pd.DataFrame
    """Indexed by row number in the file. A column is trimmed text, unless the file types it as numbers or times.
    If there is a `store`, it has the columns and their dtypes, but no rows."""
    options: ReaderOptions
    separator: str
    """The field separator of delimited text; empty for other formats."""
    source_headers: list[str]
    """The header row as it was read, with any duplicate or unnamed columns."""
    duration_headers: set[str]
    """The columns that had a timedelta dtype, and have been converted to hours."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of rows or values that were dropped, by reason."""
    is_legacy: bool = False
    """Whether a run of format 1 reads the table. It does not know the forms of exports, such as `(3.5)` and `#NULL!`,
    and applies `options.encoding` to every file."""
    store: ChunkStore | None = None
    _stored_chunk: StoredChunk | None = field(default=None, init=False)
    _summaries: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _chunk_results: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "frame":
            self._summaries, self._chunk_results = {}, {}

    @staticmethod
    def from_chunks(chunks: Iterable["RawTable"]) -> "RawTable":
        """Write the tables `chunks`, which have the same headers, to disk, and return them as one table."""
        store, schemas = ChunkStore(), []
        for chunk in chunks:
            if chunk.row_count:
                columns = {header: chunk._write_column(store, header) for header in chunk.frame}
                store.add_chunk(chunk.frame.index).columns = columns
                schemas.append(
                    pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in chunk.frame.dtypes.items()})
                )
        frame = pd.concat(schemas)
        frame = frame.astype({header: TEXT_DTYPE for header in frame if frame[header].dtype == object})
        # The parts of a directory may give one column different types.
        for stored_chunk, schema in zip(store.chunks, schemas, strict=True):
            for header in frame.columns[frame.dtypes != schema.dtypes]:
                column, dtype = store.read_values(stored_chunk.columns[header]), frame[header].dtype
                column = convert_to_text(column) if dtype == TEXT_DTYPE else column.astype(dtype)
                stored_chunk.columns[header] = chunk.with_frame(column.to_frame(header))._write_column(store, header)
        return replace(chunk, frame=frame, store=store)

    def _write_column(self, store: ChunkStore, header: str) -> SpoolEntry:
        column = self.get_column(header)
        if not self.is_text(header):
            return store.write_values(column)
        # A hash table of mostly distinct timestamps costs several times as much as parsing them all.
        sample = column.iloc[:: len(column) // _DISTINCT_SAMPLE_COUNT + 1]
        if sample.nunique() > 0.98 * len(sample) and match_texts(sample, r"\d{4}-\d\d-\d\d[ T][\d:]+").all():
            return store.write_plain_texts(column)
        return store.write_texts(*self.factorize(header))

    def with_frame(self, frame: pd.DataFrame) -> Self:
        """Return a table in memory that has the cells `frame`."""
        return replace(self, frame=frame, store=None)

    def inherit_results(self, table: "RawTable") -> None:
        """Reuse what has been computed for `table`, which has the same cells."""
        self._chunk_results = table._chunk_results

    @property
    def row_count(self) -> int:
        """The number of rows of this chunk or, if this is not one, of the whole table."""
        return self._stored_chunk.row_count if self._stored_chunk else self._count_all_rows()

    @property
    def is_empty(self) -> bool:
        return not self._count_all_rows() or not len(self.frame.columns)

    def _count_all_rows(self) -> int:
        return sum(chunk.row_count for chunk in self.store.chunks) if self.store else len(self.frame)

    def iter_chunks(self) -> Iterator[Self]:
        """Yield the chunks of the whole table. They share every mutable attribute, such as `dropped`, with it."""
        if self.store is None:
            yield self
            return
        for stored_chunk in self.store.chunks:
            chunk = copy.copy(self)
            chunk._stored_chunk, chunk._chunk_results = stored_chunk, {}
            yield chunk

    def summarize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which describes the whole table, and is called once for `key` by all its chunks."""
        if key not in self._summaries:
            self._summaries[key] = compute()
        return self._summaries[key]

    def memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which describes this chunk, and is kept in memory as long as this object."""
        if key not in self._chunk_results:
            self._chunk_results[key] = compute()
        return self._chunk_results[key]

    def memoize_arrays(self, key: Hashable, compute: Callable[[], Arrays]) -> Arrays:
        """Like `memoize`, for arrays of equal length, which are also kept on disk for later passes over the chunk."""

        def read_or_compute() -> Arrays:
            if self.store is None or self._stored_chunk is None:
                return compute()
            if key in self._stored_chunk.results:
                return self.store.read_arrays(self._stored_chunk.results[key])
            self._stored_chunk.results[key] = self.store.write_arrays(arrays := compute())
            return arrays

        return self.memoize(key, read_or_compute)

    def replace_column(self, header: str, compute_texts: Callable[[Self], pd.Series]) -> None:
        """Set the column `header` of the whole table to the text that `compute_texts` returns for each chunk."""
        if (store := self.store) is None:
            self.frame = self.frame.assign(**{header: compute_texts(self).array})
            return
        entries = [store.write_texts(*_factorize_texts(compute_texts(chunk))) for chunk in self.iter_chunks()]
        for stored_chunk, entry in zip(store.chunks, entries, strict=True):
            stored_chunk.columns[header], stored_chunk.results = entry, {}
        self.frame = self.frame.assign(**{header: pd.Series(dtype=TEXT_DTYPE)})

    def get_column(self, header: str) -> pd.Series:
        """Return the chunk's cells of a column, indexed by row number."""
        if self.store is None:
            return self.frame[header]
        store, stored_chunk = self._require_stored_chunk()
        if self.is_text(header):
            codes, texts = self.encode_texts(header)
            return pd.Series(texts.array.take(codes), self._get_row_numbers())
        column = self.memoize(("values", header), lambda: store.read_values(stored_chunk.columns[header]))
        return column.set_axis(self._get_row_numbers())

    def _require_stored_chunk(self) -> tuple[ChunkStore, StoredChunk]:
        assert self.store and self._stored_chunk, "The rows of a table on disk are accessed through iter_chunks."
        return self.store, self._stored_chunk

    def _get_row_numbers(self) -> pd.Index:
        if self.store is None:
            return self.frame.index
        store, stored_chunk = self._require_stored_chunk()
        return self.memoize("row numbers", lambda: store.read_row_numbers(stored_chunk))

    def _take_cells(self, header: str, indices: np.ndarray) -> pd.api.extensions.ExtensionArray:
        if self.store is None or not self.is_text(header):
            return self.get_column(header).array.take(indices)
        codes, texts = self.encode_texts(header)
        return texts.array.take(codes[indices])

    def take_rows(self, indices: np.ndarray, headers: Iterable[str]) -> pd.DataFrame:
        """Return the columns `headers` of the whole table's rows at the ascending `indices`, indexed from 0."""
        frames, start, headers = [], 0, list(headers)
        for chunk in self.iter_chunks():
            first, last = np.searchsorted(indices, [start, start + chunk.row_count])
            if last > first:
                cells = {header: chunk._take_cells(header, indices[first:last] - start) for header in headers}
                frames.append(pd.DataFrame(cells, pd.RangeIndex(first, last), copy=False))
            start += chunk.row_count
        return pd.concat(frames) if len(frames) > 1 else frames[0] if frames else self.frame[headers].iloc[:0]

    def find_rows(self, compute_mask: Callable[[Self], np.ndarray], max_count: int) -> np.ndarray:
        """Return evenly spaced indices, at most `max_count`, of the whole table's rows that `compute_mask` selects."""
        step = sum(int(compute_mask(chunk).sum()) for chunk in self.iter_chunks()) // max_count + 1
        parts, start, match_count = [], 0, 0
        for chunk in self.iter_chunks():
            indices = np.flatnonzero(compute_mask(chunk))
            parts.append(indices[-match_count % step :: step] + start)
            start, match_count = start + chunk.row_count, match_count + len(indices)
        return np.concat(parts)

    def sample_rows(self, row_count: int, headers: list[str]) -> Self:
        """Return a table in memory with the columns `headers` and about `row_count` evenly spaced rows."""
        total_count = self._count_all_rows()
        return self.with_frame(self.take_rows(np.arange(0, total_count, max(1, total_count // row_count)), headers))

    def sample_cells(self, header: str) -> pd.Series:
        """Return up to 100 non-blank cells as text. The result is empty only if the whole column is blank."""

        def take_sample() -> pd.Series:
            sample = self.sample_rows(10 * _SAMPLE_CELL_COUNT, [header])
            cells = sample.frame[header][~sample.compute_blank_mask(header)]
            if len(cells) or sample.row_count == self._count_all_rows():
                return convert_to_text(cells.iloc[:: len(cells) // _SAMPLE_CELL_COUNT + 1])
            indices = self.find_rows(lambda chunk: ~chunk.compute_blank_mask(header), _SAMPLE_CELL_COUNT)
            return convert_to_text(self.take_rows(indices, [header])[header])

        return self.summarize(("cells", header), take_sample)

    def sample_all_texts(self) -> pd.Series:
        """Return distinct cells of all text columns, as evidence of the table's number and date formats."""

        def take_sample() -> pd.Series:
            rows = self.sample_rows(2000, list(filter(self.is_text, self.frame.columns))).frame
            return pd.concat([rows[header] for header in rows], ignore_index=True).drop_duplicates()

        return self.summarize("texts", take_sample)

    def has_values(self, header: str) -> bool:
        """Return whether the column has a non-blank cell."""
        return len(self.sample_cells(header)) > 0

    def is_unique(self, header: str) -> bool:
        """Return whether no two rows of the whole table have the same cell. On disk, that takes 8 bytes a row."""
        if not all(chunk.get_column(header).is_unique for chunk in self.iter_chunks()):
            return False
        if self.store is None:
            return True
        hashes, start = np.empty(self._count_all_rows(), np.uint64), 0
        for chunk in self.iter_chunks():
            hashes[start : (start := start + chunk.row_count)] = chunk.hash_cells(header)
        hashes.sort()
        return bool((hashes[1:] != hashes[:-1]).all())

    def hash_cells(self, header: str) -> np.ndarray:
        """Return a 64-bit hash for each row of the chunk, by which cells are compared between chunks."""
        if self.is_text(header):
            codes, texts = self.factorize(header)
            return pd.util.hash_array(texts.to_numpy(object), categorize=False)[codes]
        column = self.get_column(header)
        # Adding zero turns -0.0 into 0.0.
        return pd.util.hash_pandas_object(column + 0 if column.dtype.kind == "f" else column, index=False).to_numpy()

    def is_text(self, header: str) -> bool:
        return self.frame[header].dtype == TEXT_DTYPE

    def get_text(self, header: str) -> pd.Series:
        """Return the column as strings."""
        return convert_to_text(self.get_column(header))

    def get_clean_text(self, header: str) -> pd.Series:
        """Return the column as strings, with an empty string for each missing-value marker."""
        return self.get_text(header).mask(self.compute_blank_mask(header), "")

    def factorize(self, header: str) -> tuple[np.ndarray, pd.Series]:
        """Return `(codes, texts)`, where row i has the text `texts[codes[i]]`, so that each is parsed once."""

        def read_or_factorize() -> tuple[np.ndarray, pd.Series]:
            if self.store and self.is_text(header):
                codes, texts = self._read_texts(header)
                return _factorize_texts(texts) if codes is None else (codes, texts)
            return _factorize_texts(self.get_text(header))

        codes, texts = self.memoize(("codes", header), read_or_factorize)
        return codes, texts.copy()

    def encode_texts(self, header: str) -> tuple[np.ndarray, pd.Series]:
        """Like `factorize`, but `texts` may repeat. That is faster for a column of timestamps on disk."""
        if self.store and self.is_text(header):
            codes, texts = self._read_texts(header)
            return np.arange(len(texts)) if codes is None else codes, texts.copy()
        return self.factorize(header)

    def _read_texts(self, header: str) -> tuple[np.ndarray | None, pd.Series]:
        store, stored_chunk = self._require_stored_chunk()
        return self.memoize(("texts", header), lambda: store.read_texts(stored_chunk.columns[header]))

    def compute_blank_mask(self, header: str) -> np.ndarray:
        """Return a read-only boolean mask over rows: True where the cell is null or one of `MISSING_MARKERS`."""

        def compute_mask() -> np.ndarray:
            if not self.is_text(header):
                return self.get_column(header).isna().to_numpy()
            codes, texts = self.encode_texts(header)
            is_blank = pc.binary_length(pa.chunked_array(pa.array(texts))).to_numpy() <= _MAX_MARKER_BYTE_COUNT
            is_blank[is_blank] = texts[is_blank].str.lower().isin(MISSING_MARKERS).to_numpy(bool)
            mask = is_blank[codes]
            mask.flags.writeable = False
            return mask

        return self.memoize_arrays(("blank", header), lambda: {"mask": compute_mask()})["mask"]

    def check_rows(self, header: str, compute_mask: Callable[[Self], np.ndarray | pd.Series], cause: str) -> None:
        """Call `raise_for_rows` for the whole table, of which `compute_mask` gives each chunk's mask.

        The check runs once for each `header` and `cause`.
        """
        self.summarize(("check", header, cause), lambda: self._raise_for_chunks(header, compute_mask, cause))

    def raise_for_rows(self, header: str, mask: np.ndarray | pd.Series, cause: str) -> None:
        """Raise `UserError` for the first row of a table in memory that `mask` selects, if there is one.

        The message gives the table, column, row number and cell value, followed by `cause`.
        """
        assert self.store is None, "A table on disk needs check_rows."
        self._raise_for_chunks(header, lambda _: mask, cause)

    def _raise_for_chunks(self, header: str, compute_mask: Callable[[Self], Any], cause: str) -> None:
        message, count = "", 0
        for chunk in self.iter_chunks():
            rows = np.flatnonzero(compute_mask(chunk))
            if len(rows) and not count:
                cell = convert_to_text(chunk.get_column(header).iloc[rows[:1]]).iloc[0]
                value = f"'{' '.join(cell[:200].split())}'" if cell else "an empty cell"
                message = f"{self.name}, column '{header}', row {chunk._get_row_numbers()[rows[0]]}: {value} {cause}"
            count += len(rows)
        if count:
            raise UserError(message + (f" ({count:,} rows are affected.)" if count > 1 else ""))


def _factorize_texts(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, texts = pd.factorize(column)
    return codes, pd.Series(texts, dtype=TEXT_DTYPE)


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` with `TEXT_DTYPE`, converting each value by `format_cell`."""
    if column.dtype == TEXT_DTYPE:
        return column
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        return pd.Series([format_cell(value) for value in column], column.index, dtype=TEXT_DTYPE)
    codes, values = pd.factorize(column)
    texts = pd.array([*map(format_cell, values), ""], dtype=TEXT_DTYPE)
    return pd.Series(texts.take(codes), column.index)


def format_cell(value: object) -> str:
    """Return `value` as trimmed text. A null is an empty string, and a whole float has no decimals."""
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        if float(value).is_integer() and abs(float(value)) < 2**53:
            return str(int(value))
        # A fourth decimal prevents 1.234 from being parsed as a number with a thousands separator.
        return "" if np.isnan(value) else re.sub(r"(\.\d{3})$", r"\g<1>0", str(value))
    if isinstance(value, bytes):  # as `pandas.read_sas` returns strings
        return value.decode(errors="backslashreplace").strip()
    return str(value).strip()


def match_cells(table: RawTable, header: str, pattern: str) -> np.ndarray:
    """Return `match_texts` for each row of the chunk `table`."""
    codes, texts = table.factorize(header)
    return match_texts(texts, pattern)[codes]


def match_texts(texts: pd.Series, pattern: str) -> np.ndarray:
    """Return a boolean mask over `texts`: True where the regular expression `pattern` matches the whole text."""
    return texts.str.fullmatch(f"(?:{pattern})").to_numpy(bool)
