"""`vitimm ensemble`"""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.api.arguments import StrPath
from vitimm_core.api.summaries import print_results
from vitimm_core.data.cohort import build_cutoff
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.errors import UserError
from vitimm_core.evaluation.ensemble_weights import fit_ensemble_weights
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.report import write_report
from vitimm_core.runs.input_options import OneOrMoreNames
from vitimm_core.runs.manifest import RunManifest
from vitimm_core.runs.pooling import average_seeds, pool_calibrations
from vitimm_core.runs.results import read_evaluation_result, write_results
from vitimm_core.runs.run import Run
from vitimm_core.runs.seen_patients import SeenStays, read_test_stays, write_seen_stays
from vitimm_core.storage.files import write_directory_atomically
from vitimm_core.storage.schemas.run import MEMBERS_DIRECTORY
from vitimm_core.tasks.calibration import Calibration

_KEY_COLUMNS = ("stay_id", "hours", "split", "fold")


def ensemble(runs: Sequence[Run | StrPath], *, out: StrPath, modality: OneOrMoreNames = ()) -> Run:
    """Combine `runs` into an ensemble in the directory `out`, and return it as a run.

    The members' weights are fitted on their validation stays. Cross-validated runs have none, and get equal weights.
    `modality` names the members' loose plugins, as NAME=FILE.py.
    """
    members, output_directory = [Run(run) for run in runs], Path(out)
    if len(members) < 2:
        raise UserError(f"An ensemble needs at least two runs, but got {len(members)}.")
    member_results = [average_seeds(read_evaluation_result(member.folder)) for member in members]
    for first, second in permutations(zip(members, member_results, strict=True), 2):
        _check_members_are_compatible(*first, *second)
    weights, result = _combine_results(member_results, output_directory.resolve().name)
    with write_directory_atomically(output_directory) as directory:
        for index, member in enumerate(members):
            shutil.copytree(member.folder, directory / MEMBERS_DIRECTORY / str(index), ignore=_list_ignored_names)
        write_results(result, directory)
        write_seen_stays(directory, read_test_stays(members[0].folder), [member.folder for member in members])
        write_report(result, directory)
        RunManifest(notices=result.notices, calibration=result.calibration, weights=weights).save(directory)
    print_results(result, output_directory)
    return Run(output_directory, modality)


def _combine_results(results: list[EvaluationResult], run_name: str) -> tuple[list[float], EvaluationResult]:
    """Return the members' weights and the ensemble's result. All `results` have the same stays, splits and targets."""
    task, targets = results[0].task, results[0].targets
    is_val, is_train = ((results[0].stays["split"] == split).to_numpy() for split in ("val", "train"))
    member_logits = [task.convert_to_logits(result.scores) for result in results]
    if "fold" in results[0].stays:  # every row is a test row, so nothing may be fitted
        weights = [1 / len(results)] * len(results)
        logits = np.tensordot(weights, member_logits, 1)
        combined = replace(results[0], scores=task.convert_to_scores(logits))
        calibration = pool_calibrations(combined, [result.calibration for result in results])
    else:
        val_targets = np.where(task.has_both_classes(targets[is_val]), targets[is_val], np.nan)
        weights = fit_ensemble_weights(task, [logits[is_val] for logits in member_logits], val_targets)
        logits = np.tensordot(weights, member_logits, 1)
        calibration = Calibration.fit(task, logits[is_val], targets[is_val], (logits[is_train], targets[is_train]))

    def score_without(name: str) -> np.ndarray:
        masked_logits = [task.convert_to_logits(result.ablation_scores.get(name, result.scores)) for result in results]
        return calibration.compute_scores(np.tensordot(weights, masked_logits, 1))

    descriptions = [
        f"{weight:.0%}: {result.model_description}" for weight, result in zip(weights, results, strict=True)
    ]
    present = pd.concat([result.modality_presence for result in results], axis=1)
    return weights, replace(
        results[0],
        name=run_name,
        model_description=f"An ensemble of {len(results)} runs' logits. {' '.join(descriptions)}",
        calibration=calibration,
        scores=calibration.compute_scores(logits),
        ablation_scores={name: score_without(name) for result in results for name in result.ablation_scores},
        modality_presence=present.loc[:, ~present.columns.duplicated()],
        notices=list(dict.fromkeys(notice for result in results for notice in result.notices)),
        warnings=list(dict.fromkeys(warning for result in results for warning in result.warnings)),
        settings=_merge_member_settings([result.settings for result in results]),
        history=[],
        dropped=_merge_dicts(result.dropped for result in results),
        latest_hours=_merge_dicts(result.latest_hours for result in results),
        versions=_merge_dicts(result.versions for result in results),
    )


def _merge_dicts(mappings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def _merge_member_settings(member_settings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the settings on which all members agree, then the others as `member N.KEY`."""
    first = member_settings[0]
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in member_settings)}
    return shared | _merge_dicts(
        {f"member {number}.{key}": value for key, value in settings.items() if key not in shared}
        for number, settings in enumerate(member_settings, 1)
    )


def _list_ignored_names(directory: str, names: list[str]) -> list[str]:
    """A symbolic link could point to any file, and a hidden directory may be the ensemble that is being written."""
    return [name for name in names if name.startswith(".") or Path(directory, name).is_symlink()]


def _check_members_are_compatible(
    first: Run, first_result: EvaluationResult, second: Run, second_result: EvaluationResult
) -> None:
    prefix = f"Cannot combine {first.folder} and {second.folder}"
    if not first.task.has_same_outputs(second.task):
        raise UserError(f"{prefix}: they predict different labels.")
    if first.config.training.fold_count != second.config.training.fold_count:
        raise UserError(f"{prefix}: their --folds differ. Train both with the same --folds, or both without.")
    if not first.is_cross_validated:  # on the same folds, no member has seen the stays that it was tested on
        seen_stays = SeenStays.from_identities(first.folder, read_test_stays(second.folder))
        seen_stays.print_decisions()
        if seen_count := seen_stays.is_seen.sum():
            raise UserError(
                f"{prefix}: the first was trained or tuned on the patients of {seen_count} of the second's test stays. "
                "Train both on the same splits."
            )
    if not first_result.stays.filter(_KEY_COLUMNS).equals(second_result.stays.filter(_KEY_COLUMNS)):
        raise UserError(f"{prefix}: their stays or splits differ. Train both on the same cohort and splits.")
    if not np.array_equal(first_result.targets, second_result.targets, equal_nan=True):
        raise UserError(f"{prefix}: the same stays have different labels in them.")
    if _get_visibility_rules(first) != _get_visibility_rules(second):
        raise UserError(
            f"{prefix}: their cut-off, allowed leak, facts or excluded variables differ. Train both with the same."
        )


def _get_visibility_rules(run: Run) -> tuple[Cutoff, list[str]]:
    spec = run.reference_model.spec
    return replace(build_cutoff(spec.config, spec.fact_columns), is_legacy=False), spec.excluded_variables
