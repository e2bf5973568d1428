"""Several cut-offs for each stay: the samples, the look-back, the subsample and the fast path."""

import shutil

import numpy as np
import pandas as pd
import pytest
from loose_plugins import write_plugin_file
from synthetic_data import FAST_SETTINGS, make_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.sources.preparation import DataSpec, open_data

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")
TREES = {"modality": "clinical", "model": "trees"}


@pytest.fixture(scope="module")
def frames():
    frames = make_cohort(60)
    frames["stays"]["end"] = np.resize([48, 47.9, 30, 5], 60)
    frames["events"] = (
        frames["events"].merge(frames["stays"][["stay_id", "end"]]).query("time <= end").drop(columns="end")
    )
    return frames


@pytest.fixture(scope="module")
def run(frames, few_boosting_rounds, tmp_path_factory):
    return vitimm_core.train(
        frames, **TREES, label="died", hours=6, every=6, lookback=12, out=tmp_path_factory.mktemp("run")
    )


def read_predictions(run):
    return pd.read_csv(run.folder / "predictions.csv", dtype={"stay_id": str})


def test_each_stay_has_a_sample_at_every_cutoff_up_to_its_end(run):
    hours = read_predictions(run).groupby("stay_id")["hours"].agg(list)
    assert [hours["0"], hours["1"], hours["2"]] == [list(range(6, end + 1, 6)) for end in (48, 42, 30)]
    assert "3" not in hours and run.cutoff_range == (6, 48)


def test_predict_gives_the_training_scores_for_any_subset_of_stays_and_hours(run, frames):
    expected = read_predictions(run).set_index(["stay_id", "hours"])["probability"]
    one_stay = {name: frame[frame["stay_id"] == "4"] for name, frame in frames.items()}
    for data, flags, count in [
        (frames, {}, len(expected)),
        (frames, {"hours": 36}, 30),
        (one_stay, {"hours": 12, "every": 18}, 3),
    ]:
        scores = vitimm_core.predict(run, data, **flags).set_index(["stay_id", "hours"])["probability"]
        assert len(scores) == count
        np.testing.assert_allclose(scores, expected[scores.index], atol=1e-6)


def test_a_stay_in_memory_is_limited_to_the_lookback(run, frames):
    dataset, cutoff = open_data(DataSpec(frames)), run.cutoff.cover_all_samples(30)
    (stay,) = iter_visible_stays(dataset, [0], cutoff)
    assert stay.events["hours"].min() < 18
    score = run.score([vitimm_core.Stay(stay.id, stay.events, window=12, cutoff=30)])[0, 0]
    assert score == pytest.approx(
        read_predictions(run).query("stay_id == '0' and hours == 30")["probability"].item(), abs=1e-6
    )


@pytest.mark.parametrize("hours", [5, 49])
def test_a_cutoff_that_the_run_was_not_trained_for_is_refused(run, frames, hours):
    with pytest.raises(UserError, match="trained for hours 6 to 48"):
        vitimm_core.predict(run, frames, hours=hours)


def test_a_stay_with_no_end_has_no_sample_after_its_last_record(run, frames):
    open_frames = frames | {"stays": frames["stays"].drop(columns="end")}
    last_hours = frames["events"].groupby("stay_id")["time"].max()
    table = vitimm_core.predict(run, open_frames, hours=36, every=6)
    assert set(table["stay_id"]) == set(last_hours.index[last_hours >= 36])


def test_too_many_cutoffs_are_refused(frames, tmp_path):
    with pytest.raises(UserError, match="the limit is 20,000,000"):
        vitimm_core.train(frames, **TREES, label="died", every=1e-5, out=tmp_path / "run")


def test_a_network_at_hour_0_reads_the_lookback_before_admission(tmp_path):
    frames = make_cohort(100)
    frames["stays"]["end"], frames["events"]["time"] = 10, frames["events"]["time"] - 48
    settings = FAST_SETTINGS | {"modality": "clinical", "label": "died", "epochs": 20, "time_unit": "hours"}
    run = vitimm_core.train(frames, **settings, hours=0, lookback=24, out=tmp_path)
    assert run.metrics["test"]["auroc"] > 0.9 and "hours" not in read_predictions(run)
    with pytest.raises(UserError, match="trained at hour 0 only"):
        vitimm_core.predict(run, frames, every=1)


SLICED_PLUGIN = """
    SLICEABLE = {is_sliceable}

    @hookimpl
    def load(stay):
        rows = stay.events[stay.events["variable"] == "Lactate"]
        return rows if len(rows) else None

    @hookimpl
    def render(data):
        return {chart}
"""


@pytest.mark.parametrize(
    ("chart", "is_exact"),
    [
        ("Chart.from_events(data)", True),
        ("Chart.from_events(data.assign(value=data['value'] - data['value'].mean()))", False),
        ("Chart([Panel('L', [Series('L', data['hours'], data['value'])])])", False),  # ignores one late result
    ],
)
def test_a_plugin_whose_slices_would_leak_takes_the_plain_path(tmp_path, capsys, chart, is_exact):
    frames = make_cohort(30)
    events = frames["events"] = frames["events"].query("variable == 'Lactate'").reset_index(drop=True)
    events["known"] = events["time"] + 20 * (events.index == 7 * 12 + 3)
    frames["stays"]["end"], scores = 48, []
    for is_sliceable in (True, False):
        plugin = write_plugin_file(tmp_path, SLICED_PLUGIN.format(is_sliceable=is_sliceable, chart=chart))
        run = vitimm_core.train(
            frames, modality=plugin, model="trees", label="died", every=12, out=tmp_path / str(is_sliceable)
        )
        scores.append(read_predictions(run)["probability"].tolist())
    assert scores[0] == scores[1]
    assert ("runs at every cut-off" in capsys.readouterr().out) != is_exact


def test_risks_are_calibrated_over_all_cutoffs_though_training_oversamples_positives(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product([range(200), range(1, 61)], names=["stay_id", "time"]).to_frame(index=False)
    values = rng.normal(size=len(rows))
    true_risks = 1 / (1 + np.exp(4.5 - 1.5 * values))
    frames = {
        "stays": pd.DataFrame({"stay_id": range(200), "end": 60}),
        "events": rows.assign(variable="marker", value=values),
    }
    labels = rows.assign(event=(rng.random(len(rows)) < true_risks).astype(int))
    run = vitimm_core.train(frames, **TREES, labels=labels, label="event", lookback=2, out=tmp_path)
    table = read_predictions(run).assign(true_risk=true_risks).query("split == 'test'")
    assert table["probability"].mean() == pytest.approx(table["true_risk"].mean(), rel=0.2)
    assert np.corrcoef(table["probability"], table["true_risk"])[0, 1] > 0.85


def test_a_variable_that_copies_a_timed_label_is_left_out(tmp_path):
    rows = pd.MultiIndex.from_product([range(120), range(1, 9)], names=["stay_id", "time"]).to_frame(index=False)
    labels = rows.assign(event=((rows["stay_id"] % 3 == 0) & (rows["time"] > 5)).astype(int))
    noise = rows.assign(variable="marker", value=np.random.default_rng(0).normal(size=len(rows)))
    events = pd.concat([noise, rows.assign(variable="flag", value=labels["event"])])
    frames = {"stays": pd.DataFrame({"stay_id": range(120), "end": 8}), "events": events}
    run = vitimm_core.train(frames, **TREES, labels=labels, label="event", time_unit="hours", out=tmp_path)
    assert run.cutoff.excluded_variables == ("flag",)


def test_physionet_2019_has_a_sample_for_each_row_which_sees_that_row(real_data, tmp_path):
    records = sorted((real_data / "physionet2019" / "training_setA").glob("*.psv"))[:12]
    for record in records:
        shutil.copy(record, tmp_path)
    rows = pd.concat([pd.read_csv(record, sep="|").assign(stay_id=record.stem) for record in records])
    dataset = open_data(DataSpec(tmp_path))
    assert dataset.manifest.default_task == ["sepsis"] and rows["SepsisLabel"].any()
    assert dataset.timed_labels.to_numpy().tolist() == rows[["stay_id", "ICULOS", "SepsisLabel"]].to_numpy().tolist()
    (stay,) = iter_visible_stays(dataset, [0], vitimm_core.data.cutoff.Cutoff(), np.array([5.0]))
    expected = rows[(rows["stay_id"] == stay.id) & (rows["ICULOS"] <= 5)][["ICULOS", "HR"]].dropna()
    assert stay.events.query("variable == 'HR'")[["hours", "value"]].to_numpy().tolist() == expected.to_numpy().tolist()
