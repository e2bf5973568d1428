"""The tables of the leak audit and of the run's set-up."""

import math
from itertools import combinations
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np

from vitimm_core.evaluation.result import UNKNOWN, AuditCheck, EvaluationResult
from vitimm_core.report.cohort import build_split_masks
from vitimm_core.report.tables import Row, Table
from vitimm_core.tasks.small_cells import SmallCellSuppressor


def build_dropped_table(result: EvaluationResult, suppressor: SmallCellSuppressor) -> Table:
    counts = {reason: suppressor.suppress_count(count) for reason, count in result.dropped.items() if count}
    rows: list[Row] = [{"Reason": reason, "Count": count} for reason, count in counts.items()]
    return Table("dropped", "Rows, values and files that were not used", rows)


def build_leak_audit_table(result: EvaluationResult, suppressor: SmallCellSuppressor) -> Table:
    topic = "Each stay's last cut-off" if result.has_several_cutoffs else "The cut-off"
    checks: list[AuditCheck] = [(topic, subject, count) for subject, count in result.cutoff_counts.items()]
    for modality, hours in result.latest_hours.items():
        latest = UNKNOWN if np.any(result.modality_presence.get(modality, False)) else "none"
        if hours is not None and math.isfinite(hours):
            latest = _format_latest_hour(math.ceil(hours * 10) / 10, result)
        checks.append(("The latest time seen", modality, latest))
    for (first, first_mask), (second, second_mask) in combinations(build_split_masks(result).items(), 2):
        overlap = np.intersect1d(suppressor.patients[first_mask], suppressor.patients[second_mask])
        subject = f"{first} and {second.lower()}"
        checks.append(("Patients in two splits", subject, len(overlap) if result.has_patient_ids else UNKNOWN))
    if result.is_cross_validated:
        assignments = result.stays.filter(["seed", "fold"]).assign(patient=suppressor.patients).drop_duplicates()
        overlap_count = assignments[assignments.drop(columns="fold").duplicated()]["patient"].nunique()
        checks.append(("Patients in two splits", "Any two folds", overlap_count if result.has_patient_ids else UNKNOWN))
    checks += result.checks or [("Duplicates", "Stays with another patient's data", UNKNOWN)]
    rows: list[Row] = [
        {"Check": topic, "Of": subject, "Found": value if isinstance(value, str) else suppressor.suppress_count(value)}
        for topic, subject, value in checks
    ]
    note = "The data has no patient id, so each stay counts as a patient. If it has, add --column subject_id=NAME."
    note = "" if result.has_patient_ids else note
    return Table("leak_audit", "What was checked", rows, note, text_column_count=2, is_grouped=True)


def _format_latest_hour(hours: float, result: EvaluationResult) -> str:
    """Where the window slides, `hours` is relative to each sample's cut-off."""
    if not (result.has_several_cutoffs or result.settings.get("lookback") or result.settings.get("hours") == 0):
        return f"hour {hours:g}"
    return f"{abs(hours):g} h {'after' if hours > 0 else 'before'} the cut-off" if hours else "at the cut-off"


def build_columns_table(result: EvaluationResult) -> Table:
    rows: list[Row] = [
        {"Table": column["table"], "Column": column["header"], "Read as": column["role"]} for column in result.columns
    ]
    return Table("columns", "What each column was read as", rows, text_column_count=3, is_grouped=True)


def build_settings_table(result: EvaluationResult) -> Table:
    rows: list[Row] = [{"Setting": key, "Value": _format_setting(value)} for key, value in result.settings.items()]
    note = "An absolute path is shortened to its last component."
    return Table("settings", "Settings", rows, note, text_column_count=2)


def build_versions_table(result: EvaluationResult) -> Table:
    rows: list[Row] = [{"Package": name, "Version": version} for name, version in result.versions.items()]
    return Table("versions", "Versions", rows, text_column_count=2)


def _format_setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_setting, value))
    text = "" if value is None else str(value)
    for path in (PurePosixPath(text), PureWindowsPath(text)):
        if path.is_absolute():
            return f"…/{path.name}"
    return text
