"""The stored schema of `dataset.json`. `DatasetManifest` and the classes of `data.reading` explain the fields."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from vitimm_core.storage.schemas.base import StoredIngestOptions, StoredSchema, StoredUtility

DATASET_FORMAT = 2


class StoredColumnRole(StoredSchema):
    table: str
    header: str
    role: str
    note: str
    alias: str
    date_order: str


class StoredQuestion(StoredSchema):
    message: str = Field(alias="cause")
    answers: list[str]
    topic: Literal["column", "statistics", "patient", "training"]
    header: str


class StoredVariableMapping(StoredSchema):
    variable: str
    unit: str
    concept: str
    concept_unit: str
    basis: str
    candidate: str
    factor: float
    is_drug: bool
    count: int
    masked_count: int
    median: float | None


class StoredDataset(StoredSchema):
    format: int
    id: str
    source: str
    synthetic: bool
    timed: bool
    horizon: float | None
    hours: float | None
    block_starts: list[NonNegativeInt]
    default_settings: dict[str, float | str | list[str]]
    block_size: PositiveInt | None
    event_count: int = Field(alias="events")
    roots: dict[str, str]
    rules: list[str]
    required_views: dict[str, list[str]]
    tasks: dict[str, list[str]]
    dropped: dict[str, int]
    has_patient_ids: bool | None
    has_end_times: bool | None
    has_result_times: bool | None
    stays_reach_cutoff: bool
    has_fixed_cutoff: bool
    has_subject_timelines: bool
    lookback_only_roots: list[str]
    added_codes: list[str] | None
    has_default_task: bool
    header_suffixes: list[str]
    label_event_kinds: dict[str, str]
    utilities: dict[str, StoredUtility]
    withheld_variables: dict[str, str]
    untimed_variables: list[str]
    columns: list[StoredColumnRole]
    questions: list[StoredQuestion]
    mappings: list[StoredVariableMapping]
    mapping_hash: str
    ingest_options: StoredIngestOptions = Field(alias="reading")
