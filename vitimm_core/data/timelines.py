"""How far the stays' timelines reach."""

import numpy as np
import pandas as pd

from vitimm_core.data.cutoff import encode_categories, group_rows_by_block
from vitimm_core.data.cutoff.rule import PERSISTENT_KINDS
from vitimm_core.data.dataset import PreparedDataset


def compute_end_hours(dataset: PreparedDataset, rows: np.ndarray) -> np.ndarray:
    """Return the end of each stay at the distinct, ascending `rows`.

    A stay with no `end_hours` ends at its last event or study, or at hour 0 if it has none after that. If the source
    states that all stays reach its horizon, it ends there.
    """
    end_hours, manifest = dataset.stays["end_hours"].to_numpy(float)[rows], dataset.manifest
    if manifest.stays_reach_cutoff and manifest.horizon is not None:
        return np.where(np.isnan(end_hours), manifest.horizon, end_hours)
    last_hours = np.zeros(len(dataset.stays))
    for block in group_rows_by_block(dataset, rows[np.isnan(end_hours)]):
        events = dataset.read_events(block, ("kind", "hours"))
        kind_codes, kinds = encode_categories(events["kind"], "")
        hours = events["hours"].to_numpy()
        mask = np.isfinite(hours) & ~np.isin(kinds, PERSISTENT_KINDS)[kind_codes]
        np.maximum.at(last_hours, events["stay"].to_numpy()[mask], hours[mask])
    study_rows = pd.Index(dataset.stays["stay_id"]).get_indexer(dataset.studies["stay_id"])
    study_hours = dataset.studies["hours"].to_numpy(float)
    mask = (study_rows >= 0) & np.isfinite(study_hours)
    np.maximum.at(last_hours, study_rows[mask], study_hours[mask])
    return np.where(np.isnan(end_hours), last_hours[rows], end_hours)
