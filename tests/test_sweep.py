"""`sweep`: its outputs, its independence of the test labels, resuming, and its error rates."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from synthetic_data import make_cohort, write_cohort
from synthetic_results import make_task, sample_logits_and_targets
from tiny_models import no_report  # noqa: F401

import vitimm_core
from benchmarks.sweep import measure_rates, simulate_sweep
from vitimm_core import UserError
from vitimm_core.api.sweep import fits
from vitimm_core.evaluation.sweep import rank_settings

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

FLAGS = {"modality": "clinical", "label": "died", "model": "trees", "folds": 2, "seeds": 2}
VARY = "clinical.variables=[Sodium,<b>Urine],[Lactate]"
OUTPUT_NAMES = ("sweep.csv", "sweep.html", "best.toml")


@pytest.fixture(scope="module")
def data():
    frames = make_cohort(100)
    frames["stays"]["split"] = ["train"] * 70 + ["val"] * 10 + ["test"] * 20
    frames["events"] = frames["events"].replace({"Urine": "<b>Urine"})
    return frames


@pytest.fixture(scope="module")
def finished_sweep(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    return vitimm_core.sweep(data, vary=VARY, out=directory, **FLAGS), directory


def read_outputs(directory):
    return [(directory / name).read_bytes() for name in OUTPUT_NAMES]


def test_a_sweep_finds_the_better_setting_and_shows_each_ones_image(finished_sweep):
    table, directory = finished_sweep
    assert list(table["clinical.variables"]) == ["[Sodium,<b>Urine]", "[Lactate]"]
    assert list(table["verdict"]) == ["worse", "best"]
    assert table["auroc"][0] < 0.7 < 0.95 < table["auroc"][1]
    assert table["difference_low"][0] < table["difference"][0] < table["difference_high"][0] < 0
    assert list(pd.read_csv(directory / "sweep.csv")["auroc"]) == pytest.approx(list(table["auroc"]))
    page = (directory / "sweep.html").read_text("utf-8")
    assert len(set(re.findall(r'<img src="([^"]+)"', page))) == 2
    assert ("80 stays of 80 patients" in page, "<b>Urine" in page) == (True, False)


def test_the_best_setting_trains_from_its_config_file(finished_sweep, data, tmp_path):
    path = finished_sweep[1] / "best.toml"
    expected = {"modality": "clinical", "label": "died", "model": "trees", "clinical": {"variables": ["Lactate"]}}
    assert tomllib.loads(path.read_text("utf-8")) == expected
    run = vitimm_core.train(data, config=path, out=tmp_path)
    assert (run.metrics["test"]["stays"], run.models[0].spec.modalities[0].options["variables"]) == (20, ["Lactate"])


def test_a_killed_sweep_resumes_and_no_output_depends_on_the_test_labels(finished_sweep, data, tmp_path, monkeypatch):
    stays = data["stays"].copy()
    stays["died"] = stays["died"].mask(stays["split"] == "test", pd.Series([1, None, 1, 1, 0] * 20))
    assert not stays["died"].equals(data["stays"]["died"])
    fit_model, seeds = fits.fit_model, []

    def fit_or_stop(experiment, *arguments):
        seeds.append(experiment.spec.config.training.seed)
        if len(seeds) == 4:
            raise KeyboardInterrupt
        return fit_model(experiment, *arguments)

    monkeypatch.setattr(fits, "fit_model", fit_or_stop)
    with pytest.raises(KeyboardInterrupt):
        vitimm_core.sweep(data | {"stays": stays}, vary=VARY, out=tmp_path, **FLAGS)
    with pytest.raises(UserError, match="add --resume"):
        vitimm_core.sweep(data | {"stays": stays}, vary=VARY, out=tmp_path, **FLAGS)
    vitimm_core.sweep(data | {"stays": stays}, vary=VARY, out=tmp_path, resume=True, **FLAGS)
    assert seeds == [0, 1, 0, 1, 1, 0, 1, 0, 1]
    assert read_outputs(tmp_path) == read_outputs(finished_sweep[1])


def test_a_grid_with_one_seed_tests_nothing_and_names_unused_settings(vitimm, data, tmp_path):
    stays = data["stays"].assign(died=np.random.default_rng(0).normal(size=100) + 5 * data["stays"]["died"])
    flags = ["--data", write_cohort(data | {"stays": stays}, tmp_path / "data"), "--label", "died", "--model", "trees"]
    flags += ["--modality", "clinical", "--folds", 2, "--seeds", 1, "--out", tmp_path / "sweep"]
    result = vitimm("sweep", *flags, "--vary", "clinical.variables=[Urine],all", "--vary", "chart.style=lines")
    assert (result.status, "[Urine], chart.style=lines' failed" in result.err, (tmp_path / "sweep").exists()) == (
        2,
        True,
        False,
    )
    result = vitimm("sweep", *flags, "--vary", "clinical.variables=[Sodium],all", "--vary", "chart.style=lines")
    assert "rests on one seed" in result.out
    assert "not used by the model with these modalities: chart.style" in result.out
    table = pd.read_csv(tmp_path / "sweep/sweep.csv")
    assert (list(table["verdict"]), table["mae"].idxmin()) == (["not tested", "best"], 1)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ([], "at least two settings"),
        ("dropout", "empty key or value"),
        (["dropout=0,0.1", "dropout=0.2"], "twice"),
        ({"seed": range(9), "epochs": range(1, 9)}, "72 settings, and the limit is 64"),
        ("hours=24,48", "could not be paired"),
        ("label=died,other", "could not be paired"),
        ("chart.style=filled,dots", "chart.style cannot be 'dots'"),
        ("clinical.style=filled,dots", "clinical.style cannot be 'dots'"),
        ("dropuot=0,0.1", "dropout"),
    ],
)
def test_an_invalid_grid_is_refused_before_any_file_is_written(vary, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        vitimm_core.sweep(data, vary=vary, out=tmp_path / "sweep", **FLAGS)
    assert not (tmp_path / "sweep").exists()


def test_settings_that_select_other_samples_are_refused(data, tmp_path):
    events = data["events"].query("variable != 'Sodium' or stay_id != '1'")
    with pytest.raises(UserError, match=r"different samples.*79 and 80"):
        vary = {"clinical": {"variables": [["Sodium"], "all"]}}
        vitimm_core.sweep(data | {"events": events}, vary=vary, require="clinical", out=tmp_path, **FLAGS)


@pytest.mark.parametrize(
    "case",
    [
        {"noise_stds": [1, 1], "patient_count": 2000},
        {"noise_stds": [1, 1], "patient_count": 100, "stays_per_patient": 5, "seed_spread": 0},
        {"noise_stds": [1] * 4, "patient_count": 500, "seed_count": 2},
    ],
)
def test_identical_settings_are_called_different_at_no_more_than_the_stated_rate(case):
    rng = np.random.default_rng(0)
    rates = measure_rates([simulate_sweep(rng, **case) for _ in range(120)])
    assert rates["sweep, %"] <= 5
    assert rates["one seed, %"] > (25 if case["patient_count"] == 2000 else 0)


def test_a_worse_setting_is_usually_called_worse():
    rng = np.random.default_rng(0)
    assert measure_rates([simulate_sweep(rng, [0.5, 2], 1000, seed_spread=0.1) for _ in range(40)])["sweep, %"] >= 80


@pytest.mark.parametrize("kind", ["binary", "multilabel", "multiclass", "regression"])
def test_an_interval_omits_zero_exactly_if_the_verdict_is_worse(kind):
    task, rng = make_task(kind), np.random.default_rng(0)
    logits, targets = sample_logits_and_targets(task, 400)
    scores = [[task.convert_to_scores(rng.normal(logits, std)) for _ in range(3)] for std in (0.3, 0.3, 0.6, 1.2, 6)]
    results = rank_settings(task, targets, np.arange(400) // 2, list(map(np.array, scores)))
    assert (results[-1].verdict, results[-1].rank) == ("worse", 5)
    for result in (result for result in results if result.rank > 1):
        omits_zero = result.difference.low * result.difference.high > 0
        assert omits_zero == (result.p_value < 0.05) == (result.verdict == "worse")
