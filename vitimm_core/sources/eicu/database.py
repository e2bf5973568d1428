"""Reads eICU's tables, whose times are offsets in minutes from unit admission."""

from collections.abc import Iterator

import polars as pl

from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.table_directory import TableDirectory
from vitimm_core.sources.readers.typed_columns import Columns

STAY_ID = "patientunitstayid"


class Database(TableDirectory[ReaderOptions]):
    """A directory of eICU tables."""

    def iter_timed_rows(
        self, name: str, offset_column: str, columns: Columns, entry_column: str | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield chunks with `stay_id`, `hours`, `known_hours` and `columns`.

        `known_hours` is the later of the offsets in `offset_column` and `entry_column`, in hours.
        """
        offset_columns: Columns = dict.fromkeys(filter(None, (offset_column, entry_column)), "number")
        conditions = {
            f"{name} rows with no stay or no offset": pl.all_horizontal(pl.col("stay_id", "hours").is_not_null())
        }
        for chunk in self.iter_chunks(name, {STAY_ID: "id", **offset_columns, **columns}):
            rows = chunk.rename({STAY_ID: "stay_id"}).with_columns(
                hours=convert_to_hours(pl.col(offset_column)),
                known_hours=convert_to_hours(pl.max_horizontal(*offset_columns)),
            )
            yield self.filter_rows(rows, conditions)


def convert_to_hours(minutes: pl.Expr) -> pl.Expr:
    """Return `minutes` / 60, correctly rounded: polars would multiply by the reciprocal of a constant divisor."""
    return minutes / (minutes * 0 + 60)


def format_code(table_name: str, item: pl.Expr) -> pl.Expr:
    """Return the event code `eicu/TABLE/ITEM`. `|` separates candidate codes, so it is replaced in `item`."""
    return f"eicu/{table_name}/" + item.str.replace_all("|", "/", literal=True)


def select_events(rows: pl.DataFrame, *names: str, **columns: pl.Expr) -> pl.DataFrame:
    """Return the stay and times of `rows`, with the event columns `names` and `columns`."""
    return rows.select("stay_id", "hours", "known_hours", *names, **columns)
