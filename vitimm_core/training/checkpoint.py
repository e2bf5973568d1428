"""Saving and restoring the state of training, in one file that is replaced atomically."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from vitimm_core.models.common.weights import read_tensors, write_tensors
from vitimm_core.storage.tensor_names import rename_from_stored, rename_to_stored
from vitimm_core.training.memory import count_parameters
from vitimm_core.training.schedule import History
from vitimm_core.training.trainer import Trainer

_MIN_SAVE_INTERVAL_SECONDS = 2.0
_SAVE_INTERVAL_FACTOR = 30  # times the duration of a save, so that saving takes about 3% of the time
_SAVE_SECONDS_PER_PARAMETER = 2e-8  # assumed until a save has been timed: 16 bytes at 800 MB/s


@dataclass
class TrainerState:
    loss_sum: Tensor
    """This rank's training loss, summed over the steps since the last validation."""
    step: int = 0
    """The number of completed steps."""
    history: History = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    """The state dict with the best selection metric, on the CPU."""

    def record_best(self, network: nn.Module) -> None:
        """Copy the network's weights to `best_weights`. Pinned, reused buffers make this ten times faster."""
        for name, tensor in network.state_dict().items():
            if name not in self.best_weights:
                self.best_weights[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self.best_weights[name].copy_(tensor)


class Checkpoint:
    """A safetensors file whose keys are GROUP/NAME.

    The groups are `best`, `network`, `average` (the EMA), and each parameter's index for its optimizer state.
    """

    def __init__(self, path: Path, trainer: Trainer) -> None:
        self.path, self.trainer = path, trainer
        self._schedule_save(_SAVE_SECONDS_PER_PARAMETER * count_parameters(trainer.network))

    def _schedule_save(self, save_seconds: float) -> None:
        self._next_save_time = time.monotonic() + max(_MIN_SAVE_INTERVAL_SECONDS, _SAVE_INTERVAL_FACTOR * save_seconds)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, state: TrainerState, is_final: bool) -> None:
        """Write the checkpoint. After the final step only the best weights are needed."""
        start_time, trainer = time.monotonic(), self.trainer
        groups = {"best": state.best_weights}
        if not is_final:
            groups |= {"network": trainer.network.state_dict(), "average": trainer.ema_weights}
            groups |= {str(index): moments for index, moments in trainer.optimizer.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": tensor for group in groups for name, tensor in rename_to_stored(groups[group]).items()
        }
        metadata = {"step": state.step, "loss": float(state.loss_sum), "history": state.history}
        write_tensors(self.path, tensors, {"state": json.dumps(metadata | {"scaler": trainer.scaler.state_dict()})})
        self._schedule_save(time.monotonic() - start_time)

    def restore(self) -> TrainerState:
        """Load the file into the trainer and return its state; or return the initial state if there is no file."""
        trainer, device = self.trainer, self.trainer.device_context.device
        if not self.path.exists():
            return TrainerState(torch.zeros((), device=device))
        tensors, header = read_tensors(self.path)
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor.clone()
        metadata, names = json.loads(header["state"]), trainer.network.state_dict().keys()
        best_weights, online_weights, ema_weights = (
            rename_from_stored(groups.pop(group, {}), names) for group in ("best", "network", "average")
        )
        trainer.network.load_state_dict(online_weights or best_weights)
        for name, tensor in ema_weights.items():
            trainer.ema_weights[name].copy_(tensor)
        optimizer_state = {int(index): moments for index, moments in groups.items()}
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": optimizer_state})
        if metadata["scaler"]:
            trainer.scaler.load_state_dict(metadata["scaler"])
        loss_sum = torch.tensor(metadata["loss"], device=device)
        return TrainerState(loss_sum, metadata["step"], metadata["history"], best_weights)
