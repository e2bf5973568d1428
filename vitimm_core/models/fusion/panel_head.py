"""The layer from each panel's token to its features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitimm_core.models.fusion.ensemble_layers import EnsembleLinear
from vitimm_core.rendering.auxiliary_targets import compute_auxiliary_mask
from vitimm_core.rendering.layout import Layout

FEATURES_PER_PANEL = 16


class PanelHead(nn.Module):
    """Reduces each panel's token to a few features. An auxiliary layer predicts the panel's values from that token."""

    auxiliary_mask: Tensor

    def __init__(self, layout: Layout, ensemble_size: int, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("auxiliary_mask", torch.from_numpy(compute_auxiliary_mask(layout)), persistent=False)
        self.feature_layer = EnsembleLinear(ensemble_size, channel_count, FEATURES_PER_PANEL)
        self.auxiliary_layer = EnsembleLinear(ensemble_size, channel_count, self.auxiliary_mask.shape[1])
        self.feature_count = len(self.auxiliary_mask) * FEATURES_PER_PANEL

    def forward(self, panel_tokens: Tensor, auxiliary_targets: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """`panel_tokens` is sub-networks (or 1) × images × panels × channels."""
        features = self.feature_layer(panel_tokens).flatten(2)
        if auxiliary_targets is None:
            return features, 0.0
        predicted = self.auxiliary_layer(panel_tokens).float()
        losses = functional.smooth_l1_loss(
            predicted, auxiliary_targets.expand_as(predicted), reduction="none", beta=0.2
        )
        return features, (losses.mean(0) * self.auxiliary_mask).sum((1, 2)) / self.auxiliary_mask.sum()
