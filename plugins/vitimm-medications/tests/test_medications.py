from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import vitimm_medications as medications

from vitimm_core import Stay, UserError
from vitimm_core.testing import check_modality, draw

FENTANYL, PROPOFOL, HEPARIN = 221744, 222168, 225152


def make_dose(drug, value, unit="mg", hours=1.0, end_hours=np.nan):
    variable, code = (drug, "") if isinstance(drug, str) else (f"Item {drug}", f"mimic/{drug}")
    amount = {"hours": hours, "end_hours": end_hours, "value": value, "unit": unit}
    return {"kind": "medication", "variable": variable, "code": code, "text": ""} | amount


def make_stay(*rows):
    return Stay("1", pd.DataFrame(rows))


def fit_and_render(stay, **options):
    options = medications.Options(**options)
    data = medications.load(stay, options)
    stats = medications.fit([data], options)
    return medications.render(data, stats), stats


def get_totals(chart):
    return {series.name: pytest.approx(series.y[-1]) for panel in chart.panels for series in panel.series}


@pytest.mark.parametrize("drug", [PROPOFOL, "Heparin"])
def test_medications_satisfies_the_plugin_contract(drug):
    check_modality("medications", stays=[make_stay(make_dose(drug, 5), make_dose(drug, 9, "mg", 2, 8)), Stay("absent")])


def test_the_papers_drugs_take_48_patches():
    stay = make_stay(make_dose(PROPOFOL, 5))
    assert draw("medications", stay, train=[stay], drugs="paper").shape == (96, 128, 3)


def test_fit_returns_the_keys_that_runs_store():
    _, stats = fit_and_render(make_stay(make_dose(PROPOFOL, 5)))
    assert list(stats) == ["panels", "units", "columns", "left_out", "dropped", "styles"]


def test_units_are_converted_and_extra_items_merged():
    fentanyl = [make_dose(FENTANYL, 50, "mcg"), make_dose(FENTANYL, 0.1), make_dose(225972, 25, "MCG")]
    stay = make_stay(*fentanyl, make_dose(FENTANYL, 1, "dose"), make_dose(227525, 500), make_dose(227525, 1, "grams"))
    assert get_totals(fit_and_render(stay)[0]) == {"Fentanyl": 175, "Calcium gluconate": 1.5}
    assert stay.dropped == {"doses in a unit that cannot be converted": 1}
    assert get_totals(fit_and_render(stay, drugs="paper")[0]) == {"Fentanyl": 175, "Calcium Gluconate (CRRT)": 1.5}


@pytest.mark.parametrize("seed", range(5))
def test_the_cumulative_dose_is_exact_at_any_hour(seed):
    rng = np.random.default_rng(seed)
    starts, lengths, amounts = rng.integers([-8, 0, 1], [36, 12, 100], (40, 3)).T.astype(float)
    doses = [
        make_dose(PROPOFOL, amount, "mg", start, start + length if length else np.nan)
        for start, length, amount in zip(starts, lengths, amounts, strict=True)
    ]
    chart, _ = fit_and_render(make_stay(*doses))
    (series,) = [series for panel in chart.panels for series in panel.series]

    def compute_expected_total(hour):
        return (amounts * np.clip((hour - starts) / np.maximum(lengths, 1e-9), 0, 1)).sum()

    for hour in rng.uniform(0, 48, 30):
        assert np.interp(hour, series.x, series.y) == pytest.approx(
            compute_expected_total(hour) - compute_expected_total(0)
        )


def test_the_text_lists_every_administered_drug_in_alphabetical_order():
    stay = make_stay(
        make_dose(PROPOFOL, 5), make_dose(HEPARIN, 5, "units"), make_dose(FENTANYL, 1), make_dose(221906, 0)
    )
    assert (
        medications.describe(medications.load(stay, medications.Options()))
        == "Medications: Fentanyl, Item 225152, Propofol."
    )


def test_a_stay_with_no_valid_dose_is_absent():
    stay = make_stay(make_dose(PROPOFOL, 0), make_dose(PROPOFOL, 5, "mg", -9, -2), make_dose(PROPOFOL, 5, "mg", 3, 2))
    assert medications.load(stay, medications.Options()) is None
    assert stay.dropped.total() == 3


def test_a_non_mimic_drug_is_matched_by_name_or_gets_its_own_panel():
    vancomycin = [make_dose("vancomycin", 1, "g"), make_dose("VANCOMYCIN", 500), make_dose("Vancomycin", 250, "")]
    stay = make_stay(make_dose("NORADRENALINE", 500, "µg"), *vancomycin, make_dose("Zinc", 1))
    chart, stats = fit_and_render(stay, max_panels=2)
    assert [panel.name for panel in chart.panels] == ["Antibiotics", "Vasopressors and Inotropes"]
    assert get_totals(chart) == {"Vancomycin": 1500, "Norepinephrine": 0.5}
    assert list(stats["dropped"].values()) == [1, 1]


def test_a_rate_is_summed_over_time_and_doses_with_no_amount_are_counted():
    # The rate of 0.1 lasts until the next row, and the last rate for 4 hours.
    rates = [make_dose("Levophed", rate, "mcg/kg/min", hour) for rate, hour in ((0.1, 1), (0, 3), (0.2, 10))]
    others = [make_dose("Heparin", 500, "units/h", 1, 4), make_dose("Aspirin", np.nan), make_dose("Aspirin", np.nan)]
    stay = replace(make_stay(*rates, *others), facts={"weight": 50.0})
    assert get_totals(fit_and_render(stay)[0]) == {"Norepinephrine": 3, "Heparin": 1500, "Aspirin": 2}
    assert not stay.dropped
    assert get_totals(fit_and_render(stay := make_stay(*rates))[0]) == {"Norepinephrine": 4.8}
    assert stay.dropped == {"missing weights for a rate per kg, taken as 80 kg": 2}


def test_a_run_of_format_1_sums_no_rates():
    stay = make_stay(make_dose("Dopamine", 5, "mcg/kg/min"), make_dose("Lasix", 20))
    assert get_totals(fit_and_render(stay, **medications.PRESETS["format_1"])[0]) == {"Furosemide (Lasix)": 20}
    assert stay.dropped == {"doses given as a rate, not an amount": 1}


def test_a_unit_that_cannot_be_converted_to_the_training_unit_is_refused():
    train, other = make_stay(make_dose("Heparin", 5, "units")), make_stay(make_dose("Heparin", 5, "mL"))
    expected = draw("medications", train, train=[train])
    assert np.array_equal(draw("medications", make_stay(make_dose("Heparin", 5, "[iU]")), train=[train]), expected)
    with pytest.raises(UserError, match="'Heparin' is in ml here, and in units"):
        draw("medications", other, train=[train])
