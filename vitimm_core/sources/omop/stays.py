"""Finds the patients, admissions and ICU stays of an OMOP database."""

import polars as pl

from vitimm_core.sources.omop.database import Database, coalesce_time, list_time_columns
from vitimm_core.sources.readers.hospital_stays import HospitalStays
from vitimm_core.sources.readers.icu_matching import check_icu_intervals, match_icu, match_terms
from vitimm_core.sources.readers.typed_columns import Columns

# Intensive Care, Inpatient Critical Care Facility, and SNOMED's intensive care units.
_ICU_CONCEPT_IDS = ("32037", "581379", "4148981", "40481392", "4305366", "4149943", "763903")
# Inpatient Visit, Emergency Room and Inpatient Visit, Inpatient Hospital, Hospital, Inpatient Cardiac Care Facility.
_INPATIENT_CONCEPT_IDS = ("9201", "262", "8717", "38004515", "581383", *_ICU_CONCEPT_IDS)
# Some databases give an admission the concept of its route: emergency room, observation room, surgery or unmapped.
_ADMISSION_ROUTE_CONCEPT_IDS = ("9203", "8870", "581385", "8883", "0")
_MIN_ADMISSION_HOURS = 24
_DISPOSITIONS = {"4216643": "died", "8536": "home", "581476": "home", "8546": "hospice", "8863": "nursing facility"}
_SEXES = {"8532": "female", "8507": "male"}
_HISPANIC_CONCEPT_ID = "38003563"
_RACES = {"8527": "white", "8516": "black", "8515": "asian"}
_RACES |= {"8657": "american indian or alaska native", "8557": "pacific islander"}

_PERSON_COLUMNS: Columns = {
    **dict.fromkeys(("person_id", "gender_concept_id", "race_concept_id?", "ethnicity_concept_id?"), "id"),
    **dict.fromkeys(("year_of_birth", "month_of_birth?", "day_of_birth?"), "number"),
    **dict.fromkeys(("person_source_value?", "gender_source_value?"), "text"),
}
_VISIT_COLUMNS: Columns = {
    **dict.fromkeys(("visit_occurrence_id", "person_id", "visit_concept_id", "care_site_id?"), "id"),
    **list_time_columns("visit_start"),
    **list_time_columns("visit_end"),
    "visit_source_value?": "text",
    "discharged_to_concept_id|discharge_to_concept_id?": "id",
    "discharged_to_source_value|discharge_to_source_value?": "text",
}
_DETAIL_COLUMNS: Columns = {
    **dict.fromkeys(("visit_detail_id", "person_id", "visit_detail_concept_id", "visit_occurrence_id"), "id"),
    **list_time_columns("visit_detail_start"),
    **list_time_columns("visit_detail_end"),
    "care_site_id?": "id",
    "visit_detail_source_value?": "text",
}
_CARE_SITE_COLUMNS: Columns = {"care_site_id": "id", "care_site_name?": "text", "place_of_service_concept_id?": "id"}
_LABEL_COLUMNS = ("visit_occurrence_id", "care_site_id", "care_site_name")
_INTERVAL_COLUMNS = ("stay_id", "subject_id", "start", "end", "is_end_date_only", *_LABEL_COLUMNS)


def read_stays(database: Database) -> HospitalStays:
    """Return the ICU stays that `--icu` selects in `visit_detail` and `visit_occurrence`, or else the admissions."""
    options, care_sites = database.options, database.read_table("care_site", _CARE_SITE_COLUMNS).unique("care_site_id")
    visits = database.read_table("visit_occurrence", _VISIT_COLUMNS)
    visits = _build_intervals(visits, "visit", "visit_occurrence_id", care_sites, database)
    details = database.read_table("visit_detail", _DETAIL_COLUMNS)
    details = _build_intervals(details, "visit_detail", "visit_detail_id", care_sites, database)
    is_icu = match_icu(pl.col("description"), options.icu, _ICU_CONCEPT_IDS)
    icu_details = details.filter(is_icu)
    has_icu_detail = pl.col("visit_occurrence_id").is_in(icu_details["visit_occurrence_id"].drop_nulls().to_list())
    icu_visits = visits.filter(is_icu & ~has_icu_detail)
    if len(icu_details):  # the ids of the two tables may coincide
        icu_visits = icu_visits.with_columns(stay_id="visit-" + pl.col("stay_id"))
    icu_intervals = pl.concat(rows.select(_INTERVAL_COLUMNS) for rows in (icu_details, icu_visits))
    conditions = {
        "visits that are not hospital admissions": _match_admission(options.admission) | has_icu_detail | is_icu
    }
    disposition = pl.coalesce(
        pl.col("discharged_to_concept_id").replace_strict(_DISPOSITIONS, default=None), "discharged_to_source_value"
    )
    admissions = database.filter_rows(visits, conditions).select(*_INTERVAL_COLUMNS, disposition=disposition)
    descriptions = pl.concat([details["unit"], visits["unit"]])
    selected_intervals = check_icu_intervals(icu_intervals, options.icu, descriptions)
    return HospitalStays.build(admissions, database.dropped, selected_intervals, _read_patients(database))


def read_visit_ends(database: Database) -> pl.DataFrame:
    """Return the `visit_occurrence_id` of each visit, and `visit_end`, the latest time at which it can have ended."""
    visits = database.read_table("visit_occurrence", {"visit_occurrence_id": "id", **list_time_columns("visit_end")})
    end = coalesce_time("visit_end")
    latest_end = pl.when(database.is_midnight(end)).then(end.dt.offset_by("1d")).otherwise(end)
    return visits.select("visit_occurrence_id", visit_end=latest_end).unique("visit_occurrence_id")


def _build_intervals(
    rows: pl.DataFrame, prefix: str, id_column: str, care_sites: pl.DataFrame, database: Database
) -> pl.DataFrame:
    """Add `_INTERVAL_COLUMNS`, `unit` (concepts and care site) and `description` (also the source value)."""
    unit_columns = (f"{prefix}_concept_id", "care_site_name", "place_of_service_concept_id")
    end = coalesce_time(f"{prefix}_end")
    return rows.join(care_sites, "care_site_id", "left").with_columns(
        stay_id=id_column,
        subject_id="person_id",
        start=coalesce_time(f"{prefix}_start"),
        end=end,
        is_end_date_only=database.is_midnight(end),
        unit=pl.concat_str(unit_columns, separator=" / ", ignore_nulls=True),
        # A source value of digits is an id, which must not be taken for a concept's.
        description=pl.concat_str(
            *unit_columns,
            pl.col(f"{prefix}_source_value").str.replace_all(r"\b\d{5,}\b", ""),
            separator=" / ",
            ignore_nulls=True,
        ),
    )


def _match_admission(admission_option: str) -> pl.Expr:
    concept_id = pl.col("visit_concept_id")
    if admission_option != "auto":
        return match_terms(concept_id, admission_option.split(","))
    is_long = (pl.col("end") - pl.col("start")).dt.total_hours() >= _MIN_ADMISSION_HOURS
    return concept_id.is_in(_INPATIENT_CONCEPT_IDS) | (concept_id.is_in(_ADMISSION_ROUTE_CONCEPT_IDS) & is_long)


def _read_patients(database: Database) -> pl.DataFrame:
    deaths = database.read_table("death", {"person_id": "id", **list_time_columns("death")})
    deaths = deaths.group_by("person_id").agg(death_time=coalesce_time("death").min(), is_deceased=True)
    persons = database.read_table("person", _PERSON_COLUMNS).join(deaths, "person_id", "left")
    month, day = (pl.col(f"{part}_of_birth").fill_null(1).clip(1) for part in ("month", "day"))
    # Adding offsets accepts any day of any month, which date shifting can produce.
    birth_time = pl.datetime(pl.col("year_of_birth"), month.clip(1, 12), 1) + pl.duration(days=day - 1)
    source_sex = pl.col("gender_source_value").str.to_lowercase()
    source_sexes = {"f": "female", "female": "female", "m": "male", "male": "male"}
    race = pl.col("race_concept_id").replace_strict(_RACES, default=None)
    return persons.select(
        "person_source_value",
        "death_time",
        "is_deceased",
        subject_id="person_id",
        birth_time=birth_time,
        sex=pl.coalesce(
            pl.col("gender_concept_id").replace_strict(_SEXES, default=None),
            source_sex.replace_strict(source_sexes, default=None),
        ),
        ethnicity=pl.when(pl.col("ethnicity_concept_id") == _HISPANIC_CONCEPT_ID)
        .then(pl.lit("hispanic"))
        .otherwise(race),
        is_death_date_only=database.is_midnight(pl.col("death_time")),
    )
