"""The training loop, for any network."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from vitimm_core.console import print_message, track_progress
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.evaluation_batches import EvaluationBatches
from vitimm_core.models.common.loader import load_batches
from vitimm_core.models.common.network import Batch, Network
from vitimm_core.training.acceleration import configure_for_device
from vitimm_core.training.batches import BatchProvider, TrainBatchDataset
from vitimm_core.training.checkpoint import Checkpoint, TrainerState
from vitimm_core.training.context import TrainContext
from vitimm_core.training.curves import write_curves
from vitimm_core.training.interruption import check_nonfinite_flag, defer_signals, finish_step
from vitimm_core.training.schedule import SELECTION_METRIC, compute_learning_rate, should_stop_early
from vitimm_core.training.trainer import Trainer

_FINITE_CHECK_INTERVAL = 50  # steps; on a GPU each check forces a synchronization


@dataclass
class _BatchSchedule:
    """Training and validation batches as one sequence, so that one set of workers prefetches both."""

    training: TrainBatchDataset
    validation: EvaluationBatches

    @cached_property
    def validation_steps(self) -> set[int]:
        """The step counts at which an epoch ends."""
        epoch_count = self.training.config.training.epochs
        return {math.ceil(len(self.training) * (epoch + 1) / epoch_count) for epoch in range(epoch_count)}

    def list_keys(self, steps: range) -> list[tuple[str, int]]:
        keys = []
        for step in steps:
            keys.append(("train", step))
            if step + 1 in self.validation_steps:
                keys += [("val", start_index) for start_index in self.validation.start_indices]
        return keys

    def build_batches(self, key: tuple[str, int]) -> list[Batch]:
        split, index = key
        return self.training[index] if split == "train" else self.validation.build_batches(index)


def fit_network(
    network: Network,
    context: TrainContext,
    stage: str = "model",
    learning_rate_factor: float = 1.0,
    get_batch: BatchProvider | None = None,
) -> None:
    """Train `network`, and load into it the weights with the best selection metric.

    `stage` names the checkpoint file, and `learning_rate_factor` multiplies the setting `learning_rate`.
    `get_batch` replaces the training split's own samples and targets.
    """
    config = context.spec.config
    config = config.replace_settings(learning_rate=config.training.learning_rate * learning_rate_factor)
    samples, get_batch = context.train.samples, get_batch or context.train.get_batch
    dataset = TrainBatchDataset(
        get_batch, len(samples), network.collate, config, context.device_context, epoch_size=context.train.epoch_size
    )
    with configure_for_device(network, dataset, samples):
        state = run_training_loop(network, context, dataset, stage)
    network.load_state_dict(state.best_weights)
    context.history = state.history


def run_training_loop(network: Network, context: TrainContext, dataset: TrainBatchDataset, stage: str) -> TrainerState:
    """Train from the checkpoint of `stage`, or from step 0. Call it inside `configure_for_device`."""
    device_context, task, config = context.device_context, context.spec.task, dataset.config.training
    positive_weight = task.compute_positive_weight(context.train.targets) if config.balance_classes else 1.0
    trainer = Trainer(network, dataset.config, device_context, positive_weight)
    checkpoint = Checkpoint(context.checkpoint_directory / f"{stage}.safetensors", trainer)
    state, step_count = checkpoint.restore(), len(dataset)
    device_context.barrier()
    steps = range(step_count if should_stop_early(config, state.history) else state.step, step_count)
    schedule = _BatchSchedule(dataset, EvaluationBatches(network, context.val.samples, device_context))
    print_message(f"{f'Resuming at step {state.step} of' if state.step else 'Training for'} {step_count} steps.")

    start_time, worker_count = time.monotonic(), dataset.config.device.worker_count
    batches = load_batches(schedule.build_batches, schedule.list_keys(steps), device_context, worker_count)
    with defer_signals() as signals, closing(batches):
        network.train()
        for step in track_progress(steps, len(steps), "Training"):
            micro_batches = next(batches)
            _seed_step(config.seed, step, device_context)
            learning_rate = compute_learning_rate(config, step, step_count, state.history, len(task.outputs))
            state.loss_sum += trainer.train_step(micro_batches, dataset.batch_size, learning_rate, step)
            state.step = step + 1

            should_validate = state.step in schedule.validation_steps
            is_check_due = not device_context.is_cuda or step % _FINITE_CHECK_INTERVAL == 0
            if should_validate or is_check_due:
                check_nonfinite_flag(trainer, state.step)
            if should_validate:
                _run_validation(trainer, context, state, schedule.validation, batches)
                if device_context.is_main_process:
                    write_curves(context.checkpoint_directory, stage, state.history)
                _print_validation(state.history[-1], step_count, time.monotonic() - start_time)
            is_final = state.step == step_count or should_stop_early(config, state.history)
            finish_step(checkpoint, state, signals, is_final=is_final)
            if is_final:
                break
    return state


def _seed_step(seed: int, step: int, device_context: DeviceContext) -> None:
    """Seed PyTorch from the step, so that dropout is reproducible and a checkpoint needs no generator state."""
    step_seed = int(np.random.SeedSequence([seed, step, device_context.rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(step_seed)
    if device_context.is_cuda:
        torch.cuda.manual_seed(step_seed)


def _run_validation(
    trainer: Trainer,
    context: TrainContext,
    state: TrainerState,
    validation: EvaluationBatches,
    batches: Iterator[list[Batch]],
) -> None:
    """Evaluate the EMA weights, if there are any, else the online ones. Append to the history, and record the best."""
    network, device_context, task = trainer.network, context.device_context, context.spec.task
    if trainer.ema_weights:
        online_weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        network.load_state_dict(trainer.ema_weights)
    device_context.broadcast_buffers(network)  # each rank scores some samples, and the run stores rank 0's weights
    with device_context.autocast() if device_context.is_cuda else nullcontext():
        logits = validation.compute_logits(network, batches) - trainer.logit_offset
    if not np.isfinite(logits).all():
        trainer.found_nonfinite.fill_(1)
        check_nonfinite_flag(trainer, state.step)
    loss_sum = float(device_context.all_reduce_sum(np.array([float(state.loss_sum)]))[0])
    previous_step = state.history[-1]["step"] if state.history else 0
    entry = {"step": state.step, "train_loss": loss_sum / (state.step - previous_step)}
    entry |= task.compute_validation_metrics(logits, context.val.targets)
    selects_auroc = trainer.config.selection_metric == "auroc" and "val_auroc" in entry
    entry[SELECTION_METRIC] = entry["val_auroc"] if selects_auroc else -entry["val_loss"]
    if not task.has_both_classes(context.val.targets).any():
        entry[SELECTION_METRIC] = state.step  # with one validation class, select the latest weights
    if all(entry[SELECTION_METRIC] > previous[SELECTION_METRIC] for previous in state.history):
        state.record_best(network)
    state.history.append(entry)
    state.loss_sum.zero_()
    if trainer.ema_weights:
        network.load_state_dict(online_weights)
    network.train()


def _print_validation(entry: dict[str, float], step_count: int, elapsed_seconds: float) -> None:
    auroc = f", AUROC {entry['val_auroc']:.3f}" if "val_auroc" in entry else ""
    print_message(
        f"Step {entry['step']}/{step_count}: loss {entry['train_loss']:.3f}; "
        f"validation loss {entry['val_loss']:.3f}{auroc} ({elapsed_seconds:.0f} s)"
    )
