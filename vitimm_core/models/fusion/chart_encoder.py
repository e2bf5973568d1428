"""The default encoder of charts: the panel transformer, with the layers that connect it to the fusion network."""

import torch
from torch import Tensor, nn

from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.fusion.panel_head import PanelHead
from vitimm_core.models.fusion.panel_transformer import PanelStates, PanelTransformer, split_panels
from vitimm_core.models.fusion.patient_context import CONTEXT_FEATURE_COUNT
from vitimm_core.rendering.series_matching import get_transfer_key

_NEW_PANEL_BIAS = -3.0  # so that variables which pretraining lacked barely change its function at first


class LinearReadout(nn.Module):
    """A direct path from the tokens to the logits. It starts as the linear probe of the pretrained features."""

    def __init__(self, copy_count: int, panel_count: int, width: int, output_count: int) -> None:
        super().__init__()
        self.pooled_weight = nn.Parameter(torch.zeros(copy_count, 2 * width, output_count))
        self.panel_weight = nn.Parameter(torch.zeros(copy_count, panel_count, width, output_count))
        self.bias = nn.Parameter(torch.zeros(copy_count, 1, output_count))

    def forward(self, states: PanelStates) -> Tensor:
        """Return copies × images × outputs."""
        with torch.autocast(self.bias.device.type, enabled=False):
            panel_logits = states.panels.flatten(2).float() @ self.panel_weight.flatten(1, 2)
            return states.pooled.float() @ self.pooled_weight + panel_logits + self.bias


class ChartEncoder(nn.Module):
    """Its features are each panel's, then the pooled tokens, and last the logits of any `readout`.

    Sub-network `i` reads copy `i % copy_count` of the transformer.
    """

    def __init__(self, modality: FittedModality, spec: ModelSpec) -> None:
        super().__init__()
        layout, config, self.ensemble_size = modality.layout, modality.vision_config, spec.config.model.ensemble_size
        assert layout and config
        self.grid_shape, self.panel_size = (layout.row_count, layout.column_count), modality.renderer.panel_size
        panel_count, copy_count = layout.row_count * layout.column_count, min(config.copies, self.ensemble_size)
        self.transformer = PanelTransformer(panel_count, self.panel_size, config, copy_count)
        self.head = PanelHead(layout, self.ensemble_size, config.width)
        self.feature_count = self.head.feature_count + 2 * config.width
        self.readout: LinearReadout | None = None
        if modality.pretrained_concepts:
            self.readout = LinearReadout(copy_count, panel_count, config.width, len(spec.task.outputs))
            new_panels = [
                item.panel for item in layout.series if get_transfer_key(item) not in modality.pretrained_concepts
            ]
            self.transformer.panel_bias[new_panels] = _NEW_PANEL_BIAS

    def compute_states(
        self, pixels: Tensor, context: Tensor | None = None, *, needs_attention: bool = False
    ) -> PanelStates:
        """`context` is from `PatientContext`, with a row for each image."""
        if context is None:
            context = torch.zeros(pixels.shape[0], CONTEXT_FEATURE_COUNT, device=pixels.device)
        return self.transformer(split_panels(pixels, self.grid_shape, self.panel_size), context, needs_attention)

    def forward(
        self, pixels: Tensor, auxiliary_targets: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor | float]:
        states = self.compute_states(pixels, context)
        panel_features, auxiliary_loss = self.head(self._repeat_copies(states.panels), auxiliary_targets)
        pooled = [states.pooled] if self.readout is None else [states.pooled, self.readout(states)]
        return torch.cat([panel_features.float(), self._repeat_copies(torch.cat(pooled, 2))], 2), auxiliary_loss

    def _repeat_copies(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor] * -(-self.ensemble_size // self.transformer.copy_count))[: self.ensemble_size]
