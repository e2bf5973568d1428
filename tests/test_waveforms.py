"""The panels that the core derives from a raw waveform."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loose_plugins import write_plugin_file
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import Chart, Panel, Series, Stay, UserError
from vitimm_core.explanation.feature_groups import ablate_sample, iter_feature_groups
from vitimm_core.rendering.layout import fit_layout
from vitimm_core.rendering.scaled_chart import ChartMismatches, scale_chart
from vitimm_core.rendering.waveform_panels import MEASURE_UNITS
from vitimm_core.testing import draw

# Both classes have the same mean rate, amplitude and pulse shape. Only the regularity of the intervals differs.
RHYTHM_HOOKS = """
@hookimpl
def load(stay):
    jitter, gain = (stay.events.loc[stay.events["variable"] == name, "value"].item() for name in ("Jitter", "Gain"))
    rng, pulses = np.random.default_rng(int(stay.id)), np.zeros(3000)
    positions = (rng.uniform(40, 60) * (1 + jitter * rng.uniform(-1, 1, 99))).cumsum()
    pulses[positions[positions < 3000].astype(int)] = 1
    return gain * rng.uniform(0.5, 2) * (np.convolve(pulses, np.hanning(9), "same") + rng.normal(0, 0.03, 3000))

@hookimpl
def render(data):
    series = Series("Pulse", np.arange(3000) / 100, data, "waveform")
    return Chart([Panel("Pulse", [series], x_limits=(0, 30), x_unit="seconds")])
"""
TINY_SETTINGS = {"label": "irregular", "members": 1, "hidden": 16, "teacher": 0, "workers": 0}


def make_pulse_train(seconds=16, sample_rate=250, period=0.8):
    """Return x in seconds, and narrow pulses with noise on a drifting baseline."""
    x = np.arange(seconds * sample_rate) / sample_rate
    noise = np.random.default_rng(0).normal(0, 0.01, len(x))
    return x, np.exp(-(((x % period - period / 2) / 0.02) ** 2)) + 0.3 * np.sin(x) + noise


def make_chart(x, y, x_limits=(0, 16), limits=None):
    return Chart([Panel("Signal", [Series("Signal", x, y, "waveform")], limits, x_limits=x_limits)])


def fit_waveform_layout(*charts, init_layout=None):
    return fit_layout(charts, "rank", 48, init_layout, waveform_panels=True)


def compute_measures(chart, layout=None):
    """Return the unscaled values of each series by its measure, and the trace's under ""."""
    layout = layout or fit_waveform_layout(chart)
    scaled = scale_chart(chart, layout)
    return {series.measure: scaled.value[scaled.series == index] for index, series in enumerate(layout.series)}


@pytest.mark.parametrize(
    ("seconds", "sample_rate", "seconds_per_unit", "limits"),
    [(16, 50, 1, None), (16, 2000, 1e-3, (-0.1, 0.1)), (3600, 125, 3600, None)],
)
def test_the_period_is_found_at_any_sample_rate_length_and_x_unit(seconds, sample_rate, seconds_per_unit, limits):
    x, y = make_pulse_train(seconds, sample_rate)
    measures = compute_measures(make_chart(x / seconds_per_unit, y, (0, seconds / seconds_per_unit), limits))
    for name in ("interval", "period"):
        assert measures[name] * seconds_per_unit == pytest.approx(0.8, rel=0.05)
    assert measures["regularity"].min() > 0.5
    assert len(measures[""]) <= 512
    assert (measures[""].min(), measures[""].max()) == pytest.approx((y.min(), y.max()))


def test_a_waveform_on_the_time_axis_with_float32_hours_has_its_period():
    x, y = make_pulse_train()
    measures = compute_measures(make_chart((47 + x / 3600).astype("f4"), y, None))
    assert np.median(measures["interval"]) * 3600 == pytest.approx(0.8, rel=0.05)


@pytest.mark.parametrize("measure", ["spectrum", "peaks"])
def test_a_tone_is_the_maximum_at_any_sample_rate(measure):
    rng = np.random.default_rng(0)

    def make_sinusoid_chart(sample_rate, amplitude=1):
        x = np.arange(16 * sample_rate) / sample_rate
        return make_chart(x, amplitude * np.sin(2 * np.pi * 11 * x) + rng.normal(0, 0.5, len(x)))

    layout = fit_waveform_layout(*(make_sinusoid_chart(100, amplitude=0) for _ in range(10)))
    (index,) = (index for index, series in enumerate(layout.series) if series.measure == measure)
    low, high = layout.panels[layout.series[index].panel].x_limits
    for sample_rate in (100, 500):
        scaled = scale_chart(make_sinusoid_chart(sample_rate), layout, mismatches=(mismatches := ChartMismatches()))
        spectrum = scaled.select_points(scaled.series == index)
        assert 10 ** (low + (high - low) * spectrum.x[spectrum.value.argmax()]) == pytest.approx(11, rel=0.1)
        assert not mismatches.dropped_counts


def test_a_pause_is_a_long_interval_and_a_gap_is_not():
    x, y = make_pulse_train()
    is_inside = (x > 8.1) & (x < 12.7)
    paused = compute_measures(make_chart(x, np.where(is_inside, 0.3 * np.sin(x), y)))
    assert paused["interval"].max() == pytest.approx(5.6, rel=0.05)
    for chart in (make_chart(x, np.where(is_inside, np.nan, y)), make_chart(x[~is_inside], y[~is_inside])):
        assert compute_measures(chart)["interval"] == pytest.approx(0.8, rel=0.05)


def test_points_outside_the_x_range_do_not_reach_the_derived_panels():
    x, y = make_pulse_train(20)
    expected = compute_measures(make_chart(x[x <= 16], y[x <= 16]))
    actual = compute_measures(make_chart(x[::-1], np.where(x > 16, 99, y)[::-1]))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


@pytest.mark.filterwarnings("error")
def test_flat_empty_and_short_signals_are_rendered_or_counted():
    x, y = make_pulse_train()
    layout = fit_waveform_layout(make_chart(x, y))
    flat = compute_measures(make_chart(x, np.full(len(x), 0.1)), layout)
    assert all(len(values) and np.isfinite(values).all() for values in flat.values())
    assert not flat["amplitude"].any() and not flat["regularity"].any()
    assert not len(compute_measures(make_chart(x, y * np.nan), layout)["amplitude"])
    scaled = scale_chart(make_chart(x[:20], y[:20]), layout, mismatches=(mismatches := ChartMismatches()))
    assert scaled.series.tolist() == [0] * 20
    assert mismatches.dropped_counts == {"derived panels of waveforms too short to analyse": len(MEASURE_UNITS)}


def test_a_single_beat_gets_no_derived_panels_and_keeps_its_position():
    x, y = make_pulse_train(sample_rate=500)
    beat = Panel("Beat", [Series("Beat", x[:400], y[:400], "waveform")], x_limits=(0, 0.8))
    layout = fit_waveform_layout(Chart([*make_chart(x, y).panels, beat], columns=2))
    assert [panel.name for panel in layout.panels] == ["Signal", "Beat", *(f"Signal: {name}" for name in MEASURE_UNITS)]
    assert layout.column_count == 2


def test_init_keeps_the_grid_of_its_run_with_or_without_derived_panels():
    chart = make_chart(*make_pulse_train())
    for init_layout in (fit_layout([chart], "rank", 48), fit_waveform_layout(chart)):
        assert fit_waveform_layout(chart, init_layout=init_layout) == init_layout


def make_rhythm_tables(gain=1.0):
    stays = pd.DataFrame({"stay_id": np.arange(100).astype(str), "irregular": np.arange(100) % 2})
    values = {"Jitter": 0.02 + 0.4 * stays["irregular"], "Gain": gain}
    events = [stays[["stay_id"]].assign(variable=name, value=value, time=1) for name, value in values.items()]
    # A continuous jitter, because a variable that copies the label is excluded.
    events[0]["value"] *= np.random.default_rng(0).uniform(0.7, 1.3, 100)
    return {"stays": stays, "events": pd.concat(events)}


@pytest.fixture(autouse=True)
def limit_boosting_rounds(monkeypatch):
    """On separable classes the held-out loss falls for thousands of rounds."""
    monkeypatch.setattr("vitimm_core.models.trees.boosting.MAX_ROUND_COUNT", 20)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return write_plugin_file(tmp_path_factory.mktemp("plugin"), RHYTHM_HOOKS)


@pytest.fixture(scope="module")
def run(plugin, tmp_path_factory):
    out = tmp_path_factory.mktemp("waveforms") / "run"
    return vitimm_core.train(make_rhythm_tables(), modality=plugin, out=out, epochs=20, **TINY_SETTINGS)


@pytest.fixture
def stay():
    events = pd.DataFrame({"variable": ["Jitter", "Gain"], "value": [0.1, 1.0]})
    return Stay("1", events=events.assign(kind="measurement", code="", hours=1.0, end_hours=1.0, unit="", text=""))


def test_the_network_and_the_trees_learn_an_irregular_rhythm(run, plugin, tmp_path):
    trees = vitimm_core.train(make_rhythm_tables(), modality=plugin, label="irregular", model="trees", out=tmp_path)
    assert run.metrics["test"]["auroc"] > 0.95
    assert trees.metrics["test"]["auroc"] > 0.95


def test_the_setting_and_the_paper_preset_render_only_the_trace(plugin, stay):
    assert draw(plugin, stay).shape == (64, 160, 3)
    assert draw(plugin, stay, waveform_panels=False).shape == (48, 48, 3)
    assert np.array_equal(draw(plugin, stay, preset="paper"), draw(plugin, stay, preset="paper", waveform_panels=False))


def test_a_waveform_is_removed_together_with_its_derived_panels(run, stay):
    sample, modalities = run.model.build_sample(stay), run.model.spec.modalities
    (group,) = (group for group in iter_feature_groups(sample, modalities) if group.kind == "signal")
    assert group.name == "Pulse"
    assert not ablate_sample(sample, modalities, [group]).images


def test_a_waveform_on_another_scale_is_refused(run):
    with pytest.raises(UserError, match="'Pulse: amplitude' is on another scale"):
        vitimm_core.predict(run, make_rhythm_tables(gain=1000))


def test_a_run_that_was_started_in_format_1_resumes_without_derived_panels(plugin, tmp_path):
    flags = {"modality": plugin, "out": tmp_path, "label": "irregular", "model": "trees"}
    vitimm_core.train(
        make_rhythm_tables(), chart={"waveform_panels": False}, use_concepts=False, legacy_timelines=True, **flags
    )
    state = json.loads((tmp_path / "started.json").read_text())
    del state["format"], state["settings"]["chart.waveform_panels"], state["settings"]["text.legacy"]
    del state["settings"]["text.facts"], state["settings"]["legacy_plugins"]
    (tmp_path / "started.json").write_text(json.dumps(state))
    (tmp_path / "run.json").unlink()
    resumed = vitimm_core.train(make_rhythm_tables(), resume=True, **flags)
    assert [panel.name for panel in resumed.model.spec.modalities[0].layout.panels] == ["Pulse"]


def test_the_alarm_example_scores_each_alarm_once_in_each_arm(real_data, tmp_path, capsys):
    source_directory, record_directory = real_data / "physionet2015/training", tmp_path / "data/training"
    record_directory.mkdir(parents=True)
    rows = (source_directory / "ALARMS").read_text().splitlines()[::20]
    (record_directory / "ALARMS").write_text("\n".join(rows))
    for path in (path for row in rows for path in source_directory.glob(f"{row.partition(',')[0]}.*")):
        (record_directory / path.name).write_bytes(path.read_bytes())
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/alarms/alarms.py"))
    example["main"](tmp_path / "data", tmp_path / "out", model="trees")
    predictions = pd.read_csv(tmp_path / "out/predictions.csv")
    assert predictions[["ecg", "ecg_and_pulse"]].notna().sum().tolist() == [len(rows)] * 2
    assert not predictions["ecg"].equals(predictions["ecg_and_pulse"])
    assert "95% paired bootstrap interval" in capsys.readouterr().out
