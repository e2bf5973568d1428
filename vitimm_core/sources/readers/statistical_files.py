"""Reading of SAS, Stata and SPSS files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from vitimm_core.errors import BadFile
from vitimm_core.limits import check_limit
from vitimm_core.storage.files import is_file

_READER_NAMES = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}
STATISTICAL_SUFFIXES = tuple(_READER_NAMES)
_XPORT_RECORD_BYTE_COUNT = 80
_MISSING_LABEL = (
    r"(?i)missing|unknown|n/?a|no (?:data|answer)|don'?t know"
    r"|not (?:known|done|measured|recorded|available|applicable|assessed|documented)"
)


def read_statistical_file(path: Path, suffix: str, encoding: str) -> pd.DataFrame:
    """Return the table of a file in the format of `suffix`, with its value labels applied.

    System, special (`.a`) and user-defined missing values are null. A variable that is formatted as a date keeps no
    time of day. `encoding` applies if the file declares none, and its text is not UTF-8.
    """
    import pyreadstat

    read = getattr(pyreadstat, _READER_NAMES[suffix])
    check_limit("unpacked bytes", path.stat().st_size, path)
    if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD_BYTE_COUNT:  # the format declares no row count
        raise BadFile(path, "it is truncated, or not a .xpt file (its last record is incomplete). Export it again.")
    try:
        try:
            frame, metadata = _read_within_limit(read, path, None)
        except UnicodeDecodeError:
            if encoding == "utf-8":
                raise
            frame, metadata = _read_within_limit(read, path, encoding)
        labels_by_format = metadata.value_labels
        catalogs = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
        if suffix == ".sas7bdat" and (catalog := next(filter(is_file, catalogs), None)):
            labels_by_format = pyreadstat.read_sas7bcat(catalog)[1].value_labels
    except UnicodeDecodeError as error:
        raise BadFile(path, f"it is not {encoding} text. Set its encoding, such as --encoding cp1252.") from error
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError, ValueError) as error:
        raise BadFile(path, f"it is truncated, or not a {suffix} file ({error}). Export it again.") from error
    for name, type_name in metadata.readstat_variable_types.items():
        if type_name == "float" and frame[name].dtype.kind == "f":
            # Stata's default type has 32 bits. Through its shortest decimal form, 5.1 does not become 5.0999999.
            texts = pa.array(frame[name].to_numpy("float32")).cast(pa.string())
            frame[name] = texts.cast(pa.float64()).to_numpy()
    for name, format_name in metadata.variable_to_label.items():
        if labels := labels_by_format.get(format_name):
            frame[name] = _apply_value_labels(frame[name], labels)
    return frame


def _read_within_limit(read: Any, path: Path, encoding: str | None) -> tuple[pd.DataFrame, Any]:
    """The reader allocates the rows that the file declares, so that count is checked first."""
    metadata = read(path, metadataonly=True, encoding=encoding)[1]
    check_limit("unpacked bytes", 8 * (metadata.number_rows or 0) * metadata.number_columns, path)
    return read(path, encoding=encoding)


def _apply_value_labels(column: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """Return the labels if every value has one. Otherwise the column is a measurement, and keeps its numbers.

    There, a code that is labelled as missing, such as 999 for `Not done`, becomes null.
    """
    is_missing = column.isin([code for code, label in labels.items() if re.fullmatch(_MISSING_LABEL, label.strip())])
    is_labelled = column.isin(list(labels))
    if (is_labelled | column.isna() | (column == "")).all() and (is_labelled & ~is_missing).any():
        return column.map(labels)
    return column.mask(is_missing)
