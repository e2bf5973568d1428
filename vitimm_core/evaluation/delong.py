"""DeLong's tests, on statistics with influence values. Each list has a statistic for each output."""

from operator import sub

import numpy as np

from vitimm_core.evaluation.significance import Estimate, compute_p_value, compute_wald_test
from vitimm_core.tasks.influence import Statistic

MIN_CLASS_PATIENT_COUNT = 5


def compute_delong_p_value(
    first: list[Statistic], second: list[Statistic], patients: np.ndarray | None = None, min_standard_error: float = 0.0
) -> float | None:
    """Test the mean difference over the outputs that are defined in both `first` and `second`.

    For the paired test, pass two models' statistics. For the unpaired test, pass one model's twice, each with
    the other group's labels set to NaN.
    """
    difference = Statistic.from_mean(list(map(sub, first, second)))
    standard_error = max(difference.compute_standard_error(patients), min_standard_error)
    return None if np.isnan(standard_error) else compute_p_value(difference.value, standard_error)


def compute_paired_delong_test(
    first: list[Statistic], second: list[Statistic], targets: np.ndarray, patients: np.ndarray, cluster_count: float
) -> tuple[Estimate, float | None]:
    """Return the difference between two models' mean AUROC with its interval, and its p-value.

    With one stay for each of `patients` (integer codes), this is DeLong's test. Otherwise it is Obuchowski's
    clustered form. There is no test unless some output has `MIN_CLASS_PATIENT_COUNT` patients in each class.
    """
    patient_count = max(min(len(set(patients[labels == label])) for label in (0, 1)) for labels in targets.T)
    if patient_count < MIN_CLASS_PATIENT_COUNT:
        return Estimate(None), None
    difference = Statistic.from_mean(list(map(sub, first, second)))
    return compute_wald_test(difference.value, difference.compute_standard_error(patients), cluster_count)
