"""Attention over a sample's images and words, for the estimators that provide it."""

import re
from dataclasses import dataclass

import numpy as np

from vitimm_core.explanation.ablation import Effects, rank_attributions
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.estimator import AttentionMethod
from vitimm_core.runs.run import EnsembleRun, Run
from vitimm_core.runs.trained_model import TrainedModel

type WeightedText = list[tuple[str, float]]
"""A text split into words and separators, each with a weight from 0 to 1."""

MAX_MAP_COUNT = 32
_WORD_OR_SEPARATOR = re.compile(r"\w+(?:[.']\w+)*|\W+")
_WEIGHT_CLIP_PERCENTILE = 95  # as in the paper; without it, one word's weight would make all others invisible


@dataclass(frozen=True)
class AttentionMap:
    """The attention over one image of a modality."""

    modality: FittedModality
    rendered_input: VisualInput
    method: AttentionMethod
    heatmap: np.ndarray
    """Shape (row_count, column_count): equal cells that cover the image, min-max scaled to 0..1."""
    position: int
    """The image's number in the modality's list of `image_count`. The first is 1."""
    image_count: int

    def upsample_heatmap(self) -> np.ndarray:
        """Return `heatmap` at the image's (height, width)."""
        import torch
        from torch.nn import functional

        # Interpolating a chart's heatmap would spread one panel's attention into the next.
        mode = "nearest-exact" if self.modality.layout else "bilinear"
        heatmap = torch.from_numpy(self.heatmap)[None, None]
        return functional.interpolate(heatmap, self.modality.image_shape, mode=mode)[0, 0].numpy()


def find_attention_model(run: Run) -> TrainedModel | None:
    """Return the model of `run` that provides attention, if any; in an ensemble, the one with the largest weight."""
    if isinstance(run, EnsembleRun):
        base_runs = sorted(zip(run.weights, run.members, strict=True), key=lambda pair: -pair[0])
        return next(filter(None, (find_attention_model(base_run) for weight, base_run in base_runs if weight)), None)
    return run.reference_model if run.reference_model.spec.definition.has_attention else None


def compute_attention_maps(
    model: TrainedModel, sample: Sample, output_index: int, effects: Effects | None = None
) -> list[AttentionMap]:
    """Return a map for each image of `sample`, in order. Only the gradient method depends on `output_index`.

    Of a list longer than `MAX_MAP_COUNT`, the images with the largest `effects` are mapped, and then the latest.
    """
    ranking = [item.group for item in rank_attributions(effects or {}, output_index, "image")]
    selected_images = []
    for modality in model.spec.visual_modalities:
        image_count = len(sample.images.get(modality.name, ()))
        blocks = [group.item_indices for group in ranking if group.modality == modality.name]
        candidates = [image_count + block[0] for block in blocks if len(block) == 1 and -block[0] <= image_count]
        indices = list(dict.fromkeys([*candidates, *reversed(range(image_count))]))[:MAX_MAP_COUNT]
        selected_images += [(modality, index) for index in sorted(indices)]
    image_keys = [(modality.name, index) for modality, index in selected_images]
    heatmaps = model.estimator.compute_image_attention(sample, image_keys, output_index)
    return [
        AttentionMap(modality, images[index], *heatmap, index + 1, len(images))
        for (modality, index), heatmap in zip(selected_images, heatmaps, strict=True)
        if (images := sample.images[modality.name])
    ]


def compute_word_attention(model: TrainedModel, sample: Sample) -> list[WeightedText]:
    """Return each text that the text encoder reads for `sample`, with a weight for each word."""
    return [_pool_by_word(text, weights) for text, weights in model.estimator.compute_text_attention(sample)]


def _pool_by_word(text: str, character_weights: np.ndarray) -> WeightedText:
    """Sum `character_weights` over each word of `text`, and scale the sums to 0..1. A separator's weight is 0."""
    spans = list(_WORD_OR_SEPARATOR.finditer(text))
    weights = np.array([character_weights[slice(*span.span())].sum() * span[0][0].isalnum() for span in spans])
    if weights.any():
        weights = np.minimum(weights / np.percentile(weights[weights > 0], _WEIGHT_CLIP_PERCENTILE), 1)
    return [(span[0], float(weight)) for span, weight in zip(spans, weights, strict=True)]
