"""Applies `--ignore`, `--time-unit`, `--assume` and `--positive-class` to a dataset of any source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.label_values import find_unknown_codes, list_classes, normalize_label, normalize_labels
from vitimm_core.data.reading import IGNORED, UNREAD, ColumnRole
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.preparation.spec import CommandContext, UserAnswers
from vitimm_core.sources.readers.headers import is_ignored, normalize_header
from vitimm_core.sources.readers.time_units import parse_time_units


def apply_answers(dataset: PreparedDataset, answers: UserAnswers, context: CommandContext) -> PreparedDataset:
    """Return `dataset` without the ignored facts and labels, and with `answers` recorded in its manifest."""
    dataset = _drop_ignored_columns(dataset, answers.ignore)
    if context.run_ingest_options is None:  # new data for a run may lack a column that was ignored in training
        _check_column_names(dataset, answers)
    ingest_options = dataset.manifest.ingest_options
    dataset = _update_reading(
        dataset,
        ignore=sorted({*ingest_options.ignore, *answers.ignore}),
        time_unit=list(answers.time_unit) or ingest_options.time_unit,
        assume=sorted({*ingest_options.assume, *answers.assume}),
    )
    if answers.positive_class and context.command != "predict":
        return _apply_positive_classes(dataset, answers.positive_class, context)
    return dataset


def _update_reading(dataset: PreparedDataset, **changes: object) -> PreparedDataset:
    return dataset.replace_manifest(ingest_options=dataset.manifest.ingest_options.model_copy(update=changes))


def _drop_ignored_columns(dataset: PreparedDataset, ignore: tuple[str, ...]) -> PreparedDataset:
    def select_ignored(names: list[str]) -> list[str]:
        return [name for name in names if is_ignored("stays", name, ignore) or is_ignored("labels", name, ignore)]

    facts, labels = select_ignored(dataset.fact_names), select_ignored(dataset.label_names)
    if not facts and not labels:
        return dataset
    manifest, names = dataset.manifest, {*facts, *labels}
    tasks = {task: columns for task, columns in manifest.tasks.items() if names.isdisjoint(columns)}
    columns = [column for column in manifest.columns if column.table != "stays" or column.header not in names]
    dataset = replace(dataset.drop_labels(labels), stays=dataset.stays.drop(columns=facts))
    return dataset.replace_manifest(
        tasks=tasks,
        has_default_task=manifest.has_default_task and list(tasks)[:1] == list(manifest.tasks)[:1],
        columns=columns + [ColumnRole(table="stays", header=name, role=IGNORED) for name in sorted(names)],
    )


def _check_column_names(dataset: PreparedDataset, answers: UserAnswers) -> None:
    """Raise `UserError` for an unknown column in `--ignore` or `--time-unit`, which would have no effect."""
    columns = dataset.manifest.columns
    headers = {*(column.header for column in columns), *dataset.fact_names, "stay_id", *dataset.label_names}
    for name in answers.ignore:
        matching_columns = [
            column for column in columns if is_ignored(column.table, column.header, [name], column.alias)
        ]
        if not matching_columns and name not in dataset.manifest.ingest_options.ignore:
            raise make_unknown_name_error("column", name, headers, "--ignore takes COLUMN or TABLE.COLUMN.")
        if any(column.role not in (IGNORED, UNREAD) for column in matching_columns):
            raise UserError(f"'{name}' was read when the data was prepared. Prepare the raw data again with --ignore.")
    for key in parse_time_units(answers.time_unit).keys() - {"", *map(normalize_header, headers)}:
        raise make_unknown_name_error("column", key, headers, "--time-unit takes UNIT or COLUMN=UNIT.")


def _apply_positive_classes(
    dataset: PreparedDataset, values: Sequence[str], context: CommandContext
) -> PreparedDataset:
    """Record each of `values` as a positive class of the label columns that contain it.

    In those columns, missing-value codes, such as the 9 of a 0/1/9 label, become NaN.
    """
    dropped = Counter(dataset.manifest.dropped)
    try:
        names = [str(dataset.get_column(name).name) for name in context.find_label_columns(dataset)]
    except UserError:
        if context.command in ("train", "evaluate"):
            return dataset  # The question or error about the label is raised later.
        names = [name for name in dataset.label_names if dataset.get_column(name).dtype.kind not in "iuf"]
    classes_by_column = {name: list_classes(dataset.get_column(name)) for name in names}
    positive_classes: dict[str, list[str]] = {}
    for value in values:
        key = normalize_label(value)
        if not (matching_names := [name for name in names if key in classes_by_column[name]]):
            spellings = {spelling for classes in classes_by_column.values() for spelling in classes.values()}
            advice = "--positive-class takes a value of the column that --label names."
            raise make_unknown_name_error("class", value, spellings, advice)
        for name in matching_names:
            positive_classes.setdefault(name, []).append(str(key))
    for name in positive_classes.keys() & set(dataset.label_names):
        table_name = "timed_labels" if name in dataset.timed_label_names else "labels"
        labels = getattr(dataset, table_name).copy()
        for code in sorted(find_unknown_codes(list_classes(labels[name])) - set(positive_classes[name])):
            is_code = normalize_labels(labels[name]) == code
            labels[name] = labels[name].mask(is_code)
            dropped[f"values of {code} in the label '{name}', read as unknown"] = int(is_code.sum())
        dataset = replace(dataset, **{table_name: labels})
    dataset = dataset.replace_manifest(dropped=dict(dropped))
    return _update_reading(
        dataset, positive_classes=dataset.manifest.ingest_options.positive_classes | positive_classes
    )
