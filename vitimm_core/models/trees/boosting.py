"""Cross-validated LightGBM boosters. Each output gets randomized trees, greedy trees, or the mean of both."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from vitimm_core.console import track_progress
from vitimm_core.errors import BadFile
from vitimm_core.models.trees.learner import FoldFit, FoldIndices, Learner
from vitimm_core.models.trees.lightgbm_runtime import lightgbm
from vitimm_core.storage.files import read_json, write_json
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.splits import FOLD_COUNT

BOOSTERS_FILE = "trees.json"
MAX_ROUND_COUNT = 3000
_MAX_SMALL_ROW_COUNT = 1000
_MAX_RANDOMIZED_ROW_COUNT = 30_000  # with several cut-offs; beyond it they are slower than greedy trees, and no better


class BoosterSelector:
    """Randomized trees suit many weak, smooth effects; greedy trees suit a few strong or categorical ones."""

    def __init__(
        self,
        table: np.ndarray,
        primary_mask: np.ndarray,
        output_count: int,
        task: Task,
        seed: int,
        has_several_cutoffs: bool,
    ) -> None:
        """`task` has one output. Greedy trees overfit redundant columns, so they use only those in `primary_mask`."""
        self._task = task
        shared_parameters: dict[str, Any] = {
            "objective": task.lightgbm_objective,
            "min_data_in_leaf": int(np.clip(len(table) // 50, 2, 20)),
            "bin_construct_sample_cnt": len(table) + 1,
            "deterministic": True,
            "force_col_wise": True,
            "seed": seed,
            "verbose": -1,
        }
        is_small = len(table) < _MAX_SMALL_ROW_COUNT
        learning_rate = min((0.03 if is_small else 0.07) * output_count**0.5, 0.1)
        randomized = {
            "extra_trees": True,
            "learning_rate": learning_rate,
            "num_leaves": 8,
            "feature_fraction": _choose_feature_fraction(0.04, 48, table.shape[1]),
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
            "lambda_l2": 1,
            "max_bin": 31,
        }
        greedy = {
            "learning_rate": 0.1,
            "num_leaves": 8,
            "feature_fraction": _choose_feature_fraction(0.2, 36, primary_mask.sum()),
            "lambda_l2": 1,
            "max_bin": 63,
        }
        if is_small:  # few trees are fitted, so with few columns each they would often miss a single strong one
            fraction = _choose_feature_fraction(0.12, 24, table.shape[1])
            randomized |= {"feature_fraction": fraction, "lambda_l2": 5, "max_bin": 63}
            greedy = {"learning_rate": 0.15, "num_leaves": 16, "lambda_l2": 1, "max_bin": 127}
        if has_several_cutoffs:  # a leaf must span several stays, whose samples are alike
            greedy = {
                "learning_rate": 0.07,
                "num_leaves": 16,
                "feature_fraction": _choose_feature_fraction(0.12, 32, primary_mask.sum()),
                "min_data_in_leaf": max(len(table) // 200, shared_parameters["min_data_in_leaf"]),
                "lambda_l2": max(len(table) / 1000, 5),
                "max_bin": 63,
            }
        greedy_table = np.where(primary_mask, table, 0)
        self._learners = [Learner(greedy_table, shared_parameters | greedy, 30 if has_several_cutoffs else 10)]
        if not has_several_cutoffs or len(table) <= _MAX_RANDOMIZED_ROW_COUNT:
            self._learners.insert(0, Learner(table, shared_parameters | randomized, round(1.5 / learning_rate)))

    def fit(self, targets: np.ndarray, folds: FoldIndices) -> list[lightgbm.Booster]:
        """Return the candidate with the lowest held-out loss: one booster per fold, for one or both learners."""
        held_out_targets = targets[np.concatenate([held_out for _, held_out in folds])]

        def compute_loss(fits: list[FoldFit]) -> float:
            return self._task.compute_loss(np.mean([fit.held_out_logits for fit in fits], axis=0), held_out_targets)

        fits = [learner.fit(targets, folds, MAX_ROUND_COUNT) for learner in self._learners]
        best = min([*([fit] for fit in fits), fits], key=compute_loss)
        return [booster for fit in best for booster in fit.boosters]


@dataclass
class FoldBoosters:
    boosters: list[list[lightgbm.Booster]]
    """For each output, a multiple of `FOLD_COUNT` boosters, whose logits are averaged. Booster `i` was fitted
    without fold `i % FOLD_COUNT`. An output with too few known labels has none."""

    @classmethod
    def fit(
        cls,
        table: np.ndarray,
        targets: np.ndarray,
        folds: np.ndarray,
        task: Task,
        seed: int,
        primary_mask: np.ndarray,
        has_several_cutoffs: bool = False,
    ) -> Self:
        """Fit on `table` (rows × columns) and `targets` (rows × outputs, NaN where unknown).

        `folds` has each row's fold. Early stopping and model selection use the held-out folds, and not the validation
        split. `primary_mask` is True for the columns that greedy trees may split on.
        """
        selector = BoosterSelector(
            table, primary_mask, targets.shape[1], task.per_output_task, seed, has_several_cutoffs
        )
        boosters: list[list[lightgbm.Booster]] = []
        for output_targets in track_progress(targets.T, targets.shape[1], "Fitting trees"):
            is_known = ~np.isnan(output_targets)
            fold_indices = [
                (np.flatnonzero(is_known & (folds != fold)), np.flatnonzero(is_known & (folds == fold)))
                for fold in range(FOLD_COUNT)
            ]
            has_rows = all(len(fitted) > 1 and len(held_out) for fitted, held_out in fold_indices)
            boosters.append(selector.fit(output_targets, fold_indices) if has_rows else [])
        return cls(boosters)

    def predict_fold(self, table: np.ndarray, fold: int, thread_count: int = 1) -> np.ndarray:
        """Return the logits (rows × outputs) of the boosters that were fitted without `fold`.

        A forked loader worker must not use more than one thread.
        """
        logits = np.zeros((len(table), len(self.boosters)))
        for output_index, boosters in enumerate(self.boosters):
            for booster in (fold_boosters := boosters[fold::FOLD_COUNT]):
                logits[:, output_index] += booster.predict(table, raw_score=True, num_threads=thread_count)
            logits[:, output_index] /= max(len(fold_boosters), 1)
        return logits

    def remove_feature_ranges(self) -> Self:
        """Return a copy without each column's minimum and maximum, which are single patients' values."""

        def remove_ranges(booster: lightgbm.Booster) -> lightgbm.Booster:
            line = "feature_infos=" + " ".join(["none"] * booster.num_feature())
            return lightgbm.Booster(model_str=re.sub(r"(?m)^feature_infos=.*$", line, booster.model_to_string()))

        return type(self)([list(map(remove_ranges, boosters)) for boosters in self.boosters])

    def save(self, path: Path) -> None:
        model_strings = [[booster.model_to_string() for booster in boosters] for boosters in self.boosters]
        write_json(path, {"sha256": _compute_checksum(model_strings), "boosters": model_strings})

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = read_json(path)
        # LightGBM aborts the process when it parses a damaged model.
        if stored["sha256"] != _compute_checksum(stored["boosters"]):
            raise BadFile(path, "it is damaged. Restore it, or train again.")
        return cls([[lightgbm.Booster(model_str=text) for text in texts] for texts in stored["boosters"]])


def predict_held_out(
    predict_fold: Callable[[np.ndarray, int], np.ndarray], table: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return rows × outputs, where each row of `table` is predicted by `predict_fold` for its own fold."""
    logits_by_fold = [predict_fold(table[folds == fold], fold) for fold in np.unique(folds)]
    original_order = np.argsort(np.argsort(folds, kind="stable"))
    return np.concatenate(logits_by_fold)[original_order]


def _choose_feature_fraction(min_fraction: float, min_count: int, column_count: int) -> float:
    """Return the fraction of `column_count` columns that each tree may split on. Fitting time is proportional to it."""
    return max(min_fraction, min(1.0, min_count / max(column_count, 1)))


def _compute_checksum(model_strings: list[list[str]]) -> str:
    return hashlib.sha256("".join(chain.from_iterable(model_strings)).encode()).hexdigest()
