"""A setting that has no effect is named, and a closed standard output does not stop training."""

import subprocess
import sys

import numpy as np
import pytest
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from training_helpers import make_experiment

import vitimm_core
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.api.unused_settings import find_unused_settings


@pytest.mark.parametrize(
    ("model", "values", "expected"),
    [
        ("trees", {"clinical.style": "lines", "clinical.scale": "zscore"}, ["clinical.style"]),
        ("trees", {"epochs": 3, "chart.panel": [8, 8], "seed": 2}, ["epochs", "chart.panel"]),
        ("medfuse", {"teacher": 0, "epochs": 3, "chart.scale": "zscore"}, ["teacher", "chart.scale"]),
        ("vitimm", {"image.size": 64, "text.tokens": 9, "drop_path": 0.1}, ["drop_path", "text.tokens", "image.size"]),
        ("vitimm", {"chart.style": "lines", "clinical.max_variables": 3, "members": 2, "text.facts": False}, []),
        ("trees", {"text.facts": True}, ["text.facts"]),
    ],
)
def test_the_settings_that_a_model_does_not_use_are_found(model, values, expected):
    arguments = CommandArguments.parse(data=make_cohort(30), modality="clinical", label="died", model=model, set=values)
    assert find_unused_settings(arguments.setting_values, make_experiment(arguments).spec) == expected


def test_training_names_unused_settings_and_finishes_after_its_output_is_closed(tmp_path):
    data = write_cohort(make_cohort(40), tmp_path / "data")
    flags = ["train", "--data", data, "--label", "died", "--modality", "clinical"]
    flags += ["--model", "trees", "--set", "clinical.style=lines", "--out", tmp_path / "run"]
    with subprocess.Popen(
        [sys.executable, "-m", "vitimm_core", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        line = next(line for line in process.stdout if "not used by" in line)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert line.endswith("--model trees with these modalities: clinical.style.\n")
    assert (tmp_path / "run" / "run.json").is_file()


def test_balance_classes_does_not_change_a_multi_label_run(tmp_path):
    frames = make_cohort(60)
    frames["stays"]["ventilated"] = (np.arange(60) % 4 == 0).astype(int)
    settings = FAST_SETTINGS | {"modality": "clinical", "label": ["died", "ventilated"]}
    for name, is_balanced in (("default", False), ("balanced", True)):
        vitimm_core.train(frames, out=tmp_path / name, balance_classes=is_balanced, **settings)
    expected_predictions = (tmp_path / "default" / "predictions.csv").read_text()
    assert (tmp_path / "balanced" / "predictions.csv").read_text() == expected_predictions
