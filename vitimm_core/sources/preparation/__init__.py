"""Converts a `DataSpec` into a prepared dataset: runs the source, applies the flags and checks open questions."""

import shutil
from dataclasses import replace
from pathlib import Path

from vitimm_core.console import print_message
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import LABEL_CANDIDATE, UNREAD, ColumnRole, OpenQuestionsError
from vitimm_core.errors import UserError, format_names
from vitimm_core.sources.preparation.added_events import add_events, inherit_event_files
from vitimm_core.sources.preparation.answers import apply_answers
from vitimm_core.sources.preparation.concepts import apply_concepts, print_mappings, rewrite_events
from vitimm_core.sources.preparation.meds_timelines import rename_icu_stays
from vitimm_core.sources.preparation.questions import check_no_open_questions, list_data_questions
from vitimm_core.sources.preparation.raw_data import RawData, locate_data, locate_raw_directory
from vitimm_core.sources.preparation.spec import CommandContext, CommandName, DataSpec, UserAnswers
from vitimm_core.sources.preparation.study_fields import select_study_fields
from vitimm_core.sources.preparation.supplementary_tables import apply_supplementary_tables, locate_studies, read_splits
from vitimm_core.sources.registry import normalize_option_names
from vitimm_core.storage.files import write_directory_atomically
from vitimm_core.tasks.cohort_rules import list_rule_names

__all__ = ["CommandContext", "CommandName", "DataSpec", "UserAnswers", "open_data", "prepare_data", "read_splits"]


def open_data(spec: DataSpec) -> PreparedDataset:
    """Return the dataset of `spec`, with its supplementary tables and answers. Raw data is prepared in the cache.

    Raises `OpenQuestionsError` if the command needs an answer that `spec` does not give.
    """
    spec = inherit_event_files(locate_studies(spec))
    location, run_ingest_options = locate_data(spec), spec.context.run_ingest_options
    if isinstance(location, Path):
        return _apply_flags(PreparedDataset.open(location), spec, None)
    if run_ingest_options and hasattr(location.source.module, "inherit_answers"):
        request = location.source.module.inherit_answers(location.request, run_ingest_options)
        answers = replace(spec.answers, time_unit=request.time_unit)
        # `spec.options` also has flags that are not the source's, such as `--events`.
        options = normalize_option_names(spec.options) | request.options.model_dump(exclude_defaults=True)
        spec = replace(spec, columns=request.columns, options=options, answers=answers)
        location = locate_raw_directory(spec, request.path)
    dataset = location.open_cached_dataset()
    # Whether plain numbers are plausible as hours depends on the cut-off, so a doubt is checked against the real one.
    if any(question.answers[0].startswith("--time-unit") for question in dataset.manifest.questions):
        location = location.with_cutoff(spec)
        dataset = location.open_cached_dataset()
    # A small dataset has too few rows to infer whether 00:00 means midnight or a date without a time, or whether a
    # blank result time means a pending result. So reuse what was inferred from the run's training data.
    if run_ingest_options and (
        names := set(dataset.manifest.untimed_variables) & set(run_ingest_options.timed_variables)
    ):
        request = replace(location.request, timed_variables=tuple(sorted(names)))
        dataset = replace(location, request=request).open_cached_dataset()
    return _apply_flags(dataset, spec, location)


def prepare_data(spec: DataSpec, output_directory: Path) -> PreparedDataset:
    """Write the dataset that `open_data` would return to `output_directory`, bypassing the cache, and return it."""
    spec = locate_studies(spec)
    location = locate_data(spec)
    with write_directory_atomically(output_directory) as partial_directory:
        if isinstance(location, Path):
            dataset = _apply_flags(PreparedDataset.open(location), spec, None, partial_directory)
            if dataset.directory != partial_directory:
                shutil.copytree(location / "events", partial_directory / "events", copy_function=shutil.copyfile)
        else:
            location.with_cutoff(spec).write_dataset(partial_directory)
            dataset = _apply_flags(PreparedDataset.open(partial_directory), spec, location, partial_directory)
        dataset = rewrite_events(replace(dataset, directory=partial_directory))
        for name in ("stays", "studies", "labels", "timed_labels"):
            if (table := getattr(dataset, name)) is not None:
                table.to_parquet(partial_directory / f"{name}.parquet", index=False)
        questions = [question for question in dataset.manifest.questions if question.topic == "training"]
        dataset = dataset.replace_manifest(hours=spec.hours, questions=questions)
        if columns := [str(dataset.get_column(name).name) for name in spec.context.config.task.labels]:
            # `task` is merged twice: first to make it the default (the first key), last to override an existing value.
            task = {", ".join(columns).casefold(): columns}
            dataset = dataset.replace_manifest(tasks=task | dataset.manifest.tasks | task, has_default_task=True)
        dataset.manifest.save(partial_directory)
    return replace(dataset, directory=output_directory)


def _apply_flags(
    dataset: PreparedDataset, spec: DataSpec, raw_data: RawData | None, output_directory: Path | None = None
) -> PreparedDataset:
    """Apply the flags of `spec`, and raise if a question remains. `raw_data` is None for prepared data.

    `output_directory` is that of `vitimm prepare`.
    """
    if raw_data and hasattr(raw_data.source.module, "list_unread_files"):
        _print_unread_files(raw_data.source.module.list_unread_files(raw_data.request), spec)
    if raw_data and hasattr(raw_data.source.module, "record_answers"):
        dataset = raw_data.source.module.record_answers(dataset, raw_data.request)
    try:
        _check_time_flags(dataset, spec, is_raw=raw_data is not None)
        dataset = add_events(rename_icu_stays(dataset, spec), spec, raw_data, output_directory)
        dataset = apply_supplementary_tables(dataset, spec, raw_data)
        dataset = select_study_fields(dataset, spec, is_raw=raw_data is not None)
    except UserError as error:
        # The source may have inferred a column or unit wrongly, so report its open questions with the error.
        if not (questions := list_data_questions(dataset, spec.hours, spec.context)):
            raise
        if isinstance(error, OpenQuestionsError):
            raise OpenQuestionsError(questions + error.questions, error.error) from error
        raise OpenQuestionsError(questions, error) from error
    dataset = apply_answers(dataset, spec.answers, spec.context)
    check_no_open_questions(dataset, spec.hours, spec.context)
    dataset = apply_concepts(dataset, spec.concept_answers, spec.context)
    if spec.context.run_ingest_options is None and spec.context.config.data.use_concepts:
        print_mappings(dataset, lists_variables=spec.context.command == "prepare")
    if spec.context.command == "train":
        _print_unread_columns(dataset, spec.context)
    elif spec.context.command == "preview":
        _print_unread_study_columns(dataset)
    return dataset


def _check_time_flags(dataset: PreparedDataset, spec: DataSpec, is_raw: bool) -> None:
    """Raise `UserError` if `dataset` does not cover `--hours`, or if `--time-unit` would have no effect on it."""
    manifest, horizon, hours = dataset.manifest, dataset.manifest.horizon, spec.hours
    alternative = "" if is_raw else f", or prepare the raw data again with --hours {hours:g}"
    if horizon is not None and horizon < hours:
        raise UserError(
            f"{spec.data} holds only the first {horizon:g} hours, but --hours is {hours:g}. Lower --hours{alternative}."
        )
    if horizon is not None and horizon > hours and manifest.has_fixed_cutoff:
        raise UserError(
            f"{spec.data} has its labels' prediction times at hour {horizon:g}, but --hours is {hours:g}. "
            f"Use --hours {horizon:g}{alternative}."
        )
    requested_units = {
        value for value in spec.answers.time_unit if value != "hours" or manifest.ingest_options.time_unit
    }
    has_added_tables = spec.has_labels_or_studies or spec.has_event_files
    if not is_raw and not has_added_tables and requested_units - set(manifest.ingest_options.time_unit):
        raise UserError(
            f"{spec.data} is prepared, so its times are already converted. Prepare the raw data again with --time-unit."
        )


def _print_unread_files(paths: list[Path], spec: DataSpec) -> None:
    if names := [path.name for path in paths if not (spec.has_splits and "split" in path.name.casefold())]:
        advice = "Add measurements with --events FILE, medications with --doses, and images or records with --studies."
        print_message(f"Files not read: {format_names(names)}. {advice}")


def _print_unread_columns(dataset: PreparedDataset, context: CommandContext) -> None:
    labels = [name.partition("=")[0] for name in context.find_label_columns(dataset)]
    labels += list_rule_names(context.config.data.cohort_rules)
    used_names = {name.casefold() for name in (*labels, *context.config.data.facts, *context.config.task.subgroups)}
    used_names.add((context.config.training.split_column or "").casefold())
    names = [
        _format_unread_column(column)
        for column in dataset.manifest.columns
        if column.role == UNREAD or (column.role == LABEL_CANDIDATE and column.header.casefold() not in used_names)
    ]
    if names:
        advice = "--fact adds a column of the stays; vitimm prepare lists every column."
        print_message(f"Columns not read: {format_names(names)}. {advice}")


def _print_unread_study_columns(dataset: PreparedDataset) -> None:
    if columns := [item for item in dataset.manifest.columns if item.table == "studies" and item.role == UNREAD]:
        print_message(f"Columns not read: {format_names(list(map(_format_unread_column, columns)))}.")


def _format_unread_column(column: ColumnRole) -> str:
    return f"{column.alias or column.table}.{column.header}" + f" (add {column.note})" * column.note.startswith("--")
