"""The stays that the checks examine, and the search in them for variables that reach a model in two units."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from vitimm_core.concepts.mapper import VariableMapping
from vitimm_core.concepts.matching import ConceptAnswers, ConceptMatcher
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.units import are_units_equivalent, is_blank_unit, list_distinct_units
from vitimm_core.concepts.vocabulary import find_concept
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.data.reading import Question, format_questions
from vitimm_core.data.variable_counts import VariableEntry, list_variables
from vitimm_core.errors import BadFile, UserError
from vitimm_core.modalities.codec import UnsupportedValueError, encode_value
from vitimm_core.modalities.facts import FactEncoder
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.inputs import CohortInputs
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.modalities.validation.input_statistics import fit_statistics
from vitimm_core.modalities.validation.messages import format_flags, format_stay_count
from vitimm_core.stay import Stay


class UnitConflict(NamedTuple):
    name: str
    expected_unit: str
    unit: str
    stay_count: int
    """The number of stays that have `unit`."""


@dataclass
class StaysToCheck:
    """Some stays, both as events and as one model's samples."""

    schema: InputSchema
    modalities: Sequence[Modality]
    fitted_modalities: Sequence[FittedModality]
    samples: SampleDataset
    variables: Sequence[VariableEntry]
    get_stay: Callable[[int], Stay]
    """Takes a `VariableEntry.example_index`."""
    source: str = ""
    """The source of their dataset; empty for stays in memory."""
    mappings: Sequence[VariableMapping] = ()
    matcher: ConceptMatcher = field(default_factory=lambda: ConceptMatcher(ConceptAnswers()))
    is_portable: bool = False
    """Whether the run was made for any hospital's data."""

    @classmethod
    def from_inputs(cls, inputs: CohortInputs, fitted_modalities: Sequence[FittedModality]) -> Self:
        """`fitted_modalities` is parallel to `inputs.loaded_modalities`."""
        dataset, cutoff = inputs.cohort.dataset, inputs.cutoff
        entries = list_variables(dataset, inputs.cohort.rows, cutoff)
        blocked_variables = cutoff.get_blocked_variables(dataset)
        variables = [entry for entry in entries if normalize_name(entry.name) not in blocked_variables]
        modalities = [loaded.modality for loaded in inputs.loaded_modalities]

        def get_stay(row: int) -> Stay:
            return next(iter_visible_stays(dataset, [row], cutoff.cover_all_samples()))

        schema, manifest = cutoff.get_schema(dataset), dataset.manifest
        mappings = manifest.mappings if schema.use_concepts else ()
        source, matcher = manifest.source, dataset.concept_matcher
        return cls(
            schema, modalities, fitted_modalities, inputs.samples, variables, get_stay, source, mappings, matcher
        )

    @property
    def is_other_source(self) -> bool:
        """Whether the stays are known to be in another format than the training stays, and so another hospital's."""
        return self.is_portable or (bool(self.source and self.schema.source) and self.source != self.schema.source)

    def find_series_concept(self, series_name: str) -> str:
        """Return the id of the concept that the run's series of that name draws, or an empty string."""
        if len(concept_ids := self.schema.variable_concepts.get(series_name, ())) == 1:
            return next(iter(concept_ids))
        concept = find_concept(series_name.partition(": ")[0])
        is_trained = concept and any(concept.id in keys for keys in self.schema.variable_concepts.values())
        return concept.id if concept and is_trained else ""

    def has_stated_unit(self, series_name: str) -> bool:
        """Return whether the series draws a concept whose unit each event gives, itself or by its code."""
        concept_id = self.find_series_concept(series_name)
        entries = [entry for entry in self.variables if entry.concept == concept_id]
        return bool(concept_id and entries) and all(entry.unit or entry.has_code for entry in entries)

    def find_unit_conflicts(self) -> list[UnitConflict]:
        """Return the first conflict of each variable."""
        chart_conflicts = find_chart_conflicts(self.fitted_modalities, self.samples, self.schema)
        first_conflicts: dict[str, UnitConflict] = {}
        for conflict in [*chart_conflicts, *self._find_ignored_units()]:
            first_conflicts.setdefault(normalize_name(conflict.name), conflict)
        return list(first_conflicts.values())

    def _find_ignored_units(self) -> Iterator[UnitConflict]:
        """Find the variables in a second unit whose values a plugin uses, while it neither reads nor outputs the unit.

        Known variables with a source code are skipped, because a plugin may infer their unit from the code.
        """
        for entry in self.variables:
            name, unit = self.schema.resolve_variable(entry.name, entry.unit, entry.concept)
            expected_unit = self.schema.units.get(normalize_name(name), [""])[0]
            if not (
                (entry.has_code and self.schema.has_variable(entry.name))
                or are_units_equivalent(unit, expected_unit, name)
            ):
                conflict = UnitConflict(name, expected_unit, unit, entry.stay_count)
                stay = self.get_stay(entry.example_index)
                plugins = zip(self.modalities, self.fitted_modalities, strict=True)
                if any(_ignores_unit(modality, fitted, stay, conflict) for modality, fitted in plugins):
                    yield conflict

    def has_events(self, name: str) -> bool:
        """Return whether any stay has an event of the variable `name`, even one that no plugin uses."""
        return any(normalize_name(entry.name) == normalize_name(name) for entry in self.variables)


def add_input_statistics(
    inputs: CohortInputs,
    fitted_modalities: Sequence[FittedModality],
    fact_encoder: FactEncoder,
    training_mask: np.ndarray,
) -> InputSchema:
    """Return the cut-off's schema with the statistics of the samples in `training_mask`.

    Raise `UserError` if a variable has two units anywhere in the cohort.
    """
    stays = StaysToCheck.from_inputs(inputs, fitted_modalities)
    raise_for_unit_conflicts(stays.find_unit_conflicts())
    return fit_statistics(stays.schema, inputs.samples.select_samples(training_mask), fitted_modalities, fact_encoder)


def find_chart_conflicts(
    fitted_modalities: Iterable[FittedModality], samples: SampleDataset, schema: InputSchema
) -> list[UnitConflict]:
    """Find the series whose `Series.unit` differs from the layout's or, if the layout has none, between stays."""
    conflicts = []
    for fitted in fitted_modalities:
        series_unit_counts: dict[int, Counter[str]] = defaultdict(Counter)
        for record in samples.get_records(fitted.name):
            for index, unit in {(index, unit) for index, unit in record.unit_mismatches}:
                series_unit_counts[index][unit] += 1
        for index, unit_counts in sorted(series_unit_counts.items()):
            assert fitted.layout
            series = fitted.layout.series[index]
            if schema.has_same_unit(series.name) or not (units := list_distinct_units(unit_counts, series.name)):
                continue
            expected_unit = units[0] if is_blank_unit(series.unit) else series.unit
            other_units = [unit for unit in units if not are_units_equivalent(unit, expected_unit, series.name)]
            conflicts += [UnitConflict(series.name, expected_unit, unit, unit_counts[unit]) for unit in other_units]
    return conflicts


def raise_for_unit_conflicts(conflicts: Sequence[UnitConflict]) -> None:
    """Raise one `UserError` for all `conflicts` in the training data, if there are any."""
    questions = [
        Question(
            message=f"'{name}' is in {expected_unit}, but in {unit} in {format_stay_count(stay_count)}.",
            answers=format_flags(name, "separate-units", "same-unit"),
        )
        for name, expected_unit, unit, stay_count in conflicts
    ]
    if questions:
        raise UserError(
            "Values in different units cannot share a scale. Convert them to one unit, or add a flag for each "
            f"variable.\n{format_questions(questions)}\n--separate-units reads each further unit as a separate "
            "variable. --same-unit states that the units are spellings of one unit."
        )


def _ignores_unit(modality: Modality, fitted: FittedModality, stay: Stay, conflict: UnitConflict) -> bool:
    """Return whether the plugin's output changes with the values of the conflicting events, but not with their unit."""
    events = stay.events
    mask = (events["variable"] == conflict.name) & (events["unit"] == conflict.unit)

    def compute_output(**columns: Any) -> bytes:
        data = modality.load(deepcopy(replace(stay, events=events.assign(**columns))))
        if data is None:
            return b""
        images = modality.render(data, fitted.render_shape, fitted.stats, stay.id).items if fitted.vision_config else []
        vectors = modality.encode_features(data, fitted.stats, stay.id).items
        return encode_value([images, vectors, modality.describe(data, fitted.stats, stay.id)])

    def scale_values(factor: float) -> dict[str, Any]:
        """A plugin that reads only converted values is unaffected."""
        columns = {name: events[name].mask(mask, events[name] * factor) for name in ("value", "original_value")}
        return columns | {"concept_value": events["concept_value"].mask(is_unconverted, columns["value"])}

    with suppress(BadFile, UnsupportedValueError):
        output, is_unconverted = compute_output(), mask & (events["concept"] == "")
        units = events["unit"].mask(mask, conflict.expected_unit)
        concept_units = events["concept_unit"].mask(is_unconverted, conflict.expected_unit)
        codes = events["code"].mask(mask, "")  # a plugin may also infer the unit from the code
        return output == compute_output(unit=units, concept_unit=concept_units, code=codes) and any(
            output != compute_output(**scale_values(factor)) for factor in (0.1, 10)
        )
    return False
