"""One label with several exclusive classes: one-hot targets and a softmax output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vitimm_core.tasks.base import CohortSummarizer, CountFormatter, PositiveClasses, TaskKind
from vitimm_core.tasks.calibration import Calibration, LabelledLogits, compute_conformal_quantile, fit_with_prior
from vitimm_core.tasks.classification import ClassificationTask
from vitimm_core.tasks.logistic import log_softmax
from vitimm_core.tasks.small_cells import Count, SmallCellSuppressor
from vitimm_core.tasks.weighted_metrics import Metrics, Weights, compute_calibration_error, compute_means

if TYPE_CHECKING:
    from torch import Tensor


class MulticlassTask(ClassificationTask):
    """The cross-entropy over classes, and temperature scaling."""

    kind: TaskKind = "multiclass"

    output_noun = "class"
    plural_output_noun = "classes"
    score_heading = "Probability of"
    paired_tests = ("DeLong",)  # the t-test compares mean scores, and a stay's scores always sum to 1
    output_description = "A probability for each class, after temperature scaling on held-out stays."
    per_output_note = "Each class is evaluated against all the others."

    @property
    def outputs(self) -> list[str]:
        return self.classes

    @property
    def type_description(self) -> str:
        return f"{len(self.classes)} classes"

    def encode_targets(self, labels: pd.DataFrame, positive_classes: PositiveClasses | None = None) -> np.ndarray:
        encoding = {name.casefold(): index for index, name in enumerate(self.classes)}
        indices = self._encode_column(labels.iloc[:, 0], encoding)[:, None]
        return np.where(np.isnan(indices), np.nan, indices == np.arange(len(self.classes)))

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(targets[:, :1]), np.nan, targets.argmax(axis=1)[:, None])

    def has_both_classes(self, targets: np.ndarray) -> np.ndarray:
        return np.full(len(self.classes), super().has_both_classes(targets).any())

    def _compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -log_softmax(logits)[targets == 1]

    def compute_tensor_losses(self, logits: Tensor, targets: Tensor, positive_weight: Tensor | None = None) -> Tensor:
        return -logits.log_softmax(-1) * targets

    def _reduce_losses(self, losses: Tensor) -> Tensor:
        return losses.mean(0).sum()

    @staticmethod
    def convert_to_scores(logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits))

    def convert_to_logits(self, scores: np.ndarray) -> np.ndarray:
        return np.log(scores.clip(min=1e-12))

    def convert_tensor_to_scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def combine_output_logits(self, logits: np.ndarray) -> np.ndarray:
        """The logarithms of the one-vs-rest probabilities are softmax logits."""
        return -np.logaddexp(0, -logits)

    def combine_output_tensor(self, logits: Tensor) -> Tensor:
        from torch.nn.functional import softplus

        return -softplus(-logits)

    def fit_calibration(
        self, validation: LabelledLogits, training: LabelledLogits, is_out_of_fold: bool
    ) -> Calibration:
        """Temperature scaling: one slope for all classes, and no intercept."""
        validation = validation.select_labelled()
        logits, targets = validation.concatenate(training.select_labelled()) if is_out_of_fold else validation

        def compute_objective(slope: np.ndarray) -> tuple[float, np.ndarray]:
            gradient = np.sum((self.convert_to_scores(logits * slope) - targets) * logits)
            return self._compute_losses(logits * slope, targets).sum(), gradient

        (slope,) = fit_with_prior([compute_objective], [1.0]) if self.has_both_classes(targets).all() else [1.0]
        errors = 1 - self.convert_to_scores(validation.logits * slope)[validation.targets == 1]
        class_count, quantiles = len(self.classes), [[compute_conformal_quantile(errors)]]
        return Calibration(
            kind=self.kind, slope=[slope] * class_count, intercept=[0.0] * class_count, quantiles=quantiles
        )

    def _build_conformal_sets(self, calibration: Calibration, scores: np.ndarray) -> np.ndarray:
        return 1 - scores <= calibration.error_limits

    def compute_coverage(self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return (self._build_conformal_sets(calibration, scores) * targets).sum(axis=1, keepdims=True)

    def summarize_conformal_sets(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, suppressor: SmallCellSuppressor
    ) -> dict[str, list[Any]]:
        sizes, is_known = self._build_conformal_sets(calibration, scores).sum(axis=1), ~np.isnan(targets).any(axis=1)
        columns = {"Classes in a set": sizes, "One answer": sizes == 1}
        return {name: [suppressor.compute_mean(values, is_known)] for name, values in columns.items()}

    def predict_classes(self, calibration: Calibration, scores: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes), dtype=bool)[scores.argmax(1)]

    def compute_weighted_metrics(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> tuple[Metrics, list[Metrics]]:
        overall, by_output = super().compute_weighted_metrics(calibration, targets, scores, weights)
        is_predicted = self.predict_classes(calibration, scores)
        is_correct = targets[is_predicted]
        overall["balanced_accuracy"] = overall.pop("sensitivity")
        del overall["specificity"]
        overall["accuracy"] = compute_means([is_correct], ~np.isnan(is_correct), weights)[0]
        overall["brier"] = overall["brier"] * len(self.classes)
        overall["ece"] = compute_calibration_error(is_correct, scores[is_predicted])
        return overall, by_output

    def build_label_columns(self, targets: np.ndarray) -> dict[str, np.ndarray | pd.Series]:
        return {"label": np.array(self.classes)[targets.argmax(1)]}

    def describe_label_counts(self, targets: np.ndarray, format_count: CountFormatter) -> list[str]:
        counts = [f"{name}, {format_count(targets[:, index] == 1)}" for index, name in enumerate(self.classes)]
        return [f"Label '{self.columns[0]}' (multi-class): {'; '.join(counts)}."]

    def describe_validation_warnings(self, targets: np.ndarray) -> list[str]:
        warning = "Validation has one class only, so it was not used to select or calibrate the model."
        return [warning] if len(targets) and not self.has_both_classes(targets).all() else []

    def format_output_name(self, output: int) -> str:
        return f"{self.columns[0]}: {self.classes[output]}"

    def summarize_outcomes(self, targets: np.ndarray, summarizer: CohortSummarizer) -> dict[str, dict[str, str]]:
        return summarizer.format_counts(dict(zip(self.classes, targets.T == 1, strict=True)))

    def build_output_counts(self, targets: np.ndarray, suppressor: SmallCellSuppressor) -> dict[str, list[Count]]:
        return {"Positive": suppressor.suppress_partition(list(targets.T == 1))}
