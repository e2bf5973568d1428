"""Streams named columns of a table whose schema is known, as typed polars frames."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.errors import BadFile
from vitimm_core.sources.readers.files import iter_raw_tables
from vitimm_core.sources.readers.headers import index_headers, normalize_header
from vitimm_core.sources.readers.ids import parse_ids
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, RawTable, TableHint
from vitimm_core.sources.readers.timestamps import convert_to_utc, parse_iso_texts, parse_timestamps

type ColumnType = Literal["id", "text", "number", "lenient_number", "timestamp"]
type Columns = Mapping[str, ColumnType]
"""Types by header. `a|b` lists alternative headers, and a trailing `?` marks a column that the table may lack."""

_DTYPES: dict[str, Any] = {"id": pl.String, "text": pl.String, "timestamp": pl.Datetime("us")}
_DTYPES |= dict.fromkeys(("number", "lenient_number"), pl.Float64)
_NULL_TEXTS = ["", "NULL", "null", "NA", "N/A", "#N/A", "NaN", "nan", "\\N"]


def iter_column_chunks(
    paths: Iterable[Path], columns: Columns, options: ReaderOptions, dropped: Counter[str]
) -> Iterator[pl.DataFrame]:
    """Yield `columns` of the table in `paths` in chunks, each under its first header. Blank cells are null.

    An id is a string, so that 64-bit ids stay exact. A timestamp is naive: in UTC if it has an offset or
    `options.timezone` is set, and otherwise as written. A missing column or an invalid cell raises `UserError`.
    Rows of totals and a spreadsheet's error cells are counted in `dropped`.
    """
    id_pattern = "|".join(re.escape(normalize_header(name)) for name in _list_spellings(next(iter(columns))))
    keys = {normalize_header(spelling) for name in columns for spelling in _list_spellings(name)}
    other_names = (name for name, type_name in columns.items() if _DTYPES[type_name] != pl.Float64)
    number_keys = keys - {normalize_header(spelling) for name in other_names for spelling in _list_spellings(name)}
    for path in paths:
        hint = TableHint(path.name, id_pattern)
        for table in iter_raw_tables(
            path,
            hint,
            options,
            is_read=lambda header: normalize_header(header) in keys,
            is_number=lambda header: normalize_header(header) in number_keys,
        ):
            yield pl.DataFrame([_read_column(table, path, name, type_name) for name, type_name in columns.items()])
        dropped.update({f"{reason}, in {path.name}": count for reason, count in table.dropped.items()})


def build_empty_frame(columns: Columns) -> pl.DataFrame:
    """Return a frame with no rows, and the schema of the chunks of `iter_column_chunks`."""
    return pl.DataFrame(schema={_list_spellings(name)[0]: _DTYPES[type_name] for name, type_name in columns.items()})


def convert_to_arrow(events: pl.DataFrame | pa.Table) -> pa.Table:
    """Return `events` as a chunk of `Tables.events`, without copying its strings."""
    return events if isinstance(events, pa.Table) else events.to_arrow(compat_level=pl.CompatLevel.newest())


def split_result(column: str) -> dict[str, pl.Expr]:
    """Return expressions for an event's `value` and `text`: the text `column` is `text` unless it is a plain number."""
    # Before three digits, a comma may separate thousands.
    number = pl.col(column).str.replace(r"^(-?\d+),(\d\d?|\d{4,})$", "$1.$2").cast(pl.Float64, strict=False)
    value = pl.when(number.is_finite()).then(number)
    return {"value": value, "text": pl.when(value.is_null()).then(column)}


def _list_spellings(name: str) -> list[str]:
    return name.removesuffix("?").split("|")


def _read_column(table: RawTable, path: Path, name: str, type_name: ColumnType) -> pl.Series:
    spellings, header_by_key = _list_spellings(name), index_headers(table.frame.columns)
    header = next(filter(None, (header_by_key.get(normalize_header(spelling)) for spelling in spellings)), None)
    if header is None and not name.endswith("?"):
        raise BadFile(path, f"it has no column {' or '.join(spellings)}. Export the table with its header row.")
    if header is None:
        return pl.repeat(None, len(table.frame), dtype=_DTYPES[type_name], eager=True).alias(spellings[0])
    if type_name in ("number", "lenient_number"):
        return _parse_number(table, header, is_strict=type_name == "number").alias(spellings[0])
    parse = {"id": _parse_id, "text": _parse_text, "timestamp": _parse_timestamp}[type_name]
    return parse(table, header).alias(spellings[0])


def _parse_text(table: RawTable, header: str) -> pl.Series:
    is_integer = table.frame[header].dtype.kind in "iu"
    cells = pa.chunked_array(pa.array(table.frame[header] if is_integer else table.get_text(header)))
    if is_integer:
        return pl.Series(cells).cast(pl.String)
    min_length, max_length = pc.min_max(pc.binary_length(cells)).as_py().values()
    if not max_length:
        return pl.repeat(None, len(cells), dtype=pl.String, eager=True)
    texts = pl.Series(cells).rechunk()
    if min_length > max(map(len, _NULL_TEXTS)):
        return texts
    is_null = texts.is_in(_NULL_TEXTS)
    return pl.select(pl.when(~is_null).then(texts)).to_series() if is_null.any() else texts


# Each parser first tries the canonical spelling, which is many times faster than the general parser.


def _parse_id(table: RawTable, header: str) -> pl.Series:
    texts = _parse_text(table, header)
    if texts.cast(pl.Int64, strict=False).null_count() == texts.null_count():
        return texts
    is_rounded = texts.str.contains(r"^-?\d([.,]\d+)?[eE]\+?\d\d$").fill_null(False).to_numpy()
    table.raise_for_rows(header, is_rounded, "is a long id that has been rounded. Export the column again, as text.")
    ids = pl.Series(pd.Series(parse_ids(table, header, required=False), dtype=TEXT_DTYPE))
    # A spreadsheet formats a numeric id with thousands separators.
    is_grouped = ids.str.contains(r"^-?[1-9]\d{0,2}([,.\s]\d{3})+$")
    plain_ids = pl.when(is_grouped).then(ids.str.replace_all(r"[,.\s]", "")).otherwise(ids)
    return pl.select(plain_ids.str.replace(r"^(-\d+)\.0+$", "$1").replace("", None)).to_series()


def _parse_plain_numbers(texts: pd.Series) -> pl.Series | None:
    """Return the numbers, if each of `texts` is empty or a finite number that Arrow reads."""
    strings = pa.chunked_array(pa.array(texts))
    is_filled = pc.binary_length(strings).to_numpy() > 0
    numbers, strings = np.full(len(texts), np.nan), strings if is_filled.all() else strings.filter(is_filled)
    try:
        strings[:1000].cast(pa.float64())  # Arrow is slow to reject a whole column
        numbers[is_filled] = values = strings.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return pl.Series(numbers, nan_to_null=True) if np.isfinite(values).all() else None


def _parse_number(table: RawTable, header: str, is_strict: bool) -> pl.Series:
    if table.frame[header].dtype == pd.ArrowDtype(pa.float64()):
        numbers = pl.Series(pa.chunked_array(pa.array(table.frame[header]))).rechunk()
        if numbers.is_finite().all():
            return numbers
    if table.is_text(header) and table.separator != ";" and table.options.decimal != ",":
        if (plain_numbers := _parse_plain_numbers(table.frame[header])) is not None:
            return plain_numbers
        texts = _parse_text(table, header)
        numbers = texts.cast(pl.Float64, strict=False)
        if numbers.is_finite().sum() == texts.count():
            return numbers
    numbers = pl.Series(parse_numbers(table, header), nan_to_null=True)
    is_invalid = numbers.is_null().to_numpy() & ~table.compute_blank_mask(header)
    if is_strict and table.is_text(header):
        is_invalid &= ~table.frame[header].str.fullmatch(r"(?i)none|[-+]?inf(inity)?").to_numpy(bool)
        table.raise_for_rows(header, is_invalid, "is not a number. Correct it, or leave the cell empty.")
    return numbers


def _parse_timestamp(table: RawTable, header: str) -> pl.Series:
    times = parse_iso_texts(table.frame[header]) if table.is_text(header) else None
    if times is None or not table.frame[header][np.isnat(times)].isin(_NULL_TEXTS).all():
        return pl.Series(parse_timestamps(table, header).times.tz_localize(None).to_numpy("M8[us]"))
    if timezone := table.options.timezone:
        times = convert_to_utc(pd.DatetimeIndex(times), timezone).tz_localize(None).to_numpy("M8[us]")
    return pl.Series(times)
