"""Variables are mapped to concepts, converted and masked, each from its own row."""

import csv
import gzip
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_hospital import drop_variables, edit_stays, edit_variable, make_hospital, select_stays
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import Chart, Stay, UserError
from vitimm_core.concepts.conversion import find_conversion
from vitimm_core.concepts.matching import ConceptAnswers, ConceptMatcher
from vitimm_core.concepts.names import normalize_concept_name
from vitimm_core.concepts.vocabulary import load_vocabulary
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.modalities.validation import StaysToCheck

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

CONCEPTS = load_vocabulary().concepts
NEW_DATA = make_hospital(30, seed=1, prefix="new")
ATOMIC_MASSES = {"C": 12.011, "H": 1.008, "N": 14.007, "O": 15.999, "P": 30.974, "Cl": 35.45}
ATOMIC_MASSES |= {"Na": 22.99, "K": 39.098, "Ca": 40.078, "Mg": 24.305}
FORMULAS = {
    **{"lactate": "C3H6O3", "glucose": "C6H12O6", "creatinine": "C4H7N3O", "bun": "N2", "uric_acid": "C5H4N4O3"},
    **{"sodium": "Na", "potassium": "K", "chloride": "Cl", "magnesium": "Mg", "phosphate": "P", "ammonia": "NH3"},
    **{"cortisol": "C21H30O5", "triglycerides": "C57H104O6"},
    **dict.fromkeys(("calcium", "ionized_calcium"), "Ca"),
    **dict.fromkeys(("bilirubin", "direct_bilirubin"), "C33H36N4O6"),
    **dict.fromkeys(("cholesterol", "hdl", "ldl"), "C27H46O"),
}


def make_events(*rows):
    default = {"kind": "measurement", "code": "", "hours": 1.0, "value": np.nan, "unit": "", "text": ""}
    return Stay("1", pd.DataFrame([default | row for row in rows])).events


def train_run(frames, directory, **flags):
    return vitimm_core.train(frames, modality="clinical", label="died", model="trees", out=directory / "run", **flags)


def predict(run, frames, **flags):
    return vitimm_core.predict(run, frames, **flags)["probability"].to_numpy()


def convert_to_si(frames):
    for name, convert, new_name, unit in (
        ("Creatinine", lambda values: (values * 88.4).round(), "Creat", "µmol/L"),
        ("Lactate", lambda values: (values * 9.008).round(1), "Lactic acid", "mg/dL"),
        ("Temperature", lambda values: (values * 1.8 + 32).round(2), "Temp", "°F"),
        ("FiO2", lambda values: values / 100, "Fraction of inspired oxygen", ""),
        ("Heart rate", None, "Pulse", "/min"),
    ):
        frames = edit_variable(frames, name, convert, variable=new_name, unit=unit)
    return frames


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(make_hospital(), tmp_path_factory.mktemp("concepts"))


def test_each_loinc_code_has_its_check_digit():
    for code in (code for concept in CONCEPTS.values() for code in concept.loinc):
        digits = [int(digit) * (1 + index % 2) for index, digit in enumerate(reversed(code.replace("-", "")))]
        assert sum(digit // 10 + digit % 10 for digit in digits) % 10 == 0, code


def test_each_molar_mass_follows_from_a_formula():
    assert {key for key, concept in CONCEPTS.items() if concept.molar_mass} == {*FORMULAS, "hemoglobin"}
    for key, formula in FORMULAS.items():
        mass = sum(ATOMIC_MASSES[atom] * int(count or 1) for atom, count in re.findall(r"([A-Z][a-z]?)(\d*)", formula))
        assert CONCEPTS[key].molar_mass == pytest.approx(mass, rel=2e-4), key


def test_no_name_or_code_has_two_meanings():
    vocabulary = load_vocabulary()
    assert sum(not concept.drug_class for concept in CONCEPTS.values()) >= 80
    for concept in CONCEPTS.values():
        assert {
            vocabulary.concepts_by_name[normalize_concept_name(name)].id for name in (concept.name, *concept.names)
        } == {concept.id}
        assert {vocabulary.concepts_by_code[f"loinc/{code}"].id for code in concept.loinc} <= {concept.id}


def test_each_mimic_item_is_in_the_dictionary_with_a_convertible_unit(real_data):
    units = {}
    for path in ("icu/d_items.csv.gz", "hosp/d_labitems.csv.gz"):
        with gzip.open(real_data / "mimic-iv-demo" / path, "rt", encoding="utf-8") as file:
            units |= {int(row["itemid"]): row.get("unitname", "") for row in csv.DictReader(file)}
    for key, codes in load_vocabulary().code_systems["mimic"].concepts.items():
        concept = CONCEPTS[key]
        for unit in (units[code] for code in codes if isinstance(code, int)):
            assert unit in ("", "None") or concept.drug_class or concept.is_indicator or find_conversion(unit, concept)


@pytest.mark.parametrize(
    ("variable", "result", "unit", "concept", "expected"),
    [
        ("Creatinine", 88.4, "µmol/L", "creatinine", 1),
        ("creatinine_umol_l", 88.4, "", "creatinine", 1),
        ("Urea", 10, "mmol/L", "bun", 28),
        ("Urea", 60, "mg/dL", "", 60),
        ("Haemoglobin", 120, "g/L", "hemoglobin", 12),
        ("Serum calcium", 5, "mEq/L", "calcium", 10.02),
        ("PaO2", 10, "kPa", "pao2", 75),
        ("pO2", 40, "mmHg", "", 40),
        ("Hct", 0.4, "L/L", "hematocrit", 40),
        ("WBC", 7000, "/mm3", "wbc", 7),
        ("Temp", 37, "degF", "temperature", 37),
        ("Lactate", ">15", "mmol/L", "lactate", 15),
        ("Lactate", "inf", "", "lactate", 40),
        ("Marker", "<0,01", "", "", 0.01),
        ("SpO2", "95%", "", "spo2", 95),
        ("K", "6.8 H", "mmol/L", "potassium", 6.8),
        ("Glucose", "5 mmol/L", "", "glucose", 90.08),
        ("Base excess", "(3.5)", "", "base_excess", -3.5),
        ("Base excess", "3.5-", "", "base_excess", -3.5),
        ("Ketones", "LARGE", "", "", 3),
        ("GCS motor", "6 Obeys Commands", "", "gcs_motor", 6),
        ("Lactate", "haemolysed", "", "lactate", np.nan),
        ("Lactate", "3-5", "", "lactate", np.nan),
        ("HR", 10_000_000, "bpm", "heart_rate", np.nan),
        ("Marker", 999_999, "", "", np.nan),
        ("Pain score", "7/10", "", "", 7),
        ("GCS", "14/15", "", "gcs", 14),
        ("GCS", "10T", "", "gcs", 10),
        ("FiO2", "RA", "", "fio2", 21),
        ("FiO2", "Room air", "fraction", "fio2", 21),
        ("Vancomycin", 15, "mg/L", "", 15),
    ],
)
def test_a_result_is_parsed_converted_or_masked(variable, result, unit, concept, expected):
    row = {"variable": variable, "unit": unit, "text" if isinstance(result, str) else "value": result}
    event = make_events(row).iloc[0]
    assert (event["concept"], event["concept_value"]) == (concept, pytest.approx(expected, rel=1e-3, nan_ok=True))
    assert event[list(row)].to_dict() == row


@pytest.mark.parametrize(
    ("name", "concept"),
    [
        ("VANCOMYCIN 1 G IVPB", "vancomycin"),
        ("Norepinephrine", "norepinephrine"),
        ("erythromycin ophthalmic ointment", ""),
        ("Dexamethasone sodium phosphate", ""),
        ("DEXAMETHASONE SODIUM PHOSPHATE 4 MG/ML", ""),
        ("lidocaine-epinephrine", ""),
        ("Lidocaine with epi", ""),
        ("Bupivacaine-epinephrine", ""),
        ("Phenylephrine 10 mg tablet", ""),
        ("Phenylephrine PO", ""),
        ("Phenylephrine-guaifenesin", ""),
        ("EPINEPHrine 0.3 mg IM", ""),
        ("EPINEPHrine(Adrenalin)STD 4 mg Sodium Chloride 0.9% 250 ml", "epinephrine"),
        ("PHENYLEPHRINE HCL 10 MG/ML IJ SOLN", "phenylephrine"),
        ("Metoprolol 25 mg tablet", "metoprolol"),
    ],
)
def test_an_order_has_the_one_systemic_drug_that_it_names(name, concept):
    assert make_events({"kind": "medication", "variable": name})["concept"].item() == concept


def test_an_ingredients_code_does_not_make_eye_drops_a_vasopressor():
    rows = [{"variable": name, "code": "omop/1135766"} for name in ("Phenylephrine 2.5% ophthalmic", "D17")]
    events = make_events(*(row | {"kind": "medication"} for row in rows))
    assert dict(zip(events["variable"], events["concept"], strict=True)) == {
        "Phenylephrine 2.5% ophthalmic": "",
        "D17": "phenylephrine",
    }


def test_an_outcome_prints_each_warning_once_and_names_a_doubtful_drug(tmp_path, capsys):
    frames, names = make_hospital(12), ["Norepinephrine", "Phenylephrine-guaifenesin"]
    doses = {"stay_id": ["0", "1"], "time": 50, "variable": names, "value": 2, "unit": "mg", "kind": "medication"}
    frames["events"] = pd.concat([frames["events"].assign(kind="measurement"), pd.DataFrame(doses)])
    for outcome in ("aki", "vasopressors"):
        vitimm_core.prepare(frames, out=tmp_path / outcome, outcome=outcome, within=12, hours=12)
    output = capsys.readouterr().out
    assert output.count("creatinine alone") == output.count("combination products: Phenylephrine-guaifenesin") == 1
    assert "--concept Phenylephrine-guaifenesin=phenylephrine" in output


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Urine ketones", None),
        ("Urine sodium", None),
        ("Temperature location", None),
        ("Urine total", "urine_output"),
        ("Creatinine [Moles/volume] in Serum or Plasma", "creatinine"),
        ("Creatinine [Moles/volume] in Urine", None),
    ],
)
def test_another_specimen_or_an_attribute_is_not_suggested(name, expected):
    assert ConceptMatcher(ConceptAnswers()).suggest_concept(name) == CONCEPTS.get(expected)


def test_a_pair_is_drawn_as_two_series():
    events = make_events({"variable": "BP", "text": "120/80"})
    assert list(events["concept"]) == ["systolic_bp", "diastolic_bp"]
    assert [list(panel.series[0].y) for panel in Chart.from_events(events).panels] == [[120], [80]]


def test_a_chart_has_converted_values_unless_the_plugin_changed_them():
    events = make_events({"variable": "Lactate", "value": 13.5, "unit": "mg/dL"})
    (converted,), (edited,) = (Chart.from_events(item).panels[0].series for item in (events, events.assign(value=-2.0)))
    assert (converted.y[0], converted.unit, edited.y[0]) == (pytest.approx(1.5, abs=0.01), "mmol/L", -2)


def test_a_converted_amount_is_prorated_at_the_cutoff(tmp_path):
    doses = {
        "stay_id": ["0"],
        "time": 46,
        "end": 50,
        "variable": "Propofol",
        "value": 2,
        "unit": "g",
        "kind": "medication",
    }
    frames = make_hospital(12)
    frames["events"] = pd.concat([frames["events"].assign(kind="measurement"), pd.DataFrame(doses)])
    dataset = vitimm_core.prepare(frames, out=tmp_path / "data", assume="doses-are-totals")
    (stay,) = iter_visible_stays(dataset, [dataset.find_stay_row("0")], Cutoff())
    assert stay.events.query("concept == 'propofol'")[["value", "concept_value"]].to_numpy().tolist() == [[1, 1000]]


def test_other_units_and_usual_names_give_the_same_risks(run, tmp_path):
    expected = predict(run, NEW_DATA)
    assert np.ptp(expected) > 0.3
    assert predict(run, convert_to_si(NEW_DATA)) == pytest.approx(expected, abs=0.02)
    assert predict(run, select_stays(convert_to_si(NEW_DATA), ["new0"])) == pytest.approx(expected[:1], abs=0.02)
    lacking = predict(run, select_stays(drop_variables(NEW_DATA, "Lactate"), ["new0"]))
    assert predict(run, convert_to_si(NEW_DATA), without="Lactate")[0] == pytest.approx(lacking[0], abs=0.02)


def test_a_plausible_value_in_an_unstated_unit_is_refused_with_its_unit(run):
    frames = edit_variable(NEW_DATA, "Lactate", lambda values: values * 9.008, variable="Lactic acid", unit="")
    with pytest.raises(UserError, match=r"no unit for it.\s+--unit 'Lactic acid=mg/dL'"):
        predict(run, frames)
    assert predict(run, frames, unit="Lactic acid=mg/dL") == pytest.approx(predict(run, NEW_DATA), abs=0.02)


def test_another_source_is_refused_if_a_coded_variable_may_be_the_missing_one(run, monkeypatch):
    def list_answers(name):
        frames = edit_variable(NEW_DATA, "Heart rate", variable=name, code="omop/2000000123")
        events = frames["events"].fillna({"code": ""}).rename(columns={"time": "hours"})
        groups = events.assign(kind="measurement", text="").groupby("stay_id")
        sex = run.model.schema.facts["sex"].levels[0]
        stays = [Stay(key, rows.drop(columns="stay_id"), facts={"age": 60.0, "sex": sex}) for key, rows in groups]
        return [question.answers[0] for question in run.model.build_checked_samples(stays)[1].find_mismatches()]

    monkeypatch.setattr(StaysToCheck, "is_other_source", True)
    assert list_answers("PULSE") == ["--concept PULSE=heart_rate"]
    assert list_answers("Marker") == []


def test_a_fact_from_events_is_read_from_a_column_with_rename(tmp_path):
    frames = make_hospital()
    facts = frames["stays"][["stay_id"]].assign(time=0, variable="bmi", value=frames["stays"]["bmi"])
    tables = {"stays": frames["stays"].drop(columns="bmi"), "events": pd.concat([frames["events"], facts])}
    for path in vitimm_core.prepare(tables, out=tmp_path / "data").list_block_paths():
        table = pq.read_table(path)  # plain tables cannot state the kind `fact`, which OMOP's weights have
        kinds = pa.array(["fact" if name == "bmi" else "measurement" for name in table["variable"].to_pylist()])
        pq.write_table(table.set_column(table.column_names.index("kind"), "kind", kinds.dictionary_encode()), path)
    trained = train_run(tmp_path / "data", tmp_path)
    with pytest.raises(UserError, match="--rename bmi=bmi"):
        predict(trained, frames)
    assert list(predict(trained, frames, rename="bmi=bmi")) == list(predict(trained, tmp_path / "data"))


def test_the_trees_score_a_missing_routine_variable_near_its_median(run):
    frames = select_stays(NEW_DATA, ["new0", "new1", "new2"])
    lacking, typical, low = (
        predict(run, item)
        for item in (
            drop_variables(frames, "Heart rate"),
            *(edit_variable(frames, "Heart rate", value=value) for value in (85, 55)),
        )
    )
    assert np.abs(lacking - typical).sum() < np.abs(lacking - low).sum()


def test_a_shifted_age_is_capped(run):
    ages = NEW_DATA["stays"]["age"].where(NEW_DATA["stays"].index > 0, 300)
    assert run.model.schema.parse_fact("age", 300) == 90
    assert list(predict(run, edit_stays(NEW_DATA, age=ages))) == list(
        predict(run, edit_stays(NEW_DATA, age=ages.clip(0, 90)))
    )


def hide_meanings(frames):
    frames = edit_variable(frames, "Creatinine", lambda values: values * 88.4, unit="")
    return edit_variable(frames, "Lactate", variable="Lactat")


def test_a_doubtful_match_is_suggested_and_not_assumed(tmp_path, capsys):
    dataset = vitimm_core.prepare(hide_meanings(make_hospital(30)), out=tmp_path / "data")
    output = capsys.readouterr().out
    assert re.search(r"Heart rate +heart_rate in /min \(120 values\)", output)
    assert "--unit Creatinine=umol/L" in output and "--concept Lactat=lactate" in output
    events = pd.read_parquet(dataset.list_block_paths()[0]).query("variable in ['Creatinine', 'Lactat']")
    assert (events["concept"] == "").all() and events["concept_value"].equals(events["value"])


def test_answers_and_a_users_concept_are_stored_with_the_run(run, tmp_path):
    (config := tmp_path / "study.toml").write_text(
        'unit = { Creatinine = "umol/L" }\n[vocabulary.marker]\nnames = ["Troponin", "Trop X"]\nunit = "ng/L"\n',
        "utf-8",
    )
    answered = train_run(hide_meanings(make_hospital()), tmp_path, config=config, concept="Lactat=lactate")
    scores = predict(answered, hide_meanings(NEW_DATA))
    assert scores == pytest.approx(predict(answered, edit_variable(NEW_DATA, "Troponin", variable="Trop X")), abs=0.02)
    assert answered.model.schema.variable_concepts["Troponin"] == ["marker"]
    flags = {"unit": "Creatinine=umol/L", "concept": "Lactat=lactate"}
    assert predict(run, hide_meanings(NEW_DATA), **flags) == pytest.approx(predict(run, NEW_DATA), abs=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"concept": "Lactate=lactat"}, "Did you mean 'lactate'"),
        ({"unit": "Laktate=mg/dL"}, "Did you mean 'Lactate'"),
        ({"concept": "Lactate=heart_rate"}, "does not convert to the unit of heart_rate"),
        (
            {"concept": "Heart rate=respiratory_rate", "vocabulary": {"respiratory_rate": {"range": [1, 50]}}},
            "another scale",
        ),
        ({"vocabulary": {"marker": {"range": [2, 1]}}}, r"\[vocabulary.marker\] is invalid"),
    ],
)
def test_a_wrong_answer_is_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        vitimm_core.prepare(make_hospital(12), out=tmp_path / "data", **flags)
