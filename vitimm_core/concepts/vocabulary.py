"""The concepts that variables are mapped to, and their codes in each code system. The data is in `data/`."""

import hashlib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from vitimm_core.concepts.names import normalize_concept_name
from vitimm_core.errors import UserError, make_unknown_name_error

DATA_DIRECTORY = Path(__file__).parent / "data"
VOCABULARY_VERSION = 1
"""Identifies what the built-in concepts mean. A run stores it, and tests/test_vocabulary_version.py pins it."""
NO_CONCEPT = "none"
"""The value of `--concept` that leaves a variable unmapped."""


class Concept(BaseModel, frozen=True, extra="forbid"):
    """One measurement or drug, with the unit to which its values are converted."""

    id: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    name: str
    unit: str = ""
    """For a drug, the unit of an amount."""
    range: tuple[float, float] | None = None
    """The plausible values, inclusive. Any other is masked."""
    typical: tuple[float, float] | None = None
    """Where a cohort's median lies, if that is narrower than `range`. It reveals an unstated unit."""
    names: list[str] = []
    """Further names that mean this concept."""
    unit_names: list[str] = []
    """Names that mean it only with a stated, convertible unit: "neutrophils" is a count or a percentage."""
    molar_names: list[str] = []
    """Names that mean it only with a molar unit: a mole of urea is a mole of urea nitrogen, but a gram is not."""
    similar_names: list[str] = []
    """Names that may mean it, for which it is only suggested."""
    loinc: list[str] = []
    codes: list[str] = []
    """Further codes, as SYSTEM/CODE."""
    molar_mass: float | None = Field(None, gt=0)
    """In g/mol, of the species that the mass unit counts."""
    valence: int | None = Field(None, gt=0)
    """Equivalents per mole."""
    conversions: dict[str, float | tuple[float, float]] = {}
    """For a unit that no rule converts: the factor, or (factor, offset), that gives `unit`."""
    mixed_units: list[str] = []
    """Units that staff confuse, and whose plausible ranges do not overlap. An implausible value is tried in each."""
    words: dict[str, float] = {}
    """The value of each worded result, in lower case. For an indicator, `*` stands for any other text."""
    suffixes: list[str] = []
    """Annotations after a number, in lower case, that do not change it: `t` in the coma score 10T."""
    parts: tuple[str, str] | None = None
    """The ids of the two concepts in a result such as 120/80."""
    is_indicator: bool = False
    """Whether the value is 1 or 0. An event with no value is 1."""
    drug_class: str = ""
    """Such as `antibiotic` or `vasopressor`; empty for a measurement."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if any(bounds and not bounds[0] < bounds[1] for bounds in (self.range, self.typical)):
            raise ValueError("range and typical must be increasing")
        return self


class CodeSystem(BaseModel, frozen=True, extra="forbid"):
    """The file `data/codes/SYSTEM.toml`. If SYSTEM is a source, its variables' names are codes too."""

    is_exhaustive: bool = False
    """Whether a measurement with an unlisted code has no concept, whatever its name: "Glucose" may be of urine."""
    lists_drugs: bool = False
    """Whether `is_exhaustive` holds for drugs too, because an unlisted code with a drug's name may be its diluent."""
    concepts: dict[str, list[str | int]] = {}
    """The codes of each concept id."""
    units: dict[str, str] = {}
    """By code, the true unit, where the data states none or a wrong one."""
    fallbacks: dict[str, str] = {}
    """By code, the concept of the values that are implausible for the code's own concept."""


@dataclass(frozen=True)
class Vocabulary:
    concepts: dict[str, Concept]
    code_systems: dict[str, CodeSystem]

    def extend(self, definitions: Mapping[str, Mapping[str, Any]]) -> "Vocabulary":
        """Return a copy with the user's `definitions` by concept id. Lists and tables add to a built-in concept's."""
        concepts = {key: concept for key, concept in self.concepts.items() if key not in definitions}
        for key, values in definitions.items():
            fields: dict[str, Any] = {"id": key, "name": key} | dict(self.concepts.get(key) or ())
            for name, value in values.items():
                if isinstance(fields.get(name), list) and isinstance(value, list):
                    value = [*fields[name], *value]
                elif isinstance(fields.get(name), dict) and isinstance(value, dict):
                    value = fields[name] | value
                fields[name] = value
            try:
                concepts[key] = Concept(**fields)
            except ValidationError as error:
                causes = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
                raise UserError(f"[vocabulary.{key}] is invalid ({causes}). See docs/concepts.md.") from error
            if key in self.concepts and concepts[key].unit != self.concepts[key].unit:
                unit = self.concepts[key].unit
                raise UserError(f"[vocabulary.{key}] cannot change the unit {unit}. Add yours to its conversions.")
        for part in {part for concept in concepts.values() for part in concept.parts or ()} - concepts.keys():
            raise make_unknown_name_error("concept", part, concepts, "`parts` takes two concept ids.")
        return Vocabulary(concepts, self.code_systems)

    @cached_property
    def concepts_by_name(self) -> dict[str, Concept]:
        """By `normalize_concept_name` of each id and name. A user's definition comes last, so it takes precedence."""
        return {
            normalize_concept_name(name): concept
            for concept in self.concepts.values()
            for name in (concept.id, concept.name, *concept.names)
        }

    @cached_property
    def concepts_by_code(self) -> dict[str, Concept]:
        """By case-folded SYSTEM/CODE."""
        concepts = {
            f"{system_name}/{code}".casefold(): self.concepts[key]
            for system_name, system in self.code_systems.items()
            for key, codes in system.concepts.items()
            for code in codes
        }
        for concept in self.concepts.values():
            codes = (*(f"loinc/{code}" for code in concept.loinc), *concept.codes)
            concepts |= dict.fromkeys(map(str.casefold, codes), concept)
        return concepts

    def find_concept(self, name: str) -> Concept | None:
        """Return the concept whose id or usual name is `name`, or None."""
        return self.concepts.get(name) or self.concepts_by_name.get(normalize_concept_name(name))

    def list_drugs(self, drug_class: str) -> list[str]:
        """Return the ids of the drugs in `drug_class`."""
        return [key for key, concept in self.concepts.items() if concept.drug_class == drug_class]


@cache
def load_vocabulary() -> Vocabulary:
    """Return the built-in vocabulary."""
    definitions = read_data_file("bedside.toml") | read_data_file("laboratory.toml")
    for drug_class, drugs in read_data_file("drugs.toml").items():
        definitions |= {key: values | {"drug_class": drug_class} for key, values in drugs.items()}
    systems = {path.stem: CodeSystem(**read_data_file(path)) for path in sorted(DATA_DIRECTORY.glob("codes/*.toml"))}
    concepts = {key: Concept(id=key, **values) for key, values in definitions.items()}
    return Vocabulary(concepts, systems | {"loinc": CodeSystem(is_exhaustive=True)})


def find_concept(name: str) -> Concept | None:
    """Return the built-in concept whose id or usual name is `name`, or None."""
    return load_vocabulary().find_concept(name)


def read_data_file(path: str | Path) -> dict[str, Any]:
    return tomllib.loads((DATA_DIRECTORY / path).read_text(encoding="utf-8"))


@cache
def hash_vocabulary() -> str:
    """Return a hash of the data files and of the code that applies them."""
    paths = sorted([*DATA_DIRECTORY.rglob("*.toml"), *DATA_DIRECTORY.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
