"""The shape of a table, and the meaning of its doses, ids and labels, are inferred from its content."""

import numpy as np
import pandas as pd
import pytest
from sources.refusals import get_refusal, parse_first_answers, prepare_dataset
from sources.user_tables import get_visible_stays, list_visible_events

from vitimm_core.data.label_values import find_known_encoding

STAY_COUNT = 40
STAYS = pd.DataFrame({"stay_id": range(STAY_COUNT), "end": 100, "died": np.arange(STAY_COUNT) % 2})


def make_long_events(time_step):
    rng = np.random.default_rng(0)
    variables = [(70351, "Pulse", "bpm", 90), (21703, "Lactate", "mmol/L", 2)]
    rows = [
        (stay_id, hours + index * time_step, code, name, round(mean * rng.uniform(0.8, 1.2), 1), unit)
        for index, (code, name, unit, mean) in enumerate(variables)
        for stay_id in range(STAY_COUNT)
        for hours in (1, 20, 60)
    ]
    return pd.DataFrame(rows, columns=["stay_id", "time", "k", "what", "x", "u"])


def make_doses(**columns):
    doses = STAYS[["stay_id"]].assign(time=30, variable="Noradrenaline", kind="medication", value=0.5)
    return doses.assign(end=52 + 26 * STAYS["died"], **columns)


def parse_column_answers(message):
    arguments = parse_first_answers(message)
    assert set(arguments[::2]) == {"--column"}
    return dict(argument.split("=") for argument in arguments[1::2])


@pytest.mark.parametrize("time_step", [0, 0.5])
@pytest.mark.parametrize(
    ("dropped_columns", "expected_columns"),
    [
        ([], {"events.variable": "what", "events.value": "x", "events.unit": "u"}),
        (["u"], {"events.variable": "what", "events.value": "x"}),
        (["u", "what"], {"events.variable": "k", "events.value": "x"}),
    ],
)
def test_a_long_table_is_detected_under_any_headers(tmp_path, time_step, dropped_columns, expected_columns):
    data = {"stays": STAYS, "events": make_long_events(time_step).drop(columns=dropped_columns)}
    assert parse_column_answers(get_refusal(tmp_path, data)) == expected_columns
    events = list_visible_events(prepare_dataset(tmp_path, data, column=expected_columns))
    assert len(events) == 4 * STAY_COUNT
    assert len({event.variable for event in events}) == 2


def test_a_long_table_with_small_integer_codes_is_detected(tmp_path):
    events = make_long_events(0).drop(columns=["u", "what"])
    data = {"stays": STAYS, "events": events.assign(k=events["k"] % 10)}
    assert parse_column_answers(get_refusal(tmp_path, data)) == {"events.variable": "k", "events.value": "x"}


def test_a_wide_table_with_a_text_column_is_not_refused(tmp_path):
    rng = np.random.default_rng(0)
    events = make_long_events(0.5)[["stay_id", "time"]]
    flows = rng.choice([2, 40], len(events))
    events = events.assign(device=np.where(flows > 2, "high flow", "cannula"), flow=flows)
    events = events.assign(hr=rng.normal(80, 9, len(events)), sbp=rng.normal(120, 9, len(events)))
    dataset = prepare_dataset(tmp_path, {"stays": STAYS, "events": events})
    assert {event.variable for event in list_visible_events(dataset)} == {"device", "flow", "hr", "sbp"}


@pytest.mark.parametrize("columns", [{}, {"unit": "mg/Tag"}, {"unit": "mg"}])
def test_doses_that_may_not_be_totals_are_refused(tmp_path, columns):
    data = {"stays": STAYS, "events": make_doses(**columns)}
    answers = parse_column_answers(get_refusal(tmp_path, data))
    assert list_visible_events(prepare_dataset(tmp_path, data, column=answers)) == []
    events = list_visible_events(prepare_dataset(tmp_path, data, assume="doses-are-totals"))
    assert events[1].value == pytest.approx(0.5 * 18 / 48)


def test_totals_are_prorated_and_rates_are_not(tmp_path):
    totals = make_doses(value=22 + 26 * STAYS["died"])
    for doses, expected_value in ((totals, 18), (make_doses(unit="mcg/kg/min"), 0.5)):
        stays = get_visible_stays(prepare_dataset(tmp_path, {"stays": STAYS, "events": doses}))
        assert {stay.events["value"].item() for stay in stays.values()} == {expected_value}


def test_one_refusal_maps_a_patient_id_that_identifies_stays(tmp_path):
    stays = STAYS.rename(columns={"stay_id": "PatientID"}).assign(HospitalNumber=[f"H{n // 2}" for n in STAYS.index])
    events = stays[["PatientID"]].assign(time=1, variable="HR", value=80)
    data = {"stays": stays, "events": events}
    dataset = prepare_dataset(tmp_path, data, column=parse_column_answers(get_refusal(tmp_path, data)))
    assert dataset.stays["subject_id"].nunique() == STAY_COUNT // 2
    message = get_refusal(tmp_path, data, column={"stays.subject_id": "HospitalNumber"})
    assert message.endswith("--column stay_id=PatientID")


@pytest.mark.parametrize(
    ("values", "expected_targets"),
    [
        (["died in icu", "discharged alive"], [1, 0]),
        (["died in icu", "died on ward"], None),
        (["death or ventilation", "not alive"], None),
        (["died in icu", "discharged alive", "died on ward"], None),
    ],
)
def test_phrases_for_death_and_survival_are_a_binary_label(values, expected_targets):
    assert find_known_encoding(values) == (expected_targets and dict(zip(values, expected_targets, strict=True)))


def test_prepare_proposes_to_ignore_a_placeholder_time_and_asks_for_no_label(tmp_path):
    stays = STAYS.assign(ward="a", Gender="F", Edad=60, Sexo=["H", "M"] * (STAY_COUNT // 2))
    events = STAYS[["stay_id"]].assign(time=1, variable="BP", value="120/80", valid_until="2100-12-31 00:00")
    data = {"stays": stays, "events": events}
    assert parse_first_answers(get_refusal(tmp_path, data)) == ["--ignore", "valid_until"]
    manifest = prepare_dataset(tmp_path, data, ignore="valid_until").manifest
    assert {mapping.concept: mapping.count for mapping in manifest.mappings}["diastolic_bp"] == STAY_COUNT
    hints = [column.note for column in manifest.columns if column.note.startswith("--")]
    assert hints == ["--column sex=Gender", "--column age=Edad", "--fact Sexo"]


@pytest.mark.parametrize("codes", [["H", "M"], ["m", " h"]])
def test_prepare_refuses_m_beside_h_as_sex(tmp_path, codes):
    events = STAYS[["stay_id"]].assign(time=1, variable="Pulse", value=80)
    message = get_refusal(tmp_path, {"stays": STAYS.assign(sex=codes * (STAY_COUNT // 2)), "events": events})
    assert "M may mean mujer" in message
    assert parse_first_answers(message) == ["--ignore", "stays.sex"]
