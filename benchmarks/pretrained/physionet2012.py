"""PhysioNet 2012: Raindrop's five splits, and splits of the stays that are in none of its test sets.

The pretraining stays, of `icu-charts-base`, are those that are training stays in all five splits. The held-out stays
are the others that are in no test set: about 3,100. `icu-charts` was also pretrained on four fifths of those.
"""

import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import require_dataset_directory
from benchmarks.pretrained.experiment import Experiment, Split, create_once, prepare_dataset
from vitimm_core.storage.files import write_directory_atomically

DUPLICATE_STAY_ID = "157361"  # has the vital signs of stay 134684, and is in no test set
TIMED_STAY_COUNT = 375  # the default split leaves 300 for training and validation


@cache
def read_published_splits() -> pd.DataFrame:
    path = require_dataset_directory("physionet2012") / "raindrop_splits.csv"
    return pd.read_csv(path, dtype=str).set_index("RecordID").drop(DUPLICATE_STAY_ID)


def list_development_ids() -> tuple[list[str], list[str]]:
    """Return the ids of the pretraining stays and, in a fixed random order, those of the held-out stays."""
    splits = read_published_splits()
    is_pretraining = (splits == "train").all(axis=1)
    held_out_ids = splits.index[~is_pretraining & (splits != "test").all(axis=1)].tolist()
    return splits.index[is_pretraining].tolist(), np.random.default_rng(0).permutation(held_out_ids).tolist()


def build_split(output_directory: Path, hours: int = 48, **ids_by_split: list[str]) -> Split:
    dataset = prepare_dataset(output_directory, "physionet2012")
    rows = [(stay_id, stay_id, split) for split, stay_ids in ids_by_split.items() for stay_id in stay_ids]
    stays = pd.DataFrame(rows, columns=["stay_id", "patient_id", "split"])
    labels = dataset.labels.set_index("stay_id")["mortality"]
    return Split(dataset.directory, {"hours": hours}, stays.assign(label=stays["stay_id"].map(labels)))


def build_published_split(output_directory: Path, fold: int) -> Split:
    splits = read_published_splits()[f"split{fold + 1}"]
    return build_split(output_directory, **{split: list(group.index) for split, group in splits.groupby(splits)})


def split_development_ids(train_count: int, fold: int) -> dict[str, list[str]]:
    """Half of the held-out stays are the test split. The other half has `train_count / 9` validation stays.

    The training stays are the rest of that half, and then pretraining stays.
    """
    pretraining_ids, held_out_ids = list_development_ids()
    test_ids, other_ids, val_count = held_out_ids[fold::2], held_out_ids[1 - fold :: 2], train_count // 9
    train_ids = other_ids[val_count:] + np.random.default_rng(fold).permutation(pretraining_ids).tolist()
    return {"train": train_ids[:train_count], "val": other_ids[:val_count], "test": test_ids}


def build_development_split(train_count: int, output_directory: Path, fold: int) -> Split:
    return build_split(output_directory, **split_development_ids(train_count, fold))


def build_pretraining_split(hours: int, output_directory: Path, _: int) -> Split:
    """The training split is as large as that of `icu-charts`."""
    pretraining_ids, held_out_ids = list_development_ids()
    val_ids, test_ids = held_out_ids[::10], held_out_ids[5::10]
    train_ids = pretraining_ids + sorted(set(held_out_ids) - {*val_ids, *test_ids})
    return build_split(output_directory, hours, train=train_ids, val=val_ids, test=test_ids)


def copy_timed_stays(path: Path) -> None:
    source_directory, stay_ids = require_dataset_directory("physionet2012"), list_development_ids()[1]
    stay_ids = stay_ids[:TIMED_STAY_COUNT]
    with write_directory_atomically(path) as directory:
        (directory / "set-a").mkdir()
        for record in source_directory.glob("set-*/*.txt"):
            if record.stem in stay_ids:
                shutil.copyfile(record, directory / "set-a" / record.name)
        outcomes = pd.concat(pd.read_csv(file, dtype=str) for file in source_directory.glob("Outcomes-*.txt"))
        outcomes[outcomes["RecordID"].isin(stay_ids)].to_csv(directory / "Outcomes-a.txt", index=False)


def build_timed_split(output_directory: Path, _: int) -> Split:
    return Split(create_once(output_directory / "data" / "physionet2012-timed", copy_timed_stays))


PUBLISHED = Experiment("physionet2012", build_published_split, 5)
TIMED = Experiment("physionet2012-timed", build_timed_split)
SMALL_COHORTS = {
    count: Experiment(f"physionet2012-{count}", partial(build_development_split, count), 2, count)
    for count in (300, 1000, 3000)
}
