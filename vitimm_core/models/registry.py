"""Looking up a model by its `--model` name. Neither this module nor a model's `__init__.py` imports torch."""

from __future__ import annotations

from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vitimm_core.config.presets import read_model_presets
from vitimm_core.modalities.facts import FACTS

if TYPE_CHECKING:
    from vitimm_core.config.parts import TextEncoderConfig
    from vitimm_core.config.train import TrainConfig
    from vitimm_core.models.common.estimator import Estimator

TRAINING_LOOP_SETTINGS = frozenset({
    "epochs", "min_steps", "batch_size", "learning_rate", "fine_tune", "beta2", "weight_decay", "schedule",
    "warm_up", "clip", "average", "balance_classes", "augment", "modality_dropout", "drop_path", "select",
    "compile", "micro_batch", "checkpointing",
})  # fmt: skip


class ModelDefinition:
    """A model's inputs, settings and capabilities. Each subpackage of `models` has one, named `DEFINITION`."""

    description: str
    """A noun phrase, for the console and the report."""
    estimator_name: str
    """The `Estimator` subclass, as MODULE:CLASS."""
    settings: frozenset[str] = frozenset()
    """The model-specific setting keys that it uses. A key that every model uses is not listed."""
    chart_settings: frozenset[str] = frozenset()
    """The `chart.` keys that this model uses, if it does not render charts."""
    renders_charts = False
    """Whether it reads a chart's pixels. Otherwise it reads the chart's points."""
    is_network = True
    """Whether it is trained by gradient descent, and so can fine-tune an encoder or be the source of `--init`."""
    reads_facts = True
    has_attention = False
    """Whether the estimator implements `compute_image_attention` and `compute_text_attention`."""
    has_out_of_fold_predictions = False
    """Whether the estimator implements `predict_out_of_fold`."""

    def import_estimator_class(self) -> type[Estimator]:
        """Return the estimator's class. For a network, this imports torch."""
        return resolve_name(self.estimator_name)

    def resolve_text_config(self, config: TrainConfig) -> TextEncoderConfig:
        """Only a network can fine-tune the text encoder, whatever `text.frozen` is."""
        return config.model.text if self.is_network else config.model.text.model_copy(update={"frozen": True})

    def select_text_modalities(self, names: set[str]) -> set[str]:
        """Return those of `names` (modalities that have a text, and `FACTS`) whose text the model encodes."""
        return names

    def reads_fact_sentence(self, config: TrainConfig) -> bool:
        """Return whether the model, under `config`, encodes the generated sentence of facts."""
        return config.model.text.facts and FACTS in self.select_text_modalities({FACTS})

    def describe_variant(self, config: TrainConfig) -> str:
        """Return a sentence on how `config` changes the model, or ""."""
        return ""


class HourlyModelDefinition(ModelDefinition):
    """What MeTra and MedFuse share: they read hourly values and one image, but no facts and no text."""

    settings = TRAINING_LOOP_SETTINGS
    reads_facts = False

    def select_text_modalities(self, names: set[str]) -> set[str]:
        return set()

    def describe_variant(self, config: TrainConfig) -> str:
        is_small = config.model.preset == "small"
        return "It is shrunk from its published size and schedule, to suit a laptop." if is_small else ""


def get_model_definition(name: str) -> ModelDefinition:
    """Return the definition of `--model name`."""
    return import_module(f"vitimm_core.models.{read_model_presets()[name].package}").DEFINITION
