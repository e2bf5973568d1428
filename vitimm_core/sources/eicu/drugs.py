"""eICU's infusions and medication orders, as events of the kind `medication`."""

from collections.abc import Iterator

import polars as pl

from vitimm_core.concepts.units import is_rate_unit
from vitimm_core.sources.eicu.database import Database, convert_to_hours, format_code, select_events
from vitimm_core.sources.readers.drug_routes import mark_local_drugs
from vitimm_core.sources.readers.typed_columns import Columns

MAX_RATE_HOURS = 4.0
"""How long a charted rate holds without a further record. In the demo, 90% of the gaps between records are shorter."""
_UNKNOWN_RATE_UNIT = "unknown/h"
"""The unit of a rate that states none. With a blank unit, the cut-off would prorate the value as an amount."""
_UNIT_PATTERN = r"(?i)\s*\(([^()]*/[^()]*|unknown|)\)$"
_KIND = pl.lit("medication")


def iter_infusion_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Each rate holds until the drug's next record in the stay, for at most `MAX_RATE_HOURS`.

    The last record holds as long as any other, so an interval that is clipped at a cut-off does not reveal whether
    a later record exists.
    """
    columns: Columns = {"infusiondrugid?": "number", "drugname": "text", "drugrate": "lenient_number"}
    conditions = {
        f"{name} rows with no drug or no numeric rate": pl.col("drugname").is_not_null() & (pl.col("value") >= 0)
    }
    chunks = [
        database.filter_rows(rows.rename({"drugrate": "value"}), conditions).select(
            pl.col("stay_id", "drugname").cast(pl.Categorical), "hours", "known_hours", "value", "infusiondrugid"
        )
        for rows in database.iter_timed_rows(name, "infusionoffset", columns)
    ]
    if not chunks:
        return
    hours = pl.col("hours")
    next_hours = hours.shift(-1).over("stay_id", "drugname")
    rows = pl.concat(chunks).sort("hours", "infusiondrugid", "value")
    rows = rows.with_columns(end_hours=pl.min_horizontal(next_hours, hours + MAX_RATE_HOURS))
    conditions = {
        f"{name} rates that another record at the same time replaces": pl.col("end_hours") > hours,
        f"{name} rates of 0, which only end an infusion": pl.col("value") > 0,
    }
    drug_name = pl.col("drugname").cast(pl.String)
    variable = drug_name.str.replace(_UNIT_PATTERN, "")
    for chunk in database.filter_rows(rows, conditions).iter_slices(500_000):
        units = chunk.select(drug_name.str.extract(_UNIT_PATTERN)).to_series()
        is_rate = units.is_in([unit for unit in units.drop_nulls().unique() if is_rate_unit(unit)])
        unit = pl.when(is_rate).then(units).otherwise(pl.lit(_UNKNOWN_RATE_UNIT))
        yield select_events(
            chunk, "end_hours", "value", kind=_KIND, variable=variable, code=format_code(name, variable), unit=unit
        )


def iter_order_events(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """Each scheduled order, from its start to its stop. No amount is known to be given, so the dosage is `text`."""
    columns: Columns = {
        **dict.fromkeys(("drugname", "drugordercancelled", "prn?", "dosage?", "routeadmin?", "frequency?"), "text"),
        "drughiclseqno?": "id",
        "drugstopoffset": "number",
    }
    variable = pl.coalesce("drugname", "HICL " + pl.col("drughiclseqno"))
    conditions = {
        f"{name} orders that were cancelled": ~_is_true("drugordercancelled"),
        f"{name} orders to be given as needed": ~_is_true("prn"),
        f"{name} orders with no drug name or code": variable.is_not_null(),
    }
    stop_offset = pl.col("drugstopoffset")
    stop_hours = convert_to_hours(stop_offset)
    for rows in database.iter_timed_rows(name, "drugstartoffset", columns, "drugorderoffset"):
        orders = database.filter_rows(rows, conditions).with_columns(
            variable=variable, code=format_code("hicl", pl.col("drughiclseqno"))
        )
        yield select_events(
            mark_local_drugs(orders, pl.col("routeadmin")),
            "variable",
            "code",
            kind=_KIND,
            end_hours=pl.when((stop_offset != 0) & (stop_hours > pl.col("hours"))).then(stop_hours),  # 0 is missing
            text=pl.concat_str("dosage", "routeadmin", "frequency", separator=" ", ignore_nulls=True),
        )


def _is_true(column: str) -> pl.Expr:
    return pl.col(column).str.to_lowercase().is_in(["yes", "y", "true", "t", "1"]).fill_null(False)


READERS = {"infusionDrug": iter_infusion_events, "medication": iter_order_events}
