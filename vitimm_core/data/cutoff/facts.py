"""The facts that each sample sees: columns of the stays, and events of the kinds `fact` and `fact_update`."""

from collections import Counter
from functools import cache, partial
from typing import Any

import numpy as np

from vitimm_core.concepts.values import is_missing
from vitimm_core.data.cutoff.events import BlockEvents
from vitimm_core.data.cutoff.rule import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.stay import Facts

type FactColumns = dict[str, list[float | str | None]]


def build_facts(
    fact_columns: FactColumns, fact_events: BlockEvents, rows: np.ndarray, sample_hours: np.ndarray
) -> list[Facts]:
    """Return the facts of each sample. `fact_columns` has a value for each of `rows`.

    An event overrides a column. The first visible event of kind `fact` counts, and the last of kind `fact_update`.
    """
    events = fact_events.select_visible(rows, sample_hours)
    overrides: dict[int, dict[str, float | str | None]] = {}
    columns = (events[name].tolist() for name in ("sample", "kind", "variable", "value", "text"))
    for index, kind, name, value, text in zip(*columns, strict=True):
        if name not in overrides.setdefault(index, {}) or kind == "fact_update":
            overrides[index][name] = (text or None) if np.isnan(value) else value
    facts = []
    for index in range(len(rows)):
        values = {name: column[index] for name, column in fact_columns.items()} | overrides.get(index, {})
        facts.append({name: value for name, value in values.items() if value is not None})
    return facts


def read_fact_columns(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> FactColumns:
    """Return the values of each of `cutoff.facts` at `rows`, parsed by the schema. A missing column is omitted."""
    schema = cutoff.get_schema(dataset)
    cells = _get_fact_cells(dataset, rows, cutoff)
    return {name: list(map(cache(partial(schema.parse_fact, name)), column)) for name, column in cells.items()}


def count_unreadable_facts(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> Counter[str]:
    """Return, for each fact, the number of non-blank cells at `rows` that are implausible or not of its type."""
    schema = cutoff.get_schema(dataset)
    return Counter(
        name
        for name, column in _get_fact_cells(dataset, rows, cutoff).items()
        for cell in column
        if not is_missing(cell) and schema.parse_fact(name, cell) is None
    )


def _get_fact_cells(dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> dict[str, list[Any]]:
    schema, columns = cutoff.get_schema(dataset), [*dataset.fact_names, *map(str, dataset.labels.columns)]
    return {
        name: dataset.get_column(column).iloc[rows].tolist()
        for name in cutoff.facts
        if (column := schema.find_fact_column(name, columns)) is not None
    }
