"""Cleaning of a table's chunks: headers, stray spaces, the codes of exports, and rows that are not data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, RawTable, convert_to_text, match_texts

# Spreadsheet errors (SPSS exports #NULL!), special missing values of SAS and Stata, and REDCap's missing data codes.
_MISSING_CODE = r"#(?:NULL!|DIV/0!|VALUE!|REF!|NUM!|NAME\?)|\.[A-Za-z_]|UNK|NASK|ASKU|NAVU"
# Exports write ="007" so that a spreadsheet keeps the zeros. pandas writes b'007' for the strings of a SAS file.
_WRAPPED_TEXT = "=\"([^\"]*)\"|b'([^'\\\\]*)'"
_CODE_START_BYTES = b"#.UNA=b"
"""Every match of those two patterns starts with one of these."""
_PADDING_BYTES = bytes([*range(0x21), *range(0x80, 0x100)])
"""Every space or NUL starts and ends with one of these in UTF-8."""
MISSING_CODE_REASON = "cells with an export's code for a missing value, such as #NULL! or .a"


@dataclass(frozen=True)
class ColumnCleaner:
    """Applies to every chunk what the first rows of a table show about its columns."""

    table_name: str
    headers: dict[int, str]
    """The trimmed header of each column to read, by index. A column without a header is kept only as leading ids."""
    quoted_indices: set[int]
    """The columns with a space after the separator, whose fields Arrow does not unquote."""

    @classmethod
    def from_head(cls, table_name: str, headers: list[str], head: pd.DataFrame, is_read: Callable[[str], bool]) -> Self:
        quoted_indices = {
            index
            for index, (_, column) in enumerate(head.items())
            if isinstance(column.dtype, pd.StringDtype) and column.str.startswith(' "').any()
        }
        kept_headers: dict[int, str] = {}
        for index, header in enumerate(map(trim_header, headers)):
            if header and not header.startswith("Unnamed: "):
                kept_headers[index] = header
            elif not kept_headers and _may_be_ids(_clean_column(head.iloc[:, index], index in quoted_indices)):
                kept_headers[index] = ""
        return cls(table_name, {index: name for index, name in kept_headers.items() if is_read(name)}, quoted_indices)

    def build_frame(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the cleaned columns of a chunk under their headers."""
        columns: dict[str, pd.Series] = {}
        headers_by_key: dict[str, str] = {}
        for index, header in self.headers.items():
            column = _clean_column(cells.iloc[:, index], index in self.quoted_indices)
            if (first_header := headers_by_key.setdefault(normalize_header(header), header)) not in columns:
                columns[header] = column
            elif not column.equals(columns[first_header]):
                raise UserError(f"{self.table_name} has two columns named '{header}'. Rename or remove one.")
        return pd.DataFrame(columns, cells.index, copy=False)


def trim_header(header: str) -> str:
    return " ".join(header.strip('" ').split())


def _may_be_ids(column: pd.Series) -> bool:
    """Return False for an empty column, and for the row numbers that pandas and R write."""
    texts = [text for text in convert_to_text(column) if text]
    return all(texts != [str(start + index) for index in range(len(texts))] for start in (0, 1))


def _clean_column(column: pd.Series, is_quoted: bool) -> pd.Series:
    """Return trimmed text, numbers or datetimes. Timedeltas become hours."""
    if isinstance(column.dtype, pd.StringDtype):
        texts = column.astype(TEXT_DTYPE).fillna("")
        if is_quoted:
            texts = texts.str.replace('^ "(.*)"$', r"\1", regex=True)
        if not _may_have_edge_bytes(texts, _PADDING_BYTES, checks_ends=True):
            return texts
        return texts.str.strip().str.strip("\0")  # fixed-width exports pad with spaces or NULs
    if column.dtype.kind == "m":
        return column / pd.Timedelta(hours=1)
    is_arrow_datetime = isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M"
    return column if column.dtype.kind in "iufbM" and not is_arrow_datetime else convert_to_text(column)


def _may_have_edge_bytes(texts: pd.Series, values: bytes, checks_ends: bool = False) -> bool:
    """Return False only if no text starts, or with `checks_ends` ends, with one of the bytes `values`.

    This reads Arrow's buffers, at a tenth of the cost of a string function.
    """
    for array in pa.chunked_array(pa.array(texts)).cast(pa.large_string()).chunks:
        if len(array) and (data := array.buffers()[2]):
            offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
            content = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]]
            if not len(content) or set(range(content.min(), int(content.max()) + 1)).isdisjoint(values):
                continue
            for indices in (offsets[:-1], offsets[1:] - 1) if checks_ends else (offsets[:-1],):
                edges = np.frombuffer(data, np.uint8).take(indices, mode="clip").tobytes()
                if len(edges.translate(None, values)) < len(edges):
                    return True
    return False


def replace_export_codes(chunk: RawTable) -> None:
    """Blank and count the cells that match `_MISSING_CODE`, and unwrap those that match `_WRAPPED_TEXT`."""
    columns = {}
    for header in filter(chunk.is_text, chunk.frame.columns):
        if not _may_have_edge_bytes(chunk.frame[header], _CODE_START_BYTES):
            continue
        codes, texts = chunk.factorize(header)
        if match_texts(texts, f"{_MISSING_CODE}|{_WRAPPED_TEXT}").any():
            texts = texts.str.replace(f"^(?:{_WRAPPED_TEXT})$", r"\1\2", regex=True).str.strip()
            is_missing = match_texts(texts, _MISSING_CODE)
            chunk.dropped[MISSING_CODE_REASON] += int(is_missing[codes].sum())
            columns[header] = texts.mask(is_missing, "").array.take(codes)
    if columns:
        chunk.frame = chunk.frame.assign(**columns)


def drop_non_data_rows(chunks: Iterator[RawTable]) -> Iterator[RawTable]:
    """Yield `chunks` without empty rows, horizontal rules, comments, repeated headers, and a final row of totals.

    Empty chunks are omitted, but one chunk is always yielded.
    """
    last_chunk = next(chunks)
    _drop_filler_rows(last_chunk)
    for chunk in chunks:
        _drop_filler_rows(chunk)
        if chunk.row_count:
            if last_chunk.row_count:
                yield last_chunk
            last_chunk = chunk
    if not last_chunk.frame.empty:
        first_cell = next(filter(None, convert_to_text(last_chunk.frame.iloc[-1])), "")
        if normalize_header(first_cell).rstrip(":") in ("total", "totals", "grandtotal", "sum"):
            last_chunk.frame = last_chunk.frame.iloc[:-1]
            last_chunk.dropped["rows of totals"] += 1
    yield last_chunk


def _has_only_digits(texts: pd.Series) -> bool:
    return bool(pc.all(pc.ascii_is_decimal(pa.array(texts))).as_py())


def _drop_filler_rows(chunk: RawTable) -> None:
    frame = chunk.frame
    if frame.empty:
        return
    first_header = next(filter(None, frame.columns), "")
    if chunk.is_text(first_header) and not first_header[:1].isdigit() and _has_only_digits(frame[first_header]):
        return
    is_candidate = chunk.compute_blank_mask(first_header).copy()
    if chunk.is_text(first_header):
        codes, texts = chunk.factorize(first_header)
        is_candidate |= (match_texts(texts, "[-=_+:]+|#.*") | (texts == first_header).to_numpy(bool))[codes]
    if is_candidate.any():
        rows = frame[is_candidate].apply(convert_to_text)
        filled_counts = sum(~match_texts(rows[header], "[-=_+: ]*") for header in rows)
        is_comment = match_texts(rows[first_header], "# .*") & (filled_counts == 1)
        is_header = (rows[first_header] == first_header).to_numpy(bool)
        drop_mask = np.zeros(len(frame), bool)
        drop_mask[is_candidate] = (filled_counts == 0) | is_comment | is_header
        if drop_mask.any():
            chunk.frame = frame[~drop_mask]
