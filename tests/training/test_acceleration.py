"""Accumulation, checkpointing and compilation against a plain PyTorch loop, on a CPU."""

import pytest
import torch
from synthetic_data import FAST_SETTINGS, get_fast_flags, make_cohort, write_cohort
from tiny_models import (
    make_cohort_with_radiographs,
    no_report,  # noqa: F401
)
from torch.utils._python_dispatch import TorchDispatchMode
from training_helpers import (
    CPU,
    FOUR_MODALITIES,
    VIT_CHART,
    build_seeded_network,
    make_batch_dataset,
    make_tiny_swin,
    make_train_context,
    train_configured_steps,
    train_reference_steps,
)

import vitimm_core
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.training import compilation
from vitimm_core.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("empty_compiler_cache")


@pytest.fixture
def compiled_calls(monkeypatch):
    """For each graph that is compiled, the inputs of each of its calls."""
    calls_by_graph = []

    def record_calls(graph, _example_inputs):
        calls_by_graph.append(calls := [])
        return lambda *inputs: (calls.append(inputs), graph(*inputs))[1]

    monkeypatch.setattr(compilation, "_BACKEND", record_calls)
    return calls_by_graph


@pytest.mark.parametrize(("autocast_dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.02), (torch.float16, 0.02)])
def test_compiled_checkpointed_micro_batches_match_a_reference_loop(
    tmp_path, compiled_calls, autocast_dtype, tolerance
):
    context = make_train_context(make_cohort(), tmp_path, modality="clinical", batch_size=16, **VIT_CHART)
    overrides = {"compile": True, "checkpointing": True, "micro_batch": 4}
    _, losses = train_configured_steps(context, DeviceContext(CPU, autocast_dtype), **overrides)
    assert losses == pytest.approx(train_reference_steps(context), abs=tolerance)
    # The trial step and 8 steps of 4 micro-batches each run the one graph twice: forward, and to recompute.
    assert [len(calls) for calls in compiled_calls] == [2 * (1 + 8 * 4)]


def test_swin_compiles_once_for_any_number_of_images(tmp_path, compiled_calls):
    settings = FAST_SETTINGS | {"image": make_tiny_swin(tmp_path / "swin"), "batch_size": 16, "fine_tune": 1}
    context = make_train_context(make_cohort_with_radiographs(tmp_path), tmp_path, modality="cxr", **settings)
    _, losses = train_configured_steps(context, DeviceContext(CPU), compile=True)
    assert losses == pytest.approx(train_reference_steps(context), abs=1e-4)
    assert [len(calls) for calls in compiled_calls] == [9, 9, 2 * 9, 2 * 9]  # a trial step and 8 steps
    image_counts = {next(value for value in inputs if isinstance(value, int)) for inputs in compiled_calls[0]}
    assert len(image_counts) > 2


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_a_failed_compilation_gives_the_predictions_of_eager_mode(tmp_path, monkeypatch, capsys, failing_pass):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def fail_to_compile(*_):
        raise RuntimeError("Failed to find C compiler")

    compilers = {"forward": lambda graph, _: make_boxed_func(graph), failing_pass: fail_to_compile}
    backend = aot_autograd(fw_compiler=compilers["forward"], bw_compiler=compilers.get("backward"))
    monkeypatch.setattr(compilation, "_BACKEND", backend)
    runs = [
        vitimm_core.train(make_cohort(), modality="clinical", compile=enabled, out=tmp_path / str(enabled), **VIT_CHART)
        for enabled in (False, True)
    ]
    assert capsys.readouterr().out.count("Training in eager mode") == 1
    assert len({(run.folder / "predictions.csv").read_text() for run in runs}) == 1


def test_training_finishes_without_a_compiler(vitimm, tmp_path):
    data = write_cohort(make_cohort(), tmp_path / "data")
    flags = ["--data", data, "--modality", "clinical", "--epochs", 1, *get_fast_flags()]
    flags += ["--set", "chart.blocks=1", "--set", "chart.pretrained=false", "--set", "compile=true"]
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "missing"),), "force_disable_caches": True}):
        result = vitimm("train", *flags, "--device", "cpu", "--out", tmp_path / "run")
    assert result.status == 0
    assert "Compilation failed" in result.out
    assert "C++ compiler" in result.out


def test_stochastic_depth_with_a_tensor_probability_drops_whole_images_and_keeps_the_mean():
    torch.manual_seed(0)
    drop_path, residual = compilation.TensorDropPath(0.2, CPU), torch.ones(10_000, 2, 3)
    assert drop_path(residual).mean((1, 2)).unique().tolist() == [0, 1.25]
    assert drop_path(residual).mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(drop_path.eval()(residual), residual)


def test_a_step_runs_no_operation_that_would_synchronize_with_a_gpu(synthetic_data_directory, tmp_path, monkeypatch):
    """It uses real tensors, because fake ones can corrupt the heap in torch 2.16."""
    monkeypatch.setattr("vitimm_core.models.fusion.panel_transformer.SKIPPING_DEVICE_TYPES", ())  # as on a GPU
    operation_names = set()

    class RecordOperations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
            operation_names.add(operation.overloadpacket.__name__)
            return operation(*arguments, **keywords or {})

    context = make_train_context(synthetic_data_directory, tmp_path, modality=FOUR_MODALITIES, **FAST_SETTINGS)
    network = build_seeded_network(context)
    batches = make_batch_dataset(context, network, 8)[0]
    assert {batches[0][f"{name}.pixels"].dtype for name in FOUR_MODALITIES} == {torch.uint8}
    trainer = Trainer(network, context.spec.config, DeviceContext(CPU, torch.bfloat16))
    with RecordOperations():
        assert trainer.train_step(batches, 16, 1e-4, 0).dtype == torch.float32
    assert "_fused_adamw_" in operation_names
    assert not operation_names & {"_local_scalar_dense", "item", "nonzero", "masked_select", "is_nonzero", "equal"}
    assert {parameter.dtype for parameter in trainer.parameters} == {torch.float32}
