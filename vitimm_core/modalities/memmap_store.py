"""A cache entry with a value and a record for each stay. It is built once, in parallel if slow, and memory-mapped."""

import mmap
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from vitimm_core.console import track_progress
from vitimm_core.modalities.codec import decode_value
from vitimm_core.modalities.forking import can_fork, map_in_forks
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import read_json, write_json

_TIMED_COUNT = 48  # values computed in the main process first, to estimate the total duration
_MIN_TIMED_SECONDS = 0.3
_MIN_PARALLEL_SECONDS = 8.0
_MAX_WORKER_COUNT = 16
_FORKED_CHUNK_SIZES = (750, 8192)  # the least that repays a fork, and the most that keeps the progress bar moving
_WRITE_BUFFER_SIZE = 2**20

type EncodeFunction[Record] = Callable[[range], Iterator[tuple[bytes, Record]]]
"""For each index in a range, yields the encoded value and its record: a named tuple of small JSON values."""


class MemmapStore[Record]:
    """Indexing it decodes one value. `is_newly_built` is False if it was found in the cache."""

    def __init__(self, directory: Path, record_type: type[Record], is_newly_built: bool = False) -> None:
        self.directory, self.record_type, self.is_newly_built = directory, record_type, is_newly_built
        # Mapped eagerly, so that a running command survives `vitimm cache --clear`.
        self._offsets = np.load(directory / "offsets.npy")
        self._buffers = {int(path.stem): _map_file(path) for path in directory.glob("*.bin")}

    @classmethod
    def build(
        cls,
        namespace: str,
        key: str,
        record_type: type[Record],
        encode: EncodeFunction[Record],
        count: int,
        workers: int | None,
        title: str,
        is_fork_safe: bool = False,
    ) -> Self:
        """Open the cache entry `key`; if it is missing, write `encode(range(count))` to it first.

        `workers` is the number of processes; None chooses it from `count` or from the CPU time of the first values.
        `title` is that of the progress bar, and `is_fork_safe` is `Modality.is_fork_safe`.
        """
        is_newly_built = False

        def write_entry(directory: Path) -> None:
            nonlocal is_newly_built
            _write_store(directory, encode, count, workers, title, is_fork_safe)
            is_newly_built = True

        return cls(get_or_build_entry(namespace, key, write_entry), record_type, is_newly_built)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemmapStore, (self.directory, self.record_type)

    def __getitem__(self, index: int) -> Any:
        return decode_value(self.get_bytes(index))

    def get_bytes(self, index: int) -> memoryview:
        writer_id, start, stop = self._offsets[index].tolist()
        return self._buffers[writer_id][start:stop]

    def repeats_previous(self, index: int) -> bool:
        """Return whether the value at `index` was stored as a repeat of the one before it."""
        return index > 0 and bool((self._offsets[index] == self._offsets[index - 1]).all())

    @cached_property
    def records(self) -> list[Record]:
        return [self.record_type(*fields) for fields in read_json(self.directory / "records.json")]


def _map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        # By default each mapping holds a duplicate file descriptor, and macOS allows a process only 256.
        if sys.version_info >= (3, 13) and sys.platform != "win32":
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _WrittenValue(NamedTuple):
    offsets: tuple[int, int, int]
    """The writer's id, which names its file, and the value's start and end in that file."""
    record: Any
    seconds: float
    """CPU time, because on a busy machine wall time would start workers that have no core to run on."""


def _write_store(
    directory: Path, encode: EncodeFunction[Any], count: int, workers: int | None, title: str, is_fork_safe: bool
) -> None:
    fork_count = min(_count_cores() if workers is None else workers, count // _FORKED_CHUNK_SIZES[0])
    if is_fork_safe and fork_count > 1 and can_fork():
        chunks = _split_range(range(count), fork_count * -(-count // (fork_count * _FORKED_CHUNK_SIZES[1])))
        results = map_in_forks(partial(_write_chunk, directory, encode), chunks, fork_count)
        first_result = next(results)  # forks before the progress bar starts its thread
        written = list(chain(first_result, *track_progress(results, len(chunks) - 1, title)))
    else:
        written = _write_without_forking(directory, encode, count, workers, title)
    np.save(directory / "offsets.npy", np.array([value.offsets for value in written], np.int64))
    write_json(directory / "records.json", [value.record for value in written])


def _write_without_forking(
    directory: Path, encode: EncodeFunction[Any], count: int, workers: int | None, title: str
) -> list[_WrittenValue]:
    """Compute the first values in this process, and the rest in spawned workers if they repay their start-up."""
    values = encode(range(count))
    written = _write_values(directory, islice(values, _TIMED_COUNT))
    # The first values also fill the plugin's caches, so a short measurement would overestimate the others.
    while workers is None and len(written) < count and _sum_seconds(written) < _MIN_TIMED_SECONDS:
        written += _write_values(directory, islice(values, _TIMED_COUNT + len(written) // 8))
    remaining = range(len(written), count)
    if workers is None:
        is_slow = _sum_seconds(written) * len(remaining) > _MIN_PARALLEL_SECONDS * len(written)
        workers = _count_cores() if is_slow else 0
    if remaining and workers > 1:
        from joblib import Parallel, delayed

        del values  # frees the block that it has read
        chunks = _split_range(remaining, 4 * workers)
        # joblib spawns its workers without re-importing the user's script, which therefore needs no main guard.
        pool = Parallel(workers, return_as="generator", max_nbytes=None, idle_worker_timeout=10)
        results = pool(delayed(_write_chunk)(directory, encode, chunk) for chunk in chunks)
        written += [value for result in track_progress(results, len(chunks), title) for value in result]
    elif remaining:
        written += _write_values(directory, track_progress(values, len(remaining), title))
    return written


def _count_cores() -> int:
    from joblib import cpu_count

    return min(cpu_count(), _MAX_WORKER_COUNT)


def _split_range(indices: range, max_chunk_count: int) -> list[range]:
    chunk_size = -(-len(indices) // max_chunk_count)
    return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]


def _sum_seconds(written: list[_WrittenValue]) -> float:
    """Omit the slowest value, which includes the plugin's lazy imports."""
    return sum(sorted(value.seconds for value in written)[:-1])


def _write_chunk(directory: Path, encode: EncodeFunction[Any], indices: range) -> list[_WrittenValue]:
    return _write_values(directory, encode(indices))


def _write_values(directory: Path, values: Iterable[tuple[bytes, Any]]) -> list[_WrittenValue]:
    written, start_time = [], time.thread_time()
    writer_id = threading.get_native_id()  # one file for each worker, however many chunks it writes
    previous, offsets = None, (writer_id, 0, 0)
    with (directory / f"{writer_id}.bin").open("ab", buffering=_WRITE_BUFFER_SIZE) as file:
        end = file.tell()
        for encoded, record in values:
            seconds = time.thread_time() - start_time
            if encoded != previous:  # consecutive samples of a stay often have the same study
                start, end = end, end + file.write(encoded)
                previous, offsets = encoded, (writer_id, start, end)
            written.append(_WrittenValue(offsets, record, seconds))
            start_time += seconds
    return written
