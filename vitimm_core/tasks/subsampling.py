"""Selects the samples that a model is fitted on, where each stay has many similar ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.binary import BinaryTask
from vitimm_core.tasks.splits import hash_ids

_SAMPLES_PER_STAY = 16
_MAX_POSITIVE_FRACTION = 1 / 3
_MAX_VAL_SAMPLE_COUNT = 3_000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Subsample:
    """A fixed subsample of the training and validation splits. The masks have an item for each sample of the cohort."""

    fit_mask: np.ndarray
    """The samples to fit on, and to select weights on. They are enriched in a rare positive class."""
    uniform_mask: np.ndarray
    """The subset of `fit_mask` in which every sample of a split had the same probability of being selected."""
    logit_offset: float = 0.0
    """The log of the negatives' sampling rate over the positives'. Added to a logit, it undoes the enrichment."""

    @classmethod
    def draw(cls, cohort: Cohort, splits: np.ndarray, task: Task, targets: np.ndarray, max_count: int) -> Self:
        """Select at most `max_count` training samples, and `_SAMPLES_PER_STAY` for each stay on average."""
        is_train, is_val = splits == "train", splits == "val"
        if cohort.hours is None:
            return cls(is_train | is_val, is_train | is_val)
        budget = min(max_count, _SAMPLES_PER_STAY * len(np.unique(cohort.rows[is_train])))
        is_positive = targets[:, 0] == 1 if isinstance(task, BinaryTask) else np.zeros(len(splits), bool)
        positive_rate, negative_rate = _choose_rates(budget, int(is_train.sum()), int(is_positive[is_train].sum()))
        rates = np.where(is_positive, positive_rate, negative_rate)
        thinning = np.where(is_val, min(1.0, _MAX_VAL_SAMPLE_COUNT / rates[is_val].sum()), 1.0)
        draws = np.where(is_train | is_val, _draw_evenly(cohort), np.inf) / thinning
        fit_mask = draws < rates
        for is_in_split in (is_train, is_val):
            fit_mask |= is_in_split & (not fit_mask[is_in_split].any())
        return cls(fit_mask, draws < negative_rate, float(np.log(negative_rate / positive_rate)))

    def select_samples(self, mask: np.ndarray) -> Self:
        return type(self)(self.fit_mask[mask], self.uniform_mask[mask], self.logit_offset)


def select_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced items of `indices`."""
    count = min(len(indices), max_count)
    return indices[np.arange(count) * len(indices) // max(count, 1)]


def select_one_per_stay(cohort: Cohort, targets: np.ndarray) -> np.ndarray:
    """Return the index of one sample of each stay: of those whose first target is farthest from the median, any."""
    deviations = np.abs(np.nan_to_num(targets[:, 0] - np.nanmedian(targets[:, 0])))
    return np.lexsort([_draw_evenly(cohort), deviations, cohort.rows])[cohort.is_last_sample]


def _choose_rates(budget: int, sample_count: int, positive_count: int) -> tuple[float, float]:
    """Return the sampling rates of positives and of negatives."""
    uniform_rate = min(1.0, budget / sample_count)
    positive_rate = min(1.0, _MAX_POSITIVE_FRACTION * budget / positive_count) if positive_count else 0.0
    if positive_rate <= uniform_rate:
        return uniform_rate, uniform_rate
    return positive_rate, (budget - positive_rate * positive_count) / (sample_count - positive_count)


def _draw_evenly(cohort: Cohort) -> np.ndarray:
    """Return a number in [0, 1) for each sample. Those below any rate are spread evenly over each stay's cut-offs."""
    first_indices = np.searchsorted(cohort.rows, cohort.stay_rows)
    stay_indices = np.searchsorted(cohort.stay_rows, cohort.rows)
    phases = hash_ids(cohort.dataset.stays["stay_id"].iloc[cohort.stay_rows], "cut-off")
    return (phases[stay_indices] + _GOLDEN_RATIO * (np.arange(len(cohort.rows)) - first_indices[stay_indices])) % 1
