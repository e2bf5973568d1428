"""`RunManifest`, the runtime form of `run.json`."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from vitimm_core.errors import BadFile, UserError
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.storage.files import is_file, read_json, write_json
from vitimm_core.storage.migrations.run import migrate_run_manifest
from vitimm_core.storage.pretraining import is_pretraining_directory
from vitimm_core.storage.schemas.run import RESUME_FILE, RUN_MANIFEST_FILE, StoredRunManifest
from vitimm_core.tasks.calibration import Calibration


class RunManifest(BaseModel):
    """It is saved after a run's other files, so a directory that has it is complete."""

    notices: list[str]
    calibration: Calibration
    spec: ModelSpec | None = None
    """None for an ensemble."""
    weights: list[float] = []
    """The weight of each ensemble member; empty for a single run."""
    member_folds: list[int | None] = []
    """For a run of `--folds` or `--seeds`, each member's test fold, or None without folds. Otherwise empty."""

    def save(self, directory: Path) -> None:
        write_json(directory / RUN_MANIFEST_FILE, StoredRunManifest.from_runtime(self).model_dump())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the manifest in `directory`, of any supported format. Raise `UserError` if it is missing or invalid."""
        path = directory / RUN_MANIFEST_FILE
        if is_pretraining_directory(directory):
            raise UserError(f"{directory} holds pretrained weights, and is not a run. Pass it to vitimm train --init.")
        if not is_file(path):
            raise UserError(
                f"The run {directory} has not finished: it has no {path.name}. Repeat its command with --resume."
                if (directory / RESUME_FILE).exists()
                else f"{directory} is not a run: it has no {path.name}. Pass the directory that train wrote."
            )
        try:
            stored = StoredRunManifest.model_validate(migrate_run_manifest(read_json(path), directory))
            manifest = cls.model_validate(stored.dump_for_runtime())
        except (ValueError, KeyError, TypeError) as error:
            raise BadFile(path, "it is not a valid run manifest. Restore it, or train again.") from error
        if bool(manifest.spec) == bool(manifest.weights):
            raise BadFile(path, "it describes neither one model nor an ensemble. Restore it, or train again.")
        return manifest
