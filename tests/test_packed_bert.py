"""A frozen BERT runs on packed tokens, and a run's copy of it is read without transformers."""

import numpy as np
import pytest
import torch
from tiny_models import make_tiny_text_encoder

from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.models.common import hub
from vitimm_core.models.common.frozen_text import FrozenTextEncoder
from vitimm_core.models.common.text import TextEncoderLoader
from vitimm_core.models.common.text_architectures import encode_mean_pooled

TEXTS = ["", "No effusion.", "NO EFFUSION,", "Café 心 [SEP] 12.5", "a", "b", "Lungs are clear. " * 2, "long text " * 20]


@pytest.mark.parametrize("legacy", [False, True])
def test_the_features_equal_those_of_transformers_whatever_the_other_texts(tmp_path, monkeypatch, legacy):
    config = TextEncoderConfig(**make_tiny_text_encoder(tmp_path / "source"), legacy=legacy)
    encoder = FrozenTextEncoder(loader := TextEncoderLoader(config), "cpu")
    for parameter in encoder.model.parameters():  # the initial biases are 0, and the attention is almost uniform
        parameter.normal_(generator=torch.Generator().manual_seed(parameter.numel()))
    features, texts = encoder.encode(TEXTS), TEXTS if legacy else TEXTS[:-1]  # the last exceeds one window
    expected = encode_mean_pooled(encoder.model, *map(torch.from_numpy, loader.tokenize(texts).values()))
    np.testing.assert_allclose(features[: len(texts)], expected, atol=1e-5)

    encoder.save(tmp_path / "text")
    monkeypatch.delattr(hub, "import_transformers")
    stored_encoder = FrozenTextEncoder(TextEncoderLoader(config, tmp_path / "text"), "cpu")
    np.testing.assert_allclose(np.vstack([stored_encoder.encode([text]) for text in TEXTS]), features, atol=1e-5)
