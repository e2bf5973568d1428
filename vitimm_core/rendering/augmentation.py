"""Data augmentation. A chart is augmented as points, before it is rendered, according to each series' kind."""

import math

import cv2
import numpy as np

from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart


def augment_chart(
    chart: ScaledChart, layout: Layout, strength: float, rng: np.random.Generator, shifts_time: bool = True
) -> ScaledChart:
    """Return `chart` with series and points dropped, heights jittered and x shifted, in proportion to `strength`.

    Without `shifts_time` a time axis is not shifted, since a logarithmic one would magnify that at the cut-off.
    """
    is_cumulative, is_waveform = layout.arrays.is_cumulative, layout.arrays.is_waveform
    is_sampled, series_count = ~(is_cumulative | is_waveform), len(layout.series)
    series_keep_mask = is_cumulative | (rng.random(series_count) >= 0.075 * strength)[layout.arrays.source]
    drop_rates = is_sampled * rng.uniform(0, 0.3 * strength)
    chart = chart.select_points(series_keep_mask[chart.series] & (rng.random(len(chart.x)) >= drop_rates[chart.series]))
    series = chart.series

    x_shift, waveform_gain = rng.normal(0, strength, 2)
    noise = rng.normal(0, strength, series_count)
    # A cumulative dose is rescaled about zero, and a waveform about its panel's centre.
    gains = np.where(is_cumulative, np.exp(0.1 * noise), np.where(is_waveform, math.exp(0.08 * waveform_gain), 1))
    offsets = np.where(is_waveform, (1 - gains) / 2, is_sampled * 0.018 * noise)
    y = chart.y * gains[series] + offsets[series]
    if is_sampled.any():
        y += is_sampled[series] * rng.normal(0, 0.009 * strength, len(y))
    x = chart.x + x_shift * (np.where(is_waveform, 0.015, 0.03) * (shifts_time | ~layout.arrays.has_time_axis))[series]
    return chart._replace(x=x.clip(0, 1).astype("f4"), y=y.clip(0, 1).astype("f4"))


def augment_image(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` slightly rotated, zoomed and shifted. There is no flip: radiographs and plots are asymmetric."""
    angle, log_zoom, x_shift, y_shift = rng.uniform(-1, 1, 4) * strength * (math.radians(7), 0.1, 0.05, 0.05)
    return warp_image(pixels, angle, math.exp(log_zoom), x_shift, y_shift)


def warp_image(pixels: np.ndarray, angle: float, zoom: float, x_shift: float, y_shift: float) -> np.ndarray:
    """Apply an affine transform about the image's centre, and pad with the colour of the top left pixel.

    `angle` is in radians. `x_shift` (rightward) and `y_shift` (downward) are fractions of the width and the height.
    """
    cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
    height, width = pixels.shape[:2]
    x, y = (width - 1) / 2, (height - 1) / 2
    x_offset, y_offset = x - x_shift * width - cos * x - sin * y, y - y_shift * height + sin * x - cos * y
    output_to_input = np.array([[cos, sin, x_offset], [-sin, cos, y_offset]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, output_to_input, (width, height), flags=flags, borderValue=pixels[0, 0].tolist())
