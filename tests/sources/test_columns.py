"""Every column is read, reported as unread, or refused."""

import io

import numpy as np
import pandas as pd
import pytest
from sources.refusals import get_refusal, parse_first_answers, prepare_dataset
from sources.user_tables import EVENTS_CSV, get_visible_stays, list_visible_events, write_tables
from synthetic_data import make_cohort

from vitimm_core.data.cohort import Cohort
from vitimm_core.sources.preparation import DataSpec, open_data

ONE_STAY_CSV = "stay_id,start\n7,2024-01-01 08:00\n"


def parse_tables(stays=ONE_STAY_CSV, **texts):
    texts["stays"] = stays
    return {name: pd.read_csv(io.StringIO(text), dtype=str) for name, text in texts.items()}


def make_stays(column, format_id):
    patients = np.random.default_rng(0).permutation(np.arange(300) % 200)
    return pd.DataFrame({"stay_id": range(300), column: [format_id(number) for number in patients], "died": 0})


def test_prepare_prints_the_role_of_each_column_and_names_unread_files(vitimm, tmp_path):
    events = "stay_id,time,variable,value,valueuom,result_time,comment\n7,1,a,1,mg,2,fine\n"
    (write_tables(tmp_path / "icu", events=events) / "events (1).csv").write_text(EVENTS_CSV)
    lines = [
        " ".join(line.split())
        for line in vitimm("prepare", tmp_path / "icu", "--out", tmp_path / "out").out.splitlines()
    ]
    assert {"valueuom unit", "comment unread", "died label or --fact", "subject_id subject_id"} <= set(lines)
    assert "result_time known (plain numbers, taken for hours)" in lines
    assert any(line.startswith("Files not read: events (1).csv.") for line in lines)


@pytest.mark.parametrize("column", ["person_id", "uniquepid", "Patient Number", "PAT_ID", "MRN"])
@pytest.mark.parametrize("table", ["stays", "events", "labels"])
def test_patient_ids_are_read_under_their_usual_names(tmp_path, column, table):
    stays = make_stays(column, "p{}".format)
    data, flags = {"stays": stays if table == "stays" else stays[["stay_id"]]}, {}
    if table == "events":
        data["events"] = stays[["stay_id", column]].assign(time=1, variable="a", value=1)
    if table == "labels":
        flags["labels"] = stays
    dataset = prepare_dataset(tmp_path, data, **flags)
    assert dataset.stays["subject_id"].tolist() == stays[column].tolist()
    assert dataset.manifest.has_patient_ids


@pytest.mark.parametrize(
    ("column", "format_id"),
    [
        ("hadm_id", str),
        ("who", "P{:04}".format),
        ("individual", lambda number: number + 1),
        ("ref", lambda number: 10_000_000 + number * 7919),
        ("hospital_number", lambda number: number * 13),
        ("x", lambda number: f"{number * 2654435761 % 2**32:08x}"),
    ],
)
def test_a_column_of_repeating_ids_is_refused_until_mapped_or_ignored(tmp_path, column, format_id):
    data = {"stays": make_stays(column, format_id)}
    assert f"--column stays.subject_id={column}\n  or --ignore {column}" in get_refusal(tmp_path, data)
    assert prepare_dataset(tmp_path, data, column={"subject_id": column}).stays["subject_id"].nunique() == 200
    assert prepare_dataset(tmp_path, data, ignore=column).manifest.has_patient_ids is False


def test_patient_ids_that_resemble_measurements_are_detected_from_equal_ages(tmp_path):
    stays = make_stays("k", lambda number: 3 * number + 20)
    assert "--column stays.subject_id=k" in get_refusal(tmp_path, {"stays": stays.assign(age=stays["k"] % 70)})


def test_repeated_patient_ids_are_detected_when_subject_id_is_unique(tmp_path):
    stays = make_stays("mrn", str).assign(subject_id=range(300))
    assert "--column stays.subject_id=mrn" in get_refusal(tmp_path, {"stays": stays})


def test_ordinary_columns_raise_no_question(tmp_path):
    rng, data = np.random.default_rng(0), make_cohort(300)
    ranges = {
        "apache": (0, 71),
        "platelets": (50, 400),
        "hospital_id": (1, 6),
        "bed_no": (1, 20),
        "cost": (2000, 90000),
    }
    ranges |= {
        "los_days": (2, 30),
        "vent_hours": (0, 90),
        "prothrombin_time": (10, 30),
        "birthweight": (900, 4000),
        "covid": (0, 2),
    }
    data["stays"] = data["stays"].assign(
        **{name: rng.integers(*bounds, 300) for name, bounds in ranges.items()},
        dob="1950-03-13",
        admit_date="01/02/2024",
        icd=[f"I{number}" for number in rng.integers(10, 200, 300)],
        ward=rng.choice(["MICU", "CCU 2"], 300),
    )
    data["events"] = data["events"].assign(flag="L", ref_high=100, row_id=range(len(data["events"])))
    assert not prepare_dataset(tmp_path, data).manifest.questions


def test_an_id_loses_its_decimal_zero_regardless_of_other_ids(tmp_path):
    dataset = prepare_dataset(tmp_path, parse_tables("stay_id,subject_id\n1,8\n2,8.0\n3,A9\n4,08\n"))
    assert dataset.stays["subject_id"].tolist() == ["8", "8", "A9", "08"]


@pytest.mark.parametrize("column", ["result_time", "ResultTime", "storetime", "verified_at", "REPORTED_DTTM"])
@pytest.mark.parametrize("rows", ["variable,value\n7,1,2,a,1\n7,47,60,a,2\n", "a\n7,1,2,1\n7,47,60,2\n"])
def test_a_late_result_is_withheld_under_the_usual_names(tmp_path, column, rows):
    dataset = prepare_dataset(tmp_path, parse_tables(events=f"stay_id,time,{column},{rows}"))
    assert list_visible_events(dataset) == [("7", "a", 1, 1)]
    assert dataset.manifest.has_result_times


def test_a_date_and_its_time_of_day_may_be_two_columns(tmp_path):
    stays = "stay_id,visit_start_date,visit_start_datetime\n7,2024-01-01,2024-01-01 08:00\n"
    rows = "7,2024-01-01,09:00,2024-01-03,07:30,1\n7,2024-01-02,09:00,2024-01-03,,2\n"
    data = parse_tables(stays, events=f"stay_id,Date,Time,result_date,result_time,a\n{rows}")
    assert list_visible_events(prepare_dataset(tmp_path, data)) == [("7", "a", 1, 1)]


def test_raw_eicu_tables_are_read_after_one_refusal(vitimm, real_data, tmp_path):
    for name, table in (("stays", "patient"), ("events", "lab")):
        path = next((real_data / "eicu-demo").rglob(f"{table}.csv*"))
        pd.read_csv(path, dtype=str, nrows=20_000).to_csv(tmp_path / f"{name}.csv", index=False)
    command = ["prepare", tmp_path, "--out", tmp_path / "out"]
    result = vitimm(*command, *parse_first_answers(vitimm(*command).err))
    assert result.status == 0, result.err
    columns = open_data(DataSpec(tmp_path / "out")).manifest.columns
    assert {(column.header, column.role) for column in columns} >= {
        ("uniquepid", "subject_id"),
        ("unitdischargeoffset", "end"),
        ("labresultoffset", "time"),
        ("labresultrevisedoffset", "known"),
        ("labname", "variable"),
        ("labresult", "value"),
        ("labmeasurenamesystem", "unit"),
    }


def test_a_wide_variable_may_have_its_own_result_time(tmp_path):
    data = parse_tables(events="stay_id,time,hr,lactate,Lactate Result Time\n7,1,80,1,2\n7,2,81,,\n7,47,82,9,60\n")
    assert [event.value for event in list_visible_events(prepare_dataset(tmp_path, data))] == [80, 1, 81, 82]


def test_a_measurement_is_dropped_only_if_its_status_is_withdrawn(tmp_path):
    rows = "7,1,a,1,Confirmed\n7,2,a,2,Not verified\n7,3,a,3,Cancelled\n"
    data = parse_tables(events=f"stay_id,time,variable,value,result_status\n{rows}")
    assert [event.value for event in list_visible_events(prepare_dataset(tmp_path, data))] == [1, 2]


def test_the_latest_of_several_result_times_applies(tmp_path):
    events = "stay_id,time,known,result_time,a\n7,1,2,3,1\n7,2,3,60,2\n7,3,60,4,3\n"
    assert list_visible_events(prepare_dataset(tmp_path, parse_tables(events=events))) == [("7", "a", 1, 1)]


@pytest.mark.parametrize("column", ["endtime", "Stop Time", "infusion_end", "ended_at"])
def test_an_infusion_is_prorated_under_the_usual_names(tmp_path, column):
    events = f"stay_id,time,{column},variable,value,kind\n7,40,56,Heparin,100,medication\n"
    assert list_visible_events(prepare_dataset(tmp_path, parse_tables(events=events))) == [("7", "Heparin", 40, 50)]


@pytest.mark.parametrize("column", ["outtime", "deathtime", "ICU discharge time", "date_of_death", "dischtime"])
@pytest.mark.parametrize("table", ["stays", "events", "labels"])
def test_a_stay_that_ends_before_the_cutoff_is_excluded_under_the_usual_names(tmp_path, column, table):
    data = parse_tables(
        "stay_id,intime\na,2024-01-01 08:00\nb,2024-01-01 08:00\n", events="stay_id,time,hr\na,1,80\nb,1,90\n"
    )
    tables = data | {"labels": pd.DataFrame({"stay_id": ["a", "b"], "y": [1, 0]})}
    tables[table][column] = ["2024-01-01 18:00", "2024-01-09 18:00"]
    dataset = prepare_dataset(tmp_path, data, labels=tables["labels"])
    assert Cohort.select_eligible_stays(dataset, 48).stays["stay_id"].tolist() == ["b"]


@pytest.mark.parametrize(
    ("column", "early", "late"),
    [
        ("freigabe", "2024-01-01 10:00", "2024-01-04 10:00"),
        ("x", "Jan 1, 2024 10:00", "04JAN2024:10:00"),
        ("auth_time", 2, 60),
    ],
)
@pytest.mark.parametrize("is_long", [True, False])
def test_any_other_column_of_times_is_refused_until_mapped_or_ignored(tmp_path, column, early, late, is_long):
    values = {"variable": "a", "value": [1, 2]} if is_long else {"a": [1, 2]}
    data = parse_tables() | {"events": pd.DataFrame({"stay_id": 7, "time": [1, 47], column: [early, late], **values})}
    assert f"--column events.known={column}" in get_refusal(tmp_path, data)
    assert len(list_visible_events(prepare_dataset(tmp_path, data, column=[f"events.known={column}"]))) == 1
    assert len(list_visible_events(prepare_dataset(tmp_path, data, ignore=[column.upper()]))) == 2


def test_a_date_of_death_with_no_start_is_one_of_the_questions(tmp_path):
    data = parse_tables("stay_id,dod\n7,2024-01-13\n", events="stay_id,time,hr,auth_time\n7,1,80,2\n")
    assert parse_first_answers(get_refusal(tmp_path, data)) == [
        "--ignore",
        "stays.dod",
        "--column",
        "events.known=auth_time",
    ]


def test_a_column_of_time_plus_delay_is_refused_regardless_of_its_name(tmp_path):
    data = make_cohort(20)
    data["events"]["t2"] = data["events"]["time"] + np.random.default_rng(0).exponential(6, len(data["events"]))
    assert "--column events.known=t2" in get_refusal(tmp_path, data)


def test_a_column_of_times_that_is_the_label_needs_no_flag(tmp_path):
    data = parse_tables("stay_id,time_to_relapse\n7,90\n", events="stay_id,time,hr\n7,1,80\n")
    assert "--ignore time_to_relapse" in get_refusal(tmp_path, data)
    assert prepare_dataset(tmp_path, data, label="time_to_relapse").manifest.default_task == ["time_to_relapse"]


def test_a_mistyped_ignore_is_refused_and_an_ignored_fact_is_removed(tmp_path):
    assert "Did you mean 'age'" in get_refusal(tmp_path, write_tables(tmp_path / "icu"), ignore="agee")
    prepared = prepare_dataset(tmp_path, tmp_path / "icu", ignore="age")
    assert prepared.fact_names == ["sex"]
    assert prepare_dataset(tmp_path, prepared.directory, ignore=["age", "sex"]).fact_names == []
    assert "Prepare the raw data again" in get_refusal(tmp_path, prepared.directory, ignore="value")


@pytest.mark.parametrize("column", ["units", "valueuom", "Result Unit", "UOM"])
def test_units_are_read_under_their_usual_names(tmp_path, column):
    dataset = prepare_dataset(tmp_path, parse_tables(events=f"stay_id,time,variable,value,{column}\n7,1,a,1,mg/dL\n"))
    assert get_visible_stays(dataset)["7"].events["unit"].tolist() == ["mg/dL"]


def test_unit_columns_are_detected_by_content_and_by_a_wide_variable_prefix(tmp_path):
    data = parse_tables(events="stay_id,time,variable,value,einheit\n7,1,a,1,µmol/L\n")
    assert "--column events.unit=einheit" in get_refusal(tmp_path, data)
    wide = prepare_dataset(tmp_path, parse_tables(events="stay_id,time,a,a_unit,b\n7,1,1,mg/dL,2\n"))
    assert get_visible_stays(wide)["7"].events[["variable", "unit"]].to_numpy().tolist() == [["a", "mg/dL"], ["b", ""]]


@pytest.mark.parametrize(
    ("column", "given", "withheld"),
    [
        ("status", "Given", "Refused"),
        ("MAR_ACTION", "New Bag", "HELD"),
        ("event_txt", "Administered", "Not Given"),
        ("given", "Y", "N"),
        ("Dose Status", "completed", "entered-in-error"),
    ],
)
def test_a_dose_that_was_not_given_is_dropped_and_counted(tmp_path, column, given, withheld):
    events = f"stay_id,time,variable,value,kind,{column}\n7,1,a,5,drug,{given}\n7,2,a,6,drug,{withheld}\n"
    dataset = prepare_dataset(tmp_path, parse_tables(events=events))
    assert list_visible_events(dataset) == [("7", "a", 1, 5)]
    assert dataset.manifest.dropped == {f"events whose status is '{withheld}'": 1}


def test_unknown_statuses_and_unmapped_status_columns_raise_questions(tmp_path):
    header = "stay_id,time,variable,value,kind"
    data = parse_tables(
        events=f"{header},status\n7,1,a,5,drug,verabreicht\n7,2,a,6,drug,abgelehnt\n7,3,b,1,lab,prelim\n"
    )
    assert "--given abgelehnt,verabreicht" in get_refusal(tmp_path, data)
    assert list_visible_events(prepare_dataset(tmp_path, data, given="verabreicht")) == [
        ("7", "a", 1, 5),
        ("7", "b", 3, 1),
    ]
    assert "--column events.status=remark" in get_refusal(
        tmp_path, parse_tables(events=f"{header},remark\n7,1,a,5,drug,Held\n")
    )


def test_a_stopped_dose_is_kept_only_if_it_has_an_end(tmp_path):
    events = (
        "stay_id,time,end,variable,value,kind,status\n7,1,3,a,5,drug,Stopped\n7,4,,a,6,drug,Stopped\n"
        "7,5,,a,Held,drug,\n"
    )
    assert list_visible_events(prepare_dataset(tmp_path, parse_tables(events=events))) == [("7", "a", 1, 5)]


@pytest.mark.parametrize(
    ("column", "time", "dose_count"), [("icd", "1", 1), ("order_id", "1", 6), ("icd", "2024-01-01", 6)]
)
def test_doses_duplicated_by_a_join_are_deduplicated(tmp_path, column, time, dose_count):
    rows = "".join(f"7,{time},Heparin,5000,medication,{index}\n" for index in range(6))
    dataset = prepare_dataset(tmp_path, parse_tables(events=f"stay_id,time,variable,value,kind,{column}\n{rows}"))
    assert len(list_visible_events(dataset)) == dose_count
    assert dataset.manifest.dropped.get("duplicate doses", 0) == 6 - dose_count


@pytest.mark.parametrize("is_long", [True, False])
@pytest.mark.parametrize("is_typed", [True, False])
def test_midnights_are_dates_for_a_variable_that_has_no_other_time(tmp_path, is_long, is_typed):
    rows = (
        "7,2024-01-01 09:00,hr,1\n7,2024-01-02 00:00,hr,2\n7,2024-01-02 00:00,lactate,3\n7,2024-01-03 00:00,lactate,4\n"
    )
    data = parse_tables(events=f"stay_id,time,variable,value\n{rows}")
    if is_typed:
        data["events"]["time"] = pd.to_datetime(data["events"]["time"])
    if not is_long:
        data["events"] = data["events"].pivot(index=["stay_id", "time"], columns="variable", values="value")
    assert list_visible_events(prepare_dataset(tmp_path, data)) == [
        ("7", "hr", 1, 1),
        ("7", "hr", 16, 2),
        ("7", "lactate", 40, 3),
    ]


def test_midnights_are_classified_for_result_times_and_for_each_kind_of_study(tmp_path):
    events = "stay_id,time,known,variable,value\n7,1,2024-01-01 10:00,hr,1\n7,2,2024-01-03 00:00,culture,1\n"
    studies = "stay_id,kind,time,text\n7,note,2024-01-03 07:00,seen\n7,letter,2024-01-03 00:00,late\n"
    stay = get_visible_stays(prepare_dataset(tmp_path, parse_tables(events=events, studies=studies)))["7"]
    assert (stay.events["variable"].tolist(), [study.text for study in stay.studies]) == (["hr"], ["seen"])


@pytest.mark.parametrize(
    ("column", "unit", "scale"),
    [("offset_minutes", "minutes", 60), ("t", "minutes", 60), ("day", "days", 1 / 24), ("t", "seconds", 3600)],
)
def test_times_that_are_not_hours_are_refused_until_the_unit_is_given(tmp_path, column, unit, scale):
    data = {"stays": pd.DataFrame({"stay_id": [7]})}
    data["events"] = pd.DataFrame({"stay_id": 7, column: np.array([12, 192]) * scale, "hr": [80, 90]})
    assert f"     --time-unit {unit}\n" in get_refusal(tmp_path, data, column={"time": column})
    dataset = prepare_dataset(tmp_path, data, column={"time": column}, time_unit=unit)
    assert list_visible_events(dataset) == [("7", "hr", 12, 80)]
    assert prepare_dataset(tmp_path, dataset.directory, time_unit=unit).manifest.ingest_options.time_unit == [unit]
    assert "Prepare the raw data again" in get_refusal(tmp_path, dataset.directory, time_unit="hours")


def test_columns_may_have_different_time_units(tmp_path):
    data = parse_tables("stay_id,los_days\n7,3\n", events="stay_id,time,hr\n7,12,80\n")
    assert "--time-unit los_days=days" in get_refusal(tmp_path, data, column=["end=los_days"])
    dataset = prepare_dataset(tmp_path, data, column=["end=los_days"], time_unit="los_days=days")
    assert (dataset.stays["end_hours"][0], list_visible_events(dataset)) == (72, [("7", "hr", 12, 80)])
    dataset = prepare_dataset(tmp_path, data, column=["end=los_days"], time_unit="minutes")
    assert (dataset.stays["end_hours"][0], list_visible_events(dataset)) == (72, [("7", "hr", 0.2, 80)])


@pytest.mark.parametrize("time_column", [None, "text_known"])
@pytest.mark.parametrize("uses_studies_flag", [True, False])
def test_untimed_studies_beside_timed_events_need_an_assumption(tmp_path, time_column, uses_studies_flag):
    (tmp_path / "a.png").touch()
    studies = pd.DataFrame({"stay_id": [7], "kind": "cxr", "path": str(tmp_path / "a.png"), "text": "Expired on day 8"})
    studies = studies.assign(text_known=190) if time_column else studies
    data = parse_tables(events="stay_id,time,hr\n7,1,80\n") | ({} if uses_studies_flag else {"studies": studies})
    flags = {"studies": studies} if uses_studies_flag else {}
    assert "--assume studies-precede-cutoff" in get_refusal(tmp_path, data, **flags)
    dataset = prepare_dataset(tmp_path, data, assume="studies-precede-cutoff", **flags)
    dataset = prepare_dataset(tmp_path, dataset.directory)
    assert [study.text for study in get_visible_stays(dataset)["7"].studies] == [
        "" if time_column else "Expired on day 8"
    ]


@pytest.mark.parametrize("early_stay_count", [0, 8, 55])
@pytest.mark.parametrize("row_fraction", [1, 0.25])
def test_records_that_stop_early_need_ends_or_an_assumption(tmp_path, early_stay_count, row_fraction):
    rng, data = np.random.default_rng(1), make_cohort(200)
    ends = np.where(np.arange(200) < early_stay_count, rng.uniform(6, 40 if early_stay_count > 10 else 12, 200), 96)
    events = data["events"].sample(frac=row_fraction, random_state=0)
    data["events"] = events[events["time"] < ends[events["stay_id"].astype(int)]]
    if early_stay_count:
        assert "--assume stays-reach-cutoff" in get_refusal(tmp_path, data)
        assert (
            len(Cohort.select_eligible_stays(prepare_dataset(tmp_path, data, assume="stays-reach-cutoff"), 48).rows)
            == 200
        )
        data["stays"]["end"] = ends
    assert len(Cohort.select_eligible_stays(prepare_dataset(tmp_path, data), 48).rows) == 200 - early_stay_count


@pytest.mark.parametrize("is_fatal", [True, False])
def test_a_few_records_that_stop_early_matter_only_if_they_reveal_a_rare_outcome(tmp_path, is_fatal):
    data = make_cohort(300)
    data["stays"]["died"] = data["stays"].index.isin(range(0, 6) if is_fatal else range(10, 16))
    data["events"] = data["events"].query("time < 20 or stay_id not in ['0', '1', '2', '3']")
    if is_fatal:
        assert "records of 4 of 300 stays stop" in get_refusal(tmp_path, data)
    else:
        assert not prepare_dataset(tmp_path, data).manifest.ingest_options.assume


@pytest.mark.parametrize("name", ["events.parquet", "events.csv", "events"])
def test_a_directory_of_parts_is_read_and_refreshed(tmp_path, name):
    directory = write_tables(tmp_path / "icu", events=None) / name
    events = pd.read_csv(io.StringIO(EVENTS_CSV), dtype={"stay_id": str})
    if name == "events.parquet":
        events.to_parquet(directory, partition_cols=["stay_id"])
    else:
        directory.mkdir()
        for index in range(3):
            events[index : index + 1].to_csv(directory / f"part-{index}.csv", index=False)
    (directory / "_SUCCESS").touch()
    assert list_visible_events(open_data(DataSpec(tmp_path / "icu"))) == [
        ("007", "HR", 0.5, 80),
        ("7", "Lactate", 2, 1.25),
    ]
    max(path for path in directory.rglob("*.*")).unlink()
    assert list_visible_events(open_data(DataSpec(tmp_path / "icu"))) == [("007", "HR", 0.5, 80)]


def test_a_joined_column_with_a_blank_cell_is_withheld_but_stored(tmp_path):
    data = make_cohort(30)
    wide = data["events"].pivot_table(index=["stay_id", "time"], columns="variable", values="value").reset_index()
    data["events"] = wide.assign(z=(wide["stay_id"].astype(int) % 2).mask(wide.index == 5), alive=1)
    dataset = prepare_dataset(tmp_path, data)
    assert dataset.manifest.withheld_variables == {"z": "never changes within a stay"}
    assert {event.variable for event in list_visible_events(dataset)} == {"Heart rate", "Lactate", "Sodium", "Urine"}


def test_numbers_in_a_text_column_get_a_canonical_spelling(tmp_path):
    dataset = prepare_dataset(
        tmp_path, write_tables(tmp_path / "icu", stays="stay_id;bmi;ward\n007;21,50;3.0\n7;unknown;CCU\n")
    )
    assert dataset.labels[["bmi", "ward"]].to_numpy().tolist() == [["21.5", "3"], ["unknown", "CCU"]]
