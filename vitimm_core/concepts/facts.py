"""The numeric facts whose values can be checked: age, weight and height."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.concepts.names import split_words
from vitimm_core.concepts.results import PLACEHOLDERS
from vitimm_core.concepts.vocabulary import load_vocabulary

_QUALIFIERS = {"at", "in", "on", "admission", "anchor", "patient", "body", "years", "year", "yrs", "y", "kg", "cm"}
_MAX_AGE = 120
_SHIFTED_AGES = (290, 330)
"""De-identification moves the birth of a patient over 89 to about 300 years before the first visit."""
_CAPPED_AGE = 90.0


def find_fact_concept(name: str, training_values: Sequence[float]) -> str:
    """Return `age`, `weight` or `height` if the fact has that name and is in years, kg or cm; else an empty string."""
    concept_id, values = " ".join(set(split_words(name).split()) - _QUALIFIERS), np.array(training_values, float)
    if concept_id not in ("age", "weight", "height") or not len(values):
        return ""
    if concept_id == "age":  # in days or months, ages also fill the gap below the shifted ones
        is_usual = np.mean((values > _MAX_AGE) & (values < _SHIFTED_AGES[0])) < 0.01 and np.median(values) < _MAX_AGE
    else:
        low, high = load_vocabulary().concepts[concept_id].typical or (0, 0)
        is_usual = low <= np.median(values) <= high
    return concept_id if is_usual else ""


def clean_fact(concept_id: str, value: float) -> float | None:
    """Return `value`, with a shifted age capped; or None if it is implausible."""
    if concept_id != "age":
        low, high = load_vocabulary().concepts[concept_id].range or (-np.inf, np.inf)
        return value if low <= value <= high else None
    if value < 0 or value in (999, *PLACEHOLDERS):
        return None
    return _CAPPED_AGE if _SHIFTED_AGES[0] <= value <= _SHIFTED_AGES[1] else value
