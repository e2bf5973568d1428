"""MeTra and MedFuse: hourly binning, staged training, and the inputs that they refuse."""

import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_models import (
    make_cohort_with_radiographs,
    no_report,  # noqa: F401
)

import vitimm_core
from vitimm_core import Chart, Panel, Series, UserError
from vitimm_core.config.train import resolve_config
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.models.common.hourly import HourlyBinner
from vitimm_core.models.medfuse.network import MedFuse
from vitimm_core.models.metra.network import MeTra
from vitimm_core.rendering.layout import fit_layout
from vitimm_core.rendering.scaled_chart import scale_chart
from vitimm_core.runs.export.inputs import make_synthetic_samples
from vitimm_core.training import loop

MODELS = ("metra", "medfuse")
ENCODERS = {"metra": "test_vit", "medfuse": "test_resnet"}
MODALITIES = ["clinical", "cxr"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_cohort_with_radiographs(tmp_path_factory.mktemp("radiographs"))


def train_baseline(data, model, out, modality=MODALITIES, **flags):
    image = {"encoder": ENCODERS[model], "pretrained": False, "size": 32}
    settings = {"image": image, "epochs": 2, "batch_size": 16, "learning_rate": 1e-3, "device": "cpu"} | flags
    return vitimm_core.train(data, model=model, modality=modality, label="died", out=out, **settings)


@pytest.fixture(scope="module", params=MODELS)
def multimodal_run(request, data, tmp_path_factory):
    return train_baseline(data, request.param, tmp_path_factory.mktemp("run"))


def make_chart(pulse, score):
    points_by_name = {"pulse": pulse, "score": score}
    return Chart(
        [Panel(name, [Series(name, list(points), list(points.values()))]) for name, points in points_by_name.items()]
    )


def test_bins_keep_the_last_value_fill_forward_and_start_at_the_median():
    layout = fit_layout([make_chart({1: 60.5, 2: 80.5, 3: 100.5}, {1: 1, 2: 5, 3: 5})], "rank", 48)
    binner = HourlyBinner(layout, 48)
    bins = binner(scale_chart(make_chart({1.2: 70, 1.9: 90, 48: 1e9}, {0: 1, 3.5: 4}), layout))
    assert bins.shape == (48, 5) == (binner.bin_count, binner.channel_count)
    pulse = bins[:, 0] * layout.series[0].std + layout.series[0].mean
    assert pulse[:47] == pytest.approx([80.5] + [90] * 46)
    assert bins[47, 0] == 10
    assert bins[:, 1:3].tolist() == [[1, 0]] * 3 + [[0, 1]] * 45
    assert [np.flatnonzero(mask).tolist() for mask in bins[:, 3:].T] == [[1, 47], [0, 3]]
    assert binner(None).tolist() == [[0, 0, 1, 0, 0]] * 48


def test_a_value_on_the_hour_belongs_to_the_bin_that_it_ends():
    hourly_chart = make_chart({hour: hour + 0.5 for hour in range(1, 49)}, {})
    layout = fit_layout([hourly_chart], "rank", 48)
    assert HourlyBinner(layout, 48)(scale_chart(hourly_chart, layout))[:, 2].all()


def test_a_loaded_run_reproduces_its_predictions_for_stays_that_lack_either_input(multimodal_run, data):
    stored_predictions = pd.read_csv(multimodal_run.folder / "predictions.csv", dtype={"stay_id": str})
    predictions = vitimm_core.predict(multimodal_run.folder, data).merge(stored_predictions, on="stay_id")
    assert {"3", "4", "6"} <= set(predictions["stay_id"])
    assert predictions["probability_x"].to_numpy() == pytest.approx(predictions["probability_y"], abs=1e-5)
    for name in MODALITIES:
        assert not np.allclose(
            vitimm_core.predict(multimodal_run, data, without=name)["probability"], predictions["probability_x"]
        )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("modality", MODALITIES)
def test_each_input_alone_is_learned(data, model, modality, tmp_path):
    run = train_baseline(data, model, tmp_path, [modality], epochs=10, require=[modality], augment=0)
    assert run.metrics["test"]["auroc"] > 0.9


def test_a_stop_in_any_stage_resumes_to_the_same_predictions(multimodal_run, data, tmp_path, monkeypatch):
    seed_step, interruption_count = loop._seed_step, 0

    def stop_at_step_two(seed, step, device_context):
        seed_step(seed, step, device_context)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(loop, "_seed_step", stop_at_step_two)
    while not (tmp_path / "run.json").exists():
        try:
            train_baseline(data, multimodal_run.config.model.name, tmp_path, resume=True)
        except TrainingInterrupted:
            interruption_count += 1
    assert interruption_count == {"metra": 2, "medfuse": 3}[multimodal_run.config.model.name]
    assert (tmp_path / "predictions.csv").read_text() == (multimodal_run.folder / "predictions.csv").read_text()


def test_the_published_sizes_build_and_backpropagate(multimodal_run):
    spec, model = multimodal_run.model.spec, multimodal_run.config.model.name
    config = resolve_config({"preset": "paper", "model": model, "modality": MODALITIES, "image": {"pretrained": False}})
    vision_config = config.resolve_vision_config("image", "cxr", {}, {})
    cxr = spec.modalities[1].model_copy(update={"vision_config": vision_config, "size": vision_config.size})
    spec = spec.model_copy(update={"config": config, "modalities": [spec.modalities[0], cxr]})
    network = {"metra": MeTra, "medfuse": MedFuse.build}[model](spec, load_pretrained=True)
    millions = sum(parameter.numel() for parameter in network.parameters()) / 1e6
    assert millions == pytest.approx({"metra": 28, "medfuse": 24}[model], abs=0.6)
    network.collate = replace(network.collate, image_dropout=0)
    batch = network.collate(make_synthetic_samples(network.spec, 1), [np.random.default_rng(0)])
    network(batch)[0].sum().backward()
    assert all(torch.isfinite(parameter.grad).all() for parameter in network.parameters())


PLUGIN = """
import numpy as np
from vitimm_core import Chart, Panel, Series, hookimpl

@hookimpl
def load(stay):
    return 1

@hookimpl
def render(data):
    return {}
"""


@pytest.mark.parametrize(
    ("render_expression", "message"),
    [
        ("np.zeros((8, 8))", "reads one image, and cxr and extra"),
        ("Chart([Panel('a', [Series('a', [0, 1], [0, 1], kind='waveform')])])", "'extra' renders waveforms"),
        ("Chart([Panel('a', [Series('a', [0, 1], [0, 1])], x_limits=(0, 1))])", "an x-axis other than"),
    ],
)
def test_a_second_image_or_a_chart_without_hourly_values_is_refused(data, render_expression, message, tmp_path):
    (tmp_path / "extra.py").write_text(PLUGIN.format(render_expression))
    with pytest.raises(UserError, match=message):
        train_baseline(data, "medfuse", tmp_path / "run", ["cxr", f"extra={tmp_path / 'extra.py'}"])
