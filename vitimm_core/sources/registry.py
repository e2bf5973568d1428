"""Finds and loads sources, from the entry points of `vitimm.sources` or from a Python file."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ValidationError

from vitimm_core.data.tables import Tables
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.module_loading import find_entry_points, import_source_file
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.studies import WFDB_HEADER_SUFFIX
from vitimm_core.sources.tables.table_files import list_guessable_files
from vitimm_core.storage.cache import get_cache_directory
from vitimm_core.storage.files import hash_file_metadata, hash_values, is_directory, is_file
from vitimm_core.storage.source_hash import hash_stage_source

ENTRY_POINT_GROUP = "vitimm.sources"
USER_TABLES_SOURCE = "tables"
"""The source that reads DataFrames, `--stays FILE`, and a directory of tables that no source recognises."""


@dataclass(frozen=True)
class Source:
    """A loaded source. `request.py` describes the public interface of its `module`.

    Preparation also uses these optional attributes, which are internal: `inherit_answers(request, run_ingest_options)`,
    `record_answers(dataset, request)`, `list_unread_files(request)`, and `VALIDATES_COLUMNS = True` if the source
    checks `--column` against its own files.
    """

    name: str
    module: Any
    """A module, or an object with the same attributes."""

    @property
    def takes_labels(self) -> bool:
        return getattr(self.module, "TAKES_LABELS", False)

    @property
    def is_built_in(self) -> bool:
        return getattr(inspect.getmodule(self.module), "__name__", "").startswith("vitimm_core.")

    def read(self, request: Request) -> Tables:
        """Call the module's `read`, and check its result."""
        tables = self.module.read(request)
        if not isinstance(tables, Tables) or "stay_id" not in tables.stays:
            raise UserError(f"The source '{self.name}' must return Tables whose stays have a stay_id.")
        # `--studies` can add WFDB records to the data of any source.
        tables.header_suffixes = tables.header_suffixes or [WFDB_HEADER_SUFFIX]
        return tables

    def hash_data_files(self, request: Request) -> str:
        """Return a hash of the metadata of the raw files that `request` depends on."""
        if hasattr(self.module, "files"):
            files, paths = self.module.files(request), [request.labels]
        else:
            files, paths = (), [request.path, request.labels, *dict(request.options).values()]
        nested_files = (file for path in paths if isinstance(path, Path) for file in _iter_files(path))
        return hash_file_metadata([*files, *nested_files])

    def hash_code(self) -> str:
        """Return a hash of the code that reads and writes this source's data."""
        module: Any = inspect.getmodule(self.module)
        files = []
        if not self.is_built_in:
            # A third party's imports are not traced, and may include any of the built-in readers.
            path = Path(module.__file__)
            files = [*_iter_files(path.parent if module.__package__ else path), *_iter_files(Path(__file__).parent)]
        return hash_values(hash_stage_source(module.__name__, "vitimm_core.data.writer"), hash_file_metadata(files))


def list_installed_sources() -> dict[str, EntryPoint]:
    """Return the entry points of the installed sources by name, without importing them."""
    return {entry.name: entry for entry in find_entry_points(ENTRY_POINT_GROUP)}


def load_source(name: str) -> Source:
    """Import and return the installed source `name`, or the source in the file `name` if it ends in `.py`."""
    is_py_file = name.endswith(".py")
    if is_py_file and not is_file(Path(name)):
        raise UserError(f"The source file {name} does not exist. Check --source.")
    if not is_py_file and name not in list_installed_sources():
        raise make_unknown_name_error("source", name, list_installed_sources(), "--source also takes a FILE.py.")
    if len(targets := {entry.value for entry in find_entry_points(ENTRY_POINT_GROUP) if entry.name == name}) > 1:
        raise UserError(f"{' and '.join(sorted(targets))} are both registered as the source '{name}'. Uninstall one.")
    try:
        module = import_source_file(Path(name).resolve()) if is_py_file else list_installed_sources()[name].load()
    except Exception as error:
        raise UserError(f"The source '{name}' failed to import: {error!r}. Repair or reinstall it.") from error
    if not isinstance(module, ModuleType) or not callable(getattr(module, "read", None)):
        raise UserError(f"The source '{name}' must be a module with a function read(request).")
    return Source(Path(name).stem if is_py_file else name, module)


def recognise_source(directory: Path, likely_name: str | None = None, has_run_stays: bool = False) -> Source:
    """Return the only source that recognises `directory`. If the source `likely_name` does, import no other.

    `has_run_stays` is whether `directory` has the file that `--stays` named when the run was trained.
    """
    names = list_installed_sources()
    if likely_name in names and (matches := _match_sources([str(likely_name)], directory)[0]):
        return matches[0]
    matches, errors = _match_sources(names, directory)
    if len(matches) > 1:
        matching_names = ", ".join(source.name for source in matches)
        raise UserError(f"{directory} matches several sources: {matching_names}. Choose one with --source NAME.")
    if matches:
        return matches[0]
    if has_run_stays or (not errors and len(list_guessable_files(directory)) > 1):
        return load_source(USER_TABLES_SOURCE)
    entries = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    message = (
        f"No source ({', '.join(names)}) recognises {directory}, "
        f"which contains: {', '.join(entries[:8]) or 'nothing'}{' …' if len(entries) > 8 else ''}.\n"
        "Your own data needs a table named stays (.csv, .tsv, .parquet or .xlsx), with events or studies beside it, "
        "or --stays FILE. For a published dataset, pass its top-level directory."
    )
    raise UserError("\n".join([message, *errors]))


def _match_sources(names: Iterable[str], directory: Path) -> tuple[list[Source], list[str]]:
    """Return those of the sources `names` that recognise `directory`, and an error message for each that failed."""
    matches, errors = [], []
    for name in names:
        try:
            source = load_source(name)
            if source.module.recognise(directory):
                matches.append(source)
        except PermissionError:
            raise
        except UserError as error:
            errors.append(str(error))
        except Exception as error:
            errors.append(f"The source '{name}' failed in recognise: {error!r}.")
    return matches, errors


def normalize_option_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with flags as field names: `--date-order` becomes `date_order`."""
    return {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}


def validate_options(model: type[BaseModel], values: Mapping[str, Any], owner: str) -> Any:
    """Return `values` as an instance of `model`, with absolute paths. `owner` names the options' owner in errors."""
    for name in values:
        if name not in model.model_fields:
            advice = f"These are the options of {owner}; --help lists the command's."
            raise make_unknown_name_error("option", _format_flag(name), map(_format_flag, model.model_fields), advice)
    try:
        options = model.model_validate(dict(values))
    except ValidationError as error:
        details = error.errors()[0]
        subject = f"{_format_flag(str(details['loc'][0]))} of {owner}" if details["loc"] else f"The options of {owner}"
        raise UserError(f"{subject}: {details['msg']}.") from error
    paths = {name: value.expanduser().absolute() for name, value in options if isinstance(value, Path)}
    return options.model_copy(update=paths)


def _iter_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is not a directory, else the files under it, except hidden files and caches."""
    visited_directories = {get_cache_directory().resolve()}
    pending_paths = [path]
    while pending_paths:
        path = pending_paths.pop()
        if not is_directory(path):
            yield path
        elif path.resolve() not in visited_directories:
            visited_directories.add(path.resolve())
            pending_paths += (child for child in path.iterdir() if not child.name.startswith((".", "__pycache__")))


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
