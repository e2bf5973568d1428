"""Extracting attention weights from the fusion network's image encoders."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vitimm_core.models.common.backbone import make_image_key
from vitimm_core.models.common.estimator import AttentionMethod, ImageKey
from vitimm_core.models.common.network import Batch
from vitimm_core.models.common.transformers_models import TransformersBackbone
from vitimm_core.models.fusion.chart_encoder import ChartEncoder
from vitimm_core.models.fusion.encoders import BackboneEncoder
from vitimm_core.models.fusion.network import FusionNetwork

_SALIENCY_CELL_PIXELS = 8
_ENCODER_BATCH_SIZE = 16


def compute_heatmaps(
    network: FusionNetwork, batch: Batch, image_keys: Sequence[ImageKey], output_index: int
) -> list[tuple[AttentionMethod, np.ndarray]]:
    """Return the method and a heatmap (rows × columns, from 0 to 1) for each of `image_keys` of a one-sample `batch`.

    An encoder whose attention weights cannot be read gets gradient saliency for the output `output_index`.
    """
    get_feature_gradients = cache(partial(_compute_feature_gradients, network, batch, output_index))
    results = []
    for name, index in image_keys:
        encoder, pixels = network.image_encoders[make_image_key(name)], batch[f"{name}.pixels"][[index]]
        method: AttentionMethod
        if isinstance(encoder, ChartEncoder):
            with torch.no_grad():
                states = encoder.compute_states(
                    pixels, *network.get_encoder_arguments(name, batch), needs_attention=True
                )
            assert states.attention is not None
            method, heatmap = "patches", states.attention.mean(0).view(encoder.grid_shape)
        elif isinstance(encoder, BackboneEncoder) and (attention := _compute_patch_attention(encoder, pixels)):
            method, heatmap = attention
        else:
            method, heatmap = "gradient", _compute_saliency(encoder, pixels, get_feature_gradients()[name][:, [index]])
        heatmap = heatmap - heatmap.min()
        results.append((method, (heatmap / heatmap.max().clamp(min=1e-30)).float().cpu().numpy()))
    return results


@torch.no_grad()
def _compute_patch_attention(encoder: BackboneEncoder, pixels: Tensor) -> tuple[AttentionMethod, Tensor] | None:
    """Return the last block's attention to each patch from the tokens that are pooled, averaged over heads."""
    if encoder.backbone.is_frozen:  # its attention is the same for every task, so it explains no prediction
        return None
    if isinstance(encoder.backbone, TransformersBackbone):
        return _compute_transformers_attention(encoder.backbone, pixels)
    model = encoder.backbone.model
    blocks = [module for module in model.modules() if hasattr(getattr(module, "attn", None), "attn_drop")]
    if not blocks or (recording := _record_attention(encoder, blocks[-1], pixels)) is None:
        return None
    block, (input_shape, weights) = blocks[-1], recording
    if type(block).__name__.startswith("SwinTransformer") and len(input_shape) == 4:
        return "windows", _merge_windows(weights.mean((1, 2)), block, input_shape[1], input_shape[2])
    grid_shape = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    prefix_count = getattr(model, "num_prefix_tokens", 0)
    if not grid_shape or weights.shape[2:] != (prefix_count + grid_shape[0] * grid_shape[1],) * 2:
        return None
    # A model that pools its patches never reads the class token, whose attention is then meaningless.
    if encoder.grid_shape is None and prefix_count and getattr(model, "global_pool", "") == "token":
        return "class token", weights[0, :, 0, prefix_count:].mean(0).view(grid_shape)
    return "patches", weights[0, :, prefix_count:, prefix_count:].mean((0, 1)).view(grid_shape)


def _compute_transformers_attention(
    backbone: TransformersBackbone, pixels: Tensor
) -> tuple[AttentionMethod, Tensor] | None:
    if backbone.find_blocks() is None:
        return None
    with use_eager_attention(backbone.model):
        layers = getattr(backbone.run_model(pixels, output_attentions=True), "attentions", None)
    if not layers or not (grid_shape := backbone.infer_grid_shape(layers[-1].shape[2])):
        return None
    weights = layers[-1][0].mean(0)
    prefix_count = len(weights) - grid_shape[0] * grid_shape[1]
    if prefix_count and not backbone.panel_grid_shape and not getattr(backbone.model.config, "use_mean_pooling", False):
        return "class token", weights[0, prefix_count:].view(grid_shape)
    return "patches", weights[prefix_count:, prefix_count:].mean(0).view(grid_shape)


@contextmanager
def use_eager_attention(model: Any) -> Iterator[None]:
    """Only transformers' eager implementation returns attention weights."""
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(implementation)


def _record_attention(encoder: BackboneEncoder, block: Any, pixels: Tensor) -> tuple[torch.Size, Tensor] | None:
    """Return the shape of `block`'s input, and its attention weights, which only timm's unfused path computes."""
    inputs: list[Tensor] = []
    weights: list[Tensor] = []
    was_fused, block.attn.fused_attn = getattr(block.attn, "fused_attn", False), False
    try:
        with (
            block.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[:1])),
            block.attn.attn_drop.register_forward_pre_hook(lambda _, arguments: weights.extend(arguments[:1])),
        ):
            encoder(pixels)
    finally:
        block.attn.fused_attn = was_fused
    return (inputs[0].shape, weights[0]) if inputs and weights else None


def _merge_windows(attention: Tensor, block: Any, row_count: int, column_count: int) -> Tensor:
    """Undo a Swin block's window partition, padding and cyclic shift."""
    height, width = block.window_size
    windows = attention.view(-(-row_count // height), -(-column_count // width), height, width)
    grid = windows.transpose(1, 2).flatten(2).flatten(0, 1)
    return grid[:row_count, :column_count].roll(tuple(block.shift_size), (0, 1))


@torch.enable_grad()
def _compute_feature_gradients(network: FusionNetwork, batch: Batch, output_index: int) -> dict[str, Tensor]:
    """Return, by modality, the gradient of one output with respect to its encoder's features of all its images.

    The backward pass stops there, so that its memory does not grow with the length of a list.
    """
    features, batch = {}, dict(batch)
    with ExitStack() as stack:
        for name in (modality.name for modality in network.spec.visual_modalities):
            if (pixels := batch.get(f"{name}.pixels")) is not None:
                encoder, arguments = (
                    network.image_encoders[make_image_key(name)],
                    network.get_encoder_arguments(name, batch),
                )
                with torch.no_grad():
                    chunks = pixels.split(_ENCODER_BATCH_SIZE)
                    features[name] = torch.cat([encoder(chunk, None, *arguments)[0] for chunk in chunks], 1)
                batch[f"{name}.pixels"] = pixels[:1]  # a placeholder, whose output the hook replaces
                output = features[name].requires_grad_(), 0.0
                stack.enter_context(encoder.register_forward_hook(lambda *_, output=output: output))
        gradients = torch.autograd.grad(network(batch)[0][0, output_index], list(features.values()))
    return dict(zip(features, gradients, strict=True))


@torch.enable_grad()
def _compute_saliency(encoder: nn.Module, pixels: Tensor, feature_gradient: Tensor) -> Tensor:
    """Return one image's |gradient × input|, averaged over cells. The baseline is the median pixel value."""
    pixels, gradient = pixels.float().requires_grad_(), None
    if (features := encoder(pixels)[0]).requires_grad:  # a plugin's encoder may detach its input
        (gradient,) = torch.autograd.grad(features, pixels, feature_gradient, allow_unused=True)
    saliency = ((0 if gradient is None else gradient) * (pixels.detach() - pixels.detach().median())).sum(3).abs()
    row_count, column_count = (max(side // _SALIENCY_CELL_PIXELS, 1) for side in pixels.shape[1:3])
    return functional.adaptive_avg_pool2d(saliency, (row_count, column_count))[0]
