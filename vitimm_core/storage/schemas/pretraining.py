"""The schema of `pretraining.json`."""

from vitimm_core.storage.schemas.base import StoredSchema
from vitimm_core.storage.schemas.run import RUN_FORMAT, StoredLayout


class StoredCorpusPart(StoredSchema):
    source: str
    stay_count: int


class StoredPretraining(StoredSchema):
    format: int = RUN_FORMAT
    modality: str
    architecture: dict[str, int]
    """The `VisionConfig` values that the weights have."""
    layout: StoredLayout
    """It has a panel for each series, in the order of the weights."""
    outcomes: list[str]
    datasets: list[StoredCorpusPart]
    """With those of the weights that it continued from."""
    step_count: int
    notices: list[str]
    validation: dict[str, float]
