"""Tables of stored predictions, with 95% intervals from one bootstrap over patients that all rows share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.pretrained.experiment import Experiment, Fit
from benchmarks.pretrained.physionet2019 import compute_alarm_gains
from vitimm_core.evaluation.bootstrap import BootstrapMetrics, sample_bootstrap_weights
from vitimm_core.evaluation.significance import Estimate
from vitimm_core.tasks.weighted_metrics import (
    ClusterWeights,
    Metrics,
    compute_macro_average,
    compute_ranking_metrics,
    compute_ratio,
)

METRIC_TITLES = {"auroc": "AUROC", "auprc": "AUPRC", "utility": "Utility"}


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    experiments: Sequence[Experiment]
    """The row is the mean over all their folds."""

    def list_fits(self, output_directory: Path, folds: Sequence[int] | None) -> list[Fit]:
        return [
            Fit(output_directory, experiment, fold, self.model)
            for experiment in self.experiments
            for fold in range(experiment.fold_count)
            if folds is None or fold in folds
        ]


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Row]
    """The first is compared with each of the others, on the stays that all rows score."""
    is_pooled: bool = False
    """Whether the folds are scored together, which suits only models that are not trained on them."""


def load_predictions(fits: Sequence[Fit], is_pooled: bool) -> list[pd.DataFrame]:
    """Return a table for each fit, or one for all. Return none if a fit is missing."""
    if not fits or not all(fit.predictions_path.exists() for fit in fits):
        return []
    tables = [pd.read_parquet(fit.predictions_path) for fit in fits]
    return [pd.concat(tables)] if is_pooled else tables


def compute_metrics(tables: Sequence[pd.DataFrame], patient_ids: pd.Index, weights: np.ndarray) -> Metrics:
    """Return the mean over `tables` of each metric × 100. `weights` has the shape (patients, resamples)."""
    by_table = []
    for table in tables:
        table_weights = ClusterWeights(patient_ids.get_indexer(table["patient_id"]), weights)
        metrics = compute_ranking_metrics(table["label"].to_numpy(), table["probability"].to_numpy(), table_weights)
        if "is_alarm" in table:
            gains = compute_alarm_gains(table)
            metrics["utility"] = compute_ratio(gains * table["is_alarm"].to_numpy(), gains.clip(min=0), table_weights)
        by_table.append({name: 100 * values for name, values in metrics.items()})
    return compute_macro_average(by_table)


def format_estimate(estimate: Estimate, sign: str = "") -> str:
    if estimate.value is None:
        return "undefined"
    interval = "" if estimate.low is None else f" ({estimate.low:.1f} to {estimate.high:.1f})"
    return f"{estimate.value:{sign}.1f}{interval}"


def format_difference(first: BootstrapMetrics, second: BootstrapMetrics, name: str) -> str:
    difference, _ = first.test_difference(second, name)
    is_level = difference.low is None or difference.low <= 0 <= difference.high
    return f"{format_estimate(difference, '+')}, {'level' if is_level else 'ahead' if difference.low > 0 else 'behind'}"


def format_table(table: Table, output_directory: Path, folds: Sequence[int] | None) -> str:
    """Return `table` as Markdown. A row is "not run" unless each of `folds` (None for all) is stored."""
    fits = {row.title: row.list_fits(output_directory, folds) for row in table.rows}
    predictions = {title: tables for title in fits if (tables := load_predictions(fits[title], table.is_pooled))}
    cells, notes = {}, []
    if predictions:
        stay_ids = set.intersection(*(set(pd.concat(tables)["stay_id"]) for tables in predictions.values()))
        predictions = {
            title: [part[part["stay_id"].isin(stay_ids)] for part in tables] for title, tables in predictions.items()
        }
        cells = format_cells(predictions, table.rows[0].title)
        notes = [describe_test_stays(next(iter(predictions.values())))]
    columns = list(dict.fromkeys(column for row_cells in cells.values() for column in row_cells)) or ["AUROC"]
    lines = [["Model", *columns], ["---"] * (1 + len(columns))]
    for title, row_fits in fits.items():
        stored_count = sum(fit.predictions_path.exists() for fit in row_fits)
        status = f"not run ({stored_count} of {len(row_fits)} fits)" if stored_count else "not run"
        lines.append([title, *(cells.get(title, {columns[0]: status}).get(column, "") for column in columns)])
    return "\n\n".join([f"### {table.title}", *notes, "\n".join(f"| {' | '.join(line)} |" for line in lines)])


def format_cells(predictions: dict[str, list[pd.DataFrame]], first_title: str) -> dict[str, dict[str, str]]:
    """Return the cells of each row, by column title."""
    patient_ids = pd.Index(sorted(set(pd.concat(next(iter(predictions.values())))["patient_id"])))
    all_weights = np.ones((len(patient_ids), 1)), sample_bootstrap_weights(patient_ids).table
    results = {
        title: BootstrapMetrics(*(compute_metrics(tables, patient_ids, weights) for weights in all_weights))
        for title, tables in predictions.items()
    }
    cells = {}
    for title, result in results.items():
        cells[title] = {METRIC_TITLES[name]: format_estimate(result[name]) for name in result.observed}
        if first_title in results and title != first_title:
            for name in result.observed:
                lead = format_difference(results[first_title], result, name)
                cells[title][f"First row's lead in {METRIC_TITLES[name]}"] = lead
        if usage := predictions[title][0].attrs:
            cells[title]["Seconds"] = f"{usage['seconds']:.0f}"
            cells[title]["CPU seconds"] = f"{usage['cpu_seconds']:.0f}"
            cells[title]["Peak memory"] = f"{usage['gigabytes']:.1f} GB"
    return cells


def describe_test_stays(tables: Sequence[pd.DataFrame]) -> str:
    labels = pd.concat(tables).groupby("stay_id")["label"].max()
    mean = f" Each score is the mean over {len(tables)} test sets." if len(tables) > 1 else ""
    return f"{len(labels):,} test stays, {labels.sum():,.0f} with a positive label.{mean}"
