"""The panel transformer with the heads of pretraining."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitimm_core.config.vision import PRETRAINED_PANEL_SIZE, VisionConfig
from vitimm_core.models.common.network import Batch, Network
from vitimm_core.models.fusion.ensemble_layers import EnsembleLinear
from vitimm_core.models.fusion.panel_transformer import PanelTransformer, split_panels
from vitimm_core.pretraining.sampling import FORECAST_COUNT, LEVEL_FORECAST_COUNT
from vitimm_core.rendering.auxiliary_targets import SAMPLED_TARGET_COUNT

_OUTCOME_WEIGHT, _READING_WEIGHT, _POOLED_WEIGHT, _MEASURED_WEIGHT = 2.0, 1.0, 0.5, 0.5


class PretrainingNetwork(Network):
    """Each panel's token reads and forecasts its variable. The pooled tokens forecast every variable, hidden ones
    included, and predict the outcomes."""

    def __init__(self, series_count: int, outcome_count: int, config: VisionConfig) -> None:
        super().__init__()
        self.series_count, copy_count, width = series_count, config.copies, config.width
        self.transformer = PanelTransformer(series_count, PRETRAINED_PANEL_SIZE, config, copy_count)
        self.panel_head = EnsembleLinear(copy_count, width, SAMPLED_TARGET_COUNT + FORECAST_COUNT)
        self.pooled_head = EnsembleLinear(copy_count, 2 * width, series_count * FORECAST_COUNT)
        self.outcome_head = EnsembleLinear(copy_count, 2 * width, outcome_count)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the outcomes' logits (copies × samples × outcomes), and the sum of the self-supervised losses."""
        patches = split_panels(batch["pixels"], (self.series_count, 1), PRETRAINED_PANEL_SIZE)
        states = self.transformer(patches, batch["context"])
        is_blank, forecasts = patches.amax(2, keepdim=True) == 0, batch["forecasts"]
        readings, panel_forecasts = self.panel_head(states.panels).float().tensor_split([SAMPLED_TARGET_COUNT], 3)
        pooled_forecasts = self.pooled_head(states.pooled).float().unflatten(2, (self.series_count, -1))
        loss = (
            _READING_WEIGHT * _compute_level_loss(readings, batch["readings"].masked_fill(is_blank, torch.nan), 0.2)
            + _compute_forecast_loss(panel_forecasts, forecasts.masked_fill(is_blank, torch.nan))
            + _POOLED_WEIGHT * _compute_forecast_loss(pooled_forecasts, forecasts)
        )
        return self.outcome_head(states.pooled), loss * len(patches)

    def compute_task_loss(self, logits: Tensor, targets: Tensor, positive_weight: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
        return _OUTCOME_WEIGHT * losses.mean(0).sum() / max(targets.shape[1], 1) ** 0.5

    def get_fine_tuned_modules(self) -> list[nn.Module]:
        return []


def _compute_forecast_loss(predicted: Tensor, targets: Tensor) -> Tensor:
    (levels, logits), (target_levels, is_measured) = (
        tensor.tensor_split([LEVEL_FORECAST_COUNT], -1) for tensor in (predicted, targets)
    )
    losses = functional.binary_cross_entropy_with_logits(
        logits, is_measured.nan_to_num().expand_as(logits), reduction="none"
    )
    return 2 * _compute_level_loss(levels, target_levels, 1.0) + _MEASURED_WEIGHT * _average_known(losses, is_measured)


def _compute_level_loss(predicted: Tensor, targets: Tensor, beta: float) -> Tensor:
    losses = functional.smooth_l1_loss(
        predicted, targets.nan_to_num().expand_as(predicted), reduction="none", beta=beta
    )
    return _average_known(losses, targets)


def _average_known(losses: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of `losses` (copies × the shape of `targets`) where `targets` is not NaN."""
    is_known = ~targets.isnan()
    return (losses.mean(0) * is_known).sum() / is_known.sum().clamp(min=1)
