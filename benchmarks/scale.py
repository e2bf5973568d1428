"""Measure the time and memory of one epoch of `vitimm train`, from raw tables to the report, at 6,000 and 60,000 stays.

The stays are synthetic, at PhysioNet 2012's size: 36 variables and 440 values each.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import BenchmarkResult, build_one_epoch_command, measure_command

VALUES_PER_STAY = 440


def write_cohort(output_directory: Path, stay_count: int) -> Path:
    rng = np.random.default_rng(0)
    risk = rng.normal(size=stay_count)
    stay_ids = np.arange(stay_count).astype(str)
    stays = {
        "stay_id": stay_ids,
        "age": rng.integers(18, 91, stay_count),
        "sex": rng.choice(["F", "M"], stay_count),
        "mortality": (risk + rng.logistic(size=stay_count) > 2.2).astype(int),
    }
    stay_indices = np.repeat(np.arange(stay_count), VALUES_PER_STAY)
    variable_indices = rng.geometric(0.1, len(stay_indices)) % 36
    events = {
        "stay_id": pd.Categorical.from_codes(stay_indices, stay_ids),
        "time": rng.uniform(0, 48, len(stay_indices)).round(2),
        "variable": pd.Categorical.from_codes(variable_indices, [f"Variable {index}" for index in range(36)]),
        "value": (rng.normal(size=len(stay_indices)) + 0.3 * risk[stay_indices] * (variable_indices < 4)).round(2),
    }
    output_directory.mkdir()
    pd.DataFrame(stays).to_parquet(output_directory / "stays.parquet")
    pd.DataFrame(events).to_parquet(output_directory / "events.parquet")
    return output_directory


def measure_scaling() -> BenchmarkResult:
    """The ratio is ten times the small cohort's time over the large one's: 1 or more is linear or better."""
    result: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory:
        for stay_count in (6_000, 60_000):
            data_directory = write_cohort(Path(directory, str(stay_count)), stay_count)
            command = [*build_one_epoch_command(data_directory), "--out", f"{directory}/run{stay_count}"]
            seconds, gigabytes = measure_command(command, VITIMM_CACHE=f"{directory}/cache")
            result |= {f"{stay_count} s": seconds, f"{stay_count} GB": gigabytes}
    return result | {"ratio": 10 * result["6000 s"] / result["60000 s"]}
