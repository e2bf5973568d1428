"""Reads many small delimited files with one header in batches, which is many times faster than parsing each file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitimm_core.data.concurrency import map_in_threads
from vitimm_core.errors import BadFile

_BATCH_FILE_COUNT = 500


@dataclass(frozen=True)
class RecordReader[Rows]:
    header: bytes
    """The first line of a file in the published format."""
    parse_text: Callable[[bytes], Rows | None]
    """Returns a row for each line after `header`, or None if a line is not in the published format."""
    convert_record: Callable[[Path], bytes]
    """Returns the data lines of a file in any dialect in the published format, or raises an error that names a cell."""

    def iter_batches(self, paths: Sequence[str]) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield the rows of consecutive `paths`, and each row's index into `paths`."""
        starts = range(0, len(paths), _BATCH_FILE_COUNT)
        batches = (paths[start : start + _BATCH_FILE_COUNT] for start in starts)
        results = map_in_threads(
            self._parse_batch, ({path: self._read_body(path) for path in item} for item in batches)
        )
        for start, (rows, indices) in zip(starts, results, strict=True):
            yield rows, indices + start

    def _read_body(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path takes as long to build as the file to read)
            header, _, body = file.readall().partition(b"\n")
        if header.rstrip() != self.header or (b"\r" in body and body.count(b"\r") != body.count(b"\r\n")):
            return self.convert_record(Path(path))
        return body if body.endswith(b"\n") or not body else body + b"\n"

    def _parse_batch(self, body_by_path: dict[str, bytes]) -> tuple[Rows, np.ndarray]:
        bodies = [self.header + b"\n", *body_by_path.values()]
        if (rows := self.parse_text(text := b"".join(bodies))) is None:
            bodies[1:] = [self._repair_body(path, body) for path, body in body_by_path.items()]
            rows = self.parse_text(text := b"".join(bodies))
        assert rows is not None
        line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        line_counts = np.diff(np.searchsorted(line_ends, np.cumsum(list(map(len, bodies)))))
        return rows, np.repeat(np.arange(len(body_by_path), dtype=np.int32), line_counts)

    def _repair_body(self, path: str, body: bytes) -> bytes:
        if self.parse_text(self.header + b"\n" + body) is None:
            body = self.convert_record(Path(path))
            if self.parse_text(self.header + b"\n" + body) is None:
                raise BadFile(Path(path), "a cell contains a separator or a line break. Download it again.")
        return body
