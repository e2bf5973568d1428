"""Streams the large CSV files of a published dataset, such as MIMIC-IV, in chunks with explicit column types.

polars can stream a file itself, but it memory-maps the whole file, so resident memory grows with the file's size.
"""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from isal import igzip, isal_zlib

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.errors import BadFile
from vitimm_core.sources.readers.headers import normalize_header

type ColumnTypes = Mapping[str, Any]
"""polars dtypes by column name. `race|ethnicity` lists alternative headers; the result uses the first.
A trailing `?` marks a column that is null if the file lacks it."""

_CHUNK_BYTES = 8 * 2**20
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_READ_ERRORS: tuple[Any, ...] = (EOFError, OSError, isal_zlib.error)
STRIP_STRINGS = pl.col(pl.String).str.strip_chars().replace("", None)
_DOWNLOAD_AGAIN = "Download it again."
USE_PUBLISHED_FILE = "Use the file as it is published."


def read_table(path: Path, columns: ColumnTypes, predicate: pl.Expr | bool = True) -> pl.DataFrame:
    """Return the rows of `path` that satisfy `predicate`, with whitespace stripped from strings."""
    return pl.concat(
        _drop_blank_rows(chunk.with_columns(STRIP_STRINGS)).filter(predicate) for chunk in stream_table(path, columns)
    )


def stream_table(path: Path, columns: ColumnTypes) -> Iterator[pl.DataFrame]:
    """Yield `columns` of the `.csv` or `.csv.gz` file `path` in chunks, starting with an empty frame.

    Only an empty field is null. A damaged file or a missing column raises `BadFile`.
    """
    try:
        with igzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            line = file.readline(_CHUNK_BYTES).decode("utf-8-sig").rstrip()
            separator = max(",;\t", key=line.count)
            header = [normalize_header(name) for name in next(csv.reader([line], delimiter=separator), [])]
            absent = [name for name in columns if name.endswith("?") and normalize_header(name[:-1]) not in header]
            nulls = {name[:-1]: pl.lit(None, columns[name]) for name in absent}
            columns = {name.removesuffix("?"): dtype for name, dtype in columns.items() if name not in absent}
            indices = {name.partition("|")[0]: _find_column_index(name, header, path) for name in columns}
            types = dict(zip(indices, columns.values(), strict=True))
            names = [f"unread {index}" for index in range(len(header))]
            for name, index in indices.items():
                names[index] = name
            yield pl.DataFrame(schema=types).with_columns(**nulls)
            row_number = 2
            for chunk in prefetch_chunks(_iter_record_chunks(file, separator, len(header), path)):
                frame = _parse_chunk(chunk, separator, names, types, path, row_number)
                row_number += len(frame)
                yield _drop_blank_rows(frame).with_columns(**nulls)
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadFile(path, f"it is not UTF-8 text with LF or CRLF line ends. {USE_PUBLISHED_FILE}") from error
    except _READ_ERRORS as error:
        raise BadFile(path, f"it is truncated or damaged ({error}). {_DOWNLOAD_AGAIN}") from error
    except pl.exceptions.PolarsError as error:
        raise BadFile(path, f"it cannot be read ({str(error).splitlines()[0]}). {USE_PUBLISHED_FILE}") from error


def compute_hours_since(time_column: str, origin_column: str = "intime") -> pl.Expr:
    """Return an expression for the hours from `origin_column` to `time_column`."""
    microseconds = (pl.col(time_column) - pl.col(origin_column)).dt.total_microseconds()
    # The divisor is a column: polars would multiply by a constant's reciprocal, which can differ in the last bit.
    return microseconds / (microseconds * 0 + 3_600_000_000)


def _find_column_index(name: str, header: list[str], path: Path) -> int:
    for spelling in map(normalize_header, name.split("|")):
        if spelling in header:
            return header.index(spelling)
    raise BadFile(path, f"it has no column {name.replace('|', ' or ')} in its first row. {USE_PUBLISHED_FILE}")


def _drop_blank_rows(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.any_horizontal(pl.all().is_not_null())) if frame.to_series().has_nulls() else frame


def _iter_record_chunks(file: IO[bytes], separator: str, column_count: int, path: Path) -> Iterator[bytes]:
    """Yield chunks that end at a record boundary: a line break outside quotes.

    Each starts with a blank row that has one extra cell, because polars ignores cells beyond the first row's width.
    """
    while chunk := file.read(_CHUNK_BYTES):
        lines = [chunk, file.readline(_CHUNK_BYTES)]
        quote_count = sum(int(np.count_nonzero(np.frombuffer(line, np.uint8) == ord('"'))) for line in lines)
        while quote_count % 2:
            lines.append(file.readline(_CHUNK_BYTES))
            quote_count += lines[-1].count(b'"')
            if not lines[-1] or len(lines) > 100_000:
                raise BadFile(path, f"it is truncated or damaged (a quote is never closed). {_DOWNLOAD_AGAIN}")
        chunk = b"".join([separator.encode() * column_count + b"\n", *lines])
        last_line = chunk[chunk.rfind(b"\n") + 1 :]
        if last_line.strip() and b'"' not in last_line and last_line.count(separator.encode()) + 1 < column_count:
            raise BadFile(path, f"it is truncated (its last row is incomplete). {_DOWNLOAD_AGAIN}")
        yield chunk


def _parse_chunk(
    chunk: bytes, separator: str, names: list[str], types: ColumnTypes, path: Path, row_number: int
) -> pl.DataFrame:
    schema = {
        name: pl.String if (dtype := types.get(name)) in (None, pl.Datetime) else dtype
        for name in [*names, "extra_cell"]
    }
    scan = pl.scan_csv(chunk, has_header=False, separator=separator, schema=schema)
    frame = scan.select(*types, "extra_cell").collect().rechunk()[1:]
    if len(long_rows := (frame.drop_in_place("extra_cell") != "").arg_true()):
        raise BadFile(path, f"row {row_number + long_rows[0]:,} has more cells than the header. {USE_PUBLISHED_FILE}")
    return frame.with_columns(
        _parse_times(frame[name], path, row_number) for name in types if types[name] == pl.Datetime
    )


def _parse_times(text: pl.Series, path: Path, row_number: int) -> pl.Series:
    times = text.str.to_datetime(_TIME_FORMAT, time_unit="us", strict=False)
    if times.null_count() == text.null_count():
        return times
    # Database exports use the ISO 8601 separator T, and fractional seconds.
    times = text.str.replace("T", " ").str.to_datetime(_TIME_FORMAT + "%.f", time_unit="us", strict=False)
    if len(invalid_rows := (times.is_null() & (text != "")).arg_true()):
        location = f"'{text[invalid_rows[0]]}' in column {text.name}, row {row_number + invalid_rows[0]:,}"
        raise BadFile(path, f"{location}, is not a timestamp like 2150-01-31 13:45:00. {USE_PUBLISHED_FILE}")
    return times
