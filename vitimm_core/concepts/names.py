"""Normalization of variable names, column names and short texts, for matching."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=65536)
def normalize_name(name: str) -> str:
    """Return a key that ignores letter case, spaces, underscores and hyphens between words."""
    return re.sub(r"[\s_]|-(?=\w)", "", name.casefold())


def split_words(name: str) -> str:
    """Return `name` as lower-case words with single spaces: `ResultTime_UTC` becomes `result time utc`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().casefold()


@lru_cache(maxsize=65536)
def normalize_concept_name(name: str) -> str:
    """Return a key that also ignores punctuation, British spelling, and words for a blood specimen."""
    words = re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name).casefold().replace("haem", "hem"))
    return re.sub(r"\b(serum|plasma|whole blood|blood(?! (cell|pressure|sugar))|level)\b| ", "", words)
