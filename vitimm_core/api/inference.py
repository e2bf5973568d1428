"""The steps that `predict`, `evaluate` and `explain` share: open the data, select the cohort, check the inputs."""

from collections.abc import Mapping
from dataclasses import replace
from shlex import quote
from typing import Any

import numpy as np

from vitimm_core.api.arguments import CommandArguments
from vitimm_core.api.summaries import print_dropped_counts
from vitimm_core.concepts.names import normalize_name
from vitimm_core.config.parts import TaskConfig, split_outcome_file
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import list_study_field_columns
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import ADDED_FILE_OPTIONS, ADDED_VARIABLES_OPTION, STUDIES_OPTION, Question
from vitimm_core.data.timelines import compute_end_hours
from vitimm_core.errors import UserError, format_names
from vitimm_core.modalities.forking import run_when_idle
from vitimm_core.modalities.inputs import CohortInputs, filter_required_modalities
from vitimm_core.modalities.validation import raise_for_mismatches
from vitimm_core.modalities.validation.study_fields import find_missing_study_fields, find_study_field_mismatches
from vitimm_core.models.common.text_truncation import count_truncated_text
from vitimm_core.runs.run import Run
from vitimm_core.runs.sharing import read_source_name
from vitimm_core.runs.shipped import DEFAULT_HOURS
from vitimm_core.runs.trained_model import TrainedModel
from vitimm_core.sources.preparation import open_data
from vitimm_core.tasks.cohort_rules import apply_cohort_rules, list_rule_names
from vitimm_core.tasks.outcomes import resolve_outcome_label
from vitimm_core.tasks.sample_index import build_sample_index

_MAX_SAMPLED_STAY_COUNT = 64


def open_data_for_run(arguments: CommandArguments, run: Run, config: TrainConfig | None = None) -> PreparedDataset:
    """Open `--data`. It defaults to the synthetic cohort only for a run that was trained on synthetic data.

    `config` is from `resolve_cutoffs`. A portable run's data is checked at that cut-off, and not at the run's first.
    """
    if arguments.command == "predict":
        _check_outcome_flags(arguments, run)
    data_spec = arguments.build_inference_data_spec(run)
    if run.is_portable:
        hours = DEFAULT_HOURS if config is None or config is run.config else config.data.hours
        data_spec = replace(data_spec, hours=hours, context=replace(data_spec.context, is_portable=True))
    if data_spec.data is None and read_source_name(run.folder) != "synthetic":
        raise UserError(f"The run {run.folder} was not trained on the synthetic cohort. Name the stays with --data.")
    dataset = open_data(data_spec)
    raise_for_mismatches(list(find_missing_study_fields(dataset, run.cutoff)))
    used_names = list_study_field_columns(dataset, run.cutoff).values()
    if unused_names := [name for name in dataset.study_field_names if name not in used_names]:
        print_message(f"Study fields that the run does not read: {format_names(unused_names)}.")
    return dataset


def _check_outcome_flags(arguments: CommandArguments, run: Run) -> None:
    """Scoring needs no outcome. Its flags are accepted if they repeat the run's, since they cannot change a score."""
    flags = {key: value for key, value in arguments.setting_values.items() if key not in arguments.config_file_keys}
    if "outcome" in flags or "within" in flags:
        label_name = resolve_outcome_label(resolve_outcome_config(run, flags))
        if run.task.columns != [label_name]:
            raise UserError(
                f"The run predicts {', '.join(run.task.columns)}, not {label_name}. Remove --outcome and --within."
            )


def resolve_outcome_config(run: Run, setting_values: Mapping[str, Any]) -> TaskConfig:
    """Return the user's label settings. Unless they name columns, `outcome` and `within` default to the run's.

    Raise `UserError` if the run's outcome is a file that the user has not named: a run never chooses code to execute.
    """
    settings = {key: value for key, value in setting_values.items() if key in ("label", "task", "outcome", "within")}
    if "label" not in settings and "task" not in settings:
        if "outcome" not in settings and (name_and_path := split_outcome_file(run.config.task.outcome or "")):
            raise UserError(
                f"The run's outcome came from a file, which runs only if it is named. Add --outcome "
                f"{name_and_path[0]}=FILE.py, or name a column with --label."
            )
        settings = run.config.get_settings(("outcome", "within")) | settings
    return TrainConfig.from_settings(**settings).task


def resolve_cutoffs(run: Run, hours: float | None, every: float | None) -> TrainConfig:
    """Return the run's config with the cut-offs of `--hours` and `--every`, which must be among those of its training.

    `hours` alone selects one cut-off.
    """
    config, (first_hour, last_hour) = run.config, run.cutoff_range
    if hours is None and every is None:
        return config
    if not config.data.has_several_cutoffs:
        if every is not None or hours != config.data.hours:
            raise UserError(
                f"The run was trained at hour {config.data.hours:g} only, so it cannot predict at other cut-offs. "
                "Remove --hours and --every, or train with --every."
            )
        return config.replace_settings(hours=hours)
    if hours is not None and not min(first_hour, config.data.hours) <= hours <= last_hour:
        raise UserError(f"The run was trained for hours {first_hour:g} to {last_hour:g}, but --hours is {hours:g}.")
    hours = max(first_hour, config.data.hours) if hours is None else hours
    return config.replace_settings(hours=hours, every=every, lookback=config.data.window, label_times=False)


def select_cohort(
    run: Run,
    dataset: PreparedDataset,
    config: TrainConfig | None = None,
    applies_rules: bool = True,
    arguments: CommandArguments | None = None,
) -> Cohort:
    """Return the samples of `dataset` that meet the run's cohort rules. Raise `UserError` if there are none.

    `config` is from `resolve_cutoffs`. Without `applies_rules`, only the `--where` of `arguments` excludes stays.
    Only `evaluate` applies a rule of the run on something that is known after the cut-off. A `--where` replaces the
    run's rules on its columns.
    """
    config = config or run.config
    stays = None if applies_rules else Cohort.from_dataset(dataset)
    if config is run.config and dataset.has_user_label_times:
        config = _select_label_times(config, dataset)
    elif config is run.config and run.is_portable:
        config, (first_hour, last_hour) = resolve_cutoffs(run, DEFAULT_HOURS, None), run.cutoff_range
        print_message(
            f"The cut-off is hour {DEFAULT_HOURS:g}. --hours selects one from {first_hour:g} to {last_hour:g}."
        )
    max_hours = np.inf if run.config.data.label_times and config.data.label_times else run.cutoff_range[1]
    cohort = build_sample_index(dataset, config, stays, max_hours)
    if run.config.data.has_several_cutoffs and cohort.hours is None:
        hours = np.full(len(cohort.rows), config.data.hours)
        cohort = cohort.expand_stays("Samples at the cut-off", cohort.rows, hours)
    run_rules, is_evaluation = run.config.data.cohort_rules, bool(arguments and arguments.command == "evaluate")
    user_rules = arguments.cohort_rules if arguments else []
    user_keys = set(map(normalize_name, list_rule_names(user_rules)))
    kept_rules = [rule for rule in run_rules if user_keys.isdisjoint(map(normalize_name, list_rule_names([rule])))]
    rules = [*(kept_rules if applies_rules else ()), *user_rules]
    cohort = apply_cohort_rules(cohort, rules, run.cutoff, run.task.columns, run_rules, is_evaluation)
    for warning in () if is_evaluation else cohort.notes.warnings:
        print_message(warning)
    if not applies_rules:
        return cohort.require_nonempty()
    return filter_required_modalities(cohort.require_nonempty(), config, run.reference_model.modalities, run.cutoff)


def _select_label_times(config: TrainConfig, dataset: PreparedDataset) -> TrainConfig:
    """Return a run's `config`, with the times of `--labels` as its cut-offs."""
    data = config.data
    if data.has_several_cutoffs:
        return config if data.label_times else config.replace_settings(label_times=True, every=None)
    if (dataset.timed_label_index.get_level_values(1) != data.hours).any():
        raise UserError(
            f"The run was trained at hour {data.hours:g} only, but the labels have other times. Use a run that was "
            f"trained with --every or with such labels, or add --hours {data.hours:g} to ignore those times."
        )
    return config.replace_settings(label_times=True)


def build_inputs(run: Run, cohort: Cohort) -> dict[TrainedModel, CohortInputs]:
    """Return each model's inputs, and print the unused data. Raise `UserError` on a mismatch with an input schema."""
    with run_when_idle(*(model.spec.definition.import_estimator_class for model in run.models)):
        inputs = {model: model.load_inputs(cohort) for model in run.models}
    for model, model_inputs in inputs.items():
        model_inputs.truncation_counts = count_truncated_text(model.spec, model_inputs.samples, model.directory)
    present_counts = {
        name: model_inputs.samples.get_present_mask(name).sum()
        for model_inputs in inputs.values()
        for name in model_inputs.samples.modality_names
    }
    count_lines = (f"{count:>8,}  of them with {name}" for name, count in present_counts.items())
    print_message("\n".join([cohort.format_flow(), *count_lines]))
    print_dropped_counts({reason: count for item in inputs.values() for reason, count in item.dropped_counts.items()})

    checks = [model.check_inputs(model_inputs) for model, model_inputs in inputs.items()]
    summary = ""
    if len(cohort.stay_rows) > 1 and not any(present_counts.values()) and not run.input_options.without:
        summary = (
            f"No stay here has data for any of the run's modalities ({', '.join(present_counts)}). "
            "Check that the variables and studies are named as in its training data."
        )
    mismatches = [mismatch for check in checks for mismatch in check.find_mismatches()]
    for model in run.models:
        mismatches += find_study_field_mismatches(cohort.dataset, cohort.stay_rows, model.cutoff)
    raise_for_mismatches(
        _find_missing_events(run, cohort.dataset) or mismatches or _find_missing_studies(run, cohort), summary
    )
    combine_names = set.union if run.is_blend else set.intersection  # a rare series may be unknown to one fold only
    if unknown_names := sorted(combine_names(*(set(check.list_unknown_series()) for check in checks))):
        print_message(f"Not used, since the run was not trained on them: {format_names(unknown_names)}.")
    if run.is_portable:
        if warning := checks[0].portable_coverage.describe_absent_inputs():
            print_message(warning)
            inputs[run.reference_model].cohort = cohort.add_notes(warnings=[warning])
    elif absent_names := ", ".join(dict.fromkeys(name for check in checks for name in check.list_absent_inputs())):
        print_message(f"No stay here has: {absent_names}. Each is scored as a stay in which these were not recorded.")
    return inputs


def _find_missing_events(run: Run, dataset: PreparedDataset) -> list[Question]:
    """Return a question if `dataset` lacks variables that the run's training data had only from `--events`."""
    if not dataset.manifest.ingest_options.options.keys().isdisjoint(
        [*ADDED_FILE_OPTIONS, *ADDED_FILE_OPTIONS.values()]
    ):
        return []
    mappings, renames = dataset.manifest.mappings, run.input_options.renames
    known_names = [*(mapping.variable for mapping in mappings), *renames.values(), *run.input_options.without]
    known_keys, concept_ids = set(map(normalize_name, known_names)), {mapping.concept for mapping in mappings}
    names = sorted(
        {
            name
            for model in run.models
            for name in model.spec.ingest_options.options.get(ADDED_VARIABLES_OPTION, [])
            if name in (model.schema.variables or ()) and normalize_name(name) not in known_keys
            if not ((concept := dataset.concept_matcher.find_concept(name)) and concept.id in concept_ids)
        }
    )
    cause = f"The run was trained with --events, and no stay here has {format_names(names)}. Add --events FILE."
    return [Question(message=cause, answers=[" ".join(f"--without {quote(name)}" for name in names)])] if names else []


def _find_missing_studies(run: Run, cohort: Cohort) -> list[Question]:
    """Return a question if `cohort` may lack a modality only because the run's `--studies` was omitted."""
    was_trained_with_studies = any(STUDIES_OPTION in model.spec.ingest_options.options for model in run.models)
    if (
        not was_trained_with_studies
        or len(cohort.dataset.studies)
        or STUDIES_OPTION in cohort.dataset.manifest.ingest_options.options
    ):
        return []
    names = {
        name
        for samples in (model.load_inputs(cohort).samples for model in run.models)
        for name in samples.modality_names
        if name not in run.input_options.without and not samples.get_present_mask(name).any()
    }
    cause = f"The run was trained with --studies, and no stay here has {format_names(sorted(names))}. Add --studies."
    return [Question(message=cause, answers=[" ".join(f"--without {name}" for name in sorted(names))])] if names else []


def check_stay_inputs(run: Run, dataset: PreparedDataset, row: int) -> list[str]:
    """Raise `UserError` if the stay at `row` does not match the run's input schema. Return cautions about its inputs.

    Its charts and facts are checked with a sample of other stays, since one is too few to detect a change of scale.
    """
    eligible_rows = Cohort.select_eligible_stays(dataset, run.config.data.hours).rows
    sampled_rows = eligible_rows[:: len(eligible_rows) // _MAX_SAMPLED_STAY_COUNT + 1]
    mismatches, cautions = [], []
    for model in run.models:
        # Images and waveforms are too slow to load for a sample of other stays.
        layouts = {fitted.name: fitted.layout for fitted in model.spec.modalities}
        chart_names = [name for name, layout in layouts.items() if layout and not layout.arrays.is_waveform.any()]
        rows = np.union1d(sampled_rows, [row]) if chart_names else np.array([row])
        hours = (
            compute_end_hours(dataset, rows).clip(*run.cutoff_range) if run.config.data.has_several_cutoffs else None
        )
        inputs = model.load_inputs(replace(Cohort.from_dataset(dataset), rows=rows, hours=hours), chart_names)
        mismatches += (check := model.check_inputs(inputs)).find_mismatches()
        if run.is_portable:
            cautions.append(check.portable_coverage.describe_absent_inputs())
            if names := sorted(set(check.list_unknown_series())):
                cautions.append(f"Variables that the run does not read: {len(names):,}, such as {names[0]}.")
        mismatches += find_study_field_mismatches(dataset, np.union1d(sampled_rows, [row]), model.cutoff)
    cohort = replace(Cohort.from_dataset(dataset), rows=np.union1d(sampled_rows, [row]))
    raise_for_mismatches(_find_missing_events(run, dataset) or mismatches or _find_missing_studies(run, cohort))
    return list(filter(None, cautions))
