"""Loading any transformers model as a text encoder, and tokenizing text for it."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer

from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.errors import UserError, summarize_error
from vitimm_core.models.common import hub
from vitimm_core.models.common.packed_bert import PackedBert, is_plain_bert
from vitimm_core.models.common.text_architectures import EncoderTraits, measure_traits, select_text_module
from vitimm_core.models.common.text_limits import compute_max_length
from vitimm_core.storage.files import (
    hash_file_metadata,
    hash_values,
    is_directory,
    read_json,
    write_directory_atomically,
)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_MAX_TRIAL_TOKEN_COUNT = 1024


class TokenWindow(NamedTuple):
    """Consecutive tokens of one text, with the tokenizer's special tokens around them."""

    text_index: int
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Each token's span in the text, if they were requested."""


class TextEncoderLoader:
    """Loads the tokenizer and the model that `config.encoder` names, or a run's own copy in `directory`."""

    def __init__(self, config: TextEncoderConfig, directory: Path | None = None) -> None:
        self.config, self.directory, self._name = config, directory, str(directory or config.encoder)

    @cached_property
    def tokenizer(self) -> Any:
        if self.directory:
            read_json(self.directory / "tokenizer_config.json")  # raises BadFile if it is missing or damaged
        # Given a model's name instead of a directory, transformers sends requests even when all files are cached.
        pinned_name = self._snapshot and hub.pin_revision(self._name, self._snapshot)
        if pinned_name and all(hub.is_resolved(pinned_name, file_name) for file_name in _TOKENIZER_FILES):
            with suppress(UserError):  # an interrupted download can leave the vocabulary missing
                return self._load_tokenizer(self._snapshot)
        return self._load_tokenizer(None)

    @cached_property
    def _stored_tokenizer(self) -> Tokenizer | None:
        """A run's copy of a BERT tokenizer, which is complete without transformers. None for any other."""
        if not self.directory or self._tokenizer_config.get("tokenizer_class") != "BertTokenizer":
            return None
        if (
            self._tokenizer_config.get("split_special_tokens")
            or self._tokenizer_config.get("truncation_side") == "left"
        ):
            return None
        try:
            tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json"))
        except Exception:  # it raises a bare Exception, and `tokenizer` then names the fault
            return None
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        assert self.directory
        return read_json(self.directory / "tokenizer_config.json")

    def _load_tokenizer(self, directory: Path | None) -> Any:
        if not self._has_vocabulary():
            raise self._make_unusable_error(f"it is a '{self._model_config['model_type']}' model, which takes no text")
        # The saved tokenizer is exported, and with left padding a text's positions would depend on its batch.
        tokenizer = self._load_pretrained("AutoTokenizer", directory, padding_side="right")
        # If the file is missing, transformers creates a tokenizer that has only special tokens.
        if len(tokenizer) <= 2 * len(tokenizer.all_special_tokens):
            raise self._make_load_error("its tokenizer.json is missing")
        return tokenizer

    def _has_vocabulary(self) -> bool:
        config = self.load_model_config()
        is_tokenized = type(config) in hub.import_transformers().TOKENIZER_MAPPING
        return is_tokenized or hasattr(config.get_text_config(), "vocab_size")

    @cached_property
    def max_length(self) -> int:
        """The most tokens that the model takes at once."""
        if self._stored_tokenizer:
            return compute_max_length(self.config, self._model_config, self._tokenizer_config.get("model_max_length"))
        return compute_max_length(self.config, self._model_config, self.tokenizer.model_max_length)

    @cached_property
    def cache_key(self) -> str:
        """A hash of the encoder's config and files."""
        files = self._snapshot or hash_file_metadata(Path(self._name).glob("*"))
        return hash_values(self.config.model_dump(exclude={"facts"}), files)

    @cached_property
    def _snapshot(self) -> Path | None:
        """The hub cache's directory for the revision that was first fetched; None for a local encoder.

        Keeping to that revision makes the cached features match the weights that a run saves.
        """
        if self.directory or is_directory(Path(self._name)):
            return None
        with self._wrap_errors():
            return hub.fetch_file(self._name, "config.json").parent

    def load_model(self) -> Any:
        """Return the model in fp32. This imports transformers, which takes seconds."""
        # A run stores a fine-tuned model's weights with the network's, and not in `directory`.
        if self.config.frozen if self.directory else self.config.pretrained:
            directory = self._snapshot if self._snapshot and (self._snapshot / "model.safetensors").exists() else None
            options = {"use_safetensors": True, "use_kernels": False, "dtype": torch.float32}
            return self._load_pretrained("AutoModel", directory, **options)
        auto_model = hub.import_transformers().AutoModel
        config = self.load_model_config()
        with self._wrap_errors(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return auto_model.from_config(config, trust_remote_code=False, dtype=torch.float32)

    def load_packed_bert(self, device: torch.device) -> PackedBert | None:
        """Return a run's frozen BERT, read without transformers. Return None for any other or a damaged encoder."""
        if not (self.directory and self.config.frozen and is_plain_bert(self._model_config)):
            return None
        try:
            weights = load_file(self.directory / "model.safetensors")
            bert = PackedBert(self._model_config, {name: value.to(device).float() for name, value in weights.items()})
            bert.encode_mean_pooled([[0]])
        except (SafetensorError, OSError, LookupError, RuntimeError, TypeError):  # `load_model` names the fault
            return None
        return bert

    def prepare_module(self, model: Any) -> tuple[Any, EncoderTraits]:
        """Return the part of `model` that encodes text, and its traits. Raise `UserError` if a trial run fails."""
        tokenizer = self.tokenizer
        # Before training, one text has the maximum length, so that a position limit is not first met hours later.
        word_count = 8 if self.directory else min(self.max_length, _MAX_TRIAL_TOKEN_COUNT)
        try:
            module = model if self.config.legacy else select_text_module(model)
            token_count = getattr(module.config, "vocab_size", None)
            if token_count and tokenizer.vocab_size > token_count and not self.config.legacy:
                raise ValueError(f"its tokenizer has {tokenizer.vocab_size:,} tokens, and its model {token_count:,}")
        except ValueError as error:
            raise self._make_unusable_error(str(error)) from error
        tensors = [torch.from_numpy(array) for array in self.tokenize(["the age " * word_count, "no 1 2"]).values()]
        try:
            return module, measure_traits(module, *tensors)
        except Exception as error:  # each architecture raises its own types
            cause = f"it fails on a text of {tensors[0].shape[1]:,} tokens ({summarize_error(error)})"
            raise self._make_unusable_error(cause, "If it takes fewer, lower text.tokens; else set") from error

    def has_class_token(self, traits: EncoderTraits) -> bool:
        """Return whether the first token's hidden state summarizes a text. In a decoder it sees no other token."""
        starts_with_class_token = self.tokenizer.encode("the")[:1] == [self.tokenizer.cls_token_id]
        return self.config.legacy or (starts_with_class_token and not traits.is_causal)

    @cached_property
    def _model_config(self) -> dict[str, Any]:
        """`config.json` without the keys that name remote code or kernels, so that only transformers' own code runs."""
        return hub.remove_remote_code_keys(read_json((self._snapshot or Path(self._name)) / "config.json"))

    def load_model_config(self) -> Any:
        values = deepcopy(self._model_config) | {"use_cache": False}  # a decoder would keep its keys and values
        if "quantization_config" in values:
            raise self._make_load_error("its weights are quantised, and reading them would run other code")
        with self._wrap_errors():
            return hub.import_transformers().AutoConfig.for_model(**values)

    def _load_pretrained(self, auto_class_name: str, directory: Path | None, **options: Any) -> Any:
        """Load from `directory` if given; else from the hub at the pinned revision, or from the local encoder."""
        options["config"] = self.load_model_config()
        if self._snapshot and not directory:
            source, options["revision"] = self._name.partition("@")[0], self._snapshot.name
        else:
            source, options["local_files_only"] = str(directory or self._name), True
        with self._wrap_errors(), torch.random.fork_rng(devices=[]):
            auto_class = getattr(hub.import_transformers(), auto_class_name)
            return auto_class.from_pretrained(source, trust_remote_code=False, **options)

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client and each architecture raise their own types
            raise self._make_load_error(summarize_error(error)) from error

    def _make_load_error(self, cause: str) -> UserError:
        advice = "Check text.encoder. Without a network, fetch it beforehand (docs/offline.md)."
        advice = "Restore the run directory." if self.directory else advice
        return UserError(f"Cannot load the text encoder '{self._name}': {cause}\n{advice}")

    def _make_unusable_error(self, cause: str, advice_prefix: str = "Set") -> UserError:
        advice = f"{advice_prefix} text.encoder to another model, such as {TextEncoderConfig().encoder}."
        return UserError(f"'{self._name}' cannot be the text encoder: {cause}.\n{advice}")

    def save(self, directory: Path, model_or_config: Any) -> None:
        """Write the tokenizer, with a frozen model, or with only the config of a model that the network holds."""
        shutil.rmtree(directory, ignore_errors=True)  # left by a run that was stopped while it was being saved
        with write_directory_atomically(directory) as temporary_directory:
            model_or_config.save_pretrained(temporary_directory)
            self.tokenizer.save_pretrained(temporary_directory)

    def tokenize(self, texts: Sequence[str], pad_to_multiple_of: int = 1) -> dict[str, np.ndarray]:
        """Return `input_ids` and `attention_mask` (texts × tokens) of `texts`, truncated to `max_length`.

        `pad_to_multiple_of` applies only if it divides `max_length`.
        """
        multiple = pad_to_multiple_of if self.max_length % pad_to_multiple_of == 0 else 1
        return self.pad_tokens([window.ids for window in self.split_windows(texts, truncate=True)], multiple)

    def pad_tokens(self, id_lists: Sequence[list[int]], multiple: int = 1) -> dict[str, np.ndarray]:
        """Return `input_ids` and `attention_mask`, padded on the right so that no position depends on the batch."""
        lengths = np.array([len(ids) for ids in id_lists])
        is_token = np.arange(math.ceil(lengths.max() / multiple) * multiple) < lengths[:, None]
        input_ids = np.full(is_token.shape, self._pad_token_id, np.int64)
        input_ids[is_token] = np.concatenate(id_lists)
        return {"input_ids": input_ids, "attention_mask": is_token.astype(np.int64)}

    @property
    def _pad_token_id(self) -> int:
        """Padding is masked, so any token serves if the tokenizer has none for it."""
        ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(token_id for token_id in ids if token_id is not None)

    def encode_texts(self, texts: Sequence[str], truncate: bool, with_offsets: bool = False) -> Mapping[str, list[Any]]:
        """Return each text's `input_ids`, `special_tokens_mask` and, if `with_offsets`, `offset_mapping`."""
        if not (tokenizer := self._stored_tokenizer):
            options = {"truncation": truncate, "max_length": self.max_length if truncate else None}
            return self.tokenizer(
                list(texts), return_special_tokens_mask=True, return_offsets_mapping=with_offsets, **options
            )
        if truncate:
            tokenizer.enable_truncation(self.max_length)
        else:
            tokenizer.no_truncation()
        encodings = tokenizer.encode_batch(list(texts))
        return {
            "input_ids": [encoding.ids for encoding in encodings],
            "special_tokens_mask": [encoding.special_tokens_mask for encoding in encodings],
            "offset_mapping": [encoding.offsets for encoding in encodings if with_offsets],
        }

    def split_windows(self, texts: Sequence[str], truncate: bool, with_offsets: bool = False) -> list[TokenWindow]:
        """Split each text's tokens into windows of at most `max_length`. With `truncate`, each text has only one."""
        if not texts:
            return []
        encoded, windows = self.encode_texts(texts, truncate, with_offsets), []
        for index, ids in enumerate(encoded["input_ids"]):
            offsets = encoded["offset_mapping"][index] if with_offsets else []
            for positions in _split_positions(encoded["special_tokens_mask"][index], self.max_length):
                # A tokenizer that adds no special token gives an empty text no token, which no model accepts.
                window_ids = [ids[position] for position in positions] or [self._pad_token_id]
                window_offsets = [offsets[position] for position in positions if with_offsets]
                windows.append(TokenWindow(index, window_ids, window_offsets))
        return windows


def _split_positions(is_special: list[int], max_length: int) -> list[list[int]]:
    """Return the token positions of windows of equal length. Each repeats the leading and trailing special tokens."""
    positions = list(range(len(is_special)))
    if len(positions) <= max_length:
        return [positions]
    start, end = is_special.index(0), len(positions) - is_special[::-1].index(0)
    window_count = math.ceil((end - start) / (max_length - (len(positions) - (end - start))))
    bodies = np.array_split(positions[start:end], window_count)
    return [[*positions[:start], *body.tolist(), *positions[end:]] for body in bodies]
