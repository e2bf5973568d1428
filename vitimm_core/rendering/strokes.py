"""Rasterizes charts' lines to a vertical extent in each pixel column. Both styles render from the result.

Rasterizing by column gives exact anti-aliasing for all series in one vectorized pass, at a cost that does not depend
on their sampling density.
"""

from typing import NamedTuple

import numpy as np

from vitimm_core.rendering.scaled_chart import ChartBatch, find_group_bounds


class Strokes(NamedTuple):
    """Coordinates are in pixels from a panel's top left corner. A line is a series that has points."""

    series: np.ndarray
    """Each line's index into `Layout.series`, with shape (line_count,)."""
    coverage: np.ndarray
    """The fraction of each column's width that each line spans, with shape (line_count, width)."""
    top: np.ndarray
    bottom: np.ndarray
    middle: np.ndarray
    """Each line's minimum, maximum and mean y in each column, with shape (line_count, width)."""
    line_indices: np.ndarray
    x: np.ndarray
    y: np.ndarray
    """Each point's line and coordinates, with shape (point_count,)."""


def compute_pixel_rows(heights: np.ndarray, panel_height: int, margin: float) -> np.ndarray:
    """Convert `heights` in [0, 1] to fractional rows from the top. `margin`, in pixels, keeps 0 and 1 visible."""
    return (panel_height - margin) - heights * (panel_height - 2 * margin)


def compute_strokes(
    batch: ChartBatch, panel_size: tuple[int, int], margin: float, is_forward_filled: np.ndarray
) -> Strokes:
    """Rasterize `batch` for panels of `panel_size` (width, height) pixels.

    `is_forward_filled` has shape (series_count,), and marks the series whose last value extends to the cut-off.
    """
    width, height = panel_size
    series, first, last = batch.line_series, batch.line_bounds[:-1], batch.line_bounds[1:] - 1
    line_indices = np.repeat(np.arange(len(series)), last - first + 1)
    x = batch.x * (width - 2 * margin) + margin
    y = compute_pixel_rows(batch.y, height, margin)

    # The lines are concatenated along x, so that one call interpolates all of them at the columns' edges.
    start, stop = x[first, None], x[last, None]
    offsets = np.arange(len(series))[:, None] * float(width)
    edges = np.arange(width + 1, dtype=np.float32)
    edge_y = np.interp(np.minimum(np.maximum(edges, start), stop) + offsets, x + line_indices * float(width), y)
    left, right = edge_y[:, :-1], edge_y[:, 1:]

    cutoff = (batch.cutoff_x * (width - 2 * margin) + margin).astype(x.dtype)
    filled_stop = np.where(is_forward_filled[series, None], cutoff[batch.line_charts, None], stop)
    clipped_edges = np.minimum(np.maximum(edges, start - 0.5), filled_stop + 0.5)
    coverage = clipped_edges[:, 1:] - clipped_edges[:, :-1]

    top, bottom = np.minimum(left, right, dtype=np.float32), np.maximum(left, right, dtype=np.float32)
    middle = (top + bottom) / 2
    point_columns = line_indices * width + x.astype(np.intp)
    first, last = find_group_bounds(point_columns)
    columns = point_columns[first]
    top.ravel()[columns] = np.minimum(top.ravel()[columns], np.minimum.reduceat(y, first))
    bottom.ravel()[columns] = np.maximum(bottom.ravel()[columns], np.maximum.reduceat(y, first))
    middle.ravel()[columns] = (middle.ravel()[columns] + np.add.reduceat(y, first)) / (last - first + 2)

    if (is_gap := np.isnan(middle)).any():
        coverage[is_gap] = top[is_gap] = bottom[is_gap] = middle[is_gap] = 0
    return Strokes(series, coverage, top, bottom, middle, line_indices, x, y)
