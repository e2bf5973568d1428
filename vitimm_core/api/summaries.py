"""The summaries that several commands print."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.runs.audit import has_patient_ids
from vitimm_core.storage.files import read_json
from vitimm_core.storage.schemas.run import METRICS_FILE
from vitimm_core.tasks.base import Task

_METRIC_LABELS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "balanced_accuracy": "balanced accuracy",
    "utility": "utility",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}


def print_dropped_counts(counts: Mapping[str, int]) -> None:
    """Print the number of unused rows, values or files for each reason."""
    if counts:
        print_message("\n".join(["Not used:", *(f"{count:>12,}  {reason}" for reason, count in counts.items())]))


def print_cohort_counts(cohort: Cohort, duplicates: Duplicates, task: Task, targets: np.ndarray) -> None:
    """Print the number of duplicate stays, and each label's counts. `targets` is the cohort's stays × outputs."""
    stays, patient_groups = duplicates.stays.iloc[cohort.stay_rows], duplicates.get_groups(cohort.rows)
    if duplicate_count := (stays["shares_file"] | stays["shares_series"]).sum():
        print_message(
            f"{duplicate_count:,} stays are duplicates: they have the same file or series as another patient's. "
            "Each group of duplicates counts as one patient, and is kept in one split."
        )

    def format_count(mask: np.ndarray) -> str:
        patients = f" of {len(set(patient_groups[mask])):,} patients" if has_patient_ids(cohort.dataset) else ""
        return f"{mask.sum():,} {cohort.sample_noun}{patients}"

    print_cohort_notes(cohort)
    print_message("\n".join(task.describe_label_counts(targets, format_count)))


def print_cohort_notes(cohort: Cohort) -> None:
    """Print the outcome's definition and the counts of its follow-up, if `cohort` has an outcome.

    A sentence that is also a warning is omitted, because each command prints the warnings after its results.
    """
    if cohort.notes.outcome_definition:
        counts = [f"{title}: {count:,}." for _, title, count in cohort.notes.checks if isinstance(count, int) and count]
        definition = [line for line in cohort.notes.outcome_definition if line not in cohort.notes.warnings]
        print_message("\n".join([*definition, *counts]))


def _format_metrics(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{label} {'undefined' if metrics[key] is None else format(metrics[key], '.3f')}"
        for key, label in _METRIC_LABELS.items()
        if key in metrics
    )


def print_results(result: EvaluationResult, directory: Path) -> None:
    """Print the test metrics that were written to `directory`, then the warnings, notices and the report's path."""
    summary = read_json(directory / METRICS_FILE)
    metrics, baselines = summary["test"], summary.get("baselines", {})
    samples = f"samples of {metrics['stays']:,} " if result.has_several_cutoffs else ""
    size = f"{metrics.get('samples', metrics['stays']):,} test {samples}stays"
    lines = [f"On {size}: {_format_metrics(metrics)}."]
    lines += [f"{name}, with no model: {_format_metrics(values)}." for name, values in baselines.items()]
    lines += [*result.warnings, *result.notices]
    print_message("\n".join([*lines, f"Report: {directory / 'report.html'}"]))
