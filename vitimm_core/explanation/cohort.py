"""Aggregate the attributions of many stays."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vitimm_core.console import track_progress
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import MIN_CELL_SIZE
from vitimm_core.explanation.ablation import Effects, compute_ablation_effects
from vitimm_core.modalities.inputs import CohortInputs
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.runs.run import Run
from vitimm_core.runs.seen_patients import SeenStays, read_test_stays
from vitimm_core.runs.sharing import is_shared_run
from vitimm_core.runs.trained_model import TrainedModel

_OUT_OF_FOLD = "the run's stays, each out of fold"


@dataclass
class CohortExplanation:
    """Mean effects over `stay_count` stays. A feature group's effect is 0 in a stay where it was not measured."""

    run: Run
    output_index: int
    population: str
    """A description of the stays, such as "the run's test split"."""
    stay_count: int
    min_patient_count: int
    """A feature group that fewer patients have is omitted."""
    effects: Effects
    """The mean absolute effects."""
    mean_signed_effects: Effects
    cutoff_hours: float | None
    """The cut-off of all the samples, or None if they differ. Hours then count from each sample's own cut-off."""


def explain_cohort(
    run: Run, inputs: Mapping[TrainedModel, CohortInputs], output_index: int | None, max_stay_count: int
) -> CohortExplanation:
    """Average the effects over at most `max_stay_count` held-out stays of `inputs`, which has one sample a stay.

    If `output_index` is None, the task selects the output from the mean scores.
    """
    min_patient_count, first_inputs = MIN_CELL_SIZE, inputs[run.reference_model]
    indices, population = select_held_out_stays(run, first_inputs)
    if len(indices) > max_stay_count:
        indices = np.random.default_rng(0).permutation(indices)[:max_stay_count]
        population = f"a random sample of {population}"
    patient_ids = first_inputs.cohort.stays["subject_id"].to_numpy()
    if (patient_count := len(set(patient_ids[indices]))) < min_patient_count:
        raise UserError(
            f"A cohort explanation needs at least {min_patient_count} patients, but there are {patient_count} in "
            f"{population}. Give more data or a larger --max-stays, or explain one stay with --stay ID."
        )
    if output_index is None and len(run.task.outputs) > 1:
        scores = run.score_samples(lambda model: inputs[model].samples.select_samples(indices))
        output_index = run.task.select_top_output(scores.mean(0))
    output_index, effects_by_group, patients_by_group = output_index or 0, defaultdict(list), defaultdict(set)
    stay_ids = first_inputs.cohort.stays["stay_id"].to_numpy()
    fold_by_stay = _read_folds(run) if population.endswith(_OUT_OF_FOLD) else {}
    for index in track_progress(indices, len(indices), "Explaining stays"):
        stay_run = run.select_fold(fold_by_stay[stay_ids[index]]) if fold_by_stay else run
        samples = {model: inputs[model].samples[index] for model in stay_run.models}
        for stay_group, effect in compute_ablation_effects(stay_run, samples, output_index)[1].items():
            effects_by_group[group := stay_group.remove_stay_details()].append(effect)
            patients_by_group[group].add(patient_ids[index])
    groups = [group for group in effects_by_group if len(patients_by_group[group]) >= min_patient_count]
    absolute_means = {group: np.abs(effects_by_group[group]).sum(0) / len(indices) for group in groups}
    signed_means = {group: np.sum(effects_by_group[group], 0) / len(indices) for group in groups}
    hours = np.unique(first_inputs.cutoff.resolve_hours(first_inputs.cohort.rows, first_inputs.cohort.hours))
    cutoff_hours = float(hours[0]) if len(hours) == 1 else None
    return CohortExplanation(
        run, output_index, population, len(indices), min_patient_count, absolute_means, signed_means, cutoff_hours
    )


def _read_folds(run: Run) -> dict[str, int]:
    stays = read_evaluation_result(run.folder).stays
    return dict(zip(stays["stay_id"], stays["fold"], strict=True))


def select_held_out_stays(run: Run, inputs: CohortInputs) -> tuple[np.ndarray, str]:
    """Return the indices in `inputs` of the held-out stays, and a description of them.

    They are the run's test stays if `inputs` has all of those, and otherwise the stays of all unseen patients.
    For a cross-validated run, they are any of its own stays.
    """
    seen_stays = SeenStays.from_cohort(run, inputs.cohort, inputs.cutoff)
    if is_shared_run(run.folder):
        suffix = " that the run has not seen" if seen_stays.is_seen.any() else ""
        return np.flatnonzero(~seen_stays.is_seen), f"the given stays{suffix}"
    if run.is_cross_validated and seen_stays.is_test_stay.any():
        return np.flatnonzero(seen_stays.is_test_stay), _OUT_OF_FOLD
    if seen_stays.is_test_stay.sum() == len(read_test_stays(run.folder).stays):
        return np.flatnonzero(seen_stays.is_test_stay), "the run's test split"
    seen_stays.print_decisions()
    return np.flatnonzero(~seen_stays.is_seen), "the patients that the run has not seen"
