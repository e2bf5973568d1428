"""Turns onsets into labels and eligibility, by the same rules for every outcome."""

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.timelines import compute_end_hours
from vitimm_core.errors import UserError
from vitimm_core.tasks.outcomes.base import Onsets
from vitimm_core.tasks.sample_index import HOUR_DECIMALS

_ONSET_COLUMN = "outcome/onset_hours"
_BASELINE_PREFIX = "outcome/baseline/"
_AUDIT_TOPIC = "Follow-up"


def label_samples(cohort: Cohort, onsets: Onsets, label_name: str, within: float, cutoff: Cutoff) -> Cohort:
    """Return the samples before their onset, with `label_name` as 1 if it is in (cut-off, cut-off + `within`].

    The end of a stay is a competing event, so a sample that reaches it with no onset is negative. The end of the data
    is censoring, so all samples that reach it are excluded: keeping only the positive ones would inflate the risk.
    """
    dataset, manifest = cohort.dataset, cohort.dataset.manifest
    onset_hours = np.round(onsets.hours, HOUR_DECIMALS)
    baselines = {_BASELINE_PREFIX + name: scores for name, scores in onsets.baseline_scores.items()}
    cohort = cohort.add_columns({_ONSET_COLUMN: onset_hours[cohort.rows], **baselines})

    def get_hours(cohort: Cohort, offset: float = 0) -> np.ndarray:
        return np.round(cutoff.resolve_hours(cohort.rows, cohort.hours) + offset, HOUR_DECIMALS)

    definition = [
        f"A sample is positive if the onset is after its cut-off and at most {within:g} hours later. "
        "Samples at or after the onset are left out.",
        *onsets.definition,
        "If the stay ends within those hours and the data records no onset in them, the sample is negative.",
    ]
    for reason, mask in onsets.unknown_masks.items():
        cohort = cohort.exclude_stays(reason, mask[cohort.rows])
    cohort = cohort.exclude_stays("onset at or before the cut-off", onset_hours[cohort.rows] <= get_hours(cohort))
    if onsets.is_from_events and (horizon := manifest.horizon) is not None:
        is_censored = get_hours(cohort, within) > horizon
        if len(is_censored) and is_censored.all():
            raise UserError(
                f"The data holds only the first {horizon:g} hours of each stay, so it cannot show '{label_name}' from "
                f"hour {get_hours(cohort).min():g}. Lower --hours or --within, or prepare whole stays."
            )
        cohort = cohort.exclude_stays(f"follow-up passes hour {horizon:g}, where the data ends", is_censored)
        definition.append(f"The data ends at hour {horizon:g}. A sample whose follow-up passes it is left out.")

    end_hours = np.full(len(dataset.stays), np.inf)
    end_hours[cohort.stay_rows] = compute_end_hours(dataset, cohort.stay_rows)
    if dataset.stays["end_hours"].iloc[cohort.stay_rows].isna().any() and not manifest.stays_reach_cutoff:
        definition.append("A stay with no end time ends at its last record.")
        is_over = dataset.stays["end_hours"].isna().to_numpy()[cohort.rows] & (
            end_hours[cohort.rows] < get_hours(cohort)
        )
        is_over &= cutoff.is_sliding and not manifest.are_stays_open_at_cutoff
        cohort = cohort.exclude_stays("no end time, and no record from the cut-off on", is_over)
    is_positive = onset_hours[cohort.rows] <= get_hours(cohort, within)
    end_hours = np.round(np.fmin(end_hours, dataset.stays["outcome_hours"].to_numpy(float)), HOUR_DECIMALS)
    early_count = int((~is_positive & (end_hours[cohort.rows] < get_hours(cohort, within))).sum())
    counts = {f"Negative {cohort.sample_noun} whose stay ends within {within:g} hours": early_count}
    checks = [(_AUDIT_TOPIC, title, count) for title, count in (counts | onsets.stay_counts).items()]
    return cohort.add_columns({label_name: is_positive.astype(float)}).add_notes(definition, checks, onsets.warnings)


def get_onset_column(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return the column `onset_hours` for the samples of `cohort`, or no column if it has no outcome."""
    return {"onset_hours": cohort.sample_columns[_ONSET_COLUMN]} if _ONSET_COLUMN in cohort.sample_columns else {}


def collect_baseline_scores(cohort: Cohort, splits: np.ndarray) -> dict[str, np.ndarray]:
    """Return the baselines of `cohort` by name. A sample with no score gets the training samples' median.

    Without training samples, that is the median of all samples.
    """
    baselines, is_train = {}, splits == "train"
    for key, scores in cohort.sample_columns.items():
        if key.startswith(_BASELINE_PREFIX) and (has_score := ~np.isnan(scores)).any():
            reference_scores = scores[has_score & is_train if (has_score & is_train).any() else has_score]
            baselines[key.removeprefix(_BASELINE_PREFIX)] = np.where(has_score, scores, np.median(reference_scores))
    return baselines
