"""Reading of a file, a directory of parts or a DataFrame into a `RawTable`, whole or in chunks."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, groupby, islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from vitimm_core.errors import BadFile, UserError
from vitimm_core.limits import check_limit
from vitimm_core.sources.readers.arrow_files import ARROW_SUFFIXES, iter_arrow_frames, measure_parquet_size
from vitimm_core.sources.readers.cleaning import ColumnCleaner, drop_non_data_rows, replace_export_codes, trim_header
from vitimm_core.sources.readers.delimited import HEAD_ROW_COUNT, TEXT_TYPE, TypeSelector, read_delimited
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, RawTable, TableHint, convert_to_text
from vitimm_core.sources.readers.statistical_files import STATISTICAL_SUFFIXES, read_statistical_file
from vitimm_core.sources.readers.text_encoding import estimate_gzip_ratio, iter_file_blocks, resolve_encoding
from vitimm_core.sources.readers.workbook import read_workbook, split_sheet_title
from vitimm_core.storage.files import find_files, is_file

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
TABLE_SUFFIXES = (*_DELIMITED_SUFFIXES, *ARROW_SUFFIXES, ".xlsx", *STATISTICAL_SUFFIXES)
CHUNK_CELL_COUNT = 5_000_000
"""The most cells of one chunk, unless one row has more. No result depends on it."""
_CHUNK_BYTE_COUNT = 2**28
_MAX_COMPRESSION_RATIO = 200
type TableInput = Path | pd.DataFrame


class InconsistentPartsError(BadFile):
    """The files of a directory do not have the same columns."""


class _Content(NamedTuple):
    headers: list[str]
    batches: Iterator[pd.DataFrame]
    """At least one frame of cells, with a column for each header, indexed by row number."""
    separator: str = ""
    """The field separator, for delimited text."""


def read_raw_table(
    table_input: TableInput,
    hint: TableHint,
    options: ReaderOptions,
    is_chunked: bool = False,
    is_legacy: bool = False,
) -> RawTable:
    """Read `table_input`, with headers and text cells trimmed, and without the rows that are not data.

    `table_input` is a DataFrame, a file with one of `TABLE_SUFFIXES`, or a directory of such files with equal columns.
    `FILE.xlsx:SHEET` selects a worksheet. If `is_chunked`, a table of several chunks stays on disk, and its cells
    must be accessed through `RawTable.iter_chunks`.
    """
    if isinstance(table_input, Path):
        _check_unpacked_size(table_input.expanduser(), is_chunked)
    chunks = iter_raw_tables(table_input, hint, options, is_legacy=is_legacy)
    first_chunks = list(islice(chunks, 2))
    if len(first_chunks) == 1:
        return first_chunks[0]
    chunks = chain(iter(first_chunks), chunks)
    del first_chunks
    if is_chunked:
        return RawTable.from_chunks(chunks)
    frames, byte_count = [], 0
    for table in chunks:
        check_limit("unpacked bytes", byte_count := byte_count + int(table.frame.memory_usage().sum()), table.name)
        frames.append(table.frame)
    frame = pd.concat(frames)
    table.frame = frame.assign(**{name: convert_to_text(frame[name]) for name in frame if frame[name].dtype == object})
    return table


def iter_raw_tables(
    table_input: TableInput,
    hint: TableHint,
    options: ReaderOptions,
    is_read: Callable[[str], bool] = lambda header: True,
    is_legacy: bool = False,
    is_number: Callable[[str], bool] | None = None,
) -> Iterator[RawTable]:
    """Yield the table of `read_raw_table` as one or more tables in memory, which share one `dropped`.

    They have the columns whose header satisfies `is_read`. A parser infers the date order and the decimal mark of
    each from its own cells. A column whose header satisfies `is_number` may be floats in some, and text in others.
    """

    def select_type(header: str, separator: str) -> pa.DataType | None:
        if not is_read(header := trim_header(header)):
            return None
        has_decimal_point = separator != ";" and options.decimal != ","
        return pa.float64() if has_decimal_point and is_number and is_number(header) else TEXT_TYPE

    if isinstance(table_input, pd.DataFrame):
        name, content = f"The {hint.name} frame", _number_rows(iter([table_input]))
    else:
        name, path = str(table_input), Path(table_input).expanduser()
        if not is_file(split_sheet_title(path)[0]) and not list_parts(path):
            raise UserError(f"{name} is not a file. Give the path of the {hint.name} table.")
        content = _read_path(path, hint, options.encoding, is_legacy, select_type=select_type if is_number else None)
    headers = content.headers
    max_row_count = max(1, CHUNK_CELL_COUNT // max(1, len(headers)))
    runs = groupby(content.batches, lambda batch: list(batch.dtypes) if is_number and content.separator else None)
    head, batches = _peek_head(batch for _, run in runs for batch in _resize_batches(run, max_row_count))
    cleaner = ColumnCleaner.from_head(name, headers, head, is_read)
    duration_headers = {headers[index] for index, dtype in enumerate(head.dtypes) if dtype.kind == "m"}
    del head
    dropped: Counter[str] = Counter()

    def build_chunk(cells: pd.DataFrame) -> RawTable:
        frame = cleaner.build_frame(cells)
        chunk = RawTable(name, frame, options, content.separator, headers, duration_headers, dropped, is_legacy)
        if not is_legacy:
            replace_export_codes(chunk)
        return chunk

    yield from drop_non_data_rows(map(build_chunk, batches))


def list_parts(directory: Path) -> list[Path]:
    """Return the sorted files of a table that is written in parts, as by Spark, Dask and Arrow."""
    return sorted(
        path
        for path in find_files(directory, "")
        if not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
        and (directory.suffix.lower() in TABLE_SUFFIXES or path.name.lower().endswith(TABLE_SUFFIXES))
    )


def _check_unpacked_size(path: Path, is_chunked: bool) -> None:
    """Refuse a file that exceeds the limit on unpacked bytes, before it is parsed.

    The limit applies to a chunked table only if its compression ratio is implausible, as it could then fill the disk.
    """
    if not is_file(path):
        return
    name, max_ratio = path.name.lower(), _MAX_COMPRESSION_RATIO if is_chunked else 0
    if name.endswith(".parquet"):
        if (byte_count := measure_parquet_size(path)) > max_ratio * path.stat().st_size:
            check_limit("unpacked bytes", byte_count, path)
    elif name.endswith(".gz"):
        # The size is measured by a streaming pass, because gzip stores it modulo 4 GB.
        if estimate_gzip_ratio(path) > max_ratio:
            for byte_count in accumulate(map(len, iter_file_blocks(path, 2**24))):
                check_limit("unpacked bytes", byte_count, path)
    elif not is_chunked:
        check_limit("unpacked bytes", path.stat().st_size, path)


def _resize_batches(batches: Iterator[pd.DataFrame], max_row_count: int) -> Iterator[pd.DataFrame]:
    """Yield the rows of `batches` in frames of `max_row_count` rows, or fewer if they are large. Yield at least one."""
    buffer: list[pd.DataFrame] = []
    row_count = byte_count = total_row_count = 0
    for batch in batches:
        total_row_count += len(batch)
        while len(batch):
            buffer.append(batch.iloc[: max_row_count - row_count])
            batch = batch.iloc[len(buffer[-1]) :]
            row_count, byte_count = row_count + len(buffer[-1]), byte_count + buffer[-1].memory_usage().sum()
            if row_count == max_row_count or byte_count > _CHUNK_BYTE_COUNT:
                yield _pop_frames(buffer)
                row_count = byte_count = 0
    if buffer or not total_row_count:
        yield _pop_frames(buffer or [batch])


def _pop_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Return `frames` concatenated, and empty the list, so that the caller holds no reference to the cells."""
    frame = pd.concat(frames) if len(frames) > 1 else frames[0]
    frames.clear()
    return frame


def _peek_head(batches: Iterator[pd.DataFrame]) -> tuple[pd.DataFrame, Iterator[pd.DataFrame]]:
    """Return the first `HEAD_ROW_COUNT` rows, and an iterator over all of `batches`."""
    first_batches = []
    for batch in batches:
        first_batches.append(batch)
        if sum(map(len, first_batches)) >= HEAD_ROW_COUNT:
            break
    head = _pop_frames([batch.iloc[:HEAD_ROW_COUNT] for batch in first_batches]).iloc[:HEAD_ROW_COUNT]
    return head, chain(iter(first_batches), batches)


def _read_path(
    path: Path,
    hint: TableHint,
    encoding: str,
    is_legacy: bool,
    default_suffix: str = "",
    select_type: TypeSelector | None = None,
) -> _Content:
    """Dispatch on the suffix of `path`, or on `default_suffix` if that is not a table format."""
    if path.is_dir():
        parts = ((part, _read_path(part, hint, encoding, is_legacy, path.suffix)) for part in list_parts(path))
        first_path, first_content = next(parts)
        content = _number_rows(_iter_part_frames(path, chain([(first_path, first_content)], parts)))
        return content._replace(separator=first_content.separator)
    path, sheet_title = split_sheet_title(path)
    name = (path.name if path.name.lower().endswith((*TABLE_SUFFIXES, ".psv")) else default_suffix).lower()
    suffix = name[name.rfind(".") :]
    if name.endswith((*_DELIMITED_SUFFIXES, ".psv")):  # PhysioNet 2019's records, which are not discovered as tables
        encoding = encoding if is_legacy else resolve_encoding(path, encoding)
        return _Content(*read_delimited(path, hint, encoding, select_type))
    if suffix in ARROW_SUFFIXES:
        return _number_rows(iter_arrow_frames(path, suffix, CHUNK_CELL_COUNT))
    if suffix in STATISTICAL_SUFFIXES:
        return _number_rows(iter([read_statistical_file(path, suffix, encoding)]))
    if suffix == ".xlsx":
        headers, cells = read_workbook(path, hint, sheet_title)
        return _Content(headers, iter([cells]))
    raise BadFile(path, "its format is not supported. Save the table as .csv, .tsv, .parquet or .xlsx.")


def _iter_part_frames(directory: Path, parts: Iterator[tuple[Path, _Content]]) -> Iterator[pd.DataFrame]:
    """Yield the batches of `parts` under their headers, in the column order of the first."""
    first_headers = None
    for path, content in parts:
        for cells in content.batches:
            frame = cells.set_axis(content.headers, axis=1)
            # A Hive partition column is stored only in the path: variable=HR/part-0.parquet.
            for header, sign, value in (part.partition("=") for part in path.parent.relative_to(directory).parts):
                if sign and header not in content.headers:
                    text = unquote(value).removeprefix("__HIVE_DEFAULT_PARTITION__")
                    frame[header] = pd.Series(text, frame.index, TEXT_DTYPE)
            first_headers = list(frame.columns) if first_headers is None else first_headers
            if frame.columns.has_duplicates or set(frame.columns) != set(first_headers):
                cause = f"its columns repeat, or differ from those of the other parts in {directory}."
                raise InconsistentPartsError(path, cause)
            yield frame[first_headers]


def _number_rows(frames: Iterator[pd.DataFrame]) -> _Content:
    """Convert named index levels to columns, and number the rows of `frames` from 1."""

    def iter_batches() -> Iterator[pd.DataFrame]:
        start = 1
        for frame in frames:
            if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
                frame = frame.reset_index(levels)
            yield frame.set_axis(pd.RangeIndex(start, start + len(frame)))
            start += len(frame)

    batches = iter_batches()
    first_batch = next(batches)
    return _Content([str(name) for name in first_batch.columns], chain(iter([first_batch]), batches))
