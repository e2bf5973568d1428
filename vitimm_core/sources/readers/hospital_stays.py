"""Derives stays, their facts and death in hospital from a health record that lists admissions and unit transfers.

All times are naive `pl.Datetime("us")` in one time zone. A time that is only a date is that day's midnight.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import pandas as pd
import polars as pl

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.published_csv import compute_hours_since
from vitimm_core.sources.readers.row_filters import filter_rows

MAX_TRANSFER_GAP = timedelta(minutes=5)
"""ICU intervals of one patient that are at most this far apart are one stay."""
MAX_ADMISSION_GAP = timedelta(hours=1)
"""Admissions of one patient that are at most this far apart are one period in hospital."""
HISTORY_DURATION = timedelta(days=7)
"""A timeline starts this long before its stay, or at the hospital admission if that is earlier."""
PATIENT_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("subject_id", "sex", "ethnicity"), pl.String),
    **dict.fromkeys(("birth_time", "death_time"), pl.Datetime("us")),
    **dict.fromkeys(("is_death_date_only", "is_deceased"), pl.Boolean),
}
_DEATH_PATTERN = r"(?i)\b(exp|expired|died|dead|death|deceased)\b"
_SURVIVAL_PATTERN = r"(?i)home|hospice|nursing|\bsnf\b|rehab|advice|facility|\balive\b"
_JOIN_ROW_COUNT = 200_000
_DAY = timedelta(days=1)
_OPEN_END = pl.datetime(9000, 1, 1)
_LATEST_END = pl.when("is_end_date_only").then(pl.col("end") + _DAY).otherwise("end")


@dataclass(frozen=True)
class HospitalStays:
    """The stays of a health record. It assigns events to them by patient and time."""

    rows: pl.DataFrame
    label_names: list[str]
    dropped: Counter[str]

    @classmethod
    def build(
        cls,
        admissions: pl.DataFrame,
        dropped: Counter[str],
        icu_intervals: pl.DataFrame | None = None,
        patients: pl.DataFrame | None = None,
    ) -> Self:
        """Return a stay for each run of continuous `icu_intervals` or, if that is None, for each admission.

        `admissions` and `icu_intervals` have `stay_id`, `subject_id`, `start` and `end` (null while open), and
        optionally `is_end_date_only`. `admissions` may have `disposition`, the discharge status in words. `patients`
        has any of `PATIENT_SCHEMA`. Other columns are labels. Dropped rows are counted in `dropped`.
        """
        admissions = _add_missing_columns(admissions, {"disposition": pl.String})
        patients = admissions.select("subject_id") if patients is None else patients
        patients = _add_missing_columns(patients, PATIENT_SCHEMA).unique("subject_id", keep="last", maintain_order=True)
        admissions = _drop_invalid_intervals(admissions, "admissions", dropped)
        stays = intervals = admissions
        if icu_intervals is not None:
            icu_intervals = _drop_invalid_intervals(icu_intervals, "ICU intervals", dropped)
            stays = merge_intervals(icu_intervals)
            intervals = pl.concat([admissions, icu_intervals], how="diagonal")
        if stays.is_empty():
            raise UserError(
                "The data has no admission or ICU stay with a patient and a start. Check --admission and --icu."
            )
        dropped["facts of stays whose patient is not listed"] += len(stays.join(patients, "subject_id", "anti"))
        episodes = _build_episodes(intervals, patients)
        rows = stays.drop("disposition", strict=False).sort("start", "stay_id")
        rows = rows.join_asof(
            episodes, left_on="start", right_on="admission_start", by="subject_id", check_sortedness=False
        )
        rows = rows.join(patients, "subject_id", "left").sort("subject_id", "start", "stay_id")
        used_names = {"stay_id", "start", "end", "is_end_date_only", "disposition", *PATIENT_SCHEMA}
        return cls(rows, [name for name in (*stays.columns, *patients.columns) if name not in used_names], dropped)

    def build_stay_table(self, is_utc: bool = False) -> pd.DataFrame:
        """Return `Tables.stays`. An end that is only a date counts as the start of that day, the earliest possible."""
        start, birth = pl.col("start"), pl.col("birth_time")
        is_before_birthday = start.dt.strftime("%m%d") < birth.dt.strftime("%m%d")
        return self.rows.select(
            "stay_id",
            "subject_id",
            start.dt.replace_time_zone("UTC" if is_utc else None),
            end_hours=compute_hours_since("end", "start").clip(0),
            outcome_hours=compute_hours_since("hospital_death_time", "start").clip(0),
            age=(start.dt.year() - birth.dt.year() - is_before_birthday).cast(pl.Float64),
            sex="sex",
            ethnicity="ethnicity",
            hours_in_hospital_before=compute_hours_since("start", "admission_start"),
        ).to_pandas()

    def build_label_table(self) -> pd.DataFrame:
        """Return `Tables.labels`: `mortality` (death in hospital), `hospital_end_hours` and the label columns."""
        end_hours = compute_hours_since("admission_end", "start")
        return self.rows.select("stay_id", "mortality", *self.label_names, hospital_end_hours=end_hours).to_pandas()

    def assign_events(self, events: pl.DataFrame, name: str) -> pl.DataFrame:
        """Return `events` for `Tables.events`: once for each stay whose timeline they overlap, with times in hours.

        `events` has `subject_id`, `time`, and optionally `end_time` and `known_time`. The rows that belong to no stay
        are counted under the plural noun `name`.
        """
        first_time = pl.min_horizontal("admission_start", pl.col("start") - HISTORY_DURATION)
        return self._assign(
            events, first_time, _LATEST_END.fill_null(_OPEN_END), f"{name} outside every stay's timeline"
        )

    def assign_history(self, events: pl.DataFrame, name: str) -> pl.DataFrame:
        """Like `assign_events`, for each stay whose hospital admission is later than the event, however much."""
        last_time = pl.col("admission_start") - timedelta(microseconds=1)
        return self._assign(events, pl.datetime(1, 1, 1), last_time, f"{name} that precede no admission")

    def _assign(self, events: pl.DataFrame, first_time: pl.Expr, last_time: pl.Expr, reason: str) -> pl.DataFrame:
        windows = self.rows.select("subject_id", "stay_id", "start", first_time=first_time, last_time=last_time)
        time_names = [name for name in ("time", "end_time", "known_time") if name in events.columns]
        latest_time = pl.max_horizontal(name for name in time_names if name != "known_time")
        keys = events.select("subject_id", "time", latest_time=latest_time).with_row_index()
        is_inside = (pl.col("latest_time") >= pl.col("first_time")) & (pl.col("time") <= pl.col("last_time"))
        # In slices, because the join has a row for each of the patient's stays.
        pairs = pl.concat(
            keys.slice(offset, _JOIN_ROW_COUNT)
            .join(windows, "subject_id", maintain_order="left")
            .filter(is_inside)
            .select("index", "stay_id", "start")
            for offset in range(0, len(keys) + 1, _JOIN_ROW_COUNT)
        )
        self.dropped[reason] += len(events) - pairs["index"].n_unique()
        hours = {name.replace("time", "hours"): compute_hours_since(name, "start") for name in time_names}
        rows = events[pairs["index"]].hstack(pairs.drop("index")).with_columns(**hours)
        return rows.drop("subject_id", "start", *time_names)


def merge_intervals(intervals: pl.DataFrame, max_gap: timedelta = MAX_TRANSFER_GAP) -> pl.DataFrame:
    """Merge each patient's intervals that overlap or are at most `max_gap` apart.

    A merged interval has the end and `disposition` of the interval that ends last, and otherwise the first's values.
    """
    rows = intervals.sort("subject_id", "start", "stay_id").with_columns(last_end=pl.col("end").fill_null(_OPEN_END))
    # An interval with no end is open only if nothing follows it. Otherwise its end was not recorded.
    previous_end = pl.coalesce("end", "start").cum_max().shift().over("subject_id")
    rows = rows.with_columns(run=(pl.col("start") > previous_end + max_gap).fill_null(True).cum_sum())
    last_names = [name for name in ("end", "is_end_date_only", "disposition") if name in rows.columns]
    last_values = [pl.col(name).sort_by("last_end", maintain_order=True).last() for name in last_names]
    merged = rows.group_by("run", maintain_order=True).agg(pl.exclude(*last_names, "last_end").first(), *last_values)
    return merged.drop("run")


def _add_missing_columns(rows: pl.DataFrame, schema: dict[str, Any]) -> pl.DataFrame:
    return rows.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in schema.items() if name not in rows)


def _drop_invalid_intervals(intervals: pl.DataFrame, name: str, dropped: Counter[str]) -> pl.DataFrame:
    conditions = {
        f"{name} with no id, patient or start": pl.all_horizontal(
            pl.col("stay_id", "subject_id", "start").is_not_null()
        ),
        f"{name} that are listed twice": pl.col("stay_id").is_last_distinct(),
    }
    intervals = filter_rows(_add_missing_columns(intervals, {"is_end_date_only": pl.Boolean}), conditions, dropped)
    is_reversed = pl.col("start") > _LATEST_END
    dropped[f"ends of {name} that precede their start (taken as the start)"] += len(intervals.filter(is_reversed))
    return intervals.with_columns(end=pl.when(is_reversed).then("start").otherwise("end"))


def _build_episodes(intervals: pl.DataFrame, patients: pl.DataFrame) -> pl.DataFrame:
    """Return each continuous period in hospital, sorted by `admission_start`, with its `mortality`."""
    # An ICU interval may outlast its admission by hours, and must not hide that admission's disposition.
    is_fatal = pl.col("disposition").str.contains(_DEATH_PATTERN).fill_null(False)
    fatal_ends = intervals.filter(is_fatal).group_by("subject_id").agg(fatal_start=pl.col("start").max())
    episodes = merge_intervals(
        intervals.select("stay_id", "subject_id", "start", "end", "is_end_date_only", "disposition"), MAX_ADMISSION_GAP
    )
    episodes = episodes.join(patients, "subject_id", "left").join(fatal_ends, "subject_id", "left")
    start, end, death, latest_end = (
        pl.col("start"),
        pl.col("end"),
        pl.col("death_time"),
        _LATEST_END.fill_null(_OPEN_END),
    )
    next_start = start.shift(-1).over("subject_id", order_by="start")
    is_date_only = pl.col("is_death_date_only").fill_null(False)
    latest_death = pl.when(is_date_only).then(death + _DAY).otherwise(death)
    is_last_day = is_date_only & (latest_death > end)
    has_survived_last_day = is_last_day & pl.col("disposition").str.contains(_SURVIVAL_PATTERN)
    is_before_end = pl.when("is_end_date_only").then(death < latest_end).otherwise(death <= latest_end)
    is_before_next = next_start.is_null() | (latest_death < next_start)
    is_death_inside = (latest_death >= start) & is_before_end & is_before_next & ~has_survived_last_day.fill_null(False)
    is_fatal_episode = pl.col("fatal_start").is_between(start, next_start.fill_null(_OPEN_END), closed="left")
    has_died = is_fatal.or_(is_fatal_episode, is_death_inside).fill_null(False)
    is_undated_death = pl.col("is_deceased") & death.is_null() & next_start.is_null() & pl.col("disposition").is_null()
    is_unknown = (end.is_null() & next_start.is_null()) | is_undated_death.fill_null(False)
    # On the day of discharge, the time of discharge is the better estimate of a death that is only dated.
    death_time = (
        pl.when(is_last_day)
        .then(end)
        .otherwise(pl.min_horizontal(death, pl.when(death.is_null() | ~pl.col("is_end_date_only")).then(end)))
    )
    return episodes.select(
        "subject_id",
        admission_start=start,
        admission_end=end,
        mortality=pl.when(has_died).then(1.0).when(~is_unknown).then(0.0),
        hospital_death_time=pl.when(has_died).then(death_time),
    ).sort("admission_start")
