"""The source for FHIR R4 resources, as NDJSON or in Bundles. See docs/fhir.md."""

import os
from collections import Counter
from itertools import islice
from pathlib import Path

from pydantic import Field, field_validator

from vitimm_core.data.tables import Tables
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.fhir_resources import FHIR_SUFFIXES, has_fhir_resource, list_fhir_files
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.stay_options import StayOptions
from vitimm_core.sources.readers.stay_options import inherit_answers as inherit_answers
from vitimm_core.sources.readers.stay_options import record_answers as record_answers
from vitimm_core.sources.readers.table_search import iter_directory_levels
from vitimm_core.sources.request import Request
from vitimm_core.storage.files import find_files

_PROBED_FILE_COUNT = 5


class Options(StayOptions):
    SOURCE_NAME = "fhir"

    timezone: str | None = Field(default=None, description="The time zone of dates, and of times without an offset.")

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str | None) -> str | None:
        return ReaderOptions(timezone=timezone).timezone


def recognise(path: Path) -> bool:
    """Return whether `path`, or a directory near its top, has JSON files of FHIR resources."""
    for directories in iter_directory_levels(path):
        for directory in directories:
            names = os.listdir(directory)  # noqa: PTH208 (many times faster)
            paths = filter(Path.is_file, (directory / name for name in names if name.lower().endswith(FHIR_SUFFIXES)))
            if any(map(has_fhir_resource, islice(paths, _PROBED_FILE_COUNT))):
                return True
    return False


def files(request: Request) -> list[Path]:
    """Return the JSON files under `request.path`, at any depth."""
    directories = sorted({file.parent for file in find_files(request.path, "")})
    return [file for directory in directories for file in list_fhir_files(directory)]


def read(request: Request) -> Tables:
    """Return the ICU stays or admissions with their labels, and a stream of their events. The files are read twice."""
    from vitimm_core.sources.fhir.events import EventReader
    from vitimm_core.sources.fhir.resource_index import ResourceIndex
    from vitimm_core.sources.fhir.stays import build_stays

    options, paths, dropped = request.options or Options(), files(request), Counter[str]()
    index = ResourceIndex.read(paths, options.timezone, dropped)
    if not index.encounters:
        raise UserError(f"{request.path} has no Encounter resources, which define the stays. Add them to the export.")
    stays = build_stays(index, options, dropped)
    return Tables(
        stays=stays.build_stay_table(is_utc=True),
        events=(events.to_arrow() for events in EventReader(index, stays, dropped).iter_events(paths)),
        labels=stays.build_label_table(),
        tasks={"mortality": ["mortality"]},
        dropped=dropped,
    )
