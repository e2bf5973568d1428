"""Converts the most common form of Observation by column, which is many times faster than one resource at a time.

A plain Observation is not void, and has a subject, an instant with an offset, and one number or string. `EventReader`
converts every other line, and reports what is invalid.
"""

from collections.abc import Callable
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.json as arrow_json

from vitimm_core.sources.fhir.resource_index import ELEMENT_ERRORS, ResourceIndex
from vitimm_core.sources.fhir.values import read_result
from vitimm_core.sources.readers.distinct_rows import factorize_rows
from vitimm_core.sources.readers.fhir_resources import LineBlock, format_concept_codes, get_concept_name

_CODING_TYPE = pa.struct(dict.fromkeys(("system", "code", "display"), pa.string()))
_UNIT_FIELDS = ("unit", "system", "code")
_OTHER_ELEMENTS = {"component": pa.list_(pa.struct({"id": pa.string()})), "valueBoolean": pa.bool_()}
_OTHER_ELEMENTS |= dict.fromkeys(("valueInteger", "valueDecimal"), pa.float64())
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("resourceType", "id", "status", "effectiveDateTime", "issued", "valueString"), pa.string()),
        "subject": pa.struct({"reference": pa.string()}),
        "code": pa.struct({"text": pa.string(), "coding": pa.list_(_CODING_TYPE)}),
        "valueQuantity": pa.struct({"value": pa.float64()} | dict.fromkeys(("comparator", *_UNIT_FIELDS), pa.string())),
        **_OTHER_ELEMENTS,
    }
)
_STATUSES = ["final", "amended", "corrected", "preliminary"]
_INSTANT_PATTERN = r"(?-u)^[1-8]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)$"


def convert_plain_observations(block: LineBlock, index: ResourceIndex) -> pl.DataFrame | None:
    """Return an event for each plain Observation of `block`, with its `id`, and its index in the block as `line`.

    Return None if some line or element is not of the expected type.
    """
    if '"Observation"' not in block.text or not block.has_only_objects():
        return None
    data = block.text.encode()
    try:
        table = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data)),
            arrow_json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # an escape sequence may be invalid Unicode
        return _convert_rows(pl.DataFrame(table), index) if len(table) == block.line_count else None
    except ELEMENT_ERRORS:  # they include ArrowInvalid
        return None


def drop_listed_observations(events: pl.DataFrame, index: ResourceIndex) -> pl.DataFrame:
    """Return the plain `events` without `id`, and without those that may take `known_time` from a report or panel.

    It queries `index.issue_times`, so it must not run in several threads.
    """
    has_no_time = pl.col("known_time").is_null()
    listed_ids = index.issue_times.find_listed_ids(
        events.select("id", "known_time").filter(has_no_time)["id"].to_list()
    )
    return (events.remove(has_no_time & pl.col("id").is_in(listed_ids)) if listed_ids else events).drop("id")


def _convert_rows(resources: pl.DataFrame, index: ResourceIndex) -> pl.DataFrame:
    quantity = pl.col("valueQuantity").struct
    has_number = quantity["value"].is_finite() & quantity["comparator"].is_null()
    has_string = pl.col("valueQuantity").is_null() & (pl.col("valueString") != "")
    rows = resources.with_row_index("line").filter(
        pl.col("resourceType") == "Observation",
        pl.col("status").is_in(_STATUSES),
        pl.all_horizontal(pl.col(*_OTHER_ELEMENTS).is_null()),
        has_number | has_string,
        pl.col("effectiveDateTime").str.contains(_INSTANT_PATTERN),
        pl.col("issued").str.contains(_INSTANT_PATTERN).fill_null(not index.issue_times.has_identifier_links),
    )
    subjects = _map_distinct_rows(
        rows["subject"].struct.unnest(), lambda reference: (index.resolve_reference(reference),), subject_id=pl.String
    )
    names = _map_distinct_rows(
        rows.select("code"),
        lambda concept: (get_concept_name(concept), format_concept_codes(concept)),
        variable=pl.String,
        code=pl.String,
    )
    result_keys = rows.select(quantity.field(*_UNIT_FIELDS), pl.when(has_string).then("valueString"))
    results = _map_distinct_rows(result_keys, _read_result, value=pl.Float64, unit=pl.String, text=pl.String)
    events = rows.select("line", "id", number=quantity["value"]).hstack([*subjects, *names, *results])
    events = events.with_columns(
        kind=pl.lit("measurement"),
        value=pl.coalesce("number", "value"),
        time=_parse_instants(rows["effectiveDateTime"]),
        known_time=_parse_instants(rows["issued"]),
    )
    return events.drop("number").filter(pl.col("subject_id").is_not_null())


def _map_distinct_rows(rows: pl.DataFrame, function: Callable[..., tuple[Any, ...]], **schema: Any) -> pl.DataFrame:
    """Return `function(*row)` for each of `rows`, as a frame with `schema`."""
    indices, distinct_rows = factorize_rows(rows)
    return pl.DataFrame([function(*row) for row in distinct_rows.rows()], schema, orient="row")[indices]


def _read_result(unit: str | None, system: str | None, code: str | None, text: str | None) -> tuple[Any, ...]:
    """Return the result for `text` or, if that is None, for a Quantity of 0 in the given unit."""
    quantity = {"value": 0, "unit": unit, "system": system, "code": code}
    return read_result({"valueString": text} if text else {"valueQuantity": quantity})


def _parse_instants(texts: pl.Series) -> pl.Series:
    times = texts.to_arrow().cast(pa.timestamp("us", "UTC"))
    return pl.Series(times.view(pa.timestamp("us")))
