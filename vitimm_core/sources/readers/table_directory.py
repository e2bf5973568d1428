"""`TableDirectory`, which reads the tables of a relational dataset by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.row_filters import filter_rows
from vitimm_core.sources.readers.table_search import find_table_files
from vitimm_core.sources.readers.typed_columns import Columns, build_empty_frame, iter_column_chunks


@dataclass(frozen=True)
class TableDirectory[Options: ReaderOptions]:
    """A directory with a file for each table. A table that is missing reads as empty, and is named in `dropped`."""

    directory: Path
    options: Options
    dropped: Counter[str]
    """Pass this as `Tables.dropped`."""

    def read_table(self, name: str, columns: Columns) -> pl.DataFrame:
        """Return `columns` of the table `name`."""
        return pl.concat([build_empty_frame(columns), *self.iter_chunks(name, columns)])

    def iter_chunks(self, name: str, columns: Columns) -> Iterator[pl.DataFrame]:
        """Yield `columns` of the table `name`, in chunks of bounded size."""
        dropped = Counter[str]()  # the thread's own, so that the order of the reasons is deterministic
        yield from prefetch_chunks(iter_column_chunks(self._find_files(name), columns, self.options, dropped), 1)
        self.dropped.update(dropped)

    def filter_rows(self, rows: pl.DataFrame, conditions: Mapping[str, pl.Expr]) -> pl.DataFrame:
        """Return the `rows` that meet all `conditions`, and count the others under each condition's key."""
        return filter_rows(rows, conditions, self.dropped)

    def _find_files(self, name: str) -> list[Path]:
        paths = find_table_files(self.directory, name)
        self.dropped[f"table {name}, which was not found"] = int(not paths)
        return paths
