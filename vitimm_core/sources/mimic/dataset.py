"""Reads MIMIC-IV's tables and its collections of studies as `Tables`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

from vitimm_core.data.concurrency import prefetch_chunks
from vitimm_core.data.tables import Tables
from vitimm_core.sources.mimic import cohort, diagnoses, laboratory, layout
from vitimm_core.sources.mimic.events import EventReader
from vitimm_core.sources.mimic.options import Options
from vitimm_core.sources.mimic.phenotypes import PHENOTYPES, PHENOTYPES_PATH
from vitimm_core.sources.mimic.studies import StudyCollection, find_collections
from vitimm_core.sources.request import Request

_REQUIRED_TABLES = ("icu/icustays", "icu/chartevents", "icu/d_items", "hosp/patients", "hosp/admissions")
_OPTIONAL_TABLES = (
    *("icu/inputevents", "icu/outputevents", "icu/procedureevents", "hosp/microbiologyevents"),
    *("hosp/labevents", "hosp/d_labitems", "hosp/diagnoses_icd", "hosp/d_icd_diagnoses"),
)


def iter_files(request: Request) -> Iterator[Path]:
    """Yield the tables, and only those radiographs and ECG records that fall in some stay's timeline."""
    root, collections = _locate_data(request)
    yield from (root / layout.SYNTHETIC_MARKER, PHENOTYPES_PATH)
    yield from filter(None, (layout.find_table(root, name) for name in (*_REQUIRED_TABLES, *_OPTIONAL_TABLES)))
    for collection in collections:
        yield from collection.list_files(cohort.read_icu_stays(root))


def read_tables(request: Request) -> Tables:
    """Read the stays, labels and studies. The events are streamed."""
    root, collections = _locate_data(request)
    paths = {name: layout.require_table(root, name) for name in _REQUIRED_TABLES}
    missing_names = [name for name in _OPTIONAL_TABLES if not layout.find_table(root, name)]
    is_synthetic = (root / layout.SYNTHETIC_MARKER).exists()
    dropped = Counter(f"table {name}, which was not found" for name in missing_names if not is_synthetic)
    admissions = cohort.read_admissions(root)
    stays = cohort.join_patients_and_admissions(cohort.read_icu_stays(root), admissions, root, dropped)
    stay_table = cohort.build_stay_table(stays)
    codes = diagnoses.read_codes(root, stays, dropped)
    labels = stays.select("stay_id", cohort.compute_mortality_labels(stays, dropped))
    studies = [collection.read_studies(stays, dropped) for collection in collections]

    added_codes: list[str] = []

    def iter_events() -> Iterator[pa.Table]:
        reader = EventReader(root, stays, dropped)
        yield from diagnoses.iter_diagnosis_events(codes, stays, admissions)
        if input_path := layout.find_table(root, "icu/inputevents"):
            yield from reader.read_inputevents(input_path)
        yield from prefetch_chunks(reader.read_chartevents(paths["icu/chartevents"]), 16)
        stay_table["first_measurement_hours"] = reader.get_first_measurement_hours()
        for events in _iter_added_events(root, reader, stays):
            added_codes[:] = sorted({*added_codes, *events["code"].unique().to_pylist()})
            yield events

    return Tables(
        stays=stay_table,
        events=iter_events(),
        studies=pl.concat(studies, how="diagonal").to_pandas() if studies else None,
        labels=labels.hstack(diagnoses.compute_phenotype_labels(codes, stays)).to_pandas(),
        tasks={"mortality": ["mortality"], "phenotyping": list(PHENOTYPES)},
        label_event_kinds={"phenotyping": "diagnosis"},
        roots={collection.kind: collection.root for collection in collections},
        rules=cohort.EXCLUSION_RULES,
        required_views={"cxr": ["AP"]},
        dropped=dropped,
        synthetic=is_synthetic,
        lookback_only_roots=[collection.kind for collection in collections],
        added_codes=added_codes,
    )


def _iter_added_events(root: Path, reader: EventReader, stays: pl.DataFrame) -> Iterator[pa.Table]:
    """Yield the events of the tables that format 1 did not read."""
    if path := layout.find_table(root, "icu/outputevents"):
        yield from reader.read_outputevents(path)
    if path := layout.find_table(root, "icu/procedureevents"):
        yield from reader.read_procedureevents(path)
    if path := layout.find_table(root, "hosp/labevents"):
        yield from laboratory.read_lab_events(path, layout.find_table(root, "hosp/d_labitems"), stays, reader.dropped)
    if path := layout.find_table(root, "hosp/microbiologyevents"):
        yield laboratory.read_cultures(path, stays, reader.dropped)


def _locate_data(request: Request) -> tuple[Path, list[StudyCollection]]:
    """Return the MIMIC-IV directory, and the collections of studies that belong to it."""
    options = request.options or Options()
    message = "has no icu/icustays.csv.gz. Set --data to the directory of MIMIC-IV."
    root, _ = layout.find_project(request.path, layout.find_identifying_table, message)
    return root, find_collections(root, options.cxr, options.cxr_reports, options.ecg)
