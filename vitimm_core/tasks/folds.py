"""Folds and validation splits of patients, stratified by label. They depend on no seed, so that runs can be paired."""

import numpy as np
import pandas as pd

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.splits import hash_ids

_VAL_FRACTION = 0.1
_MIN_VAL_PATIENT_COUNT = 2
_FIRST_VAL_INDEX = 2  # so that a class of one or two patients is left whole for training


def sort_patients_by_label(task: Task, targets: np.ndarray, patient_groups: np.ndarray, rows: np.ndarray) -> pd.Index:
    """Return the distinct `patient_groups`, ordered so that every k-th one is a stratified sample.

    The arrays have an item for each sample, and `rows` identifies its stay. The sort keys are each output's minority
    class, the rarest first, or else its mean value; then the patient's stay count; then the hash of its id.
    """
    if class_masks := task.build_class_masks(targets):
        labels = pd.DataFrame(class_masks["positive"]).groupby(patient_groups).any()
        labels ^= labels.mean() > 0.5
        labels = labels[labels.sum().sort_values(kind="stable").index]
    else:
        labels = pd.DataFrame(targets).groupby(patient_groups).mean()
    stay_counts = pd.Series(rows).groupby(patient_groups).nunique().to_numpy()
    keys = [hash_ids(labels.index.to_series(), "cross-validation"), stay_counts, *-labels.to_numpy(float).T[::-1]]
    return labels.index[np.lexsort(keys)]


def assign_stratified_folds(sorted_patients: pd.Index, fold_count: int) -> pd.Series:
    """Return the fold of each patient, indexed by `sorted_patients`, which is from `sort_patients_by_label`."""
    return pd.Series(np.arange(len(sorted_patients)) % fold_count, sorted_patients)


def select_validation_patients(sorted_patients: pd.Index) -> pd.Index:
    """Return a stratified tenth of `sorted_patients`, which is from `sort_patients_by_label`."""
    patient_count = len(sorted_patients)
    val_count = min(max(round(_VAL_FRACTION * patient_count), _MIN_VAL_PATIENT_COUNT), patient_count // 2)
    if not val_count:
        return sorted_patients[:0]
    first_index = min(_FIRST_VAL_INDEX, patient_count // val_count - 1)
    return sorted_patients[first_index + np.arange(val_count) * patient_count // val_count]
