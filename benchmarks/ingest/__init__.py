"""Time the whole of `vitimm prepare` against chunked pandas, on a synthetic export in each format.

Both sides are whole processes that keep the same measurements and doses, and write them as Parquet.
"""

import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.common import measure_command
from benchmarks.ingest.hospital_exports import write_eicu, write_fhir, write_omop
from benchmarks.ingest.mimic_export import write_mimic
from benchmarks.ingest.table_exports import write_tables

EXPORTS = {
    "mimic": (write_mimic, 15_000_000),
    "tables": (write_tables, 20_000_000),
    "eicu": (write_eicu, 12_000_000),
    "omop": (write_omop, 12_000_000),
    "fhir": (write_fhir, 3_000_000),
    "tables-wide": (partial(write_tables, shape="wide"), 1_500_000),
    "tables-parquet": (partial(write_tables, file_format="parquet"), 6_000_000),
}
"""For each format, the function that writes an export of a number of rows, and the default number."""
# The baseline does not derive facts, read diagnoses, or split 120/80 into two events.
_IS_SHARED_EVENT = ~pl.col("kind").cast(pl.String).fill_null("").is_in(["fact", "diagnosis"]) & (pl.col("part") != 2)


def measure_ingest(name: str = "mimic", row_count: int | None = None, has_baseline: bool = True) -> dict[str, float]:
    """Return the ratio of the wall-clock times, and each side's seconds, CPU seconds and peak resident memory."""
    write_export, default_row_count = EXPORTS[name]
    with tempfile.TemporaryDirectory() as directory:
        raw, prepared, converted = (Path(directory, item) for item in ("raw", "prepared", "converted"))
        raw.mkdir()
        write_export(raw, row_count or default_row_count)
        result = _measure_process("vitimm", ["-m", "vitimm_core", "prepare", raw, "--out", prepared])
        result["event_count"] = event_count = _count_rows(prepared / "events", _IS_SHARED_EVENT)
        if has_baseline:
            script = Path(__file__).with_name("baselines.py")
            result |= _measure_process("baseline", [script, name.partition("-")[0], raw, converted])
            if (baseline_count := _count_rows(converted, pl.lit(True))) != event_count:
                raise RuntimeError(f"The baseline kept {baseline_count:,} events, and vitimm kept {event_count:,}.")
            result["ratio"] = result["baseline_s"] / result["vitimm_s"]
    return result


measure_eicu = partial(measure_ingest, "eicu")
measure_omop = partial(measure_ingest, "omop")
measure_fhir = partial(measure_ingest, "fhir")
measure_tables = partial(measure_ingest, "tables")


def _measure_process(label: str, python_arguments: list[object]) -> dict[str, float]:
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, peak_gigabytes = measure_command([sys.executable, *python_arguments])
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
    return {f"{label}_s": seconds, f"{label}_cpu_s": cpu_seconds, f"{label}_peak_gb": peak_gigabytes}


def _count_rows(directory: Path, predicate: pl.Expr) -> int:
    tables = map(pl.scan_parquet, directory.iterdir())
    return sum(table.filter(predicate).select(pl.len()).collect().item() for table in tables)
