"""The input of a plugin: one stay, as it was known at the cut-off."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from vitimm_core.event_arrays import EventArrays

EVENT_COLUMNS = (
    *("kind", "variable", "code", "hours", "end_hours", "value", "unit", "text", "known_hours"),
    *("concept", "concept_value", "concept_unit", "part", "original_value"),
)
Facts = dict[str, float | str]


@dataclass(frozen=True)
class Study:
    """An image or a record on disk. `hours` counts from the start of the stay."""

    kind: str
    path: Path
    hours: float = 0.0
    text: str = ""
    """Its report; empty if there is none, or if it was not yet known at the cut-off."""
    view: str | None = None
    """As the data spells it; empty if it is blank for this study, and None if the data has no views."""
    fields: Facts = field(default_factory=dict, hash=False)
    """The columns that `--study-field` names. They become known with the report. An unknown field has no key."""


def _make_empty_events() -> pd.DataFrame:
    import pandas as pd

    numeric_columns = ("hours", "end_hours", "value", "known_hours", "concept_value", "part", "original_value")
    return pd.DataFrame({name: pd.Series(dtype=float if name in numeric_columns else object) for name in EVENT_COLUMNS})


@dataclass(frozen=True)
class Stay:
    """Everything known about a stay at the cut-off. It holds no label, length of stay or discharge time."""

    id: str
    events: pd.DataFrame = field(default_factory=_make_empty_events)
    """`EVENT_COLUMNS`, in time order. Hours count from the stay's start, and are negative before it.
    A missing number is NaN and a missing string is empty. Only an interval has `end_hours`.
    `known_hours` is the first cut-off at which the event was visible.

    `variable`, `value` and `unit` are as in the data. `concept_value` is the result as a number in `concept_unit`:
    converted, parsed from `text`, and NaN if it is implausible. Without a `concept` it keeps the data's unit.
    A result such as 120/80 has two rows, whose `part` is 1 and 2. `original_value` is a copy of `value`, by which
    `Chart.from_events` detects a plugin's own conversion. These five columns are added if they are missing."""
    studies: list[Study] = field(default_factory=list)
    """In time order."""
    facts: Facts = field(default_factory=dict)
    """Age, sex and the like. An unknown fact has no key."""
    window: float = 48.0
    """The length of the time axis, in hours."""
    cutoff: float = 48.0
    """The prediction time: the last visible hour."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The counts of `count_dropped`."""
    has_default_concepts: bool = field(default=False, compare=False, repr=False)
    """Whether the concept columns were added here, without the `--concept` and `--unit` of any run."""

    def __post_init__(self) -> None:
        if "concept" not in self.events:
            from vitimm_core.concepts.frames import add_concept_columns

            object.__setattr__(self, "events", add_concept_columns(self.events))
            object.__setattr__(self, "has_default_concepts", True)

    @classmethod
    def from_arrays(
        cls, stay_id: str, events: EventArrays, studies: list[Study], facts: Facts, window: float, cutoff: float
    ) -> Stay:
        """Return a stay whose `events` are converted to a DataFrame when they are first read."""
        stay = object.__new__(cls)
        vars(stay).update(id=stay_id, _event_arrays=events, studies=studies, facts=facts, window=window, cutoff=cutoff)
        vars(stay).update(dropped=Counter(), has_default_concepts=False)
        return stay

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt attribute

        def __getattr__(self, name: str) -> Any:
            if name != "events" or "_event_arrays" not in vars(self):
                raise AttributeError(f"'Stay' object has no attribute {name!r}", name=name, obj=self)
            vars(self)["events"] = vars(self).pop("_event_arrays").to_frame()
            return vars(self)["events"]

    @property
    def event_arrays(self) -> EventArrays:
        """The rows of `events` as NumPy arrays. A plugin that reads only these does not pay for a DataFrame."""
        if "events" not in (fields := vars(self)):
            return fields["_event_arrays"]
        from vitimm_core.event_arrays import EventArrays

        return EventArrays.from_frame(self.events)

    @property
    def window_start(self) -> float:
        """The hour at which the time axis starts. It is negative if the look-back reaches before the stay."""
        return self.cutoff - self.window

    def last_study(self, kind: str) -> Study | None:
        """Return the latest visible study of `kind`, or None."""
        return next((study for study in reversed(self.studies) if study.kind == kind), None)

    def count_dropped(self, what: str, count: int = 1) -> None:
        """Record that `load` discarded `count` of `what`, such as "implausible values". Users see the totals."""
        if count:
            self.dropped[what] += int(count)
