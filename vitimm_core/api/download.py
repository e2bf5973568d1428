"""`vitimm download`"""

from pathlib import Path

from vitimm_core.api.arguments import StrPath
from vitimm_core.sources.download import download_dataset


def download(name: str, out: StrPath | None = None, mirror: str | None = None) -> Path:
    """Download the open dataset `name` to the directory `out` (by default ./NAME), verify it, and print its licence.

    `mirror` is a URL that replaces the publisher's. Return the directory.
    """
    return download_dataset(name, Path(out or name), mirror)
