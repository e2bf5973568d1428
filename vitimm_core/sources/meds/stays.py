"""Builds the stays of a MEDS dataset: ICU stays, subjects' whole records, or a window for each label.

Each builder returns spans: `stay_id`, `subject_id`, `start` (hour 0), and the events' `first_time` and `last_time`.
"""

from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
import polars as pl

from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.meds.shards import EVENT_COLUMNS, TIME_DTYPE, list_parquet_files, read_parquet
from vitimm_core.sources.mimic.timeline import HISTORY_HOURS, MIN_TIMELINE_HOURS
from vitimm_core.sources.readers.categories import SPLIT_NAMES
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.published_csv import compute_hours_since

RULE_SUBJECT_ABSENT = "subject not in the data"
SEX_PATTERN = r"(?i)^(?:gender|sex)/+([fm])(?:emale|ale)?$"
BIRTH_OR_DEATH_PATTERN = r"^MEDS_(BIRTH|DEATH)(//|$)"

_COHORT_CODES = r"^(MEDS_BIRTH|MEDS_DEATH|ICU_ADMISSION|ICU_DISCHARGE|HOSPITAL_DISCHARGE)(//|$)"
MAX_TIME = datetime(9999, 1, 1)
_KEY_COLUMNS = {"subject_id": pl.Int64, "prediction_time": TIME_DTYPE}
_VALUE_COLUMNS = {
    "boolean_value": pl.Float64,
    "integer_value": pl.Int64,
    "float_value": pl.Float64,
    "categorical_value": pl.String,
}


def read_cohort_events(shards: list[Path]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows that record sex, birth, death, admission and discharge, and each subject's first other `time`."""
    code = pl.col("code")
    is_cohort_event = code.str.contains(_COHORT_CODES) | code.str.contains(SEX_PATTERN)
    first_time = pl.col("time").filter(~code.str.contains(BIRTH_OR_DEATH_PATTERN)).min()
    cohort_events, subjects = [], []
    for shard in shards:
        rows = read_parquet(shard, EVENT_COLUMNS)
        cohort_events.append(rows.filter(is_cohort_event))
        subjects.append(rows.group_by("subject_id").agg(first_time))
    return pl.concat(cohort_events).sort("time", "code"), pl.concat(subjects).drop_nulls("subject_id").group_by(
        "subject_id"
    ).min()


def build_subject_stays(cohort_events: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Return a span for each of `subjects`. It starts at the first event other than birth or, with none, at birth."""
    stays = join_first_row(subjects, select_code_times(cohort_events, "MEDS_BIRTH", "birth"))
    stays = join_first_row(stays, select_code_times(cohort_events, "MEDS_DEATH", "death"))
    stays = stays.with_columns(
        start=pl.coalesce("time", "birth", pl.col("time").min(), datetime(1970, 1, 1)),
        death=move_midnight_to_day_end(pl.col("death")),
    )
    return stays.sort("subject_id").select(
        "subject_id",
        "start",
        stay_id=pl.col("subject_id").cast(pl.String),
        first_time="start",
        last_time=pl.lit(MAX_TIME),
        outcome_hours=compute_hours_since("death", "start"),
    )


def build_label_windows(path: Path, hours: float, dropped: Counter[str]) -> pl.DataFrame:
    """Return a span for each distinct label at `path`. Each starts `hours` before its prediction time."""
    rows = pl.concat(read_parquet(file, _KEY_COLUMNS, _VALUE_COLUMNS) for file in list_parquet_files(path))
    if rows.is_empty() or any(rows[name].null_count() for name in _KEY_COLUMNS):
        raise BadFile(path, "it has no labels, or a label without a subject_id or prediction_time.")
    value_columns = [name for name in _VALUE_COLUMNS if rows[name].null_count() < len(rows)]
    if len(value_columns) > 1:
        raise BadFile(path, f"it has both {' and '.join(value_columns[:2])}. Set --labels to one task's directory.")
    labels = rows.select(*_KEY_COLUMNS, *(pl.col(name).alias("label") for name in value_columns)).unique()
    dropped["duplicate labels"] += len(rows) - len(labels)
    if len(conflicts := labels.filter(labels.select(*_KEY_COLUMNS).is_duplicated())):
        subject, time, _ = conflicts.row(0)
        raise BadFile(path, f"subject {subject} has two labels at {time}. Set --labels to one task's directory.")
    start = pl.col("prediction_time") - timedelta(hours=hours)
    return _add_stay_ids(labels.with_columns(start=start, first_time=start, last_time="prediction_time"), "last_time")


def build_icu_stays(cohort_events: pl.DataFrame, root: Path) -> pl.DataFrame:
    """Return a span for each ICU admission, with the label `mortality`."""
    stays = select_code_times(cohort_events, "ICU_ADMISSION", "start").unique(maintain_order=True)
    if stays.is_empty():
        raise UserError(f"{root} has no ICU_ADMISSION events. Remove --timeline icu, and give --labels with times.")
    fatal_discharges = cohort_events.filter(pl.col("code") == "HOSPITAL_DISCHARGE//DIED")
    stays = join_next_time(stays, "start", select_code_times(cohort_events, "ICU_DISCHARGE", "end"), is_strict=True)
    stays = join_next_time(stays, "start", select_code_times(cohort_events, "HOSPITAL_DISCHARGE", "discharge"))
    stays = join_first_row(stays, select_code_times(cohort_events, "MEDS_DEATH", "death"))
    stays = join_first_row(stays, select_code_times(fatal_discharges, "HOSPITAL_DISCHARGE", "fatal"))
    death, discharge = pl.col("death"), pl.col("discharge")
    # A death known only by its date may have come after a discharge on that day.
    latest_death = move_midnight_to_day_end(death)
    died = pl.col("fatal").eq_missing(discharge) | (latest_death <= discharge).fill_null(False)
    # A stay is over just before its hospital discharge, which, with its diagnoses, reveals the label.
    stays = stays.with_columns(
        death=pl.when(died).then(pl.min_horizontal(latest_death, discharge)),
        mortality=pl.when(discharge.is_not_null()).then(died.cast(pl.Float64)),
        last_open_time=pl.min_horizontal("end", discharge - timedelta(microseconds=1)),
    )
    min_last_time = pl.col("start") + timedelta(hours=MIN_TIMELINE_HOURS)
    spans = stays.select(
        "subject_id",
        "start",
        "mortality",
        first_time=pl.col("start") - timedelta(hours=HISTORY_HOURS),
        last_time=pl.max_horizontal(pl.coalesce("last_open_time", MAX_TIME), min_last_time),
        end_hours=compute_hours_since("last_open_time", "start"),
        outcome_hours=compute_hours_since("death", "start"),
    )
    return _add_stay_ids(spans, "start")


def build_stay_table(spans: pl.DataFrame, subjects: pl.DataFrame, splits: pl.DataFrame) -> pd.DataFrame:
    """Return `Tables.stays` for the `spans` of `facts.join_birth_and_sex`."""
    split_names = {name: SPLIT_NAMES.get(normalize_header(name)) for name in splits["split"].unique()}
    is_absent = ~pl.col("subject_id").is_in(subjects["subject_id"].implode())
    return (
        join_first_row(spans, splits)
        .select(
            "stay_id",
            pl.col("subject_id").cast(pl.String),
            "start",
            pl.col("^(end|outcome)_hours$"),
            pl.col("split").replace_strict(split_names, default=None, return_dtype=pl.String),
            excluded=pl.when(is_absent).then(pl.lit(RULE_SUBJECT_ABSENT)),
            age="age",
            sex="sex",
        )
        .to_pandas()
    )


def select_code_times(rows: pl.DataFrame, code: str, column: str) -> pl.DataFrame:
    """Return the subject and time of the rows with `code` or a subcode, sorted by time, which is named `column`."""
    matching_rows = rows.filter(pl.col("code").str.contains(f"^{code}(//|$)"))
    return matching_rows.select("subject_id", pl.col("time").alias(column)).drop_nulls().sort(column)


def join_next_time(rows: pl.DataFrame, column: str, code_times: pl.DataFrame, is_strict: bool = False) -> pl.DataFrame:
    """Join each row to its subject's first row of `code_times` at or, if `is_strict`, only after `column`.

    The columns of `code_times` start with `subject_id` and a sorted time, as from `select_code_times`.
    """
    return rows.sort(column).join_asof(
        code_times,
        left_on=column,
        right_on=code_times.columns[1],
        by="subject_id",
        strategy="forward",
        allow_exact_matches=not is_strict,
        check_sortedness=False,
    )


def move_midnight_to_day_end(time: pl.Expr) -> pl.Expr:
    """Return `time`, with midnight moved to the end of its day, because it may stand for a date without a time."""
    return pl.when(time == time.dt.truncate("1d")).then(time + timedelta(days=1)).otherwise(time)


def join_first_row(spans: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Left-join to each of `spans` the first of its subject's `rows`."""
    return spans.join(rows.unique("subject_id", keep="first"), on="subject_id", how="left", maintain_order="left")


def format_stay_id(time: pl.Expr) -> pl.Expr:
    """Return an expression for an id such as `10000032@2180-07-25T14:00:00`, from `subject_id` and `time`."""
    return pl.format("{}@{}", "subject_id", time.dt.strftime("%Y-%m-%dT%H:%M:%S%.f"))


def _add_stay_ids(spans: pl.DataFrame, time_column: str) -> pl.DataFrame:
    return spans.sort("subject_id", time_column).with_columns(stay_id=format_stay_id(pl.col(time_column)))
