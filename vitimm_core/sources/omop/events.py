"""Streams OMOP's measurements, drugs, procedures and conditions as events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from vitimm_core.sources.omop.concept_table import ConceptTable
from vitimm_core.sources.omop.database import Database, coalesce_time, list_time_columns
from vitimm_core.sources.omop.stays import read_visit_ends
from vitimm_core.sources.omop.units import UNIT_BY_CONCEPT_ID
from vitimm_core.sources.readers.body_size import append_body_size_facts
from vitimm_core.sources.readers.distinct_rows import factorize_rows
from vitimm_core.sources.readers.drug_routes import mark_local_drugs
from vitimm_core.sources.readers.hospital_stays import HospitalStays
from vitimm_core.sources.readers.microbiology import withhold_culture_results
from vitimm_core.sources.readers.typed_columns import Columns, split_result

_OPERATORS = {"4171756": "<", "4171754": "<=", "4171755": ">=", "4172704": ">"}
# EHR administration record, and the older Inpatient administration and Physician administered drug.
_ADMINISTRATION_TYPE_IDS = ("32818", "38000180", "38000179", "43542358")
# A row with no unit may have one in its source's name, such as `Admission Weight (lbs.)`.
_NAMED_UNIT_PATTERN = r"(?i)[(\[](kg|lbs?|oz|cm|in|inch(?:es)?|°?[cf])\.?[)\]]$"
_MEASUREMENT_COLUMNS: Columns = {
    "value_as_number": "number",
    **dict.fromkeys(("operator_concept_id?", "value_as_concept_id?", "unit_concept_id?"), "id"),
    **dict.fromkeys(("measurement_time?", "unit_source_value?", "value_source_value?"), "text"),
}
_RESULT_COLUMNS = (
    *("value_as_number", "operator_concept_id", "value_as_concept_id", "value_source_value"),
    *("unit_concept_id", "unit_source_value", "named_unit"),
)
_DRUG_COLUMNS: Columns = {
    **list_time_columns("drug_exposure_end"),
    **dict.fromkeys(("drug_type_concept_id?", "route_concept_id?"), "id"),
    "quantity?": "number",
    **dict.fromkeys(("dose_unit_source_value?", "route_source_value?"), "text"),
}


@dataclass(frozen=True)
class EventReader:
    """Reads the clinical tables of `database` as events of `stays`."""

    database: Database
    concepts: ConceptTable
    stays: HospitalStays
    spool_directory: Path

    def iter_events(self) -> Iterator[pl.DataFrame]:
        """Yield chunks for `Tables.events`."""
        readers = {"measurement": self._iter_measurements, "drug_exposure": self._iter_drugs}
        for name, iter_rows in (readers | {"procedure_occurrence": self._iter_procedures}).items():
            for rows in self._delay_date_only_rows(iter_rows(name), name):
                events = self.stays.assign_events(rows, f"{name} rows")
                yield append_body_size_facts(events) if name == "measurement" else events
        for rows in self._iter_conditions("condition_occurrence"):
            yield self.stays.assign_history(rows, "condition_occurrence rows")

    def _iter_measurements(self, name: str) -> Iterator[pl.DataFrame]:
        number, source_text = pl.col("value_as_number"), pl.col("value_source_value")
        operator = pl.col("operator_concept_id").replace_strict(_OPERATORS, default=None)
        operator = pl.coalesce(operator, source_text.str.extract(r"^([<>]=?)"))
        bound_text = pl.col("operator") + pl.when(pl.col("operator").is_not_null()).then(number).cast(pl.String)
        source_number = pl.col("source_number")
        unit_id = pl.col("unit_concept_id").replace("0", None)
        has_result = pl.col("value").is_not_null() | pl.col("text").is_not_null()
        for rows in self._iter_rows(name, "measurement", "measurement", _MEASUREMENT_COLUMNS):
            indices, keys = factorize_rows(rows.select(_RESULT_COLUMNS))
            answers, units = (self.concepts.find_concepts(keys[f"{key}_concept_id"]) for key in ("value_as", "unit"))
            standard_unit = pl.coalesce(
                unit_id.replace_strict(UNIT_BY_CONCEPT_ID, default=None),
                pl.lit(units["code"].str.strip_prefix("ucum/")),
            )
            # `value_as_number` may have been converted to the standard unit, but the source value was not.
            source_unit = pl.when(number.is_null()).then("unit_source_value")
            keys = keys.with_columns(operator=operator, source_number=split_result("value_source_value")["value"])
            results = keys.select(
                value=pl.when(bound_text.is_null()).then(pl.coalesce(number, source_number)),
                text=pl.coalesce(
                    bound_text,
                    pl.when(number.is_null() & source_number.is_null()).then(
                        pl.coalesce(pl.lit(answers["name"]), source_text)
                    ),
                ),
                unit=pl.coalesce(source_unit, standard_unit, "unit_source_value", "named_unit", "OMOP unit " + unit_id),
            )
            events = _add_time_of_day(rows, self.database).select("subject_id", "time", "has_time", "variable", "code")
            events = withhold_culture_results(
                events.hstack(results[indices]), pl.col("variable"), self.database.dropped
            )
            yield self.database.filter_rows(events, {f"{name} rows with no value": has_result})

    def _iter_drugs(self, name: str) -> Iterator[pl.DataFrame]:
        """An administration has its quantity as the value. Any other row is an order, whose quantity is text."""
        quantity, unit = pl.col("quantity"), pl.col("dose_unit_source_value")
        is_administered = pl.col("drug_type_concept_id").is_in(_ADMINISTRATION_TYPE_IDS) & (quantity >= 0)
        dosage = pl.concat_str(quantity, unit, "route_source_value", separator=" ", ignore_nulls=True)
        end = coalesce_time("drug_exposure_end")
        for rows in self._iter_rows(name, "drug", "drug_exposure_start", _DRUG_COLUMNS):
            route_name = pl.lit(self.concepts.find_concepts(rows["route_concept_id"])["name"])
            route = pl.concat_str(
                "route_concept_id", route_name, "route_source_value", separator="|", ignore_nulls=True
            )
            yield mark_local_drugs(rows, route, "source_name", "drug_source_value").select(
                "subject_id",
                "time",
                "has_time",
                "variable",
                "code",
                kind=pl.lit("medication"),
                end_time=pl.when(end > pl.col("time")).then(end),
                value=pl.when(is_administered).then(quantity),
                unit=pl.when(is_administered).then(unit),
                text=pl.when(~is_administered.fill_null(False)).then(dosage),
            )

    def _iter_procedures(self, name: str) -> Iterator[pl.DataFrame]:
        """Procedures with a duration, such as ventilation. The others are mostly billing codes, assigned later."""
        end = coalesce_time("procedure_end")
        for rows in self._iter_rows(name, "procedure", "procedure", list_time_columns("procedure_end")):
            rows = self.database.filter_rows(rows, {f"{name} rows with no duration": end > pl.col("time")})
            columns = ("subject_id", "time", "has_time", "variable", "code")
            yield rows.select(*columns, kind=pl.lit("procedure"), end_time=end, value=1.0)

    def _iter_conditions(self, name: str) -> Iterator[pl.DataFrame]:
        """Conditions are coded after discharge but dated earlier, so each is timed at the end of its visit."""
        visit_ends = read_visit_ends(self.database)
        for rows in self._iter_rows(name, "condition", "condition_start", {"visit_occurrence_id?": "id"}):
            rows = rows.join(visit_ends, "visit_occurrence_id", "left")
            rows = self.database.filter_rows(
                rows, {f"{name} rows with no finished visit": pl.col("visit_end").is_not_null()}
            )
            time = pl.max_horizontal("visit_end", "time")
            yield rows.select("subject_id", "variable", "code", time=time, kind=pl.lit("diagnosis"))

    def _iter_rows(self, name: str, domain: str, time_prefix: str, columns: Columns) -> Iterator[pl.DataFrame]:
        """Yield `columns`, `subject_id`, `time`, `has_time` (False for a date), `variable`, `code`, `source_name`, and
        the `named_unit` in that name.
        """
        id_column, source_id_column = f"{domain}_concept_id", f"{domain}_source_concept_id"
        common_columns: Columns = {"person_id": "id", id_column: "id", f"{source_id_column}?": "id"}
        all_columns = {**common_columns, f"{domain}_source_value?": "text", **list_time_columns(time_prefix), **columns}
        conditions = {
            f"{name} rows with no person or no date": pl.col("subject_id").is_not_null() & pl.col("time").is_not_null(),
            f"{name} rows with no concept and no source value": pl.col("variable").is_not_null(),
        }
        concept_id, source_value = pl.col(id_column).replace("0", None), pl.col(f"{domain}_source_value")
        key_columns = [id_column, source_id_column, f"{domain}_source_value"]
        for chunk in self.database.iter_chunks(name, all_columns):
            indices, keys = factorize_rows(chunk.select(key_columns))
            standard, source = (self.concepts.find_concepts(keys[column]) for column in (id_column, source_id_column))
            source_name = pl.when(source_value.str.contains(r"\pL")).then(source_value)
            source_loinc = "loinc/" + source_value.str.extract(r"^(\d{1,6}-\d)$")
            codes = ("omop/" + concept_id, pl.lit(standard["code"]), pl.coalesce(pl.lit(source["code"]), source_loinc))
            keys = keys.with_columns(
                source_name=pl.coalesce(pl.lit(source["name"]), source_name),
                variable=pl.coalesce(
                    pl.lit(standard["name"]),
                    pl.lit(source["name"]),
                    source_name,
                    "OMOP concept " + concept_id,
                    source_value,
                ),
                code=pl.concat_list(codes)
                .list.drop_nulls()
                .list.unique(maintain_order=True)
                .list.join("|")
                .replace("", None),
            ).with_columns(named_unit=pl.col("source_name").str.extract(_NAMED_UNIT_PATTERN))
            time = coalesce_time(time_prefix)
            rows = chunk.hstack(keys.drop(key_columns)[indices]).with_columns(
                subject_id="person_id",
                time=time,
                has_time=pl.col(f"{time_prefix}_datetime").is_not_null() | ~self.database.is_midnight(time),
            )
            yield self.database.filter_rows(rows, conditions)

    def _delay_date_only_rows(self, chunks: Iterator[pl.DataFrame], name: str) -> Iterator[pl.DataFrame]:
        """Yield `chunks`, with each row that has only a date moved to the end of that day, so that it cannot leak.

        OMOP writes an unknown time of day as midnight. With `--midnight auto`, midnight means that for each variable
        with most of its rows at midnight. Those rows are spooled until the whole table has been counted.
        """
        mode, paths = self.database.options.midnight, list[Path]()
        midnight_excess = Counter[str]()
        for index, chunk in enumerate(chunks):
            chunk = chunk.with_columns(is_midnight=self.database.is_midnight(pl.col("time")))
            excess = chunk.group_by("variable").agg(2 * pl.col("is_midnight").sum().cast(pl.Int64) - pl.len())
            midnight_excess.update(dict(excess.iter_rows()))
            paths.append(self.spool_directory / f"{name}-{index}.parquet")
            chunk.filter("is_midnight").write_parquet(paths[-1])
            yield chunk.drop("is_midnight", "has_time").filter(~chunk["is_midnight"])
        date_variables = [
            key for key, excess in midnight_excess.items() if mode == "date" or (mode == "auto" and excess > 0)
        ]
        is_date_only = ~pl.col("has_time").fill_null(True) | pl.col("variable").is_in(date_variables)
        for path in paths:
            rows = pl.read_parquet(path)
            path.unlink()
            reason = f"times of {name} rows that have only a date (taken as the end of that day)"
            self.database.dropped[reason] += len(rows.filter(is_date_only))
            time = pl.when(is_date_only).then(pl.col("time").dt.offset_by("1d")).otherwise("time")
            if "end_time" in rows.columns:
                rows = rows.with_columns(end_time=pl.when(pl.col("end_time") > time).then("end_time"))
            yield rows.with_columns(time=time).drop("is_midnight", "has_time")


def _add_time_of_day(rows: pl.DataFrame, database: Database) -> pl.DataFrame:
    """Add `measurement_time`, such as `14:30`, to each row's `time` that is a midnight."""
    if not rows["measurement_time"].count():
        return rows
    parts = pl.col("measurement_time").str.extract_groups(r"(?i)(?:^|[ T])(\d\d?):(\d\d)(?::(\d\d))?[.\d]* ?([ap])?")
    hours, minutes, seconds = (parts.struct[index].cast(pl.Int64) for index in range(3))
    meridiem = parts.struct[3].str.to_lowercase()
    hours = pl.when(meridiem.is_null()).then(hours).otherwise(hours % 12 + 12 * (meridiem == "p").cast(pl.Int64))
    offset = pl.when(database.is_midnight(pl.col("time"))).then(
        pl.duration(hours=hours, minutes=minutes, seconds=seconds.fill_null(0))
    )
    return rows.with_columns(
        time=pl.coalesce(pl.col("time") + offset, "time"), has_time=pl.col("has_time") | offset.is_not_null()
    )
