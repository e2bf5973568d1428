"""Conversion between the units of doses."""

import re
from functools import lru_cache
from typing import NamedTuple

_MILLIGRAMS_PER_UNIT = {"g": 1e3, "mg": 1.0, "mcg": 1e-3, "ng": 1e-6}
_SPELLINGS = {
    "g": ("gm", "gram", "grams"),
    "mg": ("milligram", "milligrams"),
    "mcg": ("ug", "μg", "microgram", "micrograms"),
    "units": ("u", "iu", "unit"),
    "mEq": ("meq",),
}
_UNIT_BY_SPELLING = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings}
_RATE_PATTERN = re.compile(r"(?:/|per)(24)?(s|sec|second|min|minute|h|hr|hour|d|day)(?=/|$)")
_HOURS_BY_INITIAL = {"s": 1 / 3600, "m": 1 / 60, "h": 1.0, "d": 24.0}


class RateUnit(NamedTuple):
    amount_unit: str
    hours: float
    """The length of its unit of time."""
    is_per_kilogram: bool


class UnitConversion(NamedTuple):
    unit: str
    factor: float
    """Multiplying an amount by this converts it to `unit`."""


@lru_cache(maxsize=4096)
def get_unit_conversion(unit: str, preferred_unit: str) -> UnitConversion | None:
    """Return the conversion to the unit in which doses in `unit` are summed, or None if `unit` is a rate.

    A mass converts to `preferred_unit` if that is a mass, or else to mg. Other units are only respelt.
    """
    key = re.sub(r"[\s.]", "", unit.casefold())
    if _RATE_PATTERN.search(key):
        return None
    key = _UNIT_BY_SPELLING.get(key, key)
    if key not in _MILLIGRAMS_PER_UNIT:
        return UnitConversion(key, 1.0)
    target_unit = preferred_unit if preferred_unit in _MILLIGRAMS_PER_UNIT else "mg"
    return UnitConversion(target_unit, _MILLIGRAMS_PER_UNIT[key] / _MILLIGRAMS_PER_UNIT[target_unit])


@lru_cache(maxsize=4096)
def parse_rate_unit(unit: str) -> RateUnit | None:
    """Return the parts of a unit such as mcg/kg/min, or None if `unit` is not a rate."""
    key = re.sub(r"[\s.]", "", unit.casefold())
    if (match := _RATE_PATTERN.search(key)) is None:
        return None
    amount_unit, kilogram_count = re.subn(r"(/|per)kg", "", _RATE_PATTERN.sub("", key, count=1))
    return RateUnit(amount_unit, _HOURS_BY_INITIAL[match[2][0]] * int(match[1] or 1), bool(kilogram_count))
