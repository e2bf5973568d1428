"""Hourly prediction on PhysioNet 2019, from raw files with an empty cache: `python -m benchmarks.hourly [STAYS]`.

The runs are trained on a few hundred other stays. Larger training sets give more trees, which take longer to run.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import (
    MISSING_DATA_MESSAGE,
    VITIMM_COMMAND,
    BenchmarkResult,
    find_dataset_directory,
    link_files,
    measure_command,
)

_TRAINING_STAY_COUNT = 400


def measure_hourly_prediction(stay_count: int = 10_000) -> BenchmarkResult:
    """Return the seconds and the peak memory of `vitimm predict` on `stay_count` stays, for each model."""
    if not (data := find_dataset_directory("physionet2019")):
        return MISSING_DATA_MESSAGE
    paths, results = sorted(data.glob("training*/*.psv")), {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        training_data = link_files(paths[-_TRAINING_STAY_COUNT:], directory / "old" / "training").parent
        new_data = link_files(paths[:-_TRAINING_STAY_COUNT][:stay_count], directory / "new" / "training").parent
        for model in ("vitimm", "trees"):
            run, output_path = directory / model, directory / f"{model}.csv"
            train_flags = "--data", training_data, "--modality", "clinical", "--model", model, "--out", run
            measure_command([*VITIMM_COMMAND, "train", *train_flags], VITIMM_CACHE=directory / "cache")
            command = [*VITIMM_COMMAND, "predict", run, "--data", new_data, "--out", output_path]
            seconds, gigabytes = measure_command(command, VITIMM_CACHE=directory / f"cache-{model}")
            results |= {f"{model} s": seconds, f"{model} GB": gigabytes, "samples": len(pd.read_csv(output_path))}
    return results


if __name__ == "__main__":
    print(measure_hourly_prediction(*map(int, sys.argv[1:])))
