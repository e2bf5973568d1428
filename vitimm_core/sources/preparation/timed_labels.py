"""Converts a table of labels with a `time` column into `PreparedDataset.timed_labels`: a sample for each row."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import conform_timed_labels
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation.supplementary_reading import find_id_column
from vitimm_core.sources.readers.headers import has_name
from vitimm_core.sources.readers.ids import find_id_indices, match_ids, parse_ids
from vitimm_core.sources.readers.time_units import DEFAULT_UNIT_NOTE, format_time_unit
from vitimm_core.sources.readers.timestamps import Timestamps
from vitimm_core.sources.tables.header_patterns import PATIENT_ID_PATTERNS
from vitimm_core.sources.tables.stays import parse_discharge_hours
from vitimm_core.sources.tables.times import TimeColumn, parse_times
from vitimm_core.sources.tables.user_table import UserTable

_MEDS_VALUE_HEADERS = ("boolean_value", "integer_value", "float_value", "categorical_value")
_KEY_COLUMNS = ["stay_id", "hours"]


def rename_meds_values(table: UserTable) -> None:
    """Rename to `label` the one value column of the MEDS label schema that is filled, and drop the others."""
    headers = [header for header in _MEDS_VALUE_HEADERS if header in table.frame and "label" not in table.frame]
    filled_headers = list(filter(table.has_values, headers))
    if len(filled_headers) > 1:
        raise UserError(f"{table.name} has both {' and '.join(filled_headers[:2])}. Set --labels to one task's labels.")
    for header in filled_headers:
        cells = table.frame[header]
        table.frame = table.frame.assign(label=cells.astype(float) if cells.dtype.kind == "b" else cells)
    table.frame = table.frame.drop(columns=headers)


def remove_utc_zone(table: UserTable) -> None:
    """Make typed prediction times in UTC naive, as MEDS's events are read."""
    header = table.find_header("time")
    if header and str(getattr(table.frame[header].dtype, "tz", "")) == "UTC":
        table.frame = table.frame.assign(**{header: table.frame[header].dt.tz_localize(None)})


def find_timed_id_column(table: UserTable, dataset: PreparedDataset) -> tuple[str, str]:
    """Like `find_id_column`, but a column such as `patient_id` has patient ids unless it also matches a stay id."""
    if len(table.frame) and not table.find_id_header():
        for header in (header for header in table.frame if has_name(header, PATIENT_ID_PATTERNS)):
            if header != table.frame.columns[0] and table.frame.columns[0] != table.find_header("time"):
                break
            if (find_id_indices(parse_ids(table, header), pd.Index(dataset.stays["stay_id"])) < 0).all():
                return header, "subject_id"
    return find_id_column(table, dataset)


def add_timed_labels(
    dataset: PreparedDataset, table: UserTable, id_header: str, id_role: str, labels: pd.DataFrame
) -> PreparedDataset:
    """Return `dataset` with a timed label for each distinct row of `table`, whose label columns are `labels`.

    The rows replace the dataset's own timed labels, whose columns are kept at the times that both have.
    """
    stays, time_header = dataset.stays, table.require_header("time")
    cause = (
        "is not a prediction time, which every row needs. If the column has the times of the outcomes, add "
        f"{table.format_mapping('outcome_time', time_header)}."
    )
    table.raise_for_rows(time_header, table.compute_blank_mask(time_header), cause)
    # A date without a time of day is that day's start, so that the sample sees nothing from that day.
    times = parse_times(table, time_header, end_of_day=False)
    rows, stay_rows, hours = _match_samples_to_stays(table, stays, times, id_header, id_role)
    table.raise_for_rows(time_header, np.bincount(rows, ~np.isfinite(hours), len(labels)), "is not a finite time.")
    _add_time_unit_question(table, time_header, hours, stays["end_hours"].to_numpy()[stay_rows])

    samples = labels.iloc[rows].assign(stay_id=stays["stay_id"].array[stay_rows], hours=hours)
    is_duplicate = samples.duplicated().to_numpy()
    is_conflict = samples.duplicated(_KEY_COLUMNS).to_numpy() & ~is_duplicate
    cause = "is listed twice for one stay, which gives it two labels at that time. Keep one of the rows."
    table.raise_for_rows(time_header, np.bincount(rows, is_conflict, len(labels)), cause)
    end_hours, outcome_hours = (
        parse_discharge_hours(table, role, stays["start"], rows, stay_rows) for role in ("end", "outcome_time")
    )
    is_late = ((hours > end_hours) | (hours >= outcome_hours)) & ~is_duplicate
    table.dropped["duplicate labels"] += int(is_duplicate.sum())
    table.dropped["labels whose time is after their row's end, or not before its outcome_time"] += int(is_late.sum())
    samples = conform_timed_labels(samples[~is_duplicate & ~is_late], stays)
    if dataset.timed_labels is not None:
        samples = samples[_KEY_COLUMNS].merge(dataset.timed_labels, "left", _KEY_COLUMNS).join(samples[labels.columns])
    return replace(dataset, timed_labels=samples)


def _match_samples_to_stays(
    table: UserTable, stays: pd.DataFrame, times: TimeColumn, id_header: str, id_role: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the rows of `table` whose id is known, each one's stay row, and its hours in that stay.

    Of a patient's stays, a row belongs to the last one that is open at its time or, if none is, to the nearest.
    """
    id_codes, known_ids = pd.factorize(stays[id_role])
    row_codes = match_ids(table, id_header, pd.Index(known_ids), table.type)
    pairs = pd.DataFrame({"row": np.arange(len(row_codes)), "code": row_codes}).merge(
        pd.DataFrame({"stay": np.arange(len(stays)), "code": id_codes})
    )
    rows, stay_rows = pairs["row"].to_numpy(), pairs["stay"].to_numpy()
    if not isinstance(times.values, Timestamps):
        cause = "is a patient with several stays, and the times are plain numbers. Add a column stay_id, or timestamps."
        table.raise_for_rows(id_header, np.bincount(rows, minlength=len(row_codes)) > 1, cause)
    hours = times.compute_hours(stays["start"], rows, stay_rows)
    is_outside = (hours < 0) | (hours > stays["end_hours"].to_numpy()[stay_rows])
    order = np.lexsort([np.abs(hours), is_outside, rows])
    indices = order[np.diff(rows[order], prepend=-1) != 0]
    return rows[indices], stay_rows[indices], hours[indices]


def _add_time_unit_question(table: UserTable, header: str, hours: np.ndarray, end_hours: np.ndarray) -> None:
    """Ask for the unit of plain numbers if, as hours, most are after their stay's end and, as minutes, few are."""
    if table.notes.get(header) != DEFAULT_UNIT_NOTE or table.time_units.list_questions():
        return
    if (hours > end_hours).mean() > 0.5 and (hours / 60 > end_hours).mean() < 0.1:
        cause = f"{table.format_column(header)} is read as hours, which puts most labels after their stay's end."
        table.add_question(
            cause, *(format_time_unit(header, unit) for unit in ("minutes", "hours")), topic="statistics"
        )
