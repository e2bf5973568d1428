"""The time axis of the panel transformer: it ends at the cut-off, and is logarithmic in the hours before it.

So a pixel column means the same hours at every cut-off, and the latest hours get the most columns.
"""

import numpy as np

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ChartBatch

AXIS_HOURS = 48.0
_MIN_WINDOW_HOURS = 4.0
_LINEAR_FRACTION = 1 / 12  # of the axis's hours: the axis is about linear up to this age


class LogarithmicTimeAxis:
    """It spans `AXIS_HOURS`, unless the window is longer or very short; then it spans the window."""

    def __init__(self, layout: Layout) -> None:
        self._has_time_axis = layout.arrays.has_time_axis
        window = next((panel.x_limits[1] for panel in layout.panels if panel.has_time_axis), AXIS_HOURS)
        window_fraction = window / AXIS_HOURS if _MIN_WINDOW_HOURS <= window <= AXIS_HOURS else 1.0
        self._age_factor = np.float32(window_fraction / _LINEAR_FRACTION)

    def transform(self, batch: ChartBatch) -> ChartBatch:
        """Return `batch` with the x of each point of a time axis moved, and with the cut-off at the right edge."""
        point_counts = np.diff(batch.line_bounds)
        cutoff_x = batch.cutoff_x.astype(np.float32)[batch.line_charts].repeat(point_counts)
        ages = np.maximum(cutoff_x - batch.x, 0) * self._age_factor
        x = np.maximum(1 - np.log1p(ages) / np.log1p(np.float32(1 / _LINEAR_FRACTION)), 0)
        x = np.where(self._has_time_axis[batch.line_series].repeat(point_counts), x, batch.x)
        return batch._replace(x=x, cutoff_x=np.ones(len(batch.cutoff_x)))
