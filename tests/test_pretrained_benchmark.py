"""`python -m benchmarks.pretrained`: its splits, and the tables that it prints from stored predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.pretrained import physionet2012
from benchmarks.pretrained.__main__ import main
from benchmarks.pretrained.experiment import Fit


def store_predictions(output_directory, model, fold, signal):
    """Store synthetic predictions for a published split, and return their AUROC × 100."""
    stay_ids, labels = np.arange(400 * fold, 400 * fold + 600).astype(str), np.arange(600) % 2
    scores = signal * labels + np.random.default_rng([fold, len(model)]).normal(size=600)
    path = Fit(output_directory, physionet2012.PUBLISHED, fold, model).predictions_path
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"stay_id": stay_ids, "patient_id": stay_ids, "label": labels, "probability": scores}).to_parquet(path)
    return 100 * roc_auc_score(labels, scores)


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch, capsys):
    """Run the part `physionet2012` with no data, and return the cells of each row by its title."""

    def run_command(*arguments):
        monkeypatch.setenv("VITIMM_TEST_DATA", str(tmp_path))
        monkeypatch.setattr("sys.argv", ["pretrained", str(tmp_path), "physionet2012", *arguments])
        main()
        rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return {title: cells for title, *cells in rows}

    return run_command


def test_stored_predictions_are_reused_and_compared_in_pairs(tmp_path, run_benchmark):
    signals = {"pretrained": 1, "scratch": 1, "lightgbm": 0.3, "trees": 2}
    aurocs = {
        model: [store_predictions(tmp_path, model, fold, signal) for fold in range(5)]
        for model, signal in signals.items()
    }
    rows = run_benchmark("--models", *signals)
    assert rows["Ours, pretrained"][0].startswith(f"{np.mean(aurocs['pretrained']):.1f} (")
    assert rows["LightGBM"][2].startswith(f"{np.mean(aurocs['pretrained']) - np.mean(aurocs['lightgbm']):+.1f} (")
    verdicts = [rows[title][2].split()[-1] for title in ("Ours, from scratch", "LightGBM", "Our trees")]
    assert verdicts == ["level", "ahead", "behind"]


def test_a_model_with_a_missing_fold_is_not_scored(tmp_path, run_benchmark):
    auroc = store_predictions(tmp_path, "pretrained", 1, 1)
    rows = run_benchmark("--models")
    assert (rows["Ours, pretrained"], rows["LightGBM"]) == (["not run (1 of 5 fits)"], ["not run"])
    assert run_benchmark("--models", "--folds", "1")["Ours, pretrained"][0].startswith(f"{auroc:.1f} (")


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("train_count", physionet2012.SMALL_COHORTS)
@pytest.mark.parametrize("fold", [0, 1])
def test_small_cohorts_are_scored_on_stays_outside_pretraining_and_the_test_sets(train_count, fold):
    ids_by_split, published = (
        physionet2012.split_development_ids(train_count, fold),
        physionet2012.read_published_splits(),
    )
    all_ids = [stay_id for stay_ids in ids_by_split.values() for stay_id in stay_ids]
    assert len(set(all_ids)) == len(all_ids) and len(ids_by_split["train"]) == train_count
    assert (published.loc[all_ids] != "test").all(axis=None)
    assert (published.loc[ids_by_split["val"] + ids_by_split["test"]] == "val").any(axis=1).all()
