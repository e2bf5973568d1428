"""Upper limits on the size of inputs. Each is well above real use; docs/promises.md lists them."""

from os import PathLike
from typing import Literal

from vitimm_core.errors import BadFile

Quantity = Literal[
    "pixels", "frames", "images", "features", "samples", "cut-offs", "variables", "characters", "unpacked bytes"
]

LIMITS: dict[Quantity, int] = {
    "pixels": 80_000_000,  # of one image or frame
    "frames": 5_000,  # of one cine
    "images": 256,  # or charts, vectors or texts, of one modality of one stay
    "features": 16_384,  # of one vector
    "samples": 2_000_000_000,  # of one record, over all its signals
    "cut-offs": 20_000_000,  # of all stays together
    "variables": 1_024,  # series of one chart
    "characters": 1_000_000,  # of one report or description
    "unpacked bytes": 8 * 2**30,  # of one archive, workbook or table that is read into memory
}


def check_limit(quantity: Quantity, count: int, where: str | PathLike[str]) -> None:
    """Raise `BadFile` for the input `where` if `count` exceeds the limit on `quantity`. Call it before decoding."""
    if count > LIMITS[quantity]:
        raise BadFile(where, f"it has {count:,} {quantity}, and the limit is {LIMITS[quantity]:,}.")
