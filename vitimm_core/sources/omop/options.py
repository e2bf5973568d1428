"""The options of the OMOP source."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.stay_options import StayOptions


class Options(ReaderOptions, StayOptions):
    SOURCE_NAME = "omop"

    concept_table: Path | None = Field(default=None, description="The table CONCEPT, or the directory that has it.")
    midnight: Literal["auto", "date", "time"] = Field(default="auto", description="What a time of 00:00:00 means.")
