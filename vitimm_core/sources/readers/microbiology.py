"""Separates the sampling of a culture, which is known at once, from its result, which is known days later."""

from collections import Counter

import polars as pl

from vitimm_core.sources.readers.row_filters import filter_rows

_CULTURE_PATTERN = r"(?i)\bculture|(bacteria|fungus|microorganism) identified"
_MICROBIOLOGY_PATTERN = rf"{_CULTURE_PATTERN}|microbiolog|micro.(test|org|susc)|suscept|gram stain|\bmic\b"


def withhold_culture_results(events: pl.DataFrame, description: pl.Expr, dropped: Counter[str]) -> pl.DataFrame:
    """Return `events` with a `Culture sampled` event for each culture, and without untimed microbiology results.

    `description` gives each event's names and codes. `events` has `subject_id`, `time`, `variable` and `value`, and
    `known_time` if the format has result times.
    """
    descriptions = events.select(description).to_series()
    distinct = descriptions.drop_nulls().unique()
    is_microbiology = descriptions.is_in(distinct.filter(distinct.str.contains(_MICROBIOLOGY_PATTERN)).to_list())
    samples = events.filter(is_microbiology).filter(pl.col("variable").str.contains(_CULTURE_PATTERN))
    samples = samples.select("subject_id", "time").unique(maintain_order=True)
    samples = samples.with_columns(variable=pl.lit("Culture sampled"), code=pl.lit("snomed/61594008"), value=1.0)
    is_timed = pl.col("known_time") > pl.col("time") if "known_time" in events.columns else pl.lit(False)
    conditions = {
        "microbiology results with no time of reporting": pl.lit(~is_microbiology.fill_null(False)) | is_timed
    }
    return pl.concat([filter_rows(events, conditions, dropped), samples], how="diagonal")
