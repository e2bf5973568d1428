"""Finds the strings of a fitted model that few patients' records hold, which an export for sharing must omit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.cutoff import Cutoff, encode_categories, read_study_field_cells
from vitimm_core.data.cutoff.pairs import group_rows_by_block
from vitimm_core.data.dataset import PreparedDataset

VALUE_PATTERN = re.compile(r"(?<=')[^']*(?=')|(?<=\")[^\"]*(?=\")|(?<== )[\w .-]+$|[\w.-]+")
"""What may be a value in a cohort rule: a quoted string, the rest after an operator, or a word."""
MIN_ID_LENGTH = 5
"""A shorter id, such as 12, cannot be told from a count or a code."""
_EVENT_COLUMNS = ("variable", "text", "code")


def iter_strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON `value`, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from iter_strings(item)


def find_rare_values(
    strings: Iterable[str],
    dataset: PreparedDataset,
    rows: np.ndarray,
    patient_groups: np.ndarray,
    cutoff: Cutoff,
    min_patient_count: int,
) -> list[str]:
    """Return those of `strings` that the records of at least one patient hold, and of fewer than `min_patient_count`.

    The records are the events' names, texts and codes, and the studies' texts and fields, of the stays at `rows`.
    `patient_groups` is parallel to `rows`. Strings are compared, and returned, as `normalize_name` gives them.
    """
    stay_rows, group_codes = np.unique(rows), np.zeros(len(dataset.stays), np.int64)
    group_codes[rows] = pd.factorize(patient_groups)[0]
    open_keys, groups_by_key = set(map(normalize_name, strings)) - {""}, defaultdict(set)

    def add_codes(cell_rows: np.ndarray, codes: np.ndarray, categories: Iterable[Any]) -> None:
        """Each cell is in the stay at `cell_rows`, and is the item of `categories` at `codes`."""
        keys = [normalize_name(str(cell)) for cell in categories]
        mask = np.array([key in open_keys for key in keys], bool).take(codes)
        pairs = np.sort(pd.unique(codes[mask].astype(np.int64) << 32 | group_codes[cell_rows[mask]]))
        open_codes, starts = np.unique(pairs >> 32, return_index=True)
        for code, code_pairs in zip(open_codes, np.split(pairs, starts)[1:], strict=True):
            groups_by_key[keys[code]].update((code_pairs[:min_patient_count] & 0xFFFFFFFF).tolist())
            if len(groups_by_key[keys[code]]) >= min_patient_count:
                open_keys.discard(keys[code])

    def add_cells(cells: pd.Series) -> None:
        """`cells` is indexed by stay row."""
        cells = cells.dropna()
        add_codes(cells.index.to_numpy(np.intp), *pd.factorize(cells))

    for block_rows in group_rows_by_block(dataset, stay_rows):
        events, mask = dataset.read_block(block_rows, _EVENT_COLUMNS)
        event_rows = events["stay"].to_numpy()[mask]
        for codes, categories in (encode_categories(events[name], "") for name in _EVENT_COLUMNS):
            add_codes(event_rows, codes[mask], categories)
    for cells in read_study_field_cells(dataset, stay_rows, cutoff).values():
        add_cells(cells)
    study_texts = dataset.studies["text"].set_axis(
        pd.Index(dataset.stays["stay_id"]).get_indexer(dataset.studies["stay_id"])
    )
    add_cells(study_texts[study_texts.index.isin(stay_rows)])
    return sorted(open_keys & groups_by_key.keys())


def find_rare_rule_values(rules: Iterable[str], dataset: PreparedDataset, min_patient_count: int) -> list[str]:
    """Return the normalized values in the cohort `rules` that name fewer than `min_patient_count` patients.

    It counts all stays of `dataset`, because a rule may exclude the very patients that it names.
    """
    keys = {normalize_name(value) for rule in rules for value in VALUE_PATTERN.findall(rule)}
    if not (keys := {key for key in keys if len(key) >= MIN_ID_LENGTH or key.isalpha()}):
        return []
    table = dataset.stays.merge(dataset.labels, "left", "stay_id", suffixes=("", "/label"))
    cells = table.select_dtypes(["object", "string", "category"]).set_axis(table["subject_id"].to_numpy()).stack()
    cells = cells.dropna().astype(str).map(normalize_name).droplevel(1)
    cells = cells[cells.isin(keys)]
    return sorted(
        key for key, patients in cells.groupby(cells).groups.items() if len(set(patients)) < min_patient_count
    )
