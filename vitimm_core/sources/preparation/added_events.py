"""Adds the tables of `--events` and `--doses` to a dataset whose source has no such option."""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.config.overrides import ensure_list
from vitimm_core.console import print_message
from vitimm_core.data.dataset import MANIFEST_FILE_NAME, PreparedDataset
from vitimm_core.data.reading import ADDED_FILE_OPTIONS, ADDED_VARIABLES_OPTION
from vitimm_core.data.tables import Tables
from vitimm_core.data.writer import write_dataset
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.preparation.raw_data import RawData, hash_frame
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.preparation.supplementary_reading import configure_times, update_manifest
from vitimm_core.sources.readers.files import TableInput, list_parts
from vitimm_core.sources.readers.headers import contains_header
from vitimm_core.sources.readers.workbook import split_sheet_title
from vitimm_core.sources.registry import normalize_option_names, validate_options
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.column_inference import guess_event_columns, guess_id_column
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE, check_column_mapping
from vitimm_core.sources.tables.events import read_events
from vitimm_core.sources.tables.loading import read_event_tables
from vitimm_core.sources.tables.options import TableOptions
from vitimm_core.sources.tables.table_files import TableFiles, get_relative_name, locate_table
from vitimm_core.sources.tables.user_table import UserTable, collect_questions
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_file_metadata, hash_values, is_file
from vitimm_core.storage.parquet import read_parquet
from vitimm_core.storage.source_hash import hash_stage_source

_EVENT_FIELDS = {"id", "block_starts", "block_size", "event_count", "mappings", "mapping_hash"}
"""The fields of a manifest that describe its event files."""


def inherit_event_files(spec: DataSpec) -> DataSpec:
    """Return `spec` with the `--events` and `--doses` of its run, if it has none and its raw directory has them."""
    run_options = spec.context.run_ingest_options.options if spec.context.run_ingest_options else {}
    if (directory := spec.directory) is None or spec.has_event_files or is_file(directory / MANIFEST_FILE_NAME):
        return spec
    names = {
        option: [name for name in ensure_list(run_options.get(key, [])) if name and locate_table(Path(name), directory)]
        for option, key in ADDED_FILE_OPTIONS.items()
    }
    if flags := " ".join(f"--{option} {quote(name)}" for option in names for name in names[option]):
        print_message(f"The data has the run's tables of events, so this applies: {flags}")
    return replace(spec, options=spec.options | {option: values for option, values in names.items() if values})


def add_events(
    dataset: PreparedDataset, spec: DataSpec, raw_data: RawData | None, output_directory: Path | None
) -> PreparedDataset:
    """Return `dataset` with the tables of `--events` and `--doses`, unless the source of `raw_data` has read them.

    The merged event files are written to the cache or, for `vitimm prepare`, to `output_directory`.
    """
    source_fields = type(raw_data.request.options).model_fields if raw_data else {}
    inputs = {
        option: [_locate_input(value, option, spec) for value in _list_values(spec.options.get(option))]
        for option in ADDED_FILE_OPTIONS
        if option not in source_fields
    }
    if not any(inputs.values()):
        return dataset
    if output_directory is None:
        key = _hash_inputs(dataset, spec, inputs)
        directory = get_or_build_entry(
            "datasets", key, lambda entry: _write_merged_dataset(dataset, spec, inputs, entry)
        )
        merged = PreparedDataset.open(directory)
    else:
        (directory := output_directory / "merged").mkdir()
        _write_merged_dataset(dataset, spec, inputs, directory)
        merged = replace(PreparedDataset.open(directory), directory=output_directory)
        shutil.rmtree(output_directory / "events", ignore_errors=True)
        (directory / "events").rename(output_directory / "events")
        shutil.rmtree(directory)
    manifest = merged.manifest.model_copy(update={"format": dataset.manifest.format})
    return replace(dataset, directory=merged.directory, stays=merged.stays, manifest=manifest)


def _list_values(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _locate_input(value: Any, option: str, spec: DataSpec) -> TableInput:
    """Return a DataFrame as it is, and a file as found in the working directory or else in the data directory."""
    if isinstance(value, pd.DataFrame) and option == "events":
        return value
    if not isinstance(value, str | Path):
        raise UserError(f"--{option} takes the path of a table, not a {type(value).__name__}.")
    if path := locate_table(Path(value), Path.cwd(), *filter(None, [spec.directory])):
        return path
    raise UserError(
        f"The table {value} of --{option} is in neither the working directory nor the data's. Check the path."
    )


def _hash_inputs(dataset: PreparedDataset, spec: DataSpec, inputs: dict[str, list[TableInput]]) -> str:
    def hash_table(table: TableInput) -> object:
        if isinstance(table, pd.DataFrame):
            return hash_frame(table)
        return str(table), hash_file_metadata(list_parts(table) if table.is_dir() else [split_sheet_title(table)[0]])

    run_options = spec.context.run_ingest_options
    return hash_values(
        hash_stage_source(__name__),
        dataset.manifest.model_dump_json(),
        {option: list(map(hash_table, tables)) for option, tables in inputs.items()},
        (spec.columns, sorted(spec.answers.ignore), spec.answers.time_unit, float(spec.hours), str(spec.directory)),
        (_validate_table_options(spec).model_dump(), run_options and run_options.timed_variables),
        spec.has_labels_or_studies,
    )


def _validate_table_options(spec: DataSpec) -> TableOptions:
    options = normalize_option_names(spec.options)
    values = {name: value for name, value in options.items() if name in TableOptions.model_fields}
    return validate_options(TableOptions, values, "--events")


def _write_merged_dataset(
    dataset: PreparedDataset, spec: DataSpec, inputs: dict[str, list[TableInput]], directory: Path
) -> None:
    """Write the stays, the manifest and all events of `dataset` with the tables `inputs` to the empty `directory`."""
    tables, stays, variables = _read_tables(dataset, spec, inputs), dataset.stays.copy(), set[str]()
    labels = dataset.labels.set_index("stay_id").reindex(stays["stay_id"]).reset_index(drop=True)
    stay_headers = {*dataset.fact_names, *labels.columns}
    # Skip empty tables, which an export of a few stays may have.
    filled_tables = [table for table in tables if table.row_count or not spec.context.run_ingest_options]

    def iter_events() -> Iterator[pd.DataFrame | pa.Table]:
        for table in filled_tables:
            with collect_questions([table]):
                for events in read_events(table, stays, labels, stay_headers, spec.hours):
                    variables.update(events["variable"].unique())
                    yield events
        yield from _iter_stored_events(dataset)

    write_dataset(Tables(stays, iter_events()), dataset.manifest.source, directory)
    written, manifest = PreparedDataset.open(directory).manifest, dataset.manifest
    variables -= {mapping.variable for mapping in manifest.mappings}
    dataset = replace(dataset, stays=stays)
    for table in tables:
        dataset = update_manifest(dataset, table)
    old_options = manifest.ingest_options
    options = {
        key: [
            *ensure_list(old_options.options.get(key, [])),
            *(_get_file_name(table, spec) for table in inputs[option]),
        ]
        for option, key in ADDED_FILE_OPTIONS.items()
        if inputs.get(option)
    }
    options[ADDED_VARIABLES_OPTION] = sorted(
        {*ensure_list(old_options.options.get(ADDED_VARIABLES_OPTION, [])), *variables}
    )
    timed_keys = [key for table in tables for key, is_timed in table.has_times_by_key.items() if is_timed]
    withheld_variables = dict(manifest.withheld_variables)
    for table in tables:
        withheld_variables |= table.withheld_variables
    update = {"options": old_options.options | options}
    dataset.replace_manifest(
        **{name: getattr(written, name) for name in _EVENT_FIELDS},
        timed=True,
        dropped=dict(Counter(dataset.manifest.dropped) + Counter(written.dropped)),
        has_end_times=manifest.has_end_times or written.has_end_times,
        has_result_times=manifest.has_result_times or written.has_result_times,
        withheld_variables=withheld_variables,
        ingest_options=old_options.model_copy(
            update=update | {"timed_variables": list(dict.fromkeys([*old_options.timed_variables, *timed_keys]))}
        ),
    ).manifest.save(directory)
    dataset.stays.to_parquet(directory / "stays.parquet", index=False)


def _read_tables(dataset: PreparedDataset, spec: DataSpec, inputs: dict[str, list[TableInput]]) -> list[UserTable]:
    """Return the tables `inputs`, with a role for each required column."""
    all_inputs = [table for tables in inputs.values() for table in tables]
    paths = [table for table in all_inputs if isinstance(table, Path)]
    dose_paths = [table for table in inputs.get("doses", ()) if isinstance(table, Path)]
    frames = [table for table in all_inputs if isinstance(table, pd.DataFrame)]
    files = TableFiles(None, None, [*dict.fromkeys(paths), *frames], dose_paths, paths)
    request = Request(Path.cwd(), spec.hours, spec.columns, None, _validate_table_options(spec), spec.answers.ignore)
    tables = read_event_tables(files, request)
    _check_columns(spec, tables)
    for table in (table for table in tables if table.row_count):
        with collect_questions([table]):
            if not table.find_id_header():
                guess_id_column(table, dataset.stays["stay_id"])
            guess_event_columns(table)
            configure_times(table, spec, dataset)
    return tables


def _check_columns(spec: DataSpec, tables: list[UserTable]) -> None:
    """Raise `UserError` for a header of `--column` that no table has. A mistyped `known` would leak late results."""
    check_column_mapping([name for name in spec.columns if "." in name], [table.mapping.alias for table in tables])
    other_roles = {*ROLES_BY_TABLE["studies"], *ROLES_BY_TABLE["labels"]} if spec.has_labels_or_studies else set()
    headers = {header for table in tables for header in table.source_headers}
    for name, header in spec.columns.items():
        is_own = name.startswith("events.") or (name in ROLES_BY_TABLE["events"] and name not in other_roles)
        if is_own and not name.endswith("_id") and not contains_header(headers, header):
            raise make_unknown_name_error("column", header, headers, f"Correct --column {name}.")


def _iter_stored_events(dataset: PreparedDataset) -> Iterator[pa.Table]:
    """Yield the events of `dataset` as its source gave them."""
    stay_ids = pa.array(dataset.stays["stay_id"].to_numpy(object), pa.string())
    for events in map(read_parquet, dataset.list_block_paths()):
        if "part" in events.column_names:  # the second row of a result such as 120/80 is added again
            events = events.filter(pc.not_equal(events["part"], 2))
        yield events.append_column("stay_id", pa.DictionaryArray.from_arrays(np.asarray(events["stay"]), stay_ids))


def _get_file_name(table: TableInput, spec: DataSpec) -> str:
    """Return the table's path relative to the data directory, or an empty string if it is not there."""
    return (isinstance(table, Path) and spec.directory and get_relative_name(table, spec.directory)) or ""
