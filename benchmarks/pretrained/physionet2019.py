"""Hourly sepsis on PhysioNet 2019, with the default split, whose test stays pretraining did not see."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import require_dataset_directory
from benchmarks.pretrained.experiment import Experiment, Split
from vitimm_core import Utility

SEPSIS = Experiment("physionet2019", lambda *_: Split(require_dataset_directory("physionet2019")))
UTILITY = Utility(early_hours=-12, optimal_hours=-6, late_hours=3, false_alarm_cost=0.05, miss_cost=2)


def read_rows(directory: Path) -> pd.DataFrame:
    """Return the rows of all records, with `stay_id`. `ICULOS` is named `hours`, and `SepsisLabel` `label`."""
    paths = sorted(directory.glob("training*/*.psv"))
    records = [path.read_bytes().splitlines() for path in paths]
    text = b"\n".join([records[0][0], *(line for record in records for line in record[1:])])
    rows = pd.read_csv(BytesIO(text), sep="|", dtype="float32")
    stay_ids = pd.Categorical([path.stem for path in paths]).repeat([len(record) - 1 for record in records])
    return rows.rename(columns={"ICULOS": "hours", "SepsisLabel": "label"}).assign(stay_id=stay_ids)


def compute_alarm_gains(samples: pd.DataFrame) -> np.ndarray:
    """Return the challenge's utility of an alarm less that of none. `samples` has every hour of its stays."""
    first_hours = samples["hours"].where(samples["label"] == 1).groupby(samples["stay_id"]).transform("min")
    return UTILITY.compute_gains((samples["hours"] - first_hours + UTILITY.optimal_hours).to_numpy(float))
