"""The options that select admissions and ICU stays in a health record."""

from dataclasses import replace
from shlex import quote
from typing import ClassVar

from pydantic import BaseModel, Field, field_validator

from vitimm_core.console import print_message
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import IngestOptions
from vitimm_core.sources.request import Request

_INHERITED_OPTIONS = ("icu", "admission", "midnight")


class StayOptions(BaseModel):
    SOURCE_NAME: ClassVar[str]

    icu: str = Field(default="auto", description="Codes or names of ICUs, with commas; none for whole admissions.")
    admission: str = Field(default="auto", description="Codes of the visits that are admissions, with commas.")

    @field_validator("icu", "admission", mode="before")
    @classmethod
    def _join_terms(cls, terms: object) -> str:
        return ",".join(map(str, terms)) if isinstance(terms, list | tuple) else str(terms)


def record_answers(dataset: PreparedDataset, request: Request) -> PreparedDataset:
    """Return `dataset` with the `_INHERITED_OPTIONS` of `request` in its manifest.

    Their values are one format's codes, so each key is `SOURCE.OPTION`. Only `--icu none` applies to any source.
    """
    values = request.options.model_dump(include=set(_INHERITED_OPTIONS), exclude_defaults=True)
    options = {"icu": values.pop("icu")} if values.get("icu") == "none" else {}
    options |= {f"{request.options.SOURCE_NAME}.{name}": value for name, value in values.items()}
    ingest_options = dataset.manifest.ingest_options
    update = {"options": ingest_options.options | options}
    return dataset.replace_manifest(ingest_options=ingest_options.model_copy(update=update))


def inherit_answers(request: Request, run_ingest_options: IngestOptions) -> Request:
    """Return `request` with the options that `record_answers` stored in the run as its defaults."""
    options, stored = request.options, run_ingest_options.options
    values = {
        name: value
        for name in _INHERITED_OPTIONS
        if name in type(options).model_fields and name not in options.model_fields_set
        if (value := stored.get(f"{options.SOURCE_NAME}.{name}", stored.get(name)))
    }
    if flags := " ".join(f"--{name} {quote(str(value))}" for name, value in values.items()):
        effect = ", so each hospital admission is a stay" if values.get("icu") == "none" else ", which applies here too"
        print_message(f"The run was trained with {flags}{effect}. The value auto restores an option's default.")
    return replace(request, options=options.model_copy(update=values))
