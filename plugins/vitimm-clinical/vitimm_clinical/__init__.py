"""The `clinical` modality: vital signs and laboratory results, with one panel for each variable."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from vitimm_clinical.catalogue import CATALOGUES
from vitimm_clinical.charts import ChartBuilder
from vitimm_clinical.grid import Grid, build_catalogue_grid, fit_grid
from vitimm_clinical.measurements import Measurements, extract_measurements
from vitimm_core import Chart, Stay, hookimpl


class Options(BaseModel, extra="forbid"):
    variables: Literal["auto", "paper", "benchmark", "all"] | Annotated[list[str], Field(min_length=1)] = Field(
        "auto",
        description="'all'; 'auto', which keeps only concepts if coded data exceeds max_variables; a list of names "
        "or concepts; or the items of 'paper' (36 variables) or 'benchmark' (17), for data that has their codes.",
    )
    max_variables: int = Field(
        144, ge=1, le=1024, description="The maximum number of panels; rarer variables are dropped."
    )
    legacy: bool = Field(False, description="Read the measurements as a run of format 1 did.")

    @property
    def selection(self) -> str | list[str]:
        """`variables`, whose default was `paper` in format 1."""
        return "paper" if self.legacy and self.variables == "auto" else self.variables


PRESETS = {
    "paper": {"variables": "paper"},
    "metra": {"variables": "benchmark"},
    "medfuse": {"variables": "benchmark"},
    "format_1": {"legacy": True},
}
SLICEABLE = True
FORK_SAFE = True


@hookimpl
def load(stay: Stay, options: Options) -> Measurements | None:
    """Return the cleaned measurements of `stay`, or None if it has none."""
    return extract_measurements(stay, options.selection, options.legacy)


@hookimpl
def fit(samples: Sequence[Measurements], options: Options) -> Grid:
    """Return the fixed grid of a catalogue for data with its codes, else a grid fitted to the training `samples`."""
    if not isinstance(selection := options.selection, str):
        return fit_grid(samples, selection, options.max_variables, prefers_concepts=False)
    if selection in CATALOGUES and any(sample["uses_catalogue"] for sample in samples):
        return build_catalogue_grid(selection)
    return fit_grid(samples, [], options.max_variables, prefers_concepts=selection != "all")


@hookimpl
def render(data: Measurements, stats: Grid) -> Chart | None:
    """Return a panel for each `PanelSpec` of `stats`, then one for each variable that training did not contain."""
    return ChartBuilder.from_grid(stats).build_chart(data)
