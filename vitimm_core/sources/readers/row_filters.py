"""Filtering of rows that counts each dropped row under a reason."""

from collections import Counter
from collections.abc import Mapping

import polars as pl


def filter_rows(rows: pl.DataFrame, conditions: Mapping[str, pl.Expr], dropped: Counter[str]) -> pl.DataFrame:
    """Return the `rows` that meet all `conditions`, which are keyed by the reason for dropping a row.

    A null fails a condition. A row is counted in `dropped` under the first condition that it fails.
    """
    masks = rows.with_columns(condition.fill_null(False).alias(reason) for reason, condition in conditions.items())
    keep_mask, keep_count = pl.repeat(True, len(rows), eager=True), len(rows)
    for reason in conditions:
        keep_mask &= masks[reason]
        previous_count, keep_count = keep_count, int(keep_mask.sum())
        dropped[reason] += previous_count - keep_count
    return rows if keep_count == len(rows) else rows.filter(keep_mask)
