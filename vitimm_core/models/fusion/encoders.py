"""Encoders of one modality's images.

Each takes uint8 pixels (images × height × width × RGB) and optional auxiliary targets. It returns features
(sub-networks, or 1, × images × `feature_count`) and each image's auxiliary loss.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.models.common.backbone import Backbone, pool_panels
from vitimm_core.models.common.backbone_factory import create_backbone
from vitimm_core.models.common.frozen_images import FrozenImageEncoder
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.fusion.chart_encoder import ChartEncoder
from vitimm_core.models.fusion.ensemble_layers import EnsembleLinear
from vitimm_core.models.fusion.panel_head import PanelHead
from vitimm_core.models.fusion.panel_transformer import scale_patches, split_panels
from vitimm_core.models.fusion.vector_encoder import VectorEncoder
from vitimm_core.rendering.layout import Layout

_PANEL_CHANNEL_COUNT = 64
_PANEL_FEATURE_GAIN = 4.0  # gives the panel encoder's features the magnitude of a backbone's normalized features


class PanelEncoder(nn.Module):
    """The chart encoder of format 1: a two-layer MLP that reads each panel alone. Each sub-network has its own."""

    def __init__(self, modality: FittedModality, layout: Layout, ensemble_size: int) -> None:
        super().__init__()
        self.grid_shape, self.panel_size = (layout.row_count, layout.column_count), modality.renderer.panel_size
        self.input_embedding = nn.Linear(math.prod(self.panel_size) * 3, ensemble_size * _PANEL_CHANNEL_COUNT)
        position_shape = (ensemble_size, 1, math.prod(self.grid_shape), _PANEL_CHANNEL_COUNT)
        self.panel_position_embedding = nn.Parameter(0.1 * torch.randn(position_shape))
        self.hidden_layer = EnsembleLinear(ensemble_size, _PANEL_CHANNEL_COUNT, _PANEL_CHANNEL_COUNT)
        self.head = PanelHead(layout, ensemble_size, _PANEL_CHANNEL_COUNT)
        self.feature_count = self.head.feature_count

    def forward(self, pixels: Tensor, auxiliary_targets: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        patches = scale_patches(split_panels(pixels, self.grid_shape, self.panel_size))
        tokens = self.input_embedding(patches).unflatten(2, (-1, _PANEL_CHANNEL_COUNT)).permute(2, 0, 1, 3)
        tokens = functional.gelu(tokens + self.panel_position_embedding.to(tokens.dtype))
        features, auxiliary_loss = self.head(functional.gelu(self.hidden_layer(tokens)), auxiliary_targets)
        return _PANEL_FEATURE_GAIN * features, auxiliary_loss


class BackboneEncoder(nn.Module):
    """A fine-tuned backbone, shared by all sub-networks. With `pooling=panels`, a chart is pooled by panel."""

    def __init__(self, modality: FittedModality, backbone: Backbone, ensemble_size: int) -> None:
        super().__init__()
        self.backbone, self.grid_shape = backbone, backbone.panel_grid_shape
        self.feature_count = backbone.measure_feature_count(pooled=self.grid_shape is None)
        if self.grid_shape and modality.layout:
            self.head = PanelHead(modality.layout, ensemble_size, self.feature_count)
            self.feature_count = self.head.feature_count

    def forward(self, pixels: Tensor, auxiliary_targets: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        if self.grid_shape is None:
            return self.backbone(pixels)[None], 0.0
        panel_tokens = pool_panels(self.backbone.compute_feature_map(pixels), self.grid_shape)
        return self.head(panel_tokens[None], auxiliary_targets)


class FrozenBackboneEncoder(BackboneEncoder):
    """Standardizes a frozen backbone's features. It takes either pixels or the result of `frozen_encoder.encode`."""

    def __init__(self, modality: FittedModality, backbone: Backbone, ensemble_size: int) -> None:
        super().__init__(modality, backbone, ensemble_size)
        self.frozen_encoder = FrozenImageEncoder(modality, backbone)
        self.standardization = VectorEncoder(self.frozen_encoder.feature_count)
        if self.grid_shape is None:
            self.feature_count = self.standardization.feature_count

    def forward(self, inputs: Tensor, auxiliary_targets: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        features = self.standardization(inputs if inputs.ndim == 2 else self.frozen_encoder.compute_features(inputs))
        if self.grid_shape is None:
            return features, 0.0
        return self.head(features.unflatten(2, (math.prod(self.grid_shape), -1)), auxiliary_targets)

    @contextmanager
    def detach_backbone(self) -> Iterator[None]:
        """Remove the backbone from the submodules, so that training neither copies, synchronizes nor saves it."""
        del self.backbone
        try:
            yield
        finally:
            self.backbone = self.frozen_encoder.backbone


def create_image_encoder(
    modality: FittedModality, spec: ModelSpec, load_pretrained: bool
) -> ChartEncoder | PanelEncoder | BackboneEncoder:
    """Create the encoder that the plugin's `build_encoder` hook returns, or else the one that `encoder` names."""
    model_config = spec.config.model
    if modality.uses_panel_transformer:
        return ChartEncoder(modality, spec)
    if modality.layout and not modality.has_backbone:
        return PanelEncoder(modality, modality.layout, model_config.ensemble_size)
    backbone = create_backbone(modality, spec, load_pretrained, model_config.drop_path)
    encoder_class = FrozenBackboneEncoder if modality.is_frozen else BackboneEncoder
    return encoder_class(modality, backbone, model_config.ensemble_size)
