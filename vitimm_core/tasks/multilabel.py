"""Several binary labels, each with a sigmoid output."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vitimm_core.tasks.base import CohortSummarizer, CountFormatter, PositiveClasses, TaskKind
from vitimm_core.tasks.binary_encoding import resolve_encodings
from vitimm_core.tasks.calibration import Calibration, LabelledLogits, compute_conformal_quantile, fit_platt_scaling
from vitimm_core.tasks.classification import ClassificationTask
from vitimm_core.tasks.logistic import logit, sigmoid
from vitimm_core.tasks.small_cells import Count, SmallCellSuppressor

if TYPE_CHECKING:
    from torch import Tensor


class MultilabelTask(ClassificationTask):
    """The binary cross-entropy, the logit link and Platt scaling, for each label independently."""

    kind: TaskKind = "multilabel"

    reference_benchmark = "phenotype classification"
    score_heading = "Risk of"
    paired_tests = ("DeLong", "t-test")
    output_description = "A probability for each label, after Platt scaling on held-out stays."

    @property
    def type_description(self) -> str:
        return "each yes or no"

    def list_positive_values(self, output: int) -> list[str]:
        """Return the values of a label column whose target is 1, as spelt in the training data."""
        return [value for value, target in self.encodings[output].items() if target] if self.encodings else []

    def encode_targets(self, labels: pd.DataFrame, positive_classes: PositiveClasses | None = None) -> np.ndarray:
        encodings = resolve_encodings(labels, positive_classes or {}, self.encodings, is_training=False)
        columns = zip(labels.columns, encodings, strict=True)
        return np.column_stack([self._encode_column(labels[name], encoding) for name, encoding in columns])

    def _compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_known = ~np.isnan(targets)
        return np.logaddexp(0, logits[is_known]) - targets[is_known] * logits[is_known]

    def differentiate_losses(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scores = sigmoid(logits)
        return np.logaddexp(0, logits) - targets * logits, scores - targets, scores * (1 - scores)

    def compute_tensor_losses(self, logits: Tensor, targets: Tensor, positive_weight: Tensor | None = None) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=positive_weight)

    @staticmethod
    def convert_to_scores(logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def convert_to_logits(self, scores: np.ndarray) -> np.ndarray:
        return logit(scores)

    def convert_tensor_to_scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def fit_calibration(
        self, validation: LabelledLogits, training: LabelledLogits, is_out_of_fold: bool
    ) -> Calibration:
        calibration = Calibration(kind=self.kind, slope=[], intercept=[])
        for output in range(len(self.outputs)):
            logits, labels = column = validation.select_output(output)
            slope, intercept, threshold = fit_platt_scaling(column, training.select_output(output), is_out_of_fold)
            errors = np.abs(labels - sigmoid(logits * slope + intercept))
            calibration.slope.append(slope)
            calibration.intercept.append(intercept)
            calibration.thresholds.append(threshold)
            calibration.quantiles.append([compute_conformal_quantile(errors[labels == label]) for label in (0, 1)])
        return calibration

    def _build_conformal_sets(self, calibration: Calibration, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the shape (stays, outputs, 2): whether each set contains 0, and 1."""
        return np.stack([scores, 1 - scores], axis=-1) <= calibration.error_limits

    def compute_coverage(self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        sets = self._build_conformal_sets(calibration, scores)
        return targets * sets[..., 1] + (1 - targets) * sets[..., 0]

    def summarize_conformal_sets(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, suppressor: SmallCellSuppressor
    ) -> dict[str, list[Any]]:
        sets, mean = self._build_conformal_sets(calibration, scores).T, suppressor.compute_mean
        is_positive, is_negative = targets.T == 1, targets.T == 0
        return {
            "Among positives": list(map(mean, sets[1], is_positive, is_negative)),
            "Among negatives": list(map(mean, sets[0], is_negative, is_positive)),
            "One answer": list(map(mean, sets.sum(axis=0) == 1, is_positive | is_negative)),
        }

    def predict_classes(self, calibration: Calibration, scores: np.ndarray) -> np.ndarray:
        return scores >= calibration.thresholds

    def build_metrics_entries(self, calibration: Calibration, targets: np.ndarray) -> dict[str, float]:
        return {"positives": int((targets == 1).sum())}

    def build_label_columns(self, targets: np.ndarray) -> dict[str, np.ndarray | pd.Series]:
        columns = super().build_label_columns(targets)
        return {name: pd.Series(labels).astype("Int64") for name, labels in columns.items()}

    def describe_label_counts(self, targets: np.ndarray, format_count: CountFormatter) -> list[str]:
        return [
            f"Label '{name}' (binary): positive ({' or '.join(self.list_positive_values(output)) or 1}) in "
            f"{format_count(targets[:, output] == 1)}, negative in {format_count(targets[:, output] == 0)}."
            for output, name in enumerate(self.columns)
        ]

    def describe_validation_warnings(self, targets: np.ndarray) -> list[str]:
        names = ", ".join(compress(self.outputs, ~self.has_both_classes(targets)))
        warning = (
            f"Validation has one class only for {names}, so the training stays set the mean risk and the threshold."
        )
        return [warning] if names and len(targets) else []

    def summarize_outcomes(self, targets: np.ndarray, summarizer: CohortSummarizer) -> dict[str, dict[str, str]]:
        return {
            name: summarizer.format_counts(self.build_class_masks(labels))["positive"]
            for name, labels in zip(self.outputs, targets.T, strict=True)
        }

    def build_output_counts(self, targets: np.ndarray, suppressor: SmallCellSuppressor) -> dict[str, list[Count]]:
        return {"Positive": [suppressor.suppress_partition([labels == 1, labels == 0])[0] for labels in targets.T]}
