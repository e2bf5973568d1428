"""The inputs of data preparation: which data to open, how to read it, and for which command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import ADDED_FILE_OPTIONS, ASSUMPTIONS, IngestOptions
from vitimm_core.errors import make_unknown_name_error
from vitimm_core.sources.readers.time_units import parse_time_units
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.label_columns import infer_label_columns, resolve_label_columns

type CommandName = Literal["prepare", "preview", "pretrain", "train", "evaluate", "predict"]


@dataclass(frozen=True)
class UserAnswers:
    """The flags that answer open questions. Each field holds the values of the flag of its name."""

    ignore: tuple[str, ...] = ()
    time_unit: tuple[str, ...] = ()
    assume: tuple[str, ...] = ()
    positive_class: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        parse_time_units(self.time_unit)
        for name in self.assume:
            if name not in ASSUMPTIONS:
                raise make_unknown_name_error("assumption", name, ASSUMPTIONS)


@dataclass(frozen=True)
class CommandContext:
    """The command that opens the data, which determines the questions that must be answered."""

    command: CommandName = "preview"
    config: TrainConfig = field(default_factory=TrainConfig.from_settings)
    """Only the settings that define the cut-offs, the cohort, the label, the facts and the subgroups are read."""
    run_task: Task | None = None
    """The task of the trained run that is applied to the data, if any."""
    run_ingest_options: IngestOptions | None = None
    """How that run's training data was read."""
    is_portable: bool = False
    """Whether that run was made for any hospital's data, which has its own name for the label."""

    def find_label_columns(self, dataset: PreparedDataset) -> list[str]:
        """Return the label columns that `config` names, else those of `run_task`, else the default task's."""
        if self.run_task and not (self.config.task.labels or self.config.task.name or self.config.task.outcome):
            columns = self.run_task.columns
            return infer_label_columns(dataset, self.config, columns) if self.is_portable else columns
        return resolve_label_columns(dataset, self.config)


@dataclass(frozen=True)
class DataSpec:
    """The values of a command's data flags."""

    data: Path | Mapping[str, pd.DataFrame] | None = None
    """A raw or prepared directory, or DataFrames named stays, events and studies. None is the synthetic cohort."""
    hours: float = 48.0
    """The cut-off, in hours since each stay's start."""
    columns: dict[str, str] = field(default_factory=dict)
    """From `--column`: maps a column's role to the user's header."""
    labels: Path | pd.DataFrame | None = None
    studies: Path | pd.DataFrame | None = None
    source: str | None = None
    """A source's name or a FILE.py; by default, the source that recognises the directory."""
    options: dict[str, Any] = field(default_factory=dict)
    """The source's options, and the table options for `--labels`, `--studies` and `--splits`."""
    roots: dict[str, Path] = field(default_factory=dict)
    """From `--root`: the current directory of each root of study files that has moved."""
    has_splits: bool = False
    """Whether `--splits` is given. The table options also apply to that file, which `read_splits` reads."""
    answers: UserAnswers = field(default_factory=UserAnswers)
    concept_answers: ConceptAnswers = field(default_factory=ConceptAnswers)
    context: CommandContext = field(default_factory=CommandContext)
    study_fields: tuple[str, ...] = ()
    """From `--study-field` or the run's input schema: the columns of the studies that become `Study.fields`."""

    @property
    def directory(self) -> Path | None:
        """The resolved path of `data`, or None if `data` is not a path."""
        return Path(self.data).expanduser().resolve() if isinstance(self.data, str | Path) else None

    @property
    def has_event_files(self) -> bool:
        """Whether `options` has `--events` or `--doses`."""
        return not self.options.keys().isdisjoint(ADDED_FILE_OPTIONS)

    @property
    def has_labels_or_studies(self) -> bool:
        return self.labels is not None or self.studies is not None
