"""Collects the open questions that a command needs answered, and raises them as one error."""

from shlex import quote, split

import pandas as pd

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.label_values import find_death_words, list_classes
from vitimm_core.data.reading import (
    RESULTS_PRECEDE_CUTOFF,
    STUDIES_PRECEDE_CUTOFF,
    OpenQuestionsError,
    Question,
)
from vitimm_core.errors import UserError
from vitimm_core.sources.preparation.result_times import list_result_time_questions
from vitimm_core.sources.preparation.spec import CommandContext
from vitimm_core.sources.preparation.stay_ends import list_missing_end_questions
from vitimm_core.sources.readers.headers import get_named_time_unit, normalize_header
from vitimm_core.sources.readers.time_units import DEFAULT_UNIT_NOTE, parse_time_units
from vitimm_core.tasks import infer_task
from vitimm_core.tasks.cohort_rules import list_rule_names
from vitimm_core.tasks.sample_index import expand_to_label_times

_MIN_STAY_COUNT = 20
_MAX_ANSWER_COUNT = 8


def check_no_open_questions(dataset: PreparedDataset, hours: float, context: CommandContext) -> None:
    """Raise one `OpenQuestionsError` with every question that the command of `context` needs answered."""
    questions = list_data_questions(dataset, hours, context)
    if context.command in ("train", "evaluate") or (context.command == "pretrain" and context.config.task.labels):
        questions += _list_label_questions(dataset, hours, context)
    elif questions and context.command == "prepare":
        # `prepare` needs no label, but stores the positive class of a default one, which avoids a second error.
        label_questions = _list_label_questions(dataset, hours, context)
        questions += [question for question in label_questions if question.answers[0].startswith("--positive")]
    # A column that may be a time or an id is not suggested as the label.
    headers = {question.header for question in questions if question.header}
    headers |= {name for name in dataset.label_names if questions and _has_dates(dataset.get_column(name))}
    unique_questions = {}
    for question in questions:
        answers = [answer for answer in question.answers if _parse_label_flag(answer) not in headers]
        unique_questions[question.message] = question.model_copy(update={"answers": answers or question.answers})
    if unique_questions:
        raise OpenQuestionsError(list(unique_questions.values()))


def list_data_questions(dataset: PreparedDataset, hours: float, context: CommandContext) -> list[Question]:
    """Return the open questions about the columns and times of `dataset` at the cut-off `hours`, but not its label."""
    manifest, config, run_ingest_options = dataset.manifest, context.config, context.run_ingest_options
    is_small = len(dataset.stays) < _MIN_STAY_COUNT
    is_relevant = {
        "column": True,
        "statistics": not (run_ingest_options and is_small),
        "patient": context.command != "predict",
        "training": context.command in ("pretrain", "train"),
    }
    # Using a column as a label, fact, subgroup or `--split-by` answers the question about it.
    used_names = [*config.task.labels, *config.data.facts, *config.task.subgroups, config.task.name or ""]
    used_names += list_rule_names(config.data.cohort_rules)
    used_names.append(config.training.split_column or "")
    used_names += context.run_task.columns if context.run_task else []
    used_keys = set(map(normalize_header, used_names)) - {""}
    questions = [question for question in manifest.questions if is_relevant[question.topic]]
    assumed_flags = {f"--assume {name}" for name in manifest.ingest_options.assume}
    questions = [question for question in questions if assumed_flags.isdisjoint(question.answers)]
    questions = [question for question in questions if normalize_header(question.header) not in used_keys]
    if (
        run_ingest_options
        and is_small
        and not any(question.answers[0].startswith("--time-unit") for question in questions)
    ):
        questions += _list_time_unit_questions(dataset, run_ingest_options.time_unit)
    if run_ingest_options and RESULTS_PRECEDE_CUTOFF not in manifest.ingest_options.assume:
        questions += list_result_time_questions(dataset, hours, run_ingest_options)
    has_labels = (len(dataset.labels.columns) > 1 or config.task.outcome) and not dataset.has_user_label_times
    if manifest.timed and not manifest.are_stays_open_at_cutoff and has_labels and context.command != "predict":
        questions += list_missing_end_questions(dataset, hours, context)
    # A run that is applied to a dataset of format 1 keeps its earlier predictions, and only prints a notice.
    is_exempt = STUDIES_PRECEDE_CUTOFF in manifest.ingest_options.assume or (
        manifest.format == 1 and run_ingest_options is not None
    )
    has_time_question = any("studies.time=" in question.answers[0] for question in questions)
    if dataset.untimed_study_kinds and not is_exempt and not has_time_question:
        cause = (
            f"The studies of kind {', '.join(dataset.untimed_study_kinds)} have no time, so those from after hour "
            f"{hours:g} would be visible. Add a column 'time', or state that they all precede the cut-off."
        )
        questions.append(Question(message=cause, answers=[f"--assume {STUDIES_PRECEDE_CUTOFF}"]))
    return questions


def _list_label_questions(dataset: PreparedDataset, hours: float, context: CommandContext) -> list[Question]:
    cohort, positive_classes = _select_label_samples(dataset, hours), dataset.manifest.ingest_options.positive_classes
    try:
        labels = cohort.get_columns(context.find_label_columns(dataset))
        if context.run_task is None:
            infer_task(labels, context.config.task.label_kind, positive_classes)
        elif len(labels.columns) == len(context.run_task.columns):
            context.run_task.encode_targets(labels, positive_classes)
    except OpenQuestionsError as error:
        return [_add_class_answers(question, cohort) for question in error.questions]
    except UserError:
        pass  # No flag answers this error, and the command raises it when it reads the label.
    return []


def _select_label_samples(dataset: PreparedDataset, hours: float) -> Cohort:
    """Return the samples whose labels the questions are about."""
    if dataset.timed_label_names:
        return expand_to_label_times(Cohort.from_dataset(dataset))
    cohort = Cohort.select_eligible_stays(dataset, hours)
    return cohort if len(cohort.rows) else Cohort.from_dataset(dataset)  # a wrong time unit can empty the cohort


def _add_class_answers(question: Question, cohort: Cohort) -> Question:
    """Extend each `--label` answer with the flags that its classes need, so that no second error follows."""
    answers = []
    column_by_flag = {f"--label {quote(name)}": name for name in cohort.dataset.label_names}
    for answer in question.answers:
        try:
            if answer in column_by_flag:
                labels = cohort.get_columns([column_by_flag[answer]])
                # In a discharge disposition, death is the most likely positive class.
                has_death = find_death_words(list_classes(labels.iloc[:, 0]))
                positive_classes = cohort.dataset.manifest.ingest_options.positive_classes
                infer_task(labels, "binary" if has_death else None, positive_classes)
        except OpenQuestionsError as error:
            answers += [f"{answer} {class_answer}" for class_answer in error.questions[0].answers[:2]]
            continue
        except UserError:
            pass
        answers.append(answer)
    return question.model_copy(update={"answers": answers[:_MAX_ANSWER_COUNT]})


def _list_time_unit_questions(dataset: PreparedDataset, trained_units: list[str]) -> list[Question]:
    """Ask for the time unit if the run's training data was not in hours: a few stays cannot confirm the default."""
    headers = [column.header for column in dataset.manifest.columns if column.note == DEFAULT_UNIT_NOTE]
    headers = [header for header in headers if not get_named_time_unit(header)]
    units = parse_time_units(trained_units)
    if not any(units.get(normalize_header(header), units.get("", "hours")) != "hours" for header in headers):
        return []
    flags = " ".join(f"--time-unit {quote(value)}" for value in trained_units)
    cause = f"'{headers[0]}' holds plain numbers, and the run's training data was read with {flags}."
    return [Question(message=cause, answers=[flags, "--time-unit hours"])]


def _has_dates(column: pd.Series) -> bool:
    cells = column.dropna().head(20).astype(str)
    return len(cells) > 0 and bool(cells.str.match(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}(?:$|[ T])").all())


def _parse_label_flag(answer: str) -> str | None:
    return split(answer)[1] if answer.startswith("--label ") else None
