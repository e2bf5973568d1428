"""Reading of a user's own tables: file formats, parsing errors, the cut-off, and studies."""

import gzip
import io

import pandas as pd
import pytest
from sources.user_tables import (
    EVENTS_CSV,
    STAYS_CSV,
    get_visible_stays,
    list_visible_events,
    open_test_dataset,
    write_tables,
)

from vitimm_core import UserError
from vitimm_core.limits import LIMITS
from vitimm_core.sources.preparation import DataSpec, open_data

EXPECTED_EVENTS = [("007", "HR", 0.5, 80), ("7", "Lactate", 2, 1.25)]


def test_ids_keep_their_zeros_and_only_named_facts_reach_the_model(tmp_path):
    dataset = open_test_dataset(tmp_path)
    assert list_visible_events(dataset) == EXPECTED_EVENTS
    assert get_visible_stays(dataset)["007"].facts == {"age": 61, "sex": "female"}
    assert dataset.manifest.tasks == {"died": ["died"]}


def test_other_columns_are_labels_and_codes_keep_their_zeros(tmp_path):
    stays = "stay_id,end,outcome_time,icd,cost,Outcome,age\n007,90,80,01882,1.5,yes,>89\n7,70,,1882,NA,no,45\n"
    dataset = open_test_dataset(tmp_path, stays=stays)
    assert set(dataset.labels) == {"stay_id", "icd", "cost", "Outcome"}
    assert dataset.get_column("icd").tolist() == ["01882", "1882"]
    assert dataset.get_column("cost").fillna(-1).tolist() == [1.5, -1]
    assert dataset.stays[["end_hours", "outcome_hours", "age"]].iloc[0].tolist() == [90, 80, 89]
    assert dataset.manifest.tasks == {"outcome": ["Outcome"]}


@pytest.mark.parametrize(
    "events",
    [
        EVENTS_CSV.replace(",", ";").replace(".", ","),
        EVENTS_CSV.replace(",", "\t"),
        EVENTS_CSV.replace("\n", "\r"),
        "\ufeff" + EVENTS_CSV.replace("\n", "\r\n").strip(),
        "Export of 3 May,,,\nWard,ICU\n\n" + EVENTS_CSV.replace("\n7,", "\n,,,\n\n7,") + "Total,,,281\n",
        EVENTS_CSV.replace("stay_id,time", " Stay ID ,TIME").replace(",HR,200", ", hr ,200") + "007,50,HR,1\n",
        EVENTS_CSV.replace("0\n", "0,\n"),
        "stay_id,time,HR,Lactate\n7,2,,1.25\n007,49,200\n007,00.50,80,\n",
        "stay_id,time,HR,Lactate\n7,2:00,,1.25\n007,49:00,200,\n007,0:30,80,\n",
        "subject_id,time,HR,Lactate\np1,13/03/2024 8:30 AM,80,\np2,20/04/2024 10:15 PM,,1.25\n",
    ],
)
def test_formatting_variants_of_a_csv_give_the_same_events(tmp_path, events):
    assert list_visible_events(open_test_dataset(tmp_path, events=events)) == EXPECTED_EVENTS


@pytest.mark.parametrize("name", ["Events.XLSX", "events.parquet", "events.csv.gz", "events .txt"])
def test_every_format_gives_the_same_events_and_a_truncated_file_is_refused(tmp_path, name):
    frame = pd.read_csv(io.StringIO(EVENTS_CSV), dtype={"stay_id": str})
    starts = pd.to_datetime(["2024-03-13 08:00", "2024-03-13 08:00", "2024-04-20 20:15"])
    frame["time"] = starts + pd.to_timedelta(frame["time"], unit="h")
    writers = {
        ".XLSX": lambda path, index: frame.to_excel(path, index=index, startrow=2, engine="openpyxl"),
        ".parquet": frame.to_parquet,
    }
    path = write_tables(tmp_path, events=None) / name
    writers.get(path.suffix, frame.to_csv)(path, index=False)
    assert list_visible_events(open_data(DataSpec(tmp_path))) == EXPECTED_EVENTS
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=name):
        open_data(DataSpec(tmp_path))


def test_frames_may_have_float_ids_an_index_and_timedeltas(tmp_path):
    stays = pd.DataFrame({"stay_id": [15709, 2], "label": [True, False]}).set_index("stay_id")
    events = pd.DataFrame({"stay_id": [15709.0], "time": [pd.Timedelta("90min")], "hr": [80]})
    dataset = open_data(DataSpec({"Stays": stays, "events": events}))
    assert list_visible_events(dataset) == [("15709", "hr", 1.5, 80)]
    assert dataset.get_column("label").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,2150-01-01,a,1\n\n7,X,a,1\n", r"events.csv, column 'time', row 4: 'X' is not a valid time"),
        ("7,1,a,1\n7,,a,1\n", r"column 'time', row 3: an empty cell"),
        ("7,01/05/2024 10:00,a,1\n", r"row 2.*--date-order dmy or --date-order mdy"),
        ("7,13/05/2024,a,1\n7,05/14/2024,a,1\n", "row 3.*another order"),
        ("7,2024-04-21T10:00Z,a,1\n", "--timezone"),
        ("7,45364.375,a,1\n", "date stored as a number"),
        ("7,10:30,a,1\n", "time of day"),
        ("7,99999999999:00,a,1\n", "is not a valid time"),
        ('7,1,a,"1,234"\n', "--decimal"),
        ("7,1,a,1,5\n7,1,a,1\n7,1,a,1\n", "row 2 has 5 cells"),
        ('7,1,a,"open\n7,2,a,1\n', "never closes"),
        ("1.23457E+11,1,a,1\n", "rounded as a number"),
        ("07,1,a,1\n", "lost leading zeros"),
        ("", "has no rows"),
    ],
)
def test_an_invalid_or_ambiguous_cell_is_named_in_the_error(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        open_test_dataset(tmp_path, events="stay_id,time,variable,value\n" + rows)


def test_options_resolve_ambiguous_dates_numbers_zones_and_encodings(tmp_path):
    options = {"date-order": "dmy", "decimal": ",", "timezone": "Europe/Berlin", "encoding": "cp1252"}
    write_tables(tmp_path, stays="stay_id,start\n7,2024-05-01T08:00Z\n")
    (tmp_path / "events.csv").write_text("stay_id;time;Größe\n7;01/05/2024 11:00;1,234\n", "cp1252")
    assert list_visible_events(open_data(DataSpec(tmp_path, options=options))) == [("7", "Größe", 1, 1.234)]
    with pytest.raises(UserError, match="--encoding"):
        open_data(DataSpec(tmp_path))


def test_columns_are_mapped_and_a_mistyped_one_is_refused(tmp_path):
    events = "case,at,variable,value,verified\n7,1,a,1,2\n7,47,a,2,50\n"
    columns = {"stay_id": "case", "time": "at", "known": "verified"}
    assert list_visible_events(open_test_dataset(tmp_path, {"columns": columns}, events=events)) == [("7", "a", 1, 1)]
    with pytest.raises(UserError, match="Did you mean 'verified'"):
        open_test_dataset(tmp_path, {"columns": columns | {"known": "verifed"}}, events=events)


def test_a_date_without_a_time_is_the_end_of_that_day(tmp_path):
    dataset = open_test_dataset(tmp_path, events="stay_id,time,a\n007,2024-03-14,1\n007,2024-03-15,2\n")
    assert list_visible_events(dataset) == list_visible_events(dataset, known="charttime") == [("007", "a", 40, 1)]


def test_a_blank_known_time_is_withheld_where_the_variable_has_them(tmp_path):
    dataset = open_test_dataset(
        tmp_path, events="stay_id,time,variable,value,known\n7,1,lab,1,2\n7,3,lab,2,\n7,4,hr,3,\n"
    )
    assert list_visible_events(dataset) == [("7", "lab", 1, 1), ("7", "hr", 4, 3)]
    assert sum(dataset.manifest.dropped.values()) == 1


def test_non_numeric_values_are_kept_as_text(tmp_path):
    dataset = open_test_dataset(
        tmp_path, events="stay_id,time,variable,value\n7,1,a,<0.01\n7,2,a,10³\n7,3,a,NA\n8,1,a,1\n"
    )
    events = get_visible_stays(dataset)["7"].events
    assert events["text"].tolist() == ["<0.01", "10³"]
    assert events["value"].isna().all()
    assert dataset.manifest.dropped == {"measurements with no value": 1, "events of stays that are not listed": 1}


def test_only_doses_are_prorated(tmp_path):
    events = "stay_id,time,variable,value,end,kind\n7,40,Heparin,100,56,Medication.\n7,40,Urine,900,64,output\n"
    assert list_visible_events(open_test_dataset(tmp_path, events=events)) == [("7", "Heparin", 40, 50)]


def test_a_discharge_time_joined_to_long_events_changes_no_value(tmp_path):
    events = "stay_id,time,variable,value,end,kind\n7,1,hr,80,96,\n7,2,Heparin,100,96,medication\n"
    assert list_visible_events(open_test_dataset(tmp_path, events=events)) == [
        ("7", "hr", 1, 80),
        ("7", "Heparin", 2, 100),
    ]


def test_outcomes_and_ids_in_a_wide_table_are_not_variables(tmp_path):
    events = (
        "stay_id,time,hr,Died,y,dischtime,hadm_id,hours_to_discharge,SepsisLabel,subject_id\n"
        "007,1,80,1,1,2024-03-19 10:00,5,99,0,p1\n007,2,90,1,1,2024-03-19 10:00,6,98,1,p1\n"
    )
    dataset = open_test_dataset(tmp_path, events=events)
    assert {event.variable for event in list_visible_events(dataset)} == {"hr"}
    assert len(dataset.manifest.dropped) == 5
    assert {
        event.variable
        for event in list_visible_events(open_test_dataset(tmp_path, {"options": {"variables": "y"}}, events=events))
    } == {"y"}


@pytest.mark.parametrize("end", ["", "2024-01-09 10:00"])
def test_visible_events_do_not_depend_on_a_later_overlapping_stay(tmp_path, end):
    stays = f"stay_id,patient_id,start,end\na,p,2024-01-01 10:00,{end}\n"
    events = "patient_id,time,hr\np,2024-01-01 11:00,1\np,2024-01-03 10:00,2\np,2024-01-03 11:00,3\n"
    single_stay_events = list_visible_events(open_test_dataset(tmp_path / "one", stays=stays, events=events))
    two_stay_events = list_visible_events(
        open_test_dataset(tmp_path / "two", stays=f"{stays}b,p,2024-01-02 10:00,{end}\n", events=events)
    )
    assert (
        [event for event in two_stay_events if event.stay_id == "a"]
        == single_stay_events
        == [("a", "hr", 1, 1), ("a", "hr", 48, 2)]
    )
    assert [event.hours for event in two_stay_events if event.stay_id == "b" and event.hours > 0] == [24, 25]


def test_rows_with_only_a_patient_id_are_assigned_to_stays_by_time(tmp_path):
    stays = "stay_id,patient_id,start\na,p,2024-01-01 10:00\nb,p,2024-02-01 10:00\n"
    events = "patient_id,time,hr\np,2024-02-01 12:00,3\np,2024-01-01 11:00,1\np,2024-02-01 09:00,2\n"
    dataset = open_test_dataset(tmp_path, stays=stays, events=events)
    assert list_visible_events(dataset) == [("a", "hr", 1, 1), ("b", "hr", -1, 2), ("b", "hr", 2, 3)]
    assert dataset.stays["subject_id"].tolist() == ["p", "p"]


def test_the_cutoff_applies_to_studies_and_their_reports(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "r.hea").touch()
    studies = (
        "stay_id,kind,path,time,text,text_known,view\n7,CXR,a.png,10,early,11,ap\n7,cxr,a.png,20,unsigned,,\n"
        "7,cxr,a.png,60,late,61,\n7,ecg,r.hea,47,sinus,,\n007,ecg,r,1,,,\n007,cxr,gone.png,1,,,\n"
    )
    dataset = open_test_dataset(tmp_path, studies=studies)
    stays = get_visible_stays(dataset)
    summaries = [(study.kind, study.text, study.view) for study in stays["7"].studies]
    assert summaries == [("cxr", "early", "AP"), ("cxr", "", ""), ("ecg", "sinus", "")]
    assert [study.path for study in stays["007"].studies] == [stays["7"].studies[2].path] == [tmp_path / "r"]
    assert dataset.manifest.dropped["studies whose file is missing"] == 1
    (tmp_path / "gone.png").touch()
    assert len(get_visible_stays(open_data(DataSpec(tmp_path)))["007"].studies) == 2


def test_studies_may_have_no_times_and_files_outside_the_directory(tmp_path):
    (tmp_path / "radiographs").mkdir()
    (tmp_path / "radiographs" / "a.png").touch()
    studies = f"stay_id,kind,path,text\n7,cxr,..\\radiographs\\a.png,clear\n007,cxr,{tmp_path}/radiographs/a.png,\n"
    dataset = open_test_dataset(tmp_path / "data", stays="stay_id\n7\n007\n", events=None, studies=studies)
    assert not dataset.manifest.timed
    assert dataset.studies["path"].tolist() == ["a.png", "a.png"]
    study = get_visible_stays(dataset)["7"].last_study("cxr")
    assert (study.path, study.text, study.view) == (tmp_path / "radiographs" / "a.png", "clear", None)


@pytest.mark.parametrize(
    ("studies", "message"),
    [
        ("stay_id,kind,path\n7,cxr,no.png\n", "row 2: 'no.png' is not found"),
        ("stay_id,kind,path,time\n7,cxr,stays.csv,1\n7,cxr,stays.csv,\n", "row 3: an empty cell"),
        ("stay_id,kind,path,StudyDate\n7,cxr,stays.csv,2030-01-01\n", "no cut-off would apply"),
    ],
)
def test_studies_that_are_missing_or_could_leak_are_refused(tmp_path, studies, message):
    with pytest.raises(UserError, match=message):
        open_test_dataset(tmp_path, studies=studies)


def test_a_table_that_exceeds_the_decompression_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "unpacked bytes", 1000)
    (write_tables(tmp_path, events=None) / "events.csv.gz").write_bytes(gzip.compress(EVENTS_CSV.encode() * 10_000))
    with pytest.raises(UserError, match=r"events.csv.gz: it has .* unpacked bytes"):
        open_data(DataSpec(tmp_path))


def test_a_duplicate_stay_id_is_named_in_the_error(tmp_path):
    with pytest.raises(UserError, match="row 4: '7' is listed twice"):
        open_test_dataset(tmp_path, stays=STAYS_CSV + "7,p2,2024-04-20 20:15,45,M,0\n")


def test_the_cutoff_applies_to_the_intervals_of_a_wide_table(tmp_path):
    events = "stay_id,time,end,kind,Urine,Heparin\n7,1,2,,50,\n7,40,64,,900,\n7,40,56,medication,,100\n"
    assert list_visible_events(open_test_dataset(tmp_path, events=events)) == [
        ("7", "Urine", 1, 50),
        ("7", "Heparin", 40, 50),
    ]


def test_a_discharge_time_joined_to_doses_alone_does_not_prorate_them(tmp_path):
    stays = "stay_id,end\n7,96\n"
    events = "stay_id,time,variable,value,end,kind\n7,1,Heparin,80,96,med\n7,2,Heparin,100,96,med\n"
    assert [event.value for event in list_visible_events(open_test_dataset(tmp_path, stays=stays, events=events))] == [
        80,
        100,
    ]


def test_patient_ids_are_gathered_from_every_table(tmp_path):
    stays = "stay_id,subject_id\na,p\nb,\nc,\n"
    events = "stay_id,subject_id,time,hr\nb,P,1,80\n"
    patient_ids = open_test_dataset(tmp_path, stays=stays, events=events).stays["subject_id"]
    assert patient_ids[0] == patient_ids[1] != patient_ids[2]


def test_a_file_with_only_an_unterminated_header_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no rows"):
        open_test_dataset(tmp_path, stays="stay_id,age")
