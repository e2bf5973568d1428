"""The options of the `tables` source."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from vitimm_core.sources.readers.options import ReaderOptions

FILE_OPTIONS = ("stays", "events", "doses")


class TableOptions(ReaderOptions):
    """The options that apply to files and to DataFrames."""

    variables: str | None = Field(default=None, description="The columns of a wide table to read: hr,temp.")
    given: str | None = Field(default=None, description="Further statuses that mean a dose was given: A,B.")
    study_kind: str | None = Field(default=None, description="The kind of all studies, if no column has it: cxr.")


class DirectoryOptions(TableOptions):
    """Adds the options that name files, relative to the data directory. `FILE.xlsx:SHEET` is a worksheet."""

    stays: str | None = Field(default=None, description="The file of the stays, if it has another name.")
    events: list[str] = Field(default=[], description="A further file of events. Repeat it for several.")
    doses: list[str] = Field(default=[], description="A file of events that are all medications.")

    @field_validator(*FILE_OPTIONS, mode="before")
    @classmethod
    def _convert_file_names(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, str | PathLike):
            return str(value) if info.field_name == "stays" else [str(value)]
        return [str(name) for name in value] if isinstance(value, list | tuple) else value


def map_file_names(options: Mapping[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Return `options`, a dump of `DirectoryOptions`, with `convert` applied to each file name."""
    return dict(options) | {
        name: convert(value) if isinstance(value, str) else list(map(convert, value))
        for name, value in options.items()
        if name in FILE_OPTIONS and value
    }
