"""Patients who appear under several ids, detected by their data so that they share a split."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.data.fingerprints import (
    FILE,
    Fingerprints,
    compute_min_bits,
    discount_common_tokens,
    match_fingerprints,
)
from vitimm_core.errors import UserError

_MIN_SHARED_FRACTION = 0.5
_MAX_MOVED_FRACTION = 0.001


@dataclass(frozen=True)
class Duplicates:
    """Groups of patient ids that have the same data."""

    stays: pd.DataFrame
    """For each stay of the dataset: `stay_id`, `subject_id`, `group`, and whether it `shares_file` or
    `shares_series` with another patient, or `has_common_file`, a file that is too common to identify a patient.
    `group` is the smallest patient id among the duplicates of the stay's patient."""

    @classmethod
    def from_fingerprints(cls, stays: pd.DataFrame, fingerprints: Fingerprints) -> Duplicates:
        """Group the patients of `stays`, the dataset's table, whose `fingerprints` match."""
        patients, patient_ids = pd.factorize(stays["subject_id"].to_numpy(object), sort=True)
        tokens = discount_common_tokens(fingerprints.tokens, patients)
        min_bits = compute_min_bits(tokens["row"].nunique())
        pairs = match_fingerprints(tokens, tokens, min_bits, _MIN_SHARED_FRACTION)
        pairs = pairs[patients[pairs["reference_row"]] != patients[pairs["query_row"]]]
        rows = pairs[["reference_row", "query_row"]].to_numpy()
        is_file, indices = (pairs["kind"] == FILE).to_numpy(), np.arange(len(stays))
        table = stays[["stay_id", "subject_id"]].assign(
            group=patient_ids[_find_roots(patients[rows], len(patient_ids))[patients]],
            shares_file=np.isin(indices, rows[is_file]),
            shares_series=np.isin(indices, rows[~is_file]),
            has_common_file=np.isin(indices, tokens["row"][(tokens["kind"] == FILE) & (tokens["bits"] == 0)]),
        )
        return cls(table)

    def get_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return the `group` of each stay at `rows`."""
        return self.stays["group"].to_numpy(object)[rows]

    def count_stays(self, rows: np.ndarray) -> dict[str, int]:
        """Return the audit's counts of duplicates among the stays at `rows`, by title."""
        columns = {
            "Stays with the same file as another patient": "shares_file",
            "Stays with the same series as another patient": "shares_series",
            "Stays with a placeholder file, which many patients share": "has_common_file",
        }
        return {title: int(self.stays[column].iloc[rows].sum()) for title, column in columns.items()}

    def reconcile_splits(self, user_splits: pd.Series) -> pd.Series:
        """Return `user_splits`, a split name or "" for each stay, or raise `UserError` if they separate duplicates.

        The exception is a rare validation stay that duplicates a training stay, as in a published split of
        PhysioNet 2012. It is moved to training, which leaves the test split as it is.
        """
        assigned = self.stays.assign(split=user_splits)[user_splits != ""]
        if (assigned.groupby("subject_id")["split"].nunique() > 1).any():
            return user_splits  # `assign_splits` raises an error that names the patient
        separated = assigned[assigned.groupby("group")["split"].transform("nunique") > 1]
        if len(separated) <= _MAX_MOVED_FRACTION * len(assigned) and (separated["split"] != "test").all():
            return user_splits.mask(user_splits.index.isin(separated.index), "train")
        examples = []
        for _, group in list(separated.groupby("group"))[:3]:
            evidence = "files" if group["shares_file"].any() else "series"
            stays = group.sort_values(["shares_file", "shares_series"], ascending=False, kind="stable")
            names = [f"{stay.stay_id} ({stay.split})" for stay in stays.drop_duplicates("split").itertuples()]
            examples.append(f"stays {' and '.join(names)} have identical {evidence}")
        raise UserError(
            f"The splits separate {separated['group'].nunique():,} groups of duplicates, which are the same data "
            f"under different patient ids: {'; '.join(examples)}. That would leak between the splits. "
            "Give each group one split, or remove the duplicates. "
            "Without --splits and a column 'split', each group is kept in one split."
        )


def _find_roots(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the smallest node of each node's connected component. `edges` has two columns."""
    if not len(edges):
        return np.arange(node_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]
