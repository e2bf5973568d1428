"""A chart as data: raw values in named panels. The core scales, augments, renders and explains it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    import pandas as pd

    from vitimm_core.event_arrays import EventArrays
    from vitimm_core.packed_chart import PackedChart

SeriesKind = Literal["samples", "cumulative", "waveform"]
Marker = Literal["star", "circle", "plus", "triangle", "x", "octagon", "square", "cross", "hexagon"]
_KINDS, _MARKERS = get_args(SeriesKind), get_args(Marker)


@dataclass(frozen=True)
class Series:
    """One line of a panel. `name` identifies it across stays, ignoring letter case."""

    name: str
    x: Any = ()
    """A list, array or pandas column, like `y`."""
    y: Any = ()
    """Raw values. A NaN is skipped; in a waveform it leaves a gap."""
    kind: SeriesKind = "samples"
    """`samples` are labs and vitals, `cumulative` a running total, `waveform` a densely sampled signal.
    The core adds panels of a waveform's rhythm and spectrum, so return the raw signal."""
    unit: str = ""
    """The unit of `y`. A series that has two different units raises `UserError`."""
    colour: str | None = None
    """Any matplotlib colour."""
    marker: Marker = "star"
    known_x: Any = None
    """For a `SLICEABLE` plugin, the `known_hours` of each point's event. By default, `x`."""
    concept: str = ""
    """The id of the concept whose values `y` holds, in its unit. Pretrained weights recognise a series by it."""

    def __post_init__(self) -> None:
        if self.known_x is not None and len(self.known_x) != len(self.x):
            raise ValueError(f"the series '{self.name}' has {len(self.x)} x values and {len(self.known_x)} in known_x")
        if len(self.x) != len(self.y):
            raise ValueError(f"the series '{self.name}' has {len(self.x)} x values and {len(self.y)} y values")
        if self.kind not in _KINDS or self.marker not in _MARKERS:
            raise ValueError(
                f"the series '{self.name}' has kind={self.kind!r} and marker={self.marker!r}; "
                f"kind must be one of {_KINDS}, and marker one of {_MARKERS}"
            )


@dataclass(frozen=True)
class Panel:
    """One cell of the grid. It keeps its position even if it has no data."""

    name: str
    series: Sequence[Series] = ()
    limits: tuple[float, float] | None = None
    """A fixed, linear y range. Without it the scale is fitted on the training split, or, for a waveform,
    is the waveform's own range. Values outside the range are clipped to it."""
    guides: Sequence[float] = ()
    """Values to mark with a dashed line, such as the ends of the normal range."""
    x_limits: tuple[float, float] | None = None
    """A fixed x range. Without it x is in hours since the stay's start, and spans the window."""
    x_unit: str = "hours"

    def __post_init__(self) -> None:
        for bounds in (self.limits, self.x_limits):
            if bounds is not None and not bounds[0] < bounds[1]:
                raise ValueError(f"the limits of the panel '{self.name}' must be increasing, but are {bounds}")


@dataclass(frozen=True)
class Chart:
    """Panels, laid out in a grid row by row.

    Stays may differ in the panels and series that they hold: the grid is their union over the training
    split. Limits, guides, colours and units must not vary between stays.
    """

    panels: Sequence[Panel]
    columns: int | None = None
    """The number of grid columns. By default, the grid is roughly square."""

    def replace_points(self, series_indices: Any, x: Any, y: Any, known_x: Any = None) -> Chart:
        """Return a chart with the same panels and series, and with these points.

        Each argument has an item for each point. `series_indices` count the series through all panels, from 0.
        Filling one template for all stays is faster than building the panels for each. Do not modify it afterwards.
        """
        from vitimm_core.packed_chart import PackedChart, SeriesTable

        if (table := vars(self).get("_table")) is None:
            table = vars(self)["_table"] = SeriesTable(self)
        return Chart.from_packed(PackedChart.from_points(table, series_indices, x, y, known_x))

    @classmethod
    def from_packed(cls, packed: PackedChart) -> Chart:
        """Return a chart whose `panels` are built from `packed` when they are first read."""
        chart = object.__new__(cls)
        vars(chart).update(_packed=packed, columns=packed.table.columns)
        return chart

    def pack(self) -> PackedChart:
        """Return the points as flat arrays."""
        if "panels" not in (fields := vars(self)):
            return fields["_packed"]
        from vitimm_core.packed_chart import PackedChart, SeriesTable

        return PackedChart.from_series(SeriesTable(self))

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt attribute

        def __getattr__(self, name: str) -> Any:
            if name != "panels" or "_packed" not in vars(self):
                raise AttributeError(f"'Chart' object has no attribute {name!r}", name=name, obj=self)
            return vars(self).setdefault("panels", vars(self)["_packed"].build_panels())

    @classmethod
    def from_events(cls, events: pd.DataFrame | EventArrays) -> Chart:
        """Return a chart of `events`, some rows of `stay.events` or `stay.event_arrays`, with a panel per variable.

        A panel has a series per unit. It draws `concept_value`, unless the caller has changed the variable's `value`.
        """
        from vitimm_core.event_chart import build_event_chart

        return build_event_chart(events)
