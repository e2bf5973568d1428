"""`--events` and `--doses` add tables to the data of any source, raw or prepared."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sources.user_tables import Event, get_visible_stays, list_visible_events, write_tables
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import STUDIES_PRECEDE_CUTOFF
from vitimm_core.sources.preparation import DataSpec, UserAnswers, open_data

SOURCE_CODE = """
import pandas as pd
from vitimm_core import Tables

def read(request):
    stays = pd.DataFrame({"stay_id": [f"s{index}" for index in range(80)], "end_hours": 100.0})
    labels = stays[["stay_id"]].assign(died=stays.index % 2)
    events = stays[["stay_id"]].assign(variable="Blood pressure", hours=47.0, text="120/80")
    return Tables(stays.assign(start=pd.Timestamp("2024-03-13")), events, labels=labels, tasks={"died": ["died"]})
"""


@pytest.fixture
def prepared_directory(tmp_path):
    events = "stay_id,time,variable,value\n007,1,BP,120/80\n"
    return vitimm_core.prepare(write_tables(tmp_path / "raw", events=events), out=tmp_path / "prepared").directory


def test_long_wide_and_dose_tables_are_added_to_prepared_data_and_stored(tmp_path, prepared_directory):
    write_tables(
        tmp_path,
        stays=None,
        events=None,
        labs="stay_id,time,auth,variable,value\n7,2,3,Marker,>15\n7,4,50,Marker,1\n8,1,2,Marker,1\n",
        vent="subject_id,time,peep\np1,2024-03-13 10:00,5\np1,2024-03-13 11:00,8\n",
        mar="stay_id,time,variable,value\n7,5,Heparin,100\n7,5,Heparin,100\n",
    )
    options = {"events": [tmp_path / "labs.csv", tmp_path / "vent.csv"], "doses": tmp_path / "mar.csv"}
    columns = {"labs.known": "auth"}
    opened = open_data(DataSpec(prepared_directory, options=options, columns=columns))
    vitimm_core.prepare(prepared_directory, out=tmp_path / "merged", column=columns, **options)
    for dataset in (opened, PreparedDataset.open(tmp_path / "merged")):
        stays = get_visible_stays(dataset)
        assert stays["007"].events[["hours", "concept_value"]].to_numpy().tolist() == [
            [1, 120],
            [1, 80],
            [2, 5],
            [3, 8],
        ]
        assert stays["7"].events[["kind", "concept_value"]].to_numpy().tolist() == [
            ["measurement", 15],
            ["medication", 100],
        ]
        assert dataset.manifest.dropped == {"events of stays that are not listed": 1, "duplicate doses": 1}
    assert len(list_visible_events(PreparedDataset.open(prepared_directory))) == 2


def test_a_changed_file_or_a_data_frame_is_read_anew(tmp_path, prepared_directory):
    frame = pd.DataFrame({"stay_id": ["7"], "time": 1, "variable": "Marker", "value": 1})
    for value in (1, 22):
        frame.assign(value=value).to_csv(tmp_path / "labs.csv", index=False)
        for table in (tmp_path / "labs.csv", frame.assign(value=value)):
            dataset = open_data(DataSpec(prepared_directory, options={"events": table}))
            assert list_visible_events(dataset)[-1] == ("7", "Marker", 1, value)


def test_events_are_added_to_a_dataset_of_format_1():
    directory = Path(__file__).parents[1] / "formats" / "1" / "dataset"
    dataset = PreparedDataset.open(directory)
    event = (dataset.stays["stay_id"].iloc[-1], "Marker", 1, 2)
    frame = pd.DataFrame([event], columns=["stay_id", "variable", "time", "value"])
    merged = open_data(
        DataSpec(
            directory,
            options={"events": frame},
            roots={"cxr": directory.parent / "films"},
            answers=UserAnswers(assume=(STUDIES_PRECEDE_CUTOFF,)),
        )
    )
    assert sorted(map(repr, list_visible_events(merged))) == sorted(
        map(repr, [*list_visible_events(dataset), Event(*event[:2], 1.0, 2.0)])
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "--column events.known=auth_time"),
        ({"column": {"known": "auth_tme"}}, "auth_tme"),
        ({"events": "absent.csv"}, "absent.csv of --events"),
    ],
)
def test_an_unread_time_or_a_wrong_flag_is_refused(tmp_path, prepared_directory, flags, message):
    (tmp_path / "labs.csv").write_text("stay_id,time,auth_time,variable,value\n7,2,3,Marker,1\n")
    with pytest.raises(UserError, match=message):
        vitimm_core.prepare(prepared_directory, out=tmp_path / "merged", **{"events": tmp_path / "labs.csv"} | flags)


@pytest.mark.usefixtures("few_boosting_rounds")
def test_a_run_inherits_or_asks_for_its_events(tmp_path):
    (source := tmp_path / "source.py").write_text(SOURCE_CODE)
    (directory := tmp_path / "raw").mkdir()
    markers = pd.DataFrame({"stay_id": [f"s{index}" for index in range(80)], "time": 5, "variable": "My marker"})
    markers.assign(value=markers.index % 2 + np.random.default_rng(0).normal(5, 0.5, 80)).to_csv(directory / "labs.csv")
    flags = {"data": directory, "source": str(source)}
    run = vitimm_core.train(**flags, events="labs.csv", modality=["clinical"], model="trees", out=tmp_path / "run")
    expected = vitimm_core.predict(run, **flags)
    shutil.move(directory / "labs.csv", tmp_path / "labs.csv")
    pd.testing.assert_frame_equal(vitimm_core.predict(run, **flags, events=tmp_path / "labs.csv"), expected)
    with pytest.raises(UserError, match=r"(?s)trained with --events.*--without 'My marker'"):
        vitimm_core.predict(run, **flags)
    assert not vitimm_core.predict(run, **flags, without=["My marker"]).equals(expected)
