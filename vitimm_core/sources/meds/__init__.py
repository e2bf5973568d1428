"""The source for the Medical Event Data Standard. A stay is an ICU stay or a subject's record; see docs/meds.md."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from vitimm_core.data.tables import Tables
from vitimm_core.sources.meds.predictions import write_predictions
from vitimm_core.sources.request import Request

__all__ = ["Options", "files", "read", "recognise", "write_predictions"]


class Options(BaseModel):
    timeline: Literal["icu", "subject"] | None = Field(
        default=None, description="Whether a stay is an ICU stay or a subject's whole record."
    )


def recognise(path: Path) -> bool:
    """Return whether `path` has a `metadata` directory and Parquet shards under `data`."""
    return (path / "metadata").is_dir() and any((path / "data").rglob("*.parquet"))


def files(request: Request) -> list[Path]:
    """Return the data shards and the metadata tables."""
    from vitimm_core.sources.meds.shards import list_parquet_files

    return [*list_parquet_files(request.path / "data"), *(request.path / "metadata").glob("*.parquet")]


def read(request: Request) -> Tables:
    """Return a stay for each ICU admission or, if `timeline` is "subject" or there is none, for each subject.

    With `request.labels`, return instead a stay for each label: the `request.hours` that end at its prediction time.
    """
    import polars as pl

    from vitimm_core.sources.meds import facts, stays
    from vitimm_core.sources.meds.events import iter_shard_events
    from vitimm_core.sources.meds.shards import list_parquet_files, read_metadata

    shards, timeline = list_parquet_files(request.path / "data"), (request.options or Options()).timeline
    dropped: Counter[str] = Counter()
    cohort_events, subjects = stays.read_cohort_events(shards)
    if request.labels:
        spans, timeline = stays.build_label_windows(request.labels, request.hours, dropped), None
    elif timeline == "icu" or (timeline is None and cohort_events["code"].str.starts_with("ICU_ADMISSION").any()):
        spans, timeline = stays.build_icu_stays(cohort_events, request.path), "icu"
    else:
        spans, timeline = stays.build_subject_stays(cohort_events, subjects), "subject"
    spans = facts.join_birth_and_sex(spans, cohort_events)
    splits = read_metadata(request.path, "subject_splits", {"subject_id": pl.Int64, "split": pl.String})
    codes = read_metadata(request.path, "codes", {"code": pl.String, "description": pl.String})
    label_names = [name for name in ("label", "mortality") if name in spans.columns]
    shard_events = (iter_shard_events(shard, spans, codes, request, dropped) for shard in shards)
    return Tables(
        stays=stays.build_stay_table(spans, subjects, splits),
        events=chain(facts.iter_fact_events(spans), chain.from_iterable(shard_events)),
        labels=spans.select("stay_id", *label_names).to_pandas(),
        tasks={name: [name] for name in label_names},
        rules=[stays.RULE_SUBJECT_ABSENT],
        dropped=dropped,
        horizon=request.hours if request.labels else None,
        has_result_times=False,
        stays_reach_cutoff=timeline != "icu",
        has_fixed_cutoff=request.labels is not None,
        has_subject_timelines=timeline == "subject",
        added_codes=[],
    )
