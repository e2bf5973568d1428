"""Reads whole timelines for the outcomes, one block of stays at a time. No cut-off applies here."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.data.cutoff import encode_categories, group_rows_by_block
from vitimm_core.data.cutoff.rule import FACT_KINDS
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import UserError

_COLUMN_NAMES = {name: name for name in ("stay", "kind", "variable", "concept", "text")}
_COLUMN_NAMES |= {name: name for name in ("hours", "known_hours", "end_hours")}
_COLUMN_NAMES |= {"value": "concept_value", "unit": "concept_unit"}


def list_concepts(dataset: PreparedDataset) -> set[str]:
    """Return the ids of the concepts for which `dataset` has a usable event."""
    return {item.concept for item in dataset.manifest.mappings if item.concept and item.count > item.masked_count}


def require_concepts(
    dataset: PreparedDataset, outcome: str, needs: Mapping[str, Collection[str]], advice: str = ""
) -> None:
    """Raise `UserError` that names each key of `needs` for which `dataset` has none of the concepts."""
    present = list_concepts(dataset)
    if missing := {name: concepts for name, concepts in needs.items() if present.isdisjoint(concepts)}:
        example = next(iter(next(iter(missing.values()))))
        raise UserError(
            f"--outcome {outcome} needs what the data lacks: {', '.join(missing)}. If the data has it under another "
            f'name, map that, as in --concept "NAME={example}"; --events FILE adds a table. {advice}'.rstrip()
        )


def iter_records(
    dataset: PreparedDataset, rows: np.ndarray, concepts: Collection[str] = (), variables: Collection[str] = ()
) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
    """Yield the rows of each block, and their timed events of `concepts` or `variables`, sorted by stay and time.

    `value` and `unit` are the converted ones.
    """
    for block_rows in group_rows_by_block(dataset, rows):
        events, masks = dataset.read_events(block_rows), []
        for column, names in (("concept", concepts), ("variable", variables)):
            codes, categories = encode_categories(events[column], "")
            masks.append(np.isin(categories, list(names))[codes])
        events = events.filter(np.any(masks, axis=0) & np.isfinite(events["hours"].to_numpy()))
        records = pd.DataFrame({name: _convert_column(events[column]) for name, column in _COLUMN_NAMES.items()})
        order = np.lexsort([records[name] for name in ("value", "hours", "stay")])
        yield block_rows, records.iloc[order].reset_index(drop=True)


def _convert_column(column: pa.ChunkedArray) -> np.ndarray | pd.Categorical:
    if not pa.types.is_dictionary(column.type):
        return column.to_numpy()
    return pd.Categorical.from_codes(*encode_categories(column, ""))


@dataclass(frozen=True)
class Timelines:
    """The records of one block of stays, as the clinical definitions read them."""

    rows: np.ndarray
    records: pd.DataFrame
    """As `iter_records` yields them."""
    weights: np.ndarray
    """For each stay of the dataset, in kg; NaN if it is unknown."""
    end_hours: np.ndarray
    """For each stay of the dataset; infinite if it is unknown."""

    def select_events(self, *concepts: str) -> pd.DataFrame:
        """Return the records of `concepts`, with or without a value."""
        return self.records[self.records["concept"].isin(concepts)]

    def select_values(self, *concepts: str) -> pd.DataFrame:
        return self.select_events(*concepts).dropna(subset="value")


def iter_timelines(dataset: PreparedDataset, rows: np.ndarray, concepts: Collection[str]) -> Iterator[Timelines]:
    """A stay's weight is its fact `weight` if that is plausible, and else its first record of a weight."""
    low, high = dataset.concept_matcher.vocabulary.concepts["weight"].range or (0, np.inf)
    weights = np.full(len(dataset.stays), np.nan)
    if name := next((name for name in (*dataset.fact_names, *dataset.labels) if name.casefold() == "weight"), None):
        numbers = pd.to_numeric(dataset.get_column(name), errors="coerce").astype(float)
        weights[:] = numbers.where(numbers.between(low, high))
    end_hours = dataset.stays["end_hours"].fillna(np.inf).to_numpy(float)
    for block_rows, records in iter_records(dataset, rows, [*concepts, "weight"], ["weight"]):
        is_weight = (records["concept"] == "weight") | records["kind"].isin(FACT_KINDS)
        first = records[is_weight & records["value"].between(low, high)].drop_duplicates("stay")
        weights[first["stay"]] = np.where(np.isnan(weights[first["stay"]]), first["value"], weights[first["stay"]])
        yield Timelines(block_rows, records, weights, end_hours)
