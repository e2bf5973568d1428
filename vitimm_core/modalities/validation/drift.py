"""Statistical tests for a shift in an input's scale or coverage between the training stays and new stays.

The thresholds are looser for few stays, because one patient can have extreme values or lack a laboratory test.
"""

import numpy as np

from vitimm_core.data.input_schema import ValueRange

MIN_COMMON_COVERAGE = 0.5
MIN_STAY_COUNT = 5
LARGE_STAY_COUNT = 20
MIN_RENAMED_COVERAGE = 0.2
_MIN_SHIFT_STAY_COUNT = 50


def has_other_scale(stay_medians: np.ndarray, expected: ValueRange) -> bool:
    """Return whether an input seems to be in another unit. `stay_medians` is its median magnitude in each new stay."""
    if not len(stay_medians):
        return False
    if np.mean(_find_impossible_values(stay_medians, expected)) >= 0.25:
        return True
    percentile_1, percentile_5, expected_median, percentile_95, percentile_99 = expected.stay_percentiles
    median = float(np.median(stay_medians))
    factor = max(median / expected_median, expected_median / median)
    # Skips a device setting with one dominant value, such as PEEP, which may differ between hospitals.
    if len(stay_medians) >= _MIN_SHIFT_STAY_COUNT and percentile_5 < expected_median < percentile_95:
        outside_fraction = max(np.mean(stay_medians < percentile_5), np.mean(stay_medians > percentile_95))
        if factor >= 1.4 and outside_fraction >= 2 / 3:
            return True
    if len(stay_medians) >= LARGE_STAY_COUNT:
        return (factor >= 2 and not percentile_1 <= median <= percentile_99) or (
            factor >= 2.5 and not percentile_5 <= median <= percentile_95
        )
    is_outside = (stay_medians < expected.minimum) | (stay_medians > expected.maximum)
    return len(stay_medians) >= MIN_STAY_COUNT and factor >= 8 and np.mean(is_outside) >= 0.8


def _find_impossible_values(stay_medians: np.ndarray, expected: ValueRange) -> np.ndarray:
    """Return a mask of implausible values, such as a creatinine of 88 mg/dL or a temperature of 98 °C."""
    _, percentile_5, median, percentile_95, _ = expected.stay_percentiles
    # A tightly regulated variable, such as temperature or pH, but not a device setting with one dominant value.
    if expected.maximum < 1.3 * expected.minimum and percentile_5 < median < percentile_95:
        return (stay_medians > 2.5 * median) | (stay_medians < median / 2.5)
    # A heavy-tailed variable, such as troponin, must also exceed its training range by a wide margin on a log scale.
    # The lower bound is wider, because counts such as white cells fall almost to zero.
    upper_bound = median * max(30, (expected.maximum / median) ** 1.6)
    lower_bound = median * min(1 / 60, (expected.minimum / median) ** 3)
    return (stay_medians > upper_bound) | (stay_medians < lower_bound)


def fills_coverage_gap(
    present_count: int, unknown_count: int, both_count: int, stay_count: int, coverage: float
) -> bool:
    """Return whether an input's `coverage` fell by a third, and an unknown variable replaces it in the other stays.

    Of `stay_count` stays, `present_count` have the input, `unknown_count` the variable, and `both_count` both.
    """
    gap_count, unknown_fraction = coverage * stay_count - present_count, unknown_count / stay_count
    if not (
        coverage >= MIN_RENAMED_COVERAGE
        and gap_count >= coverage * stay_count / 3
        and unknown_count - both_count >= gap_count / 2
        and both_count <= unknown_fraction * present_count / 4
    ):
        return False
    from scipy.stats import hypergeom  # takes a second

    return bool(hypergeom.cdf(both_count, stay_count, unknown_count, present_count) < 1e-3)


def is_missing(present_count: int, stay_count: int, coverage: float, may_be_renamed: bool = False) -> bool:
    """Return whether too few of `stay_count` stays have an input that the fraction `coverage` of training stays had.

    `may_be_renamed` says that the data has a frequent variable which the training stays did not have.
    """
    if present_count > (0.1 if may_be_renamed else 0.02) * coverage * stay_count:
        return False
    if coverage < (MIN_RENAMED_COVERAGE if may_be_renamed else MIN_COMMON_COVERAGE):
        return False
    from scipy.special import bdtr

    probability = bdtr(present_count, stay_count, coverage)
    return bool(probability < 0.02 if may_be_renamed else stay_count >= MIN_STAY_COUNT and probability < 1e-4)
