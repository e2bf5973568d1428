"""The cohort and its samples, with a count for each exclusion; and the facts, cut-off and notices of a config."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset, add_hours
from vitimm_core.data.reading import ASSUMPTIONS, STUDIES_PRECEDE_CUTOFF
from vitimm_core.errors import UserError

type Flow = tuple[tuple[str, int], ...]
type AuditCheck = tuple[str, str, int | str]
"""A row of the leak audit: its topic, what was checked, and a count or a word."""


@dataclass(frozen=True)
class CohortNotes:
    """What the report must state about the outcome and the cohort rules."""

    outcome_definition: tuple[str, ...] = ()
    checks: tuple[AuditCheck, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cohort:
    """The samples of a study. A sample is a stay at a cut-off, and without `hours` each stay has one."""

    dataset: PreparedDataset
    rows: np.ndarray
    """Each sample's index into `dataset.stays`, in ascending order."""
    flow: Flow
    """The cohort flow: the dataset's stay count, then each exclusion reason with the number of stays it removed."""
    hours: np.ndarray | None = None
    """Each sample's cut-off, ascending within a stay. None if all samples have the cut-off `--hours`."""
    sample_flow: tuple[tuple[str, int, int], ...] = ()
    """Like `flow`, in samples, each step with the number of patients that they belong to. Empty without `hours`."""
    sample_columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Labels and other values that have an item for each sample. They shadow the dataset's columns."""
    notes: CohortNotes = CohortNotes()

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset) -> Cohort:
        """Return the cohort of all stays."""
        return cls(dataset, np.arange(len(dataset.stays)), (("Stays in the data", len(dataset.stays)),))

    @classmethod
    def select_eligible_stays(cls, dataset: PreparedDataset, hours: float) -> Cohort:
        """Return the stays that pass the source's rules, and have neither ended nor had their outcome by `hours`."""
        cohort = cls.from_dataset(dataset)
        for rule in dataset.manifest.rules:
            cohort = cohort.exclude_stays(rule, cohort.stays["excluded"] == rule)
        if dataset.manifest.timed:
            cohort = cohort.exclude_stays(f"ended before hour {hours:g}", cohort.stays["end_hours"] < hours)
            cohort = cohort.exclude_stays(f"outcome by hour {hours:g}", cohort.stays["outcome_hours"] <= hours)
        return cohort

    @property
    def stays(self) -> pd.DataFrame:
        """The row of `dataset.stays` of each sample."""
        return self.dataset.stays.iloc[self.rows].reset_index(drop=True)

    @cached_property
    def stay_rows(self) -> np.ndarray:
        """The distinct `rows`."""
        return np.unique(self.rows)

    @property
    def is_last_sample(self) -> np.ndarray:
        """True for the last sample of each stay."""
        return np.diff(self.rows, append=-1) != 0

    @property
    def sample_noun(self) -> str:
        """What messages call the samples."""
        return "stays" if self.hours is None else "samples"

    def get_sample_keys(self, *stay_columns: str) -> pd.DataFrame:
        """Return `stay_id`, the `stay_columns` and, with several cut-offs, `hours`, for each sample.

        Where hour 0 is no admission, `prediction_time` follows.
        """
        keys = self.dataset.stays[["stay_id", *stay_columns]].iloc[self.rows].reset_index(drop=True)
        if self.hours is None:
            return keys
        if not self.dataset.manifest.has_subject_timelines:
            return keys.assign(hours=self.hours)
        starts = self.dataset.stays["start"].iloc[self.rows].reset_index(drop=True)
        return keys.assign(hours=self.hours, prediction_time=add_hours(starts, self.hours))

    def get_columns(self, names: list[str]) -> pd.DataFrame:
        """Return the labels or facts `names` of the samples, indexed by stay id."""
        columns = {
            name: self.sample_columns[name]
            if name in self.sample_columns
            else self.dataset.get_sample_values(name, self.rows, self.hours)
            for name in names
        }
        return pd.DataFrame(columns, index=self.get_sample_keys()["stay_id"])

    def add_columns(self, columns: dict[str, np.ndarray]) -> Cohort:
        """Return the cohort with further `sample_columns`."""
        return replace(self, sample_columns=self.sample_columns | columns)

    def add_notes(
        self, outcome_definition: Iterable[str] = (), checks: Iterable[AuditCheck] = (), warnings: Iterable[str] = ()
    ) -> Cohort:
        """Return the cohort with further items in `notes`."""
        old = self.notes
        definition = (*old.outcome_definition, *outcome_definition)
        return replace(self, notes=CohortNotes(definition, (*old.checks, *checks), (*old.warnings, *warnings)))

    def expand_stays(self, title: str, rows: np.ndarray, hours: np.ndarray) -> Cohort:
        """Return the samples (`rows`, `hours`) of the cohort's stays. `title` starts their flow, and must be a noun."""
        stays = self.exclude_stays("no prediction time", ~np.isin(self.rows, rows))
        keep_mask = np.isin(rows, self.rows)
        return Cohort(
            self.dataset, rows[keep_mask], stays.flow, hours[keep_mask], (self._count_samples(title, rows[keep_mask]),)
        )

    def select_samples(self, selection: np.ndarray) -> Cohort:
        """Return the samples that a mask or ascending indices select. The flows are unchanged."""
        hours = None if self.hours is None else self.hours[selection]
        columns = {name: column[selection] for name, column in self.sample_columns.items()}
        return replace(self, rows=self.rows[selection], hours=hours, sample_columns=columns)

    def compute_membership_mask(self, subset: Cohort) -> np.ndarray:
        """Return a mask of the samples that `subset` also has."""
        if self.hours is None or subset.hours is None:
            return np.isin(self.rows, subset.rows)
        return np.isin(self.rows + 1j * self.hours, subset.rows + 1j * subset.hours)

    def exclude_stays(self, reason: str, mask: np.ndarray | pd.Series) -> Cohort:
        """Return the cohort without the samples where `mask` is True. `flow` counts the stays that have none left."""
        mask = np.asarray(mask, bool)
        if not mask.any():
            return self
        cohort = self.select_samples(~mask)
        stay_count = len(self.stay_rows) - len(cohort.stay_rows)
        flow = (*self.flow, (reason, stay_count)) if stay_count else self.flow
        sample_flow = () if self.hours is None else (*self.sample_flow, self._count_samples(reason, self.rows[mask]))
        return replace(cohort, flow=flow, sample_flow=sample_flow)

    def _count_samples(self, title: str, rows: np.ndarray) -> tuple[str, int, int]:
        return title, len(rows), self.dataset.stays["subject_id"].iloc[np.unique(rows)].nunique()

    def format_flow(self) -> str:
        """Return the cohort flow as lines for the console."""
        patients = f"of {self.dataset.stays['subject_id'].iloc[self.stay_rows].nunique():,} patients"
        if self.dataset.manifest.has_patient_ids is False:
            patients = "of unknown patients, since the data has no patient ids"
        lines = _format_steps(self.flow, f"{len(self.stay_rows):>8,}  stays {patients}")
        if self.sample_flow:
            lines += _format_steps(tuple(step[:2] for step in self.sample_flow), f"{len(self.rows):>8,}  samples")
        return "\n".join(lines)

    def require_nonempty(self) -> Cohort:
        """Return this cohort, or raise a `UserError` with its flow if it has no stay."""
        if not len(self.rows):
            has_ended_stays = any(reason.startswith("ended before") for reason, _ in self.flow)
            advice = " If the times are numbers of days, add --time-unit days." if has_ended_stays else ""
            if any(reason.startswith("fails ") for reason, _ in self.flow):
                advice += " For a trained run, a --where replaces the run's rules on the same column."
            raise UserError(
                f"The cohort is empty. Check the data, --hours and any --where.{advice}\n{self.format_flow()}"
            )
        return self


def _format_steps(flow: Flow, last_line: str) -> list[str]:
    (title, total), *exclusions = flow
    return [f"{total:>8,}  {title.lower()}", *(f"{-count:>8,}  {reason}" for reason, count in exclusions), last_line]


def resolve_fact_columns(dataset: PreparedDataset, config: TrainConfig, label_columns: list[str]) -> list[str]:
    """Return the source's facts and those of `--fact`, without `label_columns`.

    Raise `UserError` if `--fact` names an outcome.
    """
    outcomes = {*label_columns, *(name.partition("=")[0] for name in label_columns)}
    requested_facts = [str(dataset.get_column(name).name) for name in config.data.facts]
    for name in outcomes.union(dataset.timed_label_names, *dataset.manifest.tasks.values()).intersection(
        requested_facts
    ):
        raise UserError(f"'{name}' is an outcome, so it cannot be a fact too. Remove --fact {name}.")
    return [name for name in dict.fromkeys([*dataset.fact_names, *requested_facts]) if name not in label_columns]


def check_label_leakage(dataset: PreparedDataset, config: TrainConfig, label_columns: list[str]) -> None:
    """Raise `UserError` if `--allow-leak` reveals the events from which any of `label_columns` is computed."""
    for task_name, kind in dataset.manifest.label_event_kinds.items():
        if kind in config.data.leaked_kinds and set(label_columns) & set(dataset.manifest.tasks.get(task_name, ())):
            raise UserError(
                f"The labels of the task '{task_name}' are computed from the {kind} events that "
                f"--allow-leak {config.data.allow_leak} reveals to the model. Remove --allow-leak."
            )


def build_cutoff(config: TrainConfig, facts: list[str]) -> Cutoff:
    """Return the cut-off of `config`, with `facts` as the fact columns and no input schema."""
    data = config.data
    rule = data.hours, data.window, data.known, data.report_delay, data.leaked_kinds, tuple(facts)
    return Cutoff(*rule, is_sliding=data.is_sliding, is_legacy=data.legacy_timelines)


def list_notices(config: TrainConfig, dataset: PreparedDataset) -> list[str]:
    """Return the notices that every output must include: synthetic data, possible leaks and unchecked assumptions."""
    assumptions = dataset.manifest.ingest_options.assume
    untimed_kinds = [] if STUDIES_PRECEDE_CUTOFF in assumptions else dataset.untimed_study_kinds
    conditions = {
        "Synthetic data: these results say nothing about accuracy on patients.": dataset.manifest.synthetic,
        f"Leak allowed (--allow-leak {config.data.allow_leak}): the model reads events that are known only "
        "after the stay, so it cannot be used to predict.": config.data.allow_leak,
        "Looser cut-off (--known charttime): a result counts from when it was taken, "
        "even if it was known only after the cut-off.": config.data.known == "charttime",
        f"No cut-off for some studies: those of kind {', '.join(untimed_kinds)} have no times, so a plugin that reads "
        "them sees even those from after the cut-off.": untimed_kinds,
    }
    conditions |= {f"Assumed, not checked (--assume {name}): {ASSUMPTIONS[name]}.": True for name in assumptions}
    return [notice for notice, applies in conditions.items() if applies]
