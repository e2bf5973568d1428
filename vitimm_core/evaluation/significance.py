"""P-values, and their correction for multiple comparisons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.tasks.base import Task


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval. None means undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None


def compute_wald_test(
    difference: float, standard_error: float, cluster_count: float = math.inf
) -> tuple[Estimate, float | None]:
    """Return `difference` with its 95% interval, and its p-value: below 0.05 exactly if the interval omits 0.

    A variance that was estimated from `cluster_count` clusters is biased low and noisy, so it is scaled up, and
    Student's t replaces the normal distribution.
    """
    from scipy.special import stdtrit

    if math.isnan(difference):
        return Estimate(None), None
    degrees_of_freedom = cluster_count - 1
    standard_error *= math.sqrt(1 + 1 / degrees_of_freedom)
    p_value = compute_p_value(difference, standard_error, degrees_of_freedom)
    half_width = stdtrit(degrees_of_freedom, 0.975) * standard_error
    interval = (difference - half_width, difference + half_width) if standard_error > 1e-12 else ()
    return Estimate(float(difference), *map(float, interval)), p_value


def count_effective_patients(strata: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return Kish's effective number of patients in each of `strata`, from `Task.build_strata`: (strata, outputs).

    It falls as a few of `patients`, which has an id for each stay, contribute most of the stays.
    """
    counts = np.zeros(strata.shape[::2])
    for stratum, output in np.ndindex(counts.shape):
        stay_counts = np.unique(patients[strata[stratum, :, output]], return_counts=True)[1].astype(float)
        counts[stratum, output] = stay_counts.sum() ** 2 / max(stay_counts @ stay_counts, 1)
    return counts


def count_clusters(task: Task, targets: np.ndarray, patients: np.ndarray) -> float:
    """Return the `cluster_count` of `compute_wald_test`, which is infinite if each patient has one stay.

    It is the effective number of patients in the minority class of the best-balanced output, and at least 2.
    """
    if len(np.unique(patients)) == len(patients):
        return math.inf
    return max(float(count_effective_patients(task.build_strata(targets), patients).min(axis=0).max()), 2.0)


def compute_p_value(difference: float, standard_error: float, degrees_of_freedom: float = math.inf) -> float | None:
    """Return the two-sided p-value of Student's t, by default the normal one; None if `standard_error` is 0."""
    from scipy.special import stdtr  # scipy.stats takes a second longer to import

    if difference == 0:
        return 1.0
    if math.isnan(difference) or not standard_error > 1e-12:
        return None
    return float(2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error))


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float | None]:
    """Return Holm's step-down adjusted p-values. An undefined test stays None, and is not counted."""
    ranked = sorted((p_value, index) for index, p_value in enumerate(p_values) if p_value is not None)
    corrected: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for rank, (p_value, index) in enumerate(ranked):
        corrected[index] = largest = min(1.0, max(largest, p_value * (len(ranked) - rank)))
    return corrected


def compute_paired_t_test(first: np.ndarray, second: np.ndarray, patients: np.ndarray) -> float | None:
    """Return the p-value of the paper's test: whether two models' scores differ, on each patient's mean."""
    differences = pd.Series(first - second).groupby(patients).mean(skipna=False)
    if len(differences) < 2:
        return None
    return compute_p_value(differences.mean(skipna=False), differences.sem(), len(differences) - 1)
