"""One or more numeric labels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vitimm_core.data.label_values import list_classes
from vitimm_core.tasks.base import CohortSummarizer, CountFormatter, PositiveClasses, Task, TaskKind
from vitimm_core.tasks.calibration import Calibration, LabelledLogits, compute_conformal_quantile
from vitimm_core.tasks.influence import Statistic, compute_mae_statistic
from vitimm_core.tasks.small_cells import SmallCellSuppressor
from vitimm_core.tasks.weighted_metrics import Metrics, Weights, compute_regression_metrics

if TYPE_CHECKING:
    from torch import Tensor


class RegressionTask(Task):
    """Standardized targets, the squared error and the identity link."""

    kind: TaskKind = "regression"

    lightgbm_objective = "regression"
    score_name = "prediction"
    onnx_output_name = "value"
    score_heading = "Predicted"
    score_unit = "the label's unit"
    effect_unit = "the units of {subject}"
    effect_scale = 1
    effect_decimal_range = (0, np.inf)
    summary_metrics = ("mae", "rmse", "r2")
    curve_names = ("calibration_by_output",)  # each label has its own unit, so they cannot share axes
    paired_tests = ("t-test",)
    subgroup_test_name = "a normal test of the mean errors"
    association_name = "rank correlation"
    output_description = "A value in the label's unit, with a conformal interval."
    stratum_suffix = ""
    class_imbalance_item = ("Does not apply to a numeric label.", "")

    @property
    def type_description(self) -> str:
        return "numeric"

    @property
    def per_output_task(self) -> Task:
        return RegressionTask(columns=self.columns[:1])

    def encode_targets(self, labels: pd.DataFrame, positive_classes: PositiveClasses | None = None) -> np.ndarray:
        columns = []
        for _, column in labels.items():
            values = pd.Series({value: value for value in list_classes(column)}, dtype=object)
            numbers = pd.to_numeric(values, errors="coerce").replace([np.inf, -np.inf], np.nan)
            columns.append(self._encode_column(column, numbers))
        return np.column_stack(columns)

    def fit_target_scale(self, targets: np.ndarray) -> tuple[list[float], list[float]]:
        return np.nanmean(targets, 0).tolist(), [std or 1.0 for std in np.nanstd(targets, 0).tolist()]

    def _compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (logits - targets)[~np.isnan(targets)] ** 2

    def compute_negative_log_likelihood(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """That of a normal distribution with a fitted variance, so that the label's unit does not matter."""
        return np.log(self.compute_loss(logits, targets) + 1e-300) / 2

    def differentiate_losses(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The noise has variance 1, which is an upper bound for standardized targets."""
        return (logits - targets) ** 2 / 2, logits - targets, np.ones_like(logits)

    def compute_tensor_losses(self, logits: Tensor, targets: Tensor, positive_weight: Tensor | None = None) -> Tensor:
        from torch.nn.functional import mse_loss

        return mse_loss(logits, targets, reduction="none")

    def _reduce_losses(self, losses: Tensor) -> Tensor:
        """Half the squared error has the same gradient as the log loss: the score minus the target."""
        return super()._reduce_losses(losses / 2)

    def fit_calibration(
        self, validation: LabelledLogits, training: LabelledLogits, is_out_of_fold: bool
    ) -> Calibration:
        """The identity map, with a conformal quantile of each output's absolute errors."""
        count = len(self.outputs)
        columns = map(validation.select_output, range(count))
        quantiles = [[compute_conformal_quantile(np.abs(values - labels))] for values, labels in columns]
        return Calibration(kind=self.kind, slope=[1.0] * count, intercept=[0.0] * count, quantiles=quantiles)

    def compute_coverage(self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(targets), np.nan, np.abs(targets - scores) <= calibration.error_limits[:, 0])

    def summarize_conformal_sets(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, suppressor: SmallCellSuppressor
    ) -> dict[str, list[Any]]:
        limits = calibration.error_limits[:, 0]
        return {"Interval": [f"±{limit:.3g}" if np.isfinite(limit) else "unbounded" for limit in limits]}

    def compute_threshold_free_metrics(
        self, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> list[Metrics]:
        columns = zip(targets.T, scores.T, strict=True)
        return [compute_regression_metrics(labels, predictions, weights) for labels, predictions in columns]

    def compute_statistics(self, targets: np.ndarray, scores: np.ndarray) -> list[Statistic]:
        return list(map(compute_mae_statistic, targets.T, scores.T))

    def compute_interval(self, value: float, half_widths: np.ndarray) -> list[float]:
        return (value * np.exp(half_widths / value)).tolist() if value else []

    def describe_label_counts(self, targets: np.ndarray, format_count: CountFormatter) -> list[str]:
        sentences = []
        for name, labels in zip(self.columns, targets.T, strict=True):
            is_known = ~np.isnan(labels)
            value_range = f", from {np.nanmin(labels):g} to {np.nanmax(labels):g}" if is_known.any() else ""
            sentences.append(f"Label '{name}' (numeric): {format_count(is_known)}{value_range}.")
        return sentences

    def summarize_outcomes(self, targets: np.ndarray, summarizer: CohortSummarizer) -> dict[str, dict[str, str]]:
        columns = zip(self.outputs, targets.T, strict=True)
        return {f"{name}, mean (SD)": summarizer.format_mean(labels) for name, labels in columns}
