"""`PretrainingManifest`, the runtime form of `pretraining.json`."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vitimm_core.errors import BadFile, check_format_version
from vitimm_core.rendering.layout import Layout
from vitimm_core.storage.files import hash_file_metadata, read_json, write_json
from vitimm_core.storage.pretraining import PRETRAINING_FILE
from vitimm_core.storage.schemas.pretraining import StoredPretraining
from vitimm_core.storage.schemas.run import RUN_FORMAT

ARCHITECTURE_SETTINGS = {"width", "depth", "copies"}


class PretrainingManifest(BaseModel):
    """It is saved after the weights, so a directory that has it is complete."""

    modality: str
    architecture: dict[str, int]
    layout: Layout
    outcomes: list[str]
    datasets: list[dict[str, Any]]
    step_count: int
    notices: list[str]
    validation: dict[str, float]
    """Metrics on the validation stays. They are only reported, and select nothing."""

    def save(self, directory: Path) -> None:
        write_json(directory / PRETRAINING_FILE, StoredPretraining.from_runtime(self).model_dump())

    @staticmethod
    def load(directory: Path) -> "PretrainingManifest":
        """The file is parsed again only if it has changed, so callers share the result and must not modify it."""
        return _parse_manifest(directory, hash_file_metadata([directory / PRETRAINING_FILE]))


@lru_cache(maxsize=4)
def _parse_manifest(directory: Path, _metadata_hash: str) -> PretrainingManifest:
    stored = read_json(path := directory / PRETRAINING_FILE)
    try:
        check_format_version(stored["format"], RUN_FORMAT, f"The pretraining directory {directory}")
        return PretrainingManifest.model_validate(StoredPretraining.model_validate(stored).dump_for_runtime())
    except (ValueError, KeyError, TypeError) as error:
        raise BadFile(path, "it is not a valid manifest. Restore it, or pretrain again.") from error
