"""What the binary, multi-label and multi-class tasks share: each output is a probability."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from vitimm_core.tasks import weighted_metrics
from vitimm_core.tasks.base import TASK_TYPES, Task
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.influence import Statistic, compute_auroc_statistic
from vitimm_core.tasks.logistic import logit, sigmoid
from vitimm_core.tasks.small_cells import SmallCellSuppressor
from vitimm_core.tasks.weighted_metrics import Metrics, Weights


class ClassificationTask(Task):
    """A task whose targets are 0 or 1."""

    score_name = "probability"
    onnx_output_name = "probability"
    score_unit = "per cent"
    effect_unit = "percentage points"
    effect_scale = 100
    effect_decimal_range = (1, 3)  # further decimals of a percentage point are rounding error
    summary_metrics = ("auroc", "auprc", "balanced_accuracy", "brier")
    curve_names = ("roc", "precision_recall", "calibration", "decision")
    subgroup_test_name = "DeLong's unpaired test"
    association_name = "AUROC"
    stratum_suffix = " per class"
    class_imbalance_item = (
        "Probabilities were recalibrated on held-out stays, unweighted.",
        "any weighting or resampling in the settings.",
    )

    @property
    def per_output_task(self) -> Task:
        return TASK_TYPES["binary"](kind="binary", columns=self.outputs[:1])

    def build_class_masks(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {"positive": targets == 1, "negative": targets == 0}

    def compute_prior_logits(self, targets: np.ndarray) -> np.ndarray:
        smoothed_prevalence = (np.nansum(targets, 0) + 1) / ((~np.isnan(targets)).sum(0) + 2)
        return self.convert_to_logits(smoothed_prevalence)

    def compute_validation_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        weights = np.ones((len(targets), 1))
        by_output = self.compute_threshold_free_metrics(targets, self.reshape_outputs(logits), weights)
        auroc = float(weighted_metrics.compute_macro_average(by_output)["auroc"][0])
        metrics = super().compute_validation_metrics(logits, targets)
        return metrics if np.isnan(auroc) else metrics | {"val_auroc": auroc}

    @abstractmethod
    def predict_classes(self, calibration: Calibration, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the shape of `scores`: where an output is predicted positive."""

    def compute_threshold_free_metrics(
        self, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> list[Metrics]:
        columns = zip(targets.T, scores.T, strict=True)
        return [weighted_metrics.compute_ranking_metrics(labels, risks, weights) for labels, risks in columns]

    def compute_weighted_metrics(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> tuple[Metrics, list[Metrics]]:
        by_output = self.compute_threshold_free_metrics(targets, scores, weights)
        columns = zip(by_output, targets.T, scores.T, self.predict_classes(calibration, scores).T, strict=True)
        for metrics, labels, risks, is_predicted in columns:
            metrics |= weighted_metrics.compute_confusion_metrics(labels, is_predicted, weights)
            metrics |= weighted_metrics.compute_calibration_metrics(labels, risks, weights)
        return weighted_metrics.compute_macro_average(by_output), by_output

    def compute_statistics(self, targets: np.ndarray, scores: np.ndarray) -> list[Statistic]:
        return list(map(compute_auroc_statistic, targets.T, scores.T))

    def compute_interval(self, value: float, half_widths: np.ndarray) -> list[float]:
        return [] if value in (0, 1) else sigmoid(logit(value) + half_widths / (value * (1 - value))).tolist()

    def select_top_output(self, scores: np.ndarray) -> int:
        return int(scores.argmax())

    def format_score(self, score: float, format_number: Callable[[float], str]) -> str:
        if not 0.001 <= score <= 0.99:
            return "<0.1%" if score < 0.5 else ">99%"
        return f"{score:.{0 if score >= 0.0995 else 1}%}"

    def compute_suppressed_output_mask(self, targets: np.ndarray, suppressor: SmallCellSuppressor) -> np.ndarray:
        """An AUROC is a multiple of 1 / (2 × positives × negatives), so its digits determine a hidden count.

        The mean over outputs would determine a single hidden AUROC, so the output with the next rarest class is
        hidden with it.
        """
        counts = self.build_output_counts(targets, suppressor)["Positive"]
        is_hidden = np.array([isinstance(count, str) for count in counts])
        minority_counts = self.build_strata(targets).sum(axis=1).min(axis=0)
        if (is_hidden & (minority_counts > 0)).sum() == 1:
            is_hidden[np.where(is_hidden | (minority_counts == 0), np.inf, minority_counts).argmin()] = True
        return is_hidden
