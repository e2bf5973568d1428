"""The teacher that a network is distilled from."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from vitimm_core.evaluation.ensemble_weights import fit_ensemble_weights
from vitimm_core.models.fusion.ridge import FoldRidge
from vitimm_core.models.trees.boosting import BOOSTERS_FILE, FoldBoosters, predict_held_out
from vitimm_core.storage.files import read_json, write_json
from vitimm_core.tasks.base import Task

_MAX_RIDGE_SAMPLE_COUNT = 35_000  # with several cut-offs
_FACT_FEATURE_SCALE = 3.0  # in the ridge model: a series has dozens of correlated columns, and a fact has one


@dataclass
class TeacherEnsemble:
    """A weighted average of boosted trees and a ridge model, each fitted once for every fold."""

    task: Task
    boosters: FoldBoosters
    ridge: FoldRidge
    weights: list[float]
    """The weights of the boosters' logits and of the ridge model's logits."""

    @classmethod
    def fit(
        cls,
        task: Task,
        table: np.ndarray,
        targets: np.ndarray,
        folds: np.ndarray,
        primary_mask: np.ndarray,
        fact_columns: slice | np.ndarray,
        fact_repeat_count: int,
        has_several_cutoffs: bool,
    ) -> Self:
        """`fact_columns` selects the columns of the facts, which has each `fact_repeat_count` times.

        The other arguments are those of `FoldBoosters.fit`.
        """
        feature_scales = np.ones(table.shape[1])
        feature_scales[fact_columns] = _FACT_FEATURE_SCALE / fact_repeat_count**0.5
        boosters = FoldBoosters.fit(table, targets, folds, task, 0, primary_mask, has_several_cutoffs)
        rows = slice(None, None, math.ceil(len(table) / _MAX_RIDGE_SAMPLE_COUNT) if has_several_cutoffs else 1)
        teacher = cls(task, boosters, FoldRidge.fit(table[rows], targets[rows], folds[rows], task, feature_scales), [])
        teacher.weights = fit_ensemble_weights(task, teacher.predict_component_logits(table, folds), targets)
        return teacher

    def predict_component_logits(self, table: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
        """Return the out-of-fold logits (rows × outputs) of the boosters and of the ridge model."""
        logits = [predict_held_out(model.predict_fold, table, folds) for model in (self.boosters, self.ridge)]
        return list(map(self.task.combine_output_logits, logits))

    def predict_logits(self, table: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Return logits or standardized values, each row's from the models fitted without its fold."""
        return np.tensordot(self.weights, self.predict_component_logits(table, folds), 1)

    def save(self, directory: Path) -> None:
        self.boosters.save(directory / BOOSTERS_FILE)
        np.savez(directory / "ridge.npz", **vars(self.ridge))
        write_json(directory / "weights.json", self.weights)

    @classmethod
    def load(cls, directory: Path, task: Task) -> Self:
        with np.load(directory / "ridge.npz") as arrays:
            ridge = FoldRidge(**arrays)
        return cls(task, FoldBoosters.load(directory / BOOSTERS_FILE), ridge, read_json(directory / "weights.json"))
