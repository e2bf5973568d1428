"""Measure the training throughput of the paper's four-modality model on a GPU, with random weights, in stays/s.

The step ratios use full inputs on both sides: four images and 512 tokens for every stay.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.common import PAPER_MODALITIES, BenchmarkResult, measure_seconds
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.errors import UserError
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.network import Batch
from vitimm_core.models.fusion.training import build_network
from vitimm_core.sources.preparation import open_data
from vitimm_core.training import loop
from vitimm_core.training.acceleration import configure_for_device
from vitimm_core.training.batches import TrainBatchDataset
from vitimm_core.training.blocks import set_fused_attention
from vitimm_core.training.context import TrainContext
from vitimm_core.training.experiment import build_experiment
from vitimm_core.training.trainer import Trainer

PAPER_FLAGS = {"preset": "paper", "modality": PAPER_MODALITIES} | {
    encoder: {"pretrained": False} for encoder in ("chart", "image", "text")
}
BATCH_SIZES = (4, 8, 16, 32, 64)
PAPER_BATCH_SIZE = 4
EPOCH_BATCH_SIZE = 8
_WARMUP_STEP_COUNT = 2
_TIMED_STEP_COUNT = 6


class StepBenchmark:
    """Holds one network, which is built once and trained by both sides of every ratio."""

    def __init__(self, flags: Mapping[str, Any] = PAPER_FLAGS, batch_sizes: Sequence[int] = BATCH_SIZES) -> None:
        arguments = CommandArguments.parse(**flags)
        config = arguments.build_config()
        experiment = build_experiment(
            open_data(arguments.build_data_spec(48)), config, Modality.list_from_config(config), None
        )
        self.device_context, self.batch_sizes = DeviceContext.for_training(config), batch_sizes
        self.context = TrainContext.from_experiment(experiment, self.device_context, Path())
        with self.device_context.device:  # initialising the weights on a CPU takes longer than a measurement
            self.network = build_network(self.context).to(self.device_context.device)

    def compare_with_authors(self) -> dict[str, float]:
        result = _build_result(
            max(self._vitimm_throughputs.values()),
            self.measure_baseline_throughput(PAPER_BATCH_SIZE, as_published=True),
        )
        return result | {f"ViTiMM at batch {size}": throughput for size, throughput in self._vitimm_throughputs.items()}

    def compare_with_bf16(self) -> dict[str, float]:
        throughputs = self._measure_each_batch_size(self.measure_baseline_throughput)
        result = _build_result(max(self._vitimm_throughputs.values()), max(throughputs.values()))
        return result | {f"baseline at batch {size}": throughput for size, throughput in throughputs.items()}

    def compare_with_full_inputs(self) -> dict[str, float]:
        """Measure the further speed-up on the cohort's own batches, which lack some images and have short texts."""
        return _build_result(self._epoch_throughputs["step"], self._vitimm_throughputs[EPOCH_BATCH_SIZE])

    def compare_loop_with_step(self) -> dict[str, float]:
        """Compare an epoch of the training loop, including rendering and validation, with its steps alone."""
        return _build_result(self._epoch_throughputs["loop"], self._epoch_throughputs["step"])

    @cached_property
    def _vitimm_throughputs(self) -> dict[int, float]:
        return self._measure_each_batch_size(self.measure_vitimm_throughput)

    def _measure_each_batch_size(self, measure_throughput: Callable[[int], float]) -> dict[int, float]:
        throughputs = {}
        for batch_size in self.batch_sizes:
            try:
                throughputs[batch_size] = measure_throughput(batch_size)
            except (torch.OutOfMemoryError, UserError) as error:
                if not throughputs or not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                    raise
                break
        return throughputs

    def measure_vitimm_throughput(self, batch_size: int, **overrides: Any) -> float:
        with self._configure_training(batch_size, **overrides) as batch_dataset:
            trainer = Trainer(self.network.train(), batch_dataset.config, self.device_context)
            batch = self._build_batch(batch_size)
            return self._measure_step_throughput(lambda: trainer.train_step([batch], batch_size, 1e-5, 0), batch_size)

    def measure_baseline_throughput(self, batch_size: int, as_published: bool = False) -> float:
        """Use bf16 autocast and fused AdamW or, with `as_published`, fp32 with the attention maps kept."""
        self._release_memory()
        network, batch = self.network.train(), self._build_batch(batch_size)
        optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=None if as_published else True)

        def run_step() -> None:
            with torch.autocast(self.device_context.device.type, torch.bfloat16, enabled=not as_published):
                logits = network(batch)[0]
            torch.nn.functional.binary_cross_entropy_with_logits(logits[0], batch["targets"]).backward()
            optimizer.step()
            optimizer.zero_grad()

        with _keep_attention_maps(network) if as_published else nullcontext():
            return self._measure_step_throughput(run_step, batch_size)

    @cached_property
    def _epoch_throughputs(self) -> dict[str, float]:
        """Of the second of two epochs: `loop` between the ends of two validations, and `step` for its steps alone."""
        end_times: list[float] = []
        with (
            self._configure_training(EPOCH_BATCH_SIZE, epochs=2) as batch_dataset,
            tempfile.TemporaryDirectory() as directory,
        ):
            self.context.checkpoint_directory = Path(directory)
            with patch.object(loop, "_print_validation", lambda _entry, _count, elapsed: end_times.append(elapsed)):
                first_step = int(
                    loop.run_training_loop(self.network, self.context, batch_dataset, "model").history[0]["step"]
                )
            batches = [
                self.device_context.move_to_device(batch_dataset[step][0])
                for step in range(first_step, len(batch_dataset))
            ]
            trainer = Trainer(self.network.train(), batch_dataset.config, self.device_context)
            trainer.train_step(batches[:1], batch_dataset.batch_size, 1e-5, 0)
            step_seconds = self._measure_seconds(
                lambda: [trainer.train_step([batch], batch_dataset.batch_size, 1e-5, 0) for batch in batches]
            )
        stay_count = len(batches) * batch_dataset.batch_size
        return {"loop": stay_count / (end_times[1] - end_times[0]), "step": stay_count / step_seconds}

    @contextmanager
    def _configure_training(self, batch_size: int, **overrides: Any) -> Iterator[TrainBatchDataset]:
        """Yield the batches to train on. On a GPU, blocks are compiled, with CUDA graphs where memory allows."""
        self._release_memory()
        settings = {
            "batch_size": batch_size,
            "micro_batch": batch_size,
            "compile": self.device_context.is_cuda,
        } | overrides
        config, train_split = self.context.spec.config.replace_settings(**settings), self.context.train
        batch_dataset = TrainBatchDataset(
            train_split.get_batch, len(train_split.samples), self.network.collate, config, self.device_context
        )
        with configure_for_device(self.network, batch_dataset, train_split.samples):
            yield batch_dataset

    def _build_batch(self, batch_size: int) -> Batch:
        spec = self.context.spec
        tokens = torch.randint(5, 50, (batch_size, spec.config.model.text.tokens))
        batch = {
            "facts": torch.zeros(batch_size, 0),
            "targets": torch.randint(2, (batch_size, 1)).float(),
            "dropout_mask": torch.ones(batch_size, spec.config.model.hidden_size),
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
        }
        for modality in spec.visual_modalities:
            batch[f"{modality.name}.pixels"] = torch.randint(
                256, (batch_size, *modality.image_shape, 3), dtype=torch.uint8
            )
            batch[f"{modality.name}.indices"] = torch.arange(batch_size)
        return self.device_context.move_to_device(batch)

    def _measure_step_throughput(self, run_step: Callable[[], object], batch_size: int) -> float:
        for _ in range(_WARMUP_STEP_COUNT):
            run_step()
        elapsed = self._measure_seconds(lambda: [run_step() for _ in range(_TIMED_STEP_COUNT)])
        return _TIMED_STEP_COUNT * batch_size / elapsed

    def _measure_seconds(self, function: Callable[[], object]) -> float:
        synchronize = torch.cuda.synchronize if self.device_context.is_cuda else torch.cpu.synchronize
        synchronize()
        return measure_seconds(lambda: (function(), synchronize()))

    def _release_memory(self) -> None:
        self.network.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _keep_attention_maps(network: Any) -> Iterator[None]:
    network.text_model.set_attn_implementation("eager")
    network.text_model.config.output_attentions = True
    with set_fused_attention(network, False):
        yield
    network.text_model.config.output_attentions = False
    network.text_model.set_attn_implementation("sdpa")


def _build_result(vitimm_throughput: float, baseline_throughput: float) -> dict[str, float]:
    return {
        "ratio": vitimm_throughput / baseline_throughput,
        "ViTiMM stays/s": vitimm_throughput,
        "baseline stays/s": baseline_throughput,
    }


@cache
def _get_paper_benchmark() -> StepBenchmark:
    return StepBenchmark()


def _make_gpu_benchmark(compare: Callable[[StepBenchmark], dict[str, float]]) -> Callable[[], BenchmarkResult]:
    return lambda: compare(_get_paper_benchmark()) if torch.cuda.is_available() else "there is no GPU"


measure_against_authors = _make_gpu_benchmark(StepBenchmark.compare_with_authors)
measure_against_bf16 = _make_gpu_benchmark(StepBenchmark.compare_with_bf16)
measure_skipping = _make_gpu_benchmark(StepBenchmark.compare_with_full_inputs)
measure_feed = _make_gpu_benchmark(StepBenchmark.compare_loop_with_step)
