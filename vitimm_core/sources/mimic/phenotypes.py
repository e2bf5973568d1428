"""Maps ICD codes to the benchmark's 25 phenotypes, which `phenotypes.toml` defines."""

import tomllib
from pathlib import Path

PHENOTYPES_PATH = Path(__file__).with_suffix(".toml")

_DEFINITIONS = tomllib.loads(PHENOTYPES_PATH.read_text("utf-8"))
PHENOTYPES = _DEFINITIONS["phenotypes"]
_PHENOTYPE_BY_PREFIX: dict[tuple[str, int], str | None] = {
    (prefix, version): name
    for name, category in [*PHENOTYPES.items(), (None, _DEFINITIONS["excluded"])]
    for version in (9, 10)
    for prefix in category[f"icd{version}"].split()
}


def find_phenotype(code: str, version: int) -> str | None:
    """Return the phenotype of an ICD `code` without its dot, or None. `version` is 9 or 10; some codes are in both.

    The longest matching prefix wins, so a code that is newer than HCUP's tables takes its parent's phenotype.
    """
    keys = ((code[:length], version) for length in range(len(code), 2, -1))
    return next((_PHENOTYPE_BY_PREFIX[key] for key in keys if key in _PHENOTYPE_BY_PREFIX), None)
