"""MeTra's training stages. Each has its own checkpoint, so any can be resumed."""

from dataclasses import replace

import torch

from vitimm_core.console import print_message
from vitimm_core.models.common.hourly import match_hourly_channels
from vitimm_core.models.common.transfer import AxisMap, load_matching_weights, match_outputs
from vitimm_core.models.metra.network import MeTra
from vitimm_core.training.context import TrainContext
from vitimm_core.training.loop import fit_network


def train_network(context: TrainContext) -> MeTra:
    """Pretrain on the hourly values alone, then add the images. With `--init` or one input, skip the pretraining."""
    torch.manual_seed(context.spec.config.training.seed)
    network = MeTra(context.spec, load_pretrained=True)
    collator = network.collate
    if context.init_directory and context.init_spec:
        channels, outputs = (
            match_hourly_channels(context.spec, context.init_spec),
            match_outputs(context.spec, context.init_spec),
        )
        other_tokens = range(network.position_embedding.shape[1] - collator.hourly_shape[1])
        has_same_image = [item.image_shape for item in context.spec.pixel_modalities] == [
            item.image_shape for item in context.init_spec.pixel_modalities
        ]
        tokens = {index: index for index in (other_tokens if has_same_image else [0])} | channels
        axis_maps = {"position_embedding": [AxisMap(1, tokens)]}
        axis_maps |= {name: [AxisMap(0, outputs)] for name in ("output.weight", "output.bias")}
        load_matching_weights(network, context.init_directory, axis_maps)
    elif collator.binners and collator.image_modality:
        print_message("Stage 1 of 2: the hourly values alone.")
        network.collate = replace(collator, reads_image=False)
        fit_network(network, context, "series")
        network.collate = collator
        print_message("Stage 2 of 2: with the images.")
    fit_network(network, context)
    return network
