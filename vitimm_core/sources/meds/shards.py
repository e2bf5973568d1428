"""Reads MEDS Parquet files, and names any file that is damaged or violates the schema."""

from pathlib import Path

import polars as pl

from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.readers.published_csv import ColumnTypes
from vitimm_core.storage.files import find_files, is_directory, path_exists

TIME_DTYPE = pl.Datetime("us")
EVENT_COLUMNS = {"subject_id": pl.Int64, "time": TIME_DTYPE, "code": pl.String}


def list_parquet_files(path: Path) -> list[Path]:
    """Return the Parquet files at or under `path`.

    Hidden directories are skipped: MEDS tools keep their logs and partial output there.
    """
    files = find_files(path, ".parquet") if is_directory(path) else [path] if path_exists(path) else []
    visible_files = [file for file in files if not any(part[0] == "." for part in file.relative_to(path).parts)]
    if not visible_files:
        raise UserError(f"{path} contains no Parquet files. MEDS data and labels must be Parquet.")
    return visible_files


def read_parquet(
    path: Path, required: ColumnTypes, optional: ColumnTypes | None = None, predicate: pl.Expr | bool = True
) -> pl.DataFrame:
    """Return the rows that satisfy `predicate`, with the given columns and types. A missing optional column is null."""
    try:
        table = pl.scan_parquet(path, glob=False)
        schema = table.collect_schema()
        for name, dtype in required.items():
            if name not in schema:
                raise BadFile(path, f"it has no column {name}. MEDS requires {', '.join(required)} here.")
            if dtype == TIME_DTYPE and schema[name] not in (pl.Datetime, pl.Null):
                raise BadFile(path, f"its column {name} has the type {schema[name]}. MEDS requires a timestamp.")
            if (time_zone := getattr(schema[name], "time_zone", None)) not in (None, "UTC"):
                raise BadFile(path, f"its column {name} has the time zone {time_zone}. MEDS requires UTC or none.")
        columns = {**required, **(optional or {})}
        table = table.with_columns(pl.lit(None).alias(name) for name in columns if name not in schema)
        return table.select(pl.col(name).cast(dtype) for name, dtype in columns.items()).filter(predicate).collect()
    except (pl.exceptions.PolarsError, OSError) as error:
        raise BadFile(path, f"it is not valid MEDS Parquet ({str(error).splitlines()[0]}).") from error


def read_metadata(root: Path, name: str, columns: ColumnTypes) -> pl.DataFrame:
    """Return `metadata/NAME.parquet` with one row per key, or an empty frame if the file is missing.

    `columns` has two entries: the key column and the value column.
    """
    path = root / "metadata" / f"{name}.parquet"
    if not path_exists(path):
        return pl.DataFrame(schema=columns)
    key, value = columns
    pairs = read_parquet(path, {key: columns[key]}, {value: columns[value]}).drop_nulls()
    return pairs.sort(key, value).unique(key, keep="first")
