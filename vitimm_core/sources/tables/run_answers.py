"""Records the answers with which a user's tables were read, and reuses them for later exports."""

from dataclasses import replace
from pathlib import Path
from shlex import quote

from vitimm_core.config.overrides import ensure_list
from vitimm_core.console import print_message
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import IGNORED, LABEL_CANDIDATE, ColumnRole, IngestOptions
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.headers import normalize_header
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.loading import read_user_tables
from vitimm_core.sources.tables.options import FILE_OPTIONS, DirectoryOptions, map_file_names
from vitimm_core.sources.tables.table_files import find_table_files


def record_answers(dataset: PreparedDataset, request: Request) -> PreparedDataset:
    """Return `dataset` with the column mappings and options of `request`, and its headers, in its manifest.

    The headers of label candidates and ignored columns are not stored, because new data may lack those columns.
    """
    read_columns = [column for column in dataset.manifest.columns if column.role not in (LABEL_CANDIDATE, IGNORED)]
    headers = {_format_header(column) for column in read_columns if column.table in ("stays", "events")}
    columns = {role: header for role, header in request.columns.items() if not role.startswith(("labels.", "splits."))}
    options = request.options.model_dump(exclude_defaults=True)
    # An absolute path would make a run read its training data instead of the new directory's table.
    options = map_file_names(options, lambda name: Path(name).name if Path(name).is_absolute() else name)
    if len(date_orders := {column.date_order for column in dataset.manifest.columns} - {""}) == 1:
        options = {"date_order": date_orders.pop()} | options
    update = {"columns": columns, "options": options, "headers": sorted(headers)}
    return dataset.replace_manifest(ingest_options=dataset.manifest.ingest_options.model_copy(update=update))


def inherit_answers(request: Request, run_ingest_options: IngestOptions) -> Request:
    """Return `request` with the run's answers as defaults, if the data has the headers of the run's training data.

    Matching canonical headers do not show that two exports have the same origin. So a run that needed no `--column`
    passes on only its file names.
    """
    if not run_ingest_options.columns:
        file_options = {name: value for name, value in run_ingest_options.options.items() if name in FILE_OPTIONS}
        if not file_options:
            return request
        run_ingest_options = run_ingest_options.model_copy(update={"options": file_options, "time_unit": []})
    user_options = request.options.model_dump(exclude_unset=True)
    # UTF-8 text also decodes as cp1252, so the run's encoding is tried second.
    utf8_options = {name: value for name, value in run_ingest_options.options.items() if name != "encoding"}
    for options in (
        [utf8_options, run_ingest_options.options] if "encoding" in run_ingest_options.options else [utf8_options]
    ):
        merged_request = replace(
            request,
            columns=run_ingest_options.columns | request.columns,
            options=DirectoryOptions.model_validate(options | user_options),
            time_unit=request.time_unit or tuple(run_ingest_options.time_unit),
        )
        if _has_headers(merged_request, run_ingest_options.headers):
            if flags := " ".join(flag for flag in _list_flags(merged_request) if flag not in _list_flags(request)):
                print_message(f"The headers are those of the run's training data, so its answers apply: {flags}")
            return merged_request
    return request


def _list_flags(request: Request) -> list[str]:
    answers = request.options.model_dump(exclude_defaults=True) | {
        "column": [f"{role}={header}" for role, header in request.columns.items()],
        "time_unit": request.time_unit,
    }
    return [
        f"--{name.replace('_', '-')} {quote(value)}"
        for name, values in answers.items()
        for value in ensure_list(values)
    ]


def _has_headers(request: Request, expected_headers: list[str]) -> bool:
    try:
        tables = read_user_tables(find_table_files(request), request)
    except UserError:
        return False
    headers = {_format_header(column) for table in tables.list_tables() for column in table.list_column_roles()}
    return not tables.stays.questions and headers.issuperset(expected_headers)


def _format_header(column: ColumnRole) -> str:
    return f"{column.table}.{normalize_header(column.header)}"
