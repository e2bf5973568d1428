"""Inputs that copy the label are excluded; those that are only very predictive are reported."""

import numpy as np
import pandas as pd
import pytest
from audit_helpers import add_variable, make_noise_cohort, read_audit, read_page_head, train_run
from tiny_models import make_cohort_with_radiographs, make_tiny_text_encoder

import vitimm_core
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.sources.preparation import open_data
from vitimm_core.storage.csv import read_csv
from vitimm_core.training.experiment import CohortSelection

FRAMES = make_noise_cohort(400)
DIED = FRAMES["stays"]["died"]
RNG = np.random.default_rng(1)
NOISE, UNIFORM = RNG.normal(size=400), RNG.random(400)


def screen_cohort(frames, labels=("died",), **flags):
    arguments = CommandArguments.parse(data=frames, **flags)
    dataset = open_data(arguments.build_data_spec(48))
    return CohortSelection.from_dataset(dataset, arguments.build_config({}), [], None, list(labels)).screening


COPIES = {
    "equal": DIED,
    "inverted": 1 - DIED,
    "coded": 2 - DIED,
    "words": DIED.map({0: "Alive", 1: "Expired"}),
    "destination": np.where(DIED, "Morgue", RNG.choice(["Home", "Rehab", "Hospice"], 400)),
    "status code": np.where(DIED, 20, RNG.choice([1, 3, 6], 400)),
    "positives only": DIED.where(DIED == 1),
    "negatives only": DIED.map({0: "yes"}),
    "days, for positives only": pd.Series(UNIFORM * 30).where(DIED == 1),
    "half blank": DIED.where(UNIFORM < 0.5),
    "nine for unknown": DIED.where(UNIFORM > 0.03, 9),
    "one error": DIED.where(DIED.index != 5, 1 - DIED),
}


@pytest.mark.parametrize("values", COPIES.values(), ids=COPIES)
def test_copy_is_detected_under_any_name(values):
    screening = screen_cohort(add_variable(FRAMES, "field 7", values))
    assert (list(screening.copies), screening.predictive_inputs) == (["field 7"], {})


def test_flag_that_changes_during_the_stay_is_a_copy():
    frames = add_variable(add_variable(FRAMES, "flag", 0 * DIED, time=1), "flag", DIED, time=30)
    assert list(screen_cohort(frames).copies) == ["flag"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("DIED", DIED.where(UNIFORM < 0.7, 1 - DIED)),
        ("died_in_hospital", DIED.where((DIED == 1) & (UNIFORM < 0.4))),
        ("HoursToDeath", 500 - 400 * DIED + 30 * NOISE),
    ],
)
def test_variable_named_like_the_label_need_not_be_an_exact_copy(name, values):
    assert list(screen_cohort(add_variable(FRAMES, name, values)).copies) == [name]


@pytest.mark.parametrize(
    ("name", "values", "columns", "is_reported"),
    [
        ("Lactate", 2 + 8 * DIED + NOISE, {}, True),
        ("GCS", np.where(DIED, RNG.integers(3, 7, 400), RNG.integers(11, 16, 400)), {}, True),
        ("Lactate", 2 + 6 * DIED, {"unit": "mmol/L"}, True),
        ("Morphine", DIED.where(DIED == 1), {"kind": "medication"}, True),
        ("Ventilated", DIED.where(UNIFORM > 0.025, 1 - DIED), {}, True),
        ("Ventilated", DIED.where(UNIFORM > 0.14, 1 - DIED), {}, False),
        ("Dead space", 150 + 10 * DIED + 20 * NOISE, {}, False),
        ("Rare test", DIED.where(UNIFORM < 0.02), {}, False),
        ("After the cut-off", DIED, {"time": 60}, False),
    ],
)
def test_predictive_input_is_not_excluded(name, values, columns, is_reported):
    screening = screen_cohort(add_variable(FRAMES, name, values, **columns))
    assert (screening.copies, list(screening.predictive_inputs)) == ({}, [name] * is_reported)


def test_copies_are_detected_for_each_task_type_and_among_facts():
    ward = RNG.integers(0, 4, 400)
    stays = FRAMES["stays"].assign(days=np.exp(NOISE), ward=np.array(list("ABCD"))[ward], sepsis=UNIFORM < 0.4)
    stays["vital"] = DIED.map({0: "A", 1: "D"})
    frames = add_variable(add_variable(FRAMES, "x", np.exp(NOISE) * 24), "y", ward + 1) | {"stays": stays}
    assert list(screen_cohort(frames, ["days"]).copies) == ["x"]
    assert list(screen_cohort(frames, ["ward"]).copies) == ["y"]
    assert list(screen_cohort(frames, ["sepsis", "died"], fact="vital").copied_facts) == ["vital"]


def test_screening_uses_only_training_stays():
    splits = np.where(DIED.index < 250, "train", "test")
    frames = add_variable(FRAMES, "flag", np.where(splits == "test", DIED, UNIFORM < 0.3))
    assert screen_cohort(frames | {"stays": FRAMES["stays"].assign(split=splits)}).copies == {}


def test_copy_is_reported_and_excluded_at_prediction(tmp_path, capsys):
    frames = add_variable(FRAMES, "alive", 1 - DIED)
    frames["stays"] = frames["stays"].assign(vital=DIED.map({0: "A", 1: "D"}))
    run = train_run(frames, tmp_path / "run", fact="vital")
    assert run.metrics["test"]["auroc"] < 0.7
    for text in (capsys.readouterr().out, read_page_head(run.folder)):
        assert "'alive' is a copy of the label 'died'; 'vital' is a copy" in text
    assert read_audit(run.folder)["alive"] == "left out"
    expected = read_csv(run.folder / "predictions.csv")["probability"].to_numpy()
    for data in (FRAMES, add_variable(FRAMES, "Alive", DIED)):
        assert vitimm_core.predict(run, data)["probability"].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_copy_in_a_wide_table_with_one_blank_cell_is_excluded(tmp_path, capsys):
    wide = FRAMES["events"].pivot_table("value", ["stay_id", "time"], "variable").reset_index()
    wide["alive"] = wide["stay_id"].map(1 - FRAMES["stays"].set_index("stay_id")["died"]).mask(wide.index == 7)
    run = train_run(FRAMES | {"events": wide}, tmp_path / "run")
    assert run.metrics["test"]["auroc"] < 0.7 and "'alive'" in capsys.readouterr().out


def test_very_predictive_measurement_is_used_and_reported(tmp_path):
    run = train_run(add_variable(FRAMES, "Lactate", 3 + 6 * DIED + NOISE), tmp_path / "run")
    assert run.metrics["test"]["auroc"] > 0.95
    assert "'Lactate' (AUROC 1.00 for 'died')" in read_page_head(run.folder)


def test_very_predictive_image_is_used_and_reported(tmp_path):
    frames = make_cohort_with_radiographs(tmp_path)
    stays = frames["stays"][frames["stays"]["stay_id"].isin(frames["studies"]["stay_id"])]
    noise = make_noise_cohort(100)["events"]
    frames |= {"stays": stays.assign(split=np.resize(["train", "train", "test"], len(stays))), "events": noise}
    run = train_run(
        frames, tmp_path / "run", modality=["clinical", "cxr"], text=make_tiny_text_encoder(tmp_path / "text")
    )
    header = read_page_head(run.folder)
    assert "'cxr' (AUROC" in header and "'clinical' (AUROC" not in header
