"""`vitimm prepare`"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from vitimm_core.api.arguments import STUDY_SETTINGS, CommandArguments, DataArgument, StrPath
from vitimm_core.api.summaries import print_cohort_notes, print_dropped_counts
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort, build_cutoff, list_notices
from vitimm_core.data.cutoff import UNBOUNDED_HOURS, StudySelector
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import ColumnRole
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation import prepare_data
from vitimm_core.storage.files import write_directory_atomically
from vitimm_core.tasks import infer_task
from vitimm_core.tasks.outcomes import resolve_outcome_label
from vitimm_core.tasks.study import select_study_samples


def prepare(data: DataArgument = None, *, out: StrPath, **flags: Any) -> PreparedDataset:
    """Write `data` as a prepared dataset to the directory `out`, and return it.

    Print how each column was read, and which stays are excluded. `flags` are those of `vitimm prepare`.
    """
    arguments = CommandArguments.parse(data=data, **flags)
    config = arguments.build_config()
    outcome_label = resolve_outcome_label(config.task)
    with write_directory_atomically(Path(out)) as directory:  # so that an invalid rule leaves no dataset
        dataset = prepare_data(arguments.build_training_data_spec(config, "prepare"), directory)
        settings = config.remove_local_paths().get_settings(("every", *STUDY_SETTINGS))
        dataset = dataset.replace_manifest(default_settings={key: value for key, value in settings.items() if value})
        dataset.manifest.save(directory)
        config = arguments.adapt_config(config, dataset)
        cohort = select_study_samples(dataset, config)
    dataset = replace(dataset, directory=Path(out))
    _print_column_roles(dataset.manifest.columns)
    print_message(cohort.format_flow())
    tasks = {outcome_label: [outcome_label]} if outcome_label else dataset.manifest.tasks
    for task_name, label_columns in tasks.items():
        with suppress(UserError):  # `train` raises an open question about the label
            labels = cohort.get_columns(label_columns)
            task = infer_task(labels, config.task.label_kind, dataset.manifest.ingest_options.positive_classes)
            for line in task.describe_prevalence(labels, task_name):
                print_message(line)
    for kind, stay_count in _count_stays_with_studies(cohort, config).items():
        print_message(f"{stay_count:>8,}  of them with a study of kind {kind}")
    print_cohort_notes(cohort)
    print_dropped_counts(dataset.manifest.dropped)
    print_message("\n".join([*cohort.notes.warnings, *list_notices(config, dataset), f"Prepared: {out}"]))
    return dataset


def _count_stays_with_studies(cohort: Cohort, config: TrainConfig) -> pd.Series:
    """Return, for each kind of study, the number of stays that have one by their last cut-off."""
    cutoff, cohort = build_cutoff(config, []), cohort.select_samples(cohort.is_last_sample)
    selector = StudySelector(cohort.dataset, replace(cutoff, window=UNBOUNDED_HOURS))
    studies = selector.filter_table(cohort.rows, cutoff.resolve_hours(cohort.rows, cohort.hours), Counter())
    return studies.groupby("kind")["stay_id"].nunique()


def _print_column_roles(columns: list[ColumnRole]) -> None:
    width = max((len(column.header) for column in columns), default=0)
    for table, group in groupby(columns, lambda column: column.table + (column.alias and f" ({column.alias})")):
        lines = [f"  {column.header:<{width}}  {column.role}{column.note and f' ({column.note})'}" for column in group]
        print_message("\n".join([f"Columns of the {table}, and what each is read as:", *lines]))
