"""Resolves `--data` to a prepared directory or to raw data with its source, and caches what the source reads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import BaseModel

from vitimm_core.config.parts import DEFAULT_WINDOW_HOURS
from vitimm_core.config.train import NoOptions
from vitimm_core.console import print_message
from vitimm_core.data.dataset import MANIFEST_FILE_NAME, PreparedDataset
from vitimm_core.data.reading import ADDED_FILE_OPTIONS
from vitimm_core.data.writer import write_dataset
from vitimm_core.errors import UserError
from vitimm_core.sources import registry, synthetic
from vitimm_core.sources.preparation.labels import read_label_table
from vitimm_core.sources.preparation.meds_timelines import MEDS_SOURCE, adapt_meds_request
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables import FrameSource
from vitimm_core.sources.tables.options import DirectoryOptions, TableOptions, map_file_names
from vitimm_core.sources.tables.table_files import get_relative_name, locate_table, table_exists
from vitimm_core.storage.cache import get_cache_directory, get_or_build_entry
from vitimm_core.storage.files import hash_values, is_file, path_exists, read_json

_ALL_HOURS = 100_000.0


@dataclass(frozen=True)
class RawData:
    """Data that has not been read yet, with the source and request that read it."""

    source: registry.Source
    request: Request
    key_prefix: str
    """Identifies the directory or DataFrames. It starts the key of each of their cache entries."""

    def with_cutoff(self, spec: DataSpec) -> Self:
        """Return this data with the cut-off of `spec` as `request.hours`, if that is its stays' only one."""
        is_fixed = self.source.is_built_in and not spec.context.config.data.is_sliding
        return replace(self, request=replace(self.request, hours=spec.hours)) if is_fixed else self

    def write_dataset(self, directory: Path) -> None:
        """Run the source, and write the prepared dataset to `directory`."""
        print_message(f"Preparing the data with the source '{self.source.name}'.")
        write_dataset(self.source.read(self.request), self.source.name, directory)

    def open_cached_dataset(self) -> PreparedDataset:
        """Return the prepared dataset from the cache, preparing it if the files, request or code have changed."""
        source, request = self.source, self.request
        flags = (float(request.hours), request.columns, sorted(request.ignore), request.time_unit, request.study_fields)
        inputs = (
            source.hash_data_files(request),
            request.options.model_dump(),
            request.timed_variables,
            request.is_legacy,
        )
        key = f"{self.key_prefix}-{hash_values(source.name, source.hash_code(), flags, inputs)}"
        return PreparedDataset.open(get_or_build_entry("datasets", key, self.write_dataset))


def locate_data(spec: DataSpec) -> Path | RawData:
    """Return the directory of `spec.data` if it is a prepared dataset, else the raw data with its source."""
    if isinstance(spec.data, Mapping):
        source = registry.Source(registry.USER_TABLES_SOURCE, FrameSource(spec.data))
        frame_hashes = {name: hash_frame(frame) for name, frame in source.module.frames.items()}
        return _build_raw_data(spec, source, Path.cwd(), f"frames-{hash_values(frame_hashes)}")
    if isinstance(spec.data, pd.DataFrame):
        raise UserError('data is a single DataFrame. Name each frame: data={"stays": ..., "events": ...}.')
    if spec.data is None:
        print_message("No --data was given, so this is the synthetic cohort.")
        return locate_raw_directory(replace(spec, source=synthetic.SOURCE_NAME), synthetic.get_default_cohort())
    directory = Path(spec.data).expanduser().resolve()
    if not path_exists(directory):
        raise UserError(f"The data {spec.data} does not exist. Check the path.")
    if spec.source is None and not directory.is_dir():
        raise UserError(f"{spec.data} is a file. Set --data to the directory of the data, extracting any archive.")
    if spec.source is None and _is_prepared(directory):
        _validate_source_options(spec, NoOptions, "a prepared dataset")
        return directory
    return locate_raw_directory(spec, directory)


def locate_raw_directory(spec: DataSpec, directory: Path) -> RawData:
    """Return the raw data in `directory`, with the source that `spec` names or that recognises the layout."""
    key_prefix = hash_values(directory, spec.source, list(registry.list_installed_sources()))
    if name := spec.source or (registry.USER_TABLES_SOURCE if "stays" in spec.options else None):
        return _build_raw_data(spec, registry.load_source(name), directory, key_prefix)
    # An earlier cache entry names the likely source, which avoids importing all the others.
    manifest_path = next((get_cache_directory() / "datasets").glob(f"{key_prefix}-*/{MANIFEST_FILE_NAME}"), None)
    cached_source_name = read_json(manifest_path).get("source") if manifest_path else None
    stays_file_name = spec.context.run_ingest_options and spec.context.run_ingest_options.options.get("stays")
    has_run_stays_file = isinstance(stays_file_name, str) and table_exists(directory / stays_file_name)
    return _build_raw_data(
        spec, registry.recognise_source(directory, cached_source_name, has_run_stays_file), directory, key_prefix
    )


def _build_raw_data(spec: DataSpec, source: registry.Source, path: Path, key_prefix: str) -> RawData:
    labels = _resolve_label_file(spec.labels) if source.takes_labels else None
    options_model = getattr(source.module, "Options", NoOptions)
    options = _validate_source_options(spec, options_model, f"the source '{source.name}'")
    ignore, time_unit = spec.answers.ignore, spec.answers.time_unit
    if isinstance(options, DirectoryOptions):
        values = map_file_names(options.model_dump(exclude_unset=True), lambda name: _normalize_file_name(name, path))
        options = options.model_copy(update=values)
    paths = tuple(table.resolve() for table in (spec.labels, spec.studies) if isinstance(table, Path))
    fields = spec.study_fields if source.name == registry.USER_TABLES_SOURCE else ()
    hours = spec.hours if labels else _select_request_hours(spec, source)
    request = Request(path, hours, dict(spec.columns), labels, options, ignore, time_unit, (), paths, fields)
    request = replace(request, is_legacy=spec.context.config.data.legacy_timelines)
    if source.name == MEDS_SOURCE:
        request = adapt_meds_request(request, spec, _resolve_label_file)
    return RawData(source, request, key_prefix)


def _select_request_hours(spec: DataSpec, source: registry.Source) -> float:
    """A built-in source keeps whole timelines, so it gets a constant, and its cached dataset serves every cut-off."""
    if source.is_built_in:
        return DEFAULT_WINDOW_HOURS
    has_label_times = spec.labels is not None and read_label_table(spec.labels, spec).find_header("time")
    return _ALL_HOURS if has_label_times or spec.context.config.data.has_several_cutoffs else spec.hours


def _normalize_file_name(name: str, directory: Path) -> str:
    """Find `name` in `directory` or the working directory. Return its path, relative if it is inside `directory`."""
    path = locate_table(Path(name), directory, Path.cwd())
    return name if path is None else get_relative_name(path, directory) or str(path)


def _is_prepared(directory: Path) -> bool:
    """Return whether `directory` is a prepared dataset. Raw data may also have a dataset.json or a stays.parquet."""
    if not is_file(directory / MANIFEST_FILE_NAME):
        return (directory / "events" / "00000.parquet").is_file() and (directory / "labels.parquet").is_file()
    if (directory / "events").is_dir():
        return True
    manifest = read_json(directory / MANIFEST_FILE_NAME)
    return isinstance(manifest, dict) and {"format", "id"} <= set(manifest)


def _validate_source_options(spec: DataSpec, model: type[BaseModel], source_description: str) -> Any:
    """Return `spec.options` as an instance of `model`. Skip table options that are for a supplementary table."""
    values = registry.normalize_option_names(spec.options)
    if spec.has_labels_or_studies or spec.has_splits or spec.has_event_files:
        skipped_names = {*TableOptions.model_fields, *ADDED_FILE_OPTIONS} - set(model.model_fields)
        values = {name: value for name, value in values.items() if name not in skipped_names}
    return registry.validate_options(model, values, source_description)


def _resolve_label_file(labels: Path | pd.DataFrame | None) -> Path | None:
    """Return the absolute path of `labels`. A DataFrame is first written to the cache, as Parquet."""
    if isinstance(labels, pd.DataFrame):
        key, name = f"labels-{hash_frame(labels)}", "labels.parquet"
        return get_or_build_entry("datasets", key, lambda directory: labels.to_parquet(directory / name)) / name
    if labels is not None and not path_exists(Path(labels)):
        raise UserError(f"The labels {labels} do not exist. Check --labels.")
    return labels and Path(labels).resolve()


def hash_frame(frame: pd.DataFrame) -> str:
    hasher = hashlib.sha256(repr([frame.index.names, list(frame.dtypes.items())]).encode())
    for _, column in [(None, frame.index.to_series()), *frame.items()]:
        values = column.astype(str) if column.dtype == object else column
        hasher.update(pd.util.hash_pandas_object(values, index=False).to_numpy().tobytes())
    return hasher.hexdigest()[:24]
