"""Vectorised look-ups by stay and time. Each frame has `stay` and `hours`, and `records` is sorted by them."""

from typing import Literal

import numpy as np
import pandas as pd

from vitimm_core.tasks.outcomes.base import PRE_ADMISSION_HOURS
from vitimm_core.tasks.sample_index import HOUR_DECIMALS


def count_preceding(
    records: pd.DataFrame, queries: pd.DataFrame, offset: float = 0, side: Literal["left", "right"] = "right"
) -> np.ndarray:
    """Return `np.searchsorted`'s index into `records` for each of `queries`, moved by `offset` hours."""

    def build_keys(frame: pd.DataFrame, offset: float) -> np.ndarray:
        # Complex numbers sort by their real and then their imaginary part.
        return frame["stay"].to_numpy() + 1j * np.round(frame["hours"].to_numpy() + offset, HOUR_DECIMALS)

    return np.searchsorted(build_keys(records, 0), build_keys(queries, offset), side)


def find_window_bounds(
    records: pd.DataFrame, queries: pd.DataFrame, first_offset: float, last_offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (starts, stops) of the records from `first_offset` to `last_offset` hours after each query, inclusive."""
    return count_preceding(records, queries, first_offset, "left"), count_preceding(records, queries, last_offset)


def find_last_values(records: pd.DataFrame, queries: pd.DataFrame, max_age_hours: float) -> np.ndarray:
    """Return the `value` of the stay's last record at or before each query, or NaN if it is older than the maximum."""
    starts, stops = find_window_bounds(records, queries, -max_age_hours, 0)
    return np.where(stops > starts, np.r_[np.nan, records["value"]][stops], np.nan)


def find_first_hours(records: pd.DataFrame, stay_count: int) -> np.ndarray:
    """Return the earliest `hours` in `records`, which need no order, for each of `stay_count` stays; or NaN."""
    first_hours = np.full(stay_count, np.nan)
    np.fmin.at(first_hours, records["stay"].to_numpy(np.int64), records["hours"].to_numpy(float))
    return first_hours


def drop_earlier_episodes(records: pd.DataFrame) -> pd.DataFrame:
    """Return the `records` that do not end more than `PRE_ADMISSION_HOURS` before their stay starts."""
    return records[np.fmax(records["hours"], records["end_hours"]) >= -PRE_ADMISSION_HOURS]


def merge_intervals(intervals: pd.DataFrame) -> pd.DataFrame:
    """Return the union of each stay's `intervals`, from `hours` to `end_hours`, sorted. The input needs no order."""
    intervals = intervals.sort_values(["stay", "hours"])
    previous_ends = intervals.groupby("stay")["end_hours"].cummax().groupby(intervals["stay"]).shift()
    is_start = ~(intervals["hours"].round(HOUR_DECIMALS) <= previous_ends.round(HOUR_DECIMALS))
    return intervals.groupby(is_start.cumsum().to_numpy()).agg({"stay": "first", "hours": "first", "end_hours": "max"})
