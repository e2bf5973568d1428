"""BERT's forward pass on packed tokens, for a frozen encoder. It needs no padding, and does not import transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The values of `config.json` that this implementation assumes. They are also transformers' defaults.
_REQUIRED_CONFIG = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_SIZE_KEYS = ("num_hidden_layers", "num_attention_heads", "layer_norm_eps")


def is_plain_bert(config: Mapping[str, Any]) -> bool:
    """Return whether `PackedBert` computes the model whose `config.json` is `config`."""
    has_defaults = all(config.get(key, value) == value for key, value in _REQUIRED_CONFIG.items())
    has_sizes = all(key in config for key in _SIZE_KEYS)
    return config.get("model_type") == "bert" and has_defaults and has_sizes and "quantization_config" not in config


@dataclass(frozen=True)
class PackedBert:
    config: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    """The state dict of transformers' `BertModel`."""

    def encode_mean_pooled(self, id_lists: Sequence[list[int]]) -> Tensor:
        """Return texts × features: each text's mean last hidden state. It is fastest if equal lengths are adjacent."""
        token_embeddings = self.weights["embeddings.word_embeddings.weight"]
        ids = torch.tensor(list(chain.from_iterable(id_lists)))
        positions = torch.tensor([position for text_ids in id_lists for position in range(len(text_ids))])
        states = token_embeddings[ids] + self.weights["embeddings.token_type_embeddings.weight"][0]
        states = self._normalize(
            "embeddings", states + self.weights["embeddings.position_embeddings.weight"][positions]
        )
        shapes = [(len(list(group)), length) for length, group in groupby(map(len, id_lists))]
        for index in range(self.config["num_hidden_layers"]):
            states = self._run_layer(f"encoder.layer.{index}", states, shapes)
        return torch.cat([block.mean(1) for block in _unpack_states(states, shapes)])

    def _run_layer(self, prefix: str, states: Tensor, shapes: list[tuple[int, int]]) -> Tensor:
        """`states` is tokens × features. Each of `shapes` is the count and the length of consecutive texts."""
        projections = (self._project(f"{prefix}.attention.self.{name}", states) for name in ("query", "key", "value"))
        head_shape, contexts = (self.config["num_attention_heads"], -1), []
        for blocks in zip(*(_unpack_states(projection, shapes) for projection in projections), strict=True):
            query, key, value = (block.unflatten(2, head_shape).transpose(1, 2) for block in blocks)
            context = functional.scaled_dot_product_attention(query, key, value)
            contexts.append(context.transpose(1, 2).reshape(-1, states.shape[1]))
        states = self._add_residual(f"{prefix}.attention.output", torch.cat(contexts), states)
        hidden = functional.gelu(self._project(f"{prefix}.intermediate.dense", states))
        return self._add_residual(f"{prefix}.output", hidden, states)

    def _add_residual(self, prefix: str, inputs: Tensor, residual: Tensor) -> Tensor:
        return self._normalize(prefix, self._project(f"{prefix}.dense", inputs).add_(residual))

    def _project(self, name: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _normalize(self, prefix: str, states: Tensor) -> Tensor:
        weight, bias = (self.weights[f"{prefix}.LayerNorm.{name}"] for name in ("weight", "bias"))
        return functional.layer_norm(states, weight.shape, weight, bias, self.config["layer_norm_eps"])


def _unpack_states(states: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Return a view of texts × tokens × features for each of `shapes`."""
    blocks = states.split([count * length for count, length in shapes])
    return [block.unflatten(0, shape) for block, shape in zip(blocks, shapes, strict=True)]
