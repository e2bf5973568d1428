"""The set and order of the chart's panels, taken from a catalogue or fitted to the training split."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Final, NamedTuple, NotRequired, TypedDict

import numpy as np

from vitimm_clinical.catalogue import CATALOGUES, PAPER_VARIABLES
from vitimm_clinical.measurements import Measurements, SeriesKey, find_requested_index, get_concept_name
from vitimm_core import UserError, find_concept

PANEL_INDICES_KEY: Final = "places"
"""The key under which runs store a `Grid`'s panel indices."""

_MAX_LEVEL_COUNT = 8
_MIN_STAY_COUNT = 5
"""The number of training stays that must have a level or a dropped variable, for a run to store its text."""
_MAX_LISTED_NAME_COUNT = 8


class PanelKey(NamedTuple):
    """Identifies a panel: by concept, or else by case-folded name and normalized unit; and by case-folded level."""

    concept: str
    name: str
    unit: str
    level: str


class PanelSpec(TypedDict):
    """The settings of one panel. Runs store these keys, so they must not be renamed."""

    name: str
    unit: str
    colour: str
    guides: list[float]
    limits: tuple[float, float] | None


class Grid(TypedDict):
    """The result of `fit`. Runs store these keys, so they must not be renamed."""

    cells: list[PanelSpec]
    columns: int | None
    places: dict[str, dict[str, int]]
    """An index into `cells`, by case-folded name and then by normalized unit; -1 beyond `max_variables`."""
    dropped: dict[str, int]
    """The number of training measurements that have no panel, by reason."""
    concepts: NotRequired[dict[str, int]]
    """Like `places`, by concept id."""
    levels: NotRequired[dict[str, dict[str, int]]]
    """Like `places`, by `get_level_key` and then by case-folded level."""
    onset_concepts: NotRequired[list[str]]
    """The indicators that the training stays record only when they are 1, so that a 0 must be left out."""


@lru_cache(maxsize=1024)
def normalize_unit(unit: str) -> str:
    """Return a key that is equal for different spellings of `unit`, such as "°C" and "deg C"."""
    return re.sub(r"[\s.°]|^deg(?=\s*[cf]$)", "", unit.casefold()).replace("μ", "u").replace("mcg", "ug")


def format_panel_name(name: str, unit: str) -> str:
    return f"{name} ({unit or 'no unit'})"


def has_variable(grid: Grid, name: str) -> bool:
    """Return whether `grid` was fitted with a variable called `name`, in any unit."""
    return name.casefold() in grid[PANEL_INDICES_KEY]


def get_level_key(concept: str, name: str) -> str:
    return f"concept/{concept}" if concept else name.casefold()


def get_panel_index(grid: Grid, key: SeriesKey, is_coded: bool) -> int | None:
    """Return the index of the panel for the numeric series `key`, or None if `grid` does not know it.

    In coded data the unit must match too, because one label can denote several tests with different units.
    """
    concept_indices = grid.get("concepts", {})
    if key.concept in concept_indices:
        return concept_indices[key.concept]
    index_by_unit = grid[PANEL_INDICES_KEY].get(key.name.casefold(), {})
    unit_key = normalize_unit(key.unit)
    is_unit_optional = len(index_by_unit) == 1 and (not is_coded or not unit_key or "" in index_by_unit)
    index = next(iter(index_by_unit.values())) if is_unit_optional else index_by_unit.get(unit_key)
    # A coded test with a concept's label but no concept is another test, such as one of urine.
    is_other_test = (is_coded or key.concept) and index != -1 and index in concept_indices.values()
    return None if is_other_test else index


def build_catalogue_grid(catalogue_name: str) -> Grid:
    """Return the fixed grid of `CATALOGUES[catalogue_name]`."""
    catalogue = CATALOGUES[catalogue_name]
    cells = [
        PanelSpec(
            name=variable.name,
            unit=variable.unit,
            colour=variable.colour,
            guides=[*variable.normal_range],
            limits=variable.limits,
        )
        for variable in catalogue
        if not variable.panel_name
    ]
    index_by_name = {panel_spec["name"]: index for index, panel_spec in enumerate(cells)}
    panel_indices = {
        variable.name.casefold(): {normalize_unit(variable.unit): index_by_name[variable.panel_name or variable.name]}
        for variable in catalogue
    }
    return {"cells": cells, "columns": 6, PANEL_INDICES_KEY: panel_indices, "dropped": {}}


def fit_grid(
    samples: Sequence[Measurements], requested_names: Sequence[str], max_panel_count: int, prefers_concepts: bool
) -> Grid:
    """Return a grid with a panel for each concept in `samples`, each other variable, and each frequent level.

    Panels follow the order of `requested_names` or, if that is empty, descending frequency. If they exceed
    `max_panel_count`, the rarest without a concept are counted under `dropped`. So are all of those, if the data is
    coded and `prefers_concepts`: most items of a hospital's dictionary are alarm limits and checklists.
    """
    is_coded = any(sample["is_coded"] for sample in samples)
    spelling_counts, common_keys = _count_spellings(samples, is_coded)
    rare_level_count = _drop_rare_levels(spelling_counts, common_keys)
    request_indices = {
        key: min(find_requested_index(spelling, requested_names) or 0 for spelling in counts)
        for key, counts in spelling_counts.items()
    }
    _check_requested_names(requested_names, [spelling for counts in spelling_counts.values() for spelling in counts])
    spellings = _choose_spellings(spelling_counts)

    def get_sort_key(key: PanelKey) -> tuple[int, int, str, PanelKey]:
        return request_indices[key], -spelling_counts[key].total(), spellings[key].name.casefold(), key

    keys = sorted(spelling_counts, key=get_sort_key)
    concept_count = sum(bool(key.concept) for key in keys)
    if len(keys) > max_panel_count and prefers_concepts and is_coded and concept_count:
        max_panel_count = min(max_panel_count, concept_count)
    kept_keys = set(sorted(keys, key=lambda key: not key.concept)[:max_panel_count])
    name_counts = Counter((spelling.name.casefold(), key.level) for key, spelling in spellings.items())
    grid: Grid = {"cells": [], "columns": None, PANEL_INDICES_KEY: {}, "dropped": {}, "concepts": {}, "levels": {}}
    for key in keys:
        spelling, index = spellings[key], len(grid["cells"]) if key in kept_keys else -1
        if key.level:
            grid["levels"].setdefault(get_level_key(key.concept, key.name), {})[key.level] = index
        elif not key.concept:
            grid[PANEL_INDICES_KEY].setdefault(key.name, {})[key.unit] = index
        else:
            grid["concepts"][key.concept] = index
            if not is_coded:
                grid[PANEL_INDICES_KEY].setdefault(spelling.name.casefold(), {})[""] = index
        if index >= 0:
            is_ambiguous = not key.concept and name_counts[spelling.name.casefold(), key.level] > 1
            grid["cells"].append(_build_panel_spec(spelling, index, is_ambiguous, samples[0]["uses_catalogue"]))
    grid["onset_concepts"] = _list_onset_concepts(samples, list(grid["concepts"]))
    if dropped_keys := [key for key in keys if key not in kept_keys]:
        names = list(dict.fromkeys(spellings[key].name for key in dropped_keys))
        common_names = [*dict.fromkeys(spellings[key].name for key in dropped_keys if key in common_keys)]
        listed_names = common_names[:_MAX_LISTED_NAME_COUNT]
        listed = ", ".join(listed_names + ["..."] * (len(names) > len(listed_names)))
        advice = "clinical.variables=all and a higher clinical.max_variables add them"
        reason = f"training measurements of {len(names)} variables with no panel ({listed}); {advice}"
        grid["dropped"][reason] = sum(spelling_counts[key].total() for key in dropped_keys)
    if rare_level_count:
        grid["dropped"]["training results in words that are too rare for a panel"] = rare_level_count
    return grid


def _build_panel_spec(spelling: SeriesKey, index: int, is_ambiguous: bool, uses_catalogue: bool) -> PanelSpec:
    name, colour = spelling.name, PAPER_VARIABLES[index % len(PAPER_VARIABLES)].colour
    name = format_panel_name(name, spelling.unit) if is_ambiguous else name
    panel_spec = PanelSpec(name=name, unit=spelling.unit, colour=colour, guides=[], limits=None)
    if spelling.level:
        return {**panel_spec, "name": f"{name}: {spelling.level}", "limits": (-0.5, 1.5)}
    for variable in PAPER_VARIABLES:
        if uses_catalogue and (variable.name, variable.unit) == spelling[:2]:
            return {**panel_spec, "guides": [*variable.normal_range], "limits": variable.limits}
        if spelling.concept and (concept := find_concept(variable.name)) and concept.id == spelling.concept:
            normal_range = np.array(variable.normal_range, float)
            is_fahrenheit = variable.unit == "°F"
            panel_spec["guides"] = (((normal_range - 32) / 1.8).round(1) if is_fahrenheit else normal_range).tolist()
    return panel_spec


def _count_spellings(
    samples: Sequence[Measurements], is_coded: bool
) -> tuple[dict[PanelKey, Counter[SeriesKey]], set[PanelKey]]:
    """Return the measurement count of each spelling, grouped by panel; and the panels that enough stays have."""
    counts: Counter[tuple[str, ...]] = Counter()
    stay_ids: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for sample in samples:
        offsets = sample["offsets"]
        for index, key in enumerate(map(tuple, sample["keys"])):
            counts[key] += offsets[index + 1] - offsets[index]
            if len(stay_ids[key]) < _MIN_STAY_COUNT:
                stay_ids[key].add(sample["stay_id"])
    spellings = [SeriesKey(*key) for key in counts]
    concept_by_name = {} if is_coded else {item.name.casefold(): item.concept for item in spellings if item.concept}
    unit_keys_by_name = defaultdict(set)
    for spelling in spellings:
        if not spelling.concept and (unit_key := normalize_unit(spelling.unit)):
            unit_keys_by_name[spelling.name.casefold()].add(unit_key)
    spelling_counts: dict[PanelKey, Counter[SeriesKey]] = defaultdict(Counter)
    for spelling in spellings:
        name, level = spelling.name.casefold(), spelling.level.casefold()
        # A variable in a unit that does not convert shares its concept's panel, where the core finds the conflict.
        if concept := spelling.concept or ("" if level else concept_by_name.get(name, "")):
            panel_key = PanelKey(concept, "", "", level)
        else:
            # If a variable has exactly one non-blank unit, its measurements with a blank unit get that one.
            unit_keys = unit_keys_by_name[name]
            unit_key = min(unit_keys) if len(unit_keys) == 1 else normalize_unit(spelling.unit) if is_coded else ""
            panel_key = PanelKey("", name, "" if level else unit_key, level)
        spelling_counts[panel_key][spelling] = counts[spelling]
    ids_by_key = {key: set().union(*(stay_ids[item] for item in items)) for key, items in spelling_counts.items()}
    return spelling_counts, {key for key, ids in ids_by_key.items() if len(ids) >= _MIN_STAY_COUNT}


def _drop_rare_levels(spelling_counts: dict[PanelKey, Counter[SeriesKey]], common_keys: set[PanelKey]) -> int:
    """Keep each variable's most frequent levels among `common_keys`. Return the number of results with another."""
    rare_level_count, level_counts = 0, Counter[tuple[str, str]]()
    level_keys = [key for key in spelling_counts if key.level]
    for key in sorted(level_keys, key=lambda key: (-spelling_counts[key].total(), key)):
        if key in common_keys and level_counts[key.concept, key.name] < _MAX_LEVEL_COUNT:
            level_counts[key.concept, key.name] += 1
        else:
            rare_level_count += spelling_counts.pop(key).total()
    return rare_level_count


def _choose_spellings(spelling_counts: dict[PanelKey, Counter[SeriesKey]]) -> dict[PanelKey, SeriesKey]:
    """Return each panel's most frequent spelling. A concept with several names, or a shared one, gets its own."""
    names_by_concept, concepts_by_name = defaultdict(set), defaultdict(set)
    for spelling in (item for counts in spelling_counts.values() for item in counts if item.concept):
        names_by_concept[spelling.concept].add(spelling.name.casefold())
        concepts_by_name[spelling.name.casefold()].add(spelling.concept)
    spellings = {}
    for key, counts in spelling_counts.items():
        spelling = min(counts, key=lambda item: (not item.concept, not item.unit, -counts[item], item))
        if len(names_by_concept[key.concept]) > 1 or (
            key.concept and len(concepts_by_name[spelling.name.casefold()]) > 1
        ):
            spelling = spelling._replace(name=get_concept_name(key.concept))
        spellings[key] = spelling
    return spellings


def _list_onset_concepts(samples: Sequence[Measurements], concept_ids: list[str]) -> list[str]:
    onset_ids = {key for key in concept_ids if (concept := find_concept(key)) and concept.is_indicator}
    for sample in samples if onset_ids else ():
        for index, (_, _, concept_id, _) in enumerate(sample["keys"]):
            if concept_id in onset_ids and not sample["points"][1, slice(*sample["offsets"][index : index + 2])].all():
                onset_ids.remove(concept_id)
    return sorted(onset_ids)


def _check_requested_names(requested_names: Sequence[str], spellings: list[SeriesKey]) -> None:
    for name in requested_names:
        if all(find_requested_index(spelling, [name]) is None for spelling in spellings):
            matches = get_close_matches(name.casefold(), [variable.name.casefold() for variable in PAPER_VARIABLES], 1)
            hint = f" It may be called '{matches[0]}'." if matches and matches[0] != name.casefold() else ""
            raise UserError(
                f"clinical.variables contains '{name}', which no training stay has.{hint} "
                "Correct or remove it; vitimm prepare lists the names and their concepts."
            )
