"""The directory that `vitimm pretrain` writes, and those that are installed."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from vitimm_core.config.train import TrainConfig
from vitimm_core.errors import UserError
from vitimm_core.storage.files import hash_file, hash_values, is_file

PRETRAINING_FILE = "pretraining.json"
FROM_SCRATCH_TITLE = "Trained from scratch"
"""Starts the notice of a run that did not use the default weights, because they have seen its held-out stays."""


def is_pretraining_directory(directory: Path) -> bool:
    return is_file(directory / PRETRAINING_FILE)


@cache
def find_shipped_weights() -> dict[str, Path]:
    """Return the pretraining directories that installed packages register, by name."""
    return {item.name: Path(item.load()) for item in entry_points(group="vitimm.weights")}


def find_default_weights() -> Path | None:
    return find_shipped_weights().get("icu-charts")


def find_pretraining_directory(config: TrainConfig) -> Path | None:
    """Return the directory of the setting `pretraining`, or else the default one."""
    if not config.model.pretraining:
        return find_default_weights()
    if not config.model.has_own_pretraining:
        return find_shipped_weights().get(config.model.pretraining)
    if not is_pretraining_directory(directory := Path(config.model.pretraining).expanduser()):
        raise UserError(f"{directory} has no {PRETRAINING_FILE}. Name a directory that vitimm pretrain has finished.")
    return directory


def hash_pretrained_weights(config: TrainConfig) -> str | None:
    """Return a hash of the weights in the directory that `find_pretraining_directory` returns, if there is one."""
    directory = find_pretraining_directory(config)
    return hash_values(list(map(hash_file, sorted(directory.glob("*.safetensors"))))) if directory else None
