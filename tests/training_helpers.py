"""Factories for the objects of a training run, for tests of the training loop's components."""

from dataclasses import replace

import torch
from synthetic_data import FAST_SETTINGS

from vitimm_core.api.arguments import CommandArguments
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.fusion.training import build_network
from vitimm_core.sources.preparation import open_data
from vitimm_core.training.acceleration import configure_for_device
from vitimm_core.training.batches import TrainBatchDataset
from vitimm_core.training.context import TrainContext
from vitimm_core.training.experiment import build_experiment
from vitimm_core.training.trainer import Trainer

CPU = torch.device("cpu")
FOUR_MODALITIES = ["clinical", "medications", "ecg", "cxr"]
VIT_CHART = FAST_SETTINGS | {"chart": {"blocks": 1, "pretrained": False, "panel": [16, 16]}, "fine_tune": 1}


def make_experiment(arguments):
    config = arguments.build_config()
    dataset = open_data(arguments.build_training_data_spec(config))
    return build_experiment(dataset, config, Modality.list_from_config(config), None)


def make_train_context(data, output_directory, **flags):
    experiment = make_experiment(CommandArguments.parse(data=data, **flags))
    return TrainContext.from_experiment(experiment, DeviceContext(CPU), output_directory)


def make_batch_dataset(context, network, micro_batch_size, **setting_overrides):
    config, train = context.spec.config.replace_settings(**setting_overrides), context.train
    return TrainBatchDataset(
        train.get_batch, len(train.samples), network.collate, config, context.device_context, micro_batch_size
    )


def build_seeded_network(context):
    torch.manual_seed(0)
    return build_network(context)


def train_configured_steps(context, device_context, step_count=8, **setting_overrides):
    """Return the execution plan and each step's loss, as the training loop would configure and run them."""
    context, network = replace(context, device_context=device_context), build_seeded_network(context)
    dataset = make_batch_dataset(context, network, 1, **setting_overrides)
    with configure_for_device(network, dataset, context.train.samples) as plan:
        trainer = Trainer(network.train(), dataset.config, device_context)
        # At the default scale, fp16 skips its first steps by design, and the losses would lag the reference's.
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 64.0})
        losses = [trainer.train_step(dataset[step], dataset.batch_size, 3e-4, step) for step in range(step_count)]
        return plan, [loss.item() for loss in losses]


def train_reference_steps(context, step_count=8):
    """Return each step's loss in a plain fp32 PyTorch loop on the CPU."""
    network, config, losses = build_seeded_network(context), context.spec.config.training, []
    optimizer = torch.optim.AdamW(network.parameters(), 3e-4, weight_decay=config.weight_decay)
    for step in range(step_count):
        (batch,) = make_batch_dataset(context, network, config.batch_size)[step]
        logits, auxiliary_loss = network(batch)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["targets"].expand_as(logits))
        optimizer.zero_grad()
        (loss + auxiliary_loss / config.batch_size).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def make_tiny_swin(output_directory):
    """Return image settings for a Swin of two stages, each with plain and shifted blocks."""
    import timm

    model_arguments = {"embed_dim": 16, "depths": [2, 4], "num_heads": [2, 2], "window_size": 4}
    model_arguments["drop_path_rate"] = 1e-6  # differs from block to block, and in effect drops nothing
    model = timm.create_model("swin_tiny_patch4_window7_224", **model_arguments)
    timm.models.save_for_hf(model, output_directory, model_args=model_arguments, safe_serialization=True)
    return {"encoder": f"local-dir:{output_directory}", "pretrained": False, "size": 64}
