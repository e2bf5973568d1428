"""The studies, reports and study fields that each sample sees."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.cutoff.pairs import pair_with_records
from vitimm_core.data.cutoff.rule import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import FactSchema
from vitimm_core.data.tables import FIELD_PREFIX, STUDY_COLUMNS
from vitimm_core.stay import Facts, Study


@dataclass
class StudySelector:
    """Applies `cutoff` to the studies of `dataset`. Its methods take each sample's stay row and cut-off hour."""

    dataset: PreparedDataset
    cutoff: Cutoff

    def __post_init__(self) -> None:
        rows = pd.Index(self.dataset.stays["stay_id"]).get_indexer(self.dataset.studies["stay_id"])
        self._order = np.argsort(rows, kind="stable")
        self.study_rows = rows[self._order]
        """The stay row of each study, in ascending order."""

    def select_studies(self, rows: np.ndarray, sample_hours: np.ndarray) -> dict[int, list[Study]]:
        """Return the visible studies in time order, by index into `rows`."""
        if not len(self.study_rows):
            return {}
        table, studies = self.filter_table(rows, sample_hours, Counter()), dict[int, list[Study]]()
        for row, fields in zip(table.itertuples(), self._parse_fields(table), strict=True):
            view = None if pd.isna(row.view) else row.view
            study = Study(row.kind, self.dataset.get_study_path(row.root, row.path), row.hours, row.text, view, fields)
            studies.setdefault(row.Index, []).append(study)
        return studies

    def filter_table(self, rows: np.ndarray, sample_hours: np.ndarray, audit_counts: Counter[str]) -> pd.DataFrame:
        """Return the visible rows of `dataset.studies`, in time order, with no report or field that is not yet known.

        The result's index refers to `rows`. The fields are those of `list_study_field_columns` that the dataset has,
        under the run's names. The counts of visible and withheld records are added to `audit_counts`.
        """
        dataset, cutoff = self.dataset, self.cutoff
        samples, indices = pair_with_records(rows, self.study_rows)
        table, cutoff_hours = dataset.studies.iloc[self._order[indices]].set_axis(samples), sample_hours[samples]
        hours, known_hours = table["hours"].to_numpy(), table["known_hours"].to_numpy()
        is_visible = cutoff.compute_visibility_mask(hours, known_hours, cutoff_hours)
        keep_mask = is_visible & (cutoff.compute_lookback_mask(hours, cutoff_hours) | (known_hours == -np.inf))
        if not cutoff.is_sliding and (roots := dataset.manifest.lookback_only_roots):
            keep_mask &= (hours >= 0) | ~table["root"].isin(roots).to_numpy(bool)
        table, cutoff_hours = table[keep_mask], cutoff_hours[keep_mask]
        report_hours = table["text_known_hours"].to_numpy()
        report_hours = np.where(np.isnan(report_hours), hours[keep_mask] + cutoff.report_delay, report_hours)
        is_report_visible = (report_hours <= cutoff_hours) | (not dataset.manifest.timed)

        audit_counts["Studies seen"] += len(table)
        audit_counts["Studies withheld"] += int((~is_visible).sum())
        withheld_report_count = int((table["text"][~is_report_visible] != "").sum())
        audit_counts["Reports withheld from studies that were seen"] += withheld_report_count

        fields = {}
        for name, column in list_study_field_columns(dataset, cutoff).items():
            if column is not None:
                cells = table[FIELD_PREFIX + column]
                fields[FIELD_PREFIX + name] = cells.where(is_report_visible)
                audit_counts["Fields withheld from studies that were seen"] += int(cells[~is_report_visible].count())
        table = table.filter(STUDY_COLUMNS).assign(text=table["text"].where(is_report_visible, ""), **fields)
        # The visible fields order simultaneous studies that have no file, so that the order of rows has no effect.
        return table.sort_values(["hours", "path", *fields])

    @cached_property
    def _field_schemas(self) -> dict[str, FactSchema]:
        """Before a schema is fitted, as for `--require`, the types are inferred from the visible cells of all stays."""
        if self.cutoff.schema:
            return self.cutoff.schema.study_fields
        return fit_study_fields(self.dataset, np.arange(len(self.dataset.stays)), self.cutoff)

    def _parse_fields(self, table: pd.DataFrame) -> list[Facts]:
        """Return `Study.fields` for each row of `table`, which is from `filter_table`."""
        fields: list[Facts] = [{} for _ in range(len(table))]
        for name, cells in _get_field_cells(table.reset_index(drop=True)).items():
            for index, cell in cells.items():
                if (value := self._field_schemas[name].parse_cell(cell)) is not None:
                    fields[index][name] = value
        return fields


def list_study_field_columns(dataset: PreparedDataset, cutoff: Cutoff) -> dict[str, str | None]:
    """Return, for each field that plugins receive, its name in `dataset`, or None if `dataset` lacks it.

    Those are the fields of `cutoff.schema` or, without one, of `dataset`, except `cutoff.excluded_variables`.
    """
    schema, excluded_keys = cutoff.get_schema(dataset), set(map(normalize_name, cutoff.excluded_variables))
    return {
        name: schema.find_fact_column(name, dataset.study_field_names)
        for name in (schema.study_fields if cutoff.schema else dataset.study_field_names)
        if normalize_name(name) not in excluded_keys
    }


def read_study_field_cells(
    dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff, sample_hours: np.ndarray | None = None
) -> dict[str, pd.Series]:
    """Return each field's visible, non-blank strings for the stays at `rows`, indexed by row and sorted by time.

    Without `sample_hours`, a sliding `cutoff` shows those of the whole stay.
    """
    if not dataset.study_field_names:
        return {}
    cutoff = cutoff.cover_all_samples() if sample_hours is None else cutoff
    table = StudySelector(dataset, cutoff).filter_table(rows, cutoff.resolve_hours(rows, sample_hours), Counter())
    return _get_field_cells(table.set_axis(rows[table.index]))


def fit_study_fields(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> dict[str, FactSchema]:
    """Infer each study field's type from its visible cells in the stays at `rows`."""
    cells_by_name = read_study_field_cells(dataset, rows, cutoff)
    return {name: FactSchema.fit_study_field(cells) for name, cells in cells_by_name.items()}


def count_unreadable_study_fields(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> Counter[str]:
    """Return, for each field of `cutoff.schema`, the number of visible cells at `rows` that are not of its type."""
    return Counter(
        name
        for name, cells in (read_study_field_cells(dataset, rows, cutoff) if cutoff.schema else {}).items()
        for cell in cells
        if cutoff.get_schema(dataset).study_fields[name].parse_cell(cell) is None
    )


def _get_field_cells(table: pd.DataFrame) -> dict[str, pd.Series]:
    columns = table.columns.difference(STUDY_COLUMNS, sort=False)
    return {name.removeprefix(FIELD_PREFIX): table[name].dropna().astype(object) for name in columns}
