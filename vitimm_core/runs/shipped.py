"""Runs that an installed package ships, such as `icu-mortality`. The entry points `vitimm.runs` name them."""

from functools import cache
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path

from vitimm_core.storage.files import is_directory

DEFAULT_HOURS = 24.0
"""The cut-off of a portable run, where the user gives none."""
CALIBRATION_NOTICE = (
    "Calibration is from other hospitals: the probabilities may be too high or too low for these patients. Check them "
    "with vitimm evaluate, and recalibrate with vitimm train --init."
)
DEVICE_NOTICE = "No medical device: this model is for research, and must not guide the care of a patient."


@cache
def find_shipped_runs() -> dict[str, Path]:
    """Return the directory of each shipped run, by name."""
    return {item.name: Path(item.load()) for item in entry_points(group="vitimm.runs")}


def resolve_run_directory(run: str | PathLike[str]) -> Path:
    """Return the directory `run` if it exists, and otherwise that of any shipped run of that name."""
    path = Path(run)
    return path if len(path.parts) != 1 or is_directory(path) else find_shipped_runs().get(path.name, path)
