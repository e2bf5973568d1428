"""Fitting a `PretrainingNetwork` to a corpus, and writing the pretraining directory."""

import math
from pathlib import Path

import numpy as np
import torch

from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import VisionConfig
from vitimm_core.console import print_message
from vitimm_core.errors import format_names
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.weights import WEIGHTS_FILE, read_tensors, save_weights
from vitimm_core.pretraining.batches import PretrainingBatches
from vitimm_core.pretraining.corpus import Corpus
from vitimm_core.pretraining.loop import compute_validation_metrics, run_pretraining_loop
from vitimm_core.pretraining.network import PretrainingNetwork
from vitimm_core.pretraining.sampling import compute_sample_weights
from vitimm_core.pretraining.teachers import OutcomeTeachers, find_learnable_outcomes
from vitimm_core.training.run_directory import CHECKPOINT_DIRECTORY


def count_steps(corpus: Corpus, config: TrainConfig) -> int:
    """An epoch draws as many samples as there are training stays."""
    training = config.training
    return max(math.ceil(training.epochs * corpus.stays["is_train"].sum() / training.batch_size), training.min_steps)


def drop_unlearnable_outcomes(corpus: Corpus, init_outcome_count: int) -> np.ndarray:
    """Remove, and name, the outcomes with too few stays in one class, unless the initial weights have them.

    Return the indices, among the remaining outcomes, of those with enough stays to fit a teacher.
    """
    is_learnable = find_learnable_outcomes(corpus)
    keep_mask = is_learnable | (np.arange(len(corpus.outcomes)) < init_outcome_count)
    if dropped := [name for name, is_kept in zip(corpus.outcomes, keep_mask, strict=True) if not is_kept]:
        print_message(f"Left out, because too few training stays have each class: {format_names(dropped)}.")
    corpus.outcomes = [name for name in corpus.outcomes if name not in dropped]
    corpus.labels = corpus.labels[:, keep_mask]
    return np.flatnonzero(is_learnable[keep_mask])


def fit_pretraining_network(
    corpus: Corpus,
    learnable_indices: np.ndarray,
    config: TrainConfig,
    vision_config: VisionConfig,
    device_context: DeviceContext,
    directory: Path,
    init_directory: Path | None,
) -> dict[str, float]:
    """Train, from any checkpoint in `directory`, and write the weights there. Return the validation metrics."""
    torch.manual_seed(config.training.seed)
    network = PretrainingNetwork(len(corpus.layout.series), len(corpus.outcomes), vision_config)
    if init_directory:
        _load_leading_weights(network, init_directory)
    weights = compute_sample_weights(corpus)
    with device_context.use_node_cores():
        teachers = OutcomeTeachers(corpus, weights, learnable_indices)
    batches = PretrainingBatches(corpus, weights, teachers, config.training, device_context)
    checkpoint_path = directory / CHECKPOINT_DIRECTORY / "pretraining.safetensors"
    checkpoint_path.parent.mkdir(exist_ok=True)
    run_pretraining_loop(network, batches, config, count_steps(corpus, config), checkpoint_path)
    if not device_context.is_main_process:
        return {}
    save_weights(network, directory)
    return compute_validation_metrics(network, batches)


@torch.no_grad()
def _load_leading_weights(network: PretrainingNetwork, directory: Path) -> None:
    """The series and the outcomes of `directory` come first in the corpus, so its tensors are leading slices."""
    state = network.state_dict()
    for name, tensor in read_tensors(directory / WEIGHTS_FILE)[0].items():
        state[name][tuple(map(slice, tensor.shape))] = tensor
