"""eICU's ventilation, cultures, documented treatments and diagnoses, as events."""

from collections.abc import Iterator

import polars as pl

from vitimm_core.sources.eicu.database import Database, select_events
from vitimm_core.sources.readers.typed_columns import Columns

_DEVICE_VARIABLES = ["O2 Admin Device", "O2 Device", "Oxygen Delivery Method"]
_NON_INVASIVE_DEVICE_PATTERN = (
    r"(?i)cannula|^nc$|room air|^ra$|mask|rebreather|bi-?pap|cpap|\bniv\b|non-?invasive|collar"
)


def select_charted_ventilation(events: pl.DataFrame) -> pl.DataFrame:
    """Return the ventilation events that the oxygen devices and ventilator states among `events` imply."""
    variable, text = pl.col("variable"), pl.col("text")
    device_state = (
        pl.when(text.str.contains(_NON_INVASIVE_DEVICE_PATTERN))
        .then(0)
        .when(text.str.contains(r"(?i)^(mechanical )?vent(ilat\w+|ed)?$|^ett$"))
        .then(1)
    )
    switch_state = text.replace_strict({"Start": 1, "Continued": 1, "Off": 0, "Suspended": 0}, default=None)
    state = pl.when(variable == "RT Vent On/Off").then(switch_state).otherwise(device_state)
    return _select_ventilation(events.filter(variable.is_in([*_DEVICE_VARIABLES, "RT Vent On/Off"])), state)


def iter_airway_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The airway's type. The table's ventilation offsets are not read: they include non-invasive ventilation."""
    airway = pl.col("airwaytype")
    state = pl.when(airway.str.contains("ETT|Double-Lumen")).then(1).when(airway == "No Artificial Airway").then(0)
    for rows in database.iter_timed_rows(name, "respcarestatusoffset", {"airwaytype": "text"}):
        conditions = {f"{name} rows that do not state whether the patient is intubated": state.is_not_null()}
        yield _select_ventilation(database.filter_rows(rows, conditions), state)


def iter_care_plan_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Ventilation only. The other groups include the prognosis and limits of care, which anticipate the outcome."""
    item = pl.col("cplitemvalue")
    state = pl.when(pl.col("cplgroup") == "Ventilation").then(item.str.starts_with("Ventilated"))
    for rows in database.iter_timed_rows(name, "cplitemoffset", {"cplgroup": "text", "cplitemvalue": "text"}):
        conditions = {f"{name} rows that are not about ventilation": state.is_not_null()}
        yield _select_ventilation(database.filter_rows(rows, conditions), state)


def iter_culture_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The sampling of each culture. Organisms are not read, because the time of their report is not recorded."""
    columns: Columns = {"culturesite": "text"}
    if chunks := list(database.iter_timed_rows(name, "culturetakenoffset", columns)):
        is_first = pl.struct("stay_id", "hours", "culturesite").is_first_distinct()
        rows = database.filter_rows(pl.concat(chunks), {f"{name} rows that repeat a culture": is_first})
        yield _select_cultures(rows, name)


def iter_treatment_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The ventilation, cultures and antibiotics in the physicians' lists of active treatments."""
    path = pl.col("treatmentstring")
    is_ventilation = path.str.contains(r"\|mechanical ventilation") & ~path.str.contains("non-invasive")
    is_culture = path.str.contains(r"\|cultures(\||$)")
    is_antibiotic = path.str.contains(r"\|(therapeutic )?antibacterials")
    conditions = {
        f"{name} rows other than ventilation, cultures and antibiotics": is_ventilation | is_culture | is_antibiotic
    }
    for rows in database.iter_timed_rows(name, "treatmentoffset", {"treatmentstring": "text"}):
        rows = database.filter_rows(rows, conditions)
        yield _select_ventilation(rows.filter(is_ventilation), pl.lit(1))
        yield _select_cultures(rows.filter(is_culture), name)
        yield select_events(
            rows.filter(is_antibiotic),
            kind=pl.lit("medication"),
            variable=path.str.split("|").list.last(),
            code=pl.lit(f"eicu/{name}/antibacterials"),
        )


def iter_diagnosis_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Each entry of the problem list, from the time at which it was entered."""
    path = pl.col("diagnosisstring")
    for rows in database.iter_timed_rows(name, "diagnosisoffset", {"diagnosisstring": "text"}):
        rows = database.filter_rows(rows, {f"{name} rows with no text": path.is_not_null()})
        # The first two levels of the path are the organ system and a group of disorders.
        title = path.str.replace(r"^[^|]*\|[^|]*\|", "").str.replace_all("|", ", ", literal=True)
        yield select_events(rows, kind=pl.lit("diagnosis"), variable=title)


def _select_ventilation(rows: pl.DataFrame, state: pl.Expr) -> pl.DataFrame:
    """Return an event for each of `rows` whose `state` is 1 (invasive ventilation) or 0."""
    rows = rows.with_columns(value=state.cast(pl.Float64)).drop_nulls("value")
    return select_events(rows, "value", variable=pl.lit("Invasive ventilation"), code=pl.lit("eicu/ventilation"))


def _select_cultures(rows: pl.DataFrame, table_name: str) -> pl.DataFrame:
    code = pl.lit(f"eicu/{table_name}/culture")
    return select_events(rows, variable=pl.lit("Culture sampled"), code=code, value=pl.lit(1.0))


READERS = {
    "respiratoryCare": iter_airway_events,
    "carePlanGeneral": iter_care_plan_events,
    "microLab": iter_culture_events,
    "treatment": iter_treatment_events,
    "diagnosis": iter_diagnosis_events,
}
