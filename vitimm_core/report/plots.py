"""Line plots, whose colours and line styles stay distinct without colour vision and in greyscale print."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from markupsafe import Markup

from vitimm_core.report.pages import convert_to_inline_svg, render_svg_document, write_text
from vitimm_core.report.tables import Row, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
_LINE_STYLES = ["-", "--", "-.", ":"]
_GUIDE_COLOR = "#6b7480"
_MAX_LEGEND_SIZE = 14
_FIGURE_WIDTH, _AXES_HEIGHT, _LEFT_MARGIN, _X_LABEL_HEIGHT, _LINE_HEIGHT = 3.7, 2.7, 0.7, 0.5, 0.185  # inches
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "text.parse_math": False,
}


@dataclass
class Plot:
    name: str
    """The stem of its files."""
    title: str
    note: str
    lines: dict[str, pd.DataFrame]
    """The first column of each frame is x, and the second is y. Any `low` and `high` are an error bar's ends."""
    guides: dict[str, tuple[Sequence[float], Sequence[float]]] = field(default_factory=dict)
    """Named grey reference lines, as x and y. They do not extend the x axis."""
    has_diagonal: bool = False
    is_unit_square: bool = False
    marker: str = ""

    def save(self, directory: Path, notices: list[str]) -> Markup:
        """Write the figure as SVG and its points as CSV, and return the figure as an element for a page."""
        from matplotlib import style

        rows: list[Row] = [
            {"Line": name, **point} for name, line in self.lines.items() for point in line.to_dict("records")
        ]
        Table(self.name, self.title, rows).write_csv(directory, notices, significant_digits=3)
        with style.context(["default", _STYLE]):
            document = self._render_figure(notices)
        write_text(directory / f"{self.name}.svg", document)
        return convert_to_inline_svg(document)

    def _render_figure(self, notices: list[str]) -> str:
        from matplotlib.figure import Figure

        from vitimm_core.rendering.figure import truncate_text

        has_line_labels = len(self.lines) <= _MAX_LEGEND_SIZE and len(self.lines) + len(self.guides) > 1
        labels = [truncate_text(label, 38) for label in (*(self.lines if has_line_labels else ()), *self.guides)]
        # Positioned explicitly: a layout engine would take longer than all the rest of the rendering.
        bottom = _X_LABEL_HEIGHT + _LINE_HEIGHT * (len(labels) + 0.7 * len(notices)) + 0.08
        width, height = _FIGURE_WIDTH, bottom + _AXES_HEIGHT + 0.1
        figure = Figure(figsize=(width, height))
        axes_size = ((_AXES_HEIGHT + 0.15) / width, _AXES_HEIGHT / height)
        axes = figure.add_axes((_LEFT_MARGIN / width, bottom / height, *axes_size))
        self._plot_lines(axes)
        if labels:
            handles = axes.lines[0 if has_line_labels else len(self.lines) :][: len(labels)]
            anchor = (0.12, (bottom - _X_LABEL_HEIGHT + 0.06) / height)
            figure.legend(handles, labels, loc="upper left", bbox_to_anchor=anchor, frameon=False, fontsize=8.5)
        # A figure that is pasted elsewhere must still state that its data is synthetic, or that a leak was allowed.
        footer = "\n".join(truncate_text(notice.split(". ")[0], 70) for notice in notices)
        figure.text(0.5, 0.02 / height, footer, ha="center", va="bottom", fontsize=6.5, color="#8a4500")
        return render_svg_document(figure)

    def _plot_lines(self, axes: Axes) -> None:
        for index, line in enumerate(self.lines.values()):
            x, y = line.columns[:2]
            (artist,) = axes.plot(line[x], line[y], marker=self.marker, markersize=3.5, color=_COLORS[0])
            if len(self.lines) > _MAX_LEGEND_SIZE:
                artist.set(linewidth=0.7, alpha=0.5, markersize=1.5)
            else:
                artist.set(color=_COLORS[index % len(_COLORS)], linestyle=_LINE_STYLES[index % len(_LINE_STYLES)])
            if "low" in line:
                axes.vlines(
                    line[x], line["low"].astype(float), line["high"].astype(float), artist.get_color(), linewidth=1
                )
        axes.set(xlabel=x, ylabel=y)
        is_categorical = not pd.api.types.is_numeric_dtype(line[x])
        axes.locator_params("y" if is_categorical else "both", nbins=5)
        if is_categorical:
            axes.tick_params("x", labelsize=7, labelrotation=30 * (len(line) > 6), pad=1)
        xlim, ylim = ((-0.01, 1.01),) * 2 if self.is_unit_square else (axes.get_xlim(), axes.get_ylim())
        for line_style, guide in zip(("--", ":"), self.guides.values(), strict=False):
            axes.plot(*guide, color=_GUIDE_COLOR, linestyle=line_style, linewidth=1)
            ylim = (min(ylim[0], -0.05 * abs(ylim[1])), max(ylim[1], max(guide[1]) * 1.05 + 0.005))
        if self.has_diagonal:
            xlim = ylim = (min(xlim[0], ylim[0]), max(xlim[1], ylim[1]))
            axes.plot(xlim, ylim, color=_GUIDE_COLOR, linestyle=":", linewidth=1)
        axes.set(xlim=xlim, ylim=ylim)
