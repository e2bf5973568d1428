import gzip
import random

import pytest
from sources.format_helpers import get_cells, get_stay, list_events, open_directory, write_files

from vitimm_core import UserError

PATIENT = """patientunitstayid,uniquepid,hospitalid,gender,age,unittype,admissionweight,hospitaladmitoffset,\
hospitaldischargeoffset,hospitaldischargestatus,unitdischargeoffset,unitdischargestatus
1,002-1,59,Female,> 89,MICU,80,-120,6000,Expired,3000,Alive
2,002-1,59,Male,54,CTICU,,0,3300,Expired,3000,Expired
3,002-3,60,,,SICU,,0,9000,,3000,Alive
4,002-4,60,Male,40,SICU,,0,9000,Alive,3000,Expired
"""
LAB = """patientunitstayid,labresultoffset,labname,labresult,labresulttext,labmeasurenamesystem,labresultrevisedoffset
1,-60,creatinine,1.5,1.5,mg/dL,-90
1,60,lactate,,>15,mmol/L,180
1,60,Temperature,37,37,&#176;C,60
1,60,sodium,,,mmol/L,60
9,60,sodium,140,140,mmol/L,60
"""
INFUSION_HEADER = "patientunitstayid,infusionoffset,drugname,drugrate\n"


def open_eicu(tmp_path, **tables):
    files = {f"{name}.csv": text for name, text in ({"patient": PATIENT, "lab": LAB} | tables).items()}
    return open_directory(write_files(tmp_path, files))


def test_mortality_is_death_in_hospital_and_no_outcome_is_a_fact(tmp_path):
    scores = "patientunitstayid,apacheversion,predictedhospitalmortality\n1,IV,0.5\n1,IVa,0.25\n2,IVa,-1\n"
    dataset = open_eicu(tmp_path, apachePatientResult=scores)
    assert dataset.manifest.source == "eicu" and next(iter(dataset.manifest.tasks)) == "mortality"
    assert get_cells(dataset, "mortality") == {"1": 1, "2": 1, "3": None, "4": 0}
    assert get_cells(dataset, "outcome_hours") == {"1": 100, "2": 50, "3": None, "4": None}
    assert get_cells(dataset, "apache_iva_mortality") == {"1": 0.25, "2": None, "3": None, "4": None}
    assert get_cells(dataset, "hospitalid")["3"] == "60" and get_cells(dataset, "subject_id")["2"] == "002-1"
    expected_facts = {"age": 90, "sex": "female", "weight": 80, "icu_type": "medical", "hours_in_hospital_before": 2}
    assert get_stay(dataset, "1", 24).facts == expected_facts


def test_a_result_is_visible_from_its_revision_and_dropped_rows_are_counted(tmp_path):
    dataset = open_eicu(tmp_path)
    assert list_events(dataset, "1", 2, "variable", "hours", "value", "unit") == [
        ("creatinine", -1, 1.5, "mg/dL"),
        ("Temperature", 1, 37, "°C"),
    ]
    assert list_events(dataset, "1", 3, "hours", "text", "concept_value", concept="lactate") == [(1, ">15", 15)]
    dropped = dataset.manifest.dropped
    assert dropped["lab rows with no name or no result"] == dropped["events of stays that are not listed"] == 1
    assert dropped["table vitalPeriodic, which was not found"] == 1


def test_charted_scores_urine_ventilation_cultures_and_antibiotics_have_concepts(tmp_path):
    dataset = open_eicu(
        tmp_path,
        nurseCharting="patientunitstayid,nursingchartoffset,nursingchartentryoffset,nursingchartcelltypevallabel,"
        "nursingchartcelltypevalname,nursingchartvalue\n2,60,60,Glasgow coma score,GCS Total,9\n"
        "2,120,120,Best Motor Response,Value,6-->(M6) obeys commands\n2,60,1500,Heart Rate,Heart Rate,70\n",
        intakeOutput="patientunitstayid,intakeoutputoffset,intakeoutputentryoffset,cellpath,celllabel,cellvaluenumeric\n"
        "2,180,180,a|Output (ml)|Foley cath,Foley cath,250\n2,180,180,a|Output (ml)|Urine Count,Urine Count,1\n",
        carePlanGeneral="patientunitstayid,cplitemoffset,cplgroup,cplitemvalue\n"
        "2,240,Ventilation,Ventilated - rapid wean\n"
        "2,300,Ventilation,Non-invasive ventilation\n2,60,Care Limitation,Comfort measures only\n",
        microLab="patientunitstayid,culturetakenoffset,culturesite,organism\n2,360,Blood,MRSA\n2,360,Blood,E. coli\n",
        medication="patientunitstayid,drugorderoffset,drugstartoffset,drugstopoffset,drugordercancelled,drugname,"
        "drughiclseqno\n2,420,420,900,No,,4042\n2,420,420,900,Yes,CEFEPIME,\n",
    )
    rows = list_events(dataset, "2", 24, "hours", "concept", "concept_value")
    assert [row for row in rows if row[1]] == [
        (1, "gcs", 9),
        (2, "gcs_motor", 6),
        (3, "urine_output", 250),
        (4, "mechanical_ventilation", 1),
        (5, "mechanical_ventilation", 0),
        (6, "culture", 1),
        (7, "vancomycin", None),
    ]
    assert not {"MRSA", "Comfort measures only"} & {text for (text,) in list_events(dataset, "2", 48, "text")}


def test_an_infusion_holds_until_its_next_record_for_at_most_four_hours(tmp_path):
    rows = "2,60,Norepinephrine (mcg/min),5\n2,0,Norepinephrine (mcg/min),2\n2,600,Norepinephrine (mcg/min),1\n"
    dataset = open_eicu(tmp_path, infusiondrug=INFUSION_HEADER + rows + "2,660,Norepinephrine (mcg/min),0\n")
    expected = [(0, 1, 2, "mcg/min"), (1, 5, 5, "mcg/min"), (10, 11, 1, "mcg/min")]
    assert list_events(dataset, "2", 24, "hours", "end_hours", "value", "unit", concept="norepinephrine") == expected


def test_infusion_records_after_the_cutoff_change_nothing_before_it(tmp_path):
    generator = random.Random(0)
    names = ["Propofol ()", "Propofol (ml/hr)", "Insulin", "Dopamine (mcg/kg/min)"]
    records = [(generator.randrange(3000), generator.choice(names), generator.randrange(4)) for _ in range(150)]
    cutoffs = {"2": 5, "3": 20, "4": 33}
    lines = [
        f"{stay_id},{minutes},{name},{rate}\n"
        for stay_id, hours in {"1": 99, **cutoffs}.items()
        for minutes, name, rate in records
        if minutes <= 60 * hours
    ]
    dataset = open_eicu(tmp_path, infusionDrug=INFUSION_HEADER + "".join(lines))
    for stay_id, hours in cutoffs.items():
        whole, truncated = (
            list_events(dataset, key, hours, "variable", "hours", "end_hours", "value", kind="medication")
            for key in ("1", stay_id)
        )
        assert whole == truncated and whole


def test_a_mirror_of_gzipped_tables_in_any_case_is_recognised(tmp_path):
    prefix = "physionet.org/files/eicu-crd/2.0/"
    files = {f"{prefix}PATIENT.csv.gz": gzip.compress(PATIENT.encode()), f"{prefix}Lab.tsv": LAB.replace(",", "\t")}
    assert list_events(open_directory(write_files(tmp_path, files)), "1", 0.5, "value") == [(1.5,)]


def test_tables_that_a_spreadsheet_saved_read_like_the_published_ones(tmp_path):
    patient = "Export of 1 May\n\n" + PATIENT.replace(",", ";").replace("\n1;", "\n1.008.970;")
    infusions = INFUSION_HEADER.replace(",", ";") + "1008970;60;Propofol (mg/hr);2,5\n1008970;0;Insulin;OFF\n"
    dataset = open_eicu(tmp_path, patient=patient.encode("utf-16"), infusionDrug=infusions)
    assert list_events(dataset, "1008970", 2, "concept", "value") == [("propofol", 2.5)]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"patient": PATIENT.replace("Expired,3000,Alive", "Dead,3000,Alive")}, "hospitaldischargestatus is 'dead'"),
        ({"lab": LAB.replace("1,-60", "1,soon")}, "'labresultoffset', row 2: 'soon' is not a number"),
        ({"lab": LAB.replace("labresultrevisedoffset", "other")}, "no column labresultrevisedoffset"),
        ({"lab": None}, "has none of the tables lab"),
    ],
)
def test_invalid_tables_are_refused_by_name(tmp_path, tables, message):
    with pytest.raises(UserError, match=message):
        open_eicu(tmp_path, **tables)
