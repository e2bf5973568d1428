"""The events that each sample sees."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.concepts.mapper import CONCEPT_SCHEMA
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.units import is_rate_unit
from vitimm_core.data.cutoff.pairs import pair_with_records
from vitimm_core.data.cutoff.rule import FACT_KINDS, PERSISTENT_KINDS, Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import EventLabels, InputSchema
from vitimm_core.data.sorting import compute_ranks, compute_sort_order
from vitimm_core.event_arrays import factorize_rows

_STRING_COLUMNS = ("kind", "variable", "code", "unit", "text", "concept", "concept_unit")
_NUMERIC_COLUMNS = ("hours", "known_hours", "end_hours", "value", "concept_value", "part")
# After the sample, the hour and the variable, these complete a total order, so that the result does not depend on the
# order of a file's rows. The last key is the most significant.
_MINOR_SORT_KEYS = ("part", "known_hours", "text", "unit", "code", "kind", "end_hours", "value")


@dataclass(frozen=True)
class BlockEvents:
    """All events of some stays of one block, before the cut-off is applied."""

    cutoff: Cutoff
    columns: dict[str, np.ndarray]
    """Sorted by `stay`. A string column holds indices into `categories`. `known_hours` is the first cut-off at
    which the event is visible, and `is_blocked` marks the variables that no plugin receives."""
    categories: dict[str, np.ndarray]

    @classmethod
    def read(cls, dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> Self:
        """Read the events of the stays at `rows`, with the names and units of the cut-off's schema."""
        (table, mask), blocked_variables = dataset.read_block(rows), cutoff.get_blocked_variables(dataset)
        schema = cutoff.get_schema(dataset)
        if not schema.use_concepts:
            table, mask = _clear_concepts(table), mask & (table["part"].to_numpy() != 2)
        columns, categories = {name: table[name].to_numpy() for name in ("stay", *_NUMERIC_COLUMNS)}, {}
        for name in _STRING_COLUMNS:
            columns[name], categories[name] = encode_categories(table[name], "measurement" if name == "kind" else "")
        # NumPy selects from the narrow codes several times faster than Arrow filters its dictionary columns.
        stays, indices = columns["stay"], np.flatnonzero(mask)
        if (is_unsorted := (stays[1:] < stays[:-1]).any()) or len(indices) < len(mask):
            indices = indices[np.argsort(stays[indices], kind="stable")] if is_unsorted else indices
            columns = {name: column.take(indices) for name, column in columns.items()}
        _canonicalize_variables(columns, categories, schema)
        concepts = dataset.concept_matcher.vocabulary.concepts
        is_indicator = np.array([key in concepts and concepts[key].is_indicator for key in categories["concept"]])
        columns["is_indicator"] = is_indicator.take(columns["concept"])
        is_blocked = np.array([normalize_name(name) in blocked_variables for name in categories["variable"]])
        columns["is_blocked"] = is_blocked.take(columns["variable"])
        if cutoff.is_legacy and dataset.manifest.added_codes is not None:
            columns["is_blocked"] |= _compute_added_mask(columns, categories, dataset.manifest.added_codes)
        columns["known_hours"] = cutoff.compute_visible_hours(columns["hours"], columns["known_hours"])
        if cutoff.leaked_kinds:
            is_leaked = np.isin(categories["kind"], cutoff.leaked_kinds)[columns["kind"]]
            columns["known_hours"] = np.where(is_leaked, -np.inf, columns["known_hours"])
        return cls(cutoff, columns, categories)

    def select_facts(self) -> Self:
        """Return only the events that set facts."""
        indices = np.flatnonzero(self._match_kinds(FACT_KINDS, self.columns["kind"]))
        return replace(self, columns={name: column.take(indices) for name, column in self.columns.items()})

    def hide_facts(self) -> Self:
        """Return the events with `is_blocked` also set for those that set facts."""
        is_blocked = self.columns["is_blocked"] | self._match_kinds(FACT_KINDS, self.columns["kind"])
        return replace(self, columns=self.columns | {"is_blocked": is_blocked})

    def select_visible(self, rows: np.ndarray, sample_hours: np.ndarray) -> dict[str, np.ndarray]:
        """Return the events that the samples see, as columns sorted by `sample` (an index into `rows`) and time."""
        events = self.select_encoded(rows, sample_hours)
        return events | {name: self.categories[name][events[name]] for name in _STRING_COLUMNS}

    def select_encoded(self, rows: np.ndarray, sample_hours: np.ndarray) -> dict[str, np.ndarray]:
        """Like `select_visible`, with indices into `categories` in the string columns."""
        samples, indices = pair_with_records(rows, self.columns["stay"])
        if not (keep_mask := self._compute_keep_mask(indices, sample_hours[samples])).all():
            samples, indices = samples[keep_mask], indices[keep_mask]
        cutoff_hours = sample_hours[samples]
        hours = np.minimum(self.columns["hours"][indices], cutoff_hours)  # only a leaked event is later
        hour_ranks, hour_count = compute_ranks(hours)
        keys = (samples * hour_count + hour_ranks) * len(self.categories["variable"])
        keys += self.columns["variable"][indices]

        def get_minor_keys(tied: np.ndarray) -> list[np.ndarray]:
            events = self._clip_events(indices[tied], cutoff_hours[tied])
            return [events[name] for name in _MINOR_SORT_KEYS]

        # `samples` is ascending, so the order leaves it and `cutoff_hours` unchanged.
        return self._clip_events(indices[compute_sort_order(keys, get_minor_keys)], cutoff_hours) | {"sample": samples}

    def _clip_events(self, indices: np.ndarray, cutoff_hours: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of the events at `indices`, as each was known at its item of `cutoff_hours`."""
        events = {name: self.columns[name].take(indices) for name in (*_STRING_COLUMNS, *_NUMERIC_COLUMNS)}
        np.minimum(events["hours"], cutoff_hours, out=events["hours"])
        np.maximum(events["known_hours"], events["hours"], out=events["known_hours"])

        spanning = np.flatnonzero(events["end_hours"] > cutoff_hours)
        # Prorate amounts to the cut-off. Rates are unchanged, because scaling one would reveal the interval's end.
        prorated = spanning[~self.columns["is_indicator"][indices[spanning]]]
        for name in ("unit", "concept_unit") if len(prorated) else ():
            is_rate = np.array(list(map(is_rate_unit, self.categories[name])), bool)
            prorated = prorated[~is_rate[events[name][prorated]]]
        start, end = events["hours"][prorated], events["end_hours"][prorated]
        for name in ("value", "concept_value"):
            amount = events[name][prorated] * (cutoff_hours[prorated] - start) / (end - start)
            # Rounded to float32, because the last bits of the quotient would reveal the interval's true end.
            events[name][prorated] = amount.astype("f4")
        events["end_hours"][spanning] = cutoff_hours[spanning]
        return events | {"original_value": events["value"]}

    def count_events(self, rows: np.ndarray, sample_hours: np.ndarray) -> Counter[str]:
        """Return the audit's counts for the stays at the distinct `rows`, regardless of the look-back."""
        cutoff_hours = sample_hours[np.searchsorted(rows, self.columns["stay"])]
        is_visible = self.columns["known_hours"] <= cutoff_hours
        is_seen = is_visible & ~self.columns["is_blocked"]
        masks = {
            "Events seen": is_seen,
            "Events withheld": ~is_visible,
            "Intervals clipped at the cut-off": is_seen & (self.columns["end_hours"] > cutoff_hours),
        }
        return Counter({title: int(mask.sum()) for title, mask in masks.items()})

    def _compute_keep_mask(self, indices: np.ndarray, cutoff_hours: np.ndarray) -> np.ndarray:
        columns = self.columns
        keep_mask = (columns["known_hours"][indices] <= cutoff_hours) & ~columns["is_blocked"][indices]
        if self.cutoff.is_sliding:
            last_hours = np.fmax(columns["hours"][indices], columns["end_hours"][indices])
            is_persistent = self._match_kinds(PERSISTENT_KINDS, columns["kind"][indices])
            keep_mask &= is_persistent | self.cutoff.compute_lookback_mask(last_hours, cutoff_hours)
        return keep_mask

    def _match_kinds(self, kinds: tuple[str, ...], kind_codes: np.ndarray) -> np.ndarray:
        return np.isin(self.categories["kind"], kinds).take(kind_codes)


def _clear_concepts(table: pa.Table) -> pa.Table:
    """Return `table` as if no variable had a concept and no text were parsed. The rows of part 2 remain."""
    table = table.drop_columns(CONCEPT_SCHEMA.names)
    columns = pa.nulls(len(table), table["unit"].type), table["value"], table["unit"], [np.zeros(len(table), np.int8)]
    for name, column in zip(CONCEPT_SCHEMA.names, columns, strict=True):
        table = table.append_column(name, column)
    return table


def _compute_added_mask(
    events: dict[str, np.ndarray], categories: dict[str, np.ndarray], added_codes: list[str]
) -> np.ndarray:
    """Return a mask of the events that a source with `Tables.added_codes` did not read in format 1."""
    kinds = categories["kind"]
    is_early = (events["hours"] < 0) & ~(events["end_hours"] > 0) & ~np.isin(kinds, PERSISTENT_KINDS)[events["kind"]]
    is_added_code = pd.Index(categories["code"]).isin(added_codes)[events["code"]]
    return is_early | is_added_code | np.isin(kinds, ("rate", "procedure"))[events["kind"]]


def _canonicalize_variables(
    events: dict[str, np.ndarray], categories: dict[str, np.ndarray], schema: InputSchema
) -> None:
    """Replace the columns of `EventLabels`, and their categories, by `schema.resolve_labels`'s results."""
    names = EventLabels._fields
    indices, rows = factorize_rows([events[name] for name in names], [len(categories[name]) for name in names])
    raw_labels = list(map(EventLabels, *(categories[name][events[name][rows]] for name in names)))
    canonical_labels = list(map(schema.resolve_labels, raw_labels))
    if canonical_labels != raw_labels:
        for name, strings in zip(EventLabels._fields, zip(*canonical_labels, strict=True), strict=True):
            categories[name], codes = np.unique(np.array(strings, object), return_inverse=True)
            events[name] = codes[indices]


def encode_categories(column: pa.ChunkedArray, default: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of a dictionary `column` and its sorted categories. Null and "" become `default`."""
    encoded = column.unify_dictionaries().combine_chunks()
    strings = np.array([string or default for string in encoded.dictionary.to_pylist()] + [default], dtype=object)
    categories, codes = np.unique(strings, return_inverse=True)
    codes = codes.astype(np.min_scalar_type(-len(categories)))  # narrow codes are faster to copy
    if len(categories) == 1:
        return np.zeros(len(encoded), codes.dtype), categories
    return codes.take(encoded.indices.fill_null(len(strings) - 1).to_numpy()), categories
