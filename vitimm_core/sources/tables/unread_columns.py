"""Detects unread columns that could change the result (times, durations and units), and asks about each."""

import numpy as np

from vitimm_core.data.reading import Topic, format_study_field
from vitimm_core.sources.readers.headers import get_named_time_unit, has_words
from vitimm_core.sources.readers.numbers import is_numeric_column, parse_numbers
from vitimm_core.sources.readers.raw_table import match_texts
from vitimm_core.sources.readers.time_units import format_time_unit
from vitimm_core.sources.readers.timestamps import is_timestamp_column
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE
from vitimm_core.sources.tables.header_patterns import (
    is_admission_name,
    is_birth_name,
    is_delay_name,
    is_duration_name,
    is_id_name,
    is_time_name,
)
from vitimm_core.sources.tables.time_normalization import is_clock_column
from vitimm_core.sources.tables.user_table import UserTable

_DEATH_WORDS = r"death|died|dead|deceas|expir|outcome|event|onset|surviv|\bdod\b"
_END_WORDS = r"disch|\bout|\bend|\bleft\b|leave|exit|transfer|censor|stop|depart|clos|finish|until"
_START_WORDS = r"admi|arriv|start|begin|began|\bin\b|entry|enter|order|collect|drawn"
RESULT_WORDS = r"result|verif|store|report|releas|avail|known|enter|entry|file|sign|valid|final|issue|post|auth"
_UNIT = (
    r"(?i:(?:[mµμunpk]|mc)?(?:g|mol|eq|iu|u|l|units?|unit\(s\))(?:/[\w.µμ]+)*|mm ?hg|cm ?h2o|kpa|bpm|%|°[cf]|deg ?[cf]"
    r"|\w*/min|.*10[\^*e]?[0-9]+/\w+)"
)
# A bound, a pair, or a number with a flag or a unit. 10^9/L and 10*3/uL are units.
_RESULT = r"[<>≤≥]=? ?[0-9].*|[0-9]+ ?/ ?[0-9]+.*|-?[0-9]+(?:[.,][0-9]+)?(?:%| [^0-9/].*| 10[\^*e].*)"
_NON_DURATION_WORDS = (
    r"\b(rate|per|pro|m?c?[glu]|kg|iu|units?|mmol|meq|ref|reference|range|norm\w*|low\w*|limit|value"
    r"|los|stay|age|week|weekday|of|since)\b"
)
# Excel's day counts of the years 2000 to 2039, with a time of day.
_EXCEL_TIMESTAMP = r"(?:3[6-9]|4[0-9]|5[01])[0-9]{3}[.,][0-9]{3,}"
_MIN_ROW_COUNT = 30
_SAMPLE_ROW_COUNT = 5000
_LEAKAGE_RISK = "Values that end, or become known, after the cut-off would reach the model."


def is_time_column(table: UserTable, header: str) -> bool:
    """Return whether the column has timestamps, or has numbers and is named like a time."""
    if is_timestamp_column(table, header):
        return not is_id_name(header)
    event_words, cells = f"{_DEATH_WORDS}|{_END_WORDS}", table.sample_cells(header)
    if table.type in ("events", "studies"):
        event_words += rf"|{RESULT_WORDS}|since|elapsed|^\w+$"
        is_excel = len(cells) >= _MIN_ROW_COUNT and match_texts(cells, _EXCEL_TIMESTAMP).mean() > 0.9
        if is_excel or is_clock_column(table, header):
            return True
    if not is_time_name(header, event_words) or not len(cells):
        return False
    if table.type != "events" and match_texts(cells, "(?i:[01]|true|false)").all():
        return False
    return is_numeric_column(table, header) or bool(match_texts(cells, r"-?\d+:\d\d(:\d\d)?").all())


def is_duration_column(table: UserTable, header: str, is_long: bool) -> bool:
    """Return whether a column of the events has durations.

    In a wide table (not `is_long`) without a `kind`, only a delay counts, since most durations are variables.
    """
    cells = table.sample_cells(header)
    if not len(cells) or not (is_numeric_column(table, header) or match_texts(cells, r"\d+(:\d\d){1,2}").all()):
        return False
    if not is_long and not table.find_nonempty_header("kind"):
        return is_delay_name(header)
    is_minimum = has_words(header, r"\bmin\b") and any(has_words(name, r"\bmax\b") for name in table.frame)
    has_time_unit = is_long and get_named_time_unit(header) and not is_minimum
    return is_duration_name(header) or bool(
        has_time_unit
        and not has_words(header, _NON_DURATION_WORDS)
        and not is_time_column(table, header)
        and not is_delayed_time_column(table, header)
    )


def is_unit_column(table: UserTable, header: str) -> bool:
    """Return whether most of a sample of the cells are units of measurement, or some are and the header says so."""
    cells = table.sample_cells(header)
    min_fraction = 0.1 if has_words(header, r"\b(units?|uom|einheit|unidad|unité|eenheid)\b") else 0.5
    # Single letters do not count, because a column of abnormal flags has L for low.
    return len(cells) > 0 and match_texts(cells, _UNIT)[cells.str.len() > 1].sum() > len(cells) * min_fraction


def is_result_column(table: UserTable, header: str) -> bool:
    """Return whether most of a sample of the cells are results that are not plain numbers, such as 105/70 or 6.8 H."""
    cells = table.sample_cells(header)
    is_applicable = len(cells) > 0 and not table.is_legacy and not table.is_dose_table
    return is_applicable and bool(match_texts(cells, _RESULT).mean() > 0.5)


def is_delayed_time_column(table: UserTable, header: str) -> bool:
    """Return whether a numeric column is each row's `time` plus a delay, regardless of its name."""
    time_header = table.find_nonempty_header("time")
    if not time_header or not is_numeric_column(table, time_header) or not is_numeric_column(table, header):
        return False
    sample = table.sample_rows(_SAMPLE_ROW_COUNT, [time_header, header])
    times, values = (parse_numbers(sample, name, strict=False) for name in (time_header, header))
    is_pair = ~np.isnan(times + values)
    times, values = times[is_pair], values[is_pair]
    if len(times) < _MIN_ROW_COUNT or not times.std() or not values.std():
        return False
    slope = np.cov(times, values)[0, 1] / times.var(ddof=1)
    is_correlated = slope * times.std() / values.std() > 0.4
    return bool(is_correlated and 0.7 < slope < 1.4 and (values >= times).mean() > 0.95)


def add_unread_column_questions(table: UserTable, headers: list[str]) -> None:
    """Add a question for each of `headers` that has times or, in the events, durations or units."""
    is_events = table.type == "events"
    for header in headers:
        if is_birth_name(header) or is_admission_name(header):
            continue
        if is_events and is_duration_column(table, header, is_long=True):
            add_duration_question(table, header)
        elif is_time_column(table, header):
            add_time_question(table, header)
        elif not is_id_name(header) and is_delayed_time_column(table, header):
            add_time_question(table, header, topic="statistics")
        elif is_events and not table.find_nonempty_header("unit") and is_unit_column(table, header):
            cause = f"{table.format_column(header)} contains units, and is not read. Units would be mixed."
            table.add_question(cause, table.format_mapping("unit", header), table.format_ignore(header))


def add_duration_question(table: UserTable, header: str, *extra_answers: str) -> None:
    """Add the question whether to read `header` as `duration`. `extra_answers` come last."""
    answers = [] if table.find_nonempty_header("duration") else [table.format_mapping("duration", header)]
    has_unit = get_named_time_unit(header) or header in table.duration_headers
    if answers and not has_unit and is_numeric_column(table, header):
        answers = [f"{answers[0]} {format_time_unit(header, unit)}" for unit in ("minutes", "hours")]
    cause = f"{table.format_column(header)} contains durations, and is not read. {_LEAKAGE_RISK}"
    table.add_question(cause, *answers, table.format_ignore(header), *extra_answers)


def add_time_question(table: UserTable, header: str, *extra_answers: str, topic: Topic = "column") -> None:
    """Add the question which time role `header` has, with the likeliest answer first and `extra_answers` last."""
    if is_stay_level := table.type in ("stays", "labels"):
        risk = "A stay that ends, or whose outcome occurs, before the cut-off must be excluded."
        roles = ["outcome_time", "end"] if has_words(header, _DEATH_WORDS) else ["end", "outcome_time"]
    elif table.type == "studies" and not table.find_nonempty_header("time"):
        risk, roles = "The studies have no column 'time', so no cut-off would apply.", ["time"]
    else:
        risk = _LEAKAGE_RISK
        roles = ["end", "known"] if has_words(header, _END_WORDS) else ["known", "end", "text_known"]
    answers = [
        _format_time_mapping(table, role, header)
        for role in roles
        if role in ROLES_BY_TABLE[table.type] and not table.find_nonempty_header(role)
    ]
    is_recognized = has_words(header, f"{_DEATH_WORDS}|{_END_WORDS}|{RESULT_WORDS}") or "time" in roles
    is_start = has_words(header, _START_WORDS) and not is_recognized
    # One timestamp on nearly all rows is a placeholder, such as 2100-12-31, or the time of the export.
    cells = table.sample_cells(header)
    is_constant = len(cells) >= _MIN_ROW_COUNT and cells.value_counts(normalize=True).max() > 0.9
    is_placeholder = is_constant and is_timestamp_column(table, header) and not is_stay_level and "time" not in roles
    answers.insert(0 if is_start or is_placeholder else len(answers), table.format_ignore(header))
    if table.type == "studies" and is_numeric_column(table, header):  # a measurement, such as a deceleration time
        answers.append(format_study_field(header))
    cause = f"{table.format_column(header)} contains times, and is not read. {risk}"
    table.add_question(cause, *answers, *extra_answers, topic=topic, header=header if is_stay_level else "")


def _format_time_mapping(table: UserTable, role: str, header: str) -> str:
    """Return the `--column` flag, with the unit that `header` names, which would otherwise be a second question."""
    flag, unit = table.format_mapping(role, header), get_named_time_unit(header) or "hours"
    if unit == "hours" or not is_numeric_column(table, header) or table.time_units.get_specified_unit(header):
        return flag
    return f"{flag} {format_time_unit(header, unit)}"
