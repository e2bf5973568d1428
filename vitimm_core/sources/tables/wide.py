"""Selects the columns of a wide events table that are variables."""

from collections.abc import Iterable
from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.data.reading import UNREAD
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.limits import check_limit
from vitimm_core.sources.readers.headers import contains_header, has_name, has_words, index_headers
from vitimm_core.sources.readers.numbers import is_numeric_column, parse_numbers
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE
from vitimm_core.sources.tables.event_rows import EventRows
from vitimm_core.sources.tables.header_patterns import (
    USUAL_NAMES,
    is_admission_name,
    is_birth_name,
    is_id_name,
    is_outcome_name,
)
from vitimm_core.sources.tables.unread_columns import (
    add_duration_question,
    add_time_question,
    is_delayed_time_column,
    is_duration_column,
    is_result_column,
    is_time_column,
    is_unit_column,
)
from vitimm_core.sources.tables.user_table import UserTable

_MIN_CONSTANT_FRACTION = 0.98
_MIN_FILLED_FRACTION = 0.8


def _assign_companion_roles(table: UserTable) -> None:
    """Attach each column such as `lactate_unit` or `lactate_result_time` to its variable."""
    headers = index_headers(table.list_unmapped_headers())
    for key, header in headers.items():
        for length in (length for length in range(1, len(key)) if key[:length] in headers):
            for role in ("unit", "known"):
                if has_name(key[length:], (role, *USUAL_NAMES["events"][role])):
                    table.role_overrides[header] = role, f"of {headers[key[:length]]}"


def _withhold_unit_columns(table: UserTable) -> list[str]:
    """Mark the unmapped columns of units as unread, so that they do not become variables, and return them."""
    headers = [name for name in table.list_unmapped_headers() if table.is_text(name) and is_unit_column(table, name)]
    headers = [name for name in headers if not is_result_column(table, name)]
    table.role_overrides |= dict.fromkeys(headers, (UNREAD, ""))
    return headers


def find_companion_headers(table: UserTable, role: str, variable: str) -> list[str]:
    """Return the headers that have the `unit` or `known` (`role`) of only the column `variable`."""
    return [header for header, assignment in table.role_overrides.items() if assignment == (role, f"of {variable}")]


def parse_variable_names(flag_value: str, headers: list[str], table_name: str) -> list[str]:
    """Split the value of `--variables`, and raise `UserError` for a name that is not among `headers`."""
    for name in (names := flag_value.split(",")):
        if not contains_header(headers, name):
            raise make_unknown_name_error("column", name, set(headers), f"--variables names columns of {table_name}.")
    return names


def format_variables(headers: Iterable[str]) -> str:
    """Return the shell-quoted `--variables` flag that selects `headers`."""
    return f"--variables {quote(','.join(headers))}"


def select_variables(all_rows: EventRows, labels: pd.DataFrame, stay_headers: set[str]) -> list[str]:
    """Return the headers to store as variables. Those unsafe to train on are added to `withheld_variables`.

    Whether a column is stored depends on its name and the type of its cells, never on other stays' values.
    `labels` and `stay_headers` are the label candidates and all headers of the stays table.
    """
    table = all_rows.table
    _assign_companion_roles(table)
    unread_units = [] if table.options.variables else _withhold_unit_columns(table)
    headers = table.list_unmapped_headers()
    if table.options.variables:
        requested_names = parse_variable_names(table.options.variables, headers, table.name)
        variables = [header for header in headers if contains_header(requested_names, header)]
        for header in headers:
            if header not in variables and _is_unread_time(table, header, stay_headers):
                add_time_question(table, header)
    else:
        check_limit("variables", len(headers), table.name)
        variables = _select_by_rule(all_rows, headers, labels, stay_headers)
    table.role_overrides |= {header: ("variable", "") for header in variables if header not in table.withheld_variables}
    for header in unread_units:
        answers = [table.format_mapping("unit", header)] if len(variables) == 1 else []
        cause = f"{table.format_column(header)} contains units, and is not read. Rename it to VARIABLE_unit."
        table.add_question(cause, *answers, table.format_ignore(header))
    if unit_header := table.find_header("unit"):
        has_units = is_unit_column(table, unit_header)
        is_attached = has_units and len(variables) == 1
        table.role_overrides[unit_header] = ("unit", f"of {variables[0]}") if is_attached else (UNREAD, "")
        if has_units and not is_attached:
            cause = f"{table.format_column(unit_header)} contains units, but not of a known variable."
            table.add_question(f"{cause} Rename it to VARIABLE_unit.", table.format_ignore(unit_header))
    return variables


def _is_unread_time(table: UserTable, header: str, stay_headers: set[str]) -> bool:
    is_stay_level = contains_header(stay_headers, header) or is_birth_name(header) or is_admission_name(header)
    return not is_stay_level and not is_outcome_name(header) and is_time_column(table, header)


def _select_by_rule(all_rows: EventRows, headers: list[str], labels: pd.DataFrame, stay_headers: set[str]) -> list[str]:
    table = all_rows.table
    stay_names = (*stay_headers, *ROLES_BY_TABLE["stays"], *table.mapping.columns.values())
    variables, time_headers = [], []
    for header in headers:
        is_birth_date = is_birth_name(header) and is_time_column(table, header)
        if contains_header(stay_names, header) or is_admission_name(header) or is_birth_date:
            reason = "is a column of the stays"
        elif is_id_name(header):
            reason = "is an id"
        elif is_outcome_name(header):
            reason = "is named like an outcome"
        elif is_duration_column(table, header, is_long=False) or _is_unread_time(table, header, stay_headers):
            time_headers.append(header)
            continue
        else:
            variables.append(header)
            if not (reason := _find_reason_to_withhold(all_rows, header, labels)):
                continue
            table.withheld_variables[header] = reason
        table.role_overrides[header] = UNREAD, reason
        description = f"values of the events' column '{header}', which {reason} (--variables overrides this)"
        table.dropped[description] += sum(
            int((~chunk.compute_blank_mask(header)).sum()) for chunk in table.iter_chunks()
        )
    if not variables:
        raise UserError(
            f"{table.name} has no column 'variable', and no column that is safe to read as one "
            f"(of: {', '.join(headers) or 'none'}). For a long table add --column variable=NAME; "
            "for a wide one, name the columns with --variables A,B."
        )
    trainable = [header for header in variables if header not in table.withheld_variables]
    for header in time_headers:
        extra_answers = [format_variables([*trainable, header])] if is_numeric_column(table, header) else []
        if is_duration_column(table, header, is_long=False):
            add_duration_question(table, header, *extra_answers)
        else:
            add_time_question(table, header, *extra_answers)
    for header in trainable:
        if not has_words(header, r"cum|total|sum") and is_delayed_time_column(table, header):
            add_time_question(table, header, format_variables(trainable), topic="statistics")
    if not trainable:
        cause = f"No column of {table.name} changes within a stay, so each may be an outcome."
        table.add_question(f"{cause} Name the variables.", format_variables(variables), topic="training")
    return variables


def _find_reason_to_withhold(all_rows: EventRows, header: str, labels: pd.DataFrame) -> str:
    """Return why the column may be an outcome that was joined from the stays, or an empty string."""
    if _is_constant_per_stay(all_rows, header):
        return "never changes within a stay"
    equal_labels = {name: label.to_numpy() for name, label in labels.select_dtypes("number").items()}
    number_count = 0
    for chunk in all_rows.iter_chunks():
        numbers = parse_numbers(chunk.table, header, booleans=True)[chunk.row_map.rows]
        is_number = ~np.isnan(numbers)
        numbers, stay_indices = numbers[is_number], chunk.row_map.stay_indices[is_number]
        equal_labels = {
            name: label for name, label in equal_labels.items() if np.array_equal(label[stay_indices], numbers)
        }
        number_count += len(numbers)
        if not equal_labels:
            return ""
    return f"duplicates '{next(iter(equal_labels))}' of the stays" if number_count > 2 else ""


def _is_constant_per_stay(all_rows: EventRows, header: str) -> bool:
    """Return whether a column repeats one value on the rows of each stay, apart from a few blanks and errors."""
    stay_count = len(all_rows.stays)
    row_counts, filled_counts = np.zeros((2, stay_count), np.int64)
    reference_hashes, has_changed = np.zeros(stay_count, np.uint64), np.zeros(stay_count, bool)
    for chunk in all_rows.iter_chunks():
        is_filled = ~chunk.table.compute_blank_mask(header)[chunk.row_map.rows]
        hashes = chunk.table.hash_cells(header)[chunk.row_map.rows[is_filled]]
        stay_indices = chunk.row_map.stay_indices[is_filled]
        is_new = filled_counts[stay_indices] == 0
        reference_hashes[stay_indices[is_new]] = hashes[is_new]
        has_changed[stay_indices[hashes != reference_hashes[stay_indices]]] = True
        row_counts += np.bincount(chunk.row_map.stay_indices, minlength=stay_count)
        filled_counts += np.bincount(stay_indices, minlength=stay_count)
        if has_changed.sum() > (1 - _MIN_CONSTANT_FRACTION) * stay_count + 1:
            return False
    has_repeats = filled_counts > 1
    return bool(
        has_repeats.any()
        and (~has_changed[has_repeats]).mean() >= _MIN_CONSTANT_FRACTION
        and filled_counts.sum() >= _MIN_FILLED_FRACTION * row_counts[filled_counts > 0].sum()
    )
