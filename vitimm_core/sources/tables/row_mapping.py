"""Assigns the rows of a table to stays: by stay id, or by patient id and time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.ids import match_ids
from vitimm_core.sources.readers.timestamps import Timestamps
from vitimm_core.sources.tables.times import TimeColumn, parse_times
from vitimm_core.sources.tables.user_table import UserTable

_PRE_ADMISSION_WINDOW = pd.Timedelta(hours=24)
_MIN_ASSUMED_HOURS = 7 * 24


@dataclass(frozen=True)
class RowStayMapping:
    """Pairs of a row index `rows[i]` and a stay index `stay_indices[i]`. A row may belong to several stays."""

    table: UserTable
    starts: pd.Series
    """Each stay's start."""
    rows: np.ndarray
    stay_indices: np.ndarray

    def compute_hours(self, *columns: TimeColumn) -> np.ndarray:
        """Return for each pair the latest of `columns`, in hours since the stay's start; NaN if all are blank."""
        hours = (column.compute_hours(self.starts, self.rows, self.stay_indices) for column in columns)
        return reduce(np.fmax, hours, np.full(len(self.rows), np.nan))


def parse_role_times(table: UserTable, role: str) -> list[TimeColumn]:
    """Parse each non-blank column that has the optional `role`."""
    return [parse_times(table, header) for header in table.find_nonempty_headers(role)]


def map_rows_to_stays(
    table: UserTable, stays: pd.DataFrame, time_column: TimeColumn | None, cutoff_hours: float
) -> RowStayMapping:
    """Assign the rows of `table` to `stays`.

    `time_column` decides between the stays of one patient if the table has only patient ids.
    A stay with no end is assumed to last `cutoff_hours` or `_MIN_ASSUMED_HOURS`, whichever is longer.
    """
    role = "subject_id" if table.find_header("subject_id") and not table.find_header("stay_id") else "stay_id"
    header = table.require_header(role)
    id_codes, known_ids = pd.factorize(stays.get(role, stays["stay_id"]))
    id_indices = match_ids(table, header, pd.Index(known_ids), table.type)
    rows = np.flatnonzero(id_indices >= 0)
    if len(known_ids) == len(stays):
        return RowStayMapping(table, stays["start"], rows, id_indices[rows])
    if time_column is None or not isinstance(time_column.values, Timestamps):
        raise UserError(
            f"{table.name} has only patient ids ('{header}'), and some patients have several stays. "
            "Add a column stay_id, or give timestamps, from which the stay is inferred."
        )
    records = pd.DataFrame({"patient": id_indices[rows], "time": time_column.values.times[rows], "row": rows})
    spans = pd.DataFrame({"patient": id_codes, "time": time_column.align_starts(stays["start"])})
    spans["start"] = spans["time"]
    spans["end"] = spans["time"] + pd.to_timedelta(stays["end_hours"].to_numpy(), unit="h")
    spans["assumed_end"] = spans["end"].fillna(
        spans["time"] + pd.Timedelta(hours=max(cutoff_hours, _MIN_ASSUMED_HOURS))
    )
    spans = spans.assign(stay=np.arange(len(spans))).dropna(subset="time").sort_values("time")
    records = records.sort_values("time")
    pairs = pd.concat([_match_by_time(records, spans), *_match_overlapped_stays(records, spans)])
    pairs = pairs[["row", "stay"]].drop_duplicates()
    return RowStayMapping(table, stays["start"], pairs["row"].to_numpy(int), pairs["stay"].to_numpy(int))


def _match_by_time(records: pd.DataFrame, spans: pd.DataFrame) -> pd.DataFrame:
    """Assign a row to the last stay that began before it and, if it falls between stays, also to the next."""
    before = pd.merge_asof(records, spans, "time", by="patient")
    after = pd.merge_asof(records, spans, "time", by="patient", direction="forward", allow_exact_matches=False)
    ends = before["end"].fillna(after["start"] - _PRE_ADMISSION_WINDOW)
    return pd.concat([before, after[before["stay"].isna() | (before["time"] > ends)]]).dropna(subset="stay")


def _match_overlapped_stays(records: pd.DataFrame, spans: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Assign to a stay its rows after the next stay's start too. Their absence would leak the readmission."""
    spans = spans[spans.groupby("patient")["time"].shift(-1) < spans["assumed_end"]]
    spans_by_patient = spans.groupby("patient")
    for patient, rows in records[records["patient"].isin(spans["patient"])].groupby("patient"):
        for span in spans_by_patient.get_group(patient).itertuples():
            yield rows.loc[rows["time"].between(span.time, span.assumed_end), ["row"]].assign(stay=span.stay)
