"""A modality with half of the variables, selected by a checksum of their names."""

from zlib import crc32

from pydantic import BaseModel

from vitimm_core import Chart, Stay, hookimpl

PRESETS = {"small": {"panel": [16, 16]}}


class Options(BaseModel):
    half: int = 0


@hookimpl
def load(stay: Stay, options: Options) -> Chart | None:
    keep_mask = [crc32(name.encode()) % 2 == options.half for name in stay.events["variable"].to_numpy()]
    return Chart.from_events(stay.events[keep_mask]) if any(keep_mask) else None


@hookimpl
def render(data: Chart) -> Chart:
    return data
