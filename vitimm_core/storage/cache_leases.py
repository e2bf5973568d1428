"""Which cache entries the running processes use, so that none of them is evicted.

A process's lease is a file that lists its entries. It is valid while its lock is held, which ends with the process.
"""

import atexit
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vitimm_core.storage.files import hold_lock

_LEASE_PREFIX = ".lease-"
_LOCK_SUFFIX = ".lock"
_GUARD_FILE_NAME = ".leases.lock"


class _Lease:
    def __init__(self, cache_directory: Path) -> None:
        self.path, self.entry_names = cache_directory / f"{_LEASE_PREFIX}{uuid.uuid4().hex}", set[str]()
        self._lock = FileLock(self.path.with_suffix(_LOCK_SUFFIX), mode=0o600, thread_local=False)
        self._lock.acquire()
        self.path.touch(0o600)
        atexit.register(self._release, os.getpid())

    def add_entry(self, entry_name: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{entry_name}\n")
        self.entry_names.add(entry_name)

    def _release(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid:  # a forked worker shares its parent's lease
            self._lock.release()
            _remove_lease(self.path)


_leases: dict[Path, _Lease] = {}
"""This process's lease in each cache directory."""


def lease_entry(entry_directory: Path) -> None:
    """Protect the entry, which need not exist yet, from eviction until this process exits."""
    cache_directory, entry_name = entry_directory.parents[1], f"{entry_directory.parent.name}/{entry_directory.name}"
    lease = _leases.get(cache_directory)
    if lease and entry_name in lease.entry_names and lease.path.exists():
        return
    with hold_lock(cache_directory / _GUARD_FILE_NAME):
        if not (lease := _leases.get(cache_directory)) or not lease.path.exists():
            lease = _leases[cache_directory] = _Lease(cache_directory)
        lease.add_entry(entry_name)


@contextmanager
def freeze_leases(cache_directory: Path) -> Iterator[set[Path]]:
    """Yield the directories of the leased entries. No process can lease another until the block ends."""
    with hold_lock(cache_directory / _GUARD_FILE_NAME):
        entry_names = []
        for path in (path for path in cache_directory.glob(f"{_LEASE_PREFIX}*") if not path.suffix):
            try:
                with hold_lock(path.with_suffix(_LOCK_SUFFIX), blocking=False):
                    _remove_lease(path)  # its process was killed
            except (Timeout, PermissionError):
                with suppress(FileNotFoundError):  # its process has just exited
                    entry_names += path.read_text(encoding="utf-8").splitlines()
        yield {cache_directory / name for name in entry_names}


def _remove_lease(lease_path: Path) -> None:
    for path in (lease_path, lease_path.with_suffix(_LOCK_SUFFIX)):
        with suppress(OSError):
            path.unlink()
