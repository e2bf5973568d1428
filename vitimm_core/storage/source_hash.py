"""Hashes of the source code that a cached stage runs, so that an edit elsewhere keeps its cache entries valid."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vitimm_core.storage.files import hash_file, hash_values

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The formatter starts each statement on its own line, and wraps a long import in parentheses.
_IMPORT_STATEMENT = re.compile(
    r"^ *(from vitimm_core\S* import \([^)]*\)|(?:from|import) .*vitimm_core.*)", re.MULTILINE
)
_TYPE_CHECKING_BLOCK = re.compile(r"^if TYPE_CHECKING:\n(?: .*\n|\n)*", re.MULTILINE)


@cache
def hash_stage_source(*module_names: str) -> str:
    """Return a hash of the named core modules and of every core module that they import, directly or not.

    Imports are read from the source, so one inside a function counts, and one under `if TYPE_CHECKING` does not.
    A parent package counts only if it is imported by name. Names outside `vitimm_core` are ignored.
    """
    hashes: dict[str, str] = {}
    pending_names, paths = list(module_names), _list_module_files(_PACKAGE_DIRECTORY)
    while pending_names:
        name = pending_names.pop()
        if name not in hashes and (path := paths.get(name)):
            hashes[name], imported_names = _scan_module(path)
            pending_names += imported_names
    return hash_values(hashes)


@cache
def _list_module_files(package_directory: Path) -> dict[str, Path]:
    """Return the file of each module of the core, by name."""
    paths = list(package_directory.rglob("*.py"))
    names = (".".join(("vitimm_core", *path.relative_to(package_directory).with_suffix("").parts)) for path in paths)
    return {name.removesuffix(".__init__"): path for name, path in zip(names, paths, strict=True)}


@cache
def _scan_module(path: Path) -> tuple[str, list[str]]:
    return hash_file(path), list(_iter_imported_names(path.read_text(encoding="utf-8")))


def _iter_imported_names(source: str) -> Iterator[str]:
    """Yield each absolute import of the core. `from a import b` yields `a` and `a.b`, which may be a module.

    Only the import statements are parsed, because parsing every module took half a second of each command.
    """
    for statement in _IMPORT_STATEMENT.findall(_TYPE_CHECKING_BLOCK.sub("", source)):
        with suppress(SyntaxError):  # a line of a docstring
            for node in ast.parse(statement).body:
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield from (f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names))
