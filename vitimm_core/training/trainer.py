"""One optimization step. Nothing here synchronizes with the GPU."""

import math
import warnings
from contextlib import nullcontext
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vitimm_core.config.train import TrainConfig
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch, Network


class Trainer:
    """Holds a network's optimizer, its gradient scaler, and the exponential moving average (EMA) of its weights."""

    def __init__(
        self, network: Network, config: TrainConfig, device_context: DeviceContext, positive_weight: float = 1.0
    ) -> None:
        """`positive_weight` multiplies the loss of positive samples."""
        self.network, self.config, self.device_context = network, config.training, device_context
        device = device_context.device
        self.positive_weight = torch.tensor(positive_weight, device=device)
        self.logit_offset = math.log(positive_weight)
        """The shift of every logit that `positive_weight` causes. Validation subtracts it."""
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups = network.get_parameter_groups(self.config.encoder_learning_rate_factor)
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, self.config.beta2), weight_decay=self.config.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=device_context.autocast_dtype == torch.float16)
        self.found_nonfinite = torch.zeros((), device=device)
        """Becomes 1, and stays 1, when a loss is not finite. From then on no update is applied."""
        self.ema_weights = deepcopy(dict(network.state_dict())) if self.config.ema_fraction else {}
        self._module: nn.Module = network
        if device_context.world_size > 1:
            # The replacement for `broadcast_buffers` is not in torch 2.11.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # A rank whose samples all lack a modality leaves that encoder unused.
            self._module = DistributedDataParallel(
                network, find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self._online_weights = list(network.state_dict().values())

    def train_step(self, micro_batches: list[Batch], batch_size: int, learning_rate: float, step: int) -> Tensor:
        """Accumulate gradients over `micro_batches`, and update the weights and their EMA.

        `batch_size` is over all ranks, and `step` counts from 0. Returns this rank's term of the mean task loss.
        """
        device_context = self.device_context
        loss = torch.zeros((), device=device_context.device)
        for index, batch in enumerate(map(device_context.move_to_device, micro_batches)):
            skip_sync = isinstance(self._module, DistributedDataParallel) and index < len(micro_batches) - 1
            with self._module.no_sync() if skip_sync else nullcontext():  # type: ignore[operator]
                with device_context.autocast():
                    logits, auxiliary_loss = self._module(batch)
                task_loss = self.network.compute_task_loss(logits.float(), batch["targets"], self.positive_weight)
                self.scaler.scale((task_loss + auxiliary_loss) * (device_context.world_size / batch_size)).backward()
            loss += task_loss.detach() / batch_size
        self._update_weights(loss, learning_rate)
        if self.ema_weights:
            self._update_ema(1 / max(1.0, self.config.ema_fraction * (step + 1)))
        return loss

    def _update_weights(self, loss: Tensor, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["learning_rate_factor"]
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        gradient_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.config.max_gradient_norm:
            torch._foreach_mul_(gradients, (self.config.max_gradient_norm / (gradient_norm + 1e-6)).clamp(max=1))
        if self.scaler.is_enabled():  # fp16 gradients overflow occasionally by design, and the scaler skips those steps
            self.found_nonfinite = torch.maximum(self.found_nonfinite, (~loss.isfinite()).float())
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.found_nonfinite = torch.maximum(self.found_nonfinite, (~(loss + gradient_norm).isfinite()).float())
            self.optimizer.found_inf = self.found_nonfinite  # type: ignore[attr-defined]
            self.optimizer.step()
        self.optimizer.zero_grad()

    def _update_ema(self, online_fraction: float) -> None:
        ema_weights = [tensor for tensor in self.ema_weights.values() if tensor.is_floating_point()]
        online_weights = [tensor for tensor in self._online_weights if tensor.is_floating_point()]
        torch._foreach_lerp_(ema_weights, online_weights, online_fraction)
