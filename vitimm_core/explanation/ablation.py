"""Attribution by ablation. It needs only a run's scores, so it works for every model and every plugin."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from vitimm_core.explanation.feature_groups import (
    COMPOSITE_KINDS,
    FeatureGroup,
    ablate_sample,
    iter_feature_groups,
    iter_subgroups,
)
from vitimm_core.modalities.samples import Sample
from vitimm_core.runs.run import Run
from vitimm_core.runs.trained_model import TrainedModel

type SamplesByModel = Mapping[TrainedModel, Sample]
"""One stay's sample for each model of a run."""

type Effects = dict[FeatureGroup, np.ndarray]
"""For each feature group, the scores with it minus the scores without it, of shape (output_count,)."""

DIVIDED_GROUP_COUNT = 3
_MAX_BATCH_SIZE = 256
_MAX_BATCH_ITEM_COUNT = 2048  # images or vectors of one modality


@dataclass(frozen=True)
class Attribution:
    """The effect of one feature group on one output."""

    group: FeatureGroup
    effect: float


def rank_attributions(effects: Effects, output_index: int, kind: str | None = None) -> list[Attribution]:
    """Return the attributions for one output, by descending absolute effect.

    `kind` selects the feature groups of that kind. By default, all but `COMPOSITE_KINDS` are selected.
    """
    groups = [group for group in effects if (group.kind == kind if kind else group.kind not in COMPOSITE_KINDS)]
    attributions = [Attribution(group, float(effects[group][output_index])) for group in groups]
    return sorted(attributions, key=lambda attribution: -abs(attribution.effect))


def compute_ablation_effects(
    run: Run, samples: SamplesByModel, output_index: int | None = None
) -> tuple[np.ndarray, Effects]:
    """Return one stay's scores, of shape (output_count,), and the effects of its feature groups.

    The search is coarse to fine, which bounds its cost for long lists and texts. Each round divides only the groups
    with the largest effects on the output `output_index`; by default, on the one that the task selects.
    """
    groups = list(
        dict.fromkeys(
            group for model, sample in samples.items() for group in iter_feature_groups(sample, model.spec.modalities)
        )
    )
    with _memoize_image_encoders(run):
        scores, *ablated_scores = score_ablations(run, samples, [[], *([group] for group in groups)])
        output_index = run.task.select_top_output(scores) if output_index is None else output_index
        effects = {group: scores - ablated for group, ablated in zip(groups, ablated_scores, strict=True)}
        while groups := _divide_top_groups(samples, {group: effects[group][output_index] for group in groups}):
            ablations = [[group] for group in groups]
            effects |= zip(groups, scores - score_ablations(run, samples, ablations), strict=True)
    return scores, effects


def _divide_top_groups(samples: SamplesByModel, effects: Mapping[FeatureGroup, float]) -> list[FeatureGroup]:
    """Return the parts of the `DIVIDED_GROUP_COUNT` groups of each list or text that have the largest `effects`."""
    parents = defaultdict(list)
    for group in sorted(effects, key=lambda group: -abs(effects[group])):
        if group.is_divisible:
            parents[group.modality, group.kind].append(group)
    parts = (
        part
        for ranking in parents.values()
        for group in ranking[:DIVIDED_GROUP_COUNT]
        for model, sample in samples.items()
        for part in iter_subgroups(group, sample, model.spec.modalities)
        if part not in effects
    )
    return list(dict.fromkeys(parts))


def score_ablations(run: Run, samples: SamplesByModel, ablations: Sequence[Sequence[FeatureGroup]]) -> np.ndarray:
    """Return scores of shape (len(ablations), output_count). Each ablation removes its feature groups together."""

    def build_samples(batch: Sequence[Sequence[FeatureGroup]], model: TrainedModel) -> list[Sample]:
        return [ablate_sample(samples[model], model.spec.modalities, groups) for groups in batch]

    lists = [items for sample in samples.values() for items in (*sample.images.values(), *sample.features.values())]
    batches = batched(ablations, min(_MAX_BATCH_SIZE, _MAX_BATCH_ITEM_COUNT // max(map(len, lists), default=1)))
    return np.concatenate([run.score_samples(partial(build_samples, batch)) for batch in batches])


@contextmanager
def _memoize_image_encoders(run: Run) -> Iterator[None]:
    """Make each image encoder of `run` encode each distinct image once.

    Removing a feature group changes at most one image, so most images of a stay's ablations are equal.
    """
    with ExitStack() as stack:
        for encoder in {encoder for model in run.models for encoder in model.estimator.get_image_encoders()}:
            encoder.forward = _memoize_forward(encoder.forward)
            stack.callback(delattr, encoder, "forward")
        yield


def _memoize_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` returns a row for each image, or a tuple whose first item is sub-networks × images × features."""
    import torch
    from torch import Tensor

    outputs: dict[bytes, tuple[Any, int]] = {}
    """By an image's hash, the output for the batch that had it, and its index in that batch."""

    def forward_new_images(images: Tensor, *arguments: Any) -> Any:
        hashes = [hashlib.sha256(image).digest() for image in images.cpu().contiguous().numpy()]
        if new_indices := {key: index for index, key in enumerate(hashes) if key not in outputs}:
            output = forward(images[list(new_indices.values())], *arguments)
            outputs.update((key, (output, index)) for index, key in enumerate(new_indices))
        rows = [outputs[key] for key in hashes]
        if isinstance(first_output := rows[0][0], Tensor):
            return torch.stack([output[index] for output, index in rows])
        return torch.stack([output[0][:, index] for output, index in rows], 1), *first_output[1:]

    return forward_new_images
