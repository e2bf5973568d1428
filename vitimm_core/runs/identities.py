"""What a run stores about each stay in order to recognise its patient in other data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name
from vitimm_core.config.parts import DEFAULT_WINDOW_HOURS
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.fingerprints import (
    FINGERPRINT_VERSION,
    RECORD,
    SERIES,
    TIMES,
    TOKEN_TYPES,
    Fingerprints,
    discount_common_tokens,
)
from vitimm_core.storage.files import hash_values, write_file_atomically
from vitimm_core.storage.migrations.run import read_identity_table
from vitimm_core.storage.schemas.identities import TOKEN_COLUMNS, encode_labels_and_facts
from vitimm_core.tasks.base import Task

_MAX_STORED_SERIES_COUNT = 24
_MAX_MEAN_COUNT = 12


@dataclass(frozen=True)
class StayIdentities:
    """The identities of stays from one dataset."""

    stays: pd.DataFrame
    """The scalar columns that `storage.schemas.identities` describes."""
    tokens: pd.DataFrame
    """The tokens of `Fingerprints`, with `row` as an index of `stays`. Signature version 1 has none."""

    @property
    def version(self) -> int:
        """The `FINGERPRINT_VERSION` by which the signatures were computed."""
        return int(self.stays["version"].iloc[0])

    @classmethod
    def from_cohort(cls, cohort: Cohort, fingerprints: Fingerprints, task: Task, targets: np.ndarray) -> StayIdentities:
        """Return an identity for each stay. `targets` is samples × outputs, and `fingerprints` may cover more stays."""
        targets = targets[cohort.is_last_sample]
        if cohort.hours is not None or cohort.sample_columns:  # such labels depend on the study, and identify no stay
            targets = np.full_like(targets, np.nan)
        cohort = cohort.select_samples(cohort.is_last_sample)
        rows, stays = pd.Index(cohort.rows), cohort.stays
        tokens, summaries = (
            table.assign(row=rows.get_indexer(table["row"])).query("row >= 0")
            for table in (fingerprints.tokens, fingerprints.summaries.dropna(subset="mean"))
        )
        record_tokens = tokens[tokens["kind"] == RECORD].set_index("row")["token"]
        is_frequent = summaries["variable"].isin(summaries["variable"].value_counts().head(_MAX_MEAN_COUNT).index)
        mean_columns = {
            f"mean/{normalize_name(str(name))}": summary.set_index("row")["mean"].clip(-1e30, 1e30).astype("f4")
            for name, summary in summaries[is_frequent].groupby("variable", observed=True)
        }
        table = stays[["stay_id", "subject_id"]].assign(
            signature=record_tokens.reindex(stays.index, fill_value=0).astype(str),
            version=FINGERPRINT_VERSION,
            **encode_labels_and_facts(task.outputs, targets, stays[cohort.dataset.fact_names]),
            **mean_columns,
        )
        return cls(table, discount_common_tokens(tokens, pd.factorize(stays["subject_id"])[0]))

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> StayIdentities:
        """The inverse of `to_table`. Columns that only another dataset has are all NaN, and are dropped."""
        stays = table.dropna(axis=1, how="all").reset_index(drop=True)
        tokens = {name: np.concatenate(list(stays[name])) for name in TOKEN_COLUMNS}
        tokens["row"] = np.repeat(stays.index, stays["token"].map(len))
        return cls(stays.drop(columns=TOKEN_COLUMNS), pd.DataFrame(tokens).astype(TOKEN_TYPES))

    def to_table(self) -> pd.DataFrame:
        """Return `stays`, with each stay's most informative tokens as list columns."""
        tokens = self.tokens.sort_values(["row", "bits"], ascending=[True, False])
        ranks = tokens.groupby(["row", "kind"]).cumcount().to_numpy()
        tokens = tokens[~tokens["kind"].isin([SERIES, TIMES]).to_numpy() | (ranks < _MAX_STORED_SERIES_COUNT)]
        offsets = np.searchsorted(tokens["row"], np.arange(1, len(self.stays)))
        list_columns = {name: pd.Series(np.split(tokens[name].to_numpy(), offsets)) for name in TOKEN_COLUMNS}
        return self.stays.assign(**list_columns)

    def select_stays(self, mask: np.ndarray) -> StayIdentities:
        tokens, new_rows = self.tokens[mask[self.tokens["row"]]], np.cumsum(mask) - 1
        return StayIdentities(self.stays[mask].reset_index(drop=True), tokens.assign(row=new_rows[tokens["row"]]))


def write_identities(path: Path, groups: list[StayIdentities]) -> None:
    """Write a Parquet file. Each of `groups` comes from one dataset, so its ids are one namespace."""
    table = pd.concat([group.to_table().assign(group=index) for index, group in enumerate(groups)])
    with write_file_atomically(path) as temporary_path:
        table.to_parquet(temporary_path, index=False)


def read_identities(path: Path) -> list[StayIdentities]:
    """Return the groups that `write_identities` wrote to `path`."""
    groups = read_identity_table(path).groupby("group")
    return [StayIdentities.from_table(table.drop(columns="group")) for _, table in groups]


def compute_version_1_signatures(cohort: Cohort, cutoff: Cutoff) -> list[str]:
    """Hash the values at each stay's first time or, without events, its first study's file name and size.

    Only the events that format 1 read count, whichever run `cutoff` is from.
    """
    signatures, cutoff = [], replace(cutoff.cover_all_samples(DEFAULT_WINDOW_HOURS), is_legacy=True)
    for stay in iter_visible_stays(cohort.dataset, cohort.stay_rows, cutoff):
        hours, values = stay.event_arrays["hours"], stay.event_arrays["value"]
        first_values = np.sort(values[hours == hours[0]]).tolist() if len(hours) else []
        paths = [] if len(hours) else [study.path for study in stay.studies[:1]]
        files = [(path.name, path.stat().st_size if path.is_file() else 0) for path in paths]
        signatures.append(hash_values(hours[:1].tolist(), first_values, files))
    return signatures
