"""The cached stages that read stays: one modality's `load` results, and the facts and audit counts of all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from vitimm_core.console import print_message
from vitimm_core.data.cutoff import (
    Cutoff,
    iter_visible_stays,
    list_study_field_columns,
    read_fact_columns,
    read_visible_facts,
)
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.variable_counts import list_variables
from vitimm_core.errors import UserError
from vitimm_core.modalities.cohort_loader import CohortLoader, LoadRecord, create_study_hasher
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.modalities.modality import Modality
from vitimm_core.stay import Facts, Stay
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_bytes, hash_values, read_json, write_json
from vitimm_core.storage.source_hash import hash_stage_source

_MAX_BAD_FILE_FRACTION = 0.02
_MAX_RETRIED_STAY_COUNT = 32


@dataclass
class LoadedModality:
    """What `load` returned for the samples (`rows`, `hours`) of `dataset`. Indices refer to these arrays."""

    modality: Modality
    dataset: PreparedDataset
    rows: np.ndarray
    hours: np.ndarray
    cutoff: Cutoff
    store: MemmapStore[LoadRecord]

    @classmethod
    def build(
        cls,
        modality: Modality,
        dataset: PreparedDataset,
        rows: np.ndarray,
        cutoff: Cutoff,
        workers: int | None,
        sample_hours: np.ndarray | None = None,
    ) -> Self:
        """Load the stays, or open them from the cache. Raise `UserError` if too many files are unreadable."""
        hours = cutoff.resolve_hours(rows, sample_hours)
        loader = CohortLoader(modality, dataset, rows, hours, cutoff, _hash_events(dataset, rows, cutoff))
        cohort_hash = hash_values(_hash_samples(dataset, rows, hours, cutoff), _hash_study_files(dataset, rows))
        while True:
            key, progress_title = f"{loader.key_prefix}-{cohort_hash}", f"Loading {modality.name}"
            store = MemmapStore.build(
                "loaded", key, LoadRecord, loader, len(rows), workers, progress_title, modality.is_fork_safe
            )
            loaded = cls(modality, dataset, rows, hours, cutoff, store)
            if store.is_newly_built or (recovered_id := loaded._find_recovered_stay()) is None:
                loaded._check_bad_file_rate()
                return loaded
            cohort_hash = hash_values(cohort_hash, recovered_id)

    @property
    def present_mask(self) -> np.ndarray:
        """True for each stay for which `load` returned data, with shape (len(rows),)."""
        return np.array([record.is_present for record in self.store.records])

    def iter_data(self, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[str, Any]]:
        """Yield (stay id, data) at the ascending `indices`. Data that the codec does not support is loaded again."""
        stay_ids, records = self.dataset.stays["stay_id"].to_numpy()[self.rows], self.store.records
        stays = self._iter_stays([index for index in indices if not records[index].is_cached])
        for index in indices:
            yield stay_ids[index], self.store[index] if records[index].is_cached else self.modality.load(next(stays))

    def repeats_previous_sample(self, index: int) -> bool:
        """Return whether `load` gave the same data for the sample at `index` as for its stay's previous sample."""
        is_cached = all(record.is_cached for record in self.store.records[index - 1 : index + 1])
        return self.store.repeats_previous(index) and is_cached and self.rows[index] == self.rows[index - 1]

    def _iter_stays(self, indices: list[int]) -> Iterator[Stay]:
        return iter_visible_stays(self.dataset, self.rows[indices], self.cutoff, self.hours[indices])

    def _find_recovered_stay(self) -> str | None:
        """Return the id of a stay whose file was unreadable and now loads, as after installing a decoder."""
        failed_indices = [index for index, record in enumerate(self.store.records) if record.error]
        retried_indices = failed_indices[:: max(1, math.ceil(len(failed_indices) / _MAX_RETRIED_STAY_COUNT))]
        stays = self._iter_stays(retried_indices) if retried_indices else ()
        return next((stay.id for stay in self.modality.filter_present_stays(stays)), None)

    def _check_bad_file_rate(self) -> None:
        error_by_row = {
            row: record.error for row, record in zip(self.rows, self.store.records, strict=True) if record.error
        }
        errors, stay_count = list(error_by_row.values()), len({*self.rows[self.present_mask], *error_by_row})
        if len(errors) > max(1, _MAX_BAD_FILE_FRACTION * stay_count) or 0 < len(errors) == stay_count:
            raise UserError(
                f"The plugin '{self.modality.name}' cannot load {len(errors)} of {stay_count} stays. "
                "Repair or remove their files:\n" + "\n".join(errors[:3])
            )
        for error in errors[:5]:
            print_message(f"Skipped {self.modality.name} for {error}")


def load_facts(
    dataset: PreparedDataset, rows: np.ndarray, hours: np.ndarray, cutoff: Cutoff
) -> tuple[list[Facts], dict[str, int]]:
    """Return the facts of each sample (`rows`, `hours`), and the audit counts, through the cache."""

    def write_entry(directory: Path) -> None:
        facts, audit_counts = read_visible_facts(dataset, rows, cutoff, hours)
        runs = [(values, len(list(repeats))) for values, repeats in groupby(facts)]
        write_json(directory / "metadata.json", [runs, audit_counts])

    directory = get_or_build_entry("loaded", _hash_samples(dataset, rows, hours, cutoff), write_entry)
    runs, audit_counts = read_json(directory / "metadata.json")
    return [values for values, count in runs for _ in range(count)], audit_counts


def _hash_events(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> str:
    """Hash the effect of the input schema, not the schema, so that runs with different splits share cache entries."""
    schema = cutoff.get_schema(dataset)
    renames = [
        (entry.name, entry.unit, resolved)
        for entry in (list_variables(dataset, rows, cutoff) if cutoff.schema else ())
        if (resolved := schema.resolve_variable(entry.name, entry.unit, entry.concept)) != (entry.name, entry.unit)
    ]
    blocked_variables = sorted(cutoff.get_blocked_variables(dataset))
    return hash_values(dataset.manifest.id, repr(cutoff), blocked_variables, renames, schema.use_concepts)


def _hash_samples(dataset: PreparedDataset, rows: np.ndarray, hours: np.ndarray, cutoff: Cutoff) -> str:
    samples_hash = hash_bytes(rows.astype(np.int64).tobytes() + hours.tobytes())
    facts = list(read_fact_columns(dataset, np.unique(rows), cutoff).items())
    fields = list(list_study_field_columns(dataset, cutoff).items()), cutoff.get_schema(dataset).study_fields
    return hash_values(hash_stage_source(__name__), samples_hash, _hash_events(dataset, rows, cutoff), facts, fields)


def _hash_study_files(dataset: PreparedDataset, rows: np.ndarray) -> str:
    studies = dataset.studies[dataset.studies["stay_id"].isin(dataset.stays["stay_id"].iloc[np.unique(rows)])]
    paths = dict.fromkeys(map(dataset.get_study_path, studies["root"], studies["path"]))
    return hash_values(list(map(create_study_hasher(dataset), paths)))
