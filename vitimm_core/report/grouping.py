"""Divides the stays into a few named groups, by a fact or by a user's column."""

from itertools import pairwise

import numpy as np
import pandas as pd

from vitimm_core.tasks.small_cells import SmallCellSuppressor

type Groups = dict[str, np.ndarray]
"""A boolean mask over stays for each name."""
_AGE_BIN_EDGES = [45.0, 65.0, 80.0]
_MAX_LEVEL_COUNT = 10


def parse_continuous_values(name: str, column: pd.Series) -> np.ndarray | None:
    """Return the numbers of `column`, NaN where missing, or None if it holds words or a few codes."""
    is_known = _mark_known(column)
    numbers = column if column.dtype == float else column.astype(object).where(is_known)
    values = pd.to_numeric(numbers, errors="coerce").to_numpy(float)
    is_continuous = len(np.unique(values[is_known])) > _MAX_LEVEL_COUNT or name.casefold() == "age"
    return values if is_continuous and np.isfinite(values[is_known]).all() else None


def group_by_value(name: str, column: pd.Series, suppressor: SmallCellSuppressor) -> Groups:
    """Return bins of a continuous `column`, or else its most frequent levels. A rare level is not named."""
    is_known, values = _mark_known(column), parse_continuous_values(name, column)
    if not is_known.any():
        groups = {}
    elif values is None:
        groups = _group_by_level(column, is_known, suppressor)
    else:
        edges = _AGE_BIN_EDGES if name.casefold() == "age" else _compute_quartiles(values, suppressor)
        groups = _group_by_bin(values, edges)
    return groups if is_known.all() else groups | {"(not recorded)": ~is_known}


def group_by_presence(column: pd.Series) -> Groups:
    return {"present": column.to_numpy(bool), "absent": ~column.to_numpy(bool)}


def _mark_known(column: pd.Series) -> np.ndarray:
    codes, levels = pd.factorize(column)
    return np.array([bool(str(level).strip()) for level in levels] + [False])[codes]


def _group_by_level(column: pd.Series, is_known: np.ndarray, suppressor: SmallCellSuppressor) -> Groups:
    levels = column.astype(str).str.strip().str.removesuffix(".0").where(is_known).to_numpy(object)
    patient_counts = pd.Series(suppressor.patients).groupby(levels).nunique()
    frequent = patient_counts[patient_counts >= suppressor.min_cell_size].nlargest(_MAX_LEVEL_COUNT).index
    groups = {level: levels == level for level in sorted(frequent)}
    is_rare = is_known & ~pd.Series(levels).isin(frequent).to_numpy()
    return groups | {"(rarer values)": is_rare} if is_rare.any() else groups


def _compute_quartiles(values: np.ndarray, suppressor: SmallCellSuppressor) -> list[float]:
    is_known = ~np.isnan(values)
    rounded = sorted({float(f"{edge:.2g}") for edge in np.quantile(values[is_known], [0.25, 0.5, 0.75])})
    return suppressor.select_stays(is_known).select_bin_edges(values[is_known], rounded).tolist()


def _group_by_bin(values: np.ndarray, edges: list[float]) -> Groups:
    if not edges:
        return {"(recorded)": ~np.isnan(values)}
    groups = {f"under {edges[0]:g}": values < edges[0]}
    groups |= {f"{low:g} to under {high:g}": (values >= low) & (values < high) for low, high in pairwise(edges)}
    return groups | {f"{edges[-1]:g} and over": values >= edges[-1]}
