"""The HTML by which a notebook displays a run or a page."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

if TYPE_CHECKING:
    from vitimm_core.runs.run import Run

_REPORT_FILE = "report.html"
_SUMMARY_METRICS = ("stays", "auroc", "auprc", "balanced_accuracy", "brier", "mae", "rmse", "r2")


class PagePath(Path):
    """The path of an HTML page, which a notebook displays as that page."""

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)  # its parent, for example, is not a page

    def _repr_html_(self) -> str | None:
        return str(_embed_page(self)) if self.is_file() else None


def render_run(run: Run) -> str:
    """Return a summary of `run` and its metrics, followed by its report if it has one."""
    summaries = dict.fromkeys(model.spec.format_summary() for model in run.models)
    sentences = [
        *[f"An ensemble of {len(run.models)} models."] * run.is_ensemble,
        *summaries,
        f"It predicts {', '.join(run.task.columns)}.",
    ]
    parts = [Markup("<p><b>{}</b><br>{}</p>").format(repr(run), " ".join(sentences))]
    parts += [Markup("<p><em>{}</em></p>").format(notice) for notice in run.get_notices()]
    metrics = {split: values for split, values in run.metrics.items() if split in ("test", "val")}
    names = [name for name in _SUMMARY_METRICS if any(name in values for values in metrics.values())]
    rows = [["split", *names]]
    rows += [[split, *(_format_metric(values.get(name)) for name in names)] for split, values in metrics.items()]
    cells = [
        Markup().join(map(Markup("<td>{}</td>" if index else "<th>{}</th>").format, row))
        for index, row in enumerate(rows)
    ]
    parts.append(Markup("<table>{}</table>").format(Markup().join(map(Markup("<tr>{}</tr>").format, cells))))
    if (report_path := run.folder / _REPORT_FILE).is_file():
        parts.append(Markup("<details><summary>Report</summary>{}</details>").format(_embed_page(report_path)))
    return str(Markup("<div>{}</div>").format(Markup("\n").join(parts)))


def _format_metric(value: float | None) -> str:
    return "undefined" if value is None else format(value, "," if isinstance(value, int) else ".3f")


def _embed_page(path: Path) -> Markup:
    """A sandboxed frame keeps the page's styles out of the notebook, and runs no script from a file."""
    frame = Markup('<iframe sandbox title="{}" srcdoc="{}" style="width: 100%; height: 44rem; border: 0"></iframe>')
    return frame.format(path.name, path.read_text(encoding="utf-8"))
