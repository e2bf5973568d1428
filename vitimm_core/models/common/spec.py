"""`ModelSpec`: the config and the fitted preprocessing, from which an estimator is built or loaded."""

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, InstanceOf

from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.data.rare_values import find_rare_rule_values, find_rare_values, iter_strings
from vitimm_core.data.reading import IngestOptions
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import MIN_CELL_SIZE
from vitimm_core.modalities.facts import FACTS, FactEncoder
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.registry import ModelDefinition, get_model_definition
from vitimm_core.tasks.base import Task


class ModelSpec(BaseModel, frozen=True):
    """The config, and everything that was fitted on the training split except the weights."""

    config: Annotated[TrainConfig, AfterValidator(TrainConfig.remove_local_paths)]
    task: Task
    modalities: list[FittedModality]
    fact_columns: list[str]
    excluded_variables: list[str]
    """Variables whose events reach no plugin, in training or at prediction, such as copies of the label."""
    input_schema: InputSchema
    ingest_options: IngestOptions
    """How the training data's files were read."""
    fact_encoder: FactEncoder
    text_modalities: list[str]
    """The modalities, and `FACTS`, that have a text for some training stay."""
    target_mean: list[float]
    target_std: list[float]
    """A model learns (target - target_mean) / target_std. They differ from 0 and 1 only for regression."""
    cutoff_range: tuple[float, float] = (48.0, 48.0)
    """The earliest and the latest cut-off of the cohort, in hours."""
    long_text_modalities: list[str] = []
    """Those of `text_modalities` whose texts a frozen encoder reads sentence by sentence."""
    text_feature_count: int = 0
    """The frozen text encoder's output size, if a network reads it; else 0."""
    architectures: dict[str, dict[str, Any] | str] = {}
    """The `config.json` of each encoder from a repository or a directory. Format 1 has only the architecture's name."""
    rare_values: list[str] | None = None
    """The normalized strings of this spec that few patients' records hold. None in a run of format 1."""
    encoder_plugins: dict[str, InstanceOf[Modality]] = Field(default={}, exclude=True, repr=False)
    """The plugins that have a `build_encoder` hook, by name. They are not stored: `attach_plugins` sets them."""

    def attach_plugins(self, plugins: Iterable[Modality]) -> "ModelSpec":
        """Return a copy whose `encoder_plugins` are those of `plugins` that built the encoders in training."""
        names = {modality.name for modality in self.modalities if modality.has_encoder_hook}
        encoder_plugins = {plugin.name: plugin for plugin in plugins if plugin.name in names}
        for name, plugin in encoder_plugins.items():
            if "build_encoder" not in plugin.hooks:
                raise UserError(
                    f"The run's encoder of '{name}' came from the plugin's build_encoder hook, which the plugin no "
                    "longer has. Use the version of the plugin that the run was trained with."
                )
        return self.model_copy(update={"encoder_plugins": encoder_plugins})

    def mark_rare_values(self, cohort: Cohort, patient_groups: np.ndarray, cutoff: Cutoff) -> "ModelSpec":
        """Return a copy with the `rare_values` of `cohort`. `patient_groups` has an item for each sample."""
        schema, layouts = self.input_schema, [modality.layout for modality in self.modalities if modality.layout]
        strings = [
            *iter_strings([modality.stats for modality in self.modalities]),
            *(item.name for layout in layouts for items in (layout.panels, layout.series) for item in items),
            *(level for field in schema.study_fields.values() for level in field.levels),
            *iter_strings([schema.variables, schema.variable_concepts, self.ingest_options.concepts.model_dump()]),
            *(key.partition("/")[2] for key in self.ingest_options.timed_variables),
            *(key.partition(".")[2] for key in self.ingest_options.headers),
        ]
        values = find_rare_values(strings, cohort.dataset, cohort.rows, patient_groups, cutoff, MIN_CELL_SIZE)
        values += find_rare_rule_values(self.config.data.cohort_rules, cohort.dataset, MIN_CELL_SIZE)
        return self.model_copy(update={"rare_values": values})

    @property
    def definition(self) -> ModelDefinition:
        return get_model_definition(self.config.model.name)

    @property
    def visual_modalities(self) -> list[FittedModality]:
        """The modalities that render an image or a chart."""
        return [modality for modality in self.modalities if modality.vision_config]

    @property
    def feature_modalities(self) -> list[FittedModality]:
        """The modalities that have vectors from `encode_features`."""
        return [modality for modality in self.modalities if modality.feature_count]

    @property
    def pixel_modalities(self) -> list[FittedModality]:
        """Those of `visual_modalities` whose pixels the model reads."""
        return [
            modality for modality in self.visual_modalities if self.definition.renders_charts or not modality.layout
        ]

    @property
    def needs_torch(self) -> bool:
        """Whether the model is a network, or has an encoder of images or of text."""
        return bool(self.definition.is_network or self.pixel_modalities or set(self.text_modalities) - {FACTS})

    @property
    def is_small_network(self) -> bool:
        """Whether it is a network with no backbone and no text model. Its operations are too small to share threads."""
        has_large_encoder = self.text_modalities or any(modality.has_backbone for modality in self.modalities)
        return self.definition.is_network and self.definition.renders_charts and not has_large_encoder

    @property
    def text_config(self) -> TextEncoderConfig:
        return self.definition.resolve_text_config(self.config)

    @property
    def has_fact_sentence(self) -> bool:
        """Whether the samples need the generated sentence of facts."""
        return FACTS in self.definition.select_text_modalities(set(self.text_modalities))

    @property
    def text_is_frozen(self) -> bool:
        return self.text_config.frozen

    def format_summary(self) -> str:
        """Return one or two sentences on the model, for the console and the report."""
        definition, modality_names = self.definition, ", ".join(self.config.data.modality_names)
        summary = f"{definition.description}, on {modality_names} ({self.config.model.preset} preset)."
        if counts := [
            f"{len(item.pretrained_concepts)} variables of {item.name}"
            for item in self.modalities
            if item.pretrained_concepts
        ]:
            weights = f"pretraining on other ICUs ({self.config.model.pretraining or 'icu-charts'})"
            if self.config.model.has_own_pretraining:
                weights = "the user's own pretraining"
            summary += f" Its chart encoder started from {weights} for {', '.join(counts)}."
        return f"{summary} {definition.describe_variant(self.config)}".rstrip()

    def transform_targets(self, targets: np.ndarray) -> np.ndarray:
        """Standardize `targets` (samples × outputs), as float32."""
        return ((targets - self.target_mean) / self.target_std).astype(np.float32)

    def inverse_transform_targets(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a model's `outputs` (samples × outputs) back to the label's units."""
        return outputs * np.array(self.target_std) + self.target_mean
