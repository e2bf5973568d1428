"""Writes synthetic tables of a user's own.

They have 1,000 values a stay in random row order, with timestamps to the minute over ten years, 100
variables, and one value in fifty a text such as `>15`. A wide table has 20 variables, and a fifth of its cells filled.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.ingest.hospital_exports import TIME_FORMAT, write_csv_chunks

_VALUES_PER_STAY, _VARIABLE_COUNT, _WIDE_VARIABLE_COUNT = 1000, 100, 20
_BATCH_ROW_COUNT = 1_000_000
_STAY_MINUTES = 96 * 60


def write_tables(directory: Path, row_count: int, file_format: str = "csv.gz", shape: str = "long") -> None:
    rng = np.random.default_rng(0)
    stay_count = max(20, row_count * (1 if shape == "long" else _WIDE_VARIABLE_COUNT // 5) // _VALUES_PER_STAY)
    starts = np.datetime64("2014-01-01", "us") + rng.integers(0, 3650 * 1440, stay_count).astype("m8[m]")
    stays = {"stay_id": 30_000_000 + np.arange(stay_count), "start": starts}
    stays |= {"end": starts + np.timedelta64(_STAY_MINUTES, "m"), "died": rng.integers(0, 2, stay_count)}
    pl.DataFrame(stays).write_csv(directory / "stays.csv", datetime_format=TIME_FORMAT)
    batches, path = _iter_batches(rng, starts, row_count, shape), directory / f"events.{file_format}"
    if file_format == "parquet":
        first_table = next(batches).to_arrow()
        with pq.ParquetWriter(path, first_table.schema) as writer:
            writer.write_table(first_table)
            for batch in batches:
                writer.write_table(batch.to_arrow())
    else:
        write_csv_chunks(path, batches)


def _iter_batches(rng: np.random.Generator, starts: np.ndarray, row_count: int, shape: str) -> Iterator[pl.DataFrame]:
    names = pl.Series([f"Measurement {index}" for index in range(_VARIABLE_COUNT)])
    units = pl.Series(["mg/dL", "mmol/L", "mmHg", "%"] * (_VARIABLE_COUNT // 4))
    values = pl.Series([f"{index / 10:.1f}" for index in range(1960)] + [">15", "<0.1", "positive", "120/80"] * 10)
    for start in range(0, row_count, _BATCH_ROW_COUNT):
        count = min(_BATCH_ROW_COUNT, row_count - start)
        rows = rng.integers(0, len(starts), count)
        columns = {
            "stay_id": 30_000_000 + rows,
            "time": starts[rows] + rng.integers(0, _STAY_MINUTES, count).astype("m8[m]"),
        }
        if shape == "long":
            codes = rng.integers(0, _VARIABLE_COUNT, count)
            columns |= {
                "variable": names[codes],
                "value": values[rng.integers(0, len(values), count)],
                "unit": units[codes],
            }
        else:
            cells = values.extend_constant(None, 4 * len(values))
            columns |= {name: cells[rng.integers(0, len(cells), count)] for name in names[:_WIDE_VARIABLE_COUNT]}
        yield pl.DataFrame(columns)
