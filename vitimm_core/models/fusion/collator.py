"""Converting samples to the fusion network's tensors. Charts are augmented and rasterized here, for every batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.frozen_images import FrozenImageEncoder
from vitimm_core.models.common.item_batches import get_vector_prefix, index_items
from vitimm_core.models.common.network import Batch, OptionalRngs
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.rendering.augmentation import augment_chart, augment_image
from vitimm_core.rendering.auxiliary_targets import compute_auxiliary_targets
from vitimm_core.rendering.scaled_chart import ScaledChart

HAS_TEXT = "told"  # a batch key's suffix, which is fixed because it also names an input of an exported model
_MAX_NOISE_STD = 1.5


@dataclass
class FusionCollator:
    """Builds batches with these keys, where NAME is a modality:

    - `facts`: samples × features.
    - `NAME.pixels`: the images that exist, with the arrays of `index_items`.
    - `NAME.frozen_features` replaces `NAME.pixels` for a modality in `frozen_image_encoders`, which is not augmented.
    - `NAME.features.values`: likewise the vectors of `encode_features`.
    - `NAME.text`: a frozen encoder's features. The mask `NAME.{HAS_TEXT}` is 1 where the sample has that text.
    - `input_ids` and `attention_mask`, for a fine-tuned text model.
    - In training, `dropout_mask`, `NAME.auxiliary_targets`, `NAME.auxiliary_weights`, and the noise of features.
    """

    spec: ModelSpec
    text_featurizer: TextFeaturizer
    frozen_image_encoders: dict[str, FrozenImageEncoder]
    train_sample_count: int = 1
    """`train_network` sets it."""

    def __call__(self, samples: Sequence[Sample], rngs: OptionalRngs = None) -> Batch:
        spec, model_config = self.spec, self.spec.config.model
        arrays = {"facts": np.array([spec.fact_encoder.encode(sample.facts) for sample in samples], np.float32)}
        if rngs:
            samples = [self._apply_modality_dropout(sample, rng) for sample, rng in zip(samples, rngs, strict=True)]
            # From each sample's own rng, so that dropout does not depend on how a batch is split between devices.
            keep_mask = [rng.random(model_config.hidden_size, np.float32) >= model_config.dropout for rng in rngs]
            arrays["dropout_mask"] = np.array(keep_mask) / np.float32(1 - model_config.dropout)
        for modality in spec.visual_modalities:
            arrays |= self._collate_images(modality, samples, rngs)
        for modality in spec.feature_modalities:
            arrays |= self._collate_vectors(modality, samples, rngs)
        if spec.text_is_frozen:
            for name in spec.text_modalities:
                texts = [sample.texts.get(name, "") for sample in samples]
                arrays[f"{name}.text"] = self.text_featurizer.transform(name, texts, out_of_fold=bool(rngs))
                arrays[f"{name}.{HAS_TEXT}"] = np.array([[bool(text)] for text in texts], np.float32)
        elif spec.text_modalities:
            arrays |= self.text_featurizer.loader.tokenize([sample.text for sample in samples], pad_to_multiple_of=16)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _apply_modality_dropout(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Mask each modality with probability `modality_dropout`, unless that would mask all of them."""
        present_names = [modality.name for modality in self.spec.modalities if modality.name in sample.present_names]
        dropped_names = [name for name in present_names if rng.random() < self.spec.config.training.modality_dropout]
        return sample.mask_modalities(dropped_names) if 0 < len(dropped_names) < len(present_names) else sample

    def _collate_images(
        self, modality: FittedModality, samples: Sequence[Sample], rngs: OptionalRngs
    ) -> dict[str, np.ndarray]:
        name, training_config = modality.name, self.spec.config.training
        image_counts = [len(sample.images.get(name, ())) for sample in samples]
        if not any(image_counts):
            return {}
        images = [image for sample in samples for image in sample.images.get(name, ())]
        arrays = index_items(name, image_counts, modality.is_list)
        indices = arrays[f"{name}.indices"]
        # A pretrained encoder has already learnt to read the panels.
        if rngs and modality.layout and training_config.auxiliary_loss_weight and not modality.pretrained_concepts:
            charts = [image for image in images if isinstance(image, ScaledChart)]
            arrays[f"{name}.auxiliary_targets"] = compute_auxiliary_targets(charts, modality.layout)
            # A sample has one label however many charts it has, so its auxiliary loss is their mean.
            arrays[f"{name}.auxiliary_weights"] = 1 / np.array(image_counts, np.float32)[indices]
        if frozen_encoder := self.frozen_image_encoders.get(name):
            if rngs and not frozen_encoder.grid_shape:
                arrays[f"{name}.noise"] = self._draw_noise(image_counts, frozen_encoder.feature_count, rngs)
            return arrays | {f"{name}.frozen_features": frozen_encoder.encode(images)}
        if rngs and training_config.augmentation_strength:
            pairs = zip(images, indices, strict=True)
            images = [self._augment_input(modality, image, rngs[index]) for image, index in pairs]
        return arrays | {f"{name}.pixels": modality.rasterize_inputs(images)}

    def _augment_input(self, modality: FittedModality, image: VisualInput, rng: np.random.Generator) -> VisualInput:
        strength = self.spec.config.training.augmentation_strength
        if isinstance(image, ScaledChart):
            assert modality.layout
            return augment_chart(image, modality.layout, strength, rng, not modality.uses_panel_transformer)
        return augment_image(image, strength, rng)

    def _collate_vectors(
        self, modality: FittedModality, samples: Sequence[Sample], rngs: OptionalRngs
    ) -> dict[str, np.ndarray]:
        name, prefix = modality.name, get_vector_prefix(modality.name)
        if not (vectors := [sample.features[name] for sample in samples if name in sample.features]):
            return {}
        vector_counts = [len(sample.features.get(name, ())) for sample in samples]
        arrays = index_items(prefix, vector_counts, modality.is_feature_list)
        if rngs:
            arrays[f"{prefix}.noise"] = self._draw_noise(vector_counts, modality.feature_count, rngs)
        return arrays | {f"{prefix}.values": np.concatenate(vectors)}

    def _draw_noise(
        self, item_counts: list[int], feature_count: int, rngs: Sequence[np.random.Generator]
    ) -> np.ndarray:
        """Return items × features of Gaussian noise, which augments standardized features.

        It acts as a ridge penalty, so it grows with the number of features for each training sample.
        """
        std = min(math.sqrt(feature_count / self.train_sample_count), _MAX_NOISE_STD)
        noise = [
            rng.standard_normal((count, feature_count), "f4") for count, rng in zip(item_counts, rngs, strict=True)
        ]
        return np.concatenate(noise) * (std * self.spec.config.training.augmentation_strength)
