"""The patients that a run was pretrained, trained or tuned on ("seen"), and the comparison of other stays with them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.fingerprints import Fingerprints
from vitimm_core.data.stay_hashes import compute_patient_mask, copy_stay_hashes, has_stay_hashes
from vitimm_core.errors import UserError
from vitimm_core.runs.identities import StayIdentities, compute_version_1_signatures, read_identities, write_identities
from vitimm_core.runs.patient_overlap import Overlap, compute_overlap
from vitimm_core.runs.run import Run
from vitimm_core.runs.sharing import is_shared_run
from vitimm_core.storage.schemas.identities import KEY_COLUMNS
from vitimm_core.storage.schemas.run import SEEN_STAYS_FILE, TEST_STAYS_FILE


def write_seen_stays(
    directory: Path,
    test_stays: StayIdentities,
    parent_runs: list[Path],
    seen_stays: StayIdentities | None = None,
    pretraining_directory: Path | None = None,
) -> None:
    """Store a run's `test_stays` and `seen_stays`, with the seen stays of `parent_runs` (`--init`, or the members).

    The stay hashes of those runs and of `pretraining_directory` are stored as one file.
    """
    copy_stay_hashes([*parent_runs, *([pretraining_directory] if pretraining_directory else [])], directory)
    groups = [seen_stays] if seen_stays else []
    parent_runs = [parent for parent in parent_runs if not is_shared_run(parent)]
    for group in (group for parent in parent_runs for group in read_identities(parent / SEEN_STAYS_FILE)):
        if not any(group.stays.equals(other.stays) for other in groups):
            groups.append(group)
    write_identities(directory / SEEN_STAYS_FILE, groups)
    write_identities(directory / TEST_STAYS_FILE, [test_stays])


def read_test_stays(directory: Path) -> StayIdentities:
    """Return the test stays of the run in `directory`."""
    return read_identities(directory / TEST_STAYS_FILE)[0]


@dataclass(frozen=True)
class SeenStays(Overlap):
    """The overlap of some stays with all the stays that the run in `directory` has seen."""

    directory: Path
    is_test_stay: np.ndarray
    """The stay is one of the run's test stays, with the same ids and data. With `--folds`, it is also seen."""

    @classmethod
    def from_identities(
        cls, directory: Path, identities: StayIdentities, cohort_and_cutoff: tuple[Cohort, Cutoff] | None = None
    ) -> SeenStays:
        """`identities` was built from `cohort_and_cutoff`, which stay hashes and signatures of version 1 need."""
        is_hashed = no_stays = np.zeros(len(identities.stays), bool)
        if cohort_and_cutoff and has_stay_hashes(directory):
            dataset, rows = cohort_and_cutoff[0].dataset, cohort_and_cutoff[0].stay_rows
            is_hashed = compute_patient_mask(directory, dataset, rows, dataset.stays["subject_id"])
        if is_shared_run(directory):
            return cls(is_hashed, no_stays, no_stays, directory, no_stays)
        groups, test_stays = read_identities(directory / SEEN_STAYS_FILE), read_test_stays(directory)
        by_version = {}
        if cohort_and_cutoff and any(group.version == 1 for group in [*groups, test_stays]):
            stays = identities.stays.assign(signature=compute_version_1_signatures(*cohort_and_cutoff), version=1)
            by_version[1] = replace(identities, stays=stays)
        overlaps = [compute_overlap(group, by_version.get(group.version, identities)) for group in groups]
        is_seen = np.any([overlap.is_seen for overlap in overlaps], axis=0)
        is_confirmed = np.any([overlap.is_seen & ~overlap.is_unconfirmed for overlap in overlaps], axis=0)
        is_id_collision = np.any([overlap.is_id_collision for overlap in overlaps], axis=0) & ~is_seen
        keys = pd.MultiIndex.from_frame(by_version.get(test_stays.version, identities).stays[KEY_COLUMNS])
        is_test_stay = keys.isin(pd.MultiIndex.from_frame(test_stays.stays[KEY_COLUMNS]))
        if test_stays.version > 1:  # training checked these for duplicates, so a similar seen stay does not count
            patient_ids = identities.stays["subject_id"]
            is_fitted = keys.isin(pd.MultiIndex.from_frame(pd.concat(group.stays[KEY_COLUMNS] for group in groups)))
            is_seen &= patient_ids.isin(patient_ids[~is_test_stay | is_fitted]).to_numpy()
        return cls(
            is_seen | is_hashed,
            is_seen & ~is_confirmed & ~is_hashed,
            is_id_collision & ~is_hashed,
            directory,
            is_test_stay,
        )

    @classmethod
    def from_cohort(cls, run: Run, cohort: Cohort, cutoff: Cutoff) -> SeenStays:
        """Labels are optional. If the data has them, they help to distinguish patients."""
        targets = np.full((len(cohort.rows), len(run.task.outputs)), np.nan)
        with suppress(UserError):
            targets = run.task.encode_targets(cohort.get_columns(run.task.columns))
        fingerprints = Fingerprints.from_dataset(cohort.dataset, cohort.stay_rows, cutoff)
        identities = StayIdentities.from_cohort(cohort, fingerprints, run.task, targets)
        return cls.from_identities(run.folder, identities, (cohort, cutoff))

    def print_decisions(self) -> None:
        """Print how the stays with a seen id were classified, where the id alone did not decide it."""
        if self.is_id_collision.any():
            print_message(
                f"{self.is_id_collision.sum():,} of these stays have an id that {self.directory} was trained or "
                "tuned on. Their data differ, so they count as other patients."
            )
        if self.is_unconfirmed.any():
            print_message(
                f"{self.is_unconfirmed.sum():,} of these stays have the id of a patient that {self.directory} was "
                "trained or tuned on, and nothing shows that they are other people, so they count as seen. "
                "If they come from another hospital, add a prefix to its stay and patient ids."
            )


def compute_seen_mask(
    directory: Path, identities: StayIdentities, patient_groups: np.ndarray, cohort: Cohort, cutoff: Cutoff
) -> np.ndarray:
    """Return a mask of the samples whose item of `patient_groups` has a seen stay, and print the decisions on ids."""
    seen_stays, groups = SeenStays.from_identities(directory, identities, (cohort, cutoff)), pd.Series(patient_groups)
    seen_stays.print_decisions()
    return groups.isin(groups[cohort.is_last_sample][seen_stays.is_seen]).to_numpy()
