"""Parses rules such as `age >= 65 and ward in (3, CCU)`, and compares values with them. No rule is executed."""

import operator
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitimm_core.concepts.values import is_missing, normalize_level
from vitimm_core.errors import UserError

_MAX_RULE_LENGTH = 2000
_ORDERINGS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_OPERATOR_ALIASES = {"=": "==", "≥": ">=", "≤": "<=", "≠": "!=", "<>": "!=", "=>": ">=", "=<": "<="}
_QUOTED = r"""(?:"[^"]*"|'[^']*'|`[^`]*`|“[^”]*”|‘[^’]*’)"""
_CONDITION = re.compile(
    rf"(?P<name>{_QUOTED}|[^<>=≥≤≠]+?) ?"
    rf"(?:(?P<operator>[<>=!]=|<>|=[<>]|[<>=≥≤≠]) ?(?P<value>{_QUOTED}|[^<>=≥≤≠]+?)"
    rf"| (?P<membership>(?:not )?in) ?[(\[](?P<values>(?:{_QUOTED}|[^)\]\"'`“‘])+)[)\]])"
    r"(?:$| (?P<conjunction>and|or|&&?|\|\|?) )",
    re.IGNORECASE,
)
_LIST_ITEM = re.compile(rf" ?({_QUOTED}|[^,]+?) ?(?:,|$)")
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?: (.+)|([^\d.,:-].*))?")


@dataclass(frozen=True)
class Condition:
    """One comparison. `operator` is an ordering, `==`, `!=`, `in` or `not in`; the last two take several values."""

    name: str
    operator: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        value = f"({', '.join(self.values)})" if self.operator.endswith("in") else self.values[0]
        return f"{self.name} {self.operator} {value}"

    @property
    def is_ordering(self) -> bool:
        return self.operator in _ORDERINGS

    @property
    def is_negated(self) -> bool:
        return self.operator in ("!=", "not in")

    def parse_quantity(self) -> tuple[float, str] | None:
        """Return the single value as a number and its unit, which may be empty; or None if it is no number."""
        match = _QUANTITY.fullmatch(self.values[0].replace("−", "-")) if len(self.values) == 1 else None
        return (float(match[1]), match[2] or match[3] or "") if match else None

    def compare_ordered(self, values: np.ndarray, threshold: float | pd.Timestamp) -> np.ndarray:
        """Return a mask of the numbers or timestamps `values` that meet the ordering. A missing value does not."""
        return _ORDERINGS[self.operator](values, threshold)

    def match_levels(self, cells: np.ndarray | pd.Series) -> np.ndarray:
        """Return a mask of the `cells` that meet the equality, in any letter case. A missing cell does not."""
        codes, levels = pd.factorize(cells)
        keys = set(map(normalize_level, self.values))
        is_match = [not is_missing(level) and (normalize_level(level) in keys) != self.is_negated for level in levels]
        return np.array([*is_match, False])[codes]


@dataclass(frozen=True)
class Rule:
    """Holds if all conditions of any of `alternatives` do."""

    alternatives: tuple[tuple[Condition, ...], ...]

    def __str__(self) -> str:
        return " or ".join(" and ".join(map(str, conditions)) for conditions in self.alternatives)

    @property
    def conditions(self) -> list[Condition]:
        return [condition for conditions in self.alternatives for condition in conditions]


def parse_rule(text: str, flag: str) -> Rule:
    """Parse conditions joined by `and` and `or`, of which `and` binds tighter. `flag` names the option in errors."""
    if len(text) > _MAX_RULE_LENGTH:
        raise UserError(f"A rule of {flag} has {len(text):,} characters, and the limit is {_MAX_RULE_LENGTH:,}.")
    text, position = " ".join(text.split()), 0
    alternatives: list[list[Condition]] = [[]]
    while match := _CONDITION.match(text, position):
        symbol = (match["operator"] or match["membership"]).casefold()
        values = [match["value"]] if match["operator"] else _LIST_ITEM.findall(match["values"].strip())
        condition = Condition(
            _unquote(match["name"]), _OPERATOR_ALIASES.get(symbol, symbol), tuple(map(_unquote, values))
        )
        if not values or not condition.name:
            break
        alternatives[-1].append(condition)
        if not match["conjunction"]:
            return Rule(tuple(map(tuple, alternatives)))
        if match["conjunction"].casefold() in ("or", "|", "||"):
            alternatives.append([])
        position = match.end()
    raise UserError(
        f"{flag} cannot parse '{text}'. Write a name, then >, >=, <, <=, == or !=, then a value; or NAME in (A, B). "
        "Join conditions with 'and' or 'or'. Quote the whole rule in a shell, and a value that contains those words."
    )


def _unquote(text: str) -> str:
    return (text[1:-1] if re.fullmatch(_QUOTED, text) else text).strip()
