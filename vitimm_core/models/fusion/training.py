"""Initializing and training the fusion network."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from vitimm_core.config.train import TrainConfig
from vitimm_core.modalities.initial_scales import list_new_charts
from vitimm_core.models.common.backbone import make_image_key
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.transfer import load_matching_weights
from vitimm_core.models.common.weights import WEIGHTS_FILE, load_weights, save_weights
from vitimm_core.models.fusion.encoders import FrozenBackboneEncoder
from vitimm_core.models.fusion.network import FusionNetwork
from vitimm_core.models.fusion.pretrained_charts import start_from_pretrained
from vitimm_core.models.fusion.transfer import build_axis_maps
from vitimm_core.training.context import TrainContext
from vitimm_core.training.loop import fit_network

_MAX_NORMALIZATION_COUNT = 4096
_MAX_FINE_TUNING_EPOCH_COUNT = 4
_FINE_TUNING_SAMPLE_COUNT = 20_000  # drawn over all epochs; more did not improve on held-out stays


def build_network(context: TrainContext) -> FusionNetwork:
    """Return a network with pretrained encoders and otherwise random weights. Sets its spec's `text_feature_count`."""
    spec, text_featurizer = context.spec, context.text_featurizer
    if spec.text_modalities and spec.text_is_frozen:
        spec = spec.model_copy(update={"text_feature_count": text_featurizer.encoder.encode([""]).shape[1]})
    return FusionNetwork(spec, text_featurizer, load_pretrained=True)


def train_network(context: TrainContext) -> FusionNetwork:
    """Build the network, initialize it from the training split or from `--init`, and train it."""
    spec, config = context.spec, context.spec.config
    torch.manual_seed(config.training.seed)
    network = build_network(context)
    network.collate.train_sample_count = len(context.train.samples)
    for name in spec.text_modalities if spec.text_is_frozen else ():
        texts = [sample_texts[name] for sample_texts in context.train.samples.get_texts() if sample_texts.get(name)]
        text_features = context.text_featurizer.transform(name, texts[:_MAX_NORMALIZATION_COUNT], out_of_fold=True)
        network.get_text_adapter(name).fit(text_features)
    for name in (modality.name for modality in spec.feature_modalities):
        vectors = list(_iter_subsample(context, name, "features"))
        network.get_vector_encoder(name).fit(np.concatenate(vectors))
    # Initialize the bias to the prior log-odds. Otherwise the first steps fit the base rate and saturate the tanh.
    prior_logits = spec.task.compute_prior_logits(context.train.targets)
    is_balanced = config.training.balance_classes and "balance_classes" not in spec.task.unused_settings
    if prior_logits is not None and not is_balanced:
        assert network.output.bias is not None
        network.output.bias.data.copy_(torch.from_numpy(prior_logits))
    new_charts = list_new_charts(spec.modalities, context.init_spec.modalities if context.init_spec else ())
    pretrained_names = [item.name for item in new_charts if item.pretrained_concepts]
    probe_logits = start_from_pretrained(network, context, pretrained_names) if pretrained_names else None
    if context.init_directory and context.init_spec:
        load_matching_weights(network, context.init_directory, build_axis_maps(network, context.init_spec))
    frozen_encoders = network.get_frozen_encoders()
    for name, encoder in frozen_encoders.items():
        _prepare_frozen_encoder(encoder, name, context)
    get_batch = None
    if config.training.distillation_weight:
        from vitimm_core.models.fusion.distillation import DistillationSampler  # imports LightGBM

        with context.device_context.use_node_cores():
            get_batch = DistillationSampler(context, probe_logits)
    if probe_logits is not None and not (get_batch and get_batch.beats_probe):
        network.spec = context.spec = _apply_fine_tuning_schedule(network.spec, context.train.epoch_size)
    with ExitStack() as stack:
        for encoder in frozen_encoders.values():
            stack.enter_context(encoder.detach_backbone())
        fit_network(network, context, get_batch=get_batch)
    return network


def _apply_fine_tuning_schedule(spec: ModelSpec, epoch_size: int) -> ModelSpec:
    """Shorten the default schedule if every modality is a pretrained chart. A schedule that the user set is kept."""
    defaults = TrainConfig.from_settings().get_settings(("epochs", "min_steps"))
    is_pretrained = all(item.pretrained_concepts and not item.feature_count for item in spec.modalities)
    if not is_pretrained or spec.text_modalities or spec.config.get_settings(defaults) != defaults:
        return spec
    epoch_count = min(max(round(_FINE_TUNING_SAMPLE_COUNT / epoch_size), 1), _MAX_FINE_TUNING_EPOCH_COUNT)
    return spec.model_copy(update={"config": spec.config.replace_settings(epochs=epoch_count, min_steps=0)})


def _prepare_frozen_encoder(encoder: FrozenBackboneEncoder, modality_name: str, context: TrainContext) -> None:
    """Compute the features of the training and validation images, and standardize them on the training split."""
    device_context, frozen_encoder = context.device_context, encoder.frozen_encoder
    # Checkpoints omit the backbone. One copy gives it the same weights on every rank, and after `--resume`.
    weights_directory = context.checkpoint_directory / make_image_key(modality_name)
    if device_context.is_main_process and not (weights_directory / WEIGHTS_FILE).exists():
        weights_directory.mkdir(parents=True, exist_ok=True)
        save_weights(encoder.backbone, weights_directory)
    device_context.barrier()
    load_weights(encoder.backbone, weights_directory)
    encoder.to(device_context.device)
    with device_context.use_node_cores():
        for split in (context.train, context.val):
            frozen_encoder.preload(split.samples)
    if not encoder.standardization.mean.any():  # else `--init` has supplied the statistics that its weights expect
        image_lists = _iter_subsample(context, modality_name, "images")
        encoder.standardization.fit(np.concatenate(list(map(frozen_encoder.encode, image_lists))))


def _iter_subsample(
    context: TrainContext, modality_name: str, attribute: Literal["images", "features"]
) -> Iterator[Any]:
    """Yield the modality's `attribute` for at most `_MAX_NORMALIZATION_COUNT` training samples that have it.

    They are evenly spaced. Further passes fill the count, because a modality may have only a text for most samples.
    """
    indices = np.flatnonzero(context.train.samples.get_present_mask(modality_name))
    step = -(-len(indices) // _MAX_NORMALIZATION_COUNT)
    samples = context.train.samples.select_samples(np.concatenate([indices[start::step] for start in range(step)]))
    values = (getattr(sample, attribute).get(modality_name) for sample in samples)
    return islice((value for value in values if value is not None), len(indices[::step]))
