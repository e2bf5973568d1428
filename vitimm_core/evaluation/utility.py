"""The normalized utility score of a run's alarms."""

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.tasks.weighted_metrics import Weights, compute_ratio


def add_utility(result: EvaluationResult, cohort: Cohort) -> None:
    """Set `result.utility` and each stay's `onset_hours`, if the targets are a label with a declared utility.

    The onsets are from all the label's rows, since `--hours` or `--every` can omit a stay's first positive one.
    """
    dataset = cohort.dataset
    if cohort.hours is None or dataset.timed_labels is None or dataset.has_user_label_times:
        return
    for name, utility in dataset.manifest.utilities.items():
        if name not in dataset.timed_label_names or "onset_hours" in result.stays or not result.calibration.thresholds:
            continue
        if np.array_equal(dataset.get_sample_values(name, cohort.rows, cohort.hours)[:, None], result.targets):
            first_hours = dataset.timed_labels[dataset.timed_labels[name] == 1].groupby("stay_id")["hours"].min()
            result.stays["onset_hours"] = result.stays["stay_id"].map(first_hours) - utility.optimal_hours
            result.utility = utility


def compute_utility(result: EvaluationResult, threshold: float, weights: Weights) -> np.ndarray:
    """Return the gain of alarms at risks from `threshold` over the best possible gain, for each resample."""
    assert result.utility is not None
    gains = result.utility.compute_gains((result.stays["hours"] - result.stays["onset_hours"]).to_numpy(float))
    return compute_ratio(gains * (result.scores[:, 0] >= threshold), gains.clip(min=0), weights)
