"""Compare our trees with LightGBM's defaults, on small synthetic tasks: `python -m benchmarks.trees`.

Each variable is measured once per stay. Our trees read the chart's summary features, as in `--model trees`;
LightGBM reads the raw values, one column for each variable.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from vitimm_core import Chart, Panel, Series
from vitimm_core.models.trees.boosting import FoldBoosters, lightgbm
from vitimm_core.rendering.layout import fit_layout
from vitimm_core.rendering.scaled_chart import scale_chart
from vitimm_core.rendering.summary_features import PRIMARY_FEATURE_MASK, extract_summary_features
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.splits import FOLD_COUNT

TEST_STAY_COUNT = 2000
BINARY_TASK = Task.model_validate({"kind": "binary", "columns": ["label"]})
_CODE_LOGITS = np.array([-3, 1, -1.5, 2, -0.5, -2.5, 1.5, -1, 0.5, -2])

# For each task: the counts of 0/1, ten-valued and normal variables, in that order, and the label's logit.
TASKS: dict[str, tuple[tuple[int, int, int], Callable[[np.ndarray], np.ndarray]]] = {
    "one 0/1 variable": ((1, 0, 0), lambda x: 4 * x[:, 0] - 2.7),
    "one 0/1 variable, 20 of noise": ((1, 0, 20), lambda x: 4 * x[:, 0] - 2.7),
    "ten 0/1 variables": ((10, 0, 0), lambda x: x @ np.linspace(-2, 2, 10) - 1),
    "a code of ten values, 3 of noise": ((0, 1, 3), lambda x: _CODE_LOGITS[x[:, 0].astype(int)]),
    "exclusive or, 3 of noise": ((2, 0, 3), lambda x: 4 * (x[:, 0] != x[:, 1]) - 2),
    "a narrow band, 3 of noise": ((0, 0, 4), lambda x: 5 * (abs(x[:, 0] - 0.5) < 0.25) - 3),
    "linear in 8 variables": ((0, 0, 8), lambda x: x @ np.linspace(0, 1, 8) - 1),
}


def measure_auroc(task: str, train_count: int, seed: int) -> dict[str, float]:
    """Return 100 times each model's test AUROC on `TASKS[task]`, after training on `train_count` stays."""
    (binary_count, code_count, normal_count), compute_logits = TASKS[task]
    rng, stay_count = np.random.default_rng(seed), train_count + TEST_STAY_COUNT
    values = np.hstack(
        [
            rng.random((stay_count, binary_count)) < 0.3,
            rng.integers(0, 10, (stay_count, code_count)),
            rng.normal(size=(stay_count, normal_count)),
        ]
    )
    labels = (rng.random(stay_count) < expit(compute_logits(values))).astype(np.float32)
    # With odd seeds each value has a random time; with even seeds all have the same.
    hours = rng.uniform(0, 48, values.shape) if seed % 2 else np.ones(values.shape)
    charts = [
        Chart([Panel(str(index), [Series("value", [x], [y])]) for index, (x, y) in enumerate(np.c_[stay])])
        for stay in zip(hours, values, strict=True)
    ]
    train, test = slice(train_count), slice(train_count, None)
    layout = fit_layout(charts[train], "rank", 48)
    features = extract_summary_features([scale_chart(chart, layout) for chart in charts], layout).reshape(
        stay_count, -1
    )
    folds, primary_mask = np.arange(train_count) % FOLD_COUNT, np.resize(PRIMARY_FEATURE_MASK, features.shape[1])
    boosters = FoldBoosters.fit(features[train], labels[train, None], folds, BINARY_TASK, 0, primary_mask)
    parameters = {"objective": "binary", "verbose": -1, "num_threads": 1}
    baseline = lightgbm.train(parameters, lightgbm.Dataset(values[train], labels[train]))
    scores = {
        "ours": np.mean([boosters.predict_fold(features[test], fold)[:, 0] for fold in range(FOLD_COUNT)], axis=0),
        "LightGBM": baseline.predict(values[test]),
    }
    return {model: 100 * roc_auc_score(labels[test], score) for model, score in scores.items()}


if __name__ == "__main__":
    rows = [
        {"task": task, "training stays": count, **measure_auroc(task, count, seed)}
        for task in TASKS
        for count in (100, 1000)
        for seed in range(6)
    ]
    print(pd.DataFrame(rows).groupby(["task", "training stays"], sort=False).mean().unstack().round(1).to_string())
