"""Opening of a text file that may be gzipped, and detection of its encoding."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isal import igzip, isal_zlib

from vitimm_core.errors import BadFile

_GZIP_ERRORS: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error)
# UTF-32's little-endian mark starts with UTF-16's.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF8: "utf-8",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}


class EncodingError(BadFile):
    """A file cannot be decoded with the requested encoding. `args[0]` is its path."""


def iter_file_blocks(path: Path, byte_count: int, encoding: str = "utf-8") -> Iterator[bytes]:
    """Yield the file's content in blocks of about `byte_count`, decompressed if its suffix is `.gz`.

    Any other `encoding` than UTF-8 is converted to it.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(byte_count):
                yield block if encoding == "utf-8" else decoder.decode(block).encode()
            decoder.decode(b"", final=True)
    except _GZIP_ERRORS as error:
        raise BadFile(path, f"it is truncated or damaged ({error}). Copy it again.") from error


def estimate_gzip_ratio(path: Path) -> float:
    """Return the compression ratio of the file's first 64 KiB, or 0 if they are not gzip."""
    with path.open("rb") as file:
        head = file.read(2**16)
    try:
        return len(isal_zlib.decompressobj(wbits=31).decompress(head)) / max(1, len(head))
    except _GZIP_ERRORS:
        return 0


def guess_encoding(path: Path) -> str:
    """Return the likely encoding of a file that is not UTF-8."""
    return _find_marked_encoding(next(iter_file_blocks(path, 4), b"")) or "cp1252"


def resolve_encoding(path: Path, requested_encoding: str) -> str:
    """Return the encoding of the file's byte order mark, else UTF-8 if the file is that, else `requested_encoding`.

    One `--encoding` covers all files, of which only some may have been saved by a spreadsheet.
    """
    head = next(iter_file_blocks(path, 4096), b"")
    if marked_encoding := _find_marked_encoding(head):
        return marked_encoding
    # The ASCII characters of UTF-16 and UTF-32, and all of ISO 2022, are valid UTF-8 too.
    is_wide = requested_encoding.startswith(("utf-16", "utf-32")) and b"\0" in head
    if is_wide or requested_encoding.startswith(("utf-8", "utf-7", "iso2022")):
        return requested_encoding
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in iter_file_blocks(path, 2**22):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeError:
        return requested_encoding
    return "utf-8"


def _find_marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _ENCODINGS_BY_MARK.items() if head.startswith(mark)), None)
