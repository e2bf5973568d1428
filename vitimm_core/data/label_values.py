"""Parses the values of a label column: positive and negative words, codes for unknown, and joined findings."""

import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

_MISSING_VALUES = {"", "na", "n/a", "nan", "null", "unknown", "?"}
_DEATH_WORDS = {"dead", "died", "death", "deceased", "expired", "verstorben", "décédé"}
_POSITIVE_WORDS = "1 true yes y t ja oui sí checked positive pos present abnormal case event malignant"
_NEGATIVE_WORDS = (
    "0 false no n f nein non unchecked negative neg absent normal control benign"
    " alive living lived survived survivor survival überlebt"
)
_KNOWN_TARGETS = dict.fromkeys([*_POSITIVE_WORDS.split(), *_DEATH_WORDS], 1.0)
_KNOWN_TARGETS |= dict.fromkeys(_NEGATIVE_WORDS.split(), 0.0)
_NEGATION = re.compile(r"(?:non[- _]?|(?:no|not|without)[- _])(.+)")
_SURVIVAL_WORDS = {"alive", "living", "survived", "survivor", "überlebt"}
_QUALIFIERS = {"no", "non", "not", "without", "free", "nicht", "or"}
_UNKNOWN_CODES = {"-1", "-9", "-99", "-999", "7", "8", "9", "77", "88", "98", "99", "888", "999", "9999"}
_UNKNOWN_WORDS = {"inconnu", "inconnue", "unbekannt", "desconocido", "sconosciuto", "onbekend", "unk"}
_UNKNOWN_WORDS |= {"missing", "not known", "not recorded", "not documented", "lost to follow-up"}
_NO_FINDING = {"no finding", "no findings", "none", "normal"}
UNAMBIGUOUS_SEPARATORS = r"[|;]"
ALL_SEPARATORS = r"[|;,+&/\n]| and "
"""Includes the separators that also occur within the name of a class."""


def normalize_label(value: object) -> str | None:
    """Return the canonical spelling of `value`, or None if it is missing."""
    text = "" if pd.isna(value) else str(value).strip().casefold().removesuffix(".0")
    return None if text in _MISSING_VALUES else text


def normalize_labels(column: pd.Series) -> pd.Series:
    """Apply `normalize_label` to `column`, once for each distinct value."""
    codes, values = pd.factorize(column)
    normalized = np.array([*map(normalize_label, values), None], dtype=object)
    return pd.Series(normalized[codes], index=column.index, dtype=object)


def compute_unlabelled_mask(labels: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of `labels` in which every column is missing."""
    return labels.apply(normalize_labels).isna().all(axis=1).to_numpy()


def list_classes(column: pd.Series) -> dict[str, str]:
    """Map each distinct normalized value of `column` to one of its spellings."""
    spellings = {normalize_label(value): value for value in column.unique()}
    return {key: value.strip() if isinstance(value, str) else key for key, value in spellings.items() if key}


def sort_classes(values: Iterable[str]) -> list[str]:
    """Sort normalized `values`: words alphabetically, then integers numerically."""
    return sorted(values, key=lambda value: (len(value) if value.isdigit() else 0, value))


def get_known_target(value: str) -> float | None:
    """Return 1 if the normalized `value` conventionally names an event, 0 if its absence, and None otherwise."""
    if value not in _KNOWN_TARGETS and (match := _NEGATION.fullmatch(value)) and match[1] in _KNOWN_TARGETS:
        return 1 - _KNOWN_TARGETS[match[1]]
    return _KNOWN_TARGETS.get(value)


def find_known_encoding(values: Collection[str]) -> dict[str, float] | None:
    """Map each of the normalized `values` to 1 or 0 if their meanings determine that, and else return None."""
    encoding = {value: target for value in values if (target := get_known_target(value)) is not None}
    if len(encoding) == len(values):
        is_one_sided = len(values) > 1 and len(set(encoding.values())) == 1
        # Normal, benign and malignant are three classes, whereas dead, expired and alive are two.
        has_grades = len(values) > 2 and bool({"benign", "malignant", "abnormal", "control"} & set(values))
        return None if is_one_sided or has_grades else encoding
    if len(values) == 2:
        for positive, negative in (tuple(values), tuple(values)[::-1]):
            is_negated = (match := _NEGATION.fullmatch(negative)) is not None and match[1] == positive
            is_phrase = mentions_death(positive) and _mentions_only(negative, _SURVIVAL_WORDS, _DEATH_WORDS)
            if is_negated or is_phrase or positive in _DEATH_WORDS or (positive, negative) == ("1", "-1"):
                return {positive: 1.0, negative: 0.0}
    return None


def is_known_binary_label(column: pd.Series) -> bool:
    """Return whether the values of `column` are a conventional binary label, or include a word for death."""
    values = list_classes(column).keys()
    has_encoding = bool(values) and find_known_encoding(values - find_unknown_codes(values)) is not None
    return has_encoding or bool(find_death_words(values))


def find_death_words(values: Collection[str]) -> set[str]:
    return _DEATH_WORDS.intersection(values)


def mentions_death(value: str) -> bool:
    """Return whether the normalized `value` is a phrase such as `died in icu`."""
    return _mentions_only(value, _DEATH_WORDS, _SURVIVAL_WORDS)


def _mentions_only(value: str, expected_words: set[str], opposite_words: set[str]) -> bool:
    words = set(re.findall(r"[^\W_]+", value))
    return bool(words & expected_words) and words.isdisjoint(opposite_words | _QUALIFIERS)


def find_unknown_codes(values: Collection[str]) -> set[str]:
    """Return the `values` that probably mean unknown, such as the 9 of an otherwise binary label coded 0/1/9.

    A word such as `inconnu` counts if there are at least two other values.
    """
    if (unknown_words := _UNKNOWN_WORDS.intersection(values)) and len(values) - len(unknown_words) > 1:
        return unknown_words
    codes = _UNKNOWN_CODES.intersection(values)
    return codes if set(values) - codes in ({"0", "1"}, {"1", "2"}) else set()


def list_joined_findings(column: pd.Series, separators: str) -> list[str]:
    """Return the findings of a column such as `Mass|Edema`, split at the pattern `separators`.

    The list is empty unless some finding occurs in two distinct values.
    """
    values = [_split_findings(value, separators) for value in list_classes(column).values()]
    findings = [finding for parts in values for finding in parts]
    spellings = {finding.casefold(): finding for finding in sorted(findings, reverse=True)}
    if len(spellings) == len(findings) or all(len(parts) < 2 for parts in values):
        return []
    return [spellings[key] for key in sorted(spellings) if key not in _NO_FINDING]


def compute_finding_indicator(column: pd.Series, finding: str) -> pd.Series:
    """Return 1 where a cell of `column` lists `finding`, 0 where it does not, and NaN where it is missing."""
    values, patterns = normalize_labels(column), (UNAMBIGUOUS_SEPARATORS, ALL_SEPARATORS)
    indicators = {
        value: any(finding.casefold() in _split_findings(value, pattern) for pattern in patterns)
        for value in values.dropna().unique()
    }
    return values.map(indicators).astype(float)


def _split_findings(text: str, separators: str) -> list[str]:
    parts = (part.strip(" []'\"") for part in re.split(separators, text))
    return [part for part in parts if part]
