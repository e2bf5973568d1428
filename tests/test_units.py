"""Equivalence of unit spellings."""

import itertools

import pytest

from vitimm_core.concepts.units import are_units_equivalent

SPELLINGS = [
    ["bpm", "/min", "1/min", "beats/min", "Beats per minute", "{beats}/min", "min-1", "insp/min", "BPM"],
    ["mg/dL", "mg/dl", "MG/DL", "mg / dL", "mg%", "milligrams per deciliter"],
    ["µmol/L", "μmol/l", "umol/L", "UMOL/L", "micromol/L", "mcmol/L"],
    ["mmol/L", "mmol/l", "millimole per litre"],
    ["ng/mL", "ug/L", "mcg/L", "µg/l"],
    ["mg/L", "ug/mL"],
    ["K/uL", "10^9/L", "10*3/uL", "x10E9/L", "×10⁹/L", "10^3/mm3", "thou/µL"],
    ["°C", "C", "degC", "Deg. C", "Cel", "℃", "ºC", "degrees Celsius", "Celsius"],
    ["°F", "degF", "[degF]", "Fahrenheit"],
    ["mmHg", "mm Hg", "mm[Hg]", "torr"],
    ["kPa", "kpa"],
    ["IU/L", "U/L", "units/L", "[IU]/L"],
    ["%", "percent"],
    ["mL", "ml", "cc"],
    ["mL/h", "ml/hr", "mL/hour"],
    ["mcg/kg/min", "µg/kg/min"],
    ["mg/kg/min"],
    ["g/dL"],
    ["g/L"],
    ["mEq/L", "meq/l"],
    ["s", "sec", "seconds"],
    ["ms", "msec"],
    ["kg", "Kg", "kilograms"],
    ["lb", "lbs", "[lb_av]"],
]


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda spellings: spellings[0])
def test_spellings_of_a_unit_are_equivalent_to_each_other_and_to_no_other_unit(spellings):
    for first, second in itertools.product(spellings, itertools.chain(*SPELLINGS)):
        assert are_units_equivalent(first, second) == (second in spellings), (first, second)


def test_milliequivalents_are_millimoles_only_for_monovalent_ions():
    assert are_units_equivalent("mEq/L", "mmol/L", "Serum_Sodium")
    assert not are_units_equivalent("mEq/L", "mmol/L", "Calcium")


def test_a_capital_g_is_giga_or_gram():
    assert are_units_equivalent("G/L", "10^9/L")
    assert are_units_equivalent("G/L", "g/L")
    assert not are_units_equivalent("g/L", "10^9/L")
