"""Which files make up a study, and their content hash, which is equal under any name for the same bytes or pixels."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from vitimm_core.storage.files import hash_bytes, hash_file

_LOSSLESS_IMAGE_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
_SAMPLE_BYTES = 16_384
_SAMPLE_COUNT = 8
_MAX_SAMPLED_FILE_COUNT = 4
_MIN_COMPRESSED_BYTES = 100
_MIN_COMPRESSION_RATIO = 0.005
_THREAD_COUNT = 8


def list_content_files(path: Path, header_suffixes: Sequence[str]) -> list[Path]:
    """Return the files that hold the content of the study at `path`. See `Tables.header_suffixes`.

    A study is one file, a directory, or a header and the files that it names. A header is not content,
    because it contains the study's name.
    """
    headers = (path if path.suffix == suffix else path.with_name(path.name + suffix) for suffix in header_suffixes)
    if header := next(filter(Path.is_file, headers), None):
        lines = [line.split() for line in header.read_text("latin-1").splitlines()]
        names = [words[0] for words in lines if words and not words[0].startswith("#")][1:]
        files = [header.parent / Path(name).name for name in dict.fromkeys(names)]
    else:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in files if file.is_file()]


def hash_studies(paths: Sequence[Path], header_suffixes: Sequence[str]) -> np.ndarray:
    """Return a uint64 for each of the distinct `paths`, or 0 where the study is unreadable or blank.

    A lossless image is hashed by its pixels. Of any other study only a sample of the bytes is read, unless
    another study has the same sample. `header_suffixes` is that of `Tables`.
    """
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        hashes = np.array(list(pool.map(_hash_pixels, paths)), np.uint64)
        other_indices = np.flatnonzero(hashes == 0)
        hashes[other_indices] = list(pool.map(lambda index: _hash_sample(paths[index], header_suffixes), other_indices))
    indices_by_hash = defaultdict(list)
    for index in other_indices:
        indices_by_hash[hashes[index]].append(index)
    for sample_hash, indices in indices_by_hash.items():
        if sample_hash and len(indices) > 1:
            full_hashes = [_hash_content(list_content_files(paths[index], header_suffixes)) for index in indices]
            if len(set(full_hashes)) > 1:
                hashes[indices] = np.array(full_hashes, np.uint64)
    return hashes


def _hash_pixels(path: Path) -> int:
    """Return 0 unless `path` is a lossless image of one frame that is not blank."""
    if path.suffix.lower() not in _LOSSLESS_IMAGE_SUFFIXES:
        return 0
    try:
        with Image.open(path) as image:
            if getattr(image, "is_animated", False):
                return 0
            is_high_depth = image.mode.startswith(("I", "F"))
            pixels = image.convert("F" if is_high_depth else "L").tobytes()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # the plugin reports it
        return 0
    return 0 if _is_blank(pixels) else hash_bytes(pixels)


def _hash_sample(path: Path, header_suffixes: Sequence[str]) -> int:
    """Return a hash of evenly spaced parts of the study's files, or 0 if they are unreadable or blank."""
    try:
        files = list_content_files(path, header_suffixes)
        files = files[:: max(len(files) // _MAX_SAMPLED_FILE_COUNT, 1)]
        sample = b"".join(map(_read_sample, files))
    except OSError:  # the plugin that loads the study reports it
        return 0
    return 0 if _is_blank(sample) else hash_bytes(sample)


def _read_sample(file: Path) -> bytes:
    size = file.stat().st_size
    if size <= _SAMPLE_BYTES * _SAMPLE_COUNT:
        return file.read_bytes()
    parts = [size.to_bytes(8)]
    with file.open("rb") as stream:
        for index in range(_SAMPLE_COUNT):
            stream.seek(index * (size - _SAMPLE_BYTES) // (_SAMPLE_COUNT - 1))
            parts.append(stream.read(_SAMPLE_BYTES))
    return b"".join(parts)


def _is_blank(sample: bytes) -> bool:
    """Return whether `sample` has too little entropy to identify a patient, as a flat line or a black image has."""
    limit = _MIN_COMPRESSED_BYTES + _MIN_COMPRESSION_RATIO * len(sample)
    # Most studies exceed the limit with a small part of their bytes, which saves compressing them all.
    return all(len(zlib.compress(part, 1)) < limit for part in (sample[len(sample) // 2 :][:2048], sample))


def _hash_content(files: list[Path]) -> int:
    return hash_bytes(b"".join(bytes.fromhex(hash_file(file)) for file in files))
