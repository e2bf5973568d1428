"""The inputs of MeTra and MedFuse: the charts' series in hourly bins, and one image."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.network import Batch, OptionalRngs
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.transfer import match_keys
from vitimm_core.rendering.augmentation import warp_image
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.rendering.series_matching import match_panels

HOURLY = "hourly"
"""The batch key of the binned values, which are samples × bins × channels."""
_MAX_BIN_COUNT = 336
_MAX_Z_SCORE = 10
_BIN_EDGE_TOLERANCE = 1e-4  # in bins: more than float32's rounding error in a time, and less than a second


class HourlyBinner:
    """Converts one chart to bins × channels.

    The channels are the z-scores of the continuous series, the one-hot levels of the ordinal series, and whether each
    series was observed. A bin holds its last value, else the previous bin's, else the training median.
    """

    def __init__(self, layout: Layout, hours: float) -> None:
        self.bin_count = min(math.ceil(hours), _MAX_BIN_COUNT)
        self._bins_per_x = min(hours, _MAX_BIN_COUNT)
        self._median, self._mean, self._std = np.array([(line.median, line.mean, line.std) for line in layout.series]).T
        self._is_continuous = np.array([not series.levels for series in layout.series])
        self._levels = {index: np.array(series.levels) for index, series in enumerate(layout.series) if series.levels}
        self.channel_count = sum(len(series.levels) or 1 for series in layout.series) + len(layout.series)

    def __call__(self, chart: VisualInput | None = None) -> np.ndarray:
        """A missing chart is treated as one with no measurements."""
        values = np.full((self.bin_count, len(self._median)), np.nan)
        if isinstance(chart, ScaledChart):
            bin_indices = (chart.x.astype(float) * self._bins_per_x - _BIN_EDGE_TOLERANCE).astype(int)
            flat_indices = bin_indices * values.shape[1] + chart.series
            is_last_in_bin = np.diff(flat_indices, append=-1) != 0
            values.flat[flat_indices[is_last_in_bin]] = chart.value[is_last_in_bin]
        is_observed = ~np.isnan(values)
        last_observed_bins = np.maximum.accumulate(is_observed * np.arange(self.bin_count)[:, None])
        values = np.take_along_axis(values, last_observed_bins, axis=0)
        values = np.where(np.isnan(values), self._median, values)
        z_scores = ((values - self._mean) / self._std).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        one_hot = [
            np.eye(len(levels))[np.abs(values[:, [index]] - levels).argmin(1)] for index, levels in self._levels.items()
        ]
        return np.concatenate([z_scores[:, self._is_continuous], *one_hot, is_observed], axis=1, dtype=np.float32)


@dataclass
class HourlyCollator:
    binners: dict[str, HourlyBinner]
    """By the name of each modality that renders a chart."""
    image_modality: FittedModality | None
    augmentation_strength: float
    image_dropout: float = 0.0
    reads_image: bool = True
    """If False, every sample's image is treated as missing."""

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> HourlyCollator:
        """Raise `UserError` if `spec` has a chart that cannot be binned, or more than one other image."""
        config, images = spec.config, spec.pixel_modalities
        layouts = {modality.name: modality.layout for modality in spec.visual_modalities if modality.layout}
        for modality in spec.modalities:
            if modality.is_list or modality.feature_count:
                raise UserError(
                    f"--model {config.model.name} reads one image and hourly values, and '{modality.name}' returns "
                    f"{'lists of images' if modality.is_list else 'feature vectors'}. Use --model vitimm or trees."
                )
        for name, layout in layouts.items():
            if layout.arrays.is_waveform.any() or not layout.arrays.has_time_axis.all():
                raise UserError(
                    f"--model {config.model.name} reads hourly values, and '{name}' renders waveforms or has an x-axis "
                    f"other than the stay's hours. Remove --modality {name}, or use --model vitimm or trees."
                )
        if len(images) > 1:
            raise UserError(
                f"--model {config.model.name} reads one image, and {' and '.join(image.name for image in images)} "
                "each render one. Keep one of these modalities, or use --model vitimm or trees."
            )
        binners = {name: HourlyBinner(layout, config.data.window) for name, layout in layouts.items()}
        image_dropout = config.training.modality_dropout if binners else 0.0
        return cls(binners, images[0] if images else None, config.training.augmentation_strength, image_dropout)

    @property
    def hourly_shape(self) -> tuple[int, int]:
        """The bin count and the channel count."""
        binners = self.binners.values()
        return max((binner.bin_count for binner in binners), default=0), sum(binner.channel_count for binner in binners)

    def __call__(self, samples: Sequence[Sample], rngs: OptionalRngs = None) -> Batch:
        arrays = {HOURLY: np.stack([self._bin_charts(sample) for sample in samples])} if self.binners else {}
        if self.image_modality:
            arrays |= self._collate_images(self.image_modality, samples, rngs)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _bin_charts(self, sample: Sample) -> np.ndarray:
        return np.hstack([binner(*sample.images.get(name, [])) for name, binner in self.binners.items()])

    def _collate_images(
        self, modality: FittedModality, samples: Sequence[Sample], rngs: OptionalRngs
    ) -> dict[str, np.ndarray]:
        """`NAME.pixels` holds only the images that exist, and `NAME.indices` the index of each one's sample."""
        name = modality.name
        is_present = np.array([self.reads_image and name in sample.images for sample in samples])
        if rngs:
            is_present &= [rng.random() >= self.image_dropout for rng in rngs]
        indices = np.flatnonzero(is_present)
        pixels = np.empty((len(indices), *modality.image_shape, 3), np.uint8)
        for image_index, sample_index in enumerate(indices.tolist()):
            (image,) = samples[sample_index].images[name]
            assert isinstance(image, np.ndarray)
            if rngs and self.augmentation_strength:
                image = _augment_image(image, self.augmentation_strength, rngs[sample_index])
            pixels[image_index] = modality.rasterize_input(image)
        return {
            f"{name}.pixels": pixels,
            f"{name}.indices": indices,
            f"{name}.present": is_present[:, None].astype("f4"),
        }


def _augment_image(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Apply a random horizontal flip and affine transform. `strength=1` gives the published ranges."""
    angle, zoom, shift_x, shift_y = rng.uniform(-1, 1, 4) * strength * (math.radians(45), 0.15, 0.15, 0.15)
    is_flipped = rng.random() < min(strength, 1) / 2
    return warp_image(pixels[:, ::-1] if is_flipped else pixels, angle, 1 + zoom, shift_x, shift_y)


def match_hourly_channels(spec: ModelSpec, init_spec: ModelSpec) -> dict[int, int]:
    """Return, by each channel's negative index from the end, that of the same variable's channel in `init_spec`."""
    init_layouts = {modality.name: modality.layout for modality in init_spec.visual_modalities if modality.layout}
    keys: list[Hashable] = []
    for modality in spec.visual_modalities:
        if layout := modality.layout:
            panels = match_panels(layout, init_layouts[modality.name]) if modality.name in init_layouts else {}
            keys += [(modality.name, panels.get(panel), *rest) for panel, *rest in _list_channels(layout)]
    init_keys = [(name, *channel) for name, layout in init_layouts.items() for channel in _list_channels(layout)]
    return {new - len(keys): old - len(init_keys) for new, old in match_keys(keys, init_keys).items()}


def _list_channels(layout: Layout) -> list[tuple[int, int, float | str]]:
    """Return the panel, the slot and the meaning of each channel of a `HourlyBinner`."""
    return [
        *((series.panel, series.slot, "value") for series in layout.series if not series.levels),
        *((series.panel, series.slot, level) for series in layout.series for level in series.levels),
        *((series.panel, series.slot, "observed") for series in layout.series),
    ]
