"""Layers for an ensemble of sub-networks, which train in parallel on the same batches, and are then averaged."""

import torch
from torch import Tensor, nn


class EnsembleLinear(nn.Module):
    """One linear layer per sub-network. It maps `size` (or 1) × … × in_features to `size` × … × out_features."""

    def __init__(self, size: int, in_features: int, out_features: int, bias: bool = True, fan_in: int = 0) -> None:
        """`size` is the sub-network count. `fan_in` replaces `in_features` in the initialization, if it is not 0."""
        super().__init__()
        bound = (fan_in or in_features) ** -0.5
        self.weight = nn.Parameter(torch.empty(size, in_features, out_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(size, 1, out_features).uniform_(-bound, bound)) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(1, -2).expand(len(self.weight), -1, -1)
        outputs = rows @ self.weight if self.bias is None else torch.baddbmm(self.bias, rows, self.weight)
        return outputs.view(len(self.weight), *inputs.shape[1:-1], self.weight.shape[2])
