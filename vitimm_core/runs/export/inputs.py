"""The inputs of an exported run. Each array has one row per stay, and masks mark what a stay lacks."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.runs.run import Run
from vitimm_core.runs.trained_model import TrainedModel
from vitimm_core.stay import Facts

Arrays = dict[str, np.ndarray]

# For model.json, by the part of an input's name after the last dot.
INPUT_DESCRIPTIONS = {
    "pixels": "The modality's image, or its list of images, as RGB from 0 to 255. Any values where one is absent.",
    "values": "The vector, or the list of vectors, from encode_features. Any finite values where one is absent.",
    "present": "1 if the stay has this image or vector, else 0. A list is oldest first.",
    "text": "The text encoder's features of this modality's text. For `long_texts`, pooled by `onnx_inputs`.",
    "told": "1 if the stay has this text, else 0.",
    FACTS: "The facts, scaled with the training split's statistics.",
    "input_ids": "The tokens of the stay's whole text.",
    "attention_mask": "1 for a token, 0 for padding.",
    "hourly": "Bins by channels. For each chart: z-scores, one-hot scores, and whether each was observed.",
    "table": "The charts' summaries, the facts, and frozen encoders' features. NaN where absent.",
}
_LIST_AXIS_COUNTS = {"pixels": 5, "values": 3}


def get_input_prefixes(run: Run) -> dict[TrainedModel, str]:
    """Return the prefix of each model's input names. Ensemble members have their own statistics, and so own inputs."""
    return {model: f"member{number}." if run.is_ensemble else "" for number, model in enumerate(run.models, 1)}


def get_dynamic_axes(input_name: str, inputs: Arrays) -> dict[int, str]:
    """Return the names of the variable-length axes of one of `inputs`, by axis index."""
    prefix, _, suffix = input_name.rpartition(".")
    if suffix in ("input_ids", "attention_mask"):
        return {0: "stays", 1: f"{prefix}_tokens".lstrip("_")}
    is_list = any(np.ndim(inputs.get(f"{prefix}.{name}", 0)) == ndim for name, ndim in _LIST_AXIS_COUNTS.items())
    if is_list and suffix in (*_LIST_AXIS_COUNTS, "present"):
        return {0: "stays", 1: re.sub(r"\W", "_", f"{prefix}_items")}
    return {0: "stays"}


def build_run_inputs(run: Run, get_samples: Callable[[TrainedModel], Sequence[Sample]]) -> Arrays:
    """Return the inputs of all of the run's models, each for its own `get_samples(model)`."""
    return {
        prefix + name: array
        for model, prefix in get_input_prefixes(run).items()
        for name, array in model.estimator.build_onnx_inputs(get_samples(model)).items()
    }


def make_synthetic_samples(spec: ModelSpec, count: int) -> list[Sample]:
    """Return random samples, so that export needs no patient data. Each after the first lacks one modality."""
    rng, samples = np.random.default_rng(count), []
    for index in range(count):
        list_length = 1 + (count + 2 * index) % (count + 2)
        facts: Facts = {name: rng.normal(mean, std) for name, (mean, std) in spec.fact_encoder.numbers.items()}
        texts = {name: f"A made-up text about {name}. " * int(rng.integers(1, 9)) for name in spec.text_modalities}
        images = {
            modality.name: [_make_synthetic_image(modality, rng) for _ in range(list_length if modality.is_list else 1)]
            for modality in spec.visual_modalities
        }
        features = {
            modality.name: rng.normal(
                size=(list_length if modality.is_feature_list else 1, modality.feature_count)
            ).astype("f4")
            for modality in spec.feature_modalities
        }
        sample = Sample(facts, images, texts, features).replace_facts(facts)
        samples.append(sample.mask_modalities([spec.modalities[index % len(spec.modalities)].name] if index else []))
    return samples


def _make_synthetic_image(modality: FittedModality, rng: np.random.Generator) -> VisualInput:
    if not modality.layout:
        return rng.integers(0, 256, modality.image_shape, np.uint8)
    series_count, point_count = len(modality.layout.series), 6
    x, y = rng.random((2, series_count, point_count), np.float32)
    values = np.array([rng.normal(series.mean, series.std, point_count) for series in modality.layout.series], "f4")
    series_indices = np.arange(series_count, dtype=np.int16).repeat(point_count)
    return ScaledChart(series_indices, np.sort(x).ravel(), y.ravel(), values.ravel())
