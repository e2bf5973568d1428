"""The base class of the networks: what the training loop and batched prediction need from one."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.backbone import Backbone
from vitimm_core.models.common.spec import ModelSpec

Batch = dict[str, Tensor]
OptionalRngs = Sequence[np.random.Generator] | None


class Collator(Protocol):
    """It runs in loader workers, so it must be picklable and must not refer to the network."""

    def __call__(self, samples: Sequence[Sample], rngs: OptionalRngs = None) -> Batch:
        """Convert `samples` to tensors. With `rngs`, one per sample, apply training-time augmentation and dropout."""


class Network(nn.Module):
    spec: ModelSpec
    collate: Collator

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits (samples × outputs), and an auxiliary loss that is summed over the samples."""
        raise NotImplementedError

    def compute_task_loss(self, logits: Tensor, targets: Tensor, positive_weight: Tensor) -> Tensor:
        """Return the loss of the result of `forward`, summed over the samples."""
        return self.spec.task.compute_batch_loss(logits, targets, positive_weight)

    def collate_pixels(self, samples: Sequence[Sample]) -> Batch:
        """Like `collate`, but with every image as pixels, even if its features are cached."""
        return self.collate(samples)

    def get_fine_tuned_modules(self) -> list[nn.Module]:
        """Return the modules whose learning rate is multiplied by the setting `fine_tune`."""
        return [
            module for module in self.modules() if isinstance(module, Backbone) and not module.uses_full_learning_rate
        ]

    def get_parameter_groups(self, fine_tune_factor: float) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, each with a `learning_rate_factor`: 1 or `fine_tune_factor`.

        A checkpoint stores optimizer state by parameter index, so the order must not change.
        """
        fine_tuned = set(nn.ModuleList(self.get_fine_tuned_modules()).parameters())
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        factors = {False: 1.0, True: fine_tune_factor}
        return [
            {"params": parameters, "learning_rate_factor": factor}
            for is_fine_tuned, factor in factors.items()
            if (parameters := [parameter for parameter in trainable if (parameter in fine_tuned) == is_fine_tuned])
        ]
