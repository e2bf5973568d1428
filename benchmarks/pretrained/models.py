"""Each model's predictions for the test split of a fit."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pandas as pd

import vitimm_core
from benchmarks.common import measure_command
from benchmarks.pretrained import eicu, physionet2012
from benchmarks.pretrained.experiment import Experiment, Fit, Split, create_once, load_table
from vitimm_core import Run
from vitimm_core.storage.csv import write_csv
from vitimm_core.storage.files import hold_lock
from vitimm_core.storage.schemas.run import RUN_MANIFEST_FILE

_PLUGIN_DIRECTORY = Path(__file__).parents[1] / "plugins"
_HALF_PLUGINS = [f"{name}={_PLUGIN_DIRECTORY / 'half.py'}" for name in ("first", "second")]

TRAIN_FLAGS: dict[str, dict[str, Any]] = {
    "pretrained": {},
    "scratch": {"set": "chart.pretrained=false"},
    "init": {},
    "trees": {"model": "trees"},
    "noise": {"modality": ["clinical", f"noise={_PLUGIN_DIRECTORY / 'noise.py'}"]},
    "half": {"modality": _HALF_PLUGINS[0]},
    "halves": {"modality": _HALF_PLUGINS, "second": {"half": 1}},
}
MODELS = [
    *("apache", "lightgbm", "carried-trees", "icu-mortality", "pretrained", "scratch", "init"),
    *("trees", "ensemble", "noise", "half", "halves", "masked"),
]
"""In the order in which they run."""


def predict_test_split(fit: Fit, init_directory: Path | None) -> pd.DataFrame:
    """Return the table of `fit.predictions_path`. `init_directory` has the weights of the model `init`."""
    split = fit.build_split()
    if fit.model == "lightgbm":
        from benchmarks.pretrained.lightgbm_baseline import predict_hours, predict_stays

        return predict_hours(split.data_directory) if split.stays is None else predict_stays(split)
    if split.stays is None:
        return measure_train_command(fit, split)
    if fit.model == "apache":
        return split.stays.query("split == 'test'").merge(eicu.read_apache_scores(fit.output_directory))
    if fit.model in ("carried-trees", "icu-mortality"):
        path = fit.output_directory / "predictions" / f"eicu-{fit.model}.parquet"
        scores = load_table(path, lambda: score_without_labels(fit, split))
    elif fit.model == "masked":
        scores = vitimm_core.predict(train_run(replace(fit, model="halves")), split.data_directory, without="second")
    else:
        run = build_ensemble(fit) if fit.model == "ensemble" else train_run(fit, init_directory)
        scores = read_test_predictions(run)
    predictions = split.stays.query("split == 'test'").merge(scores[["stay_id", "probability"]], how="left")
    if missing_count := predictions["probability"].isna().sum():
        raise ValueError(f"{fit} has no prediction for {missing_count} of {len(predictions)} test stays.")
    return predictions


def score_without_labels(fit: Fit, split: Split) -> pd.DataFrame:
    """Return the risk of death of every stay, from a model that was trained on other hospitals."""
    run: Run | str = fit.model
    if fit.model == "carried-trees":
        experiment = Experiment("physionet2012-pretraining", partial(physionet2012.build_pretraining_split, eicu.HOURS))
        run = train_run(Fit(fit.output_directory, experiment, 0, "trees"))
    return vitimm_core.predict(run, split.data_directory, hours=eicu.HOURS)


@contextmanager
def disable_reports() -> Iterator[None]:
    """Skip `report.html`, which changes no prediction and takes as long as a small fit."""
    with patch("vitimm_core.api.ensemble.write_report"), patch("vitimm_core.report.write_report"):
        yield


def train_run(fit: Fit, init_directory: Path | None = None) -> Run:
    """Return the run of `fit`, which is trained or resumed unless it has finished."""
    flags = (
        {"modality": "clinical"} | TRAIN_FLAGS[fit.model] | ({"init": init_directory} if fit.model == "init" else {})
    )
    split = fit.build_split()
    splits_path = create_once(
        fit.run_directory.with_name(f"splits-{fit.fold}.csv"),
        lambda path: write_csv(split.stays[["stay_id", "split"]], path),
    )
    # Starting worker processes would cost more CPU time than a small fit's loading.
    run_flags = {"splits": splits_path, "out": fit.run_directory, "resume": True, "workers": 0}
    with hold_lock(fit.run_directory.with_suffix(".training")), disable_reports():
        if not (fit.run_directory / RUN_MANIFEST_FILE).exists():
            vitimm_core.train(split.data_directory, **run_flags, **split.flags, **flags)
    modalities = [flags["modality"]] if isinstance(flags["modality"], str) else flags["modality"]
    return check_initial_weights(Run(fit.run_directory, [name for name in modalities if "=" in name]), fit)


def check_initial_weights(run: Run, fit: Fit) -> Run:
    """Return `run`. `train` falls back to random weights if test stays were pretrained on, which would mislabel it."""
    if fit.model in ("pretrained", "init", "scratch"):
        is_pretrained = any(fitted.pretrained_concepts for fitted in run.reference_model.spec.modalities)
        if is_pretrained == (fit.model == "scratch"):
            raise ValueError(f"{run.folder} started from {'pretrained' if is_pretrained else 'random'} weights.")
    return run


def build_ensemble(fit: Fit) -> Run:
    members = [train_run(replace(fit, model=model)) for model in ("pretrained", "trees")]
    with disable_reports():
        return Run(create_once(fit.run_directory, lambda path: vitimm_core.ensemble(members, out=path)))


def read_test_predictions(run: Run) -> pd.DataFrame:
    return pd.read_csv(run.folder / "predictions.csv", dtype={"stay_id": str}).query("split == 'test'")


def measure_train_command(fit: Fit, split: Split) -> pd.DataFrame:
    """Run `vitimm train` from raw files and an empty cache to the report. `attrs` has its time and its peak memory."""
    shutil.rmtree(fit.run_directory, ignore_errors=True)  # the time of a resumed run would be too short
    flags = {"data": split.data_directory, "modality": "clinical", "out": fit.run_directory} | TRAIN_FLAGS[fit.model]
    command = [sys.executable, "-m", "vitimm_core", "train", *(f"--{name}={value}" for name, value in flags.items())]
    with TemporaryDirectory() as cache_directory:
        start_seconds = get_cpu_seconds()
        seconds, gigabytes = measure_command(command, VITIMM_CACHE=cache_directory)
        cpu_seconds = get_cpu_seconds() - start_seconds
    run = check_initial_weights(Run(fit.run_directory), fit)
    predictions = read_test_predictions(run).drop(columns="notice", errors="ignore")
    predictions["patient_id"] = predictions["stay_id"]
    if threshold := run.metrics["test"].get("utility_threshold"):
        predictions["is_alarm"] = predictions["probability"] >= threshold
    predictions.attrs = {"seconds": seconds, "cpu_seconds": cpu_seconds, "gigabytes": gigabytes}
    return predictions


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])
