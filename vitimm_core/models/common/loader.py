"""Building batches ahead of the network, in worker processes."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vitimm_core.console import print_message
from vitimm_core.errors import summarize_error
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch

type BuildBatches[Key] = Callable[[Key], list[Batch]]
"""A picklable function whose result depends on the key alone, so any process may call it."""

_MAX_WORKER_COUNT = 12
_MIN_KEYS_PER_WORKER = 4
_MIN_SECONDS_FOR_WORKERS = 4.0
_MIN_SHARED_TENSOR_BYTES = 2**18  # below this, a pipe is faster than passing a file descriptor
_MIN_FREE_SHARED_BYTES = 2**30
# The fork server imports each of these that this process has imported, once for all workers.
_PRELOADED_MODULES = (
    "vitimm_core.training.loop",
    "vitimm_core.models.fusion.distillation",
    "transformers.tokenization_utils_tokenizers",
)


def load_batches[Key](
    build: BuildBatches[Key], keys: Sequence[Key], device_context: DeviceContext, worker_count: int | None
) -> Generator[list[Batch]]:
    """Yield `build(key)` for each of `keys`, in order. Close the generator (`contextlib.closing`) to stop its workers.

    With `worker_count` None, workers start only on a GPU, and only if the second key's build time shows
    that they save more than their start-up time. If the workers fail, this process builds the remaining batches.
    """
    done_count = 0
    if worker_count is None:
        build_seconds = 0.0
        for key in keys[:2]:  # the first call also pays for imports
            start_time = time.perf_counter()
            batches = build(key)
            build_seconds, done_count = time.perf_counter() - start_time, done_count + 1
            yield batches
        use_workers = device_context.is_cuda and build_seconds * (len(keys) - done_count) > _MIN_SECONDS_FOR_WORKERS
        worker_count = min(device_context.core_count - 1, _MAX_WORKER_COUNT) if use_workers else 0
    worker_count = min(worker_count, (len(keys) - done_count) // _MIN_KEYS_PER_WORKER)
    if worker_count > 0:
        try:
            with _start_workers(build, keys[done_count:], worker_count, device_context.is_cuda) as messages:
                for message in messages:
                    done_count += 1
                    yield message.to_batches()
        except (OSError, EOFError, RuntimeError) as error:
            # An error of `build` itself is raised again below, with its own traceback.
            print_message(f"The loader workers failed ({summarize_error(error)}). Continuing with workers=0.")
    yield from map(build, keys[done_count:])


@dataclass
class _BatchMessage:
    """Batches between processes: tensors travel in shared memory, and arrays through a pipe."""

    batches: list[dict[str, Tensor | np.ndarray]]

    def to_batches(self) -> list[Batch]:
        return [{name: torch.as_tensor(value) for name, value in batch.items()} for batch in self.batches]

    def pin_memory(self) -> _BatchMessage:
        """Called by DataLoader's pinning thread."""
        return _BatchMessage(
            [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in self.to_batches()]
        )


class _WorkerDataset[Key](torch.utils.data.Dataset):
    """Holds `build` as bytes, so that it is serialised once and the workers deserialise it in parallel."""

    def __init__(self, build: BuildBatches[Key]) -> None:
        self._serialized_build = pickle.dumps(build)

    @cached_property
    def _build(self) -> BuildBatches[Key]:
        return pickle.loads(self._serialized_build)

    def __getitem__(self, key: Key) -> _BatchMessage:
        return _BatchMessage(
            [{name: _prepare_for_transfer(tensor) for name, tensor in batch.items()} for batch in self._build(key)]
        )


def _prepare_for_transfer(tensor: Tensor) -> Tensor | np.ndarray:
    """Move `tensor` to shared memory if that has space, else return it as an array.

    DataLoader would do the move in a background thread, where a failure loses the batch and the training
    loop hangs. Docker's default is 64 MB of shared memory.
    """
    if tensor.nbytes >= _MIN_SHARED_TENSOR_BYTES:
        with suppress(OSError, RuntimeError):
            if sys.platform != "linux" or shutil.disk_usage("/dev/shm").free >= _MIN_FREE_SHARED_BYTES:
                return tensor.share_memory_()
    return tensor.numpy()


@contextmanager
def _start_workers[Key](
    build: BuildBatches[Key], keys: Sequence[Key], worker_count: int, pin_memory: bool
) -> Iterator[Iterator[_BatchMessage]]:
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload([name for name in (__name__, *_PRELOADED_MODULES) if name in sys.modules])
    with warnings.catch_warnings(), _hide_main_module():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the user chose `worker_count`
        messages: Any = iter(
            DataLoader(
                _WorkerDataset(build),
                batch_size=None,
                sampler=keys,
                num_workers=worker_count,
                pin_memory=pin_memory,
                worker_init_fn=_initialize_worker,
                multiprocessing_context=context,
                generator=torch.Generator(),
            )
        )
    try:
        yield messages
    finally:
        # The workers ignore SIGTERM, which is how Python would stop them at exit.
        messages._shutdown_workers()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Stop multiprocessing from running the user's script again in each worker that starts in this block."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _initialize_worker(_worker_index: int) -> None:
    # A terminal or a scheduler signals every process, and the parent needs batches until it has saved.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    cv2.setNumThreads(1)  # each worker has one core
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """DataLoader's own check watches the fork server, which outlives a killed parent while any worker does."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
