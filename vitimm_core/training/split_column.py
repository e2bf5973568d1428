"""`--split-by`: a column of times, which is divided into periods, or of groups such as hospitals, which stay whole."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.label_values import normalize_labels
from vitimm_core.data.reading import IGNORED
from vitimm_core.errors import UserError, format_names
from vitimm_core.sources.readers.files import read_raw_table
from vitimm_core.sources.readers.headers import has_words, normalize_header
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import TableHint
from vitimm_core.sources.readers.timestamps import is_timestamp_column, parse_timestamps
from vitimm_core.tasks.splits import TEST_FRACTION, hash_ids

_TIME_WORDS = r"date|time|year|quarter|month|period|admitted|\b(week|day|era|start|yr)s?\b"
_UNUSABLE_ROLES = ("stay_id", "subject_id", "end", "outcome_time", "split", IGNORED)
_YEAR = r"(?:19|20|21)\d\d"


@dataclass(frozen=True)
class SplitColumn:
    """A partition is a test split, a training split or a fold. A patient belongs to that of their first stay.

    In the methods, `rows` are stays that have a value, and `patient_groups` has an item for each.
    """

    name: str
    values: pd.Series
    """For each stay of the dataset, a time that sorts chronologically or a group's name; missing if it is blank."""
    cells: pd.Series
    """`values` as the data has them."""
    is_time: bool
    starts: pd.Series
    """For each stay of the dataset, what orders a patient's stays."""

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset, name: str, label_columns: list[str]) -> SplitColumn:
        """Read the column `name`, which may be `start` or the header that was read as `start`."""
        roles = {normalize_header(role): role for role in ("start", "subject_id")}
        roles |= {
            normalize_header(item.header): item.role for item in dataset.manifest.columns if item.table == "stays"
        }
        if (role := roles.get(normalize_header(name))) in _UNUSABLE_ROLES:
            raise UserError(
                f"--split-by {name}: that column is read as '{role}'. Name `start`, or a column of dates or hospitals. "
                "Without --split-by, the splits and folds are already by patient."
            )
        if role == "start":
            column = dataset.stays["start"]
            values, is_time = column, True
        else:
            column = dataset.get_column(name)
            if column.name in {*(label.partition("=")[0] for label in label_columns), *dataset.timed_label_names}:
                raise UserError(f"--split-by {name} names a label. Name a column of the stays' dates or hospitals.")
            values, is_time = _parse_column(column, dataset)
        if values.isna().all():
            raise UserError(f"--split-by {name}: no stay has a value in that column. Name one of dates or hospitals.")
        return cls(name, values, column, is_time, values if is_time else dataset.stays["start"])

    @property
    def exclusion_reason(self) -> str:
        """The cohort flow's reason for a stay that is in another partition than its patient's first."""
        if self.is_time:
            return f"patient's first stay is in an earlier period of {self.name}"
        return f"patient's first stay has another {self.name}"

    def format_values(self, rows: np.ndarray) -> str:
        """Return the range of times, or the groups, of the stays at `rows`."""
        values, cells = self.values.iloc[rows], self.cells.iloc[rows].astype(str).str.removesuffix(".0")
        if self.is_time:
            return f"from {cells[values.idxmin()]} to {cells[values.idxmax()]}"
        return format_names(list(cells.groupby(values).first()))

    def list_warnings(self) -> list[str]:
        if self.values.dtype.kind != "M" or self.values.max().year <= date.today().year + 1:
            return []
        return [
            f"--split-by {self.name}: some dates are in the future. If they were shifted by a different amount for "
            "each patient, as in MIMIC, the split is not by calendar time."
        ]

    def assign_test_split(self, rows: np.ndarray, patient_groups: np.ndarray) -> pd.Series:
        """Return train or test for each stay of the dataset, or "" if it is outside `rows`.

        About a fifth of the patients are test: the latest, or whole groups.
        """
        counts = self._count_patients(rows, patient_groups, 2)
        target_count = TEST_FRACTION * counts.sum()
        if self.is_time:
            later_counts = counts[::-1].cumsum()[::-1].iloc[1:]
            is_test = self.values >= (later_counts - target_count).abs().idxmin()
        else:
            is_test = self.values.isin(_select_test_groups(counts, target_count))
        splits = pd.Series(np.where(is_test.fillna(False), "test", "train"), self.values.index)
        return splits.where(splits.index.isin(rows), "")

    def assign_folds(self, rows: np.ndarray, patient_groups: np.ndarray, fold_count: int) -> np.ndarray:
        """Return the fold of each stay at `rows`: consecutive periods or whole groups, with similar patient counts."""
        counts, values = self._count_patients(rows, patient_groups, fold_count), self.values.iloc[rows]
        if self.is_time:
            period_starts = counts.index[_find_period_starts(counts.to_numpy(), fold_count)]
            return period_starts.searchsorted(values, "right")
        fold_sizes, fold_by_group = np.zeros(fold_count, int), {}
        for group, count in counts.sort_values(ascending=False, kind="stable").items():
            fold_by_group[group] = fold = int(fold_sizes.argmin())
            fold_sizes[fold] += count
        return values.map(fold_by_group).fillna(0).to_numpy(int)  # a group without first stays has no patient

    def compute_crossing_mask(self, rows: np.ndarray, patient_groups: np.ndarray, partitions: np.ndarray) -> np.ndarray:
        """Return a mask of the stays at `rows` whose item of `partitions` differs from their patient's first stay's."""
        return partitions != partitions[self._find_first_stays(rows, patient_groups)]

    def _find_first_stays(self, rows: np.ndarray, patient_groups: np.ndarray) -> np.ndarray:
        """Return, for each stay at `rows`, the index in `rows` of its patient's first stay."""
        stays = pd.DataFrame({"start": self.starts.iloc[rows].array, "index": np.arange(len(rows))})
        stays = stays.assign(patient=patient_groups).sort_values(["start", "index"])
        return stays.groupby("patient")["index"].transform("first").sort_index().to_numpy()

    def _count_patients(self, rows: np.ndarray, patient_groups: np.ndarray, partition_count: int) -> pd.Series:
        """Return the number of patients by the value of their first stay, in ascending order of value."""
        first_rows = rows[np.unique(self._find_first_stays(rows, patient_groups))]
        counts = self.values.iloc[first_rows].value_counts().sort_index()
        if len(counts) < partition_count:
            advice = f"Use --folds {len(counts)}, or" if len(counts) > 1 else "Remove --split-by, or"
            raise UserError(
                f"--split-by {self.name} needs at least {partition_count} distinct values among the patients' first "
                f"stays, and there are {len(counts)}. {advice} name another column."
            )
        return counts


def _parse_column(column: pd.Series, dataset: PreparedDataset) -> tuple[pd.Series, bool]:
    """Return the values of `column`, and whether they are times.

    Dates are times. So are numbers, and texts that start with a year (2019-Q1), if the column is named like a time.
    """
    header, names = str(column.name), normalize_labels(column).astype("str")
    options = ReaderOptions.model_validate({"date_order": dataset.manifest.ingest_options.options.get("date_order")})
    # A second column keeps the rows whose value is blank, which a reader otherwise drops.
    frame = pd.DataFrame({"stay_id": dataset.stays["stay_id"], header: column.where(names.notna())})
    table = read_raw_table(frame, TableHint("stays", "stayid"), options)
    if is_timestamp_column(table, header):
        return pd.Series(parse_timestamps(table, header).times), True
    numbers = pd.to_numeric(names, errors="coerce")
    is_numeric, is_named_as_time = numbers.count() == names.count(), has_words(header, _TIME_WORDS)
    if is_numeric and (is_named_as_time or (numbers % 1 > 0).any()):
        return numbers, True
    has_year_prefix = names.dropna().str.match(rf"{_YEAR}[-/ ]").all()
    if has_year_prefix and (is_named_as_time or names.dropna().str.fullmatch(rf"{_YEAR}[-/ ](\d\d?|q\d)").all()):
        return names.str.replace(r"\d+", lambda match: match[0].zfill(4), regex=True).rank(method="dense"), True
    return names, False


def _select_test_groups(counts: pd.Series, target_count: float) -> list[str]:
    """Take each group, in the order of their names' hashes, that brings the patient count nearer to `target_count`."""
    groups, total = [], 0
    for group, count in counts.iloc[np.argsort(hash_ids(counts.index.to_series(), "group"))].items():
        if abs(total + count - target_count) < abs(total - target_count):
            groups.append(group)
            total += count
    return groups or [counts.idxmin()]


def _find_period_starts(counts: np.ndarray, period_count: int) -> list[int]:
    """Return the index in `counts` at which each period but the first starts. No period is empty."""
    starts = [0]
    for remaining_count in range(period_count, 1, -1):
        sizes = counts[starts[-1] : len(counts) - remaining_count + 1].cumsum()
        starts.append(starts[-1] + 1 + int(np.abs(sizes - counts[starts[-1] :].sum() / remaining_count).argmin()))
    return starts[1:]
