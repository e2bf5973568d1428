"""Device selection when PyTorch cannot use the GPU, and prediction after mixed-precision training."""

import warnings

import pytest
import torch
from synthetic_data import FAST_SETTINGS, make_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.models.common import device_context
from vitimm_core.storage.csv import read_csv


def simulate_old_driver(monkeypatch):
    def warn_of_driver():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please",
            stacklevel=1,
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", warn_of_driver)
    return "driver on your system is too old"


def simulate_unsupported_card(monkeypatch):
    def fail_to_launch(*_, **__):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    return "no kernel image is available"


@pytest.fixture(params=[simulate_old_driver, simulate_unsupported_card])
def expected_cause(request, monkeypatch):
    monkeypatch.setattr(device_context, "_diagnose_gpu", device_context._diagnose_gpu.__wrapped__)
    return request.param(monkeypatch)


def test_an_unusable_gpu_falls_back_to_the_cpu_and_prints_the_cause(expected_cause, capsys):
    assert device_context.choose_device("auto").type == "cpu"
    message = capsys.readouterr().out
    assert expected_cause in message
    assert "Using the CPU" in message


@pytest.mark.parametrize(("name", "local_rank"), [("cuda", None), ("auto", 0)])
def test_an_unusable_gpu_is_an_error_if_requested_or_under_torchrun(expected_cause, name, local_rank):
    with pytest.raises(UserError, match=f"{expected_cause}.*Install the PyTorch build"):
        device_context.choose_device(name, local_rank)


def test_predict_reproduces_the_scores_that_were_calibrated_after_mixed_precision_training(tmp_path):
    run = vitimm_core.train(make_cohort(), modality="clinical", precision="bf16", out=tmp_path / "run", **FAST_SETTINGS)
    assert run.config.model.preset == "small"
    calibrated = read_csv(run.folder / "predictions.csv")["probability"]
    assert vitimm_core.predict(run, make_cohort())["probability"].tolist() == pytest.approx(
        calibrated.tolist(), abs=1e-6
    )
