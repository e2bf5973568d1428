"""A run's report: one page of aggregates, with its tables and figures beside it as files."""

from functools import partial
from pathlib import Path

from vitimm_core.evaluation.bootstrap import RESAMPLE_COUNT, sample_bootstrap_weights
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.utility import compute_utility
from vitimm_core.report import audit, breakdowns, cohort, curves, performance
from vitimm_core.report.alarms import build_alarm_table
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.pages import write_page
from vitimm_core.report.stays import StayIndex
from vitimm_core.report.tables import METRIC_TITLES, format_cell

_MIN_PRECISE_PATIENT_COUNT = 100  # in the smallest stratum; below it, the page warns that metrics are imprecise


def write_report(result: EvaluationResult, directory: Path) -> None:
    """Write `report.html` into `directory`, and each table and figure into its subdirectory `report`."""
    stays, is_test = StayIndex(result), (result.stays["split"] == "test").to_numpy()
    suppressor, test = stays.sample_suppressor, result.select_rows(is_test)
    holdout = HoldoutMetrics(
        result, is_test, suppressor.select_stays(is_test), sample_bootstrap_weights(test.patient_groups)
    )
    if result.utility:
        holdout.add_metric("utility", partial(compute_utility, test, result.utility.threshold))
    tables = [
        cohort.build_flow_table(result, stays),
        cohort.build_sample_flow_table(result, suppressor),
        cohort.build_characteristics_table(result, stays),
        audit.build_dropped_table(result, suppressor),
        audit.build_leak_audit_table(result, suppressor),
        audit.build_columns_table(result),
        audit.build_settings_table(result),
        audit.build_versions_table(result),
    ]
    plots = curves.build_learning_plots(result.history)
    has_enough_patients = holdout.suppressor.count_patients(holdout.is_labelled) >= result.min_cell_size
    if has_enough_patients:
        thresholds = performance.list_thresholds(result, suppressor)
        tables += [
            performance.build_overall_table(holdout, thresholds, result.is_cross_validated),
            *performance.build_output_tables(holdout, thresholds),
            performance.build_conformal_table(holdout),
            performance.build_ablation_table(holdout, result.ablation_scores),
            performance.build_baseline_table(holdout, test.baseline_scores),
            breakdowns.build_subgroup_table(result, holdout, stays),
            breakdowns.build_fold_table(test, holdout),
            hour_table := breakdowns.build_hour_table(test, holdout),
            build_alarm_table(test, holdout, thresholds),
        ]
        plots += curves.build_performance_plots(holdout, test.baseline_scores)
        plots += breakdowns.build_hour_plots(hour_table, result.task.primary_metric)
    tables = [table for table in tables if table.rows]
    for table in tables:
        table.write_csv(directory / "report", result.notices)
    write_page(
        "report.html",
        directory / "report.html",
        title=result.name,
        notices=result.notices,
        run=_build_run_context(result, stays),
        warnings=result.warnings,
        test=_build_test_context(test, holdout) if has_enough_patients else None,
        tables={table.name: table for table in tables},
        figures=[(plot, plot.save(directory / "report", result.notices)) for plot in plots],
        min_cell_size=result.min_cell_size,
        resample_count=RESAMPLE_COUNT,
    )


def _build_run_context(result: EvaluationResult, stays: StayIndex) -> dict[str, object]:
    """Return the fields of `result` that the template needs. Passing only these keeps patient-level rows out."""
    splits = cohort.build_split_masks(result)
    return {
        "model_description": result.model_description,
        "source": result.source,
        "task": result.task,
        "inputs": [*result.modality_presence.columns, *result.facts.columns],
        "cutoff_rule": result.cutoff_rule,
        "has_patient_ids": result.has_patient_ids,
        "split_sizes": {title: stays.count_stays(mask) for title, mask in splits.items()},
        "sample_counts": {title: stays.sample_suppressor.count_samples(mask) for title, mask in splits.items()},
        "noun": result.sample_noun,
        "has_several_cutoffs": result.has_several_cutoffs,
        "has_thresholds": bool(result.calibration.thresholds),
        "outcome_definition": result.outcome_definition,
        "is_external": list(splits) == ["Test"],
        "is_cross_validated": result.is_cross_validated,
        "seed_count": result.seed_count,
        "split_column": result.settings.get("split_by"),
    }


def _build_test_context(test: EvaluationResult, holdout: HoldoutMetrics) -> dict[str, object]:
    task = holdout.task
    class_masks = task.build_class_masks(holdout.targets).values()
    strata = [mask for masks in class_masks for mask in masks.T] or [holdout.is_labelled]
    is_imprecise = min(map(holdout.suppressor.count_patients, strata)) < _MIN_PRECISE_PATIENT_COUNT
    names = [name for name in (*task.summary_metrics, "utility") if name in holdout.overall.observed]
    stay_count = test.stays["stay_id"][holdout.is_labelled].nunique() if test.has_several_cutoffs else None
    return {
        "size": holdout.describe_size(holdout.is_labelled, stay_count),
        "defined_count": sum(metrics[task.primary_metric].value is not None for metrics in holdout.by_output),
        "is_suppressed": holdout.is_suppressed,
        "imprecise_below": _MIN_PRECISE_PATIENT_COUNT if is_imprecise else None,
        "metrics": {METRIC_TITLES[name]: format_cell(holdout.get_metric(name)) for name in names},
    }
