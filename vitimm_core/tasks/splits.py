"""Splits by patient. A split depends on the patient's id alone, so that runs can be paired."""

import hashlib

import numpy as np
import pandas as pd

from vitimm_core.errors import UserError

SPLITS = ("train", "val", "test")
FOLD_COUNT = 5
TEST_FRACTION, _VAL_FRACTION = 0.2, 0.08
_MIN_PATIENT_COUNT = 100


def assign_splits(patients: pd.Series, user_splits: pd.Series | None) -> pd.Series:
    """Return each stay's split: 72/8/20 by the hash of `patients`, or `user_splits`, with "" for unlisted stays.

    If `user_splits` has no validation stay, a tenth of its training patients become the validation split.
    """
    if user_splits is None:
        hash_values = _space_evenly(hash_ids(patients))
        conditions = [hash_values < TEST_FRACTION, hash_values < TEST_FRACTION + _VAL_FRACTION]
        return pd.Series(np.select(conditions, ["test", "val"], "train"), patients.index)
    pairs = pd.DataFrame({"patient": patients, "split": user_splits})[user_splits != ""].drop_duplicates()
    if len(overlapping := pairs["patient"][pairs["patient"].duplicated()].unique()):
        split_names = " and ".join(pairs["split"][pairs["patient"] == overlapping[0]])
        raise UserError(
            f"{len(overlapping)} patients are in more than one split: patient {overlapping[0]} is in {split_names}. "
            "That would leak between the splits. Assign all stays of a patient to the same split."
        )
    if (user_splits == "val").any():
        return user_splits
    training = patients[user_splits == "train"]
    is_val = _space_evenly(hash_ids(training, "val")) < 0.1
    return user_splits.mask(user_splits.index.isin(training.index[is_val]), "val")


def assign_group_folds(patients: np.ndarray) -> np.ndarray:
    """Return a fold in `range(FOLD_COUNT)` for each training stay. The stays of one patient share a fold."""
    return np.unique(hash_ids(pd.Series(patients), "fold"), return_inverse=True)[1] % FOLD_COUNT


def hash_ids(patients: pd.Series, salt: str = "") -> np.ndarray:
    """Return a fixed number in [0, 1) for each id. Changing a `salt` moves patients between splits or folds."""
    digests = (hashlib.sha256(f"{salt}{patient}".encode()).digest() for patient in patients)
    return np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])


def _space_evenly(hash_values: np.ndarray) -> np.ndarray:
    """With fewer than `_MIN_PATIENT_COUNT` patients, replace `hash_values` with evenly spaced ranks in (0, 1).

    Raw hashes of so few patients could leave a split empty.
    """
    distinct, ranks = np.unique(hash_values, return_inverse=True)
    return hash_values if len(distinct) >= _MIN_PATIENT_COUNT else (ranks + 0.5) / max(len(distinct), 1)
