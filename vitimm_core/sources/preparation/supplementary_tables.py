"""Reads the supplementary tables (`--labels`, `--studies`, `--splits`) for any source, and applies `--root`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any

import pandas as pd

from vitimm_core.console import print_message
from vitimm_core.data.dataset import MANIFEST_FILE_NAME, PreparedDataset
from vitimm_core.data.reading import STUDIES_OPTION
from vitimm_core.data.tables import FIELD_PREFIX
from vitimm_core.data.writer import conform_studies
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.preparation.labels import add_labels
from vitimm_core.sources.preparation.raw_data import RawData
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.preparation.supplementary_reading import (
    find_id_column,
    match_rows_to_stays,
    read_supplementary_table,
    read_timed_table,
    update_manifest,
)
from vitimm_core.sources.readers.categories import parse_splits
from vitimm_core.sources.readers.files import TableInput
from vitimm_core.sources.readers.headers import index_headers, normalize_header
from vitimm_core.sources.registry import normalize_option_names
from vitimm_core.sources.tables.column_inference import guess_study_columns
from vitimm_core.sources.tables.column_mapping import ColumnMapping
from vitimm_core.sources.tables.studies import has_study_times, list_study_files, read_studies
from vitimm_core.sources.tables.table_files import get_relative_name, locate_table
from vitimm_core.sources.tables.user_table import collect_questions
from vitimm_core.storage.files import hash_file_metadata, hash_values, is_file, path_exists

_TIME_ROLES = ("studies.time", "studies.known", "studies.text_known", "labels.outcome_time")


def locate_studies(spec: DataSpec) -> DataSpec:
    """Return `spec` with `--studies` and `--labels` found in the working directory or else in the data directory.

    For a run, `--studies` defaults to the table that it was trained with, if a raw directory has one of that name.
    """
    if (directory := spec.directory) is None:
        return spec
    if isinstance(spec.labels, Path):
        spec = replace(spec, labels=locate_table(spec.labels, Path.cwd(), directory) or spec.labels)
    if isinstance(spec.studies, Path):
        return replace(spec, studies=locate_table(spec.studies, Path.cwd(), directory) or spec.studies)
    run_options = spec.context.run_ingest_options.options if spec.context.run_ingest_options else {}
    name = str(run_options.get(STUDIES_OPTION, ""))
    is_default = spec.studies is None and name and not is_file(directory / MANIFEST_FILE_NAME)
    if not is_default or not (path := locate_table(Path(name), directory)):
        return spec
    print_message(f"The data has the run's table of studies, so this applies: --studies {quote(name)}")
    options = {"study_kind": run_options["study_kind"]} if "study_kind" in run_options else {}
    return replace(spec, studies=path, options=options | normalize_option_names(spec.options))


def apply_supplementary_tables(dataset: PreparedDataset, spec: DataSpec, raw_data: RawData | None) -> PreparedDataset:
    """Return `dataset` with the studies, labels and roots of `spec`. `raw_data` is None if `spec.data` is prepared."""
    if not (raw_data and getattr(raw_data.source.module, "VALIDATES_COLUMNS", False)):
        # Nothing has checked `--column known=HEADER` and the like. Qualifying the role with its table makes a
        # mistyped header an error, where it would otherwise be ignored and could leak later data.
        columns = {name: spec.columns[role] for name in _TIME_ROLES if (role := name.split(".")[1]) in spec.columns}
        spec = replace(spec, columns=columns | spec.columns)
    if spec.studies is not None:
        dataset = _add_studies(dataset, spec.studies, spec)
    if spec.labels is not None and not (raw_data and raw_data.request.labels):
        dataset = add_labels(dataset, spec.labels, spec)
    return _override_roots(dataset, spec.roots)


def _add_studies(dataset: PreparedDataset, table_input: TableInput, spec: DataSpec) -> PreparedDataset:
    """Append the studies of `table_input`. The dataset's id changes with their rows and files."""
    table = read_timed_table(table_input, "studies", spec, dataset)
    name = isinstance(table_input, Path) and spec.directory and get_relative_name(table_input, spec.directory)
    options = {STUDIES_OPTION: name or ""} | table.options.model_dump(include={"study_kind"}, exclude_none=True)
    ingest_options = dataset.manifest.ingest_options
    dataset = dataset.replace_manifest(
        ingest_options=ingest_options.model_copy(update={"options": ingest_options.options | options})
    )
    if table.frame.empty and spec.context.run_ingest_options:  # the few stays of a new export may have no study
        columns = dataset.studies.columns.union([FIELD_PREFIX + name for name in spec.study_fields], sort=False)
        return replace(dataset, studies=conform_studies(dataset.studies.reindex(columns=columns)))
    manifest = dataset.manifest
    is_timed = manifest.timed or dataset.stays["start"].notna().any()
    with collect_questions([table]):
        guess_study_columns(table)
        new_studies, new_roots = read_studies(table, dataset.stays, spec.hours, is_timed, manifest.roots)
    roots = manifest.roots | {name: str(root) for name, root in new_roots.items()}
    new_studies = conform_studies(new_studies)
    studies = pd.concat([dataset.studies, new_studies], ignore_index=True) if len(dataset.studies) else new_studies
    timed_keys = [key for key, is_timed in table.has_times_by_key.items() if is_timed]
    timed_variables = list(dict.fromkeys([*manifest.ingest_options.timed_variables, *timed_keys]))
    file_hash = hash_file_metadata(list_study_files(table))
    return update_manifest(
        replace(dataset, studies=studies.reset_index(drop=True)),
        table,
        id=hash_values(manifest.id, (new_studies.to_csv(index=False), roots, file_hash)),
        roots=roots,
        ingest_options=manifest.ingest_options.model_copy(update={"timed_variables": timed_variables}),
        timed=manifest.timed or has_study_times(table),
    )


def _override_roots(dataset: PreparedDataset, overrides: Mapping[str, Path]) -> PreparedDataset:
    """Replace the roots that `overrides` names, and check that each root in use exists."""
    roots = dict(dataset.manifest.roots)
    for name, directory in overrides.items():
        if name not in roots:
            raise make_unknown_name_error("root", name, roots)
        roots[name] = str(Path(directory).expanduser().resolve())
    for name in dataset.studies["root"].unique():
        if name in roots and not path_exists(Path(roots[name])):
            raise UserError(
                f"The root '{name}' of the data's study files, {roots[name]}, does not exist. "
                f"Set its current location with --root {name}=DIR."
            )
    if roots == dataset.manifest.roots:
        return dataset
    return dataset.replace_manifest(id=hash_values(dataset.manifest.id, roots), roots=roots)


def read_splits(
    flag_value: str, dataset: PreparedDataset, columns: Mapping[str, str], options: Mapping[str, Any]
) -> pd.Series:
    """Return the split of each stay of `dataset`: train, val or test, or an empty string if the file omits the stay.

    `flag_value` is the `FILE` or `FILE:COLUMN` of `--splits`. `columns` and `options` are as in `DataSpec`.
    """
    file, _, column = str(flag_value).rpartition(":")
    if not file or is_file(Path(flag_value)) or "/" in column or "\\" in column:
        file, column = str(flag_value), ""
    table = read_supplementary_table(Path(file), ColumnMapping("splits", columns), options)
    id_header, id_role = find_id_column(table, dataset)
    headers = index_headers(header for header in table.list_unmapped_headers() if header != id_header)
    if not column and len(headers) != 1 and "split" not in headers:
        candidates = ", ".join(headers.values()) or "it has only ids"
        raise UserError(f"The split column of {file} is ambiguous ({candidates}). Use --splits {file}:COLUMN.")
    header = headers.get(normalize_header(column)) if column else headers.get("split", next(iter(headers.values())))
    if header is None:
        raise make_unknown_name_error("column", column, headers.values(), f"These are the columns of {file}.")
    splits = pd.DataFrame({header: parse_splits(table, header)})
    rows = match_rows_to_stays(table, dataset, id_header, id_role, splits)
    return splits[header].reindex(rows, fill_value="").set_axis(dataset.stays.index).rename("split")
