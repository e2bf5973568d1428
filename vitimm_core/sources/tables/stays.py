"""Reads the stays table: ids, times, splits and the default facts. Every other column is a label candidate."""

from collections.abc import Sequence
from dataclasses import replace
from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.data.label_values import is_known_binary_label
from vitimm_core.data.reading import UNREAD
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.categories import normalize_spelling, parse_keywords, parse_splits
from vitimm_core.sources.readers.headers import contains_header, has_name, has_words
from vitimm_core.sources.readers.ids import parse_ids
from vitimm_core.sources.readers.numbers import is_numeric_column, parse_numbers, parse_numbers_or_text
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, match_texts
from vitimm_core.sources.readers.time_units import TimeUnits
from vitimm_core.sources.readers.timestamps import Timestamps, is_timestamp_column
from vitimm_core.sources.tables.header_patterns import STAY_START_PATTERNS, is_outcome_name
from vitimm_core.sources.tables.patients import add_repeated_id_questions, gather_patient_ids
from vitimm_core.sources.tables.times import parse_times
from vitimm_core.sources.tables.user_table import UserTable

_LABEL_WORDS = r"\b(y|class|target|status|result|diagnos[ie]s|findings?|grade|stage|severity|readmi\w+)\b"
_NON_LABEL_WORDS = (
    r"^(\w+ )?(ward|unit|careunit|site|cent(er|re)|department|service|bed|room|gender|sex|race|id|fold)"
    r"( (type|name|no|number))?$|^hospital$"
)
_SEXES = dict.fromkeys(("f", "female", "woman", "w", "weiblich"), "female")
_SEXES |= dict.fromkeys(("m", "male", "man", "männlich"), "male")
_AGE_WORDS = r"^(patient |pat )?(age|âge|edad|alter|età|idade|leeftijd)\b"
_SEX_WORDS = r"\b(sex[eo]?|gender|geschlecht|sesso)\b"
_AGE_YEARS = r"(?i)^(?:[>≥]=? ?)?([0-9]+(?:[.,][0-9]+)?) ?(?:\+|y|yrs?|years?)?$"


def read_stays(table: UserTable, other_tables: Sequence[UserTable]) -> pd.DataFrame:
    """Return `Tables.stays`, with a row for each row of `table`.

    It has a `subject_id` only if `table` or one of `other_tables` has patient ids.
    """
    if table.frame.empty:
        raise UserError(f"{table.name} has no rows. It needs one for each stay.")
    id_header = table.find_id_header() or table.require_header("stay_id")
    stays = pd.DataFrame({"stay_id": pd.array(parse_ids(table, id_header), TEXT_DTYPE)})
    cause = "is listed twice. Give each stay one row and a unique stay_id."
    table.raise_for_rows(id_header, stays["stay_id"].duplicated(), cause)
    tables = [table, *other_tables]
    patient_ids = gather_patient_ids(stays["stay_id"], tables if table.find_header("stay_id") else [table])
    if patient_ids is not None:
        stays["subject_id"] = patient_ids
    for id_table in tables:
        add_repeated_id_questions(id_table, stays["stay_id"], patient_ids)
    stays["start"], indices = _read_starts(table, tables), np.arange(len(stays))
    for role, column in (("end", "end_hours"), ("outcome_time", "outcome_hours")):
        stays[column] = parse_discharge_hours(table, role, stays["start"], indices, indices)
    if header := table.find_nonempty_header("split"):
        stays["split"] = parse_splits(table, header)
    if header := table.find_header("age"):
        stays["age"] = _parse_ages(table, header)
    if header := table.find_header("sex"):
        stays["sex"] = _parse_sexes(table, header)
    for fact in ("ethnicity", "insurance"):
        if header := table.find_header(fact):
            texts = pd.Series(normalize_spelling(table, header), dtype=TEXT_DTYPE)
            stays[fact] = texts.mask(table.compute_blank_mask(header))
    _add_fact_hints(table)
    return stays


def _add_fact_hints(table: UserTable) -> None:
    """Note the flag that reads an unmapped column of ages or sexes."""
    for header in table.list_unmapped_headers():
        cells = set(table.sample_cells(header).str.casefold())
        is_sex_name, has_sexes = has_words(header, _SEX_WORDS), bool(cells) and cells <= _SEXES.keys()
        if not table.find_header("sex") and (is_sex_name or (has_sexes and len(set(map(_SEXES.get, cells))) == 2)):
            # Other codes are not translated: beside H (hombre), M is mujer.
            table.notes[header] = f"--column {quote(f'sex={header}')}" if has_sexes else f"--fact {quote(header)}"
        elif not table.find_header("age") and has_words(header, _AGE_WORDS) and is_numeric_column(table, header):
            table.notes[header] = f"--column {quote(f'age={header}')}"


def read_labels(table: UserTable, headers: list[str]) -> pd.DataFrame:
    """Return the columns `headers`, each as floats or strings, with a row for each row of `table`."""
    columns = {header: parse_numbers_or_text(table, header) for header in headers}
    return pd.DataFrame(columns, pd.RangeIndex(len(table.frame)))


def find_default_task(labels: pd.DataFrame, is_label_file: bool = False) -> dict[str, list[str]]:
    """Return `{task name: [column]}` for the default label, or an empty dict if there is none.

    That is the one column with a label's usual name, or else the only column, if it may be an outcome.
    With `is_label_file`, the only column needs neither an outcome's name nor binary values.
    """
    headers = [header for header in labels if contains_header(("label", "outcome", "mortality"), header)]
    if not headers and labels.shape[1] == 1 and not has_words(header := labels.columns[0], _NON_LABEL_WORDS):
        is_named = is_outcome_name(header) or has_words(header, _LABEL_WORDS)
        headers = [header] if is_label_file or is_named or is_known_binary_label(labels[header]) else []
    return {headers[0].casefold(): headers} if len(headers) == 1 else {}


def parse_discharge_hours(
    table: UserTable, role: str, starts: pd.Series, rows: np.ndarray, stay_indices: np.ndarray
) -> np.ndarray:
    """Return the earliest `end` or `outcome_time` (`role`) of each of `rows`, in hours; NaN if there is none.

    Row `rows[i]` belongs to the stay that starts at `starts[stay_indices[i]]`. A date without a time of day is
    the start of that day, so that a stay that may have ended by the cut-off is excluded.
    """
    hours = np.full(len(rows), np.nan)
    for header in table.find_nonempty_headers(role):
        if starts.isna().all() and is_timestamp_column(table, header):
            cause = f"{table.format_column(header)} contains timestamps, but the stays have no 'start'. Add one."
            table.add_question(cause, table.format_ignore(header))
            continue
        column = parse_times(table, header, end_of_day=False, max_is_duration=role == "end")
        hours = np.fmin(hours, column.compute_hours(starts, rows, stay_indices))
    return hours


def _read_starts(table: UserTable, all_tables: list[UserTable]) -> pd.Series:
    """Return each stay's start, or NaT.

    A column with an alternative name, such as `admit_date`, may be invalid if no timestamp depends on it.
    """
    try:
        if (header := table.find_nonempty_header("start")) is not None:
            # A copy with its own `time_units`, because a numeric start must not raise a question about its unit.
            table_copy = replace(table, time_units=TimeUnits(), notes={})
            starts = parse_times(table_copy, header, required=True, end_of_day=False).values
            if isinstance(starts, Timestamps):
                return pd.Series(starts.times)
            cause = "is not a timestamp such as 2024-03-01 14:30. If all times are hours, remove the column."
            table.raise_for_rows(header, starts != 0, cause)
    except UserError:
        header = str(table.find_header("start"))
        is_optional = has_name(header, STAY_START_PATTERNS) and header not in table.mapping.columns.values()
        if not is_optional or has_timestamps(all_tables, ("time", "end", "outcome_time")):
            raise
        table.role_overrides[header] = UNREAD, "is invalid, and no timestamp depends on it"
    return pd.Series(pd.NaT, range(len(table.frame)), "datetime64[us]")


def has_timestamps(tables: list[UserTable], roles: tuple[str, ...]) -> bool:
    """Return whether one of `tables` has a column of timestamps with one of `roles`."""
    columns = ((table, header) for table in tables for role in roles for header in table.find_headers(role))
    return any(is_timestamp_column(table, header) for table, header in columns)


def _parse_ages(table: UserTable, header: str) -> pd.Series:
    """Return ages in years, with `>89` as 89 and `90+` as 90. A column of age bands is returned as text."""
    ages, is_blank = pd.Series(parse_numbers(table, header)), table.compute_blank_mask(header)
    texts = table.get_text(header).reset_index(drop=True)
    years = texts.str.extract(_AGE_YEARS, expand=False).str.replace(",", ".")
    ages = ages.fillna(pd.to_numeric(years).astype(float))
    is_invalid = ages.isna() & ~is_blank & ~match_texts(texts, "(?i:unknown|none)|NI|NAV|NP|MSK|INV")
    if is_invalid.sum() * 2 > (~is_blank).sum():
        return texts.mask(is_blank)
    table.raise_for_rows(header, is_invalid, "is not a valid age. Write years, or leave the cell empty.")
    return ages


def _parse_sexes(table: UserTable, header: str) -> pd.Series:
    """Return `female` or `male` for the spellings in `_SEXES`, and any other code untranslated."""
    codes = pd.Series(parse_keywords(table, header), dtype=TEXT_DTYPE).mask(table.compute_blank_mask(header))
    if {"h", "m"} <= set(codes.dropna()):
        cause = f"{table.format_column(header)} has H and M, so M may mean mujer. Write female and male."
        table.add_question(cause, table.format_ignore(header))
    return codes.replace(_SEXES)
