"""The alarm metrics of a model that predicts at several cut-offs of a stay. docs/report.md defines them."""

from typing import Self

import numpy as np
import pandas as pd

from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.tasks.weighted_metrics import ClusterWeights, Metrics, compute_ratio

_ODDS_FACTORS = (0.5, 1, 2, 4, 8)
_HOURS_PER_DAY = 24


class AlarmEvaluator:
    """The events of one binary output. An alarm is a sample whose risk is at or above a threshold.

    Every array has an item for each row of `result`. An event, like a stay, is represented by its first row.
    """

    def __init__(self, result: EvaluationResult, output: int, interval_hours: float) -> None:
        """`interval_hours` is the time that a stay's last cut-off covers."""
        self.output, self.scores, labels = output, result.scores[:, output], result.targets[:, output]
        self.is_positive, self.is_negative = labels == 1, labels == 0
        rows = _sort_by_stay(result).assign(is_positive=pd.Series(self.is_positive))
        rows = rows[~np.isnan(labels)[rows.index]]
        starts_run = rows["stay"].diff().ne(0) | ~rows["is_positive"].shift(fill_value=False)
        positives = rows.assign(event=starts_run.cumsum())[rows["is_positive"]]
        onsets = result.stays["onset_hours"] if has_onsets(result) else pd.Series(np.nan, range(len(labels)))
        onsets = onsets.astype(float).reset_index(drop=True)
        positive_onsets = onsets[positives.index].fillna(positives.groupby("event")["hours"].transform("max"))
        self._candidates = positives.assign(lead=positive_onsets - positives["hours"]).query("lead >= 0")
        self._event_rows = self._candidates.drop_duplicates("event").reset_index().set_index("event")["index"]
        self.is_event = self._mark_rows(self._event_rows)

        by_stay = rows.assign(has_event=rows["is_positive"] | onsets.notna(), score=pd.Series(self.scores))
        stays = by_stay.reset_index().groupby("stay")
        first_rows, spans = stays["index"].first(), stays["hours"].max() - stays["hours"].min()
        self.is_event_free_stay = self._mark_rows(first_rows[~stays["has_event"].any()])
        self._days, self._max_scores = np.zeros((2, len(labels)))
        self._days[first_rows] = (spans + interval_hours) / _HOURS_PER_DAY
        self._max_scores[first_rows] = stays["score"].max()

    @classmethod
    def list_for_outputs(cls, result: EvaluationResult) -> list[Self]:
        """Return one for each output that has a threshold, or nothing if no stay has two cut-offs."""
        if not result.has_several_cutoffs or not result.calibration.thresholds:
            return []
        gaps = _sort_by_stay(result).groupby("stay")["hours"].diff().dropna()
        return [cls(result, output, gaps.median()) for output in range(len(result.task.outputs)) if len(gaps)]

    def compute_lead_hours(self, threshold: float) -> np.ndarray:
        """Return the time from each event's first alarm to its onset. It is NaN for a missed event and other rows."""
        leads = self._candidates[self.scores[self._candidates.index] >= threshold].groupby("event")["lead"].max()
        lead_hours = np.full(len(self.scores), np.nan)
        lead_hours[self._event_rows[leads.index]] = leads
        return lead_hours

    def build_fractions(self, threshold: float) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the masks of the numerator and of the denominator of each metric that is a fraction."""
        is_alarm = (self.scores >= threshold) & (self.is_positive | self.is_negative)
        is_stay_alarmed = self.is_event_free_stay & (self._max_scores >= threshold)
        return {
            "event_recall": (~np.isnan(self.compute_lead_hours(threshold)), self.is_event),
            "alarm_precision": (is_alarm & self.is_positive, is_alarm),
            "event_free_stays_alarmed": (is_stay_alarmed, self.is_event_free_stay),
        }

    def compute_metrics(self, threshold: float, weights: ClusterWeights | None = None) -> Metrics:
        """Return each metric for each resample of `weights`; by default, for the rows as they are."""
        if weights is None:
            weights = ClusterWeights(np.zeros(len(self.scores), int), np.ones((1, 1)))
        metrics = {name: compute_ratio(*masks, weights) for name, masks in self.build_fractions(threshold).items()}
        is_false_alarm = self.is_negative & (self.scores >= threshold)
        return metrics | {
            "median_lead_hours": _compute_median(self.compute_lead_hours(threshold), weights),
            "false_alarms_per_patient_day": compute_ratio(is_false_alarm, self._days, weights),
        }

    @property
    def patient_days(self) -> float:
        return float(self._days.sum())

    def _mark_rows(self, rows: pd.Series) -> np.ndarray:
        return np.bincount(rows.to_numpy(int), minlength=len(self.scores)) > 0


def has_onsets(result: EvaluationResult) -> bool:
    """Return whether the events' times are known. Otherwise an event is at its last positive cut-off."""
    return "onset_hours" in result.stays and len(result.task.outputs) == 1


def list_alarm_thresholds(result: EvaluationResult, output: int) -> dict[str, float]:
    """Return ascending thresholds by their origin. None of them depends on a test label."""
    threshold = result.calibration.thresholds[output]
    thresholds = {
        "run" if factor == 1 else f"run, odds × {factor:g}": factor * threshold / (1 + (factor - 1) * threshold)
        for factor in (_ODDS_FACTORS if len(result.task.outputs) == 1 else [1])
    }
    if result.utility:
        thresholds["utility"] = result.utility.threshold
    return dict(sorted(thresholds.items(), key=lambda item: item[1]))


def _sort_by_stay(result: EvaluationResult) -> pd.DataFrame:
    """Return `hours` and `stay`, a code that differs between seeds. The index has each row's position in `result`."""
    keys = result.stays.filter(["seed", "stay_id"])
    stay_codes = keys.groupby(list(keys.columns), sort=False).ngroup().to_numpy()
    return pd.DataFrame({"stay": stay_codes, "hours": result.stays["hours"].to_numpy()}).sort_values(["stay", "hours"])


def _compute_median(values: np.ndarray, weights: ClusterWeights) -> np.ndarray:
    """Return the weighted median of the `values` that are not NaN, for each resample."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    if not len(order):
        return np.full(weights.table.shape[1], np.nan)
    counts = weights.table[weights.clusters[order]].cumsum(axis=0)
    lower, upper = (
        values[order][compare(counts, counts[-1] / 2).argmax(axis=0)] for compare in (np.greater_equal, np.greater)
    )
    return np.where(counts[-1] > 0, (lower + upper) / 2, np.nan)
