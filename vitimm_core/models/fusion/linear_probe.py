"""A Bayesian linear probe of the pretrained heads' outputs and the facts, which is where fine-tuning starts.

Few labels cannot fit many coefficients, but they can choose among a few priors: that the label is one of the
pretraining outcomes, that it depends on one variable, or neither; and how far it deviates from that. Each
prior's fit is weighted by its marginal likelihood, in the Laplace approximation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.logistic import log_softmax

_COMPONENT_COUNT = 64
_RESIDUAL_VARIANCES = (0.02, 0.25, 1.0, 4.0)  # of the logit, from all features together
_OUTCOME_SLOPE_MEAN, _OUTCOME_SLOPE_STD = 0.9, 0.3
_RELATED_SLOPE_STD = 0.4
_VARIABLE_VARIANCE = 2.0
_CANDIDATE_COUNT = 2
_INTERCEPT_STD = 5.0
_NEWTON_STEP_COUNT = 8
_MIN_PRIOR_WEIGHT = 0.05


class ProbeColumns(NamedTuple):
    """The roles of a table's columns. Each array holds column indices."""

    outcomes: np.ndarray
    """The logits of the pretraining outcomes."""
    blocks: list[np.ndarray]
    """All other columns, in blocks that have equal prior variance."""
    variables: list[np.ndarray]
    """The columns of each panel, and of each fact."""


class Probe(NamedTuple):
    coefficients: np.ndarray
    """Features × outputs, for the table minus `mean`."""
    mean: np.ndarray
    intercepts: np.ndarray
    held_out_logits: np.ndarray
    """Samples × outputs, each from the fit without the sample's fold."""


@dataclass
class _Prior:
    """Coefficients are `offset + basis @ z` with standard normal `z`. The design's first column is the intercept's."""

    log_probability: float
    offset: np.ndarray
    basis: np.ndarray
    offset_logits: np.ndarray
    design: np.ndarray


def fit_probe(
    table: np.ndarray, columns: ProbeColumns, targets: np.ndarray, weights: np.ndarray, folds: np.ndarray, task: Task
) -> Probe:
    """`targets` is samples × outputs, with NaN where unknown. `weights` multiplies each sample's log-likelihood."""
    table = table - (mean := table.mean(0))
    stds = table.std(0) + 1e-6
    components = _compute_components(table, stds, [block for block in columns.blocks if len(block)])
    component_scores = table @ components
    coefficients, held_out_logits = np.zeros((table.shape[1], targets.shape[1])), np.zeros(targets.shape)
    intercepts = np.zeros(targets.shape[1])
    for output, column in enumerate(targets.T):
        known_weights, column = weights * np.isfinite(column), np.nan_to_num(column)
        residuals = known_weights * (column - column @ known_weights / max(known_weights.sum(), 1e-9))
        priors = _list_priors(table, stds, columns, components, component_scores, residuals)
        fits = [_fit_posterior(prior, column, known_weights, task.per_output_task) for prior in priors]
        prior_weights = np.exp(log_softmax(np.array([log_evidence for _, log_evidence in fits])))
        prior_weights *= prior_weights >= min(_MIN_PRIOR_WEIGHT, prior_weights.max())
        for prior, (mode, _), weight in zip(priors, fits, prior_weights / prior_weights.sum(), strict=True):
            coefficients[:, output] += weight * (prior.offset + prior.basis @ mode[1:])
            intercepts[output] += weight * _INTERCEPT_STD * mode[0]
            for is_held_out in (folds == fold for fold in (np.unique(folds) if weight else ())):
                fold_mode, _ = _fit_posterior(prior, column, known_weights * ~is_held_out, task.per_output_task, mode)
                held_out_logits[is_held_out, output] += (
                    weight * (prior.offset_logits + prior.design @ fold_mode)[is_held_out]
                )
    return Probe(coefficients, mean, intercepts, held_out_logits)


def _compute_components(table: np.ndarray, stds: np.ndarray, blocks: list[np.ndarray]) -> np.ndarray:
    """Return features × components: the leading principal axes, after scaling the `blocks` to a total variance of 1."""
    scales = np.zeros(table.shape[1], np.float32)
    for block in blocks:
        scales[block] = (len(blocks) * (stds[block] ** 2).sum() + 1e-3) ** -0.5
    _, _, axes = torch.svd_lowrank(torch.from_numpy(table * scales), min(_COMPONENT_COUNT + 10, *table.shape), niter=3)
    return scales[:, None] * axes[:, :_COMPONENT_COUNT].numpy()


def _list_priors(
    table: np.ndarray,
    stds: np.ndarray,
    columns: ProbeColumns,
    components: np.ndarray,
    component_scores: np.ndarray,
    residuals: np.ndarray,
) -> list[_Prior]:
    """`residuals` are the centred labels, by which the most associated variables are chosen as candidates."""
    associations = np.abs(residuals.astype(np.float32) @ table / stds)
    candidates = sorted(columns.variables, key=lambda indices: -associations[indices].max())[:_CANDIDATE_COUNT]
    # Each is (log probability, the outcome that the label is, the columns of the variable that it depends on).
    no_columns = columns.outcomes[:0]
    hypotheses = [(0.0, outcome, no_columns) for outcome in (None, *range(len(columns.outcomes)))]
    hypotheses += [(-np.log(len(columns.variables)), None, indices) for indices in candidates]
    priors = []
    for log_probability, outcome, indices in hypotheses:
        offset, slope_stds = np.zeros(table.shape[1]), np.full(len(columns.outcomes), _RELATED_SLOPE_STD)
        if outcome is not None:
            slope_stds /= 4
            offset[columns.outcomes[outcome]], slope_stds[outcome] = _OUTCOME_SLOPE_MEAN, _OUTCOME_SLOPE_STD
        variable_std = (_VARIABLE_VARIANCE / ((stds[indices] ** 2).sum() + 1e-3)) ** 0.5
        own_indices, own_stds = np.r_[columns.outcomes, indices], np.r_[slope_stds, [variable_std] * len(indices)]
        own_basis = (np.arange(table.shape[1])[:, None] == own_indices) * own_stds
        offset_logits = table[:, columns.outcomes] @ offset[columns.outcomes]
        for std in np.sqrt(_RESIDUAL_VARIANCES):
            design = [
                np.full((len(table), 1), _INTERCEPT_STD),
                table[:, own_indices] * own_stds,
                std * component_scores,
            ]
            basis = np.hstack([own_basis, std * components])
            priors.append(_Prior(log_probability, offset, basis, offset_logits, np.hstack(design, dtype=np.float32)))
    return priors


def _fit_posterior(
    prior: _Prior, targets: np.ndarray, weights: np.ndarray, task: Task, start: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return the posterior's mode, by Newton's method, and the log of the marginal likelihood times the prior's own."""
    design, identity = prior.design, np.eye(prior.design.shape[1])
    mode = np.zeros(design.shape[1]) if start is None else start
    for _ in range(_NEWTON_STEP_COUNT):
        _, gradients, curvatures = task.differentiate_losses(prior.offset_logits + design @ mode, targets)
        hessian = (design.T * (weights * curvatures).astype(np.float32)) @ design + identity
        step = np.linalg.solve(hessian, (weights * gradients) @ design + mode)
        mode = mode - step
        if step @ hessian @ step < 0.01:
            break
    losses = task.differentiate_losses(prior.offset_logits + design @ mode, targets)[0]
    return mode, prior.log_probability - weights @ losses - (mode @ mode + np.linalg.slogdet(hessian)[1]) / 2
