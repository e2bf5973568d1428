"""A prepared dataset on disk. It may contain events after the cut-off, so only `cutoff.py` builds stays from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from vitimm_core.concepts.mapper import VariableMapping, get_mapper, hash_mapping
from vitimm_core.concepts.matching import ConceptMatcher
from vitimm_core.data.label_values import compute_finding_indicator
from vitimm_core.data.reading import STAYS_REACH_CUTOFF, ColumnRole, IngestOptions, Question
from vitimm_core.data.tables import EVENT_SCHEMA, FIELD_PREFIX, STAY_COLUMNS
from vitimm_core.data.utility import Utility
from vitimm_core.errors import BadFile, UserError, check_format_version, make_unknown_name_error
from vitimm_core.storage.files import is_file, read_json, write_json
from vitimm_core.storage.migrations.dataset import migrate_dataset
from vitimm_core.storage.parquet import read_parquet
from vitimm_core.storage.schemas.dataset import DATASET_FORMAT, StoredDataset

MANIFEST_FILE_NAME = "dataset.json"
TIMED_LABELS_FILE_NAME = "timed_labels.parquet"


class DatasetManifest(BaseModel, extra="forbid"):
    """The metadata of a prepared dataset. `Tables` documents the fields that have the same name there.

    `has_patient_ids`, `has_end_times` and `has_result_times` are None if they are unknown, as in format 1.
    """

    format: int = DATASET_FORMAT
    """The format version of the file that this was loaded from."""
    id: str
    """Identifies the content in cache keys. Any change to the content must change it."""
    source: str
    synthetic: bool
    timed: bool
    horizon: float | None
    hours: float | None = None
    """The cut-off that `vitimm prepare` was given, which is the default for later commands."""
    default_settings: dict[str, float | str | list[str]] = {}
    """Likewise, the values of `--every`, `--outcome`, `--within` and `--where`."""
    block_starts: list[int] = []
    """The first stay row of each block, the consecutive stays whose events share one file."""
    block_size: int | None = None
    """Replaces `block_starts` for events that were written in format 1: the number of stays in each block."""
    event_count: int
    roots: dict[str, str]
    rules: list[str]
    required_views: dict[str, list[str]]
    tasks: dict[str, list[str]]
    dropped: dict[str, int]
    has_patient_ids: bool | None
    has_end_times: bool | None
    """Whether any stay has `end_hours`."""
    has_result_times: bool | None
    stays_reach_cutoff: bool
    has_fixed_cutoff: bool
    has_subject_timelines: bool
    lookback_only_roots: list[str]
    added_codes: list[str] | None
    has_default_task: bool = True
    """False if the first of `tasks` is not the default, because `--labels` added several columns."""
    header_suffixes: list[str]
    label_event_kinds: dict[str, str]
    utilities: dict[str, Utility]
    withheld_variables: dict[str, str]
    untimed_variables: list[str]
    columns: list[ColumnRole]
    questions: list[Question]
    ingest_options: IngestOptions
    mappings: list[VariableMapping] = []
    """How each variable is read under `ingest_options.concepts`."""
    mapping_hash: str = ""
    """`hash_mapping` of the concept columns in the event files. Format 1 has none."""

    @classmethod
    def load(cls, directory: Path) -> DatasetManifest:
        """Read `dataset.json` in `directory`, in any supported format version."""
        path = directory / MANIFEST_FILE_NAME
        stored = read_json(path)
        try:
            check_format_version(stored["format"], DATASET_FORMAT, f"The dataset {directory}")
            return cls(**StoredDataset.model_validate(migrate_dataset(stored)).dump_for_runtime())
        except (ValidationError, KeyError, TypeError) as error:
            raise BadFile(path, "it is not a valid dataset manifest. Prepare the data again.") from error

    def save(self, directory: Path) -> None:
        """Write `dataset.json` in `directory`, in the current format version."""
        write_json(
            directory / MANIFEST_FILE_NAME, StoredDataset.from_runtime(self).model_dump() | {"format": DATASET_FORMAT}
        )

    @property
    def are_stays_open_at_cutoff(self) -> bool:
        """Whether the source or the user states that a stay with no end reaches the first cut-off."""
        return self.stays_reach_cutoff or STAYS_REACH_CUTOFF in self.ingest_options.assume

    @property
    def default_task(self) -> list[str]:
        """The label columns of the default task; empty if the dataset has none."""
        return next(iter(self.tasks.values()), []) if self.has_default_task else []


@dataclass(frozen=True)
class PreparedDataset:
    """The tables of a prepared dataset. Events stay on disk, in one Parquet file for each block of stays."""

    directory: Path
    manifest: DatasetManifest
    stays: pd.DataFrame
    """Indexed from 0. Throughout the core, a stay's `row` is its index in this table."""
    studies: pd.DataFrame
    labels: pd.DataFrame
    timed_labels: pd.DataFrame | None = None
    """`stay_id`, `hours` and any label columns, with a row for each sample; sorted by stay row and `hours`."""

    @classmethod
    def open(cls, directory: Path) -> PreparedDataset:
        """Read the manifest, stays, studies and labels in `directory`."""
        stays, studies, labels = (
            read_parquet(directory / f"{name}.parquet").to_pandas() for name in ("stays", "studies", "labels")
        )
        path = directory / TIMED_LABELS_FILE_NAME
        timed_labels = read_parquet(path).to_pandas() if is_file(path) else None
        return cls(directory, DatasetManifest.load(directory), stays, studies, labels, timed_labels)

    def replace_manifest(self, **changes: object) -> PreparedDataset:
        """Return a copy whose manifest has the field values `changes`. Nothing is written."""
        return replace(self, manifest=self.manifest.model_copy(update=changes))

    @property
    def fact_names(self) -> list[str]:
        return [name for name in self.stays.columns if name not in STAY_COLUMNS]

    @property
    def timed_label_names(self) -> list[str]:
        return [] if self.timed_labels is None else list(self.timed_labels.columns.drop(["stay_id", "hours"]))

    @property
    def label_names(self) -> list[str]:
        """The columns of `labels` and then those of `timed_labels`, without their keys."""
        return [*self.labels.columns.drop("stay_id"), *self.timed_label_names]

    @property
    def has_user_label_times(self) -> bool:
        """Whether `timed_labels` has the rows of `--labels`, and not the source's own."""
        return any((column.table, column.role) == ("labels", "time") for column in self.manifest.columns)

    def drop_labels(self, names: list[str]) -> PreparedDataset:
        """Return a copy without the label columns `names`, timed or not."""
        timed_names = [name for name in names if name in self.timed_label_names]
        timed_labels = None if self.timed_labels is None else self.timed_labels.drop(columns=timed_names)
        return replace(self, labels=self.labels.drop(columns=names, errors="ignore"), timed_labels=timed_labels)

    @cached_property
    def timed_label_index(self) -> pd.MultiIndex:
        """The stay row and the hour of each row of `timed_labels`."""
        assert self.timed_labels is not None
        rows = pd.Index(self.stays["stay_id"]).get_indexer(self.timed_labels["stay_id"])
        return pd.MultiIndex.from_arrays([rows, self.timed_labels["hours"]])

    @property
    def study_field_names(self) -> list[str]:
        return [name.removeprefix(FIELD_PREFIX) for name in self.studies.columns if name.startswith(FIELD_PREFIX)]

    @property
    def untimed_study_kinds(self) -> list[str]:
        """The kinds of study that have no time, in a dataset that has times. The cut-off cannot hide them."""
        kinds = self.studies["kind"][self.studies["known_hours"] == -np.inf]
        return sorted(set(kinds)) if self.manifest.timed else []

    def find_stay_row(self, stay_id: str) -> int:
        """Return the row of `stay_id`, or raise a `UserError` that shows some valid ids."""
        rows = np.flatnonzero(self.stays["stay_id"] == stay_id)
        if not len(rows):
            examples = ", ".join(self.stays["stay_id"].head(3))
            raise UserError(f"The data has no stay '{stay_id}'. Its ids look like: {examples}.")
        return int(rows[0])

    def get_column(self, name: str) -> pd.Series:
        """Return the label or fact `name` for every row. An exact match takes precedence over a case-insensitive one.

        The name `COLUMN=FINDING` gives 1 where a cell of joined findings contains FINDING. A timed label has a value
        for each row of `timed_labels` instead: see `get_sample_values`.
        """
        labels = self.labels.set_index("stay_id")
        for normalize in (str, str.casefold):
            for column in self.timed_label_names:
                if self.timed_labels is not None and normalize(column) == normalize(name):
                    return self.timed_labels[column]
            for column in labels.columns:
                if normalize(column) == normalize(name):
                    return labels[column].reindex(self.stays["stay_id"]).reset_index(drop=True)
            for column in self.fact_names:
                if normalize(column) == normalize(name):
                    return self.stays[column]
        if "=" in name:
            column, _, finding = name.partition("=")
            return compute_finding_indicator(self.get_column(column), finding).rename(name)
        columns = [*self.timed_label_names, *labels.columns, *self.fact_names]
        raise make_unknown_name_error("column", name, columns, "--labels FILE adds columns.")

    def get_sample_values(self, name: str, rows: np.ndarray, hours: np.ndarray | None) -> np.ndarray:
        """Return the column `name` for the samples (`rows`, `hours`). A timed label is missing at any other hour."""
        column = self.get_column(name)
        if not {str(column.name), str(column.name).partition("=")[0]} & set(self.timed_label_names):
            return column.iloc[rows].to_numpy()
        if hours is None:
            raise UserError(f"'{name}' has a value for each time in the labels, but one for each stay is needed here.")
        return column.reindex(self.timed_label_index.get_indexer(pd.MultiIndex.from_arrays([rows, hours]))).to_numpy()

    def find_block_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of the block that has the events of each stay at `rows`."""
        if self.manifest.block_size:
            return np.asarray(rows) // self.manifest.block_size
        return np.searchsorted(self.manifest.block_starts, rows, "right") - 1

    def read_events(self, rows: np.ndarray, columns: Sequence[str] = ()) -> pa.Table:
        """Return all events of the stays at `rows` of one block.

        The table has `stay` and `columns`; by default, all columns of `EVENT_SCHEMA` and `CONCEPT_SCHEMA`.
        """
        table, mask = self.read_block(rows, columns)
        return table if mask.all() else table.filter(mask)

    def read_block(self, rows: np.ndarray, columns: Sequence[str] = ()) -> tuple[pa.Table, np.ndarray]:
        """Like `read_events`, but return a table that may have more stays, and a mask of those at `rows`."""
        path, names = get_block_path(self.directory, int(self.find_block_indices(rows[:1])[0])), ["stay", *columns]
        are_stored = bool(columns) and (self.has_current_mapping or set(names) <= set(EVENT_SCHEMA.names))
        table, is_selected = read_parquet(path, names if are_stored else None), np.zeros(len(self.stays), bool)
        is_selected[rows] = True
        if not (are_stored or self.has_current_mapping):
            table = self.update_concepts(table.filter(is_selected.take(table["stay"].to_numpy())))
        return table.select(names) if columns else table, is_selected.take(table["stay"].to_numpy())

    @property
    def has_current_mapping(self) -> bool:
        """Whether the stored concept columns are those of this vocabulary and of the manifest's answers."""
        return self.manifest.mapping_hash == hash_mapping(self.manifest.ingest_options.concepts)

    @property
    def concept_matcher(self) -> ConceptMatcher:
        """Looks up concepts, with the user's answers and vocabulary."""
        return get_mapper(self.manifest.ingest_options.concepts, self.manifest.source).matcher

    def update_concepts(self, events: pa.Table) -> pa.Table:
        """Return stored `events` with current concept columns."""
        if self.has_current_mapping:
            return events
        return get_mapper(self.manifest.ingest_options.concepts, self.manifest.source).map_events(events)

    def list_block_paths(self) -> list[Path]:
        return sorted((self.directory / "events").glob("*.parquet"))

    def get_study_path(self, root: str, path: str) -> Path:
        """Return a study's location from its `root` and `path` cells, or raise `BadFile` if it is outside the root."""
        if root not in self.manifest.roots or Path(path).is_absolute() or ".." in Path(path).parts:
            cause = f"the path '{path}' leads outside its root directory '{root}'. Prepare the data again."
            raise BadFile(self.directory / "studies.parquet", cause)
        return Path(self.manifest.roots[root]) / path


def add_hours(times: pd.Series, hours: float | np.ndarray) -> pd.Series:
    """Return the timestamps `times` plus `hours`, rounded to a microsecond."""
    return times + np.round(np.asarray(hours, float) * 3.6e9).astype("m8[us]")


def get_block_path(dataset_directory: Path, block_index: int) -> Path:
    """Return the Parquet file that holds the events of one block of stays."""
    return dataset_directory / "events" / f"{block_index:05}.parquet"
