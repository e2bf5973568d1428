"""Reading of CSV and TSV files, with detection of the separator and of a header row below a title."""

import codecs
import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.errors import BadFile
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, TableHint
from vitimm_core.sources.readers.text_encoding import EncodingError, guess_encoding, iter_file_blocks

HEAD_ROW_COUNT = 100
"""How many leading rows are searched for the header."""
_HEAD_BYTE_COUNT = 2**17 - 1  # the csv module's field size limit
BLOCK_BYTE_COUNT = 2**23
"""How much text is parsed at a time. No result depends on it."""
_MAX_ROW_BYTE_COUNT = 2**24
_CACHED_BYTE_COUNT = 2**19
"""Arrow parses a third faster if the text and its cell offsets fit in the CPU's cache."""
_SEPARATORS = ",;\t|"
type TypeSelector = Callable[[str, str], pa.DataType | None]
"""Takes a header and the separator. Returns float64 or `TEXT_TYPE`, or None for a column that is not needed."""
TEXT_TYPE = pa.large_string()


def find_header_index(rows: Sequence[Sequence[str]], hint: TableHint) -> int | None:
    """Return the index of the first row with the id header or, failing that, with the most frequent width.

    Return None if all `rows` are empty.
    """
    widths = [max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0) for row in rows]
    if not any(widths):
        return None
    modal_width = mode(width for width in reversed(widths) if width)
    id_rows = [index for index, row in enumerate(rows) if hint.is_header_row(row)]
    full_rows = [index for index, width in enumerate(widths) if width >= modal_width]
    return ([index for index in id_rows if index in full_rows] or id_rows or full_rows)[0]


def is_delimited_text(path: Path) -> bool:
    """Return whether at least 90% of the leading rows of `path` have the same number of cells, and more than one."""
    with path.open(encoding=guess_encoding(path), errors="replace", newline="") as file:
        head = file.read(_HEAD_BYTE_COUNT)
    for separator in _SEPARATORS:
        widths = [len(row) for row in _parse_head(head, separator)[0] if row]
        if len(widths) > 1 and mode(widths) > 1 and widths.count(mode(widths)) >= 0.9 * len(widths):
            return True
    return False


def read_delimited(
    path: Path, hint: TableHint, encoding: str, select_type: TypeSelector | None = None
) -> tuple[list[str], Iterator[pd.DataFrame], str]:
    """Return the headers, batches of the cells below them (indexed by row number), and the separator.

    Columns have the types of `select_type`, up to the first batch that does not conform. All others are text.
    """
    with _translate_errors(path, encoding):
        blocks, data = iter_file_blocks(path, BLOCK_BYTE_COUNT, encoding), b""
        while len(data) < _HEAD_BYTE_COUNT and (block := next(blocks, None)) is not None:
            data += block
        head = codecs.getincrementaldecoder("utf-8-sig")().decode(data[:_HEAD_BYTE_COUNT])
        separator = max(_SEPARATORS, key=lambda separator: _score_separator(head, separator, hint))
        rows, line_numbers = _parse_head(head, separator)
    if (header_index := find_header_index(rows, hint)) is None:
        raise BadFile(path, "it is empty. Export the table again.")
    headers, line_count = rows[header_index], line_numbers[header_index]
    width = max(len(headers), mode([len(row) for row in rows[header_index + 1 :] if row] or [0]))
    offset = sum(map(len, data[: _HEAD_BYTE_COUNT + 1].splitlines(keepends=True)[:line_count]))
    first_blocks = [data[start : start + BLOCK_BYTE_COUNT] for start in range(offset, len(data), BLOCK_BYTE_COUNT)]
    headers = headers + [""] * (width - len(headers))
    types = [select_type(header, separator) if select_type else TEXT_TYPE for header in headers]
    batches = _iter_batches(path, chain(iter(first_blocks), blocks), encoding, separator, types, line_count + 1)
    if len(data) >= BLOCK_BYTE_COUNT:
        batches = prefetch_chunks(batches, 4)
    return headers, batches, separator


@contextmanager
def _translate_errors(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            advice = "Save it as CSV UTF-8, or set its encoding, such as --encoding cp1252 or utf-16."
            raise EncodingError(path, f"it is not {encoding} text. {advice}") from error
        raise BadFile(path, f"it is damaged, or has an unclosed quote ({str(error)[:200]}).") from error


def _iter_batches(
    path: Path, blocks: Iterator[bytes], encoding: str, separator: str, types: list[pa.DataType | None], row_number: int
) -> Iterator[pd.DataFrame]:
    """Parse `blocks` of UTF-8, which start with row `row_number` and may end anywhere within a row."""
    data, quote_parity, is_plain = b"", 0, True

    def parse_rows(end: int) -> tuple[pd.DataFrame, bool]:
        nonlocal is_plain
        if is_plain and (cells := _parse_plain_cells(data, end, separator, types, row_number)) is not None:
            return cells, False
        is_plain = False
        return _parse_cells(path, data[:end], separator, len(types), row_number)

    with _translate_errors(path, encoding):
        for block in blocks:
            # The last block is parsed with the end of the file, so that a small file is parsed once.
            if end := _find_row_end(data, quote_parity):
                cells, is_in_quotes = parse_rows(end)
                # A quote within an unquoted cell, as in 5", inverts the parity of all later line ends.
                quote_parity = 1 - quote_parity if is_in_quotes else 0
                if not is_in_quotes:
                    data, row_number = data[end:], row_number + len(cells)
                    yield cells
            elif len(data) > _MAX_ROW_BYTE_COUNT:
                raise BadFile(path, f"it is damaged: row {row_number} has over {_MAX_ROW_BYTE_COUNT:,} bytes.")
            data += block
        cells, is_in_quotes = parse_rows(len(data))
    if is_in_quotes:
        raise BadFile(path, f"a quote opens in row {row_number + len(cells)} and never closes. Is the file truncated?")
    yield cells


def _find_row_end(data: bytes, quote_parity: int) -> int:
    """Return the offset after a late line end of `data`, preferably one that follows `quote_parity` quotes modulo 2.

    Return 0 if there is none.
    """
    # A final CR may be the first half of CRLF.
    line_end = b"\n" if b"\n" in data else b"\r"
    last_end = end = data.rfind(line_end, 0, len(data) - (line_end == b"\r")) + 1
    quote_count = int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord('"'))) if b'"' in data else 0
    for _ in range(10_000):
        if quote_count % 2 == quote_parity or not end:
            return end or last_end
        previous_end = data.rfind(line_end, 0, end - 1) + 1
        quote_count, end = quote_count - data.count(b'"', previous_end, end), previous_end
    return last_end


def _parse_head(head: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    numbered_rows = [(row, reader.line_num) for row in islice(reader, HEAD_ROW_COUNT)]
    return [row for row, _ in numbered_rows], [line_number for _, line_number in numbered_rows]


def _score_separator(head: str, separator: str, hint: TableHint) -> tuple[bool, int, int]:
    """Return a sort key: whether the id header is found, the number of rows of the header's width, and that width."""
    rows, _ = _parse_head(head, separator)
    if (header_index := find_header_index(rows, hint)) is None:
        return False, 0, 0
    width = len(rows[header_index])
    return hint.is_header_row(rows[header_index]), sum(len(row) == width > 1 for row in rows), width


def _parse_plain_cells(
    data: bytes, end: int, separator: str, types: list[pa.DataType | None], row_number: int
) -> pd.DataFrame | None:
    """Return the rows of `data[:end]`, numbered from `row_number`. A column whose type is None has placeholders.

    Return None if a row is ragged or ends inside quotes, or a float64 cell is neither empty nor a finite number.
    """
    names, text, has_quotes = [str(index) for index in range(len(types))], memoryview(data)[:end], b'"' in data
    # An unclosed quote shows in the last column.
    column_types = {names[-1]: TEXT_TYPE} if has_quotes else {}
    column_types |= {name: dtype for name, dtype in zip(names, types, strict=True) if dtype is not None}
    if None in types and not data.isascii():
        str(text, "utf-8")  # Arrow validates only the columns that it converts
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(_append_blank_line(bytes(text)) if has_quotes else text),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=_MAX_ROW_BYTE_COUNT if has_quotes else _CACHED_BYTE_COUNT,
                column_names=names,
            ),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=column_types, include_columns=list(column_types), null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if has_quotes:
        if any(column[-1].as_py() not in (None, "") for column in table.columns):
            return None
        table = table[:-1]
    columns = dict.fromkeys(names, np.zeros(len(table), np.int8))
    for name, dtype in zip(names, types, strict=True):
        if dtype == TEXT_TYPE:
            columns[name] = pd.array(table[name], TEXT_DTYPE)
        elif dtype is not None:
            if not pc.all(pc.is_finite(table[name]), min_count=0).as_py():
                return None
            columns[name] = pd.arrays.ArrowExtensionArray(table[name])
    return pd.DataFrame(columns, pd.RangeIndex(row_number, row_number + len(table)), copy=False)


def _append_blank_line(data: bytes) -> bytes:
    return data + (b"\r\n" if not data or data.endswith((b"\n", b"\r")) else b"\n\n")


def _parse_cells(path: Path, data: bytes, separator: str, width: int, row_number: int) -> tuple[pd.DataFrame, bool]:
    """Return the complete rows of `data`, numbered from `row_number`, and whether `data` ends inside quotes."""
    ragged_rows: dict[int, str] = {}

    def collect_ragged_row(row: arrow_csv.InvalidRow) -> str:
        ragged_rows[row.number + row_number - 1] = row.text
        return "skip"

    names = [str(index) for index in range(width)]
    has_final_newline = not data or data.endswith((b"\n", b"\r"))
    table = arrow_csv.read_csv(
        pa.BufferReader(_append_blank_line(data)),
        arrow_csv.ReadOptions(use_threads=False, block_size=_MAX_ROW_BYTE_COUNT, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=collect_ragged_row,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT_TYPE)),
    )
    row_numbers = np.arange(len(table) + len(ragged_rows)) + row_number
    cells = table.to_pandas(types_mapper=lambda _: TEXT_DTYPE, use_threads=False)
    cells.index = np.delete(row_numbers, np.array(list(ragged_rows), int) - row_number)
    # The blank line appended above is the last row, unless it is inside an unclosed quote.
    is_in_quotes = ragged_rows.pop(row_numbers[-1], None) is not None
    if not is_in_quotes:
        cells, is_in_quotes = cells.iloc[:-1], bool("".join(cells.iloc[-1]))
    if ragged_rows:
        unterminated_row = -1 if has_final_newline or is_in_quotes else row_numbers[-1] - 1
        rows = [
            _pad_or_trim_row(path, number, text, separator, width, number == unterminated_row)
            for number, text in ragged_rows.items()
        ]
        cells = pd.concat([cells, pd.DataFrame(rows, list(ragged_rows), names, dtype=TEXT_DTYPE)]).sort_index()
    return cells, is_in_quotes


def _pad_or_trim_row(path: Path, row_number: int, text: str, separator: str, width: int, at_eof: bool) -> list[str]:
    """Pad or trim row `row_number` to `width` cells, because spreadsheets omit or add trailing empty cells.

    `at_eof` marks a final row without a newline: if it is short, the file is truncated.
    """
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    if not text.strip() or text.startswith("#"):
        return [""] * width
    if any(map(str.strip, cells[width:])) or len(cells) == 1 or (at_eof and len(cells) < width):
        raise BadFile(
            path,
            f"row {row_number} has {len(cells)} cells and the header has {width}. The file is truncated, the row "
            f"is not part of the table, or a cell that contains {separator!r} must be quoted.",
        )
    return (cells + [""] * width)[:width]
