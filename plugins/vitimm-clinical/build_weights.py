"""Builds the weights that this package ships: run `base`, `charts` and `mortality`. Each starts from the one before."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from vitimm_clinical import weights

import vitimm_core
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.stay_hashes import STAY_HASHES_FILE, compute_pretraining_mask, compute_shared_mask
from vitimm_core.data.writer import write_block
from vitimm_core.runs.export.portable_run import write_portable_run
from vitimm_core.sources.preparation import DataSpec, open_data
from vitimm_core.storage.files import hash_values
from vitimm_core.storage.parquet import read_parquet
from vitimm_core.storage.pretraining import PRETRAINING_FILE
from vitimm_core.training.labelled_cohort import LabelledCohort

BASE_SETTINGS: dict[str, Any] = {"modality": "clinical", "chart": {"pretrained": False}, "epochs": 40}
CHARTS_SETTINGS: dict[str, Any] = {"init": weights.ICU_CHARTS_BASE, "epochs": 28, "learning_rate": 1.5e-3}
MORTALITY_SETTINGS: dict[str, Any] = {
    "modality": "clinical",
    "hours": 6,
    "every": 6,
    "lookback": 48,
    "epochs": 6,
    "members": 2,  # with `hidden`, this keeps all shipped files under 10 MB
    "hidden": 64,
    "ignore": ["height", "weight", "icu_type"],  # other hospitals' data reliably has only age and sex
}
# Of the survivors. It was chosen so that `--without RespRate` leaves the mean risk of PhysioNet 2012's stays unchanged.
_HIDDEN_RESPIRATORY_RATE_FRACTION = 0.38
_HOSPITAL_A = "training_setA"
_VALIDATION_STRIDE = 5  # `icu-charts` validates on one in so many of the stays that `icu-charts-base` validates on


def read_published_splits(dataset: PreparedDataset, splits_file: Path) -> np.ndarray:
    """Return, for each stay of PhysioNet 2012: train if all published splits say so, test if any does, else val."""
    published = pd.read_csv(splits_file, dtype=str, index_col=0).reindex(dataset.stays["stay_id"]).fillna("test")
    return np.select([(published == "train").all(axis=1), (published == "test").any(axis=1)], ["train", "test"], "val")


def read_extended_splits(dataset: PreparedDataset, splits_file: Path) -> np.ndarray:
    """Like `read_published_splits`, with most validation stays as training stays."""
    splits = read_published_splits(dataset, splits_file)
    validation_rows = np.flatnonzero(splits == "val")
    splits[np.setdiff1d(validation_rows, validation_rows[::_VALIDATION_STRIDE])] = "train"
    return splits


def write_splits(dataset: PreparedDataset, splits: np.ndarray, path: Path) -> Path:
    """Write the stays whose item of `splits` is not "" to the CSV file `path`, and return that."""
    table = pd.DataFrame({"stay_id": dataset.stays["stay_id"], "split": splits})[splits != ""]
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    print(f"{path}: {table['split'].value_counts().to_dict()}")
    return path


def write_pretraining_splits(
    physionet2012: PreparedDataset,
    physionet2019: PreparedDataset,
    physionet2012_splits: np.ndarray,
    external_datasets: Sequence[PreparedDataset],
    excludes_hospital_a: bool,
    directory: Path,
) -> list[Path]:
    """Write the training and validation stays of each challenge to `directory`, and return the two files.

    The open data sets share stays. So a training stay is dropped if it may also be a validation or test stay of either
    challenge, or any stay of `external_datasets`.
    """
    config = TrainConfig.from_settings(hours=1, lookback=48)
    default_splits = LabelledCohort.from_dataset(physionet2019, config, [], None, []).stay_splits
    parts = [(physionet2012, physionet2012_splits), (physionet2019, default_splits)]
    held_out = [(dataset, np.flatnonzero(splits != "train")) for dataset, splits in parts]
    held_out += [(dataset, np.arange(len(dataset.stays))) for dataset in external_datasets]
    paths = []
    for dataset, splits in parts:
        train_rows, is_dropped = np.flatnonzero(splits == "train"), splits == "test"
        is_dropped[train_rows] = compute_shared_mask(dataset, train_rows, held_out)
        if excludes_hospital_a and dataset is physionet2019:
            is_dropped |= (dataset.get_column("hospital") == _HOSPITAL_A).to_numpy()
        paths.append(
            write_splits(dataset, np.where(is_dropped, "", splits), directory / f"{dataset.manifest.source}.csv")
        )
    return paths


def build_base(arguments: argparse.Namespace) -> None:
    """Pretrain `icu-charts-base` on PhysioNet 2019, and on the stays of 2012 that no published split holds out."""
    pretrain_charts(arguments, read_published_splits, BASE_SETTINGS)


def build_charts(arguments: argparse.Namespace) -> None:
    """Pretrain `icu-charts`: continue `icu-charts-base`, with most of the published splits' validation stays too."""
    pretrain_charts(arguments, read_extended_splits, CHARTS_SETTINGS)


def pretrain_charts(
    arguments: argparse.Namespace, read_splits: Callable[[PreparedDataset, Path], np.ndarray], settings: dict[str, Any]
) -> None:
    data_directories = [arguments.physionet2012, arguments.physionet2019]
    first, second, *external_datasets = (open_data(DataSpec(path)) for path in data_directories + arguments.external)
    paths = write_pretraining_splits(
        first,
        second,
        read_splits(first, arguments.splits),
        external_datasets,
        arguments.without_hospital_a,
        arguments.work,
    )
    if arguments.splits_only:
        return
    flags = settings | {"splits": paths, "set": arguments.set, "resume": True}
    directory = vitimm_core.pretrain(data_directories, out=arguments.work / "pretraining", **flags)
    replace_files(
        [directory / name for name in (PRETRAINING_FILE, "weights.safetensors", STAY_HASHES_FILE)], arguments.out
    )


def balance_respiratory_rate(dataset: PreparedDataset, stay_mask: np.ndarray, directory: Path) -> Path:
    """Copy `dataset` to `directory`, without the respiratory rate of some survivors among the stays of `stay_mask`.

    PhysioNet 2012 has the rate for 28% of its stays, which die less often, but other hospitals chart it for all.
    After this, having a rate says little about death, and the odds ratios between its values remain.
    """
    is_drawn = np.random.default_rng(0).random(len(stay_mask)) < _HIDDEN_RESPIRATORY_RATE_FRACTION
    is_hidden = stay_mask & is_drawn & (dataset.get_column("mortality") == 0).to_numpy(bool)
    shutil.copytree(dataset.directory, directory, dirs_exist_ok=True)
    event_count = 0
    for path in dataset.list_block_paths():
        events = read_parquet(path)
        is_rate = (events["variable"].to_pandas() == "RespRate").to_numpy()
        events = events.filter(~(is_rate & is_hidden[events["stay"].to_numpy()]))
        write_block(events, directory / path.relative_to(dataset.directory))
        event_count += len(events)
    content_id = hash_values(dataset.manifest.id, is_hidden.tolist())
    dataset.replace_manifest(id=content_id, event_count=event_count).manifest.save(directory)
    return directory


def build_mortality(arguments: argparse.Namespace) -> None:
    """Fine-tune `icu-charts` on its own stays of PhysioNet 2012, and validate on stays that it has not seen."""
    dataset = open_data(DataSpec(arguments.physionet2012))
    splits = read_extended_splits(dataset, arguments.splits)
    is_pretrained = compute_pretraining_mask(weights.ICU_CHARTS, dataset, np.arange(len(splits)))
    splits[(splits == "train") != is_pretrained] = ""
    splits_file = write_splits(dataset, splits, arguments.work / "mortality.csv")
    flags = MORTALITY_SETTINGS | {"splits": splits_file, "set": arguments.set}
    is_seen = np.isin(splits, ["train", "val"])
    data_directory = balance_respiratory_rate(dataset, is_seen, arguments.work / "data")
    run = vitimm_core.train(data_directory, out=arguments.work / "run", **flags)
    with tempfile.TemporaryDirectory() as name:
        directory = vitimm_core.export(run, format="run", out=Path(name, "shared"))
        write_portable_run(directory, [(dataset, np.flatnonzero(is_seen))])
        replace_files(list(directory.iterdir()), arguments.out)


def replace_files(paths: Sequence[Path], directory: Path) -> None:
    """Replace the weights in `directory` with copies of `paths`. The model card stays."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.suffix in (".json", ".safetensors", ".npy"):
            path.unlink()
    for path in paths:
        shutil.copyfile(path, directory / path.name)
    print(f"Wrote {directory}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    base, charts, mortality = (commands.add_parser(name) for name in ("base", "charts", "mortality"))
    for command, build, directory in (
        (base, build_base, weights.ICU_CHARTS_BASE),
        (charts, build_charts, weights.ICU_CHARTS),
        (mortality, build_mortality, weights.ICU_MORTALITY),
    ):
        command.description = build.__doc__
        command.set_defaults(build=build)
        command.add_argument("--physionet2012", type=Path, required=True, help="The raw or prepared data.")
        command.add_argument("--splits", type=Path, required=True, help="A CSV file: RecordID and its five splits.")
        command.add_argument("--work", type=Path, required=True, help="The directory for splits and checkpoints.")
        command.add_argument("--out", type=Path, default=directory, help="By default, the directory in this package.")
        command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a setting.")
    for command in (base, charts):
        command.add_argument("--physionet2019", type=Path, required=True, help="The raw or prepared data.")
        command.add_argument("--external", type=Path, nargs="+", required=True, help="Data whose stays are kept out.")
        command.add_argument("--without-hospital-a", action="store_true", help="Keep out PhysioNet 2019's hospital A.")
        command.add_argument("--splits-only", action="store_true", help="Write the splits to --work, and stop.")
    arguments = parser.parse_args()
    arguments.build(arguments)


if __name__ == "__main__":
    main()
