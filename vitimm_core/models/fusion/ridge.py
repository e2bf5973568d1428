"""An L2-regularized linear model for each fold. Its errors differ from the trees', which improves the teacher."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.splits import FOLD_COUNT

_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_MAX_ITERATION_COUNT = 40
_TOLERANCE = 3e-4  # of the change in the objective, relative to the held-out loss


@dataclass
class FoldRidge:
    mean: np.ndarray
    scale: np.ndarray
    """Multiplies each column after `mean` is subtracted."""
    weights: np.ndarray
    """Folds × (columns + 1) × outputs. The last column is the intercept."""

    @classmethod
    def fit(
        cls, table: np.ndarray, targets: np.ndarray, folds: np.ndarray, task: Task, feature_scales: np.ndarray
    ) -> Self:
        """Fit all folds at once, and lower the penalty for as long as the held-out loss falls.

        `feature_scales` multiplies each standardized column, so a column with a larger scale is penalized less.
        """
        observed_counts = np.maximum((~np.isnan(table)).sum(0), 1)
        mean = np.nansum(table, 0) / observed_counts
        std = np.sqrt(np.nansum((table - mean) ** 2, 0) / observed_counts)
        ridge = cls(mean.astype("f4"), (feature_scales / np.where(std > 1e-6, std, np.inf)).astype("f4"), np.empty(0))
        design_matrix = torch.from_numpy(ridge._build_design_matrix(table))
        is_known = torch.from_numpy(~np.isnan(targets))[:, None]
        is_held_out = torch.from_numpy(folds[:, None] == np.arange(FOLD_COUNT))[..., None]
        fold_targets = torch.from_numpy(targets)[:, None].nan_to_num().expand(-1, FOLD_COUNT, -1)
        weights = torch.zeros(design_matrix.shape[1], FOLD_COUNT, targets.shape[1], requires_grad=True)

        def compute_loss(mask: torch.Tensor) -> torch.Tensor:
            logits = torch.tensordot(design_matrix, weights, 1)
            return (task.per_output_task.compute_tensor_losses(logits, fold_targets) * mask).sum() / len(table)

        def compute_objective(penalty: float) -> torch.Tensor:
            weights.grad = None
            objective = compute_loss(is_known & ~is_held_out) + penalty / 2 * weights[:-1].square().sum()
            objective.backward()
            return objective

        best_loss = np.inf
        for penalty in _PENALTIES:
            optimizer = torch.optim.LBFGS(
                [weights],
                max_iter=_MAX_ITERATION_COUNT,
                tolerance_change=_TOLERANCE * min(best_loss, 1),
                history_size=10,
                line_search_fn="strong_wolfe",
            )
            optimizer.step(partial(compute_objective, penalty))
            if (held_out_loss := compute_loss(is_known & is_held_out).item()) >= best_loss:
                break
            best_loss, ridge.weights = held_out_loss, weights.detach().transpose(0, 1).numpy().copy()
        return ridge

    def _build_design_matrix(self, table: np.ndarray) -> np.ndarray:
        design_matrix = np.ones((len(table), table.shape[1] + 1), np.float32)
        design_matrix[:, :-1] = np.nan_to_num((table - self.mean) * self.scale, copy=False).clip(-12, 12)
        return design_matrix

    def predict_fold(self, table: np.ndarray, fold: int) -> np.ndarray:
        """Return the logits (rows × outputs) of the model that was fitted without `fold`."""
        return self._build_design_matrix(table) @ self.weights[fold]
