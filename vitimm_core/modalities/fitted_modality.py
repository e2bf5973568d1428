"""One modality's fitted statistics and layout, and the transform from its loaded data to a model's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import BaseModel, Field

from vitimm_core.chart import Chart
from vitimm_core.config.parts import MODALITY_NAME_PATTERN
from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import CHART_ENCODERS, PANEL_VIT, VisionConfig
from vitimm_core.errors import UserError
from vitimm_core.modalities.hook_outputs import HookItems
from vitimm_core.modalities.modality import Modality
from vitimm_core.rendering.images import convert_to_rgb
from vitimm_core.rendering.layout import Layout, fit_layout
from vitimm_core.rendering.renderer import ChartRenderer
from vitimm_core.rendering.scaled_chart import (
    ChartMismatches,
    ScaledChart,
    carry_earlier_points,
    scale_chart,
    shift_time_axis,
)

type VisualInput = ScaledChart | np.ndarray
"""A chart's points, which the collator augments and rasterizes for each batch; or an image's uint8 pixels."""

_DEFAULT_IMAGE_SHAPE = (224, 224)


class ModalityOutput(NamedTuple):
    """What one modality gives the model for one stay."""

    images: list[VisualInput]
    features: np.ndarray | None
    """The vectors of `encode_features`, with shape (vector_count, feature_count)."""
    text: str


class FittedModality(BaseModel):
    """A modality's statistics and layout, which are fitted on the training split and stored in the run.

    `name`, `origin`, `is_loose`, `fingerprint` and `options` are copied from the `Modality` at training time.
    """

    name: str = Field(pattern=MODALITY_NAME_PATTERN)
    origin: str
    is_loose: bool
    fingerprint: str
    options: dict[str, Any]
    stats: Any
    """What the `fit` hook returned."""
    size: int
    """The `size` argument of the `render` hook, in pixels."""
    vision_config: VisionConfig | None
    """None if the modality renders nothing."""
    layout: Layout | None
    """None unless `render` returns charts."""
    has_describe_hook: bool
    has_encoder_hook: bool = False
    is_list: bool = False
    """Whether `render` returns lists, whose features the model pools."""
    feature_count: int = 0
    """The length of a vector of `encode_features`, or 0 if there is none."""
    is_feature_list: bool = False
    """Like `is_list`, for `encode_features`."""
    has_sliding_window: bool = False
    """`DataConfig.is_sliding`, at training time."""
    carries_earlier_points: bool = False
    """Whether a chart starts with the last value from before the stay. A sliding window shows those in place."""
    pretrained_concepts: list[str] = []
    """The keys (`get_transfer_key`) of the series that start from pretrained weights, and have their scales."""
    masked_series_indices: list[int] = []
    """The indices into `layout.series` that `--without` names. Empty in a stored run."""

    @cached_property
    def renderer(self) -> ChartRenderer:
        assert self.layout and self.vision_config
        return ChartRenderer(self.layout, self.vision_config, self.uses_panel_transformer)

    @property
    def image_shape(self) -> tuple[int, int]:
        """(height, width), in pixels."""
        return self.renderer.shape if self.layout else self.render_shape

    @property
    def render_shape(self) -> tuple[int, int]:
        """The `shape` argument of `Modality.render`."""
        shape = self.vision_config.shape if self.vision_config and not self.layout else None
        return shape or (self.size, self.size)

    @property
    def has_backbone(self) -> bool:
        """Whether a timm model, a transformers model or the plugin's own module encodes its pixels."""
        config = self.vision_config
        return config is not None and (self.has_encoder_hook or config.encoder not in CHART_ENCODERS)

    @property
    def uses_panel_transformer(self) -> bool:
        return bool(
            self.layout and self.vision_config and self.vision_config.encoder == PANEL_VIT and not self.has_encoder_hook
        )

    @property
    def is_frozen(self) -> bool:
        """Whether it has a backbone that is not trained."""
        return self.has_backbone and self.vision_config is not None and self.vision_config.frozen

    def rasterize_input(self, image: VisualInput) -> np.ndarray:
        """Return the encoder's exact input: uint8 RGB pixels of shape (*image_shape, 3)."""
        return self.renderer.rasterize(image) if isinstance(image, ScaledChart) else convert_to_rgb(image)

    def rasterize_inputs(self, images: Sequence[VisualInput]) -> np.ndarray:
        """Like `rasterize_input`, with a first axis for `images`."""
        if self.layout:
            return self.renderer.rasterize_batch(cast(Sequence[ScaledChart], images))
        return np.stack(list(map(self.rasterize_input, images)))

    def transform(
        self,
        modality: Modality,
        data: Any,
        stay_id: str,
        cutoff_hours: float,
        window: float,
        mismatches: ChartMismatches | None = None,
    ) -> ModalityOutput:
        """Run `render`, `encode_features` and `describe` on `data`, which `load` returned.

        `cutoff_hours` and `window` are those of its `Stay`. A chart's differences from the layout are recorded in
        `mismatches`.
        """
        if data is None:
            return ModalityOutput([], None, "")
        start_hours = self.compute_window_start(cutoff_hours, window)
        cutoff_x = 1.0 if start_hours else cutoff_hours / window
        return ModalityOutput(
            self._render_images(modality, data, stay_id, start_hours, cutoff_x, mismatches)
            if self.vision_config
            else [],
            self._encode_features(modality, data, stay_id) if self.feature_count else None,
            modality.describe(data, self.stats, stay_id) if self.has_describe_hook else "",
        )

    def compute_window_start(self, cutoff_hours: float, window: float) -> float:
        """Return the hour at the left edge of a time axis. A window that does not slide starts no earlier than 0."""
        return cutoff_hours - window if self.has_sliding_window else max(cutoff_hours - window, 0.0)

    def _render_images(
        self,
        modality: Modality,
        data: Any,
        stay_id: str,
        start_hours: float,
        cutoff_x: float,
        mismatches: ChartMismatches | None,
    ) -> list[VisualInput]:
        images = modality.render(data, self.render_shape, self.stats, stay_id).items
        with modality.wrap_hook_errors("render", stay_id):
            images = _carry_earlier_points(images) if self.carries_earlier_points else images
            _check_item_count(len(images), self.is_list, "image")
            if images and isinstance(images[0], Chart) != bool(self.layout):
                raise UserError("it returns a Chart for some stays and an image for others. Return one type for all.")
            inputs = [
                scale_chart(
                    shift_time_axis(image, start_hours), self.layout, cutoff_x, mismatches, self.masked_series_indices
                )
                if self.layout and isinstance(image, Chart)
                else image
                for image in images
            ]
        # As on the fast path, which cannot tell whether `load` would have returned None.
        return [] if self.has_sliding_window and not has_content(inputs) else inputs

    def _encode_features(self, modality: Modality, data: Any, stay_id: str) -> np.ndarray | None:
        vectors = modality.encode_features(data, self.stats, stay_id).items
        with modality.wrap_hook_errors("encode_features", stay_id):
            _check_item_count(len(vectors), self.is_feature_list, "vector")
            if vectors and len(vectors[0]) != self.feature_count:
                raise UserError(
                    f"its vector has {len(vectors[0]):,} numbers, and that of the first training stay had "
                    f"{self.feature_count:,}. Return the same features for every stay, with NaN for a missing one."
                )
        return np.stack(vectors) if vectors else None


def has_content(images: Sequence[VisualInput]) -> bool:
    """Return whether `images` has an image, or a chart with at least one point."""
    return any(not isinstance(image, ScaledChart) or len(image.x) for image in images)


def _carry_earlier_points(items: list[Any]) -> list[Any]:
    return [carry_earlier_points(item) if isinstance(item, Chart) else item for item in items]


def _check_item_count(item_count: int, is_list: bool, noun: str) -> None:
    if item_count > 1 and not is_list:
        raise UserError(
            f"it returned {item_count} {noun}s, and one {noun} outside a list for the first training stay. "
            f"Return a list for every stay, even if it holds one {noun}, and train with that."
        )


def fit_modality(
    modality: Modality,
    iter_training_data: Callable[[], Iterable[tuple[str, Any]]],
    config: TrainConfig,
    init_layout: Layout | None = None,
    sample_hours: Sequence[float] = (),
) -> FittedModality:
    """Run the `fit` hook and, if `render` returns charts, fit their layout.

    Each call of `iter_training_data` yields (stay id, data) for every training sample that has the modality.
    `sample_hours` has their cut-offs, if there are several. `init_layout` is that of the `--init` run.
    """
    stats = modality.fit([data for _, data in iter_training_data()]) if "fit" in modality.hooks else None
    vision_config, layout = modality.get_vision_config("image", config), None
    shape = vision_config.shape or _DEFAULT_IMAGE_SHAPE
    carries_earlier_points = config.data.use_concepts and not config.data.is_sliding

    def iter_outputs(hook: str, *arguments: Any) -> Iterator[HookItems[Any]]:
        """Lazily yield the hook's output for each training stay that has one."""
        for index, (stay_id, data) in enumerate(iter_training_data() if hook in modality.hooks else ()):
            if (output := getattr(modality, hook)(data, *arguments, stats, stay_id)).items:
                start_hours = (sample_hours[index] if sample_hours else config.data.hours) - config.data.window
                items = [
                    shift_time_axis(item, start_hours) if isinstance(item, Chart) else item for item in output.items
                ]
                yield output._replace(items=_carry_earlier_points(items) if carries_earlier_points else items)

    outputs, error_subject = iter_outputs("render", shape), f"The plugin '{modality.name}'"
    images, vectors = (next(items, HookItems([], False)) for items in (outputs, iter_outputs("encode_features")))
    if images.items and isinstance(images.items[0], Chart):
        vision_config = modality.get_vision_config("chart", config)
        charts = (item for output in chain([images], outputs) for item in output.items if isinstance(item, Chart))
        scale, waveform_panels = vision_config.scale, vision_config.waveform_panels
        layout = fit_layout(charts, scale, config.data.window, init_layout, error_subject, waveform_panels)
    elif images.is_list and not images.has_figures:  # a frozen encoder's features lose the positions of a plot's marks
        vision_config = modality.get_vision_config("image list", config)
        shape = vision_config.shape or _DEFAULT_IMAGE_SHAPE
    elif not (images.items or vectors.items or "describe" in modality.hooks):
        hooks = " and ".join(hook for hook in ("render", "encode_features") if hook in modality.hooks)
        raise UserError(f"{error_subject} has no output: {hooks} returned None for every training stay.")
    return FittedModality(
        name=modality.name,
        origin=modality.origin,
        is_loose=modality.is_loose,
        fingerprint=modality.fingerprint,
        options=modality.options.model_dump(mode="json"),
        stats=stats,
        size=max(shape),
        vision_config=vision_config if images.items else None,
        layout=layout,
        has_describe_hook="describe" in modality.hooks,
        has_encoder_hook="build_encoder" in modality.hooks,
        is_list=images.is_list,
        feature_count=len(vectors.items[0]) if vectors.items else 0,
        is_feature_list=vectors.is_list,
        has_sliding_window=config.data.is_sliding,
        carries_earlier_points=carries_earlier_points,
    )
