"""The tables of performance on the test stays: overall, by output, with an input masked and beside a baseline."""

import numpy as np

from vitimm_core.evaluation.bootstrap import bootstrap_threshold_free_metrics
from vitimm_core.evaluation.metrics import mask_unscored
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.significance import count_clusters
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.tables import METRIC_TITLES, Cell, PValue, Row, Table, build_rows
from vitimm_core.tasks.calibration import CONFORMAL_COVERAGE
from vitimm_core.tasks.small_cells import HIDDEN, SmallCellSuppressor

_CALIBRATION_METRICS = ("calibration_slope", "calibration_intercept", "ece")


def list_thresholds(result: EvaluationResult, suppressor: SmallCellSuppressor) -> list[Cell]:
    """Return a cell for each decision threshold. One can be the training prevalence, and disclose a small cell."""
    is_training = (result.stays["split"] == "train").to_numpy() | result.is_cross_validated
    strata = result.task.build_strata(result.targets)
    return [
        HIDDEN if suppressor.is_small(*strata[..., output] & is_training) else threshold
        for output, threshold in enumerate(result.calibration.thresholds)
    ]


def build_overall_table(holdout: HoldoutMetrics, thresholds: list[Cell], is_cross_validated: bool) -> Table:
    names = [name for name in METRIC_TITLES if name in holdout.overall.observed]
    rows: list[Row] = [{"Measure": METRIC_TITLES[name], "Test": holdout.get_metric(name)} for name in names]
    if len(thresholds) == 1:  # several are listed by output
        origin = "the mean risk" if is_cross_validated else "from validation"
        rows.append({"Measure": f"Threshold, {origin}", "Test": thresholds[0]})
    note = "A calibrated model has a slope of 1 and an intercept of 0."
    if "ece" in names:
        note += " The calibration error is the mean difference between predicted and observed risk over ten bins."
    if "utility" in names:
        note += (
            " The utility rewards timely alarms and charges for false ones: 0 is no alarms, and 1 the best "
            "possible. Its threshold is the risk at which an alarm's expected gain is 0."
        )
    return Table("performance", "All metrics", rows, note)


def build_output_tables(holdout: HoldoutMetrics, thresholds: list[Cell]) -> list[Table]:
    """Return the tables with a row for each output, or nothing if the task has one output."""
    task, suppressor, outputs = holdout.task, holdout.suppressor, range(len(holdout.task.outputs))
    if len(outputs) == 1:
        return []

    def build_metric_columns(names: tuple[str, ...]) -> dict[str, list[Cell]]:
        names = tuple(name for name in names if name in holdout.by_output[0].observed)
        return {METRIC_TITLES[name]: [holdout.get_output_metric(output, name) for output in outputs] for name in names}

    names = {task.output_noun.capitalize(): task.outputs}
    sizes = [
        HIDDEN if suppressor.is_small(mask) else suppressor.count_samples(mask) for mask in ~np.isnan(holdout.targets.T)
    ]
    counts = task.build_output_counts(holdout.targets, suppressor)
    summary = build_rows(
        names, {suppressor.noun.capitalize(): sizes}, counts, build_metric_columns(task.summary_metrics)
    )
    calibration = build_rows(names, build_metric_columns(_CALIBRATION_METRICS), {"Threshold": thresholds})
    return [
        Table("performance_by_output", f"Each {task.output_noun}", summary, task.per_output_note),
        Table("calibration_by_output", f"Calibration of each {task.output_noun}", calibration),
    ]


def build_conformal_table(holdout: HoldoutMetrics) -> Table:
    task, arguments = holdout.task, (holdout.calibration, holdout.targets, holdout.scores)
    coverages = [
        holdout.suppressor.compute_mean(is_covered, ~np.isnan(is_covered))
        for is_covered in task.compute_coverage(*arguments).T
    ]
    columns = task.summarize_conformal_sets(*arguments, holdout.suppressor)
    noun = holdout.suppressor.noun
    note = f"Coverage is the fraction of test {noun} whose set contains the label; the aim is {CONFORMAL_COVERAGE:.2f}."
    if "One answer" in columns:
        note += " “One answer” is the fraction whose set has exactly one element."
    if np.isinf(holdout.calibration.error_limits).any():
        note += f" Where validation had fewer than 9 {noun}, a set excludes nothing."
    rows = build_rows({"Label": task.columns, "Coverage": coverages}, columns)
    return Table("conformal", "Conformal prediction", rows, note)


def build_ablation_table(holdout: HoldoutMetrics, masked_scores: dict[str, np.ndarray]) -> Table:
    """Compare the primary metric with that of each of `masked_scores`, which cover the stays of all splits."""
    task, name, rows = holdout.task, holdout.task.primary_metric, list[Row]()
    cluster_count = count_clusters(task, holdout.targets, holdout.suppressor.patients)
    for input_name, scores in masked_scores.items():
        targets, scores = mask_unscored(task, holdout.targets, scores[holdout.rows])
        masked, baseline = bootstrap_threshold_free_metrics(task, targets, scores, holdout.weights), holdout.overall
        if not np.array_equal(targets, holdout.targets, equal_nan=True):
            baseline = bootstrap_threshold_free_metrics(task, targets, holdout.scores, holdout.weights)
        change, p_value = masked.test_difference(baseline, name, cluster_count)
        cells: Row = {METRIC_TITLES[name]: masked[name], "Change": change}
        cells = dict.fromkeys(cells, HIDDEN) if holdout.is_suppressed else cells
        rows.append({"Withheld": input_name, **cells, "p": PValue(p_value)})
    is_complete = not any(np.isnan(scores[holdout.rows]).any() for scores in masked_scores.values())
    subject = f"{'all' if is_complete else 'an evenly spaced subset of the'} test {holdout.suppressor.noun}"
    note = (
        f"The same model, with one input masked in {subject}; paired bootstrap over patients, "
        "not corrected for multiple comparisons. It shows what this model relies on. "
        "A model trained without that input may lose less."
    )
    return Table("masking", "What each input adds", rows, note)


def build_baseline_table(holdout: HoldoutMetrics, baseline_scores: dict[str, np.ndarray]) -> Table:
    """Compare the model with each of `baseline_scores`, which have a score for each row of `holdout`."""
    task, names = holdout.task, holdout.task.summary_metrics[:2]
    cluster_count = count_clusters(task, holdout.targets, holdout.suppressor.patients)
    rows: list[Row] = [{"Score": "The model"} | {METRIC_TITLES[name]: holdout.get_metric(name) for name in names}]
    for baseline_name, scores in baseline_scores.items():
        baseline = bootstrap_threshold_free_metrics(task, holdout.targets, scores, holdout.weights)
        gain, p_value = holdout.overall.test_difference(baseline, names[0], cluster_count)
        cells: Row = {METRIC_TITLES[name]: baseline[name] for name in names}
        cells[f"The model's gain in {METRIC_TITLES[names[0]]}"] = gain
        cells = dict.fromkeys(cells, HIDDEN) if holdout.is_suppressed else cells
        rows.append({"Score": baseline_name, **cells, "p": PValue(p_value)})
    note = f"A baseline ranks the same test {holdout.suppressor.noun} with no model; paired bootstrap over patients."
    return Table("baselines", "The model beside a baseline", rows if baseline_scores else [], note)
