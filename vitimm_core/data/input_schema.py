"""A run's input schema: the facts, variables and units of its training stays, to which new data is conformed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from vitimm_core.concepts.facts import clean_fact, find_fact_concept
from vitimm_core.concepts.frames import add_concept_columns, clear_concept_columns
from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.units import are_units_equivalent, is_blank_unit
from vitimm_core.concepts.values import NUMBER_PATTERN, format_level, is_missing, normalize_level, parse_number
from vitimm_core.event_chart import compute_edited_mask
from vitimm_core.stay import Facts, Stay

_MISSING_PATTERN = re.compile(
    r"unk(nown)?|missing|pending|refused|declined|error|n/?[kda]|#.*|\W*"
    r"|(not|un)[ _-]?(known|done|available|recorded|measured|documented|assessed|applicable|specified)"
)
_BOUND_PATTERN = re.compile(r"^[<>≤≥]=? ?|\+$")
"""The marker of a censored number, as in `>89` or `90+`."""
_MAX_CODE_COUNT = 15
_MAX_PLACEHOLDER_WORD_COUNT = 3
_MAX_PLACEHOLDER_FRACTION = 0.2
_MIN_LEVEL_STAY_COUNT = 3
_MAX_FIELD_LEVEL_COUNT = 32


class EventLabels(NamedTuple):
    """The columns of an event that name it and its units."""

    variable: str
    unit: str
    concept: str
    concept_unit: str


class FactSchema(BaseModel):
    """The type of one fact or study field, inferred from the training stays, by which its cells are parsed."""

    type: Literal["number", "category"]
    levels: list[str] = []
    """The levels of a category, each in its most frequent spelling among the training stays."""
    concept: str = ""
    """The result of `find_fact_concept`, by which a number is checked."""

    @classmethod
    def fit(cls, cells: Iterable[Any], name: str = "") -> FactSchema:
        """Infer the type from `cells`, the fact's raw value for each training stay, and a concept from its `name`."""
        counts = Counter(cell for cell in cells if not is_missing(cell))
        if _is_numeric_column(counts):
            parse_cell = cls(type="number").parse_cell
            numbers = [number for cell in counts.elements() if isinstance(number := parse_cell(cell), float)]
            return cls(type="number", concept=find_fact_concept(name, numbers))
        levels: dict[str, str] = {}
        for cell in sorted(counts, key=lambda cell: (-counts[cell], str(cell))):
            levels.setdefault(normalize_level(cell), format_level(cell))
        return cls(type="category", levels=sorted(levels.values()))

    @classmethod
    def fit_study_field(cls, cells: Iterable[Any]) -> FactSchema:
        """Like `fit`, but a field of free text has no levels, so that a run does not store patients' texts."""
        schema = cls.fit(cells)
        return schema if len(schema.levels) <= _MAX_FIELD_LEVEL_COUNT else cls(type="category")

    @cached_property
    def _levels_by_key(self) -> dict[str, str]:
        return {normalize_level(level): level for level in self.levels}

    def parse_cell(self, cell: Any) -> float | str | None:
        """Return a number or a level, or None if `cell` is missing or unparsable. No other cell affects the result."""
        if is_missing(cell):
            return None
        if self.type == "category":
            return self._levels_by_key.get(normalize_level(cell), format_level(cell))
        number = parse_number(_BOUND_PATTERN.sub("", cell.strip()) if isinstance(cell, str) else cell)
        return clean_fact(self.concept, number) if self.concept and number is not None else number


def _is_numeric_column(cell_counts: Counter[Any]) -> bool:
    """Return whether any words among the cells are placeholders for missing numbers, not levels beside codes."""
    number_counts: Counter[float] = Counter()
    word_counts: Counter[str] = Counter()
    for cell, count in cell_counts.items():
        text = _BOUND_PATTERN.sub("", cell.strip().casefold()) if isinstance(cell, str) else ""
        if not isinstance(cell, str) or NUMBER_PATTERN.fullmatch(text):
            number_counts[float(text or cell)] += count
        elif not _MISSING_PATTERN.fullmatch(text):
            word_counts[text] += count
    if not word_counts or not number_counts:
        return not word_counts
    has_few_words = word_counts.total() / (word_counts.total() + number_counts.total()) < _MAX_PLACEHOLDER_FRACTION
    if len(number_counts) <= _MAX_CODE_COUNT and all(number.is_integer() for number in number_counts):
        return has_few_words and max(word_counts.values()) < _MIN_LEVEL_STAY_COUNT
    return has_few_words or len(word_counts) <= _MAX_PLACEHOLDER_WORD_COUNT


class ValueRange(BaseModel):
    """The range of the absolute values of the non-zero training values."""

    minimum: float
    maximum: float
    """The 0.5th and 99.5th percentiles of all values, so that a mistyped value does not widen the range."""
    stay_percentiles: tuple[float, float, float, float, float]
    """The 1st, 5th, 50th, 95th and 99th percentiles of the stays' medians."""


class InputStatistics(BaseModel):
    """The statistics of one chart series or fact, as the model received it."""

    unit: str = ""
    coverage: float | None = None
    """The fraction of training stays that have it. None in a run of format 1."""
    range: ValueRange | None = None


class InputSchema(BaseModel):
    """The inputs that a model was trained on. It is fitted on the training split only."""

    # How stays are read, before any plugin runs.
    facts: dict[str, FactSchema] = {}
    study_fields: dict[str, FactSchema] = {}
    """The only keys of `Study.fields` that plugins receive."""
    variables: list[str] | None = None
    """The names of all events but diagnoses and facts. None in a run of format 1."""
    units: dict[str, list[str]] = {}
    """By normalized variable name: one spelling of each distinct unit, the most frequent first."""
    withheld_variables: list[str] = []
    """Columns of a wide table that were not trained on."""
    same_unit: list[str] = []
    """`DataConfig` explains this and `separate_units`."""
    separate_units: list[str] = []
    renames: dict[str, str] = {}
    """`--rename`, from a name in the data to the run's name. It is empty in a stored run."""
    use_concepts: bool = True
    """See `DataConfig`."""
    source: str = ""
    """The source of the training data."""
    optional_facts: list[str] = []
    """The facts that are particular to `source`, which another source's data may lack."""
    variable_concepts: dict[str, list[str]] = {}
    """The concept ids of each measurement that has any, the most frequent measurement first."""

    # What the model received.
    stay_count: int = 0
    modality_coverage: dict[str, float] = {}
    series_statistics: dict[str, list[InputStatistics]] = {}
    """By modality, parallel to the series of its layout."""
    fact_statistics: dict[str, InputStatistics] = {}
    study_field_statistics: dict[str, InputStatistics] = {}

    def replace_fields(self, **values: Any) -> InputSchema:
        """Return a copy with the field `values`. `model_copy` would keep the cached look-up tables."""
        return InputSchema(**{name: getattr(self, name) for name in InputSchema.model_fields} | values)

    @cached_property
    def _spellings_by_key(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.variables or []:
            spellings.setdefault(normalize_name(name), []).append(name)
        return spellings

    @cached_property
    def _renames_by_key(self) -> dict[str, str]:
        return {normalize_name(data_name): run_name for data_name, run_name in self.renames.items()}

    @cached_property
    def names_by_concept(self) -> dict[str, str]:
        """The most frequent of `variables` that has only that concept."""
        items = reversed(self.variable_concepts.items())
        return {keys[0]: name for name, keys in items if len(keys) == 1 and self.has_variable(name)}

    @cached_property
    def _known_keys(self) -> set[str]:
        """The normalized names that keep their own meaning, including those of variables that are not trained on."""
        names = (*(self.variables or ()), *self.variable_concepts, *self.withheld_variables, *self.renames)
        return set(map(normalize_name, names))

    def has_same_unit(self, name: str) -> bool:
        """Return whether `--same-unit` names the variable `name`."""
        return normalize_name(name) in map(normalize_name, self.same_unit)

    def has_variable(self, name: str) -> bool:
        """Return whether the data's variable `name`, after renaming, occurs in the training split."""
        return normalize_name(self._renames_by_key.get(normalize_name(name), name)) in self._spellings_by_key

    def resolve_labels(self, labels: EventLabels) -> EventLabels:
        """Like `resolve_variable`. Without a concept, `concept_unit` follows `unit` unless `--unit` gave it."""
        name, unit = self.resolve_variable(labels.variable, labels.unit, labels.concept)
        follows_unit = not labels.concept and labels.concept_unit == labels.unit
        return EventLabels(name, unit, labels.concept, unit if follows_unit else labels.concept_unit)

    def resolve_variable(self, name: str, unit: str, concept: str = "") -> tuple[str, str]:
        """Return the canonical form of an event's raw `name` and `unit`: that of the training split, after renames.

        A name that the training split lacks is replaced by the training split's name for its `concept`.
        """
        if normalize_name(name) not in self._known_keys:
            name = self.names_by_concept.get(concept, name)
        name = self._renames_by_key.get(normalize_name(name), name)
        key = normalize_name(name)
        spellings = self._spellings_by_key.get(key, [name])
        name = name if name in spellings else spellings[0]  # two training spellings stay distinct
        if not (units := self.units.get(key)):
            return name, unit
        if self.has_same_unit(name) or (is_blank_unit(unit) and len(units) == 1):
            return name, units[0]
        if is_blank_unit(unit):
            return name, ""
        unit = next((other for other in units if are_units_equivalent(unit, other, name)), unit)
        is_separate = unit != units[0] and key in map(normalize_name, self.separate_units)
        return f"{name} ({unit})" if is_separate else name, unit

    def find_fact_column(self, name: str, columns: Collection[str]) -> str | None:
        """Return the one of the data's `columns` that holds the run's fact or study field `name`, or None."""
        key = normalize_name(name)
        renamed = [
            column for column in columns if normalize_name(self._renames_by_key.get(normalize_name(column), "")) == key
        ]
        matching = [column for column in columns if normalize_name(column) == key]
        return next(iter(renamed or ([name] if name in columns else matching)), None)

    def parse_fact(self, name: str, cell: Any) -> float | str | None:
        """Return `cell` as the type of the fact `name`, or as its own type if the schema has no such fact."""
        if name in self.facts:
            return self.facts[name].parse_cell(cell)
        return None if is_missing(cell) else cell if isinstance(cell, str) else float(cell)

    def conform_stay(self, stay: Stay, answers: ConceptAnswers, excluded_names: Collection[str] = ()) -> Stay:
        """Return an in-memory `stay` as `iter_visible_stays` would give it, without the inputs `excluded_names`.

        Its events are mapped under the run's `answers`, unless they come unchanged from a dataset.
        """
        excluded_keys = set(map(normalize_name, (*excluded_names, *self.withheld_variables)))
        columns = {name: self.find_fact_column(name, stay.facts) for name in self.facts}
        cells = {name: stay.facts[column] for name, column in columns.items() if column is not None}
        cells |= {name: cell for name, cell in stay.facts.items() if name not in columns.values()}
        facts: Facts = {
            name: value
            for name, cell in cells.items()
            if normalize_name(name) not in excluded_keys and (value := self.parse_fact(name, cell)) is not None
        }
        events = stay.events
        if not self.use_concepts:
            events = clear_concept_columns(events)
        elif stay.has_default_concepts or "original_value" not in events or compute_edited_mask(events).any():
            events = add_concept_columns(events, answers)
        raw_labels = list(map(EventLabels, *(events[name] for name in EventLabels._fields)))
        resolved = {labels: self.resolve_labels(labels) for labels in set(raw_labels)}
        if any(labels != canonical_labels for labels, canonical_labels in resolved.items()):
            columns_by_name = zip(
                EventLabels._fields, zip(*map(resolved.__getitem__, raw_labels), strict=True), strict=True
            )
            events = events.assign(**dict(columns_by_name)).astype(events.dtypes)
        if excluded := [name for name, *_ in resolved.values() if normalize_name(name) in excluded_keys]:
            events = events[~events["variable"].isin(excluded)].reset_index(drop=True)
        field_names = [name for name in self.study_fields if normalize_name(name) not in excluded_keys]
        studies = [replace(study, fields=self._conform_fields(study.fields, field_names)) for study in stay.studies]
        return replace(stay, events=events, studies=studies, facts=facts, has_default_concepts=False)

    def _conform_fields(self, fields: Facts, names: Iterable[str]) -> Facts:
        return {
            name: value
            for name in names
            if (column := self.find_fact_column(name, fields)) is not None
            and (value := self.study_fields[name].parse_cell(fields[column])) is not None
        }
