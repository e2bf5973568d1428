"""Helpers for the tests of the sources that read eICU, OMOP and FHIR."""

import tempfile
from pathlib import Path

import pandas as pd

from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.sources.preparation import DataSpec, open_data


def write_files(parent_directory, files):
    """Write `files`, texts or bytes by name, into a new directory. None omits a file."""
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    for name, content in files.items():
        if content is not None:
            (directory / name).parent.mkdir(exist_ok=True, parents=True)
            (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def open_directory(directory, **options) -> PreparedDataset:
    return open_data(DataSpec(directory, options=options))


def get_stay(dataset, stay_id, hours):
    cutoff = Cutoff(hours=hours, window=hours, facts=tuple(dataset.fact_names))
    return next(iter_visible_stays(dataset, [dataset.find_stay_row(stay_id)], cutoff))


def list_events(dataset, stay_id, hours, *columns, **conditions):
    """Return `columns` of the events that are visible at `hours` and equal `conditions`. NaN becomes None."""
    events = get_stay(dataset, stay_id, hours).events
    for name, value in conditions.items():
        events = events[events[name] == value]
    return [tuple(None if pd.isna(cell) else cell for cell in row) for row in events[list(columns)].to_numpy().tolist()]


def get_cells(dataset, name):
    """Return a column of the stays or labels by `stay_id`. NaN becomes None."""
    table = dataset.stays if name in dataset.stays else dataset.labels
    return {key: None if pd.isna(cell) else cell for key, cell in zip(table["stay_id"], table[name], strict=True)}
