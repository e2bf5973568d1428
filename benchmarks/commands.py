"""Time each command."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import vitimm_core
from benchmarks.common import (
    MISSING_DATA_MESSAGE,
    PAPER_MODALITIES,
    VITIMM_EXECUTABLE,
    BenchmarkResult,
    build_input_flags,
    build_one_epoch_command,
    find_dataset_directory,
    measure_command,
    measure_seconds,
    measure_seconds_per_item,
)
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.sources.preparation import open_data


def measure_startup() -> BenchmarkResult:
    """The ratio is the time to import torch over that of the slowest command that should respond at once."""

    def measure_min_seconds(*command: object) -> float:
        return min(measure_command(command)[0] for _ in range(5))

    timings = {
        f"vitimm {arguments} s": measure_min_seconds(VITIMM_EXECUTABLE, *arguments.split())
        for arguments in ("--help", "train --help", "plugins")
    }
    import_seconds = measure_min_seconds(sys.executable, "-c", "import torch")
    return {"ratio": import_seconds / max(timings.values()), "import torch s": import_seconds} | timings


def measure_all_commands() -> BenchmarkResult:
    """Time each command on the command line, and as a function in a process that has imported everything."""
    if not (physionet_directory := find_dataset_directory("physionet2012")):
        return MISSING_DATA_MESSAGE
    timings: dict[str, float] = {}
    for name, data, modalities in (
        ("synthetic", None, PAPER_MODALITIES),
        ("physionet2012", physionet_directory, ["clinical"]),
    ):
        with tempfile.TemporaryDirectory() as directory:
            command_timings = _measure_commands(data, modalities, Path(directory))
        timings |= {f"{name}, {command}": seconds for command, seconds in command_timings.items()}
    return timings


def _measure_commands(data: Path | None, modalities: list[str], directory: Path) -> dict[str, float]:
    network_run, trees_run = directory / "network", directory / "trees"
    data_flags = ["--data", data] if data else []
    train_command = build_one_epoch_command(data, modalities)
    timings = {
        "train, one epoch": measure_command([*train_command, "--out", network_run])[0],
        "train again, to its first step": measure_command(
            [*train_command, "--out", directory / "again"], "Training for"
        )[0],
        "train --model trees": measure_command([*train_command, "--model", "trees", "--out", trees_run])[0],
    }
    run, dataset = vitimm_core.Run(network_run), open_data(CommandArguments.parse(data=data).build_data_spec(48))
    stays = list(iter_visible_stays(dataset, Cohort.select_eligible_stays(dataset, 48).rows[:50], run.cutoff))
    timings["score one stay, loaded"] = measure_seconds_per_item(lambda stay: run.score([stay]), stays)
    stay_id = stays[0].id
    commands: dict[str, tuple[list[object], Callable[..., object]]] = {
        "preview": (
            [*build_input_flags(data, modalities), "--stay", stay_id],
            partial(vitimm_core.preview, data, modality=modalities, stay=stay_id),
        ),
        "predict": ([network_run, *data_flags], partial(vitimm_core.predict, run, data)),
        "evaluate": ([network_run, *data_flags], partial(vitimm_core.evaluate, run, data)),
        "explain": (
            [network_run, *data_flags, "--stay", stay_id],
            partial(vitimm_core.explain, run, data, stay=stay_id),
        ),
        "compare": ([network_run, trees_run], partial(vitimm_core.compare, [network_run, trees_run])),
        "ensemble": ([network_run, trees_run], partial(vitimm_core.ensemble, [network_run, trees_run])),
        "export": ([network_run], partial(vitimm_core.export, run)),
        "export --format run": ([network_run], partial(vitimm_core.export, run, format="run")),
        "pretrain --epochs 1": (data_flags, partial(vitimm_core.pretrain, data, epochs=1)),
    }
    if data:
        commands["prepare"] = ([data], partial(vitimm_core.prepare, data))
    for name, (arguments, function) in commands.items():
        command = [VITIMM_EXECUTABLE, *name.split(), *arguments, "--out", directory / name]
        timings[name] = measure_command(command)[0]
        timings[f"{name}, in Python"] = measure_seconds(partial(function, out=directory / f"{name}-python"))
    return timings
