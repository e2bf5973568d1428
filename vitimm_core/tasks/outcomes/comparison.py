"""Resolves a rule's condition against a dataset: which events it names, and in which unit it compares them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vitimm_core.concepts.conversion import find_conversion
from vitimm_core.concepts.mapper import VariableMapping
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.units import are_units_equivalent, list_distinct_units
from vitimm_core.concepts.vocabulary import Concept
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.tasks.conditions import Condition


@dataclass(frozen=True)
class Comparison:
    """A condition on the events of `concept` or, without one, of `variables`."""

    condition: Condition
    concept: str = ""
    variables: Sequence[str] = ()
    """The names that the data has for `concept`, if there is one."""
    unread_variables: Sequence[str] = ()
    """Variables that are named like `concept`, but are not mapped to it."""
    threshold: float | None = None
    """In `unit`. None if the condition compares words or a list."""
    unit: str = ""
    is_unit_required: bool = False
    """Whether the events have other units too, as a drug's amounts and rates do."""

    def describe(self) -> str:
        if self.threshold is None:
            return str(self.condition)
        return f"{self.condition.name} {self.condition.operator} {self.threshold:.6g} {self.unit}".rstrip()

    def compute_unit_mask(self, records: pd.DataFrame) -> np.ndarray:
        """Return a mask of the `records` that can be compared with `threshold`."""
        return (records["unit"] == self.unit).to_numpy() | (not self.is_unit_required)

    def compute_match_mask(self, records: pd.DataFrame) -> np.ndarray:
        condition, values = self.condition, records["value"].to_numpy()
        if self.threshold is None:
            texts = records["text"]
            return np.where(texts != "", condition.match_levels(texts), condition.match_levels(values))
        if condition.is_ordering:
            return condition.compare_ordered(values, self.threshold)
        return ~np.isnan(values) & ((values == self.threshold) != condition.is_negated)

    def convert_to_risks(self, values: np.ndarray) -> np.ndarray:
        """Return scores that rise as `values` approach the values that meet the condition."""
        if self.condition.is_ordering:
            return values if self.condition.operator.startswith(">") else -values
        return -np.abs(values - self.threshold)


def resolve_condition(condition: Condition, dataset: PreparedDataset, schema: InputSchema) -> Comparison:
    """A concept's id selects all of its variables. Any other name is a variable's or, failing that, a concept's."""
    vocabulary, key = dataset.concept_matcher.vocabulary, normalize_name(condition.name)
    keys = {
        key,
        *(normalize_name(name) for name, run_name in schema.renames.items() if normalize_name(run_name) == key),
    }
    all_mappings, concept = dataset.manifest.mappings, dataset.concept_matcher.find_concept(condition.name)
    mappings = [item for item in all_mappings if normalize_name(item.variable) in keys]
    concept_mappings = [item for item in all_mappings if concept and item.concept == concept.id]
    if concept and concept_mappings and (not mappings or key == normalize_name(concept.id)):
        unread_names = {item.variable for item in mappings} - {item.variable for item in concept_mappings}
        mappings, comparison = (
            concept_mappings,
            Comparison(condition, concept.id, unread_variables=sorted(unread_names)),
        )
    else:
        comparison = Comparison(condition)
    comparison = replace(comparison, variables=list(dict.fromkeys(item.variable for item in mappings)))
    if not mappings:
        advice = "No stay has events of that name. For a column of the stays, use --label or --where."
        names = {name for item in all_mappings for name in (item.variable, item.concept) if name}
        raise make_unknown_name_error("variable", condition.name, names, advice)
    if (quantity := condition.parse_quantity()) is None:
        if condition.is_ordering:
            raise UserError(
                f"--outcome '{condition}' compares with '{condition.values[0]}'. Write a number, as in 2.5."
            )
        return comparison

    concept_ids = sorted({item.concept for item in mappings} - {""})
    if len(concept_ids) > 1:
        raise UserError(f"--outcome '{condition}' is ambiguous. Name one of the concepts {', '.join(concept_ids)}.")
    concept, (threshold, unit) = vocabulary.concepts[concept_ids[0]] if concept_ids else None, quantity
    if concept and unit and (conversion := find_conversion(unit, concept)):
        threshold, unit = round(conversion.apply(threshold), 9), conversion.unit
    units = list_distinct_units(Counter(item.concept_unit for item in mappings), condition.name)
    if concept and concept.drug_class and (unit in units or (threshold == 0 and not unit)):
        return replace(comparison, threshold=threshold, unit=unit, is_unit_required=bool(unit))
    if len(units) > 1 and not schema.has_same_unit(condition.name):
        advice = "State the unit in the rule" if concept else f"If they are one, add --same-unit '{condition.name}'"
        raise UserError(f"--outcome '{condition}' needs one unit, but the data has {', '.join(units)}. {advice}.")
    if units and not any(are_units_equivalent(unit, other, condition.name) for other in units):
        raise UserError(f"--outcome '{condition}' is in {unit}, but the data is in {units[0]}. Write it in that unit.")
    if concept and not unit:
        _check_implied_unit(condition, threshold, concept, max(mappings, key=lambda item: item.count))
    return replace(comparison, threshold=threshold, unit=unit or next(iter(units), ""))


def _check_implied_unit(condition: Condition, threshold: float, concept: Concept, mapping: VariableMapping) -> None:
    """Raise `UserError` if `threshold` is implausible in the concept's unit, or fits the raw data's unit better."""
    low, high = concept.range or (-math.inf, math.inf)
    is_doubtful = threshold != 0 and not low <= threshold <= high
    conversion = find_conversion(mapping.unit, concept) if mapping.unit and mapping.factor != 1 else None
    if conversion and mapping.median and min(threshold, conversion.apply(mapping.median)) > 0:
        raw_distance, converted_distance = (
            abs(math.log(threshold / median)) for median in (mapping.median, conversion.apply(mapping.median))
        )
        is_doubtful |= 2 * raw_distance < converted_distance
    if is_doubtful:
        example = mapping.unit if conversion else mapping.concept_unit
        raise UserError(
            f"--outcome '{condition}' would be read in {mapping.concept_unit or 'no unit'}, the unit of {concept.id}, "
            f"where {threshold:g} is unlikely. Correct it, or state its unit, as in '{condition} {example}'."
        )
