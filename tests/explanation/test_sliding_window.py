"""`explain`, `preview` and `plugins --check` where a stay has several cut-offs, or the window precedes admission."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pytest import approx
from synthetic_data import make_cohort

from vitimm_core import UserError, explain, plugins, predict, preview, train
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.api.inference import build_inputs, open_data_for_run, select_cohort

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")
FLAGS = {"modality": ["clinical"], "label": "high", "model": "trees", "lookback": 16}


@pytest.fixture(scope="module")
def data():
    """The keywords `data`, with events from hour -8 to 40, and `labels`, every 10 hours by the latest lactate."""
    frames = make_cohort(60)
    frames["events"]["time"] -= 8
    samples = pd.merge(frames["stays"][["stay_id"]], pd.DataFrame({"time": np.arange(0.0, 41, 10)}), "cross")
    lactate = frames["events"].query("variable == 'Lactate'").sort_values("time")
    latest = pd.merge_asof(samples.sort_values("time"), lactate, on="time", by="stay_id")
    labels = latest[["stay_id", "time"]].assign(high=(latest["value"] > latest["value"].median()).astype(int))
    return {"data": frames | {"stays": frames["stays"].drop(columns="died")}, "labels": labels}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory, few_boosting_rounds):
    return train(**data, out=tmp_path_factory.mktemp("sliding") / "run", **FLAGS)


def list_hour_ranges(record):
    return {(item["start_hours"], item["end_hours"]) for item in record["attributions"] if item["kind"] == "quarter"}


def test_a_stay_is_explained_at_its_last_cutoff_with_the_scores_of_predict(run, data, tmp_path):
    record, expected = explain(run, **data, stay="3", out=tmp_path / "a"), predict(run, **data).query("stay_id == '3'")
    history = pd.DataFrame(record["over_time"])
    assert history["hours"].tolist() == expected["hours"].tolist() == [0, 10, 20, 30, 40] and record["hours"] == 40
    assert history["probability"].tolist() == approx(expected["probability"].tolist(), abs=1e-6)
    assert list_hour_ranges(record) == {(24, 28), (28, 32), (32, 36), (36, 40)}
    with pytest.raises(UserError, match="trained for hours 0 to 40"):
        explain(run, **data, stay="3", hours=41, out=tmp_path / "b")


def test_an_explanation_shows_true_hours_and_nothing_after_its_cutoff(run, data, tmp_path):
    events = data["data"]["events"]
    events = events.assign(value=events["value"].where(events["time"] <= 10, events["value"] * 1.1))
    changed_data = data | {"data": data["data"] | {"events": events}}
    record, changed = (
        explain(run, **item, stay="3", hours=10, out=tmp_path / name)
        for name, item in (("a", data), ("b", changed_data))
    )
    assert record == changed and [item["hours"] for item in record["over_time"]] == [0, 10]
    assert list_hour_ranges(record) == {(-6, -2), (-2, 2), (2, 6), (6, 10)}
    page = (tmp_path / "a/explanation.html").read_text(encoding="utf-8")
    assert "at hour 10" in page and "−6 to −2" in page and ">−6</text>" in page


def test_a_cohort_explanation_counts_hours_from_the_cutoff_unless_it_has_one(run, data, tmp_path):
    varied, fixed = (explain(run, **data, hours=hours, max_stays=6, out=tmp_path / str(hours)) for hours in (None, 20))
    assert (varied["hours"], varied["stays"], varied["among"]) == (None, 6, "a random sample of the run's test split")
    assert max(list_hour_ranges(varied)) == (-4, 0) and max(list_hour_ranges(fixed)) == (16, 20)


def test_preview_has_the_pixels_of_the_run_at_any_cutoff(run, data, tmp_path):
    dataset = open_data_for_run(CommandArguments.parse(**data).restrict_settings("predict"), run)
    (inputs,) = build_inputs(run, select_cohort(run, dataset)).values()
    keys, (fitted,) = inputs.cohort.get_sample_keys(), run.reference_model.spec.modalities
    cases = [(40, FLAGS), (0, FLAGS | {"hours": 0}), (20, FLAGS | {"at": 20}), (10, {"run": run, "hours": 10})]
    for hours, flags in cases:
        preview(**data, stay="3", out=tmp_path, **flags)
        (index,) = keys.query("stay_id == '3' and hours == @hours").index
        expected = fitted.rasterize_input(inputs.samples[index].images["clinical"][0])
        assert np.array_equal(Image.open(tmp_path / "clinical.png"), expected), flags
        assert f"the window starts at hour {hours - 16}." in (tmp_path / "preview.html").read_text(encoding="utf-8")


def test_watch_and_the_contract_checks_work_at_hour_0(data, tmp_path, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    data, flags = (
        data["data"],
        {"modality": ["clinical"], "hours": 0, "lookback": 8},
    )
    assert plugins(data, check=True, **flags)[0].note.startswith("passed all")
    monkeypatch.setattr("time.sleep", interrupt)
    preview(data, stay="3", out=tmp_path, watch=True, **flags)
    assert "-8 to 0 hours" in (tmp_path / "preview.html").read_text(encoding="utf-8")
