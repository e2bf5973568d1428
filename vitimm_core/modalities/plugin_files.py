"""Finds a plugin's files, so that an edit invalidates both its cache entries and its imported modules.

A `target` is the path of a Python file, a module name or `module:object`. Nothing here imports it.
"""

import ast
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import invalidate_caches
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import vitimm_core
from vitimm_core.storage.files import hash_file_metadata

_UNTRACKED_PACKAGES = {"vitimm_core", "__main__", *sys.stdlib_module_names}
_import_hashes: dict[str, str] = {}
"""For each target, the hash of its files' metadata when it was last imported."""


def list_plugin_files(target: str) -> list[Path]:
    """Return the file of a single module, or every file of a package except hidden files and editor backups."""
    if target.endswith(".py"):
        return [Path(target)]
    return _list_package_files(_get_top_package(target), "[!.]*[!~]")


def split_shipped_files(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the `paths` outside, and those inside, the runs and pretraining directories that a package ships."""
    from vitimm_core.storage.pretraining import PRETRAINING_FILE  # `vitimm plugins` must not import pydantic
    from vitimm_core.storage.schemas.run import RUN_MANIFEST_FILE

    directories = {path.parent for path in paths if path.name in (PRETRAINING_FILE, RUN_MANIFEST_FILE)}
    directories -= {path.parent for path in paths if path.suffix == ".py"}
    shipped_paths = [path for path in paths if not directories.isdisjoint(path.parents)]
    return [path for path in paths if path not in shipped_paths], shipped_paths


def list_imported_files(target: str) -> list[Path]:
    """Return the files that `target` imports. For an installed library that is one file, which an upgrade rewrites."""
    return [path for paths in _find_imports(target).values() for path in paths]


def invalidate_stale_modules(target: str) -> None:
    """If a file of `target` was edited since it was imported, remove its modules from `sys.modules`.

    Otherwise Python would run the old code, and its results would be cached under the key of the new code.
    """
    packages = {name: paths for name, paths in _find_imports(target).items() if not _is_library(paths[0])}
    if not target.endswith(".py") and _get_top_package(target) not in _UNTRACKED_PACKAGES:
        packages[_get_top_package(target)] = list_plugin_files(target)
    paths = [path for package_paths in packages.values() for path in package_paths]
    previous_hash, _import_hashes[target] = _import_hashes.get(target), hash_file_metadata(paths)
    is_older_than_process = all(path.stat().st_mtime < vitimm_core._IMPORT_TIMESTAMP for path in paths)
    if previous_hash == _import_hashes[target] or (previous_hash is None and is_older_than_process):
        return
    for path in paths:
        with suppress(OSError):  # the bytecode cache misses an edit within the same second
            Path(cache_from_source(str(path))).unlink()
    for name in [name for name in sys.modules if _get_top_package(name) in packages]:
        del sys.modules[name]
    invalidate_caches()


def _find_imports(target: str) -> dict[str, list[Path]]:
    """Return the files of each transitively imported package. The source is parsed, since a hook may import lazily."""
    imports: dict[str, list[Path]] = {} if target.endswith(".py") else {_get_top_package(target): []}
    pending_paths = [path for path in list_plugin_files(target) if path.suffix == ".py" and path.is_file()]
    while pending_paths:
        for name in _parse_imported_packages(pending_paths.pop().read_bytes()) - _UNTRACKED_PACKAGES - imports.keys():
            locations = [path for path in _locate_package(name) if path]
            if any(map(_is_library, locations)):
                imports[name] = locations[:1]
            else:
                imports[name] = _list_package_files(name, "*.py")
                pending_paths += [path for path in imports[name] if path.suffix == ".py"]
    return {name: paths for name, paths in imports.items() if paths}


@lru_cache(maxsize=1024)
def _parse_imported_packages(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # the import reports the error
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return set(map(_get_top_package, names))


def _locate_package(name: str) -> list[Path | None]:
    """Return the file of the top-level module `name`, or None, followed by its directories if it is a package."""
    if module := sys.modules.get(name):
        origin, directories = getattr(module, "__file__", None), getattr(module, "__path__", None)
    else:
        spec = find_spec(name) if name and name not in sys.modules else None
        origin, directories = (spec.origin, spec.submodule_search_locations) if spec else (None, None)
    return [Path(origin) if origin else None, *map(Path, directories or ())]


def _list_package_files(name: str, pattern: str) -> list[Path]:
    origin, *directories = _locate_package(name)
    paths = (path for directory in directories if directory for path in directory.rglob(pattern))
    candidates = paths if directories else [origin]
    return sorted(path for path in candidates if path and path.is_file() and "__pycache__" not in path.parts)


def _is_library(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _get_top_package(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]
