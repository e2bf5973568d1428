"""`text.facts`: whether the network reads the facts as a generated sentence."""

import pytest
from synthetic_data import FAST_SETTINGS, make_cohort
from training_helpers import make_experiment

from vitimm_core.api.arguments import CommandArguments


def build_experiment(**settings):
    frames = make_cohort(40, facts=True)
    frames["stays"]["complaint"] = ["fever"] * 30 + [f"pain in region {number}" for number in range(10)]
    flags = {"modality": "clinical", "label": "died", "fact": ["age", "complaint"], **FAST_SETTINGS, **settings}
    return make_experiment(CommandArguments.parse(data=frames, **flags))


def test_by_default_no_sentence_is_built_and_the_unread_values_are_counted():
    experiment = build_experiment()
    assert experiment.spec.text_modalities == [] and experiment.inputs.samples[0].texts == {}
    ((reason, count),) = experiment.inputs.dropped_counts.items()
    assert "'complaint'" in reason and "text.facts=true" in reason and count == 10


@pytest.mark.parametrize("settings", [{"text": {"facts": True}}, {"direct_facts": False}])
def test_the_sentence_is_read_on_request_and_without_direct_facts(settings):
    experiment = build_experiment(**settings)
    assert experiment.spec.text_modalities == ["facts"] and experiment.inputs.dropped_counts == {}
    assert "complaint fever" in experiment.inputs.samples[0].text
