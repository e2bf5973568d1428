"""The tables of performance in parts of the test split: by subgroup, by hour, and by fold and seed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from vitimm_core.evaluation.bootstrap import bootstrap_threshold_free_metrics
from vitimm_core.evaluation.hours import group_by_hour, list_hour_edges
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.significance import Estimate, apply_holm_correction
from vitimm_core.evaluation.subgroups import compare_subgroup
from vitimm_core.report.grouping import Groups, group_by_presence, group_by_value
from vitimm_core.report.holdout import HoldoutMetrics
from vitimm_core.report.plots import Plot
from vitimm_core.report.stays import StayIndex
from vitimm_core.report.tables import METRIC_TITLES, PValue, Row, Table
from vitimm_core.tasks.small_cells import HIDDEN, SmallCellSuppressor

_SUBGROUP_FACTS = ("age", "sex", "ethnicity", "insurance")


def build_subgroup_table(result: EvaluationResult, holdout: HoldoutMetrics, stays: StayIndex) -> Table:
    columns = {name: column for name, column in result.facts.items() if name.casefold() in _SUBGROUP_FACTS}
    columns |= dict(result.subgroup_columns.items())
    # Grouped on the whole cohort, as the characteristics are, so that neither table discloses the other's cells.
    groupings = {name: _group_samples(name, column, stays) for name, column in columns.items()}
    groupings |= {f"Modality: {name}": group_by_presence(column) for name, column in result.modality_presence.items()}
    rows: list[Row] = []
    for name, groups in groupings.items():
        test_groups = {group: mask[holdout.rows] for group, mask in groups.items()}
        if sum(mask.any() for mask in test_groups.values()) > 1:
            rows += [{"By": name, **row} for row in _iter_subgroup_rows(holdout, test_groups)]
    p_values = [cell.value if isinstance(cell := row["p"], PValue) else None for row in rows]
    for row, corrected in zip(rows, apply_holm_correction(p_values), strict=True):
        row["Holm p"] = PValue(corrected) if isinstance(row["p"], PValue) else row["p"]
    noun = result.sample_noun
    note = (
        f"Each group is compared with all other test {noun} by {result.task.subgroup_test_name}, whose variance also "
        f"gives the intervals. {noun.capitalize()} are clustered by patient. A large p does not show that performance "
        "is equal."
    )
    return Table("subgroups", "Performance by subgroup", rows, note, text_column_count=2, is_grouped=True)


def _group_samples(name: str, column: pd.Series, stays: StayIndex) -> Groups:
    """A column that changes within a stay is grouped by each sample's own value."""
    if not stays.is_constant(column):
        return group_by_value(name, column, stays.sample_suppressor)
    groups = group_by_value(name, stays.select_first_values(column), stays.suppressor)
    return {group: mask[stays.codes] for group, mask in groups.items()}


def _iter_subgroup_rows(holdout: HoldoutMetrics, groups: Groups) -> Iterator[Row]:
    task, targets, suppressor, masks = holdout.task, holdout.targets, holdout.suppressor, list(groups.values())
    nonempty_indices = np.flatnonzero(np.any(masks, axis=1)).tolist()
    counts = _iter_group_counts(holdout, masks, suppressor)
    for index, ((group, mask), (size, cells, is_hidden)) in enumerate(zip(groups.items(), counts, strict=True)):
        estimate, defined_count, p_value = compare_subgroup(task, targets, holdout.scores, mask, suppressor.patients)
        if len(task.outputs) > 1:
            cells["Outputs defined"] = defined_count
        cells[METRIC_TITLES[task.primary_metric]] = estimate
        cells["p"] = HIDDEN if task.is_small_subgroup(targets, ~mask, suppressor) else PValue(p_value)
        if nonempty_indices[1:] == [index]:  # the second of two groups would repeat the test of the first
            cells["p"] = ""
        yield {"Group": group} | size | (dict.fromkeys(cells, HIDDEN) if is_hidden else cells)


def _iter_group_counts(
    holdout: HoldoutMetrics, masks: list[np.ndarray], suppressor: SmallCellSuppressor
) -> Iterator[tuple[Row, Row, bool]]:
    """Yield, for each of the disjoint `masks`, its size, its class counts, and whether all but the size is hidden."""
    task, targets = holdout.task, holdout.targets
    sizes, class_counts = suppressor.suppress_partition(masks), task.build_subgroup_counts(targets, masks, suppressor)
    for index, mask in enumerate(masks):
        cells: Row = {name: counts[index] if mask.any() else 0 for name, counts in class_counts.items()}
        # The digits of an AUROC determine the sizes of both classes, so it is shown only where those are.
        has_hidden_count = isinstance(sizes[index], str) or HIDDEN in cells.values()
        is_small = has_hidden_count or task.is_small_subgroup(targets, mask, suppressor)
        yield {suppressor.noun.capitalize(): sizes[index]}, cells, HIDDEN in sizes or bool(mask.any() and is_small)


def _iter_bootstrap_rows(
    holdout: HoldoutMetrics, masks: list[np.ndarray], suppressor: SmallCellSuppressor
) -> Iterator[Row]:
    """Yield the counts and the threshold-free metrics of each of the disjoint `masks`."""
    task = holdout.task
    for mask, (size, cells, is_hidden) in zip(masks, _iter_group_counts(holdout, masks, suppressor), strict=True):
        metrics = bootstrap_threshold_free_metrics(
            task, holdout.targets[mask], holdout.scores[mask], holdout.weights[mask]
        )
        cells |= {METRIC_TITLES[name]: metrics[name] for name in task.summary_metrics[:2]}
        yield size | (dict.fromkeys(cells, HIDDEN) if is_hidden or holdout.is_suppressed else cells)


def build_hour_table(test: EvaluationResult, holdout: HoldoutMetrics) -> Table:
    """`test` has the rows of `holdout`. A range that is small, or has a small class, is merged with the next."""
    rows: list[Row] = []
    if test.has_several_cutoffs:
        hours, suppressor = test.stays["hours"].to_numpy(float), holdout.suppressor
        edges = suppressor.select_bin_edges(hours, list_hour_edges(hours))
        if len(merged_edges := _merge_small_classes(hours, edges, holdout)):
            edges = merged_edges
        masks = group_by_hour(hours, edges) if len(edges) else []
        for index, row in enumerate(_iter_bootstrap_rows(holdout, masks, suppressor)):
            stay_count = test.stays["stay_id"][masks[index]].nunique()
            rows.append({"Hours": _format_hour_range(hours[masks[index]], edges, index), "Stays": stay_count} | row)
    note = (
        "Each row scores the samples whose cut-off is in that range. Later rows hold only the stays that lasted so "
        "long, so the rows differ in their patients as well as in time."
    )
    return Table(
        "performance_by_hour",
        "Performance by hour",
        rows,
        note + " “Positive” counts samples." * any("Positive" in row for row in rows),
    )


def _merge_small_classes(hours: np.ndarray, edges: np.ndarray, holdout: HoldoutMetrics) -> np.ndarray:
    """Return those of `edges` that leave no range with a small class, which would hide a second range as well."""
    selected_edges = [-np.inf]
    for edge in edges:
        masks = (hours >= selected_edges[-1]) & (hours < edge), hours >= edge
        if not any(holdout.task.is_small_subgroup(holdout.targets, mask, holdout.suppressor) for mask in masks):
            selected_edges.append(edge)
    return np.array(selected_edges[1:])


def _format_hour_range(hours: np.ndarray, edges: np.ndarray, index: int) -> str:
    """The earliest and the latest cut-off of all are omitted, since each can be one patient's."""
    if hours.min() == hours.max():
        return f"{hours[0]:g}"
    if index == len(edges):
        return f"{edges[-1]:g} and later"
    return f"{edges[index - 1]:g} to under {edges[index]:g}" if index else f"under {edges[0]:g}"


def build_hour_plots(table: Table, metric_name: str) -> list[Plot]:
    """Return the plot of a metric of `build_hour_table` with its interval, or nothing if it would have one point."""
    title = METRIC_TITLES[metric_name]
    points = [
        (
            str(row["Hours"]).replace(" to under ", "–").replace("under ", "<").replace(" and later", "+"),
            cell.value,
            cell.low,
            cell.high,
        )
        for row in table.rows
        if isinstance(cell := row[title], Estimate) and cell.value is not None
    ]
    line = pd.DataFrame(points, columns=["Hour of the cut-off", title, "low", "high"])
    plot = Plot("by_hour", f"{title} by hour", "The bars are 95% intervals.", {"The model": line}, marker="o")
    return [plot] if len(points) > 1 else []


def build_fold_table(test: EvaluationResult, holdout: HoldoutMetrics) -> Table:
    """Return a row for each fold of each seed, and one for each of several seeds. `test` has the rows of `holdout`."""
    rows: list[Row] = []
    suppressor = replace(holdout.suppressor, repeat_count=1)
    seeds = test.stays["seed"].to_numpy() if test.seed_count > 1 else np.zeros(len(test.stays), int)
    for seed in np.unique(seeds).tolist():
        partitions: list[Groups] = [{"all": seeds == seed}] if test.seed_count > 1 else []
        if test.is_cross_validated:
            folds = test.stays["fold"].to_numpy()
            partitions.insert(0, {str(fold): (seeds == seed) & (folds == fold) for fold in np.unique(folds)})
        for groups in partitions:
            for fold, row in zip(groups, _iter_bootstrap_rows(holdout, list(groups.values()), suppressor), strict=True):
                keys = {"Seed": str(seed) * (test.seed_count > 1), "Fold": fold * test.is_cross_validated}
                rows.append({name: value for name, value in keys.items() if value} | row)
    title = " and ".join(["fold"] * test.is_cross_validated + ["seed"] * (test.seed_count > 1))
    note = "Every other figure of this page pools the predictions of these rows."
    return Table("performance_by_fold", f"Performance by {title}", rows, note, text_column_count=1 + ("and" in title))
