"""Detects a long events table by its content, whatever its headers are."""

import numpy as np
import pandas as pd

from vitimm_core.sources.readers.headers import has_words, normalize_header
from vitimm_core.sources.readers.numbers import is_numeric_column, parse_numbers
from vitimm_core.sources.readers.raw_table import match_texts
from vitimm_core.sources.tables.time_normalization import is_clock_column
from vitimm_core.sources.tables.unread_columns import is_unit_column
from vitimm_core.sources.tables.user_table import UserTable

_SAMPLE_STAY_COUNT, _SAMPLE_ROW_COUNT = 200, 20_000
_MIN_STAY_COUNT = 10
_MAX_COLUMN_COUNT = 20


def is_code_column(table: UserTable, header: str) -> bool:
    """Return whether the column has whole numbers, and is named like a code or has a few large values."""
    cells = table.sample_cells(header)
    has_large_values = match_texts(cells, "[0-9]{4,}").all() and cells.nunique() * 3 <= len(cells)
    is_named = has_words(header, r"\b(cd|code|id|key|nr|no|type)$")
    return bool(match_texts(cells, "[0-9]+").all() and (is_named or has_large_values))


def find_variable_columns(table: UserTable, headers: list[str], value_headers: list[str]) -> list[str]:
    """Return those of `headers` that may name the variable of each row, with text before codes.

    Such a column has few values, and determines the unit or the scale of `value_headers`, or distinguishes the
    rows of one stay and time.
    """
    id_header, time_header = table.find_id_header(), table.find_header("time")
    if not id_header or not time_header or not 0 < len(value_headers) <= _MAX_COLUMN_COUNT:
        return []
    sample = _sample_stays(table, id_header)
    frame, stay_ids = sample.frame, sample.frame[id_header]
    if stay_ids.nunique() < _MIN_STAY_COUNT:
        return []
    keys = [id_header, time_header, *(name for name in table.list_unmapped_headers() if is_clock_column(table, name))]
    repeat_fraction, unit_headers = frame.duplicated(keys).mean(), _list_unit_headers(table, value_headers)
    values = pd.DataFrame({name: parse_numbers(sample, name, strict=False) for name in value_headers}, frame.index)
    ranks, variable_headers = values.rank(), []
    for header in headers:
        names = frame[header]
        is_name = is_code_column(table, header) or (
            not is_numeric_column(table, header) and not match_texts(table.sample_cells(header), r"[\d\W]+").all()
        )
        # Small whole numbers are usually measurements, so they need stronger evidence.
        is_small_code = len(value_headers) == 2 and match_texts(table.sample_cells(header), "[0-9]+").all()
        if (
            not (is_name or is_small_code)
            or not 1 < names.nunique() <= len(frame) / 4
            or sample.compute_blank_mask(header).mean() > 0.05
        ):
            continue
        if stay_ids.duplicated().any() and names.groupby(stay_ids).nunique().max() == 1:
            continue
        other_ranks = ranks.drop(columns=header, errors="ignore")
        # The fraction of each column's variance that `names` explains.
        explained = (other_ranks.groupby(names).transform("mean").where(other_ranks.notna()).var()) / other_ranks.var()
        has_scale = (explained > 0.6)[other_ranks.notna().mean() > 0.5].sum() > (len(explained) - 1) / 2
        is_key = repeat_fraction > 0.2 and frame.duplicated([*keys, header]).mean() < repeat_fraction / 4
        has_unit = any(_determines_units(names, frame[name]) for name in unit_headers)
        has_evidence = has_scale or (is_key and (len(explained) == 1 or (explained > 0.3).any()))
        if has_unit or (has_evidence if is_name else has_scale and is_key):
            variable_headers.append(header)
    return sorted(variable_headers, key=lambda name: (is_numeric_column(table, name), -frame[name].nunique()))


def _sample_stays(table: UserTable, id_header: str) -> UserTable:
    """Return rows of the first stays from the whole table, because the rows may be sorted by variable."""
    ids: dict[str, None] = {}
    for chunk in table.iter_chunks():
        ids |= dict.fromkeys(chunk.factorize(id_header)[1].head(_SAMPLE_STAY_COUNT))
        if len(ids) >= _SAMPLE_STAY_COUNT:
            break

    def compute_mask(chunk: UserTable) -> np.ndarray:
        codes, texts = chunk.factorize(id_header)
        return texts.isin(list(ids)[:_SAMPLE_STAY_COUNT]).to_numpy(bool)[codes]

    return table.with_frame(table.take_rows(table.find_rows(compute_mask, _SAMPLE_ROW_COUNT), table.frame.columns))


def _list_unit_headers(table: UserTable, value_headers: list[str]) -> list[str]:
    """Return the columns of units, except those such as `temp_unit` that belong to one of several variables."""
    prefixes = tuple(map(normalize_header, value_headers)) if len(value_headers) > 1 else ()
    headers = [*table.find_headers("unit"), *table.list_unmapped_headers()]
    return [name for name in headers if is_unit_column(table, name) and not normalize_header(name).startswith(prefixes)]


def _determines_units(names: pd.Series, units: pd.Series) -> bool:
    """Return whether predicting each row's unit from its name makes under half the errors of a constant."""
    match_count = units.groupby(names).value_counts(dropna=False).groupby(level=0).max().sum()
    return bool(len(units) - match_count < (len(units) - units.value_counts(dropna=False).max()) / 2)
