"""Reads the items of a catalogue by their codes, with the published method's own conversions and ranges."""

from functools import cache

import numpy as np

from vitimm_clinical.catalogue import CATALOGUES
from vitimm_core import EventArrays, load_item_list

_PLACEHOLDER = 999_999


@cache
def _index_catalogue_codes(catalogue_name: str) -> dict[str, int]:
    """Map each event code to its variable's index in the catalogue."""
    index_by_name = {variable.name: index for index, variable in enumerate(CATALOGUES[catalogue_name])}
    return {code: index_by_name[name] for code, name in load_item_list(catalogue_name).names_by_code.items()}


@cache
def _get_plausible_ranges(catalogue_name: str) -> np.ndarray:
    """Return minima and maxima, of shape (2, variable_count + 1). Index -1, for unknown items, is unbounded."""
    ranges = [*(variable.plausible_range for variable in CATALOGUES[catalogue_name]), (-np.inf, np.inf)]
    return np.array(ranges, dtype=np.float32).T


def convert_text_values(
    catalogue_name: str, codes: list[str], code_indices: np.ndarray, values: np.ndarray, events: EventArrays
) -> None:
    """Fill `values`, which has an item for each of `events`, in place for the items that are recorded as text."""
    index_by_code = _index_catalogue_codes(catalogue_name)
    for index, variable in enumerate(CATALOGUES[catalogue_name]):
        if variable.text_values:
            is_item = np.array([index_by_code.get(code) == index for code in codes])
            indices = np.flatnonzero(is_item[code_indices] & np.isnan(values))
            texts = events.select_rows(indices)["text"]
            first_words = (str(text).strip().partition(" ")[0].casefold() for text in texts)
            values[indices] = [variable.text_values.get(word, np.nan) for word in first_words]


def convert_and_validate_items(
    catalogue_name: str, codes: list[str], code_indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert `values` in place. Return each row's index in the catalogue (or -1), and whether it is plausible."""
    index_by_code, factors = _index_catalogue_codes(catalogue_name), load_item_list(catalogue_name).factors_by_code
    series_indices = np.array([index_by_code.get(code, -1) for code in codes])[code_indices]
    values[:] = values * np.array([factors.get(code, 1.0) for code in codes])[code_indices]
    for index, variable in enumerate(CATALOGUES[catalogue_name]):
        if variable.convert_values:
            rows = np.flatnonzero(series_indices == index)
            values[rows] = variable.convert_values(values[rows].astype(float))
    minima, maxima = _get_plausible_ranges(catalogue_name)
    is_in_range = (values >= minima[series_indices]) & (values <= maxima[series_indices])
    return series_indices, is_in_range & (values != _PLACEHOLDER)
