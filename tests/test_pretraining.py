"""`vitimm pretrain`, and training from its result, on synthetic cohorts."""

import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from synthetic_data import make_cohort, write_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.models.common.weights import read_tensors, write_tensors
from vitimm_core.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

TINY = {"chart.pretrained": False, "chart.width": 16, "chart.depth": 1, "chart.copies": 1, "batch_size": 32}


def make_hospital(stay_count, seed, prefix, first_signal_hour=0):
    """Lactate is raised from `first_signal_hour` on in the stays that `died`."""
    frames = make_cohort(stay_count, seed, facts=True, prefix=prefix)
    events, died_ids = frames["events"], frames["stays"].query("died == 1")["stay_id"]
    is_raised = events["stay_id"].isin(died_ids) & (events["variable"] == "Lactate")
    is_raised &= events["time"].between(first_signal_hour, 36, "left")
    scale = events["variable"].map({"Heart rate": 8, "Lactate": 0.25, "Sodium": 14, "Urine": 10})
    frames["events"] = events.assign(value=(events["value"] + 4 * is_raised) * scale)
    return frames | {"stays": frames["stays"].assign(end=48)}


def load_weights(directory):
    return read_tensors(directory / "weights.safetensors")[0]


def predict_probabilities(run, frames):
    return vitimm_core.predict(run, frames)["probability"].to_numpy()


@pytest.fixture(scope="module")
def source_hospital():
    return make_hospital(150, 1, "a")


@pytest.fixture(scope="module")
def weights_directory(source_hospital, tmp_path_factory, few_boosting_rounds):
    out = tmp_path_factory.mktemp("pretraining") / "weights"
    return vitimm_core.pretrain(source_hospital, out=out, modality="clinical", label="died", epochs=40, set=TINY)


def test_a_few_labels_suffice_after_pretraining_on_the_same_outcome(weights_directory, tmp_path):
    frames, unseen = make_hospital(30, 2, "b"), make_hospital(60, 3, "c")
    for item in (frames, unseen):  # another hospital's names for the label and a variable
        item["stays"] = item["stays"].rename(columns={"died": "event"})
        item["events"]["variable"] = item["events"]["variable"].replace("Lactate", "Lactic acid")
    run = vitimm_core.train(frames, label="event", init=weights_directory, out=tmp_path / "run", set={"teacher": 0})
    assert roc_auc_score(unseen["stays"]["event"], predict_probabilities(run, unseen)) > 0.95
    stored = (run.folder / "run.json").read_text()
    assert "lactate" in json.loads(stored)["spec"]["views"][0]["pretrained_concepts"]
    assert str(weights_directory) not in stored
    with pytest.raises(UserError, match="Pass it to vitimm train --init"):
        vitimm_core.predict(weights_directory, unseen)


@pytest.mark.parametrize("label_kind", ["regression", "multiclass"])
def test_pretrained_weights_serve_other_kinds_of_label(weights_directory, tmp_path, label_kind):
    frames = make_hospital(80, 4, "d")
    died = frames["stays"].pop("died")
    frames["stays"]["grade"] = 10 * died + (1 - died) * (frames["stays"].index % 2)
    settings = {"label_kind": label_kind, "teacher": 0}
    run = vitimm_core.train(frames, label="grade", init=weights_directory, out=tmp_path / "run", set=settings)
    scores = vitimm_core.predict(run, frames).select_dtypes(float).iloc[:, -1]
    assert roc_auc_score(died, scores) > 0.95


def test_pretraining_leaves_the_validation_and_test_stays_to_train(source_hospital, weights_directory, tmp_path):
    flags = {"label": "died", "init": weights_directory, "set": {"teacher": 0}}
    assert vitimm_core.train(source_hospital, out=tmp_path / "same", **flags).metrics["test"]["auroc"] > 0.95
    with pytest.raises(UserError, match="pretrained on the patients of"):
        vitimm_core.train(source_hospital, out=tmp_path / "folds", folds=2, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "trees"}, "--model trees has no chart encoder"),
        ({"set": {"chart.style": "lines"}}, "clinical has style=lines, and the weights need style=filled"),
        ({"set": {"clinical.width": 32}}, "clinical has width=32, and the weights need width=16"),
        ({"set": {"chart.pretrained": False}}, "clinical has pretrained=false"),
        ({}, "clinical has no panel .* Map its variables with --concept"),
    ],
)
def test_named_weights_that_no_chart_can_use_are_refused(weights_directory, tmp_path, flags, message):
    frames = make_hospital(30, 2, "b")
    frames["events"]["variable"] = "Marker " + frames["events"]["variable"].factorize()[0].astype(str).astype(object)
    with pytest.raises(UserError, match=f"{message}.* remove --init"):
        vitimm_core.train(frames, label="died", init=weights_directory, out=tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("names_weights", [True, False])
def test_a_chart_that_a_setting_keeps_from_the_weights_is_named(weights_directory, tmp_path, capsys, names_weights):
    flags = {"modality": ["clinical", "copy=vitimm_clinical"], "set": {"copy.scale": "zscore", "teacher": 0}}
    init = weights_directory if names_weights else None
    vitimm_core.train(make_hospital(30, 2, "b"), label="died", init=init, out=tmp_path, epochs=1, **flags)
    output = capsys.readouterr().out
    assert output.count("weights are not used") == output.count("panels start from pretrained weights") == 1
    assert "not used for copy, which starts from random ones." in output
    assert "copy has scale=zscore, and the weights need scale=rank." in output


def test_a_sweep_of_named_weights_takes_baselines_but_no_other_drawing(weights_directory, tmp_path):
    frames = make_hospital(40, 2, "b")
    flags = {"label": "died", "init": weights_directory, "folds": 2, "seeds": 1, "epochs": 1, "teacher": 0}
    with pytest.raises(UserError, match="clinical has style=lines"):
        vitimm_core.sweep(frames, out=tmp_path / "out", vary="chart.style=filled,lines", **flags)
    assert not (tmp_path / "out").exists()
    assert len(vitimm_core.sweep(frames, out=tmp_path / "out", vary="chart.pretrained=true,false", **flags)) == 2


def test_other_weights_with_the_same_scales_neither_resume_a_run_nor_share_a_fit(weights_directory, tmp_path):
    other_directory = shutil.copytree(weights_directory, tmp_path / "other")
    tensors = {name: 0.5 * tensor for name, tensor in load_weights(weights_directory).items()}
    write_tensors(other_directory / "weights.safetensors", tensors, {})
    frames, flags = make_hospital(40, 2, "b"), {"label": "died", "modality": "clinical", "epochs": 1, "teacher": 0}
    vitimm_core.train(frames, init=weights_directory, out=tmp_path / "run", **flags)
    with pytest.raises(UserError, match=r"Cannot resume .*: pretrained_weights was"):
        vitimm_core.train(frames, init=other_directory, out=tmp_path / "run", resume=True, **flags)
    vary = {"pretraining": [str(weights_directory), str(other_directory)]}
    vitimm_core.sweep(frames, out=tmp_path / "sweep", vary=vary, folds=2, seeds=1, **flags)
    assert len(list((tmp_path / "sweep/fits").glob("*.npy"))) == 4


def test_pretraining_needs_no_outcome(vitimm, tmp_path):
    frames = make_hospital(40, 5, "e")
    data_directory = write_cohort(frames | {"stays": frames["stays"].drop(columns="died")}, tmp_path / "data")
    settings = [item for key, value in TINY.items() for item in ("--set", f"{key}={str(value).lower()}")]
    settings += ["--set", "precision=bf16"]
    arguments = ("--data", data_directory, "--modality", "clinical", "--epochs", 2, "--out", tmp_path / "weights")
    result = vitimm("pretrain", *arguments, *settings)
    assert result.status == 0, result.err
    assert "4 variables; outcomes: none" in result.out + result.err
    run = vitimm_core.train(make_hospital(100, 6, "f"), label="died", init=tmp_path / "weights", out=tmp_path / "run")
    assert run.metrics["test"]["auroc"] > 0.9


def test_continued_pretraining_keeps_outcomes_scales_and_seen_stays(source_hospital, weights_directory, tmp_path):
    frames = make_hospital(40, 7, "g")
    events = frames["events"]
    frames["events"] = pd.concat([events, events.query("variable == 'Sodium'").assign(variable="Local marker")])
    directory = vitimm_core.pretrain(frames, out=tmp_path / "weights", init=weights_directory, epochs=2)
    old, new = (json.loads((item / "pretraining.json").read_text()) for item in (weights_directory, directory))
    assert new["outcomes"] == old["outcomes"] == ["died"]
    assert new["layout"]["series"][:-1] == old["layout"]["series"]
    assert new["layout"]["series"][-1]["name"] == "Local marker"
    name = "outcome_head.weight"
    assert np.allclose(load_weights(directory)[name], load_weights(weights_directory)[name], atol=0.01)
    with pytest.raises(UserError, match="pretrained on the patients of"):
        vitimm_core.train(source_hospital, label="died", init=directory, out=tmp_path / "run", folds=2)


def test_stopped_pretraining_resumes_to_the_same_weights(source_hospital, tmp_path, monkeypatch):
    flags = {"modality": "clinical", "epochs": 4, "set": TINY}
    expected = load_weights(vitimm_core.pretrain(source_hospital, out=tmp_path / "whole", **flags))
    train_step = Trainer.train_step

    def interrupt_at_step_3(self, *arguments):
        if arguments[-1] == 3:
            signal.raise_signal(signal.SIGTERM)
        return train_step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(Trainer, "train_step", interrupt_at_step_3)
        vitimm_core.pretrain(source_hospital, out=tmp_path / "stopped", **flags)
    resumed = load_weights(vitimm_core.pretrain(source_hospital, out=tmp_path / "stopped", resume=True, **flags))
    assert all(tensor.equal(resumed[name]) for name, tensor in expected.items())


def test_nothing_of_a_test_stay_reaches_the_weights(source_hospital, tmp_path):
    stay_ids = source_hospital["stays"]["stay_id"]
    splits = pd.DataFrame({"stay_id": stay_ids, "split": np.resize(["train", "train", "val", "test"], len(stay_ids))})
    splits.to_csv(tmp_path / "splits.csv", index=False)
    events = source_hospital["events"]
    is_held_out = events["stay_id"].isin(stay_ids[splits["split"] != "train"])
    changed = source_hospital | {"events": events.assign(value=events["value"] * np.where(is_held_out, 1.02, 1))}
    flags = {"modality": "clinical", "epochs": 2, "splits": tmp_path / "splits.csv", "set": TINY}
    first, second = (
        load_weights(vitimm_core.pretrain(frames, out=tmp_path / name, **flags))
        for name, frames in (("first", source_hospital), ("second", changed))
    )
    assert all(tensor.equal(second[name]) for name, tensor in first.items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"splits": ["default", "default"]}, "1 values of --data and 2 of --splits"),
        ({"label": "dead"}, "Unknown column 'dead'"),
        ({"init": "no-such-directory"}, "has no pretraining.json"),
    ],
)
def test_invalid_arguments_are_named(source_hospital, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        vitimm_core.pretrain(source_hospital, out=tmp_path / "weights", modality="clinical", **flags)
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chart.pretrained": False},
        {"chart.encoder": "panels", "chart.panel": [16, 16]},
        {"model": "medfuse"},
        {"model": "metra"},
    ],
)
def test_init_follows_the_variable_and_not_its_position(tmp_path, settings):
    frames = make_hospital(100, 8, "h")
    settings = settings | {"teacher": 0, "members": 2}
    first = vitimm_core.train(frames, modality="clinical", label="died", epochs=3, out=tmp_path / "first", set=settings)
    # The variables come in the reverse order, and a new one makes the grid differ.
    events = frames["events"]
    extra_events = events.query("variable == 'Sodium' and time < 4").assign(variable="Local marker")
    frames["events"] = pd.concat([events, extra_events[extra_events["stay_id"].isin(frames["stays"]["stay_id"][:20])]])
    variables = ["Local marker", "Urine", "Sodium", "Lactate", "Heart rate"]
    settings = {"learning_rate": 1e-12, "teacher": 0, "clinical.variables": variables}
    second = vitimm_core.train(frames, label="died", epochs=1, init=first, out=tmp_path / "second", set=settings)
    expected, actual = (pd.read_csv(run.folder / "predictions.csv")["probability"][20:] for run in (first, second))
    assert np.corrcoef(expected, actual)[0, 1] > 0.98


@pytest.mark.parametrize("kind", ["variable", "fact"])
def test_a_signal_that_pretraining_never_saw_is_learnt(weights_directory, tmp_path, kind):
    frames = make_hospital(150, 9, "i")
    stays, events = frames["stays"], frames["events"]
    stays["event"] = np.random.default_rng(0).random(len(stays)) < 0.3
    markers = events.query("variable == 'Sodium'").assign(variable="Local marker")
    is_event = markers["stay_id"].isin(stays["stay_id"][stays["event"]])
    if kind == "fact":
        stays["frailty"] = np.random.default_rng(1).normal(2.5 * stays["event"]).round(1)
    markers["value"] += is_event * 14 * (kind == "variable")
    frames["events"] = pd.concat([events, markers])
    flags = {"label": "event", "fact": ["frailty"] * (kind == "fact"), "init": weights_directory, "members": 2}
    assert vitimm_core.train(frames, out=tmp_path / "run", **flags).metrics["test"]["auroc"] > 0.9


def test_skipping_blank_panels_changes_no_score(monkeypatch):
    frames = make_hospital(20, 10, "j")
    frames["events"] = frames["events"].query("variable != 'Urine' or stay_id < 'j15'")
    expected = predict_probabilities("icu-mortality", frames)
    monkeypatch.setattr("vitimm_core.models.fusion.panel_transformer.SKIPPING_DEVICE_TYPES", ())  # as on a GPU
    assert np.allclose(predict_probabilities("icu-mortality", frames), expected, atol=1e-5)
