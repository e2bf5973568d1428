"""Writes predictions in the schema that `meds-evaluation` reads."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vitimm_core.data.dataset import add_hours
from vitimm_core.errors import UserError
from vitimm_core.storage.files import write_file_atomically


def write_predictions(
    stays: pd.DataFrame,
    hours: float | np.ndarray,
    targets: np.ndarray,
    probabilities: np.ndarray,
    threshold: float,
    path: Path,
) -> None:
    """Write the predictions of one binary label to the Parquet file `path`.

    `targets` (0, 1 or NaN) and `probabilities` have one value per row of `stays`. The prediction time is `hours` after
    each stay's start, and a probability of at least `threshold` predicts True. Stays with a NaN target are omitted; if
    all are NaN, every stay is written, without the column `boolean_value`.
    """
    targets = np.asarray(targets, dtype=float).reshape(len(stays))
    probabilities = np.asarray(probabilities, dtype=float).reshape(len(stays))
    if stays["start"].isna().any() or not stays["subject_id"].astype(str).str.fullmatch(r"0|-?[1-9]\d*").all():
        raise UserError("MEDS predictions need integer subject ids and a start time for each stay. Write CSV instead.")
    has_target = ~np.isnan(targets)
    table = pa.table(
        {
            "subject_id": stays["subject_id"].astype("int64").to_numpy(),
            "prediction_time": add_hours(stays["start"], hours).to_numpy("datetime64[us]"),
            "boolean_value": targets == 1,
            "predicted_boolean_value": probabilities >= threshold,
            "predicted_boolean_probability": probabilities.astype(np.float32),
        }
    )
    table = table.filter(has_target) if has_target.any() else table.drop_columns("boolean_value")
    with write_file_atomically(path) as partial_path:
        pq.write_table(table, partial_path)
