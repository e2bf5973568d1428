"""The learning rate schedules and early stopping. They have no state but the step and the history, so they resume."""

import math

from vitimm_core.config.parts import TrainingConfig

History = list[dict[str, float]]
"""One entry per validation: `step`, `train_loss`, the task's validation metrics, and `SELECTION_METRIC`."""
SELECTION_METRIC = "merit"
"""The stored key of the value by which the best weights are selected. Higher is better."""

_PAPER_FACTORS = (1.0, 0.5, 0.1)  # of the learning rate, in each third of the steps
_PLATEAU_EPOCH_COUNT = 10
_EARLY_STOPPING_EPOCH_COUNT = 15


def compute_learning_rate(
    config: TrainingConfig, step: int, step_count: int, history: History, output_count: int
) -> float:
    """Return the learning rate at `step`, counted from 0. The paper's schedule decays only if there is one output."""
    warmup_step_count = config.warmup_fraction * step_count
    if step < warmup_step_count:
        factor = min((step + 1) / warmup_step_count, 1)
    elif config.schedule == "cosine":
        factor = (1 + math.cos(math.pi * (step - warmup_step_count) / (step_count - warmup_step_count))) / 2
    elif config.schedule == "paper":
        factor = _PAPER_FACTORS[len(_PAPER_FACTORS) * step // step_count] if output_count == 1 else 1.0
    else:
        factor = 0.5 ** _count_plateaus(history)
    return config.learning_rate * factor


def should_stop_early(config: TrainingConfig, history: History) -> bool:
    """Return whether, with `schedule=plateau`, `_EARLY_STOPPING_EPOCH_COUNT` epochs have passed since the best."""
    if config.schedule != "plateau" or not history:
        return False
    values = [entry[SELECTION_METRIC] for entry in history]
    return len(values) - 1 - values.index(max(values)) >= _EARLY_STOPPING_EPOCH_COUNT


def _count_plateaus(history: History) -> int:
    """Return how often `_PLATEAU_EPOCH_COUNT` consecutive epochs have not lowered the validation loss."""
    best_loss, bad_epoch_count, plateau_count = math.inf, 0, 0
    for entry in history:
        bad_epoch_count = 0 if entry["val_loss"] < best_loss else bad_epoch_count + 1
        best_loss = min(best_loss, entry["val_loss"])
        if bad_epoch_count == _PLATEAU_EPOCH_COUNT:
            plateau_count, bad_epoch_count = plateau_count + 1, 0
    return plateau_count
