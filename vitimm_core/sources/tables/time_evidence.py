"""Infers for each variable whether 00:00 is a time or a date, and whether a blank result time means pending.

The evidence is counted over all chunks of a table before any of them is converted.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vitimm_core.errors import format_names
from vitimm_core.sources.readers.timestamps import Timestamps
from vitimm_core.sources.tables.times import TimeColumn
from vitimm_core.sources.tables.user_table import UserTable

# A variable or kind of study with fewer rows is too small to show how its times are recorded.
_MIN_GROUP_ROW_COUNT = 20
# Times rounded to every fourth hour put a sixth of the rows at midnight.
_MAX_TIMED_FRACTION = 0.2
_MIN_DATED_FRACTION = 0.75
_MIN_CLOCK_COUNT = 5
_MIN_MIDNIGHT_RATIO = 4
_MINUTES_PER_DAY = 1440


class TimedRows(NamedTuple):
    """Some `rows` of a chunk's `timestamps`. `stay_indices` and `codes`, the variables, have an entry for each."""

    timestamps: Timestamps
    rows: np.ndarray
    stay_indices: np.ndarray
    codes: np.ndarray

    def compute_clock_mask(self) -> np.ndarray:
        """Return True for each row that states a time of day."""
        return ~self.timestamps.is_date_only[self.rows] & self.timestamps.times.notna()[self.rows]

    def compute_group_keys(self, mask: np.ndarray) -> np.ndarray:
        """Return an integer for the variable and the stay of each row that `mask` selects."""
        return self.codes[mask].astype(np.int64) << 32 | self.stay_indices[mask]


class _KeyCounter:
    """Counts integer keys, in memory proportional to the number of distinct ones."""

    def __init__(self) -> None:
        self.keys, self.counts = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add_keys(self, keys: np.ndarray) -> None:
        keys, counts = np.unique(keys, return_counts=True)
        indices = np.searchsorted(self.keys, keys)
        is_new = np.append(self.keys, -1)[indices] != keys
        self.counts[indices[~is_new]] += counts[~is_new]
        if is_new.any():
            self.keys = np.insert(self.keys, indices[is_new], keys[is_new])
            self.counts = np.insert(self.counts, indices[is_new], counts[is_new])


class DateEvidence:
    """Decides where 00:00 in one column of timestamps stands for a date, and so counts from 24 hours later.

    A stay's midnights are dates if nearly all its rows of that variable are at midnight. The exception is a variable
    that is known to have times of day, from this file or from the run's training data, so that a stay is read the same
    way alone. All of a variable's midnights are dates if 00:00 is far more frequent than any other time of day.
    Both decisions are stored in the table's `has_times_by_key`, as `ROLE/VARIABLE` and `dated ROLE/VARIABLE`.

    Call `count_rows` for each chunk, `decide_variables`, `count_stay_rows` for each chunk if that returned True,
    and `decide_stays`. Then `compute_date_mask` applies.
    """

    def __init__(self, variables: pd.Index, role: str) -> None:
        self._variables, self._role = variables, role
        self._clock_counts, self._midnight_counts = np.zeros((2, len(variables)))
        self._is_timed, self._is_dated, self._is_undecided = np.zeros((3, len(variables)), bool)
        self._minutes, self._stay_clocks, self._stay_midnights = _KeyCounter(), _KeyCounter(), _KeyCounter()
        self._dated_group_keys = np.zeros(0, np.int64)

    def count_rows(self, part: TimedRows) -> None:
        is_midnight, has_clock = part.timestamps.is_midnight[part.rows], part.compute_clock_mask()
        self._clock_counts += np.bincount(part.codes[has_clock], minlength=len(self._variables))
        self._midnight_counts += np.bincount(part.codes[is_midnight], minlength=len(self._variables))
        mask = has_clock & ~is_midnight
        minutes = part.timestamps.times.asi8[part.rows[mask]] // 60_000_000 % _MINUTES_PER_DAY
        self._minutes.add_keys(part.codes[mask].astype(np.int64) * _MINUTES_PER_DAY + minutes)

    def decide_variables(self, table: UserTable) -> bool:
        """Return whether the midnights of some variable must be decided for each stay."""
        if not self._clock_counts.any() and not table.timed_variables:
            return False
        clock_counts, midnight_counts, keys = self._clock_counts, self._midnight_counts, self._list_keys()
        is_timed = (clock_counts >= _MIN_GROUP_ROW_COUNT) & (midnight_counts <= _MAX_TIMED_FRACTION * clock_counts)
        is_timed |= (midnight_counts < _MIN_CLOCK_COUNT) & keys.isin(table.timed_variables)
        max_counts = np.zeros(len(keys), np.int64)
        np.maximum.at(max_counts, self._minutes.keys // _MINUTES_PER_DAY, self._minutes.counts)
        self._is_dated = (midnight_counts >= _MIN_GROUP_ROW_COUNT) & (
            midnight_counts > _MIN_MIDNIGHT_RATIO * max_counts
        )
        self._is_dated |= ("dated " + keys).isin(table.timed_variables)
        self._is_timed = is_timed & ~self._is_dated
        self._is_undecided = (midnight_counts > 0) & ~is_timed & ~self._is_dated
        return bool(self._is_undecided.any())

    def count_stay_rows(self, part: TimedRows) -> None:
        if (mask := self._is_undecided[part.codes]).any():
            self._stay_clocks.add_keys(part.compute_group_keys(mask & part.compute_clock_mask()))
            self._stay_midnights.add_keys(part.compute_group_keys(mask & part.timestamps.is_midnight[part.rows]))

    def decide_stays(self, table: UserTable) -> None:
        if not self._clock_counts.any() and not self._is_timed.any():
            return
        group_keys, midnights = self._stay_midnights.keys, self._stay_midnights.counts
        clocks = self._stay_clocks.counts[np.searchsorted(self._stay_clocks.keys, group_keys)]
        is_mixed = (clocks >= _MIN_CLOCK_COUNT) & (midnights >= _MIN_DATED_FRACTION * clocks)
        self._dated_group_keys = group_keys[(midnights == clocks) | is_mixed]
        keys, has_midnights = self._list_keys(), self._midnight_counts > 0
        has_dates = self._is_dated & has_midnights
        has_dates[self._dated_group_keys >> 32] = True
        table.has_times_by_key |= {
            f"dated {keys[code]}": bool(self._is_dated[code]) for code in has_midnights.nonzero()[0]
        }
        table.has_times_by_key |= dict.fromkeys(keys[self._is_timed], True) | dict.fromkeys(keys[has_dates], False)

    def compute_date_mask(self, part: TimedRows) -> np.ndarray:
        """Return a boolean mask over `part.rows`: True where 00:00 stands for a date."""
        is_midnight = part.timestamps.is_midnight[part.rows]
        date_mask = is_midnight & self._is_dated[part.codes]
        if len(self._dated_group_keys):
            keys = part.compute_group_keys(mask := is_midnight & self._is_undecided[part.codes])
            date_mask[mask] = (
                self._dated_group_keys.take(np.searchsorted(self._dated_group_keys, keys), mode="clip") == keys
            )
        return date_mask

    def _list_keys(self) -> pd.Index:
        return f"{self._role}/" + self._variables.astype(str)


def compute_date_mask(
    column: TimeColumn, rows: np.ndarray, stay_indices: np.ndarray, variables: pd.Categorical, role: str
) -> np.ndarray:
    """Apply `DateEvidence` to `rows` of a table in memory. `stay_indices` and `variables` have an entry for each."""
    if not isinstance(column.values, Timestamps) or not len(rows):
        return np.zeros(len(rows), bool)
    part, evidence = (
        TimedRows(column.values, rows, stay_indices, variables.codes),
        DateEvidence(variables.categories, role),
    )
    evidence.count_rows(part)
    evidence.decide_variables(column.table)
    evidence.count_stay_rows(part)
    evidence.decide_stays(column.table)
    return evidence.compute_date_mask(part)


class PendingEvidence:
    """Decides that a blank result time means a pending result in each group that has any result time.

    A group is a variable or a kind of study, and `role` is `known` or `text_known`. A group under
    `_MIN_GROUP_ROW_COUNT` rows also counts as having result times if the table's `timed_variables` says so.
    """

    def __init__(self, groups: pd.Index, role: str) -> None:
        self._groups, self._role = groups, role
        self._row_counts, self._has_times = np.zeros(len(groups), np.int64), np.zeros(len(groups), bool)

    def count_rows(self, known_mask: np.ndarray, codes: np.ndarray) -> None:
        """`known_mask` is True for each row of a chunk that has a result time, and `codes` has each row's group."""
        self._row_counts += np.bincount(codes, minlength=len(self._groups))
        self._has_times[codes[known_mask]] = True

    def decide_groups(self, table: UserTable) -> None:
        """Store the decisions in the table's `has_times_by_key`, once all chunks are counted."""
        role, keys = self._role, f"pending {self._role}/" + self._groups.astype(str)
        has_column = bool(table.find_header(role)) or table.has_per_variable_column(role)
        has_column |= table.type == "events" and bool(table.find_header("duration"))
        is_small = has_column & (self._row_counts < _MIN_GROUP_ROW_COUNT)
        self._has_times |= is_small & keys.isin(table.timed_variables)
        table.has_times_by_key |= dict.fromkeys(keys[is_small], False) | dict.fromkeys(keys[self._has_times], True)
        if (header := table.find_header(role)) and table.type == "studies" and not self._has_times.all():
            table.notes[header] = f"blank for {format_names(list(self._groups[~self._has_times]))}: taken as no delay"

    def set_pending_to_infinity(self, table: UserTable, hours: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return a chunk's result times `hours` with infinity for each pending result, and count those."""
        is_pending = np.isnan(hours) & self._has_times[codes]
        noun = "reports" if self._role == "text_known" else table.type
        table.dropped[f"{noun} withheld because the time they became known is blank"] += int(is_pending.sum())
        return np.where(is_pending, np.inf, hours)


def set_pending_to_infinity(table: UserTable, role: str, hours: np.ndarray, groups: pd.Categorical) -> np.ndarray:
    """Apply `PendingEvidence` to a table in memory. `hours` is when each row became known, or NaN."""
    evidence = PendingEvidence(groups.categories, role)
    evidence.count_rows(~np.isnan(hours), groups.codes)
    evidence.decide_groups(table)
    return evidence.set_pending_to_infinity(table, hours, groups.codes)
