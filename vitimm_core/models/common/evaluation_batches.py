"""Batched inference, for validation and prediction: running a network over samples, without gradients."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from vitimm_core.data.concurrency import map_in_threads
from vitimm_core.modalities.samples import Sample, count_max_images
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch, Network

_MAX_BATCH_SIZE = 64
_MAX_BATCH_PIXEL_COUNT = 4_000_000
_MAX_THREAD_COUNT = 4  # more would wait for the GIL
_MIN_BATCHES_PER_THREAD = 4


class EvaluationBatches:
    """`samples` in consecutive batches. It is sent to loader workers, so it keeps no reference to the network."""

    def __init__(self, network: Network, samples: Sequence[Sample], device_context: DeviceContext) -> None:
        self.samples, self.collate, self.device_context = samples, network.collate, device_context
        modalities = network.spec.visual_modalities
        pixel_count = max([1, *(math.prod(item.image_shape) * count_max_images(samples, item) for item in modalities)])
        self.batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXEL_COUNT // pixel_count))
        self.start_indices = range(0, len(samples), self.batch_size)[device_context.rank :: device_context.world_size]
        """The first sample index of each batch that this rank evaluates."""

    def build_batches(self, start_index: int) -> list[Batch]:
        """Return the batch at `start_index`, in a list of one, as `load_batches` expects."""
        return [self.collate(self.samples[start_index : start_index + self.batch_size])]

    @torch.no_grad()
    def compute_logits(self, network: Network, batches: Iterator[list[Batch]]) -> np.ndarray:
        """Take one item of `batches` for each start index, and return the logits of all ranks, as samples × outputs."""
        network.eval()
        logits = torch.zeros(len(self.samples), len(network.spec.task.outputs), device=self.device_context.device)
        for start_index in self.start_indices:
            (batch,) = next(batches)
            logits[start_index : start_index + self.batch_size] = network(self.device_context.move_to_device(batch))[0]
        return self.device_context.all_reduce_sum(logits.cpu().numpy().astype(float))

    def choose_thread_count(self, network: Network) -> int:
        """Return how many batches `compute_logits_in_threads` should run at once. Below 2, it gains nothing."""
        if self.device_context.is_cuda or self.device_context.world_size > 1 or not network.spec.is_small_network:
            return 1
        return min(torch.get_num_threads(), _MAX_THREAD_COUNT, len(self.start_indices) // _MIN_BATCHES_PER_THREAD)

    def compute_logits_in_threads(self, network: Network, thread_count: int) -> np.ndarray:
        """Like `compute_logits`, with each of `thread_count` threads rasterizing and running whole batches."""

        @torch.no_grad()
        def compute_batch(start_index: int) -> np.ndarray:
            (batch,) = self.build_batches(start_index)
            return network(batch)[0].numpy().astype(float)

        network.eval()
        total_thread_count = torch.get_num_threads()
        with threadpool_limits(1, "blas"):
            torch.set_num_threads(total_thread_count // thread_count)
            try:
                return np.concatenate(list(map_in_threads(compute_batch, self.start_indices, thread_count)))
            finally:
                torch.set_num_threads(total_thread_count)
