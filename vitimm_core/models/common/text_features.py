"""Each modality's text as one vector, from a frozen encoder. A long text is encoded in chunks, which are pooled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from vitimm_core.concepts.sentences import split_chunks
from vitimm_core.console import print_message
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.models.common.device_context import Device
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_pooling import AttentionPooling
from vitimm_core.storage.schemas.run import TEXT_DIRECTORY
from vitimm_core.storage.shared_files import locate_model_path

if TYPE_CHECKING:
    from vitimm_core.models.common.frozen_text import FrozenTextEncoder
    from vitimm_core.models.common.text import TextEncoderLoader

_POOLING_FILE = "text_pooling.safetensors"
_BLOCK_CHUNK_COUNT = 2**17  # the chunks that are read from the disk cache at once
_MAX_FITTED_TEXT_COUNT, _MAX_FITTED_CHUNK_COUNT = 4096, 2**19  # 0.8 GB with 384 features
_SCORE_GAIN = 2.0  # relative to the magnitude of one of the encoder's features


class TextFeaturizer:
    """The vector of a short text is the encoder's output. For one of `spec.long_text_modalities`, it is the mean of
    the chunks' features, followed by the score of each `AttentionPooling` head."""

    def __init__(self, spec: ModelSpec, device: Device, run_directory: Path | None = None) -> None:
        """torch is imported only when a text is read, so that trees on charts run without it."""
        self.spec, self.device = spec, device
        self._text_directory = run_directory and locate_model_path(run_directory, TEXT_DIRECTORY)
        self.poolings: dict[str, AttentionPooling] = {}
        self._pooled: dict[tuple[str, str], np.ndarray] = {}
        self._held_out: dict[tuple[str, str], np.ndarray] = {}

    @cached_property
    def loader(self) -> TextEncoderLoader:
        from vitimm_core.models.common.text import TextEncoderLoader

        return TextEncoderLoader(self.spec.text_config, self._text_directory)

    @cached_property
    def encoder(self) -> FrozenTextEncoder:
        from vitimm_core.models.common.frozen_text import FrozenTextEncoder

        return FrozenTextEncoder(self.loader, self.device)

    @classmethod
    def load(cls, run_directory: Path, spec: ModelSpec, device: Device) -> Self:
        featurizer = cls(spec, device, run_directory)
        if not spec.long_text_modalities:
            return featurizer
        from vitimm_core.models.common.weights import read_tensors

        tensors = read_tensors(run_directory / _POOLING_FILE)[0]
        for name in spec.long_text_modalities:
            arrays = (tensors[f"{name}.{field.name}"].numpy() for field in fields(AttentionPooling))
            featurizer.poolings[name] = AttentionPooling(*arrays)
        return featurizer

    def save(self, run_directory: Path) -> None:
        import torch

        from vitimm_core.models.common.weights import write_tensors

        self.encoder.save(run_directory / TEXT_DIRECTORY)
        tensors = {
            f"{name}.{key}": torch.from_numpy(array)
            for name, pooling in self.poolings.items()
            for key, array in vars(pooling).items()
        }
        if tensors:
            write_tensors(run_directory / _POOLING_FILE, tensors)

    def count_scores(self, name: str) -> int:
        """Return the number of scores that follow the encoder's features in the vector of the modality `name`."""
        is_long = name in self.spec.long_text_modalities
        return AttentionPooling.count_heads(len(self.spec.task.outputs)) if is_long else 0

    def fit(self, samples: SampleDataset, targets: np.ndarray, folds: np.ndarray) -> None:
        """Fit each long modality's pooling on the training `samples`, and hold their out-of-fold vectors.

        Scores from heads that had seen a sample's label would make a model trust them too much.
        """
        for name in self.spec.long_text_modalities:
            print_message(f"Reading the texts of {name} sentence by sentence.")
            texts = [sample_texts.get(name, "") for sample_texts in samples.get_texts()]
            fold_by_text = dict(zip(texts, folds.tolist(), strict=True))  # equal texts share a fold
            self.poolings[name] = self._fit_pooling(texts, targets, fold_by_text)
            for text, bag in self._iter_bags(fold_by_text):
                self._held_out[name, text] = self._pool_bag(name, bag, fold_by_text[text])
                self._pooled[name, text] = self._pool_bag(name, bag)

    def _fit_pooling(self, texts: list[str], targets: np.ndarray, fold_by_text: Mapping[str, int]) -> AttentionPooling:
        """Fit on as many texts as the limits allow, sampled by the rarity of their targets."""
        deviations = np.abs(targets - np.nanmean(targets, 0)) / np.nanstd(targets, 0).clip(1e-6)
        sort_keys = np.random.default_rng(0).exponential(size=len(texts)) / np.nansum(deviations, 1).clip(1e-6)
        indices, chunk_count = [], 0
        for index in [index for index in np.argsort(sort_keys) if texts[index]][:_MAX_FITTED_TEXT_COUNT]:
            indices.append(index)
            if (chunk_count := chunk_count + len(split_chunks(texts[index]))) >= _MAX_FITTED_CHUNK_COUNT:
                break
        bags = [bag for _, bag in self._iter_bags(texts[index] for index in indices)]
        folds = np.array([fold_by_text[texts[index]] for index in indices])
        # A network scales all columns by one factor, so the scores take the unit of the encoder's features.
        gain = _SCORE_GAIN * float(np.mean([bag.std() for bag in bags]))
        pooling = AttentionPooling.fit(bags, targets[indices], folds)
        return AttentionPooling(pooling.queries, gain * pooling.readouts, gain * pooling.biases)

    def preload(self, samples: SampleDataset, names: Sequence[str]) -> None:
        """Hold in memory the vectors of the modalities `names`, computed through the disk cache."""
        self.encoder.preload(samples.get_unique_texts([name for name in names if name not in self.poolings]))
        for name in (name for name in names if name in self.poolings):
            texts = sorted(text for text in {"", *samples.get_unique_texts([name])} if (name, text) not in self._pooled)
            self._pooled |= {(name, text): self._pool_bag(name, bag) for text, bag in self._iter_bags(texts)}

    def transform(self, name: str, texts: Sequence[str], out_of_fold: bool = False) -> np.ndarray:
        """Return texts × features for the modality `name`. `out_of_fold` is for the samples that `fit` was given.

        Of a long text that was not preloaded, only the chunks that no earlier call had are encoded.
        """
        if name not in self.poolings:
            return self.encoder.encode(texts)
        vectors = []
        for text in texts:
            vector = self._held_out.get((name, text)) if out_of_fold else None
            vector = self._pooled.get((name, text)) if vector is None else vector
            if vector is None:
                vector = self._pool_bag(name, self.encoder.encode(_list_chunks(text)))
            vectors.append(vector)
        return np.array(vectors)

    def _pool_bag(self, name: str, bag: np.ndarray, fold: int | None = None) -> np.ndarray:
        """The scores are from the heads that were fitted without `fold`; by default, the mean of all folds'."""
        scores = self.poolings[name].compute_scores(bag)
        return np.concatenate([bag.mean(0), scores.mean(1) if fold is None else scores[:, fold]], dtype=np.float32)

    def _iter_bags(self, texts: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each text with its chunks × features. They are read from the disk cache in blocks, to bound memory."""
        for block in _iter_blocks(texts):
            features = self.encoder.load_features({chunk for _, chunks in block for chunk in chunks})
            yield from ((text, np.array([features[chunk] for chunk in chunks])) for text, chunks in block)


def _list_chunks(text: str) -> list[str]:
    return [text[start:end] for start, end in split_chunks(text)] or [""]


def _iter_blocks(texts: Iterable[str]) -> Iterator[list[tuple[str, list[str]]]]:
    """Yield the texts with their chunks, in lists of about `_BLOCK_CHUNK_COUNT` chunks."""
    block, chunk_count = [], 0
    for text in texts:
        block.append((text, chunks := _list_chunks(text)))
        if (chunk_count := chunk_count + len(chunks)) >= _BLOCK_CHUNK_COUNT:
            yield block
            block, chunk_count = [], 0
    if block:
        yield block
