"""A frozen text encoder's features of any string, with a memory cache and a disk cache."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitimm_core.console import track_progress
from vitimm_core.models.common.device_context import Device
from vitimm_core.models.common.packed_bert import PackedBert, is_plain_bert
from vitimm_core.models.common.text import TextEncoderLoader, TokenWindow
from vitimm_core.models.common.text_architectures import encode_mean_pooled
from vitimm_core.storage.feature_cache import FeatureCache
from vitimm_core.storage.files import hash_values
from vitimm_core.storage.source_hash import hash_stage_source

_MAX_BATCH_TOKEN_COUNT = 4096
_MIN_BATCH_FILL = 0.8  # the shortest window of a batch, relative to its longest
_TOKENIZED_TEXT_COUNT = 256  # the texts whose tokens are in memory at once
_MAX_TRANSIENT_TEXT_COUNT = 2**16


class FrozenTextEncoder:
    """Computes the mean hidden state of a text's tokens, once for each distinct text. A text that exceeds
    `loader.max_length` is encoded in consecutive windows. The model is loaded only if a text is new."""

    def __init__(self, loader: TextEncoderLoader, device: Device) -> None:
        self.loader, self.device = loader, torch.device(device)
        self._preloaded: dict[str, np.ndarray] = {}
        self._transient: dict[str, np.ndarray] = {}

    @cached_property
    def _whole_model(self) -> Any:
        """What a run stores. It may also have a decoder or an image encoder."""
        return self.loader.load_model()

    @cached_property
    def model(self) -> Any:
        return self.loader.prepare_module(self._whole_model)[0].eval().requires_grad_(False).to(self.device)

    @cached_property
    def _packed_bert(self) -> PackedBert | None:
        """A faster equivalent of `model`, if that is a BERT."""
        if bert := self.loader.load_packed_bert(self.device):
            return bert
        config = self.model.config.to_dict()
        return PackedBert(config, self.model.state_dict()) if is_plain_bert(config) else None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the model: loader workers need only the features."""
        omitted_names = ("model", "_whole_model", "_packed_bert")
        return {name: value for name, value in vars(self).items() if name not in omitted_names}

    def load_features(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        """Return each text's features. Those that the disk cache lacks are encoded and added to it."""
        texts_by_hash = {hash_values(text): text for text in sorted(texts)}
        cache = FeatureCache("text", hash_values(hash_stage_source(__name__), self.loader.cache_key))
        features = cache.get_or_compute(texts_by_hash, self._compute_features)
        return {text: features[text_hash] for text_hash, text in texts_by_hash.items()}

    def preload(self, texts: Iterable[str]) -> None:
        """Hold the `load_features` of `texts` and of "" in memory."""
        if missing := {"", *texts} - self._preloaded.keys():
            self._preloaded |= self.load_features(missing)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Return texts × features. A text that was not preloaded is encoded now, without the disk cache."""
        if len(self._transient) > _MAX_TRANSIENT_TEXT_COUNT + len(texts):
            self._transient.clear()
        if new_texts := sorted({text for text in texts if text not in self._preloaded and text not in self._transient}):
            self._transient |= zip(new_texts, self._compute_features(new_texts), strict=True)
        return np.array([self._preloaded[text] if text in self._preloaded else self._transient[text] for text in texts])

    @torch.no_grad()
    def _compute_features(self, texts: list[str]) -> np.ndarray:
        features = np.empty(0)
        # Texts of similar length are batched together, to minimize padding.
        blocks = list(batched(np.argsort(list(map(len, texts)), kind="stable").tolist(), _TOKENIZED_TEXT_COUNT))
        for indices in track_progress(blocks, len(blocks), "Encoding text"):
            windows = self.loader.split_windows([texts[index] for index in indices], self.loader.config.legacy)
            token_counts = np.bincount([item.text_index for item in windows], [len(item.ids) for item in windows])
            for batch, means in self._encode_windows(windows):
                if not features.size:
                    features = np.zeros((len(texts), means.shape[1]), np.float32)
                for window, mean in zip(batch, means, strict=True):
                    features[indices[window.text_index]] += len(window.ids) / token_counts[window.text_index] * mean
        return features

    def _encode_windows(self, windows: list[TokenWindow]) -> list[tuple[list[TokenWindow], np.ndarray]]:
        """Return batches of `windows`, each with its windows × features."""
        with torch.autocast(self.device.type, enabled=False):
            if bert := self._packed_bert:
                batches = _iter_packed_batches(windows)
                results = [(batch, bert.encode_mean_pooled([window.ids for window in batch])) for batch in batches]
            else:
                padded_batches = iter_window_batches(self.loader, windows, self.device)
                results = [(batch, encode_mean_pooled(self.model, **tensors)) for batch, tensors in padded_batches]
        return [(batch, means.cpu().numpy()) for batch, means in results]

    def save(self, directory: Path) -> None:
        self.loader.save(directory, self._whole_model)


def _iter_packed_batches(windows: Sequence[TokenWindow]) -> Iterator[list[TokenWindow]]:
    """Yield `windows` in order of length, in batches of about equal token counts."""
    ordered = sorted(windows, key=lambda window: len(window.ids))
    batch_indices = np.cumsum([len(window.ids) for window in ordered]) // _MAX_BATCH_TOKEN_COUNT
    for _, pairs in groupby(zip(batch_indices, ordered, strict=True), key=itemgetter(0)):
        yield [window for _, window in pairs]


def iter_window_batches(
    loader: TextEncoderLoader, windows: Sequence[TokenWindow], device: torch.device
) -> Iterator[tuple[list[TokenWindow], dict[str, Tensor]]]:
    """Yield batches of windows of similar length, each with its `input_ids` and `attention_mask`."""
    pending, start = sorted(windows, key=lambda window: -len(window.ids)), 0
    while start < len(pending):
        longest = len(pending[start].ids)
        batch = pending[start : start + max(_MAX_BATCH_TOKEN_COUNT // longest, 1)]
        batch = [window for window in batch if len(window.ids) >= _MIN_BATCH_FILL * longest]
        arrays = loader.pad_tokens([window.ids for window in batch])
        yield batch, {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        start += len(batch)
