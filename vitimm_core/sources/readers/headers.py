"""Normalization and matching of column headers.

A name pattern (for `has_name`) matches a whole header without punctuation. A word pattern (for `has_words`)
is searched in the header's words.
"""

import re
from collections.abc import Iterable

from vitimm_core.concepts.names import split_words

_TIME_UNIT_WORDS = {
    "seconds": r"seconds?\b|\bsecs?\b|\w s$",
    "minutes": r"minutes?\b|\bmins?\b",
    "hours": r"hours?\b|\bhrs\b|\w (h|hr)$",
    "days": r"days\b|\bday\b|\w d$",
}


def normalize_header(header: str) -> str:
    """Return the comparison key of `header`: `Stay ID`, `stay_id` and `StayId` all give `stayid`.

    Other punctuation is kept, so that `Na+` and `Na` remain distinct columns. Runs store these keys.
    """
    return re.sub(r"[\s_.\-\ufeff]", "", header).casefold()


def index_headers(headers: Iterable[str]) -> dict[str, str]:
    """Return a dict from each header's comparison key to the header."""
    return {normalize_header(header): header for header in headers}


def contains_header(headers: Iterable[str], name: str) -> bool:
    """Return whether one of `headers` has the comparison key of `name`."""
    return normalize_header(name) in map(normalize_header, headers)


def strip_punctuation(header: str) -> str:
    """Return the letters and digits of `header`, case-folded."""
    return re.sub(r"[\W_]", "", header).casefold()


def has_name(header: str, patterns: Iterable[str]) -> bool:
    """Return whether one of the regular expressions `patterns` matches all of `strip_punctuation(header)`."""
    key = strip_punctuation(header)
    return any(re.fullmatch(pattern, key) for pattern in patterns)


def has_words(header: str, pattern: str) -> bool:
    """Return whether the regular expression `pattern` occurs in `split_words(header)`."""
    return bool(re.search(pattern, split_words(header)))


def is_ignored(table_type: str, header: str, ignore: Iterable[str], alias: str = "") -> bool:
    """Return whether a value of `--ignore` is `header`, `TABLE_TYPE.header` or `ALIAS.header`."""
    names = [f"{prefix}.{header}" for prefix in ("", table_type, alias)]
    return any(contains_header(names, name) for name in ignore)


def get_named_time_unit(header: str) -> str | None:
    """Return the unit that `header` mentions (`seconds`, `minutes`, `hours` or `days`), or None."""
    return next((unit for unit, pattern in _TIME_UNIT_WORDS.items() if has_words(header, pattern)), None)
