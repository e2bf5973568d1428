"""Small-cell suppression: a report discloses no figure about a few patients, directly or by subtraction."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

HIDDEN = "hidden"
type Count = int | str
"""A number of stays, or the text that replaces it."""


class SmallPatientCount(str):
    """`<5` in place of the stays of fewer than 5 patients, who may have many more than 5 stays."""


@dataclass(frozen=True)
class SmallCellSuppressor:
    """A cell is a boolean mask over stays. Its size is measured in patients."""

    patients: np.ndarray
    """An integer code for each stay."""
    min_cell_size: int
    noun: str = "stays"
    """What the rows are called: "samples" if a stay has several cut-offs."""
    repeat_count: int = 1
    """The number of rows that each sample has, one for each seed."""

    @classmethod
    def from_patient_ids(
        cls, patient_ids: pd.Series | np.ndarray, min_cell_size: int, noun: str = "stays", repeat_count: int = 1
    ) -> SmallCellSuppressor:
        return cls(pd.factorize(np.asarray(patient_ids), use_na_sentinel=False)[0], min_cell_size, noun, repeat_count)

    def select_stays(self, mask: np.ndarray) -> SmallCellSuppressor:
        return replace(self, patients=self.patients[mask])

    def count_samples(self, mask: np.ndarray) -> int:
        """Return the number of samples in `mask`. One that is repeated for each seed counts once."""
        return -(-int(mask.sum()) // self.repeat_count)

    def count_patients(self, stays: np.ndarray) -> int:
        """`stays` is a mask, or an array of indices."""
        return int(np.count_nonzero(np.bincount(self.patients[stays])))

    def is_small(self, *masks: np.ndarray) -> bool:
        """Return whether any of `masks` has fewer than `min_cell_size` patients. An empty cell is not small."""
        return any(0 < self.count_patients(mask) < self.min_cell_size for mask in masks)

    def compute_mean(self, values: np.ndarray, mask: np.ndarray, *complements: np.ndarray) -> float | str | None:
        """Return the mean of `values` in `mask`: `HIDDEN` if it or a complement is small, None if it is empty."""
        if self.is_small(mask, *complements):
            return HIDDEN
        return float(values[mask].mean()) if mask.any() else None

    def suppress_count(self, count: int) -> Count:
        """Return the cell for a `count` that is part of no published total."""
        return f"<{self.min_cell_size}" if 0 < count < self.min_cell_size else int(count)

    def suppress_partition(self, masks: list[np.ndarray]) -> list[Count]:
        """Return the stay counts of the disjoint `masks`, whose total is published.

        The first non-empty cell that is not small is the complement: it is shown as an upper bound that includes
        the small cells. Were it the largest cell, the others would bound it from below. If even the upper bound
        narrows the range of the small cells, all cells are hidden.
        """
        counts = [self.count_samples(mask) for mask in masks]
        is_small = [self.is_small(mask) for mask in masks]
        if not any(is_small):
            return list(counts)
        complement = int(np.argmax(np.where(is_small, 0, counts) > 0))
        bound = counts[complement] + int(np.dot(is_small, counts))
        if is_small[complement] or not counts[complement] or bound < self.min_cell_size * (1 + sum(is_small)):
            return [HIDDEN] * len(masks)
        small_count = SmallPatientCount(f"<{self.min_cell_size}")
        cells: list[Count] = [small_count if small else count for small, count in zip(is_small, counts, strict=True)]
        cells[complement] = f"≤{bound:,}"
        return cells

    def select_bin_edges(self, values: np.ndarray, candidates: Iterable[float]) -> np.ndarray:
        """Return those of the ascending `candidates` that leave `min_cell_size` patients in each bin of `values`."""
        order = np.argsort(values)
        sorted_values = values[order]
        edges, start = [], 0
        for edge in candidates:
            end = int(sorted_values.searchsorted(edge))
            if self.count_patients(order[start:end]) >= self.min_cell_size:
                edges.append(edge)
                start = end
        return np.array(edges if self.count_patients(order[start:]) >= self.min_cell_size else edges[:-1])
