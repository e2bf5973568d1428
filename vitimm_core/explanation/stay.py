"""Compute the explanation of one stay."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import BadFile
from vitimm_core.explanation import attention
from vitimm_core.explanation.ablation import Effects, SamplesByModel, compute_ablation_effects
from vitimm_core.explanation.cutoffs import select_samples_at_risk, select_trained_cutoffs
from vitimm_core.runs.run import Run
from vitimm_core.runs.seen_patients import SeenStays
from vitimm_core.stay import Stay
from vitimm_core.tasks.cohort_rules import apply_cohort_rules
from vitimm_core.tasks.subsampling import select_evenly

_MAX_EARLIER_CUTOFF_COUNT = 400
_NEIGHBOR_COUNT = 100


@dataclass
class StayExplanation:
    """The score of one stay for the output `output_index`, with its attributions and attention."""

    run: Run
    stay: Stay
    samples: SamplesByModel
    output_index: int
    score: float
    effects: Effects
    scores_by_hour: dict[float, float | None]
    """The score at each of the run's cut-offs up to `stay.cutoff`, or None if a file that it needs is unreadable.
    Empty if the data has no times."""
    cautions: list[str]
    attention_maps: list[attention.AttentionMap] = field(default_factory=list)
    weighted_texts: list[attention.WeightedText] = field(default_factory=list)


def explain_stay(
    run: Run, dataset: PreparedDataset, row: int, output_index: int | None, hours: float | None = None
) -> StayExplanation:
    """Explain the stay in `row` of `dataset.stays` at the cut-off `hours`; by default, at its last.

    If `output_index` is None, the task selects the output.
    """
    cohort = select_trained_cutoffs(run, replace(Cohort.from_dataset(dataset), rows=np.array([row])))
    cutoff_hours = run.cutoff.resolve_hours(cohort.rows, cohort.hours)
    hours = float(cutoff_hours.max(initial=run.cutoff_range[0]) if hours is None else hours)
    (stay,) = iter_visible_stays(dataset, [row], run.cutoff, np.array([hours]))
    samples = {model: model.build_sample(stay) for model in run.models}
    scores, effects = compute_ablation_effects(run, samples, output_index)
    output_index = run.task.select_top_output(scores) if output_index is None else output_index
    score = float(scores[output_index])
    scores_by_hour: dict[float, float | None] = {}
    if dataset.manifest.timed:
        earlier_hours = select_evenly(cutoff_hours[cutoff_hours < hours], _MAX_EARLIER_CUTOFF_COUNT)
        scores_by_hour = _score_cutoffs(run, dataset, row, earlier_hours, output_index) | {hours: score}
    cautions = _list_cautions(run, dataset, row, hours, samples)
    explanation = StayExplanation(run, stay, samples, output_index, score, effects, scores_by_hour, cautions)
    if model := attention.find_attention_model(run):
        explanation.attention_maps = attention.compute_attention_maps(model, samples[model], output_index, effects)
        explanation.weighted_texts = attention.compute_word_attention(model, samples[model])
    return explanation


def _score_cutoffs(
    run: Run, dataset: PreparedDataset, row: int, hours: np.ndarray, output_index: int
) -> dict[float, float | None]:
    scores: dict[float, float | None] = dict.fromkeys(hours.tolist())
    samples: dict[float, SamplesByModel] = {}
    for stay in iter_visible_stays(dataset, np.full(len(hours), row), run.cutoff, hours):
        with suppress(BadFile):
            samples[stay.cutoff] = {model: model.build_sample(stay) for model in run.models}
    if samples:
        values = run.score_samples(lambda model: [item[model] for item in samples.values()])
        scores |= zip(samples, values[:, output_index].tolist(), strict=True)
    return scores


def _meets_cohort_rules(run: Run, dataset: PreparedDataset, row: int, hours: float) -> bool:
    cohort, rules = Cohort.select_eligible_stays(dataset, hours), run.config.data.cohort_rules
    cohort = cohort.expand_stays("Samples", np.array([row]), np.array([hours]))
    if len(cohort.rows):
        cohort = apply_cohort_rules(cohort, rules, run.cutoff, run.task.columns, rules, allows_future=False)
    return bool(len(select_samples_at_risk(run, cohort).rows))


def _list_cautions(run: Run, dataset: PreparedDataset, row: int, hours: float, samples: SamplesByModel) -> list[str]:
    # One stay cannot show whether a matching patient id is a coincidence, so the adjacent rows are compared too.
    rows = np.arange(max(row - _NEIGHBOR_COUNT, 0), min(row + _NEIGHBOR_COUNT, len(dataset.stays)))
    seen_stays = SeenStays.from_cohort(run, replace(Cohort.from_dataset(dataset), rows=rows), run.cutoff)
    present_names = {name for sample in samples.values() for name in sample.present_names}
    missing_names = [name for name in run.modality_names if name not in present_names]
    has_required_modalities = set(missing_names).isdisjoint(run.config.data.required_modalities)
    is_eligible = has_required_modalities and _meets_cohort_rules(run, dataset, row, hours)
    conditions = {
        "This stay does not meet the run's cohort rules (it may, for example, have ended or had its outcome "
        f"by hour {hours:g}), so the model was not trained on stays like it.": not is_eligible,
        "The model was trained or tuned on this patient, so its prediction may look better than it would "
        "for a new one.": seen_stays.is_seen[row - rows[0]],
        f"Not available for this stay: {', '.join(missing_names)}.": missing_names,
    }
    return [caution for caution, applies in conditions.items() if applies]
