"""Runs the `load` hook on each stay of a cohort, and reuses studies that were decoded for earlier cohorts.

`load` may read any field of its `Stay`, so a study's file alone does not determine the result. Each result is
therefore keyed by what that call did read. If it read only the stay's id and studies, the key is the id, the visible
studies and their files' metadata, and any cohort or cut-off with the same ones reuses the result. If it also read the
events, facts, window or cut-off, the key covers the whole stay, which another cut-off never matches.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import BadFile
from vitimm_core.modalities.codec import UnsupportedValueError, encode_value
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.modalities.modality import Modality
from vitimm_core.stay import Stay
from vitimm_core.storage.cache import list_entries
from vitimm_core.storage.files import hash_file_metadata, hash_values
from vitimm_core.storage.source_hash import hash_stage_source

_MAX_SEARCHED_ENTRY_COUNT = 16
_STUDY_ATTRIBUTES = {"id", "studies", "last_study", "dropped", "count_dropped", "accessed_names"}


class LoadRecord(NamedTuple):
    """The outcome of `load` on one stay."""

    is_present: bool
    dropped_counts: dict[str, int]
    is_cached: bool = True
    """False if the codec does not support the value, which is then loaded again on each use."""
    error: str = ""
    """The message of a `BadFile`, or empty."""
    input_hash: str = ""
    """The hash of what `load` read. Empty if the result is not reused: it read no study, failed or is not cached."""
    latest_hour: float | None = None


class _TracedStay(Stay):
    """Records the names of the attributes that are read. Copying it reads `__dict__` or every field."""

    __slots__ = ("accessed_names",)
    accessed_names: set[str]

    def __getattribute__(self, name: str) -> Any:
        with suppress(AttributeError):  # a copy has no `accessed_names`
            super().__getattribute__("accessed_names").add(name)
        return super().__getattribute__(name)


@dataclass
class CohortLoader:
    """The `EncodeFunction` of `load`. Its indices refer to the samples (`rows`, `hours`)."""

    modality: Modality
    dataset: PreparedDataset
    rows: np.ndarray
    hours: np.ndarray
    cutoff: Cutoff
    events_hash: str
    """Identifies the dataset, cut-off and renames, which with a stay's id and hour determine its events."""

    @cached_property
    def key_prefix(self) -> str:
        """The prefix of this loader's cache keys: a hash of the plugin, its options and the core's source code."""
        return hash_values(self.modality.cache_key, hash_stage_source(__name__))

    @cached_property
    def _previous_results(self) -> dict[str, tuple[MemmapStore[LoadRecord], int]]:
        """By `LoadRecord.input_hash`, a store that holds the result, and its index there."""
        results: dict[str, tuple[MemmapStore[LoadRecord], int]] = {}
        for directory in islice(list_entries("loaded", self.key_prefix), _MAX_SEARCHED_ENTRY_COUNT):
            with suppress(FileNotFoundError, BadFile):  # the cache is being cleared
                store = MemmapStore(directory, LoadRecord)
                results |= {record.input_hash: (store, index) for index, record in enumerate(store.records)}
        results.pop("", None)
        return results

    def __call__(self, indices: range) -> Iterator[tuple[bytes, LoadRecord]]:
        hash_study, chunk = cache(create_study_hasher(self.dataset)), slice(indices.start, indices.stop)
        encoded, record = b"", LoadRecord(False, {})
        for stay in iter_visible_stays(self.dataset, self.rows[chunk], self.cutoff, self.hours[chunk]):
            # Computed before `load`, which could modify the stay.
            latest_hour = _get_latest_hour(stay, self.modality.name)
            if not stay.studies:  # only decoded studies are reused
                encoded, record = self._load_stay(stay, latest_hour)
                yield encoded, record
                continue
            studies_hash = hash_values(stay.id, stay.studies, [hash_study(study.path) for study in stay.studies])
            stay_hash = hash_values(studies_hash, self.events_hash, stay.cutoff, list(stay.facts.items()))
            if record.input_hash == studies_hash:  # the stay's previous sample had the same studies
                yield encoded, record._replace(latest_hour=latest_hour, dropped_counts={})
                continue
            if previous := self._previous_results.get(studies_hash) or self._previous_results.get(stay_hash):
                store, index = previous
                encoded, record = bytes(store.get_bytes(index)), store.records[index]
            else:
                encoded, record = self._load_traced_stay(stay, studies_hash, stay_hash)
            yield encoded, record._replace(latest_hour=latest_hour)

    def _load_traced_stay(self, stay: Stay, studies_hash: str, stay_hash: str) -> tuple[bytes, LoadRecord]:
        """Like `_load_stay`, with the `input_hash` of what `load` reads."""
        traced_stay, accessed_names = object.__new__(_TracedStay), set[str]()
        vars(traced_stay).update(vars(stay))
        traced_stay.accessed_names = accessed_names
        encoded, record = self._load_stay(traced_stay)
        if record.error or not record.is_cached or "studies" not in accessed_names:
            return encoded, record
        return encoded, record._replace(input_hash=studies_hash if accessed_names <= _STUDY_ATTRIBUTES else stay_hash)

    def _load_stay(self, stay: Stay, latest_hour: float | None = None) -> tuple[bytes, LoadRecord]:
        try:
            data = self.modality.load(stay)
        except BadFile as error:
            stay.count_dropped("unreadable files")
            message = f"stay {stay.id}: {error}"
            return encode_value(None), LoadRecord(False, dict(stay.dropped), error=message, latest_hour=latest_hour)
        try:
            return encode_value(data), LoadRecord(data is not None, dict(stay.dropped), latest_hour=latest_hour)
        except UnsupportedValueError:
            return encode_value(None), LoadRecord(True, dict(stay.dropped), is_cached=False, latest_hour=latest_hour)


def create_study_hasher(dataset: PreparedDataset) -> Callable[[Path], str]:
    """Return a function from a study's path to a hash of the metadata of its files."""
    hash_directory = cache(lambda directory: hash_file_metadata(directory.glob("*.*")))

    def hash_study(path: Path) -> str:
        if path.is_file() and path.suffix not in dataset.manifest.header_suffixes:
            return hash_file_metadata([path])
        # A record's header file, whose suffix `path` may omit, can refer to any file in its directory.
        return hash_file_metadata([path, *path.rglob("*")]) + hash_directory(path.parent)

    return hash_study


def _get_latest_hour(stay: Stay, modality_name: str) -> float | None:
    """Return the hour of the stay's last study of this modality or, if it has none, of its last event or study."""
    study_hours = [study.hours for study in stay.studies if study.kind == modality_name]
    all_hours = [*stay.event_arrays["hours"][-1:].tolist(), *(study.hours for study in stay.studies)]
    return max(study_hours or all_hours, default=None)
