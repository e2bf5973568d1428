"""The batches of pretraining. Each depends only on the seed, the step and the rank, so a resumed run repeats them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from vitimm_core.config.parts import TrainingConfig
from vitimm_core.config.vision import PRETRAINED_PANEL_SIZE, VisionConfig
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch
from vitimm_core.pretraining.corpus import Corpus
from vitimm_core.pretraining.sampling import SampleBatch, build_samples
from vitimm_core.pretraining.teachers import OutcomeTeachers
from vitimm_core.rendering.augmentation import augment_chart
from vitimm_core.rendering.auxiliary_targets import compute_auxiliary_targets
from vitimm_core.rendering.renderer import ChartRenderer

STEPS_PER_GROUP = 8
"""The batches of this many steps are built together, because a teacher's call has a high fixed cost."""


@dataclass
class PretrainingBatches:
    corpus: Corpus
    sample_weights: np.ndarray
    teachers: OutcomeTeachers
    config: TrainingConfig
    device_context: DeviceContext

    @cached_property
    def _renderer(self) -> ChartRenderer:
        return ChartRenderer(self.corpus.layout, VisionConfig(panel=PRETRAINED_PANEL_SIZE), has_logarithmic_time=True)

    @cached_property
    def _cumulative_weights(self) -> np.ndarray:
        return self.sample_weights.cumsum()

    def build_group(self, group_index: int) -> list[Batch]:
        """Return this rank's batch of each step of the group. A target is NaN if its outcome has no teacher."""
        config, corpus, context = self.config, self.corpus, self.device_context
        rng = np.random.default_rng([config.seed, group_index, context.rank])
        count = STEPS_PER_GROUP * max(config.batch_size // context.world_size, 1)
        indices = np.searchsorted(
            self._cumulative_weights, rng.uniform(0, self._cumulative_weights[-1], count), "right"
        )
        samples = build_samples(corpus, indices, rng)
        strength = config.augmentation_strength
        samples.charts[:] = [augment_chart(chart, corpus.layout, strength, rng, False) for chart in samples.charts]
        soft_targets, labels = self.teachers.predict_probabilities(indices, samples), corpus.labels[indices]
        blended = config.distillation_weight * soft_targets + (1 - config.distillation_weight) * labels
        batch = self.collate(samples) | {"targets": torch.from_numpy(np.where(np.isnan(labels), soft_targets, blended))}
        chunks = zip(*(tensor.chunk(STEPS_PER_GROUP) for tensor in batch.values()), strict=True)
        return [dict(zip(batch, tensors, strict=True)) for tensors in chunks]

    def collate(self, samples: SampleBatch) -> Batch:
        arrays = {
            "pixels": self._renderer.rasterize_batch(samples.charts),
            "readings": compute_auxiliary_targets(samples.charts, self.corpus.layout),
            "context": samples.context,
            "forecasts": samples.forecasts,
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
