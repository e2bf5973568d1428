"""The facts `age` and `sex` of MEDS spans: their values at hour 0, and the events that change them later."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from vitimm_core.sources.meds.stays import SEX_PATTERN, join_first_row, select_code_times
from vitimm_core.sources.readers.published_csv import compute_hours_since

_MAX_AGE = 130
_SPANS_PER_CHUNK = 10_000


def join_birth_and_sex(spans: pl.DataFrame, cohort_events: pl.DataFrame) -> pl.DataFrame:
    """Add each subject's `birth`, `stated_sex` and `sex_time`, and the `age` and `sex` that are known at `start`."""
    sex = pl.col("code").str.extract(SEX_PATTERN).str.to_lowercase().replace({"f": "female", "m": "male"})
    sexes = cohort_events.select("subject_id", sex_time="time", stated_sex=sex).drop_nulls("stated_sex")
    spans = join_first_row(join_first_row(spans, sexes), select_code_times(cohort_events, "MEDS_BIRTH", "birth"))
    return spans.with_columns(
        age=pl.when(pl.col("birth") <= pl.col("start")).then(_compute_age(pl.col("start")).cast(pl.Float64)),
        sex=pl.when((pl.col("sex_time") <= pl.col("start")).fill_null(True)).then("stated_sex"),
    )


def iter_fact_events(spans: pl.DataFrame) -> Iterator[pa.Table]:
    """Yield an event for a sex that is stated after `start`, and one for each later birthday up to `last_time`."""
    hours, birth = compute_hours_since("time", "start"), pl.col("birth")
    sexes = spans.filter(pl.col("sex_time") > pl.col("start")).with_columns(time="sex_time")
    yield sexes.select(
        "stay_id", hours=hours, text="stated_sex", kind=pl.lit("fact"), variable=pl.lit("sex")
    ).to_arrow()

    first_age = (pl.col("age") + 1).fill_null(0).cast(pl.Int64)
    ages = pl.int_ranges(first_age, _compute_age(pl.col("last_time")).clip(upper_bound=_MAX_AGE) + 1)
    # Adding the days to the first of the month moves 29 February to 1 March in a common year.
    birthday = pl.datetime(birth.dt.year() + pl.col("value"), birth.dt.month(), 1) + pl.duration(
        days=birth.dt.day() - 1
    )
    for chunk in spans.drop_nulls("birth").iter_slices(_SPANS_PER_CHUNK):
        rows = chunk.select("stay_id", "start", "birth", value=ages).explode("value").drop_nulls("value")
        rows = rows.with_columns(time=pl.max_horizontal(birthday, birth))
        yield rows.select(
            "stay_id", "value", hours=hours, kind=pl.lit("fact_update"), variable=pl.lit("age")
        ).to_arrow()


def _compute_age(time: pl.Expr) -> pl.Expr:
    """Return the age at `time`, in whole years."""
    birth = pl.col("birth")
    return time.dt.year() - birth.dt.year() - (time.dt.strftime("%m%d") < birth.dt.strftime("%m%d"))
