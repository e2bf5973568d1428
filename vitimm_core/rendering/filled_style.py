"""The `filled` style, for panels of one or a few patches, where anti-aliasing encodes sub-pixel values."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import BuildChartBatch, ChartBatch, ScaledChart
from vitimm_core.rendering.strokes import Strokes, compute_pixel_rows, compute_strokes

_MARGIN = 0.6
_HALF_LINE_WIDTH = 0.6
# The RGB amounts that each layer subtracts from the white background. Layers are summed, so that a patch embedding,
# which is linear, can separate them again.
_ABOVE_MEDIAN, _BELOW_MEDIAN, _LINE, _MARKER = (0, 120, 120), (120, 70, 0), (90, 90, 90), (110, 40, 110)
_CHUNK_PIXEL_COUNT = 300_000  # of the charts rasterized together, so that their layers stay in the CPU cache


class FilledStyle:
    """Fills the area between each series and its training median. `panel_size` is (width, height) in pixels."""

    def __init__(self, layout: Layout, panel_size: tuple[int, int]) -> None:
        self.layout, self.panel_size = layout, panel_size
        arrays, height = layout.arrays, panel_size[1]
        self.is_forward_filled = arrays.has_time_axis & ~arrays.is_waveform
        self.has_markers = ~(arrays.is_waveform | arrays.is_cumulative)
        self.rows = np.arange(height, dtype=np.float32)[:, None]
        self.chunk_size = max(_CHUNK_PIXEL_COUNT // (len(layout.series) * panel_size[0] * height), 1)
        medians = np.array([series.compute_height(series.median) for series in layout.series], np.float32)
        median_rows = compute_pixel_rows(medians, height, _MARGIN)
        self.below_median_coverage = np.clip(self.rows + 1 - median_rows, 0, 1)

        default_colours = np.array([_ABOVE_MEDIAN, _BELOW_MEDIAN, _LINE, _MARKER], np.float32)
        self.layer_colours = np.tile(default_colours, (len(layout.series), 1, 1))
        shares_panel = np.bincount(arrays.panel)[arrays.panel] > 1
        series_colours = 255 - 255 * np.array([series.colour for series in layout.series], np.float32)
        layer_opacities = np.array([0.3, 0.3, 0.7, 0.5], "f4")
        self.layer_colours[shares_panel] = series_colours[shares_panel, None] * layer_opacities[:, None]

    def rasterize_batch(self, charts: Sequence[ScaledChart], build_batch: BuildChartBatch) -> np.ndarray:
        """Return uint8 RGB pixels of shape (len(charts), row_count * panel height, column_count * panel width, 3)."""
        (width, height), layout = self.panel_size, self.layout
        images = np.full((len(charts), layout.row_count * height, layout.column_count * width, 3), 255, np.uint8)
        # One item is a panel's row of pixels, which is copied as a whole.
        row_dtype = np.dtype((np.void, width * 3))
        grid_rows = images.reshape(-1, height, layout.column_count, width * 3).view(row_dtype)[..., 0]
        for start in range(0, len(charts), self.chunk_size):
            batch = build_batch(charts[start : start + self.chunk_size])
            if len(batch.x):
                cell_indices, subtracted = self._compute_cell_colours(batch)
                np.subtract(255.5, subtracted, out=subtracted)
                pixels = subtracted.clip(0, 256, out=subtracted).astype(np.uint8, order="C")
                row, column = np.divmod(cell_indices, layout.column_count)
                grid_rows[row + start * layout.row_count, :, column] = pixels.view(row_dtype)[..., 0].T
        return images

    def _compute_cell_colours(self, batch: ChartBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the non-empty cells, counted through all charts of `batch`, and their colours.

        The colours are the amounts to subtract from white, with shape (height, cell_count, width * 3).
        """
        (width, height), layout, series = self.panel_size, self.layout, batch.line_series
        layers = self._compute_layers(compute_strokes(batch, self.panel_size, _MARGIN, self.is_forward_filled))
        line_cells = batch.line_charts * (layout.row_count * layout.column_count) + layout.arrays.panel[series]
        if layout.slot_count == 1:  # all series have the same colours
            # One product for each pixel row. A larger one would start BLAS threads, which then compete with torch's.
            return line_cells, (layers.transpose(1, 2, 0) @ self.layer_colours[0]).reshape(height, -1, width * 3)
        line_layers = layers.reshape(4, height, -1, width).transpose(2, 0, 1, 3).reshape(len(series), 4, -1)
        line_colours = line_layers.transpose(0, 2, 1) @ self.layer_colours[series]
        cell_indices, line_cells = np.unique(line_cells, return_inverse=True)
        colours = np.zeros((len(cell_indices), height * width, 3), np.float32)
        for cell, line in zip(line_cells.tolist(), line_colours, strict=True):
            colours[cell] += line
        return cell_indices, colours.reshape(-1, height, width * 3).transpose(1, 0, 2)

    def _compute_layers(self, strokes: Strokes) -> np.ndarray:
        """Return the fraction of each pixel that each layer covers, with shape (4, height, line_count * width).

        The lines are side by side, because NumPy is several times faster on long rows than on a panel's few pixels.
        """
        width, height = self.panel_size
        layers = np.empty((4, height, len(strokes.series) * width), np.float32)
        above, below, line, markers = layers
        np.subtract(self.rows + 1, strokes.middle.ravel(), out=above).clip(0, 1, out=above)
        above -= self.below_median_coverage[:, strokes.series].repeat(width, axis=1)
        np.negative(above, out=below)
        line[:] = self.rows + 1
        np.minimum(strokes.bottom.ravel() + _HALF_LINE_WIDTH, line, out=line)
        markers[:] = self.rows
        line -= np.maximum(strokes.top.ravel() - _HALF_LINE_WIDTH, markers, out=markers)
        layers[:3].clip(0, 1, out=layers[:3])
        layers[:3] *= strokes.coverage.ravel()
        markers[:] = self._compute_marker_layer(strokes).reshape(markers.shape)
        markers.clip(0, 1, out=markers)
        return layers

    def _compute_marker_layer(self, strokes: Strokes) -> np.ndarray:
        """Distribute each point over its four nearest pixels, with bilinear weights, and return the pixels' sums."""
        width, height = self.panel_size
        stride = len(strokes.series) * width
        mask = slice(None) if self.has_markers.all() else self.has_markers[strokes.series][strokes.line_indices]
        x, y = strokes.x[mask] - 0.5, strokes.y[mask] - 0.5
        column, row = x.astype(np.intp), y.astype(np.intp)
        dx, dy = x - column, y - row
        top_left = row * stride + strokes.line_indices[mask] * width + column
        pixel_indices = top_left + np.array([[0], [1], [stride], [stride + 1]])
        weights = np.array([1 - dy, dy])[:, None] * np.array([1 - dx, dx])
        return np.bincount(pixel_indices.ravel(), weights.ravel(), height * stride)
