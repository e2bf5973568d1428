"""Parsing of time and duration columns, and conversion to hours since each stay's start."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.sources.readers.headers import get_named_time_unit, normalize_header
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.readers.raw_table import match_cells, match_texts
from vitimm_core.sources.readers.time_units import DEFAULT_UNIT_NOTE, UNITS_PER_HOUR, format_time_unit, parse_time_units
from vitimm_core.sources.readers.timestamps import INVALID_TIME_CAUSE, Timestamps, convert_to_utc, parse_timestamps
from vitimm_core.sources.tables.user_table import UserTable

_CLOCK_DURATION = r"-?[0-9]{1,5}:[0-5][0-9](?::[0-5][0-9])?"
# A time of day, a date of three parts, or 01JAN2024.
_TIMESTAMP_LIKE = r".*[0-9]:[0-9].*|.*[0-9].*[-/. A-Za-z].*[-/., ].*[0-9].*|[0-9]+[A-Za-z]{3}[0-9]+"
# Over two years. Spreadsheets count days from 1900, so their dates since 1955 exceed it.
_MAX_PLAUSIBLE_HOURS = 20_000
NO_START_CAUSE = "is a timestamp, but its stay has no start. Give hours."


@dataclass(frozen=True)
class TimeColumn:
    table: UserTable
    header: str
    values: np.ndarray | Timestamps
    """For each row, either the hours since the stay's start, or a timestamp."""

    def align_starts(self, starts: pd.Series) -> pd.DatetimeIndex:
        """Return the stays' `starts` in the form of this column's timestamps: both in UTC, or both naive."""
        assert isinstance(self.values, Timestamps)
        start_times = pd.DatetimeIndex(starts).as_unit("us")
        if start_times.isna().all():
            cause = "is a timestamp, but the stays have no column 'start'. Add it, or give hours."
            if self.header not in self.table.find_headers("time"):
                cause += f" To leave the column unread, add {self.table.format_ignore(self.header)}."
            _refuse_filled_cells(self.table, self.header, cause)
        if start_times.tz is None and self.table.options.timezone:
            start_times = convert_to_utc(start_times, self.table.options.timezone)
        if (start_times.tz is None) != (self.values.times.tz is None):
            cause = "and the stay's start must both have a time zone, or neither. Add one with --timezone ZONE."
            _refuse_filled_cells(self.table, self.header, cause)
        return start_times if start_times.tz is None else start_times.tz_convert("UTC")

    def compute_hours(self, starts: pd.Series, rows: np.ndarray, stay_indices: np.ndarray) -> np.ndarray:
        """Return the hours of row `rows[i]` since `starts[stay_indices[i]]`, or NaN where the cell is blank."""
        if not isinstance(self.values, Timestamps):
            return self.values[rows]
        start_times = self.align_starts(starts)[stay_indices]
        if start_times.hasnans:  # `EventRows.check_starts` has already checked a table on disk
            lacks_start = np.bincount(rows[start_times.isna()], minlength=self.table.row_count)
            self.table.raise_for_rows(self.header, lacks_start, NO_START_CAUSE)
        return ((self.values.times[rows] - start_times) / pd.Timedelta(hours=1)).to_numpy(float)


def parse_times(
    table: UserTable, header: str, required: bool = False, end_of_day: bool = True, max_is_duration: bool = False
) -> TimeColumn:
    """Parse a column of timestamps, `HH:MM` durations or numbers.

    Args:
        table: The table that has the column.
        header: The column's header.
        required: Whether a blank cell is an error.
        end_of_day: Whether a date without a time of day is the end of that day, instead of its start.
        max_is_duration: Whether each stay's maximum approximates its duration, which is evidence of the unit.
    """
    if required:
        cause = "is not a valid time, and the cut-off needs one for every row. Fill it in, or remove the row."
        table.check_rows(header, lambda chunk: chunk.compute_blank_mask(header), cause)
    form = table.summarize(("time form", header), lambda: _infer_time_form(table, header, max_is_duration))
    if form == "timestamps":
        return TimeColumn(table, header, parse_timestamps(table, header, end_of_day))
    if form == "clock":
        return TimeColumn(table, header, _parse_clock_durations(table, header))
    return TimeColumn(table, header, _parse_plain_numbers(table, header) / UNITS_PER_HOUR[form])


def _infer_time_form(table: UserTable, header: str, max_is_duration: bool) -> str:
    """Return `timestamps`, `clock` or the unit of plain numbers. The last two are checked over the whole column."""
    if table.frame[header].dtype.kind == "M":
        return "timestamps"
    if table.is_text(header) and len(first_cells := _take_first_cells(table, header, 100)):
        if match_texts(first_cells, _CLOCK_DURATION).all():
            is_long = any((_parse_clock_durations(chunk, header) > 24).any() for chunk in table.iter_chunks())
            if not is_long and table.time_units.get_specified_unit(header) != "hours":
                cause = "may be a time of day or a time since the start. Add its date, or --time-unit hours."
                _refuse_filled_cells(table, header, cause)
            return "clock"
        if match_texts(first_cells, _TIMESTAMP_LIKE).mean() >= 0.5:
            return "timestamps"
    table.check_rows(
        header,
        lambda chunk: np.isnan(_parse_plain_numbers(chunk, header)) & ~chunk.compute_blank_mask(header),
        INVALID_TIME_CAUSE,
    )
    unit = _resolve_unit(table, header, max_is_duration)

    def compute_excess_mask(chunk: UserTable) -> np.ndarray:
        return _parse_plain_numbers(chunk, header) / UNITS_PER_HOUR[unit] > _MAX_PLAUSIBLE_HOURS

    if (
        sum(
            2 * compute_excess_mask(chunk).sum() - (~chunk.compute_blank_mask(header)).sum()
            for chunk in table.iter_chunks()
        )
        > 0
    ):
        cause = "is too large for hours since the stay's start. Write a date stored as a number as a timestamp."
        table.check_rows(header, compute_excess_mask, cause)
    return unit


def _parse_plain_numbers(chunk: UserTable, header: str) -> np.ndarray:
    if not chunk.is_text(header):
        return parse_numbers(chunk, header)
    return chunk.memoize_arrays(("plain numbers", header), lambda: {"numbers": parse_numbers(chunk, header)})["numbers"]


def _take_first_cells(table: UserTable, header: str, count: int) -> pd.Series:
    """Return the first `count` non-blank cells of a text column."""
    parts: list[pd.Series] = []
    for chunk in table.iter_chunks():
        codes, texts = chunk.encode_texts(header)
        parts.append(texts.take(codes[~chunk.compute_blank_mask(header)][:count]))
        if sum(map(len, parts)) >= count:
            break
    return pd.concat(parts).head(count)


def _refuse_filled_cells(table: UserTable, header: str, cause: str) -> None:
    table.check_rows(header, lambda chunk: ~chunk.compute_blank_mask(header), cause)


def _resolve_unit(table: UserTable, header: str, max_is_duration: bool) -> str:
    if header in table.duration_headers:
        return "hours"
    unit = table.time_units.get_specified_unit(header)
    table.notes[header] = unit or DEFAULT_UNIT_NOTE
    if unit:
        return unit
    id_header, lengths = table.find_id_header() or table.frame.columns[0], None
    for chunk in table.iter_chunks():
        codes, ids = chunk.factorize(id_header)
        maxima = np.full(len(ids), np.nan)
        np.fmax.at(maxima, codes, _parse_plain_numbers(chunk, header))
        chunk_lengths = pd.Series(maxima, ids)
        lengths = (
            chunk_lengths if lengths is None else pd.concat([lengths, chunk_lengths]).groupby(level=0, sort=False).max()
        )
    assert lengths is not None
    is_varied = table.sample_cells(header).nunique() > 2
    return table.time_units.guess_unit(header, lengths.dropna(), max_is_duration, is_varied)


def parse_durations(table: UserTable, header: str) -> np.ndarray:
    """Return each row's duration in hours. Numbers without a unit add a question: their size does not show it."""
    if match_texts(table.sample_cells(header), _CLOCK_DURATION).all():
        return _parse_clock_durations(table, header)
    table.check_rows(
        header,
        lambda chunk: ~(_parse_plain_numbers(chunk, header) >= 0) & ~chunk.compute_blank_mask(header),
        "is not a valid duration. Write a number >= 0.",
    )
    unit = table.summarize(("duration unit", header), lambda: _resolve_duration_unit(table, header))
    return _parse_plain_numbers(table, header) / UNITS_PER_HOUR[unit]


def _resolve_duration_unit(table: UserTable, header: str) -> str:
    specified_unit = parse_time_units(table.time_units.flag_values).get(normalize_header(header))
    unit = "hours" if header in table.duration_headers else specified_unit or get_named_time_unit(header)
    if unit is None:
        answers = [format_time_unit(header, name) for name in ("minutes", "hours", "seconds", "days")]
        table.add_question(f"{table.format_column(header)} contains durations with no unit.", *answers)
    table.notes[header] = unit or ""
    return unit or "minutes"


def _parse_clock_durations(table: UserTable, header: str) -> np.ndarray:
    table.check_rows(
        header,
        lambda chunk: ~match_cells(chunk, header, _CLOCK_DURATION) & ~chunk.compute_blank_mask(header),
        "is not hours:minutes, as the other rows are. Correct it.",
    )

    def parse() -> dict[str, np.ndarray]:
        codes, texts = table.factorize(header)
        is_valid, hours = match_texts(texts, _CLOCK_DURATION), np.full(len(texts), np.nan)
        durations = texts[is_valid].str.replace(r"^(-?[0-9]+:[0-9]+)$", r"\1:00", regex=True)
        hours[is_valid] = pd.to_timedelta(durations) / pd.Timedelta(hours=1)
        return {"hours": hours[codes]}

    return table.memoize_arrays(("clock", header), parse)["hours"]
