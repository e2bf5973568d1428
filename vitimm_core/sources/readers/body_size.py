"""Derives the facts `weight` and `height` for a format that records them only as measurements."""

from functools import cache, lru_cache

import polars as pl

from vitimm_core.concepts.matching import ConceptAnswers, ConceptMatcher
from vitimm_core.sources.readers.distinct_rows import factorize_rows

_FACT_NAMES = ("weight", "height")
_KEY_COLUMNS = ("variable", "code", "unit")
_CONVERSION_SCHEMA = {"fact": pl.String, **dict.fromkeys(("factor", "offset", "low", "high"), pl.Float64)}


def append_body_size_facts(events: pl.DataFrame) -> pl.DataFrame:
    """Return the measurements `events`, and an event of the kind `fact` for each weight (kg) and height (cm)."""
    _, keys = factorize_rows(events.select(_KEY_COLUMNS))
    rows = [(*key, *conversion) for key in keys.rows() if (conversion := _find_conversion(*key))]
    conversions = pl.DataFrame(rows, dict.fromkeys(_KEY_COLUMNS, pl.String) | _CONVERSION_SCHEMA, orient="row")
    candidates = events.filter(pl.col("variable").is_in(conversions["variable"].to_list()))
    facts = candidates.join(conversions, _KEY_COLUMNS, nulls_equal=True).with_columns(
        kind=pl.lit("fact"), variable="fact", value=pl.col("value") * pl.col("factor") + pl.col("offset")
    )
    facts = facts.filter(pl.col("value").is_between("low", "high")).drop("code", "unit", *_CONVERSION_SCHEMA)
    return pl.concat([events, facts], how="diagonal")


@lru_cache(maxsize=2**16)
def _find_conversion(
    variable: str, code: str | None, unit: str | None
) -> tuple[str, float, float, float, float] | None:
    """Return the values of `_CONVERSION_SCHEMA`, or None unless the variable is a weight or height with a unit."""
    match = _build_matcher().match_variable(variable, code or "", unit or "", "measurement")
    concept, conversion = match.concept, match.conversion
    if concept and concept.id in _FACT_NAMES and concept.range and conversion and match.unit:
        return concept.id, conversion.factor, conversion.offset, *concept.range
    return None


@cache
def _build_matcher() -> ConceptMatcher:
    return ConceptMatcher(ConceptAnswers())
