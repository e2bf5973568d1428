"""The files of a run directory, and the schemas of `run.json`, `evidence.json` and `started.json`.

The runtime class that each schema is named after documents the fields.
"""

from importlib.metadata import version
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from vitimm_core.concepts.vocabulary import VOCABULARY_VERSION
from vitimm_core.storage.schemas.base import StoredIngestOptions, StoredSchema, StoredUtility

RUN_FORMAT = 2

RUN_MANIFEST_FILE = "run.json"
RESUME_FILE = "started.json"
METRICS_FILE = "metrics.json"
EVALUATION_FILE = "evidence.json"
EVALUATION_TABLE_FILE = "evidence.parquet"
SEEN_STAYS_FILE = "seen.parquet"
TEST_STAYS_FILE = "tested.parquet"
SHARED_FILE = "shared.json"
TEXT_DIRECTORY = "text"
"""The subdirectory of a run that holds its text encoder."""
MEMBERS_DIRECTORY = "members"

StoredSettings = Annotated[
    dict[str, Any], BeforeValidator(lambda value: value.model_dump() if isinstance(value, BaseModel) else value)
]
"""A config under the keys of docs/settings.md. A missing key takes its default, so a new setting needs no migration."""


class StoredTask(StoredSchema):
    kind: str
    columns: list[str]
    classes: list[str]
    encodings: list[dict[str, float]] = Field(alias="truths")


class StoredCalibration(StoredSchema):
    kind: str
    slope: list[float]
    intercept: list[float]
    thresholds: list[float]
    quantiles: list[list[float | None]]


class StoredPanelLayout(StoredSchema):
    name: str
    guides: list[float]
    x_limits: tuple[float, float]
    x_unit: str
    has_time_axis: bool = Field(alias="timed")


class StoredSeriesLayout(StoredSchema):
    name: str
    panel: int
    slot: int
    kind: str
    unit: str
    colour: tuple[float, float, float]
    marker: str
    values: list[float]
    heights: list[float]
    median: float
    mean: float
    std: float = Field(alias="sd")
    levels: list[float]
    source: int | None
    measure: str
    band_statistics: list[tuple[float, float, float]]
    concept: str


class StoredLayout(StoredSchema):
    panels: list[StoredPanelLayout]
    series: list[StoredSeriesLayout]
    column_count: int = Field(alias="columns")


class StoredFittedModality(StoredSchema):
    name: str
    origin: str
    is_loose: bool = Field(alias="loose")
    fingerprint: str
    options: dict[str, Any]
    stats: Any
    size: int
    vision_config: StoredSettings | None = Field(alias="picture")
    layout: StoredLayout | None
    has_describe_hook: bool = Field(alias="describes")
    has_encoder_hook: bool
    is_list: bool
    feature_count: int
    is_feature_list: bool
    has_sliding_window: bool
    carries_earlier_points: bool
    pretrained_concepts: list[str]
    masked_series_indices: list[int] = Field(alias="withheld_series")


class StoredFactSchema(StoredSchema):
    type: str
    levels: list[str]
    concept: str


class StoredValueRange(StoredSchema):
    minimum: float
    maximum: float
    stay_percentiles: list[float]


class StoredInputStatistics(StoredSchema):
    unit: str
    coverage: float | None
    range: StoredValueRange | None


class StoredInputSchema(StoredSchema):
    facts: dict[str, StoredFactSchema]
    variables: list[str] | None
    units: dict[str, list[str]]
    withheld_variables: list[str]
    same_unit: list[str]
    separate_units: list[str]
    renames: dict[str, str]
    use_concepts: bool
    source: str
    optional_facts: list[str]
    variable_concepts: dict[str, list[str]]
    stay_count: int
    modality_coverage: dict[str, float]
    series_statistics: dict[str, list[StoredInputStatistics]]
    fact_statistics: dict[str, StoredInputStatistics]
    study_fields: dict[str, StoredFactSchema]
    study_field_statistics: dict[str, StoredInputStatistics]


class StoredFactEncoder(StoredSchema):
    numbers: dict[str, tuple[float, float]]
    levels: list[tuple[str, str]]


class StoredModelSpec(StoredSchema):
    config: StoredSettings = Field(alias="settings")
    task: StoredTask
    modalities: list[StoredFittedModality] = Field(alias="views")
    fact_columns: list[str]
    excluded_variables: list[str]
    input_schema: StoredInputSchema
    ingest_options: StoredIngestOptions = Field(alias="reading")
    fact_encoder: StoredFactEncoder = Field(alias="facts")
    text_modalities: list[str] = Field(alias="told")
    target_mean: list[float] = Field(alias="centre")
    target_std: list[float] = Field(alias="spread")
    cutoff_range: tuple[float, float]
    long_text_modalities: list[str]
    text_feature_count: int = Field(alias="text_width")
    architectures: dict[str, dict[str, Any] | str]
    rare_values: list[str] | None


class StoredRunManifest(StoredSchema):
    """`run.json`. The three versions describe the file, so they have defaults and no runtime attribute."""

    format: int = RUN_FORMAT
    release: str = version("vitimm-core")
    vocabulary_version: int = VOCABULARY_VERSION
    notices: list[str]
    calibration: StoredCalibration
    spec: StoredModelSpec | None
    weights: list[float]
    member_folds: list[int | None]


class StoredEvaluationResult(StoredSchema):
    """`evidence.json`. The fields with a row for each stay are in `evidence.parquet`."""

    name: str
    model_description: str = Field(alias="model")
    source: str
    cohort_flow: list[tuple[str, int]] = Field(alias="flow")
    sample_flow: list[tuple[str, int, int]]
    dropped: dict[str, int | float]
    outcome_definition: list[str]
    cutoff_rule: list[str]
    cutoff_counts: dict[str, int] = Field(alias="withheld")
    latest_hours: dict[str, float | None]
    notices: list[str]
    settings: dict[str, Any]
    versions: dict[str, str]
    history: list[dict[str, Any]]
    min_cell_size: int = Field(alias="smallest_cell")
    has_patient_ids: bool
    checks: list[tuple[str, str, int | str]]
    warnings: list[str]
    columns: list[dict[str, str]]
    utility: StoredUtility | None
    task: StoredTask
    calibration: StoredCalibration


class StoredResumeState(StoredSchema):
    """`started.json`: what must be unchanged for `--resume`. A key that it lacks needs no migration."""

    format: int = 1
    """The run format in which training started. Format 1 does not store this key."""
    settings: dict[str, Any]
    """With dotted keys, and without the device's settings."""
    data_hashes: dict[str, str] = Field(alias="data")
    """Under `stays`, `splits`, `labels`, `facts` and, for each modality, `pictures or texts of NAME`."""
