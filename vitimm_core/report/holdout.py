"""A run's metrics on its test split, with small-cell suppression applied."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from vitimm_core.evaluation.bootstrap import bootstrap_metrics
from vitimm_core.evaluation.comparison import RunPredictions
from vitimm_core.evaluation.metrics import mask_unscored
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.report.tables import Cell
from vitimm_core.tasks.small_cells import HIDDEN, SmallCellSuppressor
from vitimm_core.tasks.weighted_metrics import ClusterWeights, Weights


class HoldoutMetrics:
    """The test stays of `run`, which the mask or slice `rows` selects, with their bootstrap metrics.

    `suppressor` and the bootstrap `weights` have a row for each test stay.
    """

    def __init__(
        self,
        run: EvaluationResult | RunPredictions,
        rows: np.ndarray | slice,
        suppressor: SmallCellSuppressor,
        weights: ClusterWeights,
    ) -> None:
        self.task, self.calibration, self.has_patient_ids = run.task, run.calibration, run.has_patient_ids
        self.rows, self.suppressor, self.weights = rows, suppressor, weights
        self.targets, self.scores = mask_unscored(run.task, run.targets[rows], run.scores[rows])
        self.is_labelled = (~np.isnan(self.targets)).any(axis=1)
        self.overall, self.by_output = bootstrap_metrics(run.task, run.calibration, self.targets, self.scores, weights)
        self.suppressed_outputs = run.task.compute_suppressed_output_mask(self.targets, suppressor)
        is_varied = pd.DataFrame(self.targets).nunique().to_numpy() > 1
        self.is_suppressed = bool(self.suppressed_outputs.any() and self.suppressed_outputs[is_varied].all())
        """Whether every output that contributes to the mean of the primary metric is suppressed."""

    def add_metric(self, name: str, compute_values: Callable[[Weights], np.ndarray]) -> None:
        """Add an overall metric. `compute_values` returns its value for each resample of the weights."""
        self.overall.observed[name] = compute_values(np.ones((len(self.weights), 1)))
        self.overall.replicates[name] = compute_values(self.weights)

    def get_metric(self, name: str) -> Cell:
        return HIDDEN if self.is_suppressed else self.overall[name]

    def get_output_metric(self, output: int, name: str) -> Cell:
        return HIDDEN if self.suppressed_outputs[output] else self.by_output[output][name]

    def describe_size(self, mask: np.ndarray, stay_count: int | None = None) -> str:
        """Return the numbers of samples and patients in `mask`, then any class sizes that the task states."""
        patients = f"{self.suppressor.count_patients(mask):,}" if self.has_patient_ids else "an unknown number of"
        class_sizes = self.task.describe_class_sizes(self.targets, self.suppressor, self.has_patient_ids)
        size = f"{self.suppressor.count_samples(mask):,} test {self.suppressor.noun}"
        size += f" from {stay_count:,} stays" if stay_count else ""
        return "; ".join([f"{size} of {patients} patients", *class_sizes])
