"""Factorization of a polars frame, so that costly expressions run once for each distinct row."""

import numpy as np
import polars as pl
import pyarrow as pa


def factorize_rows(rows: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
    """Return `(indices, distinct_rows)`, where `distinct_rows[indices]` equals `rows`.

    Rows are compared by a 64-bit hash, which is several times faster than `unique` and `join` on strings.
    """
    columns = [column for column in rows if column.count()]
    hashes = pl.DataFrame(columns).hash_rows().to_numpy() if columns else np.zeros(len(rows), np.uint64)
    encoded = pa.array(hashes).dictionary_encode()
    indices, example_indices = encoded.indices.to_numpy(), np.empty(len(encoded.dictionary), np.uint32)
    example_indices[indices] = np.arange(len(rows), dtype=np.uint32)
    return pl.Series(indices.view(np.uint32)), rows[example_indices]
