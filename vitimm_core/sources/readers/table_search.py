"""Finds a published dataset's tables by name, in any case and any supported file format."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.files import TABLE_SUFFIXES, list_parts

_MAX_SEARCH_DEPTH = 4  # wget mirrors a project to physionet.org/files/NAME/VERSION
_MAX_SEARCH_DIRECTORY_COUNT = 64
# Such as `cdm.PERSON`, `2b_concept` or `measurement_0001`.
_PREFIX_PATTERN, _PART_PATTERN = r"(?:\w+\.|cdm_|omop_|\d\w?_)?", r"(?:[-_.](?:part[-_]?)?\d+)?"


def find_table_files(directory: Path, name: str) -> list[Path]:
    """Return the files or directories of parts in `directory` that hold the table `name`, or an empty list.

    Case, a schema prefix and a part number are ignored. Of several formats, only one is returned: a compressed file
    is preferred to an extracted copy, which may be incomplete.
    """
    pattern = re.compile(f"{_PREFIX_PATTERN}{re.escape(name)}{_PART_PATTERN}(?P<suffix>.*)", re.IGNORECASE)
    paths_by_suffix: dict[str, list[Path]] = {}
    key, file_names = name.lower(), os.listdir(directory)  # noqa: PTH208 (many times faster, for 100,000 records)
    for file_name in sorted(file_name for file_name in file_names if key in file_name.lower()):
        if match := pattern.fullmatch(file_name):
            path, suffix = directory / file_name, match["suffix"].lower()
            if suffix in TABLE_SUFFIXES or (not suffix and path.is_dir() and list_parts(path)):
                paths_by_suffix.setdefault(suffix, []).append(path)
    suffixes = sorted(paths_by_suffix, key=lambda suffix: (suffix != ".parquet", not suffix.endswith(".gz"), suffix))
    return paths_by_suffix[suffixes[0]] if suffixes else []


def list_all_files(directory: Path, names: Iterable[str]) -> list[Path]:
    """Return every file of the tables `names`, with directories of parts expanded, as a source's `files` needs."""
    paths = [path for name in names for path in find_table_files(directory, name)]
    return [file for path in paths for file in (list_parts(path) if path.is_dir() else [path])]


def list_table_directories(path: Path, names: Iterable[str]) -> list[Path]:
    """Return the shallowest of `path` and its subdirectories that hold all of the tables `names`."""
    required_names = list(names)
    for directories in iter_directory_levels(path):
        if matches := [item for item in directories if all(find_table_files(item, name) for name in required_names)]:
            return matches
    return []


def find_table_directory(path: Path, names: Iterable[str]) -> Path:
    """Return the only directory of `list_table_directories`. Raise `UserError` if there is none, or several."""
    required_names = list(names)
    directories = list_table_directories(path, required_names)
    if not directories:
        raise UserError(f"{path} lacks the tables {' and '.join(required_names)}. Set --data to their directory.")
    if len(directories) > 1:
        raise UserError(f"{path} contains several datasets. Set --data to one of: {', '.join(map(str, directories))}.")
    return directories[0]


def iter_directory_levels(path: Path) -> Iterator[list[Path]]:
    """Yield `[path]`, then its readable subdirectories level by level. The search is bounded, so that it is fast.

    A directory with a table `stays` is the user's own tables, whatever its subdirectories hold.
    """
    directories = [path]
    for _ in range(1 if find_table_files(path, "stays") else _MAX_SEARCH_DEPTH + 1):
        yield directories
        children = (child for directory in directories for child in _list_subdirectories(directory))
        children = (child for child in children if os.access(child, os.R_OK | os.X_OK))
        directories = sorted(islice(children, _MAX_SEARCH_DIRECTORY_COUNT + 1))
        if not 0 < len(directories) <= _MAX_SEARCH_DIRECTORY_COUNT:
            return


def _list_subdirectories(directory: Path) -> list[Path]:
    _, names, _ = next(os.walk(directory), ("", [], []))
    return [directory / name for name in names if not name.startswith((".", "_"))]
