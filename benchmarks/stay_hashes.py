"""Measures how many pretraining stays the stay hashes recognise in a reduced export, and their time.

python -m benchmarks.stay_hashes DATA [DATA ...] [--weights DIR]
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.stay_hashes import compute_pretraining_mask
from vitimm_core.sources.preparation import DataSpec, open_data
from vitimm_core.storage.pretraining import find_default_weights

HOURS = (48, 24, 12, 6, 4)
SUBSETS = {
    "all variables": None,
    "vital signs": ["heart_rate", "systolic_bp", "diastolic_bp", "respiratory_rate", "temperature"],
    "heart rate": ["heart_rate"],
    "laboratory": [
        "glucose",
        "hematocrit",
        "platelets",
        "wbc",
        "potassium",
        "bun",
        "creatinine",
        "pao2",
        "paco2",
        "ph",
    ],
}


def measure_recall(
    directory: Path, dataset: PreparedDataset, rows: np.ndarray, concepts: list[str] | None
) -> list[float]:
    """Return the fraction of `rows` that match if only `concepts` are kept, up to each of `HOURS`."""
    blocks = {
        path.name: pq.read_table(path, columns=["stay", "variable", "hours", "value", "concept"])
        for path in dataset.list_block_paths()
    }
    fractions = []
    with tempfile.TemporaryDirectory() as name:
        Path(name, "events").mkdir()
        for hours in HOURS:
            for file_name, events in blocks.items():
                is_kept = (pc.field("hours") <= hours) & (
                    pc.field("concept").isin(concepts) if concepts else pc.scalar(True)
                )
                blocks[file_name] = events.filter(is_kept)
                pq.write_table(blocks[file_name], Path(name, "events", file_name), compression="none")
            fractions.append(compute_pretraining_mask(directory, replace(dataset, directory=Path(name)), rows).mean())
    return fractions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--weights", type=Path, default=find_default_weights())
    arguments = parser.parse_args()
    for path in arguments.data:
        dataset = open_data(DataSpec(path))
        start_time = time.process_time()
        mask = compute_pretraining_mask(arguments.weights, dataset, np.arange(len(dataset.stays)))
        print(
            f"{path.name}: {mask.sum():,} of {len(mask):,} stays match, in {time.process_time() - start_time:.2f} CPU s"
        )
        for title, concepts in SUBSETS.items() if mask.any() else ():
            fractions = measure_recall(arguments.weights, dataset, np.flatnonzero(mask), concepts)
            print(
                f"  {title}: "
                + ", ".join(f"{hours} h {value:.1%}" for hours, value in zip(HOURS, fractions, strict=True))
            )


if __name__ == "__main__":
    main()
