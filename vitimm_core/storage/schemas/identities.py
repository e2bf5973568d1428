"""The columns of `seen.parquet` and `tested.parquet`, which have a row for each stay.

`group` numbers the source datasets, each of which is one namespace of ids. `signature` is a hash of the stay's record,
computed by the method `version`. The numbers under `label/NAME`, `fact/NAME` and `mean/VARIABLE` still correlate after
rounding or a change of unit. `TOKEN_COLUMNS` hold lists, with an item for each fingerprint token.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name

KEY_COLUMNS = ["stay_id", "subject_id", "signature"]
TOKEN_COLUMNS = ["token", "bits", "kind", "shape"]


def encode_labels_and_facts(
    output_names: Sequence[str], targets: np.ndarray, facts: pd.DataFrame
) -> dict[str, np.ndarray]:
    """Return the `label/` columns of `targets` (stays × outputs), and the `fact/` columns of the numeric `facts`.

    Sex is encoded as whether it is the most frequent value, which does not depend on its spelling.
    """
    columns = {f"label/{normalize_name(name)}": values for name, values in zip(output_names, targets.T, strict=True)}
    for name, cells in facts.items():
        key = normalize_name(str(name))
        texts = cells.astype("string").str.strip().str.casefold().replace("", None)
        numbers = pd.to_numeric(texts.astype(object), errors="coerce").astype(float)
        if key == "sex" and texts.notna().any():
            numbers = (texts == texts.mode().iloc[0]).astype("Float64").astype(float)
        if numbers.notna().any():
            columns[f"fact/{key}"] = numbers.to_numpy()
    return columns


def select_prefixed_columns(table: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Return the columns named `prefix`/NAME, renamed to NAME."""
    names = [name for name in table.columns if name.startswith(f"{prefix}/")]
    return table[names].rename(columns=lambda name: name.partition("/")[2])
