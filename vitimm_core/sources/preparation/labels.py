"""Applies `--labels` to a dataset of any source: a label for each stay or, with a `time` column, for each row."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import UNREAD
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.preparation.supplementary_reading import (
    configure_times,
    find_id_column,
    match_rows_to_stays,
    read_supplementary_table,
    update_manifest,
)
from vitimm_core.sources.preparation.timed_labels import (
    add_timed_labels,
    find_timed_id_column,
    remove_utc_zone,
    rename_meds_values,
)
from vitimm_core.sources.readers.files import TableInput
from vitimm_core.sources.readers.headers import contains_header, has_name, normalize_header
from vitimm_core.sources.tables.column_mapping import ColumnMapping
from vitimm_core.sources.tables.header_patterns import PATIENT_ID_PATTERNS, STAY_START_PATTERNS
from vitimm_core.sources.tables.stays import find_default_task, parse_discharge_hours, read_labels
from vitimm_core.sources.tables.unread_columns import add_unread_column_questions
from vitimm_core.sources.tables.user_table import UserTable, collect_questions

_RESERVED_HEADERS = ("stayid", "split", "start")


def read_label_table(table_input: TableInput, spec: DataSpec) -> UserTable:
    """Read the table of `--labels`. It has the role `time` if its rows are samples."""
    table = read_supplementary_table(
        table_input, ColumnMapping("labels", spec.columns, spec.answers.ignore), spec.options
    )
    context = spec.context
    label_names = context.config.task.labels or (context.run_task.columns if context.run_task else [])
    if (header := table.find_header("time")) and contains_header(label_names, header):
        table.guessed_headers["label"] = header  # a duration to predict, such as `hours`
    elif header := next((name for name in table.frame if has_name(name, ["predictiontime"])), None):
        if table.find_header("time") not in spec.columns.values():
            table.guessed_headers["time"] = header
        rename_meds_values(table)
    return table


def add_labels(dataset: PreparedDataset, table_input: TableInput, spec: DataSpec) -> PreparedDataset:
    """Add the label columns of `table_input`. One with the name of an existing column replaces it for every stay."""
    table = read_label_table(table_input, spec)
    configure_times(table, spec, dataset)
    if dataset.manifest.source == "meds":
        remove_utc_zone(table)
    is_timed = table.find_header("time") is not None
    id_header, id_role = (find_timed_id_column if is_timed else find_id_column)(table, dataset)
    table.guessed_headers[id_role] = id_header
    patient_headers = [header for header in table.list_unmapped_headers() if has_name(header, PATIENT_ID_PATTERNS)]
    if id_role == "stay_id" and patient_headers and not table.find_header("subject_id"):
        table.guessed_headers["subject_id"] = patient_headers[0]
    # A column named like a fact would shadow it, and so become a model input without --fact.
    reserved_keys = {normalize_header(name) for name in (*_RESERVED_HEADERS, *dataset.fact_names)}
    for header in table.list_unmapped_headers():
        is_key = is_timed and header == "hours"
        if is_key or normalize_header(header) in reserved_keys or has_name(header, STAY_START_PATTERNS):
            table.role_overrides[header] = UNREAD, "is not a label"
            table.dropped[f"values of the labels' column '{header}', which is not a label"] += len(table.frame)
    headers = table.list_unmapped_headers()
    if not headers and not any(map(table.find_nonempty_header, ("time", "end", "outcome_time"))):
        raise UserError(f"{table.name} has only ids, or facts that the data already has. Add a column of labels.")
    new_labels, dataset = read_labels(table, headers), _drop_label_columns(dataset, headers)
    with collect_questions([table]):
        if dataset.manifest.timed:
            add_unread_column_questions(table, headers)
        if not is_timed:
            _suggest_prediction_times(table, id_header)
        dataset = (add_timed_labels if is_timed else _add_stay_labels)(dataset, table, id_header, id_role, new_labels)
    queried_headers = [question.header for question in table.questions if question.header]
    new_tasks = find_default_task(new_labels.drop(columns=queried_headers), is_label_file=True)
    return update_manifest(
        dataset,
        table,
        tasks=new_tasks | {name: task for name, task in dataset.manifest.tasks.items() if name not in new_tasks},
        has_default_task=bool(new_tasks) or (not headers and dataset.manifest.has_default_task),
        has_end_times=bool(dataset.stays["end_hours"].notna().any()) or dataset.manifest.has_end_times,
    )


def _drop_label_columns(dataset: PreparedDataset, headers: list[str]) -> PreparedDataset:
    names = [name for name in dataset.label_names if name.casefold() in map(str.casefold, headers)]
    return dataset.drop_labels(names)


def _suggest_prediction_times(table: UserTable, id_header: str) -> None:
    """Add the role `time` to the answers about an unread column of times: first if ids repeat, and otherwise last."""
    for question in table.questions:
        index = 0 if table.frame[id_header].duplicated().any() else len(question.answers)
        question.answers.insert(index, table.format_mapping("time", question.header))


def _add_stay_labels(
    dataset: PreparedDataset, table: UserTable, id_header: str, id_role: str, new_labels: pd.DataFrame
) -> PreparedDataset:
    rows = match_rows_to_stays(table, dataset, id_header, id_role, new_labels)
    old_labels = dataset.labels.set_index("stay_id").reindex(dataset.stays["stay_id"]).reset_index()
    labels = pd.concat([old_labels, new_labels.reindex(rows).reset_index(drop=True)], axis=1)
    stays, stay_rows = dataset.stays.copy(), np.flatnonzero(rows >= 0)
    for role, column in (("end", "end_hours"), ("outcome_time", "outcome_hours")):
        hours = np.full(len(stays), np.nan)
        hours[stay_rows] = parse_discharge_hours(table, role, stays["start"], rows[stay_rows], stay_rows)
        stays[column] = np.fmin(stays[column], hours)
    return replace(dataset, stays=stays, labels=labels)
