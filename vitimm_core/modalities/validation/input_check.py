"""Compares new stays with a run's input schema, for predict, evaluate and explain: units, scales and coverage."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.scale import describe_scale, is_off_scale
from vitimm_core.concepts.vocabulary import find_concept
from vitimm_core.data.reading import Question, format_questions
from vitimm_core.errors import UserError
from vitimm_core.modalities.facts import FactEncoder
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.validation import drift
from vitimm_core.modalities.validation.concept_flags import list_unit_flags, suggest_concept_flags
from vitimm_core.modalities.validation.input_statistics import InputComparison, ObservedInputs
from vitimm_core.modalities.validation.messages import format_coverage, format_flags, format_stay_count
from vitimm_core.modalities.validation.portable_coverage import PortableCoverage
from vitimm_core.modalities.validation.stays_to_check import StaysToCheck, UnitConflict

_MIN_ESSENTIAL_MODALITY_COVERAGE = 0.9
_MAX_ABSENT_CONCEPT_FRACTION = 0.25


@dataclass
class InputCheck:
    """Compares `stays` with their schema. Each mismatch is a `Question`, whose answers are flags that resolve it."""

    stays: StaysToCheck
    fact_encoder: FactEncoder
    masked_names: Collection[str]
    """The normalized names of the variables and facts that the model does not receive, as by `--without`."""
    missing_columns: Collection[str] = ()
    """The facts for which the dataset has no column."""
    columns: Collection[str] = ()
    """The names of the dataset's columns that can hold a fact."""

    @cached_property
    def _observed(self) -> ObservedInputs:
        return ObservedInputs.from_samples(self.stays.samples, self.stays.fitted_modalities, self.fact_encoder)

    @cached_property
    def _unit_conflicts(self) -> list[UnitConflict]:
        return self.stays.find_unit_conflicts()

    @cached_property
    def _masked_scale_questions(self) -> dict[str, Question]:
        """By the run's name, each variable that is mostly implausible. It is masked, so no chart shows its scale."""
        questions, schema = {}, self.stays.schema
        for mapping in self.stays.mappings:
            name, concept = schema.names_by_concept.get(mapping.concept), find_concept(mapping.concept)
            if not (name and concept) or normalize_name(name) in self.masked_names or schema.has_same_unit(name):
                continue
            if mapping.basis != "code" and mapping.masked_count >= mapping.count / 2 and is_off_scale(mapping, concept):
                cause, flags = describe_scale(mapping, concept)
                answers = flags + format_flags(name, "without")
                questions[name] = Question(message=cause, answers=answers)
        return questions

    @cached_property
    def portable_coverage(self) -> PortableCoverage:
        fitted_modalities, schema = self.stays.fitted_modalities, self.stays.schema
        series = [item for fitted in fitted_modalities for item in self._observed.compare_series(fitted, schema)]
        return PortableCoverage(self.stays, series, list(self._compare_facts()), self._observed.stay_count)

    def find_unit_mismatches(self) -> list[Question]:
        """Return a question for each variable whose stated unit differs from the run's."""
        return [
            Question(
                message=f"'{name}' is in {unit} in {format_stay_count(stay_count)}, where {expected_unit} is expected. "
                "Convert the values.",
                answers=format_flags(name, "without", "same-unit"),
            )
            for name, expected_unit, unit, stay_count in self._unit_conflicts
        ]

    def find_mismatches(self) -> list[Question]:
        """Return a question for each input that has another unit or scale, or that too few stays have."""
        questions = [
            *self.find_unit_mismatches(),
            *self._masked_scale_questions.values(),
            *self._find_scale_mismatches(),
        ]
        if self.stays.is_portable:  # a variable in another unit is masked, so it would also be reported as missing
            return questions or self.portable_coverage.find_mismatches()
        for fitted in self.stays.fitted_modalities:
            questions += _CoverageCheck(
                self.stays, self._observed, fitted, self._masked_scale_questions
            ).find_mismatches()
        return [*questions, *self._find_missing_facts()]

    def list_unknown_series(self) -> set[str]:
        """Return the names of the series that plugins returned and that no layout has."""
        records = (self.stays.samples.get_records(fitted.name) for fitted in self.stays.fitted_modalities)
        return {name for modality_records in records for record in modality_records for name in record.unknown_series}

    def list_absent_inputs(self) -> list[str]:
        """Return the modalities, and the common variables and facts, that no stay has and that are not masked."""
        counts = self._observed.modality_counts
        absent_modalities = [fitted.name for fitted in self.stays.fitted_modalities if not counts[fitted.name]]
        min_coverage = drift.MIN_RENAMED_COVERAGE if self.stays.is_other_source else drift.MIN_COMMON_COVERAGE
        names = absent_modalities + [
            name
            for name, expected, observed in self._compare_inputs(absent_modalities)
            if not observed.stay_count and (expected.coverage is None or expected.coverage >= min_coverage)
        ]
        return [
            f"usable values of {name}" if self.stays.has_events(name) else name
            for name in dict.fromkeys(names)
            if normalize_name(name) not in self.masked_names
        ]

    def _compare_inputs(self, skipped_modalities: Collection[str] = ()) -> Iterator[InputComparison]:
        for fitted in self.stays.fitted_modalities:
            if fitted.name not in skipped_modalities:
                yield from self._observed.compare_series(fitted, self.stays.schema)
        yield from self._compare_facts()

    def _compare_facts(self) -> Iterator[InputComparison]:
        for name, expected in self.stays.schema.fact_statistics.items():
            if normalize_name(name) not in self.masked_names:
                yield InputComparison(name, expected, self._observed.facts[name])

    def _find_scale_mismatches(self) -> Iterator[Question]:
        conflicting_names = {normalize_name(conflict.name) for conflict in self._unit_conflicts}
        conflicting_names.update(map(normalize_name, self._masked_scale_questions))
        amplitudes = [
            comparison
            for fitted in self.stays.fitted_modalities
            for comparison in self._observed.compare_series(fitted, self.stays.schema, "amplitude")
        ]
        for comparison in (*self._compare_inputs(), *amplitudes):
            name = comparison.name
            # Hospitals differ in their patients and in how often they chart, which shifts a scale but not a unit.
            if (
                self.stays.is_other_source
                and self.stays.has_stated_unit(name)
                and _is_converted(comparison, self.stays)
            ):
                continue
            if normalize_name(name) not in conflicting_names and not self.stays.schema.has_same_unit(name):
                unit_flags = list_unit_flags(comparison, self.stays) if _is_converted(comparison, self.stays) else []
                yield from find_scale_mismatch(comparison, unit_flags)

    def _find_missing_facts(self) -> Iterator[Question]:
        stay_count = self._observed.stay_count
        for name, expected, observed in self._compare_facts():
            if self.stays.is_other_source and name in self.stays.schema.optional_facts:
                continue
            coverage = drift.MIN_COMMON_COVERAGE if expected.coverage is None else expected.coverage
            answers = format_flags(name, "without")
            if name in self.missing_columns and coverage >= drift.MIN_COMMON_COVERAGE:
                cause = f"The data has no column '{name}', which the run reads as a fact."
                yield Question(message=cause, answers=answers + format_flags(f"YOURS={name}", "rename"))
            elif drift.is_missing(observed.stay_count, stay_count, coverage):
                levels = ", ".join(self.fact_encoder.get_levels(name))
                cause = format_coverage(f"a readable fact '{name}'", observed.stay_count, stay_count, expected.coverage)
                cause += f" The run reads {f'the values {levels}' if levels else 'numbers'}."
                if name not in self.stays.schema.facts:
                    column = self.stays.schema.find_fact_column(name, self.columns)
                    cause += " Its training data had that fact as events, so a column is read only with --rename."
                    flags = format_flags(f"{column or 'YOURS'}={name}", "rename")
                    answers = flags + answers if column else answers + flags
                yield Question(message=cause, answers=answers)


def _is_converted(comparison: InputComparison, stays: StaysToCheck) -> bool:
    """Return whether the series is in its concept's unit. A plugin may draw `value` in the data's own."""
    concept = find_concept(stays.find_series_concept(comparison.name))
    return concept is not None and comparison.expected.unit == concept.unit


def find_scale_mismatch(comparison: InputComparison, unit_flags: Sequence[str] = ()) -> Iterator[Question]:
    """Yield a question if the observed values are on another scale than the training values.

    `unit_flags` are its first answers, for a variable that states no unit.
    """
    name, expected, observed = comparison
    if expected.range and drift.has_other_scale(observed.stay_medians, expected.range):
        lower_quartile, upper_quartile = np.percentile(observed.stay_medians, [25, 75])
        _, percentile_5, _, percentile_95, _ = expected.range.stay_percentiles
        expected_range = f"{percentile_5:.3g} to {percentile_95:.3g} {expected.unit}".strip()
        cause = (
            f"'{name}' is on another scale: typical stays have {lower_quartile:.3g} to {upper_quartile:.3g} "
            f"here, and 90% of the training stays had {expected_range}. "
            f"{'The data states no unit for it.' if unit_flags else 'Convert the values.'}"
        )
        yield Question(message=cause, answers=[*unit_flags, *format_flags(name, "without", "same-unit")])


def raise_for_mismatches(questions: Sequence[Question], summary: str = "") -> None:
    """Raise one `UserError` with `summary` and all `questions`, unless both are empty."""
    lines = [summary] if summary else []
    if distinct_questions := {question.message: question for question in questions}.values():
        lines += [
            "The data does not match what the run was trained on. Correct it, or add one flag for each problem.",
            format_questions(distinct_questions),
            "--rename gives your variable or column the run's name, and --concept says what a variable means. "
            "--without scores every stay without that input, less accurately. "
            "--same-unit states that the values are in the run's unit. "
            "In Python they are keywords of the command and, except concept, of Run.",
        ]
    if lines:
        raise UserError("\n".join(lines))


class _CoverageCheck:
    """Finds whether too few stays have one modality or its series, and the unknown variables that may replace those.

    An input's coverage is the fraction of stays that have it.
    """

    def __init__(
        self, stays: StaysToCheck, observed: ObservedInputs, fitted: FittedModality, skipped_names: Collection[str]
    ) -> None:
        self.stays, self.observed, self.fitted, self.stay_count = stays, observed, fitted, observed.stay_count
        self.records = stays.samples.get_records(fitted.name)
        self.series = [item for item in observed.compare_series(fitted, stays.schema) if item.name not in skipped_names]
        self.unknown_coverage = self._measure_unknown_variables()

    def find_mismatches(self) -> list[Question]:
        name, schema = self.fitted.name, self.stays.schema
        present_count, coverage = self.observed.modality_counts[name], schema.modality_coverage.get(name, 0.0)
        if present_count > 0.1 * coverage * self.stay_count or (self.series and self.unknown_coverage):
            missing = self._guess_missing_series() if schema.variables is None else self._find_missing_series()
            missing_names = [series.name for series in missing]
            if self._lacks_only_some_concepts(missing):
                unmapped = [
                    series for series in missing if suggest_concept_flags(series, self.stays, len(self.records))
                ]
                return [self._describe_missing_series(series, missing_names) for series in unmapped]
            questions = [self._describe_missing_series(series, missing_names) for series in missing]
            return [*questions, *self._find_partial_renames(missing_names)]
        # A model that was often trained without a modality can also predict without it.
        is_fully_masked = self.fitted.masked_series_indices and not self.series
        is_essential = coverage >= _MIN_ESSENTIAL_MODALITY_COVERAGE and not is_fully_masked
        if not (is_essential and drift.is_missing(present_count, self.stay_count, coverage)):
            return []
        cause = format_coverage(f"the modality '{name}'", present_count, self.stay_count, coverage)
        cause += " Add its events, or its files (--studies)."
        return [Question(message=cause, answers=format_flags(name, "without"))]

    def _lacks_only_some_concepts(self, missing: Sequence[InputComparison]) -> bool:
        """Return whether `missing` are a few concepts that another source does not record, under any name."""
        stays, total = self.stays, sum(series.expected.coverage or 0 for series in self.series)
        has_unexplained_variable = any(
            entry.kind == "measurement"
            and not (entry.has_code or entry.concept or stays.schema.has_variable(entry.name))
            and entry.stay_count >= drift.MIN_RENAMED_COVERAGE * len(self.records)
            for entry in stays.variables
        )
        return (
            stays.is_other_source
            and not has_unexplained_variable
            and all(stays.find_series_concept(series.name) for series in missing)
            and sum(series.expected.coverage or 0 for series in missing) <= _MAX_ABSENT_CONCEPT_FRACTION * total
        )

    def _measure_unknown_variables(self) -> dict[str, float]:
        """Return the coverage of each variable that no training stay had."""
        schema, layout = self.stays.schema, self.fitted.layout
        counts = Counter(name for record in self.records for name in set(record.unknown_series))
        # A plugin that selects events by name returns nothing for a renamed variable, so only the events reveal it.
        has_samples = layout and any(series.kind == "samples" and not series.measure for series in layout.series)
        if has_samples and schema.variables is not None:
            for entry in self.stays.variables:
                is_known = schema.has_variable(entry.name) or entry.concept in schema.names_by_concept
                if entry.kind == "measurement" and not (entry.has_code or is_known):
                    counts[entry.name] = max(counts[entry.name], entry.stay_count)
        return {name: count / len(self.records) for name, count in counts.items()}

    def _find_missing_series(self) -> list[InputComparison]:
        max_unknown = max(self.unknown_coverage.values(), default=0.0)
        return [
            series
            for series in self.series
            if (coverage := series.expected.coverage)
            and drift.is_missing(series.observed.stay_count, self.stay_count, coverage, max_unknown >= coverage / 2)
        ]

    def _guess_missing_series(self) -> list[InputComparison]:
        """A run of format 1 stores no coverage, so decide by the fraction of its series that no stay has."""
        measured = [series for series in self.series if series.expected.range]
        absent = [series for series in measured if not series.observed.stay_count]
        absent_fraction, is_large = len(absent) / max(len(measured), 1), self.stay_count >= drift.LARGE_STAY_COUNT
        if max(self.unknown_coverage.values(), default=0.0) >= drift.MIN_COMMON_COVERAGE:
            return absent if is_large or absent_fraction >= 0.3 else []
        return absent if is_large and absent_fraction > 0.5 else []

    def _describe_missing_series(self, series: InputComparison, missing_names: Sequence[str]) -> Question:
        """List at most six unknown variables: the most similar names, then the most frequent."""
        name, expected, observed = series
        prefix = "usable values of " if not observed.stay_count and self.stays.has_events(name) else ""
        description = f"{prefix}the variable '{name}'"
        cause = format_coverage(description, observed.stay_count, self.stay_count, expected.coverage)
        answers = format_flags(name, "without")
        by_coverage = sorted(self.unknown_coverage, key=lambda unknown: (-self.unknown_coverage[unknown], unknown))
        candidates = list(dict.fromkeys([*get_close_matches(name, by_coverage, 2, 0.5), *by_coverage]))[:6]
        # The closest candidate is proposed only if no other missing name is closer to it.
        closest = get_close_matches(name, candidates, 1, 0.5)
        old_name = closest[0] if closest and get_close_matches(closest[0], missing_names, 1, 0) == [name] else ""
        # `--rename` suffices for a similar name with no code, and `Run` accepts it too.
        is_renamed = any(entry.name == old_name and not entry.has_code for entry in self.stays.variables)
        flags_by_name = suggest_concept_flags(series, self.stays, len(self.records))
        if flags_by_name and not is_renamed:
            cause += f" The data has {', '.join(flags_by_name)} with no concept, which may be it."
            answers = [*flags_by_name.values(), *answers]
        elif candidates:
            cause += f" The run does not know: {', '.join(candidates)}."
            flags = format_flags(f"{old_name or 'YOURS'}={name}", "rename")
            answers = [*flags, *flags_by_name.values(), *answers] if old_name else answers + flags
        return Question(message=cause, answers=answers)

    def _find_partial_renames(self, skipped_names: Sequence[str]) -> Iterator[Question]:
        """Yield a question for each series that has another name in some of the stays."""
        stay_count, unknown_indices = self.stay_count, defaultdict(set)
        for index in self.observed.sample_indices:
            for unknown in self.records[index].unknown_series:
                unknown_indices[unknown].add(index)
        for name, expected, observed in self.series:
            if name in skipped_names or not expected.coverage:
                continue
            # If no plugin returned a variable, its stays are unknown, so it qualifies only by a similar name.
            similar_names, replacements = get_close_matches(name, self.unknown_coverage, 3, 0.6), []
            for unknown in dict.fromkeys([*similar_names, *unknown_indices]):
                indices, present_count = unknown_indices.get(unknown, set()), observed.stay_count
                unknown_count = len(indices) or round(self.unknown_coverage[unknown] * stay_count)
                both_count = max(len(indices & observed.sample_indices), unknown_count + present_count - stay_count)
                if drift.fills_coverage_gap(present_count, unknown_count, both_count, stay_count, expected.coverage):
                    replacements.append(unknown)
            if replacements := replacements[:3]:
                cause = format_coverage(f"the variable '{name}'", observed.stay_count, stay_count, expected.coverage)
                cause += f" Other stays have a variable that the run does not know: {', '.join(replacements)}."
                answers = [flag for unknown in replacements for flag in format_flags(f"{unknown}={name}", "rename")]
                yield Question(message=cause, answers=answers + format_flags(name, "without"))
