"""Matches the names and codes of units and visits against `--icu` and `--admission`."""

import re
from collections.abc import Iterable

import polars as pl

from vitimm_core.console import print_message
from vitimm_core.errors import UserError

_ICU_PATTERN = (
    r"(?i)\b([a-z]{1,4}icu|icu|ccu|itu)(\b|\d|_)|intensive (care|therapy)|critical care|coronary care"
    r"|intensivstation|réanimation|soins intensifs|cuidados intensivos|terapia intensiva"
)
_NOT_ICU_PATTERN = r"(?i)step.?down|intermediate|non.?icu|post.?icu|follow.?up|clinic\b|outreach|psychiatric"


def match_icu(description: pl.Expr, icu_option: str, icu_codes: Iterable[str]) -> pl.Expr:
    """Return whether `description`, the codes and names of a unit or visit, denotes an ICU according to `--icu`.

    `auto` matches `icu_codes` and the usual names of intensive care units.
    """
    if icu_option != "auto":
        return match_terms(description, [] if icu_option == "none" else icu_option.split(","))
    has_icu_name = description.str.contains(_ICU_PATTERN) & ~description.str.contains(_NOT_ICU_PATTERN)
    return match_terms(description, icu_codes) | has_icu_name.fill_null(False)


def match_terms(description: pl.Expr, terms: Iterable[str]) -> pl.Expr:
    """Return whether `description` contains one of `terms` as whole words, in any case."""
    escaped_terms = [re.sub(r"[^\w\s<>]", lambda match: pl.escape_regex(match[0]), term.strip()) for term in terms]
    pattern = "|".join(filter(None, escaped_terms)) or r"\z."
    return description.str.contains(rf"(?i)(^|[^\w-])({pattern})($|[^\w-])").fill_null(False)


def check_icu_intervals(intervals: pl.DataFrame, icu_option: str, descriptions: pl.Series) -> pl.DataFrame | None:
    """Return `intervals`, or None if the stays are whole admissions. Raise `UserError` if `--icu` matched nothing.

    The message lists the most frequent of the candidates' `descriptions`.
    """
    if len(intervals):
        return intervals
    if icu_option == "auto":
        print_message("No ICU stays were found, so each hospital admission is a stay. --icu names the ICUs.")
    elif icu_option != "none":
        examples = descriptions.drop_nulls().value_counts(sort=True).to_series().head(8).str.head(100).to_list()
        raise UserError(f"--icu {icu_option} matches no unit or visit. The most frequent are: {'; '.join(examples)}.")
    return None
