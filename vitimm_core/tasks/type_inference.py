"""Infers the task type from the values of the label columns."""

import pandas as pd

from vitimm_core.data.label_values import (
    ALL_SEPARATORS,
    find_death_words,
    find_known_encoding,
    find_unknown_codes,
    get_known_target,
    list_classes,
    list_joined_findings,
    sort_classes,
)
from vitimm_core.data.reading import OpenQuestionsError, Question
from vitimm_core.errors import UserError
from vitimm_core.tasks.base import PositiveClasses, Task, TaskKind
from vitimm_core.tasks.binary import BinaryTask
from vitimm_core.tasks.binary_encoding import MULTICLASS_ANSWER, resolve_encodings
from vitimm_core.tasks.multiclass import MulticlassTask
from vitimm_core.tasks.multilabel import MultilabelTask
from vitimm_core.tasks.regression import RegressionTask

_MAX_INTEGER_CLASS_COUNT = 10
_MAX_CLASS_COUNT = 200


def infer_task(
    labels: pd.DataFrame, kind: TaskKind | None = None, positive_classes: PositiveClasses | None = None
) -> Task:
    """Return the task for the columns of `labels`, whose type is `kind` or else is inferred from their values.

    Raises `OpenQuestionsError` if the values are ambiguous.
    """
    columns, positive_classes = list(labels.columns), positive_classes or {}
    spellings = {name: list_classes(labels[name]) for name in columns}
    values = sort_classes({value for classes in spellings.values() for value in classes})
    subject = f"The label {', '.join(columns[:3])}"
    if not values:
        raise UserError(f"{subject} is empty for every stay. Name another column with --label.")
    numbers = pd.to_numeric(pd.Series(values, values, dtype=object), errors="coerce")
    is_binary = all(name in positive_classes or _is_binary(classes) for name, classes in spellings.items())
    # Two non-integer values in a small cohort are measurements, not classes.
    if kind in ("binary", "multilabel") or (kind is None and is_binary and not (numbers % 1 > 0).any()):
        encodings = resolve_encodings(labels, positive_classes, [], is_training=True)
        raw_encodings = [
            {spellings[name][value]: target for value, target in encoding.items()}
            for name, encoding in zip(columns, encodings, strict=True)
        ]
        return (BinaryTask if len(columns) == 1 else MultilabelTask)(columns=columns, encodings=raw_encodings)
    if kind == "regression" or (kind is None and _is_numeric(labels, numbers, subject)):
        return RegressionTask(columns=columns)
    if len(columns) > 1 or not 2 <= len(values) <= _MAX_CLASS_COUNT:
        raise UserError(
            f"{subject} has {len(values)} distinct values. A multi-class label is one column with 2 to "
            f"{_MAX_CLASS_COUNT} classes; several labels must each hold 0 and 1, or numbers."
        )
    return MulticlassTask(columns=columns, classes=[spellings[columns[0]][value] for value in values])


def _is_binary(classes: dict[str, str]) -> bool:
    has_death_synonyms = len(find_death_words(classes)) > 1
    return len(classes) <= 2 or has_death_synonyms or bool(find_unknown_codes(classes) or find_known_encoding(classes))


def _is_numeric(labels: pd.DataFrame, numbers: pd.Series, subject: str) -> bool:
    """Return whether non-binary `labels` are quantities rather than classes, or raise a question.

    `numbers` maps each distinct normalized value to its number, or to NaN.
    """
    is_single_column = len(labels.columns) == 1
    if numbers.notna().all():
        return not (is_single_column and len(numbers) <= _MAX_INTEGER_CLASS_COUNT and (numbers % 1 == 0).all())
    if numbers.notna().any() or {"yes", "no"} <= set(numbers.index):
        outlier = min(numbers.index[numbers.isna()], key=lambda value: get_known_target(value) is not None)
        cause = (
            f"{subject} holds '{outlier}' among numbers or yes and no. "
            "Correct it or leave the cell empty, unless it is a class."
        )
        raise OpenQuestionsError([Question(message=cause, answers=[MULTICLASS_ANSWER])])
    if is_single_column and (findings := list_joined_findings(labels.iloc[:, 0], ALL_SEPARATORS)):
        cause = (
            f"{subject} seems to join findings in one cell ({', '.join(findings[:5])}). "
            "Is each finding a label, or each cell a class?"
        )
        answers = ["--set label_kind=multilabel", MULTICLASS_ANSWER]
        raise OpenQuestionsError([Question(message=cause, answers=answers)])
    return False
