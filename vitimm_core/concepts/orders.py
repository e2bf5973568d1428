"""Classifies the free text of a drug order: whether it is a systemic dose of the drug that it names."""

import re

from vitimm_core.concepts.vocabulary import Concept

_NOT_SYSTEMIC = re.compile(
    r"\b(oph|ophth\w*|eye|otic|ear|cream|lotion|oint\w*|gel|jelly|topical|patch|ptch|(intra)?nasal|spray|rectal|supp\w*"
    r"|vaginal|flush|lock|irrigation|inhal\w*|neb\w*|racemic|viscous|level|trough|peak|allergy|desensiti\w*|test"
    r"|(ant)?agonists?)\b"
)
# A vasoactive drug supports the circulation only by infusion or intravenous bolus, and with no local anaesthetic.
_VASOACTIVE_CLASSES = ("vasopressor", "inotrope")
_NOT_INTRAVENOUS = re.compile(
    r"\b(po|oral\w*|tabs?|tablets?|caps?|caplets?|capsules?|chew\w*|syrup|elixir|liq|liquid|susp|suspension|drops?|top"
    r"|im|intramuscular|sc|sq|subq|subcut\w*|pen|auto|autoinjector|epipen|epidural|dental|infiltration|\w+caine?)\b"
)
# These are also ingredients of many local and cold preparations, so any unknown word may be a second ingredient.
_COMBINED_DRUG_IDS = ("epinephrine", "phenylephrine")
_MAX_ABBREVIATION_LENGTH = 4
_INFUSION_WORD = re.compile(
    r"(hydro)?chlorid\w*|(bi)?tartrate|sodium|dextrose|glucose|saline|normal|water|sterile|infus\w*|inject\w*|intraven\w*"
    r"|solution|bolus|syringes?|prefilled|premix\w*|ampo?ules?|vials?|piggyback|perfusor|continuous|titrat\w*|standard"
    r"|concentrat\w*|double|quadruple|strength|central|peripheral|volume|total|amount|(micro|milli)?grams?|units|hours?"
    r"|minutes?|cardiac|arrest|anaesthesia|anesthesia|preservative"
)


def split_order(name: str) -> str:
    """Return the words and numbers of `name` in lower case, joined by single spaces."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", name.casefold()))


def is_vasoactive(drug: Concept) -> bool:
    return drug.drug_class in _VASOACTIVE_CLASSES


def is_systemic_order(words: str, drug: Concept) -> bool:
    """Return whether `words`, from `split_order`, state no route or form that rules out a systemic dose of `drug`."""
    if _NOT_SYSTEMIC.search(words) or (drug.id == "lidocaine" and "epi" in words.split()):
        return False
    return not (is_vasoactive(drug) and _NOT_INTRAVENOUS.search(words))


def may_be_combination(other_words: str, drug: Concept) -> bool:
    """Return whether `other_words`, an order's words without the names of `drug`, may name a second ingredient."""
    return drug.id in _COMBINED_DRUG_IDS and any(
        len(word) > _MAX_ABBREVIATION_LENGTH and not (word.isdigit() or _INFUSION_WORD.fullmatch(word))
        for word in other_words.split()
    )
