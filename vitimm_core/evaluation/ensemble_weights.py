"""The weights of the members of an ensemble."""

import numpy as np

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.logistic import log_softmax


def fit_ensemble_weights(task: Task, member_logits: list[np.ndarray], targets: np.ndarray) -> list[float]:
    """Return the weights, which sum to 1, of the weighted mean of `member_logits` that best predicts `targets`.

    Each array has the shape (held-out stays, outputs). A Dirichlet prior shrinks the weights towards equality,
    and dominates where the stays are few.
    """
    from scipy.optimize import minimize

    logits = np.stack(member_logits, axis=-1).astype(float)
    stay_count = (~np.isnan(task.reshape_outputs(targets))).any(axis=1).sum()

    def compute_negative_log_posterior(parameters: np.ndarray) -> float:
        log_weights = log_softmax(parameters)
        mean_loss = task.compute_negative_log_likelihood(logits @ np.exp(log_weights), targets)
        return stay_count * mean_loss - log_weights.sum()

    solution = minimize(compute_negative_log_posterior, np.zeros(len(member_logits)), method="BFGS")
    return np.exp(log_softmax(solution.x)).tolist()
