"""Selects the cut-offs to explain, for a run that was trained for several."""

from contextlib import suppress

import numpy as np

from vitimm_core.config.parts import split_outcome_file
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.timelines import compute_end_hours
from vitimm_core.errors import UserError
from vitimm_core.runs.run import Run
from vitimm_core.tasks.outcomes import apply_outcome
from vitimm_core.tasks.sample_index import build_sample_index


def select_trained_cutoffs(run: Run, stays: Cohort) -> Cohort:
    """Return the samples of `stays` whose cut-offs are like those of the run's training.

    If the run took them from its labels, and this data has none, each stay has one, at its end.
    """
    dataset, config, (first_hour, last_hour) = stays.dataset, run.config, run.cutoff_range
    if not config.data.has_several_cutoffs or not len(stays.rows):
        return stays
    if config.data.label_times and dataset.timed_labels is None:
        end_hours = compute_end_hours(dataset, stays.rows).clip(max=last_hour)
        cohort = stays.expand_stays("Samples at the end of the stay", stays.rows, end_hours)
    else:
        cohort = build_sample_index(dataset, config, stays, last_hour)
    hours, ends = np.asarray(cohort.hours), dataset.stays[["end_hours", "outcome_hours"]].iloc[cohort.rows]
    is_late = (hours > last_hour) | (hours > ends["end_hours"]) | (hours >= ends["outcome_hours"])
    return select_samples_at_risk(run, cohort.exclude_stays("not trained for", is_late | (hours < first_hour)))


def select_samples_at_risk(run: Run, cohort: Cohort) -> Cohort:
    """Return the samples of `cohort` that precede the onset of the run's `--outcome`.

    All are kept if the data cannot show the outcome, or if it is a file: a run never chooses code to execute.
    """
    if len(cohort.rows) and not split_outcome_file(run.config.task.outcome or ""):
        with suppress(UserError):
            return apply_outcome(cohort, run.config.task, run.cutoff)
    return cohort


def select_one_cutoff_per_stay(cohort: Cohort) -> Cohort:
    """Return a seeded random sample of each stay, so that a long stay weighs no more than a short one."""
    order = np.lexsort([np.random.default_rng(0).random(len(cohort.rows)), cohort.rows])
    is_selected = np.zeros(len(cohort.rows), bool)
    is_selected[order[cohort.is_last_sample]] = True
    return cohort.exclude_stays("not the stay's one random cut-off", ~is_selected)
