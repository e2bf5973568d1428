"""Extract a stay's doses by drug and unit, and compute their cumulative sum over time."""

from collections import defaultdict
from math import isnan
from typing import NamedTuple, TypedDict

import numpy as np

from vitimm_core import Stay, find_concept, load_item_list
from vitimm_medications.catalogue import CATEGORY_BY_CLASS, CATEGORY_BY_DRUG, DRUG_BY_NAME
from vitimm_medications.units import get_unit_conversion, parse_rate_unit

type Dose = tuple[float, float, float]
"""The start hour, the end hour and the amount."""

COUNT_UNIT = "times"
"""The unit of doses that have no amount."""
_ITEM_LIST = "paper_drugs"
_DEFAULT_WEIGHT_KG = 80.0
_MAX_RATE_HOURS = 4.0


class Doses(TypedDict):
    """The result of `load`. Series `i` has `names[i]`, `units[i]` and `doses[offsets[i]:offsets[i + 1]]`."""

    is_coded: bool
    """Whether the events have the codes of a dictionary, whose units the user cannot correct."""
    uses_catalogue: bool
    administered_names: list[str]
    """Every drug of the stay, rendered or not, in alphabetical order."""
    names: list[str]
    units: list[str]
    panel_names: list[str]
    """Each drug's category or, if it has none, its own name."""
    offsets: list[int]
    doses: np.ndarray
    """Shape (dose_count, 3), with a `Dose` in each row."""
    cutoff: float


class _Row(NamedTuple):
    label: str
    code: str
    concept: str
    unit: str
    start: float
    end: float
    amount: float


class _Drug(NamedTuple):
    name: str
    unit: str
    """Empty for a drug that is not known."""
    panel_name: str


def extract_doses(stay: Stay, prefers_catalogue: bool, is_legacy: bool) -> Doses | None:
    """Return the doses of `stay`, or None if it has none. Unusable rows are counted in `stay.dropped`.

    With `prefers_catalogue`, data that has the codes of the paper's drugs is read by those alone.
    """
    rows, uses_catalogue = _select_drug_rows(stay, prefers_catalogue)
    is_coded = uses_catalogue or (not is_legacy and any(row.code for row in rows))
    if not (is_legacy or uses_catalogue):
        rows = _integrate_rates(stay, rows)
    first_hour = max(stay.window_start, 0.0)
    administered_names: set[str] = set()
    doses_by_key: dict[tuple[str, str, str], list[Dose]] = defaultdict(list)
    for row in rows:
        unit, start, end, amount = row.unit, row.start, row.start if isnan(row.end) else row.end, row.amount
        if reason := _get_drop_reason(start - first_hour, end - first_hour, amount):
            stay.count_dropped(reason)
            continue
        drug = _identify_drug(row, uses_catalogue, is_legacy)
        administered_names.add(drug.name)
        if isnan(amount):
            # Without an amount, only the number of administrations can be summed.
            unit, amount, start, end = COUNT_UNIT, 1.0, max(start, first_hour), max(start, first_hour)
        conversion = get_unit_conversion(unit, drug.unit)
        is_countable = unit == COUNT_UNIT and not uses_catalogue
        if uses_catalogue and not drug.unit:
            stay.count_dropped("doses of drugs that are named but not rendered")
        elif conversion is None:
            stay.count_dropped("doses given as a rate, not an amount")
        elif is_coded and drug.unit and conversion.unit != drug.unit and not is_countable:
            stay.count_dropped("doses in a unit that cannot be converted")
        else:
            visible_fraction = (end - first_hour) / (end - start) if start < first_hour else 1.0
            dose = (max(start, first_hour), end, amount * conversion.factor * visible_fraction)
            doses_by_key[drug.name, conversion.unit, drug.panel_name].append(dose)
    if not administered_names:
        return None
    keys = sorted(doses_by_key)
    return {
        "is_coded": is_coded,
        "uses_catalogue": uses_catalogue,
        "administered_names": sorted(administered_names, key=lambda name: (name.casefold(), name)),
        "names": [name for name, _, _ in keys],
        "units": [unit for _, unit, _ in keys],
        "panel_names": [panel_name for _, _, panel_name in keys],
        "offsets": [0, *np.cumsum([len(doses_by_key[key]) for key in keys]).tolist()],
        "doses": np.array([dose for key in keys for dose in sorted(doses_by_key[key])]).reshape(-1, 3),
        "cutoff": float(stay.cutoff),
    }


def _select_drug_rows(stay: Stay, prefers_catalogue: bool) -> tuple[list[_Row], bool]:
    """Return each medication and each input that is a drug, and whether the catalogue applies to them."""
    events, item_list = stay.event_arrays, load_item_list(_ITEM_LIST)
    kinds, codes, concepts = (events[name] for name in ("kind", "code", "concept"))
    is_drug, is_input = kinds == "medication", kinds == "input"
    is_listed = is_drug.copy()
    is_listed[is_input] = [code in item_list.names_by_code for code in codes[is_input]]
    uses_catalogue = prefers_catalogue and item_list.applies_to(codes[is_listed])
    drug_events = events.select_rows(is_listed if uses_catalogue else is_drug | (is_input & (concepts != "")))
    unit_column, value_column = ("unit", "value") if uses_catalogue else ("concept_unit", "concept_value")
    names = ("variable", "code", "concept", unit_column, "hours", "end_hours")
    # MEDS stores float32, so casting first gives the same result from MEDS as from the raw tables.
    amounts = drug_events[value_column].astype(np.float32)
    return list(map(_Row, *(drug_events[name].tolist() for name in names), amounts.tolist())), uses_catalogue


def _identify_drug(row: _Row, uses_catalogue: bool, is_legacy: bool) -> _Drug:
    if uses_catalogue or is_legacy:
        # With the catalogue only the code is matched: a row that merely has the same name may repeat another's dose.
        name = load_item_list(_ITEM_LIST).names_by_code.get(row.code, "") if uses_catalogue else row.label.strip()
        if drug := DRUG_BY_NAME.get(name.casefold()):
            return _Drug(drug.name, drug.unit, CATEGORY_BY_DRUG[drug.name])
    elif row.concept and (concept := find_concept(row.concept)):
        return _Drug(concept.name, concept.unit, CATEGORY_BY_CLASS.get(concept.drug_class, concept.name))
    name = row.label if uses_catalogue else (row.concept or row.label).strip().capitalize()
    return _Drug(name, "", CATEGORY_BY_DRUG.get(name, name) if is_legacy else name)


def _integrate_rates(stay: Stay, rows: list[_Row]) -> list[_Row]:
    """Return `rows`, with each rate replaced by the amount that it delivers.

    A rate with no end lasts until the drug's next rate, for at most `_MAX_RATE_HOURS`.
    """
    integrated_rows, next_starts, weight = [], dict[str, float](), _find_weight(stay)
    for row in reversed(rows):
        if (rate_unit := parse_rate_unit(row.unit)) and not isnan(row.amount):
            key = row.concept or row.label.strip().casefold()
            end = row.end
            if isnan(end):
                end = min(next_starts.get(key, np.inf), row.start + _MAX_RATE_HOURS, stay.cutoff)
            next_starts[key] = row.start
            if row.amount == 0 or end == row.start:
                continue
            amount = row.amount * (end - row.start) / rate_unit.hours
            if rate_unit.is_per_kilogram:
                amount *= weight or _DEFAULT_WEIGHT_KG
                stay.count_dropped(f"missing weights for a rate per kg, taken as {_DEFAULT_WEIGHT_KG:g} kg", not weight)
            row = row._replace(unit=rate_unit.amount_unit, end=end, amount=amount)
        integrated_rows.append(row)
    return integrated_rows[::-1]


def _find_weight(stay: Stay) -> float | None:
    """Return the first measured weight in kg, else the fact `weight`, or None."""
    events = stay.event_arrays
    weights = events["concept_value"][events["concept"] == "weight"]
    facts = [value for name, value in stay.facts.items() if name.casefold() in ("weight", "weight_kg")]
    return next((float(value) for value in (*weights, *facts) if not isinstance(value, str) and 0 < value < 500), None)


def _get_drop_reason(start: float, end: float, amount: float) -> str | None:
    """`start` and `end` count from the first visible hour."""
    if end < start:
        return "doses that end before they start"
    if start < 0 and end <= 0:
        return "doses before the stay"
    if amount <= 0 or amount == np.inf:
        return "doses that are zero, negative or infinite"
    return None


def compute_cumulative_dose(doses: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the hours and totals at the vertices of the exact piecewise-linear curve, up to hour `cutoff`.

    `doses` has shape (dose_count, 3), with a `Dose` in each row. A bolus is a step, and an infusion a slope.
    """
    starts, ends, amounts = doses.T
    hours = np.unique(np.concatenate([starts, ends, [cutoff]]))
    start_indices, end_indices = np.searchsorted(hours, [starts, ends])
    is_bolus = start_indices == end_indices
    steps = np.bincount(start_indices[is_bolus], amounts[is_bolus], len(hours))
    rates = np.divide(amounts, ends - starts, out=np.zeros(len(doses)), where=~is_bolus)
    rate_changes = np.bincount(start_indices, rates, len(hours)) - np.bincount(end_indices, rates, len(hours))
    infused_amounts = np.maximum(np.cumsum(rate_changes)[:-1], 0) * np.diff(hours)
    # Each hour needs two totals: the one before its step, and the one after.
    totals = np.cumsum(np.column_stack([np.append(0, infused_amounts), steps]))
    is_vertex = np.column_stack([np.ones(len(hours), dtype=bool), steps > 0]).ravel()
    return np.repeat(hours, 2)[is_vertex], totals[is_vertex]
