"""Writing an export directory: `model.onnx`, its description in `model.json`, and the text encoders."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitimm_core.errors import UserError
from vitimm_core.models.common.frozen_text import FrozenTextEncoder
from vitimm_core.models.common.text import TextEncoderLoader
from vitimm_core.runs.export import inputs
from vitimm_core.runs.export.graph import export_run, export_text_encoder, verify_export
from vitimm_core.runs.run import Run
from vitimm_core.storage.files import hash_file, hash_values, write_json
from vitimm_core.storage.schemas.run import TEXT_DIRECTORY
from vitimm_core.storage.shared_files import locate_model_path

MODEL_FILE = "model.onnx"
FORMAT = 1
# The batch sizes differ, because tracing can turn a dynamic axis into a constant.
_TRACED_BATCH_SIZE, _VERIFIED_BATCH_SIZES = 3, (1, 7)


def write_export(run: Run, directory: Path) -> float:
    """Write the export to `directory`, verify it, and return its largest difference from the run's scores."""
    example_inputs = inputs.build_run_inputs(
        run, lambda model: inputs.make_synthetic_samples(model.spec, _TRACED_BATCH_SIZE)
    )
    try:
        export_run(run, example_inputs, directory / MODEL_FILE)
        difference = max(_verify_run(run, directory / MODEL_FILE, size) for size in _VERIFIED_BATCH_SIZES)
    except UserError as error:
        if not (names := sorted({name for model in run.models for name in model.estimator.spec.encoder_plugins})):
            raise
        raise UserError(
            f"{error}\nThe graph includes the module from build_encoder of: {', '.join(names)}. ONNX cannot hold NumPy "
            "calls, or Python branches and loops that depend on a tensor's values or on the number of images."
        ) from error
    results = {"text": _export_text_encoders(run, directory), "largest_difference": difference}
    write_json(directory / "model.json", _describe_export(run, example_inputs) | results)
    return difference


def _verify_run(run: Run, path: Path, batch_size: int) -> float:
    get_samples = {model: inputs.make_synthetic_samples(model.spec, batch_size) for model in run.models}.__getitem__
    spec = run.reference_model.spec
    scale = np.abs(spec.target_mean) + spec.target_std  # 1, except for regression
    return verify_export(path, inputs.build_run_inputs(run, get_samples), run.score_samples(get_samples), scale)


def _export_text_encoders(run: Run, directory: Path) -> list[dict[str, Any]]:
    """Write each distinct tokenizer, with its encoder if that is frozen and so is not in `model.onnx`.

    Returns their entries for `model.json`.
    """
    entries: dict[tuple[object, ...], dict[str, Any]] = {}
    for model, prefix in inputs.get_input_prefixes(run).items():
        if not model.spec.text_modalities:
            continue
        config = model.spec.text_config
        loader = TextEncoderLoader(config, text_directory := locate_model_path(model.directory, TEXT_DIRECTORY))
        # The name alone is not enough: two ensemble members can have different revisions of one encoder.
        weights_hash = _hash_text_encoder(text_directory) if config.frozen else None
        key = (weights_hash, hash_values(loader.tokenizer.get_vocab()), config.encoder, config.tokens, config.legacy)
        if key not in entries:
            name = f"text{len(entries) + 1}" if entries else "text"
            loader.tokenizer.save_pretrained(directory / name)
            if config.frozen:
                export_text_encoder(FrozenTextEncoder(loader, torch.device("cpu")), directory / name / "encoder.onnx")
            encoder = f"{name}/encoder.onnx" if config.frozen else None
            entries[key] = {"tokenizer": name, "encoder": encoder, "most_tokens": loader.max_length, "for_prefixes": []}
        entries[key]["for_prefixes"].append(prefix)
    return list(entries.values())


def _hash_text_encoder(directory: Path) -> str:
    paths = [directory / "config.json", *sorted(directory.glob("*.safetensors"))]
    return hash_values([hash_file(path) for path in paths])


def _describe_export(run: Run, example_inputs: inputs.Arrays) -> dict[str, Any]:
    task, prefixes = run.task, inputs.get_input_prefixes(run)
    return {
        "format": FORMAT,
        "notices": run.get_notices(),
        "hours": run.config.data.hours,
        "models": [{"prefix": prefix, "model": model.spec.format_summary()} for model, prefix in prefixes.items()],
        "long_texts": [
            f"{prefix}{name}" for model, prefix in prefixes.items() for name in model.spec.long_text_modalities
        ],
        "inputs": {
            name: {
                "type": str(array.dtype),
                "shape": [
                    inputs.get_dynamic_axes(name, example_inputs).get(axis, length)
                    for axis, length in enumerate(array.shape)
                ],
                "meaning": inputs.INPUT_DESCRIPTIONS[name.rpartition(".")[2]],
            }
            for name, array in example_inputs.items()
        },
        "output": {
            "name": task.onnx_output_name,
            "kind": task.kind,
            "columns": list(task.outputs),
            "thresholds": run.calibration.thresholds,
        },
    }
