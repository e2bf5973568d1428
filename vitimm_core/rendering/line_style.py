"""The `lines` style of the paper: thin coloured lines with markers, in bordered panels, with dashed red guides."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.chart import Marker
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import BuildChartBatch, ScaledChart
from vitimm_core.rendering.strokes import Strokes, compute_pixel_rows, compute_strokes

_MARGIN = 2.5
_HALF_LINE_WIDTH = 0.5
_CHUNK_PIXEL_COUNT = 300_000  # of the charts rasterized together, so that their arrays stay in the CPU cache
_MARKER_BITMAPS: dict[Marker, str] = {
    "star": "..... ..#.. .###. ..#.. .....",
    "circle": "..... .###. .###. .###. .....",
    "plus": "..#.. ..#.. ##### ..#.. ..#..",
    "triangle": "..... ##### .###. ..#.. .....",
    "x": "#...# .#.#. ..#.. .#.#. #...#",
    "octagon": ".###. ##### ##### ##### .###.",
    "square": "####. ####. ####. ####. .....",
    "cross": "##.## .###. ..#.. .###. ##.##",
    "hexagon": "..#.. ##### ##### ##### ..#..",
}
_PIXEL_DTYPE = np.dtype((np.void, 3))  # copying whole pixels is several times faster than copying their channels


class LineStyle:
    """Addresses pixels by their index in the flattened image. `panel_size` is (width, height) in pixels."""

    def __init__(self, layout: Layout, panel_size: tuple[int, int]) -> None:
        self.layout, self.panel_size = layout, panel_size
        self.stride = layout.column_count * panel_size[0]
        row, column = np.divmod(layout.arrays.panel, layout.column_count)
        self.panel_offsets = row * panel_size[1] * self.stride + column * panel_size[0]
        """For each series, the index of its panel's top left pixel."""
        self.background = self._render_background()
        self.chunk_size = max(_CHUNK_PIXEL_COUNT // (self.background.size // 3), 1)
        self.is_forward_filled = np.zeros(len(layout.series), bool)

        colours = np.array([series.colour for series in layout.series]) * 255
        palette = 255.5 - (255 - colours[:, None]) * np.linspace(0, 1, 256)[:, None]
        self.palette = palette.astype(np.uint8).view(_PIXEL_DTYPE).ravel()
        """Each series' colour over white, at index 256 * series index + opacity."""
        offsets = [self._compute_marker_offsets(series.marker) for series in layout.series]
        self.marker_offsets = np.array([np.resize(marker, max(map(len, offsets))) for marker in offsets])

    def rasterize_batch(self, charts: Sequence[ScaledChart], build_batch: BuildChartBatch) -> np.ndarray:
        """Return uint8 RGB pixels of shape (len(charts), row_count * panel height, column_count * panel width, 3)."""
        images = self.background[None].repeat(len(charts), axis=0)
        for start in range(0, len(charts), self.chunk_size):
            batch = build_batch(charts[start : start + self.chunk_size])
            if len(batch.x):
                pixels = images[start : start + self.chunk_size].view(_PIXEL_DTYPE).ravel()
                strokes = compute_strokes(batch, self.panel_size, _MARGIN, self.is_forward_filled)
                line_offsets = self.panel_offsets[strokes.series] + batch.line_charts * (self.background.size // 3)
                self._render_lines(pixels, strokes, line_offsets)
                if not self.layout.arrays.is_waveform.all():
                    self._render_markers(pixels, strokes, line_offsets)
        return images

    def _render_lines(self, pixels: np.ndarray, strokes: Strokes, line_offsets: np.ndarray) -> None:
        """Write one vertical run of pixels for each line and column, so that no other pixel is visited.

        `line_offsets` has, for each line, the index into `pixels` of its panel's top left pixel.
        """
        line, column = np.nonzero(strokes.coverage)
        series = strokes.series[line].astype(np.intp)
        top, bottom = strokes.top[line, column] - _HALF_LINE_WIDTH, strokes.bottom[line, column] + _HALF_LINE_WIDTH
        first_rows = top.astype(np.intp)
        lengths = np.ceil(bottom).astype(np.intp) - first_rows
        ends = lengths.cumsum()
        starts = ends - lengths

        opacity = strokes.coverage[line, column] * 255
        colour_indices = np.repeat(series * 256 + opacity.astype(np.intp), lengths)
        colour_indices[starts] = series * 256 + (opacity * (first_rows + 1 - top)).astype(np.intp)
        colour_indices[ends - 1] = series * 256 + (opacity * (bottom - (first_rows + lengths - 1))).astype(np.intp)
        offsets = np.repeat(line_offsets[line] + column + (first_rows - starts) * self.stride, lengths)
        pixels[offsets + np.arange(len(offsets)) * self.stride] = self.palette[colour_indices]

    def _render_markers(self, pixels: np.ndarray, strokes: Strokes, line_offsets: np.ndarray) -> None:
        mask = ~self.layout.arrays.is_waveform[strokes.series][strokes.line_indices]
        line = strokes.line_indices[mask]
        series = strokes.series[line]
        centres = line_offsets[line] + strokes.y[mask].astype(int) * self.stride + strokes.x[mask].astype(int)
        pixels[centres[:, None] + self.marker_offsets[series]] = self.palette[series * 256 + 255, None]

    def _compute_marker_offsets(self, marker: Marker) -> np.ndarray:
        rows, columns = np.nonzero([[cell == "#" for cell in row] for row in _MARKER_BITMAPS[marker].split()])
        return (rows - 2) * self.stride + columns - 2

    def _render_background(self) -> np.ndarray:
        (width, height), layout = self.panel_size, self.layout
        image = np.full((layout.row_count * height, self.stride, 3), 255, np.uint8)
        dash_columns = np.flatnonzero(np.arange(width) % 5 < 3)
        for series, panel_offset in zip(layout.series, self.panel_offsets, strict=True):
            if series.slot == 0 and series.values:
                heights = np.array([series.compute_height(guide) for guide in layout.panels[series.panel].guides])
                for row in compute_pixel_rows(heights, height, _MARGIN).astype(int):
                    image.reshape(-1, 3)[panel_offset + row * self.stride + dash_columns] = (255, 70, 70)
        image[::height] = image[:, ::width] = image[-1] = image[:, -1] = 0
        return image
