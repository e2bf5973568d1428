"""How raw data was read: the role of each column, the user's choices, and the questions that remain open."""

from collections.abc import Iterable
from shlex import quote
from typing import Literal

from pydantic import BaseModel

from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.errors import UserError

STAYS_REACH_CUTOFF = "stays-reach-cutoff"
STUDIES_PRECEDE_CUTOFF = "studies-precede-cutoff"
RESULTS_PRECEDE_CUTOFF = "results-precede-cutoff"
DOSES_ARE_TOTALS = "doses-are-totals"
UNRECORDED_ORGANS_ARE_NORMAL = "unrecorded-organs-are-normal"
ASSUMPTIONS = {
    STAYS_REACH_CUTOFF: "every stay whose records stop early was still open, and its outcome unknown, at the cut-off",
    STUDIES_PRECEDE_CUTOFF: "every study with no time was taken, and known, before the cut-off",
    RESULTS_PRECEDE_CUTOFF: "every result or report with no time of its own was known by the cut-off",
    DOSES_ARE_TOTALS: "the value of every dose with an end is the total amount that was given until that end",
    UNRECORDED_ORGANS_ARE_NORMAL: "an organ whose measurements the data lacks adds nothing to SOFA",
}
BLANK_PATIENT_IDS = "blank patient ids, each taken for a patient of one stay"
"""A key of `DatasetManifest.dropped`."""
STUDIES_OPTION = "studies"
"""A key of `IngestOptions.options`."""
ADDED_FILE_OPTIONS = {"events": "added_events", "doses": "added_doses"}
"""For each flag that adds events to a source that has no such option, the key of `IngestOptions.options` that lists
its tables, each as `STUDIES_OPTION` names one."""
ADDED_VARIABLES_OPTION = "added_variables"
"""The key of `IngestOptions.options` that lists the variables that only those tables have."""
UNREAD, IGNORED, LABEL_CANDIDATE = "unread", "ignored", "label or --fact"
"""The roles of columns that reach no plugin. A candidate is stored, and can be named as a label or a fact."""
STUDY_FIELD = "field"
"""The role of a column that `--study-field` names."""

type Topic = Literal["column", "statistics", "patient", "training"]
"""When a question must be answered. `column`: always. `statistics`: unless a run scores only a few stays.
`patient`: whenever stays are tested. `training`: only in training."""


class ColumnRole(BaseModel):
    """One line of the column report."""

    table: str
    header: str
    role: str
    """A name that `--column` takes, `variable`, `STUDY_FIELD`, `LABEL_CANDIDATE`, `IGNORED` or `UNREAD`."""
    note: str = ""
    alias: str = ""
    """The stem of the table's file name, if there are several event tables."""
    date_order: str = ""
    """`dmy` or `mdy`, if the column's dates can be read in only one of them."""


class Question(BaseModel):
    """An ambiguity in the data that could change the result, and that the user must resolve with a flag."""

    message: str
    answers: list[str]
    """Alternative flags, each of which resolves it. The most likely is first."""
    topic: Topic = "column"
    """Determines which commands require an answer."""
    header: str = ""
    """The column of the stays or the labels in question. Naming it as a label or a fact also resolves it."""


class IngestOptions(BaseModel):
    """The user's choices when the raw files were read. A dataset stores them, and a run those of its training data."""

    ignore: list[str] = []
    time_unit: list[str] = []
    """The values of `--time-unit`: `UNIT` or `COLUMN=UNIT`."""
    assume: list[str] = []
    positive_classes: dict[str, list[str]] = {}
    """For a label column, the values that `--positive-class` named."""
    concepts: ConceptAnswers = ConceptAnswers()
    columns: dict[str, str] = {}
    """The values of `--column`. Like `headers`, it is filled only for the user's own tables."""
    options: dict[str, str | list[str]] = {}
    """The source's options. With any source, the key `STUDIES_OPTION` records that `--studies` was given: its value is
    the table's path relative to the data directory, or empty if it is not in that directory."""
    headers: list[str] = []
    """`TABLE.HEADER` of every column of the stays and the events, by which the same export is recognised."""
    timed_variables: list[str] = []
    """Keys that record what was inferred about each variable's time columns, which one stay is too little to infer.
    `ROLE/VARIABLE`: that column has times of day, so 00:00 is midnight and not a date. `dated ROLE/VARIABLE`: it has
    dates only. `pending ROLE/VARIABLE`, such as "pending known/Lactate": it has result times, so a blank one means
    that the result is pending."""


def format_study_field(name: str) -> str:
    """Return the flag that reads the studies' column `name`."""
    return f"--study-field {quote(name)}"


def format_questions(questions: Iterable[Question]) -> str:
    """Return a numbered list of `questions`, each with its answers."""
    return "\n".join(
        f"{number}. {question.message}\n     " + "\n  or ".join(question.answers)
        for number, question in enumerate(questions, 1)
    )


class OpenQuestionsError(UserError):
    """Lists all open `questions` at once, and the `error` that stopped reading, if any."""

    def __init__(self, questions: list[Question], error: UserError | None = None) -> None:
        super().__init__(questions, error)
        self.questions, self.error = questions, error

    def __str__(self) -> str:
        count = len(self.questions)
        lines = [
            f"The data leaves {count} question{'s' * (count > 1)} open, which could change the result. "
            "Add one answer to each, as a flag or in --config.",
            format_questions(self.questions),
        ]
        return "\n".join([*lines, f"Reading then stopped: {self.error}"] if self.error else lines)
