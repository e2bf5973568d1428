"""Reads the results of Observations and the doses of medications as `(value, unit, text)`."""

import math

from vitimm_core.sources.readers.fhir_resources import Resource, get_concept_name

type Result = tuple[float | None, str | None, str | None]

NO_RESULT: Result = (None, None, None)


def read_result(element: Resource) -> Result:
    """Return the `value[x]` of an Observation or of one of its components."""
    if quantity := element.get("valueQuantity"):
        return read_quantity(quantity)
    for key in ("valueInteger", "valueBoolean", "valueDecimal"):
        if element.get(key) is not None:
            return float(element[key]), None, None
    if text := element.get("valueString") or get_concept_name(element.get("valueCodeableConcept")):
        return _parse_text(str(text), None)
    for key, names, separator in (
        ("valueRange", ("low", "high"), "-"),
        ("valueRatio", ("numerator", "denominator"), ":"),
    ):
        if element.get(key):
            first, second = (element[key].get(name) or {} for name in names)
            if "value" in first and "value" in second:
                return None, _get_unit(first), f"{first['value']}{separator}{second['value']}"
            if key == "valueRange":
                return read_quantity(first | {"comparator": ">="} if first else second | {"comparator": "<="})
    return NO_RESULT


def read_quantity(quantity: Resource) -> Result:
    """Return a Quantity. With a comparator, it is a text such as `>15`."""
    if (number := quantity.get("value")) is None:
        return NO_RESULT
    return _parse_text(f"{quantity.get('comparator') or ''}{number}", _get_unit(quantity))


def read_rate(dosage: Resource) -> Result:
    """Return an administration's `rate[x]`. A rate with no unit is omitted, because it would pass for an amount."""
    if ratio := dosage.get("rateRatio"):
        amount, unit, _ = read_quantity(ratio.get("numerator") or {})
        duration, time_unit, _ = read_quantity({"value": 1} | (ratio.get("denominator") or {}))
        if amount is not None and duration and unit and time_unit:
            return amount / duration, f"{unit}/{time_unit}", None
    value, unit, _ = read_quantity(dosage.get("rateQuantity") or {})
    return (value, unit, None) if value is not None and unit else NO_RESULT


def _get_unit(quantity: Resource) -> str | None:
    """Prefer a UCUM code to the display text, but not a local code."""
    is_ucum = "unitsofmeasure" in (quantity.get("system") or "")
    unit = (is_ucum and quantity.get("code")) or quantity.get("unit") or quantity.get("code")
    return str(unit) if unit else None


def _parse_text(text: str, unit: str | None) -> Result:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    return (number, unit, None) if math.isfinite(number) and "_" not in text else (None, unit, text.strip() or None)
