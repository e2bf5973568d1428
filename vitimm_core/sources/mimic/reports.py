"""Reads the findings and impression of MIMIC-CXR reports from a directory, a zip file or the sectioned CSV."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path, PurePosixPath

import polars as pl

from vitimm_core.errors import BadFile
from vitimm_core.limits import check_limit
from vitimm_core.sources.mimic.layout import find_csv_file
from vitimm_core.sources.readers.published_csv import read_table
from vitimm_core.storage.files import is_directory, is_file

_REPORT_START = re.compile(r"^\s*FINAL REPORT\s*$", re.MULTILINE)
_ADDENDUM = re.compile(r"\bADDENDUM\b|^[ \t]*Addendum\b", re.MULTILINE)
_HEADING = re.compile(r"^[ \t]*([A-Z][A-Z ()/,&-]{2,80}|Findings|Impression):", re.MULTILINE)
_SECTION_BY_HEADING = {
    "FINDINGS": "findings",
    **dict.fromkeys(["IMPRESSION", "CONCLUSION", "FINDINGS AND IMPRESSION", "FINDINGS/IMPRESSION"], "impression"),
    **dict.fromkeys(["EXAMINATION", "INDICATION", "HISTORY", "CLINICAL HISTORY", "TECHNIQUE", "COMPARISON"], "other"),
    **dict.fromkeys(["WET READ", "NOTIFICATION", "RECOMMENDATION(S)", "REASON FOR EXAMINATION"], "other"),
}


def find_reports(directory: Path) -> Path | None:
    """Return the reports in `directory`: their zip file, extracted directory or CSV file, or `directory` itself."""
    archive = min(directory.glob("mimic-cxr-reports*.zip"), default=None)
    extracted = directory / "mimic-cxr-reports" if is_directory(directory / "mimic-cxr-reports/files") else None
    table = find_csv_file(directory, "mimic_cxr_sectioned")
    return archive or extracted or table or (directory if is_directory(directory / "files") else None)


def list_report_files(path: Path, study_paths: Iterable[str]) -> list[Path]:
    """Return the files at `path` that hold the reports of `study_paths`, such as `files/p10/p10000032/s50414267`."""
    return [path / f"{study}.txt" for study in study_paths] if path.is_dir() else [path]


def read_reports(path: Path, study_paths: list[str]) -> dict[str, str]:
    """Return the report text by study path, for those of `study_paths` that have a report at `path`."""
    if path.is_dir():
        files = dict(zip(study_paths, list_report_files(path, study_paths), strict=True))
        return {study: _read_text_report(file) for study, file in files.items() if is_file(file)}
    study_by_name = {PurePosixPath(study).name: study for study in study_paths}
    read_texts = _read_zip_reports if path.suffix.lower() == ".zip" else _read_csv_reports
    return {study_by_name[name]: text for name, text in read_texts(path, set(study_by_name)).items()}


def extract_report_text(report: str) -> str:
    """Return the findings and impression of `report`, or its last paragraph if it has neither.

    An addendum is excluded, because it was written later.
    """
    body = _remove_addendum(_REPORT_START.split(report.replace("\r", ""), maxsplit=1)[-1])
    preamble, *parts = _HEADING.split(body)
    sections = {"unnamed": _split_paragraphs(preamble)[-1]}
    current_section = "other"
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        name = _classify_heading(heading)
        if name == "unnamed" and current_section != "other":  # a subheading, such as LUNGS
            sections[current_section] = f"{sections.get(current_section, '')} {heading}:{text}"
            continue
        current_section = "other" if name == "unnamed" else name
        if name == "other":
            name, text = "unnamed", "\n\n".join(_split_paragraphs(text)[1:])
        if text.strip():
            sections[name] = _split_paragraphs(text)[-1] if name == "unnamed" else text
    return _format_sections(sections.get("findings"), sections.get("impression"), sections["unnamed"])


@lru_cache(maxsize=4096)
def _classify_heading(heading: str) -> str:
    """Return the section that `heading` starts, allowing for misspellings. An unknown heading gives "unnamed"."""
    matches = get_close_matches(heading.strip().upper(), _SECTION_BY_HEADING, n=1, cutoff=0.8)
    return _SECTION_BY_HEADING[matches[0]] if matches else "unnamed"


def _split_paragraphs(text: str) -> list[str]:
    return re.split(r"\n\s*\n", text.strip())


def _remove_addendum(text: str) -> str:
    body, *addenda = _ADDENDUM.split(text, maxsplit=1)
    return body.rstrip().removesuffix("FINAL").rstrip("_ \t\n") if addenda else body


def _format_sections(*sections: str | None) -> str:
    """Return the report text for `sections`: the findings, the impression and the last paragraph, in that order."""
    findings, impression, last_paragraph = (" ".join(_remove_addendum(text or "").split()) for text in sections)
    parts = {"Findings": findings if findings or impression else last_paragraph, "Impression": impression}
    return " ".join(f"{name}: {text}" for name, text in parts.items() if text)


def _read_text_report(file: Path) -> str:
    check_limit("characters", file.stat().st_size, file)
    return extract_report_text(file.read_text("utf-8", "replace"))


def _read_zip_reports(path: Path, names: set[str]) -> dict[str, str]:
    texts = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = member.filename.rpartition("/")[2].removesuffix(".txt")
                if name in names and member.filename.endswith(".txt"):
                    check_limit("characters", member.file_size, path / f"{name}.txt")
                    texts[name] = extract_report_text(archive.read(member).decode("utf-8", "replace"))
    except PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise BadFile(path, f"it is truncated or damaged ({error}). Download it again.") from error
    except RuntimeError as error:  # encrypted, or an unsupported compression method such as Deflate64
        raise BadFile(path, f"it cannot be opened ({error}). Extract it, and pass the directory.") from error
    return texts


def _read_csv_reports(path: Path, names: set[str]) -> dict[str, str]:
    columns = dict.fromkeys(["study", "findings", "impression", "last_paragraph"], pl.String)
    table = read_table(path, columns, pl.col("study").is_in(list(names)))
    return {study: _format_sections(*sections) for study, *sections in table.iter_rows()}
