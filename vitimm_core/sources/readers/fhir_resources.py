"""Streams FHIR resources from NDJSON files and Bundles, and reads their common data types."""

import codecs
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib
from pydantic_core import from_json

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.errors import BadFile
from vitimm_core.limits import check_limit

type Resource = dict[str, Any]

FHIR_SUFFIXES = tuple(suffix + compression for suffix in (".ndjson", ".jsonl", ".json") for compression in ("", ".gz"))
BLOCK_CHARACTER_COUNT = 2**22
"""How much NDJSON is read at a time."""
_OTHER_LINE_PATTERN = re.compile(r"\n[^{]")
_TYPE_PATTERN = re.compile("[A-Z][a-z][A-Za-z]+")
_READ_ERRORS: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error)
_SYSTEM_PATTERNS = {
    "loinc": r"loinc\.org|2\.16\.840\.1\.113883\.6\.1$",
    "rxnorm": r"rxnorm|2\.16\.840\.1\.113883\.6\.88$",
    "snomed": r"snomed\.info|2\.16\.840\.1\.113883\.6\.96$",
    "mimic": r"mimic.*(items|medication-icu)$",
}


@dataclass(frozen=True)
class LineBlock:
    """Consecutive lines of an NDJSON file."""

    path: Path
    text: str
    first_line_number: int
    line_count: int

    def has_only_objects(self) -> bool:
        """Return whether each line starts like a JSON object."""
        return self.text.startswith("{") and not _OTHER_LINE_PATTERN.search(self.text)

    def find_lines(self, pattern: str | None) -> Sequence[int]:
        """Return the indices of the lines that have a match of `pattern`, or of all lines if that is None."""
        if pattern is None:
            return range(self.line_count)
        import polars as pl

        text = pl.Series([self.text])
        if not text.str.contains(pattern)[0]:
            return []
        return text.str.split("\n")[0].str.contains(pattern).arg_true().to_list()

    def iter_documents(self, indices: Sequence[int]) -> Iterator[Any]:
        """Yield the document of each line at `indices`, or None if it is blank. Invalid JSON raises `BadFile`."""
        lines = self.text.split("\n") if indices else []
        for index in indices:
            try:
                yield from_json(lines[index].lstrip("\ufeff")) if lines[index].strip() else None
            except ValueError as error:
                cause = f"line {self.first_line_number + index:,} is not valid JSON ({error}). Is the file truncated?"
                raise BadFile(self.path, cause) from error


def list_fhir_files(directory: Path) -> list[Path]:
    """Return the sorted JSON files in `directory`. Of a file and its gzipped copy, only the copy is listed."""
    paths = {path for path in directory.glob("[!.]*") if path.name.lower().endswith(FHIR_SUFFIXES) and path.is_file()}
    return sorted(path for path in paths if path.with_name(f"{path.name}.gz") not in paths)


def has_fhir_resource(path: Path) -> bool:
    """Return whether the start of the JSON file `path` has the key `resourceType`."""
    try:
        with _open_text(path) as file:
            return '"resourceType"' in file.read(2**16)
    except (UnicodeError, *_READ_ERRORS):
        return path.name.lower().endswith((".ndjson", ".ndjson.gz"))  # reading it will name the fault


def iter_fhir_resources(
    paths: Iterable[Path], types: Collection[str] | None = None, *, element: str | None = None
) -> Iterator[tuple[Resource, str]]:
    """Yield each resource in `paths` whose type is one of `types` (by default any), with its Bundle's `fullUrl` or "".

    A resource of any other type is also yielded if it has the top-level `element`.
    A file holds one JSON document, or one on each line. A document is a resource, a Bundle or an array of them.
    Only one document, or a few megabytes of lines, is in memory at a time. Invalid JSON raises `BadFile`.
    """
    # Searching a line for the type's name is much faster than parsing it.
    pattern = f'"(?:{"|".join(filter(None, [*types, element]))})"' if types else None
    for path in paths:
        for part in iter_fhir_parts(path):
            for document in part.iter_documents(part.find_lines(pattern)) if isinstance(part, LineBlock) else [part]:
                for resource, url in iter_document_resources(document, path):
                    if types is None or resource["resourceType"] in types or element in resource:
                        yield resource, url


def iter_fhir_parts(path: Path) -> Iterator[Any]:
    """Yield the parsed JSON documents of `path`. If each is on one line, those after the first are in `LineBlock`s."""
    try:
        with _open_text(path) as file:
            number, line = next(
                ((number, line) for number, line in enumerate(file, 1) if not line.isspace()), (0, "[]")
            )
            try:
                yield from_json(line)
            except ValueError:
                yield from _iter_multiline_documents(line, file, path, number)
                return
            yield from prefetch_chunks(_iter_line_blocks(file, path, number + 1), 1)
    except UnicodeError as error:
        raise BadFile(path, "it is not UTF-8 text, which FHIR requires. Export it again.") from error
    except _READ_ERRORS as error:
        raise BadFile(path, f"it is truncated or damaged ({error}). Copy it again.") from error


def iter_document_resources(document: Any, path: Path) -> Iterator[tuple[Resource, str]]:
    """Yield each resource of one `document` of the file `path`, with its Bundle's `fullUrl` or ""."""
    for resource, url in _iter_entries(document, ""):
        if not _TYPE_PATTERN.fullmatch(resource["resourceType"]):
            cause = f"resourceType {resource['resourceType'][:50]!r} is not spelled like 'Observation'."
            raise BadFile(path, f"{cause} Export it again.")
        yield resource, url


@lru_cache(maxsize=2**14)
def parse_fhir_time(text: str | None, default_zone: tzinfo = UTC) -> tuple[datetime | None, bool]:
    """Return a `dateTime` as a naive time in UTC, and whether it is only a date.

    A date is its midnight in `default_zone`, which also applies to a time without an offset. A year or a month alone
    gives None. Raise `ValueError` for any other text.
    """
    if not text or (len(text) < 8 and re.fullmatch(r"\d{4}(-\d\d)?", text)):
        return None, False
    time = datetime.fromisoformat(text := text.strip())
    if time.tzinfo is not UTC:
        time = time.replace(tzinfo=time.tzinfo or default_zone).astimezone(UTC)
    return datetime.combine(time, time.time()), len(text) <= 10  # faster than `replace`


def get_concept_name(concept: Resource | None) -> str | None:
    """Return a CodeableConcept's text, or else its first display or code."""
    if not concept:
        return None
    if name := concept.get("text"):
        return str(name).strip()
    for key in ("display", "code"):
        for coding in concept.get("coding") or ():
            if name := coding.get(key):
                return str(name).strip()
    return None


def format_concept_codes(concept: Resource | None) -> str | None:
    """Return a CodeableConcept's codings as an event's `code`: `SYSTEM/CODE`, joined by `|`."""
    codings = (concept or {}).get("coding") or ()
    codes = [f"{_abbreviate_system(item.get('system'))}/{item['code']}" for item in codings if item.get("code")]
    return "|".join(codes) or None


@lru_cache(maxsize=1024)
def _abbreviate_system(system: str | None) -> str:
    """Return the short name of a well-known code system, or else the last segment of its URI after `fhir-`."""
    uri = (system or "").lower().rstrip("/")
    names = (name for name, pattern in _SYSTEM_PATTERNS.items() if re.search(pattern, uri))
    return next(names, "fhir-" + re.split("[/:]", uri)[-1])


def _open_text(path: Path) -> IO[str]:
    file: Any = igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    try:
        is_utf16 = file.peek(2)[:2] in (codecs.BOM_LE, codecs.BOM_BE)
    except BaseException:
        file.close()
        raise
    return io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig")


def _iter_line_blocks(file: IO[str], path: Path, line_number: int) -> Iterator[LineBlock]:
    while text := file.read(BLOCK_CHARACTER_COUNT):
        text += "" if text.endswith("\n") else file.readline()
        block = LineBlock(path, text, line_number, text.count("\n") + (not text.endswith("\n")))
        line_number += block.line_count
        yield block


def _iter_multiline_documents(first_line: str, file: IO[str], path: Path, line_number: int) -> Iterator[Any]:
    parts, character_count = [first_line], 0
    while part := file.read(2**24):
        check_limit("unpacked bytes", character_count := character_count + len(part), path)
        parts.append(part)
    text, decoder, index = "".join(parts), json.JSONDecoder(strict=False), 0
    while match := re.compile(r"\S").search(text, index):
        try:
            document, index = decoder.raw_decode(text, match.start())
        except (json.JSONDecodeError, RecursionError) as error:
            number = line_number + getattr(error, "lineno", 1) - 1
            raise BadFile(
                path, f"line {number:,} is not valid JSON ({getattr(error, 'msg', error)}). Is the file truncated?"
            ) from error
        yield document


def _iter_entries(document: Any, url: str) -> Iterator[tuple[Resource, str]]:
    if isinstance(document, list):
        for item in document:
            yield from _iter_entries(item, "")
    elif isinstance(document, dict) and isinstance(document.get("resourceType"), str):
        if document["resourceType"] != "Bundle":
            yield document, url
            return
        for entry in document.get("entry") or ():
            if isinstance(entry, dict):
                yield from _iter_entries(entry.get("resource"), entry.get("fullUrl") or "")
