"""The fusion network: an encoder for each image modality, one for the text, and the paper's head."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.backbone import make_image_key
from vitimm_core.models.common.item_batches import get_vector_prefix
from vitimm_core.models.common.network import Batch, Network
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_architectures import compute_hidden_states, encode_mean_pooled
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.models.fusion.chart_encoder import ChartEncoder
from vitimm_core.models.fusion.collator import HAS_TEXT, FusionCollator
from vitimm_core.models.fusion.encoders import FrozenBackboneEncoder, create_image_encoder
from vitimm_core.models.fusion.ensemble_layers import EnsembleLinear
from vitimm_core.models.fusion.patient_context import PatientContext
from vitimm_core.models.fusion.pooling import ListPooling
from vitimm_core.models.fusion.vector_encoder import VectorEncoder

_TEXT_FEATURE_COUNT = 32
_FACT_FEATURE_COUNT = 64


class TextAdapter(nn.Module):
    """Standardizes a frozen encoder's features of one modality's text, and reduces their dimension."""

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, ensemble_size: int, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_scale", torch.ones(()))
        self.bottleneck = EnsembleLinear(ensemble_size, feature_count, _TEXT_FEATURE_COUNT)

    def fit(self, features: np.ndarray) -> None:
        """Set the mean and the scale from the training texts' `features` (texts × features)."""
        self.feature_mean.copy_(torch.from_numpy(features.mean(0)))
        self.feature_scale.fill_(max(4 * float(features.var(0).mean()) ** 0.5, float(features.std())))

    def forward(self, features: Tensor, has_text: Tensor) -> Tensor:
        """Return sub-networks × samples × features, with zeros where `has_text` (samples × 1) is 0."""
        return self.bottleneck((features[None] - self.feature_mean) / self.feature_scale) * has_text


class FusionNetwork(Network):
    """Projects each input's features to one hidden layer, and sums them.

    The projection has a separate weight matrix for each input. So a missing input contributes nothing and costs
    nothing, and `--init` can transfer the inputs that two runs share. Every layer but the backbones and the text
    model has `ensemble_size` independent copies (the setting `members`), which form that many sub-networks.
    """

    collate: FusionCollator

    def __init__(self, spec: ModelSpec, text_featurizer: TextFeaturizer, load_pretrained: bool) -> None:
        """Unless `spec.text_is_frozen`, only `text_featurizer.loader` is used, to load a trainable `text_model`."""
        super().__init__()
        self.spec, self.text_featurizer = spec, text_featurizer
        ensemble_size, hidden_size = spec.config.model.ensemble_size, spec.config.model.hidden_size
        encoders = {
            make_image_key(modality.name): create_image_encoder(modality, spec, load_pretrained)
            for modality in spec.visual_modalities
        }
        feature_counts = {key: encoder.feature_count for key, encoder in encoders.items()}
        self.image_encoders, self.text_adapters = nn.ModuleDict(encoders), nn.ModuleDict()
        frozen_encoders = {name: encoder.frozen_encoder for name, encoder in self.get_frozen_encoders().items()}
        self.patient_context = PatientContext(spec)
        self.collate = FusionCollator(spec, text_featurizer, frozen_encoders)
        self.vector_encoders, self.poolings = nn.ModuleDict(), nn.ModuleDict()
        list_keys = [make_image_key(modality.name) for modality in spec.visual_modalities if modality.is_list]
        for modality in spec.feature_modalities:
            key = _make_vector_key(modality.name)
            self.vector_encoders[key] = VectorEncoder(modality.feature_count)
            feature_counts[key] = modality.feature_count
            list_keys += [key] * modality.is_feature_list
        for key in list_keys:
            self.poolings[key] = pooling = ListPooling(ensemble_size, feature_counts[key])
            feature_counts[key] = pooling.feature_count
        self.text_model = self.fact_mlp = self.fact_readout = None
        if spec.text_is_frozen:
            for name in spec.text_modalities:
                key, score_count = _make_text_key(name), text_featurizer.count_scores(name)
                self.text_adapters[key] = TextAdapter(ensemble_size, spec.text_feature_count + score_count)
                feature_counts[key] = _TEXT_FEATURE_COUNT
        elif spec.text_modalities:
            self.text_model, traits = text_featurizer.loader.prepare_module(text_featurizer.loader.load_model())
            self.pools_first_token = text_featurizer.loader.has_class_token(traits)
            if getattr(self.text_model, "pooler", None) is not None:
                self.text_model.pooler = None  # `encode_tokens` does not use it
            feature_counts["text_model"] = traits.feature_count
        if spec.config.model.direct_facts and spec.fact_encoder.feature_count:
            fact_layer = EnsembleLinear(ensemble_size, spec.fact_encoder.feature_count, _FACT_FEATURE_COUNT)
            self.fact_mlp = nn.Sequential(fact_layer, nn.GELU())
            feature_counts[FACTS] = _FACT_FEATURE_COUNT
            if any(modality.pretrained_concepts for modality in spec.modalities):
                self.fact_readout = EnsembleLinear(1, spec.fact_encoder.feature_count, len(spec.task.outputs), False)
                nn.init.zeros_(self.fact_readout.weight)
        self.projection, fan_in = nn.ModuleDict(), sum(feature_counts.values())
        for key, feature_count in feature_counts.items():
            self.projection[key] = EnsembleLinear(ensemble_size, feature_count, hidden_size, bias=False, fan_in=fan_in)
        self.output = EnsembleLinear(ensemble_size, hidden_size, len(spec.task.outputs))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and the weighted auxiliary loss.

        In training mode the logits are sub-networks × samples × outputs, so that each has its own loss.
        In evaluation mode they are the sub-networks' mean.
        """
        config = self.spec.config
        hidden = batch["facts"].new_zeros(config.model.ensemble_size, batch["facts"].shape[0], config.model.hidden_size)
        auxiliary_loss = hidden.new_zeros(())
        readout_logits = hidden.new_zeros(*hidden.shape[:2], len(self.spec.task.outputs))
        for name in (modality.name for modality in self.spec.visual_modalities):
            pixels = batch.get(f"{name}.pixels")
            inputs = batch.get(f"{name}.frozen_features") if pixels is None else pixels.flatten(0, -4)
            if inputs is not None:
                key, targets = make_image_key(name), batch.get(f"{name}.auxiliary_targets")
                encoder = self.image_encoders[key]
                features, image_losses = encoder(inputs, targets, *self.get_encoder_arguments(name, batch))
                if isinstance(encoder, ChartEncoder) and encoder.readout is not None:
                    features, logits = features.split([encoder.feature_count, readout_logits.shape[2]], 2)
                    readout_logits = _add_to_samples(readout_logits, logits, batch, name)
                hidden = self._add_projection(hidden, key, features, batch, name)
                if targets is not None:
                    auxiliary_loss = auxiliary_loss + (image_losses * batch[f"{name}.auxiliary_weights"]).sum()
        for name in (modality.name for modality in self.spec.feature_modalities):
            key, prefix = _make_vector_key(name), get_vector_prefix(name)
            if (vectors := batch.get(f"{prefix}.values")) is not None:
                features = self.vector_encoders[key](vectors.flatten(0, -2))
                hidden = self._add_projection(hidden, key, features, batch, prefix)
        for key, features in self._encode_facts_and_text(batch):
            hidden = hidden + self.projection[key](features)
        hidden = hidden.tanh() * batch["dropout_mask"] if "dropout_mask" in batch else hidden.tanh()
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.output(hidden) + readout_logits
            if self.fact_readout is not None:
                logits = logits + self.fact_readout(batch["facts"][None])
        return logits if self.training else logits.mean(0), config.training.auxiliary_loss_weight * auxiliary_loss

    def _add_projection(self, hidden: Tensor, key: str, features: Tensor, batch: Batch, prefix: str) -> Tensor:
        """Add to `hidden` the projection of one input's `features`, which are sub-networks (or 1) × items × features.

        A collated batch has only the items that exist, and their indices. ONNX inputs are padded, and have a mask.
        """
        if (noise := batch.get(f"{prefix}.noise")) is not None:
            features = features + noise
        if key in self.poolings:
            pooled = self.poolings[key](features, batch[f"{prefix}.present"], batch.get(f"{prefix}.slots"))
            return hidden + self.projection[key](pooled).float()
        return _add_to_samples(hidden, self.projection[key](features).float(), batch, prefix)

    def get_encoder_arguments(self, modality_name: str, batch: Batch) -> tuple[Tensor, ...]:
        """Return the arguments of the modality's encoder after the auxiliary targets: a single chart's context."""
        key = make_image_key(modality_name)
        if not isinstance(self.image_encoders[key], ChartEncoder) or key in self.poolings:
            return ()
        indices = batch.get(f"{modality_name}.indices")
        return (self.patient_context(batch["facts"] if indices is None else batch["facts"][indices]),)

    def _encode_facts_and_text(self, batch: Batch) -> Iterator[tuple[str, Tensor]]:
        """Yield each input's key in `projection`, and its features."""
        if self.fact_mlp is not None:
            yield FACTS, self.fact_mlp(batch["facts"][None])
        if self.text_model is not None:
            yield "text_model", self.encode_tokens(batch["input_ids"], batch["attention_mask"])[None]
        for name in self.spec.text_modalities if self.text_adapters else ():
            features, has_text = batch[f"{name}.text"], batch[f"{name}.{HAS_TEXT}"]
            yield _make_text_key(name), self.get_text_adapter(name)(features, has_text)

    def encode_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the fine-tuned text model's last hidden state at its class token, or else their mean over tokens."""
        assert self.text_model is not None
        if self.pools_first_token:
            return compute_hidden_states(self.text_model, input_ids, attention_mask)[:, 0]
        return encode_mean_pooled(self.text_model, input_ids, attention_mask)

    def get_frozen_encoders(self) -> dict[str, FrozenBackboneEncoder]:
        """Return the image encoders whose backbone is frozen, by modality name."""
        return {
            modality.name: encoder
            for modality, encoder in zip(self.spec.visual_modalities, self.image_encoders.values(), strict=True)
            if isinstance(encoder, FrozenBackboneEncoder)
        }

    def collate_pixels(self, samples: Sequence[Sample]) -> Batch:
        return FusionCollator(self.spec, self.text_featurizer, {})(samples)

    def get_chart_encoder(self, modality_name: str) -> ChartEncoder:
        return cast(ChartEncoder, self.image_encoders[make_image_key(modality_name)])

    def get_text_adapter(self, modality_name: str) -> TextAdapter:
        return cast(TextAdapter, self.text_adapters[_make_text_key(modality_name)])

    def get_vector_encoder(self, modality_name: str) -> VectorEncoder:
        return cast(VectorEncoder, self.vector_encoders[_make_vector_key(modality_name)])

    def get_fine_tuned_modules(self) -> list[nn.Module]:
        """The backbones, the pretrained chart encoders, and a trainable text model with its projection."""
        encoders = [encoder for encoder in self.image_encoders.values() if isinstance(encoder, ChartEncoder)]
        chart_modules = [module for item in encoders if item.readout for module in (item.transformer, item.readout)]
        text_modules = [] if self.text_model is None else [self.text_model, self.projection["text_model"]]
        return super().get_fine_tuned_modules() + chart_modules + text_modules


def _add_to_samples(sums: Tensor, values: Tensor, batch: Batch, prefix: str) -> Tensor:
    """Add `values` (sub-networks × items × channels) to the rows of `sums` of the samples that have the items."""
    if (indices := batch.get(f"{prefix}.indices")) is None:
        return sums + values * batch[f"{prefix}.present"]
    return sums.index_add(1, indices, values)


def _make_vector_key(modality_name: str) -> str:
    return f"{modality_name}-features"


def _make_text_key(modality_name: str) -> str:
    return f"{modality_name}-text"
