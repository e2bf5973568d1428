"""The content of metrics.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.evaluation.alarms import AlarmEvaluator, list_alarm_thresholds
from vitimm_core.evaluation.hours import group_by_hour, list_hour_edges
from vitimm_core.evaluation.metrics import compute_metrics, convert_to_finite_float, mask_unscored
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.utility import compute_utility
from vitimm_core.tasks.weighted_metrics import Metrics, compute_macro_average

type Record = dict[str, Any]
_NON_METRIC_KEYS = ["fold", "seed", "stays", "samples", "positives", "threshold", "utility_threshold"]


def summarize_result(result: EvaluationResult) -> Record:
    """Return the metrics of the test and validation splits, then each breakdown of the test split that applies."""
    splits = {name: split for name in ("test", "val") if len((split := result.select_split(name)).stays)}
    summary: Record = {name: _summarize_rows(split) for name, split in splits.items()}
    if test := splits.get("test"):
        members = {"folds": _summarize_groups(test, "fold", "seed"), "seeds": _summarize_groups(test, "seed")}
        summary |= members | {
            "spread": {name: _summarize_spread(records) for name, records in members.items() if records},
            "baselines": {name: _summarize_baseline(test, scores) for name, scores in test.baseline_scores.items()},
            "by_hour": list(_iter_hour_records(test)) if test.has_several_cutoffs else [],
            "alarms": list(_iter_alarm_records(test)),
        }
    return {key: value for key, value in (summary | {"notices": result.notices}).items() if value}


def _summarize_rows(result: EvaluationResult) -> Record:
    metrics = compute_metrics(result.task, result.calibration, result.targets, result.scores)
    for name in {"stays", "positives"} & metrics.keys():
        metrics[name] = int(metrics[name] or 0) // result.seed_count
    if result.has_several_cutoffs:
        is_labelled = (~np.isnan(result.targets + result.scores)).any(axis=1)
        metrics |= {"samples": metrics["stays"], "stays": result.stays["stay_id"][is_labelled].nunique()}
    if result.utility:
        (utility,) = compute_utility(result, result.utility.threshold, np.ones((len(result.stays), 1)))
        metrics |= {"utility": convert_to_finite_float(utility), "utility_threshold": result.utility.threshold}
    return metrics


def _summarize_groups(test: EvaluationResult, column: str, *further_columns: str) -> list[Record]:
    """Return the metrics of each combination of the columns' values, or nothing if `test` lacks `column`."""
    keys = test.stays.filter([*further_columns, column])
    if column not in keys:
        return []
    return [
        key | _summarize_rows(test.select_rows((keys == pd.Series(key)).all(axis=1).to_numpy()))
        for key in keys.drop_duplicates().sort_values(list(keys.columns)).to_dict("records")
    ]


def _summarize_spread(records: list[Record]) -> Record:
    metrics = pd.DataFrame(records).drop(columns=_NON_METRIC_KEYS, errors="ignore").select_dtypes("float")
    return {
        name: {key: convert_to_finite_float(value) for key, value in column.agg(["mean", "std", "min", "max"]).items()}
        for name, column in metrics.items()
    }


def _summarize_baseline(test: EvaluationResult, scores: np.ndarray) -> Record:
    targets, scores = mask_unscored(test.task, test.targets, scores)
    by_output = test.task.compute_threshold_free_metrics(targets, scores, np.ones((len(targets), 1)))
    return _convert_to_record(compute_macro_average(by_output))


def _iter_hour_records(test: EvaluationResult) -> Iterator[Record]:
    hours = test.stays["hours"].to_numpy(float)
    for mask in group_by_hour(hours, list_hour_edges(hours)):
        hour_range = {"first_hours": float(hours[mask].min()), "last_hours": float(hours[mask].max())}
        yield hour_range | _summarize_rows(test.select_rows(mask))


def _iter_alarm_records(test: EvaluationResult) -> Iterator[Record]:
    for evaluator in AlarmEvaluator.list_for_outputs(test):
        for origin, threshold in list_alarm_thresholds(test, evaluator.output).items():
            yield {
                "label": test.task.outputs[evaluator.output],
                "threshold": threshold,
                "threshold_origin": origin,
                "events": int(evaluator.is_event.sum()) // test.seed_count,
                "patient_days": evaluator.patient_days / test.seed_count,
            } | _convert_to_record(evaluator.compute_metrics(threshold))


def _convert_to_record(metrics: Metrics) -> Record:
    return {name: convert_to_finite_float(values[0]) for name, values in metrics.items()}
