"""The SOFA score (Vincent et al., Intensive Care Med 1996;22:707), as a step function of time."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from vitimm_core.concepts.units import is_rate_unit
from vitimm_core.tasks.outcomes.records import Timelines
from vitimm_core.tasks.outcomes.time_search import find_last_values, find_window_bounds, merge_intervals
from vitimm_core.tasks.outcomes.urine import compute_urine_volumes
from vitimm_core.tasks.sample_index import HOUR_DECIMALS

GCS_PARTS = ("gcs_eye", "gcs_verbal", "gcs_motor")
# For each drug: its lowest score, and the rates in mcg/kg/min above which it gains a point.
_DRUG_SCALES = {
    "dobutamine": (2, []),
    "dopamine": (2, [5, 15]),
    "epinephrine": (3, [0.1]),
    "norepinephrine": (3, [0.1]),
}
ORGAN_MEASUREMENTS = {
    **{name: (name,) for name in ("pao2", "fio2", "platelets", "bilirubin", "mean_bp", "creatinine")},
    "gcs": ("gcs", *GCS_PARTS),
}
"""What SOFA cannot do without: for each measurement, the concepts of which any supplies it."""
SOFA_CONCEPTS = (*ORGAN_MEASUREMENTS, *GCS_PARTS, *_DRUG_SCALES, "mechanical_ventilation", "urine_output")

_WINDOW_HOURS = 24.0
_FIO2_MATCH_HOURS = 2.0
_ROOM_AIR_FIO2 = 21.0
_MAX_VENTILATION_AGE_HOURS = 24.0
_MAX_RATE_AGE_HOURS = 4.0
_MIN_INFUSION_HOURS = 1.0
_SCORE_LEVELS = (1, 2, 3, 4)


def score_organs(timelines: Timelines) -> dict[str, pd.DataFrame]:
    """Return each organ's findings: `stay`, `hours`, `end_hours` and `score`, which is 0 to 4."""
    select = timelines.select_values
    platelets, bilirubin, pressures, creatinine = map(select, ("platelets", "bilirubin", "mean_bp", "creatinine"))
    gcs, urine = _read_gcs(timelines), compute_urine_volumes(timelines, 24)
    findings = {
        "respiration": [_score_respiration(timelines)],
        "coagulation": [_build_findings(platelets, _count_below(platelets["value"], [20, 50, 100, 150]))],
        "liver": [_build_findings(bilirubin, _count_reached(bilirubin["value"], [1.2, 2, 6, 12]))],
        "circulation": [_build_findings(pressures, _count_below(pressures["value"], [70])), _score_drugs(timelines)],
        "nervous system": [_build_findings(gcs, _count_below(gcs["value"], [6, 10, 13, 15]))],
        "kidneys": [
            _build_findings(creatinine, _count_reached(creatinine["value"], [1.2, 2, 3.5, 5])),
            _build_findings(urine, np.array([0, 3, 4])[_count_below(urine["value"], [200, 500])]),
        ],
    }
    return {organ: pd.concat(frames, ignore_index=True) for organ, frames in findings.items()}


def compute_score_steps(organ_findings: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the sum of each organ's worst score in the last 24 hours: `value` holds from `hours` to the next row.

    It is 0 before a stay's first row. An organ scores one point for each level that a recent finding reaches.
    """
    changes = []
    for findings in organ_findings:
        for level in _SCORE_LEVELS:
            reached = findings[findings["score"] >= level]
            periods = merge_intervals(reached.assign(end_hours=reached["end_hours"] + _WINDOW_HOURS))
            for column, change in (("hours", 1), ("end_hours", -1)):
                hours = periods[column].round(HOUR_DECIMALS)
                changes.append(pd.DataFrame({"stay": periods["stay"], "hours": hours, "value": change}))
    steps = pd.concat(changes).groupby(["stay", "hours"], as_index=False)["value"].sum()
    return steps.assign(value=steps["value"].cumsum())  # each stay's changes sum to 0


def _build_findings(records: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    return records[["stay", "hours"]].assign(end_hours=records["hours"], score=scores)


def _count_reached(values: pd.Series | np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """Return how many of the ascending `limits` each value reaches. Rounding undoes the error of a unit conversion."""
    return np.searchsorted(limits, np.round(np.asarray(values, float), 2), "right")


def _count_below(values: pd.Series | np.ndarray, limits: Sequence[float]) -> np.ndarray:
    return len(limits) - _count_reached(values, limits)


def _read_gcs(timelines: Timelines) -> pd.DataFrame:
    """Return the recorded totals, and the sums of three parts that were recorded together."""
    parts = timelines.select_values(*GCS_PARTS).drop_duplicates(["stay", "hours", "concept"])
    sums = parts.groupby(["stay", "hours"], as_index=False).agg(value=("value", "sum"), part_count=("value", "size"))
    return pd.concat([timelines.select_values("gcs"), sums[sums["part_count"] == len(GCS_PARTS)]], ignore_index=True)


def _score_respiration(timelines: Timelines) -> pd.DataFrame:
    """Each PaO2 takes the last FiO2 of the 2 hours before it, else the first of the 2 hours after it, else room air."""
    pao2, fio2 = timelines.select_values("pao2"), timelines.select_values("fio2")
    starts, stops = find_window_bounds(fio2, pao2, 0, _FIO2_MATCH_HOURS)
    later_values = np.where(stops > starts, np.r_[fio2["value"], np.nan][starts], _ROOM_AIR_FIO2)
    earlier_values = find_last_values(fio2, pao2, _FIO2_MATCH_HOURS)
    ratios = 100 * pao2["value"] / np.where(np.isnan(earlier_values), later_values, earlier_values)

    states = timelines.select_values("mechanical_ventilation")
    is_interval = states["end_hours"].notna()
    periods = merge_intervals(states[is_interval & (states["value"] > 0)])
    period_ends = find_last_values(periods.assign(value=periods["end_hours"]), pao2, 1e9)
    is_ventilated = find_last_values(states[~is_interval], pao2, _MAX_VENTILATION_AGE_HOURS) > 0
    is_ventilated |= period_ends >= pao2["hours"].to_numpy()
    return _build_findings(pao2, np.minimum(_count_below(ratios, [100, 200, 300, 400]), np.where(is_ventilated, 4, 2)))


def _score_drugs(timelines: Timelines) -> pd.DataFrame:
    """Return the periods in which a score holds for at least an hour. An unknown rate scores the drug's lowest."""
    infusions = _read_infusions(timelines)
    scores = np.zeros(len(infusions), int)
    for drug, (lowest_score, limits) in _DRUG_SCALES.items():
        is_drug = (infusions["concept"] == drug).to_numpy()
        scores[is_drug] = lowest_score + np.searchsorted(limits, infusions["rate"][is_drug].fillna(0).round(4))
    periods = pd.concat([merge_intervals(infusions[scores >= level]).assign(score=level) for level in _SCORE_LEVELS])
    return periods[(periods["end_hours"] - periods["hours"]).round(HOUR_DECIMALS) >= _MIN_INFUSION_HOURS]


def _read_infusions(timelines: Timelines) -> pd.DataFrame:
    """Return the intervals of `_DRUG_SCALES` with `rate` in mcg/kg/min, which is NaN if it cannot be computed.

    A rate with no end holds until the drug's next rate. An amount over an interval is read if the drug has no rates.
    """
    records = timelines.select_values(*_DRUG_SCALES)
    units, keys = records["unit"].astype(str), [records["stay"], records["concept"]]
    is_rate = units.map({unit: is_rate_unit(unit) for unit in units.unique()}).astype(bool)
    next_hours = records["hours"].where(is_rate).groupby(keys).shift(-1).groupby(keys).bfill()
    implied_ends = np.fmin(next_hours, records["hours"] + _MAX_RATE_AGE_HOURS).where(is_rate)
    end_hours = records["end_hours"].fillna(implied_ends)
    weights, minutes = timelines.weights[records["stay"]], 60 * (end_hours - records["hours"])
    divisors = {"mcg/kg/min": 1, "mcg/min": weights, "mg/kg": minutes / 1000, "mg": weights * minutes / 1000}
    rates = records["value"] / np.select([units == unit for unit in divisors], list(divisors.values()), np.nan)
    is_used = (records["value"] > 0) & (minutes > 0) & (is_rate | ~is_rate.groupby(keys).transform("any"))
    return records.assign(end_hours=end_hours, rate=rates)[is_used]
