"""The part of `Estimator` that is the same for every `Network`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import nn

from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.backbone import Backbone
from vitimm_core.models.common.device_context import Device, DeviceContext, disable_tf32
from vitimm_core.models.common.estimator import FUSED, Estimator
from vitimm_core.models.common.evaluation_batches import EvaluationBatches
from vitimm_core.models.common.item_batches import get_vector_prefix, pad_items
from vitimm_core.models.common.loader import load_batches
from vitimm_core.models.common.network import Network
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.weights import load_weights, save_weights

if TYPE_CHECKING:
    from vitimm_core.training.context import TrainContext


class NetworkEstimator(Estimator):
    train_function_name: ClassVar[str]
    """The function from a `TrainContext` to a trained network, as MODULE:FUNCTION. Only `fit` imports it."""
    build_network: ClassVar[Callable[..., Network]]
    """Takes `spec` and `load_pretrained`. A subclass whose network needs more overrides `load` instead."""
    _allows_threads = True

    def __init__(self, network: Network, device_context: DeviceContext) -> None:
        self.spec, self.network, self.device_context = network.spec, network.to(device_context.device), device_context

    @classmethod
    def fit(cls, context: TrainContext) -> Self:
        return cls(resolve_name(cls.train_function_name)(context), context.device_context)

    @classmethod
    def load(cls, directory: Path, spec: ModelSpec, device: Device) -> Self:
        network = cls.build_network(spec, load_pretrained=False)
        load_weights(network, directory)
        return cls(network, DeviceContext(device))

    def save(self, directory: Path) -> None:
        save_weights(self.network, directory)

    def predict_logits(self, samples: Sequence[Sample]) -> np.ndarray:
        """Compute in fp32 on every device, so that calibration and prediction agree wherever each runs.

        In half precision a sample's score would also depend on the shape of its batch.
        """
        dataset = EvaluationBatches(self.network, samples, self.device_context)
        if self._allows_threads and (thread_count := dataset.choose_thread_count(self.network)) > 1:
            return dataset.compute_logits_in_threads(self.network, thread_count)
        # A list holds only a few samples, whose texts a worker could not encode.
        worker_count = self.spec.config.device.prediction_worker_count if isinstance(samples, SampleDataset) else 0
        batches = load_batches(dataset.build_batches, dataset.start_indices, self.device_context, worker_count)
        with closing(batches), disable_tf32():
            return dataset.compute_logits(self.network, batches)

    def compute_embeddings(self, samples: SampleDataset) -> dict[str, np.ndarray]:
        """The fused features are the output layer's input. A modality's are that input when all others are masked."""
        embeddings = {}
        for name in samples.modality_names:
            is_present = samples.get_present_mask(name)[:, None] & (name not in samples.masked_names)
            embeddings[name] = np.where(is_present, self._capture_features(samples.isolate_modality(name)), np.nan)
        if self.spec.definition.reads_facts and self.spec.fact_encoder.feature_count:
            embeddings[FACTS] = self._capture_features(samples.mask_modalities(*samples.modality_names))
        return embeddings | {FUSED: self._capture_features(samples)}

    def _capture_features(self, samples: SampleDataset) -> np.ndarray:
        """Return the input of `network.output` as samples × features, averaged over any sub-networks."""
        batches: list[np.ndarray] = []

        def capture_input(_module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            batches.append(arguments[0].reshape(-1, *arguments[0].shape[-2:]).mean(0).float().cpu().numpy())

        estimator = copy(self)
        estimator._allows_threads = False  # the hook needs the batches in order
        with self.network.get_submodule("output").register_forward_pre_hook(capture_input):
            estimator.predict_logits(samples)
        return np.concatenate(batches)

    def get_image_encoders(self) -> list[nn.Module]:
        return [module for module in self.network.modules() if isinstance(module, Backbone)]

    def build_onnx_inputs(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        arrays = {name: tensor.numpy() for name, tensor in self.network.collate_pixels(samples).items()}
        for modality in self.spec.pixel_modalities:
            empty_image = np.zeros((*modality.image_shape, 3), np.uint8)
            pad_items(arrays, f"{modality.name}.pixels", empty_image, len(samples), modality.is_list)
        for modality in self.spec.feature_modalities:
            key, empty_vector = f"{get_vector_prefix(modality.name)}.values", np.zeros(modality.feature_count, "f4")
            pad_items(arrays, key, empty_vector, len(samples), modality.is_feature_list)
        return dict(sorted(arrays.items()))

    def get_onnx_module(self) -> nn.Module:
        return self.network
