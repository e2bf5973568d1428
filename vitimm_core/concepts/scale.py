"""Detects, by its median, a variable whose values are not in the unit in which they were read."""

from shlex import quote

from vitimm_core.concepts.conversion import find_conversion
from vitimm_core.concepts.mapper import VariableMapping
from vitimm_core.concepts.vocabulary import Concept

_COMMON_UNITS = (
    "umol/L",
    "mmol/L",
    "nmol/L",
    "mg/dL",
    "g/L",
    "mg/L",
    "ng/L",
    "kPa",
    "/uL",
    "lb",
    "g",
    "inch",
    "m",
    "L",
)
_MIN_VALUE_COUNT = 20
_MAX_INDICATOR_ERROR_FRACTION = 0.01
_MEDIAN_TOLERANCE = 1.05
_MAX_MEDIAN_FACTOR = 2


def is_off_scale(mapping: VariableMapping, concept: Concept) -> bool:
    """Return whether the median is outside the concept's range, beyond what a few mistyped values explain."""
    if mapping.median is not None and concept.is_indicator and mapping.basis == "name":
        return mapping.masked_count > _MAX_INDICATOR_ERROR_FRACTION * mapping.count
    if mapping.median is None or fits_unit(mapping, concept, mapping.unit or concept.unit, not mapping.unit):
        return False
    if any(fits_unit(mapping, concept, unit) for unit in concept.mixed_units):
        return False
    return mapping.count >= _MIN_VALUE_COUNT or bool(list_fitting_units(mapping, concept))


def fits_unit(mapping: VariableMapping, concept: Concept, unit: str, needs_typical: bool = True) -> bool:
    """Return whether the median, read in `unit`, is in the typical range of `concept`, or else the plausible one."""
    conversion = find_conversion(unit, concept) if unit != concept.unit else None
    if mapping.median is None or (conversion is None and unit != concept.unit):
        return False
    bounds = (concept.typical if needs_typical else None) or concept.range
    median = conversion.apply(mapping.median) if conversion else mapping.median
    return bounds is None or bounds[0] / _MEDIAN_TOLERANCE <= median <= bounds[1] * _MEDIAN_TOLERANCE


def list_fitting_units(mapping: VariableMapping, concept: Concept) -> list[str]:
    """Return the common units in which the median is typical of `concept`."""
    return [unit for unit in dict.fromkeys((concept.unit, *_COMMON_UNITS)) if fits_unit(mapping, concept, unit)]


def find_nearest_unit(mapping: VariableMapping, concept: Concept, expected_median: float) -> str:
    """Return the common unit that brings the median nearest to `expected_median`, which is in the concept's unit.

    Return an empty string if none brings it within a factor of `_MAX_MEDIAN_FACTOR`.
    """
    factors = {}
    for unit in (concept.unit, *_COMMON_UNITS):
        if mapping.median and (conversion := find_conversion(unit, concept)):
            median = conversion.apply(mapping.median)
            factors[unit] = max(median / expected_median, expected_median / median)
    unit = min(factors, key=factors.__getitem__, default="")
    return unit if unit and factors[unit] <= _MAX_MEDIAN_FACTOR else ""


def describe_scale(mapping: VariableMapping, concept: Concept) -> tuple[str, list[str]]:
    """Return a sentence on an off-scale variable, and the flags that may give its unit."""
    name, (low, high) = mapping.variable, concept.typical or concept.range or (0, 0)
    cause = (
        f"'{name}' is on another scale than {concept.id}: its median is about {float(f'{mapping.median:.2g}'):g}"
        f"{mapping.unit and f' {mapping.unit}'}, where {low:g} to {high:g} {concept.unit} is expected."
    )
    if mapping.unit:
        cause += " If the data states that unit, correct it there."
    return cause, [format_flag("unit", name, unit) for unit in list_fitting_units(mapping, concept)[:1] or ["UNIT"]]


def format_flag(flag: str, name: str, value: str) -> str:
    return f"--{flag} {quote(f'{name}={value}')}"
