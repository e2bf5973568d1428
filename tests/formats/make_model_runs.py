"""Adds a tiny run of each model and task type to a stored format: `python make_model_runs.py VERSION`.

It uses the public API alone, so it runs under the release that wrote that format. The runs are trained on the
format's stored dataset. `stopped` is an interrupted run, and `finished.safetensors` the weights that it must reach.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from torch.optim.optimizer import register_optimizer_step_post_hook

import vitimm_core

TINY_VIT = {"encoder": "test_vit", "pretrained": False, "blocks": 1, "size": 16}
TINY_CNN = {"encoder": "test_efficientnet_gn", "pretrained": False, "size": 32}
COMMON_FLAGS = {"modality": ["clinical", "cxr"], "label": "died", "epochs": 3, "device": "cpu", "image": TINY_VIT}
FUSION_FLAGS = {"chart": {"panel": [8, 8]}, "members": 2, "hidden": 8, "teacher": 0, "precision": "fp32"}


def make_labels(dataset_directory: Path) -> pd.DataFrame:
    labels = pd.read_parquet(dataset_directory / "labels.parquet")[["stay_id", "died"]]
    died, indices = labels["died"].astype(int), np.arange(len(labels))
    return labels.assign(
        days=2.5 + 3 * died + indices / 17, shock=indices % 2, grade=np.array(["a", "b", "c"])[died + indices % 2]
    )


def list_run_flags(format_directory: Path) -> dict[str, dict]:
    text = {"encoder": str(format_directory / "run/members/0/text"), "pretrained": False, "tokens": 48}
    fusion = COMMON_FLAGS | FUSION_FLAGS | {"text": text}
    charts_only = fusion | {"modality": ["clinical"], "labels": make_labels(format_directory / "dataset")}
    return {
        "metra": COMMON_FLAGS | {"model": "metra"},
        "medfuse": COMMON_FLAGS | {"model": "medfuse", "image": TINY_CNN},
        "fine_tuned_text": fusion | {"text": text | {"frozen": False}},
        "timm": fusion | {"chart": TINY_VIT | {"size": 32}},
        "regression": charts_only | {"label": "days"},
        "multilabel": charts_only | {"label": ["died", "shock"]},
        "multiclass": charts_only | {"label": "grade"},
    }


def make_stopped_run_flags(format_directory: Path) -> dict:
    """Use the events alone: the stored stays share two images, and so count as duplicates from format 2 on."""
    stays = make_labels(format_directory / "dataset")[["stay_id", "died"]]
    events = pd.read_parquet(format_directory / "dataset/events")
    events = events[["hours", "variable", "value"]].assign(stay_id=stays["stay_id"].to_numpy()[events["stay"]])
    flags = list_run_flags(format_directory)["timm"]
    return flags | {"data": {"stays": stays, "events": events}, "modality": ["clinical"]}


def main(version: str) -> None:
    format_directory = Path(__file__).resolve().with_name(version)
    os.chdir(shutil.copytree(format_directory, Path(tempfile.mkdtemp(), "work")))  # the runs store relative paths
    data_flags = {
        "data": "dataset",
        "root": dict.fromkeys(json.loads(Path("dataset/dataset.json").read_text())["roots"], "films"),
    }
    for name, flags in list_run_flags(Path()).items():
        vitimm_core.train(out=f"runs/{name}", **data_flags, **flags)
    vitimm_core.train(out="finished", **make_stopped_run_flags(Path()))
    shutil.copyfile("finished/weights.safetensors", format_directory / "finished.safetensors")
    with register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM)), suppress(KeyboardInterrupt):
        vitimm_core.train(out="stopped", **make_stopped_run_flags(Path()))
    for directory in ("runs", "stopped"):
        shutil.copytree(directory, format_directory / directory, ignore=shutil.ignore_patterns("report*", ".lock"))


if __name__ == "__main__":
    main(sys.argv[1])
