"""Overlay an attention map on a labelled chart or on an image."""

from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.text import Text

from vitimm_core.explanation.attention import AttentionMap
from vitimm_core.explanation.feature_groups import QUARTER_COUNT
from vitimm_core.rendering.figure import create_labelled_figure, get_panel_bounds
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.report.pages import encode_png_uri, render_inline_svg

_HEATMAP_OPACITY = 0.4  # as in the paper
_YELLOW = (255, 200, 0)
_CAPTION_BY_METHOD = {
    "class token": "The class token's attention in the last block, averaged over heads.",
    "patches": "The attention that each patch receives from all patches in the last block, averaged over heads.",
    "windows": "The attention that each patch receives within its window in the last block, averaged over heads.",
    "gradient": "The magnitude of the prediction's gradient times the input, in place of attention weights.",
}


@dataclass(frozen=True)
class Overlay:
    """One figure of the page. It has either `chart_svg` or `image_uris`."""

    modality_name: str
    caption: str
    position: int | None
    """The image's number in a list of `image_count`, or None if the modality has no lists."""
    image_count: int
    chart_svg: Markup | None = None
    has_time_axis: bool = False
    column_count: int = 1
    image_uris: tuple[str, str] | None = None
    """The encoder's input, and the same with the heatmap over it."""


def build_overlay(attention_map: AttentionMap, start_hours: float) -> Overlay:
    """Return the figure for `attention_map`: an SVG for a chart, or two PNGs for any other image.

    `start_hours` is the hour at the left edge of a time axis.
    """
    modality, image = attention_map.modality, attention_map.rendered_input
    heatmap, caption = attention_map.upsample_heatmap(), _CAPTION_BY_METHOD[attention_map.method]
    labels = modality.name, caption, attention_map.position if modality.is_list else None, attention_map.image_count
    if (layout := modality.layout) and isinstance(image, ScaledChart):
        width, height = modality.renderer.panel_size
        heatmap = heatmap[: layout.row_count * height, : layout.column_count * width]
        svg = _render_chart_overlay(image, layout, heatmap, start_hours)
        return Overlay(*labels, svg, bool(layout.arrays.has_time_axis.any()), layout.column_count)
    pixels = modality.rasterize_input(image)
    blended = (1 - _HEATMAP_OPACITY) * pixels + _HEATMAP_OPACITY * colormaps["cividis"](heatmap, bytes=True)[..., :3]
    return Overlay(*labels, image_uris=(encode_png_uri(pixels), encode_png_uri(blended.astype(np.uint8))))


def _render_chart_overlay(chart: ScaledChart, layout: Layout, heatmap: np.ndarray, start_hours: float) -> Markup:
    figure = create_labelled_figure(chart, layout, start_hours)
    axes = figure.axes[0]
    artists: list[Line2D | Text] = [*axes.lines[1:], *axes.texts]
    for artist in artists:  # darkened, because pale lines and labels are illegible on yellow
        artist.set_color(tuple(0.65 * channel for channel in to_rgb(artist.get_color())))  # type: ignore[arg-type]
    rgba = np.empty((*heatmap.shape, 4), np.uint8)
    rgba[..., :3], rgba[..., 3] = _YELLOW, 170 * heatmap
    extent = (0, layout.column_count, layout.row_count, 0)
    axes.imshow(rgba, extent=extent, aspect="auto", interpolation="none", zorder=0)
    panel_bounds = [get_panel_bounds(layout, index) for index, panel in enumerate(layout.panels) if panel.has_time_axis]
    quarter_ticks = [
        [(x, bottom - 0.05), (x, bottom)]
        for left, right, _, bottom in panel_bounds
        for x in np.linspace(left, right, QUARTER_COUNT + 1)[1:-1]
    ]
    axes.add_collection(LineCollection(quarter_ticks, colors="0.4", linewidths=0.6))
    return render_inline_svg(figure)
