"""Temporary storage on disk for Arrow tables that do not fit in memory together."""

import os
import tempfile
import weakref
from typing import IO, NamedTuple

import pyarrow as pa

from vitimm_core.storage.cache import get_cache_directory

_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class SpoolEntry(NamedTuple):
    offset: int
    byte_count: int


class TableSpool:
    """An unnamed file, which the operating system removes when this object is released or the process is killed.

    It is in the cache directory, because the system's temporary directory is often in memory.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write_table(self, table: pa.Table) -> SpoolEntry:
        """Append `table`, and return the argument for `read_table`."""
        if self._file is None:
            get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=get_cache_directory(), buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(table)
        data = memoryview(sink.getvalue())
        entry = SpoolEntry(self._file.seek(0, os.SEEK_END), len(data))
        while len(data):  # an unbuffered write may be partial
            data = data[self._file.write(data) :]
        return entry

    def read_table(self, entry: SpoolEntry) -> pa.Table:
        assert self._file is not None
        self._file.seek(entry.offset)
        return pa.ipc.open_stream(self._file.read(entry.byte_count), options=_READ_OPTIONS).read_all()
