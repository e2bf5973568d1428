"""Rewrites timestamps that are stored as numbers, or split over two columns, as one text column."""

from functools import partial
from itertools import takewhile
from operator import eq

import numpy as np
import pandas as pd

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.headers import index_headers, normalize_header
from vitimm_core.sources.readers.numbers import is_numeric_column, parse_numbers
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, match_cells, match_texts
from vitimm_core.sources.readers.timestamps import is_timestamp_column, parse_timestamps
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE
from vitimm_core.sources.tables.header_patterns import is_birth_name, is_duration_name, is_id_name
from vitimm_core.sources.tables.user_table import UserTable

_TIME_ROLES = ("time", "known", "text_known", "end", "outcome_time", "start")
_CLOCK = r"(?i:(?:[01]?[0-9]|2[0-4]):[0-5][0-9](?::[0-9.]+)? ?(?:[ap]m)?)"
_COMPACT_TIMESTAMP = (
    r"((?:19|2[0-2])[0-9]{2})(0[1-9]|1[0-2])([0-3][0-9])"
    r"(?:([01][0-9]|2[0-3])([0-5][0-9])([0-5][0-9])?)?(?:\.0)?"
)
_SECONDS_PER_DAY = 86_400
# The epoch, seconds per unit and zone suffix of Excel, SAS, Stata and Unix timestamps.
_NUMERIC_FORMATS = (
    ("1899-12-30", _SECONDS_PER_DAY, ""),
    ("1960-01-01", _SECONDS_PER_DAY, ""),
    ("1960-01-01", 1, ""),
    ("1960-01-01", 0.001, ""),
    ("1970-01-01", 1, "Z"),
    ("1970-01-01", 0.001, "Z"),
)
_MAX_DELAY_DAYS = 90
_MIN_INTEGER_ROW_COUNT = 20
_MIN_PREFIX_LENGTH = 4


def register_time_columns(table: UserTable) -> None:
    """Normalize the table's time columns in place, and register the numeric ones with `table.time_units`."""
    roles = [role for role in _TIME_ROLES if role in ROLES_BY_TABLE[table.type]]
    time_headers = [header for role in roles for header in table.find_headers(role)]
    unmapped_headers = [header for header in table.list_unmapped_headers() if not is_id_name(header)]
    headers = [header for header in table.frame if header in (*time_headers, *unmapped_headers)]
    _merge_clock_columns(table, headers, time_headers)
    for header in headers:
        if header in table.frame and is_numeric_column(table, header):
            _decode_timestamps(table, header, has_role=header in time_headers)
    headers = [header for role in roles if role != "start" for header in table.find_nonempty_headers(role)]
    table.time_units.register_columns(header for header in headers if is_numeric_column(table, header))


def merge_date_columns(table: UserTable) -> None:
    """Merge each `X_date` into `X_time`. Where that has a full timestamp, the date is redundant and dropped."""
    headers, mapped_keys = index_headers(table.frame), index_headers(table.mapping.columns.values())
    for key, date_header in headers.items():
        header = headers.get(f"{key}time") or headers.get(key.removesuffix("date") + "time")
        is_pair = key.endswith("date") and key not in mapped_keys
        if not (is_pair and header and is_timestamp_column(table, date_header)):
            continue
        chunks = table.iter_chunks()
        if is_timestamp_column(table, header) or all(_compute_clock_mask(chunk, header).all() for chunk in chunks):
            table.merge_columns(date_header, header, partial(_complete_timestamps, date_header, header))


def _compute_clock_mask(chunk: UserTable, header: str) -> np.ndarray:
    """Return True where the cell is blank or a time of day."""
    is_clock = match_cells(chunk, header, _CLOCK) & ~match_cells(chunk, header, "24:.*")
    return is_clock | chunk.compute_blank_mask(header)


def _complete_timestamps(date_header: str, header: str, chunk: UserTable) -> pd.Series:
    timestamps = _join_date_and_clock(date_header, header, chunk)
    return chunk.get_clean_text(header).mask(_compute_clock_mask(chunk, header), timestamps)


def is_clock_column(table: UserTable, header: str) -> bool:
    """Return whether the column has times of day, such as 14:30, and is not named like a duration."""
    if not table.is_text(header) or is_duration_name(header) or not table.has_values(header):
        return False
    return bool(match_texts(table.sample_cells(header), _CLOCK).mean() > 0.9)


def _is_date_column(table: UserTable, header: str) -> bool:
    cells = table.sample_cells(header).str.removesuffix(" 00:00:00")
    return is_timestamp_column(table, header) and not match_texts(cells, ".*[0-9]:[0-9].*").any()


def _join_date_and_clock(date_header: str, clock_header: str, chunk: UserTable) -> pd.Series:
    dates = chunk.get_clean_text(date_header).str.removesuffix(" 00:00:00")
    return (dates + " " + chunk.get_clean_text(clock_header)).str.strip()


def _merge_clock_columns(table: UserTable, headers: list[str], time_headers: list[str]) -> None:
    """Merge each clock column with the date column that shares its prefix, is adjacent, or is the only one."""
    clock_headers = [header for header in headers if is_clock_column(table, header)]
    if not clock_headers:
        return
    date_headers = [header for header in headers if not is_birth_name(header) and _is_date_column(table, header)]
    is_only_pair = len(clock_headers) == 1 and date_headers == [table.find_header("time")]
    pairs = []
    for clock_header in clock_headers:
        for date_header in date_headers:
            common_length = sum(takewhile(bool, map(eq, normalize_header(clock_header), normalize_header(date_header))))
            prefix_length = common_length if common_length >= _MIN_PREFIX_LENGTH else 0
            distance = table.frame.columns.get_loc(clock_header) - table.frame.columns.get_loc(date_header)
            is_adjacent = distance == 1 or (distance == -1 and table.type in ("events", "studies"))
            if prefix_length or is_adjacent or is_only_pair:
                pairs.append((-prefix_length, abs(distance), -distance, clock_header, date_header))
    merged_headers: set[str] = set()
    for *_, clock_header, date_header in sorted(pairs):
        pair = [date_header, clock_header] if clock_header in time_headers else [clock_header, date_header]
        if merged_headers.isdisjoint(pair) and not set(pair) <= set(time_headers):
            merged_headers.update(pair)
            table.merge_columns(pair[0], pair[1], partial(_join_date_and_clock, date_header, clock_header))


def _decode_timestamps(table: UserTable, header: str, has_role: bool) -> None:
    """Decode YYYYMMDDHHMM, or any of `_NUMERIC_FORMATS` that puts most rows shortly after their `time`."""
    cells = table.sample_cells(header)
    if not len(cells) or not match_texts(cells, r"[0-9]{5,14}(?:[.,][0-9]+)?").all():
        return
    if match_texts(cells, _COMPACT_TIMESTAMP).all():
        # Eight digits in the stays are more often an id than a date.
        if has_role or table.type in ("events", "studies") or (cells.str.len() >= len("YYYYMMDDHHMM")).all():
            table.replace_column(header, partial(_expand_compact_timestamps, header))
            table.notes[header] = "digits read as a timestamp"
        return
    time_header = table.find_nonempty_header("time") if "time" in ROLES_BY_TABLE[table.type] else None
    if not time_header or not is_timestamp_column(table, time_header):
        return
    number_count, is_integer, match_counts = 0, True, np.zeros(len(_NUMERIC_FORMATS), int)
    for chunk in table.iter_chunks():
        numbers = parse_numbers(chunk, header, strict=False)
        try:
            times = parse_timestamps(chunk, time_header).times.tz_localize(None)
        except UserError:
            return  # The error is raised again when `time` is read.
        is_number = ~np.isnan(numbers)
        number_count += int(is_number.sum())
        is_integer &= bool((numbers[is_number] % 1 == 0).all())
        for index, (epoch, unit_seconds, _) in enumerate(_NUMERIC_FORMATS):
            delays = np.round(numbers * unit_seconds) - (times - pd.Timestamp(epoch)).total_seconds().to_numpy()
            match_counts[index] += (
                (delays > -2 * _SECONDS_PER_DAY) & (delays < _MAX_DELAY_DAYS * _SECONDS_PER_DAY)
            ).sum()
    if not number_count or (is_integer and not has_role and number_count < _MIN_INTEGER_ROW_COUNT):
        return
    if len(indices := np.flatnonzero(match_counts / number_count >= 0.9)):
        table.replace_column(header, partial(_format_numeric_timestamps, header, _NUMERIC_FORMATS[indices[0]]))
        table.notes[header] = f"numbers read as timestamps since {_NUMERIC_FORMATS[indices[0]][0]}"


def _expand_compact_timestamps(header: str, chunk: UserTable) -> pd.Series:
    codes, texts = chunk.factorize(header)
    texts = texts.str.replace(f"^{_COMPACT_TIMESTAMP}$", r"\1-\2-\3 \4:\5:\6", regex=True)
    return texts.str.rstrip(": ").take(codes)


def _format_numeric_timestamps(header: str, numeric_format: tuple[str, float, str], chunk: UserTable) -> pd.Series:
    epoch, unit_seconds, zone = numeric_format
    numbers = parse_numbers(chunk, header, strict=False)
    is_number = ~np.isnan(numbers)
    timestamps = np.datetime64(epoch, "s") + np.round(numbers[is_number] * unit_seconds).astype("m8[s]")
    strings = pd.Series(np.datetime_as_string(timestamps), dtype=TEXT_DTYPE) + zone
    if unit_seconds == _SECONDS_PER_DAY:
        strings = strings.str.removesuffix("T00:00:00")  # a whole day count is a date
    texts = chunk.get_text(header).copy()
    texts[is_number] = strings.array
    return texts
