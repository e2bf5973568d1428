"""Decides whether stays from another export or hospital belong to patients that a run has seen.

Equal data means the same patient, whatever the ids. Equal ids mean the same patient too, unless the data of
the stays contradicts it. Throughout, `old` is the run's seen stays, and `new` the stays to classify.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.data.fingerprints import compute_min_bits, match_fingerprints
from vitimm_core.runs.identities import StayIdentities

_MIN_SHARED_FRACTION = 0.25
_MIN_CONFIRMED_FRACTION = 0.1
_MIN_SIGNATURE_MATCH_COUNT = 3
_MIN_PAIR_COUNT = 10
_MIN_DISTINCT_VALUE_COUNT = 5
_MIN_Z_SCORE = 5.0
_MIN_CORRELATION = 0.25
_MAX_UNRELATED_CORRELATION = 0.5
_MIN_SERIAL_ID_DENSITY = 0.05
_STABLE_FACTS = ("fact/age", "fact/sex")


@dataclass(frozen=True)
class Overlap:
    """Boolean masks over the new stays."""

    is_seen: np.ndarray
    """The run was trained or tuned on the stay's patient."""
    is_unconfirmed: np.ndarray
    """Seen according to the patient id alone: the data neither confirms nor contradicts it."""
    is_id_collision: np.ndarray
    """The id was seen, but it belongs to another patient."""


def compute_overlap(old: StayIdentities, new: StayIdentities) -> Overlap:
    """Classify each stay of `new` against `old`. Signatures of different versions never match."""
    patient_id_pairs = _pair_by_id(old.stays, new.stays, "subject_id")
    stay_id_pairs = _pair_by_id(old.stays, new.stays, "stay_id")
    data_pairs = _pair_by_data(old, new, patient_id_pairs)
    patient_codes = pd.factorize(new.stays["subject_id"])[0]

    def mark_patients(rows: pd.Series) -> np.ndarray:
        return np.isin(patient_codes, patient_codes[rows])

    is_seen = mark_patients(data_pairs["new"])
    is_confirmed = is_seen.copy()
    unconfirmed_pairs = patient_id_pairs[~is_seen[patient_id_pairs["new"]]]
    old_patients = old.stays["subject_id"].to_numpy()
    confirmed_pairs = patient_id_pairs.assign(patient=old_patients[patient_id_pairs["old"]]).merge(
        data_pairs.assign(patient=old_patients[data_pairs["old"]]), on=["new", "patient"]
    )
    # If the data confirms enough of the equal ids, the two datasets share one namespace of ids.
    ids_are_stable = confirmed_pairs["new"].nunique() >= max(_MIN_CONFIRMED_FRACTION * len(patient_id_pairs), 1)
    has_patient_ids = all((side.stays["subject_id"] != side.stays["stay_id"]).any() for side in (old, new))
    if len(unconfirmed_pairs):
        pairs = _StayPairs(old.stays, new.stays, unconfirmed_pairs)
        ids_suffice = ids_are_stable and (has_patient_ids or len(unconfirmed_pairs) < _MIN_PAIR_COUNT)
        if pairs.have_correlated_data():
            is_confirmed |= mark_patients(unconfirmed_pairs["new"])
        elif ids_suffice or not pairs.are_different_patients(has_patient_ids):
            is_seen |= mark_patients(unconfirmed_pairs["new"])
    # The patients may have new ids, or none, while the stays keep theirs.
    stay_id_pairs = stay_id_pairs[~(is_seen | is_confirmed)[stay_id_pairs["new"]]]
    if _StayPairs(old.stays, new.stays, stay_id_pairs).have_correlated_data():
        is_confirmed |= mark_patients(stay_id_pairs["new"])
    is_seen |= is_confirmed
    is_unconfirmed = is_seen & ~is_confirmed & (not ids_are_stable)
    return Overlap(is_seen, is_unconfirmed, mark_patients(patient_id_pairs["new"]) & ~is_seen)


def _normalize_ids(ids: pd.Series) -> pd.Series:
    """Remove what a spreadsheet changes in an id: letter case, leading zeros and a decimal part."""
    texts = ids.astype(str).str.strip().str.casefold().str.replace(r"\.0+$", "", regex=True)
    return texts.str.replace(r"(^|\D)0+(\d)", r"\1\2", regex=True)


def _pair_by_id(old: pd.DataFrame, new: pd.DataFrame, column: str) -> pd.DataFrame:
    """Pair each new stay with one old stay of the same `column`; with the same stay id too, if there is one."""
    old_ids, new_ids = old[column].astype(str), new[column].astype(str)
    # `007` and `7` are two patients where the new data has both.
    unmatched_old_ids = old_ids[~old_ids.isin(new_ids)]
    old_id_by_key = dict(zip(_normalize_ids(unmatched_old_ids), unmatched_old_ids, strict=True))
    new_ids = new_ids.where(new_ids.isin(old_ids), _normalize_ids(new_ids).map(old_id_by_key))
    old_keys, new_keys = (
        pd.DataFrame({name: stays.index, "id": ids.astype(object), "stay": _normalize_ids(stays["stay_id"])})
        for name, stays, ids in (("old", old, old_ids), ("new", new, new_ids))
    )
    same_stay_pairs = old_keys.merge(new_keys, on=["id", "stay"]).assign(is_same_stay=True)
    other_stay_pairs = old_keys.drop_duplicates("id").merge(new_keys, on="id").assign(is_same_stay=False)
    return pd.concat([same_stay_pairs, other_stay_pairs])[["old", "new", "is_same_stay"]].drop_duplicates("new")


def _pair_by_data(old: StayIdentities, new: StayIdentities, patient_id_pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the `old` and `new` rows of the stays whose fingerprint tokens or signatures match."""
    min_bits = compute_min_bits(max(len(old.stays), len(new.stays)))
    matches = match_fingerprints(old.tokens, new.tokens, min_bits, _MIN_SHARED_FRACTION)
    pairs = [pd.DataFrame({"old": matches["reference_row"], "new": matches["query_row"]})]
    if old.version != new.version:
        return pairs[0]
    # One equal signature may be chance, as for a stay with a single value, so matches count only in aggregate.
    old_signatures, new_signatures = old.stays["signature"], new.stays["signature"]
    signature_counts = old_signatures.value_counts()
    is_equal = old_signatures.to_numpy()[patient_id_pairs["old"]] == new_signatures.to_numpy()[patient_id_pairs["new"]]
    chance_rate = ((signature_counts / len(old_signatures)) ** 2).sum()
    if is_equal.sum() > _compute_chance_limit(chance_rate * len(patient_id_pairs)):
        pairs.append(patient_id_pairs.loc[is_equal, ["old", "new"]])
    # The Good-Turing estimate of how often an unrelated stay has a signature that occurs once.
    chance_rate = 2 * (signature_counts == 2).sum() / len(old_signatures)
    is_unique_match = new_signatures.isin(signature_counts.index[signature_counts == 1])
    match_count = new_signatures[is_unique_match].nunique()
    if match_count >= _MIN_SIGNATURE_MATCH_COUNT and match_count > _compute_chance_limit(chance_rate * len(new.stays)):
        # Where the ids are unchanged, they decide which of the stays with a common signature were seen.
        unchanged_id_count = is_unique_match.to_numpy()[patient_id_pairs["new"]][is_equal].sum()
        if unchanged_id_count < match_count / 2:
            is_unique_match = new_signatures.isin(signature_counts.index)
        first_rows = pd.Series(old.stays.index, old_signatures).groupby(level=0).first()
        matched_signatures = new_signatures[is_unique_match]
        pairs.append(pd.DataFrame({"old": matched_signatures.map(first_rows), "new": matched_signatures.index}))
    return pd.concat(pairs, ignore_index=True)


def _compute_chance_limit(expected_count: float) -> float:
    """Return the largest match count that chance explains: 1.5 times the expectation, plus 4 Poisson deviations."""
    return 1.5 * expected_count + 4 * expected_count**0.5


class _StayPairs:
    """Old and new stays that have the same id, row by row."""

    def __init__(self, old: pd.DataFrame, new: pd.DataFrame, pairs: pd.DataFrame) -> None:
        self.have_serial_ids = _are_serial(old["subject_id"])
        self.are_same_stays = pairs["is_same_stay"].mean() >= 0.5
        self.old, self.new = (
            stays.iloc[pairs[side]].filter(like="/").dropna(axis=1, how="all").astype(float).reset_index(drop=True)
            for side, stays in (("old", old), ("new", new))
        )

    def have_correlated_data(self) -> bool:
        """Return whether any fact or variable correlates across the pairs, beyond what the labels explain."""
        if len(self.old) < _MIN_PAIR_COUNT:
            return False
        ranks = pd.concat([self.old.add_prefix("old "), self.new.add_prefix("new ")], axis=1).rank(pct=True)
        labels = ranks.filter(like=" label/")
        design_matrix = labels.fillna(0.5).assign(intercept=1.0).to_numpy()
        values = ranks.drop(columns=labels.columns)
        values = values.loc[:, values.nunique() >= _MIN_DISTINCT_VALUE_COUNT]
        residuals = values - design_matrix @ np.linalg.lstsq(design_matrix, values.fillna(0.5).to_numpy())[0]
        is_old = residuals.columns.str.startswith("old ")
        correlations = residuals.corr().to_numpy()[np.ix_(is_old, ~is_old)].clip(-0.9999, 0.9999)
        is_known = residuals.notna().to_numpy(float)
        pair_counts = is_known[:, is_old].T @ is_known[:, ~is_old]
        degrees_of_freedom = (pair_counts - np.linalg.matrix_rank(design_matrix) - 2).clip(min=0)
        z_scores = np.arctanh(correlations) * np.sqrt(degrees_of_freedom)  # Fisher's z
        is_significant = (z_scores >= _MIN_Z_SCORE) & (degrees_of_freedom >= _MIN_PAIR_COUNT / 2)
        return bool((is_significant & (correlations >= _MIN_CORRELATION)).any())

    def are_different_patients(self, has_patient_ids: bool) -> bool:
        """Return whether age or sex differ for the same patient ids, or data or labels for the same stay ids."""
        fact_correlations = self._correlate_columns(_STABLE_FACTS)
        if (fact_correlations < _MAX_UNRELATED_CORRELATION).any():
            return True
        # Ids that are not serial numbers do not collide by chance, and a patient may have a new stay.
        if not self.are_same_stays or not self.have_serial_ids or (has_patient_ids and len(fact_correlations)):
            return False
        shared_columns = self.old.columns.intersection(self.new.columns)
        mean_columns = shared_columns[shared_columns.str.startswith("mean/")]
        old_means, new_means = self.old[mean_columns].to_numpy(float), self.new[mean_columns].to_numpy(float)
        is_comparable = ~np.isnan(old_means + new_means)
        is_different = is_comparable & ~np.isclose(old_means, new_means, rtol=1e-3)
        label_correlations = self._correlate_columns(tuple(shared_columns[shared_columns.str.startswith("label/")]))
        if len(label_correlations) and label_correlations.median() < _MAX_UNRELATED_CORRELATION:
            return True
        return bool(is_different.any(axis=1).sum() > is_comparable.any(axis=1).sum() / 2)

    def _correlate_columns(self, names: tuple[str, ...]) -> pd.Series:
        """Return the absolute rank correlation of each of `names` that both sides have for enough pairs."""
        correlations = {
            name: pd.concat([self.old[name], self.new[name]], axis=1).corr("spearman", _MIN_PAIR_COUNT).iloc[0, 1]
            for name in names
            if name in self.old and name in self.new
        }
        return pd.Series(correlations, dtype=float).abs().dropna()


def _are_serial(ids: pd.Series) -> bool:
    """Return whether `ids` fill a range of numbers so densely that another hospital's would collide with them."""
    numbers = pd.to_numeric(ids.astype(str).str.extract(r"(\d{1,15})\D*$")[0]).dropna()
    return len(numbers) > 0 and numbers.nunique() >= _MIN_SERIAL_ID_DENSITY * (numbers.max() - numbers.min())
