"""The samples of each training step.

A step's batch depends only on the seed and the step's index. So a resumed run, and a run with any number of workers or
devices, gets the same samples with the same augmentation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from vitimm_core.config.train import TrainConfig
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch, Collator

BatchProvider = Callable[[np.ndarray, Sequence[np.random.Generator]], tuple[list[Sample], np.ndarray]]
"""Takes indices into the training split and one rng per index. Returns the samples and their targets."""


@dataclass
class TrainBatchDataset:
    """Item n is this rank's shard of step n, as a list of micro-batches. The length is the step count."""

    get_batch: BatchProvider
    sample_count: int
    collate: Collator
    config: TrainConfig
    device_context: DeviceContext
    micro_batch_size: int = 1
    """`configure_for_device` sets it."""
    epoch_size: int | None = None
    """The number of draws for each of the setting `epochs`; by default, `sample_count`."""
    _permutations: dict[int, np.ndarray] = field(default_factory=dict)
    """By epoch; only the latest is kept."""

    @property
    def batch_size(self) -> int:
        """The global batch size, over all ranks."""
        return max(min(self.config.training.batch_size, self.sample_count), self.device_context.world_size)

    def __len__(self) -> int:
        config = self.config.training
        return max(
            math.ceil(config.epochs * (self.epoch_size or self.sample_count) / self.batch_size), config.min_steps
        )

    def __getitem__(self, step: int) -> list[Batch]:
        # A draw index counts the samples drawn since the start of training, over all epochs and ranks.
        draw_indices = step * self.batch_size + np.arange(self.batch_size)
        draw_indices = draw_indices[self.device_context.rank :: self.device_context.world_size]
        micro_batches = []
        for chunk in np.array_split(draw_indices, math.ceil(len(draw_indices) / self.micro_batch_size)):
            rngs = [np.random.default_rng([self.config.training.seed, 1, draw_index]) for draw_index in chunk]
            samples, targets = self.get_batch(np.array([self._get_sample_index(index) for index in chunk]), rngs)
            micro_batches.append(self.collate(samples, rngs) | {"targets": torch.from_numpy(targets)})
        return micro_batches

    def _get_sample_index(self, draw_index: int) -> int:
        epoch, offset = divmod(draw_index, self.sample_count)
        if epoch not in self._permutations:
            rng = np.random.default_rng([self.config.training.seed, 0, epoch])
            self._permutations = {epoch: rng.permutation(self.sample_count)}
        return self._permutations[epoch][offset]
