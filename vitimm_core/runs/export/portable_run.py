"""Converts a shared run into a portable one, which a package can ship for use on any hospital's data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.stay_hashes import has_stay_hashes, write_stay_hashes
from vitimm_core.runs.sharing import OVERLAP_NOTICE
from vitimm_core.runs.shipped import CALIBRATION_NOTICE, DEVICE_NOTICE
from vitimm_core.storage.files import read_json, write_json
from vitimm_core.storage.schemas.run import RUN_MANIFEST_FILE, SHARED_FILE


def write_portable_run(directory: Path, seen_stays: Sequence[tuple[PreparedDataset, np.ndarray]]) -> None:
    """Edit the shared run of one model in `directory`. `seen_stays` are its training and validation stays.

    Their hashes become public, so they must be open data. The run must have been trained at several cut-offs.
    """
    write_stay_hashes(directory, seen_stays, directory if has_stay_hashes(directory) else None)
    write_json(directory / SHARED_FILE, read_json(directory / SHARED_FILE) | {"portable": True})
    stored = read_json(directory / RUN_MANIFEST_FILE)
    stored["notices"] = [
        CALIBRATION_NOTICE,
        DEVICE_NOTICE,
        *(item for item in stored["notices"] if item != OVERLAP_NOTICE),
    ]
    stored["spec"]["settings"]["workers"] = None
    stored["spec"]["reading"]["ignore"] = []  # new data inherits it, and would lose its own columns of those names
    write_json(directory / RUN_MANIFEST_FILE, stored)
