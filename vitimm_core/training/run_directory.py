"""The run directory during training: one writer at a time, no overwriting, and `--resume` only of the same run."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import Timeout

from vitimm_core.config.overrides import flatten_settings
from vitimm_core.config.train import PART_BY_SETTING, TrainConfig, resolve_config
from vitimm_core.errors import UserError
from vitimm_core.storage.files import hash_values, hold_lock, path_exists, read_json, write_json
from vitimm_core.storage.pretraining import hash_pretrained_weights
from vitimm_core.storage.schemas.run import RESUME_FILE, RUN_FORMAT, RUN_MANIFEST_FILE, StoredResumeState
from vitimm_core.training.curves import CURVES_FILE, TENSORBOARD_DIRECTORY, remove_curves
from vitimm_core.training.experiment import Experiment
from vitimm_core.training.plan import TrainingPlan

if TYPE_CHECKING:
    from vitimm_core.models.common.device_context import DeviceContext

CHECKPOINT_DIRECTORY = "checkpoints"
"""Starts the name of each subdirectory that only an unfinished run needs."""
_LOCK_FILE = ".lock"
_DEFAULT_PARENT = Path("runs")
_MAX_LISTED_DIFFERENCE_COUNT = 6


def _create_run_directory(device_context: DeviceContext) -> Path:
    """Create `runs/DATE-TIME`, at the first free second from now. Every rank returns the same path."""

    def format_path(timestamp: float) -> Path:
        return _DEFAULT_PARENT / f"{datetime.fromtimestamp(timestamp):%Y%m%d-%H%M%S}"

    timestamp = 0
    for timestamp in count(int(time.time())) if device_context.is_main_process else ():
        with suppress(FileExistsError):
            format_path(timestamp).mkdir(parents=True)
            break
    # The other ranks add 0, so the sum broadcasts the main process's timestamp.
    return format_path(device_context.all_reduce_sum(np.array([float(timestamp)]))[0])


def check_output_directory(directory: Path, resume: bool) -> None:
    """Raise `UserError` unless `directory` is absent, has only hidden files, or holds a run and `resume` is set."""
    check_directory_is_free(directory, resume, (directory / RESUME_FILE).exists())


def check_directory_is_free(directory: Path, resume: bool, is_resumable: bool) -> None:
    """Like `check_output_directory`, for any command. `is_resumable` is whether `directory` holds its earlier work."""
    if not path_exists(directory) or (resume and is_resumable):
        return
    if not directory.is_dir() or any(not path.name.startswith(".") for path in directory.iterdir()):
        resume_advice = "add --resume to continue it, " if is_resumable else ""
        raise UserError(f"{directory} already exists. Choose another --out, {resume_advice}or remove it first.")


def is_format_1_run(directory: Path) -> bool:
    """Return whether `directory` holds a run, finished or not, that was started in format 1."""
    return (directory / RESUME_FILE).exists() and _read_resume_state(directory).format == 1


def _read_resume_state(directory: Path) -> StoredResumeState:
    return StoredResumeState.model_validate(read_json(directory / RESUME_FILE))


@contextmanager
def open_run_directory(
    out: Path | None, device_context: DeviceContext, state: StoredResumeState, config: TrainConfig, resume: bool
) -> Iterator[Path]:
    """Yield `out`, or a new directory in runs/, locked by the main process.

    If the block fails and there is nothing to resume, the directories that were created for it are removed.
    """
    path = (out or _DEFAULT_PARENT).absolute()
    new_directories = [parent for parent in (path, *path.parents) if not parent.exists()]
    directory = out or _create_run_directory(device_context)
    if not device_context.is_main_process:
        yield directory
        return
    try:
        with _lock_run_directory(directory, state, config, resume):
            yield directory
    except BaseException:
        for new_directory in new_directories if out else [directory, *new_directories]:
            with suppress(OSError):  # it is not empty
                new_directory.rmdir()
        raise


@contextmanager
def _lock_run_directory(directory: Path, state: StoredResumeState, config: TrainConfig, resume: bool) -> Iterator[None]:
    """Lock `directory` for training. Write `started.json` or, if it exists, check that `state` matches it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / _LOCK_FILE, blocking=False))
        except Timeout as error:
            message = f"Another command is training in {directory}. Wait for it, or choose another --out."
            raise UserError(message) from error
        check_output_directory(directory, resume)
        if (directory / RESUME_FILE).exists():
            _check_resume_state(directory, state, config)
        else:
            with suppress(PermissionError):  # an empty directory that another user owns
                directory.chmod(0o700)
            write_json(directory / RESUME_FILE, state.model_dump())
        try:
            yield
        except BaseException:
            if not _has_progress(directory):  # the corrected command needs the directory to be empty
                remove_checkpoints(directory)
                remove_curves(directory)
                (directory / RESUME_FILE).unlink()
            raise


def _has_progress(directory: Path) -> bool:
    """Return whether `directory` has a checkpoint, or any of a run's own files.

    A frozen encoder's copy, in a subdirectory of the checkpoints, is written before the first step and does not count.
    """
    return any(
        any(path.glob("*.safetensors")) if path.name.startswith(CHECKPOINT_DIRECTORY) else path.name != RESUME_FILE
        for path in directory.glob("[!.]*")
        if path.name not in (CURVES_FILE, TENSORBOARD_DIRECTORY)
    )


def remove_checkpoints(directory: Path) -> None:
    for path in directory.glob(f"{CHECKPOINT_DIRECTORY}*"):
        shutil.rmtree(path, ignore_errors=True)


def flatten_resume_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that must not change, as JSON values. The device and plugin paths may change."""
    settings = {key: value for key, value in config.model_dump(mode="json").items() if PART_BY_SETTING[key] != "device"}
    return flatten_settings(settings | {"modality": config.data.modality_names})


def build_resume_state(plan: TrainingPlan, init_directory: Path | None) -> StoredResumeState:
    """Hash content, not paths, so that a run resumes on another machine and with another cache."""
    data_hashes: dict[str, str] = {}
    for fold in plan.folds:
        experiment, suffix = plan.get_experiment(fold), "" if fold is None else f" in fold {fold}"
        data_hashes |= {key + suffix: value for key, value in _hash_data(experiment).items()}
    settings = flatten_resume_settings(experiment.spec.config)
    settings["init"] = init_directory and hash_values(read_json(init_directory / RUN_MANIFEST_FILE))
    settings["pretrained_weights"] = hash_pretrained_weights(plan.config) if plan.uses_pretraining else None
    return StoredResumeState.from_runtime({"format": RUN_FORMAT, "settings": settings, "data_hashes": data_hashes})


def _hash_data(experiment: Experiment) -> dict[str, str]:
    samples = experiment.inputs.samples
    data = {
        "stays": experiment.inputs.cohort.stays["stay_id"].tolist(),
        "splits": experiment.splits.tolist(),
        "labels": experiment.targets.tolist(),
        "facts": samples.get_facts(),
        **{f"pictures or texts of {name}": samples.get_hashes(name) for name in samples.modality_names},
    }
    if (hours := experiment.inputs.cohort.hours) is not None:
        data["cut-offs"] = hours.tolist()
    return {key: hash_values(values) for key, values in data.items()}


def _check_resume_state(directory: Path, current: StoredResumeState, config: TrainConfig) -> None:
    stored = _read_resume_state(directory)
    # A setting that was added after the run started counts as its default under the run's preset and model.
    defaults = flatten_resume_settings(resolve_config(config.get_settings(("preset", "model", "modality"))))
    defaults["text.legacy"] = defaults["legacy_timelines"] = defaults["legacy_plugins"] = stored.format == 1
    defaults["text.facts"] |= stored.format == 1
    defaults["use_concepts"] = stored.format > 1
    old, new = defaults | stored.settings, current.settings
    differences = [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    differences += [
        f"the data's {key.replace('pictures or', 'images or')} differ"
        for key, stored_hash in stored.data_hashes.items()
        if stored_hash != current.data_hashes.get(key)
    ]
    if differences:
        raise UserError(
            f"Cannot resume {directory}: {'; '.join(differences[:_MAX_LISTED_DIFFERENCE_COUNT])}. "
            "Use the same settings and data, or start a new run with another --out."
        )
