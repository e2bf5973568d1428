"""Divides the samples into a few ranges of their cut-offs."""

import numpy as np

_MAX_EXACT_HOUR_COUNT = 12
_EDGE_HOURS = np.array([3, 6, 12, 24, 36, 48, 72, 120, 168, 336, 720], float)


def list_hour_edges(hours: np.ndarray) -> np.ndarray:
    """Return the ascending hours at which a new range starts. If there are few cut-offs, each is a range."""
    distinct_hours = np.unique(hours)
    if len(distinct_hours) <= _MAX_EXACT_HOUR_COUNT:
        return distinct_hours[1:]
    edges = _EDGE_HOURS
    if np.bincount(edges.searchsorted(hours, "right")).max() > len(hours) / 2:  # minutes or years, not days
        edges = np.quantile(hours, np.arange(1, 6) / 6)
    # Only one edge is kept between two cut-offs, so that no range is empty.
    counts_below, indices = np.unique(distinct_hours.searchsorted(edges), return_index=True)
    return edges[indices][(counts_below > 0) & (counts_below < len(distinct_hours))]


def group_by_hour(hours: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Return the mask of each range that `edges` delimit."""
    indices = np.searchsorted(edges, hours, "right")
    return [indices == index for index in range(len(edges) + 1)]
