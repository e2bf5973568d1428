"""Determines which file of a directory has which table: by name, by an option, or by a guess with a question."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote

from vitimm_core.data.reading import Question
from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources.readers.delimited import is_delimited_text
from vitimm_core.sources.readers.files import TABLE_SUFFIXES, TableInput, list_parts
from vitimm_core.sources.readers.headers import has_words, index_headers
from vitimm_core.sources.readers.numbers import is_numeric_column
from vitimm_core.sources.readers.raw_table import match_texts
from vitimm_core.sources.readers.workbook import list_sheet_paths, split_sheet_title
from vitimm_core.sources.request import Request
from vitimm_core.sources.tables.options import DirectoryOptions
from vitimm_core.sources.tables.studies import list_path_headers
from vitimm_core.sources.tables.unread_columns import is_time_column
from vitimm_core.sources.tables.user_table import UserTable
from vitimm_core.storage.files import is_file, path_exists

TABLE_NAMES = ("stays", "events", "studies")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".json", ".csv.zip")
_ALL_SUFFIXES = TABLE_SUFFIXES + _UNSUPPORTED_SUFFIXES
_STAY_FILE_WORDS = r"stay|patient|\benc|admission|cohort|visit|case"
_DRUG_WORDS = r"^drug|medication|medikament|médicament|\bmed name"
_DOSE_WORDS = r"\bdos(e|age|is|ierung)\b"
_ROUTES_AND_AMOUNT_UNITS = r"(?i:iv|po|sc|sq|im|subq|intravenous|(?:[mµμu]|mc)?g|ml|meq|iu|units?|unit\(s\))"
# Guessing reads every table, so it is skipped for a database dump.
_MAX_GUESSED_FILE_COUNT = 12
_MAX_GUESSED_BYTES = 2**30


@dataclass(frozen=True)
class TableFiles:
    """The file, or the DataFrame, of each table."""

    stays: TableInput | None = None
    studies: TableInput | None = None
    events: Sequence[TableInput] = ()
    dose_paths: Sequence[Path] = ()
    """The event tables whose every row is a dose."""
    listed_paths: Sequence[Path] = ()
    """The files that `--events` or `--doses` names."""
    unassigned_paths: Sequence[Path] = ()
    """The files whose table type is left to `guess_table_files`."""

    def list_paths(self) -> list[Path]:
        inputs = (self.stays, *self.events, self.studies, *self.unassigned_paths)
        return [path for path in inputs if isinstance(path, Path)]


def has_stays_file(directory: Path) -> bool:
    """Return whether `directory` has a table named `stays`, in a supported format or not."""
    return bool(_find_files_by_stem(directory, "stays", _ALL_SUFFIXES))


def list_guessable_files(directory: Path) -> list[Path]:
    """Return the tables whose types can be guessed; none if they are too many or too large."""
    paths = _list_files_by_suffix(directory, TABLE_SUFFIXES)
    paths = [path for path in paths if path.suffix.lower() != ".txt" or (is_file(path) and is_delimited_text(path))]
    is_large = sum(path.stat().st_size for path in paths if is_file(path)) > _MAX_GUESSED_BYTES
    if is_large or len(paths) > _MAX_GUESSED_FILE_COUNT:
        return []
    return [table_path for path in paths for table_path in list_sheet_paths(path)]


def table_exists(path: Path) -> bool:
    """Return whether `path` exists or, for `FILE.xlsx:SHEET`, whether its file does."""
    return path_exists(split_sheet_title(path)[0])


def locate_table(path: Path, *directories: Path) -> Path | None:
    """Return the absolute path of the table `path` under the first of `directories` that has it, or None."""
    paths = filter(table_exists, (directory / path.expanduser() for directory in directories))
    return next((Path(os.path.normpath(path)) for path in paths), None)


def get_relative_name(path: Path, directory: Path) -> str | None:
    """Return the absolute `path` relative to the resolved `directory`, or None if it is outside."""
    paths = (path, path.parent.resolve() / path.name)
    return next((path.relative_to(directory).as_posix() for path in paths if path.is_relative_to(directory)), None)


def find_table_files(request: Request) -> TableFiles:
    """Return the files that follow from the options and the directory's file names, without reading a file."""
    directory, options = request.path, request.options or DirectoryOptions()

    def resolve_file(name: str) -> Path:
        if not table_exists(path := directory / Path(name).expanduser()):
            raise UserError(f"{directory} has no file {name}. Give its path relative to that directory.")
        return path

    default_paths = {name: _find_table(directory, name) for name in TABLE_NAMES}
    dose_paths = [*map(resolve_file, options.doses)]
    listed_paths = list(dict.fromkeys([*map(resolve_file, options.events), *dose_paths]))
    stays = resolve_file(options.stays) if options.stays else default_paths["stays"]
    events = [default_paths["events"]] if default_paths["events"] else []
    if any(path.parent in events for path in listed_paths):
        events = list_parts(events[0])
    events = list(dict.fromkeys([*events, *listed_paths]))
    files = TableFiles(stays, default_paths["studies"], events, dose_paths, listed_paths)
    if stays is None or not (events or default_paths["studies"]):
        prefix = "events" if default_paths["stays"] else ""
        paths = _exclude_paths(list_guessable_files(directory), [*files.list_paths(), *request.supplementary_paths])
        return replace(files, unassigned_paths=[path for path in paths if path.name.casefold().startswith(prefix)])
    return files


def list_unread_files(request: Request) -> list[Path]:
    """Return the tables in the directory that are not read, such as `events (1).csv`."""
    files = find_table_files(request)
    read_paths = replace(files, unassigned_paths=[]).list_paths()
    paths = [] if files.stays is None else _list_files_by_suffix(request.path)
    read_paths += request.supplementary_paths
    workbooks = {file for file, title in map(split_sheet_title, read_paths) if title}
    paths = [table for path in paths for table in (list_sheet_paths(path) if path in workbooks else [path])]
    return _exclude_paths([path for path in paths if path not in workbooks], read_paths)


def _exclude_paths(paths: list[Path], excluded_paths: list[Path]) -> list[Path]:
    """Return `paths` without `excluded_paths`, and without the sheets of an excluded workbook."""
    excluded = {path.resolve() for path in excluded_paths}
    return [path for path in paths if excluded.isdisjoint((path.resolve(), split_sheet_title(path)[0].resolve()))]


def get_table_stem(path: Path) -> str:
    """Return the name of the table at `path` in flags: its sheet's title, or its file name without suffixes."""
    return split_sheet_title(path)[1] or path.name.partition(".")[0]


def guess_table_files(
    directory: Path, files: TableFiles, tables: dict[Path, UserTable]
) -> tuple[TableFiles, list[Question]]:
    """Return `files` with a likely table type for each unassigned path, and the confirming question.

    `tables` has the content of each unassigned path.
    """
    header_keys = [index_headers(table.frame) for table in tables.values()]

    def rank_stays_table(path: Path) -> tuple[int, int, bool, int]:
        # The stays have a unique column that most other tables have too.
        table = tables[path]
        unique_keys = index_headers(filter(table.is_unique, table.frame.columns))
        counts = [sum(key in keys for keys in header_keys) for key in unique_keys]
        is_named = has_words(get_table_stem(path), _STAY_FILE_WORDS)
        return max(counts, default=0), table.row_count, is_named, len(table.frame.columns)

    flags = []
    if files.stays is None:
        if not tables:
            cause = "it has no table named stays (.csv, .tsv, .parquet or .xlsx). Add one, or --stays FILE."
            raise BadFile(directory, cause)
        files = replace(files, stays=(path := max(tables, key=rank_stays_table)))
        flags.append(f"--stays {quote(path.name)}")
    for path, table in tables.items():
        if path is files.stays or has_words(stem := get_table_stem(path), "label|outcome|split|fold"):
            continue
        if list_path_headers(table):
            if files.studies is None:
                files = replace(files, studies=path)
                flags.append(f"--studies {quote(path.name)}")
        elif not has_words(stem, "stud") and (
            table.find_header("time") or any(is_time_column(table, header) for header in table.frame)
        ):
            files = replace(files, events=[*files.events, path], listed_paths=[*files.listed_paths, path])
            if is_doses := may_be_dose_table(table):
                files = replace(files, dose_paths=[*files.dose_paths, path])
            flags.append(f"--{'doses' if is_doses else 'events'} {quote(path.name)}")
    cause = (
        f"{directory} has tables that are not named stays or events. Specify each file's type; --doses "
        "marks events that are all medications. For a published dataset, pass its top-level directory instead."
    )
    return files, [Question(message=cause, answers=[" ".join(flags)])] if flags else []


def may_be_dose_table(table: UserTable) -> bool:
    """Return whether the table has drug names, no `kind`, and no rate: a rate is a measurement, not an amount.

    One column of doses beside a column of routes or of amount units also indicates drug names.
    """
    text_headers = [header for header in table.frame if table.is_text(header) and table.has_values(header)]
    dose_count = sum(has_words(header, _DOSE_WORDS) and is_numeric_column(table, header) for header in table.frame)
    has_drugs = any(has_words(header, _DRUG_WORDS) and table.is_text(header) for header in table.frame) or (
        dose_count == 1
        and any(match_texts(table.sample_cells(name), _ROUTES_AND_AMOUNT_UNITS).mean() > 0.5 for name in text_headers)
    )
    has_rates = any(has_words(header, r"rate\b") for header in table.frame)
    return has_drugs and not table.find_header("kind") and not has_rates


def _list_files_by_suffix(directory: Path, suffixes: tuple[str, ...] = _ALL_SUFFIXES) -> list[Path]:
    """Return the sorted entries of `directory` with one of `suffixes`, except hidden files and lock files."""
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "~"))]
    return [path for path in paths if path.name.casefold().endswith(suffixes)]


def _find_files_by_stem(directory: Path, name: str, suffixes: tuple[str, ...]) -> list[Path]:
    paths = []
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        stem, dot, suffix = path.name.casefold().partition(".")
        if stem.strip() == name and dot + suffix in suffixes and (is_file(path) or list_parts(path)):
            paths.append(path)
    return paths


def _find_table(directory: Path, name: str) -> Path | None:
    paths = _find_files_by_stem(directory, name, TABLE_SUFFIXES)
    paths = paths or _find_files_by_stem(directory, name, _UNSUPPORTED_SUFFIXES)[:1]
    if name == "events" and not paths:
        paths = _find_files_by_stem(directory, name, ("",))
    if len(paths) > 1:
        raise UserError(f"{directory} has both {paths[0].name} and {paths[1].name}. Remove one from it.")
    return paths[0] if paths else None
