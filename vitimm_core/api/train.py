"""`vitimm train`"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from vitimm_core.api.arguments import CommandArguments, DataArgument, StrPath
from vitimm_core.api.fitting import evaluate_model, fit_model
from vitimm_core.api.members import fit_members
from vitimm_core.api.summaries import print_cohort_counts, print_dropped_counts, print_results
from vitimm_core.api.unused_settings import find_unused_settings
from vitimm_core.console import print_message
from vitimm_core.data.cohort import list_notices
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.modalities.forking import run_when_idle
from vitimm_core.modalities.initial_scales import list_new_charts
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.pretraining_manifest import PretrainingManifest
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.registry import get_model_definition
from vitimm_core.runs.audit import list_warnings
from vitimm_core.runs.identities import StayIdentities
from vitimm_core.runs.manifest import RunManifest
from vitimm_core.runs.results import write_results
from vitimm_core.runs.run import Run
from vitimm_core.runs.seen_patients import compute_seen_mask, write_seen_stays
from vitimm_core.runs.sharing import resolve_text_encoder
from vitimm_core.runs.shipped import DEFAULT_HOURS, find_shipped_runs
from vitimm_core.sources.preparation import open_data
from vitimm_core.storage.pretraining import find_pretraining_directory, is_pretraining_directory
from vitimm_core.storage.schemas.run import RUN_MANIFEST_FILE
from vitimm_core.training.experiment import Experiment
from vitimm_core.training.labelled_cohort import LabelledCohort
from vitimm_core.training.plan import TrainingPlan
from vitimm_core.training.pretraining_overlap import PretrainingGuard
from vitimm_core.training.run_directory import (
    CHECKPOINT_DIRECTORY,
    build_resume_state,
    check_output_directory,
    is_format_1_run,
    open_run_directory,
    remove_checkpoints,
)
from vitimm_core.training.unused_weights import check_named_weights_suit_settings, list_unused_weights_messages

_INIT_SETTINGS = (
    "use_concepts",
    "legacy_plugins",
    "preset",
    "model",
    "chart",
    "image",
    "text",
    "options",
    "members",
    "hidden",
    "direct_facts",
    "hours",
    "every",
    "lookback",
)


def train(
    data: DataArgument = None,
    *,
    out: StrPath | None = None,
    resume: bool = False,
    init: Run | StrPath | None = None,
    **flags: Any,
) -> Run:
    """Train a model, test it once, write the run to the directory `out` (by default in runs/), and return it.

    `data` is a raw or prepared directory, or DataFrames by table name; by default, the synthetic cohort. `resume`
    continues from the checkpoint in `out`, and `init` is a run or a result of `pretrain` to start from. The other
    keywords are the flags of `vitimm train` and the settings of docs/settings.md:
    `train("my-data", modality=["clinical"], label="died", epochs=3, set={"chart.style": "lines"})`.
    With `folds` or `seeds`, a model is trained for each, and the run is their ensemble.
    """
    arguments = CommandArguments.parse(data=data, **flags)
    init_run = open_init_run(init, arguments)
    defaults = get_init_settings(init_run, arguments) if init_run else {}
    if resume and out and is_format_1_run(Path(out)):
        defaults["text"] = defaults.get("text", {}) | {"legacy": True, "facts": True}
        defaults |= {"use_concepts": False, "legacy_timelines": True, "legacy_plugins": True}
    config = arguments.build_config(defaults)
    if out is None and resume:
        raise UserError("--resume needs the --out of the run to continue.")
    modalities = Modality.list_from_config(config)
    check_named_weights_suit_settings(config, modalities)
    if out:
        check_output_directory(Path(out), resume)

    dataset = open_data(arguments.build_training_data_spec(config))
    config = arguments.adapt_config(config, dataset)
    inherited_notices = init_run.get_inherited_notices() if init_run else []
    notices = list(dict.fromkeys(list_notices(config, dataset) + inherited_notices))
    init_modalities = init_run.reference_model.spec.modalities if init_run else ()
    labelled = LabelledCohort.from_config(dataset, config, modalities, arguments.load_splits(dataset))
    config, guard_notices = PretrainingGuard(labelled).resolve_config(config, modalities, init_modalities)
    plan = TrainingPlan(replace(labelled, config=config), modalities, init_modalities)
    if init_run:
        check_test_patients_are_unseen(init_run, plan)
    with run_when_idle(get_model_definition(config.model.name).import_estimator_class):
        experiment = plan.get_experiment(plan.folds[0])
    notices += guard_notices if list_new_charts(experiment.spec.modalities, init_modalities) else []
    _print_plan(plan, experiment)
    if unused_keys := ", ".join(find_unused_settings(arguments.setting_values, experiment.spec)):
        print_message(f"Settings not used by --model {config.model.name} with these modalities: {unused_keys}.")
    run_directory = _run_plan(plan, experiment.spec, out, init_run.folder if init_run else None, resume, notices)
    loose_plugins = [plugin_spec for plugin_spec in config.data.modalities if "=" in plugin_spec]
    return Run(run_directory, loose_plugins, config.device.name)


def _print_plan(plan: TrainingPlan, experiment: Experiment) -> None:
    """`experiment` is that of the first fold, if there are folds."""
    spec, labelled = experiment.spec, plan.labelled
    print_message((experiment.inputs.cohort if plan.stay_folds is None else labelled.cohort).format_flow())
    print_cohort_counts(labelled.cohort, labelled.duplicates, *labelled.encode_labels())
    lines = plan.format_partitions() + list_unused_weights_messages(plan.config, spec.modalities, plan.init_modalities)
    # The warnings are repeated after the results. Printing them now lets the user stop a long training early.
    if spec.definition.is_network:
        splits, targets, screening = experiment.splits, experiment.targets, experiment.selection.screening
        lines += [*labelled.warnings, *list_warnings(spec.task, splits, targets, experiment.patient_groups, screening)]
    for line in lines:
        print_message(line)
    print_dropped_counts(experiment.inputs.dropped_counts)


def _run_plan(
    plan: TrainingPlan,
    spec: ModelSpec,
    out: StrPath | None,
    init_directory: Path | None,
    resume: bool,
    notices: list[str],
) -> Path:
    """Fit, test and write the run."""
    resume_state = build_resume_state(plan, init_directory)  # builds every fold's experiment, which validates it
    device_context = DeviceContext.for_model(spec)
    device_context.barrier()
    with (
        device_context.exit_promptly_on_error(),
        open_run_directory(Path(out) if out else None, device_context, resume_state, plan.config, resume) as directory,
    ):
        device_context.barrier()
        if (directory / RUN_MANIFEST_FILE).exists():
            print_message(f"{directory} has already finished.")
        else:
            print_message("\n".join([*notices, spec.format_summary(), f"Training on {device_context}."]))
            fit_run = fit_members if len(plan.members) > 1 else _fit_single_model
            if output := fit_run(plan, device_context, directory, init_directory, notices):
                _write_run(directory, plan, *output, init_directory)
        device_context.barrier()
        remove_checkpoints(directory)
    return directory


def _fit_single_model(
    plan: TrainingPlan, device_context: DeviceContext, directory: Path, init_directory: Path | None, notices: list[str]
) -> tuple[EvaluationResult, RunManifest] | None:
    """Like `fit_members`, for a plan of one model, which is saved in `directory` itself."""
    experiment = plan.get_experiment(None)
    model = fit_model(experiment, device_context, directory / CHECKPOINT_DIRECTORY, init_directory)
    result = evaluate_model(model, experiment, directory.resolve().name, notices)
    if not device_context.is_main_process:
        return None
    model.estimator.save(directory)
    return result, RunManifest(notices=result.notices, calibration=result.calibration, spec=model.estimator.spec)


def _write_run(
    directory: Path, plan: TrainingPlan, result: EvaluationResult, manifest: RunManifest, init_directory: Path | None
) -> None:
    from vitimm_core.report import write_report

    sentences = [result.model_description, _describe_init_run(init_directory), plan.describe_design()]
    result.model_description = " ".join(filter(None, sentences))
    write_results(result, directory)
    identities, is_last_sample = _build_identities(plan.labelled), plan.labelled.cohort.is_last_sample
    test_stays, seen_stays = (identities.select_stays(mask[is_last_sample]) for mask in (plan.is_test, plan.is_seen))
    pretraining_directory = find_pretraining_directory(plan.config) if plan.uses_pretraining else None
    parent_runs = [init_directory] if init_directory else []
    write_seen_stays(directory, test_stays, parent_runs, seen_stays, pretraining_directory)
    write_report(result, directory)
    manifest.save(directory)
    print_results(result, directory)


def _describe_init_run(init_directory: Path | None) -> str:
    """Only a shipped run is named, because the name of a user's directory may be private."""
    names = [name for name, directory in find_shipped_runs().items() if directory == init_directory]
    return f"It was fine-tuned from {names[0] if names else 'an earlier run'} (--init)." if init_directory else ""


def open_init_run(init: Run | StrPath | None, arguments: CommandArguments) -> Run | None:
    """Return the run that `--init` names. A directory from `pretrain` becomes the setting `pretraining` instead."""
    if init is None or not is_pretraining_directory(Path(init)):
        return None if init is None else Run(init)
    arguments.setting_values["pretraining"] = str(init)
    arguments.setting_values.setdefault("modality", PretrainingManifest.load(Path(init)).modality)
    return None


def get_init_settings(init_run: Run, arguments: CommandArguments) -> dict[str, Any]:
    """Return the defaults that `--init` supplies: the run's architecture, cut-off and modalities."""
    spec = init_run.reference_model.spec
    if init_run.is_ensemble or not spec.definition.is_network:
        raise UserError(
            f"--init needs one trained network, but {init_run.folder} is an ensemble or has no network. "
            "Name a network's run that was trained without --folds and --seeds."
        )
    if "modality" not in arguments.setting_values and any(fitted.is_loose for fitted in spec.modalities):
        raise UserError(f"{init_run.folder} has loose plugins. Name each modality, with --modality NAME=FILE.py.")
    settings = resolve_text_encoder(spec.config.get_settings(_INIT_SETTINGS), init_run.folder)
    if init_run.is_portable:  # its grid of cut-offs is no part of the user's study
        settings = {key: value for key, value in settings.items() if key not in ("hours", "every")}
        settings |= {
            "hours": arguments.setting_values.get("every") or DEFAULT_HOURS,
            "lookback": spec.config.data.window,
        }
    return settings | {"modality": init_run.modality_names}


def _build_identities(labelled: LabelledCohort) -> StayIdentities:
    return StayIdentities.from_cohort(labelled.cohort, labelled.fingerprints, *labelled.encode_labels())


def check_test_patients_are_unseen(init_run: Run, plan: TrainingPlan) -> None:
    labelled, cohort = plan.labelled, plan.labelled.cohort
    identities = _build_identities(labelled)
    is_seen = compute_seen_mask(init_run.folder, identities, labelled.patient_groups, cohort, labelled.cutoff)
    if seen_count := is_seen[plan.is_test & cohort.is_last_sample].sum():
        advice = "Use the same splits as that run, or other patients."
        if plan.stay_folds is not None:
            advice = "In cross-validation every stay is a test stay, so start from a run on other patients."
        raise UserError(
            f"The --init run {init_run.folder} was trained or tuned on the patients of {seen_count} of these test "
            f"stays, which would inflate the test metrics. {advice}"
        )
