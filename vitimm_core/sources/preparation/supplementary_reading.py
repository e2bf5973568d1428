"""Reads a supplementary table, matches its rows to the stays, and records its columns in the manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.readers.files import TableInput
from vitimm_core.sources.readers.headers import has_name, normalize_header
from vitimm_core.sources.readers.ids import find_id_indices, match_ids, parse_ids
from vitimm_core.sources.readers.time_units import UNITS_PER_HOUR, TimeUnits
from vitimm_core.sources.registry import normalize_option_names, validate_options
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE, ColumnMapping, check_column_mapping
from vitimm_core.sources.tables.header_patterns import PATIENT_ID_PATTERNS
from vitimm_core.sources.tables.loading import read_mapped_table
from vitimm_core.sources.tables.options import TableOptions
from vitimm_core.sources.tables.patients import add_repeated_id_questions, gather_patient_ids
from vitimm_core.sources.tables.time_normalization import register_time_columns
from vitimm_core.sources.tables.user_table import UserTable, list_questions


def read_supplementary_table(table_input: TableInput, mapping: ColumnMapping, options: Mapping[str, Any]) -> UserTable:
    """Read `table_input`. Unknown options and unqualified roles are skipped, because they may be the source's."""
    check_column_mapping(name for name in mapping.columns if name.partition(".")[0] in ROLES_BY_TABLE)
    options = normalize_option_names(options)
    values = {name: value for name, value in options.items() if name in TableOptions.model_fields}
    return read_mapped_table(table_input, mapping, validate_options(TableOptions, values, f"--{mapping.table_type}"))


def read_timed_table(table_input: TableInput, table_type: str, spec: DataSpec, dataset: PreparedDataset) -> UserTable:
    """Read a table of `table_type` with the flags of `spec`, and call `configure_times`."""
    mapping = ColumnMapping(table_type, spec.columns, spec.answers.ignore, study_fields=spec.study_fields)
    mapping = replace(mapping, is_legacy=spec.context.config.data.legacy_timelines)
    table = read_supplementary_table(table_input, mapping, spec.options)
    configure_times(table, spec, dataset)
    return table


def configure_times(table: UserTable, spec: DataSpec, dataset: PreparedDataset) -> None:
    """Normalize the time columns of `table`. Plain numbers take the unit of `spec` or, failing that, of `dataset`."""
    if spec.context.run_ingest_options:
        table.timed_variables = spec.context.run_ingest_options.timed_variables
    has_numeric_times = any(column.note in UNITS_PER_HOUR for column in dataset.manifest.columns)
    time_unit = spec.answers.time_unit or dataset.manifest.ingest_options.time_unit
    table.time_units = TimeUnits(time_unit, spec.hours, has_numeric_times)
    register_time_columns(table)


def find_id_column(table: UserTable, dataset: PreparedDataset) -> tuple[str, str]:
    """Return the header of the id column of `table`, and its role: "stay_id" or "subject_id"."""
    if table.frame.empty:
        raise UserError(f"{table.name} has no rows. It needs a header, and a row for each stay.")
    if header := table.find_header("stay_id"):
        return header, "stay_id"
    first_header, patient_ids = table.frame.columns[0], dataset.stays["subject_id"]
    # An id column before the patient's, such as icustay_id, holds stay ids.
    header = table.find_header("subject_id")
    if header and (first_header == header or not normalize_header(first_header).endswith("id")):
        return header, "subject_id"
    if has_name(first_header, PATIENT_ID_PATTERNS):
        distinct_ids = pd.Index(patient_ids[patient_ids != dataset.stays["stay_id"]].unique())
        if (find_id_indices(parse_ids(table, first_header), distinct_ids) >= 0).any():
            raise UserError(
                f"{table.name} starts with '{first_header}', which may hold patient ids or stay ids. Use "
                f"--column {table.mapping.table_type}.subject_id={first_header}, or the same with stay_id."
            )
    return first_header, "stay_id"


def match_rows_to_stays(
    table: UserTable, dataset: PreparedDataset, id_header: str, id_role: str, values: pd.DataFrame
) -> np.ndarray:
    """Return, for each stay, the index of its row in `table`, or -1. A repeated id must have the same `values`."""
    codes, unique_ids = pd.factorize(dataset.stays[id_role])
    id_indices = match_ids(table, id_header, pd.Index(unique_ids), table.type)
    is_repeated = pd.Series(id_indices).duplicated() & (id_indices >= 0)
    is_duplicate = values.set_index(id_indices).reset_index(names="stay_id").duplicated()
    table.raise_for_rows(id_header, is_repeated & ~is_duplicate, "is listed twice with different values. Keep one.")
    rows = np.full(len(unique_ids), -1)
    rows[id_indices[id_indices >= 0]] = np.flatnonzero(id_indices >= 0)
    return rows[codes]


def update_manifest(dataset: PreparedDataset, table: UserTable, **changes: Any) -> PreparedDataset:
    """Add the column roles, questions and dropped counts of `table`, and `changes`, to the manifest.

    If the dataset has no patient ids, it takes those of `table`.
    """
    manifest, stay_ids, patient_ids = dataset.manifest, dataset.stays["stay_id"], dataset.stays["subject_id"]
    if table.find_header("stay_id") and not manifest.has_patient_ids and (patient_ids == stay_ids).all():
        new_patient_ids = gather_patient_ids(stay_ids, [table])
        add_repeated_id_questions(table, stay_ids, new_patient_ids)
        if new_patient_ids is not None:
            dataset = replace(dataset, stays=dataset.stays.assign(subject_id=new_patient_ids))
            changes["has_patient_ids"] = True
    return dataset.replace_manifest(
        dropped=dict(Counter(manifest.dropped) + table.dropped),
        columns=manifest.columns + table.list_column_roles(),
        questions=manifest.questions + list_questions([table]),
        **changes,
    )
