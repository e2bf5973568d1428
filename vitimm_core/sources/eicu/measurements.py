"""eICU's laboratory results, vital signs, charted observations and fluid balance, as events."""

import html
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from vitimm_core.sources.eicu.database import Database, format_code, select_events
from vitimm_core.sources.eicu.therapies import select_charted_ventilation
from vitimm_core.sources.readers.distinct_rows import factorize_rows
from vitimm_core.sources.readers.typed_columns import Columns, split_result

# The vital sign tables state no units. These are from their documentation.
_UNIT_BY_COLUMN = {
    "vitalPeriodic": {
        **{"temperature": "°C", "sao2": "%", "heartrate": "bpm", "respiration": "/min"},
        **dict.fromkeys(("cvp", "etco2", "systemicsystolic", "systemicdiastolic", "systemicmean"), "mmHg"),
        **dict.fromkeys(("pasystolic", "padiastolic", "pamean", "icp"), "mmHg"),
        **dict.fromkeys(("st1", "st2", "st3"), "mm"),
    },
    "vitalAperiodic": {
        **dict.fromkeys(("noninvasivesystolic", "noninvasivediastolic", "noninvasivemean", "paop"), "mmHg"),
        **{"cardiacoutput": "L/min", "cardiacinput": "L/min/m2"},
        **dict.fromkeys(("svr", "pvr"), "dyn.s/cm5"),
        **dict.fromkeys(("svri", "pvri"), "dyn.s.m2/cm5"),
    },
}
_URINE_PATTERN = r"(?i)urin|foley|void|urethral|(indwelling|straight|condom) cath|nephrostomy|urostomy|suprapubic"
_NOT_URINE_VOLUME_PATTERN = r"(?i)count|occurr|number|unmeasured|incontinen|stool|irrig|24 ?h|total|scan|residual"
_HAS_RESULT = pl.col("variable").is_not_null() & (pl.col("value").is_not_null() | pl.col("text").is_not_null())


def iter_lab_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """A result is known at the later of its sampling and its last revision."""
    columns: Columns = {
        "labname": "text",
        "labresult": "number",
        "labresulttext?": "text",
        "labmeasurenamesystem": "text",
    }
    text = pl.col("labresulttext")
    value = pl.when(~text.str.contains("^[<>]").fill_null(False)).then("labresult")
    for rows in database.iter_timed_rows(name, "labresultoffset", columns, "labresultrevisedoffset"):
        units = rows["labmeasurenamesystem"]
        events = select_events(
            rows,
            variable=pl.col("labname"),
            code=format_code(name, pl.col("labname")),
            value=value,
            text=pl.when(value.is_null()).then(text),
            unit=pl.lit(units.replace({unit: html.unescape(unit) for unit in units.drop_nulls().unique()})),
        )
        yield database.filter_rows(events, {f"{name} rows with no name or no result": _HAS_RESULT})


def iter_vital_events(database: Database, name: str) -> Iterator[pa.Table]:
    """Monitor data is known when it is observed."""
    units = _UNIT_BY_COLUMN[name]
    columns: Columns = {f"{column}?": "number" for column in units}
    conditions = {f"{name} rows with no value": pl.any_horizontal(pl.col(*units).is_not_null())}
    for rows in database.iter_timed_rows(name, "observationoffset", columns):
        rows = database.filter_rows(rows, conditions).rechunk()
        stay_indices, stays = factorize_rows(rows.select("stay_id"))
        stay_ids, rows = stays["stay_id"].to_arrow(), rows.with_columns(stay_index=stay_indices.cast(pl.Int32))
        zeros = pa.array(np.zeros(len(rows), np.int32))
        for column, unit in units.items():
            events = rows.select("stay_index", "hours", column).filter(rows[column].is_not_null())
            indices, hours, values = (series.to_arrow() for series in events)
            constants = {"variable": column, "code": f"eicu/{name}/{column}", "unit": unit}
            dictionaries = {key: (zeros[: len(events)], pa.array([text])) for key, text in constants.items()}
            dictionaries["stay_id"] = indices, stay_ids
            arrays = {key: pa.DictionaryArray.from_arrays(*item, safe=False) for key, item in dictionaries.items()}
            yield pa.table(arrays | {"hours": hours, "value": values})


def iter_nurse_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The variable is the cell's name, after its group's label unless the name contains that or is `Value`."""
    label, cell_name = pl.col("nursingchartcelltypevallabel"), pl.col("nursingchartcelltypevalname")
    variable = (
        pl.when(cell_name.is_null() | (cell_name == "Value"))
        .then(label)
        .when(label.is_null() | cell_name.str.starts_with(label))
        .then(cell_name)
        .otherwise(label + ": " + cell_name)
    )
    columns: Columns = dict.fromkeys(
        (label.meta.output_name(), cell_name.meta.output_name(), "nursingchartvalue"), "text"
    )
    conditions = {
        f"{name} rows with no name or no value": _HAS_RESULT,
        f"{name} temperatures in °F, which repeat those in °C": pl.col("variable") != "Temperature (F)",
    }
    # Some hospitals chart a score with its description: `6-->(M6) obeys commands`.
    result = pl.col("nursingchartvalue").str.replace(r"^(\d+)-->.*", "$1")
    for rows in database.iter_timed_rows(name, "nursingchartoffset", columns, "nursingchartentryoffset"):
        events = select_events(rows.with_columns(result=result), variable=variable, **split_result("result"))
        events = database.filter_rows(events, conditions).with_columns(
            code=format_code(name, pl.col("variable")),
            unit=pl.when(pl.col("variable") == "Temperature (C)").then(pl.lit("°C")),
        )
        yield from (events, select_charted_ventilation(events))


def iter_respiratory_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Ventilator settings and the respiratory therapists' observations."""
    columns: Columns = {"respchartvaluelabel": "text", "respchartvalue": "text"}
    for rows in database.iter_timed_rows(name, "respchartoffset", columns, "respchartentryoffset"):
        label = pl.col("respchartvaluelabel")
        events = select_events(rows, variable=label, code=format_code(name, label), **split_result("respchartvalue"))
        events = database.filter_rows(events, {f"{name} rows with no name or no value": _HAS_RESULT})
        yield from (events, select_charted_ventilation(events))


def iter_fluid_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Each cell of the fluid balance. Labels are free text, so every volume of urine gets one code."""
    columns: Columns = {"cellpath": "text", "celllabel": "text", "cellvaluenumeric": "number"}
    label, path = pl.col("celllabel"), pl.col("cellpath")
    is_output, is_intake = (path.str.contains(rf"(?i)\|{section} \(ml\)\|") for section in ("output", "intake"))
    is_urine = is_output & label.str.contains(_URINE_PATTERN) & ~label.str.contains(_NOT_URINE_VOLUME_PATTERN)
    is_volume = path.str.contains(r"(?i)\|\w+ \(ml\)\|") & ~label.str.contains("(?i)count|occurr|number|unmeasured")
    is_dialysis = path.str.contains(r"(?i)\|dialysis \(ml\)\|")
    conditions = {
        f"{name} rows with no name or no value": label.is_not_null() & pl.col("cellvaluenumeric").is_not_null(),
        f"{name} weights in pounds, which repeat those in kilograms": label != "Bodyweight (lb)",
    }
    variable = pl.when(is_dialysis).then("Dialysis: " + label).otherwise(label)
    for rows in database.iter_timed_rows(name, "intakeoutputoffset", columns, "intakeoutputentryoffset"):
        yield select_events(
            database.filter_rows(rows, conditions),
            kind=pl.when(is_intake).then(pl.lit("input")),
            variable=variable,
            code=format_code(name, pl.when(is_urine).then(pl.lit("urine")).otherwise(variable)),
            value=pl.col("cellvaluenumeric"),
            unit=pl.when(is_volume).then(pl.lit("mL")).when(label == "Bodyweight (kg)").then(pl.lit("kg")),
        )


READERS = {
    "lab": iter_lab_events,
    "vitalPeriodic": iter_vital_events,
    "vitalAperiodic": iter_vital_events,
    "nurseCharting": iter_nurse_events,
    "respiratoryCharting": iter_respiratory_events,
    "intakeOutput": iter_fluid_events,
}
