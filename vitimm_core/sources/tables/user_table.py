"""`UserTable`: a `RawTable` with the roles of its columns, and the questions that reading it has raised."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from shlex import quote
from typing import Self

import pandas as pd

from vitimm_core.data.reading import IGNORED, LABEL_CANDIDATE, UNREAD, ColumnRole, OpenQuestionsError, Question, Topic
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.raw_table import TEXT_DTYPE, RawTable
from vitimm_core.sources.readers.time_units import TimeUnits
from vitimm_core.sources.tables.column_mapping import ROLES_BY_TABLE, ColumnMapping
from vitimm_core.sources.tables.options import TableOptions


@dataclass
class UserTable(RawTable):
    options: TableOptions
    _: KW_ONLY
    mapping: ColumnMapping
    ignored_headers: list[str]
    """The headers that `--ignore` has removed from `frame`."""
    base_directory: Path
    """The directory that paths in the table's cells are relative to."""
    time_units: TimeUnits = field(default_factory=TimeUnits)
    timed_variables: Sequence[str] = ()
    """See `Request.timed_variables`."""
    merged_headers: dict[str, str] = field(default_factory=dict)
    """For each date or clock column that was removed by a merge, the column that now has the full timestamps."""
    guessed_headers: dict[str, str] = field(default_factory=dict)
    """The header for each role that was inferred from the content instead of the name."""
    role_overrides: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The role and a note for each header whose role does not follow from its name."""
    is_dose_table: bool = False
    """Whether `--doses` names the table."""
    notes: dict[str, str] = field(default_factory=dict)
    """The `ColumnRole.note` by header, unless `role_overrides` has one."""
    questions: list[Question] = field(default_factory=list)
    withheld_variables: dict[str, str] = field(default_factory=dict)
    """The columns of a wide table that are stored but excluded from training, each with the reason."""
    has_times_by_key: dict[str, bool] = field(default_factory=dict)
    """True for each entry of `Tables.timed_variables`, and False for each of `Tables.untimed_variables`."""
    _headers_by_role: dict[str, list[str]] = field(default_factory=dict, init=False)

    @property
    def type(self) -> str:
        """`stays`, `events`, `studies`, `labels` or `splits`."""
        return self.mapping.table_type

    def find_headers(self, role: str) -> list[str]:
        """Return the headers that have `role`, by a guess or by `mapping`."""
        if role in self.guessed_headers:
            return [self.guessed_headers[role]]
        if role not in self._headers_by_role:
            self._headers_by_role[role] = self.mapping.find_headers(role, self.frame.columns)
        return [header for header in self._headers_by_role[role] if header not in self.guessed_headers.values()]

    def find_header(self, role: str) -> str | None:
        """Return the first header that has `role`, or None."""
        return next(iter(self.find_headers(role)), None)

    def find_id_header(self) -> str | None:
        """Return the header of the stay ids or, failing that, of the patient ids."""
        return self.find_header("stay_id") or self.find_header("subject_id")

    def find_nonempty_headers(self, role: str) -> list[str]:
        """Return the headers that have `role` and a non-blank cell."""
        return list(filter(self.has_values, self.find_headers(role)))

    def find_nonempty_header(self, role: str) -> str | None:
        """Return the header of an optional column, or None if the column is absent or entirely blank."""
        return next(iter(self.find_nonempty_headers(role)), None)

    def has_per_variable_column(self, role: str) -> bool:
        """Return whether a column has `role` for one variable of a wide table, as `lactate_result_time` has."""
        return any(assigned_role == role for assigned_role, _ in self.role_overrides.values())

    def require_header(self, role: str) -> str:
        """Return the header that has `role`, or raise `UserError`."""
        if header := self.find_header(role):
            return header
        raise UserError(
            f"{self.name} has no column '{role}'. Its columns are: {', '.join(self.frame.columns[:30])}.\n"
            f"To use one of them, add --column {role}=NAME."
        )

    def list_unmapped_headers(self) -> list[str]:
        """Return the headers that have no role yet."""
        mapped_headers = set(self.role_overrides).union(*map(self.find_headers, ROLES_BY_TABLE[self.type]))
        return [header for header in self.frame if header and header not in mapped_headers]

    def list_column_roles(self) -> list[ColumnRole]:
        """Return a line of the column report for each column, including merged and ignored ones."""
        default_role = LABEL_CANDIDATE if self.type in ("stays", "labels") else UNREAD
        roles = {name: (role, "") for role in ROLES_BY_TABLE[self.type][::-1] for name in self.find_headers(role)}
        entries = []
        for header in self.frame:
            role, note = self.role_overrides.get(header) or roles.get(header) or (default_role, "")
            if header or role != default_role:
                entries.append((header, role, note or self.notes.get(header, "")))
        entries += [(header, f"joined to {other}", "") for header, other in self.merged_headers.items()]
        entries += [(header, IGNORED, "") for header in self.ignored_headers]
        return [ColumnRole(table=self.type, header=name, role=role, note=note) for name, role, note in entries]

    def add_question(self, cause: str, *answers: str, topic: Topic = "column", header: str = "") -> None:
        """Append a `Question`.

        If an earlier question's first answer maps the same role, `--ignore` comes first instead, so that the
        first answers of all questions can be used together.
        """
        proposed_roles = {question.answers[0].partition("=")[0] for question in self.questions}
        is_proposed = answers[0].startswith("--column") and answers[0].partition("=")[0] in proposed_roles
        sorted_answers = sorted(answers, key=lambda answer: is_proposed and not answer.startswith("--ignore"))
        self.questions.append(Question(message=cause, answers=sorted_answers, topic=topic, header=header))

    def format_column(self, header: str) -> str:
        """Return the subject of a message about a column."""
        return f"{self.name}, column '{header}',"

    def format_mapping(self, role: str, header: str) -> str:
        """Return the `--column` flag that maps `header` to `role` in this table."""
        return f"--column {quote(f'{self.mapping.prefix}.{role}={header}')}"

    def format_ignore(self, header: str) -> str:
        """Return the `--ignore` flag for `header`, qualified if another table may read a column of that name."""
        is_qualified = self.mapping.alias or any(
            ColumnMapping(table_type).find_headers(role, [header])
            for table_type, roles in ROLES_BY_TABLE.items()
            for role in roles
        )
        return f"--ignore {quote(f'{self.mapping.prefix}.{header}' if is_qualified else header)}"

    def set_kind(self, kind: str, flag: str) -> None:
        """Give every row the `kind` that `flag` specifies."""
        header = self.find_header("kind") or "kind"
        self.replace_column(header, lambda chunk: pd.Series(kind, range(chunk.row_count), TEXT_DTYPE))
        self.guessed_headers["kind"], self.notes[header] = header, f"{kind}, by {flag}"

    def merge_columns(self, removed_header: str, header: str, compute_texts: Callable[[Self], pd.Series]) -> None:
        """Replace a date column and a clock column by each chunk's timestamps from `compute_texts`, under `header`."""
        self.replace_column(header, compute_texts)
        self.frame = self.frame.drop(columns=removed_header)
        self.merged_headers[removed_header] = header


def list_questions(tables: list[UserTable]) -> list[Question]:
    """Return the questions of `tables`, followed by the one about their shared time units."""
    return [question for table in tables for question in table.questions] + tables[0].time_units.list_questions()


@contextmanager
def collect_questions(tables: list[UserTable]) -> Iterator[None]:
    """Attach the questions of `tables` to any `UserError`, because a wrong guess may have caused it."""
    try:
        yield
    except UserError as error:
        if questions := list_questions(tables):
            raise OpenQuestionsError(questions, error) from error
        raise
