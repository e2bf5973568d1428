"""A network's transformer blocks, and temporary changes to how they run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from torch import nn
from torch.utils.checkpoint import checkpoint


def find_transformer_blocks(network: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in network.modules()
        if type(module).__name__.endswith(("Block", "Layer"))
        and any("attention" in type(child).__name__.lower() for child in module.children())
    ]


@contextmanager
def checkpoint_blocks(network: nn.Module) -> Iterator[None]:
    """Recompute each transformer block's activations in the backward pass, instead of storing them."""
    with ExitStack() as stack:
        for block in find_transformer_blocks(network):
            forward = partial(checkpoint, block.forward, use_reentrant=False)
            stack.enter_context(patch.object(block, "forward", forward))
        yield


@contextmanager
def set_fused_attention(network: nn.Module, enabled: bool) -> Iterator[None]:
    """Choose between `scaled_dot_product_attention` and explicit attention, in timm's models and MeTra."""
    with ExitStack() as stack:
        for module in network.modules():
            if hasattr(module, "fused_attn"):
                stack.enter_context(patch.object(module, "fused_attn", enabled))
        yield
