"""The frozen parts of a `TrainConfig`. A field's alias is its user-facing key, which docs/settings.md explains.

The defaults are those of the `small` preset.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from vitimm_core.config.presets import read_model_presets

MODALITY_NAME_PATTERN = r"^[A-Za-z][A-Za-z0-9_-]*$"
"""Checked wherever a run stores a modality's name, so that a run cannot name a file to import as NAME=FILE.py."""

DEFAULT_WINDOW_HOURS = 48.0

_OUTCOME_FILE = re.compile(r"(?:([^<>=!/\\]+?) *= *)?([^=].*\.py)", re.IGNORECASE)

_WRAP_IN_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NameList = Annotated[list[str], _WRAP_IN_LIST]
ModalityNameList = Annotated[list[Annotated[str, Field(pattern=MODALITY_NAME_PATTERN)]], _WRAP_IN_LIST]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]


def split_outcome_file(outcome: str) -> tuple[str, str] | None:
    """Return the name and the path in an outcome NAME=FILE.py or FILE.py, and None for any other outcome."""
    if not (match := _OUTCOME_FILE.fullmatch(outcome.strip())):
        return None
    return match[1] or re.split(r"[/\\]", match[2])[-1][:-3], match[2]


class FrozenConfig(BaseModel):
    """The base class of configs: immutable, strict about unknown keys, and serialized with user-facing keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )


class DataConfig(FrozenConfig):
    """Which inputs the model reads, and up to what time."""

    modalities: NameList = Field([], alias="modality")
    """Each is NAME or NAME=MODULE_OR_FILE."""
    modality_options: dict[str, dict[str, Any]] = Field({}, alias="options")
    """For each modality, the user's values for its `Options` and its `VisionConfig`."""
    required_modalities: ModalityNameList = Field([], alias="require")
    facts: NameList = Field([], alias="fact")
    cohort_rules: NameList = Field([], alias="where")
    hours: float = Field(48.0, ge=0, le=1e6)
    """The first cut-off, in hours since the start of a stay."""
    every: float | None = Field(None, gt=0, le=1e6)
    """The hours between two cut-offs of a stay."""
    lookback: float | None = Field(None, gt=0, le=1e6)
    """How many hours before its cut-off a sample sees."""
    label_times: bool = False
    """Whether the cut-offs are the times in the table of labels."""
    legacy_timelines: bool = False
    """Whether MIMIC-IV and MEDS show only the events that format 1 read: fewer tables, and none before hour 0."""
    legacy_plugins: bool = False
    """Whether the plugins' options and the chart encoder default to those of format 1."""
    known: Literal["storetime", "charttime"] = "storetime"
    """Whether a result is visible from when it was recorded, or from when it was measured."""
    report_delay: NonNegativeFloat = 4.0
    """The hours from a study to its report, where the report has no time of its own."""
    allow_leak: Literal["discharge-diagnoses"] | None = None
    use_concepts: bool = True
    """Whether variables are mapped, converted and masked. If False they are read as format 1 did."""
    same_unit: NameList = []
    """Variables whose units are all spellings of one unit."""
    separate_units: NameList = []
    """Variables that come in several units; each further unit is read as a variable of its own."""

    @property
    def modality_names(self) -> list[str]:
        return [plugin_spec.partition("=")[0] for plugin_spec in self.modalities]

    @property
    def has_several_cutoffs(self) -> bool:
        return self.label_times or self.every is not None

    @property
    def is_sliding(self) -> bool:
        """Whether the time axis ends at each sample's cut-off. Otherwise it runs from hour 0 to `hours`."""
        return self.has_several_cutoffs or self.lookback is not None or self.hours == 0

    @property
    def window(self) -> float:
        """The length of the time axis, in hours."""
        return (self.lookback or DEFAULT_WINDOW_HOURS) if self.is_sliding else self.hours

    @property
    def leaked_kinds(self) -> tuple[str, ...]:
        """The kinds of event that `allow_leak` exempts from the cut-off."""
        return ("diagnosis",) if self.allow_leak else ()


class TaskConfig(FrozenConfig):
    """What the model predicts."""

    name: str | None = Field(None, alias="task")
    labels: NameList = Field([], alias="label")
    label_kind: Literal["binary", "multilabel", "multiclass", "regression"] | None = None
    outcome: str | None = None
    """A built-in outcome's name, a rule, or NAME=FILE.py."""
    within: float | None = Field(None, gt=0, le=1e6)
    """The prediction horizon of `outcome`, in hours."""
    subgroups: NameList = Field([], alias="subgroup")


BASE_WEIGHTS = "icu-charts-base"
"""The name of the shipped weights that the default ones continue. They were pretrained on fewer stays."""


class TextEncoderConfig(FrozenConfig):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    pretrained: bool = True
    frozen: bool = True
    tokens: int = Field(default=256, ge=8)
    facts: bool = False
    """Whether the network also reads the facts as a generated sentence. `direct_facts=false` implies it."""
    legacy: bool = False
    """Read text as format 1 did: truncate it even if frozen, and run every architecture as if it were BERT."""


class ModelConfig(FrozenConfig):
    """The estimator and its architecture."""

    name: str = Field("vitimm", alias="model")
    preset: Literal["small", "base", "paper"] = "small"
    chart: dict[str, Any] = {}
    """The user's `VisionConfig` values for all charts."""
    image: dict[str, Any] = {}
    """The user's `VisionConfig` values for all other images."""
    direct_facts: bool = True
    text: TextEncoderConfig = Field(TextEncoderConfig(), validate_default=True)
    pretraining: str | None = None
    """What charts start from in place of the default weights: a directory from `pretrain`, or `BASE_WEIGHTS`."""
    ensemble_size: int = Field(8, ge=1, le=64, alias="members")
    hidden_size: int = Field(256, ge=1, le=16384, alias="hidden")
    dropout: float = Field(0.1, ge=0, lt=1)
    drop_path: float = Field(0.0, ge=0, lt=1)

    @property
    def has_own_pretraining(self) -> bool:
        return self.pretraining not in (None, "", BASE_WEIGHTS)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in read_model_presets():
            raise ValueError(f"the models are {', '.join(read_model_presets())}")
        return name

    @field_validator("text")
    @classmethod
    def _resolve_text_facts(cls, text: TextEncoderConfig, info: ValidationInfo) -> TextEncoderConfig:
        return text if info.data.get("direct_facts", True) else text.model_copy(update={"facts": True})


class TrainingConfig(FrozenConfig):
    """The splits, the optimizer, the schedule and the regularization."""

    seed: NonNegativeInt = 0
    seed_count: int = Field(1, ge=1, le=100, alias="seeds")
    """The number of repeats, whose seeds are consecutive from `seed`."""
    fold_count: int | None = Field(None, ge=2, le=100, alias="folds")
    split_column: str | None = Field(None, min_length=1, alias="split_by")
    epochs: PositiveInt = 12
    min_steps: NonNegativeInt = 300
    max_train_sample_count: int = Field(100_000, ge=100, alias="train_samples")
    """With several cut-offs, the size of the subsample that is fitted on."""
    batch_size: PositiveInt = 48
    learning_rate: float = Field(3e-3, gt=0)
    encoder_learning_rate_factor: NonNegativeFloat = Field(0.1, alias="fine_tune")
    beta2: UnitInterval = 0.999
    weight_decay: NonNegativeFloat = 0.05
    schedule: Literal["cosine", "paper", "plateau"] = "cosine"
    warmup_fraction: UnitInterval = Field(0.06, alias="warm_up")
    max_gradient_norm: NonNegativeFloat = Field(1.0, alias="clip")
    ema_fraction: UnitInterval = Field(0.2, alias="average")
    balance_classes: bool = False
    augmentation_strength: NonNegativeFloat = Field(1.0, alias="augment")
    modality_dropout: UnitInterval = 0.15
    auxiliary_loss_weight: NonNegativeFloat = Field(10.0, alias="reading_weight")
    distillation_weight: UnitInterval = Field(0.6, alias="teacher")
    selection_metric: Literal["loss", "auroc"] = Field("loss", alias="select")


class DeviceConfig(FrozenConfig):
    """Where and how training runs. These settings may change between a stop and a resume."""

    name: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", alias="device")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool | None = None
    micro_batch_size: PositiveInt | None = Field(None, alias="micro_batch")
    checkpointing: bool | None = None
    worker_count: NonNegativeInt | None = Field(None, alias="workers")

    @property
    def prediction_worker_count(self) -> int | None:
        """0 if `workers` is 0, else None (automatic): a positive count suited the training machine alone."""
        return 0 if self.worker_count == 0 else None
