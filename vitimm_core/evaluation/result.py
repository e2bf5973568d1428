"""`EvaluationResult`, the input of a report. It has a row for each stay, so a page may show only aggregates."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from vitimm_core.data.cohort import AuditCheck as AuditCheck
from vitimm_core.data.utility import Utility
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.calibration import Calibration

MIN_CELL_SIZE = 5
UNKNOWN = "unknown"


@dataclass(kw_only=True)
class Predictions:
    """The scores of the run `name` for some stays, with their targets."""

    name: str
    task: Task
    calibration: Calibration
    stays: pd.DataFrame
    """`stay_id`, `subject_id` and, with several cut-offs, `hours`. Every frame and array has these rows."""
    targets: np.ndarray
    scores: np.ndarray
    """Calibrated probabilities, or predicted values."""
    notices: list[str] = field(default_factory=list)
    """What every output must state: synthetic data, an allowed leak, a relaxed rule."""
    warnings: list[str] = field(default_factory=list)
    """Caveats that precede the metrics. Unlike `notices`, they are not repeated in predictions."""
    has_patient_ids: bool = True
    """If False, each stay counts as a patient, and whether a patient has stays in two splits is unknown."""

    @property
    def has_several_cutoffs(self) -> bool:
        return "hours" in self.stays

    @property
    def sample_noun(self) -> str:
        """What pages and messages call the samples."""
        return "samples" if self.has_several_cutoffs else "stays"

    @property
    def is_cross_validated(self) -> bool:
        """Whether the test scores are out of fold."""
        return "fold" in self.stays

    @property
    def seed_count(self) -> int:
        """The number of rows that each sample has."""
        return max(self.stays["seed"].nunique(), 1) if "seed" in self.stays else 1


@dataclass(kw_only=True)
class EvaluationResult(Predictions):
    """The predictions of one run on one cohort, with their provenance. `vitimm_core.runs` reads and writes it.

    `stays` also has `split` (train, val or test), and optionally `group`, `fold`, `seed` and `onset_hours`, which
    is NaN for a stay without an event.
    """

    model_description: str
    """A sentence that describes the model, for the model card."""
    source: str
    facts: pd.DataFrame
    modality_presence: pd.DataFrame
    """A boolean column for each modality."""
    subgroup_columns: pd.DataFrame
    """The columns that `--subgroup` names."""
    ablation_scores: dict[str, np.ndarray] = field(default_factory=dict)
    """The scores with one modality, or "text", masked. NaN outside the test split, or a subset of a large one."""
    baseline_scores: dict[str, np.ndarray] = field(default_factory=dict)
    """By name, a baseline's score for each sample. Higher means more risk, but it is not a probability."""
    outcome_definition: list[str] = field(default_factory=list)
    """The definition of `--outcome`, in sentences. With it, `stays` has `onset_hours` (NaN without an onset)."""
    cohort_flow: list[tuple[str, int]] = field(default_factory=list)
    """("Stays in the data", count), then each reason for exclusion with the number of stays that it removed."""
    sample_flow: list[tuple[str, int, int]] = field(default_factory=list)
    """Like `cohort_flow`, in samples, with each step's number of patients. Empty unless a stay has several cut-offs."""
    dropped: dict[str, int] = field(default_factory=dict)
    """The numbers of rows, values and files that were not used, by reason."""
    cutoff_rule: list[str] = field(default_factory=list)
    """The visibility rule, in sentences."""
    cutoff_counts: dict[str, int] = field(default_factory=dict)
    """The numbers of events and studies that the cut-off admitted and withheld, by description."""
    latest_hours: dict[str, float | None] = field(default_factory=dict)
    """The latest time in each modality's input; relative to each sample's cut-off if the window slides."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Flat, with dotted keys."""
    versions: dict[str, str] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    """`step`, `train_loss` and `val_loss` at each validation; empty for trees and ensembles."""
    min_cell_size: int = MIN_CELL_SIZE
    """The report shows no count or group of fewer patients."""
    checks: list[AuditCheck] = field(default_factory=list)
    columns: list[dict[str, str]] = field(default_factory=list)
    """The role of each column of the user's tables."""
    utility: Utility | None = None
    """The utility that the source declares for the label. `stays` then has `onset_hours`."""

    @property
    def patient_groups(self) -> np.ndarray:
        """Each stay's patient, with duplicates under one id. Tests and intervals resample these."""
        return self.stays["group" if "group" in self.stays else "subject_id"].to_numpy(object)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the result of the rows in `mask`. The flows and the audit's counts are unchanged."""

        def select_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: select_value(item) for name, item in value.items()}
            if isinstance(value, pd.DataFrame):
                return value[mask].reset_index(drop=True) if len(value) else value
            return value[mask] if isinstance(value, np.ndarray) else value

        return replace(self, **select_value(vars(self)))

    def select_split(self, name: str) -> Self:
        return self.select_rows((self.stays["split"] == name).to_numpy())
