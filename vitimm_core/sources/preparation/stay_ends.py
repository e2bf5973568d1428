"""Detects stays that probably ended before the cut-off without a recorded end, which would leak their outcome."""

import math
from collections.abc import Iterator
from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset, get_block_path
from vitimm_core.data.label_values import is_known_binary_label
from vitimm_core.data.reading import STAYS_REACH_CUTOFF, Question
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation.spec import CommandContext
from vitimm_core.sources.readers.headers import get_named_time_unit, has_words
from vitimm_core.sources.readers.time_units import DEFAULT_UNIT_NOTE, format_time_unit
from vitimm_core.sources.registry import USER_TABLES_SOURCE
from vitimm_core.storage.parquet import read_parquet

_MAX_BLOCK_COUNT = 8
_MAX_CLASS_COUNT = 10
_MIN_Z_SCORE = 4


def list_missing_end_questions(dataset: PreparedDataset, hours: float, context: CommandContext) -> list[Question]:
    """Return a question if the gap after many stays' last record far exceeds the usual gap between two records.

    In the user's own tables, `end` may be later than the ICU discharge, such as the hospital's. Stays with an end
    therefore count too, but only if an early last record predicts the label.
    """
    first_answers = [question.answers[0] for question in dataset.manifest.questions if question.header]
    if any(".end=" in answer or ".outcome_time=" in answer for answer in first_answers):
        return []  # The question about that column comes first, and its answer most likely resolves this one.
    stay_rows = Cohort.select_eligible_stays(dataset, hours).rows
    has_no_end = dataset.stays["end_hours"].isna().to_numpy()
    is_end_trusted = dataset.manifest.source != USER_TABLES_SOURCE
    if not len(stay_rows) or not dataset.manifest.event_count or (is_end_trusted and not has_no_end[stay_rows].any()):
        return []
    times = _sample_record_times(dataset, stay_rows)
    last_hours = times.groupby("stay")["hours"].max()
    reference_hours = min(hours, last_hours.quantile(0.9))
    times = times[times["hours"].between(0, hours)]
    if times.empty or reference_hours <= 0:
        return []
    longest_gap = times.groupby("stay")["hours"].diff().fillna(times["hours"]).quantile(0.99)
    trailing_gaps = reference_hours - last_hours[has_no_end[last_hours.index]]
    threshold = max(longest_gap, reference_hours / 8)
    early_rows = trailing_gaps.index[trailing_gaps > threshold]
    early_count, stay_count = len(early_rows), len(last_hours)
    very_early_count = (trailing_gaps > 2 * threshold).sum()
    is_frequent = early_count >= max(5, 0.04 * stay_count) or very_early_count >= max(3, 0.02 * stay_count)
    detail, remedy = "and those stays have no end", "Add a column 'end' to the stays"
    if not is_frequent and not _reveals_rare_class(dataset, last_hours.index, early_rows):
        is_early = reference_hours - last_hours > threshold
        if is_end_trusted or not _predicts_label(dataset, is_early, context):
            return []
        early_count = int(is_early.sum())
        detail = "before their 'end', and that predicts the label"
        remedy = "Give the stays an 'end' from the ICU, or an 'outcome_time'"
    cause = (
        f"The records of {early_count:,} of {stay_count:,} stays stop before hour {reference_hours - threshold:.0f}, "
        f"{detail}. If they ended before the cut-off, the missing records leak their outcome. "
        f"{remedy}, or state that they all reach the cut-off."
    )
    return [Question(message=cause, answers=[*_suggest_end_flags(dataset), f"--assume {STAYS_REACH_CUTOFF}"])]


def _suggest_end_flags(dataset: PreparedDataset) -> Iterator[str]:
    """Yield the flags that could supply the stays' ends: a length-of-stay column, or outcome times in minutes."""
    for column in dataset.manifest.columns:
        if column.header in dataset.labels and has_words(column.header, r"\blos\b|length of stay"):
            flag, unit = f"--column {quote(f'{column.table}.end={column.header}')}", get_named_time_unit(column.header)
            yield f"{flag} --time-unit {quote(f'{column.header}={unit}')}" if unit else flag
    for column in dataset.manifest.columns:
        if column.role == "outcome_time" and column.note == DEFAULT_UNIT_NOTE:
            yield format_time_unit(column.header, "minutes")


def _predicts_label(dataset: PreparedDataset, is_early: pd.Series, context: CommandContext) -> bool:
    """Return whether some class is at least twice as frequent where `is_early`, and significantly so.

    `is_early` is indexed by stay row. A numeric label with many values is split into tertiles.
    """
    if is_early.sum() < 3 or is_early.all():
        return False
    try:
        columns = [dataset.get_column(name) for name in context.find_label_columns(dataset)]
    except UserError:
        columns = [column for _, column in dataset.labels.items() if is_known_binary_label(column)]
    for column in columns:
        labels = column.iloc[is_early.index].set_axis(is_early.index).dropna()
        if labels.nunique() > _MAX_CLASS_COUNT:
            if labels.dtype.kind not in "iuf":
                continue
            labels = pd.qcut(labels, 3, labels=False, duplicates="drop")
        counts = pd.crosstab(labels, is_early[labels.index]).reindex(columns=[False, True], fill_value=0)
        early_counts, fractions = counts[True], counts.sum(axis=1) / len(labels)
        expected_counts = fractions * early_counts.sum()
        z_scores = (early_counts - expected_counts) / np.sqrt(expected_counts * (1 - fractions))
        is_enriched = early_counts / early_counts.sum() >= 2 * counts[False] / counts[False].sum()
        if (is_enriched & (early_counts >= 3) & (z_scores > _MIN_Z_SCORE)).any():
            return True
    return False


def _reveals_rare_class(dataset: PreparedDataset, stay_rows: pd.Index, early_rows: pd.Index) -> bool:
    """Return whether a binary label's rare class makes up half of `early_rows`, and has a fifth of its stays there."""
    labels = dataset.labels.set_index("stay_id").reindex(dataset.stays["stay_id"]).reset_index(drop=True)
    for _, column in labels.loc[stay_rows].items():
        if len(counts := column.value_counts()) == 2 and counts.iloc[1] <= 0.2 * len(stay_rows):
            overlap_count = (column[early_rows] == counts.index[1]).sum()
            if overlap_count >= max(3, 0.5 * len(early_rows), 0.2 * counts.iloc[1]):
                return True
    return False


def _sample_record_times(dataset: PreparedDataset, stay_rows: np.ndarray) -> pd.DataFrame:
    """Return the distinct, sorted event times of those of `stay_rows` that are in a few evenly spaced blocks."""
    blocks = np.unique(dataset.find_block_indices(stay_rows))
    frames = []
    for block in blocks[:: math.ceil(len(blocks) / _MAX_BLOCK_COUNT)]:
        events = read_parquet(get_block_path(dataset.directory, block), ["stay", "hours"])
        stays, hours = events["stay"].to_numpy(), events["hours"].to_numpy()
        mask = np.isin(stays, stay_rows) & np.isfinite(hours)
        # One sort of integer keys is several times faster than a sort by two columns.
        codes, distinct_hours = pd.factorize(hours[mask], sort=True)
        keys = np.sort(stays[mask].astype(np.int64) << 32 | codes)
        keys = keys[np.diff(keys, prepend=-1) > 0]
        frames.append(pd.DataFrame({"stay": keys >> 32, "hours": distinct_hours[keys & 0xFFFFFFFF]}))
    return pd.concat(frames, ignore_index=True)
