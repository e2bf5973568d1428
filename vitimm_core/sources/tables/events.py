"""Reads an events table, either long (a row for each value) or wide (a column for each variable).

A table may be larger than memory. So the first passes over its chunks only gather evidence, such as which variables
have times of day, and the last pass converts each chunk.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from vitimm_core.errors import UserError
from vitimm_core.limits import check_limit
from vitimm_core.sources.readers.categories import normalize_spelling
from vitimm_core.sources.readers.headers import contains_header
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.readers.timestamps import Timestamps
from vitimm_core.sources.tables.column_inference import is_long_table
from vitimm_core.sources.tables.dose_buffer import DoseBuffer
from vitimm_core.sources.tables.doses import add_status_questions
from vitimm_core.sources.tables.event_rows import KINDS, EventRows, RowChunk
from vitimm_core.sources.tables.time_evidence import DateEvidence, PendingEvidence, TimedRows
from vitimm_core.sources.tables.unread_columns import add_unread_column_questions
from vitimm_core.sources.tables.user_table import UserTable
from vitimm_core.sources.tables.wide import find_companion_headers, select_variables


@dataclass
class _ValueColumn:
    """The values of a long table, or one variable of a wide table, with the evidence about its variables."""

    header: str | None
    """None for a long table that needs no values."""
    variable_header: str | None
    """None in a wide table, where `header` names the variable."""
    variables: pd.Index
    unit_header: str | None
    time_headers: dict[str, list[str]]
    """The columns from which `hours`, `known_hours` and `end_hours` are computed."""
    date_evidence: dict[tuple[str, str], DateEvidence] = field(init=False)
    """By key of `time_headers` and header."""
    pending_evidence: PendingEvidence = field(init=False)
    max_text_length: int = 0

    def __post_init__(self) -> None:
        keys = [(name, header) for name, headers in self.time_headers.items() for header in headers]
        self.date_evidence = {key: DateEvidence(self.variables, key[0]) for key in keys}
        self.pending_evidence = PendingEvidence(self.variables, "known")


class _Selection:
    """The pairs of a chunk that are events of one `_ValueColumn`."""

    def __init__(self, chunk: RowChunk, column: _ValueColumn) -> None:
        self.chunk, self.column = chunk, column
        table, rows, mask = chunk.table, chunk.row_map.rows, chunk.compute_keep_mask()
        is_empty = mask & (table.compute_blank_mask(column.header)[rows] if column.header else False)
        if column.variable_header:
            is_empty &= chunk.is_measurement
        self.empty_count = int(is_empty.sum())
        self.indices = np.flatnonzero(mask & ~is_empty)
        self.rows, self.stay_indices = rows[self.indices], chunk.row_map.stay_indices[self.indices]
        self.codes = np.zeros(len(self.rows), np.int32)
        """Each event's index into `column.variables`."""
        if header := column.variable_header:
            arrays = table.memoize_arrays("variables", lambda: {"codes": normalize_spelling(table, header).codes})
            self.codes = arrays["codes"][self.rows]

    def iter_timed_rows(self) -> Iterator[tuple[str, str, TimedRows]]:
        """Yield the key of `column.date_evidence` and the rows of each column of timestamps."""
        for name, header in self.column.date_evidence:
            if isinstance(timestamps := self.chunk.parse_times(header).values, Timestamps):
                yield name, header, TimedRows(timestamps, self.rows, self.stay_indices, self.codes)

    def compute_known_mask(self) -> np.ndarray:
        """Return True for each event that has a result time."""
        mask = (~self.chunk.is_dose & ~np.isnan(self.chunk.durations))[self.indices]
        for header in self.column.time_headers["known_hours"]:
            mask |= ~self.chunk.table.compute_blank_mask(header)[self.rows]
        return mask

    def build_events(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the rows of `Tables.events`, and for each whether its time is only a date."""
        chunk, table = self.chunk, self.chunk.table
        times, is_date = self._compute_times()
        hours, durations, is_dose = times["hours"], chunk.durations[self.indices], chunk.is_dose[self.indices]
        ends = np.fmax(times["end_hours"], hours + durations)
        ends = np.where(ends > hours, ends, np.nan)
        # Only a dose accrues over its interval. Any other event with an interval is known at its end.
        known_hours = np.where(is_dose, times["known_hours"], np.fmax(times["known_hours"], hours + durations))
        known_hours = self.column.pending_evidence.set_pending_to_infinity(table, known_hours, self.codes)
        events = {
            "stay_id": pd.Categorical.from_codes(self.stay_indices, dtype=chunk.all_rows.stay_dtype, validate=False),
            "kind": pd.Categorical.from_codes(chunk.kind_codes[self.indices], KINDS),
            "variable": pd.Categorical.from_codes(self.codes, self.column.variables),
            "hours": hours,
            "known_hours": np.where(is_dose, known_hours, np.fmax(known_hours, ends)),
            "end_hours": np.where(is_dose, ends, np.nan),
        }
        if self.column.header:
            events |= self._parse_values(self.column.header)
        if header := self.column.unit_header:
            # Spellings are merged within one variable only: G/L is a cell count, and g/L a mass concentration.
            units = normalize_spelling(table, header, self.column.variable_header)
            codes = np.where(table.compute_blank_mask(header), -1, units.codes)[self.rows]
            events["unit"] = pd.Categorical.from_codes(codes, dtype=units.dtype)
        return pd.DataFrame(events, copy=False), is_date

    def _compute_times(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        chunk, starts = self.chunk, self.chunk.row_map.starts
        times = {name: chunk.compute_hours(name)[self.indices] for name in ("hours", "known_hours")}
        times["end_hours"], is_date = chunk.end_hours[self.indices], np.zeros(len(self.rows), bool)

        def compute_hours(header: str) -> np.ndarray:
            return chunk.parse_times(header).compute_hours(starts, self.rows, self.stay_indices)

        for header in self.column.time_headers["known_hours"]:
            if header not in chunk.all_rows.time_headers["known_hours"]:
                times["known_hours"] = np.fmax(times["known_hours"], compute_hours(header))
        for name, header, timed_rows in self.iter_timed_rows():
            if (date_mask := self.column.date_evidence[name, header].compute_date_mask(timed_rows)).any():
                day_ends = np.where(date_mask & ~np.isnan(times[name]), compute_hours(header) + 24, np.nan)
                times[name] = np.fmax(times[name], day_ends)
            if name == "hours":
                is_date = date_mask | timed_rows.timestamps.is_date_only[self.rows]
        return times, is_date

    def _parse_values(self, header: str) -> dict[str, np.ndarray | pd.Categorical]:
        """Return the columns `value` and `text`. A non-numeric cell goes into `text`."""
        table, column = self.chunk.table, self.column
        numbers = parse_numbers(table, header, booleans=True)[self.rows]
        is_text = np.isnan(numbers) & ~table.compute_blank_mask(header)[self.rows]
        codes, texts = np.full(len(self.rows), -1), pd.Series([""])
        if is_text.any():
            cell_codes, cells = table.factorize(header)
            codes[is_text], used_codes = pd.factorize(cell_codes[self.rows[is_text]])
            texts = cells.take(used_codes)
            column.max_text_length = max(column.max_text_length, int(texts.str.len().max()))
        return {"value": numbers, "text": pd.Categorical.from_codes(codes, texts)}


def read_events(
    table: UserTable, stays: pd.DataFrame, labels: pd.DataFrame, stay_headers: set[str], cutoff_hours: float
) -> Iterator[pd.DataFrame]:
    """Yield chunks of `Tables.events`, with the doses last.

    `stays` is updated in place with any discharge or death times that were joined to the events' rows.
    `labels` and `stay_headers` are the label candidates and all headers of the stays table.
    """
    if table.is_empty:
        raise UserError(f"{table.name} has no rows. Export it again, or remove it if there are no events.")
    all_rows = EventRows(table, stays, stay_headers, cutoff_hours)
    if is_long_table(table):
        columns = [_find_long_column(all_rows, stay_headers)]
    else:
        columns = [_find_wide_column(all_rows, name) for name in select_variables(all_rows, labels, stay_headers)]
    _gather_evidence(all_rows, columns)
    dose_buffer = DoseBuffer(table, all_rows.stay_dtype, cutoff_hours if table.is_legacy else None)
    for selection in _iter_selections(all_rows, columns):
        if selection.column.variable_header:
            table.dropped["measurements with no value"] += selection.empty_count
        yield dose_buffer.extract_doses(selection.chunk.table, selection.rows, *selection.build_events())
    check_limit("characters", max((column.max_text_length for column in columns), default=0), table.name)
    yield from dose_buffer.iter_distinct_doses()


def _iter_selections(all_rows: EventRows, columns: list[_ValueColumn]) -> Iterator[_Selection]:
    return (_Selection(chunk, column) for chunk in all_rows.iter_chunks() for column in columns)


def _find_long_column(all_rows: EventRows, stay_headers: set[str]) -> _ValueColumn:
    table = all_rows.table
    headers = [name for name in table.list_unmapped_headers() if not contains_header(stay_headers, name)]
    add_unread_column_questions(table, headers)
    add_status_questions(
        table, headers, lambda: ((chunk.table, chunk.row_map.rows[chunk.is_dose]) for chunk in all_rows.iter_chunks())
    )
    header = table.require_header("variable")
    variables = normalize_spelling(next(table.iter_chunks()), header).categories
    if "" in variables:
        cause = "is not a variable name. Fill it in, or remove the row."
        table.check_rows(header, lambda chunk: normalize_spelling(chunk, header) == "", cause)
    value_header = table.require_header("value") if all_rows.has_measurements else table.find_header("value")
    return _ValueColumn(value_header, header, variables, table.find_nonempty_header("unit"), all_rows.time_headers)


def _find_wide_column(all_rows: EventRows, header: str) -> _ValueColumn:
    table, time_headers = all_rows.table, all_rows.time_headers
    for known_header in (known_headers := find_companion_headers(table, "known", header)):
        all_rows.check_starts(known_header)
    unit_header = next(reversed(find_companion_headers(table, "unit", header)), None)
    time_headers = time_headers | {"known_hours": [*time_headers["known_hours"], *known_headers]}
    return _ValueColumn(header, None, pd.Index([header]), unit_header, time_headers)


def _gather_evidence(all_rows: EventRows, columns: list[_ValueColumn]) -> None:
    """Decide for each variable which of its midnights are dates, and whether a blank result time means pending."""
    for selection in _iter_selections(all_rows, columns):
        selection.column.pending_evidence.count_rows(selection.compute_known_mask(), selection.codes)
        for name, header, timed_rows in selection.iter_timed_rows():
            selection.column.date_evidence[name, header].count_rows(timed_rows)
    undecided_columns = []
    for column in columns:
        if any([evidence.decide_variables(all_rows.table) for evidence in column.date_evidence.values()]):  # noqa: C419
            undecided_columns.append(column)
    for selection in _iter_selections(all_rows, undecided_columns):
        for name, header, timed_rows in selection.iter_timed_rows():
            selection.column.date_evidence[name, header].count_stay_rows(timed_rows)
    for column in columns:
        for evidence in column.date_evidence.values():
            evidence.decide_stays(all_rows.table)
        column.pending_evidence.decide_groups(all_rows.table)
