"""The comparison of runs: the paper's tables, and tests of each pair."""

from collections import Counter
from itertools import combinations, starmap
from pathlib import Path

import numpy as np
import pandas as pd

from vitimm_core.config.overrides import format_setting_value
from vitimm_core.errors import UserError
from vitimm_core.evaluation.bootstrap import RESAMPLE_COUNT, sample_bootstrap_weights
from vitimm_core.evaluation.comparison import RunPredictions, find_differing_settings, group_by_task
from vitimm_core.evaluation.delong import MIN_CLASS_PATIENT_COUNT, compute_paired_delong_test
from vitimm_core.evaluation.result import MIN_CELL_SIZE
from vitimm_core.evaluation.seed_variation import estimate_seed_variance
from vitimm_core.evaluation.significance import Estimate, apply_holm_correction, compute_paired_t_test, count_clusters
from vitimm_core.report.curves import bin_scores, build_roc_plot
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.pages import write_page, write_text
from vitimm_core.report.plots import Plot
from vitimm_core.report.tables import METRIC_TITLES, Cell, PValue, Row, Table, build_rows
from vitimm_core.storage.csv import write_csv
from vitimm_core.tasks.small_cells import HIDDEN, SmallCellSuppressor


class _TaskComparison:
    """The aligned `runs` of one task. `prefix` starts the names of its files."""

    def __init__(self, prefix: str, title: str, runs: list[RunPredictions]) -> None:
        self.prefix, self.title, self.runs, self.task = prefix, title, runs, runs[0].task
        # The coarsest grouping of the stays, since one run may know of patients that another does not.
        self.patient_ids = min((run.samples["subject_id"] for run in runs), key=pd.Series.nunique).to_numpy()
        self.holdouts = {run.name: _build_holdout(run, np.tile(self.patient_ids, run.seed_count)) for run in runs}
        self.validations = {
            run.name: _build_holdout(run.validation, run.validation.stays["subject_id"].to_numpy())
            for run in runs
            if run.validation
        }
        self.reference = self.holdouts[runs[0].name]
        self.metric_names = self.task.summary_metrics[:3]
        self.differing_keys = find_differing_settings(runs)
        self.has_seeds = any(run.seed_count > 1 for run in runs)

    def list_warnings(self) -> list[str]:
        """Return the caveats about the seeds."""
        names, warnings = [run.name for run in self.runs if run.seed_count == 1], []
        if len(self.runs) > 1 and len(names) > 1:
            subject = "This comparison rests" if len(names) == len(self.runs) else f"{', '.join(names)}: each rests"
            warnings.append(
                f"{subject} on one seed for each run. A test between two such runs compares two trained models, not "
                "their settings: two seeds of one setting can differ significantly. Train with --seeds 3, or use sweep."
            )
        elif names and self.has_seeds:
            warnings.append(
                f"{names[0]} rests on one seed. Its tests assume that its seeds would vary as the others' do."
            )
        if len(self.runs) > 1 and self.differing_keys == ["seed"]:
            warnings.append("The runs' settings differ only in the seed.")
        return warnings

    def build_run_tables(self) -> list[Table]:
        """Return the settings that differ between the runs, and their validation metrics."""
        tables = []
        if self.differing_keys:
            columns = {
                f"Run {run.name}": [_format_setting(run.settings, key) for key in self.differing_keys]
                for run in self.runs
            }
            rows, title = build_rows({"Setting": self.differing_keys}, columns), f"Settings that differ: {self.title}"
            tables.append(Table(f"{self.prefix}_settings", title, rows, text_column_count=1 + len(self.runs)))
        if self.validations:
            rows = [
                {"Run": name, **{METRIC_TITLES[metric]: holdout.get_metric(metric) for metric in self.metric_names}}
                for name, holdout in self.validations.items()
            ]
            note = (
                "Choose between settings by these, or by a sweep: a choice by test scores makes them optimistic. "
                "Each run's own checkpoint and threshold were selected on these stays."
            )
            tables.append(Table(f"{self.prefix}_validation", f"Performance in validation: {self.title}", rows, note))
        return tables

    def build_output_tables(self) -> list[Table]:
        """Return tables with a row for each output and a column for each run, or nothing for one output."""
        outputs, tables = range(len(self.task.outputs)), []
        counts = self.task.build_output_counts(self.reference.targets, self.reference.suppressor)
        for metric in self.metric_names[:2] if len(outputs) > 1 else ():
            columns = {
                f"Run {name}": [holdout.get_output_metric(output, metric) for output in outputs]
                for name, holdout in self.holdouts.items()
            }
            rows = build_rows({"Output": self.task.outputs}, counts, columns)
            title = f"{METRIC_TITLES[metric]} of each output: {self.title}"
            tables.append(Table(f"{self.prefix}_{metric}_by_output", title, rows))
        return tables

    def build_test_tables(self) -> list[Table]:
        """Return tables with a row for each pair of runs, or nothing for one run."""
        if len(self.runs) < 2:
            return []
        task, patients = self.task, pd.factorize(self.patient_ids)[0]
        targets = self.reference.targets[: len(patients)]
        seed_metrics = [run.compute_seed_metrics() for run in self.runs] if self.has_seeds else []
        first_names, second_names = zip(*combinations(self.holdouts, 2), strict=True)
        names = {"First": first_names, "Second": second_names}
        pairs, cluster_count = list(combinations(self.holdouts.values(), 2)), count_clusters(task, targets, patients)
        tables = []
        for metric in self.metric_names:
            values = [table[metric].to_numpy() for table in seed_metrics]
            seed_variances = list(starmap(estimate_seed_variance, combinations(values, 2))) or [None] * len(pairs)
            tests = [
                first.overall.test_difference(second.overall, metric, cluster_count, seed_variance)
                for (first, second), seed_variance in zip(pairs, seed_variances, strict=True)
            ]
            columns = self._build_test_columns("First less second", "Bootstrap", tests)
            note = "Each p comes from the same method as the interval before it. "
            if self.has_seeds:
                note += (
                    "Both count the variation between seeds, where either run has several; a run with one is assumed "
                    "to vary as much as the other. "
                )
            elif metric == task.primary_metric and "DeLong" in task.paired_tests:
                statistics = [task.compute_statistics(run.targets, run.scores) for run in self.holdouts.values()]
                tests = [
                    compute_paired_delong_test(first, second, targets, patients, cluster_count)
                    for first, second in combinations(statistics, 2)
                ]
                columns |= self._build_test_columns("DeLong difference", "DeLong", tests)
                note += f"DeLong's test needs {MIN_CLASS_PATIENT_COUNT} patients in each class. "
            if np.isfinite(cluster_count):
                note += f"{self.runs[0].sample_noun.capitalize()} are clustered by patient. "
            note += "Holm's correction is applied over the pairs of this table."
            title = f"{METRIC_TITLES[metric]}, paired: {self.title}"
            tables.append(Table(f"{self.prefix}_{metric}_tests", title, build_rows(names, columns), note, 2))
        if "t-test" in task.paired_tests:
            mean_scores = [run.split_by_seed(run.scores).mean(axis=(0, 2)) for run in self.runs]
            p_values = [compute_paired_t_test(*pair, patients) for pair in combinations(mean_scores, 2)]
            rows = build_rows(names, _build_p_value_columns("t-test", p_values))
            note = (
                "The ViTiMM paper's paired t-test, on each patient's mean. It tests whether two models' mean "
                "scores differ and ignores the labels, so it does not show that either model is better."
            )
            tables.append(Table(f"{self.prefix}_t_tests", f"The paper's t-test: {self.title}", rows, note, 2))
        return tables

    def _build_test_columns(
        self, column: str, test_name: str, tests: list[tuple[Estimate, float | None]]
    ) -> dict[str, list[Cell]]:
        """The digits of a difference determine a hidden count, as an AUROC's do. Those of its p-value do not."""
        differences: list[Cell] = [HIDDEN if self.reference.is_suppressed else difference for difference, _ in tests]
        return {column: differences} | _build_p_value_columns(test_name, [p_value for _, p_value in tests])

    def build_plots(self) -> list[Plot]:
        """Return one ROC plot with a line for each run, if the task has ROC curves and enough patients."""
        if "roc" not in self.task.curve_names:
            return []
        lines = {name: [*binned.values()] for name, run in self.holdouts.items() if (binned := bin_scores(run))}
        return [build_roc_plot(f"{self.prefix}_roc", lines)] if lines else []


def write_comparison(runs: list[RunPredictions], directory: Path) -> pd.DataFrame:
    """Write `compare.html` into `directory`, with its tables as CSV and LaTeX.

    Returns the content of `compare.csv`: a row for each run. Its `attrs` has the `warnings` about seeds.
    """
    groups = enumerate(group_by_task(runs).items(), 1)
    comparisons = [_TaskComparison(f"task{number}", title, group) for number, (title, group) in groups]
    runs = [run for comparison in comparisons for run in comparison.runs]
    notices = _attribute_sentences({run.name: run.notices for run in runs})
    _remove_previous_tables(directory)
    table_one = _build_table_one(comparisons, all(run.has_patient_ids for run in runs))
    all_tables, sections = [table_one], []
    for comparison in comparisons:
        tables = [*comparison.build_run_tables(), *comparison.build_output_tables(), *comparison.build_test_tables()]
        figures = [(plot, plot.save(directory, notices)) for plot in comparison.build_plots()]
        size = comparison.reference.describe_size(np.ones(len(comparison.reference.targets), bool))
        sections.append({"title": comparison.title, "size": size, "tables": tables, "figures": figures})
        all_tables += tables
    for table in all_tables:
        table.write_csv(directory, notices, significant_digits=6)
        write_text(directory / f"{table.name}.tex", table.format_latex(notices))
    summary = pd.DataFrame([_summarize_run(run, comparison) for comparison in comparisons for run in comparison.runs])
    write_csv(summary, directory / "compare.csv")
    seed_warnings = list(dict.fromkeys(warning for item in comparisons for warning in item.list_warnings()))
    notices += seed_warnings + _attribute_sentences({run.name: run.warnings for run in runs})
    summary.attrs["warnings"] = seed_warnings
    context = {"notices": notices, "table_one": table_one, "sections": sections, "min_cell_size": MIN_CELL_SIZE}
    write_page("compare.html", directory / "compare.html", title="Comparison of runs", **context)
    return summary


def _remove_previous_tables(directory: Path) -> None:
    """They would be mistaken for this comparison's. Without a `compare.html`, such files are the user's own."""
    paths = [path for stem in ("table1", "compare", "task[0-9]*_*") for path in directory.glob(f"{stem}.*")]
    tables = [path for path in paths if path.suffix in (".csv", ".tex", ".svg")]
    if tables and not (directory / "compare.html").exists():
        raise UserError(f"{tables[0]} already exists. Choose another --out, or remove it first.")
    for path in tables:
        path.unlink()


def _attribute_sentences(by_run: dict[str, list[str]]) -> list[str]:
    """Return each sentence once, with the names of the runs that state it unless all of them do."""
    run_names = {text: [name for name in by_run if text in by_run[name]] for texts in by_run.values() for text in texts}
    return [text if len(names) == len(by_run) else f"{', '.join(names)}: {text}" for text, names in run_names.items()]


def _summarize_run(run: RunPredictions, comparison: _TaskComparison) -> dict[str, object]:
    row: dict[str, object] = {"run": run.name, "model": run.model, "modalities": ", ".join(run.modalities)}
    row |= {"task": comparison.title, "stays": len(run.stay_ids)}
    row |= {"samples": run.sample_count} if run.has_several_cutoffs else {}
    for name in run.task.summary_metrics:
        estimate = comparison.holdouts[run.name].overall[name]
        values = {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        row |= {column: np.nan if value is None else value for column, value in values.items()}
    for name in comparison.metric_names:
        value = holdout.overall[name].value if (holdout := comparison.validations.get(run.name)) else None
        row[f"val_{name}"] = np.nan if value is None else value
    settings = "; ".join(f"{key}={_format_setting(run.settings, key)}" for key in comparison.differing_keys)
    return row | {"seeds": run.seed_count, "settings": settings, "notices": " ".join(run.notices)}


def _format_setting(settings: dict[str, object], key: str) -> str:
    return format_setting_value(settings[key]) if key in settings else "not set"


def _build_holdout(run: RunPredictions, patient_ids: np.ndarray) -> HoldoutMetrics:
    """Runs with the same patients get the same resamples, whatever their numbers of seeds."""
    suppressor = SmallCellSuppressor.from_patient_ids(patient_ids, MIN_CELL_SIZE, run.sample_noun, run.seed_count)
    return HoldoutMetrics(run, slice(None), suppressor, sample_bootstrap_weights(patient_ids))


def _build_table_one(comparisons: list[_TaskComparison], has_patient_ids: bool) -> Table:
    """A model and its inputs make a row, across tasks. A repeat within a task, such as another seed, makes another."""
    rows: dict[tuple[object, ...], Row] = {}
    for comparison in comparisons:
        repeat_counts: Counter[tuple[str, ...]] = Counter()
        prefix = f"{comparison.title}: " if len(comparisons) > 1 else ""
        for run in comparison.runs:
            key, holdout = (run.model, *sorted(run.modalities)), comparison.holdouts[run.name]
            repeat_counts[key] += 1
            new_row: Row = {"Model": run.model, "Inputs": ", ".join(run.modalities), "Run": ""}
            row = rows.setdefault((key, repeat_counts[key]), new_row)
            row["Run"] = f"{row['Run']}, {run.name}" if row["Run"] else run.name
            row |= {prefix + METRIC_TITLES[name]: holdout.get_metric(name) for name in comparison.metric_names}
    unit = "patients" if has_patient_ids else "stays, whose patients are unknown"
    note = (
        f"95% intervals from {RESAMPLE_COUNT:,} resamples of the test {unit}. Each threshold was selected on "
        "held-out stays. With several outputs, a metric is the mean over those for which it is defined."
    )
    return Table("table1", "Performance on the test stays", list(rows.values()), note, text_column_count=3)


def _build_p_value_columns(test_name: str, p_values: list[float | None]) -> dict[str, list[Cell]]:
    columns = {f"{test_name} p": p_values, f"{test_name} p, Holm": apply_holm_correction(p_values)}
    return {name: list(map(PValue, values)) for name, values in columns.items()}
