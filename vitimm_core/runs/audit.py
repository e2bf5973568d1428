"""The rows of the report's leak audit, and the warnings that precede its metrics."""

from collections.abc import Callable

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.data.reading import BLANK_PATIENT_IDS
from vitimm_core.evaluation.result import UNKNOWN, AuditCheck, EvaluationResult
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.label_screening import (
    MIN_PREDICTIVE_ASSOCIATION,
    LabelScreening,
    format_best_association,
    measure_associations,
)

_MIN_CLASS_PATIENT_COUNT = 10
_MIN_SUSPICIOUS_ASSOCIATION = 0.9
_MAX_LISTED_COUNT = 8


def has_patient_ids(dataset: PreparedDataset) -> bool:
    """Return whether the data identifies patients. If the manifest does not say, the ids show it."""
    return bool(dataset.manifest.has_patient_ids or dataset.stays["subject_id"].ne(dataset.stays["stay_id"]).any())


def list_audit_checks(cohort: Cohort, duplicates: Duplicates, screening: LabelScreening) -> list[AuditCheck]:
    """Return the audit rows for `cohort`. A row's value is `UNKNOWN` where the data does not allow the check."""
    manifest, checks = cohort.dataset.manifest, list[AuditCheck]()
    if blank_id_count := manifest.dropped.get(BLANK_PATIENT_IDS):
        checks.append(("Patients in two splits", "Among the stays with a blank patient id", UNKNOWN))
        checks.append(("Patients in two splits", "Stays in the data with a blank patient id", blank_id_count))
    if manifest.timed:
        stays = cohort.dataset.stays.iloc[cohort.stay_rows]
        missing_end_count = 0 if manifest.stays_reach_cutoff else int(stays["end_hours"].isna().sum())
        title = "Stays in the cohort that ended before the cut-off"
        checks.append(("Times", title, UNKNOWN if missing_end_count else 0))
        if missing_end_count:
            checks.append(("Times", "Stays with no end time", missing_end_count))
        if manifest.event_count:
            extent = {True: "some or all", False: "none", None: UNKNOWN}[manifest.has_result_times]
            checks.append(("Times", "Events that state when they became known", extent))
    checks += [("Duplicates", title, count) for title, count in duplicates.count_stays(cohort.stay_rows).items()]
    if cohort.dataset.studies["path"].fillna("").ne("").any():
        checks.append(("Duplicates", "Stays with a resized, edited or lossy copy of another patient's file", UNKNOWN))
    return checks + [("Copies of the label", name, "left out") for name in screening.copies]


def list_warnings(
    task: Task, splits: np.ndarray, targets: np.ndarray, patient_groups: np.ndarray, screening: LabelScreening
) -> list[str]:
    """Return the warnings that need no model. `splits`, `targets` and `patient_groups` have a row for each stay."""
    copies = [f"'{name}' {reason}" for name, reason in screening.copies.items()]
    warnings = [f"Left out of the inputs: {_join_truncated(copies)}."] if copies else []
    warnings += _describe_predictive_inputs(screening.predictive_inputs)
    if (is_train := splits == "train").any():
        warnings += _describe_rare_classes(task, targets[is_train], patient_groups[is_train])
    return warnings + task.describe_validation_warnings(targets[splits == "val"])


def list_modality_leakage_warnings(
    result: EvaluationResult, test_indices: np.ndarray, score_modality: Callable[[str], np.ndarray]
) -> list[str]:
    """Return a warning if the model almost determines the test labels from a single modality.

    `score_modality` returns the scores at `test_indices` from the named modality alone. It costs a prediction pass, so
    it is called only if the full model's AUROC or rank correlation reaches `_MIN_SUSPICIOUS_ASSOCIATION`.
    """
    patient_codes = np.unique(result.patient_groups[test_indices], return_inverse=True)[1]

    def compute_associations(scores: np.ndarray) -> np.ndarray:
        return measure_associations(result.task, scores, result.targets[test_indices], patient_codes, min_z_score=3.0)

    if compute_associations(result.scores[test_indices]).max() < _MIN_SUSPICIOUS_ASSOCIATION:
        return []
    associations_by_name = {
        name: format_best_association(result.task, associations)
        for name in result.modality_presence.columns
        if (associations := compute_associations(score_modality(name))).max() >= MIN_PREDICTIVE_ASSOCIATION
    }
    return _describe_predictive_inputs(associations_by_name)


def _describe_predictive_inputs(associations_by_name: dict[str, str]) -> list[str]:
    if not associations_by_name:
        return []
    names = _join_truncated([f"'{name}' ({text})" for name, text in associations_by_name.items()])
    subject = "it is" if len(associations_by_name) == 1 else "they are"
    return [
        f"Possible label leakage. Almost determines the label on its own: {names}. Check that {subject} known before "
        "the cut-off, not recorded because of the outcome, and not an edited copy of another patient's data."
    ]


def _describe_rare_classes(task: Task, train_targets: np.ndarray, patient_groups: np.ndarray) -> list[str]:
    warnings = []
    for class_name, masks in task.build_class_masks(train_targets).items():
        names = [
            f"'{name}'"
            for name, mask in zip(task.outputs, masks.T, strict=True)
            if len(set(patient_groups[mask])) < _MIN_CLASS_PATIENT_COUNT
        ]
        if names:
            warnings.append(
                f"Training has fewer than {_MIN_CLASS_PATIENT_COUNT} {class_name} patients for "
                f"{_join_truncated(names)}. The model can memorize so few patients, and its metrics are unreliable."
            )
    return warnings


def _join_truncated(items: list[str]) -> str:
    remainder = [f"and {len(items) - _MAX_LISTED_COUNT} more"] if len(items) > _MAX_LISTED_COUNT else []
    return "; ".join(items[:_MAX_LISTED_COUNT] + remainder)
