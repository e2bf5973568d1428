"""The `medications` modality: each drug's cumulative dose as a series, and the drugs' names as text."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from vitimm_core import Chart, Panel, Series, Stay, hookimpl
from vitimm_medications.catalogue import CATEGORIES
from vitimm_medications.doses import Doses, compute_cumulative_dose, extract_doses
from vitimm_medications.grid import EXCLUDED_PANELS_KEY, Grid, fit_grid, format_panel_name, is_rendered


class Options(BaseModel, extra="forbid"):
    max_panels: int = Field(12, ge=1, le=512, description="The maximum number of panels.")
    drugs: Literal["all", "paper"] = Field(
        "all", description="'all', by concept; or the 46 drugs and 10 panels of 'paper', for data that has their codes."
    )
    legacy: bool = Field(False, description="Read the doses as a run of format 1 did.")


PRESETS = {"small": {"panel": [32, 32]}, "paper": {"drugs": "paper"}, "format_1": {"legacy": True}}

_COLOURS = ("blue", "orange", "green", "red", "purple", "brown", "pink", "gray")
_MARKERS = ("plus", "circle", "triangle", "x", "octagon", "square", "cross", "hexagon")
_INDEX_IN_CATEGORY = {drug.name: index for drugs in CATEGORIES.values() for index, drug in enumerate(drugs)}


@hookimpl
def load(stay: Stay, options: Options) -> Doses | None:
    """Return the doses of `stay`, or None if it was given no drug."""
    return extract_doses(stay, options.legacy or options.drugs == "paper", options.legacy)


@hookimpl
def fit(samples: Sequence[Doses], options: Options) -> Grid:
    """Return the panels and each drug's unit, from the training stays in `samples`."""
    return fit_grid(samples, options.max_panels, options.legacy)


@hookimpl
def render(data: Doses, stats: Grid) -> Chart:
    """Return a chart with one cumulative series for each drug, in the panels of `stats`."""
    series_by_panel: dict[str, list[Series]] = {panel_name: [] for panel_name in stats["panels"]}
    for index, (name, unit) in enumerate(zip(data["names"], data["units"], strict=True)):
        # A series that training did not contain gets its own label, which the core drops and counts.
        is_known = is_rendered(stats, name, unit) and (not data["is_coded"] or unit == stats["units"][name])
        panel_name = data["panel_names"][index] if is_known else format_panel_name(name, unit)
        if is_known or panel_name not in stats[EXCLUDED_PANELS_KEY]:
            doses = np.asarray(data["doses"][data["offsets"][index] : data["offsets"][index + 1]])
            hours, totals = compute_cumulative_dose(doses, data["cutoff"])
            series = Series(name, hours, totals, "cumulative", unit, **_get_line_style(stats, name))
            series_by_panel.setdefault(panel_name, []).append(series)
    return Chart([Panel(name, series) for name, series in series_by_panel.items()], stats["columns"])


@hookimpl
def describe(data: Doses) -> str:
    return f"Medications: {', '.join(data['administered_names'])}."


def _get_line_style(grid: Grid, drug_name: str) -> dict[str, Any]:
    index = grid.get("styles", _INDEX_IN_CATEGORY).get(drug_name, 0)
    return {"colour": f"tab:{_COLOURS[index]}", "marker": _MARKERS[index]}
