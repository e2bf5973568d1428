"""What leaves a study: shared runs, embeddings, notebook displays and training curves."""

import json
import pickle
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loose_plugins import write_plugin_file
from PIL import Image
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from tiny_models import make_tiny_text_encoder, no_report  # noqa: F401

import vitimm_core
from vitimm_core import Run, UserError
from vitimm_core.runs.export.redaction import remove_paths
from vitimm_core.storage.pretraining import find_default_weights

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

FORMAT_1 = Path(__file__).parent / "formats/1"
PLANTED_VALUES = (
    "Quokka",
    "Numbat",
    "Wombat",
    "Dingo",
    "Bilby",
    "Platypus",
    "Echidna",
    "987.65",
    "777.12",
    "MRN-",
    "PAT-",
)
COUNTING_PLUGIN = """
import numpy as np
from pydantic import BaseModel
from vitimm_core import hookimpl

class Options(BaseModel):
    table: str = ""

@hookimpl
def load(stay):
    return stay.events["value"].max()

@hookimpl
def encode_features(data):
    return np.array([data])
"""
PLUGIN = """
@hookimpl
def load(stay):
    return stay.id, [str(study.path) for study in stay.studies], [study.fields.get("device") for study in stay.studies]

@hookimpl
def fit(samples):
    ids, paths, devices = zip(*samples)
    stats = {"first": {ids[0]: 1}, "paths": sum(paths, []), "devices": sorted(set(sum(devices, []))), "unit": "/min"}
    return stats | {"dropped": {"values of Wombat antigen, and others": 1}}

@hookimpl
def encode_features(data, stats):
    return np.array([float(device in data[2]) for device in stats["devices"]])
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def data(directory):
    """Stays 0 to 13 hold the rare values and are training stays. Stays 0 to 5 belong to one patient."""
    frames = make_cohort(100, facts=True, prefix="MRN-")
    stays, events = frames["stays"], frames["events"]
    stays["subject_id"] = [f"PAT-{max(index, 5)}" for index in stays.index]
    stays["split"] = ["train"] * 64 + ["val"] * 16 + ["test"] * 20
    stays["ward"] = ["east"] * 6 + ["Numbat unit"] + ["east", "west", "north"] * 30 + ["west"] * 3
    stays.loc[[10, 11, 13], "ward"] = "Quokka unit"
    stays["age"] = stays["age"].astype(float).mask(stays.index == 7, 777.125)
    rare_events = [(f"MRN-{index}", 5.0, "Wombat antigen", 3.0 + index, "measurement") for index in range(6)]
    rare_events += [("MRN-8", 5.0, "Dingomycin", 2.0, "medication"), ("MRN-9", 5.0, "Troponin", 987.654, "measurement")]
    rare_events += [(f"MRN-{index}", 6.0, "Troponin", index / 100, "measurement") for index in range(10, 70)]
    rare_events += [(f"MRN-{index}", 7.0, "Heparin", 1.0 + index, "medication") for index in range(100)]
    events = pd.concat([events.assign(kind="measurement"), pd.DataFrame(rare_events, columns=[*events, "kind"])])
    rhythms = pd.DataFrame({"stay_id": stays["stay_id"], "time": 3.0, "variable": "Rhythm", "kind": "measurement"})
    events = pd.concat([events, rhythms.assign(value=["Platypus"] * 6 + ["sinus", "paced"] * 47)])
    studies = pd.DataFrame({"stay_id": stays["stay_id"], "kind": "cxr", "time": 1, "text": "Echidna sign."})
    studies["path"] = [str(directory / f"{index}.png") for index in stays.index]
    studies["device"] = np.where(stays.index == 12, "Bilby scanner", "portable")
    for index, path in enumerate(studies["path"]):
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (16, 16), np.uint8)).save(path)
    return {"stays": stays, "events": events, "studies": studies}


@pytest.fixture(scope="module")
def plugin(directory):
    return write_plugin_file(directory, PLUGIN)


@pytest.fixture(scope="module")
def ensemble(data, directory, plugin):
    flags = FAST_SETTINGS | {"text": make_tiny_text_encoder(directory / "encoder"), "known": "charttime"}
    flags |= {"modality": ["clinical", "medications", plugin], "label": "died", "fact": "ward", "study_field": "device"}
    runs = [vitimm_core.train(data, model=model, out=directory / model, **flags) for model in ("vitimm", "trees")]
    return vitimm_core.ensemble(runs, out=directory / "ensemble", modality=plugin)


@pytest.fixture(scope="module")
def shared(ensemble, tmp_path_factory):
    return vitimm_core.export(ensemble, out=tmp_path_factory.mktemp("shared"), format="run")


def find_strings(directory, strings):
    contents = [path.read_bytes().lower() for path in directory.rglob("*") if path.is_file()]
    return {text for text in strings if any(text.lower().encode() in content for content in contents)}


def test_no_file_of_a_shared_run_holds_an_id_a_rare_value_or_a_path(ensemble, shared, directory):
    strings = {*PLANTED_VALUES, str(directory), directory.name}
    assert find_strings(ensemble.folder, strings) == strings - {"Echidna", "777.12"}
    assert find_strings(shared, strings) == set()
    assert {path.suffix for path in shared.rglob("*.*")} == {".json", ".safetensors", ".npy"}
    shipped_hashes = (find_default_weights() / "stay_hashes.npy").read_bytes()
    assert {path.read_bytes() for path in shared.rglob("*.npy")} == {shipped_hashes}
    assert sum(level.startswith("SHA256:") for _, level in Run(shared).models[0].spec.fact_encoder.levels) == 1
    assert "feature_infos=none none" in (shared / "members/1/trees.json").read_text()
    assert Run(shared).models[0].spec.modalities[-1].stats["unit"] == "/min"


def test_only_the_stays_with_a_removed_value_score_differently(ensemble, shared, data, plugin):
    expected, actual = (vitimm_core.predict(run, data, modality=plugin) for run in (ensemble, shared))
    assert list(actual) == list(expected)
    is_changed = (expected["probability"] - actual["probability"]).abs() > 1e-7
    assert set(expected["stay_id"][is_changed]) == {f"MRN-{index}" for index in (0, 1, 2, 3, 4, 5, 8, 12)}


def test_commands_work_from_a_shared_run_and_say_that_overlap_is_unchecked(shared, data, plugin, tmp_path, capsys):
    flags, notice = {"modality": plugin}, "Patient overlap cannot be checked"
    metrics = vitimm_core.evaluate(shared, data, out=tmp_path / "evaluation", **flags)
    assert metrics["test"]["stays"] == 100
    assert notice in metrics["notices"][-1]
    vitimm_core.explain(shared / "members/1", data, out=tmp_path / "explanation", max_stays=8, **flags)
    assert notice in (tmp_path / "explanation/explanation.html").read_text()
    assert vitimm_core.explain(shared / "members/1", data, stay="MRN-20", out=tmp_path / "stay", **flags)
    capsys.readouterr()
    flags = {"modality": ["clinical", "medications", plugin], "label": "died", "fact": "ward", "study_field": "device"}
    flags |= {"known": "charttime", "epochs": 1, "teacher": 0}
    run = vitimm_core.train(data, init=shared / "members/0", out=tmp_path / "run", **flags)
    # Weights follow names, and the shared run has lost its rare ones.
    percentage = int(capsys.readouterr().out.partition("% of the weights start from")[0].split()[-1])
    assert 90 <= percentage < 100
    assert notice in run.get_notices()[-1]
    with pytest.raises(UserError, match="is a shared run"):
        vitimm_core.compare([shared, run], out=tmp_path / "comparison")


def test_a_shared_cross_validated_run_predicts_the_same(data, tmp_path):
    flags = {"modality": ["clinical", "medications"], "label": "died", "model": "trees", "known": "charttime"}
    text = make_tiny_text_encoder(tmp_path / "encoder")
    rules = ["ward != 'Numbat unit'", "ward != 'east'"]
    run = vitimm_core.train(data, folds=2, text=text, where=rules, out=tmp_path / "run", **flags)
    shared = vitimm_core.export(run, out=tmp_path / "shared", format="run")
    assert find_strings(shared, {*PLANTED_VALUES, str(tmp_path)}) == set()
    expected, actual = (vitimm_core.predict(item, data).set_index("stay_id")["probability"] for item in (run, shared))
    assert Run(shared).config.data.cohort_rules[-1] == "ward != 'east'"
    assert list(actual["MRN-10":]) == list(expected["MRN-10":]) != []


def test_only_an_edit_of_a_plugins_own_files_is_reported_for_a_shared_run(tmp_path, monkeypatch, capsys):
    (weights_directory := tmp_path / "counting_plugin/weights").mkdir(parents=True)
    (weights_directory / "pretraining.json").write_text("{}")
    (source_path := tmp_path / "counting_plugin/__init__.py").write_text(COUNTING_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    frames, modality = make_cohort(40), "count=counting_plugin"

    def is_reported(run):
        capsys.readouterr()
        vitimm_core.predict(run, frames, modality=modality)
        return "has changed since training" in capsys.readouterr().out

    shared_runs = []
    for name, table in (("plain", "table.csv"), ("path", str(tmp_path / "table.csv"))):
        flags = {"modality": modality, "label": "died", "model": "trees", "set": {"count.table": table}}
        run = vitimm_core.train(frames, out=tmp_path / name, **flags)
        shared_runs.append(vitimm_core.export(run, format="run", out=tmp_path / f"shared-{name}"))
    (weights_directory / "README.md").write_text("New weights.")
    assert not any(map(is_reported, shared_runs))
    source_path.write_text(f"{COUNTING_PLUGIN}\nEDITED = True\n")
    assert is_reported(shared_runs[0])


def test_a_shared_format_1_run_predicts_the_same_and_can_be_shared_again(vitimm, tmp_path):
    result = vitimm("export", FORMAT_1 / "run", "--format", "run", "--out", tmp_path / "first")
    assert (result.status, "release 0.2.0" in result.out) == (0, True)
    vitimm_core.export(tmp_path / "first", format="run", out=tmp_path / "second")
    roots = dict.fromkeys(json.loads((FORMAT_1 / "dataset/dataset.json").read_text())["roots"], FORMAT_1 / "films")
    expected = pd.read_csv(FORMAT_1 / "run/predictions.csv")["probability"].to_numpy()
    actual = vitimm_core.predict(tmp_path / "second", FORMAT_1 / "dataset", root=roots)["probability"].to_numpy()
    assert actual == pytest.approx(expected, abs=1e-5)
    assert "Unknown format 'runs'" in vitimm("export", FORMAT_1 / "run", "--format", "runs", "--out", tmp_path).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mine=/home/ann lee/mine.py", "mine=mine.py"),
        ("mine=plugins/mine.py", "mine=mine.py"),
        (r"C:\Users\ann\weights.bin", "weights.bin"),
        ("Read from ~/study/labels.csv, once", "Read from labels.csv, once"),
        *((text, text) for text in ("/min", "/min/m2", "mg/dL", "known/Lactate", "google/bert", "10 /uL")),
    ],
)
def test_paths_are_removed_and_units_are_kept(text, expected):
    assert remove_paths(text) == expected


def test_embeddings_have_a_row_for_each_sample_and_give_the_networks_logits(ensemble, data, plugin, tmp_path):
    network, trees = ensemble.members
    for name, run in {"network.npz": network, "trees.csv": trees, "ensemble.parquet": ensemble}.items():
        predictions = vitimm_core.predict(run, data, embeddings=tmp_path / name, modality=plugin)
    arrays, table = np.load(tmp_path / "network.npz"), pd.read_csv(tmp_path / "trees.csv")
    combined = pd.read_parquet(tmp_path / "ensemble.parquet")
    assert list(arrays) == ["stay_id", "clinical", "medications", "mine", "facts", "fused"]
    assert (
        list(arrays["stay_id"]) == list(table["stay_id"]) == list(combined["stay_id"]) == list(predictions["stay_id"])
    )
    for name in ("clinical", "mine", "facts", "fused"):
        expected = np.hstack([arrays[name], table.filter(regex=f"^{name}_")])
        assert combined.filter(regex=f"^{name}_").to_numpy() == pytest.approx(expected, abs=1e-5, nan_ok=True)

    changed = data | {"stays": data["stays"].assign(age=data["stays"]["age"] + 5)}
    vitimm_core.predict(network, changed, embeddings=tmp_path / "changed.npz", modality=plugin, without="mine")
    changed_arrays = np.load(tmp_path / "changed.npz")
    assert np.array_equal(changed_arrays["clinical"], arrays["clinical"])
    assert not np.allclose(changed_arrays["facts"], arrays["facts"])
    assert np.isnan(changed_arrays["mine"]).all()
    for path, message in (("trees.csv", "already exists"), ("features.txt", "must end in")):
        with pytest.raises(UserError, match=message):
            vitimm_core.predict(network, data, embeddings=tmp_path / path)


def test_the_fused_embedding_is_the_input_of_the_output_layer(tmp_path):
    run = Run(FORMAT_1 / "runs/metra")
    roots = dict.fromkeys(json.loads((FORMAT_1 / "dataset/dataset.json").read_text())["roots"], FORMAT_1 / "films")
    table = vitimm_core.predict(run, FORMAT_1 / "dataset", root=roots, embeddings=tmp_path / "features.npz")
    layer = run.reference_model.estimator.network.output.state_dict()
    logits = np.load(tmp_path / "features.npz")["fused"] @ layer["weight"].numpy().T + layer["bias"].numpy()
    assert run.calibration.compute_scores(logits)[:, 0] == pytest.approx(table["probability"].to_numpy(), abs=1e-5)


def test_a_run_and_a_preview_display_as_html_with_escaped_text(ensemble, shared, tmp_path):
    (tmp_path / "<b>run").symlink_to(ensemble.folder)
    html = Run(tmp_path / "<b>run")._repr_html_()
    assert ("<b>run" in html, "&lt;b&gt;run" in html) == (False, True)
    assert f"<td>{ensemble.metrics['test']['auroc']:.3f}</td>" in html
    assert "Patient overlap cannot be checked" in Run(shared)._repr_html_()

    cohort = write_cohort(make_cohort(20, prefix='"><script>'), tmp_path / "data")
    page = vitimm_core.preview(cohort, modality="clinical", stay='"><script>1', out=tmp_path / "preview")
    assert page == tmp_path / "preview/preview.html" == pickle.loads(pickle.dumps(page))
    assert not hasattr(page.parent, "_repr_html_")
    assert page.read_text() in unescape(page._repr_html_())
    assert "<script>" not in page._repr_html_() + page.read_text()


def test_the_training_curves_are_in_the_run_as_csv_and_for_tensorboard(ensemble, directory):
    history = json.loads((directory / "vitimm/evidence.json").read_text())["history"]
    curves = pd.read_csv(directory / "vitimm/curves.csv")
    assert list(curves) == ["stage", "step", "train_loss", "val_loss", "val_auroc"]
    assert list(curves["val_loss"]) == pytest.approx([entry["val_loss"] for entry in history])
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    scalars = accumulator.EventAccumulator(str(directory / "vitimm/tensorboard/model")).Reload().Scalars("val_loss")
    assert [scalar.step for scalar in scalars] == list(curves["step"])
    assert [scalar.value for scalar in scalars] == pytest.approx(list(curves["val_loss"]))
