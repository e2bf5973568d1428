"""Locates the files of a PhysioNet project in a plain directory, an extracted archive or a mirror."""

from collections.abc import Callable
from pathlib import Path

from vitimm_core.errors import UserError
from vitimm_core.storage.files import is_file

SYNTHETIC_MARKER = "SYNTHETIC.txt"

_VERSION_GLOB = "[0-9]*.[0-9]*"
_PROJECT_GLOBS = (
    _VERSION_GLOB,
    f"mimic*-{_VERSION_GLOB}",
    f"mimic*/{_VERSION_GLOB}",
    f"files/mimic*/{_VERSION_GLOB}",
    f"physionet.org/files/mimic*/{_VERSION_GLOB}",
)


def list_projects(path: Path, find_file: Callable[[Path], Path | None]) -> dict[Path, Path]:
    """Return the file that `find_file` finds in `path` or, failing that, in each versioned subdirectory.

    `find_file` returns a file that identifies the project, or None. The result is keyed by the project's directory.
    """
    if file := find_file(path):
        return {path: file}
    directories = sorted(directory for pattern in _PROJECT_GLOBS for directory in path.glob(pattern))
    return {directory: file for directory in directories if (file := find_file(directory))}


def find_project(path: Path, find_file: Callable[[Path], Path | None], missing_message: str) -> tuple[Path, Path]:
    """Return the only directory and file of `list_projects`. If there is none, `missing_message` ends the error."""
    projects = list_projects(path, find_file)
    if not projects:
        raise UserError(f"{path} {missing_message}")
    if len(projects) > 1:
        raise UserError(f"{path} contains several releases. Pass one of: {', '.join(map(str, projects))}.")
    return projects.popitem()


def find_csv_file(directory: Path, pattern: str) -> Path | None:
    """Return the first `.csv.gz` or `.csv` file in `directory` whose stem matches the glob `pattern`."""
    # Prefer the compressed file: an extracted copy beside it may be incomplete.
    candidates = (file for suffix in (".csv.gz", ".csv") for file in sorted(directory.glob(pattern + suffix)))
    return next(filter(is_file, candidates), None)


def find_table(root: Path, name: str) -> Path | None:
    """Return the file of a MIMIC-IV table such as `hosp/patients`, or None. Release 1.0 has some tables in `core`."""
    module, stem = name.split("/")
    return next(filter(None, (find_csv_file(root / directory, stem) for directory in (module, "core", "."))), None)


def require_table(root: Path, name: str) -> Path:
    """Like `find_table`, but raise `UserError` if the table is missing."""
    if path := find_table(root, name):
        return path
    raise UserError(f"{root} has no {name}.csv.gz. Download it from MIMIC-IV (2.2 or 3.1) into that directory.")


def find_identifying_table(directory: Path) -> Path | None:
    """Return either of two tables, so that a partial download is recognised and its missing table is reported."""
    return find_table(directory, "icu/icustays") or find_csv_file(directory / "hosp", "admissions")
