"""An outcome that a rule such as `lactate > 4` defines, with its last-value baseline."""

import numpy as np
import pandas as pd

from vitimm_core.concepts.units import is_rate_unit
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.errors import UserError, format_names
from vitimm_core.tasks.conditions import Rule
from vitimm_core.tasks.outcomes.base import PRE_ADMISSION_HOURS, Onsets
from vitimm_core.tasks.outcomes.comparison import resolve_condition
from vitimm_core.tasks.outcomes.records import iter_records
from vitimm_core.tasks.outcomes.time_search import count_preceding, drop_earlier_episodes, find_first_hours


def find_rule_onsets(cohort: Cohort, rule: Rule, cutoff: Cutoff) -> Onsets:
    """Return the time of each stay's first record that meets a condition of `rule`."""
    if any(len(conditions) > 1 for conditions in rule.alternatives):
        raise UserError(
            f"--outcome '{rule}' joins conditions with 'and', but two variables are seldom recorded at one time. "
            "Use 'or', or define the outcome in a file: --outcome NAME=FILE.py."
        )
    dataset, stay_count = cohort.dataset, len(cohort.dataset.stays)
    comparisons = [resolve_condition(condition, dataset, cutoff.get_schema(dataset)) for condition in rule.conditions]
    hours, (has_record, has_other_unit) = np.full(stay_count, np.nan), np.zeros((2, stay_count), bool)
    samples = pd.DataFrame({"stay": cohort.rows, "hours": cutoff.resolve_hours(cohort.rows, cohort.hours)})
    baseline_scores = {}
    for comparison in comparisons:
        last_values = np.full(len(samples), np.nan)
        concepts, variables = ([comparison.concept], ()) if comparison.concept else ((), comparison.variables)
        for block_rows, records in iter_records(dataset, cohort.stay_rows, concepts, variables):
            is_comparable = comparison.compute_unit_mask(records)
            is_same_quantity = _compute_rate_mask(records) == is_rate_unit(comparison.unit)
            has_other_unit[records["stay"][~is_comparable & is_same_quantity & records["value"].notna()]] = True
            records = records[is_comparable]
            block = slice(*np.searchsorted(cohort.rows, [block_rows[0], block_rows[-1] + 1]))
            last_values[block] = _find_last_visible_values(records, samples.iloc[block], cutoff)
            records = drop_earlier_episodes(records)
            has_record[records["stay"]] = True
            hours = np.fmin(hours, find_first_hours(records[comparison.compute_match_mask(records)], stay_count))
        if comparison.threshold is not None and not comparison.condition.is_negated:
            title = f"Last {comparison.condition.name}"
            title += f" ({comparison.describe()})" * (title in baseline_scores)
            baseline_scores[title] = comparison.convert_to_risks(last_values)
    names = " or ".join(dict.fromkeys(condition.name for condition in rule.conditions))
    definition = (
        f"The onset is the first record with {' or '.join(item.describe() for item in comparisons)}, from "
        f"{PRE_ADMISSION_HOURS:g} hours before the stay. Its time is that of the measurement, not of the result. "
        f"The variables are: {format_names([name for item in comparisons for name in item.variables], 8)}."
    )
    stay_counts = {f"Stays with no record of {names}, which are negative": int((~has_record[cohort.stay_rows]).sum())}
    if has_other_unit.any():
        stay_counts[f"Stays with records of {names} in a unit that cannot be compared"] = int(has_other_unit.sum())
    warnings = [
        f"The outcome does not read the variable '{name}', because it is not mapped to the concept {item.concept}."
        for item in comparisons
        for name in item.unread_variables
    ]
    return Onsets(hours, [definition], stay_counts=stay_counts, baseline_scores=baseline_scores, warnings=warnings)


def _compute_rate_mask(records: pd.DataFrame) -> np.ndarray:
    return np.array(list(map(is_rate_unit, records["unit"].cat.categories)))[records["unit"].cat.codes]


def _find_last_visible_values(records: pd.DataFrame, samples: pd.DataFrame, cutoff: Cutoff) -> np.ndarray:
    """Return the most recently measured value that each sample sees, or NaN. `records` is sorted by stay and time."""
    records = records[records["value"].notna()]
    if records.empty:
        return np.full(len(samples), np.nan)
    rows, hours, end_hours = (records[name].to_numpy() for name in ("stay", "hours", "end_hours"))
    visible_hours = cutoff.compute_visible_hours(hours, records["known_hours"].to_numpy())
    is_rate = _compute_rate_mask(records)
    visible_hours = np.where(is_rate, visible_hours, np.fmax(visible_hours, end_hours))  # an amount is known at its end
    order = np.lexsort([visible_hours, rows])
    positions = count_preceding(pd.DataFrame({"stay": rows[order], "hours": visible_hours[order]}), samples) - 1
    # The running maximum of `order` is the latest measurement so far, even where results arrive out of order.
    indices = np.maximum.accumulate(order)[positions]
    is_visible = (positions >= 0) & (rows[indices] == samples["stay"].to_numpy())
    is_visible &= cutoff.compute_lookback_mask(np.fmax(hours, end_hours)[indices], samples["hours"].to_numpy())
    return np.where(is_visible, records["value"].to_numpy()[indices], np.nan)
