"""`Cutoff`, the rule that decides which records a sample sees."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.stay import Stay

UNBOUNDED_HOURS = 1e8
"""Longer than any timeline, and finite, because the records that are known only after a stay have infinite hours."""
FACT_KINDS = ("fact", "fact_update")
PERSISTENT_KINDS = (*FACT_KINDS, "diagnosis", "static")
"""The kinds of event that stay visible when they are older than the look-back."""


@dataclass(frozen=True)
class Cutoff:
    """The filter that turns a dataset's rows into a `Stay`: the prediction time, the inputs and their schema.

    `DataConfig` explains `known` and `report_delay`.
    """

    hours: float = 48.0
    """The last visible hour, inclusive. With several cut-offs it is the first, and each sample supplies its own."""
    window: float = 48.0
    """The length of the time axis, in hours."""
    known: Literal["storetime", "charttime"] = "storetime"
    report_delay: float = 4.0
    leaked_kinds: tuple[str, ...] = ()
    """The kinds of event that are visible whatever their time, because of `--allow-leak`."""
    facts: tuple[str, ...] = ()
    """The names of the columns that the model receives as static features."""
    excluded_variables: tuple[str, ...] = ()
    """Variables that label screening or `--without` excluded, and study fields of those names, once normalized."""
    schema: InputSchema | None = field(default=None, compare=False, repr=False)
    """Gives the types of facts and study fields, and the names and units of variables. If None, see `get_schema`."""
    is_sliding: bool = False
    """Whether a sample sees only the `window` hours that end at its cut-off."""
    is_legacy: bool = False
    """Whether to hide the events that format 1 did not read: see `Tables.added_codes`."""

    def get_schema(self, dataset: PreparedDataset) -> InputSchema:
        """Return `schema`, or else one that has only the `withheld_variables` of `dataset`."""
        return self.schema or InputSchema(withheld_variables=list(dataset.manifest.withheld_variables))

    def get_blocked_variables(self, dataset: PreparedDataset) -> set[str]:
        """Return the normalized names of the variables that no plugin receives: excluded or withheld ones."""
        return set(map(normalize_name, (*self.excluded_variables, *self.get_schema(dataset).withheld_variables)))

    def cover_all_samples(self, hours: float = UNBOUNDED_HOURS) -> Self:
        """Return a cut-off that shows what any sample up to `hours` can see. It is this one unless it `is_sliding`.

        It serves the checks of names, units and duplicates. A model's input must not be built with it.
        """
        return replace(self, hours=hours, window=hours, is_sliding=False) if self.is_sliding else self

    def resolve_hours(self, rows: np.ndarray, sample_hours: np.ndarray | None) -> np.ndarray:
        """Return the cut-off of each sample at `rows`: `sample_hours` or, if that is None, `hours`."""
        return np.full(len(rows), self.hours, float) if sample_hours is None else np.asarray(sample_hours, float)

    def compute_visible_hours(self, hours: np.ndarray, known_hours: np.ndarray) -> np.ndarray:
        """Return the first cut-off at which each record is visible. A `known_hours` of NaN counts as known."""
        return hours if self.known == "charttime" else np.maximum(hours, np.fmax(known_hours, -np.inf))

    def compute_visibility_mask(
        self, hours: np.ndarray, known_hours: np.ndarray, cutoff_hours: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a mask of the records that have occurred and are known by `cutoff_hours`, by default `self.hours`."""
        return self.compute_visible_hours(hours, known_hours) <= (self.hours if cutoff_hours is None else cutoff_hours)

    def compute_lookback_mask(self, last_hours: np.ndarray, cutoff_hours: np.ndarray | float) -> np.ndarray:
        """Return a mask of the records that end at `last_hours`, within the look-back of `cutoff_hours`."""
        return (last_hours >= cutoff_hours - self.window) | (not self.is_sliding)

    def apply_lookback(self, stay: Stay) -> Stay:
        """Return an in-memory `stay` without the records that are older than the look-back."""
        if not self.is_sliding:
            return stay
        events = stay.events
        is_recent = self.compute_lookback_mask(np.fmax(events["hours"], events["end_hours"]).to_numpy(), stay.cutoff)
        events = events[is_recent | events["kind"].isin(PERSISTENT_KINDS)].reset_index(drop=True)
        studies = [study for study in stay.studies if study.hours >= stay.cutoff - self.window]
        return replace(stay, events=events, studies=studies)
