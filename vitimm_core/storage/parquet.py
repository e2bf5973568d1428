"""Reading of the Parquet files of datasets, runs and the cache."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from vitimm_core.errors import BadFile


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Return `columns` (by default, all) of the file at `path`, or raise `BadFile`."""
    try:
        return pq.ParquetFile(path).read(columns)
    except (pa.ArrowException, OSError) as error:
        raise BadFile(path, f"it is missing or damaged ({error}). Restore it, or create it again.") from error
