"""ONNX export: the exported graph reproduces `predict`, and holds no patient data."""

import json

import lightgbm
import numpy as np
import pytest
import torch
from synthetic_data import FAST_SETTINGS
from tiny_models import (
    make_cohort_with_radiographs,
    make_tiny_text_encoder,
    no_report,  # noqa: F401
)

import vitimm_core
from vitimm_core import UserError
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.models.trees.boosting import FoldBoosters
from vitimm_core.models.trees.export import build_ensemble_attributes
from vitimm_core.sources.preparation import DataSpec, open_data

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime, which has no build for Python 3.15")
MODALITIES = ["clinical", "cxr"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    frames = make_cohort_with_radiographs(tmp_path_factory.mktemp("radiographs"), facts=True)
    died, noise = frames["stays"]["died"], np.random.default_rng(0).normal(size=100)
    frames["stays"] = frames["stays"].assign(
        cost=5000 + 900 * died + 100 * noise, ward=np.where(died, "a", np.where(noise > 0, "b", "c")), high=noise > 0
    )
    frames["studies"]["text"] = np.where(frames["studies"].index % 2, "Quokka sign.", "")
    return frames


@pytest.fixture(scope="module")
def train_run(data, tmp_path_factory):
    text = make_tiny_text_encoder(tmp_path_factory.mktemp("text"))

    def train_model(model="vitimm", label="died", modality=MODALITIES, frozen=True):
        flags = FAST_SETTINGS | {"text": text | {"frozen": frozen}, "known": "charttime"}
        if model == "medfuse":
            flags["image"] = {"encoder": "test_resnet", "pretrained": False, "size": 32}
        run_directory = tmp_path_factory.mktemp("run")
        return vitimm_core.train(data, model=model, modality=modality, label=label, out=run_directory, **flags)

    return train_model


@pytest.fixture(scope="module")
def trees_run(train_run):
    return train_run("trees", "cost", ["clinical"])


@pytest.fixture(scope="module")
def exported_ensemble(train_run, tmp_path_factory):
    """An ensemble of all four models, with a nested ensemble; and the path of its export."""
    directory = tmp_path_factory.mktemp("ensemble")
    inner = vitimm_core.ensemble([train_run(), train_run("trees")], out=directory / "inner")
    run = vitimm_core.ensemble([inner, train_run("metra"), train_run("medfuse")], out=directory / "run")
    return run, vitimm_core.export(run, out=directory / "onnx")


def assert_matches_predict(run, path, data):
    dataset, session = open_data(DataSpec(data)), onnxruntime.InferenceSession(path)
    stays = list(iter_visible_stays(dataset, np.arange(100), run.cutoff))
    table = vitimm_core.predict(run, data).set_index("stay_id").loc[[stay.id for stay in stays]]
    expected = table.filter(regex="^(probability|value|prediction)").select_dtypes("number").to_numpy()
    empty_stay_index = [stay.id for stay in stays].index("3")
    for selection in (slice(None), slice(empty_stay_index, empty_stay_index + 1)):
        [scores] = session.run(None, vitimm_core.onnx_inputs(run, stays[selection]))
        assert scores == pytest.approx(expected[selection], rel=1e-5, abs=1e-5)


def test_an_ensemble_of_every_model_matches_predict(exported_ensemble, data):
    assert_matches_predict(*exported_ensemble, data)


def test_the_description_gives_the_graph_inputs_and_the_notices(exported_ensemble):
    run, path = exported_ensemble
    description = json.loads(path.with_suffix(".json").read_text())
    inputs = {node.name: node.shape for node in onnxruntime.InferenceSession(path).get_inputs()}
    assert inputs == {name: entry["shape"] for name, entry in description["inputs"].items()}
    assert description["notices"] == run.get_notices() != []
    assert onnx.load(path).doc_string == "\n".join(run.get_notices())
    onnx.checker.check_model(path)


def test_a_shared_text_encoder_is_exported_once_and_gives_the_models_features(exported_ensemble):
    from tokenizers import Tokenizer

    _, path = exported_ensemble
    [text] = json.loads(path.with_suffix(".json").read_text())["text"]
    assert text["for_prefixes"] == ["member1.", "member2."]
    tokens = Tokenizer.from_file(str(path.parent / text["tokenizer"] / "tokenizer.json")).encode("Patient: age 70.")
    inputs = {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask]}
    [features] = onnxruntime.InferenceSession(path.parent / text["encoder"]).run(None, inputs)
    expected = vitimm_core.onnx_inputs(path.parent, [vitimm_core.Stay("new", facts={"age": 70.0})])
    assert features == pytest.approx(expected["member1.facts.text"], abs=1e-5)


def test_the_export_holds_no_report_and_no_path(exported_ensemble):
    run, path = exported_ensemble
    for file in filter(type(path).is_file, path.parent.rglob("*")):
        for private in ("Quokka", str(run.folder.parent.parent), vitimm_core.__path__[0]):
            assert private.encode() not in file.read_bytes(), file


def test_fine_tuned_text_and_several_labels_match_predict(train_run, data, tmp_path):
    run = train_run(label=["died", "high"], modality=["cxr"], frozen=False)
    assert_matches_predict(run, vitimm_core.export(run, out=tmp_path), data)
    assert [file.name for file in tmp_path.rglob("*.onnx")] == ["model.onnx"]


def test_multiclass_probabilities_match_predict(train_run, data, tmp_path):
    run = train_run("trees", "ward", ["clinical"])
    assert_matches_predict(run, vitimm_core.export(run, out=tmp_path), data)


def test_the_command_exports_values_in_their_units_and_overwrites_nothing(vitimm, trees_run, data, tmp_path):
    assert vitimm("export", trees_run.folder, "--out", tmp_path).status == 0
    assert_matches_predict(trees_run, tmp_path / "model.onnx", data)
    assert_matches_predict(vitimm_core.Run(tmp_path), tmp_path / "model.onnx", data)
    second_result = vitimm("export", trees_run.folder, "--out", tmp_path)
    assert (second_result.status, "already exists" in second_result.err) == (2, True)


def test_an_export_that_differs_from_the_run_is_not_written(trees_run, tmp_path, monkeypatch):
    monkeypatch.setattr("vitimm_core.models.trees.export._round_down_to_float32", lambda values: [0.0] * len(values))
    with pytest.raises(UserError, match="differs from the run"):
        vitimm_core.export(trees_run, out=tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


def test_members_trained_on_different_weights_of_one_text_encoder_each_export_theirs(data, tmp_path):
    from transformers import BertConfig, BertModel

    text = make_tiny_text_encoder(text_directory := tmp_path / "text") | {"pretrained": True}
    runs = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        BertModel(BertConfig.from_pretrained(text_directory)).save_pretrained(text_directory)
        settings = FAST_SETTINGS | {"text": text, "model": "trees", "modality": "cxr", "known": "charttime"}
        runs.append(vitimm_core.train(data, label="died", out=tmp_path / str(seed), **settings))
    path = vitimm_core.export(vitimm_core.ensemble(runs, out=tmp_path / "ensemble"), out=tmp_path / "onnx")
    entries = json.loads(path.with_suffix(".json").read_text())["text"]
    assert [entry["for_prefixes"] for entry in entries] == [["member1."], ["member2."]]


def test_trees_route_nan_and_values_next_to_a_threshold_as_lightgbm_does():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 4)).astype("f4")
    table[:, :2][rng.random((400, 2)) < 0.3] = np.nan  # the last two columns have none in training
    labels = np.nan_to_num(table, nan=2).sum(1)
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(table, labels), 20)
    attributes = build_ensemble_attributes(FoldBoosters([[booster], []]))
    thresholds = np.array(attributes["nodes_values"], "f4")
    values = np.concatenate(
        [thresholds, np.nextafter(thresholds, -np.inf), np.nextafter(thresholds, np.inf), thresholds * np.nan]
    )
    probes = rng.choice(values[~(np.abs(values) < 1e-30) & ~np.isinf(values)], (5000, 4))

    helper = onnx.helper
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    graph_ports = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    versions = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(helper.make_graph([node], "trees", *graph_ports), opset_imports=versions, ir_version=10)
    [scores] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": probes})
    assert scores[:, 0] == pytest.approx(booster.predict(probes), abs=1e-5)
    assert not scores[:, 1].any()
