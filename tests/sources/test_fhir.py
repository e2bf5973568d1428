import gzip
import json

import pytest
from sources.format_helpers import get_cells, get_stay, list_events, open_directory, write_files

from vitimm_core import UserError

UCUM = "http://unitsofmeasure.org"


def make_concept(code, display=None, system="http://loinc.org"):
    return {"coding": [{"system": system, "code": code, "display": display}]}


def make_resource(resource_type, resource_id, **elements):
    return {"resourceType": resource_type, "id": resource_id, "subject": {"reference": "Patient/p"}, **elements}


def make_observation(code, time, value, unit, **elements):
    quantity = {"value": value, "code": unit, "system": UCUM} | elements.pop("quantity", {})
    elements = {"status": "final", "code": make_concept(code), "valueQuantity": quantity} | elements
    return make_resource("Observation", f"{code}-{value}", effectiveDateTime=time, **elements)


def make_location(reference, start, end):
    return {"location": {"reference": reference}, "period": {"start": start, "end": end}}


# The clocks go forward on 10 March, between the ICU admission and the lactate.
ICU_START, ICU_END, DISCHARGE = "2024-03-09T20:00:00-05:00", "2024-03-12T21:00:00-04:00", "2024-03-14T09:00:00-04:00"
PATIENT = {"resourceType": "Patient", "id": "p", "gender": "male", "birthDate": "1960-03-20"}
ADMISSION = make_resource(
    "Encounter", "e", status="finished", period={"start": "2024-03-09T18:00:00-05:00", "end": DISCHARGE}
)
ADMISSION |= {
    "class": {"code": "IMP"},
    "location": [make_location("Location/bed", ICU_START, ICU_END), make_location("Location/ward", ICU_END, DISCHARGE)],
}
LOCATIONS = [
    {"resourceType": "Location", "id": "bed", "name": "Bed 3", "partOf": {"reference": "Location/unit"}},
    {"resourceType": "Location", "id": "unit", "name": "4 West", "type": [make_concept("ICU", system="role")]},
    {"resourceType": "Location", "id": "ward", "name": "5 East"},
]
PRESSURE = make_resource("Observation", "bp", effectiveDateTime="2024-03-10T02:00:00Z", code=make_concept("85354-9"))
PRESSURE["component"] = [
    {"code": make_concept(code), "valueQuantity": {"value": value, "code": "mm[Hg]", "system": UCUM}}
    for code, value in (("8480-6", 120), ("8462-4", 80))
]
OBSERVATIONS = [
    PRESSURE,
    make_observation("29463-7", ICU_START, 154, "[lb_av]"),
    make_observation("2524-7", "2024-03-10T04:00:00-04:00", 15, "mmol/L", quantity={"comparator": ">"})
    | {"issued": "2024-03-10T10:00:00.000Z"},
    make_observation("8867-4", ICU_START, 250, "/min", status="entered-in-error"),
    make_observation("2160-0", "2024-03-10", 1.5, "mg/dL"),
]
RESOURCES = [*OBSERVATIONS, ADMISSION, *LOCATIONS, PATIENT]


def format_ndjson(resources):
    return "".join(json.dumps(resource) + "\n" for resource in resources)


def open_fhir(tmp_path, resources, **options):
    return open_directory(write_files(tmp_path, {"export.ndjson": format_ndjson(resources)}), **options)


def summarize_dataset(dataset):
    return get_cells(dataset, "end_hours"), list_events(dataset, "e", 48, "concept", "hours", "concept_value")


def test_an_icu_location_is_a_stay_with_components_comparators_and_result_times(tmp_path):
    dataset = open_fhir(tmp_path, RESOURCES)
    assert dataset.manifest.source == "fhir" and get_cells(dataset, "end_hours") == {"e": 72}
    facts = get_stay(dataset, "e", 8).facts
    assert facts == {"age": 63, "sex": "male", "hours_in_hospital_before": 2, "weight": pytest.approx(69.85, abs=0.01)}
    visible_rows = list_events(dataset, "e", 8.9, "concept", "hours", "value")
    assert sorted(visible_rows) == [("diastolic_bp", 1, 80), ("systolic_bp", 1, 120), ("weight", 0, 154)]
    assert list_events(dataset, "e", 9, "hours", "text", "concept_value", concept="lactate") == [(7, ">15", 15)]
    assert list_events(dataset, "e", 48, "hours", concept="creatinine") == [(28,)]
    assert dataset.manifest.dropped["Observation resources with the status entered-in-error"] == 1


def test_transaction_bundles_paged_searches_and_gzip_read_like_ndjson(tmp_path):
    expected = summarize_dataset(open_fhir(tmp_path, RESOURCES))
    entries = [{"fullUrl": f"urn:uuid:{resource['id']}", "resource": resource | {"id": None}} for resource in RESOURCES]
    text = json.dumps({"resourceType": "Bundle", "type": "transaction", "entry": entries}, indent=2)
    text = text.replace("Patient/", "urn:uuid:").replace("Location/", "urn:uuid:")
    absolute_text = format_ndjson(RESOURCES).replace("Patient/p", "https://example.org/R4/Patient/p/_history/2")
    for files in (
        {"output/fhir/patient.json": text, "output/metadata/run.json": '{"seed": 1}'},
        {"page1.json": text, "page2.json": text.encode("utf-16")},
        {"all.ndjson.gz": gzip.compress(absolute_text.encode("utf-8-sig")), "all.ndjson": absolute_text[:50]},
    ):
        assert summarize_dataset(open_directory(write_files(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("patient_elements", "disposition", "expected_label", "expected_hours"),
    [
        ({}, "exp", 1, 108),
        ({"deceasedDateTime": "2024-03-13T09:00:00-04:00"}, None, 1, 84),
        ({"deceasedDateTime": "2024-03-14"}, None, 1, 108),
        ({"deceasedDateTime": "2024-03-14"}, "home", 0, None),
        ({"deceasedDateTime": "2024-03-15"}, None, 0, None),
        ({"deceasedBoolean": True}, None, None, None),
    ],
)
def test_mortality_is_death_before_discharge(tmp_path, patient_elements, disposition, expected_label, expected_hours):
    admission = ADMISSION | {"hospitalization": {"dischargeDisposition": make_concept(disposition)}}
    dataset = open_fhir(tmp_path, [PATIENT | patient_elements, admission, *LOCATIONS, PRESSURE])
    assert get_cells(dataset, "mortality") == {"e": expected_label}
    assert get_cells(dataset, "outcome_hours") == {"e": expected_hours}
    assert set(dataset.fact_names) == {"age", "sex", "ethnicity", "hours_in_hospital_before"}


def test_icu_stays_are_child_encounters_named_locations_or_whole_admissions(tmp_path):
    child = make_resource("Encounter", "c", partOf={"reference": "Encounter/e"}, type=[make_concept("305351004")])
    child["period"] = {"start": ICU_START, "end": "2024-03-10T21:00:00-04:00"}
    visit = ADMISSION | {"id": "v", "class": {"code": "AMB"}, "location": [], "period": {"start": "2024-01-01"}}
    assert get_cells(open_fhir(tmp_path, [*RESOURCES, child]), "end_hours") == {"c": 24}
    assert get_cells(open_fhir(tmp_path, RESOURCES, icu="5 east"), "end_hours") == {"e": 36}
    assert get_cells(open_fhir(tmp_path, [*RESOURCES, child, visit], icu="none"), "end_hours") == {"e": 110}
    assert get_cells(open_fhir(tmp_path, [PATIENT, ADMISSION, visit, PRESSURE]), "end_hours") == {"e": 110}


def test_medications_are_rates_doses_or_orders(tmp_path):
    period = {"start": ICU_START, "end": "2024-03-10T00:00:00-05:00"}
    rate = {"numerator": {"value": 0.6, "unit": "mg"}, "denominator": {"value": 1, "unit": "h"}}
    contained = [{"resourceType": "Medication", "id": "m", "code": {"text": "Norepinephrine 4 mg/250 mL"}}]
    dose = {"effectiveDateTime": ICU_START, "dosage": {"dose": {"value": 1, "unit": "g"}}}
    vancomycin = {"medicationReference": {"reference": "Medication/v"}}
    resources = [
        make_resource("MedicationAdministration", "1", effectivePeriod=period, dosage={"rateRatio": rate})
        | {"contained": contained, "medicationReference": {"reference": "#m"}},
        make_resource("MedicationAdministration", "2", **dose, **vancomycin),
        make_resource("MedicationAdministration", "3", status="not-done", **dose, **vancomycin),
        make_resource("MedicationRequest", "4", authoredOn="2024-03-09T21:00:00-05:00", **vancomycin),
        {"resourceType": "Medication", "id": "v", "code": {"text": "Vancomycin"}},
    ]
    dataset = open_fhir(tmp_path, [*RESOURCES, *resources])
    assert list_events(dataset, "e", 2, "concept", "hours", "end_hours", "concept_value", kind="medication") == [
        ("norepinephrine", 0, 2, pytest.approx(10)),
        ("vancomycin", 0, None, 1000),
        ("vancomycin", 1, None, None),
    ]


def test_a_drug_with_a_non_systemic_route_or_form_has_no_concept(tmp_path):
    drug = make_concept("8163", "phenylephrine", "http://www.nlm.nih.gov/research/umls/rxnorm")
    eye_route, intravenous_route = (
        make_concept(code, system="http://snomed.info/sct") for code in ("54485002", "47625008")
    )
    elements = {"effectiveDateTime": ICU_START, "authoredOn": ICU_START, "medicationCodeableConcept": drug}
    resources = [
        make_resource("MedicationAdministration", "1", dosage={"route": intravenous_route}, **elements),
        make_resource("MedicationAdministration", "2", dosage={"route": eye_route}, **elements),
        make_resource("MedicationRequest", "3", dosageInstruction=[{"route": {"text": "Nasal"}}], **elements),
        make_resource(
            "MedicationRequest", "4", authoredOn=ICU_START, medicationReference={"reference": "Medication/m"}
        ),
        {"resourceType": "Medication", "id": "m", "code": drug, "form": {"text": "Suppository"}},
    ]
    events = list_events(
        open_fhir(tmp_path, [*RESOURCES, *resources]), "e", 2, "variable", "concept", kind="medication"
    )
    assert len(events) == 4 and [event for event in events if event[1]] == [("phenylephrine", "phenylephrine")]


@pytest.mark.parametrize("is_bundle", [False, True])
def test_an_observation_without_issued_is_known_when_its_last_report_is_issued(tmp_path, is_bundle):
    def make_report(hour, *references, **elements):
        issued = f"2024-03-10T{hour + 1:02}:00:00Z"
        return make_resource("DiagnosticReport", str(hour), issued=issued, result=list(references), **elements)

    identifier = {"system": "urn:lab", "value": "L3"}
    results = [make_observation("2823-3", ICU_START, value, "mmol/L") | {"id": f"k{value}"} for value in range(1, 7)]
    results[2]["identifier"], results[4]["issued"] = [identifier], "2024-03-10T02:00:00Z"
    prefix = "urn:uuid:url-" if is_bundle else "Observation/"
    k1, k2, k4, k5, k6, panel = ({"reference": prefix + key} for key in ("k1", "k2", "k4", "k5", "k6", "panel"))
    resources = [
        make_report(7, k2),
        *results,
        make_resource("Observation", "panel", hasMember=[k4, panel]),
        make_report(5, k1, k2, k5, {"identifier": identifier}),
        make_report(9, panel),
        make_report(11, k6, subject={"reference": "Patient/other"}),
        *[ADMISSION, *LOCATIONS, PATIENT, PATIENT | {"id": "other"}],
    ]
    entries = [{"fullUrl": f"urn:uuid:url-{resource['id']}", "resource": resource} for resource in resources]
    dataset = open_fhir(tmp_path, [{"resourceType": "Bundle", "entry": entries}] if is_bundle else resources)
    expected = {0.5: [6], 4.9: [5, 6], 5: [1, 3, 5, 6], 7: [1, 2, 3, 5, 6], 9: [1, 2, 3, 4, 5, 6]}
    for hours, values in expected.items():
        assert sorted(value for (value,) in list_events(dataset, "e", hours, "value", concept="potassium")) == values


def test_culture_results_and_diagnoses_are_not_visible_before_they_are_known(tmp_path):
    culture = make_resource("Observation", "c", code=make_concept("600-7", "Blood culture"), valueString="MRSA")
    resources = [
        culture | {"effectiveDateTime": ICU_START},
        culture | {"effectiveDateTime": ICU_START, "issued": "2024-03-11T21:00:00-04:00", "valueString": "E. coli"},
        make_resource(
            "Condition", "1", code={"text": "Sepsis"}, recordedDate=ICU_START, encounter={"reference": "Encounter/e"}
        ),
        make_resource("Condition", "2", code={"text": "Asthma"}, recordedDate="2019-05-01"),
    ]
    dataset = open_fhir(tmp_path, [PATIENT, ADMISSION, *LOCATIONS, *resources])
    assert list_events(dataset, "e", 47, "variable", "text") == [("Asthma", ""), ("Culture sampled", "")]
    assert list_events(dataset, "e", 72, "text", variable="Blood culture") == [("E. coli",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_ndjson(RESOURCES)[:-9], "line 10 is not valid JSON"),
        (format_ndjson([*RESOURCES, PRESSURE | {"effectiveDateTime": "03/10/2024"}]), "Observation 'bp' .*03/10/2024"),
        (format_ndjson([PATIENT, *OBSERVATIONS]), "has no Encounter resources"),
    ],
    ids=["truncated", "invalid time", "no encounters"],
)
def test_an_invalid_export_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_directory(write_files(tmp_path, {"export.ndjson": text}))
