"""Choosing a usable device and its autocast precision, and this process's rank under torchrun.

torch is imported only where it is used, so that a model without tensors runs without it.
"""

from __future__ import annotations

import atexit
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.errors import UserError, summarize_error

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from vitimm_core.models.common.spec import ModelSpec

type Device = torch.device | str

_DISTRIBUTED_TIMEOUT = timedelta(hours=6)  # other ranks wait while one fills a cache or writes the report
_NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
_INSTALL_ADVICE = "Install the PyTorch build that suits this GPU and its driver (docs/clusters.md)"


@dataclass(frozen=True)
class DeviceContext:
    device_name: Device
    autocast_dtype: torch.dtype | None = None
    """None for fp32."""
    rank: int = 0
    world_size: int = 1

    @classmethod
    def for_model(cls, spec: ModelSpec) -> Self:
        """Return `for_training`, unless this is the only process and the model runs without torch."""
        is_single_process = int(os.environ.get("WORLD_SIZE", 1)) == 1
        is_torch_free = is_single_process and _can_skip_torch(spec, spec.config.device.name)
        return cls("cpu") if is_torch_free else cls.for_training(spec.config)

    @classmethod
    def for_training(cls, config: TrainConfig) -> Self:
        """Select the device, and join the process group if torchrun started this process."""
        import torch
        import torch.distributed as dist

        from vitimm_core.models.common.openmp import limit_openmp_spinning

        limit_openmp_spinning()
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        device = choose_device(config.device.name, int(os.environ.get("LOCAL_RANK", 0)) if world_size > 1 else None)
        if device.index is not None:
            torch.cuda.set_device(device)
        if world_size > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_DISTRIBUTED_TIMEOUT)
            atexit.register(dist.destroy_process_group)
        rank = dist.get_rank() if world_size > 1 else 0
        return cls(device, _choose_autocast_dtype(device, config.device.precision), rank, world_size)

    @contextmanager
    def exit_promptly_on_error(self) -> Iterator[None]:
        """After an exception in this block, skip the process group's shutdown at exit.

        Under NCCL that shutdown waits for the other ranks, which wait for this one. Once this process has
        exited, their collectives fail and the launcher ends them.
        """
        try:
            yield
        except BaseException:
            if self.world_size > 1:
                import torch.distributed as dist

                atexit.unregister(dist.destroy_process_group)
            raise

    @contextmanager
    def use_node_cores(self) -> Iterator[None]:
        """Use all of the node's cores for work that one rank does while the others wait for it.

        torchrun limits each rank to one thread.
        """
        import torch
        from joblib import cpu_count

        thread_count = torch.get_num_threads()
        if self.world_size > 1:
            torch.set_num_threads(cpu_count(only_physical_cores=True))
        try:
            yield
        finally:
            if self.world_size > 1:
                torch.set_num_threads(thread_count)

    @cached_property
    def device(self) -> torch.device:
        import torch

        return torch.device(self.device_name)

    @property
    def core_count(self) -> int:
        """The node's cores per rank, within its affinity mask and its container's quota."""
        from joblib import cpu_count

        return cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def is_cuda(self) -> bool:
        return str(self.device_name).startswith("cuda")

    def autocast(self) -> torch.autocast:
        import torch

        # No cache: a CUDA graph must record each weight's cast, and a forward pass uses each weight once anyway.
        return torch.autocast(self.device.type, self.autocast_dtype, bool(self.autocast_dtype), cache_enabled=False)

    def move_to_device(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over all ranks. It uses gloo on the CPU, so it never synchronizes with a GPU."""
        if self.world_size == 1:
            return values
        import torch
        import torch.distributed as dist

        summed = torch.from_numpy(np.array(values, float))
        try:
            dist.all_reduce(summed, group=_get_cpu_group())
        except RuntimeError as error:
            raise UserError(
                f"Rank {self.rank} lost its connection to another process ({summarize_error(error)}). "
                "See that process's error, then run the same command with --resume."
            ) from error
        return summed.numpy()

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give every rank the main process's buffers of `module`, such as batch normalization's statistics."""
        import torch

        for buffer in module.buffers() if self.world_size > 1 else ():
            values = buffer.cpu().double().numpy()
            buffer.copy_(
                torch.from_numpy(self.all_reduce_sum(values if self.is_main_process else np.zeros_like(values)))
            )

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def __str__(self) -> str:
        name = "the CPU"
        if self.is_cuda:
            import torch

            name = torch.cuda.get_device_name(self.device)
        precision = {"None": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}[str(self.autocast_dtype)]
        return f"{name} in {precision}" + (f", {self.world_size} processes" if self.world_size > 1 else "")


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute fp32 matrix products and convolutions at full precision on a GPU too."""
    import torch

    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


@cache
def _get_cpu_group() -> Any:
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=_DISTRIBUTED_TIMEOUT)


def _can_skip_torch(spec: ModelSpec, device_name: str) -> bool:
    """A GPU that the user names is checked even if the model does not use it."""
    return not spec.needs_torch and device_name in ("auto", "cpu")


def choose_model_device(spec: ModelSpec, name: str) -> Device:
    """Like `choose_device`, but without importing torch for a model that does not need it."""
    return "cpu" if _can_skip_torch(spec, name) else choose_device(name)


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """Return the device for the setting `device=name`. `local_rank` selects the GPU under torchrun.

    With `auto`, an unusable GPU gives the CPU and a message. Under torchrun it is an error, because all
    processes must use one backend.
    """
    import torch

    if name == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if local_rank is not None:
        device = torch.device("cuda", local_rank)
    if cause := _diagnose_gpu(device):
        message = f"PyTorch {torch.__version__} cannot use the GPU '{device}': {cause}. {_INSTALL_ADVICE}"
        if name != "auto" or local_rank is not None:
            raise UserError(f"{message}, or use --device cpu.")
        print_message(f"{message}. Using the CPU.")
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    if (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
        fix = "Leave the device unset" if local_rank is None else "Lower --nproc-per-node"
        raise UserError(f"PyTorch sees no GPU '{device}' here (GPU count: {gpu_count}). {fix}, or use --device cpu.")
    return device


@cache  # PyTorch warns of a failed initialisation only once
def _diagnose_gpu(device: torch.device) -> str | None:
    """Return why an installed GPU cannot run a kernel. Return None if it can, or if there is no such GPU."""
    import torch

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            if caught_warnings:  # such as a driver that is too old
                return str(caught_warnings[0].message).partition(". ")[0]
            return "this build has no CUDA" if not torch.version.cuda and _NVIDIA_DEVICE_FILE.exists() else None
        try:
            if (device.index or 0) < torch.cuda.device_count():
                torch.ones(1, device=device).item()
        except RuntimeError as error:  # such as a card that this build has no kernels for
            return summarize_error(error)
    return None


def _choose_autocast_dtype(device: torch.device, precision: str) -> torch.dtype | None:
    """Return the dtype of mixed-precision training for the setting `precision`, or None for fp32."""
    import torch

    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None
