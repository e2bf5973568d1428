"""Suggests the `--concept` and `--unit` flags that may resolve a mismatch between new data and a run's series."""

from collections import Counter

from vitimm_core.concepts.conversion import find_conversion
from vitimm_core.concepts.mapper import VariableMapping
from vitimm_core.concepts.scale import find_nearest_unit, format_flag
from vitimm_core.concepts.units import is_known_unit
from vitimm_core.concepts.vocabulary import Concept
from vitimm_core.modalities.validation.drift import MIN_RENAMED_COVERAGE
from vitimm_core.modalities.validation.input_statistics import InputComparison
from vitimm_core.modalities.validation.stays_to_check import StaysToCheck

_MAX_SUGGESTION_COUNT = 3


def suggest_concept_flags(series: InputComparison, stays: StaysToCheck, sample_count: int) -> dict[str, str]:
    """Return, by name, the flags that map each frequent unmapped variable that may be the missing `series`."""
    if (concept := _find_series_concept(series, stays)) is None:
        return {}
    stay_counts: Counter[str] = Counter()
    for entry in stays.variables:
        if entry.kind == "measurement" and not (entry.concept or stays.schema.has_variable(entry.name)):
            stay_counts[entry.name] += entry.stay_count
    # With several cut-offs there are more samples than stays.
    stay_count = min(sample_count, max((entry.stay_count for entry in stays.variables), default=0))
    flags_by_name: dict[str, str] = {}
    for mapping in stays.mappings:
        name = mapping.variable
        if mapping.concept or name in flags_by_name or stay_counts[name] < max(MIN_RENAMED_COVERAGE * stay_count, 1):
            continue
        if mapping.candidate != concept.id and stays.matcher.suggest_concept(name) != concept:
            continue
        is_convertible = bool(mapping.unit and find_conversion(mapping.unit, concept))
        if mapping.unit and not is_convertible and is_known_unit(mapping.unit):
            continue  # another quantity
        flags = [] if mapping.candidate == concept.id else [format_flag("concept", name, concept.id)]
        unit = _find_unit(mapping, concept, series)
        if not is_convertible and (mapping.unit or unit not in ("", concept.unit)):
            flags.append(format_flag("unit", name, unit or "UNIT"))
        flags_by_name[name] = " ".join(flags)
    return dict(list(flags_by_name.items())[:_MAX_SUGGESTION_COUNT])


def list_unit_flags(series: InputComparison, stays: StaysToCheck) -> list[str]:
    """Return `--unit` for each variable that states no unit and may be why `series` is on another scale."""
    if (concept := _find_series_concept(series, stays)) is None:
        return []
    return [
        format_flag("unit", mapping.variable, unit or "UNIT")
        for mapping in stays.mappings
        if mapping.concept == concept.id and not mapping.unit and mapping.median is not None
        if (unit := _find_unit(mapping, concept, series)) != concept.unit
    ][:_MAX_SUGGESTION_COUNT]


def _find_series_concept(series: InputComparison, stays: StaysToCheck) -> Concept | None:
    return stays.matcher.vocabulary.concepts.get(stays.find_series_concept(series.name))


def _find_unit(mapping: VariableMapping, concept: Concept, series: InputComparison) -> str:
    """Return the unit in which the values of `mapping` resemble the training values of `series`, or an empty string."""
    if series.expected.range is None or series.expected.unit != concept.unit:
        return ""
    return find_nearest_unit(mapping, concept, series.expected.range.stay_percentiles[2])
