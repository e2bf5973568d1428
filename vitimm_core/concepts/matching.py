"""Decides the concept and the conversion of one variable, from its name, codes, unit and kind alone."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel

from vitimm_core.concepts.conversion import Conversion, find_conversion, is_molar_unit
from vitimm_core.concepts.names import normalize_concept_name, normalize_name, split_words
from vitimm_core.concepts.orders import is_systemic_order, is_vasoactive, may_be_combination, split_order
from vitimm_core.concepts.units import is_blank_unit, is_rate_unit
from vitimm_core.concepts.vocabulary import NO_CONCEPT, Concept, Vocabulary, load_vocabulary
from vitimm_core.errors import make_unknown_name_error

DRUG_KINDS = ("medication", "input", "rate")
UNMAPPED_KINDS = ("diagnosis", "fact", "fact_update", "static")
_MAX_NAME_LENGTH = 200
_MAX_UNIT_WORD_COUNT = 3
_MIN_SIMILARITY = 0.85
_OTHER_QUANTITY = re.compile(
    r"\b(urin\w*|csf|fluid|pleural|ascites|stool|gastric|site|location|source|method|mode|device|goal|target|alarm"
    r"|humidifier|clearance|ratio)\b"
)
"""Beside a concept's name, a word for another specimen, or for an attribute of the measurement."""


class ConceptAnswers(BaseModel, frozen=True):
    """What is stated about the variables, beyond the data. A dataset and a run store it."""

    concepts: dict[str, str] = {}
    """`--concept`: by variable, a concept's id or name, or `NO_CONCEPT`."""
    units: dict[str, str] = {}
    """`--unit`: by variable, the unit of the events that state none, or one that cannot be converted."""
    vocabulary: dict[str, dict[str, Any]] = {}
    """The user's definitions, by concept id."""
    unmapped: list[str] = []
    """The variables whose usual name is not trusted, because of their values in the training data."""
    inferred_units: dict[str, str] = {}
    """Like `units`: the one unit that the training data states for a variable, for its events that state none."""
    assumed_units: dict[str, str] = {}
    """From `--same-unit` at prediction: by concept id, the unit of all its events."""

    def merge(self, other: "ConceptAnswers") -> "ConceptAnswers":
        """Return these answers, overridden by `other`, from which alone the inferred fields come."""
        tables = {
            name: dict({normalize_name(item[0]): item for item in (*old.items(), *new.items())}.values())
            for name, old, new in (("concepts", self.concepts, other.concepts), ("units", self.units, other.units))
        }
        return other.model_copy(update=tables | {"vocabulary": self.vocabulary | other.vocabulary})


@dataclass(frozen=True)
class Match:
    """How one variable is read. Without a `concept`, its values keep their unit."""

    concept: Concept | None = None
    conversion: Conversion | None = None
    """None for a drug whose unit cannot be converted."""
    basis: str = ""
    """What gave the concept: `answer`, `code` or `name`."""
    unit: str = ""
    """The unit in which the values are read. It is empty if nothing states one."""
    fallback: Concept | None = None
    """See `CodeSystem.fallbacks`."""
    candidate: Concept | None = None
    """The concept that was rejected, because `unit` cannot be converted."""


class ConceptMatcher:
    """Matches variables to the vocabulary. It never reads a value, so no stay affects another."""

    def __init__(self, answers: ConceptAnswers, source_name: str = "") -> None:
        self.answers, self.source_name = answers, source_name
        vocabulary = load_vocabulary()
        self.vocabulary: Vocabulary = vocabulary.extend(answers.vocabulary) if answers.vocabulary else vocabulary
        self._units = {normalize_name(name): unit for name, unit in answers.units.items()}
        self._inferred_units = {normalize_name(name): unit for name, unit in answers.inferred_units.items()}
        self._unmapped_keys = set(map(normalize_name, answers.unmapped))
        self._concepts: dict[str, Concept | None] = {}
        for name, target in answers.concepts.items():
            self._concepts[normalize_name(name)] = concept = self.vocabulary.find_concept(target)
            if concept is None and target.casefold() != NO_CONCEPT:
                advice = f"--concept takes NAME=CONCEPT or NAME={NO_CONCEPT}; docs/concepts.md shows how to add one."
                raise make_unknown_name_error("concept", target, self.vocabulary.concepts, advice)

    def find_concept(self, name: str) -> Concept | None:
        """Return the concept that a user means by `name`: an answer of `--concept`, an id or a usual name."""
        return self._concepts.get(normalize_name(name), self.vocabulary.find_concept(name))

    def match_variable(self, name: str, code: str, unit: str, kind: str) -> Match:
        """`code` holds any number of SYSTEM/CODE, joined by `|`."""
        key, unit = normalize_name(name), "" if is_blank_unit(unit) else unit
        given_unit = self._units.get(key, "")
        if kind in UNMAPPED_KINDS or len(name) > _MAX_NAME_LENGTH:
            return Match(unit=unit)
        if key in self._concepts:
            concept = self._concepts[key]
            match = Match(concept, basis="answer", unit=unit or self._split_unit(name, concept))
        elif key in self._unmapped_keys and not given_unit:
            match = Match(unit=unit)
        else:
            match = self._match_code(name, code, unit, kind) or self._match_name(name, unit or given_unit, kind)
        concept, unit = match.concept, match.unit or given_unit
        if concept is None:
            return Match(unit=unit)
        if not unit and match.basis != "code":
            unit = self._inferred_units.get(key, "")
        unit = self.answers.assumed_units.get(concept.id, unit)
        if concept.is_indicator or not (unit or concept.drug_class):
            return replace(match, conversion=Conversion(concept.unit), unit=unit)
        for candidate_unit in filter(None, (unit, given_unit)):
            if conversion := find_conversion(candidate_unit, concept):
                return replace(match, conversion=conversion, unit=candidate_unit)
        return replace(match, unit=unit) if concept.drug_class else Match(unit=unit, candidate=concept)

    def suggest_concept(self, name: str) -> Concept | None:
        """Return a measurement that the unmapped variable `name` may be."""
        key, concepts = normalize_concept_name(name), self._suggestions_by_name
        if key in concepts:
            return concepts[key]
        keys = self._find_close_names(key) if len(key) > 4 else []
        if not _OTHER_QUANTITY.search(split_words(name)):
            words = re.split(r"[\W_]+", name)
            # The second form is a LOINC name, such as `Creatinine [Moles/volume] in Serum or Plasma`.
            parts = words if len(words) == 2 else re.split(r"[(\[]| by | in ", name)[:1]
            keys += [part for part in map(normalize_concept_name, parts) if part in concepts]
        return concepts[keys[0]] if keys else None

    def _find_close_names(self, key: str) -> list[str]:
        """Return at most one name. Shared characters bound difflib's ratio, which excludes most names at once."""
        names, counts, lengths = self._suggestion_character_counts
        bounds = 2 * np.minimum(counts, _count_characters(key)).sum(axis=1) / (lengths + len(key))
        return get_close_matches(key, names[bounds >= _MIN_SIMILARITY].tolist(), 1, _MIN_SIMILARITY)

    @cached_property
    def _suggestion_character_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts = np.array(list(map(_count_characters, self._suggestions_by_name)))
        return np.array(list(self._suggestions_by_name)), counts, counts.sum(axis=1)

    def suggest_drug(self, name: str) -> Concept | None:
        """Return the drug that the order `name` names, if only an unknown word prevents the match."""
        drug = self._find_named_drug(name)
        return None if self._find_drug(name) else drug

    def _match_code(self, name: str, code: str, unit: str, kind: str) -> Match | None:
        """Return None if the codes decide nothing. The first listed code counts."""
        codes, systems = [*filter(None, code.split("|")), f"{self.source_name}/{name}"], self.vocabulary.code_systems
        has_unlisted_code = False
        for item in codes:
            system_name, _, value = item.partition("/")
            system = systems.get(system_name)
            if concept := self.vocabulary.concepts_by_code.get(item.casefold()):
                if is_vasoactive(concept) and not is_systemic_order(split_order(name), concept):
                    return Match(unit=unit)  # an ingredient's code does not state the route
                if system is None:
                    return Match(concept, basis="code", unit=unit)
                fallback = self.vocabulary.concepts.get(system.fallbacks.get(value, ""))
                return Match(concept, basis="code", unit=system.units.get(value, unit), fallback=fallback)
            if system and system.is_exhaustive and item is not codes[-1] and value != "0":
                has_unlisted_code |= kind not in DRUG_KINDS or system.lists_drugs
        return Match(unit=unit) if has_unlisted_code else None

    def _match_name(self, name: str, unit: str, kind: str) -> Match:
        if kind in DRUG_KINDS:
            drug = self._find_drug(name)
            return Match(drug, basis="name", unit=unit or self._split_unit(name, drug))
        for stem, suffix in ((name, ""), *_list_unit_splits(name)):
            key = normalize_concept_name(stem)
            for concept, needs_unit, needs_molar_unit in self._candidates_by_name.get(key, ()):
                stated_unit = unit or suffix
                if (suffix and not find_conversion(suffix, concept)) or (needs_unit and not stated_unit):
                    continue
                if concept.is_indicator and stated_unit:
                    continue  # such as the volume that dialysis removed
                if concept.drug_class and not is_rate_unit(stated_unit):
                    continue  # a measurement that is named after a drug is its concentration
                if needs_molar_unit and not is_molar_unit(stated_unit):
                    continue
                if not needs_unit or find_conversion(stated_unit, concept):
                    return Match(concept, basis="name", unit=stated_unit)
        return Match(unit=unit)

    def _split_unit(self, name: str, concept: Concept | None) -> str:
        """Return the unit of `concept` with which `name` ends, as in `creatinine_umol_l`; or an empty string."""
        suffixes = [suffix for _, suffix in _list_unit_splits(name) if concept and find_conversion(suffix, concept)]
        is_strength = bool(concept and concept.drug_class and re.search(r"\d", name))
        return suffixes[-1] if suffixes and not is_strength else ""

    def _find_drug(self, name: str) -> Concept | None:
        """Like `_find_named_drug`, but None if the order may have a second ingredient."""
        drug = self._find_named_drug(name)
        return None if drug and may_be_combination(self._drug_pattern.sub("", split_order(name)), drug) else drug

    def _find_named_drug(self, name: str) -> Concept | None:
        """Return the one drug that a free-text order names, unless its route is not systemic."""
        words = split_order(name)
        # After another word, an electrolyte's name is a salt: dexamethasone sodium phosphate.
        matches = ((self._drugs_by_phrase[match[0]], match.start()) for match in self._drug_pattern.finditer(words))
        drug_ids = {drug.id for drug, start in matches if not (start and drug.drug_class == "electrolyte")}
        drug = self.vocabulary.concepts[drug_ids.pop()] if len(drug_ids) == 1 else None
        return drug if drug and is_systemic_order(words, drug) else None

    @cached_property
    def _candidates_by_name(self) -> dict[str, list[tuple[Concept, bool, bool]]]:
        """Each concept of a name, with whether it needs a stated unit, and a molar one."""
        candidates: dict[str, list[tuple[Concept, bool, bool]]] = {}
        for concept in self.vocabulary.concepts.values():
            for name in (*concept.unit_names, *concept.molar_names):
                entry = concept, True, name in concept.molar_names
                candidates.setdefault(normalize_concept_name(name), []).append(entry)
        return {
            key: [(concept, False, False)] for key, concept in self.vocabulary.concepts_by_name.items()
        } | candidates

    @cached_property
    def _suggestions_by_name(self) -> dict[str, Concept]:
        concepts = {key: concept for key, concept in self.vocabulary.concepts_by_name.items() if not concept.drug_class}
        for concept in self.vocabulary.concepts.values():
            names = (*concept.similar_names, *concept.molar_names, *concept.unit_names)
            concepts |= dict.fromkeys(map(normalize_concept_name, names), concept)
        return concepts

    @cached_property
    def _drugs_by_phrase(self) -> dict[str, Concept]:
        return {
            split_order(name): concept
            for concept in self.vocabulary.concepts.values()
            if concept.drug_class
            for name in (concept.name, *concept.names)
        }

    @cached_property
    def _drug_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"\b(?:{'|'.join(sorted(self._drugs_by_phrase, key=len, reverse=True))})\b")


def _list_unit_splits(name: str) -> list[tuple[str, str]]:
    """Return each way to read `name` as a name and a unit, such as `Creatinine (mg/dL)` or `creatinine_mg_dl`."""
    if match := re.fullmatch(r"(.+?)\s*[(\[]([^()]+)[)\]]\s*", name):
        return [(match[1], match[2])]
    words = re.split(r"[\s_,]+", name.strip())
    counts = range(1, min(_MAX_UNIT_WORD_COUNT + 1, len(words)))
    return [(" ".join(words[:-count]), "/".join(words[-count:])) for count in counts]


def _count_characters(text: str) -> np.ndarray:
    """Return the counts of the characters of `text` in 32 buckets, one for each letter."""
    return np.bincount(np.array([ord(character) % 32 for character in text], int), minlength=32)
