"""Counting the text that a model does not read."""

from collections import Counter
from functools import cache
from pathlib import Path

from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.inputs import CohortInputs
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_limits import describe_max_length, list_encoded_texts
from vitimm_core.storage.schemas.run import TEXT_DIRECTORY
from vitimm_core.storage.shared_files import locate_model_path


def count_unencoded_facts(spec: ModelSpec, inputs: CohortInputs) -> dict[str, int]:
    """Return, by reason, the number of stays whose categorical fact has no one-hot feature and is in no sentence."""
    if spec.has_fact_sentence or not spec.definition.reads_facts:
        return {}
    encoder, stay_counts = spec.fact_encoder, Counter[str]()
    stay_facts = inputs.samples.select_samples(inputs.cohort.is_last_sample).get_facts()
    for (name, value), count in Counter(item for facts in stay_facts for item in facts.items()).items():
        if isinstance(value, str) and value.casefold() not in encoder.get_levels(name):
            stay_counts[name] += count
    advice = "text.facts=true" if spec.definition.is_network else "--model vitimm with text.facts=true"
    return {
        f"values of the fact '{name}' that are free text or too rare for a feature ({advice} reads them)": count
        for name, count in sorted(stay_counts.items())
    }


def count_truncated_text(spec: ModelSpec, samples: SampleDataset, run_directory: Path | None = None) -> dict[str, int]:
    """Return, by reason, the number of stays whose text is truncated and the number of tokens that they lose."""
    config = spec.text_config
    if not spec.text_modalities or (config.frozen and not config.legacy):
        return {}
    from vitimm_core.models.common.text import TextEncoderLoader  # imports torch

    loader = TextEncoderLoader(config, run_directory and locate_model_path(run_directory, TEXT_DIRECTORY))
    unread_names = {*samples.modality_names, FACTS} - set(spec.text_modalities) if config.frozen else set()

    @cache
    def count_lost_tokens(text: str) -> int:
        return max(len(loader.encode_texts([text], truncate=False)["input_ids"][0]) - loader.max_length, 0)

    lost_counts = []
    for texts in samples.get_texts():
        sample = Sample({}, {}, texts).mask_modalities({*samples.masked_names, *unread_names})
        encoded_texts = list_encoded_texts(sample, config.frozen).values()
        if lost_count := sum(map(count_lost_tokens, encoded_texts)):
            lost_counts.append(lost_count)
    if not lost_counts:
        return {}
    return {
        f"stays whose text was truncated to {describe_max_length(config, loader.max_length)}": len(lost_counts),
        "tokens lost from the end of those texts": sum(lost_counts),
    }
