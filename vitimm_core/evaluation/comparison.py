"""Groups the runs of a comparison by task, and aligns their predictions sample by sample."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.config.train import PART_BY_SETTING
from vitimm_core.errors import UserError
from vitimm_core.evaluation.metrics import compute_metrics
from vitimm_core.evaluation.result import Predictions


@dataclass(kw_only=True)
class RunPredictions(Predictions):
    """One run's predictions for one split. In `stays`, duplicate patients have one `subject_id`.

    With several seeds, `stays` has `seed`, and each sample has a row for each.
    """

    model: str
    modalities: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """Flat, with dotted keys."""
    validation: RunPredictions | None = None
    """The predictions for the validation split, if these are for the test split and the run has one."""

    @property
    def stay_ids(self) -> set[str]:
        return set(self.stays["stay_id"])

    @property
    def sample_count(self) -> int:
        return len(self.stays) // self.seed_count

    @property
    def samples(self) -> pd.DataFrame:
        """The rows of `stays` for one seed. Like `split_by_seed`, it needs a run from `group_by_task`."""
        return self.stays.iloc[: self.sample_count]

    def split_by_seed(self, array: np.ndarray) -> np.ndarray:
        """Return `targets` or `scores` as seeds × samples × outputs."""
        return array.reshape(self.seed_count, self.sample_count, -1)

    def compute_seed_metrics(self) -> pd.DataFrame:
        """Return a row of metrics for each seed. An undefined metric is NaN."""
        pairs = zip(self.split_by_seed(self.targets), self.split_by_seed(self.scores), strict=True)
        return pd.DataFrame([compute_metrics(self.task, self.calibration, *pair) for pair in pairs], dtype=float)


def find_differing_settings(runs: list[RunPredictions]) -> list[str]:
    """Return the keys of the settings whose values differ among the `runs` that have them, except the device's."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if PART_BY_SETTING.get(key) != "device")
    values_by_key = {key: [run.settings[key] for run in runs if key in run.settings] for key in keys}
    return [key for key, values in values_by_key.items() if any(value != values[0] for value in values)]


def group_by_task(runs: list[RunPredictions]) -> dict[str, list[RunPredictions]]:
    """Return the runs of each task by its title, with unique names, and with samples and outputs in one order."""
    if not runs:
        raise UserError("There is nothing to compare. Name at least one run.")
    groups: dict[tuple[object, ...], list[RunPredictions]] = {}
    for name, run in zip(_make_unique([run.name for run in runs]), runs, strict=True):
        run = _sort_samples(replace(run, name=name))
        group = groups.setdefault(run.task.comparison_key, [])
        group.append(_align_predictions(run, group[0]) if group else run)
    references = [group[0] for group in groups.values()]
    for first, second in combinations(references, 2):
        # One task may lack labels for some of the other's stays.
        if not (first.stay_ids <= second.stay_ids or second.stay_ids <= first.stay_ids):
            raise _make_stay_mismatch_error(first, second)
    all_columns = [run.task.columns for run in references]
    titles = [columns[0] if len(columns) == 1 else f"{len(columns)} labels" for columns in all_columns]
    return dict(zip(_make_unique(titles), groups.values(), strict=True))


def _sort_samples(run: RunPredictions) -> RunPredictions:
    if run.stays.empty:
        raise UserError(f"The run {run.name} has no test stays to compare. Train it with a test split.")
    keys = run.stays.filter(["seed", "stay_id", "hours"]).reset_index(drop=True)
    order = keys.sort_values(list(keys)).index.to_numpy()
    targets, scores = (run.task.reshape_outputs(array)[order] for array in (run.targets, run.scores))
    return replace(run, stays=run.stays.iloc[order], targets=targets, scores=scores)


def _align_predictions(run: RunPredictions, reference: RunPredictions) -> RunPredictions:
    """Return `run` with its outputs in the order of `reference`, or raise if their stays or labels differ."""
    if run.stay_ids != reference.stay_ids:
        raise _make_stay_mismatch_error(reference, run)
    if not np.array_equal(*(item.samples.filter(["stay_id", "hours"]).to_numpy() for item in (run, reference))):
        raise UserError(
            f"The runs were tested at different cut-offs: {reference.name} on {reference.sample_count:,} samples and "
            f"{run.name} on {run.sample_count:,}. Their predictions cannot be paired. Train both with the same "
            "--hours and --every."
        )
    subject, advice = f"The runs {reference.name} and {run.name}", "Train both on the same data and labels."
    expected, actual = ([name.casefold() for name in task.outputs] for task in (reference.task, run.task))
    if sorted(expected) != sorted(actual):
        raise UserError(f"{subject} have different classes for {reference.task.columns[0]}. {advice}")
    if expected != actual:
        order = [actual.index(name) for name in expected]
        run = replace(run, task=reference.task, calibration=run.calibration.reorder_outputs(order))
        run.targets, run.scores = run.targets[:, order], run.scores[:, order]
    targets, expected_targets = (item.targets[: item.sample_count] for item in (run, reference))
    is_equal = np.isclose(targets, expected_targets, rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
    if count := (~is_equal).sum():
        raise UserError(f"{subject} have different labels for {count:,} of their test {run.sample_noun}. {advice}")
    return run


def _make_stay_mismatch_error(first: RunPredictions, second: RunPredictions) -> UserError:
    return UserError(
        f"The runs were tested on different stays: {first.name} on {len(first.stay_ids):,} and {second.name} on "
        f"{len(second.stay_ids):,}, with {len(first.stay_ids & second.stay_ids):,} in common. Their predictions cannot "
        "be paired. Train both with the same --data, --splits, --folds, --hours, --where and --require."
    )


def _make_unique(names: list[str]) -> list[str]:
    is_unique = len(set(names)) == len(names)
    return names if is_unique else [f"{name} ({number})" for number, name in enumerate(names, 1)]
