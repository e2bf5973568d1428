"""The outputs of a sweep: a table of its settings, and a page with each setting's image beside its score."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from vitimm_core.evaluation.significance import Estimate
from vitimm_core.evaluation.sweep import UNRESOLVED, UNTESTED, WORSE, SettingResult
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.report.contact_sheet import build_contact_sheet
from vitimm_core.report.pages import encode_png_uri, write_page
from vitimm_core.report.tables import METRIC_TITLES, PValue, Row, Table, format_cell
from vitimm_core.storage.csv import write_csv
from vitimm_core.tasks.base import Task

PAGE_FILE = "sweep.html"


@dataclass(frozen=True)
class SettingCard:
    """A setting, and the input that it gives the model for the example sample."""

    name: str
    values: dict[str, str]
    """The varied settings, by dotted key."""
    images: list[dict[str, Any]]
    text: str

    @classmethod
    def from_sample(cls, name: str, values: dict[str, str], spec: ModelSpec, sample: Sample) -> Self:
        images = []
        for fitted in spec.visual_modalities:
            if tiles := list(map(fitted.rasterize_input, sample.images.get(fitted.name, []))):
                uri = encode_png_uri(build_contact_sheet(tiles) if fitted.is_list else tiles[0])
                is_read = any(fitted is modality for modality in spec.pixel_modalities)
                images.append({"name": fitted.name, "uri": uri, "shape": tiles[0].shape, "is_read": is_read})
        return cls(name, values, images, " ".join(sample.texts.get(name, "") for name in spec.text_modalities).strip())


@dataclass(frozen=True)
class SweepReport:
    task: Task
    cards: list[SettingCard]
    results: list[SettingResult]
    """Parallel to `cards`."""
    fold_count: int
    size: str
    """The numbers of samples and patients, as a phrase."""
    notices: list[str]
    warnings: list[str]

    @property
    def best_index(self) -> int:
        return [result.rank for result in self.results].index(1)

    @property
    def conclusion(self) -> str:
        verdicts, other_count = [result.verdict for result in self.results], len(self.results) - 1
        subject = f"{self.cards[self.best_index].name} scores best"
        if verdicts.count(UNTESTED) == other_count:
            return f"{subject}, but no difference was tested."
        if not (worse_count := verdicts.count(WORSE)):
            return f"{subject}, but its lead over {'any' if other_count > 1 else 'the'} other setting may be chance."
        if verdicts.count(UNRESOLVED):
            return f"{subject}, and is clearly better than {worse_count} of the {other_count} other settings."
        return f"{subject}, and is clearly better than {'every' if other_count > 1 else 'the'} other setting."

    def write(self, directory: Path) -> pd.DataFrame:
        """Write `sweep.csv` and `sweep.html` to `directory`, and return the former's content."""
        frame = pd.DataFrame(list(map(self._build_csv_row, self.cards, self.results)))
        write_csv(frame, directory / "sweep.csv")
        write_page(
            PAGE_FILE,
            directory / PAGE_FILE,
            title="Sweep",
            notices=self.notices + self.warnings,
            report=self,
            table=self._build_table(),
            ranked=self._sort_by_rank(),
            metric_title=METRIC_TITLES[self.task.primary_metric],
            seed_count=len(self.results[0].seed_values),
            pair_count=math.comb(len(self.results), 2),
            format_cell=format_cell,
        )
        return frame

    def format_summary(self) -> str:
        """Return the page's table as aligned text."""
        table = self._build_table()
        rows = [table.columns, *([" ".join(cell).strip() for cell in row] for row in table.format_rows())]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _sort_by_rank(self) -> list[tuple[SettingCard, SettingResult]]:
        return sorted(zip(self.cards, self.results, strict=True), key=lambda pair: pair[1].rank)

    def _build_table(self) -> Table:
        rows: list[Row] = []
        for card, result in self._sort_by_rank():
            row: Row = {"Setting": card.name, "Verdict": result.verdict}
            row[METRIC_TITLES[self.task.primary_metric]] = result.metric
            row["Less the best"] = "" if result.rank == 1 else result.difference
            row["p, corrected"] = "" if result.p_value is None else PValue(result.p_value)
            rows.append(row)
        return Table("sweep", "The settings, best first", rows, text_column_count=2)

    def _build_csv_row(self, card: SettingCard, result: SettingResult) -> dict[str, object]:
        def expand_estimate(name: str, estimate: Estimate) -> dict[str, float | None]:
            return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}

        values, metric = result.seed_values, self.task.primary_metric
        numbers = expand_estimate(metric, result.metric) | {"seed_sd": values.std(ddof=1) if len(values) > 1 else None}
        numbers |= result.other_metrics | expand_estimate("difference", result.difference) | {"p": result.p_value}
        row: dict[str, object] = {"setting": card.name, **card.values}
        row |= {name: np.nan if value is None else value for name, value in numbers.items()}
        row |= {"verdict": result.verdict, "rank": result.rank, "folds": self.fold_count, "seeds": len(values)}
        return row | ({"notices": " ".join(self.notices)} if self.notices else {})
