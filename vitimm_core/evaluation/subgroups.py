"""The primary metric in a subgroup of stays, and whether it differs from that of the other stays."""

from dataclasses import replace

import numpy as np

from vitimm_core.evaluation.delong import compute_delong_p_value
from vitimm_core.evaluation.metrics import convert_to_finite_float
from vitimm_core.evaluation.significance import Estimate, count_effective_patients
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.influence import Statistic

_NORMAL_QUANTILES = np.array([-1.959964, 1.959964])
_MIN_STRATUM_PATIENT_COUNT = 30  # below it, a subgroup's own variance estimate is often far too small


def compare_subgroup(
    task: Task, targets: np.ndarray, scores: np.ndarray, mask: np.ndarray, patients: np.ndarray
) -> tuple[Estimate, int, float | None]:
    """Return the primary metric of the stays in `mask`, the number of outputs that it averages, and a p-value.

    The test is unpaired, against all other stays. `patients` has an integer code for each stay.
    """
    group_targets = [np.where(group[:, None], targets, np.nan) for group in (mask, ~mask)]
    inside, outside = (task.compute_statistics(group, scores) for group in group_targets)
    if len(inside) > 1:  # otherwise one rare label would leave the mean over all labels without an interval
        inside, outside = (list(map(_discard_if_no_variance, group)) for group in (inside, outside))
    is_defined, is_defined_outside = (~np.isnan([item.value for item in group]) for group in (inside, outside))

    def compute_min_standard_error(groups: list[np.ndarray], outputs: np.ndarray) -> float:
        """Return the standard error of `groups` if they varied as all stays do, or 0 if they have many patients."""
        counts = np.array(
            [count_effective_patients(task.build_strata(group[:, outputs]), patients) for group in groups]
        )
        if not outputs.any() or counts.min() >= _MIN_STRATUM_PATIENT_COUNT:
            return 0.0
        statistics = task.compute_statistics(targets[:, outputs], scores[:, outputs])
        squares = np.column_stack([statistic.influences**2 for statistic in statistics])
        strata = task.build_strata(targets[:, outputs])
        variance_per_stay = (strata * squares).sum(axis=1) * strata.sum(axis=1)
        return float(np.sqrt((variance_per_stay / counts).sum()) / outputs.sum())

    mean = Statistic.from_mean(inside)
    error = np.maximum(mean.compute_standard_error(patients), compute_min_standard_error(group_targets[:1], is_defined))
    interval = task.compute_interval(mean.value, _NORMAL_QUANTILES * error) if error > 1e-12 else []
    min_error = compute_min_standard_error(group_targets, is_defined & is_defined_outside)
    p_value = compute_delong_p_value(inside, outside, patients, min_error)
    return Estimate(convert_to_finite_float(mean.value), *interval), int(is_defined.sum()), p_value


def _discard_if_no_variance(statistic: Statistic) -> Statistic:
    return replace(statistic, value=np.nan) if np.isnan(statistic.compute_standard_error()) else statistic
