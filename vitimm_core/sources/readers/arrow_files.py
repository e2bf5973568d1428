"""Reading of Parquet and Feather files in batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather

from vitimm_core.errors import BadFile
from vitimm_core.limits import check_limit

ARROW_SUFFIXES = (".parquet", ".feather", ".arrow")
_MAX_BATCH_ROW_COUNT = 2**17
# Nullable types, so that a column's dtype does not depend on whether one batch has a null.
_DTYPES = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(f"{name.lower()}{bit_count}"): pd.api.types.pandas_dtype(f"{name}{bit_count}")
    for name in ("Int", "UInt")
    for bit_count in (8, 16, 32, 64)
}


def measure_parquet_size(path: Path) -> int:
    """Return a lower bound on the bytes of the file's cells in memory, from its metadata."""
    with _translate_errors(path, ".parquet"), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return sum(max(group.total_byte_size, 4 * group.num_rows * group.num_columns) for group in groups)


def iter_arrow_frames(path: Path, suffix: str, max_cell_count: int) -> Iterator[pd.DataFrame]:
    """Yield the rows of a file in the format of `suffix` as one or more frames."""
    with _translate_errors(path, suffix):
        start = 0
        for batch in _iter_parquet_batches(path, max_cell_count) if suffix == ".parquet" else _iter_ipc_batches(path):
            frame = batch.to_pandas(types_mapper=_DTYPES.get, use_threads=False)
            # pandas stores a RangeIndex in the metadata alone, and Arrow restores it only for a whole table.
            for index in (batch.schema.pandas_metadata or {}).get("index_columns", ()):
                if isinstance(index, dict) and index["name"] is not None:
                    values = range(index["start"], index["stop"], index["step"])[start : start + len(frame)]
                    if len(values) == len(frame):
                        frame.index = pd.RangeIndex.from_range(values, index["name"])
            start += len(frame)
            yield frame


def _iter_parquet_batches(path: Path, max_cell_count: int) -> Iterator[pa.RecordBatch | pa.Table]:
    # With a buffer size, a column of a large row group is read page by page.
    with pq.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file:
        if not file.metadata.num_rows:
            yield file.schema_arrow.empty_table()
        row_count = max(1, min(_MAX_BATCH_ROW_COUNT, max_cell_count // max(1, file.metadata.num_columns)))
        for index in range(file.num_row_groups):
            yield from file.iter_batches(row_count, [index], use_threads=False)


def _iter_ipc_batches(path: Path) -> Iterator[pa.RecordBatch | pa.Table]:
    with pa.OSFile(str(path)) as file:
        if file.read(4) == b"FEA1":  # the first version of Feather, which has no batches
            check_limit("unpacked bytes", file.size(), path)
            yield feather.read_table(file)
            return
        reader = pa.ipc.open_file(file)
        if not reader.num_record_batches:
            yield reader.schema.empty_table()
        yield from map(reader.get_batch, range(reader.num_record_batches))


@contextmanager
def _translate_errors(path: Path, suffix: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        format_name = "Parquet" if suffix == ".parquet" else "Feather"
        raise BadFile(path, f"it is truncated or not a {format_name} file ({error}). Export it again.") from error
