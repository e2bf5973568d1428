"""Estimating how many samples fit in a device's memory, and reporting out-of-memory errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from vitimm_core.errors import UserError
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch

_USABLE_FRACTION = 0.85
_ACTIVATION_OVERHEAD = 1.3  # the backward pass and fragmentation, over the activations that are stored
_OPTIMIZER_BYTES_PER_PARAMETER = 16  # the weight, its gradient and AdamW's two moments, in fp32
SMALLER_MODEL_ADVICE = "Choose fewer modalities, a smaller preset, or a smaller chart.encoder or image.encoder."


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def get_available_bytes(device_context: DeviceContext) -> int:
    """Return the free memory of the device, plus what this process has reserved there."""
    if device_context.is_cuda:
        return torch.cuda.mem_get_info(device_context.device)[0] + torch.cuda.memory_reserved(device_context.device)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34


def check_optimizer_fits(network: nn.Module, available_bytes: int) -> None:
    """Raise `UserError` for a network that no micro-batch size and no checkpointing could fit in `available_bytes`."""
    parameter_count = count_parameters(network)
    required_bytes = parameter_count * _OPTIMIZER_BYTES_PER_PARAMETER
    if required_bytes > _USABLE_FRACTION * available_bytes:
        raise UserError(
            f"Training {parameter_count / 1e6:,.0f} million parameters needs over "
            f"{required_bytes / _USABLE_FRACTION / 2**30:.1f} GiB before any stay is loaded, and the GPU has "
            f"{available_bytes / 2**30:.1f} GiB free. {SMALLER_MODEL_ADVICE}"
        )


def measure_activation_bytes(network: nn.Module, batch: Batch, device_context: DeviceContext) -> int:
    """Return the bytes that a forward pass on `batch` would store for the backward pass, without storing them."""
    storage_sizes: dict[StorageWeakRef, int] = {}

    def record_storage(tensor: Tensor) -> None:
        if not _is_parameter_or_its_cast(tensor):
            storage_sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)), device_context.autocast():
        network.eval()(batch)
    return sum(storage_sizes.values())


def _is_parameter_or_its_cast(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return isinstance(tensor, nn.Parameter) or hasattr(node, "variable")  # only a leaf's node has `variable`


def estimate_max_batch_size(
    network: nn.Module, single_sample_batch: Batch, device_context: DeviceContext, available_bytes: int, has_ema: bool
) -> int:
    """Return how many samples like `single_sample_batch` can be trained on at once; it may be zero or negative."""
    # Beside the optimizer's state: a copy in half precision, and the EMA weights with the copy that validation makes.
    fixed_bytes = count_parameters(network) * (_OPTIMIZER_BYTES_PER_PARAMETER + 2 + 8 * has_ema)
    sample_bytes = measure_activation_bytes(network, single_sample_batch, device_context) * _ACTIVATION_OVERHEAD
    return int((available_bytes * _USABLE_FRACTION - fixed_bytes) // max(sample_bytes, 1))


@contextmanager
def explain_out_of_memory(micro_batch_size: int, can_enable_checkpointing: bool) -> Iterator[None]:
    """Turn an out-of-memory error into a UserError that names only the settings that would still help."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        flags = [f"--set micro_batch={micro_batch_size // 2}"] if micro_batch_size > 1 else []
        flags += ["--set checkpointing=true"] if can_enable_checkpointing else []
        fix = f"Add --resume {' '.join(flags)}, which gives the same result in less memory."
        raise UserError(
            f"The GPU ran out of memory with micro_batch={micro_batch_size}. {fix if flags else SMALLER_MODEL_ADVICE}"
        ) from error
