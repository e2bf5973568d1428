"""`ChunkStore`: the cells of a large table on disk, by chunk of rows and by column."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.storage.spool import SpoolEntry, TableSpool

TEXT_DTYPE = pd.StringDtype("pyarrow")
type Arrays = dict[str, np.ndarray]


@dataclass
class StoredChunk:
    row_count: int
    row_number_steps: SpoolEntry
    """The differences between consecutive row numbers, which compress to almost nothing."""
    columns: dict[str, SpoolEntry] = field(default_factory=dict)
    results: dict[Hashable, SpoolEntry] = field(default_factory=dict)
    """See `RawTable.memoize_arrays`."""


class ChunkStore:
    """Text is stored dictionary-encoded, so that a pass over a column reads and parses each distinct text once."""

    def __init__(self) -> None:
        self.chunks: list[StoredChunk] = []
        self._spool = TableSpool()

    def add_chunk(self, row_numbers: pd.Index) -> StoredChunk:
        """Append a chunk that has no columns yet."""
        steps = self.write_arrays({"steps": np.diff(row_numbers, prepend=0)})
        self.chunks.append(StoredChunk(len(row_numbers), steps))
        return self.chunks[-1]

    def read_row_numbers(self, chunk: StoredChunk) -> pd.Index:
        return pd.Index(self.read_arrays(chunk.row_number_steps)["steps"].cumsum())

    def write_texts(self, codes: np.ndarray, texts: pd.Series) -> SpoolEntry:
        """Store a column of text, given as the result of `RawTable.factorize`."""
        indices = codes.astype(np.min_scalar_type(-len(texts) - 1))
        dictionary = pa.chunked_array(pa.array(texts)).combine_chunks()
        return self._spool.write_table(pa.table({"cells": pa.DictionaryArray.from_arrays(indices, dictionary)}))

    def write_plain_texts(self, cells: pd.Series) -> SpoolEntry:
        """Store a column of text without a dictionary."""
        return self._spool.write_table(pa.table({"cells": pa.chunked_array(pa.array(cells))}))

    def read_texts(self, entry: SpoolEntry) -> tuple[np.ndarray | None, pd.Series]:
        """Return the arguments of `write_texts`, or None and that of `write_plain_texts`."""
        column = self._spool.read_table(entry)["cells"]
        if not pa.types.is_dictionary(column.type):
            return None, pd.Series(pd.array(column, TEXT_DTYPE))
        array = column.chunk(0)
        return array.indices.to_numpy().astype(np.intp), pd.Series(pd.array(array.dictionary, TEXT_DTYPE))

    def write_values(self, column: pd.Series) -> SpoolEntry:
        """Store a column of numbers, booleans or datetimes."""
        return self._spool.write_table(pa.Table.from_pandas(column.to_frame("cells"), preserve_index=False, nthreads=1))

    def read_values(self, entry: SpoolEntry) -> pd.Series:
        return self._spool.read_table(entry).to_pandas(use_threads=False)["cells"]

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> SpoolEntry:
        """Store one-dimensional `arrays` of equal length."""
        return self._spool.write_table(pa.table(dict(arrays)))

    def read_arrays(self, entry: SpoolEntry) -> Arrays:
        table = self._spool.read_table(entry)
        return {name: table[name].to_numpy() for name in table.column_names}
