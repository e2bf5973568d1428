"""Compare ways of fitting the calibration, on new simulated stays: `python benchmarks/calibration.py`.

The model is a ridge logistic regression, which overfits more as features of pure noise are added.
"""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.calibration import Calibration

TASK = Task.model_validate({"kind": "binary", "columns": ["died"]})
SEED_COUNT = 100


def measure_errors(train_count: int, feature_count: int, intercept: float, seed: int) -> dict[str, float]:
    """Return each method's mean absolute error of the mean risk and of each stay's, in percentage points."""
    rng = np.random.default_rng(seed)
    val_count = train_count // 9
    features = rng.normal(size=(train_count + val_count + 3000, feature_count))
    risks = expit(intercept + 0.7 * features[:, :5].sum(axis=1))
    labels = (rng.random(len(risks)) < risks).astype(float)
    train_rows, val_rows, test_rows = np.split(np.arange(len(risks)), [train_count, train_count + val_count])
    model = LogisticRegression(alpha=20).fit(features[train_rows], labels[train_rows])
    logits = model.decision_function(features)
    out_of_fold = cross_val_predict(model, features[train_rows], labels[train_rows], method="decision_function")
    methods = {
        "validation": (None, False),
        "+ prevalence": ((logits[train_rows, None], labels[train_rows, None]), False),
        "+ out-of-fold": ((out_of_fold[:, None], labels[train_rows, None]), True),
    }
    errors = {}
    for name, (train_predictions, is_out_of_fold) in methods.items():
        calibration = Calibration.fit(TASK, logits[val_rows], labels[val_rows], train_predictions, is_out_of_fold)
        residuals = 100 * (calibration.compute_scores(logits[test_rows])[:, 0] - risks[test_rows])
        errors[f"mean risk: {name}"], errors[f"each stay: {name}"] = abs(residuals.mean()), np.abs(residuals).mean()
    return errors


if __name__ == "__main__":
    cases = [(270, 10, -1.5), (810, 10, -1.5), (810, 200, -1.5), (810, 10, -3.0), (810, 200, -3.0), (4500, 200, -3.0)]
    table = pd.DataFrame(
        [pd.DataFrame([measure_errors(*case, seed) for seed in range(SEED_COUNT)]).mean() for case in cases],
        pd.MultiIndex.from_tuples(cases, names=["training stays", "features", "intercept"]),
    )
    print(table.sort_index(axis=1).round(1).to_string())
