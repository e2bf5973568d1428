"""The metrics of one split, as metrics.json holds them."""

import numpy as np

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.calibration import Calibration


def compute_metrics(
    task: Task, calibration: Calibration, targets: np.ndarray, scores: np.ndarray
) -> dict[str, float | int | None]:
    """Return the metrics of `scores` against `targets`, both (stays, outputs). An undefined metric is None."""
    targets, scores = mask_unscored(task, targets, scores)
    overall, by_output = task.compute_weighted_metrics(calibration, targets, scores, np.ones((len(targets), 1)))
    entries = {name: convert_to_finite_float(values[0]) for name, values in overall.items()}
    entries["stays"] = int((~np.isnan(targets)).any(axis=1).sum())
    entries |= task.build_metrics_entries(calibration, targets)
    if len(by_output) > 1:
        defined_count = sum(not np.isnan(metrics[task.primary_metric][0]) for metrics in by_output)
        entries |= {task.plural_output_noun: len(by_output), f"{task.plural_output_noun}_defined": defined_count}
    return entries


def convert_to_finite_float(number: float) -> float | None:
    return float(number) if np.isfinite(number) else None


def mask_unscored(task: Task, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays as (stays, outputs). Where a score is NaN, the target becomes NaN and the score 0."""
    targets, scores = task.reshape_outputs(targets), task.reshape_outputs(scores)
    return np.where(np.isnan(scores), np.nan, targets), np.where(np.isnan(scores), 0, scores)
