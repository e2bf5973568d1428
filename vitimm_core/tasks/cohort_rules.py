"""`--where`: cohort rules on the facts and the other columns of the stays."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name, split_words
from vitimm_core.concepts.values import format_level, is_missing, normalize_level, parse_number
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, read_visible_facts
from vitimm_core.data.input_schema import FactSchema
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.tasks.conditions import Condition, Rule, parse_rule
from vitimm_core.tasks.label_screening import OUTCOME_WORDS

type Timing = Literal["before", "after", "unknown"]
"""When a column's value becomes known, relative to the cut-off."""

_AUDIT_TOPIC = "Cohort rules"
_TIME_COLUMNS = {"start": "start", "end": "end_hours", "end_hours": "end_hours", "outcome_time": "outcome_hours"}
_RETROSPECTIVE_WORDS = re.compile(r"\b(readmi\w*|duration|survival|follow ?up|(icu|hosp\w*) ?(los|days|hours)|drg)\b")
_SEX_BY_SPELLING = {"f": "female", "w": "female", "woman": "female", "m": "male", "man": "male"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")


@dataclass(frozen=True)
class _Column:
    cells: pd.Series
    """A cell for each sample of the cohort."""
    timing: Timing


def list_rule_names(rule_texts: Iterable[str]) -> list[str]:
    """Return the column names that the rules `rule_texts` compare."""
    return [condition.name for text in rule_texts for condition in parse_rule(text, "--where").conditions]


def apply_cohort_rules(
    cohort: Cohort,
    rule_texts: Iterable[str],
    cutoff: Cutoff,
    label_names: Collection[str],
    inherited_texts: Collection[str] = (),
    allows_future: bool = True,
) -> Cohort:
    """Return the samples of `cohort` that meet every rule, with the audit's rows and warnings in its `notes`.

    A rule in `inherited_texts` comes from a run. It is skipped, with a warning, if the data lacks its column or,
    without `allows_future`, if that column is known only after the cut-off.
    """
    reader, keep_mask = _ColumnReader(cohort, cutoff, label_names), np.ones(len(cohort.rows), bool)
    for text in dict.fromkeys(rule_texts):
        rule, is_inherited = reader.translate_sexes(parse_rule(text, "--where")), text in inherited_texts
        columns = {item.name: column for item in rule.conditions if (column := reader.find_column(item.name))}
        timings = {column.timing for column in columns.values()}
        if missing_names := [item.name for item in rule.conditions if item.name not in columns]:
            if not is_inherited:
                raise reader.make_unknown_column_error(missing_names[0])
            cohort = _note_skipped_rule(cohort, rule, f"the data has no values for '{missing_names[0]}'")
            continue
        if is_inherited and not allows_future and "after" in timings:
            cohort = _note_skipped_rule(cohort, rule, "it is known only after the cut-off")
            continue
        for condition in () if is_inherited else rule.conditions:
            reader.check_levels_exist(condition)
        is_met, is_missing_value = _evaluate_rule(rule, columns)
        for reason, mask in ((f"fails {rule}", ~is_missing_value), (f"no value for {rule}", is_missing_value)):
            cohort = cohort.exclude_stays(reason, (mask & ~is_met)[keep_mask])
            keep_mask &= is_met | ~mask
        cohort = _note_timing(cohort, rule, timings)
    return cohort


def _note_skipped_rule(cohort: Cohort, rule: Rule, cause: str) -> Cohort:
    return cohort.add_notes(warnings=[f"The run's cohort rule '{rule}' is not applied, because {cause}."])


def _note_timing(cohort: Cohort, rule: Rule, timings: set[Timing]) -> Cohort:
    if "after" in timings:
        warning = (
            f"The cohort rule '{rule}' uses what is known only after the cut-off. These stays could not have been "
            "selected at the prediction time, so the metrics may not hold in use."
        )
        return cohort.add_notes(checks=[(_AUDIT_TOPIC, str(rule), "known only after the cut-off")], warnings=[warning])
    if "unknown" in timings:
        return cohort.add_notes(checks=[(_AUDIT_TOPIC, f"Whether '{rule}' is known by the cut-off", "unknown")])
    return cohort


def _evaluate_rule(rule: Rule, columns: dict[str, _Column]) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the samples that meet `rule`, and of those that lack a value that it compares."""
    results = {item: _evaluate_condition(item, columns[item.name].cells) for item in rule.conditions}
    is_met = np.any([np.all([results[item][0] for item in items], axis=0) for items in rule.alternatives], axis=0)
    return is_met, np.any([is_missing_value for _, is_missing_value in results.values()], axis=0)


def _evaluate_condition(condition: Condition, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    codes, levels = pd.factorize(cells)
    if not condition.is_ordering:
        return condition.match_levels(cells), np.array([*map(is_missing, levels), True])[codes]
    threshold: float | pd.Timestamp
    if _ISO_DATE.fullmatch(condition.values[0]):
        texts = pd.Series([*map(str, levels), ""])
        times = pd.to_datetime(texts.where(texts.str.fullmatch(_ISO_DATE)), errors="coerce", format="ISO8601", utc=True)
        threshold = pd.to_datetime(condition.values[0], errors="coerce", format="ISO8601", utc=True)
        values, noun = times, "dates such as 2024-03-01"
    else:
        number, unit = condition.parse_quantity() or (np.nan, "")
        is_date = cells.dtype.kind == "M"
        numbers = [None if is_date else FactSchema(type="number").parse_cell(level) for level in levels]
        values, threshold, noun = pd.Series([*numbers, None], dtype=float), np.nan if unit else number, "numbers"
    if pd.isna(threshold):
        raise UserError(
            f"--where '{condition}' compares with '{condition.values[0]}'. Write a plain number in the column's own "
            "unit, or a date such as 2024-03-01; for words, use == or !=."
        )
    if len(levels) and values.isna().all():
        raise UserError(
            f"--where '{condition}' needs {noun}, but '{condition.name}' holds values such as '{levels[0]}'."
        )
    return np.asarray(condition.compare_ordered(values, threshold))[codes], values.isna().to_numpy()[codes]


class _ColumnReader:
    """Finds a rule's name among the columns of the stays, their headers in the raw data, and the facts in events."""

    def __init__(self, cohort: Cohort, cutoff: Cutoff, label_names: Collection[str]) -> None:
        dataset = cohort.dataset
        self.cohort, self.cutoff, self.dataset = cohort, cutoff, dataset
        task_columns = chain.from_iterable(dataset.manifest.tasks.values())
        self.label_keys = set(map(normalize_name, (*label_names, *dataset.timed_label_names, *task_columns)))
        self.column_names = [*dataset.fact_names, *dataset.labels.columns.drop("stay_id"), *dataset.timed_label_names]

    @cached_property
    def _visible_facts(self) -> pd.DataFrame:
        cutoff = replace(self.cutoff, facts=(), excluded_variables=())
        facts, _ = read_visible_facts(self.dataset, self.cohort.rows, cutoff, self.cohort.hours)
        return pd.DataFrame(facts, pd.RangeIndex(len(facts)))

    def find_column(self, name: str) -> _Column | None:
        """Return None if no stay has a value for `name`."""
        stored_name = self._find_stored_name(name)
        if stored_name in self.column_names:
            if self.dataset.get_column(stored_name).notna().any():
                cells = self.cohort.get_columns([stored_name])[stored_name]
                return _Column(cells, self._get_timing(stored_name))
        elif stored_name and self.dataset.stays[stored_name].notna().any():
            cells = self.dataset.stays[stored_name].iloc[self.cohort.rows]
            return _Column(cells, "before" if stored_name == "start" else "after")
        fact_name = self.cutoff.get_schema(self.dataset).find_fact_column(name, list(self._visible_facts.columns))
        return None if fact_name is None else _Column(self._visible_facts[fact_name], "before")

    def translate_sexes(self, rule: Rule) -> Rule:
        """Return `rule` with the values of the fact `sex` as sources store them, which the raw data may abbreviate."""

        def translate_condition(condition: Condition) -> Condition:
            if self._find_stored_name(condition.name) != "sex" or "sex" not in self.dataset.fact_names:
                return condition
            values = (_SEX_BY_SPELLING.get(value.casefold(), value) for value in condition.values)
            return replace(condition, values=tuple(values))

        return Rule(tuple(tuple(map(translate_condition, conditions)) for conditions in rule.alternatives))

    def make_unknown_column_error(self, name: str) -> UserError:
        if self._find_stored_name(name):
            return UserError(f"--where names '{name}', for which no stay has a value. Remove that rule.")
        choices = {*self.column_names, *self._visible_facts.columns, "start", "end_hours"}
        return make_unknown_name_error("column", name, choices, "--where takes a fact or a column of the stays.")

    def check_levels_exist(self, condition: Condition) -> None:
        """Raise `UserError` for a word that no stay has, since a misspelling would silently select other stays."""
        stored_name = self._find_stored_name(condition.name)
        if condition.is_ordering or stored_name not in self.column_names:
            return
        levels = [level for level in self.dataset.get_column(stored_name).unique() if not is_missing(level)]
        keys = set(map(normalize_level, levels))
        for value in condition.values if keys else ():
            if parse_number(value) is None and normalize_level(value) not in keys:
                advice = f"No stay has it as '{condition.name}'. Correct --where."
                raise make_unknown_name_error("value", value, set(map(format_level, levels)), advice)

    def _find_stored_name(self, name: str) -> str:
        """Return the dataset's name for the column `name`, or an empty string."""
        if column := self.cutoff.get_schema(self.dataset).find_fact_column(name, self.column_names):
            return column
        key, stored_names = normalize_name(name), _TIME_COLUMNS | {item: item for item in self.dataset.fact_names}
        columns = self.dataset.manifest.columns
        roles = [item.role for item in columns if item.table == "stays" and normalize_name(item.header) == key]
        roles += [role for role in _TIME_COLUMNS if normalize_name(role) == key]
        return next((stored_names[role] for role in roles if role in stored_names), "")

    def _get_timing(self, name: str) -> Timing:
        if name in self.dataset.fact_names:
            return "before"
        words = split_words(name)
        if normalize_name(name) in self.label_keys or OUTCOME_WORDS.search(words) or _RETROSPECTIVE_WORDS.search(words):
            return "after"
        return "before" if normalize_name(name) in map(normalize_name, self.cutoff.facts) else "unknown"
