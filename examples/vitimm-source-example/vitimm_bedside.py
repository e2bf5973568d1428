"""A ViTiMM source for a fictional monitor, which exports one `<stay>.bedside.json` for each stay."""

import json
from pathlib import Path

import pandas as pd
from pydantic import BaseModel, Field

from vitimm_core import BadFile, Request, Tables


class Options(BaseModel):
    delay: float = Field(0, ge=0, description="Minutes until a reading reaches the chart.")


def recognise(path: Path) -> bool:
    """Return whether the directory `path` has this source's layout."""
    return any(path.glob("*.bedside.json"))


def files(request: Request) -> list[Path]:
    """Return the files that `read` depends on."""
    return sorted(request.path.glob("*.bedside.json"))


def read(request: Request) -> Tables:
    stays, events = [], []
    for path in files(request):
        stay_id = path.name.removesuffix(".bedside.json")
        try:
            export = json.loads(path.read_bytes())
            stays.append((stay_id, export["patient"], export["age"], export["died"]))
            events += [(stay_id, minute / 60, name, value) for minute, name, value in export["readings"]]
        except (ValueError, KeyError, TypeError) as error:
            raise BadFile(path, f"it is not a monitor export ({error!r}). Export it again.") from error
    stay_table = pd.DataFrame(stays, columns=["stay_id", "subject_id", "age", "died"])
    event_table = pd.DataFrame(events, columns=["stay_id", "hours", "variable", "value"])
    return Tables(
        stays=stay_table.drop(columns="died"),  # every remaining column is an input of the model
        events=event_table.assign(known_hours=event_table["hours"] + request.options.delay / 60),
        labels=stay_table[["stay_id", "died"]],
        tasks={"mortality": ["died"]},
    )
