"""The bootstrap over patients: a resample takes all of a patient's stays or none."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.evaluation.metrics import convert_to_finite_float, mask_unscored
from vitimm_core.evaluation.seed_variation import VarianceComponent, compute_component_test
from vitimm_core.evaluation.significance import Estimate, compute_wald_test
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.weighted_metrics import ClusterWeights, Metrics, compute_macro_average

RESAMPLE_COUNT = 1000
_MIN_DEFINED_FRACTION = 0.95


@dataclass(frozen=True)
class BootstrapMetrics:
    observed: Metrics
    """One value for each metric, on the original stays."""
    replicates: Metrics
    """One value for each metric and resample."""

    def __getitem__(self, name: str) -> Estimate:
        """Return a metric with its percentile interval: none if the replicates are often undefined, or equal."""
        value = convert_to_finite_float(self.observed[name][0])
        replicates = _select_defined(self.replicates[name])
        if replicates is None or value is None:
            return Estimate(value)
        low, high = np.percentile(replicates, [2.5, 97.5]).tolist()
        return Estimate(value, low, high) if low < high else Estimate(value)

    def test_difference(
        self,
        other: BootstrapMetrics,
        name: str,
        cluster_count: float = np.inf,
        seed_variance: VarianceComponent | None = None,
    ) -> tuple[Estimate, float | None]:
        """Return this metric minus that of `other`, which must have the same resamples, and the p-value.

        The interval and the p-value both use the replicates' standard deviation. Counting replicates instead could
        give no p below 0.002, which is too coarse to correct for many pairs. `seed_variance` is added to theirs.
        """
        difference = self.observed[name][0] - other.observed[name][0]
        replicates = _select_defined(self.replicates[name] - other.replicates[name])
        if replicates is None:
            return Estimate(convert_to_finite_float(difference)), None
        if seed_variance:
            variance = float(replicates.var(ddof=1)) * (1 + 1 / (cluster_count - 1))
            return compute_component_test(
                float(difference), [VarianceComponent(variance, cluster_count - 1), seed_variance]
            )
        return compute_wald_test(difference, float(replicates.std(ddof=1)), cluster_count)


def sample_bootstrap_weights(
    patient_ids: np.ndarray | pd.Series, resample_count: int = RESAMPLE_COUNT
) -> ClusterWeights:
    """Return how often each stay occurs in each resample: (stays, resamples). The stays' order does not matter."""
    codes, patients = pd.factorize(np.asarray(patient_ids), sort=True, use_na_sentinel=False)
    rng, patient_count = np.random.default_rng(0), len(patients)
    weights = np.empty((resample_count, patient_count), np.float32)
    for row in weights:
        row[:] = np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
    return ClusterWeights(codes, np.ascontiguousarray(weights.T))


def bootstrap_metrics(
    task: Task, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, weights: ClusterWeights
) -> tuple[BootstrapMetrics, list[BootstrapMetrics]]:
    """Return all metrics of the task, and of each output. `weights` is from `sample_bootstrap_weights`."""
    arrays = mask_unscored(task, targets, scores)
    observed, observed_by_output = task.compute_weighted_metrics(calibration, *arrays, np.ones((len(weights), 1)))
    replicates, replicates_by_output = task.compute_weighted_metrics(calibration, *arrays, weights)
    by_output = list(map(BootstrapMetrics, observed_by_output, replicates_by_output))
    return BootstrapMetrics(observed, replicates), by_output


def bootstrap_threshold_free_metrics(
    task: Task, targets: np.ndarray, scores: np.ndarray, weights: ClusterWeights
) -> BootstrapMetrics:
    """Return the task's metrics that need no threshold, which include its primary metric."""
    arrays = mask_unscored(task, targets, scores)
    observed = compute_macro_average(task.compute_threshold_free_metrics(*arrays, np.ones((len(weights), 1))))
    return BootstrapMetrics(observed, compute_macro_average(task.compute_threshold_free_metrics(*arrays, weights)))


def _select_defined(replicates: np.ndarray) -> np.ndarray | None:
    defined = replicates[np.isfinite(replicates)]
    return defined if len(defined) >= max(2, _MIN_DEFINED_FRACTION * len(replicates)) else None
