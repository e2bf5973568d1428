from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd

from vitimm_core.tasks.small_cells import SmallCellSuppressor


def suppress_counts(counts):
    levels = np.repeat(range(len(counts)), counts)
    return SmallCellSuppressor(np.arange(len(levels)), 5).suppress_partition(
        [levels == level for level in range(len(counts))]
    )


def test_small_count_cannot_be_derived_from_the_published_cells_and_total():
    counts_by_output = defaultdict(list)
    for counts in product(range(22), repeat=3):
        if 5 <= sum(counts) <= 21:
            counts_by_output[sum(counts), *suppress_counts(counts)].append(counts)
    for candidates in counts_by_output.values():
        for cell in zip(*candidates, strict=True):
            assert len(set(cell)) >= 4 or not any(0 < count < 5 for count in cell)


def test_cell_size_is_measured_in_patients():
    suppressor = SmallCellSuppressor.from_patient_ids(pd.Series(["a"] * 9 + list("bcdefghijk")), 5)
    assert suppressor.suppress_partition([np.arange(19) < 9, np.arange(19) >= 9]) == ["<5", "≤19"]
    assert suppressor.select_bin_edges(np.arange(19), range(19)).tolist() == [13]
