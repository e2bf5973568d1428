"""Self-supervised auxiliary targets: statistics of each series, which an encoder regresses from the panel's pixels."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart, find_group_bounds

SAMPLED_TARGET_COUNT, _CUMULATIVE_TARGET_COUNT, _WAVEFORM_BIN_COUNT = 7, 2, 24


def compute_auxiliary_mask(layout: Layout) -> np.ndarray:
    """Return 1.0 where a target exists and 0.0 for padding, with shape (cell_count, slot_count * target_count)."""
    counts = _count_targets(layout)
    mask = np.zeros((layout.row_count * layout.column_count, layout.slot_count, counts.max()), np.float32)
    mask[layout.arrays.panel, layout.arrays.slot] = np.arange(counts.max()) < counts[:, None]
    return mask.reshape(len(mask), -1)


def compute_auxiliary_targets(charts: Sequence[ScaledChart], layout: Layout) -> np.ndarray:
    """Return the targets, with shape (len(charts), cell_count, slot_count * target_count). An empty series has zeros.

    A series of kind `samples` has its last, first and mean value, the mean of its second half, its minimum, maximum
    and count. A cumulative series has its final value and its start time. A waveform has its mean in 24 equal bins.
    """
    arrays, series_count, target_count = layout.arrays, len(layout.series), _count_targets(layout).max()
    table = np.zeros((len(charts) * series_count, max(target_count, SAMPLED_TARGET_COUNT)), np.float32)
    series = np.concatenate([chart.series for chart in charts]).astype(np.intp)
    rows = series + np.repeat(np.arange(len(charts)) * series_count, [len(chart.x) for chart in charts])
    x = np.concatenate([chart.x for chart in charts])
    y = np.nan_to_num(5 * (np.concatenate([chart.y for chart in charts]) - 0.5))
    is_waveform = arrays.is_waveform[series]
    if (mask := ~is_waveform).any():
        _write_point_statistics(table, rows[mask], x[mask], y[mask], np.tile(arrays.is_cumulative, len(charts)))
    if is_waveform.any():
        bins = np.minimum(x * _WAVEFORM_BIN_COUNT, _WAVEFORM_BIN_COUNT - 1).astype(np.intp)
        flat_indices = (rows * _WAVEFORM_BIN_COUNT + bins)[is_waveform]
        first, last = find_group_bounds(flat_indices)
        # Amplified, because a waveform stays close to its baseline.
        table.ravel()[flat_indices[first]] = 3 * np.add.reduceat(y[is_waveform], first) / (last - first + 1)
    targets = np.zeros((len(charts), layout.row_count * layout.column_count, layout.slot_count, target_count), "f4")
    targets[:, arrays.panel, arrays.slot] = table[:, :target_count].reshape(len(charts), series_count, target_count)
    return targets.reshape(*targets.shape[:2], -1)


def _count_targets(layout: Layout) -> np.ndarray:
    conditions = [layout.arrays.is_waveform, layout.arrays.is_cumulative]
    return np.select(conditions, [_WAVEFORM_BIN_COUNT, _CUMULATIVE_TARGET_COUNT], SAMPLED_TARGET_COUNT)


def _write_point_statistics(
    table: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray, is_cumulative_row: np.ndarray
) -> None:
    """`rows`, `x` and `y` have an entry for each point, and `is_cumulative_row` one for each row of `table`."""
    first, last = find_group_bounds(rows)
    point_counts, is_second_half, is_cumulative = last - first + 1, x >= 0.5, is_cumulative_row[rows[first]]
    second_half_counts = np.add.reduceat(is_second_half, first, dtype=int)
    columns = [
        np.where(is_cumulative, y[last] / 2 + 1.25, y[last]),
        np.where(is_cumulative, 2.5 * (1 - x[first]), y[first]),
        np.add.reduceat(y, first) / point_counts,
        np.add.reduceat(y * is_second_half, first) / np.maximum(second_half_counts, 1),
        np.minimum.reduceat(y, first),
        np.maximum.reduceat(y, first),
        np.log1p(point_counts) / 2,
    ]
    table[rows[first], :SAMPLED_TARGET_COUNT] = np.column_stack(columns)
