"""Atomic writes, file locks, hashes, and path tests that report a denied permission."""

import errno
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from vitimm_core.errors import BadFile, UserError

_INVALID_PATH_ERRNOS = (errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG)


def hash_values(*values: object) -> str:
    """Return 24 hexadecimal digits that are stable across processes. A value that is not JSON is hashed as `str`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def hash_bytes(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_metadata(paths: Iterable[Path | str]) -> str:
    """Return a hash that changes when any of `paths` is written, replaced, added or removed."""
    records = []
    for path in sorted(map(str, paths)):
        try:
            status = os.stat(path)  # noqa: PTH116 (faster, and there can be a million)
            records.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError:
            records.append((path, 0, 0, 0))
    return hash_values(records)


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raise `PermissionError`, for which Python 3.14 returns False."""
    return bool(_read_mode(path))


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but raise `PermissionError`, for which Python 3.14 returns False."""
    return stat.S_ISREG(_read_mode(path))


def is_directory(path: Path) -> bool:
    """Like `Path.is_dir`, but raise `PermissionError`, for which Python 3.14 returns False."""
    return stat.S_ISDIR(_read_mode(path))


def _read_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if `path` does not exist. An I/O error or a denied permission propagates."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return 0
    except OSError as error:
        if error.errno in _INVALID_PATH_ERRNOS:
            return 0
        raise


def find_files(directory: Path, suffix: str) -> list[Path]:
    """Like `sorted(directory.rglob("*" + suffix))`, but raise for an unreadable subdirectory, which `rglob` skips."""

    def raise_error(error: OSError) -> None:
        raise error

    tree = os.walk(directory, onerror=raise_error) if is_directory(directory) else ()
    return sorted(Path(parent, name) for parent, _, names in tree for name in names if name.endswith(suffix))


@contextmanager
def hold_lock(lock_path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an inter-process lock, and leave no lock file. Unless `blocking`, raise `filelock.Timeout` if it is held."""
    with FileLock(lock_path, mode=0o600, blocking=blocking):
        try:
            yield
        finally:
            # Unlinking after the release would race with the next holder. Windows refuses to unlink
            # an open file; there, filelock removes it on release.
            with suppress(PermissionError):
                lock_path.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Return the parsed file, or raise `BadFile` if it is missing or invalid."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, FileNotFoundError) as error:
        raise BadFile(path, f"it is missing or damaged ({error}). Restore it, or create it again.") from error


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.part")
    try:
        yield temporary_path
        _sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory of mode 0700, which becomes `path` if the block raises no exception."""
    check_directory_is_empty(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.part")
    with hold_lock(path.with_name(f".{path.name}.lock")):
        check_directory_is_empty(path)
        shutil.rmtree(temporary_path, ignore_errors=True)  # left by a killed writer
        temporary_path.mkdir(mode=0o700)
        try:
            yield temporary_path
            for file in filter(Path.is_file, temporary_path.rglob("*")):
                _sync_file(file)
            temporary_path.replace(path)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def check_directory_is_empty(path: Path) -> None:
    """Raise a `UserError` unless `path` is absent or an empty directory."""
    if path_exists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --out, or remove it first.")


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
