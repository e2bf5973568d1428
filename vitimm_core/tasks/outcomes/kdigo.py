"""The outcome `aki`: acute kidney injury of any stage, by KDIGO (Kidney Int Suppl 2012;2:1)."""

import numpy as np
import pandas as pd

from vitimm_core.data.cohort import Cohort
from vitimm_core.tasks.outcomes.base import PRE_ADMISSION_HOURS, Onsets
from vitimm_core.tasks.outcomes.records import Timelines, iter_timelines, list_concepts, require_concepts
from vitimm_core.tasks.outcomes.time_search import count_preceding, drop_earlier_episodes, find_first_hours
from vitimm_core.tasks.outcomes.urine import MAX_URINE_GAP_HOURS, compute_urine_volumes

KDIGO_CONCEPTS = ("creatinine", "urine_output")
_TOLERANCE = 0.001  # in mg/dL. KDIGO equates 0.3 mg/dL with 26.5 µmol/L, which converts to 0.2998.
_OLIGURIA_HOURS = 6.0


def find_aki_onsets(cohort: Cohort) -> Onsets:
    """Return the first time at which either criterion of KDIGO is met. Urine is optional, and its absence is stated."""
    dataset, stay_count = cohort.dataset, len(cohort.dataset.stays)
    require_concepts(dataset, "aki", {"creatinine": ["creatinine"]})
    hours, no_creatinine_count, no_urine_count = np.full(stay_count, np.nan), 0, 0
    for timelines in iter_timelines(dataset, cohort.stay_rows, KDIGO_CONCEPTS):
        creatinine, rates = timelines.select_values("creatinine"), compute_urine_rates(timelines)
        for records in (drop_earlier_episodes(select_creatinine_rises(creatinine)), select_oliguria(rates)):
            hours = np.fmin(hours, find_first_hours(records, stay_count))
        no_creatinine_count += len(timelines.rows) - int((creatinine["stay"].value_counts() > 1).sum())
        no_urine_count += len(timelines.rows) - rates["stay"].nunique()
    definition = [
        "The onset is the first sign of acute kidney injury of any stage, by KDIGO: a creatinine that is at least "
        "0.3 mg/dL above its minimum in the previous 48 hours, or 1.5 times its minimum in the previous 7 days. "
        f"It counts when it is sampled, from {PRE_ADMISSION_HOURS:g} hours before the stay."
    ]
    stay_counts, warnings = {"Stays with fewer than two creatinine values": no_creatinine_count}, []
    if no_urine_count < len(cohort.stay_rows):
        definition.append(
            f"A mean urine output under 0.5 mL/kg/h over {_OLIGURIA_HOURS:g} hours of the stay is an onset too. "
            f"It needs a weight, and records at most {MAX_URINE_GAP_HOURS:g} hours apart."
        )
        stay_counts["Stays with no weight or too few records of urine"] = no_urine_count
    else:
        lacking = "weights with enough records of urine" if "urine_output" in list_concepts(dataset) else "urine_output"
        warnings = [f"AKI is defined by creatinine alone, because the data has no {lacking}."]
    return Onsets(hours, definition + warnings, stay_counts=stay_counts, warnings=warnings)


def select_creatinine_rises(creatinine: pd.DataFrame) -> pd.DataFrame:
    """Return the records of `creatinine` (mg/dL, sorted by stay and time) that meet KDIGO's criterion."""
    values = creatinine["value"].to_numpy()
    stops = count_preceding(creatinine, creatinine, side="left")

    def compute_prior_minima(window_hours: float) -> np.ndarray:
        starts = count_preceding(creatinine, creatinine, -window_hours, "left")
        minima = np.minimum.reduceat(np.r_[values, np.inf], np.column_stack([starts, stops]).ravel())[::2]
        return np.where(starts < stops, minima, np.inf)

    thresholds = np.minimum(compute_prior_minima(48) + 0.3, compute_prior_minima(7 * 24) * 1.5)
    return creatinine[values >= thresholds - _TOLERANCE]


def compute_urine_rates(timelines: Timelines) -> pd.DataFrame:
    """Return, as `value`, the mean urine output in mL/kg/h over the last 6 hours, wherever it is known."""
    volumes = compute_urine_volumes(timelines, _OLIGURIA_HOURS)
    rates = volumes["value"] / timelines.weights[volumes["stay"]] / _OLIGURIA_HOURS
    return volumes.assign(value=rates.round(9)).dropna(subset="value")


def select_oliguria(rates: pd.DataFrame) -> pd.DataFrame:
    return rates[rates["value"] < 0.5]
