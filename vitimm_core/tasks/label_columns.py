"""Which columns of a dataset are the labels, given `--label`, `--task`, `--outcome` and the dataset's default task."""

from shlex import quote

from vitimm_core.config.train import TrainConfig
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.label_values import (
    ALL_SEPARATORS,
    UNAMBIGUOUS_SEPARATORS,
    is_known_binary_label,
    list_joined_findings,
)
from vitimm_core.data.reading import OpenQuestionsError, Question
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.tasks.outcomes import resolve_outcome_label
from vitimm_core.tasks.outcomes.death import is_death_name, read_death_labels

_MAX_SUGGESTION_COUNT = 6


def resolve_label_columns(dataset: PreparedDataset, config: TrainConfig) -> list[str]:
    """Return the names of the label columns, as `PreparedDataset.get_column` takes them.

    A single column of joined findings, such as `Mass|Edema`, gives one name `COLUMN=FINDING` for each finding.
    """
    if outcome_label := resolve_outcome_label(config.task):
        return [outcome_label]
    names = _find_requested_columns(dataset, config.task.labels, config.task.name)
    if len(names) > 1 or config.task.label_kind in ("multiclass", "regression"):
        return names
    separators = ALL_SEPARATORS if config.task.label_kind == "multilabel" else UNAMBIGUOUS_SEPARATORS
    column = dataset.get_column(names[0])
    findings = [] if column.dtype.kind in "iufb" else list_joined_findings(column, separators)
    return [f"{names[0]}={finding}" for finding in findings] or names


def infer_label_columns(dataset: PreparedDataset, config: TrainConfig, run_columns: list[str]) -> list[str]:
    """Return the label columns on which to test a portable run that predicts `run_columns`, if `config` names none.

    The default task of `--labels` comes first, then the run's own names, then, for a run that predicts death, the only
    label of death. Otherwise `resolve_label_columns` decides.
    """
    default_columns, names = dataset.manifest.default_task, dataset.label_names
    if any(item.table == "labels" and item.header in default_columns for item in dataset.manifest.columns):
        return default_columns
    if set(run_columns) <= set(names):
        return run_columns
    predicts_death = len(run_columns) == 1 and is_death_name(run_columns[0])
    if predicts_death and len(death_labels := read_death_labels(dataset)) == 1:
        return list(death_labels)
    return resolve_label_columns(dataset, config)


def _find_requested_columns(dataset: PreparedDataset, label_names: list[str], task_name: str | None) -> list[str]:
    tasks = dataset.manifest.tasks
    if label_names and task_name:
        raise UserError("Give --task or --label, not both.")
    if label_names:
        return list(dict.fromkeys(str(dataset.get_column(name).name) for name in label_names))
    if task_name and (task_name in tasks or task_name in dataset.label_names):
        return tasks.get(task_name, [task_name])
    columns = dataset.label_names
    advice = f"Name the outcome with --label: the data has {', '.join(columns[:30]) or 'none; add --labels FILE'}."
    if task_name:
        raise make_unknown_name_error("task", task_name, tasks, advice)
    if dataset.manifest.default_task:
        return dataset.manifest.default_task
    if not columns:
        raise UserError(f"This data has no default task. {advice}")
    raise OpenQuestionsError([_build_label_question(dataset, columns)])


def _build_label_question(dataset: PreparedDataset, columns: list[str]) -> Question:
    """Offer the `columns` that are in no task, binary ones first, and then the dataset's tasks."""
    tasks, labels = dataset.manifest.tasks, {name: dataset.get_column(name) for name in columns}
    task_columns = {name for names in tasks.values() for name in names}
    # Reversed, because the columns that `--labels` has added come last.
    candidates = [name for name in (columns[::-1] if tasks else columns) if name not in task_columns]
    binary_columns = [name for name in candidates if is_known_binary_label(labels[name])]
    candidates.sort(key=lambda name: (name not in binary_columns, labels[name].nunique() != 2))
    suggestion_count = len(binary_columns) if binary_columns and len(candidates) > _MAX_SUGGESTION_COUNT else None
    answers = [f"--label {quote(name)}" for name in candidates[:suggestion_count][:_MAX_SUGGESTION_COUNT]]
    cause = f"This data has no default task. Name the outcome with --label: it has {', '.join(candidates[:30])}."
    return Question(message=cause, answers=[*answers, *(f"--task {quote(name)}" for name in tasks)])
