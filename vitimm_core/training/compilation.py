"""Compiling a network's transformer blocks. Blocks of one class and shape share their compiled code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn

from vitimm_core.console import print_message
from vitimm_core.errors import summarize_error
from vitimm_core.training.blocks import find_transformer_blocks

_BACKEND: Any = "inductor"
_MAX_GRAPHS_PER_CLASS = 64  # Swin alone needs 7: one for each stage, with and without shifted windows


@contextmanager
def compile_blocks(network: nn.Module, run_trial_step: Callable[[], None]) -> Iterator[None]:
    """Compile the blocks during `run_trial_step`, a forward and backward pass, or fall back to eager mode.

    Nothing compiles after that: a call that no compiled graph covers runs in eager mode. So compilation
    cannot fail in the middle of a step, or stall the other ranks.
    """
    with ExitStack() as stack:
        try:
            for block in find_transformer_blocks(network):
                stack.enter_context(_replace_drop_paths(block))
                stack.enter_context(patch.object(block, "forward", _compile_forward(block)))
            with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS_PER_CLASS):
                run_trial_step()
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each raise their own
            stack.close()
            print_message(f"Compilation failed ({summarize_error(error)}). Training in eager mode, which is slower.")
        yield


def _compile_forward(block: nn.Module) -> Callable[..., Any]:
    if type(block).__module__.startswith("transformers."):  # the token count varies too
        return partial(torch.compile(type(block).forward, backend=_BACKEND, dynamic=True), block)
    # Only the image count varies. With symbolic heights and widths, Swin's compilation does not finish.
    compiled_forward = torch.compile(type(block).forward, backend=_BACKEND, dynamic=False)

    def forward(tokens: Tensor, *arguments: Any, **keywords: Any) -> Any:
        torch._dynamo.maybe_mark_dynamic(tokens, 0)
        return compiled_forward(block, tokens, *arguments, **keywords)

    return forward


class TensorDropPath(nn.Module):
    """timm's stochastic depth, with the probability in a tensor.

    Each block has another probability. As a Python float it is a constant of the graph, so Swin-L's 24 blocks
    would compile 24 times.
    """

    def __init__(self, drop_probability: float, device: torch.device) -> None:
        super().__init__()
        self.keep_probability = torch.tensor(1 - drop_probability, device=device)

    def forward(self, residual: Tensor) -> Tensor:
        if not self.training:
            return residual
        mask_shape = (residual.shape[0],) + (1,) * (residual.ndim - 1)
        keep_mask = torch.rand(mask_shape, device=residual.device) < self.keep_probability
        return residual * (keep_mask / self.keep_probability).to(residual.dtype)


@contextmanager
def _replace_drop_paths(block: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name, child in list(block.named_children()):
            if getattr(child, "scale_by_keep", False):  # an attribute of timm's DropPath
                stack.callback(block.add_module, name, child)
                block.add_module(name, TensorDropPath(cast(float, child.drop_prob), next(block.parameters()).device))
        yield
