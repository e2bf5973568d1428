"""The span of an ICU stay's timeline, in MIMIC-IV's tables and in MEDS."""

import polars as pl

from vitimm_core.sources.readers.published_csv import compute_hours_since

HISTORY_HOURS = 168
"""How long before the ICU admission a timeline starts. KDIGO's baseline creatinine needs seven days."""
MIN_TIMELINE_HOURS = 48
"""A timeline reaches this hour even if the stay ends sooner, so that `predict --cohort all` has a whole window."""


def join_by_patient(rows: pl.DataFrame, stays: pl.DataFrame, time_column: str) -> tuple[pl.DataFrame, int]:
    """Pair each of `stays` with its patient's `rows` whose `time_column` is in its timeline, and add their `hours`.

    Also return the number of `rows` that are in no timeline.
    """
    last_hours = pl.max_horizontal(compute_hours_since("outtime"), MIN_TIMELINE_HOURS)
    spans = stays.select("stay_id", "subject_id", "intime", last_hours=last_hours)
    pairs = spans.join(rows.with_row_index("row_index"), on="subject_id", maintain_order="left")
    pairs = pairs.with_columns(hours=compute_hours_since(time_column))
    pairs = pairs.filter(pl.col("hours").is_between(-HISTORY_HOURS, pl.col("last_hours")))
    return pairs, len(rows) - pairs["row_index"].n_unique()
