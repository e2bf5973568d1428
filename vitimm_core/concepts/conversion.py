"""Linear conversion of a value from its unit to a concept's unit."""

import html
import re
from typing import Any, NamedTuple

from vitimm_core.concepts.units import parse_unit
from vitimm_core.concepts.vocabulary import Concept

type Dimension = tuple[str, ...]
"""The base units of a numerator and its denominators."""

_PASCALS_PER_MMHG = 133.322387415
# Each base unit that is a multiple of another, as (factor, other base unit).
_MULTIPLES = {
    "s": (1 / 60, "min"),
    "h": (60.0, "min"),
    "day": (1440.0, "min"),
    "mmhg": (_PASCALS_PER_MMHG, "pa"),
    "cmh2o": (98.0665, "pa"),
    "mbar": (100.0, "pa"),
    "lb": (453.59237, "g"),
    "oz": (28.349523125, "g"),
    "ozav": (28.349523125, "g"),
    "inch": (0.0254, "m"),
    "%": (0.01, ""),
    "fraction": (1.0, ""),
}
_LABELS_OF_PURE_NUMBERS = {"ph", "units", "unit", "phunits", "u"}


class Conversion(NamedTuple):
    """`value * factor + offset` is in `unit`."""

    unit: str
    factor: float = 1.0
    offset: float = 0.0

    def apply(self, value: Any) -> Any:
        """Convert a number or an array."""
        return value * self.factor + self.offset


def find_conversion(unit: str, concept: Concept) -> Conversion | None:
    """Return the conversion from the non-blank `unit` to the unit of `concept`, or None if there is none.

    A drug's rate converts to micrograms (or its own unit, if that is no mass) per minute, and stays per kg if it is.
    """
    unit = html.unescape(unit)
    for spelling, value in concept.conversions.items():
        if parse_unit(spelling, False) & parse_unit(unit, False):
            return Conversion(concept.unit, *(value if isinstance(value, tuple) else (value,)))
    if concept.unit in ("pH", "points", "ratio") and re.sub(r"\W", "", unit.casefold()) in _LABELS_OF_PURE_NUMBERS:
        return Conversion(concept.unit)
    if concept.unit == "°C" and (0, ("fahrenheit",)) in parse_unit(unit, False):
        return Conversion(concept.unit, 1 / 1.8, -32 / 1.8)
    target_units = [concept.unit]
    if concept.drug_class:
        rate_unit = "mcg" if concept.unit in ("g", "mg") else concept.unit
        target_units += [f"{concept.unit}/kg", f"{rate_unit}/min", f"{rate_unit}/kg/min"]
    for target_unit in target_units:
        targets = _reduce_unit(target_unit, concept)
        for dimension, scale in _reduce_unit(unit, concept).items():
            if dimension in targets:
                return Conversion(target_unit, float(f"{scale / targets[dimension]:.12g}"))
    return None


def is_molar_unit(unit: str) -> bool:
    return any(bases[0] == "mol" for _, bases in parse_unit(unit, False))


def _reduce_unit(unit: str, concept: Concept) -> dict[Dimension, float]:
    """Return the size of `unit` in base units, for each of its interpretations."""
    unit, count = re.subn(r"/\s*100\s*m[lL]$", "/dL", unit)
    if not count and unit.strip() in ("mM", "uM", "µM", "μM"):
        unit = f"{unit.strip()[0]}mol/L"
    multiples = dict(_MULTIPLES)
    if concept.valence:
        multiples["eq"] = 1 / concept.valence, "mol"
    if concept.molar_mass and not concept.drug_class:
        multiples["g"] = 1 / concept.molar_mass, "mol"
    scales = {}
    for exponent, bases in parse_unit(unit, False):
        factors, reduced = zip(*(multiples.get(base, (1.0, base)) for base in bases), strict=True)
        scale = 10.0**exponent * factors[0]
        for factor in factors[1:]:
            scale /= factor
        dimension = ("",) if reduced == ("l", "l") else (reduced[0], *sorted(reduced[1:]))
        scales[dimension] = scale
    return scales
