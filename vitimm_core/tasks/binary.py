"""One binary label."""

import numpy as np
import pandas as pd

from vitimm_core.tasks.base import Task, TaskKind
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.multilabel import MultilabelTask
from vitimm_core.tasks.small_cells import HIDDEN, Count, SmallCellSuppressor, SmallPatientCount


class BinaryTask(MultilabelTask):
    """A multi-label task with one column, whose classes can be balanced in the loss and counted in each table."""

    kind: TaskKind = "binary"

    lightgbm_objective = "binary"
    reference_benchmark = Task.reference_benchmark
    unused_settings = frozenset()
    prediction_schemas = ("meds",)

    @property
    def positive_class(self) -> str | None:
        """The value whose target is 1, unless it is spelt "1"."""
        return next((value for value in self.list_positive_values(0) if value != "1"), None)

    @property
    def type_description(self) -> str:
        return f"yes or no; positive: {self.positive_class}" if self.positive_class else "yes or no"

    def compute_positive_weight(self, targets: np.ndarray) -> float:
        positive_count = np.nansum(targets)
        return float(np.nansum(1 - targets) / positive_count) if positive_count > 0 else 1.0

    def build_metrics_entries(self, calibration: Calibration, targets: np.ndarray) -> dict[str, float]:
        return super().build_metrics_entries(calibration, targets) | {"threshold": calibration.thresholds[0]}

    def describe_prevalence(self, labels: pd.DataFrame, task_name: str) -> list[str]:
        suffix = f" ({self.positive_class})" if self.positive_class else ""
        return [f"{int(np.nansum(self.encode_targets(labels))):>8,}  of them positive for {task_name}{suffix}"]

    def build_subgroup_counts(
        self, targets: np.ndarray, masks: list[np.ndarray], suppressor: SmallCellSuppressor
    ) -> dict[str, list[Count]]:
        """Both margins of this table are known, so a subgroup with a small class is hidden with a complement."""
        labels, min_size = targets[:, 0], suppressor.min_cell_size

        def count_minority(mask: np.ndarray) -> int:
            return min(suppressor.count_patients(mask & (labels == label)) for label in (0, 1))

        is_hidden = np.array([self.is_small_subgroup(targets, mask, suppressor) for mask in masks])
        if is_hidden.any():
            can_complement = [count_minority(mask) >= min_size for mask in masks]
            is_hidden[np.argmax(can_complement)] = True
            if not any(can_complement) or count_minority(np.array(masks)[is_hidden].any(axis=0)) < 2 * min_size:
                is_hidden[:] = True
        rows = zip(masks, is_hidden, strict=True)
        return {"Positive": [HIDDEN if hide else suppressor.count_samples(mask & (labels == 1)) for mask, hide in rows]}

    def is_small_subgroup(self, targets: np.ndarray, mask: np.ndarray, suppressor: SmallCellSuppressor) -> bool:
        return suppressor.is_small(*(mask & (targets[:, 0] == label) for label in (0, 1)))

    def describe_class_sizes(
        self, targets: np.ndarray, suppressor: SmallCellSuppressor, has_patient_ids: bool
    ) -> list[str]:
        (count,) = self.build_output_counts(targets, suppressor)["Positive"]
        if isinstance(count, SmallPatientCount):
            return [f"positive: the {suppressor.noun} of fewer than {suppressor.min_cell_size} patients"]
        if isinstance(count, str):
            return [f"positive: {HIDDEN}"]
        patients = f" of {suppressor.count_patients(targets[:, 0] == 1):,} patients"
        return [f"positive: {count:,} {suppressor.noun}{patients if count and has_patient_ids else ''}"]
