"""The interface of a source, and the `Request` that it receives.

A source is a module, named by an entry point in the group `vitimm.sources`, with these functions:

    recognise(path: Path) -> bool               whether the directory has this source's layout; must be fast
    read(request: Request) -> Tables
    files(request: Request) -> Iterable[Path]   optional: the files whose change invalidates the cached dataset;
                                                by default, every file under `request.path` and under any option
                                                that is a path

An optional pydantic class `Options` declares the source's options: the field `cxr` is `--cxr` on the command line and
`cxr=` in Python.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    """The argument of a source's `read` and `files`: the data to read, and the user's flags for reading it."""

    path: Path
    """The raw data's directory, from `--data`."""
    hours: float = 48.0
    """The last cut-off that the command needs, in hours since the stay's start; 100,000 if a stay has several. A source
    may skip later events, and then sets `Tables.horizon`. The built-in sources keep whole timelines instead."""
    columns: dict[str, str] = field(default_factory=dict)
    """From `--column`: maps a column's role, such as `stay_id`, to the user's header."""
    labels: Path | None = None
    """From `--labels`. Set only for a source with `TAKES_LABELS = True`, whose labels define its samples."""
    options: Any = None
    """An instance of the source's `Options`."""
    ignore: tuple[str, ...] = ()
    """From `--ignore`. The core removes these from the facts and labels; a source may skip other columns."""
    time_unit: tuple[str, ...] = ()
    """From `--time-unit`."""
    timed_variables: tuple[str, ...] = ()
    """From the `IngestOptions` of the run that is applied to the data."""
    is_legacy: bool = field(default=False, kw_only=True)
    """Whether the data is read for a run of format 1."""
    supplementary_paths: tuple[Path, ...] = ()
    """The resolved files of `--labels` and `--studies`, which are not tables for the source to discover."""
    study_fields: tuple[str, ...] = ()
    """From `--study-field`. Set only for the user's own tables: the core selects the fields of any other source."""
