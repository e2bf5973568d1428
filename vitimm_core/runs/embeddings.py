"""Each sample's features, by modality and fused, as `predict --embeddings` writes them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from vitimm_core.errors import UserError
from vitimm_core.modalities.inputs import CohortInputs
from vitimm_core.runs.trained_model import TrainedModel
from vitimm_core.storage.csv import write_csv
from vitimm_core.storage.files import path_exists, write_file_atomically

_SUFFIXES = (".parquet", ".csv", ".npz")
_BLOCK_SAMPLE_COUNT = 8192

type Embeddings = dict[str, np.ndarray]
"""By modality name, `facts` and `fused`: samples × features, as float32."""


def check_embeddings_file(path: Path) -> None:
    """Raise `UserError` unless `path` has a supported suffix and does not exist."""
    if path.suffix.casefold() not in _SUFFIXES:
        raise UserError(f"--embeddings must end in one of {', '.join(_SUFFIXES)}, but it is {path}.")
    if path_exists(path) and (path.is_dir() or path.stat().st_size):
        raise UserError(f"{path} already exists. Choose another --embeddings, or remove it first.")


def write_embeddings(inputs: Mapping[TrainedModel, CohortInputs], keys: pd.DataFrame, path: Path) -> dict[str, int]:
    """Write the embeddings of every model's `inputs` to `path`, and return each one's feature count.

    `keys` has the columns that identify each sample. Parquet is written block by block, so its size is not limited
    by memory.
    """
    blocks, suffix = _iter_blocks(inputs, keys), path.suffix.casefold()
    if suffix == ".parquet":
        block_keys, embeddings = next(blocks)
        table = pa.Table.from_pandas(_build_frame(block_keys, embeddings), preserve_index=False)
        with write_file_atomically(path) as temporary_path, ParquetWriter(temporary_path, table.schema) as writer:
            writer.write_table(table)
            for block in blocks:
                writer.write_table(pa.Table.from_pandas(_build_frame(*block), table.schema, preserve_index=False))
    else:
        items = [item for _, item in blocks]
        embeddings = {name: np.concatenate([item[name] for item in items]) for name in items[0]}
        if suffix == ".csv":
            write_csv(_build_frame(keys, embeddings), path)
        else:
            key_arrays = {name: np.array(column.tolist()) for name, column in keys.items()}
            with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **key_arrays | embeddings)
    return {name: array.shape[1] for name, array in embeddings.items()}


def _iter_blocks(
    inputs: Mapping[TrainedModel, CohortInputs], keys: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, Embeddings]]:
    """An ensemble's features are those of its models, concatenated."""
    for start_index in range(0, len(keys), _BLOCK_SAMPLE_COUNT):
        indices, arrays = np.arange(len(keys))[start_index : start_index + _BLOCK_SAMPLE_COUNT], defaultdict(list)
        for model, model_inputs in inputs.items():
            for name, array in model.estimator.compute_embeddings(model_inputs.samples.select_samples(indices)).items():
                arrays[name].append(array)
        yield keys.iloc[indices], {name: np.hstack(items, dtype=np.float32) for name, items in arrays.items()}


def _build_frame(keys: pd.DataFrame, embeddings: Embeddings) -> pd.DataFrame:
    frames = [pd.DataFrame(array).add_prefix(f"{name}_") for name, array in embeddings.items()]
    return pd.concat([keys.reset_index(drop=True), *frames], axis=1)
