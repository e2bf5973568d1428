"""A dataset's events as one series for each stay and variable, for the checks that need no plugin."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, encode_categories, group_rows_by_block
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.sorting import compute_ranks, compute_sort_order

_BLOCKS_PER_CHUNK = 4
_NUMERIC_COLUMNS = ("hours", "known_hours", "value")
_STRING_COLUMNS = ("variable", "text", "unit", "kind")
_MAX_CATEGORY_LENGTH = 40


def compute_change_mask(*columns: np.ndarray) -> np.ndarray:
    """Return a mask that is True at index 0 and wherever any of `columns` differs from the previous row."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def compute_start_mask(events: pd.DataFrame) -> np.ndarray:
    """Return a mask that is True at the first event of each series in a chunk of `iter_series_chunks`."""
    return compute_change_mask(events["row"].to_numpy(), events["variable"].cat.codes.to_numpy())


def select_events(events: pd.DataFrame, mask: np.ndarray | pd.Series) -> pd.DataFrame:
    """Return `events[mask]`, without a copy if `mask` selects every row."""
    return events if mask.all() else events[mask]


def iter_series_chunks(dataset: PreparedDataset, rows: np.ndarray, last_hour: float = np.inf) -> Iterator[pd.DataFrame]:
    """Yield the events of the ascending `rows` up to `last_hour`, in chunks of similar size, without splitting a stay.

    A chunk is sorted by stay, variable, time and value. Its columns are `row`, `hours`, `known_hours` and `value`,
    and the categoricals `variable`, `text`, `unit` and `kind`.
    """
    blocks = group_rows_by_block(dataset, rows)
    chunk_count = math.ceil(len(blocks) / _BLOCKS_PER_CHUNK)
    for indices in np.array_split(np.arange(len(blocks)), chunk_count) if blocks else ():
        tables = (dataset.read_events(blocks[index], (*_NUMERIC_COLUMNS, *_STRING_COLUMNS)) for index in indices)
        yield _sort_series(pa.concat_tables(tables), last_hour)


def _sort_series(table: pa.Table, last_hour: float) -> pd.DataFrame:
    """Return the events of `table` up to `last_hour`, as a chunk of `iter_series_chunks`."""
    if not (mask := table["hours"].to_numpy() <= last_hour).all():
        table = table.filter(mask)
    numbers = {name: table[name].to_numpy() for name in _NUMERIC_COLUMNS} | {"row": table["stay"].to_numpy()}
    strings = {name: encode_categories(table[name], "") for name in _STRING_COLUMNS}
    (variable_codes, variables), (hour_ranks, hour_count) = strings["variable"], compute_ranks(numbers["hours"])
    rows = numbers["row"].astype(np.int64) - (numbers["row"].min() if len(table) else 0)
    order = compute_sort_order(
        (rows * len(variables) + variable_codes) * hour_count + hour_ranks,
        lambda tied: [np.nan_to_num(numbers["value"][tied]) + strings["text"][0][tied]],
    )
    categoricals = {
        name: pd.Categorical.from_codes(codes.take(order), pd.Index(categories, dtype=object), validate=False)
        for name, (codes, categories) in strings.items()
    }
    return pd.DataFrame({name: column.take(order) for name, column in numbers.items()} | categoricals, copy=False)


def summarize_study_field(cells: pd.Series) -> pd.DataFrame:
    """Return the `summarize_series` of one field of `read_study_field_cells`, which has a cell for each study."""
    cells = cells.sort_index(kind="stable")
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    events = pd.DataFrame({"row": cells.index, "value": values, "text": cells.to_numpy()})
    events = events.assign(hours=0.0, known_hours=0.0, variable="", unit="", kind="fact")
    return summarize_series(events.astype(dict.fromkeys(("variable", "text", "unit", "kind"), "category")), Cutoff())


def summarize_samples(cohort: Cohort, cutoff: Cutoff) -> pd.DataFrame:
    """Return the `summarize_series` of `cohort`, which has one sample for each stay, at the samples' cut-offs."""
    hours_by_row = np.zeros(len(cohort.dataset.stays))
    hours_by_row[cohort.rows] = cutoff.resolve_hours(cohort.rows, cohort.hours)
    chunks = iter_series_chunks(cohort.dataset, cohort.rows)
    return pd.concat([summarize_series(chunk, cutoff, hours_by_row) for chunk in chunks], ignore_index=True)


def summarize_series(events: pd.DataFrame, cutoff: Cutoff, hours_by_row: np.ndarray | None = None) -> pd.DataFrame:
    """Return a row for each series in the chunk `events` that is visible at `cutoff`, or at its stay's `hours_by_row`.

    The columns are `row`, `variable`, `count`, `last`, `min`, `max`, `mean`, `category` (the last value, if
    it is a short string), `is_constant`, `has_free_text`, `has_unit` and `kind`.
    """
    cutoff_hours = None if hours_by_row is None else hours_by_row[events["row"]]
    hours, known_hours = events["hours"].to_numpy(), events["known_hours"].to_numpy()
    events = select_events(events, cutoff.compute_visibility_mask(hours, known_hours, cutoff_hours))
    is_start = compute_start_mask(events)
    starts, text_codes = np.flatnonzero(is_start), events["text"].cat.codes.to_numpy()
    ends = np.r_[starts[1:], len(events)][: len(starts)] - 1
    values = events["value"].to_numpy()
    is_number = np.isfinite(values)
    texts = events["text"].cat.categories
    is_free_text = np.array([len(text) > _MAX_CATEGORY_LENGTH for text in texts])[text_codes]
    categories = np.array([text[:_MAX_CATEGORY_LENGTH].strip().casefold() for text in texts], object)
    changes = compute_change_mask(np.nan_to_num(values), np.where(is_number, 0, text_codes)) & ~is_start
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(is_number, values, 0), starts) / np.add.reduceat(is_number, starts)
    return pd.DataFrame(
        {
            "row": events["row"].to_numpy()[starts],
            "variable": events["variable"].iloc[starts].to_numpy(object),
            "kind": events["kind"].iloc[starts].to_numpy(object),
            "count": ends - starts + 1,
            "last": values[ends],
            "min": np.fmin.reduceat(values, starts),
            "max": np.fmax.reduceat(values, starts),
            "mean": means,
            "category": np.where(is_number[ends], "", categories[text_codes[ends]]),
            "is_constant": ~np.logical_or.reduceat(changes, starts),
            "has_free_text": np.logical_or.reduceat(is_free_text & ~is_number, starts),
            "has_unit": (events["unit"].iloc[starts] != "").to_numpy(),
        }
    ).astype({"variable": "string", "kind": "string", "category": "string"})
