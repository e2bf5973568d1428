"""Synthetic predictions from a known model, for the tests of statistics and pages."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from vitimm_core.evaluation.comparison import RunPredictions
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.tasks import Task
from vitimm_core.tasks.calibration import Calibration

TASK_KINDS = ["binary", "multilabel", "multiclass", "regression"]
_FRAME_NAMES = ("stays", "facts", "modality_presence", "subgroup_columns")


def make_task(kind, output_count=3):
    """`output_count` applies to the multi-label and multi-class tasks. The others have one output."""
    names = [f"Condition of kind {number}" for number in range(output_count)]
    columns = {"binary": ["death"], "multilabel": names, "multiclass": ["destination"], "regression": ["days"]}[kind]
    return Task.model_validate({"kind": kind, "columns": columns, "classes": names if kind == "multiclass" else []})


def sample_logits_and_targets(task, stay_count, seed=0):
    """Return perfectly calibrated logits, and targets that are sampled from them."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-2, 1.6, (stay_count, len(task.outputs)))
    if task.kind == "regression":
        return logits + 9, logits + 9 + rng.normal(size=logits.shape)
    if task.kind == "multiclass":
        return logits, np.eye(len(task.outputs))[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    return logits, (rng.random(logits.shape) < expit(logits)).astype(float)


def make_result(kind="binary", stay_count=600, output_count=3, split_fractions=(0.72, 0.08, 0.2), seed=0):
    """Return an `EvaluationResult` in which every seventh patient has two stays."""
    task, rng = make_task(kind, output_count), np.random.default_rng(seed + 1)
    logits, targets = sample_logits_and_targets(task, stay_count, seed)
    patients = np.arange(stay_count) * 7 // 8
    split_ends = np.cumsum(split_fractions) * (patients[-1] + 1)
    splits = np.array(["train", "val", "test"])[np.searchsorted(split_ends, patients, "right")]
    calibration = Calibration.fit(task, logits[splits == "val"], targets[splits == "val"])

    def compute_noisy_scores(noise_std, mask):
        scores = calibration.compute_scores(logits + rng.normal(0, noise_std, logits.shape))
        return np.where(mask[:, None], scores, np.nan)

    stays = {
        "stay_id": [f"stay-{number}" for number in range(stay_count)],
        "subject_id": [f"person-{number}" for number in patients],
        "split": splits,
    }
    facts = {
        "age": rng.normal(64, 16, stay_count).clip(18, 91).round(),
        "sex": rng.choice(["female", "male", ""], stay_count, p=[0.45, 0.549, 0.001]),
        "ethnicity": rng.choice(["white", "black", "hispanic", "asian"], stay_count, p=[0.7, 0.17, 0.1, 0.03]),
    }
    noise_stds = {"clinical": 2, "ecg": 1, "text": 0}
    return EvaluationResult(
        name=f"simulated-{kind}",
        model_description="A simulated model.",
        source="simulated stays",
        task=task,
        calibration=calibration,
        stays=pd.DataFrame(stays),
        facts=pd.DataFrame(facts),
        modality_presence=pd.DataFrame({"clinical": True, "ecg": rng.random(stay_count) < 0.6}),
        subgroup_columns=pd.DataFrame({"opioids": rng.random(stay_count) < 0.4}),
        targets=targets,
        scores=compute_noisy_scores(0, splits != "train"),
        ablation_scores={name: compute_noisy_scores(std, splits == "test") for name, std in noise_stds.items()},
        cohort_flow=[("Stays in the data", stay_count + 86), ("shorter than 48 hours", 83), ("under 18", 3)],
        dropped={"implausible values": 212, "unreadable records": 2},
        cutoff_rule=["An event is visible once it has happened and is known, up to hour 48."],
        cutoff_counts={"events let through": 90_000, "events known only later": 310},
        latest_hours={"clinical": 48.0, "ecg": 47.23},
        notices=["This data is synthetic. Its figures say nothing about patients."],
        settings={"preset": "small", "modalities": ["clinical", "ecg"], "data": "/home/someone/icu"},
        versions={"vitimm-core": "0.1.0"},
        history=[{"step": 50 * n, "train_loss": 0.3 + 0.4 / n, "val_loss": 0.36 + 0.2 / n} for n in range(1, 7)],
    )


def make_hourly_result(kind="binary", stay_count=300, split_fractions=(0.5, 0.1, 0.4), mean_hours=20):
    """Return `make_result` with a sample for each hour. A binary label turns 1 in the last 10 hours of some stays."""
    result, rng = make_result(kind, stay_count, split_fractions=split_fractions), np.random.default_rng(2)
    counts = 2 + rng.geometric(1 / (mean_hours - 2), stay_count)
    rows = np.repeat(np.arange(stay_count), counts)
    hours = np.concatenate([np.arange(1.0, count + 1) for count in counts])
    frames = {name: getattr(result, name).iloc[rows].reset_index(drop=True) for name in _FRAME_NAMES}
    frames["stays"]["hours"] = hours
    logits, targets = sample_logits_and_targets(result.task, len(rows))
    if kind == "binary":
        targets = result.targets[rows] * (hours > counts[rows] - 10)[:, None]
        logits = 2 * targets - 4 + rng.normal(size=(stay_count, 1))[rows] + rng.normal(0, 0.5, targets.shape)
    is_val, is_test = ((frames["stays"]["split"] == split).to_numpy() for split in ("val", "test"))
    calibration = Calibration.fit(result.task, logits[is_val], targets[is_val])
    masked_scores = calibration.compute_scores(logits + rng.normal(0, 2, logits.shape))
    return replace(
        result,
        **frames,
        calibration=calibration,
        targets=targets,
        scores=calibration.compute_scores(logits),
        ablation_scores={"clinical": np.where(is_test[:, None], masked_scores, np.nan)},
        sample_flow=[("Samples at the cut-offs", len(rows) + 49, 99), ("label unknown", 40, 20), ("under 18", 9, 1)],
        cutoff_rule=["The cut-offs are hour 1 and every 1 hours to the end of the stay, inclusive."],
        latest_hours={"clinical": 0.0, "ecg": -0.77},
    )


def make_run_predictions(name, kind="binary", noise_std=0.0, stay_count=400, model="vitimm"):
    """Runs of one `kind` and `stay_count` share their targets. The noise in the logits is seeded by `name`."""
    task = make_task(kind)
    logits, targets = sample_logits_and_targets(task, stay_count)
    logits = logits + np.random.default_rng(list(name.encode())).normal(0, noise_std, logits.shape)
    calibration = Calibration.fit(task, logits, targets)
    patient_ids = np.arange(stay_count).astype(str)
    stays = pd.DataFrame({"stay_id": [f"stay-{number}" for number in patient_ids], "subject_id": patient_ids})
    scores = calibration.compute_scores(logits)
    return RunPredictions(
        name=name,
        model=model,
        modalities=["clinical"],
        task=task,
        calibration=calibration,
        stays=stays,
        targets=targets,
        scores=scores,
    )
