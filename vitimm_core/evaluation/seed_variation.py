"""Intervals and tests that count two sources of variation: the sample of patients, and the training seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vitimm_core.evaluation.significance import Estimate

SIGNIFICANCE_LEVEL = 0.05
_MIN_P_VALUE = 1e-12


class VarianceComponent(NamedTuple):
    """An estimate of one part of a statistic's variance."""

    variance: float
    degrees_of_freedom: float


def estimate_seed_variance(*seed_values: np.ndarray) -> VarianceComponent | None:
    """Return the variance that seeds add to the mean of one array, or to the difference between two arrays' means.

    Each array has a metric's value for each seed. One with a single seed is assumed to vary as much as the other.
    The result is None if all have a single seed.
    """
    repeated = [values for values in seed_values if len(values) > 1]
    if not repeated:
        return None
    if len(repeated) < len(seed_values):
        variance = float(repeated[0].var(ddof=1)) * sum(1 / len(values) for values in seed_values)
        return VarianceComponent(variance, len(repeated[0]) - 1)
    # Welch's degrees of freedom fall to 1 with two seeds, which leaves no power. With equal counts, Student's are
    # exact for identical settings, and little affected by unequal variances.
    degrees = [len(values) - 1 for values in repeated]
    variance = sum(float(values.var(ddof=1)) / len(values) for values in repeated)
    return VarianceComponent(variance, sum(degrees) if len(set(degrees)) == 1 else min(degrees))


def compute_half_width(components: Sequence[VarianceComponent], level: float = SIGNIFICANCE_LEVEL) -> float:
    """Return the half-width of an interval that misses with a probability of at most `level`.

    Each component has its own t quantile. With Satterthwaite's pooled degrees of freedom instead, a few seeds that
    agree by chance would give an interval that is too narrow.
    """
    from scipy.special import stdtrit

    return math.sqrt(sum(variance * stdtrit(degrees, level / 2) ** 2 for variance, degrees in components))


def compute_component_test(
    difference: float, components: Sequence[VarianceComponent], comparison_count: int = 1
) -> tuple[Estimate, float | None]:
    """Return `difference` with its interval, and its p-value: below 0.05 exactly if the interval omits 0.

    Both have Bonferroni's correction for `comparison_count` tests.
    """
    from scipy.optimize import brentq

    if math.isnan(difference):
        return Estimate(None), None
    half_width = compute_half_width(components, SIGNIFICANCE_LEVEL / comparison_count)
    if not half_width > 1e-12:
        return Estimate(difference), 1.0 if difference == 0 else None

    def compute_excess(log_level: float) -> float:
        return compute_half_width(components, math.exp(log_level)) - abs(difference)

    lowest = math.log(_MIN_P_VALUE)
    log_p_value = lowest if compute_excess(lowest) <= 0 else brentq(compute_excess, lowest, 0) if difference else 0
    p_value = min(1.0, math.exp(log_p_value) * comparison_count)
    return Estimate(difference, difference - half_width, difference + half_width), p_value
