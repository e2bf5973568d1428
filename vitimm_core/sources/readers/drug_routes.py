"""Keeps a drug that is given by a non-systemic route, such as eye drops, from matching its ingredient's concept."""

from typing import NamedTuple

import polars as pl


class _Route(NamedTuple):
    word_pattern: str
    """Matches whole words of a route, a dose form or a drug's name."""
    term_pattern: str
    """Matches a whole term of a route: an abbreviation, an OMOP concept id or a SNOMED code."""


# `ConceptMatcher` gives no concept to a drug whose name contains one of these keys.
_LOCAL_ROUTES = {
    "ophthalmic": _Route(r"oph?th\w*|eyes?|(intra)?ocular|intravitreal", "oph?|o[uds]|4184451|54485002"),
    "otic": _Route("otic|ears?|auricular", "4023156|10547007"),
    "nasal": _Route("(intra)?nasal(ly)?|nostrils?|nares?", "nas?|nu|4262914|46713006"),
    "inhaled": _Route(r"inhal\w*|nebs?|nebuli\w*|respiratory tract", "ih|inhl?|45956874|40486069|447694001"),
    "rectal": _Route(r"rectal(ly)?|rectum|suppositor\w*", "pr|4290759|37161004"),
    "vaginal": _Route("(intra)?vaginal(ly)?", "vag|vg|pv|4057765|16857009"),
    "irrigation": _Route(r"irrig\w*", "irr"),
    "flush or lock": _Route("flush|lock|dwell", "35631981"),
    "topical or local": _Route(
        "topical(ly)?|cream|ointment|patch|(trans|intra)dermal|infiltration|perineural|epidural|intrathecal",
        "top|tp|td|id|ed|ext(ernal)?|cutaneous( route| use)?|periphnerve"
        "|4263689|4262099|4156706|4157761|4225555|6064005|45890007|72607000",
    ),
}


def mark_local_drugs(events: pl.DataFrame, route: pl.Expr, *names: str) -> pl.DataFrame:
    """Return `events`, where each drug with a non-systemic route has no `code`, and that route in its `variable`.

    A code often denotes the ingredient alone. `route` gives each event's terms for its route, joined by `|`.
    `names` are columns, besides `variable`, whose text may state the route or the dose form.
    """
    keys = events.select(route=route, text=pl.concat_str(route, "variable", *names, separator="|", ignore_nulls=True))
    candidates = (
        pl.when(
            pl.col("text").str.contains(rf"(?i)\b({patterns.word_pattern})\b")
            | pl.col("route").str.contains(rf"(?i)(^|\|)\s*({patterns.term_pattern})\s*($|\|)")
        ).then(pl.lit(label))
        for label, patterns in _LOCAL_ROUTES.items()
    )
    labels = keys.unique().with_columns(label=pl.coalesce(candidates))
    label = pl.lit(keys.join(labels, keys.columns, "left", nulls_equal=True, maintain_order="left")["label"])
    is_labelled = pl.col("variable").str.to_lowercase().str.contains(r"\b" + label + r"\b")
    return events.with_columns(
        variable=pl.when(~is_labelled).then(pl.format("{} ({})", "variable", label)).otherwise("variable"),
        code=pl.when(label.is_null()).then("code"),
    )
