"""The shape of a short series in one uint64, which is nearly invariant to rounding and to a change of unit."""

import numpy as np

MAX_POINT_COUNT = 16
_BITS_PER_POINT = 4
_MAX_LEVEL = 2**_BITS_PER_POINT - 1


def encode_shapes(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return a shape for each series, with each of its `values` as a level from 1 to `_MAX_LEVEL`.

    `ranks` is each value's index in its series. A monotonic series has the shape 0, because unrelated
    counters and running totals correlate.
    """
    starts, series = np.flatnonzero(ranks == 0), np.cumsum(ranks == 0) - 1
    steps = np.diff(values, prepend=0) * (ranks > 0)
    is_monotonic = ~(np.logical_or.reduceat(steps > 0, starts) & np.logical_or.reduceat(steps < 0, starts))
    offsets = values - np.minimum.reduceat(values, starts)[series]
    spans = np.where(is_monotonic, np.inf, np.maximum.reduceat(offsets, starts))
    levels = 1 + np.round(offsets / spans[series] * (_MAX_LEVEL - 1)).astype(np.uint64)
    return np.add.reduceat(levels << (ranks * _BITS_PER_POINT).astype(np.uint64), starts) * ~is_monotonic


def correlate_shapes(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation of each pair of nonzero shapes, which have equal point counts."""
    left, right = _decode_shapes(left), _decode_shapes(right)
    return np.nansum(left * right, axis=1)


def _decode_shapes(shapes: np.ndarray) -> np.ndarray:
    """Return a centred unit vector for each of `shapes`, padded with NaN."""
    shifts = np.arange(MAX_POINT_COUNT, dtype=np.uint64) * _BITS_PER_POINT
    levels = ((shapes[:, None] >> shifts) & _MAX_LEVEL).astype(np.float32)
    levels[levels == 0] = np.nan
    levels -= np.nanmean(levels, axis=1, keepdims=True)
    return levels / np.sqrt(np.nansum(levels**2, axis=1, keepdims=True))
