"""Our commands beside pandas_script.py, as whole processes, on PhysioNet 2012's first published split.

`python -m benchmarks.script [DATA]` takes another directory in that layout, such as a subset.
"""

import json
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    MISSING_DATA_MESSAGE,
    VITIMM_COMMAND,
    BenchmarkResult,
    find_dataset_directory,
    measure_command,
)

_SCRIPT_PATH = Path(__file__).with_name("pandas_script.py")
_SPLITS_FILE, _SPLIT_COLUMN = "raindrop_splits.csv", "split1"


def measure_trees() -> BenchmarkResult:
    return _get_result("trees")


def measure_train() -> BenchmarkResult:
    return _get_result("train")


def measure_cached_train() -> BenchmarkResult:
    return _get_result("train-cached")


def measure_predict() -> BenchmarkResult:
    return _get_result("predict")


def _get_result(name: str) -> BenchmarkResult:
    data = find_dataset_directory("physionet2012")
    return dict(compare_with_script(data)[name]) if data else MISSING_DATA_MESSAGE


@cache
def compare_with_script(data: Path) -> dict[str, dict[str, float]]:
    """Return each command's measurements. Its ratio is its time over the script's, so lower is better.

    The script's time is the median of three runs: before, between and after ours.
    """
    with tempfile.TemporaryDirectory() as name:
        directory, script_seconds, results = Path(name), [], {}

        def run_script() -> None:
            arguments = data, data / _SPLITS_FILE, _SPLIT_COLUMN, directory / "script.csv"
            script_seconds.append(measure_command([sys.executable, _SCRIPT_PATH, *arguments])[0])

        def run_command(name: str, cache_name: str, *arguments: object) -> None:
            command = [*VITIMM_COMMAND, *arguments, "--data", data, "--out", directory / name]
            seconds, gigabytes = measure_command(command, VITIMM_CACHE=directory / f"cache-{cache_name}")
            results[name] = {"s": seconds, "GB": gigabytes}
            if (metrics_path := directory / name / "metrics.json").exists():
                results[name]["AUROC"] = json.loads(metrics_path.read_text())["test"]["auroc"]

        train_arguments = "train", "--modality", "clinical", "--splits", f"{data / _SPLITS_FILE}:{_SPLIT_COLUMN}"
        run_script()
        run_command("trees", "trees", *train_arguments, "--model", "trees")
        run_command("train", "train", *train_arguments)
        run_script()
        run_command("train-cached", "train", *train_arguments)
        run_command("predict", "predict", "predict", directory / "train")
        run_script()
        script_auroc = _compute_script_auroc(directory / "script.csv", directory / "trees" / "predictions.csv")
    baseline = {"script s": statistics.median(script_seconds), "script AUROC": script_auroc}
    return {name: {"ratio": result["s"] / baseline["script s"]} | result | baseline for name, result in results.items()}


def _compute_script_auroc(script_path: Path, predictions_path: Path) -> float:
    """Return the AUROC of the script's probabilities on the test stays of our run."""
    test = pd.read_csv(predictions_path, index_col="stay_id").query("split == 'test'")
    return roc_auc_score(test["label"], pd.read_csv(script_path, index_col=0)["probability"][test.index])


if __name__ == "__main__":
    data_directory = Path(sys.argv[1]) if sys.argv[1:] else find_dataset_directory("physionet2012")
    results = compare_with_script(data_directory or sys.exit(f"No physionet2012: {MISSING_DATA_MESSAGE}."))
    print(pd.DataFrame(results).T.round(3).to_string())
