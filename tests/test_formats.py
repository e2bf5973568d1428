"""Stored datasets and runs: earlier formats still open, and the current one does not change."""

import json
import runpy
import shutil
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from tiny_models import make_tiny_text_encoder

import vitimm_core
from vitimm_core import Run, UserError
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.storage.csv import read_csv
from vitimm_core.storage.schemas import dataset
from vitimm_core.storage.schemas.run import RUN_FORMAT, StoredEvaluationResult, StoredRunManifest

FORMAT_DIRECTORIES = sorted(path.parent for path in Path(__file__).with_name("formats").glob("*/run"))


def build_root_mapping(directory):
    return dict.fromkeys(json.loads((directory / "dataset/dataset.json").read_text())["roots"], directory / "films")


def test_the_current_formats_have_stored_fixtures():
    for name, version in (("dataset/dataset.json", dataset.DATASET_FORMAT), ("run/run.json", RUN_FORMAT)):
        assert version in {json.loads((directory / name).read_text())["format"] for directory in FORMAT_DIRECTORIES}


def list_key_paths(value, prefix=""):
    """Return the path of every key in nested JSON. The items of a list share one path."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, item in items for path in (f"{prefix}/{key}", *list_key_paths(item, f"{prefix}/{key}"))}


def list_stored_keys(run_directory):
    keys = {path.name: list_key_paths(json.loads(path.read_text())) for path in run_directory.glob("[ers]*.json")}
    return keys | {path.name: set(pq.read_schema(path).names) for path in run_directory.glob("*.parquet")}


def test_a_new_run_has_the_keys_and_columns_of_the_stored_current_format(tmp_path):
    """If this fails, raise `RUN_FORMAT` and add a migration, unless the current format is unreleased."""
    directory = FORMAT_DIRECTORIES[-1]
    expected_run = Run(directory / "run/members/0")
    settings = expected_run.config.get_settings(["modality", "label", "fact", "chart", "image", "members", "hidden"])
    settings |= {"text": make_tiny_text_encoder(tmp_path / "text"), "epochs": 1, "root": build_root_mapping(directory)}
    run = vitimm_core.train(directory / "dataset", out=tmp_path / "run", **settings)
    expected = list_stored_keys(expected_run.folder)
    assert len(expected) == 6
    assert list_stored_keys(run.folder) == expected


def test_the_stored_schemas_have_every_field_of_the_runtime_classes():
    """A field that only the runtime class has would not be saved."""
    manifest = Run(FORMAT_DIRECTORIES[-1] / "run/members/0").manifest
    stored = StoredRunManifest.from_runtime(manifest).dump_for_runtime()
    version_keys = {"/format", "/release", "/vocabulary_version"}
    assert list_key_paths(stored) == list_key_paths(manifest.model_dump(by_alias=False)) | version_keys
    table_fields = {"stays", "facts", "modality_presence", "subgroup_columns", "targets", "scores"}
    table_fields |= {"ablation_scores", "baseline_scores"}
    assert {field.name for field in fields(EvaluationResult)} == {*StoredEvaluationResult.model_fields, *table_fields}


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_a_stored_run_reproduces_its_predictions_on_the_stored_dataset(directory, tmp_path):
    ensemble = Run(directory / "run")
    for run in (ensemble, *ensemble.members):
        expected = read_csv(run.folder / "predictions.csv")["probability"].to_numpy()
        actual = vitimm_core.predict(run, directory / "dataset", root=build_root_mapping(directory))[
            "probability"
        ].to_numpy()
        assert actual == pytest.approx(expected, abs=1e-3)
    assert len(vitimm_core.compare([ensemble, *ensemble.members], out=tmp_path / "comparison")) == 3
    metrics = vitimm_core.evaluate(
        ensemble, directory / "dataset", root=build_root_mapping(directory), out=tmp_path / "evaluation"
    )
    assert metrics["test"]["stays"] == ensemble.metrics["test"]["stays"]


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_a_stored_run_refuses_values_on_another_scale(directory, tmp_path):
    dataset_directory = shutil.copytree(directory / "dataset", tmp_path / "dataset")
    events = pq.read_table(path := dataset_directory / "events/00000.parquet")
    for name in {"value", "concept_value"}.intersection(events.column_names):
        events = events.set_column(events.column_names.index(name), name, pc.multiply(events[name], 18))
    pq.write_table(events, path)
    manifest = dataset_directory / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"id": f"rescaled-{directory.name}"}))
    with pytest.raises(UserError, match="'Lactate' is on another scale"):
        vitimm_core.predict(directory / "run", dataset_directory, root=build_root_mapping(directory))


@pytest.fixture
def copied_directory(tmp_path):
    return shutil.copytree(FORMAT_DIRECTORIES[-1], tmp_path / "copy")


def test_a_newer_dataset_is_refused(copied_directory):
    manifest = copied_directory / "dataset/dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": dataset.DATASET_FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade ViTiMM"):
        vitimm_core.predict(
            copied_directory / "run", copied_directory / "dataset", root=build_root_mapping(copied_directory)
        )


@pytest.mark.parametrize("path", ["../films/0.png", "/films/0.png"])
def test_a_stored_path_outside_its_root_is_refused(copied_directory, path):
    studies_path = copied_directory / "dataset/studies.parquet"
    pd.read_parquet(studies_path).assign(path=path).to_parquet(studies_path)
    with pytest.raises(UserError, match="leads outside its root directory"):
        vitimm_core.predict(
            copied_directory / "run", copied_directory / "dataset", root=build_root_mapping(copied_directory)
        )


def test_the_error_names_a_damaged_dataset_file(copied_directory):
    (copied_directory / "dataset/events/00000.parquet").write_bytes(b"PAR1")
    with pytest.raises(UserError, match=r"00000\.parquet: it is missing or damaged"):
        vitimm_core.predict(
            copied_directory / "run", copied_directory / "dataset", root=build_root_mapping(copied_directory)
        )


@pytest.mark.parametrize(
    "run_directory",
    [path for directory in FORMAT_DIRECTORIES for path in sorted(directory.glob("runs/*"))],
    ids=lambda path: f"{path.parents[1].name}-{path.name}",
)
def test_each_stored_model_and_task_type_predicts_its_stored_scores(run_directory):
    expected = read_csv(run_directory / "predictions.csv").filter(regex="^(probability|prediction)")
    directory = run_directory.parents[1]
    actual = vitimm_core.predict(run_directory, directory / "dataset", root=build_root_mapping(directory))
    assert expected.shape[1] > 0
    assert actual[expected.columns].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)


def test_a_stopped_run_of_format_1_resumes_from_its_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FORMAT_DIRECTORIES[0], tmp_path / "copy"))
    flags = runpy.run_path(FORMAT_DIRECTORIES[0].with_name("make_model_runs.py"))["make_stopped_run_flags"](Path())
    vitimm_core.train(out="stopped", resume=True, **flags)
    assert "Resuming at step 1 of 3" in capsys.readouterr().out
    resumed, uninterrupted = map(load_file, ("stopped/weights.safetensors", "finished.safetensors"))
    assert resumed.keys() == uninterrupted.keys()
    for name, tensor in resumed.items():
        assert tensor == pytest.approx(uninterrupted[name], abs=1e-4), name
