"""The table of alarm metrics, by stay."""

import numpy as np

from vitimm_core.evaluation.alarms import AlarmEvaluator, has_onsets, list_alarm_thresholds
from vitimm_core.evaluation.bootstrap import BootstrapMetrics
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.tables import Cell, Row, Table
from vitimm_core.tasks.small_cells import HIDDEN

_TITLES = {
    "event_recall": "Events caught",
    "median_lead_hours": "Median lead time, hours",
    "false_alarms_per_patient_day": "False alarms a patient-day",
    "alarm_precision": "Alarms that are true",
    "event_free_stays_alarmed": "Event-free stays with an alarm",
}


def build_alarm_table(test: EvaluationResult, holdout: HoldoutMetrics, run_thresholds: list[Cell]) -> Table:
    """`test` has the rows of `holdout`, and `run_thresholds` is from `list_thresholds`."""
    rows: list[Row] = []
    for evaluator in AlarmEvaluator.list_for_outputs(test):
        output, is_single_output = evaluator.output, len(run_thresholds) == 1
        is_hidden = holdout.suppressed_outputs[output] or holdout.suppressor.is_small(evaluator.is_event)
        for origin, threshold in list_alarm_thresholds(test, output).items():
            cells: Row = {"Events": holdout.suppressor.count_samples(evaluator.is_event)}
            cells |= _build_metric_cells(evaluator, threshold, holdout)
            name: Row = {"Threshold from": origin} if is_single_output else {"Label": test.task.outputs[output]}
            risk = HIDDEN if run_thresholds[output] == HIDDEN else threshold
            rows.append(name | {"Risk": risk} | (dict.fromkeys(cells, HIDDEN) if is_hidden else cells))
    onset = (
        "An event is a stay's onset, if a positive sample is at or before it."
        if has_onsets(test)
        else "The labels give no onset, so an event is a run of positive samples, and its onset is the last of them."
    )
    note = (
        "An alarm is one sample whose risk is at or above the threshold; repeats are not silenced. It is true if the "
        f"sample is positive, and false otherwise. {onset} It is caught by a true alarm at or before the onset, and "
        "the lead time runs from the first such alarm. A stay is monitored from its first cut-off to one usual "
        "interval after its last. No threshold was chosen by a test label."
    )
    return Table("alarms", "Alarms", rows, note)


def _build_metric_cells(evaluator: AlarmEvaluator, threshold: float, holdout: HoldoutMetrics) -> Row:
    """A fraction is hidden if its numerator or the rest of its denominator is small, and so is what discloses it."""
    metrics = BootstrapMetrics(
        evaluator.compute_metrics(threshold), evaluator.compute_metrics(threshold, holdout.weights)
    )
    fractions = evaluator.build_fractions(threshold)
    masks: dict[str, list[np.ndarray]] = {name: [part, whole & ~part] for name, (part, whole) in fractions.items()}
    masks["median_lead_hours"] = masks["event_recall"][:1]
    masks["false_alarms_per_patient_day"] = masks["alarm_precision"][1:]
    return {
        title: HIDDEN if holdout.suppressor.is_small(*masks[name]) else metrics[name] for name, title in _TITLES.items()
    }
