"""Urine output over a trailing window, which KDIGO and SOFA share."""

import numpy as np
import pandas as pd

from vitimm_core.tasks.outcomes.records import Timelines
from vitimm_core.tasks.outcomes.time_search import count_preceding
from vitimm_core.tasks.sample_index import HOUR_DECIMALS

MAX_URINE_GAP_HOURS = 12.0
"""After a longer gap between two records, urine counts as uncharted and not as absent."""


def compute_urine_volumes(timelines: Timelines, window_hours: float) -> pd.DataFrame:
    """Return `stay`, `hours` and, as `value`, the mL in the `window_hours` up to each record of urine in the stay.

    A record's volume is spread evenly over the time since the previous record, or since the start of the stay. A
    window that reaches before the stay or into a gap of over `MAX_URINE_GAP_HOURS` has no row.
    """
    records = timelines.select_values("urine_output")
    records = records[(records["hours"] > 0) & (records["hours"] <= timelines.end_hours[records["stay"]])]
    records = records.groupby(["stay", "hours"], as_index=False)["value"].sum()
    hours, volumes = records["hours"].to_numpy(), records["value"].to_numpy()
    previous_hours = records.groupby("stay")["hours"].shift(fill_value=0).to_numpy()
    is_after_gap = np.round(hours - previous_hours, HOUR_DECIMALS) > MAX_URINE_GAP_HOURS
    charted_since = pd.Series(np.where(is_after_gap, hours, 0)).groupby(records["stay"]).cummax().to_numpy()
    first_indices = count_preceding(records, records, -window_hours)
    totals = records.groupby("stay")["value"].cumsum().to_numpy()
    fractions = (hours[first_indices] - (hours - window_hours)) / (hours - previous_hours)[first_indices]
    records["value"] = np.round(totals - totals[first_indices] + fractions * volumes[first_indices], 6)
    return records[np.round(hours - window_hours - charted_since, HOUR_DECIMALS) >= 0]
