"""The `tables` source: a user's own stays, events and studies, as files or DataFrames."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from vitimm_core.data.tables import Tables
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.readers.files import list_parts
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.readers.time_units import TimeUnits
from vitimm_core.sources.readers.timestamps import infer_date_order
from vitimm_core.sources.readers.workbook import split_sheet_title
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.column_inference import guess_required_columns
from vitimm_core.sources.tables.events import read_events
from vitimm_core.sources.tables.loading import UserTables, read_request_table, read_user_tables
from vitimm_core.sources.tables.options import DirectoryOptions, TableOptions
from vitimm_core.sources.tables.run_answers import inherit_answers as inherit_answers
from vitimm_core.sources.tables.run_answers import record_answers as record_answers
from vitimm_core.sources.tables.stays import find_default_task, read_labels, read_stays
from vitimm_core.sources.tables.studies import has_study_times, list_study_files, read_studies
from vitimm_core.sources.tables.table_files import TABLE_NAMES, TableFiles, find_table_files, has_stays_file
from vitimm_core.sources.tables.table_files import list_unread_files as list_unread_files
from vitimm_core.sources.tables.time_normalization import register_time_columns
from vitimm_core.sources.tables.unread_columns import add_unread_column_questions
from vitimm_core.sources.tables.user_table import collect_questions, list_questions

Options = DirectoryOptions
VALIDATES_COLUMNS = True


def recognise(path: Path) -> bool:
    return has_stays_file(path)


def files(request: Request) -> list[Path]:
    table_files = find_table_files(request)
    parts = (part for path in table_files.list_paths() if path.is_dir() for part in list_parts(path))
    paths = (split_sheet_title(path)[0] for path in table_files.list_paths())
    return [*paths, *parts, *_list_study_files(table_files, request)]


def read(request: Request) -> Tables:
    return _convert_tables(find_table_files(request), request)


class FrameSource:
    """Implements the interface of a source module, but reads DataFrames instead of `request.path`."""

    Options = TableOptions
    VALIDATES_COLUMNS = True
    record_answers = staticmethod(record_answers)

    def __init__(self, frames: Mapping[str, pd.DataFrame]) -> None:
        """`frames` maps names of `TABLE_NAMES` to DataFrames, or to None for a table that is absent."""
        self.frames = {normalize_header(str(name)): frame for name, frame in frames.items() if frame is not None}
        for name, frame in self.frames.items():
            if name not in TABLE_NAMES:
                raise make_unknown_name_error("table", name, TABLE_NAMES, "Put outcomes in the stays, or in labels=.")
            if not isinstance(frame, pd.DataFrame):
                raise UserError(f"data['{name}'] is a {type(frame).__name__}. Pass a pandas DataFrame.")
        if "stays" not in self.frames:
            raise UserError("The data has no 'stays'. Add a frame with one row for each stay and a stay_id.")
        events = [self.frames["events"]] if "events" in self.frames else []
        self.table_files = TableFiles(self.frames["stays"], self.frames.get("studies"), events)

    def files(self, request: Request) -> list[Path]:
        return _list_study_files(self.table_files, request)

    def read(self, request: Request) -> Tables:
        return _convert_tables(self.table_files, request)


def _list_study_files(table_files: TableFiles, request: Request) -> list[Path]:
    if table_files.studies is None:
        return []
    return list_study_files(read_request_table(table_files.studies, "studies", request))


def _convert_tables(table_files: TableFiles, request: Request) -> Tables:
    """Read the tables of `table_files`. `dropped`, `columns` and `questions` are set once `events` is exhausted."""
    tables = read_user_tables(table_files, request)
    stays_table, time_units = tables.stays, TimeUnits(request.time_unit, request.hours)
    with collect_questions(tables.list_tables()):
        guess_required_columns(tables)
        for table in tables.list_tables():
            table.time_units, table.timed_variables = time_units, request.timed_variables
            register_time_columns(table)
        stays = read_stays(stays_table, tables.list_tables()[1:])
        is_timed = bool(tables.events) or any(map(stays_table.find_nonempty_header, ("end", "outcome_time")))
        labels = read_labels(stays_table, stays_table.list_unmapped_headers())
        result = Tables(stays, labels=labels.assign(stay_id=stays["stay_id"]), timed=is_timed)
        if tables.studies is not None:
            is_timed |= normalize_header(stays_table.find_nonempty_header("start") or "") == "start"
            result.studies, result.roots = read_studies(tables.studies, stays, request.hours, is_timed)
            result.timed |= has_study_times(tables.studies)
        if result.timed:
            add_unread_column_questions(stays_table, stays_table.list_unmapped_headers())
    ambiguous_headers = {question.header for question in stays_table.questions}
    result.tasks = find_default_task(labels.drop(columns=ambiguous_headers & set(labels)))
    result.events = _iter_events(tables, result, labels, request.hours)
    return result


def _iter_events(tables: UserTables, result: Tables, labels: pd.DataFrame, hours: float) -> Iterator[pd.DataFrame]:
    """Yield the events, and then fill the fields of `result` that depend on them."""
    stay_headers = {*tables.stays.frame.columns, *tables.stays.ignored_headers}
    # Skip empty event tables, which an export of a few stays may have, unless all are empty.
    event_tables = [table for table in tables.events if table.row_count] or tables.events
    with collect_questions(tables.list_tables()):
        for table in event_tables:
            yield from read_events(table, result.stays, labels, stay_headers, hours)
    for table in tables.list_tables():
        result.dropped.update(table.dropped)
        for column in table.list_column_roles():
            column.alias = table.mapping.alias
            if column.role in ("start", "time"):
                column.date_order = infer_date_order(table, column.header)
            result.columns.append(column)
        result.withheld_variables |= table.withheld_variables
        for key, is_timed in table.has_times_by_key.items():
            (result.timed_variables if is_timed else result.untimed_variables).append(key)
    result.has_result_times = any(
        table.find_nonempty_header("known") or table.has_per_variable_column("known") for table in tables.events
    )
    result.questions = list_questions(tables.list_tables())
