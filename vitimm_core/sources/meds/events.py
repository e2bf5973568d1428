"""Converts a MEDS shard's rows into the events of each span of `stays.py`."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from vitimm_core.sources.meds.shards import EVENT_COLUMNS, read_parquet
from vitimm_core.sources.meds.stays import (
    BIRTH_OR_DEATH_PATTERN,
    MAX_TIME,
    SEX_PATTERN,
    join_next_time,
    move_midnight_to_day_end,
    select_code_times,
)
from vitimm_core.sources.mimic.items import PLACEHOLDER_VALUE
from vitimm_core.sources.readers.published_csv import compute_hours_since
from vitimm_core.sources.readers.statuses import classify_status
from vitimm_core.sources.request import Request

_OPTIONAL_COLUMNS = {"numeric_value": pl.Float32, "text_value": pl.String, "unit": pl.String, "order_id": pl.String}
_MAX_PAIR_COUNT = 2_000_000
_HAS_VALUE = pl.col("numeric_value").is_not_null() | (pl.col("text_value") != "").fill_null(False)

# Code patterns of the MIMIC-IV to MEDS conversion.
_ITEM_ID = r"(5\d{4}|2[23]\d{4})"
_MEASUREMENT_CODE = rf"^(?:LAB//RESULT|LAB|SUBJECT_FLUID_OUTPUT)//{_ITEM_ID}//(.*)$"
_INFUSION_CODE = rf"^INFUSION_(?:START|END)//{_ITEM_ID}$"
_PROCEDURE_CODE = rf"^PROCEDURE//(START|END)//{_ITEM_ID}$"
# A code has the role of the first pattern that it matches.
_ROLE_CODES = {
    "item": _MEASUREMENT_CODE,
    "start": f"^INFUSION_START//{_ITEM_ID}$",
    "end": _INFUSION_CODE,
    "procedure": _PROCEDURE_CODE,
    "billed": r"^(PROCEDURE//ICD|HCPCS|DRG)//",
    "outpatient": r"^(Weight|Height|BMI|Blood Pressure|eGFR)\b",
    "diagnosis": "^DIAGNOSIS//",
    "medication": "^MEDICATION//",
}
_IS_FLUID = pl.col("unit").str.to_lowercase().is_in(["ml", "l", "ul", "cm3", "ounces"])


def iter_shard_events(
    shard: Path, spans: pl.DataFrame, codes: pl.DataFrame, request: Request, dropped: Counter[str]
) -> Iterator[pa.Table]:
    """Yield chunks of `Tables.events` for those of `spans` whose subject is in `shard`.

    `codes` holds the description of each code. Discarded rows are counted in `dropped`. With `request.is_legacy`,
    doses that were not given are kept, as in format 1.
    """
    has_span = pl.col("subject_id").is_in(spans["subject_id"].implode())
    rows = read_parquet(shard, EVENT_COLUMNS, _OPTIONAL_COLUMNS, has_span)
    dropped["rows with no code"] += rows["code"].null_count()
    rows = rows.join(_build_code_table(rows["code"].unique(), codes), on="code")
    rows = rows if request.is_legacy else _drop_invalid_doses(rows, dropped)
    rows = _add_procedure_intervals(_pair_infusions(rows, dropped))
    rows = _add_known_times(_add_kinds(_drop_valueless_items(rows, dropped))).with_row_index("row_index")
    shard_spans = _join_row_counts(spans.select("stay_id", "subject_id", "start", "first_time", "last_time"), rows)
    is_persistent = pl.col("time").is_null() | pl.col("end").is_not_null() | (pl.col("kind") == "diagnosis")
    point_pairs, is_used = _join_point_rows(shard_spans, rows.filter(~is_persistent)), np.zeros(len(rows), bool)
    # A window's start is rounded to a microsecond, which must not move a row past its end.
    max_hours = request.hours if request.labels else np.inf
    for pairs in chain(point_pairs, _join_persistent_rows(shard_spans, rows.filter(is_persistent))):
        is_used[pairs["row_index"]] = True
        yield pairs.select(
            "stay_id",
            "kind",
            "variable",
            "unit",
            code="canonical_code",
            hours=compute_hours_since("time", "start").clip(upper_bound=max_hours).fill_null(0),
            known_hours=compute_hours_since("known", "start"),
            end_hours=compute_hours_since("end", "start"),
            # Cast through the shortest decimal string, so that float32 39.4 becomes 39.4 and not 39.400001525878906.
            value=pl.col("numeric_value").cast(pl.String).cast(pl.Float64),
            text=pl.when(pl.col("numeric_value").is_null()).then("text_value"),
        ).to_arrow()
    dropped["rows outside every stay's timeline"] += int((~is_used).sum())


def _join_row_counts(spans: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the spans whose subject has `rows`, with the number of those rows in the column `count`."""
    return spans.join(rows["subject_id"].value_counts(), on="subject_id", maintain_order="left")


def _join_point_rows(spans: pl.DataFrame, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the pairs of a span and a row in it.

    A span is an index range of the sorted rows, which avoids a scan per span for a subject with many.
    """
    rows = rows.sort("subject_id", "time")
    index = pl.col("index")
    bounds = rows.with_row_index().group_by("subject_id", "time").agg(first=index.min(), last=index.max()).sort("time")
    ranges = join_next_time(spans, "first_time", bounds.drop("last")).join_asof(
        bounds.drop("first"), left_on="last_time", right_on="time", by="subject_id", check_sortedness=False
    )
    ranges = ranges.filter(pl.col("first") <= pl.col("last")).sort("first")
    for partition in _partition_spans(ranges, ranges["last"] - ranges["first"] + 1):
        pairs = partition.select("stay_id", "start", index=pl.int_ranges("first", pl.col("last") + 1)).explode("index")
        yield pairs.hstack(rows[pairs["index"]])


def _join_persistent_rows(spans: pl.DataFrame, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the pairs of a span and a static row, diagnosis or infusion. These may begin before the span."""
    time, first_time = pl.col("time"), pl.col("first_time")
    is_ongoing = (time >= first_time) | (pl.col("end") > first_time) | (pl.col("kind") == "diagnosis")
    is_included = time.is_null() | ((time <= pl.col("last_time")) & is_ongoing)
    spans = _join_row_counts(spans.drop("count"), rows).sort("subject_id")
    for partition in _partition_spans(spans, spans["count"]):
        yield partition.lazy().join(rows.lazy(), on="subject_id").filter(is_included).collect()


def _partition_spans(spans: pl.DataFrame, pair_counts: pl.Series) -> list[pl.DataFrame]:
    """Split `spans` into partitions of about `_MAX_PAIR_COUNT` span-row pairs, to bound memory."""
    partition = pair_counts.cast(pl.Int64).cum_sum() // _MAX_PAIR_COUNT
    return spans.with_columns(partition=partition).partition_by("partition")


def _build_code_table(used_codes: pl.Series, codes: pl.DataFrame) -> pl.DataFrame:
    """Return the canonical code, variable name, role and unit of each of `used_codes`, computed once per code.

    Birth, death and sex codes are omitted, because they are not events.
    """
    code = pl.col("code")
    item_id = pl.coalesce(code.str.extract(_MEASUREMENT_CODE), code.str.extract(_INFUSION_CODE))
    canonical_code = pl.coalesce("mimic/" + item_id, code)
    role = pl.coalesce(pl.when(code.str.contains(pattern)).then(pl.lit(name)) for name, pattern in _ROLE_CODES.items())
    events = used_codes.to_frame().filter(~code.str.contains(BIRTH_OR_DEATH_PATTERN), ~code.str.contains(SEX_PATTERN))
    return events.join(codes, on="code", how="left").select(
        "code",
        canonical_code=canonical_code,
        variable=pl.coalesce("description", canonical_code),
        role=role.fill_null(""),
        code_unit=code.str.extract(_MEASUREMENT_CODE, 2).replace("UNK", None),
    )


def _drop_invalid_doses(rows: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
    """Drop the medication rows whose code records no administered dose, and duplicate doses."""
    is_medication = pl.col("role") == "medication"
    non_dose_codes = [code for code in rows.filter(is_medication)["code"].unique() if not _is_dose_code(code)]
    valid_rows = rows.filter(~pl.col("code").is_in(non_dose_codes))
    dropped["medication rows whose status is stopped or not given"] += len(rows) - len(valid_rows)
    doses = valid_rows.filter(is_medication)
    is_date = pl.col("time") == pl.col("time").dt.truncate("1d")
    distinct_doses = doses.filter(pl.struct(pl.all()).is_first_distinct() | is_date.fill_null(False))
    dropped["duplicate doses"] += len(doses) - len(distinct_doses)
    return pl.concat([valid_rows.filter(~is_medication), distinct_doses])


def _is_dose_code(code: str) -> bool:
    """Return whether `code` records an administered dose.

    Its form is `MEDICATION//NAME`, `MEDICATION//NAME//STATUS`, or `MEDICATION//START//NAME` (also `STOP` and `END`).
    """
    _, first, *rest = code.split("//")
    status = first if first.upper() in ("START", "STOP", "END") else "".join(rest[-1:])
    return status.upper() != "END" and classify_status(status) in ("given", "unknown")


def _pair_infusions(rows: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
    """Merge each infusion's start and end rows by `order_id`. An unpaired end row is a dose given at that time.

    A drug's start row also gives its rate. Rows without an `order_id` are not paired by time, because the pairing
    would depend on later rows.
    """
    key = ["subject_id", "canonical_code", "order_id"]
    starts, ends = (
        rows.filter(role=role).sort("time", "numeric_value").with_columns(rank=pl.int_range(pl.len()).over(key))
        for role in ("start", "end")
    )
    start_time = pl.when(pl.col("start_time") <= pl.col("time")).then("start_time")
    doses = ends.join(
        starts.select(*key, "rank", start_time="time", rate="numeric_value", rate_unit="unit"),
        on=[*key, "rank"],
        how="left",
    )
    doses = doses.with_columns(time=pl.coalesce(start_time, "time"), end=pl.when(start_time.is_not_null()).then("time"))
    dropped["infusion start rows with no matching end row"] += len(starts) - doses["end"].count()
    is_drug_rate = pl.col("end").is_not_null() & pl.col("rate").is_not_null() & pl.col("rate_unit").is_not_null()
    rates = doses.filter(is_drug_rate, ~_IS_FLUID.fill_null(False), pl.col("numeric_value") > 0)
    rates = rates.with_columns(role=pl.lit("rate"), numeric_value="rate", unit="rate_unit")
    other_rows = rows.filter(~pl.col("role").is_in(["start", "end"]))
    return pl.concat([other_rows, doses, rates], how="diagonal").drop("rank", "start_time", "rate", "rate_unit")


def _add_procedure_intervals(rows: pl.DataFrame) -> pl.DataFrame:
    """Add an interval from each procedure's start row to the next end row of its item. Both rows remain events."""
    procedures = rows.filter(role="procedure").drop_nulls("time").sort("time")
    procedures = procedures.with_columns(canonical_code="mimic/" + pl.col("code").str.extract(_PROCEDURE_CODE, 2))
    is_start, key = pl.col("code").str.extract(_PROCEDURE_CODE) == "START", ["subject_id", "canonical_code"]
    intervals = (
        procedures.filter(is_start)
        .drop("end")
        .join_asof(
            procedures.filter(~is_start).select(*key, end="time"),
            left_on="time",
            right_on="end",
            by=key,
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
    )
    name = pl.when(pl.col("variable") == pl.col("code")).then("canonical_code").otherwise("variable")
    # A procedure with no end row is still running, and must look the same at a cut-off as one that ends later.
    intervals = intervals.with_columns(role=pl.lit("interval"), variable=name, end=pl.coalesce("end", MAX_TIME))
    return pl.concat([rows, intervals.drop("numeric_value", "text_value")], how="diagonal")


def _drop_valueless_items(rows: pl.DataFrame, dropped: Counter[str]) -> pl.DataFrame:
    role, value = pl.col("role"), pl.col("numeric_value")
    is_valid_item = _HAS_VALUE & value.ne_missing(PLACEHOLDER_VALUE)
    valid_rows = rows.filter((role != "item") | is_valid_item, (role != "end") | (value > 0))
    dropped["MIMIC items with no value, no amount or a placeholder"] += len(rows) - len(valid_rows)
    return valid_rows


def _add_kinds(rows: pl.DataFrame) -> pl.DataFrame:
    """Add each row's event `kind`, and take its `unit` from the code if the code has one."""
    role = pl.col("role")
    kind = pl.coalesce(
        pl.when(pl.col("time").is_null()).then(pl.lit("static")),
        pl.when(role.is_in(["diagnosis", "medication", "rate"])).then(role),
        pl.when(role == "interval").then(pl.lit("procedure")),
        pl.when((role == "end") & _IS_FLUID).then(pl.lit("input")),
        pl.when(role == "end").then(pl.lit("medication")),
        pl.when(_HAS_VALUE).then(pl.lit("measurement")),
        pl.lit("event"),
    )
    return rows.with_columns(kind=kind, unit=pl.coalesce("code_unit", "unit"))


def _add_known_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the column `known`: the day's end for rows that MIMIC dates to midnight, or discharge for billing codes."""
    is_date_only = pl.col("role").is_in(["billed", "outpatient"]) & pl.col("time").is_not_null()
    discharges = select_code_times(rows, "HOSPITAL_DISCHARGE", "discharge")
    dated_rows = join_next_time(rows.filter(is_date_only), "time", discharges)
    coding_time = pl.when(pl.col("role") == "billed").then("discharge")
    dated_rows = dated_rows.with_columns(known=pl.max_horizontal(move_midnight_to_day_end(pl.col("time")), coding_time))
    return pl.concat([rows.filter(~is_date_only), dated_rows.drop("discharge")], how="diagonal")
