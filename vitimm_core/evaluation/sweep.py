"""Ranks the settings of a sweep by their out-of-fold scores, and tests each against the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.errors import UserError
from vitimm_core.evaluation.seed_variation import (
    SIGNIFICANCE_LEVEL,
    VarianceComponent,
    compute_component_test,
    compute_half_width,
    estimate_seed_variance,
)
from vitimm_core.evaluation.significance import Estimate, count_effective_patients
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.influence import Statistic
from vitimm_core.tasks.weighted_metrics import compute_macro_average

BEST, WORSE, UNRESOLVED, UNTESTED = "best", "worse", "no clear difference", "not tested"
_ERROR_METRICS = ("mae", "rmse")


@dataclass(frozen=True)
class SettingResult:
    metric: Estimate
    """The task's primary metric: its mean over the seeds."""
    seed_values: np.ndarray
    other_metrics: dict[str, float]
    """The task's other summary metrics that need no threshold, as means over the seeds."""
    difference: Estimate
    """This setting's metric minus the best one's. The intervals of all pairs hold together."""
    p_value: float | None
    """Corrected for the number of pairs."""
    verdict: str
    rank: int


def rank_settings(
    task: Task, targets: np.ndarray, patient_groups: np.ndarray, scores: Sequence[np.ndarray]
) -> list[SettingResult]:
    """Return a result for each item of `scores`, which is seeds × samples × outputs. `targets` is samples × outputs.

    The best setting is chosen from the data, so the correction covers all pairs, and not only those that are shown.
    """
    patients = pd.factorize(patient_groups)[0]
    degrees = max(float(count_effective_patients(task.build_strata(targets), patients).min(axis=0).max()) - 1, 1.0)
    by_seed = [[Statistic.from_mean(task.compute_statistics(targets, item)) for item in items] for items in scores]
    means = list(map(Statistic.from_mean, by_seed))
    seed_values = [np.array([statistic.value for statistic in statistics]) for statistics in by_seed]
    if np.isnan(seed_values).any():
        raise UserError(f"The {task.primary_metric} of these samples is undefined. Add samples of each class.")
    sign = 1 if task.primary_metric in _ERROR_METRICS else -1
    order = np.argsort([sign * mean.value for mean in means], kind="stable").tolist()

    def list_components(statistic: Statistic, *values: np.ndarray) -> list[VarianceComponent]:
        seed_component = estimate_seed_variance(*values)
        patient_component = VarianceComponent(statistic.compute_standard_error(patients) ** 2, degrees)
        return [patient_component, *([seed_component] if seed_component else [])]

    results, best, pair_count = [], order[0], math.comb(len(scores), 2)
    for index, (mean, values) in enumerate(zip(means, seed_values, strict=True)):
        half_width = compute_half_width(list_components(mean, values))
        interval = task.compute_interval(mean.value, np.array([-half_width, half_width])) if half_width > 0 else []
        statistic = mean - means[best]
        difference, p_value, verdict = Estimate(statistic.value), None, BEST if index == best else UNTESTED
        if index != best and len(values) > 1:
            components = list_components(statistic, values, seed_values[best])
            difference, p_value = compute_component_test(statistic.value, components, pair_count)
            if task.primary_metric not in _ERROR_METRICS and difference.low is not None and difference.high is not None:
                difference = Estimate(difference.value, max(difference.low, -1.0), min(difference.high, 1.0))
            verdict = UNTESTED if p_value is None else WORSE if p_value < SIGNIFICANCE_LEVEL else UNRESOLVED
        others, rank = _compute_other_metrics(task, targets, scores[index]), order.index(index) + 1
        results.append(
            SettingResult(Estimate(mean.value, *interval), values, others, difference, p_value, verdict, rank)
        )
    return results


def _compute_other_metrics(task: Task, targets: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    weights = np.ones((len(targets), 1))
    by_seed = [compute_macro_average(task.compute_threshold_free_metrics(targets, item, weights)) for item in scores]
    means = compute_macro_average(by_seed)
    return {name: float(means[name][0]) for name in task.summary_metrics[1:] if name in means}
