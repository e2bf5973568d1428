"""Select a stay's measurements, and group them into one series for each concept, or else each variable and unit."""

import re
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import compress
from typing import Any, NamedTuple, TypedDict

import numpy as np

from vitimm_clinical.catalogue import CATALOGUES
from vitimm_clinical.catalogue_items import convert_and_validate_items, convert_text_values
from vitimm_core import EventArrays, Stay, find_concept, load_item_list

_HOURS_BEFORE_STAY = 24
_LABEL_COLUMNS = ("kind", "code", "variable", "concept_unit", "concept", "part")
_COMA_PARTS = ("gcs_eye", "gcs_verbal", "gcs_motor")
_LEVEL_PATTERN = re.compile(r"(?=.*[^\W\d_]).{1,60}")

type _Label = tuple[Any, ...]
"""The values of `_LABEL_COLUMNS`, and for a categorical result its text."""


class SeriesKey(NamedTuple):
    name: str
    unit: str
    concept: str = ""
    level: str = ""
    """For a categorical result, its text. The series then has the value 1 at each time of that result."""


class Measurements(TypedDict):
    """The result of `load`. Series `i` has `SeriesKey(*keys[i])` and `points[:, offsets[i]:offsets[i + 1]]`."""

    stay_id: str
    """`fit` counts stays by it, so that it stores no text that few stays have."""
    is_coded: bool
    """Whether the events have the codes of a dictionary, in which one label can denote several tests."""
    uses_catalogue: bool
    keys: list[tuple[str, str, str, str]]
    offsets: list[int]
    points: np.ndarray
    """Shape (3, point_count): hours since the stay's start, values, and the hours at which they became known."""


def extract_measurements(stay: Stay, variables: str | Sequence[str], is_legacy: bool) -> Measurements | None:
    """Return the valid measurements of `stay` that the option `variables` selects, or None if there are none.

    All other measurements are counted in `stay.dropped`. `is_legacy` reads them as format 1 did.
    """
    events = stay.event_arrays
    label_indices, labels = events.factorize(*_LABEL_COLUMNS)
    is_selected = [
        kind == "measurement" or (kind == "procedure" and concept != "") for kind, _, _, _, concept, _ in labels
    ]
    if not all(is_selected):
        events = events.select_rows(np.array(is_selected)[label_indices])
        label_indices, labels = events.factorize(*_LABEL_COLUMNS)
    if not labels:
        return None
    codes = [label[1] for label in labels]
    catalogue_name = "benchmark" if variables == "benchmark" else "paper"
    uses_catalogue = (is_legacy or variables == catalogue_name) and load_item_list(catalogue_name).applies_to(codes)
    is_coded = uses_catalogue or (not is_legacy and any(codes))
    raw_values, hours = events["value"], events["hours"]
    # MEDS stores float32, so casting first gives the same result from MEDS as from the raw tables.
    with np.errstate(over="ignore"):
        values = (raw_values if uses_catalogue else events["concept_value"]).astype(np.float32)
    known_hours = events["known_hours"] if "known_hours" in events else hours
    if is_legacy:
        hours = hours.astype(np.float32)

    is_raw_number = np.isfinite(raw_values)
    if uses_catalogue:
        keys = [SeriesKey(variable.name, variable.unit) for variable in CATALOGUES[catalogue_name]]
        convert_text_values(catalogue_name, codes, label_indices, values, events)
        series_indices, is_plausible = convert_and_validate_items(catalogue_name, codes, label_indices, values)
        if variables != catalogue_name:
            is_unmatched = series_indices < 0
            other_indices, other_keys = _assign_series(
                *events.select_rows(is_unmatched).factorize(*_LABEL_COLUMNS), True
            )
            series_indices[is_unmatched] = len(keys) + other_indices
            keys += other_keys
    else:
        is_plausible, is_level = np.isfinite(values) | ~is_raw_number, np.isnan(values) & ~is_raw_number
        if is_legacy or not np.count_nonzero(is_level):
            series_indices, keys = _assign_series(label_indices, labels, is_coded)
        else:
            series_indices, keys = _assign_series(*_add_text_labels(label_indices, labels, events, is_level), is_coded)
            values[np.array([bool(key.level) for key in keys])[series_indices]] = 1
    if not isinstance(variables, str):
        is_requested = np.array([find_requested_index(key, variables) is not None for key in keys], bool)
        series_indices[~is_requested[series_indices]] = -1

    keep_mask, kept_count, is_number = np.True_, len(hours), np.isfinite(values)
    first_hour = min(stay.window_start, 0 if is_legacy or uses_catalogue else -_HOURS_BEFORE_STAY)
    for reason, is_valid in (
        ("measurements of variables that are not selected", series_indices >= 0),
        ("measurements that are not numbers", is_number | is_raw_number),
        ("measurements before the stay", hours >= first_hour),
        ("implausible values", is_plausible & is_number),
    ):
        if np.count_nonzero(is_valid) < len(hours):
            keep_mask, previous_count = keep_mask & is_valid, kept_count
            kept_count = np.count_nonzero(keep_mask)
            stay.count_dropped(reason, previous_count - kept_count)
    if not kept_count:
        return None
    points = np.array([hours, values, known_hours], float)
    if kept_count < len(hours):
        series_indices, points = series_indices[keep_mask], points.compress(keep_mask, axis=1)
    if not (is_legacy or uses_catalogue) and isinstance(variables, str):
        series_indices, points = _add_coma_totals(keys, series_indices, points)
    order = compute_point_order(series_indices, points)
    if is_coded and not uses_catalogue:
        # A hospital's system copies a laboratory result to the chart under another code.
        is_new = np.r_[True, np.diff(series_indices[order]) != 0]
        is_new[1:] |= np.diff(points[:2, order]).any(axis=0)
        stay.count_dropped("repeats of a measurement", int(np.count_nonzero(~is_new)))
        order = order[is_new]
    counts = np.bincount(series_indices[order])
    present_indices = counts.nonzero()[0]
    return {
        "stay_id": stay.id,
        "is_coded": is_coded,
        "uses_catalogue": uses_catalogue,
        "keys": [keys[index][:] for index in present_indices.tolist()],
        "offsets": [0, *counts[present_indices].cumsum().tolist()],
        "points": points.take(order, axis=1),
    }


def compute_point_order(series_indices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the order by series and then by each row of `points`, of which the first has the hours."""
    # Sorting by value is the slow part, and only simultaneous points need it.
    narrow_indices = series_indices.astype(np.min_scalar_type(series_indices.max(initial=0)))  # for a radix sort
    order = np.lexsort((points[0], narrow_indices))
    series_indices, hours, is_tied = series_indices[order], points[0][order], np.zeros(len(order) + 1, bool)
    is_tied[1:-1] = (hours[1:] == hours[:-1]) & (series_indices[1:] == series_indices[:-1])
    if len(tied := (is_tied[1:] | is_tied[:-1]).nonzero()[0]):
        order[tied] = order[tied][np.lexsort((*points.take(order[tied], axis=1)[::-1], series_indices[tied]))]
    return order


def _add_coma_totals(
    keys: list[SeriesKey], series_indices: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add the Glasgow coma scale's total at each time that has all three parts. Its key is appended if it is new."""
    index_by_concept = {key.concept: index for index, key in enumerate(keys) if not key.level}
    if not all(concept in index_by_concept for concept in _COMA_PARTS):
        return series_indices, points
    parts = [points[:, series_indices == index_by_concept[concept]] for concept in _COMA_PARTS]
    parts = [part[:, np.lexsort(part[[1, 2, 0]])] for part in parts]  # of two results at one time, the first known
    hours = reduce(np.intersect1d, (part[0] for part in parts))
    matched = np.array([part[:, np.searchsorted(part[0], hours)] for part in parts])
    if "gcs" not in index_by_concept:
        index_by_concept["gcs"] = len(keys)
        keys.append(SeriesKey(get_concept_name("gcs"), "points", "gcs"))
    totals = [hours, matched[:, 1].sum(axis=0), matched[:, 2].max(axis=0)]
    return np.r_[series_indices, np.full(len(hours), index_by_concept["gcs"])], np.hstack([points, totals])


def find_requested_index(key: SeriesKey, requested_names: Sequence[str]) -> int | None:
    """Return the index of the first of `requested_names` that is the series' name, or a name of its concept."""
    for index, name in enumerate(requested_names):
        concept = find_concept(name) if key.concept else None
        if name.strip().casefold() in (key.name.casefold(), key.concept) or (concept and concept.id == key.concept):
            return index
    return None


@lru_cache(maxsize=4096)
def get_concept_name(concept_id: str) -> str:
    concept = find_concept(concept_id)
    return concept.name if concept and concept.id == concept_id else concept_id


def _add_text_labels(
    label_indices: np.ndarray, labels: list[_Label], events: EventArrays, is_level: np.ndarray
) -> tuple[np.ndarray, list[_Label]]:
    """Return the result of `EventArrays.factorize`, with the text appended to the label of each row that `is_level`."""
    text_indices, text_labels = events.select_rows(is_level).factorize(*_LABEL_COLUMNS, "text")
    label_indices, labels = label_indices.copy(), labels + text_labels
    label_indices[is_level] = len(labels) - len(text_labels) + text_indices
    is_used = np.bincount(label_indices) > 0
    return (is_used.cumsum() - 1)[label_indices], list(compress(labels, is_used.tolist()))


def _assign_series(
    label_indices: np.ndarray, labels: list[_Label], is_coded: bool
) -> tuple[np.ndarray, list[SeriesKey]]:
    """Return each row's index into a new list of the distinct keys of `labels`, and that list."""
    key_indices, keys, may_share_panel = _map_labels(tuple(labels), is_coded)
    if may_share_panel:
        # Simultaneous points of a panel are drawn in the order of their keys, and stored runs depend on this order.
        order = _sort_labels_by_appearance(label_indices, labels)
        key_indices, keys, _ = _map_labels(tuple(labels[index] for index in order), is_coded)
        key_indices = key_indices[np.argsort(order)]
    return key_indices[label_indices], list(keys)


@lru_cache(maxsize=4096)
def _map_labels(labels: tuple[_Label, ...], is_coded: bool) -> tuple[np.ndarray, tuple[SeriesKey, ...], bool]:
    """Return each label's index into the distinct keys, those keys, and whether two numeric keys may share a panel."""
    # A concept keeps the user's own name for it, unless it has several or the names are a dictionary's labels.
    names_by_concept: dict[str, str] = {}
    for _, _, name, _, concept, part, *_ in labels:
        if concept:
            is_own_name = not (is_coded or part) and names_by_concept.get(concept, name.strip()) == name.strip()
            names_by_concept[concept] = name.strip() if is_own_name else get_concept_name(concept)
    index_by_key: dict[SeriesKey, int] = {}
    key_indices = [
        index_by_key.setdefault(_make_series_key(label, names_by_concept.get(label[4])), len(index_by_key))
        for label in labels
    ]
    numeric_keys = [key for key in index_by_key if not key.level]
    concepts, names = (
        [key.concept for key in numeric_keys if key.concept],
        {key.name.casefold() for key in numeric_keys},
    )
    may_share_panel = len(names) < len(numeric_keys) or len(set(concepts)) < len(concepts)
    return np.array(key_indices, int), tuple(index_by_key), may_share_panel


@lru_cache(maxsize=16384)
def _make_series_key(label: _Label, concept_name: str | None) -> SeriesKey:
    _, _, name, unit, concept, part, text = (*label, "")[:7]
    if concept_name is None:
        name = f"{name.strip()} ({part:g})" if part else name.strip()
    level = " ".join(text.split()) if isinstance(text, str) and _LEVEL_PATTERN.fullmatch(text) else ""
    return SeriesKey(name if concept_name is None else concept_name, "" if level else unit, concept, level)


def _sort_labels_by_appearance(label_indices: np.ndarray, labels: list[_Label]) -> list[int]:
    """Return the order of `labels` by part, and then by the first rows that have their name, unit and concept."""
    first_seen_labels = [labels[index] for index in dict.fromkeys(label_indices.tolist())]
    names, units, concepts = (
        {value: rank for rank, value in enumerate(dict.fromkeys(label[column] for label in first_seen_labels))}
        for column in (2, 3, 4)
    )
    sort_keys = [(part, names[name], units[unit], concepts[concept]) for _, _, name, unit, concept, part, *_ in labels]
    return sorted(range(len(labels)), key=sort_keys.__getitem__)
