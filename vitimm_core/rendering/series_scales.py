"""The scales of all series of a layout as arrays, so that one vectorized pass scales all points of a chart."""

from collections.abc import Sequence

import numpy as np


class SeriesScales:
    """The methods take each point's index into `Layout.series`."""

    def __init__(self, knots: Sequence[tuple[np.ndarray, np.ndarray]], x_limits: Sequence[tuple[float, float]]) -> None:
        """Each argument has an item for each series. `knots` is `Layout.knots`."""
        self._x_starts, x_stops = np.array(x_limits, float).T.copy()
        self._x_spans = x_stops - self._x_starts
        segments = [np.empty((5, 0))]
        for index, (values, heights) in enumerate(knots):
            if len(values):
                with np.errstate(divide="ignore", invalid="ignore"):  # no value selects a segment of length 0
                    slopes = np.r_[0, np.diff(heights) / np.diff(values), 0]
                starts, origins, bases = np.r_[-np.inf, values], np.r_[values[0], values], np.r_[heights[0], heights]
                segments.append(np.array([np.full(len(starts), index), starts, slopes, origins, bases]))
        series, starts, self._slopes, self._origins, self._bases = np.hstack(segments)
        with np.errstate(over="ignore"):
            rounded_starts = starts.astype(np.float32)
        # Rounded up, a start is reached by the same float32 values as before.
        rounded_starts = np.where(rounded_starts < starts, np.nextafter(rounded_starts, np.inf), rounded_starts)
        self._segment_keys = _make_keys(series, rounded_starts)[1:]

    def scale_x(self, series: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return `x` as float32, from 0 at the panel's left edge to 1 at its right edge."""
        return ((x - self._x_starts[series]) / self._x_spans[series]).astype(np.float32)

    def compute_heights(self, series: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `np.interp` of each finite float32 value with its series' knots, which must exist, as float32."""
        segments = self._segment_keys.searchsorted(_make_keys(series, values), "right")
        with np.errstate(invalid="ignore"):
            heights = self._slopes[segments] * (values - self._origins[segments]) + self._bases[segments]
        return heights.astype(np.float32)


def _make_keys(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return integers that sort by series and then by the float32 `values`."""
    bits = (values + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
    return (series.astype(np.int64) << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF))
