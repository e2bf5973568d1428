"""CSV files that are safe to open in a spreadsheet, and that round-trip without a change of type or value."""

import csv
import re
from pathlib import Path

import pandas as pd

from vitimm_core.errors import BadFile
from vitimm_core.storage.files import write_file_atomically

_ID_COLUMNS = ("stay_id", "subject_id")
# It also matches a formula after apostrophes, which then gets one more, so that reading can always remove one.
_FORMULA_PATTERN = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WRITTEN_NUMBER_PATTERN = r"-?((0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[+-][0-9]+)?|inf)"


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` atomically, without its index. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    escaped = frame.rename(columns=_escape_formula)
    for index, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, frame.iloc[:, index].astype(object).map(_escape_formula))
    text = escaped.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # the writer leaves a carriage return unquoted, where it would start a new row
        text = escaped.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def read_csv(path: Path) -> pd.DataFrame:
    """Return the frame that `write_csv` wrote. Only an empty cell is missing, and ids stay strings."""
    try:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False, na_values=[""], skip_blank_lines=False)
    except ValueError as error:
        raise BadFile(path, f"it is damaged ({str(error).strip()}). Restore it, or create it again.") from error
    return pd.DataFrame({_unescape_formula(name): _infer_column_type(column) for name, column in frame.items()})


def _infer_column_type(column: pd.Series) -> pd.Series:
    cells = column.dropna()
    if column.name not in _ID_COLUMNS:
        if cells.str.fullmatch(_WRITTEN_NUMBER_PATTERN).all():
            is_integer = len(cells) == len(column) and cells.str.fullmatch(r"-?[0-9]+").all()
            return column.astype(object).astype("int64" if is_integer else float)
        if column.isin(["True", "False"]).all():
            return column == "True"
    return column.map(_unescape_formula, na_action="ignore")


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA_PATTERN.match(cell) and not _SIGNED_NUMBER_PATTERN.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell
