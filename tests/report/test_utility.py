"""The utility score of PhysioNet 2019, against a loop over the challenge's table of utilities."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import vitimm_core
from vitimm_core.sources.physionet2019 import _COLUMNS

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")


def write_records(directory, stay_count, seed):
    """Write synthetic records whose heart rate rises with the label, and return each stay's onset or None."""
    rng, onsets = np.random.default_rng(seed), {}
    directory.mkdir()
    for number in range(stay_count):
        hours = np.arange(rng.integers(1, 4), rng.integers(9, 30))
        labels = (hours >= hours[-1] - rng.integers(7, 13)) & (number % 3 == 0)
        columns = {"HR": rng.normal(80 + 15 * labels, 8), "Age": rng.integers(20, 90), "ICULOS": hours}
        record = pd.DataFrame(columns | {"SepsisLabel": labels.astype(int)}).reindex(columns=_COLUMNS)
        record.to_csv(directory / f"p{seed}{number}.psv", sep="|", index=False, na_rep="NaN")
        onsets[f"p{seed}{number}"] = hours[labels][0] + 6 if labels.any() else None
    return onsets


def compute_expected_utility(predictions, onsets, threshold):
    observed = inaction = best = 0.0
    for row in predictions.itertuples():
        if onsets[row.stay_id] is None:
            alarm, no_alarm = -0.05, 0
        elif (delay := row.hours - onsets[row.stay_id]) <= -6:
            alarm, no_alarm = max((delay + 12) / 6, -0.05), 0
        else:
            alarm, no_alarm = ((3 - delay) / 9, -2 * (delay + 6) / 9) if delay <= 3 else (0, 0)
        observed += alarm if row.probability >= threshold else no_alarm
        inaction += no_alarm
        best += max(alarm, no_alarm)
    return (observed - inaction) / (best - inaction)


def test_train_and_evaluate_report_the_utility_of_a_plain_loop(tmp_path, capsys):
    onsets = write_records(tmp_path / "first", 90, 1) | write_records(tmp_path / "second", 40, 2)
    run = vitimm_core.train(tmp_path / "first", modality=["clinical"], model="trees", out=tmp_path / "run")
    # These cut-offs omit the first positive hour of some stays.
    vitimm_core.evaluate(run, tmp_path / "second", hours=6, every=3, out=tmp_path / "external")
    terminal, thresholds = "".join(capsys.readouterr()), set()
    for name, split in (("run", "test"), ("run", "val"), ("external", "test")):
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())[split]
        predictions = pd.read_csv(tmp_path / name / "predictions.csv").query("split == @split")
        assert metrics["utility"] == approx(compute_expected_utility(predictions, onsets, metrics["utility_threshold"]))
        assert (metrics["samples"], metrics["stays"]) == (len(predictions), predictions["stay_id"].nunique())
        assert split == "val" or f"utility {metrics['utility']:.3f}" in terminal
        thresholds.add(round(metrics["utility_threshold"], 4))
    assert thresholds == {0.0273}
    assert f"<span>{metrics['utility']:.3f}</span>" in (tmp_path / "external/report.html").read_text(encoding="utf-8")
