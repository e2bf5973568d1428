"""Stay hashes: the file by which pretrained weights recognise the stays that they have seen, whatever their ids.

A series is one variable's positive numbers in a stay's first 48 hours, in order of time and without immediate
repeats. Each prefix of a series has a hash, which depends on no name and no time. The file has a row for each stay,
with the hashes of a few prefixes. A stay matches if the hashes of all its prefixes include `_MIN_MATCH_COUNT` of
one row. So it still matches after variables are renamed or removed, or the record is shifted or truncated.

This is a stored format: any change to `_iter_prefixes` needs a new `STAY_HASHES_FILE`, and the old computation for old
files. `_compute_stay_hashes` may change freely.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vitimm_core.data.cutoff import encode_categories, group_rows_by_block
from vitimm_core.data.dataset import PreparedDataset, get_block_path
from vitimm_core.data.fingerprints import estimate_bits, mix_bits
from vitimm_core.data.series import compute_change_mask
from vitimm_core.errors import BadFile
from vitimm_core.storage.files import is_file, write_file_atomically
from vitimm_core.storage.parquet import read_parquet

STAY_HASHES_FILE = "stay_hashes.npy"
"""uint8, stays × hashes × 3 bytes, little-endian. The hash 0 is padding."""

_LAST_MINUTE = 48 * 60
_MAX_PREFIX_LENGTH = 16
_HASH_BITS, _MINUTE_BITS, _VALUE_BITS = 24, 12, 24
_MIN_MATCH_COUNT = 3

_HASHES_PER_STAY = 18
_BITS_PER_HASH = 20.0
_SERIES_PER_LEVEL = 5
_MAX_STAYS_PER_HASH = 5


class _Prefixes(NamedTuple):
    """An item for each prefix of each series, which describes its last point. A series' items are consecutive."""

    rows: np.ndarray
    hashes: np.ndarray
    ranks: np.ndarray
    """The prefix's length minus 1."""
    keys: np.ndarray
    """uint64: the index of the series in its block, the minute and the value, from the highest bits down."""
    variables: np.ndarray
    """Indices into `variable_names`."""
    variable_names: Sequence[str]


def write_stay_hashes(
    directory: Path, stays: Sequence[tuple[PreparedDataset, np.ndarray]], inherited_directory: Path | None = None
) -> None:
    """Write to `directory` the hashes of `stays` (datasets with their rows), and those in `inherited_directory`."""
    tables = [_compute_stay_hashes(dataset, rows) for dataset, rows in stays]
    _save_hashes(directory, tables + ([_load_hashes(inherited_directory)] if inherited_directory else []))


def has_stay_hashes(directory: Path) -> bool:
    return is_file(directory / STAY_HASHES_FILE)


def copy_stay_hashes(
    source_directories: Iterable[Path], directory: Path, allowed_directories: Iterable[Path] | None = None
) -> None:
    """Write the union of any hashes in `source_directories` to `directory`, unless it is empty.

    With `allowed_directories`, only the stays that one of those also has are copied.
    """

    def load_stays(directories: Iterable[Path]) -> np.ndarray:
        tables = [_load_hashes(path) for path in directories if has_stay_hashes(path)]
        return np.concatenate([np.zeros((0, _HASHES_PER_STAY), "<u4"), *tables]).view(f"V{4 * _HASHES_PER_STAY}")

    stays = load_stays(source_directories)
    if len(stays) and allowed_directories is not None:
        stays = np.intersect1d(stays, load_stays(allowed_directories))
    if len(stays):
        _save_hashes(directory, [stays.reshape(-1, 1).view("<u4")])


def compute_pretraining_mask(directory: Path, dataset: PreparedDataset, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, whether its stay is among the hashes in `directory`. Rows may be repeated."""
    return np.isin(rows, _match_stays(_load_hashes(directory), dataset, rows, _MIN_MATCH_COUNT)[0])


def compute_patient_mask(
    directory: Path, dataset: PreparedDataset, rows: np.ndarray, patient_ids: pd.Series
) -> np.ndarray:
    """Like `compute_pretraining_mask`, for any stay of the same patient. `patient_ids` has an id for each stay."""
    patients = pd.factorize(patient_ids)[0]
    related_rows = np.flatnonzero(np.isin(patients, patients[rows]))
    return np.isin(patients[rows], patients[related_rows[compute_pretraining_mask(directory, dataset, related_rows)]])


def _save_hashes(directory: Path, tables: Sequence[np.ndarray]) -> None:
    """Write the distinct rows of `tables`, each stays × hashes. They are sorted, so their order reveals nothing."""
    hashes = np.unique(np.concatenate(tables), axis=0).astype("<u4")
    hashes = hashes[np.count_nonzero(hashes, axis=1) >= _MIN_MATCH_COUNT]
    with write_file_atomically(directory / STAY_HASHES_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, np.ascontiguousarray(hashes[:, :, None].view(np.uint8)[:, :, : _HASH_BITS // 8]))


def _load_hashes(directory: Path) -> np.ndarray:
    """Return the uint32 hashes (stays × hashes) in `directory`, or raise `BadFile`."""
    path = directory / STAY_HASHES_FILE
    cause = "it is missing or is not a file of stay hashes ({}). Restore it, or create it again."
    try:
        with path.open("rb") as file:
            stored = np.lib.format.read_array(file, allow_pickle=False)
    except (FileNotFoundError, ValueError, MemoryError) as error:
        raise BadFile(path, cause.format(error)) from error
    if stored.dtype != np.uint8 or stored.shape[1:] != (_HASHES_PER_STAY, _HASH_BITS // 8):
        raise BadFile(path, cause.format(f"its array is {stored.dtype} of shape {stored.shape}"))
    return np.pad(stored, ((0, 0), (0, 0), (0, 1))).view("<u4")[:, :, 0]


def compute_shared_mask(
    dataset: PreparedDataset, rows: np.ndarray, other_stays: Sequence[tuple[PreparedDataset, np.ndarray]]
) -> np.ndarray:
    """Return, for each of `rows`, whether its stay may also be one of `other_stays`, to keep it out of pretraining.

    Either stay's hashes may match, and one hash fewer suffices, so this includes some chance matches.
    """
    hashes, min_count = _compute_stay_hashes(dataset, rows), _MIN_MATCH_COUNT - 1
    other_hashes = np.concatenate([_compute_stay_hashes(*item) for item in other_stays])
    matched_rows = [np.unique(rows)[_match_stays(hashes, *item, min_count)[1]] for item in other_stays]
    return np.isin(rows, np.concatenate([_match_stays(other_hashes, dataset, rows, min_count)[0], *matched_rows]))


def _match_stays(
    stored: np.ndarray, dataset: PreparedDataset, rows: np.ndarray, min_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `dataset` and the rows of `stored` of all pairs that share `min_count` hashes."""
    is_stored = np.zeros(1 << _HASH_BITS, bool)
    is_stored[stored] = True
    is_stored[0] = False
    hits = [np.zeros(0, np.int64)]
    for prefixes in _iter_prefixes(dataset, rows):
        is_hit = is_stored[prefixes.hashes]
        hits.append(np.unique(prefixes.rows[is_hit] << _HASH_BITS | prefixes.hashes[is_hit]))
    hit_rows, hit_hashes = np.divmod(np.concatenate(hits), 1 << _HASH_BITS)
    is_stored[:] = False
    is_stored[hit_hashes] = True
    stored_rows, columns = np.nonzero(is_stored[stored])
    pairs = pd.DataFrame({"row": hit_rows, "hash": hit_hashes}).merge(
        pd.DataFrame({"stored_row": stored_rows, "hash": stored[stored_rows, columns].astype(np.int64)})
    )
    keys, counts = np.unique(pairs["row"] * len(stored) + pairs["stored_row"], return_counts=True)
    return np.divmod(keys[counts >= min_count], max(len(stored), 1))


def _iter_prefixes(dataset: PreparedDataset, rows: np.ndarray) -> Iterator[_Prefixes]:
    """Yield the prefixes of the stays at `rows`, for each block of the dataset."""
    is_selected = np.zeros(len(dataset.stays), bool)
    is_selected[rows] = True
    for block_rows in group_rows_by_block(dataset, np.flatnonzero(is_selected)):
        path = get_block_path(dataset.directory, int(dataset.find_block_indices(block_rows[:1])[0]))
        events = read_parquet(path, ["stay", "variable", "hours", "value"])
        stays, hours, values = (events[name].to_numpy() for name in ("stay", "hours", "value"))
        variables, names = encode_categories(events["variable"], "")
        minutes = np.rint(hours * 60)
        indices = np.flatnonzero((minutes >= 0) & (minutes <= _LAST_MINUTE) & (values > 0) & is_selected[stays])
        with np.errstate(over="ignore"):  # 16 bits of the mantissa remain, so a copy in float32 has the same code
            value_codes = values[indices].astype(np.float32).view(np.uint32) >> (31 - _VALUE_BITS)
        series = (stays[indices] - block_rows[0]).astype(np.int64) * len(names) + variables[indices]
        # Sorting packed integers is several times faster than sorting indices by three keys.
        keys = np.sort((series << _MINUTE_BITS | minutes[indices].astype(np.int64)) << _VALUE_BITS | value_codes)
        keys = keys[compute_change_mask(keys & ~(((1 << _MINUTE_BITS) - 1) << _VALUE_BITS))]
        ranks = _rank_in_groups(keys >> (_MINUTE_BITS + _VALUE_BITS))
        keys, ranks = keys[ranks < _MAX_PREFIX_LENGTH], ranks[ranks < _MAX_PREFIX_LENGTH]
        point_hashes = mix_bits(((keys & ((1 << _VALUE_BITS) - 1)) * _MAX_PREFIX_LENGTH + ranks).view(np.uint64))
        hashes = (_accumulate_in_groups(point_hashes, ranks) >> np.uint64(64 - _HASH_BITS)).view(np.int64)
        offsets, variables = np.divmod(keys >> (_MINUTE_BITS + _VALUE_BITS), max(len(names), 1))
        yield _Prefixes(offsets + block_rows[0], hashes, ranks, keys, variables, names)


def _compute_stay_hashes(dataset: PreparedDataset, rows: np.ndarray) -> np.ndarray:
    """Return the hashes to store (stays × hashes) for the distinct `rows`, in ascending order.

    A series is cut wherever it has gained `_BITS_PER_HASH` of information, so that chance matches of
    `_MIN_MATCH_COUNT` hashes are improbable. Series that reach their first cut early are preferred.
    """
    points = _estimate_information(dataset, rows)
    ranks, bits = points["rank"].to_numpy(), points["bits"].to_numpy().copy()
    is_cut = np.zeros(len(points), bool)
    for rank in range(_MAX_PREFIX_LENGTH):
        indices = np.flatnonzero(ranks == rank)
        if rank:
            bits[indices] += bits[indices - 1] * ~is_cut[indices - 1]
        is_cut[indices] = bits[indices] >= _BITS_PER_HASH
    cuts = points.assign(series=np.cumsum(ranks == 0))[is_cut].drop_duplicates(["row", "hash"])
    cuts = cuts[cuts.groupby("hash")["row"].transform("size") <= _MAX_STAYS_PER_HASH]  # not a template
    levels = _rank_in_groups(cuts["series"].to_numpy())
    series_ranks = cuts[levels == 0].groupby("row")["minute"].rank(method="first").reindex(cuts.index).ffill()
    cuts = cuts.assign(order=series_ranks + _SERIES_PER_LEVEL * levels)[levels < _MIN_MATCH_COUNT]
    cuts = cuts.sort_values(["row", "order"]).groupby("row").head(_HASHES_PER_STAY)
    stay_rows = np.unique(rows)
    stay_indices = np.searchsorted(stay_rows, cuts["row"])
    table = np.zeros((len(stay_rows), _HASHES_PER_STAY), np.uint32)
    table[stay_indices, _rank_in_groups(stay_indices)] = cuts["hash"]
    return np.sort(table, axis=1)


def _estimate_information(dataset: PreparedDataset, rows: np.ndarray) -> pd.DataFrame:
    """Return the `row`, `hash` and `rank` of each prefix, and the `minute` and `bits` of its last point."""
    parts, code_by_name = [np.zeros((5, 0), np.int64)], dict[str, int]()
    for prefixes in _iter_prefixes(dataset, rows):
        codes = np.array([code_by_name.setdefault(name, len(code_by_name)) for name in prefixes.variable_names], int)
        parts.append(np.array([*prefixes[:4], codes[prefixes.variables]]))
    stay_rows, hashes, ranks, keys, variables = np.concatenate(parts, axis=1)
    value_codes, variables = keys & ((1 << _VALUE_BITS) - 1), variables.astype(np.uint64)
    values = (value_codes << (31 - _VALUE_BITS)).astype(np.uint32).view(np.float32).astype(float)
    # Successive values are correlated, so a common step carries few bits even if it leads to a rare value.
    with np.errstate(invalid="ignore", divide="ignore"):
        resolutions = 10 ** (np.floor(np.log10(values)) - 2)
        steps = np.rint(np.diff(values, prepend=0) / resolutions) * resolutions
    step_codes = (steps + 0).astype(np.float32).view(np.uint32).astype(np.uint64)
    step_bits = np.where(ranks > 0, estimate_bits(variables, step_codes), np.inf)
    bits = np.minimum(estimate_bits(variables, value_codes.view(np.uint64)), step_bits)
    minutes = keys >> _VALUE_BITS & ((1 << _MINUTE_BITS) - 1)
    return pd.DataFrame({"row": stay_rows, "hash": hashes, "rank": ranks, "minute": minutes, "bits": bits})


def _rank_in_groups(groups: np.ndarray) -> np.ndarray:
    """Return each item's index in its run of equal `groups`."""
    indices = np.arange(len(groups))
    return indices - np.maximum.accumulate(indices * compute_change_mask(groups))


def _accumulate_in_groups(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of `values`, which restart wherever `ranks` is 0."""
    sums = np.cumsum(values)
    return sums - (sums - values)[np.arange(len(ranks)) - ranks]
