"""Link functions, and the small convex fits of calibration.

SciPy is imported on first use: `prepare` imports this package, and needs none of these functions.
"""

from collections.abc import Callable

import numpy as np

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Maps parameters to a value and its gradient."""


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """It avoids SciPy, whose import would be a twentieth of the time of `predict`."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def logit(probabilities: np.ndarray) -> np.ndarray:
    """Return the log odds, which stay finite at 0 and 1."""
    from scipy import special

    return special.logit(np.clip(probabilities, 1e-12, 1 - 1e-12))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalize along the last axis."""
    from scipy import special

    return special.log_softmax(logits, axis=-1)


def make_log_loss(design: np.ndarray, labels: np.ndarray, offset: np.ndarray | float = 0.0) -> Objective:
    """Return the objective of a logistic regression of `labels` on `design`, of the shape (stays, parameters)."""

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ parameters + offset
        return np.sum(np.logaddexp(0, logits) - labels * logits), (sigmoid(logits) - labels) @ design

    return compute_objective


def minimize_objective(objective: Objective, initial_point: np.ndarray) -> np.ndarray:
    """Return the unconstrained parameters that minimize `objective`."""
    from scipy.optimize import minimize

    return minimize(objective, initial_point, jac=True, method="L-BFGS-B", options={"ftol": 1e-15, "gtol": 1e-9}).x
