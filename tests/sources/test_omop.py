import io

import pandas as pd
import pytest
from sources.format_helpers import get_cells, get_stay, list_events, open_directory, write_files
from sources.test_fhir import RESOURCES, format_ndjson
from sources.user_tables import EVENTS_CSV, STAYS_CSV

import vitimm_core
from vitimm_core import UserError
from vitimm_core.data.reading import IngestOptions
from vitimm_core.sources.preparation import DataSpec, open_data
from vitimm_core.sources.preparation.spec import CommandContext

# Ids that differ only beyond the precision of a float.
FIRST, SECOND = "-9007199254740993123", "-9007199254740993124"
MEASUREMENT_HEADER = (
    "person_id,measurement_concept_id,measurement_date,measurement_datetime,measurement_time,operator_concept_id,"
    "value_as_number,unit_concept_id,measurement_source_value,value_source_value\n"
)
TABLES = {
    "person": f"""person_id,gender_concept_id,year_of_birth,month_of_birth,day_of_birth,race_concept_id
{FIRST},8532,1950,6,15,8516
{SECOND},8507,1980,,,0
""",
    "visit_occurrence": f"""visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_start_datetime,\
visit_end_date,visit_end_datetime,discharged_to_concept_id
10,{FIRST},9201,2024-03-13,2024-03-13 06:00:00,2024-03-20,2024-03-20 10:00:00,
11,{FIRST},9202,2024-01-02,2024-01-02 09:00:00,2024-01-02,2024-01-02 09:30:00,
20,{SECOND},262,2024-03-13,2024-03-13 08:00:00,2024-03-18,2024-03-18 12:00:00,8536
""",
    "visit_detail": f"""visit_detail_id,person_id,visit_detail_concept_id,visit_detail_start_datetime,\
visit_detail_end_datetime,care_site_id,visit_occurrence_id
1,{FIRST},32037,2024-03-13 08:00:00,2024-03-14 08:00:00,,10
2,{FIRST},32037,2024-03-14 08:00:00,2024-03-16 08:00:00,,10
3,{SECOND},9201,2024-03-13 10:00:00,2024-03-16 10:00:00,7,20
4,{SECOND},9201,2024-03-16 10:00:00,2024-03-18 12:00:00,8,20
""",
    "care_site": "care_site_id,care_site_name\n7,Surgical ICU\n8,Ward 4 (ICU step-down)\n",
    "death": f"person_id,death_date,death_datetime\n{FIRST},2024-03-20,\n{SECOND},2024-04-01,\n",
    "measurement": MEASUREMENT_HEADER
    + f"""{FIRST},3027018,2024-03-13,2024-03-13 09:00:00,,,80,8541,,
{FIRST},3027018,2024-03-13,,10:30,,81,8541,,
{FIRST},3027018,2024-03-14,2024-03-14 00:00:00,,,82,8541,,
{FIRST},3016723,2024-03-13,,,,88.42,8749,,
{FIRST},3047181,2024-03-13,2024-03-13 07:00:00,,4172704,15,8753,,
{FIRST},3025315,2024-03-13,2024-03-13 08:00:00,,,154.3,,Weight (lbs.),
{FIRST},0,2024-03-13,2024-03-13 12:00:00,,,,,Blood culture,MRSA
{FIRST},3027018,2024-03-19,2024-03-19 09:00:00,,,0,8541,,
{SECOND},3027018,2024-03-13,2024-03-13 11:00:00,,,60,8541,,
""",
}


def open_omop(tmp_path, options=None, **tables):
    files = {f"{name}.csv": text for name, text in (TABLES | tables).items()}
    return open_directory(write_files(tmp_path, files), **(options or {}))


def summarize_dataset(dataset):
    columns = [get_cells(dataset, name) for name in ("subject_id", "end_hours", "outcome_hours", "mortality", "age")]
    return columns, [list_events(dataset, key, 48, "concept", "hours", "concept_value") for key in columns[0]]


def test_adjacent_icu_details_are_one_stay_with_death_in_hospital_as_its_label(tmp_path):
    dataset = open_omop(tmp_path)
    assert dataset.manifest.source == "omop" and not dataset.manifest.has_result_times
    assert get_cells(dataset, "subject_id") == {"1": FIRST, "3": SECOND}
    assert get_cells(dataset, "end_hours") == {"1": 72, "3": 72}
    assert get_cells(dataset, "mortality") == {"1": 1, "3": 0}
    assert get_cells(dataset, "outcome_hours") == {"1": 170, "3": None}
    expected_facts = {"age": 73, "sex": "female", "ethnicity": "black", "hours_in_hospital_before": 2}
    assert get_stay(dataset, "1", 24).facts == expected_facts | {"weight": pytest.approx(70, abs=0.05)}
    assert dataset.manifest.dropped["measurement rows outside every stay's timeline"] == 1
    assert dataset.manifest.dropped["visits that are not hospital admissions"] == 1


def test_standard_ids_give_concepts_and_units_without_a_concept_table(tmp_path):
    dataset = open_omop(tmp_path)
    assert list_events(dataset, "1", 24, "hours", "value", concept="heart_rate") == [(1, 80), (2.5, 81), (16, 82)]
    assert list_events(dataset, "1", 24, "hours", "text", "concept_value", concept="lactate") == [(-1, ">15.0", 15)]
    assert list_events(dataset, "1", 24, "concept_value", concept="creatinine") == [(pytest.approx(1, abs=0.001),)]
    assert list_events(dataset, "3", 24, "value") == [(60,)]


def test_a_row_with_only_a_date_is_not_visible_before_the_end_of_that_day(tmp_path):
    padded = TABLES["measurement"].replace("3016723,2024-03-13,,", "3016723,2024-03-13,2024-03-13 00:00:00,")
    for dataset in (open_omop(tmp_path), open_omop(tmp_path, measurement=padded)):
        assert list_events(dataset, "1", 15, "hours", concept="creatinine") == []
        assert list_events(dataset, "1", 16, "hours", concept="creatinine") == [(16,)]
    dataset = open_omop(tmp_path, {"midnight": "time"}, measurement=padded)
    assert list_events(dataset, "1", 15, "hours", concept="creatinine") == [(-8,)]


def test_a_culture_is_visible_but_its_untimed_result_is_not(tmp_path):
    dataset = open_omop(tmp_path)
    assert list_events(dataset, "1", 48, "hours", "concept_value", concept="culture") == [(4, 1)]
    assert list_events(dataset, "1", 48, "hours", text="MRSA") == []


def test_drugs_and_only_earlier_conditions_are_named_by_the_concept_table(tmp_path):
    dataset = open_omop(
        tmp_path,
        concept="concept_id\tconcept_name\tvocabulary_id\tconcept_code\n5\tvancomycin 1 g Injection\tRxNorm\t7\n"
        '6\tAsthma\tSNOMED\t8\n7\tCardiac arrest\tSNOMED\t9\n8\t"Quoted" 2" gauze\tSNOMED\t10\n',
        drug_exposure="person_id,drug_concept_id,drug_exposure_start_datetime,drug_type_concept_id,quantity,"
        f"dose_unit_source_value\n{FIRST},5,2024-03-13 09:00:00,32818,1,g\n"
        f"{FIRST},5,2024-03-13 10:00:00,32838,14,VIAL\n",
        condition_occurrence="person_id,condition_concept_id,condition_start_date,visit_occurrence_id\n"
        f"{FIRST},6,2024-01-02,11\n{FIRST},7,2024-03-13,10\n",
    )
    assert list_events(dataset, "1", 48, "hours", "concept_value", concept="vancomycin") == [(1, 1000), (2, None)]
    assert list_events(dataset, "1", 72, "variable", kind="diagnosis") == [("Asthma",)]


def test_whole_admissions_are_the_stays_without_icu_details_or_on_request(tmp_path, capsys):
    for dataset in (open_omop(tmp_path, visit_detail=None), open_omop(tmp_path, {"icu": "none"})):
        assert get_cells(dataset, "end_hours") == {"10": 172, "20": 124}
        assert get_cells(dataset, "mortality") == {"10": 1, "20": 0}
    assert "each hospital admission is a stay" in capsys.readouterr().out
    assert list(get_cells(open_omop(tmp_path, {"icu": "ward 4"}), "end_hours").items()) == [("4", 50)]
    with pytest.raises(UserError, match=r"--icu NICU matches no unit.*Surgical ICU"):
        open_omop(tmp_path, {"icu": "NICU"})


def test_an_icu_visit_takes_the_outcome_of_the_ward_visit_that_continues_it(tmp_path):
    visits = f"""visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_end_date,discharge_to_concept_id
10,{FIRST},32037,2024-03-13,2024-03-16,
11,{FIRST},9201,2024-03-16,2024-03-19,4216643
20,{SECOND},32037,2024-03-13,,
"""
    dataset = open_omop(tmp_path, visit_occurrence=visits, visit_detail=None, death=None)
    assert get_cells(dataset, "mortality") == {"10": 1, "20": None}
    assert get_cells(dataset, "outcome_hours") == {"10": 144, "20": None}


def test_upper_case_tab_separated_and_parquet_exports_read_like_csv(tmp_path):
    expected = summarize_dataset(open_omop(tmp_path))
    files = {f"cdm.{name.upper()}.txt": text.upper().replace(",", "\t") for name, text in TABLES.items()}
    assert summarize_dataset(open_directory(write_files(tmp_path, files))) == expected
    files = {}
    for name, text in TABLES.items():
        frame = pd.read_csv(io.StringIO(text), dtype_backend="pyarrow", engine="pyarrow")
        files |= {f"{name}/part-{index}.parquet": frame.iloc[index::2].to_parquet(index=False) for index in (0, 1)}
    assert summarize_dataset(open_directory(write_files(tmp_path, files))) == expected


def test_an_id_that_was_rounded_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"'person_id', row 2: .* has been rounded"):
        open_omop(tmp_path, measurement=TABLES["measurement"].replace(FIRST, "-9.0072E+18"))


def test_the_result_does_not_depend_on_the_size_of_chunks(tmp_path, monkeypatch):
    expected = summarize_dataset(open_omop(tmp_path))
    monkeypatch.setattr("vitimm_core.sources.readers.files.CHUNK_CELL_COUNT", 20)
    assert summarize_dataset(open_omop(tmp_path)) == expected


def test_a_run_that_was_trained_on_whole_admissions_reads_new_data_the_same_way(tmp_path):
    directory = write_files(tmp_path, {f"{name}.csv": text for name, text in TABLES.items()})
    ingest_options = vitimm_core.prepare(directory, out=tmp_path / "out", icu="none").manifest.ingest_options
    dataset = open_data(DataSpec(directory, context=CommandContext("predict", run_ingest_options=ingest_options)))
    assert list(dataset.stays["stay_id"]) == ["10", "20"]


def test_a_run_passes_its_stay_options_to_the_same_source_unless_they_are_given(tmp_path):
    directory = write_files(tmp_path, {f"{name}.csv": text for name, text in TABLES.items()})
    flags = {"icu": "32037,ward 4", "admission": "9201", "midnight": "date"}
    expected = vitimm_core.prepare(directory, out=tmp_path / "out", **flags)
    context = CommandContext("predict", run_ingest_options=expected.manifest.ingest_options)
    dataset = open_data(DataSpec(directory, context=context))
    assert summarize_dataset(dataset) == summarize_dataset(expected) != summarize_dataset(open_directory(directory))
    dataset = open_data(DataSpec(directory, options=dict.fromkeys(flags, "auto"), context=context))
    assert summarize_dataset(dataset) == summarize_dataset(open_directory(directory))
    fhir_directory = write_files(tmp_path, {"export.ndjson": format_ndjson(RESOURCES)})
    assert get_cells(open_data(DataSpec(fhir_directory, context=context)), "end_hours") == {"e": 72}


@pytest.mark.parametrize("option", ["events", "doses"])
@pytest.mark.parametrize("source", ["omop", "fhir"])
def test_added_events_are_read_for_a_run(tmp_path, source, option):
    files, stay_id = {f"{name}.csv": text for name, text in TABLES.items()}, "1"
    if source == "fhir":
        files, stay_id = {"export.ndjson": format_ndjson(RESOURCES)}, "e"
    directory, path = write_files(tmp_path, files), tmp_path / "added.csv"
    context = CommandContext("predict", run_ingest_options=IngestOptions())
    spec = DataSpec(directory, options={option: path}, context=context)
    with pytest.raises(UserError, match=f"added.csv of --{option} is in neither"):
        open_data(spec)
    path.write_text(f"stay_id,hours,variable,value\n{stay_id},2,Marker,7\n")
    assert list_events(open_data(spec), stay_id, 48, "hours", "value", variable="Marker") == [(2, 7)]


def test_a_drug_with_a_non_systemic_route_has_no_concept(tmp_path):
    systemic_cells = ["4171047,IV,Phenylephrine", ",Nasogastric,Phenylephrine", ",,"]
    local_cells = ["4184451,,", "0,,Phenylephrine 2.5% ophthalmic solution"]
    routes = ("BOTH EYES", "LEFT EAR", "NU", "IH", "PR", "VG", "IRR", "DWELL", "TP", "Infiltration")
    local_cells += [f"0,{route},Phenylephrine" for route in routes]
    rows = [
        f"{FIRST},1135766,2024-03-13 09:00:00,32818,{index},{cells}\n"
        for index, cells in enumerate(systemic_cells + local_cells)
    ]
    header = "person_id,drug_concept_id,drug_exposure_start_datetime,drug_type_concept_id,quantity,"
    header += "route_concept_id,route_source_value,drug_source_value\n"
    dataset = open_omop(tmp_path, drug_exposure=header + "".join(rows))
    concepts = dict(list_events(dataset, "1", 48, "value", "concept", kind="medication"))
    assert len(concepts) == len(rows)
    assert {index: concept for index, concept in concepts.items() if concept} == dict.fromkeys(
        range(3), "phenylephrine"
    )


def test_own_tables_are_not_taken_for_an_export_in_their_subdirectory(tmp_path):
    files = {f"raw/{name}.csv": text for name, text in TABLES.items()}
    directory = write_files(tmp_path, files | {"stays.csv": STAYS_CSV, "events.csv": EVENTS_CSV})
    assert open_directory(directory).manifest.source == "tables"
