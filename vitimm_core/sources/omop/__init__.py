"""The source for the OMOP Common Data Model, versions 5.3 and 5.4. See docs/omop.md."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from vitimm_core.data.tables import Tables
from vitimm_core.errors import UserError
from vitimm_core.sources.omop.options import Options as Options
from vitimm_core.sources.readers.stay_options import inherit_answers as inherit_answers
from vitimm_core.sources.readers.stay_options import record_answers as record_answers
from vitimm_core.sources.readers.table_search import (
    find_table_directory,
    find_table_files,
    list_all_files,
    list_table_directories,
)
from vitimm_core.sources.request import Request

_REQUIRED_TABLES = ("person", "visit_occurrence")
_EVENT_TABLES = ("measurement", "drug_exposure", "procedure_occurrence", "condition_occurrence")
_OPTIONAL_TABLES = ("visit_detail", "care_site", "death", *_EVENT_TABLES)


def recognise(path: Path) -> bool:
    """Return whether `path` is, or contains, a directory with the tables `person` and `visit_occurrence`."""
    return bool(list_table_directories(path, _REQUIRED_TABLES))


def files(request: Request) -> list[Path]:
    """Return the files of the tables that are read."""
    from vitimm_core.sources.omop.concept_table import list_concept_files

    directory = find_table_directory(request.path, _REQUIRED_TABLES)
    concept_files = list_concept_files(directory, (request.options or Options()).concept_table)
    return [*list_all_files(directory, (*_REQUIRED_TABLES, *_OPTIONAL_TABLES)), *concept_files]


def read(request: Request) -> Tables:
    """Return the ICU stays or admissions with their labels, and a stream of their events."""
    from vitimm_core.sources.omop.concept_table import ConceptTable
    from vitimm_core.sources.omop.database import Database
    from vitimm_core.sources.omop.events import EventReader
    from vitimm_core.sources.omop.stays import read_stays
    from vitimm_core.sources.readers.typed_columns import convert_to_arrow

    directory = find_table_directory(request.path, _REQUIRED_TABLES)
    if not find_table_files(directory, "measurement"):
        raise UserError(f"{directory} has no table measurement. Export it into that directory, as CSV or Parquet.")
    database = Database(directory, request.options or Options(), Counter[str]())
    stays = read_stays(database)

    def iter_events() -> Iterator[pa.Table]:
        with tempfile.TemporaryDirectory() as spool_directory:
            concepts = ConceptTable(database, Path(spool_directory))
            reader = EventReader(database, concepts, stays, Path(spool_directory))
            yield from (convert_to_arrow(events) for events in reader.iter_events())

    return Tables(
        stays=stays.build_stay_table(is_utc=database.options.timezone is not None),
        events=iter_events(),
        labels=stays.build_label_table(),
        tasks={"mortality": ["mortality"]},
        dropped=database.dropped,
        has_result_times=False,
    )
