"""Measure the time to a test AUROC of 0.85 on PhysioNet 2012's first split, against ViTST's published recipe.

ViTiMM's time is that of the whole command, from the raw files and an empty cache.
ViTST would take days on a CPU, so a few of its steps are timed, with random weights, and extrapolated.
Its rendering and validation are excluded.
"""

import json
import tempfile
from pathlib import Path

import timm
import torch
from transformers import RobertaConfig, RobertaModel

from benchmarks.common import (
    MISSING_DATA_MESSAGE,
    BenchmarkResult,
    build_one_epoch_command,
    find_dataset_directory,
    measure_command,
    measure_seconds_per_item,
)

VITST_SAMPLE_COUNT = 4 * 2 * (9590 - 1372)  # four epochs, with deaths resampled to match the survivors
_MICRO_BATCH_SIZE = 4


def measure_time_to_accuracy() -> BenchmarkResult:
    if not (data_directory := find_dataset_directory("physionet2012")):
        return MISSING_DATA_MESSAGE
    with tempfile.TemporaryDirectory() as directory:
        splits = f"{data_directory}/raindrop_splits.csv:split1"
        command = [
            *build_one_epoch_command(data_directory),
            "--device",
            "cpu",
            "--splits",
            splits,
            "--out",
            f"{directory}/run",
        ]
        vitimm_seconds, _ = measure_command(command, VITIMM_CACHE=f"{directory}/cache")
        auroc = json.loads(Path(directory, "run/metrics.json").read_text())["test"]["auroc"]
    if auroc < 0.85:
        return f"ViTiMM's AUROC was only {auroc:.3f}"
    vitst_seconds = measure_vitst_seconds_per_sample() * VITST_SAMPLE_COUNT
    return {
        "ratio": vitst_seconds / vitimm_seconds,
        "ViTiMM s": vitimm_seconds,
        "ViTiMM AUROC": auroc,
        "ViTST hours, extrapolated": vitst_seconds / 3600,
    }


def measure_vitst_seconds_per_sample() -> float:
    """Time the forward and backward passes in fp32, as published. The update, once in 192 samples, is excluded."""
    image_encoder = timm.create_model("swin_base_patch4_window7_224", img_size=384, num_classes=0)
    text_encoder = RobertaModel(RobertaConfig(), add_pooling_layer=False)
    head = torch.nn.Sequential(torch.nn.Linear(1024 + 768, 512), torch.nn.Tanh(), torch.nn.Linear(512, 2))
    pixels, tokens = torch.rand(_MICRO_BATCH_SIZE, 3, 384, 384), torch.randint(5, 1000, (_MICRO_BATCH_SIZE, 64))

    def run_step(_: int) -> None:
        logits = head(torch.cat([image_encoder(pixels), text_encoder(tokens).last_hidden_state[:, 0]], 1))
        torch.nn.functional.cross_entropy(logits, torch.zeros(_MICRO_BATCH_SIZE, dtype=torch.long)).backward()

    return measure_seconds_per_item(run_step, range(2)) / _MICRO_BATCH_SIZE
