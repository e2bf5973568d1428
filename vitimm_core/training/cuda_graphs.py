"""Replaying an encoder's forward and backward passes as CUDA graphs.

With a few images in a batch, launching an encoder's thousands of kernels takes longer than running them.
`torch.cuda.make_graphed_callables` serves one input shape, and here the number of images and of tokens
changes from step to step. So each shape is captured on first use, and all share one memory pool and one set of
gradient buffers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from vitimm_core.console import print_message
from vitimm_core.errors import summarize_error

# A capture fails if the model reads a value from the GPU. These are known not to.
_CAPTURABLE_IMAGE_MODELS = ("VisionTransformer", "SwinTransformer")
_CAPTURABLE_TEXT_MODELS = ("BertModel", "RobertaModel")
_MAX_SHAPE_COUNT = 64


@contextmanager
def capture_encoders(network: nn.Module) -> Iterator[None]:
    """Train the network's encoders through CUDA graphs.

    Each may run once between two calls of `zero_grad`, because its gradients stay in the graphs' buffers.
    """
    with ExitStack() as stack:
        for module in network.modules():
            if type(module).__name__ in _CAPTURABLE_IMAGE_MODELS:
                owner, method_name = module, "forward_features"
            elif type(module).__name__ in _CAPTURABLE_TEXT_MODELS:
                owner, method_name = network, "encode_tokens"
            else:
                continue
            graphed_encoder = _GraphedEncoder(module, getattr(owner, method_name))
            stack.enter_context(patch.object(owner, method_name, graphed_encoder))
        yield


@dataclass
class _Capture:
    """The graphs of one input shape, and the tensors that they read and write."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    output_gradient: Tensor
    parameter_gradients: list[Tensor | None]


class _EncoderCall(nn.Module):
    """`function` as a module with the parameters of `encoder`, for `functional_call`."""

    def __init__(self, encoder: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.encoder, self.function = encoder, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class _GraphedEncoder:
    def __init__(self, encoder: nn.Module, function: Callable[..., Tensor]) -> None:
        self._call = _EncoderCall(encoder, function)
        self._parameters = {name: value for name, value in self._call.named_parameters() if value.requires_grad}
        self._gradient_buffers = [torch.empty_like(parameter) for parameter in self._parameters.values()]
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._has_failed = False

    def __call__(self, *inputs: Tensor, **keywords: Any) -> Tensor:
        is_training = self._call.encoder.training and torch.is_grad_enabled()
        if is_training and not any(keywords.values()) and (capture := self._get_capture(inputs)):
            return _Replay.apply(capture, *inputs, *self._parameters.values())
        return self._call.function(*inputs, **keywords)

    def _get_capture(self, inputs: tuple[Tensor, ...]) -> _Capture | None:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captures and len(self._captures) < _MAX_SHAPE_COUNT and not self._has_failed:
            try:
                # The warm-up must not advance the random number generator: a resumed run captures at another step.
                with torch.random.fork_rng([inputs[0].device]):
                    self._captures[shapes] = self._capture(inputs)
            except RuntimeError as error:
                self._has_failed = True
                print_message(f"Capturing a CUDA graph failed ({summarize_error(error)}). Continuing without it.")
        return self._captures.get(shapes)

    def _capture(self, inputs: tuple[Tensor, ...]) -> _Capture:
        static_inputs = [tensor.clone() for tensor in inputs]
        # New leaves on the same storage: the real ones are tied to the default stream by earlier steps.
        leaves: dict[str, Tensor] = {
            name: nn.Parameter(parameter.detach()) for name, parameter in self._parameters.items()
        }

        def run_forward() -> Tensor:
            return torch.func.functional_call(self._call, leaves, tuple(static_inputs))

        def run_backward(output: Tensor, output_gradient: Tensor) -> list[Tensor | None]:
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(output, list(leaves.values()), output_gradient, allow_unused=True)
            pairs = list(zip(self._gradient_buffers, gradients, strict=True))
            used_pairs = [(buffer, gradient) for buffer, gradient in pairs if gradient is not None]
            torch._foreach_copy_([buffer for buffer, _ in used_pairs], [gradient for _, gradient in used_pairs])
            return [None if gradient is None else buffer for buffer, gradient in pairs]

        # Libraries initialise and tune their kernels on first use, which a capture cannot hold.
        output = run_forward()
        output_gradient = torch.zeros_like(output)
        run_backward(output, output_gradient)
        del output
        leaves = {name: nn.Parameter(leaf.detach()) for name, leaf in leaves.items()}

        forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # "thread_local", because the loader's thread pins memory meanwhile.
        with torch.cuda.graph(forward_graph, self._memory_pool, capture_error_mode="thread_local"):
            output = run_forward()
        with torch.cuda.graph(backward_graph, self._memory_pool, capture_error_mode="thread_local"):
            gradients = run_backward(output, output_gradient)
        return _Capture(forward_graph, backward_graph, static_inputs, output.detach(), output_gradient, gradients)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, capture: _Capture, *inputs_and_parameters: Tensor) -> Tensor:
        context.capture = capture
        for static_input, tensor in zip(capture.inputs, inputs_and_parameters, strict=False):
            static_input.copy_(tensor)
        capture.forward_graph.replay()
        return capture.output.clone()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        capture: _Capture = context.capture
        capture.output_gradient.copy_(output_gradients[0])
        capture.backward_graph.replay()
        # Autograd adopts a tensor that nothing else refers to as `.grad`, without copying it.
        gradients = (None if buffer is None else buffer.detach() for buffer in capture.parameter_gradients)
        return (None, *(None for _ in capture.inputs), *gradients)
