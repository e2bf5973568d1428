"""Helpers that the benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

type BenchmarkResult = dict[str, float] | str
"""The measurements by name, or the reason why the benchmark was skipped."""

VITIMM_EXECUTABLE = Path(sys.executable).with_name("vitimm")
VITIMM_COMMAND = (sys.executable, "-m", "vitimm_core")
PAPER_MODALITIES = ["clinical", "medications", "ecg", "cxr"]
MISSING_DATA_MESSAGE = "it needs the open data sets in the directory named by VITIMM_TEST_DATA"

# A child inherits its parent's peak memory, so the command is started from this small intermediate process.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start, lines = time.perf_counter(), []
process = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
for line in process.stdout:
    lines.append(line)
    if sys.argv[1] and line.startswith(sys.argv[1]):
        process.kill()
        break
else:
    if process.wait():
        sys.exit("".join(lines[-10:]))
process.wait()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def find_dataset_directory(name: str) -> Path | None:
    directory = Path(os.environ.get("VITIMM_TEST_DATA", "."), name)
    return directory if directory.is_dir() else None


def require_dataset_directory(name: str) -> Path:
    return find_dataset_directory(name) or sys.exit(f"No {name}: {MISSING_DATA_MESSAGE}.")


def link_files(paths: Iterable[Path], directory: Path) -> Path:
    """Create `directory` with a symbolic link to each of `paths`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        (directory / path.name).symlink_to(path.resolve())
    return directory


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_seconds_per_item(function: Callable[[Any], object], items: Sequence[Any], repeat_count: int = 1) -> float:
    """Return the mean time of `function(item)`, after one warm-up call."""
    function(items[0])
    return measure_seconds(lambda: [function(item) is None for item in list(items) * repeat_count]) / (
        len(items) * repeat_count
    )


def build_input_flags(data: Path | None, modalities: Sequence[str]) -> list[object]:
    """Return the flags for `data` (None selects the synthetic cohort), `modalities` and the small preset."""
    modality_flags = (argument for name in modalities for argument in ("--modality", name))
    return [*(["--data", data] if data else []), *modality_flags, "--preset", "small"]


def build_one_epoch_command(data: Path | None, modalities: Sequence[str] = ("clinical",)) -> list[object]:
    return [VITIMM_EXECUTABLE, "train", *build_input_flags(data, modalities), "--epochs", 1]


def measure_command(
    command: Sequence[object], stop_prefix: str | None = None, **environment: object
) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak resident gigabytes of `command`.

    With `stop_prefix`, the command is killed at the first line of output that starts with it.
    """
    result = subprocess.run(
        [sys.executable, "-c", _MEASUREMENT_SCRIPT, stop_prefix or "", *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        check=False,
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    seconds, kilobytes = result.stdout.split()
    return float(seconds), int(kilobytes) / 1e6
