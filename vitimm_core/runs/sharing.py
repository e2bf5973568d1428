"""How a shared run is recognised. It is a run from `export`, which holds no record of its patients."""

from pathlib import Path
from typing import Any

from vitimm_core.storage.files import is_file, read_json
from vitimm_core.storage.schemas.run import EVALUATION_FILE, SHARED_FILE

OVERLAP_NOTICE = (
    "Patient overlap cannot be checked: the model comes from a shared run, which holds no record of its patients. "
    "If it was trained on any of these, its results here are too optimistic."
)
SHARED_TEXT_ENCODER = "./text"
"""Replaces a local path in the setting `text.encoder`. It denotes the run's own copy of the encoder."""


def is_shared_run(directory: Path) -> bool:
    return is_file(directory / SHARED_FILE)


def is_portable_run(directory: Path) -> bool:
    """Return whether it is a shared run that was made for any hospital's data, and has the hashes of all its stays."""
    return is_shared_run(directory) and read_json(directory / SHARED_FILE).get("portable") is True


def resolve_text_encoder(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the `settings` of the run in `directory`, with the location of `SHARED_TEXT_ENCODER`, for `--init`."""
    if (text := settings["text"])["encoder"] != SHARED_TEXT_ENCODER or not is_shared_run(directory):
        return settings
    # A fine-tuned encoder's weights are among the network's, and not in its directory.
    encoder = str((directory / SHARED_TEXT_ENCODER).resolve())
    return settings | {"text": text | {"encoder": encoder, "pretrained": text["frozen"]}}


def read_source_name(directory: Path) -> str | None:
    """Return the name of the source that the run in `directory` was trained on."""
    return read_json(directory / (SHARED_FILE if is_shared_run(directory) else EVALUATION_FILE)).get("source")
