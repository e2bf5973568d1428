"""Guesses the required columns that have no usual name.

Each guess adds a question, so it never reaches a result. It lets reading continue, so that one error lists
all questions.
"""

from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.data.reading import UNREAD
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.headers import contains_header, has_name, has_words
from vitimm_core.sources.readers.numbers import is_numeric_column
from vitimm_core.sources.readers.raw_table import match_texts
from vitimm_core.sources.readers.timestamps import is_timestamp_column, parse_timestamps
from vitimm_core.sources.tables.header_patterns import is_birth_name, is_id_name
from vitimm_core.sources.tables.loading import UserTables
from vitimm_core.sources.tables.long_format import find_variable_columns, is_code_column
from vitimm_core.sources.tables.patients import ID_SUFFIX
from vitimm_core.sources.tables.stays import has_timestamps
from vitimm_core.sources.tables.studies import list_likely_kinds, list_path_headers
from vitimm_core.sources.tables.unread_columns import RESULT_WORDS, is_result_column, is_time_column, is_unit_column
from vitimm_core.sources.tables.user_table import UserTable
from vitimm_core.sources.tables.wide import format_variables

_VALUE_PATTERNS = ("values?|valuenum|numericvalue|result",)
_VALUE_WORDS = r"val(ue)?\b|value|result|reading|amount|dos(e|age|is)|measure|num|wert|valor|valeur|obs"
_CODE_WORDS = r"(item|concept|variable|test|parameter) ?(id|code)$|^(code|loinc)$"
_VARIABLE_WORDS = (
    r"name|label|param|item|test|analyte|component|concept|variable|\bvar\b|code|measure|obs|drug|\blab\b|medi[ck]a"
)


def guess_required_columns(tables: UserTables) -> None:
    """Guess each required column that `tables` lack, and add the question that confirms the guess."""
    _guess_stay_id(tables.stays, [table for table in tables.list_tables()[1:] if table.row_count])
    for events in (table for table in tables.events if table.row_count):
        guess_event_columns(events)
    if not tables.stays.find_header("start") and has_timestamps(tables.list_tables(), ("time", "end")):
        _propose_column(tables.stays, "start", _list_start_candidates(tables.stays))
    if tables.studies is not None:
        guess_study_columns(tables.studies)


def guess_event_columns(table: UserTable) -> None:
    """Guess `time`, `variable` and `value` if the events lack them, and add the questions that confirm the guesses."""
    if not table.find_header("time"):
        _guess_time(table)
    _guess_long_columns(table)
    _exclude_row_ids(table)


def guess_id_column(table: UserTable, stay_ids: pd.Series) -> None:
    """Guess that a column whose cells are mostly among `stay_ids` is `stay_id`, and add the confirming question."""
    headers = [name for name in table.list_unmapped_headers() if table.sample_cells(name).isin(stay_ids).mean() > 0.5]
    _propose_column(table, "stay_id", sorted(headers, key=lambda header: not is_id_name(header))[:1])


def guess_study_columns(table: UserTable) -> None:
    """Guess `kind` and `path` if the studies lack them, and add the questions that confirm the guesses."""
    if not table.find_header("path"):
        headers = [name for name in table.list_unmapped_headers() if has_words(name, "path|file|image$|record$")]
        _propose_column(table, "path", list_path_headers(table) or headers)
    if table.find_header("kind"):
        return
    headers = [name for name in table.list_unmapped_headers() if has_words(name, "modality|type|category")]
    kinds = list_likely_kinds(table) if table.find_header("path") else []
    kind_answers = [f"--study-kind {kind}" for kind in kinds]
    # A column such as DICOM's Modality has one value, CR, which is not the kind that a plugin selects.
    cells = [table.sample_cells(name).str.lower() for name in headers]
    if not kinds or any(column.nunique() > 1 or column.isin(kinds).any() for column in cells):
        _propose_column(table, "kind", headers, *kind_answers)
    else:
        answers = [*kind_answers, *(table.format_mapping("kind", name) for name in headers)]
        table.add_question(f"{table.name} has no column 'kind'. Which kind of study is every row?", *answers)
        table.set_kind(kinds[0], "--study-kind")


def is_long_table(table: UserTable) -> bool:
    """Return whether an events table has a row for each value, rather than a column for each variable."""
    is_named = any(has_name(name, (*_VALUE_PATTERNS, "parameter|itemid")) for name in table.list_unmapped_headers())
    has_role = table.find_header("variable") or table.find_header("value")
    return bool(has_role or (is_named and not table.options.variables))


def _propose_column(table: UserTable, role: str, candidates: list[str], *extra_answers: str) -> None:
    """Use the first of `candidates` for `role`, and add a question that offers the first three."""
    if candidates:
        table.guessed_headers[role] = candidates[0]
        answers = [table.format_mapping(role, header) for header in candidates[:3]]
        table.add_question(f"{table.name} has no column '{role}'.", *answers, *extra_answers)


def _guess_time(events: UserTable) -> None:
    unmapped = events.list_unmapped_headers()
    candidates = {*unmapped, *events.find_headers("known")}
    headers = [header for header in events.frame if header in candidates and is_time_column(events, header)]
    headers = headers or [header for header in unmapped if contains_header(("t", "h", "min"), header)]
    headers.sort(key=lambda header: has_words(header, f"{RESULT_WORDS}|end|stop"))
    _propose_column(events, "time", headers)


def _list_start_candidates(stays: UserTable) -> list[str]:
    """Return the unmapped timestamp columns, except birth dates and those later than another in every stay."""
    headers = [header for header in stays.list_unmapped_headers() if is_timestamp_column(stays, header)]
    headers = [header for header in headers if not is_birth_name(header)]
    try:
        times = pd.DataFrame({header: parse_timestamps(stays, header).times for header in headers})
        return [name for name in headers if not any((times[name] > times[other]).all() for other in headers)]
    except (UserError, TypeError):  # an invalid cell, or a time zone in only some of the columns
        return headers


def _is_row_id(table: UserTable, header: str) -> bool:
    """Return whether a column such as `labid` numbers the rows."""
    is_integer_id = has_words(header, ID_SUFFIX) and match_texts(table.sample_cells(header), "[0-9]+").all()
    return is_integer_id and table.is_unique(header)


def _exclude_row_ids(table: UserTable) -> None:
    if not is_long_table(table) and not table.options.variables and not table.find_nonempty_header("kind"):
        for header in table.list_unmapped_headers():
            if not is_id_name(header) and _is_row_id(table, header):
                table.role_overrides[header] = UNREAD, "is an id"


def _list_id_candidates(table: UserTable) -> list[str]:
    """Return the headers that may have stay ids. Some systems give each stay a new `PatientID`."""
    return [] if table.find_header("stay_id") else [*table.list_unmapped_headers(), *table.find_headers("subject_id")]


def _guess_stay_id(stays: UserTable, other_tables: list[UserTable]) -> None:
    tables_without_id = [table for table in other_tables if not table.find_id_header()]
    patient_header = stays.find_header("subject_id")
    if not stays.find_header("stay_id") and (
        tables_without_id or not patient_header or not stays.frame[patient_header].is_unique
    ):
        other_headers = [header for table in other_tables for header in _list_id_candidates(table)]
        headers = [header for header in stays.list_unmapped_headers() if stays.frame[header].is_unique]
        headers = [header for header in headers if contains_header(other_headers, header)] or [
            header for header in headers if is_id_name(header) or header == stays.frame.columns[0]
        ]
        if headers:
            guess = max(headers, key=is_id_name)
            stays.add_question(f"{stays.name} has no column 'stay_id'.", f"--column {quote(f'stay_id={guess}')}")
            for table in (stays, *other_tables):
                for header in _list_id_candidates(table):
                    if contains_header([guess], header):
                        table.guessed_headers["stay_id"] = header
    if (id_header := stays.find_header("stay_id") or patient_header) is None:
        return
    for table in (table for table in tables_without_id if not table.find_header("stay_id")):
        guess_id_column(table, stays.get_text(id_header))


def _has_blank_cell(table: UserTable, header: str) -> bool:
    return any(chunk.compute_blank_mask(header).any() for chunk in table.iter_chunks())


def _rank_value_column(table: UserTable, header: str) -> tuple[bool, bool, bool]:
    """Return a sort key that puts the likeliest `value` first."""
    is_code = is_code_column(table, header) and has_words(header, r"\b(cd|code|key|type)$")
    return (
        not has_name(header, _VALUE_PATTERNS),
        is_code or not has_words(header, _VALUE_WORDS),
        is_code_column(table, header),
    )


def _guess_long_columns(table: UserTable) -> None:
    """Guess `variable` and `value`. A long table that is read as a wide one would merge all its variables."""
    if table.options.variables or (table.find_header("variable") and table.find_header("value")):
        return
    unmapped, is_long = table.list_unmapped_headers(), is_long_table(table)
    headers = list(filter(table.has_values, unmapped))
    codes = [name for name in headers if has_words(name, _CODE_WORDS) or is_code_column(table, name)]
    if not is_long and not codes and len(headers) != 2 and all(is_numeric_column(table, name) for name in headers):
        return
    headers = [
        name
        for name in headers
        if not is_time_column(table, name) and (is_result_column(table, name) or not is_unit_column(table, name))
    ]
    name_candidates, codes = headers, [name for name in headers if has_words(name, _CODE_WORDS)]
    headers = [name for name in headers if not (is_id_name(name) or name in codes or _is_row_id(table, name))]
    # The values of a flowsheet may be mostly text, such as 120/80.
    numeric = [
        name
        for name in headers
        if is_numeric_column(table, name) or has_words(name, r"\bval(ue)?$") or is_result_column(table, name)
    ]
    textual = [name for name in headers if name not in numeric]
    values = sorted(numeric, key=lambda name: _rank_value_column(table, name))
    measured = [name for name in values if not is_code_column(table, name)] or values[:1]
    detected = find_variable_columns(table, name_candidates, measured)
    if table.is_dose_table and not numeric:
        detected = sorted(textual, key=lambda name: -table.sample_cells(name).nunique())
    variables = [name for name in textual if has_words(name, _VARIABLE_WORDS)] + codes
    # Of several candidates, the one with most distinct values is the variable, and the others are its categories.
    variables.sort(key=lambda name: (_has_blank_cell(table, name), -table.sample_cells(name).nunique()))
    variables = sorted(dict.fromkeys([*variables, *detected]), key=lambda name: name not in detected)
    extra_answers = []
    if not is_long:
        # In a small wide table, most variables may be blank.
        numeric += [name for name in unmapped if not table.has_values(name)]
        keys = [table.find_id_header(), table.find_header("time")]
        has_value_name = bool(values) and has_words(values[0], _VALUE_WORDS)
        # A wide table has one row for each stay and time.
        has_repeats = all(keys) and table.take_rows(np.arange(5000), filter(None, keys)).duplicated().mean() > 0.2
        if len(numeric) == 1 and not variables and (has_value_name or has_repeats):
            variables = textual
        has_one_value = len(numeric) == 1 or (has_value_name and (len(numeric) <= 3 or has_repeats))
        if not (detected or (variables and has_one_value)):
            return
        extra_answers = [format_variables(numeric or textual)]
    if not table.find_header("variable"):
        _propose_column(table, "variable", variables or textual, *extra_answers)
    needs_values = table.is_dose_table or not table.find_nonempty_header("kind")
    if not table.find_header("value") and (needs_values or any(has_words(name, _VALUE_WORDS) for name in values)):
        _propose_column(table, "value", [name for name in values if name != table.find_header("variable")])
