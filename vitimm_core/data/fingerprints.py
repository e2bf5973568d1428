"""Fingerprints that recognise a stay by its data, whatever its ids.

A fingerprint is a set of tokens: a hash of the first values of each series and one of its first times, one of
the whole record, and one of each study file. Each token carries its information content in bits, estimated from
how common its values are in the dataset, so that equal defaults, flags and counters identify no patient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.series import (
    compute_change_mask,
    compute_start_mask,
    iter_series_chunks,
    select_events,
    summarize_series,
)
from vitimm_core.data.series_shapes import MAX_POINT_COUNT, correlate_shapes, encode_shapes
from vitimm_core.data.study_files import hash_studies, list_content_files
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_bytes, hash_file_metadata, hash_values
from vitimm_core.storage.parquet import read_parquet
from vitimm_core.storage.source_hash import hash_stage_source

FINGERPRINT_VERSION = 2
"""Runs store tokens. Increment this with any change to how a token is computed."""
SERIES, RECORD, FILE, TIMES = range(4)
"""The kinds of token."""

_SLIDING_WINDOW_HOURS = 48.0  # the span that identifies a stay whose samples have many cut-offs
_MAX_VALUE_COUNT = 8
_MIN_NAMELESS_VALUE_COUNT = 6
_MIN_TIME_COUNT = 6
_MIN_SHAPE_CORRELATION = 0.9
_FILE_BITS = 256.0
_MARGIN_BITS = 14.0
_CANDIDATE_TOKEN_COUNT = 3
_PAIRS_PER_BATCH = 50_000
TOKEN_TYPES = {"row": np.int64, "token": np.uint64, "bits": np.float32, "kind": np.int8, "shape": np.uint64}


@dataclass(frozen=True)
class Fingerprints:
    """The tokens of some stays, and the summaries of their series."""

    tokens: pd.DataFrame
    """`row` (of the dataset), `token`, `bits`, `kind`, and for `TIMES` the `shape` of the values."""
    summaries: pd.DataFrame
    """The result of `summarize_series`."""

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset, rows: np.ndarray, cutoff: Cutoff) -> Fingerprints:
        """Return the fingerprints of the stays at the ascending `rows`. Of `cutoff`, the tokens use only `hours`."""
        if not len(rows):
            empty_tokens = pd.DataFrame(columns=list(TOKEN_TYPES)).astype(TOKEN_TYPES)
            return cls(empty_tokens, pd.DataFrame(columns=["row", "variable"]))
        cutoff = cutoff.cover_all_samples(_SLIDING_WINDOW_HOURS)

        def scan_events() -> tuple[pd.DataFrame, pd.DataFrame]:
            parts = [
                (_compute_event_tokens(chunk, cutoff.hours), summarize_series(chunk, cutoff))
                for chunk in prefetch_chunks(iter_series_chunks(dataset, rows, cutoff.hours), 1)
            ]
            tokens, summaries = (pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True))
            return tokens, summaries.astype(dict.fromkeys(["variable", "kind", "category"], "category"))

        key = (hash_stage_source(__name__), dataset.manifest.id, rows.tolist(), cutoff.hours, cutoff.known)
        event_tokens, summaries = _get_cached_tables(key, ("tokens", "summaries"), scan_events)
        tokens = pd.concat([event_tokens, _compute_file_tokens(dataset, rows, cutoff.hours)])
        return cls(tokens.drop_duplicates(["row", "token"], ignore_index=True), summaries)


def _compute_file_tokens(dataset: PreparedDataset, rows: np.ndarray, hours: float) -> pd.DataFrame:
    stay_indices = pd.Index(dataset.stays["stay_id"].iloc[rows]).get_indexer(dataset.studies["stay_id"])
    is_selected = (stay_indices >= 0) & (dataset.studies["hours"] <= hours).to_numpy()
    studies = dataset.studies[is_selected]
    codes, locations = pd.factorize(pd.MultiIndex.from_frame(studies[["root", "path"]]))
    paths = [dataset.get_study_path(root, path) for root, path in locations]
    suffixes = dataset.manifest.header_suffixes
    files = (file for path in paths for file in list_content_files(path, suffixes))
    key = (hash_stage_source(hash_studies.__module__), list(map(str, paths)), hash_file_metadata(files))
    (table,) = _get_cached_tables(key, ("files",), lambda: (pd.DataFrame({"token": hash_studies(paths, suffixes)}),))
    tokens = _make_tokens(rows[stay_indices[is_selected]], table["token"].to_numpy()[codes], _FILE_BITS, FILE)
    return tokens[tokens["token"] != 0]


def _get_cached_tables(
    key: object, names: tuple[str, ...], build: Callable[[], tuple[pd.DataFrame, ...]]
) -> list[pd.DataFrame]:
    """Return the tables that `build` computes, one for each of `names`, from the cache entry of `key`."""

    def write_tables(directory: Path) -> None:
        for name, table in zip(names, build(), strict=True):
            table.to_parquet(directory / f"{name}.parquet", index=False)

    directory = get_or_build_entry("datasets", f"{names[0]}-{hash_values(key)}", write_tables)
    return [read_parquet(directory / f"{name}.parquet").to_pandas() for name in names]


def _make_tokens(rows: np.ndarray, hashes: np.ndarray, bits: np.ndarray | float, kind: int) -> pd.DataFrame:
    columns = {"row": rows, "token": hashes, "bits": bits, "kind": kind, "shape": 0}
    return pd.DataFrame(columns).astype(TOKEN_TYPES)


def _compute_event_tokens(events: pd.DataFrame, hours: float) -> pd.DataFrame:
    """Hash each series' first `_MAX_VALUE_COUNT` values from hour 0 to `hours`, without immediate repeats.

    A series token ignores times, and the variable's name unless the series is short, so it survives a new
    export that renames or adds variables or events before admission.
    """
    events = select_events(events, events["hours"].between(0, hours))
    time_tokens = _compute_time_tokens(events)
    values = events["value"].to_numpy()
    with np.errstate(over="ignore"):
        numbers = (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
    value_hashes = np.where(np.isnan(values), _hash_strings(events["text"], str.casefold), numbers)
    indices, ranks = _select_first_changes(events, value_hashes, _MAX_VALUE_COUNT)
    events = events.take(indices)
    values, value_hashes, starts = values[indices], value_hashes[indices], np.flatnonzero(ranks == 0)

    name_hashes = _hash_strings(events["variable"], normalize_name)
    minutes = _compute_minutes(events)
    with np.errstate(invalid="ignore"):
        steps = np.diff(values, prepend=0).round(6)
    # Successive values are correlated, so a common step carries few bits even if it leads to a rare value.
    step_bits = np.where((ranks > 0) & np.isfinite(steps), estimate_bits(name_hashes, steps.view(np.uint64)), np.inf)
    value_bits = np.minimum(estimate_bits(name_hashes, value_hashes), step_bits) * ~_compute_linear_mask(values, ranks)
    time_bits = _estimate_time_bits(name_hashes, minutes, ranks)

    point_hashes = mix_bits(mix_bits(value_hashes) + ranks.astype(np.uint64))
    is_short = np.diff(np.r_[starts, len(ranks)]) < _MIN_NAMELESS_VALUE_COUNT
    series_hashes = np.add.reduceat(point_hashes, starts) + name_hashes[starts] * is_short
    rows, is_text = events["row"].to_numpy()[starts], np.isnan(values)
    # Texts have no steps to measure, and one may determine the rest, as clock times and dates do.
    text_bits = np.maximum.reduceat(value_bits * is_text, starts)
    series_bits = np.add.reduceat(value_bits * ~is_text, starts) + text_bits

    stay_starts = np.flatnonzero(compute_change_mask(rows))
    timed_hashes = mix_bits(mix_bits(point_hashes + minutes) + name_hashes)
    # A stay's series mostly share their times, so the times of one series count.
    stay_time_bits = np.maximum.reduceat(np.add.reduceat(time_bits, starts), stay_starts)
    record_tokens = _make_tokens(
        rows[stay_starts],
        np.add.reduceat(timed_hashes, starts[stay_starts]),
        np.add.reduceat(series_bits, stay_starts) + stay_time_bits,
        RECORD,
    )
    return pd.concat([_make_tokens(rows, series_hashes, series_bits, SERIES), record_tokens, time_tokens])


def _compute_time_tokens(events: pd.DataFrame) -> pd.DataFrame:
    """Hash each numeric series' name and first `MAX_POINT_COUNT` times, which survive rounding its values."""
    events = select_events(events, np.isfinite(events["value"]))
    indices, ranks = _select_first_changes(events, _compute_minutes(events), MAX_POINT_COUNT)
    events, starts = events.take(indices), np.flatnonzero(ranks == 0)
    name_hashes, minutes = _hash_strings(events["variable"], normalize_name), _compute_minutes(events)
    tokens = _make_tokens(
        events["row"].to_numpy()[starts],
        np.add.reduceat(mix_bits(mix_bits(minutes) + name_hashes), starts),
        np.add.reduceat(_estimate_time_bits(name_hashes, minutes, ranks), starts),
        TIMES,
    ).assign(shape=encode_shapes(events["value"].to_numpy(), ranks))
    is_long = np.diff(np.r_[starts, len(ranks)]) >= _MIN_TIME_COUNT
    return tokens[is_long & (tokens["shape"] != 0) & (tokens["bits"] > _MARGIN_BITS)]


def _select_first_changes(events: pd.DataFrame, keys: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each series' first `max_count` events with a changed key, and their ranks in it."""
    is_start = compute_start_mask(events)
    indices = np.flatnonzero(is_start | compute_change_mask(keys))
    ranks = np.arange(len(indices))
    ranks -= np.maximum.accumulate(np.where(is_start[indices], ranks, 0))
    return indices[ranks < max_count], ranks[ranks < max_count]


def _hash_strings(column: pd.Series, normalize: Callable[[str], str]) -> np.ndarray:
    """Return a uint64 for each cell of the categorical `column`: the hash of `normalize` applied to it."""
    hashes = [hash_bytes(normalize(text).encode()) for text in column.cat.categories]
    return np.array(hashes, np.uint64)[column.cat.codes.to_numpy()]


def _compute_minutes(events: pd.DataFrame) -> np.ndarray:
    return np.round(events["hours"].to_numpy() * 60).astype(np.uint64)


def _estimate_time_bits(name_hashes: np.ndarray, minutes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    intervals = np.where(ranks == 0, minutes, np.diff(minutes, prepend=np.uint64(0)))
    return estimate_bits(name_hashes, intervals) * ~_compute_linear_mask(minutes.astype(float), ranks)


def mix_bits(hashes: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer. Unlike pandas' hashes, it cannot change with a library's version."""
    hashes = hashes + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))


def estimate_bits(name_hashes: np.ndarray, value_hashes: np.ndarray) -> np.ndarray:
    """Return -log2 of each value's frequency among the values of its variable."""
    return np.log2(_count_occurrences(name_hashes) / _count_occurrences(mix_bits(value_hashes) + name_hashes))


def _count_occurrences(values: np.ndarray) -> np.ndarray:
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]


def _compute_linear_mask(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return a mask of the values that follow from the previous two, as in a counter or a regular grid."""
    with np.errstate(invalid="ignore"):
        steps = np.diff(values, prepend=0)
        return (ranks >= 2) & np.isclose(steps, np.roll(steps, 1), rtol=1e-3)


def compute_min_bits(stay_count: int) -> float:
    """Return the bits at which a chance match among all pairs of `stay_count` stays is improbable."""
    return 2 * float(np.log2(max(stay_count, 2))) + _MARGIN_BITS


def discount_common_tokens(tokens: pd.DataFrame, patients: np.ndarray) -> pd.DataFrame:
    """Set `bits` to 0 for the tokens of so many patients that they are templates or placeholder files.

    `patients` has an integer code for each value of `tokens["row"]`.
    """
    max_count = np.clip(len(np.unique(patients[tokens["row"]])) // 10, 5, 50)
    token_patients = pd.Series(patients[tokens["row"]], tokens.index)
    is_common = token_patients.groupby(tokens["token"].to_numpy()).transform("nunique") > max_count
    return tokens.assign(bits=tokens["bits"].mask(is_common, 0))


def match_fingerprints(
    reference: pd.DataFrame, query: pd.DataFrame, min_bits: float, min_fraction: float
) -> pd.DataFrame:
    """Return the pairs of stays with the same data, as `reference_row`, `query_row` and the token's `kind`.

    Stays match if they share a file or a record of `min_bits`, or series that add up to `min_bits` and to
    `min_fraction` of all the series' bits of either stay, or times of `min_bits` at which their values correlate.
    `reference` and `query` are tables of tokens; if they are one object, each pair of different rows is
    returned once or twice.
    """
    is_self_match = reference is query
    reference, query = reference[reference["bits"] > 0], query[query["bits"] > 0]
    is_shared = reference["token"].duplicated(keep=False) if is_self_match else reference["token"].isin(query["token"])
    shared = reference[is_shared]
    time_pairs = _match_times(shared, query, min_bits)
    shared = shared[shared["kind"] != TIMES]
    is_series = shared["kind"] == SERIES
    best_series = shared[is_series].sort_values("bits", ascending=False, kind="stable").groupby("row")
    keys = pd.concat([shared[~is_series & (shared["bits"] >= min_bits)], best_series.head(_CANDIDATE_TOKEN_COUNT)])
    pairs = keys.rename(columns={"row": "reference_row"}).merge(
        query[["row", "token"]].rename(columns={"row": "query_row"}), on="token"
    )[["reference_row", "query_row", "kind"]]
    if is_self_match:
        pairs, time_pairs = (table[table["reference_row"] != table["query_row"]] for table in (pairs, time_pairs))
    pairs = pairs.sort_values("kind", ascending=False).drop_duplicates(["reference_row", "query_row"])
    candidates = pairs[pairs["kind"] == SERIES]
    reference, query = (tokens[tokens["kind"] == SERIES] for tokens in (reference, query))
    shared_bits, fraction = _measure_overlap(reference, query, candidates)
    is_match = (shared_bits >= min_bits) & (fraction >= min_fraction)
    return pd.concat([pairs[pairs["kind"] != SERIES], candidates[is_match], time_pairs], ignore_index=True)


def _match_times(reference: pd.DataFrame, query: pd.DataFrame, min_bits: float) -> pd.DataFrame:
    """Equal times alone are no match, because a ward's schedule gives them to different patients."""
    reference = reference[(reference["kind"] == TIMES) & (reference["bits"] >= min_bits)]
    series = reference.rename(columns={"row": "reference_row"}).merge(
        query.rename(columns={"row": "query_row"}), on=["token", "kind"], suffixes=("", "_query")
    )
    series["correlation"] = correlate_shapes(series["shape"].to_numpy(), series["shape_query"].to_numpy())
    correlations = series.groupby(["reference_row", "query_row", "kind"])["correlation"].median()
    return correlations.index[correlations >= _MIN_SHAPE_CORRELATION].to_frame(index=False)


def _measure_overlap(
    reference: pd.DataFrame, query: pd.DataFrame, pairs: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bits that each of `pairs` shares, and the larger fraction that they make of either stay."""
    from scipy.sparse import csr_array

    shared_bits, fraction = np.zeros((2, len(pairs)))
    if pairs.empty:
        return shared_bits, fraction
    codes, distinct = pd.factorize(np.concatenate([reference["token"], query["token"]]))
    matrices = [
        csr_array((side["bits"], (side["row"], columns)), shape=(side["row"].max() + 1, len(distinct)))
        for side, columns in zip((reference, query), np.split(codes, [len(reference)]), strict=True)
    ]
    for start in range(0, len(pairs), _PAIRS_PER_BATCH):
        batch = slice(start, start + _PAIRS_PER_BATCH)
        left = matrices[0][pairs["reference_row"].to_numpy()[batch]]
        right = matrices[1][pairs["query_row"].to_numpy()[batch]]
        shared_bits[batch] = (left * right.sign()).sum(axis=1)
        fraction[batch] = np.maximum(
            shared_bits[batch] / left.sum(axis=1), (right * left.sign()).sum(axis=1) / right.sum(axis=1)
        )
    return shared_bits, fraction
