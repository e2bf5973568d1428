"""What a source returns, and the columns of each table."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa

from vitimm_core.data.reading import ColumnRole, Question
from vitimm_core.data.utility import Utility

STAY_COLUMNS = (
    *("stay_id", "subject_id", "start", "end_hours", "outcome_hours"),
    *("split", "excluded", "first_measurement_hours"),
)
STUDY_COLUMNS = ("stay_id", "kind", "root", "path", "hours", "known_hours", "text", "text_known_hours", "view")
FIELD_PREFIX = "fields/"
"""Starts the stored name of a study field's column. Its cells are strings, which only an input schema gives a type."""

_CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.string())
EVENT_SCHEMA = pa.schema(
    {
        "stay": pa.int32(),  # the row of `stays`
        "kind": _CATEGORY_TYPE,
        "variable": _CATEGORY_TYPE,
        "code": _CATEGORY_TYPE,
        "hours": pa.float64(),
        "known_hours": pa.float64(),
        "end_hours": pa.float64(),
        "value": pa.float64(),
        "unit": _CATEGORY_TYPE,
        "text": _CATEGORY_TYPE,
    }
)


@dataclass
class Tables:
    """Raw data in the common schema. Times are hours since the stay's start, and ids are strings.

    A source applies no cut-off: it states when each event and study occurred and became known, and the core
    decides what is visible.
    """

    stays: pd.DataFrame
    """`stay_id`, and optionally: `subject_id`; `start`, a timestamp; `end_hours` and `outcome_hours`,
    which serve only to exclude stays; `split` (train, val or test); `excluded`, the first of `rules` that the
    stay fails; `first_measurement_hours`, if a window from hour 0 needs a measurement: the hour at which the first is
    known, or infinity. Every other column is a fact, known from the start, which reaches the model."""

    events: Iterable[pd.DataFrame | pa.Table] | pd.DataFrame = ()
    """One frame or a stream of them, in any order: `stay_id`, `variable`, `hours`, and optionally `value`,
    `unit`, `text`, `code`, `end_hours`, `known_hours` and `kind` (`measurement` by default; `medication`,
    `diagnosis` or any other). The kind `fact` sets a fact from the time that it is known, once; the kind
    `fact_update` replaces its value each time. What is known only once the stay is over, such as its billing codes,
    has infinite `hours`."""

    studies: pd.DataFrame | None = None
    """`stay_id`, `kind`, `root` (a key of `roots`), `path` (under that root), `hours`, and optionally
    `known_hours`, `text`, `view` and `text_known_hours`. A text with no time of its own is taken to be
    known `report_delay` hours after its study. A study that has no time at all is at hour 0, and its
    `known_hours` are minus infinity. Any other column is a field, which plugins receive with the text if
    `--study-field` names it."""

    labels: pd.DataFrame | None = None
    """`stay_id` and any columns, of numbers or strings. A column reaches the model only if named as a fact."""

    tasks: dict[str, list[str]] = field(default_factory=dict)
    """Named sets of label columns. The first is the default."""

    roots: dict[str, Path] = field(default_factory=dict)
    """The directories that hold the study files, by name."""

    rules: list[str] = field(default_factory=list)
    """The source's own exclusion reasons, in the order in which they apply."""

    required_views: dict[str, list[str]] = field(default_factory=dict)
    """For a kind of study, the views that satisfy `--require`, where the source's benchmark names some."""

    dropped: Counter[str] = field(default_factory=Counter)
    """Counts of discarded records, by reason. Like every field, it may be completed until `events` is exhausted."""

    horizon: float | None = None
    """The last hour that was kept, if the source skipped what came later."""

    timed: bool = True
    """False if the data has no times at all; every `hours` is then 0."""

    synthetic: bool = False
    """True for generated data, which every output then states."""

    # Sources may pass the fields by position, so a new field goes after the existing ones.
    timed_labels: pd.DataFrame | None = None
    """`stay_id`, `hours` and any label columns. Each row is a sample, whose cut-off is `hours`."""

    stays_reach_cutoff: bool = False
    """True if the cohort is defined so that every stay is open at the cut-off, and so needs no end times."""

    has_fixed_cutoff: bool = False
    """True if the stays are aligned so that `horizon` is their prediction time, and no other `--hours` is valid."""

    has_subject_timelines: bool = field(default=False, kw_only=True)
    """True if a stay is a patient's whole record, so that its hour 0 is no admission."""

    lookback_only_roots: list[str] = field(default_factory=list, kw_only=True)
    """The keys of `roots` whose studies from before hour 0 are visible only to a run with a look-back."""

    added_codes: list[str] | None = field(default=None, kw_only=True)
    """For a built-in source that read only a window in format 1: the codes that it did not read. Runs of that format
    see neither those, nor rates and procedures, nor what ended before hour 0. Read after `events` is exhausted."""

    has_sorted_events: bool = field(default=False, kw_only=True)
    """True if `events` are in the order of `stays`. They are then written as they arrive, with no external sort."""

    header_suffixes: list[str] = field(default_factory=list)
    """The suffixes of header files. A study's `path` may name a header, with or without its suffix. In a header, each
    line after the first starts with the name of a content file in the same directory, or with `#`. By default, the
    suffix of WFDB."""

    label_event_kinds: dict[str, str] = field(default_factory=dict)
    """For a task whose labels are computed from events, the kind of those events. `--allow-leak` must not reveal it."""

    utilities: dict[str, Utility] = field(default_factory=dict)
    """For a 0/1 column of `timed_labels`, the utility of an alarm. Its runs report the normalized score `utility`."""

    withheld_variables: dict[str, str] = field(default_factory=dict)
    """Variables that are stored but not trained on, with the reason. A run whose input schema has such a variable
    still reads it."""

    timed_variables: list[str] = field(default_factory=list)
    """See `IngestOptions.timed_variables`."""

    untimed_variables: list[str] = field(default_factory=list)
    """Keys in the form of `timed_variables`, for which the data suggested the opposite. A run's keys override them."""

    has_result_times: bool | None = None
    """Whether the raw data says when results became known. By default, whether any measurement has `known_hours`."""

    columns: list[ColumnRole] = field(default_factory=list)
    """The role of each column of the raw tables."""

    questions: list[Question] = field(default_factory=list)
    """The ambiguities that the source found. Commands raise `OpenQuestionsError` until they are resolved."""
