"""The tables of the cohort: its flow, and its characteristics by split."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from vitimm_core.evaluation.result import UNKNOWN, EvaluationResult
from vitimm_core.report.grouping import Groups, group_by_presence, group_by_value, parse_continuous_values
from vitimm_core.report.stays import StayIndex
from vitimm_core.report.tables import UNDEFINED, Row, Table
from vitimm_core.tasks.small_cells import HIDDEN, Count, SmallCellSuppressor

_SPLIT_TITLES = {"train": "Training", "val": "Validation", "test": "Test"}
type _Cells = dict[str, str]
"""The text of one row, by column."""


def build_split_masks(result: EvaluationResult) -> Groups:
    """Return the mask of each non-empty split, by its title."""
    titles = _SPLIT_TITLES | ({"test": "Cross-validation"} if result.is_cross_validated else {})
    masks = {title: (result.stays["split"] == name).to_numpy() for name, title in titles.items()}
    return {title: mask for title, mask in masks.items() if mask.any()}


def build_flow_table(result: EvaluationResult, stays: StayIndex) -> Table:
    suppressor = stays.sample_suppressor
    rows = _build_exclusion_rows([(step, count, count) for step, count in result.cohort_flow], "Stays", suppressor)
    steps = {"Stays in the cohort": np.ones(len(result.stays), bool)}
    if not result.is_cross_validated:
        steps |= {f"{title} split": mask for title, mask in build_split_masks(result).items()}
    for step, mask in steps.items():
        patient_count = suppressor.count_patients(mask) if result.has_patient_ids else UNKNOWN
        rows.append({"Step": step, "Stays": stays.count_stays(mask), "Patients": patient_count})
    note = "A stay is left out here only if none of its samples remains." * result.has_several_cutoffs
    return Table("cohort_flow", "Cohort flow", rows, note)


def build_sample_flow_table(result: EvaluationResult, suppressor: SmallCellSuppressor) -> Table:
    rows = _build_exclusion_rows(result.sample_flow, "Samples", suppressor)
    steps = {"Samples in the cohort": np.ones(len(result.stays), bool)}
    if not result.is_cross_validated:
        steps |= {f"{title} split": mask for title, mask in build_split_masks(result).items()}
    rows += [{"Step": step, "Samples": suppressor.count_samples(mask)} for step, mask in steps.items()]
    note = "A sample is a stay at one cut-off."
    return Table("sample_flow", "Sample flow", rows if result.has_several_cutoffs else [], note)


def _build_exclusion_rows(flow: list[tuple[str, int, int]], column: str, suppressor: SmallCellSuppressor) -> list[Row]:
    """Each step has its title, its count, and the number of patients or stays that decides whether that is shown."""
    if not flow:
        return []
    (first_step, total, _), *exclusions = flow
    small_total = sum(count for _, count, size in exclusions if size < suppressor.min_cell_size)
    # The exact total would disclose the small exclusions by subtraction.
    rows: list[Row] = [{"Step": first_step, column: f">{total - small_total:,}" if small_total else int(total)}]
    small_text = f"<{suppressor.min_cell_size} patients"
    counts = [
        (reason, small_text if size < suppressor.min_cell_size <= count else suppressor.suppress_count(count))
        for reason, count, size in exclusions
        if count
    ]
    return rows + [{"Step": f"Left out: {reason}", column: count} for reason, count in counts]


def build_characteristics_table(result: EvaluationResult, stays: StayIndex) -> Table:
    splits = build_split_masks(result)
    by_stay = _SplitSummarizer({title: stays.reduce_any(mask) for title, mask in splits.items()}, stays.suppressor)
    by_sample = _SplitSummarizer(splits, stays.sample_suppressor)
    rows: list[Row] = [{"Characteristic": "Cohort", "Group": "stays", **by_stay.count_rows()}]
    if result.has_several_cutoffs:
        rows.append({"Characteristic": "Cohort", "Group": "samples", **by_sample.count_rows()})
    size_row_count = len(rows)
    for name, group, cells in _iter_characteristics(result, stays, by_stay, by_sample):
        rows.append({"Characteristic": name, "Group": group, **cells})
    if all(row.get("All") == HIDDEN for row in rows[size_row_count:]):
        rows = [{column: cell for column, cell in row.items() if column != "All"} for row in rows]
    note = "Stays (%), unless stated. A total is shown only where the value of each split is."
    if result.has_several_cutoffs:
        note += " A fact that changes has the stay's first known value."
    if any("subsample" in reason for reason, *_ in result.sample_flow):
        note += " The training samples are a subsample, which can be enriched in positives."
    return Table("characteristics", "Characteristics by split", rows, note, text_column_count=2, is_grouped=True)


class _SplitSummarizer:
    """The `CohortSummarizer` with a column for each split, and one for all stays if there are several splits."""

    def __init__(self, splits: Groups, suppressor: SmallCellSuppressor) -> None:
        self.splits, self.suppressor = splits, suppressor
        self.columns = {"All": np.ones(len(suppressor.patients), bool), **splits} if len(splits) > 1 else splits

    def count_rows(self) -> dict[str, int]:
        return {title: self.suppressor.count_samples(mask) for title, mask in self.columns.items()}

    def format_counts(self, groups: Groups) -> dict[str, _Cells]:
        """Return a row for each of the disjoint `groups`, with its count and its percentage of their union."""
        is_known = np.any(list(groups.values()), axis=0)
        by_split = {
            title: self.suppressor.suppress_partition([mask & split for mask in groups.values()])
            for title, split in self.splits.items()
        }
        totals = {title: self.suppressor.count_samples(is_known & split) for title, split in self.columns.items()}
        rows = {}
        for index, (group, mask) in enumerate(groups.items()):
            counts = {title: cells[index] for title, cells in by_split.items()}
            is_exact = all(isinstance(count, int) for count in counts.values())
            counts["All"] = self.suppressor.count_samples(mask) if is_exact else HIDDEN
            rows[group] = {title: _format_count(counts[title], total) for title, total in totals.items()}
        return rows

    def format_mean(self, values: np.ndarray) -> _Cells:
        """Return the row of the mean and standard deviation of `values`, which is NaN where unknown."""
        masks = {title: split & ~np.isnan(values) for title, split in self.columns.items()}
        cells = {
            title: HIDDEN if self.suppressor.is_small(mask) else _format_mean(values[mask])
            for title, mask in masks.items()
        }
        return cells | {"All": HIDDEN} if "All" in cells and HIDDEN in cells.values() else cells


def _iter_characteristics(
    result: EvaluationResult, stays: StayIndex, by_stay: _SplitSummarizer, by_sample: _SplitSummarizer
) -> Iterator[tuple[str, str, _Cells]]:
    for name, column in (dict(result.facts.items()) | dict(result.subgroup_columns.items())).items():
        first_values = stays.select_first_values(column)
        if (values := parse_continuous_values(name, first_values)) is not None:
            yield name, "mean (SD)", by_stay.format_mean(values)
        for group, cells in by_stay.format_counts(group_by_value(name, first_values, stays.suppressor)).items():
            yield name, group, cells
    suffix = " at any cut-off" * result.has_several_cutoffs
    for name, column in result.modality_presence.items():
        groups = group_by_presence(pd.Series(stays.reduce_any(column.to_numpy(bool))))
        yield f"Modality present{suffix}", name, by_stay.format_counts(groups)["present"]
    if result.has_several_cutoffs and result.calibration.thresholds:
        any_targets = pd.DataFrame(result.targets).groupby(stays.codes).max().to_numpy()
        for name, cells in result.task.summarize_outcomes(any_targets, by_stay).items():
            yield f"Outcome{suffix}", name, cells
    for name, cells in result.task.summarize_outcomes(result.targets, by_sample).items():
        yield "Outcome" + ", in samples" * result.has_several_cutoffs, name, cells


def _format_count(count: Count, total: int) -> str:
    if isinstance(count, str):
        return count
    return f"{count:,} ({count / total:.0%})" if count else "0"


def _format_mean(values: np.ndarray) -> str:
    if len(values) < 2:
        return UNDEFINED
    std = values.std(ddof=1)
    decimals = 1 if std >= 1 else 3
    return f"{values.mean():,.{decimals}f} ({std:,.{decimals}f})"
