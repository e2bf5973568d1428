"""Finds the admissions and ICU stays among a FHIR export's encounters and their locations."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import polars as pl

from vitimm_core.sources.fhir.resource_index import Encounter, Period, ResourceIndex
from vitimm_core.sources.readers.hospital_stays import PATIENT_SCHEMA, HospitalStays, merge_intervals
from vitimm_core.sources.readers.icu_matching import check_icu_intervals, match_icu, match_terms
from vitimm_core.sources.readers.row_filters import filter_rows
from vitimm_core.sources.readers.stay_options import StayOptions

# SNOMED's Intensive care unit and Admission to intensive care unit, and HL7's role codes that do not end in ICU.
_ICU_CODES = ("309904001", "305351004", "PEDICU", "PEDNICU")
_INPATIENT_CLASSES = ("IMP", "ACUTE", "NONAC", "inpatient", "admission")
# Some exports give an admission the class of its route: emergency, observation or short stay.
_ADMISSION_ROUTE_CLASSES = ("EMER", "OBSENC", "SS", "emergency", "observation")
_MIN_ADMISSION_HOURS = 24
_MAX_LOCATION_DEPTH = 5  # bed, room, ward, wing, building
_TIME = pl.Datetime("us")
_INTERVAL_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("stay_id", "subject_id", "encounter_id", "encounter_identifier", "organization"), pl.String),
    **{"start": _TIME, "end": _TIME, "is_end_date_only": pl.Boolean},
}
_ROW_SCHEMA = _INTERVAL_SCHEMA | dict.fromkeys(("parent_id", "class", "description", "disposition"), pl.String)


def build_stays(index: ResourceIndex, options: StayOptions, dropped: Counter[str]) -> HospitalStays:
    """Return the ICU stays that `--icu` selects, or else the admissions.

    An ICU stay is an encounter that is described as one or, in an admission without such an encounter, a period in
    a location that is.
    """
    rows = (_build_row(index, key, item, item.period, item.description) for key, item in index.encounters.items())
    encounters, locations = pl.DataFrame(rows, _ROW_SCHEMA), pl.DataFrame(_iter_location_rows(index), _ROW_SCHEMA)
    is_icu = match_icu(pl.col("description"), options.icu, _ICU_CODES)
    icu_encounters, icu_locations = encounters.filter(is_icu), locations.filter(is_icu)
    icu_locations = icu_locations.filter(~_is_among(icu_encounters, "encounter_id", "parent_id"))
    icu_locations = icu_locations.filter(~_is_among(icu_locations, "parent_id"))
    is_timed = pl.col("start").is_not_null()
    icu_locations = filter_rows(icu_locations, {"ICU locations of encounters that have no period": is_timed}, dropped)
    number = pl.int_range(1, pl.len() + 1).over("encounter_id")
    stay_id = pl.when(number == 1).then("encounter_id").otherwise(pl.format("{}-{}", "encounter_id", number))
    icu_intervals = pl.concat(
        [icu_encounters, merge_intervals(icu_locations).with_columns(stay_id=stay_id)], how="diagonal"
    )
    is_admission = _match_admission(options.admission) & ~pl.col("parent_id").is_in(list(index.encounters)).fill_null(
        False
    )
    conditions = {
        "encounters that are not hospital admissions": is_admission
        | _is_among(icu_intervals, "encounter_id", "parent_id")
    }
    admissions = filter_rows(encounters, conditions, dropped).select(*_INTERVAL_SCHEMA, "disposition")
    descriptions = pl.concat([locations["description"], encounters["description"]])
    selected_intervals = check_icu_intervals(icu_intervals.select(*_INTERVAL_SCHEMA), options.icu, descriptions)
    patients = pl.DataFrame(_iter_patient_rows(index), PATIENT_SCHEMA | {"patient_identifier": pl.String})
    return HospitalStays.build(admissions, dropped, selected_intervals, patients)


def _is_among(rows: pl.DataFrame, *columns: str) -> pl.Expr:
    """Return whether `encounter_id` is in one of the `columns` of `rows`."""
    return pl.col("encounter_id").is_in([value for column in columns for value in rows[column].drop_nulls()])


def _match_admission(admission_option: str) -> pl.Expr:
    if admission_option != "auto":
        return match_terms(pl.col("description"), admission_option.split(","))
    is_long = (pl.col("end") - pl.col("start")).dt.total_hours() >= _MIN_ADMISSION_HOURS
    is_admission_route = match_terms(pl.col("class"), _ADMISSION_ROUTE_CLASSES) | pl.col("disposition").is_not_null()
    return match_terms(pl.col("class"), _INPATIENT_CLASSES) | (is_admission_route & is_long)


def _build_row(
    index: ResourceIndex, encounter_id: str, encounter: Encounter, period: Period, description: str
) -> dict[str, Any]:
    patient_id = index.resolve_reference(encounter.subject)
    end, is_end_date_only = index.parse_time(period[1], patient_id)
    return {
        "stay_id": encounter_id,
        "subject_id": patient_id,
        "encounter_id": encounter_id,
        "encounter_identifier": encounter.identifier,
        "organization": encounter.organization,
        "start": index.parse_time(period[0], patient_id)[0],
        "end": end,
        "is_end_date_only": is_end_date_only,
        "parent_id": index.resolve_reference(encounter.parent),
        "class": encounter.encounter_class,
        "description": description,
        "disposition": encounter.disposition,
    }


def _iter_location_rows(index: ResourceIndex) -> Iterator[dict[str, Any]]:
    """A location's description includes those of the locations that it is part of, so that a bed names its unit."""
    for encounter_id, encounter in index.encounters.items():
        for reference, display, (start, end) in encounter.locations:
            descriptions = [display]
            for _ in range(_MAX_LOCATION_DEPTH):
                description, reference = index.locations.get(index.resolve_reference(reference) or "", ("", None))
                descriptions.append(description)
            # Among several locations, one without a period could be the last, which would reveal a later transfer.
            period = (
                start or (encounter.period[0] if len(encounter.locations) == 1 else None),
                end or encounter.period[1],
            )
            yield _build_row(index, encounter_id, encounter, period, " / ".join(filter(None, descriptions)))


def _iter_patient_rows(index: ResourceIndex) -> Iterator[dict[str, Any]]:
    for patient_id, patient in index.patients.items():
        death_time, is_date_only = index.parse_time(patient["death_time"], patient_id)
        yield patient | {"subject_id": patient_id, "death_time": death_time, "is_death_date_only": is_date_only}
