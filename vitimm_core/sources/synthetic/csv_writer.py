"""Writes CSV tables in MIMIC's format."""

from pathlib import Path
from typing import Any

import polars as pl
from isal import igzip


def write_table(path: Path, rows: pl.DataFrame | list[dict[str, Any]]) -> None:
    """Write `rows` to `path`. A `.gz` file stores no modification time, so that its bytes are reproducible."""
    table = pl.DataFrame(rows, infer_schema_length=None)
    text = table.write_csv(datetime_format="%Y-%m-%d %H:%M:%S").encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(igzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
