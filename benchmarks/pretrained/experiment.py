"""An experiment is a task with its folds. A fit is one model on one fold, and its test predictions are stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

import vitimm_core
from benchmarks.common import require_dataset_directory
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.storage.files import hold_lock, write_file_atomically


@dataclass(frozen=True)
class Split:
    data_directory: Path
    flags: dict[str, Any] = field(default_factory=dict)
    """The keywords of `vitimm_core.train` that define the task."""
    stays: pd.DataFrame | None = None
    """`stay_id`, `patient_id`, `label` and `split`. If None, `data_directory` is raw data with the default split."""


@dataclass(frozen=True)
class Experiment:
    name: str
    build_split: Callable[[Path, int], Split]
    """Takes the output directory and the fold."""
    fold_count: int = 1
    label_count: int | None = None
    """The number of labelled stays, if `--labels` selects by it."""


@dataclass(frozen=True)
class Fit:
    output_directory: Path
    experiment: Experiment
    fold: int
    model: str

    def __str__(self) -> str:
        return f"{self.experiment.name}/{self.model}-{self.fold}"

    @property
    def predictions_path(self) -> Path:
        """`stay_id`, `patient_id`, `label` and `probability`; for sepsis, also `hours` and `is_alarm`."""
        return self.output_directory / "predictions" / f"{self}.parquet"

    @property
    def run_directory(self) -> Path:
        return self.output_directory / "runs" / str(self)

    def build_split(self) -> Split:
        return self.experiment.build_split(self.output_directory, self.fold)


def create_once(path: Path, create: Callable[[Path], object], blocking: bool = True) -> Path:
    """Call `create(path)`, which must be atomic, unless `path` exists. Return `path`.

    If another process is creating it, wait; unless `blocking`, raise `filelock.Timeout`.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(path.with_name(f"{path.name}.creating"), blocking):
            if not path.exists():
                create(path)
    return path


def load_table(path: Path, compute_table: Callable[[], pd.DataFrame], blocking: bool = True) -> pd.DataFrame:
    """Return the table in the Parquet file `path`, which is first computed if it is missing."""

    def write_table(path: Path) -> None:
        with write_file_atomically(path) as temporary_path:
            compute_table().to_parquet(temporary_path)

    return pd.read_parquet(create_once(path, write_table, blocking))


def prepare_dataset(output_directory: Path, name: str, **flags: Any) -> PreparedDataset:
    """Return the open data set `name`, which is prepared on first use."""
    directory = create_once(
        output_directory / "data" / name,
        lambda path: vitimm_core.prepare(require_dataset_directory(name), out=path, **flags),
    )
    return PreparedDataset.open(directory)
