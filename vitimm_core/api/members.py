"""Trains the members of a run with several folds or seeds. `--resume` skips those that have finished."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from vitimm_core.api.fitting import evaluate_model, fit_model
from vitimm_core.console import print_message
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.runs.manifest import RunManifest
from vitimm_core.runs.pooling import pool_results, tag_member_result
from vitimm_core.runs.results import read_evaluation_result, write_evaluation_result
from vitimm_core.storage.schemas.run import MEMBERS_DIRECTORY, RUN_MANIFEST_FILE, TEXT_DIRECTORY
from vitimm_core.storage.shared_files import share_directory
from vitimm_core.training.plan import Member, TrainingPlan
from vitimm_core.training.run_directory import CHECKPOINT_DIRECTORY

if TYPE_CHECKING:
    from vitimm_core.models.common.device_context import DeviceContext

_RESULTS_DIRECTORY = f"{CHECKPOINT_DIRECTORY}-results"


def fit_members(
    plan: TrainingPlan, device_context: DeviceContext, directory: Path, init_directory: Path | None, notices: list[str]
) -> tuple[EvaluationResult, RunManifest] | None:
    """Fit, test and save each unfinished member. The main process returns the run's result and manifest."""
    pending = [
        (index, member)
        for index, member in enumerate(plan.members)
        if not (_get_member_directory(directory, index) / RUN_MANIFEST_FILE).exists()
    ]
    device_context.barrier()
    if finished_count := len(plan.members) - len(pending):
        print_message(f"{finished_count} of {len(plan.members)} models have already finished.")
    for index, member in pending:
        print_message(f"Model {index + 1} of {len(plan.members)}: {_format_member(member)}.")
        experiment = plan.get_experiment(member.fold).replace_seed(member.seed)
        checkpoint_directory = directory / f"{CHECKPOINT_DIRECTORY}-{index}"
        model = fit_model(experiment, device_context, checkpoint_directory, init_directory)
        result = tag_member_result(evaluate_model(model, experiment, directory.resolve().name, notices), *member)
        device_context.barrier()
        if device_context.is_main_process:
            (member_directory := _get_member_directory(directory, index)).mkdir(parents=True, exist_ok=True)
            model.estimator.save(member_directory)
            # A tokenizer saves the padding and truncation of its last call, which every call sets anew.
            share_directory(member_directory, TEXT_DIRECTORY, ignored_file_name="tokenizer.json")
            write_evaluation_result(result, directory / _RESULTS_DIRECTORY / str(index))
            manifest = RunManifest(notices=notices, calibration=model.calibration, spec=model.estimator.spec)
            manifest.save(member_directory)
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
        del model  # frees the GPU's memory before the next member measures it
        device_context.barrier()
    return _pool_members(plan, directory) if device_context.is_main_process else None


def _pool_members(plan: TrainingPlan, directory: Path) -> tuple[EvaluationResult, RunManifest]:
    """Store the members' common weights once. Return their pooled result, and the run's manifest."""
    indices, cohort = range(len(plan.members)), plan.labelled.cohort
    member_directories = [_get_member_directory(directory, index) for index in indices]
    if all(any(path.glob("*.safetensors")) for path in member_directories):  # trees on charts have no tensors
        from vitimm_core.models.common.weights import share_weights

        share_weights(member_directories, directory)
    results = [read_evaluation_result(directory / _RESULTS_DIRECTORY / str(index)) for index in indices]
    result = pool_results(results, cohort.dataset.stays["stay_id"])
    if plan.stay_folds is not None:  # a member's flow also counts the training samples outside its subsample
        result.cohort_flow, result.sample_flow = list(cohort.flow), list(cohort.sample_flow)
    weights, folds = [1 / len(indices)] * len(indices), [member.fold for member in plan.members]
    return result, RunManifest(
        notices=result.notices, calibration=result.calibration, weights=weights, member_folds=folds
    )


def _get_member_directory(directory: Path, index: int) -> Path:
    return directory / MEMBERS_DIRECTORY / str(index)


def _format_member(member: Member) -> str:
    return f"seed {member.seed}" if member.fold is None else f"fold {member.fold}, seed {member.seed}"
