"""Exports with arbitrary file names and several event tables, and reuse of their answers for later exports."""

import shlex

import numpy as np
import pandas as pd
import pytest
from sources.refusals import get_refusal, parse_first_answers, prepare_dataset
from sources.user_tables import list_visible_events, open_test_dataset, write_tables
from typer.testing import CliRunner

import vitimm_core
from vitimm_core import UserError
from vitimm_core.cli import app
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.sources.preparation import CommandContext, DataSpec, UserAnswers, open_data
from vitimm_core.tasks import infer_task

LABS = "stay_id,time,known,variable,value\n007,1,60,Lactate,9\n007,2,3,Lactate,2\n"
VITALS = "stay_id,time,vitalid,HR\n007,1,1,80\n007,2,2,81\n"
EXPECTED_EVENTS = [("007", "HR", 1, 80), ("007", "HR", 2, 81), ("007", "Lactate", 2, 2)]


def write_export(directory, stay_indices, encoding="cp1252"):
    """Stay 0 has only ambiguous dates. The lactate of hour 47 is reported after the cut-off."""
    tables = {
        "Fälle": ["CSN;Aufnahme;Entlassung;Größe;Disposition"],
        "flowsheet": ["CSN;RECORDED_TIME;FLO_MEAS_NAME;MEAS_VALUE"],
        "labs": ["CSN;labid;TAKEN_TIME;RESULT_TIME;COMPONENT_NAME;ORD_VALUE"],
        "mar": ["CSN;TAKEN_TIME;MEDICATION_NAME;MAR_ACTION;SIG"],
    }
    for index in stay_indices:
        rng, start = np.random.default_rng(index), pd.Timestamp(2024, 3, 1) + pd.Timedelta(hours=7 * index)
        timestamps = {hour: f"{start + pd.Timedelta(hours=hour + 0.5):%d/%m/%Y %H:%M}" for hour in range(100)}
        disposition = ("Expired", "Home", "SNF")[index % 3]
        tables["Fälle"].append(f"c{index};{timestamps[0]};{timestamps[99]};{170 + index % 9};{disposition}")
        for hour in (2, 20, 47):
            lactate = rng.normal(4 + (index % 3 == 0), 0.7)
            tables["flowsheet"].append(f"c{index};{timestamps[hour]};Pulse;{rng.integers(60, 120)}")
            tables["flowsheet"].append(f"c{index};{timestamps[hour]};Device;Room air")
            tables["labs"].append(
                f"c{index};{100 * index + hour};{timestamps[hour]};{timestamps[hour + 2]};Lactate;{lactate:.2f}"
            )
            if index:
                tables["mar"].append(f"c{index};{timestamps[hour]};Heparin;{'Held' if hour == 20 else 'Given'};2")
    directory.mkdir()
    for name, lines in tables.items():
        (directory / f"{name}.csv").write_text("\n".join(lines) + "\n", encoding)
    return directory


def test_an_export_trains_after_one_refusal_and_its_answers_are_reused_for_prediction(tmp_path, capsys):
    export, run = write_export(tmp_path / "export", range(90)), tmp_path / "run"
    with pytest.raises(UserError) as refusal:
        vitimm_core.train(data=export, modality=["clinical"], model="trees", out=run)
    flags = parse_first_answers(str(refusal.value))
    assert "--doses mar.csv" in shlex.join(flags)
    assert flags[-4:] == ["--label", "Disposition", "--positive-class", "Expired"]
    commands = (
        ["prepare", str(export), "--out", str(tmp_path / "prepared")],
        ["train", "--data", str(export), "--modality", "clinical", "--model", "trees", "--out", str(run)],
    )
    for command in commands:
        result = CliRunner().invoke(app, [*command, *flags])
        assert result.exit_code == 0, result.exception
    dataset = PreparedDataset.open(tmp_path / "prepared")
    assert [hour for stay, name, hour, _ in list_visible_events(dataset) if (stay, name) == ("c1", "Lactate")] == [
        2,
        20,
    ]
    assert dataset.manifest.dropped["events whose status is 'Held'"] == 89

    expected = vitimm_core.predict(run, tmp_path / "prepared")["probability"]
    assert expected[::3].mean() > expected[1::3].mean()
    for encoding in ("cp1252", "utf-8"):
        capsys.readouterr()
        predictions = vitimm_core.predict(run, write_export(tmp_path / encoding, [0], encoding))
        assert predictions["probability"].tolist() == pytest.approx([expected[0]])
        output = "".join(capsys.readouterr())
        assert "--date-order dmy" in output
        assert ("--encoding cp1252" in output) == (encoding == "cp1252")

    labs = tmp_path / "utf-8" / "labs.csv"
    labs.write_text(labs.read_text().replace("RESULT_TIME", "OTHER_TIME"))
    with pytest.raises(UserError, match="--column stay_id=CSN"):
        vitimm_core.predict(run, labs.parent)


def test_files_with_different_columns_in_the_events_directory_are_separate_tables(tmp_path):
    write_tables(tmp_path / "events", stays=None, events=None, labs=LABS, vitals=VITALS)
    assert sorted(list_visible_events(open_test_dataset(tmp_path, events=None))) == EXPECTED_EVENTS


def test_files_with_the_prefix_events_raise_a_question(tmp_path):
    data = write_tables(tmp_path / "data", events=None, events_labs=LABS, events_vitals=VITALS)
    assert "--events events_labs.csv --events events_vitals.csv" in get_refusal(tmp_path, data)
    flags = {"events": ["events_labs.csv", "events_vitals.csv"]}
    assert sorted(list_visible_events(prepare_dataset(tmp_path, data, **flags, variables="HR"))) == EXPECTED_EVENTS
    assert "typo" in get_refusal(tmp_path, data, **flags, column=["events.known=typo"])
    assert "no column 'HR'" in get_refusal(tmp_path, data, **flags, column=["events_labs.value=HR"])
    dataset = prepare_dataset(tmp_path, data, events="events_labs.csv", column=["events_labs.time=time"])
    assert list_visible_events(dataset) == EXPECTED_EVENTS[2:]


def test_a_run_without_column_mappings_supplies_its_file_names_but_not_its_time_unit(tmp_path):
    data = write_tables(tmp_path, events=None, labs=LABS, vitals=VITALS)
    spec = DataSpec(data, options={"events": ["labs.csv", "vitals.csv"]}, answers=UserAnswers(time_unit=("days",)))
    purpose = CommandContext("predict", run_ingest_options=open_data(spec).manifest.ingest_options)
    with pytest.raises(UserError, match="--time-unit days"):
        open_data(DataSpec(data, context=purpose))
    dataset = open_data(DataSpec(data, context=purpose, answers=UserAnswers(time_unit=("hours",))))
    assert sorted(list_visible_events(dataset)) == EXPECTED_EVENTS


@pytest.mark.parametrize(
    ("values", "positive_classes", "expected"),
    [
        (["Expired", "Home", "SNF", "Died"], ["Expired"], [1, 0, 0, 1]),
        (["Expired", "Home", "Hospice", "unknown"], ["Expired", "Hospice"], [1, 0, 1, np.nan]),
        (["Décédé", "Vivant", "Inconnu", "Vivant"], ["Décédé"], [1, 0, np.nan, 0]),
        (["Bon", "Mauvais", "Inconnu", "Bon"], ["Mauvais"], [0, 1, np.nan, 0]),
    ],
)
def test_positive_classes_encode_as_one_and_other_known_values_as_zero(tmp_path, values, positive_classes, expected):
    data = {"stays": pd.DataFrame({"stay_id": list("abcd"), "y": values})}
    if "Hospice" in values:  # distinct classes are a multi-class label unless the user names an event
        assert infer_task(data["stays"][["y"]]).classes == ["Expired", "Home", "Hospice"]
    else:
        with pytest.raises(UserError, match=f"--positive-class {shlex.quote(positive_classes[0])}"):
            infer_task(data["stays"][["y"]])
    dataset = prepare_dataset(tmp_path, data, label=["y"], positive_class=positive_classes)
    labels = dataset.labels[["y"]]
    task = infer_task(labels, None, dataset.manifest.ingest_options.positive_classes)
    np.testing.assert_array_equal(task.encode_targets(labels)[:, 0], expected)
