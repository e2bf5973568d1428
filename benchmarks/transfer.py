"""Score the eICU demo with trees trained on PhysioNet 2012: `python -m benchmarks.transfer [--inputs] [DIRECTORY]`.

The task is death in hospital, from the first 24 hours, and no flag maps a variable. eICU is an external test, so
check a mapping with `--inputs`, which compares the two data sets' inputs and reads no label.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import vitimm_core
from benchmarks.common import require_dataset_directory
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, iter_block_events
from vitimm_core.sources.preparation import DataSpec, open_data
from vitimm_core.storage.files import read_json

HOURS = 24


def summarize_inputs(path: Path) -> pd.DataFrame:
    """Return, for each concept, the fraction of stays that have it, their median count, and its percentiles."""
    dataset = open_data(DataSpec(path, HOURS))
    rows, frames = Cohort.select_eligible_stays(dataset, HOURS).rows, []
    for block, block_events in iter_block_events(dataset, rows, Cutoff(HOURS, HOURS)):
        events = block_events.select_visible(rows[block], np.full(len(rows[block]), HOURS))
        frame = pd.DataFrame({"row": rows[block][events["sample"]], "concept": events["concept"]})
        keep_mask = (events["kind"] == "measurement") & (events["concept"] != "") & (events["hours"] >= 0)
        frames.append(frame.assign(value=events["concept_value"])[keep_mask].dropna())
    stays = pd.concat(frames).groupby(["concept", "row"])["value"].agg(["count", "median", "min", "max"])
    groups = stays.groupby("concept")
    return groups.median().assign(coverage=groups.size() / len(rows))


def measure_transfer(directory: Path) -> dict[str, float]:
    """Return the AUROC on PhysioNet 2012's own test split, and on the eICU demo. `directory` keeps the outputs."""
    if not (directory / "run" / "metrics.json").exists():
        training_data = require_dataset_directory("physionet2012")
        vitimm_core.train(training_data, modality="clinical", model="trees", hours=HOURS, out=directory / "run")
    vitimm_core.evaluate(directory / "run", require_dataset_directory("eicu-demo"), out=directory / "eicu")
    return {name: read_json(directory / name / "metrics.json")["test"]["auroc"] for name in ("run", "eicu")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", action="store_true")
    parser.add_argument("directory", nargs="?", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory, redirect_stdout(sys.stderr):
        if arguments.inputs:
            tables = {
                name: summarize_inputs(require_dataset_directory(name)) for name in ("physionet2012", "eicu-demo")
            }
            text = pd.concat(tables, axis=1).loc[tables["physionet2012"].index].round(2).to_string()
        else:
            aurocs = measure_transfer(arguments.directory or Path(temporary_directory))
            text = f"PhysioNet 2012, test split: {aurocs['run']}\neICU demo: {aurocs['eicu']}"
    print(text)


if __name__ == "__main__":
    main()
