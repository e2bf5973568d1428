"""A text-only modality: the latest studies of kind `note`, which have a text and need no file."""

from pydantic import BaseModel, PositiveInt

from vitimm_core import Stay, hookimpl


class Options(BaseModel):
    latest: PositiveInt = 2


@hookimpl
def load(stay: Stay, options: Options) -> list[str] | None:
    notes = [study.text for study in stay.studies if study.kind == "note" and study.text]
    return notes[-options.latest :] or None


@hookimpl
def describe(data: list[str]) -> str:
    """List the newest note first, because the text encoder truncates a long text at its end."""
    return f"Notes: {' '.join(reversed(data))}"
