import numpy as np
import pandas as pd
import pytest
import vitimm_clinical as clinical
from vitimm_clinical.grid import PANEL_INDICES_KEY

from vitimm_core import Stay, UserError
from vitimm_core.testing import check_modality, draw, tell

DEFAULT_EVENT = {"kind": "measurement", "variable": "", "code": "", "hours": 1.0, "end_hours": np.nan}
DEFAULT_EVENT |= {"value": np.nan, "unit": "", "text": ""}


def make_stay(*rows):
    return Stay("1", pd.DataFrame([DEFAULT_EVENT | row for row in rows]))


def copy_stay(stay, count):
    return [Stay(f"copy {index}", stay.events) for index in range(count)]


def make_item_rows(item_id, *values, **overrides):
    rows = [{"code": f"mimic/{item_id}", "value": value, "hours": hour} for hour, value in enumerate(values)]
    return [row | overrides for row in rows]


def make_named_rows(variable, *values, unit=""):
    return make_item_rows(0, *values, code="", variable=variable, unit=unit)


def render_panels(stay, train=None, **options):
    options = clinical.Options(**options)
    stats = clinical.fit([clinical.load(training_stay, options) for training_stay in train or [stay]], options)
    return {panel.name: panel for panel in clinical.render(clinical.load(stay, options), stats).panels}


def get_values(panel):
    return list(panel.series[0].y)


@pytest.mark.parametrize("rows", [make_item_rows(220045, 80, 90), make_named_rows("HR", 80, 90)])
def test_clinical_satisfies_the_plugin_contract(rows):
    check_modality("clinical", stays=[make_stay(*rows), Stay("absent")])


def test_fit_returns_the_keys_that_runs_store():
    options = clinical.Options()
    grid = clinical.fit([clinical.load(make_stay(*make_named_rows("HR", 80)), options)], options)
    assert list(grid) == ["cells", "columns", "places", "dropped", "concepts", "levels", "onset_concepts"]
    assert list(grid["cells"][0]) == ["name", "unit", "colour", "guides", "limits"]


def test_the_paper_preset_has_the_papers_grid():
    stay = make_stay(*make_item_rows(220045, 80), *make_item_rows(223901, 6), *make_item_rows(220050, 120))
    panels = render_panels(stay, **clinical.PRESETS["paper"])
    assert get_values(panels["NIBP systolic"]) == []
    assert len(panels) == 36
    assert list(panels).index("Heart rate") == 22
    assert (panels["Heart rate"].guides, panels["Heart rate"].limits) == ([60, 100], None)
    assert panels["GCS motor"].limits == (0.5, 6.5)


def test_an_implausible_value_is_counted_and_changes_no_pixel():
    clean = [*make_item_rows(220045, 80), *make_item_rows(220045, 82, hours=9)]
    stay_with_outlier = make_stay(*clean, *make_item_rows(220045, 10_000_000, hours=5))
    clinical.load(stay_with_outlier, clinical.Options())
    assert stay_with_outlier.dropped == {"implausible values": 1}
    expected = draw("clinical", make_stay(*clean), train=[make_stay(*clean)])
    assert np.array_equal(draw("clinical", stay_with_outlier, train=[stay_with_outlier]), expected)


def test_temperature_and_fio2_are_converted_by_magnitude():
    stay = make_stay(
        *make_item_rows(223761, 98.6, 37), *make_item_rows(223762, 37, 98.6), *make_item_rows(223835, 0.2, 40, 4, 1)
    )
    panels, paper_panels = render_panels(stay), render_panels(stay, variables="paper")
    assert get_values(paper_panels["Temperature"]) == pytest.approx([98.6] * 4)
    assert get_values(panels["Temperature"]) == pytest.approx([37] * 2)  # both items repeat the same two results
    assert get_values(panels["FiO2"]) == get_values(paper_panels["FiO2"]) == pytest.approx([20, 40, 100])


def test_the_benchmark_has_seventeen_metric_variables():
    stay = make_stay(
        *make_item_rows(223761, 98.6),
        *make_item_rows(226531, 220),
        *make_item_rows(226707, 70),
        *make_item_rows(223835, 20),
    )
    panels = render_panels(stay, **clinical.PRESETS["metra"])
    assert len(panels) == 17
    first_values = [get_values(panels[name])[0] for name in ("Temperature", "Weight", "Height", "FiO2")]
    assert first_values == pytest.approx([37, 99.79, 177.8, 0.2], abs=0.01)


def make_stay_with_refill_and_manual_pressure(*other_rows):
    refill_texts = [(223951, "Normal <3 Seconds"), (224308, "Abnormal >3 Seconds"), (224308, "Comment")]
    rows = [
        make_item_rows(item_id, np.nan, text=text, hours=hour)[0] for hour, (item_id, text) in enumerate(refill_texts)
    ]
    return make_stay(*rows, *make_item_rows(227242, 67, 900), *other_rows)


def test_the_benchmark_reads_capillary_refill_and_manual_diastolic_pressure():
    stay = make_stay_with_refill_and_manual_pressure(*make_item_rows(220180, 55, hours=3))
    panels_by_name = render_panels(stay, variables="benchmark")
    assert len(panels_by_name) == 17
    assert get_values(panels_by_name["Capillary refill"]) == [0, 1]
    assert get_values(panels_by_name["Diastolic BP"]) == [67, 55]


def test_a_grid_fitted_without_the_merged_items_ignores_them():
    options = clinical.Options(variables="benchmark")
    data = clinical.load(make_stay_with_refill_and_manual_pressure(*make_item_rows(220180, 55)), options)
    grid = clinical.fit([data], options)
    grid[PANEL_INDICES_KEY] = {
        panel_spec["name"].casefold(): grid[PANEL_INDICES_KEY][panel_spec["name"].casefold()]
        for panel_spec in grid["cells"]
    }
    panels_by_name = {panel.name: panel for panel in clinical.render(data, grid).panels}
    assert (get_values(panels_by_name["Diastolic BP"]), get_values(panels_by_name["Capillary refill"])) == ([55], [])
    assert clinical.render(clinical.load(make_stay_with_refill_and_manual_pressure(), options), grid) is None


def test_coma_scores_use_the_numeric_value_and_no_total_is_derived():
    stay = make_stay(
        *make_item_rows(223901, 6, text="Obeys Commands"), *make_item_rows(223901, 6, text="6 Obeys Commands")
    )
    panels = render_panels(stay, variables="benchmark")
    assert (get_values(panels["GCS motor"]), get_values(panels["GCS total"])) == ([6, 6], [])


def test_a_coma_total_is_the_sum_of_three_simultaneous_parts():
    rows = [*make_item_rows(220739, 1, 4), *make_item_rows(223900, 1, 5), *make_item_rows(223901, 1)]
    assert get_values(render_panels(make_stay(*rows))["GCS"]) == [3]


def test_single_precision_gives_the_same_values():
    raw, meds = (make_stay(*make_item_rows(223762, value)) for value in (36.7, float(np.float32(36.7))))
    assert get_values(render_panels(raw)["Temperature"]) == get_values(render_panels(meds)["Temperature"])


def test_variables_all_adds_other_items_and_still_cleans_catalogue_items():
    stay = make_stay(*make_item_rows(220045, 80, 0), *make_item_rows(1, 120, 130, 999999, variable="Pacer rate"))
    panels = render_panels(stay, variables="all")
    assert {name: get_values(panels[name]) for name in panels} == {"Pacer rate": [120, 130], "Heart rate": [80]}


def test_non_mimic_variables_are_sorted_by_frequency_and_capped():
    stay = make_stay(
        *make_named_rows("b", 1), *make_named_rows("C", 1), *make_named_rows("A", 1), *make_named_rows("Z", 1, 2)
    )
    assert list(render_panels(stay, max_variables=3)) == ["Z", "A", "b"]
    options = clinical.Options(max_variables=3)
    assert list(clinical.fit([clinical.load(stay, options)], options)["dropped"].values()) == [1]


def test_letter_case_and_row_order_change_no_pixel():
    rows = [*make_named_rows("HR", 80, 90, 70), *make_named_rows("HR", 60), *make_named_rows("pH", 7.3, 7.4)]
    clean = make_stay(*rows)
    mixed = make_stay(*[row | {"variable": row["variable"].lower()} for row in rows[3:]], *rows[2::-1])
    assert np.array_equal(draw("clinical", mixed, train=[mixed]), draw("clinical", clean, train=[clean]))


def test_a_unit_is_refused_only_if_it_does_not_convert():
    training_stay = make_stay(*make_named_rows("Glucose", 90, 100, unit="mg/dL"))
    expected = draw("clinical", training_stay, train=[training_stay])
    for unit in ("MG/DL", "mg per dl", ""):
        stay = make_stay(*make_named_rows("Glucose", 90, 100, unit=unit))
        assert np.array_equal(draw("clinical", stay, train=[training_stay]), expected)
    molar_stay = make_stay(*make_named_rows("Blood sugar", 90 / 18.016, 100 / 18.016, unit="mmol/L"))
    assert np.array_equal(draw("clinical", molar_stay, train=[training_stay]), expected)
    with pytest.raises(UserError, match="'Glucose' is in mg/h here, and in mg/dL"):
        draw("clinical", make_stay(*make_named_rows("Glucose", 5, unit="mg/h")), train=[training_stay])


def test_on_mimic_a_label_that_names_two_tests_gets_a_panel_for_each_unit():
    rows = [*make_item_rows(1, 3, 4, variable="Eos", unit="%"), *make_item_rows(2, 0.2, variable="Eos", unit="K/uL")]
    assert list(render_panels(make_stay(*rows), variables="all")) == ["Eos (%)", "Eos (K/uL)"]


def test_a_list_selects_and_orders_and_a_typo_is_refused():
    stay = make_stay(*make_named_rows("HR", 1, 2), *make_named_rows("pH", 7), *make_named_rows("Temp", 37))
    assert list(render_panels(stay, variables=["PH", "hr"])) == ["pH", "HR"]
    with pytest.raises(UserError, match="tmp"):
        render_panels(stay, variables=["hr", "tmp"])


def test_a_stay_with_no_valid_measurement_is_absent_and_counted():
    stay = make_stay(*make_named_rows("Rhythm", np.nan, np.inf), {"variable": "HR", "value": 80, "hours": -25})
    assert clinical.load(stay, clinical.Options()) is None
    assert stay.dropped == {"measurements that are not numbers": 2, "measurements before the stay": 1}


def test_the_names_of_one_concept_share_a_panel_and_another_specimen_does_not():
    pressures = [*make_named_rows("SysABP", 120), *make_named_rows("NISysABP", 110)]
    assert get_values(render_panels(make_stay(*pressures))["Systolic BP"]) == [110, 120]
    blood, urine = (make_item_rows(item, 90, variable="Glucose", unit="mg/dL") for item in (50931, 51478))
    assert list(render_panels(make_stay(*blood, *urine))) == ["Glucose (mg/dL)", "Glucose"]


def test_each_frequent_level_gets_a_panel_of_ones_and_zeros():
    texts = ["Sinus", "VT", "sinus"]
    rows = [{"variable": "Rhythm", "text": text, "hours": hour} for hour, text in enumerate(texts)]
    rare_stay = make_stay({"variable": "Rhythm", "text": "Mr Smith is in AF"})
    panels = render_panels(make_stay(*rows), [*copy_stay(make_stay(*rows), 5), *[rare_stay] * 9])
    assert {name: get_values(panel) for name, panel in panels.items()} == {
        "Rhythm: Sinus": [1, 0, 1],
        "Rhythm: VT": [0, 1, 0],
    }


def test_coded_data_beyond_the_limit_keeps_its_concepts_and_names_the_rest():
    others = [row for item in (1, 2) for row in make_item_rows(item, 5, 6, variable=f"Alarm {item}")]
    stay, options = make_stay(*make_item_rows(220045, 80), *others), clinical.Options(max_variables=2)
    assert list(render_panels(stay, max_variables=2)) == ["Heart rate"]
    assert list(render_panels(stay, max_variables=2, variables="all")) == ["Alarm 1", "Heart rate"]
    assert "(Alarm 1, Alarm 2)" in next(
        iter(clinical.fit([clinical.load(item, options) for item in copy_stay(stay, 5)], options)["dropped"])
    )


def test_a_zero_is_left_out_of_an_indicator_that_training_records_only_when_it_is_one():
    stay = make_stay(*make_named_rows("Ventilated", 0, 1))
    assert get_values(render_panels(stay)["Ventilated"]) == [0, 1]
    assert get_values(render_panels(stay, [make_stay(*make_named_rows("MechVent", 1))])["MechVent"]) == [1]


def test_the_last_value_before_the_stay_is_drawn_at_hour_zero():
    training_stay = make_stay(*make_named_rows("Lactate", 1, 2, 4, 8))
    rows = [{"variable": "Lactate", "value": value, "hours": hour} for hour, value in ((-3, 1), (-0.5, 8), (0, 8))]
    earlier, at_start = (draw("clinical", make_stay(*items), train=[training_stay]) for items in (rows[:2], rows[2:]))
    assert np.array_equal(earlier, at_start)


def test_diagnoses_are_deduplicated_with_the_latest_first():
    diagnoses = [(-900, "Asthma"), (-900, "GOUT"), (-50, "Sepsis"), (-50, "Gout")]
    stay = make_stay(*[{"kind": "diagnosis", "hours": hours, "variable": title} for hours, title in diagnoses])
    assert tell("diagnoses", stay, train=[stay]) == "Diagnoses: Gout; Sepsis; Asthma."
    check_modality("diagnoses", stays=[stay, make_stay(*make_named_rows("HR", 80))])
