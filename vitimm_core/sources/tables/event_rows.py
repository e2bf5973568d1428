"""The columns that long and wide events tables share: each row's stay, kind, times and status."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from vitimm_core.data.reading import UNREAD
from vitimm_core.sources.readers.categories import parse_keywords
from vitimm_core.sources.readers.chunk_store import Arrays
from vitimm_core.sources.readers.headers import contains_header, has_name
from vitimm_core.sources.readers.timestamps import Timestamps
from vitimm_core.sources.tables.doses import StatusFilter
from vitimm_core.sources.tables.header_patterns import USUAL_NAMES
from vitimm_core.sources.tables.row_mapping import RowStayMapping, map_rows_to_stays
from vitimm_core.sources.tables.times import NO_START_CAUSE, TimeColumn, parse_durations, parse_times
from vitimm_core.sources.tables.unread_columns import is_time_column
from vitimm_core.sources.tables.user_table import UserTable

KINDS = ["measurement", "medication", "diagnosis"]
_KIND_CODES = dict.fromkeys(("medication", "medications", "med", "meds", "drug", "drugs"), 1)
_KIND_CODES |= dict.fromkeys(("diagnosis", "diagnoses"), 2)


class EventRows:
    """All rows of an events table. Construction checks their times, and makes each decision that needs all of them.

    It also updates `stays` in place with any discharge or death times that were joined to the rows.
    """

    def __init__(self, table: UserTable, stays: pd.DataFrame, stay_headers: set[str], cutoff_hours: float) -> None:
        self.table, self.stays, self.cutoff_hours = table, stays, cutoff_hours
        self.stay_dtype = pd.CategoricalDtype(stays["stay_id"])
        self.time_headers = {"hours": [table.require_header("time")]}
        """The columns from which `hours`, `known_hours` and `end_hours` are computed."""
        self.time_headers |= {f"{role}_hours": table.find_nonempty_headers(role) for role in ("known", "end")}
        self.duration_header = table.find_nonempty_header("duration")
        self.has_joined_end = np.zeros(len(stays), bool)
        """True for each stay whose rows have the stay's own end in the column `end`."""
        # This pass stores each row's stay, before the stays' ends change.
        self.has_measurements = any([chunk.is_measurement.any() for chunk in self.iter_chunks()])  # noqa: C419
        for header in (header for headers in self.time_headers.values() for header in headers):
            self.check_starts(header)
        self._read_joined_stay_times(stay_headers)
        if self.time_headers["end_hours"]:
            self._find_joined_ends()
            self._check_ends()
        if self.duration_header:
            parse_durations(next(table.iter_chunks()), self.duration_header)
        self.status_filter = StatusFilter(table)
        if self.status_filter.headers:
            for chunk in self.iter_chunks():
                chunk.compute_keep_mask()
            self.status_filter.add_questions()

    def iter_chunks(self) -> Iterator["RowChunk"]:
        return (RowChunk(self, chunk) for chunk in self.table.iter_chunks())

    def check_starts(self, header: str) -> None:
        """Raise `UserError` unless the column is valid, and each of its timestamps has a start to count from."""
        first_chunk, lacks_start = next(self.iter_chunks()), self.stays["start"].isna().to_numpy()
        if not isinstance((column := first_chunk.parse_times(header)).values, Timestamps):
            return
        column.align_starts(self.stays["start"])
        if lacks_start.any():
            self.table.check_rows(
                header,
                lambda table: (chunk := RowChunk(self, table)).mark_rows(lacks_start[chunk.row_map.stay_indices]),
                NO_START_CAUSE,
            )

    def _read_joined_stay_times(self, stay_headers: set[str]) -> None:
        """Update `stays` from the columns that are named like a discharge or death time."""
        table = self.table
        for header in table.list_unmapped_headers():
            for role, column in (("end", "end_hours"), ("outcome_time", "outcome_hours")):
                if not has_name(header, USUAL_NAMES["stays"][role]) or not is_time_column(table, header):
                    continue
                if contains_header(stay_headers, header) or not table.find_header("stay_id"):
                    table.role_overrides[header] = UNREAD, "is a column of the stays"
                    continue
                self.check_starts(header)
                earliest_hours = self.stays[column].to_numpy(float, copy=True)
                for chunk in self.iter_chunks():
                    hours = chunk.row_map.compute_hours(parse_times(chunk.table, header, end_of_day=False))
                    np.fmin.at(earliest_hours, chunk.row_map.stay_indices, hours)
                self.stays[column] = earliest_hours
                table.role_overrides[header] = f"the stay's {role}", ""

    def _find_joined_ends(self) -> None:
        """Set `has_joined_end`, and update the ends of those stays."""
        stay_count = len(self.stays)
        first_hours, last_hours, first_ends, last_ends = np.full((4, stay_count), np.nan)
        row_counts, blank_counts, measurement_counts = np.zeros((3, stay_count))
        for chunk in self.iter_chunks():
            indices, hours, ends = chunk.row_map.stay_indices, *map(chunk.compute_hours, ("hours", "end_hours"))
            for minima, maxima, values in ((first_hours, last_hours, hours), (first_ends, last_ends, ends)):
                np.fmin.at(minima, indices, values)
                np.fmax.at(maxima, indices, values)
            row_counts += np.bincount(indices, minlength=stay_count)
            blank_counts += np.bincount(indices, np.isnan(ends), stay_count)
            measurement_counts += np.bincount(indices, chunk.is_measurement, stay_count)
        stay_ends = self.stays["end_hours"].to_numpy(float)
        is_constant = (first_ends == last_ends) & (blank_counts == 0)
        is_stay_end, has_several_times = np.isclose(first_ends, stay_ends), first_hours < last_hours
        is_joined = is_constant & (measurement_counts > 0) & (has_several_times | is_stay_end)
        # An infusion can run until the stay's end, so doses alone indicate a join only if every stay shows it.
        is_explained = (is_constant & is_stay_end) | (blank_counts == row_counts)
        if is_explained.all() and (is_constant & has_several_times).any():
            is_joined = is_constant
        description = f"values of the events' column '{self.time_headers['end_hours'][0]}', which is each stay's end"
        self.table.dropped[description] += int(row_counts[is_joined].sum())
        self.stays["end_hours"] = np.where(is_joined, np.fmin(stay_ends, first_ends), stay_ends)
        self.has_joined_end = is_joined

    def _check_ends(self) -> None:
        time_header, end_header = self.time_headers["hours"][0], self.time_headers["end_hours"][0]

        def compute_early_mask(table: UserTable) -> np.ndarray:
            chunk = RowChunk(self, table)
            starts, ends = chunk.parse_times(time_header).values, chunk.parse_times(end_header).values
            # Allow 24 hours: a start that is a date has been moved to its day's end, and an end at 00:00 may be later.
            tolerance = 0
            if isinstance(starts, Timestamps) and isinstance(ends, Timestamps):
                tolerance = 24 * (starts.is_date_only | ends.is_midnight)[chunk.row_map.rows]
            return chunk.mark_rows(chunk.stated_ends < chunk.compute_hours("hours") - tolerance)

        cause = "is before its row's time. A numeric end counts from the stay's start too."
        self.table.check_rows(end_header, compute_early_mask, cause)


class RowChunk:
    """One chunk of `EventRows`. Its arrays have an entry for each pair of `row_map`, and are computed on demand."""

    def __init__(self, all_rows: EventRows, table: UserTable) -> None:
        self.all_rows, self.table = all_rows, table

    def parse_times(self, header: str) -> TimeColumn:
        is_time = header == self.all_rows.time_headers["hours"][0]
        return parse_times(self.table, header, required=is_time, max_is_duration=is_time)

    @cached_property
    def row_map(self) -> RowStayMapping:
        stays = self.all_rows.stays

        def map_rows() -> Arrays:
            time_column = self.parse_times(self.all_rows.time_headers["hours"][0])
            row_map = map_rows_to_stays(self.table, stays, time_column, self.all_rows.cutoff_hours)
            order = np.argsort(row_map.rows, kind="stable")
            # Differences compress to almost nothing.
            steps = np.diff(row_map.rows[order], prepend=0)
            return {"row_steps": steps.astype(np.int32), "stays": row_map.stay_indices[order].astype(np.int32)}

        arrays = self.table.memoize_arrays("row map", map_rows)
        return RowStayMapping(self.table, stays["start"], arrays["row_steps"].cumsum(), arrays["stays"])

    def mark_rows(self, pair_mask: np.ndarray) -> np.ndarray:
        """Return a mask over the chunk's rows: True for the row of each pair that `pair_mask` selects."""
        return np.bincount(self.row_map.rows[pair_mask], minlength=self.table.row_count) > 0

    def compute_hours(self, name: str) -> np.ndarray:
        """Return the latest of the columns `time_headers[name]`, in hours since the stay's start."""
        headers = self.all_rows.time_headers[name]
        return self.table.memoize(name, lambda: self.row_map.compute_hours(*map(self.parse_times, headers)))

    @cached_property
    def kind_codes(self) -> np.ndarray:
        """Indices into `KINDS`."""
        if (header := self.table.find_nonempty_header("kind")) is None:
            return np.zeros(len(self.row_map.rows), np.int8)
        words = self.table.memoize(("keywords", header), lambda: parse_keywords(self.table, header))
        codes = np.array([_KIND_CODES.get(word, 0) for word in words.categories], np.int8)
        return codes[words.codes[self.row_map.rows]]

    @cached_property
    def is_measurement(self) -> np.ndarray:
        return self.kind_codes == KINDS.index("measurement")

    @cached_property
    def is_dose(self) -> np.ndarray:
        return self.kind_codes == KINDS.index("medication")

    @cached_property
    def durations(self) -> np.ndarray:
        """In hours; NaN where a row has none."""
        if (header := self.all_rows.duration_header) is None:
            return np.full(len(self.row_map.rows), np.nan)
        return parse_durations(self.table, header)[self.row_map.rows]

    @cached_property
    def stated_ends(self) -> np.ndarray:
        """The column `end` in hours; NaN where it is blank or is the stay's own end."""
        is_joined = self.all_rows.has_joined_end[self.row_map.stay_indices]
        return np.where(is_joined, np.nan, self.compute_hours("end_hours"))

    @cached_property
    def end_hours(self) -> np.ndarray:
        return np.fmax(self.stated_ends, self.compute_hours("hours") + self.durations)

    def compute_keep_mask(self) -> np.ndarray:
        """Return False for each pair that a status excludes."""
        status_filter, rows = self.all_rows.status_filter, self.row_map.rows
        if not status_filter.headers:
            return np.ones(len(rows), bool)

        def apply_statuses() -> Arrays:
            return {"mask": status_filter.compute_mask(self.table, rows, self.is_dose, ~np.isnan(self.end_hours))}

        return self.table.memoize_arrays("status", apply_statuses)["mask"]
