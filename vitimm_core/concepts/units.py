"""Parsing and comparison of the spellings of units. `conversion.py` converts values."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

_BLANK_UNITS = {"", "-", "none", "nounit", "na", "n/a", "nan", "null", "unknown"}
_PREFIX_EXPONENTS = {
    **{"": 0, "k": 3, "d": -1, "c": -2, "m": -3, "u": -6, "mc": -6, "n": -9, "p": -12, "f": -15},
    **{"kilo": 3, "deci": -1, "centi": -2, "milli": -3, "micro": -6, "nano": -9, "pico": -12},
}
_SPELLINGS = {
    "g": "g gm gram",
    "l": "l liter litre",
    "mol": "mol mole",
    "eq": "eq equivalent val",
    "osm": "osm osmol",
    "kat": "kat katal",
    "u": "u iu unit ie ui internationalunit",
    "pa": "pa pascal",
    "m": "m meter metre",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    "day": "d day 24h 24hr 24hour",
    "year": "a y yr year",
    "%": "% percent pct",
    "mmhg": "mmhg torr",
    "cmh2o": "cmh2o cmh20 cmwater",
    "celsius": "c cel celsius centigrade",
    "fahrenheit": "f fahrenheit",
    "lb": "lb lbav pound",
    "inch": "in ini inch inches",
}
_BASE_UNITS = {spelling: base for base, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_PREFIXABLE_UNITS = {"g", "l", "mol", "eq", "osm", "kat", "u", "pa", "m", "s"}
_DIMENSIONLESS_TERMS = "1 # b beat breath br insp resp cell count cnt point pt score ratio"
# Each spelling of a numerator or denominator, as (power of ten, base unit).
_TERMS: dict[str, tuple[int, str]] = {
    prefix + spelling + plural: (exponent, base)
    for spelling, base in _BASE_UNITS.items()
    if base in _PREFIXABLE_UNITS
    for prefix, exponent in _PREFIX_EXPONENTS.items()
    for plural in ("s", "")
    if not plural or len(spelling) > 2
}
_TERMS |= {
    spelling + plural: (0, base)
    for spelling, base in _BASE_UNITS.items()
    for plural in ("s", "")
    if not plural or len(spelling) > 1
}
_TERMS |= {word + plural: (0, "") for word in _DIMENSIONLESS_TERMS.split() for plural in ("s", "")}
_TERMS |= {"": (0, ""), "cc": (-3, "l"), "cm3": (-3, "l"), "mm3": (-6, "l"), "cumm": (-6, "l")}
_TERMS |= {"k": (3, ""), "thou": (3, ""), "thousand": (3, ""), "million": (6, ""), "giga": (9, "")}
_ABBREVIATIONS = {"bpm": "/min", "rpm": "/min", "min-1": "/min", "lpm": "l/min", "mg%": "mg/dl", "g%": "g/dl"}
_POWER_OF_TEN = re.compile(r"[x×*]?10(?:\^|\*\*?|e)(\d+)(.*)")
_SUPERSCRIPT_POWER = re.compile(r"10([⁰¹²³⁴-⁹]+)")
_MONOVALENT_IONS = re.compile(
    r"\b(sodium|na|potassium|k|chloride|cl|bicarbonate|bicarb|hco3|lactate|anion gap|base excess)\b"
)

UnitKey = tuple[int, tuple[str, ...]]


def are_units_equivalent(first: str, second: str, variable: str = "") -> bool:
    """Return whether equal numbers in `first` and `second` are equal quantities. A blank unit matches any.

    `variable` matters only for monovalent ions, where 1 mEq is 1 mmol.
    """
    if first == second or is_blank_unit(first) or is_blank_unit(second):
        return True
    is_monovalent = bool(_MONOVALENT_IONS.search(variable.casefold().replace("_", " ")))
    return not parse_unit(first, is_monovalent).isdisjoint(parse_unit(second, is_monovalent))


def is_blank_unit(unit: str) -> bool:
    """Return whether `unit` is empty or a placeholder, such as "n/a"."""
    return unit.casefold().replace(" ", "") in _BLANK_UNITS


def is_known_unit(unit: str) -> bool:
    """Return whether each term of `unit` is a unit that this module knows."""
    return any(set(bases) <= {"", *_SPELLINGS} for _, bases in parse_unit(unit, False))


def is_rate_unit(unit: str) -> bool:
    """Return whether `unit` is per unit of time, such as "mcg/kg/min"."""
    return any(not {"s", "min", "h", "day"}.isdisjoint(bases[1:]) for _, bases in parse_unit(unit, False))


def list_distinct_units(counts: Counter[str], variable: str) -> list[str]:
    """Return the most frequent spelling in `counts` of each unit of `variable`, by descending total count."""
    totals: Counter[str] = Counter()
    for unit in sorted(counts, key=lambda unit: (-counts[unit], unit)):
        if not is_blank_unit(unit):
            spelling = next((other for other in totals if are_units_equivalent(unit, other, variable)), unit)
            totals[spelling] += counts[unit]
    return [unit for unit, _ in totals.most_common()]


@lru_cache(maxsize=4096)
def parse_unit(unit: str, is_monovalent: bool) -> frozenset[UnitKey]:
    """Return each interpretation of `unit`, as a power of ten and the base units of its numerator and denominators."""
    text = unicodedata.normalize("NFKC", _SUPERSCRIPT_POWER.sub(r"10^\1", unit.replace("º", "°"))).casefold()
    text = re.sub(r"\bper\b", "/", text.replace("μ", "u").replace("_", " "))
    text = re.sub(r"[\s.°\[\](){}']|deg(rees?)?(?=[\s.]*[cf])", "", text)
    exponent, bases = 0, []
    for index, term in enumerate(_ABBREVIATIONS.get(text, text).split("/")):
        power = _POWER_OF_TEN.fullmatch(term)
        term = power[2] if power else term
        term_exponent, base = _TERMS.get(term, (0, term))
        exponent += (term_exponent + (int(power[1]) if power else 0)) * (-1 if index else 1)
        bases.append("mol" if base == "eq" and is_monovalent else base)
    keys = {(exponent, tuple(bases))}
    # In cell counts, a capital G, T or M abbreviates a power of ten.
    if count_exponent := {"G/L": 9, "G/l": 9, "T/L": 12, "T/l": 12, "M/uL": 12, "m/uL": 12}.get(unit.strip()):
        keys.add((count_exponent, ("", "l")))
    return frozenset(keys)
