"""Run every check that needs a GPU, and print one table: `python -m benchmarks.check_gpu`, or `make check-gpu`.

It uses no network once the encoders are fetched (docs/clusters.md). Exits with 1 unless every row passes.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import gpu_checks
from benchmarks.common import find_dataset_directory
from benchmarks.gpu_checks import CheckContext, CheckResult
from vitimm_core.errors import summarize_error
from vitimm_core.models.common.device_context import choose_device
from vitimm_core.sources import synthetic

type Check = Callable[[CheckContext], list[CheckResult]]

# The checks of one phase run concurrently, so each one that measures speed has its own phase.
PHASES: list[dict[str, Check]] = [
    {"tests": gpu_checks.check_cuda_tests, "demo": gpu_checks.check_demo, "paper": gpu_checks.check_paper_preset},
    {"default": gpu_checks.check_default_preset},
    {"ratios": gpu_checks.check_step_ratios},
]
CHECK_NAMES = [name for phase in PHASES for name in phase]
TIME_LIMIT_SECONDS = 600


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("--data", type=Path, help="PhysioNet 2012 (default: $VITIMM_TEST_DATA/physionet2012)")
    parser.add_argument("--only", action="append", choices=CHECK_NAMES, help="run this check alone; repeatable")
    parser.add_argument("--out", type=Path, help="a new directory that keeps the logs and the runs")
    parser.add_argument("--tiny", action="store_true", help="test this command: on the CPU, with tiny random encoders")
    return parser.parse_args()


def run_check(name: str, check: Check, context: CheckContext) -> list[CheckResult]:
    start_time = time.monotonic()
    try:
        rows = check(context)
    except Exception as error:  # the other checks still run
        print(f"{name} failed: {error}", file=sys.stderr)
        rows = [CheckResult(name, summarize_error(error)[:80], "finishes", False)]
    print(f"{name}: {time.monotonic() - start_time:.0f} s", file=sys.stderr, flush=True)
    return rows


def format_table(rows: Sequence[CheckResult]) -> str:
    statuses = {True: "pass", False: "FAIL", None: ""}
    cells = [("Check", "Result", "Target", "Status")]
    cells += [(row.name, row.result, row.target, statuses[row.passed]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> None:
    arguments, start_time = parse_arguments(), time.monotonic()
    device = choose_device("cpu" if arguments.tiny else "auto")
    if device.type == "cpu" and not arguments.tiny:
        sys.exit("These checks need a GPU, and none is usable. --tiny (with make, ARGS=--tiny) runs on a CPU.")
    rows: list[CheckResult] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = (arguments.out or Path(temporary_directory, "checks")).resolve()
        output_directory.mkdir(parents=True)
        os.environ["VITIMM_CACHE"] = str(output_directory / "cache")
        context = CheckContext(
            output_directory, arguments.data or find_dataset_directory("physionet2012"), device, arguments.tiny
        )
        if context.tiny:
            synthetic.generate(output_directory / "synthetic", patients=30, seed=2)
        for phase in PHASES:
            checks = {name: check for name, check in phase.items() if name in (arguments.only or CHECK_NAMES)}
            with ThreadPoolExecutor() as executor:
                futures = [
                    executor.submit(run_check, name, check, replace(context, cache_name=name))
                    for name, check in checks.items()
                ]
            rows += [row for future in futures for row in future.result()]
    elapsed = time.monotonic() - start_time
    rows.append(
        context.build_target_row(
            "total time", f"{elapsed:.0f} s", f"< {TIME_LIMIT_SECONDS} s", elapsed < TIME_LIMIT_SECONDS
        )
    )
    device_name = "CPU, tiny encoders: targets not applied" if arguments.tiny else torch.cuda.get_device_name(device)
    print(f"{device_name}; Python {sys.version.split()[0]}, torch {torch.__version__}\n{format_table(rows)}")
    sys.exit(any(row.passed is False for row in rows))


if __name__ == "__main__":
    main()
