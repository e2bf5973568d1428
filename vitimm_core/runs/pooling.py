"""Combines the results of a run's folds and seeds into one `EvaluationResult`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.weighted_metrics import compute_macro_average

_MAX_POOLING_GAP = 0.05


def tag_member_result(result: EvaluationResult, fold: int | None, seed: int) -> EvaluationResult:
    """Return `result` with its `fold` and `seed` in `stays` and `history`. A fold keeps only its test rows."""
    keys = {"seed": seed} if fold is None else {"fold": fold, "seed": seed}
    result = result if fold is None else result.select_split("test")
    return replace(result, stays=result.stays.assign(**keys), history=[keys | entry for entry in result.history])


def pool_results(results: Sequence[EvaluationResult], stay_ids: pd.Series) -> EvaluationResult:
    """Return the rows of `results`, which are from `tag_member_result`, by seed and then as in `stay_ids`."""
    stays = pd.concat([result.stays for result in results], ignore_index=True)
    order = np.lexsort([pd.Index(stay_ids).get_indexer(stays["stay_id"]), stays["seed"]])
    # A model without some input is unchanged by masking it.
    ablation_names = dict.fromkeys(name for result in results for name in result.ablation_scores)
    results = [
        replace(item, ablation_scores={name: item.ablation_scores.get(name, item.scores) for name in ablation_names})
        for item in results
    ]
    pooled = replace(results[0], **_concatenate_rows([vars(result) for result in results], order))
    pooled.calibration = pool_calibrations(pooled, [result.calibration for result in results])
    pooled.history = [entry for result in results for entry in result.history]
    pooled.warnings = _pool_warnings(results) + _list_pooling_warnings(pooled, results)
    pooled.checks = list(dict.fromkeys(check for result in results for check in result.checks))
    pooled.dropped = _take_maxima([result.dropped for result in results])
    pooled.cutoff_counts = _take_maxima([result.cutoff_counts for result in results])
    pooled.latest_hours = _take_maxima([result.latest_hours for result in results])
    return pooled


def average_seeds(result: EvaluationResult) -> EvaluationResult:
    """Return a result of `pool_results` with one row for each sample, whose logit is the mean over the seeds."""
    if "seed" not in result.stays:
        return result
    task, seeds = result.task, result.stays["seed"].to_numpy()

    def average_scores(scores: np.ndarray) -> np.ndarray:
        logits = [task.convert_to_logits(scores[seeds == seed]) for seed in np.unique(seeds)]
        return task.convert_to_scores(np.mean(logits, axis=0))

    first = result.select_rows(seeds == seeds.min())
    return replace(
        first,
        stays=first.stays.drop(columns="seed"),
        scores=average_scores(result.scores),
        ablation_scores={name: average_scores(scores) for name, scores in result.ablation_scores.items()},
    )


def _concatenate_rows(values: list[Any], order: np.ndarray) -> Any:
    """Concatenate frames or arrays, also within dicts, and take the rows in `order`. Else return the first value."""
    first = values[0]
    if isinstance(first, dict):
        return {name: _concatenate_rows([value.get(name) for value in values], order) for name in first}
    if isinstance(first, np.ndarray):
        return np.concatenate(values)[order]
    if not isinstance(first, pd.DataFrame):
        return first
    # One fold's screening may exclude a fact, and its schema may give a fact another type.
    frame = pd.concat(values, join="inner", ignore_index=True).reindex(order).reset_index(drop=True)
    mixed_names = [name for name in frame if len({value[name].dtype.kind for value in values}) > 1]
    return frame.astype(dict.fromkeys(mixed_names, "string"))


def pool_calibrations(pooled: EvaluationResult, calibrations: list[Calibration]) -> Calibration:
    """Return the identity map, since each member calibrates its own logits, with thresholds and conformal quantiles.

    The thresholds of folds were searched for on each other's test samples, so their mean could flatter the pooled
    metrics. The mean risk replaces it: it reads no label, and is the optimum for calibrated risks.
    """
    task, output_count = pooled.task, len(pooled.task.outputs)
    thresholds = np.mean([calibration.thresholds for calibration in calibrations], axis=0)
    if thresholds.size and "fold" in pooled.stays:
        thresholds = np.nanmean(pooled.scores, axis=0)
    limits = np.median([calibration.error_limits for calibration in calibrations], axis=0).tolist()
    quantiles = [[limit if np.isfinite(limit) else None for limit in row] for row in limits]
    slope, intercept = [1.0] * output_count, [0.0] * output_count
    return Calibration(
        kind=task.kind, slope=slope, intercept=intercept, thresholds=thresholds.tolist(), quantiles=quantiles
    )


def _pool_warnings(results: Sequence[EvaluationResult]) -> list[str]:
    """Warnings that differ only in their numbers are listed once. One that some folds lack names its folds."""
    folds = [int(result.stays["fold"].iloc[0]) if "fold" in result.stays else 0 for result in results]
    occurrences: dict[str, tuple[str, set[int]]] = {}
    for fold, result in zip(folds, results, strict=True):
        for warning in result.warnings:
            occurrences.setdefault(re.sub(r"(?<![\w'])[\d.,]+", "", warning), (warning, set()))[1].add(fold)
    return [
        warning
        if found == set(folds)
        else f"In fold{'s' * (len(found) > 1)} {', '.join(map(str, sorted(found)))} only. {warning}"
        for warning, found in occurrences.values()
    ]


def _list_pooling_warnings(pooled: EvaluationResult, results: Sequence[EvaluationResult]) -> list[str]:
    """Pooling ranks stays across models. Where these barely separate the classes, their offsets decide the ranks."""

    def compute_auroc(result: EvaluationResult) -> float:
        weights = np.ones((len(result.stays), 1))
        by_output = result.task.compute_threshold_free_metrics(result.targets, result.scores, weights)
        return float(compute_macro_average(by_output).get("auroc", [np.nan])[0])

    if "fold" not in pooled.stays:
        return []
    gap = pd.Series(list(map(compute_auroc, results))).mean() - compute_auroc(pooled)
    warning = (
        f"The pooled AUROC is over {_MAX_POOLING_GAP} below the mean of the folds' own, which metrics.json has under "
        "'spread'. The folds' models differ in their mean risk, which understates a pooled AUROC. Report both."
    )
    return [warning] if gap > _MAX_POOLING_GAP else []


def _take_maxima(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return each key's largest value that is not None. Every member's counts cover the whole cohort."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: max((item[key] for item in mappings if item.get(key) is not None), default=None) for key in keys}
