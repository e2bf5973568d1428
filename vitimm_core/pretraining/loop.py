"""The training loop of pretraining."""

import time
from contextlib import closing
from copy import deepcopy
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message, track_progress
from vitimm_core.models.common.loader import load_batches
from vitimm_core.pretraining.batches import STEPS_PER_GROUP, PretrainingBatches
from vitimm_core.pretraining.network import PretrainingNetwork
from vitimm_core.pretraining.sampling import build_samples
from vitimm_core.tasks.influence import compute_auroc_statistic
from vitimm_core.tasks.subsampling import select_evenly
from vitimm_core.training.checkpoint import Checkpoint
from vitimm_core.training.interruption import defer_signals, finish_step
from vitimm_core.training.schedule import compute_learning_rate
from vitimm_core.training.trainer import Trainer

_REPORT_COUNT = 5
_MAX_VALIDATION_SAMPLE_COUNT = 6_000  # of each class of each outcome, and for the forecasts
_VALIDATION_BATCH_SIZE = 128


def run_pretraining_loop(
    network: PretrainingNetwork,
    batches: PretrainingBatches,
    config: TrainConfig,
    step_count: int,
    checkpoint_path: Path,
) -> None:
    """Train from `checkpoint_path`, or from step 0, and load the moving average of the weights into `network`.

    An outcome without a teacher keeps its meaning: its targets are the predictions of the initial network.
    """
    device_context = batches.device_context
    initial_network = deepcopy(network.to(device_context.device))
    trainer = Trainer(network, config, device_context)
    checkpoint = Checkpoint(checkpoint_path, trainer)
    state, start_time = checkpoint.restore(), time.monotonic()
    print_message(f"{f'Resuming at step {state.step} of' if state.step else 'Pretraining for'} {step_count} steps.")
    group_indices = range(state.step // STEPS_PER_GROUP, -(-step_count // STEPS_PER_GROUP))
    groups = load_batches(batches.build_group, group_indices, device_context, config.device.worker_count)
    steps, step_batches = (
        range(state.step, step_count),
        islice(chain.from_iterable(groups), state.step % STEPS_PER_GROUP, None),
    )
    with defer_signals() as signals, closing(groups):
        for step, batch in zip(track_progress(steps, len(steps), "Pretraining"), step_batches, strict=False):
            if batch["targets"].isnan().any():
                batch = device_context.move_to_device(batch)
                with torch.no_grad():
                    initial_scores = initial_network(batch)[0].mean(0).sigmoid()
                batch["targets"] = torch.where(batch["targets"].isnan(), initial_scores, batch["targets"])
            learning_rate = compute_learning_rate(config.training, step, step_count, [], 1)
            trainer.train_step([batch], len(batch["targets"]) * device_context.world_size, learning_rate, step)
            state.step = step + 1
            should_report = state.step * _REPORT_COUNT % step_count < _REPORT_COUNT
            finish_step(checkpoint, state, signals, force_save=should_report)
            if should_report:
                print_message(f"Step {state.step}/{step_count} ({time.monotonic() - start_time:.0f} s)")
    network.load_state_dict(trainer.ema_weights or network.state_dict())


@torch.no_grad()
def compute_validation_metrics(network: PretrainingNetwork, batches: PretrainingBatches) -> dict[str, float]:
    """Return the self-supervised loss, and each outcome's AUROC over all cut-offs, on the validation stays."""
    corpus, metrics = batches.corpus, {}

    def predict_samples(mask: np.ndarray) -> tuple[np.ndarray, float]:
        indices = select_evenly(np.flatnonzero(mask & ~corpus.is_train_sample), _MAX_VALIDATION_SAMPLE_COUNT)
        outputs = [
            network(batches.device_context.move_to_device(batches.collate(build_samples(corpus, chunk, None))))
            for chunk in np.array_split(indices, -(-len(indices) // _VALIDATION_BATCH_SIZE))
        ]
        logits = torch.cat([chunk_logits.mean(0) for chunk_logits, _ in outputs]).cpu().numpy()
        return logits, sum(float(loss) for _, loss in outputs) / len(indices)

    if not corpus.is_train_sample.all():
        metrics["self-supervised loss"] = predict_samples(~corpus.is_train_sample)[1]
    for index, (name, labels) in enumerate(zip(corpus.outcomes, corpus.labels.T, strict=True)):
        if {0, 1} <= set(np.unique(labels[~corpus.is_train_sample])):
            negative, positive = (predict_samples(labels == value)[0][:, index] for value in (0, 1))
            is_positive = np.arange(len(negative) + len(positive)) >= len(negative)
            metrics[f"AUROC of {name}"] = float(compute_auroc_statistic(is_positive, np.r_[negative, positive]).value)
    return metrics
