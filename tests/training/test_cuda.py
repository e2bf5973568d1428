"""Tests that need a GPU. `make check-gpu` runs them."""

import os
import signal
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from synthetic_data import FAST_SETTINGS, make_cohort
from tiny_models import (
    make_cohort_with_radiographs,
    make_tiny_text_encoder,
    no_report,  # noqa: F401
)
from training_helpers import (
    VIT_CHART,
    build_seeded_network,
    make_batch_dataset,
    make_tiny_swin,
    make_train_context,
    train_configured_steps,
    train_reference_steps,
)

import vitimm_core
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.storage.csv import read_csv
from vitimm_core.training import acceleration, loop
from vitimm_core.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


@pytest.fixture
def graphs_without_compilation(monkeypatch):
    monkeypatch.setattr(acceleration, "compile_blocks", lambda *_: nullcontext())


def read_probabilities(run):
    return read_csv(run.folder / "predictions.csv")["probability"].tolist()


@pytest.mark.parametrize(
    ("autocast_dtype", "overrides", "tolerance"),
    [
        (None, {"micro_batch": 4}, 1e-3),
        (torch.float16, {}, 0.02),
        (torch.bfloat16, {"compile": True}, 0.02),
        (torch.bfloat16, {"compile": True, "checkpointing": True, "micro_batch": 4}, 0.02),
    ],
)
def test_losses_match_a_reference_loop_on_the_cpu(tmp_path, capsys, autocast_dtype, overrides, tolerance):
    context = make_train_context(make_cohort(), tmp_path, modality="clinical", batch_size=16, **VIT_CHART)
    _, losses = train_configured_steps(context, DeviceContext(CUDA, autocast_dtype), **overrides)
    assert losses == pytest.approx(train_reference_steps(context), abs=tolerance)
    assert "failed" not in capsys.readouterr().out


@pytest.mark.usefixtures("graphs_without_compilation")
def test_cuda_graphs_match_eager_mode_as_image_and_token_counts_vary(tmp_path, capsys):
    text = make_tiny_text_encoder(tmp_path / "text") | {"frozen": False}
    settings = VIT_CHART | {"image": make_tiny_swin(tmp_path / "swin"), "text": text, "batch_size": 4}
    context = make_train_context(
        make_cohort_with_radiographs(tmp_path, facts=True), tmp_path, modality=["clinical", "cxr"], **settings
    )
    graph_plan, graph_losses = train_configured_steps(context, DeviceContext(CUDA), 30, compile=True)
    eager_plan, eager_losses = train_configured_steps(context, DeviceContext(CUDA), 30, compile=False)
    assert (graph_plan.cuda_graphs, eager_plan.cuda_graphs) == (True, False)
    assert graph_losses == pytest.approx(eager_losses, abs=2e-3)
    assert "failed" not in capsys.readouterr().out


def test_a_step_never_synchronizes_with_the_gpu(tmp_path):
    context = make_train_context(
        make_cohort_with_radiographs(tmp_path), tmp_path, modality=["clinical", "cxr"], **FAST_SETTINGS
    )
    context = replace(context, device_context=DeviceContext(CUDA, torch.bfloat16))
    network = build_seeded_network(context).to(CUDA)
    trainer, dataset = (
        Trainer(network, context.spec.config, context.device_context),
        make_batch_dataset(context, network, 8),
    )
    trainer.train_step(dataset[0], 48, 1e-4, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.train_step(dataset[1], 48, 1e-4, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("model", ["vitimm", "metra", "medfuse", "trees"])
def test_a_run_trained_on_cuda_predicts_its_calibrated_scores_there_and_on_a_cpu(tmp_path, model):
    frames = make_cohort_with_radiographs(tmp_path)
    image = {"encoder": "resnet18", "pretrained": False} if model == "medfuse" else FAST_SETTINGS["image"]
    settings = {"model": model, "image": image, "device": "cuda"} | ({} if model == "trees" else {"epochs": 15})
    run = vitimm_core.train(frames, modality=["clinical", "cxr"], out=tmp_path / "run", **settings)
    assert run.metrics["test"]["auroc"] > 0.8
    for device in ("cuda", "cpu"):
        probabilities = vitimm_core.predict(run, frames, device=device)["probability"].tolist()
        assert probabilities == pytest.approx(read_probabilities(run), abs=1e-4)


@pytest.mark.usefixtures("graphs_without_compilation")
def test_a_stopped_run_with_workers_resumes_to_the_same_predictions(tmp_path, monkeypatch):
    settings = VIT_CHART | {"modality": "clinical", "device": "cuda", "batch_size": 8, "workers": 2, "compile": True}
    uninterrupted = vitimm_core.train(make_cohort(), out=tmp_path / "uninterrupted", **settings)
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(
            loop, "_seed_step", lambda _seed, step, _device: step == 5 and os.kill(os.getpid(), signal.SIGTERM)
        )
        vitimm_core.train(make_cohort(), out=tmp_path / "resumed", **settings)
    resumed = vitimm_core.train(make_cohort(), out=tmp_path / "resumed", resume=True, **settings)
    assert read_probabilities(resumed) == pytest.approx(read_probabilities(uninterrupted), abs=0.01)
