"""MedFuse's training stages. Each has its own checkpoint, so any can be resumed."""

import torch

from vitimm_core.console import print_message
from vitimm_core.models.common.hourly import match_hourly_channels
from vitimm_core.models.common.transfer import AxisMap, load_matching_weights, match_outputs
from vitimm_core.models.medfuse.network import MedFuse
from vitimm_core.training.context import TrainContext
from vitimm_core.training.loop import fit_network

# The published learning rates for the paper's two tasks, as multiples of the setting `learning_rate`.
_LEARNING_RATE_FACTORS = {
    "in-hospital mortality": {"series pretraining": 5.4, "series": 1.0, "image": 0.3, "both": 1.0},
    "phenotype classification": {"series pretraining": 5.4, "series": 0.89, "image": 1.0, "both": 0.7},
}


def train_network(context: TrainContext) -> MedFuse:
    """Pretrain each encoder alone, then train both. With `--init` or one input, skip the pretraining."""
    factors = _LEARNING_RATE_FACTORS[context.spec.task.reference_benchmark]
    torch.manual_seed(context.spec.config.training.seed)
    network = MedFuse.build(context.spec, load_pretrained=True)
    inputs = "image" if not network.series_encoder else "both" if network.image_encoder else "series"
    if context.init_directory and context.init_spec:
        channels, outputs = (
            match_hourly_channels(context.spec, context.init_spec),
            match_outputs(context.spec, context.init_spec),
        )
        axis_maps = {"series_encoder.lstm.weight_ih_l0": [AxisMap(1, channels, clears_others=True)]}
        axis_maps |= {name: [AxisMap(0, outputs)] for name in ("output.weight", "output.bias")}
        load_matching_weights(network, context.init_directory, axis_maps)
    elif inputs == "both":
        # Both are built before either trains, so that a resumed run initializes them identically.
        series_network, image_network = network.build_unimodal_networks()
        print_message("Stage 1 of 3: the hourly values alone.")
        fit_network(series_network, context, "series", factors["series pretraining"])
        print_message("Stage 2 of 3: the images alone.")
        fit_network(image_network, context, "image", factors["image"])
        print_message("Stage 3 of 3: both.")
    fit_network(network, context, "model", factors[inputs])
    _average_batch_norm_statistics(network, context)
    return network


def _average_batch_norm_statistics(network: MedFuse, context: TrainContext) -> None:
    """Each rank has kept its own running statistics, and all ranks must evaluate the model that is saved."""
    for name, buffer in network.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            total = context.device_context.all_reduce_sum(buffer.cpu().numpy())
            buffer.copy_(torch.from_numpy(total / context.device_context.world_size))
