"""Encoders and cohorts for tests that train many runs. They need no download, and train quickly."""

import string
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from synthetic_data import make_cohort


def make_tiny_text_encoder(directory):
    """Save a one-layer BERT config with a character-level tokenizer, and return the settings for `text=`."""
    from transformers import BertConfig, BertTokenizer

    letters = string.ascii_lowercase + string.digits + ".,:"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertConfig(vocab_size=len(tokens), **sizes).save_pretrained(directory)
    return {"encoder": str(directory), "pretrained": False, "tokens": 48, "facts": True}


def make_cohort_with_radiographs(directory, facts=False):
    """A third of the stays have no radiograph, and three have no events. A bright square marks those who died."""
    frames = make_cohort(100, facts=facts)
    rng, studies = np.random.default_rng(0), []
    for stay in frames["stays"][frames["stays"].index % 3 > 0].itertuples():
        pixels = rng.integers(0, 100, (32, 32), np.uint8)
        pixels[8:24, 8:24] += np.uint8(150 * stay.died)
        Image.fromarray(pixels).save(path := directory / f"{stay.stay_id}.png")
        studies.append({"stay_id": stay.stay_id, "kind": "cxr", "path": str(path), "time": 1})
    events = frames["events"][~frames["events"]["stay_id"].isin(["3", "4", "5"])]
    return frames | {"events": events, "studies": pd.DataFrame(studies)}


@pytest.fixture(scope="module", autouse=True)
def no_report():
    """Importing this fixture into a test module disables reports there, which take longer than the training."""
    with pytest.MonkeyPatch.context() as patch:
        # Modules that bind the name on import are patched first, or they would keep the stub afterwards.
        for module_name in ("api.evaluate", "api.ensemble", "report"):
            patch.setattr(import_module(f"vitimm_core.{module_name}"), "write_report", lambda *_: None)
        yield
