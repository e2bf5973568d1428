"""One table, formatted for a page, a CSV file and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from vitimm_core.evaluation.significance import Estimate
from vitimm_core.storage.csv import write_csv
from vitimm_core.tasks.small_cells import SmallPatientCount

UNDEFINED = "undefined"
METRIC_TITLES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier score",
    "utility": "Utility",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "r2": "R²",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "ece": "Calibration error",
}
# Symbols that occur in clinical names, and that pdfLaTeX rejects outside math mode.
_MATH_SYMBOLS = "αβγδεζηθκλμνπρστφχψωΔΣΩ≤≥≠≈"
_MATH_COMMANDS = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu pi rho sigma tau phi chi psi"
_MATH_COMMANDS += " omega Delta Sigma Omega leq geq neq approx"
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # they would be arguments of a preceding \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "−": "$-$", "–": "--", "²": "$^2$"}
    | {symbol: f"$\\{name}$" for symbol, name in zip(_MATH_SYMBOLS, _MATH_COMMANDS.split(), strict=True)}
    | {character: f"$_{digit}$" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")}
)


@dataclass(frozen=True)
class PValue:
    value: float | None


type Cell = str | int | float | Estimate | PValue | None
"""None means undefined."""
type Row = dict[str, Cell]


@dataclass
class Table:
    name: str
    """The stem of its files. It never comes from user input."""
    title: str
    rows: list[Row]
    note: str = ""
    text_column_count: int = 1
    """The number of leading columns that hold text. The others are aligned as numbers."""
    is_grouped: bool = False
    """Whether, on a page, the first column becomes a heading above the rows that share its value."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def format_rows(self) -> list[list[tuple[str, str]]]:
        """Return `format_cell` of each cell."""
        columns = self.columns
        return [[format_cell(row.get(column, "")) for column in columns] for row in self.rows]

    def write_csv(self, directory: Path, notices: list[str], significant_digits: int = 4) -> None:
        """Write `NAME.csv`, in which the bounds of an interval have columns of their own."""
        columns: dict[str, list[object]] = {}
        for column in self.columns:
            cells = [row.get(column, "") for row in self.rows]
            columns[column] = [_round_cell(cell, significant_digits, UNDEFINED) for cell in cells]
            if any(isinstance(cell, Estimate) and cell.low is not None for cell in cells):
                for bound in ("low", "high"):
                    values = (getattr(cell, bound, None) for cell in cells)
                    columns[f"{column} {bound}"] = [_round_cell(value, significant_digits, "") for value in values]
        if notices:
            columns["Notice"] = [" ".join(notices)] * len(self.rows)
        write_csv(pd.DataFrame(columns, dtype=object), directory / f"{self.name}.csv")

    def format_latex(self, notices: list[str]) -> str:
        """Return a `table` environment, whose caption ends with `notices`."""
        rows = [self.columns, *([" ".join(cell).strip() for cell in row] for row in self.format_rows())]
        header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
        alignment = ("l" * self.text_column_count).ljust(len(self.columns), "r")
        caption = _escape_latex(" ".join([f"{self.title}.", self.note, *notices]))
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            rf"\begin{{table}}\centering\caption{{{caption}}}",
            rf"\begin{{adjustbox}}{{max width=\linewidth}}\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            "\\end{tabular}\\end{adjustbox}\n\\end{table}\n",
        ]
        return "\n".join(lines)


def build_rows(*column_groups: Mapping[str, Sequence[Cell]]) -> list[Row]:
    """Transpose columns of equal length into rows. An empty column is omitted."""
    columns = {name: cells for group in column_groups for name, cells in group.items() if cells}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def format_cell(cell: Cell) -> tuple[str, str]:
    """Return the text of `cell`, and its annotation: an interval, a unit or nothing."""
    match cell:
        case None | PValue(None):
            return UNDEFINED, ""
        case PValue(float(p_value)):
            return "<0.001" if p_value < 0.001 else f"{p_value:.3f}", ""
        case Estimate(value, float(low), float(high)):
            return format_cell(value)[0], f"({_format_number(low)}{' to ' if low < 0 else '–'}{_format_number(high)})"
        case Estimate(value):
            return format_cell(value)
        case SmallPatientCount():
            return str(cell), "patients"
        case int():
            return f"{cell:,}", ""
        case float():
            return _format_number(cell), ""
    return str(cell), ""


def _format_number(value: float) -> str:
    return f"{value:z,.{3 if abs(value) < 10 else 1}f}".replace("-", "−")


def _round_cell(cell: Cell, significant_digits: int, undefined_text: str) -> object:
    value = cell.value if isinstance(cell, Estimate | PValue) else cell
    if value is None:
        return undefined_text
    return float(f"{value:.{significant_digits}g}") if isinstance(value, float) else value


def _escape_latex(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip().translate(_LATEX_ESCAPES)
