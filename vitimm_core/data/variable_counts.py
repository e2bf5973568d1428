"""The variables and units that are visible at the cut-off, and the input schema that is fitted from them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.units import is_blank_unit, list_distinct_units
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.concurrency import map_in_threads
from vitimm_core.data.cutoff import Cutoff, encode_categories, fit_study_fields, group_rows_by_block
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import FactSchema, InputSchema
from vitimm_core.errors import make_unknown_name_error
from vitimm_core.event_arrays import factorize_rows
from vitimm_core.stay import Stay
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_values, read_json, write_json
from vitimm_core.storage.source_hash import hash_stage_source

_UNLISTED_KINDS = ("diagnosis", "fact", "fact_update")
_KEY_COLUMNS = ("variable", "unit", "kind", "code", "concept", "concept_unit")


class VariableEntry(NamedTuple):
    """One raw (name, unit) pair of a variable, with the number of stays that have it."""

    name: str
    unit: str
    kind: str
    has_code: bool
    concept: str
    concept_unit: str
    stay_count: int
    example_index: int
    """One stay that has it: a row of the dataset, or an index into the `stays` of `list_stay_variables`."""


def list_variables(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> list[VariableEntry]:
    """Return the variables that are visible in the stays at the ascending `rows`, with their raw names."""
    if not len(rows):
        return []
    cutoff, rows = cutoff.cover_all_samples(), np.unique(rows)

    def write_entries(directory: Path) -> None:
        labels, pair_rows, pair_labels = _load_stay_labels(dataset, rows, cutoff)
        mask = np.isin(pair_rows, rows)
        pair_rows, pair_labels = pair_rows[mask], pair_labels[mask]
        stay_counts, first_rows = np.bincount(pair_labels, minlength=len(labels)), np.full(len(labels), rows[-1])
        np.minimum.at(first_rows, pair_labels, pair_rows.astype(first_rows.dtype))
        entries = zip(labels, stay_counts.tolist(), first_rows.tolist(), strict=True)
        write_json(directory / "variables.json", sorted([*label, count, row] for label, count, row in entries if count))

    key = hash_values(hash_stage_source(__name__), dataset.manifest.id, rows.tolist(), cutoff.hours, cutoff.known)
    entry_directory = get_or_build_entry("variables", key, write_entries)
    return [VariableEntry(*entry) for entry in read_json(entry_directory / "variables.json")]


def list_stay_variables(stays: Sequence[Stay]) -> list[VariableEntry]:
    """Like `list_variables`, for `stays` in memory."""
    stay_indices: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, stay in enumerate(stays):
        columns = (stay.events[name].to_numpy() for name in _KEY_COLUMNS)
        keys = {(*row[:3], bool(row[3]), *row[4:]) for row in set(zip(*columns, strict=True))}
        for key in (key for key in keys if key[2] not in _UNLISTED_KINDS):
            stay_indices[key].append(index)
    return [VariableEntry._make((*key, len(indices), indices[0])) for key, indices in sorted(stay_indices.items())]


def fit_input_schema(
    dataset: PreparedDataset, training_rows: np.ndarray, cutoff: Cutoff, config: TrainConfig
) -> InputSchema:
    """Return the types of facts and study fields, and the variables and units, of the stays at `training_rows`."""
    blocked_variables, use_concepts = cutoff.get_blocked_variables(dataset), config.data.use_concepts
    required_facts = {"age", "sex", *config.data.facts, *(column.header for column in dataset.manifest.columns)}
    name_counts: Counter[str] = Counter()
    unit_counts: dict[str, Counter[str]] = defaultdict(Counter)
    concept_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in list_variables(dataset, training_rows, cutoff):
        if use_concepts and entry.concept and entry.kind == "measurement":
            concept_counts[entry.name][entry.concept] += entry.stay_count
        if normalize_name(entry.name) not in blocked_variables:
            name_counts[entry.name] += entry.stay_count
            if not is_blank_unit(entry.unit):
                unit_counts[normalize_name(entry.name)][entry.unit] += entry.stay_count
    names_by_key = {normalize_name(name): name for name in name_counts}
    for name in config.data.separate_units:
        if normalize_name(name) not in names_by_key:
            advice = "--separate-units names a variable of the training stays."
            raise make_unknown_name_error("variable", name, name_counts, advice)
    return InputSchema(
        facts={
            name: FactSchema.fit(dataset.get_column(name).iloc[training_rows].tolist(), name if use_concepts else "")
            for name in cutoff.facts
        },
        study_fields=fit_study_fields(dataset, training_rows, cutoff),
        variables=[name for name, _ in name_counts.most_common()],
        units={key: list_distinct_units(counts, names_by_key[key]) for key, counts in unit_counts.items()},
        withheld_variables=list(dataset.manifest.withheld_variables),
        use_concepts=use_concepts,
        source=dataset.manifest.source if use_concepts else "",
        optional_facts=[name for name in cutoff.facts if name not in required_facts],
        variable_concepts={
            name: sorted(concept_counts[name])
            for name in sorted(concept_counts, key=lambda name: (-concept_counts[name].total(), name))
        },
        same_unit=config.data.same_unit,
        separate_units=config.data.separate_units,
    )


def _load_stay_labels(
    dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff
) -> tuple[list[list[Any]], np.ndarray, np.ndarray]:
    """Return the visible labels, and the distinct pairs of a stay row and a label's index, through the cache.

    A label is the first six fields of `VariableEntry`. The result covers all stays of the blocks that hold `rows`, so
    that all splits and folds share one scan of the events.
    """
    block_indices = dataset.find_block_indices(np.arange(len(dataset.stays)))
    used_blocks = np.unique(block_indices[rows])

    def read_block(block_rows: np.ndarray) -> tuple[list[tuple[Any, ...]], np.ndarray]:
        events = dataset.read_events(block_rows, ("hours", "known_hours", *_KEY_COLUMNS))
        labels, label_indices = _factorize_labels(events)
        mask = cutoff.compute_visibility_mask(events["hours"].to_numpy(), events["known_hours"].to_numpy())
        mask &= np.array([label[2] not in _UNLISTED_KINDS for label in labels], bool)[label_indices]
        return labels, pd.unique((events["stay"].to_numpy().astype(np.int64) << 32 | label_indices)[mask])

    def write_labels(directory: Path) -> None:
        indices_by_label: dict[tuple[Any, ...], int] = {}
        pairs, blocks = [], group_rows_by_block(dataset, np.flatnonzero(np.isin(block_indices, used_blocks)))
        for labels, keys in map_in_threads(read_block, blocks):
            indices = np.array([indices_by_label.setdefault(label, len(indices_by_label)) for label in labels], int)
            pairs.append(np.array([keys >> 32, indices[keys & 0xFFFFFFFF]], np.int32))
        write_json(directory / "labels.json", list(indices_by_label))
        np.save(directory / "pairs.npy", np.hstack(pairs))

    key = hash_values(
        hash_stage_source(__name__), dataset.manifest.id, used_blocks.tolist(), cutoff.hours, cutoff.known
    )
    directory = get_or_build_entry("variables", f"labels-{key}", write_labels)
    pair_rows, pair_labels = np.load(directory / "pairs.npy")
    return read_json(directory / "labels.json"), pair_rows, pair_labels


def _factorize_labels(events: pa.Table) -> tuple[list[tuple[Any, ...]], np.ndarray]:
    """Return the distinct labels of `events`, and each row's index into them."""
    columns = {name: encode_categories(events[name], "measurement" if name == "kind" else "") for name in _KEY_COLUMNS}
    codes, categories = columns["code"]
    columns["code"] = (categories != "").take(codes).view(np.int8), np.array([False, True])
    indices, rows = factorize_rows(
        [codes for codes, _ in columns.values()], [len(item) for _, item in columns.values()]
    )
    return list(
        zip(*(categories[codes[rows]].tolist() for codes, categories in columns.values()), strict=True)
    ), indices
