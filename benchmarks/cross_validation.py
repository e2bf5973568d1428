"""How well one split, and five folds, estimate a small cohort's AUROC: `python -m benchmarks.cross_validation`.

Each cohort is a random sample of PhysioNet 2012. A reference is an AUROC on other stays: the mean of the run's
models', or the whole run's.
"""

import shutil
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import vitimm_core
from benchmarks.common import require_dataset_directory

COHORT_COUNT, COHORT_SIZE, REFERENCE_SIZE = 16, 70, 500
FLAGS_BY_DESIGN = {"one split": {}, "5 folds": {"folds": 5}}


def write_subset(outcomes: pd.DataFrame, directory: Path) -> Path:
    """Copy the records of `outcomes`, which are rows of Outcomes-a.txt, to `directory` in the published layout."""
    (directory / "set-a").mkdir(parents=True)
    for record_id in outcomes["RecordID"]:
        shutil.copy(require_dataset_directory("physionet2012") / "set-a" / f"{record_id}.txt", directory / "set-a")
    outcomes.to_csv(directory / "Outcomes-a.txt", index=False)
    return directory


def measure_design(data: Path, reference_data: Path, labels: pd.Series, **flags: int) -> dict[str, float]:
    """Return the run's own AUROCs, those on `reference_data`, and the CPU seconds of its training."""

    def compute_reference(run: vitimm_core.Run) -> float:
        predictions = vitimm_core.predict(run, reference_data)
        return roc_auc_score(labels[predictions["stay_id"].astype(int)], predictions["probability"])

    with tempfile.TemporaryDirectory() as run_directory, redirect_stdout(StringIO()):
        start_seconds = time.process_time()
        run = vitimm_core.train(data, out=run_directory, modality="clinical", model="trees", **flags)
        seconds, metrics = time.process_time() - start_seconds, run.metrics
        return {
            "estimate": metrics["test"]["auroc"],
            "fold_mean": metrics["spread"]["folds"]["auroc"]["mean"] if flags else np.nan,
            "model_reference": np.mean(
                [compute_reference(run.select_fold(fold)) for fold in range(flags.get("folds", 1))]
            ),
            "run_reference": compute_reference(run),
            "seconds": seconds,
        }


def main() -> None:
    outcomes = pd.read_csv(require_dataset_directory("physionet2012") / "Outcomes-a.txt").sample(frac=1, random_state=0)
    labels, rows = outcomes.set_index("RecordID")["In-hospital_death"], []
    with tempfile.TemporaryDirectory() as directory:
        reference_data = write_subset(outcomes.tail(REFERENCE_SIZE), Path(directory, "reference"))
        for index in range(COHORT_COUNT):
            data = write_subset(outcomes.iloc[index * COHORT_SIZE :].head(COHORT_SIZE), Path(directory, str(index)))
            for design, flags in FLAGS_BY_DESIGN.items():
                rows.append({"design": design} | measure_design(data, reference_data, labels, **flags))
                print(index, rows[-1], flush=True)
    table = pd.DataFrame(rows).eval("absolute_error = abs(estimate - model_reference)")
    print(table.groupby("design").agg(["count", "mean", "std", "min", "max"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
