"""The fusion network with its text encoder, as an `Estimator`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.device_context import Device, DeviceContext
from vitimm_core.models.common.estimator import AttentionMethod, ImageKey
from vitimm_core.models.common.network_estimator import NetworkEstimator
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.models.common.weights import load_weights
from vitimm_core.models.fusion.attention import compute_heatmaps
from vitimm_core.models.fusion.encoders import BackboneEncoder
from vitimm_core.models.fusion.network import FusionNetwork
from vitimm_core.models.fusion.text_attention import compute_text_attention
from vitimm_core.storage.schemas.run import TEXT_DIRECTORY


class FusionEstimator(NetworkEstimator):
    network: FusionNetwork
    train_function_name = "vitimm_core.models.fusion.training:train_network"

    @classmethod
    def load(cls, directory: Path, spec: ModelSpec, device: Device) -> Self:
        network = FusionNetwork(spec, TextFeaturizer.load(directory, spec, device), load_pretrained=False)
        load_weights(network, directory)
        return cls(network, DeviceContext(device))

    def save(self, directory: Path) -> None:
        super().save(directory)
        if self.network.text_model is not None:
            loader = self.network.text_featurizer.loader
            loader.save(directory / TEXT_DIRECTORY, loader.load_model_config())
        elif self.spec.text_modalities:
            self.network.text_featurizer.save(directory)

    def predict_logits(self, samples: Sequence[Sample]) -> np.ndarray:
        if self.network.text_adapters and isinstance(samples, SampleDataset):
            self.network.text_featurizer.preload(samples, self.spec.text_modalities)
        for encoder in self.network.get_frozen_encoders().values() if isinstance(samples, SampleDataset) else ():
            encoder.frozen_encoder.preload(samples)
        return super().predict_logits(samples)

    def get_image_encoders(self) -> list[torch.nn.Module]:
        return [encoder for encoder in self.network.image_encoders.values() if type(encoder) is BackboneEncoder]

    def compute_image_attention(
        self, sample: Sample, image_keys: Sequence[ImageKey], output_index: int
    ) -> list[tuple[AttentionMethod, np.ndarray]]:
        batch = self.device_context.move_to_device(self.network.collate_pixels([sample]))
        return compute_heatmaps(self.network.eval(), batch, image_keys, output_index)

    def compute_text_attention(self, sample: Sample) -> list[tuple[str, np.ndarray]]:
        return compute_text_attention(self.network, sample)
