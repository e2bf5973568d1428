"""The outcome `sepsis`, by Sepsis-3 (Singer et al., JAMA 2016;315:801; Seymour et al., JAMA 2016;315:762)."""

import numpy as np
import pandas as pd

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.reading import UNRECORDED_ORGANS_ARE_NORMAL
from vitimm_core.tasks.outcomes.base import Onsets
from vitimm_core.tasks.outcomes.records import iter_timelines, list_concepts, require_concepts
from vitimm_core.tasks.outcomes.sofa import ORGAN_MEASUREMENTS, SOFA_CONCEPTS, compute_score_steps, score_organs
from vitimm_core.tasks.outcomes.time_search import find_first_hours, find_last_values, find_window_bounds

_MAX_CULTURE_DELAY_HOURS = 24.0
_MAX_ANTIBIOTIC_DELAY_HOURS = 72.0
_HOURS_BEFORE_SUSPICION, _HOURS_AFTER_SUSPICION = 48.0, 24.0
_PRE_ADMISSION_SUSPICION_HOURS = 72.0
_MIN_SOFA_RISE = 2
_DEFINITION = (
    "The onset is that of sepsis, by Sepsis-3. An infection is suspected at an antibiotic that a culture follows "
    "within 24 hours, or at a culture that an antibiotic follows within 72; this counts from 72 hours before the stay. "
    "From 48 hours before a suspicion to 24 after it, the onset is the first time at which SOFA is at least 2 above "
    "its earlier minimum in that window.",
    "SOFA sums each organ's worst score in the last 24 hours. An organ with no record scores 0, and the coma scale "
    "counts as it is recorded, even under sedation.",
)


def find_sepsis_onsets(cohort: Cohort) -> Onsets:
    """Return the time of the first rise in SOFA near a suspected infection."""
    dataset, stay_count = cohort.dataset, len(cohort.dataset.stays)
    antibiotics = dataset.concept_matcher.vocabulary.list_drugs("antibiotic")
    needs = {"cultures": ("culture",), "antibiotics": tuple(antibiotics)}
    present, advice = list_concepts(dataset), ""
    if UNRECORDED_ORGANS_ARE_NORMAL not in dataset.manifest.ingest_options.assume:
        if all(present.intersection(concepts) for concepts in needs.values()):
            advice = f"To compute SOFA without it, add --assume {UNRECORDED_ORGANS_ARE_NORMAL}."
        needs |= ORGAN_MEASUREMENTS
    require_concepts(dataset, "sepsis", needs, advice)

    hours, no_culture_count = np.full(stay_count, np.nan), 0
    for timelines in iter_timelines(dataset, cohort.stay_rows, [*SOFA_CONCEPTS, *antibiotics, "culture"]):
        # A culture's value may be its result, so a negative one counts as sampled too.
        doses, cultures = timelines.select_events(*antibiotics), timelines.select_events("culture")
        suspicions = find_suspicions(doses[doses["value"] != 0], cultures)
        rises = select_score_rises(compute_score_steps(score_organs(timelines).values()), suspicions)
        hours = np.fmin(hours, find_first_hours(rises, stay_count))
        no_culture_count += len(timelines.rows) - cultures["stay"].nunique()
    missing = [name for name, concepts in ORGAN_MEASUREMENTS.items() if present.isdisjoint(concepts)]
    missing += [name for name in ("mechanical_ventilation", "urine_output") if name not in present]
    missing += ["vasopressors"] * present.isdisjoint(dataset.concept_matcher.vocabulary.list_drugs("vasopressor"))
    warnings = [f"SOFA is too low in some stays, because the data has no {', '.join(missing)}."] if missing else []
    definition = [*_DEFINITION, *warnings]
    if 2 * no_culture_count > len(cohort.stay_rows):
        warnings.append(
            "Most stays have no culture, so they count as free of sepsis. Check that cultures are recorded."
        )
    counts = {"Stays with no culture, which are negative": no_culture_count}
    return Onsets(hours, definition, stay_counts=counts, warnings=warnings)


def find_suspicions(antibiotics: pd.DataFrame, cultures: pd.DataFrame) -> pd.DataFrame:
    """Return `stay` and `hours` of each suspected infection. Both arguments are sorted by stay and time."""
    frames = []
    for first, second, max_delay_hours in (
        (antibiotics, cultures, _MAX_CULTURE_DELAY_HOURS),
        (cultures, antibiotics, _MAX_ANTIBIOTIC_DELAY_HOURS),
    ):
        starts, stops = find_window_bounds(second, first, 0, max_delay_hours)
        frames.append(first.loc[stops > starts, ["stay", "hours"]])
    suspicions = pd.concat(frames).drop_duplicates()
    return suspicions[suspicions["hours"] >= -_PRE_ADMISSION_SUSPICION_HOURS]


def select_score_rises(steps: pd.DataFrame, suspicions: pd.DataFrame) -> pd.DataFrame:
    """Return the `steps` of SOFA that are in the window of a suspicion, and at least 2 above its minimum so far."""
    starts, stops = find_window_bounds(steps, suspicions, -_HOURS_BEFORE_SUSPICION, _HOURS_AFTER_SUSPICION)
    window_starts = suspicions.assign(hours=suspicions["hours"] - _HOURS_BEFORE_SUSPICION)
    initial_scores = np.nan_to_num(find_last_values(steps, window_starts, 1e9))
    counts = stops - starts
    windows = np.repeat(np.arange(len(suspicions)), counts)
    window_steps = steps.iloc[np.arange(len(windows)) + (stops - counts.cumsum())[windows]]
    minima = np.minimum(window_steps["value"].groupby(windows).cummin(), initial_scores[windows])
    return window_steps[window_steps["value"].to_numpy() - minima.to_numpy() >= _MIN_SOFA_RISE]
