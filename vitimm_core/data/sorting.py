"""Sorts events by many keys at the cost of one, since few events share a stay, a time and a variable."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd


def compute_ranks(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the dense rank of each of `values`, with NaN last, and the number of ranks."""
    ranks, distinct_values = pd.factorize(values, sort=True, use_na_sentinel=False)
    return ranks, len(distinct_values)


def compute_sort_order(keys: np.ndarray, get_minor_keys: Callable[[np.ndarray], Sequence[np.ndarray]]) -> np.ndarray:
    """Return `np.lexsort([*minor_keys, keys])`, for int64 `keys` that are not negative.

    `get_minor_keys` returns the minor keys at some indices. It receives only those whose key is not unique.
    """
    index_bits = len(keys).bit_length()
    if len(keys) and int(keys.max()).bit_length() + index_bits < 64:
        order = keys << index_bits | np.arange(len(keys))
        order.sort()  # several times faster than a stable argsort
        sorted_keys = order >> index_bits
        order &= (1 << index_bits) - 1
    else:
        order = keys.argsort(kind="stable")
        sorted_keys = keys[order]
    is_repeat = np.r_[False, sorted_keys[1:] == sorted_keys[:-1], False]
    if len(positions := np.flatnonzero(is_repeat[1:] | is_repeat[:-1])):
        tied = order[positions]
        order[positions] = tied[np.lexsort([*get_minor_keys(tied), sorted_keys[positions]])]
    return order
