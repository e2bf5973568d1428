"""Builds the `EvaluationResult` of a scored cohort, from which the report is written."""

import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.config.overrides import flatten_settings
from vitimm_core.config.parts import DataConfig
from vitimm_core.config.train import PART_BY_SETTING, TrainConfig
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.utility import add_utility
from vitimm_core.modalities.inputs import CohortInputs
from vitimm_core.modalities.samples import TEXT, SampleDataset
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.runs.audit import has_patient_ids, list_audit_checks, list_modality_leakage_warnings, list_warnings
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.label_screening import LabelScreening
from vitimm_core.tasks.outcomes.labels import collect_baseline_scores, get_onset_column
from vitimm_core.tasks.subsampling import select_evenly

_MAX_ABLATED_SAMPLE_COUNT = 20_000

type SampleTransform = Callable[[SampleDataset], SampleDataset]


def build_evaluation_result(
    name: str,
    specs: Sequence[ModelSpec],
    inputs: Sequence[CohortInputs],
    splits: np.ndarray,
    targets: np.ndarray,
    scores: np.ndarray,
    calibration: Calibration,
    notices: list[str],
    subgroup_columns: list[str],
    duplicates: Duplicates,
    screening: LabelScreening,
) -> EvaluationResult:
    """Return the result of a run on one cohort, without the ablations that `add_ablations` adds.

    `specs` and `inputs` have an item for each model of the run. `splits` has each stay's split name, and `targets` and
    `scores` are stays × outputs.
    """
    spec, shared_inputs = specs[0], inputs[0]  # the models agree on the task, the cohort, the facts and the cut-off
    cohort, dataset = shared_inputs.cohort, shared_inputs.cohort.dataset
    samples_by_modality = {name: item.samples for item in inputs for name in item.samples.modality_names}
    timed_names = samples_by_modality.keys() - dataset.untimed_study_kinds if dataset.manifest.timed else set()
    patient_groups = duplicates.get_groups(cohort.rows)
    result = EvaluationResult(
        name=name,
        model_description=" ".join(dict.fromkeys(spec.format_summary() for spec in specs)),
        source="synthetic" if dataset.manifest.synthetic else dataset.manifest.source,
        task=spec.task,
        calibration=calibration,
        stays=cohort.get_sample_keys("subject_id").assign(
            group=patient_groups, split=splits, **get_onset_column(cohort)
        ),
        facts=shared_inputs.facts,
        modality_presence=pd.DataFrame(
            {name: samples.get_present_mask(name) for name, samples in samples_by_modality.items()}
        ),
        subgroup_columns=cohort.get_columns(subgroup_columns).reset_index(drop=True),
        targets=targets,
        scores=scores,
        baseline_scores=collect_baseline_scores(cohort, splits),
        outcome_definition=list(cohort.notes.outcome_definition),
        cohort_flow=list(cohort.flow),
        sample_flow=list(cohort.sample_flow),
        dropped=_collect_dropped_counts(specs, inputs, targets),
        cutoff_rule=_describe_cutoff(spec.config, dataset),
        cutoff_counts={"Events withheld": 0, "Studies withheld": 0} | shared_inputs.audit_counts,
        latest_hours={
            name: samples.get_latest_hour(name) if name in timed_names else None
            for name, samples in samples_by_modality.items()
        },
        notices=notices,
        settings=_flatten_config(spec),
        versions=_collect_versions(specs),
        has_patient_ids=has_patient_ids(dataset),
        checks=[*list_audit_checks(cohort, duplicates, screening), *cohort.notes.checks],
        warnings=[*cohort.notes.warnings, *list_warnings(spec.task, splits, targets, patient_groups, screening)],
        columns=[column.model_dump(exclude={"note"}) for column in dataset.manifest.columns],
    )
    add_utility(result, cohort)
    return result


def add_ablations(
    result: EvaluationResult, specs: Sequence[ModelSpec], score_test_stays: Callable[[SampleTransform], np.ndarray]
) -> None:
    """Add to `result` the test scores with each modality masked in turn, and with all text masked.

    Also add a warning if one modality alone almost determines the label, which suggests leakage.
    `score_test_stays` applies a transform to the test samples, and returns their scores (stays × outputs).
    """
    test_indices = np.flatnonzero(result.stays["split"] == "test")
    subset = np.arange(len(test_indices))
    if "hours" in result.stays:
        subset = select_evenly(subset, _MAX_ABLATED_SAMPLE_COUNT)

    def score_subset(transform: SampleTransform) -> np.ndarray:
        return score_test_stays(lambda samples: transform(samples.select_samples(subset)))

    has_text = any(spec.text_modalities for spec in specs)
    for name in [*result.modality_presence.columns, *[TEXT] * has_text]:
        result.ablation_scores[name] = np.full(result.scores.shape, np.nan)
        result.ablation_scores[name][test_indices[subset]] = score_subset(methodcaller("mask_modalities", name))
    result.warnings += list_modality_leakage_warnings(
        result, test_indices[subset], lambda name: score_subset(methodcaller("isolate_modality", name))
    )


def _collect_dropped_counts(
    specs: Sequence[ModelSpec], inputs: Sequence[CohortInputs], targets: np.ndarray
) -> dict[str, int]:
    counts = {reason: count for item in inputs for reason, count in item.dropped_counts.items()}
    for fitted in (fitted for spec in specs for fitted in spec.modalities if isinstance(fitted.stats, dict)):
        plugin_counts = fitted.stats.get("dropped", {})
        counts |= {f"{fitted.name}: {reason}": count for reason, count in plugin_counts.items() if count}
    if unknown_label_count := int(np.isnan(targets).sum()):
        counts["unknown labels, masked"] = unknown_label_count
    return counts


def _describe_cutoff_hours(data: DataConfig) -> str:
    if data.label_times:
        return f"Each label's time is a cut-off, inclusive, from hour {data.hours:g} of the stay."
    if data.every:
        return f"The cut-offs are hour {data.hours:g} and every {data.every:g} hours to the end of the stay, inclusive."
    return f"The cut-off is hour {data.hours:g} of the stay, inclusive."


def _describe_cutoff(config: TrainConfig, dataset: PreparedDataset) -> list[str]:
    if not dataset.manifest.timed:
        return ["The data has no times, so there is no cut-off."]
    condition = "has happened and is known" if config.data.known == "storetime" else "has happened, known or not"
    untimed_kinds, delay = ", ".join(dataset.untimed_study_kinds), config.data.report_delay
    has_report = (dataset.studies["text"] != "") | bool(dataset.study_field_names)
    has_untimed_text = (dataset.studies["text_known_hours"].isna() & has_report).any()
    applicability_by_sentence = {
        _describe_cutoff_hours(config.data): True,
        f"A sample sees its last {config.data.window:g} hours, and older facts and diagnoses.": config.data.is_sliding,
        f"An event or a study is visible once it {condition}.": True,
        f"It does not apply to studies with no times: {untimed_kinds}.": untimed_kinds,
        "An interval, such as an infusion, is clipped at the cut-off and its amount prorated.": True,
        f"A report with no time of its own is known {delay:g} hours after its study.": has_untimed_text,
        "A study's fields are visible once its report is.": dataset.study_field_names,
        "The source skipped later rows as it read, and counted them as not used.": dataset.manifest.horizon,
    }
    return [sentence for sentence, is_applicable in applicability_by_sentence.items() if is_applicable]


def _flatten_config(spec: ModelSpec) -> dict[str, Any]:
    """Return the resolved settings under dotted keys. Loose plugins' paths are omitted: users share reports."""
    settings = spec.config.get_settings(PART_BY_SETTING.keys() - {"chart", "image", "options"})
    settings["modality"] = spec.config.data.modality_names
    for fitted in spec.modalities:
        settings[fitted.name] = fitted.options | (fitted.vision_config.model_dump() if fitted.vision_config else {})
    return flatten_settings(settings)


def _collect_versions(specs: Sequence[ModelSpec]) -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    versions |= {name: version(name) for name in ("vitimm-core", "torch", "timm", "transformers", "lightgbm")}
    return versions | {f"plugin {fitted.name}": fitted.origin for spec in specs for fitted in spec.modalities}
