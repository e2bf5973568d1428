"""A small vision transformer whose patches are a chart's rendered panels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitimm_core.config.vision import VisionConfig
from vitimm_core.models.fusion.ensemble_layers import EnsembleLinear
from vitimm_core.models.fusion.patient_context import CONTEXT_FEATURE_COUNT

SKIPPING_DEVICE_TYPES = ("cpu",)
_HEAD_COUNT = 4
_MLP_RATIO = 2
_MASKED_BIAS = -1e4  # finite in half precision


def split_panels(pixels: Tensor, grid_shape: tuple[int, int], panel_size: tuple[int, int]) -> Tensor:
    """Return images × panels × (height · width · 3), inverted so that the white background is zero."""
    (row_count, column_count), (width, height) = grid_shape, panel_size
    cropped = pixels[:, : row_count * height, : column_count * width]
    patches = cropped.reshape(-1, row_count, height, column_count, width * 3).transpose(2, 3)
    return 255 - patches.reshape(-1, row_count * column_count, height * width * 3)


def scale_patches(patches: Tensor) -> Tensor:
    """Convert the result of `split_panels` to floats whose norm does not depend on the panel's area."""
    return patches.to(torch.float32, copy=True).mul_(16 / math.sqrt(patches.shape[-1] / 3) / 127.5)


class PanelStates(NamedTuple):
    """The transformer's output. The first axis of each tensor is that of its copies."""

    pooled: Tensor
    """Copies × images × (2 · width): the class token, and the mean of the panels' tokens."""
    panels: Tensor
    """Copies × images × panels × width, with zeros for a blank panel."""
    attention: Tensor | None
    """If requested, copies × images × panels: the attention that each panel receives in the last block."""


class TokenPacking:
    """The tokens of a batch as one sequence: each image's class token, then the panels that are computed.

    Blank panels are masked, so skipping them changes no result. A CPU skips them; a GPU or a traced graph needs shapes
    that do not depend on the data, and computes all.
    """

    def __init__(self, is_present: Tensor) -> None:
        """`is_present` is images × panels."""
        self.image_count, self.panel_count = is_present.shape
        device = is_present.device
        self.skips_blank_panels = device.type in SKIPPING_DEVICE_TYPES and not torch.compiler.is_compiling()
        if self.skips_blank_panels:
            self.rows = is_present.flatten().nonzero()[:, 0]
            slots, self.length = is_present.cumsum(1).flatten()[self.rows], int(is_present.sum(1).max()) + 1
        else:
            self.rows = torch.arange(self.image_count * self.panel_count, device=device)
            slots, self.length = self.rows % self.panel_count + 1, self.panel_count + 1
        self.panel_indices = self.rows % self.panel_count
        class_indices = torch.arange(self.image_count, device=device) * self.length
        self._padded_indices = torch.cat([class_indices, self.rows // self.panel_count * self.length + slots])

    def pad(self, tokens: Tensor, fill_value: float = 0.0) -> Tensor:
        """Convert copies × tokens × channels to copies × images × `length` × channels."""
        padded = tokens.new_full((tokens.shape[0], self.image_count * self.length, tokens.shape[2]), fill_value)
        return padded.index_copy_(1, self._padded_indices, tokens).unflatten(1, (self.image_count, self.length))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(1, 2).index_select(1, self._padded_indices)

    def scatter_panels(self, tokens: Tensor) -> Tensor:
        """Convert copies × tokens × channels to copies × images × panels × channels, without the class tokens."""
        grid = tokens.new_zeros(tokens.shape[0], self.image_count * self.panel_count, tokens.shape[2])
        grid.index_copy_(1, self.rows, tokens[:, self.image_count :])
        return grid.unflatten(1, (self.image_count, self.panel_count))


class TransformerBlock(nn.Module):
    """A pre-norm block for each copy. Its norms need no parameters, because a linear layer follows each."""

    def __init__(self, copy_count: int, width: int) -> None:
        super().__init__()
        self.query_key_value = EnsembleLinear(copy_count, width, 3 * width)
        self.attention_output = EnsembleLinear(copy_count, width, width)
        self.mlp_input = EnsembleLinear(copy_count, width, _MLP_RATIO * width)
        self.mlp_output = EnsembleLinear(copy_count, _MLP_RATIO * width, width)

    def forward(
        self, tokens: Tensor, packing: TokenPacking, key_bias: Tensor, uses_fused_attention: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the new `tokens` and, unless fused, the weights: copies × images × heads × length × length."""
        projected = packing.pad(self.query_key_value(_normalize(tokens))).unflatten(3, (3, _HEAD_COUNT, -1))
        query, key, value = projected.permute(3, 0, 1, 4, 2, 5)
        if uses_fused_attention:
            outputs = functional.scaled_dot_product_attention(
                query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), key_bias.repeat(len(tokens), 1, 1, 1)
            )
            weights, outputs = None, outputs.unflatten(0, query.shape[:2])
        else:
            weights = ((query * query.shape[-1] ** -0.5) @ key.mT + key_bias).softmax(-1)
            outputs = weights @ value
        tokens = tokens + self.attention_output(packing.unpad(outputs.transpose(2, 3).flatten(3)))
        return tokens + self.mlp_output(functional.gelu(self.mlp_input(_normalize(tokens)))), weights


class PanelTransformer(nn.Module):
    """`copy_count` independent transformers. A token is a panel's patch embedding, with a gain and an embedding of the
    panel's variable. The class token is an embedding of the patient's context."""

    panel_bias: Tensor
    """Added to the attention logits of each panel as a key; its exponential is also the panel's pooling weight."""

    def __init__(self, panel_count: int, panel_size: tuple[int, int], config: VisionConfig, copy_count: int) -> None:
        super().__init__()
        self.width, self.copy_count = config.width, copy_count
        self.patch_embedding = EnsembleLinear(copy_count, math.prod(panel_size) * 3, self.width, bias=False)
        self.panel_gain = nn.Parameter(torch.zeros(copy_count, panel_count, self.width))
        self.panel_embedding = nn.Parameter(0.1 * torch.randn(copy_count, panel_count, self.width))
        self.context_embedding = EnsembleLinear(copy_count, CONTEXT_FEATURE_COUNT, self.width)
        self.blocks = nn.ModuleList(TransformerBlock(copy_count, self.width) for _ in range(config.depth))
        self.register_buffer("panel_bias", torch.zeros(panel_count))

    def forward(self, patches: Tensor, context: Tensor, needs_attention: bool = False) -> PanelStates:
        """`patches` is from `split_panels`, and `context` is images × `CONTEXT_FEATURE_COUNT`."""
        is_present = patches.amax(2) > 0
        packing = TokenPacking(is_present)
        tokens = self.patch_embedding(scale_patches(patches.flatten(0, 1).index_select(0, packing.rows))[None])
        gains, embeddings = (
            parameter.index_select(1, packing.panel_indices) for parameter in (self.panel_gain, self.panel_embedding)
        )
        tokens = torch.cat([self.context_embedding(context[None]).float(), tokens * (1 + gains) + embeddings], 1)
        panel_bias = torch.where(is_present, self.panel_bias, _MASKED_BIAS)
        token_bias = torch.cat([panel_bias.new_zeros(packing.image_count), panel_bias.flatten()[packing.rows]])
        key_bias = packing.pad(token_bias[None, :, None], _MASKED_BIAS)[0, :, None, None, :, 0]
        # On a CPU the fused kernel saves several copies, but its backward pass is slower.
        uses_fused_attention = packing.skips_blank_panels and not (torch.is_grad_enabled() or needs_attention)
        for block in self.blocks:
            tokens, weights = block(tokens, packing, key_bias, uses_fused_attention)

        tokens = _normalize(tokens)
        panels = packing.scatter_panels(tokens) * is_present[..., None]
        mean = (panel_bias.softmax(1)[:, None] @ panels)[:, :, 0]
        attention = None
        if needs_attention:
            received = (key_bias.softmax(-1) @ weights.detach()).mean(2).mT
            attention = packing.scatter_panels(packing.unpad(received))[..., 0]
        return PanelStates(torch.cat([tokens[:, : packing.image_count], mean.float()], 2), panels, attention)


def _normalize(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:])
