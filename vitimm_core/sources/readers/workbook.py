"""Reading of the table in an xlsx workbook, with each cell as the text that the spreadsheet displays."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from shlex import quote
from typing import Any

import pandas as pd

from vitimm_core.errors import BadFile, UserError, make_unknown_name_error
from vitimm_core.limits import check_limit
from vitimm_core.sources.readers.delimited import HEAD_ROW_COUNT, find_header_index
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, TableHint, format_cell


def split_sheet_title(path: Path) -> tuple[Path, str]:
    """Split `FILE.xlsx:SHEET` into the file and the sheet's title. Any other path has an empty title."""
    match = re.fullmatch(r"(.+\.xlsx):([^:]+)", path.name, re.IGNORECASE)
    return (path.with_name(match[1]), match[2]) if match else (path, "")


def list_sheet_paths(path: Path) -> list[Path]:
    """Return `FILE.xlsx:SHEET` for each table in a workbook that has several, and otherwise `[path]`."""
    if path.suffix.lower() != ".xlsx":
        return [path]
    try:
        with _open_worksheets(path) as sheets:
            paths = [Path(f"{path}:{sheet.title}") for sheet in sheets if _contains_table(sheet)]
    except UserError:
        return [path]  # `read_workbook` raises the error if the file is read.
    return paths if len(paths) > 1 else [path]


def read_workbook(path: Path, hint: TableHint, title: str = "") -> tuple[list[str], pd.DataFrame]:
    """Return the headers, and the text cells below them, indexed by row number. `title` selects the worksheet."""
    with _open_worksheets(path) as sheets:
        rows = list(_iter_rows(_select_worksheet(path, sheets, hint, title)))
    if (header_index := find_header_index(rows[:HEAD_ROW_COUNT], hint)) is None:
        raise BadFile(path, "it is empty. Export the table again.")
    cells = pd.DataFrame(dict(enumerate(zip_longest(*rows, fillvalue=""))), dtype=TEXT_DTYPE)
    cells.index += 1
    return cells.iloc[header_index].tolist(), cells.iloc[header_index + 1 :]


@contextmanager
def _open_worksheets(path: Path) -> Iterator[list[Any]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_limit("unpacked bytes", sum(member.file_size for member in archive.infolist()), path)
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
        ):
            yield workbook.worksheets
    except UserError:
        raise
    except Exception as error:  # openpyxl propagates any exception of its zip and XML readers
        raise BadFile(path, f"it is damaged, locked or not a workbook ({error}). Save it again.") from error


def _select_worksheet(path: Path, sheets: list[Any], hint: TableHint, title: str) -> Any:
    """Return the worksheet `title` if given, else the one titled `hint.name`, else the only one with a table."""
    sheets_by_title = {sheet.title: sheet for sheet in sheets}
    if title in sheets_by_title:
        return sheets_by_title[title]
    if title:
        raise make_unknown_name_error("sheet", title, sheets_by_title, f"These are the sheets of {path}.")
    candidates = (
        [sheet for sheet in sheets if normalize_header(sheet.title) == hint.name]
        or [sheet for sheet in sheets if any(map(hint.is_header_row, islice(_iter_rows(sheet), HEAD_ROW_COUNT)))]
        or list(filter(_contains_table, sheets))
        or sheets[:1]
    )
    if len(candidates) > 1:
        titles = ", ".join(sheet.title for sheet in candidates)
        advice = f"Select one, as in --{hint.name} {quote(f'{path.name}:{candidates[0].title}')}."
        raise BadFile(path, f"several sheets contain a table ({titles}). {advice}")
    return candidates[0]


def _contains_table(sheet: Any) -> bool:
    return sum(sum(map(bool, row)) > 1 for row in islice(_iter_rows(sheet), HEAD_ROW_COUNT)) > 1


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some exporters declare a size of one cell
    for row in sheet.iter_rows():
        texts = [_format_worksheet_cell(cell) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        yield texts


def _format_worksheet_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        if value.time() == datetime.time() and "h" not in cell.number_format.lower():
            value = value.date()
    elif isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(hours=1)
    elif type(value) is int and set(cell.number_format) == {"0"}:
        value = str(value).zfill(len(cell.number_format))
    return format_cell(value)
