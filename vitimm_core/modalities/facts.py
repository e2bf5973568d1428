"""Converts facts (static features, such as age and sex) to a sentence and to a feature vector."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from vitimm_core.stay import Facts

FACTS = "facts"
"""The name under which the facts appear among the modalities."""
CUTOFF_FACT = "hour of the cut-off"
"""The fact that each sample gains where the window slides, since its time axis does not show the hour."""
_HASH_PREFIX = "SHA256:"  # in upper case, which no case-folded level is
_MAX_LEVEL_COUNT = 32
_MIN_STAY_COUNT_PER_LEVEL = 3


def format_facts(facts: Facts) -> str:
    """Return a sentence such as "Patient: age 61, sex female.", or "" if `facts` is empty.

    It omits `CUTOFF_FACT`, so that the samples of a stay share a sentence, which is encoded once.
    """
    phrases = [
        f"{name.replace('_', ' ')} {value if isinstance(value, str) else format(value, '.4g')}"
        for name, value in facts.items()
        if name != CUTOFF_FACT
    ]
    return f"Patient: {', '.join(phrases)}." if phrases else ""


def hash_level(level: str, salt: str) -> str:
    """Return the form in which a shared run stores the rare, case-folded `level` of a feature."""
    return f"{_HASH_PREFIX}{salt}:{hashlib.sha256(f'{salt}{level}'.encode()).hexdigest()}"


def matches_level(value: str, level: str) -> bool:
    """Return whether a fact's `value` is the `level` of a feature, which may be from `hash_level`."""
    value = value.casefold()
    return value == level or (level.startswith(_HASH_PREFIX) and hash_level(value, level.split(":")[1]) == level)


class FactEncoder(BaseModel):
    """Standardizes numeric facts and one-hot encodes categorical ones."""

    numbers: dict[str, tuple[float, float]]
    """The (mean, std) of each numeric fact."""
    levels: list[tuple[str, str]]
    """The (fact name, case-folded value) of each one-hot feature."""

    @classmethod
    def fit(cls, training_facts: Sequence[Facts]) -> FactEncoder:
        """Fit on the facts of each training stay. Rare categorical values get no feature."""
        numbers, levels = {}, []
        for name in sorted({name for facts in training_facts for name in facts}):
            values = [facts[name] for facts in training_facts if name in facts]
            if numeric_values := [value for value in values if not isinstance(value, str)]:
                clipped = np.clip(numeric_values, *np.percentile(numeric_values, [1, 99]))  # robust to entry errors
                numbers[name] = (float(clipped.mean()), float(clipped.std()) or 1.0)
            counts = Counter(sorted(value.casefold() for value in values if isinstance(value, str)))
            common_levels = counts.most_common(_MAX_LEVEL_COUNT)
            levels += [(name, level) for level, count in common_levels if count >= _MIN_STAY_COUNT_PER_LEVEL]
        return cls(numbers=numbers, levels=levels)

    @property
    def feature_count(self) -> int:
        return 2 * len(self.numbers) + len(self.levels)

    def list_features(self) -> list[tuple[str, str | int]]:
        """Return each feature's fact, with its level; or, for a number, 0 for the z-score and 1 for the flag."""
        return [*((name, index) for name in self.numbers for index in range(2)), *self.levels]

    def get_levels(self, name: str) -> list[str]:
        """Return the values of the fact `name` that have a one-hot feature."""
        return [level for fact_name, level in self.levels if fact_name == name]

    def encode(self, facts: Facts) -> list[float]:
        """Return `feature_count` values: each number's z-score, clipped to ±5, and presence flag; then the one-hots."""
        features: list[float] = []
        for name, (mean, std) in self.numbers.items():
            value = facts.get(name, "")
            features += (0, 0) if isinstance(value, str) else (min(max((value - mean) / std, -5), 5), 1)
        return features + [matches_level(str(facts.get(name, "")), level) for name, level in self.levels]
