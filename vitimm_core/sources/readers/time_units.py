"""Resolution of the unit of numeric time columns: from `--time-unit`, the header, or the size of the values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from shlex import quote

import pandas as pd

from vitimm_core.data.reading import Question
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.readers.headers import get_named_time_unit, normalize_header

UNITS_PER_HOUR = {"seconds": 3600.0, "minutes": 60.0, "hours": 1.0, "days": 1 / 24}
DEFAULT_UNIT_NOTE = "plain numbers, taken for hours"
"""The `ColumnRole.note` of a numeric time column without a specified unit. Datasets store it."""
_MAX_MEDIAN_HOURS = 700
# A single stay can exceed `_MAX_MEDIAN_HOURS`, but not half a year.
_MAX_STAY_HOURS = 4380
_MAX_MEDIAN_MINUTES = 30 * 24 * 60
_MAX_MEDIAN_DAYS = 10
_MIN_STAY_COUNT = 20


def format_time_unit(header: str, unit: str) -> str:
    """Return the shell-quoted flag that sets `unit` for the column `header`."""
    return f"--time-unit {quote(f'{header}={unit}')}"


def parse_time_units(flag_values: Iterable[str]) -> dict[str, str]:
    """Parse values of `--time-unit [COLUMN=]UNIT` into units by normalized header. The default's key is empty."""
    units: dict[str, str] = {}
    for value in flag_values:
        header, _, unit = value.rpartition("=")
        if (unit := unit.strip().casefold()) not in UNITS_PER_HOUR:
            advice = "Write --time-unit UNIT or COLUMN=UNIT."
            raise make_unknown_name_error("time unit", unit, UNITS_PER_HOUR, advice)
        if units.setdefault(normalize_header(header), unit) != unit:
            scope = header or "all columns"
            raise UserError(f"--time-unit gives two units for {scope}. Write COLUMN=UNIT for each column.")
    return units


@dataclass
class TimeUnits:
    """The units of the time columns of all tables that are read together, since one `--time-unit` covers them."""

    flag_values: Sequence[str] = ()
    """The values of `--time-unit`."""
    cutoff_hours: float = 48.0
    has_default_column: bool = False
    """Whether `--time-unit UNIT` applies to some column whose header does not name another unit."""
    _guesses: dict[str, tuple[str, str, float]] = field(default_factory=dict)
    """For each column that is probably not in hours: the guessed unit, the evidence, and the median stay length."""
    _hour_headers: set[str] = field(default_factory=set)
    """The columns whose stay lengths are plausible in hours."""
    _long_headers: set[str] = field(default_factory=set)
    """The columns with large values that are not stay lengths, and so are no evidence of their unit."""
    _short_headers: set[str] = field(default_factory=set)
    """The same, for small values."""

    def register_columns(self, headers: Iterable[str]) -> None:
        """Record the `headers` of numeric time columns, before any of them is parsed."""
        default = parse_time_units(self.flag_values).get("")
        self.has_default_column |= any(get_named_time_unit(header) in (None, default) for header in headers)

    def get_specified_unit(self, header: str) -> str | None:
        """Return the unit that `--time-unit` sets for `header`, or None.

        A unit in the header overrides `--time-unit UNIT` if that flag applies to some other column.
        """
        units, named_unit = parse_time_units(self.flag_values), get_named_time_unit(header)
        if column_unit := units.get(normalize_header(header)):
            return column_unit
        if named_unit and named_unit != units.get("", named_unit) and self.has_default_column:
            return None if named_unit == "hours" else named_unit
        return units.get("")

    def guess_unit(self, header: str, lengths: pd.Series, max_is_duration: bool, is_varied: bool) -> str:
        """Guess the unit of a column that has no specified unit. Any guess but hours becomes a question.

        Args:
            header: The column's header.
            lengths: The column's maximum within each stay, in the unknown unit.
            max_is_duration: Whether that maximum approximates the stay's length. A death can be months later.
            is_varied: False if the column has at most two values, as with one snapshot of each stay.
        """
        named_unit, median_length = get_named_time_unit(header), lengths.median()
        is_short = (
            not named_unit
            and 0 < median_length < min(_MAX_MEDIAN_DAYS, self.cutoff_hours / 4)
            and lengths.quantile(0.9) < self.cutoff_hours / 2
        )
        is_long = median_length > max(_MAX_MEDIAN_HOURS, 10 * self.cutoff_hours)
        if named_unit and named_unit != "hours":
            self._guesses[header] = named_unit, f"the name '{header}' indicates {named_unit}", float("inf")
        elif is_long and (max_is_duration or median_length > 4 * _MAX_STAY_HOURS):
            unit = "minutes" if median_length <= _MAX_MEDIAN_MINUTES else "seconds"
            cause = f"'{header}' in hours makes the median stay {median_length / 24:,.0f} days long"
            self._guesses[header] = unit, cause, median_length
        elif is_short and max_is_duration and len(lengths) >= _MIN_STAY_COUNT and is_varied:
            cause = f"'{header}' in hours makes the median stay only {median_length:.2g} hours long"
            self._guesses[header] = "days", cause, median_length
        elif is_short and not max_is_duration:
            self._short_headers.add(header)
            return "days" if any(unit == "days" for unit, *_ in self._guesses.values()) else "hours"
        else:
            if is_long:
                self._long_headers.add(header)
            elif max_is_duration and not named_unit:
                self._hour_headers.add(header)
            return "hours"
        return self._guesses[header][0]

    def list_questions(self) -> list[Question]:
        """Return one question that covers all guessed units, or none if there are no guesses."""
        if not self._guesses:
            return []
        units, causes, lengths = zip(*self._guesses.values(), strict=True)
        if len(set(units)) == 1 and not self._hour_headers and not self.flag_values:
            guess_answer = f"--time-unit {units[0]}"
        else:
            guesses = dict.fromkeys(sorted(self._long_headers), units[0])
            guesses |= dict.fromkeys(sorted(self._short_headers) if "days" in units else (), "days")
            guesses |= dict(zip(self._guesses, units, strict=True))
            guess_answer = " ".join(format_time_unit(header, unit) for header, unit in guesses.items())
        hour_flags = " ".join(format_time_unit(header, "hours") for header in self._guesses)
        answers = [guess_answer, hour_flags if self.flag_values else "--time-unit hours"]
        cause = f"Numeric times are read as hours, but {'; '.join(causes)}."
        if any(_MAX_STAY_HOURS < length < float("inf") for length in lengths):
            cause += " A date stored as a number must be written as a timestamp."
        is_implausible = max(lengths) > _MAX_STAY_HOURS
        return [Question(message=cause, answers=answers, topic="column" if is_implausible else "statistics")]
