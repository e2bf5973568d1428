"""Print the requirements of `make test-py312`: the given pyproject.toml files' libraries, at a GPU image's versions."""

import re
import sys
import tomllib
from pathlib import Path

PINNED_VERSIONS = {"torch": "==2.11.*", "transformers": "==5.17.*"}

names = {"pytest"}
for path in map(Path, sys.argv[1:]):
    requirements = tomllib.loads(path.read_text(encoding="utf-8"))["project"]["dependencies"]
    names |= {re.split(r"[^\w.-]", requirement)[0] for requirement in requirements}
for name in sorted(names):
    if not name.startswith("vitimm"):  # these come from the checkout; on PyPI the names could be anyone's
        print(name + PINNED_VERSIONS.get(name, ""))
