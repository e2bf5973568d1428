"""Reads the tables that `TableFiles` lists. A guessed table type or encoding adds a question to the stays table."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from shlex import quote

import pandas as pd

from vitimm_core.data.reading import STUDY_FIELD, OpenQuestionsError, Question
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.readers.files import InconsistentPartsError, TableInput, list_parts, read_raw_table
from vitimm_core.sources.readers.headers import contains_header, is_ignored
from vitimm_core.sources.readers.text_encoding import EncodingError, guess_encoding
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE, ColumnMapping, check_column_mapping
from vitimm_core.sources.tables.options import TableOptions
from vitimm_core.sources.tables.table_files import TableFiles, get_table_stem, guess_table_files, may_be_dose_table
from vitimm_core.sources.tables.time_normalization import merge_date_columns
from vitimm_core.sources.tables.user_table import UserTable
from vitimm_core.sources.tables.wide import parse_variable_names


@dataclass(frozen=True)
class UserTables:
    stays: UserTable
    events: list[UserTable]
    studies: UserTable | None

    def list_tables(self) -> list[UserTable]:
        """Return every table, with the stays first."""
        return [self.stays, *self.events, *([self.studies] if self.studies else [])]


def read_mapped_table(table_input: TableInput, mapping: ColumnMapping, options: TableOptions) -> UserTable:
    """Read `table_input` without its ignored columns, and check that it has each column that is mapped for it."""
    hint, is_chunked = mapping.build_table_hint(), mapping.table_type == "events"
    raw_table = read_raw_table(table_input, hint, options, is_chunked, mapping.is_legacy)
    headers = filter(None, raw_table.frame.columns)
    ignored = [name for name in headers if is_ignored(mapping.table_type, name, mapping.ignore, mapping.alias)]
    if ignored:
        raw_table.frame = raw_table.frame.drop(columns=ignored)
    raw_fields = [getattr(raw_table, field.name) for field in fields(raw_table) if field.init]
    base_directory = Path.cwd() if isinstance(table_input, pd.DataFrame) else Path(table_input).expanduser().parent
    table = UserTable(*raw_fields, mapping=mapping, ignored_headers=ignored, base_directory=base_directory.resolve())
    table.inherit_results(raw_table)
    merge_date_columns(table)
    for header in mapping.find_field_headers(table.frame.columns).values():
        if header in table.list_unmapped_headers():
            table.role_overrides[header] = STUDY_FIELD, ""
    if mapping.table_type == "studies" and options.study_kind and not table.find_nonempty_header("kind"):
        table.set_kind(options.study_kind, "--study-kind")
    for canonical_name, header in mapping.columns.items():
        is_required = canonical_name.startswith(f"{mapping.prefix}.") and mapping.alias != "events"
        if is_required and not contains_header(table.source_headers, header):
            raise UserError(f"{table.name} has no column '{header}'. Correct --column {canonical_name}={header}.")
    return table


def read_request_table(table_input: TableInput, table_type: str, request: Request, alias: str = "") -> UserTable:
    """Call `read_mapped_table` with the column mapping and options of `request`."""
    mapping = ColumnMapping(table_type, request.columns, request.ignore, alias, request.study_fields, request.is_legacy)
    return read_mapped_table(table_input, mapping, request.options or TableOptions())


def read_user_tables(files: TableFiles, request: Request) -> UserTables:
    """Read every table of `files`. If a file is not UTF-8, retry with a guessed encoding, and add a question."""
    options = request.options or TableOptions()
    try:
        return _read_table_files(files, request)
    except EncodingError as error:
        if options.encoding != "utf-8":
            raise
        encoding = guess_encoding(path := error.args[0])
    cause = f"{path} is not utf-8 text. Save it as CSV UTF-8, or set its encoding."
    question = Question(message=cause, answers=[f"--encoding {encoding}"])
    try:
        tables = _read_table_files(files, replace(request, options=options.model_copy(update={"encoding": encoding})))
    except UserError as error:
        raise OpenQuestionsError([question], error) from error
    tables.stays.questions.insert(0, question)
    return tables


def _read_table_files(files: TableFiles, request: Request) -> UserTables:
    unassigned_tables = {path: read_request_table(path, "events", request) for path in files.unassigned_paths}
    files, questions = guess_table_files(request.path, files, unassigned_tables)
    assert files.stays is not None
    stays = read_request_table(files.stays, "stays", request)
    stays.questions += questions
    studies = None if files.studies is None else read_request_table(files.studies, "studies", request)
    tables = UserTables(stays, read_event_tables(files, request), studies)
    check_column_mapping(request.columns, [table.mapping.alias for table in tables.events])
    _check_mapped_headers(request.columns, tables)
    return tables


def read_event_tables(files: TableFiles, request: Request) -> list[UserTable]:
    """Read each table of `files.events`."""
    tables: list[UserTable] = []
    for table_input in files.events:
        stem = get_table_stem(table_input) if isinstance(table_input, Path) else "events"
        is_in_flags = any(name.startswith(f"{stem}.") for name in (*request.columns, *request.ignore))
        alias = stem if len(files.events) > 1 or (is_in_flags and stem not in ROLES_BY_TABLE) else ""
        if alias in ROLES_BY_TABLE.keys() - {"events"} or alias in [table.mapping.alias for table in tables]:
            raise UserError(f"{table_input} needs a file name that no other table has, for --column. Rename it.")
        try:
            table = read_request_table(table_input, "events", request, alias)
        except InconsistentPartsError:
            # Retry each file of `events/` as its own table. A directory such as `events.parquet/` must be one table.
            if not isinstance(table_input, Path) or table_input.suffix or len(list_parts(table_input)) < 2:
                raise
            other_inputs = [other for other in files.events if other is not table_input]
            return read_event_tables(replace(files, events=[*list_parts(table_input), *other_inputs]), request)
        if isinstance(table_input, Path):
            is_unlisted = len(files.events) > 1 and table_input not in files.listed_paths
            if is_ambiguous := is_unlisted and may_be_dose_table(table):
                name = quote(
                    str(
                        table_input.relative_to(request.path)
                        if table_input.is_relative_to(request.path)
                        else table_input
                    )
                )
                cause = f"{table_input} has drug names. Is each row a dose?"
                table.add_question(cause, f"--doses {name}", f"--events {name}")
            if is_ambiguous or table_input in files.dose_paths:
                table.set_kind("medication", "--doses")
                table.is_dose_table = True
        tables.append(table)
    _restrict_variables_per_table(tables)
    return tables


def _restrict_variables_per_table(tables: list[UserTable]) -> None:
    """Restrict the `--variables` of each of several event tables to the columns that it has."""
    if len(tables) < 2 or not tables[0].options.variables:
        return
    headers = [header for table in tables for header in table.list_unmapped_headers()]
    names = parse_variable_names(tables[0].options.variables, headers, "the events")
    for table in tables:
        table_names = [name for name in names if contains_header(table.list_unmapped_headers(), name)]
        table.options = table.options.model_copy(update={"variables": ",".join(table_names) or None})


def _check_mapped_headers(columns: Mapping[str, str], tables: UserTables) -> None:
    """Raise `UserError` for a header that no table has. A mistyped `--column known=…` would leak late results."""
    for name, header in columns.items():
        prefix = name.rpartition(".")[0]
        if prefix and not (prefix == "events" and len(tables.events) > 1):
            continue  # `read_mapped_table` has checked it.
        searched_tables = tables.events if prefix else tables.list_tables()
        headers = {header for table in searched_tables for header in (*table.frame.columns, *table.ignored_headers)}
        if not contains_header(headers, header):
            advice = f"For the file of --studies or --labels, write studies.{name} or labels.{name}."
            raise make_unknown_name_error("column", header, headers, f"Correct --column {name}." if prefix else advice)
