"""Options that resolve ambiguous encodings, numbers and timestamps in a table."""

import codecs
from typing import Literal
from zoneinfo import available_timezones

from pydantic import BaseModel, Field, field_validator


class ReaderOptions(BaseModel):
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(default=None, description="How to read 01/02/2024.")
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark, as in 1,234.")
    timezone: str | None = Field(default=None, description="The time zone of timestamps without an offset.")
    encoding: str = Field(default="utf-8", description="The encoding of the files that are not UTF-8: cp1252, etc.")

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str | None) -> str | None:
        if timezone is not None and timezone not in available_timezones():
            raise ValueError(f"'{timezone}' is not a known time zone. Use one such as Europe/Berlin or UTC")
        return timezone

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a known encoding. Use one such as cp1252") from None
        return codecs.lookup(encoding).name
