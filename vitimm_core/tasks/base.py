"""The interface of a task type. No code outside this package branches on the type.

`logits`, `targets` and `scores` have the shape (stays, outputs). A target is NaN where its label is unknown.
Scores are calibrated probabilities; in regression, logits and scores are both predicted values. `weights` has the
shape (stays, resamples), and `output` is an index into `Task.outputs`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from inspect import isabstract
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np
import pandas as pd
from pydantic import BaseModel, model_validator

from vitimm_core.data.label_values import normalize_labels
from vitimm_core.errors import UserError
from vitimm_core.tasks.weighted_metrics import Metrics, Weights, compute_macro_average

if TYPE_CHECKING:
    from torch import Tensor

    from vitimm_core.tasks.calibration import Calibration, LabelledLogits
    from vitimm_core.tasks.influence import Statistic
    from vitimm_core.tasks.small_cells import Count, SmallCellSuppressor

TaskKind = Literal["binary", "multilabel", "multiclass", "regression"]
type PositiveClasses = Mapping[str, Sequence[str]]
"""For some label columns, the normalized values that `--positive-class` names."""
type CountFormatter = Callable[[np.ndarray], str]
"""Formats the size of a boolean mask over stays."""

TASK_TYPES: dict[str, type[Task]] = {}
"""Each concrete subclass of `Task`, by its `kind`."""


class CohortSummarizer(Protocol):
    """Formats rows of the report's table of characteristics. A row has a cell for each split."""

    def format_counts(self, groups: dict[str, np.ndarray]) -> dict[str, dict[str, str]]: ...

    def format_mean(self, values: np.ndarray) -> dict[str, str]: ...


class Task(BaseModel):
    """The label columns of a run, and all behaviour that depends on their type.

    `Task.model_validate`, and a pydantic field of this type, construct the subclass that `kind` names.
    """

    kind: TaskKind
    columns: list[str]
    classes: list[str] = []
    """The classes of a multi-class label, as spelt in the training data."""
    encodings: list[dict[str, float]] = []
    """For each binary label column, the target (1 or 0) of each value as spelt. Format 1 has none."""

    # Training
    lightgbm_objective: ClassVar[str]
    """Defined for a `per_output_task`."""
    reference_benchmark: ClassVar[str] = "in-hospital mortality"
    """The MIMIC benchmark task whose published hyperparameters the baselines use."""
    unused_settings: ClassVar[frozenset[str]] = frozenset({"balance_classes"})

    # Output files
    score_name: ClassVar[str]
    """The name, or the prefix, of the score columns."""
    onnx_output_name: ClassVar[str]
    prediction_schemas: ClassVar[tuple[str, ...]] = ()
    """The sources whose own schema for predictions can represent this task."""
    output_noun: ClassVar[str] = "label"
    plural_output_noun: ClassVar[str] = "labels"

    # Explanations
    score_heading: ClassVar[str]
    """Precedes the name of the explained output, as in "Risk of"."""
    score_unit: ClassVar[str]
    effect_unit: ClassVar[str]
    """The unit of a change in score times `effect_scale`. It may contain the placeholder `{subject}`."""
    effect_scale: ClassVar[int]
    effect_decimal_range: ClassVar[tuple[float, float]]
    """The minimum and maximum number of decimals of a scaled effect."""

    # The report
    summary_metrics: ClassVar[tuple[str, ...]]
    """The metrics at the top of the report. The first is the primary metric."""
    curve_names: ClassVar[tuple[str, ...]]
    """The plots of performance, which `report.curves` builds by these names."""
    paired_tests: ClassVar[tuple[str, ...]]
    """The tests between two runs, besides the paired bootstrap."""
    subgroup_test_name: ClassVar[str]
    association_name: ClassVar[str]
    """The statistic that measures an input's association with a label, in label screening."""
    output_description: ClassVar[str]
    """What a score is, for the model card."""
    per_output_note: ClassVar[str] = ""
    """The note below the table of each output's metrics."""
    stratum_suffix: ClassVar[str]
    """Follows a number of patients that is required in each stratum of `build_strata`."""
    class_imbalance_item: ClassVar[tuple[str, str]]
    """TRIPOD+AI item 13: what the run states, and what the authors must add."""

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        if not isabstract(cls):
            TASK_TYPES[cls.model_fields["kind"].default] = cls

    @model_validator(mode="wrap")
    @classmethod
    def _select_subclass(cls, data: Any, handler: Callable[[Any], Task]) -> Task:
        if cls is Task and isinstance(data, dict):
            if data.get("kind") not in TASK_TYPES:
                raise ValueError(f"kind is {data.get('kind')!r}, and must be one of {', '.join(TASK_TYPES)}")
            return TASK_TYPES[data["kind"]].model_validate(data)
        return handler(data)

    @property
    def outputs(self) -> list[str]:
        """The name of each column of the logits, targets and scores."""
        return self.columns

    @property
    def primary_metric(self) -> str:
        return self.summary_metrics[0]

    @property
    @abstractmethod
    def type_description(self) -> str:
        """The type of the label, as the report states it."""

    @property
    def comparison_key(self) -> tuple[str, ...]:
        """Equal for two tasks of one type on the same label columns, in any order and case."""
        return (self.kind, *sorted(map(str.casefold, self.columns)))

    def has_same_outputs(self, other: Task) -> bool:
        """Return whether `other` has the same type, columns and classes, however its values were spelt."""
        return (self.kind, self.columns, self.classes) == (other.kind, other.columns, other.classes)

    def reshape_outputs(self, array: np.ndarray) -> np.ndarray:
        """Return `array` as float64 of the shape (stays, outputs)."""
        return np.asarray(array, float).reshape(-1, len(self.outputs))

    # Targets

    @abstractmethod
    def encode_targets(self, labels: pd.DataFrame, positive_classes: PositiveClasses | None = None) -> np.ndarray:
        """Return the targets of `labels`, which has the task's columns in order and is indexed by stay id."""

    def _encode_column(self, column: pd.Series, encoding: Mapping[str, float] | pd.Series) -> np.ndarray:
        """Map the normalized values of `column` through `encoding`, and raise if it lacks a known value."""
        values = normalize_labels(column)
        targets = values.map(encoding)
        if len(invalid := column[targets.isna() & values.notna()]):
            raise UserError(
                f"Stay {invalid.index[0]} has '{invalid.iloc[0]}' as its {column.name}, which is not valid for a "
                f"{self.kind} label. Correct it, or leave the cell empty if it is unknown."
            )
        return targets.to_numpy(float)

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return one number for each label column, of the shape (stays, columns)."""
        return targets

    def fit_target_scale(self, targets: np.ndarray) -> tuple[list[float], list[float]]:
        """Return each output's mean and std. A model learns `(targets - mean) / std`."""
        return [0.0] * len(self.outputs), [1.0] * len(self.outputs)

    def build_class_masks(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask of the shape of `targets` for each class that an output has, by the class's name."""
        return {}

    def build_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return masks of the shape (strata, stays, outputs): the groups whose sizes limit a metric's precision."""
        return np.array(list(self.build_class_masks(targets).values()) or [~np.isnan(targets)])

    def has_both_classes(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the outputs on which `targets` can select a model.

        With one class only, the most extreme risk would always have the lowest loss. An output without classes
        always can.
        """
        is_present = [mask.any(axis=0) for mask in self.build_class_masks(targets).values()]
        return np.ones(len(self.outputs), bool) & np.all(is_present, axis=0)

    # Loss

    @abstractmethod
    def _compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the loss of each known label, in one dimension."""

    def compute_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean log loss, or squared error, over the known labels; 0 if there is none."""
        losses = self._compute_losses(self.reshape_outputs(logits), self.reshape_outputs(targets))
        return float(losses.mean()) if len(losses) else 0.0

    def compute_negative_log_likelihood(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean negative log-likelihood, up to a constant."""
        return self.compute_loss(logits, targets)

    @abstractmethod
    def compute_tensor_losses(self, logits: Tensor, targets: Tensor, positive_weight: Tensor | None = None) -> Tensor:
        """Return the loss of each element. `targets` has no NaN, and may be probabilities."""

    def differentiate_losses(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a `per_output_task`: each element's negative log-likelihood, and its first two derivatives."""
        raise NotImplementedError

    def compute_batch_loss(self, logits: Tensor, targets: Tensor, positive_weight: Tensor) -> Tensor:
        """Return the training loss: the sum over samples of the mean over ensemble members.

        `logits` can be viewed as (members, samples, outputs). An unknown label adds nothing.
        """
        logits = logits.view(-1, *targets.shape)
        targets = targets.expand_as(logits)
        losses = self.compute_tensor_losses(logits, targets.nan_to_num(), positive_weight)
        return self._reduce_losses(losses * ~targets.isnan())

    def _reduce_losses(self, losses: Tensor) -> Tensor:
        return losses.mean((0, 2)).sum()

    def compute_positive_weight(self, targets: np.ndarray) -> float:
        """Return the weight of positives in the loss that balances the classes of `targets`."""
        return 1.0

    def compute_prior_logits(self, targets: np.ndarray) -> np.ndarray | None:
        """Return the output bias that predicts the prevalence in `targets`, or None to keep the initial bias."""
        return None

    def compute_validation_metrics(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Return the entries of the training history that can select a checkpoint."""
        return {"val_loss": self.compute_loss(logits, targets)}

    # Link

    @staticmethod
    def convert_to_scores(logits: np.ndarray) -> np.ndarray:
        """Apply the inverse link function, by default the identity. NaN stays NaN."""
        return logits

    def convert_to_logits(self, scores: np.ndarray) -> np.ndarray:
        """Apply the link function."""
        return scores

    def convert_tensor_to_scores(self, logits: Tensor) -> Tensor:
        """`convert_to_scores` for a traced graph."""
        return logits

    @property
    @abstractmethod
    def per_output_task(self) -> Task:
        """The task with one output that is solved where each output has a model of its own, as in the trees."""

    def combine_output_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return this task's logits, given those of a model of `per_output_task` for each output."""
        return logits

    def combine_output_tensor(self, logits: Tensor) -> Tensor:
        """`combine_output_logits` for a traced graph."""
        return logits

    # Calibration and conformal prediction

    @abstractmethod
    def fit_calibration(
        self, validation: LabelledLogits, training: LabelledLogits, is_out_of_fold: bool
    ) -> Calibration:
        """Implement `Calibration.fit`. A validation target is NaN where its logit is not finite."""

    @abstractmethod
    def compute_coverage(self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return 1 where the conformal set contains the label, else 0, and NaN where the label is unknown.

        The shape is (stays, columns).
        """

    @abstractmethod
    def summarize_conformal_sets(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, suppressor: SmallCellSuppressor
    ) -> dict[str, list[Any]]:
        """Return further columns of the report's conformal table, which has a row for each label column."""

    # Metrics

    @abstractmethod
    def compute_threshold_free_metrics(
        self, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> list[Metrics]:
        """Return each output's metrics of ranking, or of error, under each resample."""

    def compute_weighted_metrics(
        self, calibration: Calibration, targets: np.ndarray, scores: np.ndarray, weights: Weights
    ) -> tuple[Metrics, list[Metrics]]:
        """Return all metrics of the task, and those of each output, under each resample."""
        by_output = self.compute_threshold_free_metrics(targets, scores, weights)
        return compute_macro_average(by_output), by_output

    def build_metrics_entries(self, calibration: Calibration, targets: np.ndarray) -> dict[str, float]:
        """Return the entries that this type adds to a split in metrics.json."""
        return {}

    @abstractmethod
    def compute_statistics(self, targets: np.ndarray, scores: np.ndarray) -> list[Statistic]:
        """Return each output's primary metric, with its influence values."""

    @abstractmethod
    def compute_interval(self, value: float, half_widths: np.ndarray) -> list[float]:
        """Return the primary metric's `value` plus `half_widths`, added on a scale that keeps them in its range.

        The list is empty where `value` is on the boundary of that range.
        """

    # Output columns

    def build_score_columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the score columns of predictions.csv."""
        return self._name_columns(self.score_name, scores)

    def build_label_columns(self, targets: np.ndarray) -> dict[str, np.ndarray | pd.Series]:
        """Return the label columns of predictions.csv."""
        return self._name_columns("label", targets)

    def _name_columns(self, prefix: str, array: np.ndarray) -> dict[str, np.ndarray]:
        names = [prefix] if len(self.outputs) == 1 else [f"{prefix}_{name}" for name in self.outputs]
        return dict(zip(names, array.T, strict=True))

    # Messages and explanations

    @abstractmethod
    def describe_label_counts(self, targets: np.ndarray, format_count: CountFormatter) -> list[str]:
        """Return a sentence for each label column, with its type and its counts."""

    def describe_prevalence(self, labels: pd.DataFrame, task_name: str) -> list[str]:
        """Return the lines that `prepare` adds to the cohort flow for the dataset's task `task_name`."""
        return []

    def describe_validation_warnings(self, targets: np.ndarray) -> list[str]:
        """Return a warning if the validation `targets` have one class only for some output."""
        return []

    def select_top_output(self, scores: np.ndarray) -> int:
        """Return the output to explain by default, given one stay's `scores`."""
        return 0

    def format_output_name(self, output: int) -> str:
        return self.outputs[output]

    def format_score(self, score: float, format_number: Callable[[float], str]) -> str:
        """Return `score` for display. `format_number` formats a value in the label's unit."""
        return format_number(score)

    # The report. These methods return only what `suppressor` allows.

    @abstractmethod
    def summarize_outcomes(self, targets: np.ndarray, summarizer: CohortSummarizer) -> dict[str, dict[str, str]]:
        """Return the outcome rows of the table of characteristics, by name."""

    def build_output_counts(self, targets: np.ndarray, suppressor: SmallCellSuppressor) -> dict[str, list[Count]]:
        """Return the columns of class counts for a table with a row for each output."""
        return {}

    def compute_suppressed_output_mask(self, targets: np.ndarray, suppressor: SmallCellSuppressor) -> np.ndarray:
        """Return a mask of the outputs whose metrics would disclose a small cell."""
        return np.array([suppressor.is_small(~np.isnan(labels)) for labels in targets.T])

    def build_subgroup_counts(
        self, targets: np.ndarray, masks: list[np.ndarray], suppressor: SmallCellSuppressor
    ) -> dict[str, list[Count]]:
        """Return the columns of class counts for a table with a row for each of the disjoint `masks`."""
        return {}

    def is_small_subgroup(self, targets: np.ndarray, mask: np.ndarray, suppressor: SmallCellSuppressor) -> bool:
        """Return whether the primary metric of the stays in `mask` would disclose a small cell."""
        return suppressor.is_small(mask & ~np.isnan(targets).all(axis=1))

    def describe_class_sizes(
        self, targets: np.ndarray, suppressor: SmallCellSuppressor, has_patient_ids: bool
    ) -> list[str]:
        """Return the clauses that follow the size of the test split."""
        return []
