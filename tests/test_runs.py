"""Using a run: on other data, as `--init`, in an ensemble, and offline on another machine."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from tiny_models import make_cohort_with_radiographs, make_tiny_text_encoder

import vitimm_core
from vitimm_core import Run, UserError
from vitimm_core.models.common.weights import read_tensors
from vitimm_core.runs.run import EnsembleRun, SingleRun
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

OFFLINE_CLI_SCRIPT = """
import os, socket, sys, traceback
def abort(*args, **kwargs):
    traceback.print_stack()
    os._exit(99)  # a library would catch an exception
socket.socket.connect = socket.getaddrinfo = abort
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and abort())
from vitimm_core.cli import main
main()
"""


def train_run(data, output_directory, **settings):
    return vitimm_core.train(data, out=output_directory, **{"modality": "clinical", **FAST_SETTINGS, **settings})


def make_hospital_data(seed=0, **cohort_options):
    frames = make_cohort(150, seed, facts=True, **cohort_options)
    frames["stays"] = frames["stays"].rename(columns={"died": "mortality"})
    return frames


@pytest.fixture(scope="module")
def network_run(tmp_path_factory):
    return train_run(make_hospital_data(), tmp_path_factory.mktemp("runs") / "network", epochs=20, text={"facts": True})


@pytest.fixture(scope="module")
def trees_run(tmp_path_factory):
    return train_run(make_hospital_data(), tmp_path_factory.mktemp("runs") / "trees", model="trees")


def read_probabilities(run):
    return read_csv(run.folder / "predictions.csv")["probability"].to_numpy()


def test_a_moved_run_predicts_without_network_cache_or_pickle(network_run, tmp_path):
    shutil.copytree(network_run.folder, tmp_path / "moved")
    frames = make_hospital_data()
    frames["stays"] = frames["stays"].drop(columns="mortality")
    arguments = ["predict", "moved", "--data", write_cohort(frames, tmp_path / "data"), "--out", "scores.csv"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "empty"), "VITIMM_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", OFFLINE_CLI_SCRIPT, *arguments], cwd=tmp_path, env=environment, check=True)

    assert read_csv(tmp_path / "scores.csv")["probability"].to_numpy() == pytest.approx(
        read_probabilities(network_run), abs=1e-5
    )
    assert {directory.stat().st_mode & 0o77 for directory in [tmp_path / "cache", *(tmp_path / "cache").iterdir()]} == {
        0
    }


def test_evaluate_excludes_seen_patients(network_run, tmp_path):
    metrics = vitimm_core.evaluate(network_run, make_hospital_data(), out=tmp_path / "evaluation")["test"]
    assert metrics["stays"] == network_run.metrics["test"]["stays"]
    assert metrics["auroc"] == pytest.approx(network_run.metrics["test"]["auroc"])


def test_evaluate_keeps_other_patients_with_colliding_ids(network_run, tmp_path, capsys):
    metrics = vitimm_core.evaluate(network_run, make_hospital_data(seed=1), out=tmp_path / "evaluation")["test"]
    assert "they count as other patients" in capsys.readouterr().out
    assert metrics["stays"] == 150
    assert metrics["auroc"] > 0.9


def test_a_new_export_of_seen_patients_is_recognized_by_age(tmp_path):
    def make_export(seed, *added_variables):
        frames = make_hospital_data(seed)
        frames["stays"]["age"] = np.random.default_rng(seed).integers(18, 90, 150)
        first_events = frames["events"].groupby("stay_id").head(1)
        frames["events"] = pd.concat(
            [frames["events"], *(first_events.assign(variable=name, time=0) for name in added_variables)]
        )
        return frames

    run = train_run(make_export(0), tmp_path / "run", model="trees")
    same_metrics = vitimm_core.evaluate(run, make_export(0, "Weight"), out=tmp_path / "same")["test"]
    other_metrics = vitimm_core.evaluate(run, make_export(1, "Weight"), out=tmp_path / "other")["test"]
    assert (same_metrics["stays"], other_metrics["stays"]) == (run.metrics["test"]["stays"], 150)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_predict_replaces_its_own_output_and_no_other_file(network_run, tmp_path, suffix):
    data = write_cohort(make_hospital_data(), tmp_path / "data")
    for _ in range(2):
        vitimm_core.predict(network_run, data, out=tmp_path / f"scores{suffix}")
    (tmp_path / f"notes{suffix}").write_bytes(b"\xff mine")
    other_paths = [data / "stays.csv", network_run.folder / "predictions.csv", network_run.folder / "seen.parquet"]
    for path in [*other_paths, tmp_path / f"notes{suffix}"]:
        with pytest.raises(UserError, match="predict did not write it"):
            vitimm_core.predict(network_run, data, out=path)


def test_compare_and_preview_do_not_overwrite_user_files(vitimm, network_run, trees_run, tmp_path):
    for name in ("table1.tex", "text.txt"):
        (tmp_path / name).write_text("mine")
    compare_process = vitimm("compare", network_run.folder, trees_run.folder, "--out", tmp_path)
    with pytest.raises(UserError, match=r"text\.txt already exists"):
        vitimm_core.preview(make_hospital_data(), run=network_run, stay=1, out=tmp_path)
    assert (compare_process.status, "table1.tex already exists" in compare_process.err) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 2


def test_calibration_keeps_the_training_prevalence_if_validation_has_no_positives(tmp_path):
    frames = make_cohort(150)
    stays = frames["stays"]
    stays["split"] = np.where(stays.index % 5, "train", "test")
    stays.loc[stays.index[stays["died"] == 0][:8], "split"] = "val"
    runs = [train_run(frames, tmp_path / "a"), train_run(frames, tmp_path / "b", balance_classes=True, seed=1)]
    for run in [*runs, vitimm_core.ensemble(runs, out=tmp_path / "ensemble")]:
        train_rows = read_csv(run.folder / "predictions.csv").query("split == 'train'")
        assert train_rows["probability"].mean() == pytest.approx(train_rows["label"].mean(), abs=0.01)
        assert run.metrics["test"]["threshold"] == pytest.approx(train_rows["label"].mean(), abs=0.01)
        assert "Validation has one class only for died" in (run.folder / "report.html").read_text("utf-8")
    assert run.weights == pytest.approx([0.5, 0.5])
    selection_metrics = [
        entry["merit"] for entry in json.loads((runs[0].folder / "evidence.json").read_text())["history"]
    ]
    assert selection_metrics == sorted(selection_metrics)


@pytest.mark.parametrize("has_times", [False, True])
def test_untimed_studies_are_stated_in_the_report_and_the_predictions(tmp_path, has_times):
    frames = make_cohort_with_radiographs(tmp_path)
    frames["studies"] = frames["studies"].assign(time=0) if has_times else frames["studies"].drop(columns="time")
    run = train_run(frames, tmp_path / "run", modality="cxr", assume=[] if has_times else "studies-precede-cutoff")
    page = (run.folder / "report.html").read_text("utf-8")
    assert ("--assume studies-precede-cutoff" in page, "hour 0<" in page) == (not has_times, has_times)
    notice = vitimm_core.predict(run, frames).set_index("stay_id")["notice"]["1"]  # a stay with a radiograph
    assert (bool(notice), "hours after its study" in page) == (not has_times, False)


def test_runs_that_start_in_the_same_second_get_distinct_private_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vitimm_core.training.run_directory.time", SimpleNamespace(time=lambda: 0))
    directories = {train_run(make_cohort(), None, model="trees").folder for _ in range(2)}
    assert [directory.stat().st_mode & 0o77 for directory in directories] == [0, 0]


def test_data_with_none_of_the_runs_variables_is_refused(network_run):
    frames = make_hospital_data()
    frames["events"]["variable"] += " (new)"
    with pytest.raises(UserError, match="data for any of the run's modalities"):
        vitimm_core.predict(network_run, frames)


def test_init_adapts_a_run_to_a_hospital_that_lacks_a_variable(network_run, tmp_path):
    frames = make_hospital_data(seed=2, prefix="b")
    frames["events"] = frames["events"][frames["events"]["variable"] != "Heart rate"]
    adapted_run = vitimm_core.train(frames, init=network_run, epochs=1, teacher=0, out=tmp_path / "adapted")
    assert adapted_run.metrics["test"]["auroc"] > 0.95
    assert (
        adapted_run.metrics["test"]["brier"]
        < train_run(frames, tmp_path / "scratch", epochs=1).metrics["test"]["brier"]
    )
    # The adapted run still excludes the first hospital's seen patients.
    assert vitimm_core.evaluate(adapted_run, make_hospital_data(), out=tmp_path / "evaluation")["test"]["stays"] < 50


def test_init_adds_and_drops_a_modality(network_run, tmp_path):
    frames = make_hospital_data()
    doses = frames["events"][::40].assign(variable="Heparin", kind="medication", unit="units")
    frames["events"] = frames["events"].merge(doses, how="outer")
    settings = {"epochs": 1, "teacher": 0}
    extended_run = vitimm_core.train(
        frames, init=network_run, modality=["medications", "clinical"], out=tmp_path / "a", **settings
    )
    reduced_run = vitimm_core.train(frames, init=extended_run, modality="clinical", out=tmp_path / "b", **settings)
    assert (extended_run.modality_names, reduced_run.modality_names) == (["medications", "clinical"], ["clinical"])
    assert min(extended_run.metrics["test"]["auroc"], reduced_run.metrics["test"]["auroc"]) > 0.95


def make_data_with_other_splits():
    frames = make_hospital_data()
    frames["stays"]["split"] = np.resize(["train", "train", "val", "test"], 150)
    return frames


def test_init_refuses_test_patients_that_the_first_run_trained_on(network_run, tmp_path):
    with pytest.raises(UserError, match="would inflate the test metrics"):
        train_run(make_data_with_other_splits(), tmp_path / "run", init=network_run)


def test_an_ensemble_supports_predict_and_compare(vitimm, network_run, trees_run, tmp_path):
    assert vitimm("ensemble", network_run.folder, trees_run.folder, "--out", tmp_path / "ensemble").status == 0
    ensemble = Run(tmp_path / "ensemble")
    assert sum(ensemble.weights) == pytest.approx(1)
    probabilities = vitimm_core.predict(ensemble, make_hospital_data())["probability"].to_numpy()
    assert probabilities == pytest.approx(read_probabilities(ensemble), abs=1e-5)
    assert (
        vitimm(
            "compare", network_run.folder, trees_run.folder, ensemble.folder, "--out", tmp_path / "comparison"
        ).status
        == 0
    )
    assert read_csv(tmp_path / "comparison" / "compare.csv")["model"].tolist() == ["vitimm", "trees", "blend"]


def test_ensemble_and_compare_refuse_runs_with_different_splits(vitimm, network_run, tmp_path):
    other_run = train_run(make_data_with_other_splits(), tmp_path / "other", model="trees")
    ensemble_process = vitimm("ensemble", network_run.folder, other_run.folder, "--out", tmp_path / "ensemble")
    compare_process = vitimm("compare", network_run.folder, other_run.folder, "--out", tmp_path / "comparison")
    assert (ensemble_process.status, "trained or tuned on the patients" in ensemble_process.err) == (2, True)
    assert (compare_process.status, "tested on different stays" in compare_process.err) == (2, True)


def copy_with_edited_json(run, tmp_path, name, edit):
    directory = shutil.copytree(run.folder, tmp_path / "tampered")
    stored = json.loads((directory / name).read_text())
    edit(stored)
    (directory / name).write_text(json.dumps(stored))
    return directory


def test_a_run_cannot_name_code_to_execute(network_run, tmp_path):
    (tmp_path / "untrusted.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    edits = {
        "plugin": ("run.json", lambda run: run["spec"]["views"][0].update(name=f"x={tmp_path}/untrusted.py")),
        "required": ("run.json", lambda run: run["spec"]["settings"].update(require=[f"x={tmp_path}/untrusted.py"])),
        "encoder": ("run.json", lambda run: run["spec"]["views"][0]["picture"].update(encoder="hf-hub:a/b")),
        "remote": (
            "text/config.json",
            lambda text: text.update(model_type="untrusted", auto_map={"AutoConfig": "untrusted.Config"}),
        ),
        "quantized": ("text/config.json", lambda text: text.update(quantization_config={"quant_method": "awq"})),
    }
    for name, (path, edit) in edits.items():
        with pytest.raises(UserError):
            vitimm_core.predict(copy_with_edited_json(network_run, tmp_path / name, path, edit), make_hospital_data())
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "text/model.safetensors", "trees.json"])
def test_the_error_names_a_truncated_run_file(network_run, trees_run, tmp_path, name):
    directory = shutil.copytree((trees_run if name == "trees.json" else network_run).folder, tmp_path / "run")
    os.truncate(directory / name, (directory / name).stat().st_size // 2)
    with pytest.raises(UserError, match=name.partition("/")[0]):
        vitimm_core.predict(directory, make_hospital_data())


def test_a_run_that_lacks_a_file_is_refused_or_predicts_the_same(network_run, tmp_path):
    required_names = set()
    for path in [*network_run.folder.glob("[!.]*.*"), *network_run.folder.glob("text/*")]:
        name = path.relative_to(network_run.folder)
        directory = shutil.copytree(network_run.folder, tmp_path / name)
        (directory / name).unlink()
        try:
            probabilities = vitimm_core.predict(directory, make_hospital_data())["probability"].to_numpy()
        except UserError as error:
            assert path.name in str(error)
            required_names.add(path.name)
        else:
            assert probabilities == pytest.approx(read_probabilities(network_run), abs=1e-5)
    assert {"run.json", "tokenizer.json", "weights.safetensors"} <= required_names


def test_training_with_fetched_encoders_opens_no_connection_and_no_pickle(tmp_path):
    frames = make_cohort_with_radiographs(tmp_path, facts=True)
    flags = ["train", "--data", write_cohort(frames, tmp_path / "data"), "--modality", "cxr", "--epochs", "1"]
    flags += ["--set", "image.size=32", "--set", "teacher=0", "--preset", "small"]
    vitimm_core.train(frames, modality="cxr", epochs=1, image={"size": 32}, teacher=0, out=tmp_path / "first")
    subprocess.run([sys.executable, "-c", OFFLINE_CLI_SCRIPT, *flags], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("runs/*/run.json"))) == 1


def test_a_local_encoder_is_read_from_safetensors_and_never_from_a_pickle(tmp_path):
    import timm

    encoder = timm.create_model("test_resnet")
    for use_safetensors in (False, True):
        timm.models.save_for_hf(encoder, tmp_path / str(use_safetensors), safe_serialization=use_safetensors)
    frames, settings = make_cohort_with_radiographs(tmp_path), {"modality": "cxr", "model": "trees"}
    with pytest.raises(UserError, match="no weights in safetensors"):
        train_run(frames, tmp_path / "a", image={"encoder": f"local-dir:{tmp_path / 'False'}"}, **settings)
    run = train_run(frames, tmp_path / "b", image={"encoder": f"local-dir:{tmp_path / 'True'}"}, **settings)
    stored = read_tensors(run.folder / "weights.safetensors")[0]
    assert stored["encoders.cxr-picture.model.conv1.0.weight"].equal(encoder.conv1[0].weight)


def test_run_creates_the_subclass_that_its_directory_holds(network_run, trees_run, tmp_path):
    ensemble = vitimm_core.ensemble([network_run, trees_run], out=tmp_path / "ensemble")
    assert (type(ensemble), [type(member) for member in ensemble.members]) == (EnsembleRun, [SingleRun] * 2)
    masked = ensemble.with_options(without="Lactate")
    assert [model.options.without for model in masked.models] == [("Lactate",)] * 2
    assert [model.options.without for model in ensemble.models] == [()] * 2
    assert masked.members[0].model.estimator is ensemble.members[0].model.estimator


def test_a_newer_format_is_refused(network_run, tmp_path):
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        Run(copy_with_edited_json(network_run, tmp_path, "run.json", lambda run: run.update(format=99)))


def test_code_that_an_encoder_config_names_is_never_executed(tmp_path):
    text = make_tiny_text_encoder(tmp_path / "encoder")
    config = json.loads((tmp_path / "encoder/config.json").read_text())
    config |= {"auto_map": {"AutoModel": "untrusted.Model"}, "_attn_implementation_autoset": True}
    config |= {"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}
    (tmp_path / "encoder/config.json").write_text(json.dumps(config))
    (tmp_path / "encoder/untrusted.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    run = train_run(make_hospital_data(), tmp_path / "run", text=text)
    for name in ("config.json", "untrusted.py"):
        shutil.copy(tmp_path / "encoder" / name, run.folder / "text")
    probabilities = vitimm_core.predict(run.folder, make_hospital_data())["probability"].to_numpy()
    assert probabilities == pytest.approx(read_probabilities(run), abs=1e-5)
    assert not (tmp_path / "executed").exists()
