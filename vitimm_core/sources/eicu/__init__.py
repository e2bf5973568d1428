"""The source for the eICU Collaborative Research Database and its demo. See docs/eicu.md."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from vitimm_core.data.tables import Tables
from vitimm_core.errors import UserError
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.table_search import (
    find_table_directory,
    find_table_files,
    list_all_files,
    list_table_directories,
)
from vitimm_core.sources.request import Request

Options = ReaderOptions

_STAY_TABLES = ("patient", "hospital", "apachePatientResult")


def recognise(path: Path) -> bool:
    """Return whether `path` is, or contains, a directory with eICU's table `patient`."""
    if not (directories := list_table_directories(path, ["patient"])):
        return False
    from vitimm_core.sources.eicu.stays import is_patient_table

    return any(is_patient_table(find_table_files(directory, "patient")[0]) for directory in directories)


def files(request: Request) -> list[Path]:
    """Return the files of the tables that are read."""
    return list_all_files(find_table_directory(request.path, ["patient"]), (*_STAY_TABLES, *_load_event_readers()))


def read(request: Request) -> Tables:
    """Return the unit stays with their labels, and a stream of their events."""
    from vitimm_core.sources.eicu import measurements, stays
    from vitimm_core.sources.eicu.database import Database
    from vitimm_core.sources.readers.typed_columns import convert_to_arrow

    directory, dropped = find_table_directory(request.path, ["patient"]), Counter[str]()
    if not any(find_table_files(directory, name) for name in measurements.READERS):
        raise UserError(f"{directory} has none of the tables {', '.join(measurements.READERS)}. Download them into it.")
    database = Database(directory, request.options or Options(), dropped)
    patients = stays.read_patients(database)

    def iter_events() -> Iterator[pa.Table]:
        for name, read_events in _load_event_readers().items():
            yield from (convert_to_arrow(events) for events in read_events(database, name))

    return Tables(
        stays=stays.build_stay_table(patients),
        events=iter_events(),
        labels=stays.build_label_table(patients, database),
        tasks={"mortality": ["mortality"], "icu_mortality": ["icu_mortality"]},
        dropped=dropped,
        has_result_times=True,
    )


def _load_event_readers() -> dict[str, Callable[..., Iterator[Any]]]:
    """Return the function that reads each table of events, by the table's name."""
    from vitimm_core.sources.eicu import drugs, measurements, therapies

    return {**measurements.READERS, **drugs.READERS, **therapies.READERS}
