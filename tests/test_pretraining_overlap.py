"""No metric is reported on stays that the initial weights were pretrained on."""

import json

import pandas as pd
import pytest
from synthetic_data import make_cohort
from tiny_models import no_report  # noqa: F401
from vitimm_clinical.weights import ICU_CHARTS_BASE

import vitimm_core
from vitimm_core.data.stay_hashes import STAY_HASHES_FILE
from vitimm_core.errors import UserError

SETTINGS = {
    "modality": "clinical",
    "label": "died",
    "members": 2,
    "teacher": 0,
    "epochs": 1,
    "device": "cpu",
    "workers": 0,
}
STAY_COUNT, PRETRAINED_COUNT = 80, 30
SHIPPED_WEIGHTS_FUNCTION = "vitimm_core.storage.pretraining.find_shipped_weights"


def make_frames(splits, prefix=""):
    """Return one cohort, in which the stays from each key of `splits` on have its value as their split."""
    frames = make_cohort(STAY_COUNT, prefix=prefix)
    return frames | {"stays": frames["stays"].assign(split=pd.Series(splits).reindex(range(STAY_COUNT)).ffill())}


DISJOINT_FRAMES = make_frames({0: "train", 50: "val", 60: "test"}, "a")
OVERLAPPING_FRAMES = make_frames({0: "test", 20: "val", 35: "train"}, "b")


@pytest.fixture(scope="module")
def pretraining_directory(tmp_path_factory):
    frames = make_frames({0: "train", PRETRAINED_COUNT: "val", 40: "test"})
    flags = SETTINGS | {"every": 12, "set": {"chart.pretrained": False}}
    return vitimm_core.pretrain(frames, out=tmp_path_factory.mktemp("pretraining"), **flags)


@pytest.fixture(scope="module")
def default_weights(pretraining_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SHIPPED_WEIGHTS_FUNCTION, lambda: {"icu-charts": pretraining_directory})
        yield pretraining_directory


@pytest.fixture(scope="module")
def pretrained_run(default_weights, tmp_path_factory):
    """Its own splits have none of the pretraining stays."""
    frames = make_cohort(60, seed=1, prefix="other")
    return vitimm_core.train(frames, out=tmp_path_factory.mktemp("run"), **SETTINGS)


def is_pretrained(run):
    return bool(run.reference_model.spec.modalities[0].pretrained_concepts)


def test_overlap_turns_the_default_weights_off_and_resume_agrees(default_weights, tmp_path, capsys):
    flags = SETTINGS | {"out": tmp_path, "set": {"clinical.pretrained": True}}
    run = vitimm_core.train(OVERLAPPING_FRAMES, **flags)
    (notice,) = run.get_notices()
    assert "Trained from scratch" in notice and "30 of the 35 validation and test stays" in notice
    assert (
        notice in capsys.readouterr().out and notice in json.loads((tmp_path / "evidence.json").read_text())["notices"]
    )
    assert run.config.model.chart == {"pretrained": False} and not is_pretrained(run)
    assert not (tmp_path / STAY_HASHES_FILE).exists() and "notice" not in pd.read_csv(tmp_path / "predictions.csv")
    vitimm_core.train(OVERLAPPING_FRAMES, resume=True, **flags)
    assert "has already finished" in capsys.readouterr().out


def test_base_weights_are_used_only_if_they_have_seen_no_held_out_stay(pretraining_directory, tmp_path, monkeypatch):
    directories = {"icu-charts": pretraining_directory, "icu-charts-base": ICU_CHARTS_BASE}
    monkeypatch.setattr(SHIPPED_WEIGHTS_FUNCTION, lambda: directories)
    run = vitimm_core.train(OVERLAPPING_FRAMES, out=tmp_path / "base", **SETTINGS)
    assert is_pretrained(run) and run.config.model.pretraining == "icu-charts-base" and not run.get_notices()
    assert (run.folder / STAY_HASHES_FILE).read_bytes() == (ICU_CHARTS_BASE / STAY_HASHES_FILE).read_bytes()
    directories["icu-charts-base"] = pretraining_directory
    assert not is_pretrained(vitimm_core.train(OVERLAPPING_FRAMES, out=tmp_path / "scratch", **SETTINGS))


def test_pretraining_stays_in_the_training_split_keep_the_weights(default_weights, tmp_path):
    run = vitimm_core.train(DISJOINT_FRAMES, out=tmp_path, **SETTINGS)
    assert is_pretrained(run) and not run.get_notices()


@pytest.mark.parametrize(
    ("frames", "flags", "expected_text"),
    [
        (OVERLAPPING_FRAMES, {}, "30 of the 35 validation and test stays"),
        (DISJOINT_FRAMES, {"folds": 2}, "30 of the 80 cross-validated stays"),
        (DISJOINT_FRAMES, {}, None),
        (OVERLAPPING_FRAMES, {"model": "trees"}, None),
        (OVERLAPPING_FRAMES, {"set": {"chart.style": "lines"}}, None),
    ],
)
def test_preview_says_when_train_would_start_from_scratch(
    default_weights, tmp_path, capsys, frames, flags, expected_text
):
    vitimm_core.preview(frames, out=tmp_path, stay=frames["stays"]["stay_id"][0], **SETTINGS, **flags)
    output = capsys.readouterr().out
    assert expected_text in output if expected_text else "from scratch" not in output


def test_a_sweep_counts_every_stay_but_its_test_split(default_weights, tmp_path):
    vitimm_core.sweep(DISJOINT_FRAMES, out=tmp_path, vary={"hidden": [8, 16]}, folds=2, seeds=1, **SETTINGS)
    assert "30 of the 60 cross-validated stays" in (tmp_path / "best.toml").read_text()


def test_named_weights_are_refused_on_overlap(pretraining_directory, tmp_path):
    with pytest.raises(UserError, match="pretrained on the patients of 30 of the 35 validation and test stays"):
        vitimm_core.train(OVERLAPPING_FRAMES, out=tmp_path, init=pretraining_directory, **SETTINGS)


def test_a_run_and_its_descendants_treat_pretraining_stays_as_seen(pretrained_run, default_weights, tmp_path):
    shared = vitimm_core.export(pretrained_run, format="run", out=tmp_path / "shared")
    descendant = vitimm_core.train(make_cohort(60, 2, prefix="new"), out=tmp_path / "child", init=shared, **SETTINGS)
    frames = make_cohort(STAY_COUNT, prefix="renamed")
    for index, run in enumerate([pretrained_run.folder, shared, descendant.folder]):
        assert (run / STAY_HASHES_FILE).read_bytes() == (default_weights / STAY_HASHES_FILE).read_bytes()
        vitimm_core.evaluate(run, frames, out=tmp_path / str(index))
        stay_ids = pd.read_csv(tmp_path / str(index) / "predictions.csv")["stay_id"]
        assert stay_ids.tolist() == frames["stays"]["stay_id"].tolist()[PRETRAINED_COUNT:]
    with pytest.raises(UserError, match="patients of 20 of these test stays"):
        vitimm_core.train(OVERLAPPING_FRAMES, out=tmp_path / "refused", init=shared, **SETTINGS)


def test_another_stay_of_a_pretraining_patient_is_seen(pretrained_run, tmp_path):
    frames = make_cohort(STAY_COUNT, prefix="renamed")
    frames["stays"]["subject_id"] = [f"patient{row % 75}" for row in range(STAY_COUNT)]
    vitimm_core.evaluate(pretrained_run, frames, out=tmp_path / "out")
    assert len(pd.read_csv(tmp_path / "out/predictions.csv")) == STAY_COUNT - PRETRAINED_COUNT - 5


def test_a_shared_run_has_no_hashes_that_are_not_already_public(pretrained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(SHIPPED_WEIGHTS_FUNCTION, dict)
    assert not (vitimm_core.export(pretrained_run, format="run", out=tmp_path / "shared") / STAY_HASHES_FILE).exists()
