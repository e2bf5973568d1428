"""Renders a scaled chart to the model's pixels."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.config.vision import VisionConfig
from vitimm_core.errors import UserError
from vitimm_core.limits import check_limit
from vitimm_core.rendering.filled_style import FilledStyle
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.line_style import LineStyle
from vitimm_core.rendering.scaled_chart import ChartBatch, ScaledChart
from vitimm_core.rendering.series_matching import ONSET_HEIGHTS
from vitimm_core.rendering.time_axis import LogarithmicTimeAxis

_PATCH_SIZE = 16
_MIN_PANEL_SIDE = 6


class ChartRenderer:
    """Renders the charts of one layout, in the style and at the size of `config`."""

    def __init__(self, layout: Layout, config: VisionConfig, has_logarithmic_time: bool = False) -> None:
        self.panel_size = width, height = _choose_panel_size(layout, config)
        """(width, height) of a panel, in pixels."""
        self.shape = config.shape or (layout.row_count * height, layout.column_count * width)
        """(height, width) of the image, in pixels."""
        if min(self.panel_size) < _MIN_PANEL_SIDE:
            advice = "set chart.waveform_panels=false" if layout.derived_indices else "render fewer panels"
            raise UserError(
                f"A grid of {layout.row_count} × {layout.column_count} gives panels of {width} × {height} pixels, and "
                f"the minimum side is {_MIN_PANEL_SIDE}. Raise chart.size or chart.panel, or {advice}."
            )
        check_limit("pixels", self.shape[0] * self.shape[1], "the chart")
        self._style = (FilledStyle if config.style == "filled" else LineStyle)(layout, self.panel_size)
        self._time_axis = LogarithmicTimeAxis(layout) if has_logarithmic_time else None
        self._omits_zeros = np.array([series.heights == ONSET_HEIGHTS for series in layout.series])

    def rasterize(self, chart: ScaledChart) -> np.ndarray:
        """Return uint8 RGB pixels of shape (height, width, 3)."""
        return self.rasterize_batch([chart])[0]

    def rasterize_batch(self, charts: Sequence[ScaledChart]) -> np.ndarray:
        """Return uint8 RGB pixels of shape (len(charts), height, width, 3)."""
        images = self._style.rasterize_batch(charts, self._build_batch)
        if images.shape[1:3] == self.shape:
            return images
        padding = [(0, 0), (0, self.shape[0] - images.shape[1]), (0, self.shape[1] - images.shape[2]), (0, 0)]
        return np.pad(images, padding, constant_values=255)

    def _build_batch(self, charts: Sequence[ScaledChart]) -> ChartBatch:
        batch = ChartBatch.from_charts(charts, self._omits_zeros if self._omits_zeros.any() else None)
        return self._time_axis.transform(batch) if self._time_axis else batch


def _choose_panel_size(layout: Layout, config: VisionConfig) -> tuple[int, int]:
    if config.shape:
        return config.shape[1] // layout.column_count, config.shape[0] // layout.row_count
    side = _PATCH_SIZE * (3 if len(layout.panels) <= 4 else 2 if len(layout.panels) <= 16 else 1)
    return config.panel or (side, side)
