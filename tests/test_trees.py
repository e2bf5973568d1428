"""The trees, as a baseline and as the distillation teacher, on small and categorical synthetic data."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from benchmarks.trees import measure_auroc
from vitimm_core.models.trees import boosting
from vitimm_core.storage.csv import read_csv


@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        ({"model": "trees"}, (0, 1)),
        ({"model": "trees"}, (21, 100)),
        ({"model": "trees"}, (1, 2)),
        (FAST_SETTINGS | {"teacher": 1, "epochs": 8}, (0, 1)),
    ],
)
def test_a_two_valued_variable_that_every_stay_has_is_learned(settings, levels, tmp_path):
    rng = np.random.default_rng(0)
    flag = rng.random(300) < 0.3
    stays = pd.DataFrame({"stay_id": range(300), "died": (rng.random(300) < np.where(flag, 0.8, 0.06)) * 1})
    values = {"Ventilated": np.take(levels, flag * 1), "Sodium": rng.normal(140, 3, 300)}
    events = pd.concat(stays[["stay_id"]].assign(time=47, variable=name, value=value) for name, value in values.items())
    data = {"stays": stays, "events": events}
    run = vitimm_core.train(data, modality="clinical", label="died", out=tmp_path / "run", **settings)
    predictions = read_csv(run.folder / "predictions.csv")
    assert roc_auc_score(flag[predictions["stay_id"].astype(int)], predictions["probability"]) > 0.99


@pytest.mark.parametrize("task", ["one 0/1 variable", "a code of ten values, 3 of noise", "exclusive or, 3 of noise"])
def test_the_trees_are_no_worse_than_lightgbm_with_its_defaults(task):
    auroc = pd.DataFrame([measure_auroc(task, 300, seed) for seed in (0, 1)]).mean()
    assert auroc["ours"] > auroc["LightGBM"] - 1


@pytest.mark.usefixtures("few_boosting_rounds")
def test_trees_on_charts_import_no_torch_and_give_the_same_scores_on_any_number_of_threads(tmp_path):
    data, run_directory = str(write_cohort(make_cohort(40, facts=True), tmp_path / "data")), str(tmp_path / "run")
    other_data = str(write_cohort(make_cohort(30, seed=1, facts=True, prefix="other"), tmp_path / "other"))
    script = f"""
import sys, vitimm_core, vitimm_core.cli
from vitimm_core.models.trees import boosting
boosting.MAX_ROUND_COUNT = {boosting.MAX_ROUND_COUNT}
vitimm_core.train({data!r}, modality="clinical", label="died", model="trees", out={run_directory!r})
vitimm_core.predict({run_directory!r}, {other_data!r})
vitimm_core.evaluate({run_directory!r}, {other_data!r}, out={str(tmp_path / "evaluation")!r})
assert not {{"torch", "transformers", "sklearn"}} & sys.modules.keys()
"""
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "[LightGBM]" not in output
    run = vitimm_core.train(data, modality="clinical", label="died", model="trees", out=tmp_path / "again")
    assert (run.folder / "predictions.csv").read_text() == (tmp_path / "run/predictions.csv").read_text()
