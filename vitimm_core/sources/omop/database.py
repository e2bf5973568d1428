"""The conventions for dates that all OMOP tables share."""

import polars as pl

from vitimm_core.sources.omop.options import Options
from vitimm_core.sources.readers.table_directory import TableDirectory
from vitimm_core.sources.readers.typed_columns import Columns


class Database(TableDirectory[Options]):
    """A directory of OMOP tables."""

    def is_midnight(self, time: pl.Expr) -> pl.Expr:
        """Return whether `time` is the start of a local day. With `--timezone`, the readers return UTC."""
        if self.options.timezone:
            time = time.dt.replace_time_zone("UTC").dt.convert_time_zone(self.options.timezone)
        return (time.dt.time() == pl.time(0)).fill_null(False)


def list_time_columns(prefix: str) -> Columns:
    """Return the columns `PREFIX_datetime` and `PREFIX_date`. A table may have either."""
    return {f"{prefix}_datetime?": "timestamp", f"{prefix}_date?": "timestamp"}


def coalesce_time(prefix: str) -> pl.Expr:
    """Return the time in `list_time_columns(prefix)`. A row that has only a date is at midnight."""
    return pl.coalesce(f"{prefix}_datetime", f"{prefix}_date")
