"""The cache. An entry is a directory that is built once, under a key that hashes all of its inputs.

After each build, the least recently used entries are evicted until the cache is within its limit.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import Timeout
from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter

from vitimm_core.errors import BadFile, UserError
from vitimm_core.storage.cache_leases import freeze_leases, lease_entry
from vitimm_core.storage.files import hold_lock, read_json, write_directory_atomically, write_json

_CONTENTS_FILE_NAME = ".contents.json"  # its modification time is the entry's last use
_DEFAULT_LIMIT = "50GB"
_PERMANENT_NAMESPACE = "synthetic"  # raw data: datasets that were prepared from it refer to its studies by path
_NAMESPACES = ("synthetic", "datasets", "loaded", "fitted", "rendered", "text", "images", "teacher", "variables")
_SCAN_INTERVAL_SECONDS = 60  # other processes also add entries


@dataclass
class _SizeEstimate:
    """A cache's size at this process's last scan, plus the entries that it has built since."""

    byte_count: int
    scan_time: float


_size_estimates: dict[Path, _SizeEstimate] = {}


def get_cache_directory() -> Path:
    """Return `VITIMM_CACHE`, or the platform's per-user cache directory."""
    return Path(os.environ.get("VITIMM_CACHE") or user_cache_path("vitimm"))


def get_cache_limit() -> int | None:
    """Return `VITIMM_CACHE_LIMIT` in bytes, or None if it is `none`."""
    setting = os.environ.get("VITIMM_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if setting.casefold() == "none":
        return None
    if match := re.fullmatch(r"0|\d+(?:\.\d+)? *[kmgt](i?b)?", setting, re.IGNORECASE):  # a bare 20 may mean 20 GB
        return int(TypeAdapter(ByteSize).validate_python(setting if match[1] else f"{setting}B"))
    raise UserError(f"VITIMM_CACHE_LIMIT cannot be '{setting}'. Give a size with its unit, such as 20GB, or none.")


def get_or_build_entry(namespace: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the directory of the entry `key` in `namespace`, one of `_NAMESPACES`.

    If the entry is missing or incomplete, `build(directory)` writes it. Concurrent callers wait for one build.
    `key` must contain a result of `hash_values`, and no dot.
    """
    namespace_directory = get_cache_directory() / namespace
    entry_directory = namespace_directory / key
    limit = get_cache_limit()
    namespace_directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _use_entry(entry_directory):
        namespace_directory.mkdir(mode=0o700, exist_ok=True)
        with hold_lock(_get_lock_path(entry_directory)):
            if not _is_complete(entry_directory):
                _remove_entry(entry_directory)
                with write_directory_atomically(entry_directory) as temporary_directory:
                    build(temporary_directory)
                    write_json(temporary_directory / _CONTENTS_FILE_NAME, _measure_file_sizes(temporary_directory))
        if limit is not None:
            _enforce_limit(limit, entry_directory)
    return entry_directory


def list_entries(namespace: str, key_prefix: str) -> Iterator[Path]:
    """Yield the directories of the complete entries whose key starts with `key_prefix`, newest first."""
    modification_times = {}
    for path in (get_cache_directory() / namespace).glob(f"{key_prefix}*"):
        with suppress(FileNotFoundError):  # removed by a concurrent `clear_cache`
            modification_times[path] = path.stat().st_mtime_ns
    return filter(_use_entry, sorted(modification_times, key=modification_times.__getitem__, reverse=True))


def measure_cache_sizes() -> dict[Path, int]:
    """Return the size in bytes of each namespace's directory."""
    return {
        directory: sum(sum(_measure_file_sizes(path).values()) for path in _list_owned_paths(directory))
        for directory in (get_cache_directory() / namespace for namespace in _NAMESPACES)
    }


def clear_cache() -> int:
    """Remove every entry that no process is building, and return the number of entries that remain."""
    locked_count = 0
    for directory in (get_cache_directory() / namespace for namespace in _NAMESPACES):
        for key in {path.name.lstrip(".").partition(".")[0] for path in _list_owned_paths(directory)}:
            try:
                with hold_lock(_get_lock_path(directory / key), blocking=False):
                    _remove_entry(directory / key)
                    shutil.rmtree(directory / f".{key}.part", ignore_errors=True)
                    (directory / f".{key}.lock").unlink(missing_ok=True)  # left by a killed writer
            except Timeout:
                locked_count += 1
    return locked_count


def _use_entry(entry_directory: Path) -> bool:
    """Lease the entry, record its use, and return whether it is complete."""
    with suppress(OSError):  # the entry is missing, or the cache is read-only
        lease_entry(entry_directory)
        os.utime(entry_directory / _CONTENTS_FILE_NAME)
    return _is_complete(entry_directory)


def _enforce_limit(limit: int, new_entry_directory: Path) -> None:
    """Evict entries if the cache may exceed `limit`. A scan reads every entry, so most builds must avoid it."""
    cache_directory = new_entry_directory.parents[1]
    if estimate := _size_estimates.get(cache_directory):
        with suppress(OSError, BadFile):  # removed by a concurrent `clear_cache`
            estimate.byte_count += _read_entry_size(new_entry_directory)
    if not estimate or estimate.byte_count > limit or time.monotonic() > estimate.scan_time + _SCAN_INTERVAL_SECONDS:
        _size_estimates[cache_directory] = _SizeEstimate(_evict_entries(limit), time.monotonic())


def _evict_entries(limit: int) -> int:
    """Remove the least recently used entries that no process has leased, until at most `limit` bytes remain.

    Return the number of bytes that remain.
    """
    cache_directory, sizes, use_times = get_cache_directory(), {}, {}
    for path in (path for namespace in _NAMESPACES for path in _list_owned_paths(cache_directory / namespace)):
        with suppress(OSError, BadFile):  # not an entry, or removed by another process
            if not path.name.startswith("."):
                use_times[path], sizes[path] = (path / _CONTENTS_FILE_NAME).stat().st_mtime_ns, _read_entry_size(path)
    excess = sum(sizes.values()) - limit
    for path in sorted(use_times, key=use_times.__getitem__):
        if excess <= 0:
            break
        if path.parent.name != _PERMANENT_NAMESPACE and _evict_entry(path):
            excess -= sizes[path]
    return limit + excess


def _evict_entry(entry_directory: Path) -> bool:
    """Remove the entry and return True, unless it is leased or locked, or holds a file that its build did not write."""
    with suppress(OSError, BadFile), freeze_leases(entry_directory.parents[1]) as leased_directories:
        if entry_directory in leased_directories:
            return False
        with hold_lock(_get_lock_path(entry_directory), blocking=False):  # `Timeout` is an `OSError`
            if _measure_file_sizes(entry_directory).keys() <= read_json(entry_directory / _CONTENTS_FILE_NAME).keys():
                _remove_entry(entry_directory)
                return True
    return False


@cache  # an entry never changes
def _read_entry_size(entry_directory: Path) -> int:
    return sum(read_json(entry_directory / _CONTENTS_FILE_NAME).values())


def _list_owned_paths(namespace_directory: Path) -> list[Path]:
    """Return the paths whose names contain a hash, because `VITIMM_CACHE` may also hold the user's files."""
    return [path for path in namespace_directory.glob("*") if re.search(r"(^|[.-])[0-9a-f]{24}($|[.-])", path.name)]


def _get_lock_path(entry_directory: Path) -> Path:
    return entry_directory.with_name(f".{entry_directory.name}.turn")


def _measure_file_sizes(directory: Path) -> dict[str, int]:
    """Return each file's size in bytes, by its path relative to `directory`."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for path in (f"{parent}{os.sep}{name}" for name in names if name != _CONTENTS_FILE_NAME):
            with suppress(FileNotFoundError):
                sizes[path[len(str(directory)) + 1 :]] = os.stat(path).st_size  # noqa: PTH116 (for speed)
    return sizes


def _is_complete(entry_directory: Path) -> bool:
    """Check every file's size, because clusters purge old files from scratch disks one by one."""
    try:
        expected_sizes = read_json(entry_directory / _CONTENTS_FILE_NAME)
    except BadFile:
        return False
    return expected_sizes.items() <= _measure_file_sizes(entry_directory).items()


def _remove_entry(entry_directory: Path) -> None:
    """Rename the entry before deleting it, so that no other process sees it partly deleted."""
    renamed_directory = entry_directory.with_name(f".{entry_directory.name}.removed")
    shutil.rmtree(renamed_directory, ignore_errors=True)
    if entry_directory.exists():
        shutil.rmtree(entry_directory.rename(renamed_directory))
