"""The eICU demo: adults who stay at least a day, from their first 24 hours, in five folds by patient."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import require_dataset_directory
from benchmarks.pretrained.experiment import Experiment, Split, create_once, load_table, prepare_dataset
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.storage.csv import write_csv
from vitimm_core.tasks.outcomes import resolve_outcome_label
from vitimm_core.tasks.study import select_study_samples

HOURS, FOLD_COUNT = 24, 5
ALL_LABELS = 1280
"""Stands for all stays outside the test fold, of which death has about this many."""
UNSEEN_OUTCOMES = {
    "long_icu_stay": "More than 3 days in the ICU",
    "long_hospital_stay": "More than 7 days in hospital, from ICU admission",
    "not_home": "Discharge not to home, among survivors",
    "aki": "Acute kidney injury within 48 hours, which depends on variables that pretraining forecasts",
}


def write_labels(path: Path) -> None:
    patients = pd.read_csv(require_dataset_directory("eicu-demo") / "patient.csv.gz", index_col="patientunitstayid")
    days = patients[["unitdischargeoffset", "hospitaldischargeoffset"]] / (24 * 60)
    locations = patients["hospitaldischargelocation"][patients["hospitaldischargestatus"] == "Alive"].dropna()
    labels = {
        "long_icu_stay": days["unitdischargeoffset"] > 3,
        "long_hospital_stay": days["hospitaldischargeoffset"] > 7,
        "not_home": locations != "Home",
    }
    write_csv(pd.DataFrame(labels).astype("Int64").reset_index(names="stay_id"), path)


@cache
def open_dataset(output_directory: Path) -> PreparedDataset:
    labels_path = create_once(output_directory / "data" / "eicu-labels.csv", write_labels)
    return prepare_dataset(output_directory, "eicu-demo", hours=HOURS, labels=labels_path)


def get_task_flags(outcome: str) -> dict[str, Any]:
    return {"hours": HOURS} | ({"outcome": "aki", "within": 48} if outcome == "aki" else {"label": outcome})


def select_stays(dataset: PreparedDataset, outcome: str) -> pd.DataFrame:
    """Return the stays that have a label, in a random order of patients. A patient's fold is that of all outcomes."""
    config = TrainConfig.from_settings(where="age >= 18", **get_task_flags(outcome))
    cohort = select_study_samples(dataset, config)
    patient_ids = dataset.stays["subject_id"]
    shuffled_ids = pd.Index(np.random.default_rng(0).permutation(sorted(set(patient_ids))))
    stays = pd.DataFrame(
        {"stay_id": dataset.stays["stay_id"], "patient_id": patient_ids, "rank": shuffled_ids.get_indexer(patient_ids)}
    ).iloc[cohort.rows]
    labels = cohort.get_columns([resolve_outcome_label(config.task) or outcome]).to_numpy(float, na_value=np.nan)
    stays = stays.assign(label=labels[:, 0]).dropna().sort_values(["rank", "stay_id"])
    return stays.assign(fold=stays["rank"] % FOLD_COUNT).drop(columns="rank")


def build_split(outcome: str, label_count: int, output_directory: Path, fold: int) -> Split:
    """Each fold draws its own `label_count` stays, patient by patient. `train` takes its validation stays from them."""
    dataset = open_dataset(output_directory)
    stays = load_table(output_directory / "data" / f"eicu-{outcome}.parquet", lambda: select_stays(dataset, outcome))
    is_test = stays["fold"] == fold
    patient_ids = np.random.default_rng(fold).permutation(stays["patient_id"][~is_test].unique().tolist())
    train_stays = stays.set_index("patient_id").loc[patient_ids].reset_index()
    if label_count != ALL_LABELS:
        train_stays = train_stays.head(label_count)
    stays = pd.concat([train_stays.assign(split="train"), stays[is_test].assign(split="test")], ignore_index=True)
    return Split(dataset.directory, get_task_flags(outcome), stays.drop(columns="fold"))


@cache
def get_experiment(outcome: str, label_count: int) -> Experiment:
    name = f"eicu-{outcome}-{label_count}"
    return Experiment(name, partial(build_split, outcome, label_count), FOLD_COUNT, label_count)


def read_apache_scores(output_directory: Path) -> pd.DataFrame:
    labels = open_dataset(output_directory).labels
    return labels[["stay_id"]].assign(probability=labels["apache_iva_mortality"]).dropna()
