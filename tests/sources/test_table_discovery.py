"""Worksheets, `.txt` tables and tables of studies under their own names, and reuse of their names by a run."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sources.refusals import get_refusal, parse_first_answers, prepare_dataset
from sources.user_tables import list_visible_events
from typer.testing import CliRunner

import vitimm_core
from vitimm_core import UserError
from vitimm_core.cli import app
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.sources.preparation import CommandContext, DataSpec, open_data

STAYS = pd.DataFrame({"stay_id": ["a", "b"], "end": [99, 99], "died": [0, 1]})
EVENTS = pd.DataFrame({"stay_id": ["a", "a", "b"], "time": [1, 2, 3], "variable": "HR", "value": [80, 81, 90]})
CODES = pd.DataFrame({"code": ["HR"], "meaning": ["Heart rate"]})
EXPECTED_EVENTS = [("a", "HR", 1, 80), ("a", "HR", 2, 81), ("b", "HR", 3, 90)]
PLUGIN = """
import vitimm_core

@vitimm_core.hookimpl
def load(stay):
    return stay.events if stay.last_study("cxr") else None

@vitimm_core.hookimpl
def render(data):
    return vitimm_core.Chart.from_events(data)
"""


def write_export(directory, encoding="utf-8", **frames):
    directory.mkdir()
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.txt", sep="\t", index=False, encoding=encoding)
    (directory / "README.txt").write_text("An export of the ICU.\nAsk us, or the ward, for more.\n")
    Image.new("L", (8, 8)).save(directory / "0.png")
    return directory


def prepare_with_first_answers(tmp_path, data):
    flags = parse_first_answers(get_refusal(tmp_path, data))
    result = CliRunner().invoke(app, ["prepare", str(data), "--out", str(tmp_path / "prepared"), *flags])
    assert result.exit_code == 0, result.exception
    return PreparedDataset.open(tmp_path / "prepared"), flags


def open_for_run(data, training_dataset):
    return open_data(
        DataSpec(data, context=CommandContext("predict", run_ingest_options=training_dataset.manifest.ingest_options))
    )


def test_the_sheets_of_one_workbook_are_proposed_as_tables(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    with pd.ExcelWriter(data / "icu.xlsx") as writer:
        for title, frame in {"Vital signs": EVENTS, "Cases": STAYS, "Codes": CODES}.items():
            frame.to_excel(writer, sheet_name=title, index=False)
    dataset, flags = prepare_with_first_answers(tmp_path, data)
    assert flags == ["--stays", "icu.xlsx:Cases", "--events", "icu.xlsx:Vital signs"]
    assert list_visible_events(dataset) == list_visible_events(open_for_run(data, dataset)) == EXPECTED_EVENTS
    assert "Files not read: icu.xlsx:Codes." in "".join(capsys.readouterr())
    assert "--stays 'icu.xlsx:Vital signs'" in get_refusal(tmp_path, data, stays="icu.xlsx")
    assert "Cases" in get_refusal(tmp_path, data, stays="icu.xlsx:Case")


def test_a_table_of_studies_is_proposed_with_its_columns_and_is_reused_by_a_run(tmp_path):
    xrays = pd.DataFrame({"stay_id": ["a", "a"], "TakenAt": [5, 60], "Modality": "CR", "Location": "0.png"})
    data = write_export(tmp_path / "data", "utf-16", Cases=STAYS, Signals=EVENTS, Xrays=xrays)
    dataset, _ = prepare_with_first_answers(tmp_path, data)
    for studies in (dataset.studies, open_for_run(data, dataset).studies):
        assert studies[["kind", "hours", "path"]].to_numpy().tolist() == [["cxr", 5, "0.png"], ["cxr", 60, "0.png"]]
    new_data = write_export(tmp_path / "new", "utf-16", Cases=STAYS, Signals=EVENTS, Xrays=xrays[:0])
    assert open_for_run(new_data, dataset).studies.empty


def test_a_table_with_doses_and_routes_is_proposed_as_doses(tmp_path):
    orders = EVENTS.rename(columns={"variable": "Mnemonic", "value": "Dosage"}).assign(Via="IV")
    data = write_export(tmp_path / "data", Cases=STAYS, Orders=orders, Signals=EVENTS)
    assert "--doses Orders.txt --events Signals.txt" in get_refusal(tmp_path, data)


@pytest.mark.parametrize("prefix", ["", "data/", "{}/data/"])
def test_file_flags_are_relative_to_either_directory_and_a_run_reads_only_the_new_one(tmp_path, monkeypatch, prefix):
    xrays = pd.DataFrame({"stay_id": ["a"], "time": 5, "kind": "cxr", "path": "0.png"})
    data, prefix = write_export(tmp_path / "data", Cases=STAYS, Xrays=xrays), prefix.format(tmp_path)
    monkeypatch.chdir(tmp_path)
    dataset = prepare_dataset(tmp_path, data, stays=f"{prefix}Cases.txt", studies=f"{prefix}Xrays.txt")
    assert dataset.studies["stay_id"].tolist() == ["a"]
    monkeypatch.chdir(data)
    new_dataset = open_for_run(write_export(tmp_path / "new", Cases=STAYS[1:]), dataset)
    assert new_dataset.stays["stay_id"].tolist() == ["b"]
    assert new_dataset.studies.empty


def test_predict_refuses_data_without_the_studies_that_were_outside_the_training_directory(tmp_path):
    stays = pd.DataFrame({"stay_id": range(60), "end": 99, "died": np.arange(60) % 2})
    xrays = pd.DataFrame({"stay_id": range(0, 60, 3), "time": 5, "kind": "cxr", "path": "0.png"})
    data = write_export(tmp_path / "data", stays=stays, events=pd.DataFrame(dict(EVENTS.iloc[0], stay_id=range(60))))
    studies = write_export(tmp_path / "images", Xrays=xrays) / "Xrays.txt"
    (plugin := tmp_path / "radiograph.py").write_text(PLUGIN)
    modality, run = [f"radiograph={plugin}"], tmp_path / "run"
    vitimm_core.train(data=data, studies=studies, modality=["clinical", *modality], model="trees", out=run)
    with pytest.raises(UserError, match=r"(?s)trained with --studies.*--without radiograph"):
        vitimm_core.predict(run, data, modality=modality)
    with pytest.raises(UserError, match="trained with --studies"):
        vitimm_core.explain(run, data=data, stay="0", modality=modality, out=tmp_path / "explanation")
    assert len(vitimm_core.predict(run, data, modality=modality, studies=studies)) == 60
    assert len(vitimm_core.predict(run, data, modality=modality, without=["radiograph"])) == 60
