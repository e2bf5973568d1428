"""Reduces a result's rows, which are samples, to stays."""

import numpy as np
import pandas as pd

from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.tasks.small_cells import SmallCellSuppressor


class StayIndex:
    """Maps the rows of `result` to its distinct stays. A stay has a row for each cut-off and seed."""

    def __init__(self, result: EvaluationResult) -> None:
        self.codes = pd.factorize(result.stays["stay_id"])[0]
        self.first_rows = np.unique(self.codes, return_index=True)[1]
        self.sample_suppressor = SmallCellSuppressor.from_patient_ids(
            result.patient_groups, result.min_cell_size, result.sample_noun, result.seed_count
        )
        self.suppressor = SmallCellSuppressor(self.sample_suppressor.patients[self.first_rows], result.min_cell_size)
        """It has a row for each stay."""

    def count_stays(self, mask: np.ndarray) -> int:
        return int(self.reduce_any(mask).sum())

    def reduce_any(self, mask: np.ndarray) -> np.ndarray:
        """Return whether each stay has a row in `mask`."""
        return np.bincount(self.codes[mask], minlength=len(self.first_rows)) > 0

    def select_first_values(self, column: pd.Series) -> pd.Series:
        """Return each stay's first value of `column` that is not missing."""
        return column.groupby(self.codes).first()

    def is_constant(self, column: pd.Series) -> bool:
        """Return whether all rows of each stay have one value of `column`."""
        values = pd.factorize(column)[0]
        return bool(np.array_equal(values, values[self.first_rows][self.codes]))
