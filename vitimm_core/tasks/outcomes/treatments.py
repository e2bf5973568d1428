"""The outcomes `vasopressors` and `ventilation`: the start of a treatment."""

from collections.abc import Collection

import numpy as np

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import format_names
from vitimm_core.tasks.outcomes.base import PRE_ADMISSION_HOURS, Onsets
from vitimm_core.tasks.outcomes.records import iter_records, require_concepts
from vitimm_core.tasks.outcomes.time_search import drop_earlier_episodes, find_first_hours

_SINCE = f"from {PRE_ADMISSION_HOURS:g} hours before the stay"


def find_vasopressor_onsets(cohort: Cohort) -> Onsets:
    """Return the time of the first dose. A record with no amount may be only an order, so it is a last resort."""
    drugs = cohort.dataset.concept_matcher.vocabulary.list_drugs("vasopressor")
    require_concepts(cohort.dataset, "vasopressors", {f"a vasopressor ({', '.join(drugs)})": drugs})
    dose_hours, order_hours = _find_starts(cohort, drugs)
    definition = f"The onset is the first dose or infusion of any of {', '.join(drugs)}, {_SINCE}."
    warnings = _list_doubtful_drug_warnings(cohort.dataset, drugs)
    if np.isnan(dose_hours).all() and not np.isnan(order_hours).all():
        warning = "No vasopressor has an amount or a rate, so each record counts, though it may be only an order."
        return Onsets(order_hours, [definition, warning], warnings=[warning, *warnings])
    order_count = int((np.isnan(dose_hours) & ~np.isnan(order_hours))[cohort.stay_rows].sum())
    counts = {"Stays whose vasopressors have no amount or rate, which are negative": order_count}
    definition += " An order, with no amount or rate, does not count."
    return Onsets(dose_hours, [definition], stay_counts=counts, warnings=warnings)


def _list_doubtful_drug_warnings(dataset: PreparedDataset, drugs: Collection[str]) -> list[str]:
    """Return a warning if unmapped orders may be one of `drugs`, and `--concept` has not said what they are."""
    matcher = dataset.concept_matcher
    answered_keys = set(map(normalize_name, matcher.answers.concepts))
    names = {
        mapping.variable: None
        for mapping in dataset.manifest.mappings
        if mapping.is_drug and not mapping.concept and normalize_name(mapping.variable) not in answered_keys
        if (drug := matcher.suggest_drug(mapping.variable)) and drug.id in drugs
    }
    warning = (
        f"Not counted as vasopressors, since they may be combination products: {format_names(list(names))}. "
        "Add --concept NAME=DRUG to count one, or --concept NAME=none."
    )
    return [warning] if names else []


def find_ventilation_onsets(cohort: Cohort) -> Onsets:
    """Return the time of the first record of invasive ventilation."""
    require_concepts(cohort.dataset, "ventilation", {"mechanical_ventilation": ["mechanical_ventilation"]})
    hours, _ = _find_starts(cohort, ["mechanical_ventilation"])
    return Onsets(hours, [f"The onset is the first record of invasive mechanical ventilation, {_SINCE}."])


def _find_starts(cohort: Cohort, concepts: Collection[str]) -> np.ndarray:
    """Return 2 × stays: the hours of the first record with a positive value, and of the first with no value.

    All stays of the dataset are read, so that the definition does not depend on the cohort.
    """
    stay_count = len(cohort.dataset.stays)
    hours = np.full((2, stay_count), np.nan)
    for _, records in iter_records(cohort.dataset, np.arange(stay_count), concepts):
        records = drop_earlier_episodes(records)
        masks = records["value"] > 0, records["value"].isna()
        hours = np.fmin(hours, [find_first_hours(records[mask], stay_count) for mask in masks])
    return hours
