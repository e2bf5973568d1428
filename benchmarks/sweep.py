"""How often a sweep calls a difference: `python -m benchmarks.sweep [simulated|trained]`. Its data is synthetic.

`simulated` draws the scores of each setting and seed. `trained` fits real models with 24 seeds on one cohort, and deals
those seeds at random to settings, which then differ by training randomness alone.

`python -m benchmarks sweep` times a sweep on real data instead.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

import vitimm_core
from benchmarks.common import (
    MISSING_DATA_MESSAGE,
    VITIMM_COMMAND,
    BenchmarkResult,
    find_dataset_directory,
    link_files,
    measure_command,
)
from vitimm_core.evaluation.delong import compute_paired_delong_test
from vitimm_core.evaluation.sweep import WORSE, rank_settings
from vitimm_core.tasks.base import Task

TASK = Task.model_validate({"kind": "binary", "columns": ["died"]})
SWEEP_COUNT = 1000


def simulate_sweep(
    rng: np.random.Generator,
    noise_stds: Sequence[float],
    patient_count: int = 300,
    seed_count: int = 3,
    seed_spread: float | Sequence[float] = 0.3,
    stays_per_patient: int = 1,
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return the arguments of `rank_settings` after its task, with a setting for each of `noise_stds`.

    A model's logit is the true one plus noise, which a patient's stays share. A seed draws that noise, and multiplies
    its size by a log-normal factor of the spread `seed_spread`: some seeds are better on every patient.
    """
    patients = np.arange(patient_count).repeat(stays_per_patient)
    logits = rng.normal(-1.5, 1.5, patient_count)
    targets = (rng.random(patient_count) < expit(logits))[patients, None].astype(float)
    scores = []
    for noise_std, spread in np.broadcast(noise_stds, seed_spread):
        stds = noise_std * rng.lognormal(0, spread, (seed_count, 1))
        noise = rng.normal(size=(seed_count, patient_count))[:, patients] + rng.normal(
            0, 0.2, (seed_count, len(patients))
        )
        scores.append(expit(logits[patients] + stds * noise)[..., None])
    return targets, patients, scores


def measure_rates(sweeps: Sequence[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]) -> dict[str, float]:
    """Return the percentage of `sweeps` that call a difference, and that of DeLong's test on one seed of each."""
    calls, naive_calls, gaps = [], [], []
    for targets, patients, scores in sweeps:
        results = rank_settings(TASK, targets, patients, scores)
        calls.append(any(result.verdict == WORSE for result in results))
        gaps.append(results[0].seed_values.mean() - results[1].seed_values.mean())
        first, second = (TASK.compute_statistics(targets, items[0]) for items in scores[:2])
        p_value = compute_paired_delong_test(first, second, targets, pd.factorize(patients)[0], np.inf)[1]
        naive_calls.append(p_value is not None and p_value < 0.05)
    return {"AUROC gap": np.mean(gaps), "sweep, %": 100 * np.mean(calls), "one seed, %": 100 * np.mean(naive_calls)}


def measure_simulated_sweeps() -> pd.DataFrame:
    cases = {
        "2 equal, 70 patients": {"noise_stds": [1, 1], "patient_count": 70},
        "2 equal, 300 patients": {"noise_stds": [1, 1]},
        "2 equal, 300 patients, equally good seeds": {"noise_stds": [1, 1], "seed_spread": 0},
        "2 equal, 300 patients of 5 stays": {"noise_stds": [1, 1], "stays_per_patient": 5},
        "2 equal, 5,000 patients": {"noise_stds": [1, 1], "patient_count": 5000},
        "2 equal, 5,000 patients, 2 seeds": {"noise_stds": [1, 1], "patient_count": 5000, "seed_count": 2},
        "6 equal, 1,000 patients": {"noise_stds": [1] * 6, "patient_count": 1000},
        "2 equal, 5,000 patients, one with far less stable seeds": {
            "noise_stds": [1, 0.985],
            "patient_count": 5000,
            "seed_spread": [0, 0.2],
        },
        "one worse, 300 patients": {"noise_stds": [0.5, 2], "seed_spread": 0.1},
        "one worse, 300 patients, 5 seeds": {"noise_stds": [0.5, 2], "seed_spread": 0.1, "seed_count": 5},
        "one slightly worse, 2,000 patients": {"noise_stds": [0.5, 1], "seed_spread": 0.1, "patient_count": 2000},
    }
    rng = np.random.default_rng(0)
    rates = {
        name: measure_rates([simulate_sweep(rng, **case) for _ in range(SWEEP_COUNT)]) for name, case in cases.items()
    }
    return pd.DataFrame(rates).T


def measure_trained_sweeps() -> pd.DataFrame:
    rng, rates = np.random.default_rng(0), {}
    stays = pd.DataFrame({"stay_id": np.arange(400).astype(str), "died": (rng.random(400) < 0.3).astype(int)})
    index = pd.MultiIndex.from_product([stays["stay_id"], ["a", "b", "c", "d"], np.arange(2.0, 48, 6)])
    events = index.to_frame(index=False, name=["stay_id", "variable", "time"])
    has_signal = (events["variable"] == "a") * stays["died"].to_numpy()[events["stay_id"].astype(int)]
    data = {"stays": stays, "events": events.assign(value=rng.normal(10, 1, len(events)) + 0.5 * has_signal)}
    small_network = {"chart": {"panel": [16, 16]}, "members": 1, "teacher": 0, "epochs": 6}
    for model, settings in {"trees": {}, "vitimm": small_network}.items():
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.redirect_stdout(io.StringIO()),
            patch("vitimm_core.api.sweep.rank_settings", wraps=rank_settings) as spy,
        ):
            flags = {"modality": "clinical", "label": "died", "model": model, "folds": 2, "seeds": 12, **settings}
            vitimm_core.sweep(data, vary="seed=0,1", out=directory, **flags)
        _, targets, patients, scores = spy.call_args.args
        for count in (2, 6):
            deals = (np.split(rng.permutation(np.concatenate(scores))[: 3 * count], count) for _ in range(SWEEP_COUNT))
            rates[f"{model}, {count} equal"] = measure_rates([(targets, patients, deal) for deal in deals])
    return pd.DataFrame(rates).T


def measure_sweep_time(stay_count: int = 1000, seed_count: int = 1) -> BenchmarkResult:
    """Time four drawings in five folds of PhysioNet 2012's first `stay_count` stays, from raw files."""
    if not (data := find_dataset_directory("physionet2012")):
        return MISSING_DATA_MESSAGE
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        subset = link_files([data / "Outcomes-a.txt"], directory / "data")
        link_files(sorted(data.glob("set-a/*.txt"))[:stay_count], subset / "set-a")
        command: list[object] = [*VITIMM_COMMAND, "sweep", "--data", subset]
        command += ["--modality", "clinical"]
        command += ["--vary", "chart.style=filled,lines", "--vary", "chart.scale=rank,zscore"]
        command += ["--folds", 5, "--seeds", seed_count, "--out", directory / "sweep"]
        seconds, _ = measure_command(command, VITIMM_CACHE=directory / "cache")
        table = pd.read_csv(directory / "sweep" / "sweep.csv")
    names = "AUROC, " + table["chart.style"] + " " + table["chart.scale"]
    return {"s": seconds, "fits": len(table) * 5 * seed_count} | dict(zip(names, table["auroc"], strict=True))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["simulated", "trained"]:
        table = {"simulated": measure_simulated_sweeps, "trained": measure_trained_sweeps}[name]()
        print(table.round({"AUROC gap": 3, "sweep, %": 1, "one seed, %": 1}).to_string(), flush=True)
