"""Decides which values of a binary label are positive. An encoding maps each value to its target, 1 or 0."""

from collections.abc import Sequence
from shlex import quote

import pandas as pd

from vitimm_core.data.label_values import (
    find_death_words,
    find_known_encoding,
    find_unknown_codes,
    get_known_target,
    list_classes,
    mentions_death,
    sort_classes,
)
from vitimm_core.data.reading import OpenQuestionsError, Question
from vitimm_core.tasks.base import PositiveClasses

MULTICLASS_ANSWER = "--set label_kind=multiclass"
type Encoding = dict[str, float]


def resolve_encodings(
    labels: pd.DataFrame, positive_classes: PositiveClasses, run_encodings: list[Encoding], is_training: bool
) -> list[Encoding]:
    """Return an encoding of the normalized values of each column, or raise the questions of all columns at once.

    `run_encodings` has a run's encoding of each column, or is empty. New data may spell its values differently.
    """
    positive_values = {name.casefold(): values for name, values in positive_classes.items()}
    encodings, questions = [], []
    for name, run_encoding in zip(labels.columns, run_encodings or [{}] * len(labels.columns), strict=True):
        spellings = list_classes(labels[name])
        encoding = _find_encoding(set(spellings), positive_values.get(name.casefold(), ()), run_encoding)
        if encoding is None:
            questions.append(_build_class_question(name, spellings, is_training and len(labels.columns) == 1))
        encodings.append(encoding or {})
    if questions:
        raise OpenQuestionsError(questions)
    return encodings


def _find_encoding(values: set[str], positives: Sequence[str], run_encoding: Encoding) -> Encoding | None:
    """Return the encoding of `values` by `positives`, else by `run_encoding`, else by convention; None if ambiguous."""
    trained, known = {value.casefold(): target for value, target in run_encoding.items()}, find_known_encoding(values)
    if positives:
        events = {*positives, *(find_death_words(values) if find_death_words(positives) else ())}
        if known and len(values) > 2 and len(targets := {known.get(value) for value in positives}) == 1:
            events |= {value for value, target in known.items() if target in targets}
        return {value: float(value in events) for value in values}
    if values <= trained.keys():
        return trained
    # A run whose positive class is `Alive` must not be tested with `Dead` as positive.
    is_inverted = any(get_known_target(value) == 1 - target for value, target in trained.items() if not value.isdigit())
    is_inverted |= any(mentions_death(value) and not target for value, target in trained.items() if len(trained) == 2)
    if known and is_inverted:
        return None if values <= {"0", "1"} else {value: 1 - target for value, target in known.items()}
    return known


def _build_class_question(name: str, spellings: dict[str, str], may_be_multiclass: bool) -> Question:
    values, unknown_codes = sort_classes(spellings), find_unknown_codes(spellings)
    cause = f"The label {name} holds {', '.join(spellings[value] for value in values[:8])}."
    candidates = [value for value in reversed(values) if value not in unknown_codes]
    candidates.sort(key=lambda value: not mentions_death(value))
    answers = [f"--positive-class {quote(spellings[value])}" for value in candidates[:8]]
    if len(candidates) > 2:
        cause += " Name each value that is the event; the others are then negative."
        answers = answers[:1] if find_death_words(values) else answers
    elif unknown_codes:
        cause += f" If {' or '.join(sorted(unknown_codes))} means unknown, name the event."
        answers = answers[:1] if "0" in values else answers
    else:
        return Question(message=f"{cause} Which is the event?", answers=answers)
    return Question(message=cause, answers=answers + [MULTICLASS_ANSWER] * may_be_multiclass)
