"""`vitimm evaluate`"""

from pathlib import Path
from typing import Any

import numpy as np

from vitimm_core.api.arguments import STUDY_SETTINGS, CommandArguments, DataArgument, StrPath
from vitimm_core.api.inference import (
    build_inputs,
    open_data_for_run,
    resolve_cutoffs,
    resolve_outcome_config,
    select_cohort,
)
from vitimm_core.api.summaries import print_cohort_counts, print_results
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.data.fingerprints import Fingerprints
from vitimm_core.data.label_values import compute_unlabelled_mask
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import UNKNOWN
from vitimm_core.report import write_report
from vitimm_core.runs.collect import add_ablations, build_evaluation_result
from vitimm_core.runs.identities import StayIdentities
from vitimm_core.runs.input_options import OneOrMoreNames, RenameArgument
from vitimm_core.runs.results import read_evaluation_result, write_results
from vitimm_core.runs.run import Run, open_run
from vitimm_core.runs.seen_patients import compute_seen_mask
from vitimm_core.runs.sharing import OVERLAP_NOTICE
from vitimm_core.storage.files import check_directory_is_empty, read_json, write_directory_atomically
from vitimm_core.storage.schemas.run import METRICS_FILE
from vitimm_core.tasks.label_columns import infer_label_columns, resolve_label_columns
from vitimm_core.tasks.label_screening import LabelScreening, screen_inputs
from vitimm_core.tasks.outcomes import apply_outcome, resolve_outcome_label

_OVERLAP_TOPIC = "Patients that the run was trained or tuned on"


def evaluate(
    run: Run | StrPath,
    data: DataArgument = None,
    *,
    out: StrPath,
    hours: float | None = None,
    every: float | None = None,
    modality: OneOrMoreNames = (),
    without: OneOrMoreNames = (),
    rename: RenameArgument = (),
    same_unit: OneOrMoreNames = (),
    device: str = "auto",
    **flags: Any,
) -> dict[str, Any]:
    """Score `run` on the labelled `data`, write the metrics and the report to the directory `out`; return the metrics.

    Patients that the run was pretrained, trained or tuned on are excluded. With `splits`, so are all stays outside its
    test split. `label` names the outcome if `data` has another name for it. A run's `outcome` is derived again; its
    file must be named again. The other keywords are as in `predict`.
    """
    run, output_directory = open_run(run, modality, device).with_options(without, rename, same_unit), Path(out)
    check_directory_is_empty(output_directory)
    arguments = CommandArguments.parse(data=data, **flags)
    arguments.restrict_settings("evaluate", "label", "task", "subgroup", *STUDY_SETTINGS)
    config, outcome_config = arguments.build_config(), resolve_outcome_config(run, arguments.setting_values)
    outcome_label = resolve_outcome_label(outcome_config)
    sample_config = resolve_cutoffs(run, hours, every)
    dataset = open_data_for_run(arguments, run, sample_config)
    has_own_labels = config.task.labels or config.task.name
    label_columns = resolve_label_columns(dataset, config) if has_own_labels else run.task.columns
    if run.is_portable and not (has_own_labels or outcome_label):
        label_columns = infer_label_columns(dataset, config, run.task.columns)
    label_columns = [outcome_label] if outcome_label else label_columns
    if len(label_columns) != len(run.task.columns):
        raise UserError(f"The run predicts {', '.join(run.task.columns)}. Give one --label for each, in order.")

    def encode_targets(cohort: Cohort) -> np.ndarray:
        return run.task.encode_targets(
            cohort.get_columns(label_columns), dataset.manifest.ingest_options.positive_classes
        )

    cutoff, cohort = run.cutoff, select_cohort(run, dataset, sample_config, arguments=arguments)
    cohort = apply_outcome(cohort, outcome_config, cutoff).require_nonempty()
    if (run.config.task.outcome or run.is_portable) and label_columns != run.task.columns:
        warning = f"The run was trained for '{run.task.columns[0]}', and is tested against '{label_columns[0]}'."
        cohort = cohort.add_notes(warnings=[warning])
    fingerprints = Fingerprints.from_dataset(dataset, Cohort.select_eligible_stays(dataset, cutoff.hours).rows, cutoff)
    duplicates = Duplicates.from_fingerprints(dataset.stays, fingerprints)
    identities = StayIdentities.from_cohort(cohort, fingerprints, run.task, encode_targets(cohort))
    is_seen = compute_seen_mask(run.folder, identities, duplicates.get_groups(cohort.rows), cohort, cutoff)
    if (splits := arguments.load_splits(dataset)) is not None:
        is_test = splits.to_numpy()[cohort.rows] == "test"
        cohort, is_seen = cohort.exclude_stays("not in the test split", ~is_test), is_seen[is_test]
    seen_stay_count = len(np.unique(cohort.rows[is_seen]))
    if run.is_cross_validated and len(is_seen) and is_seen.all():
        raise UserError(
            f"{run.folder} was cross-validated, so it was trained or tuned on all these patients. Their out-of-fold "
            "metrics are in its report. Name other patients with --data."
        )
    cohort = cohort.exclude_stays("patient that the run was trained or tuned on", is_seen)
    cohort = cohort.exclude_stays("label unknown", compute_unlabelled_mask(cohort.get_columns(label_columns)))

    targets, task = encode_targets(cohort), run.task.model_copy(update={"columns": label_columns})
    inputs = build_inputs(run, cohort.require_nonempty())
    print_cohort_counts(cohort, duplicates, task, targets)
    screening = screen_inputs(cohort, cutoff, fingerprints.summaries, task, targets, duplicates.get_groups(cohort.rows))
    specs = [model.spec for model in run.models]
    result = build_evaluation_result(
        f"{run.folder.resolve().name} on other data",
        specs,
        list(inputs.values()),
        np.full(len(cohort.rows), "test"),
        targets,
        run.score_samples(lambda model: inputs[model].samples),
        run.calibration,
        run.get_notices(dataset) + run.input_options.notices,
        config.task.subgroups,
        duplicates,
        # The run is applied unchanged, so a copy of the label in this data is reported, not excluded.
        LabelScreening(predictive_inputs=screening.copies | screening.predictive_inputs),
    )
    add_ablations(result, specs, lambda transform: run.score_samples(lambda model: transform(inputs[model].samples)))
    can_check = OVERLAP_NOTICE not in run.get_notices()
    has_seen_ids = can_check and not run.is_portable and read_evaluation_result(run.folder).has_patient_ids
    are_patients_known = has_seen_ids and result.has_patient_ids
    result.checks += [
        (
            _OVERLAP_TOPIC,
            "Stays left out, known by their ids or their data",
            seen_stay_count or (0 if can_check else UNKNOWN),
        ),
        (_OVERLAP_TOPIC, "Other stays of the same patient ids", 0 if are_patients_known else UNKNOWN),
    ]
    with write_directory_atomically(output_directory) as temporary_directory:
        write_results(result, temporary_directory)
        write_report(result, temporary_directory)
    print_results(result, output_directory)
    return read_json(output_directory / METRICS_FILE)
