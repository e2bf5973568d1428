"""The set of the chart's panels, and the drugs in each."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NotRequired, TypedDict

from vitimm_medications.catalogue import CATEGORIES, CATEGORY_BY_CLASS
from vitimm_medications.doses import COUNT_UNIT, Doses

EXCLUDED_PANELS_KEY: Final = "left_out"
"""The key under which runs store a `Grid`'s excluded labels."""

MAX_DRUGS_PER_PANEL = 8


class Grid(TypedDict):
    """The result of `fit`. Runs store these keys, so they must not be renamed."""

    panels: list[str]
    units: dict[str, str]
    """The one unit in which each drug is rendered."""
    columns: int | None
    left_out: list[str]
    """`EXCLUDED_PANELS_KEY`: the panel names of the training split's series that are not rendered."""
    dropped: dict[str, int]
    """The number of training doses in those series, by reason."""
    styles: NotRequired[dict[str, int]]
    """The index of each drug's colour and marker. Without it, that is the drug's index in the catalogue."""


def format_panel_name(drug_name: str, unit: str) -> str:
    return f"{drug_name} ({unit or 'no unit'})"


def is_rendered(grid: Grid, drug_name: str, unit: str) -> bool:
    """Return whether doses of `drug_name` in `unit` belong in a panel of `grid`.

    An explicit unit that differs from the fitted one passes too, so that the core sees it and rejects the data.
    """
    if drug_name not in grid["units"] or format_panel_name(drug_name, unit) in grid[EXCLUDED_PANELS_KEY]:
        return False
    return _is_same_quantity(unit, grid["units"][drug_name])


def _is_same_quantity(unit: str, fitted_unit: str) -> bool:
    """Return False if only one of the two is `COUNT_UNIT`, or if only `unit` is blank and so is unknown."""
    return unit == fitted_unit or (bool(unit) and COUNT_UNIT not in (unit, fitted_unit))


def fit_grid(samples: Sequence[Doses], max_panel_count: int, is_legacy: bool) -> Grid:
    """Return the grid for the training stays in `samples`.

    With the catalogue it is the paper's. Otherwise it has the `max_panel_count` panels that occur in the most stays,
    and each drug's most frequent unit. In coded data, which names every flush and vitamin, categories come first.
    """
    stay_counts: Counter[str] = Counter()
    dose_counts: Counter[tuple[str, str, str]] = Counter()
    is_coded = uses_catalogue = False
    for sample in samples:
        is_coded, uses_catalogue = is_coded or sample["is_coded"], uses_catalogue or sample["uses_catalogue"]
        stay_counts.update(set(sample["panel_names"]))
        for index, key in enumerate(zip(sample["names"], sample["units"], sample["panel_names"], strict=True)):
            dose_counts[key] += sample["offsets"][index + 1] - sample["offsets"][index]

    def get_sort_key(name: str) -> tuple[bool, int, str]:
        return is_coded and name not in CATEGORY_BY_CLASS.values(), -stay_counts[name], name.casefold()

    panel_names = list(CATEGORIES) if uses_catalogue else sorted(stay_counts, key=get_sort_key)[:max_panel_count]
    units = {drug.name: drug.unit for drugs in CATEGORIES.values() for drug in drugs} if uses_catalogue else {}
    excluded_panel_names, styles = [], dict[str, int]()
    dropped_counts, drug_counts = Counter[str](), Counter[str]()
    for name, unit, panel_name in sorted(dose_counts, key=lambda key: (-dose_counts[key], key)):
        if name not in styles:
            styles[name] = drug_counts[panel_name]
            drug_counts[panel_name] += 1
        if panel_name not in panel_names or styles[name] >= MAX_DRUGS_PER_PANEL:
            reason = "doses of drugs too rare for a panel"
        elif not _is_same_quantity(unit, units.setdefault(name, unit)):
            reason = "doses that differ from the drug's majority in whether they state an amount or a unit"
        elif is_coded and unit != units[name]:
            reason = "doses in a unit that cannot be converted"
        else:
            continue
        dropped_counts[reason] += dose_counts[name, unit, panel_name]
        excluded_panel_names.append(format_panel_name(name, unit))
    grid: Grid = {
        "panels": panel_names,
        "units": units,
        "columns": 4 if uses_catalogue else None,
        EXCLUDED_PANELS_KEY: excluded_panel_names,
        "dropped": dict(dropped_counts),
    }
    return grid if uses_catalogue or is_legacy else {**grid, "styles": {name: styles[name] for name in units}}
