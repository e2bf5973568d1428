"""`aki`, `sepsis`, `vasopressors`, `ventilation` and rules over concepts, on planted timelines."""

import numpy as np
import pandas as pd
import pytest
from test_docs import read_code_block
from test_outcomes import select_samples

from vitimm_core import UserError
from vitimm_core.tasks.outcomes.labels import get_onset_column

UNITS = {"creatinine": "mg/dL", "bilirubin": "mg/dL", "platelets": "K/uL", "pao2": "mmHg", "fio2": "%"}
UNITS |= {"mean_bp": "mmHg", "urine_output": "mL", "norepinephrine": "mcg/kg/min", "dopamine": "mcg/kg/min"}
NORMAL_VALUES = {
    "creatinine": 0.8,
    "bilirubin": 0.5,
    "platelets": 250,
    "pao2": 100,
    "fio2": 21,
    "mean_bp": 80,
    "gcs": 15,
}
NORMAL_EVENTS = [(name, 0.5, value) for name, value in NORMAL_VALUES.items()]
INFECTION = [("culture", 60, 1), ("vancomycin", 61, 1000, "mg")]
DRUGS = ("norepinephrine", "dopamine", "vancomycin", "vasopressin")


def build_tables(timelines):
    """Each event is (variable, hour, value), and optionally its unit and its end."""
    rows = [
        (stay_id, name, hour, value, rest[0] if rest else UNITS.get(name, ""), rest[1] if rest[1:] else np.nan)
        for stay_id, events in timelines.items()
        for name, hour, value, *rest in [("heart_rate", 1, 80), *events]
    ]
    events = pd.DataFrame(rows, columns=["stay_id", "variable", "time", "value", "unit", "end"])
    events["kind"] = np.where(events["variable"].isin(DRUGS), "medication", "measurement")
    return {"stays": pd.DataFrame({"stay_id": list(timelines), "end": 300.0, "weight": 80.0}), "events": events}


def find_onsets(timelines, outcome, **flags):
    """Return each stay's onset, with None if it has none. A stay whose onset is at or before hour 0 is absent."""
    cohort = select_samples(build_tables(timelines), outcome=outcome, within=1, hours=0, time_unit="hours", **flags)
    hours = get_onset_column(cohort)["onset_hours"]
    return {
        stay_id: None if np.isnan(hour) else hour for stay_id, hour in zip(cohort.stays["stay_id"], hours, strict=True)
    }


def check_onsets(cases, outcome, common_events=()):
    timelines = {name: [*common_events, *events] for name, (events, _) in cases.items()}
    expected = {name: onset for name, (_, onset) in cases.items() if onset != "excluded"}
    assert find_onsets(timelines, outcome) == expected


def make_urine(volume, hours):
    return [("urine_output", hour, volume) for hour in hours]


def test_aki_follows_kdigo_at_its_boundaries():
    cases = {
        "0.3 in 48 h": ([("creatinine", 2, 0.9), ("creatinine", 50, 1.2)], 50),
        "0.3 in 49 h": ([("creatinine", 2, 0.9), ("creatinine", 51, 1.2)], None),
        "0.29": ([("creatinine", 2, 0.9), ("creatinine", 20, 1.19)], None),
        "26.5 umol/L": ([("creatinine", 2, 80, "umol/L"), ("creatinine", 20, 106.5, "umol/L")], 20),
        "1.5 times in 7 days": ([("creatinine", -100, 0.8), ("creatinine", 68, 1.2)], 68),
        "1.5 times, too late": ([("creatinine", -100, 0.8), ("creatinine", 69, 1.2)], None),
        "a fall": ([("creatinine", 2, 3.0), ("creatinine", 20, 1.0)], None),
        "on admission": ([("creatinine", -30, 1.0), ("creatinine", -2, 2.0)], "excluded"),
        "oliguria": (make_urine(200, range(1, 11)) + make_urine(39, range(11, 30)), 16),
        "0.5 mL/kg/h": (make_urine(40, range(1, 30)), None),
        "charted by shift": (make_urine(400, range(8, 50, 8)), None),
        "uncharted": (make_urine(100, [1, 2, 30, 31, 32]), None),
    }
    check_onsets(cases, "aki")


def test_aki_matches_an_independent_implementation():
    rng, timelines, expected = np.random.default_rng(0), {}, {}
    for stay_id in map(str, range(80)):
        creatinine = {int(hour): int(rng.integers(8, 13)) for hour in rng.choice(np.arange(4, 280, 4), 5, False)}
        urine_hours = np.cumsum(rng.choice([1, 2, 4, 12, 13], 20, p=[0.5, 0.2, 0.2, 0.05, 0.05])).tolist()
        urine, hourly_volumes, onsets = [], {}, []
        for start, stop in zip([0, *urine_hours], urine_hours, strict=False):
            rate = int(rng.integers(30, 120))
            urine.append(("urine_output", stop, rate * (stop - start)))
            hourly_volumes |= dict.fromkeys(range(start + 1, stop + 1), rate if stop - start <= 12 else np.nan)
            if sum(hourly_volumes.get(stop - age, np.nan) for age in range(6)) < 0.5 * 80 * 6:
                onsets.append(stop)
        for hour, value in creatinine.items():
            for earlier_hour, earlier_value in creatinine.items():
                age = hour - earlier_hour
                if (0 < age <= 48 and value - earlier_value >= 3) or (0 < age <= 168 and value >= 1.5 * earlier_value):
                    onsets.append(hour)
        timelines[stay_id] = urine + [("creatinine", hour, value / 10) for hour, value in creatinine.items()]
        expected[stay_id] = min(onsets, default=None)
    assert 10 < list(expected.values()).count(None) < 70
    assert find_onsets(timelines, "aki") == expected


def test_each_organ_of_sofa_can_give_the_onset_of_sepsis():
    ventilated = [("platelets", 1, 140), ("mechanical_ventilation", 40, 1)]
    low_ratio = [("fio2", 20, 40), ("pao2", 21, 100), ("fio2", 43, 80), ("pao2", 44, 70)]
    gcs_parts = [("gcs_eye", 70, 3), ("gcs_verbal", 70, 4), ("gcs_motor", 70, 5)]
    cases = {
        "healthy": ([], None),
        "one point": ([("platelets", 70, 100)], None),
        "platelets": ([("platelets", 70, 99)], 70),
        "bilirubin in SI": ([("bilirubin", 70, 34.2, "umol/L")], 70),
        "two organs": ([("creatinine", 50, 1.2), ("mean_bp", 73.5, 69)], 73.5),
        "two organs, 24 h apart": ([("creatinine", 50, 1.2), ("mean_bp", 74, 69)], None),
        "coma scale": (gcs_parts, 70),
        "incomplete coma scale": (gcs_parts[:2], None),
        "room air": ([("pao2", 70, 62)], 70),
        "oxygen": ([("pao2", 70, 140), ("fio2", 71, 50)], 70),
        "ventilated": ([*ventilated, ("pao2", 10, 60), *low_ratio], 44),
        "not ventilated": ([("pao2", 10, 60), *low_ratio], None),
        "urine": (make_urine(100, range(1, 31)) + make_urine(20, range(31, 70)), 54),
        "infusion": ([("norepinephrine", 70, 0.05, "mcg/kg/min", 71)], 70),
        "brief infusion": ([("norepinephrine", 70, 0.05, "mcg/kg/min", 70.5)], None),
        "rate by weight": ([("dopamine", 5, 400, "mcg/min", 70), ("dopamine", 70, 1201, "mcg/min", 72)], 70),
        "rate at the limit": ([("dopamine", 5, 400, "mcg/min", 70), ("dopamine", 70, 1200, "mcg/min", 72)], None),
        "amounts": ([("dopamine", 5, 1560, "mg", 70), ("dopamine", 70, 145, "mg", 72)], 70),
        "chronic": ([("creatinine", hour, 4) for hour in range(1, 100, 12)], None),
        "start of the window": ([("platelets", 12.5, 99)], 12.5),
        "before the window": ([("platelets", 11.5, 99)], None),
        "end of the window": ([("platelets", 84, 99)], 84),
        "after the window": ([("platelets", 84.5, 99)], None),
    }
    check_onsets(cases, "sepsis", NORMAL_EVENTS + INFECTION)


def test_sepsis_needs_an_antibiotic_and_a_culture_close_together():
    def make_infection(antibiotic_hour, culture_hour):
        return [("vancomycin", antibiotic_hour, 1000, "mg"), ("culture", culture_hour, 1)]

    cases = {
        "culture within 24 h": (make_infection(90, 114), 100),
        "culture too late": (make_infection(90, 115), None),
        "antibiotic within 72 h": (make_infection(162, 90), 100),
        "antibiotic too late": (make_infection(163, 90), None),
        "no culture": (make_infection(90, 90)[:1], None),
        "second infection": (make_infection(1, 1) + make_infection(90, 90), 100),
    }
    check_onsets(cases, "sepsis", [*NORMAL_EVENTS, ("platelets", 100, 40)])


def test_a_treatment_starts_at_its_first_record_of_use():
    vasopressors = {
        "infusion": ([("norepinephrine", 3, 0, "mcg/kg/min", 5), ("vasopressin", 9, 2, "units/h", 12)], 9),
        "on admission": ([("dopamine", -30, 5, "mcg/kg/min", 2)], "excluded"),
        "earlier episode": ([("dopamine", -40, 5, "mcg/kg/min", -30)], None),
    }
    check_onsets(vasopressors, "vasopressors")
    states = [("mechanical_ventilation", 2, 0), ("mechanical_ventilation", 7, 1)]
    check_onsets({"intubated": (states, 7), "never": (states[:1], None)}, "ventilation")


@pytest.mark.parametrize(
    ("outcome", "events", "message"),
    [
        ("aki", [], "lacks: creatinine"),
        ("ventilation", [], "lacks: mechanical_ventilation"),
        ("vasopressors", [], "lacks: a vasopressor"),
        ("sepsis", NORMAL_EVENTS, "lacks: cultures, antibiotics"),
        ("sepsis", NORMAL_EVENTS[1:] + INFECTION, "lacks: creatinine.*--assume unrecorded-organs-are-normal"),
        ("glucose > 10", [("Glucose", 2, 7, "mmol/L")], "as in 'glucose > 10 mmol/L'"),
        ("fio2 > 0.6", NORMAL_EVENTS, "would be read in %"),
        ("creatinine > 2 mmHg", NORMAL_EVENTS, "the data is in mg/dL"),
        ("dopamine > 5", [("dopamine", 1, 5, "mg", 2), ("dopamine", 3, 5, "mcg/kg/min", 4)], "State the unit"),
    ],
)
def test_data_that_cannot_support_an_outcome_is_refused_by_name(outcome, events, message):
    with pytest.raises(UserError, match=message):
        find_onsets({"a": events}, outcome)


def test_an_incomplete_definition_is_stated():
    tables = build_tables({"a": [("creatinine", 2, 1), ("creatinine", 70, 2), *INFECTION]})
    flags = {"within": 1, "hours": 0, "time_unit": "hours", "assume": "unrecorded-organs-are-normal"}
    assert "creatinine alone" in select_samples(tables, outcome="aki", **flags).notes.warnings[0]
    cohort = select_samples(tables, outcome="sepsis", **flags)
    assert "no pao2, fio2, platelets" in cohort.notes.warnings[0]
    assert get_onset_column(cohort)["onset_hours"].tolist() == [70]


def test_a_rule_over_a_concept_reads_every_name_and_unit():
    timelines = {
        "mass": [("Lactic acid", 3, 30, "mg/dL"), ("Lactic acid", 5, 45, "mg/dL")],
        "molar": [("Lactate", hour, value, "mmol/L") for hour, value in enumerate([1, 2, 4, 4.1], 1)],
        "placeholder": [("Lactate", 1, 9999, "mmol/L")],
    }
    assert find_onsets(timelines, "lactate > 4") == {"mass": 5, "molar": 4, "placeholder": None}
    assert find_onsets(timelines, "lactate >= 30 mg/dL") == {"mass": 3, "molar": 3, "placeholder": None}


def test_the_manuals_outcome_file_finds_its_onset(tmp_path):
    (tmp_path / "hypotension.py").write_text(read_code_block("docs/outcomes.md", "python"))
    pressures = [("MAP", hour, value, "mmHg") for hour, value in enumerate([60, 70, 64, 50], 1)]
    timelines = {"sustained": pressures, "brief": pressures[:3], "unmeasured": []}
    expected = {"sustained": 4, "brief": None, "unmeasured": None}
    assert find_onsets(timelines, str(tmp_path / "hypotension.py")) == expected


@pytest.mark.parametrize("outcome", ["aki", "sepsis", "creatinine > 2"])
def test_a_block_of_stays_with_no_records_of_the_outcome_is_negative(outcome):
    tables = build_tables({"measured": NORMAL_EVENTS + INFECTION, "unmeasured": []})
    tables["stays"]["age"] = [30, 70]
    flags = {"outcome": outcome, "within": 1, "hours": 0, "time_unit": "hours"}
    assert select_samples(tables, where="age > 50", **flags).sample_columns[f"{outcome} within 1 h"].tolist() == [0]
    assert not len(select_samples(tables, where="age > 80", **flags).rows)


def test_a_concept_takes_precedence_over_an_unmapped_variable_of_its_name():
    tables = build_tables({"a": [("Temperature", 2, 45, "grade"), ("Body temperature", 5, 102, "°F")]})
    flags = {"within": 1, "hours": 0, "time_unit": "hours"}
    cohort = select_samples(tables, outcome="temperature > 38.5", **flags)
    assert get_onset_column(cohort)["onset_hours"].tolist() == [5]
    assert "does not read the variable 'Temperature'" in cohort.notes.warnings[0]
