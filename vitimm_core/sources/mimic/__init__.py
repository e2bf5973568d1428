"""The source for MIMIC-IV, with MIMIC-CXR-JPG, its reports and MIMIC-IV-ECG. See docs/mimic.md."""

from collections.abc import Iterator
from pathlib import Path

from vitimm_core.data.tables import Tables
from vitimm_core.sources.mimic import layout
from vitimm_core.sources.mimic.options import Options as Options
from vitimm_core.sources.request import Request


def recognise(path: Path) -> bool:
    """Return whether `path` is, or contains, a MIMIC-IV directory."""
    return bool(layout.list_projects(path, layout.find_identifying_table))


def files(request: Request) -> Iterator[Path]:
    """Yield the files that `read` depends on."""
    from vitimm_core.sources.mimic.dataset import iter_files

    return iter_files(request)


def read(request: Request) -> Tables:
    """Return the ICU stays with their labels and studies, and a stream of their events."""
    from vitimm_core.sources.mimic.dataset import read_tables

    return read_tables(request)
