"""Removing patient ids, rare values and local paths from the JSON content of a run."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from pathlib import Path, PureWindowsPath
from typing import Any

from vitimm_core.concepts.names import normalize_name
from vitimm_core.data.rare_values import MIN_ID_LENGTH, VALUE_PATTERN

REMOVED = "removed"
_ROOT_PATTERN = r"(?:/|~[\w.-]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)"
_PATH_VALUE_PATTERN = re.compile(rf"([\w.-]+=|local-dir:|file://)?({_ROOT_PATTERN}.*|[^=]*[/\\].*\.py)")
_EMBEDDED_PATH_PATTERN = re.compile(rf"(?<![^\s'\"(=]){_ROOT_PATTERN}[^\s'\"),;]+")


def map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Return a copy of the JSON `value` with `convert` applied to every string, keys included."""
    if isinstance(value, dict):
        return {convert(key): map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def remove_paths(text: str, keeps_file_name: bool = True) -> str:
    """Return `text` with each local path replaced by its last part or, unless `keeps_file_name`, by `REMOVED`."""

    def shorten_path(path: str) -> str:
        return (PureWindowsPath(path).name if keeps_file_name else REMOVED) if _is_path(path) else path

    if (match := _PATH_VALUE_PATTERN.fullmatch(text)) and _is_path(match[2]):
        return (match[1] or "") + shorten_path(match[2])
    return _EMBEDDED_PATH_PATTERN.sub(lambda match: shorten_path(match[0]), text)


def _is_path(text: str) -> bool:
    """A unit can also start with a slash, as `/min` and `/min/m2` do."""
    if not text.startswith("/"):
        return True
    parts = text.strip("/").split("/")
    has_extension = bool(re.search(r"\.[A-Za-z]\w*$", text))
    return len(parts) > 2 or (len(parts) == 2 and (has_extension or Path("/", parts[0]).is_dir()))


def round_significant(value: float, digit_count: int, rounding: str = ROUND_HALF_EVEN) -> float:
    """`rounding` is a mode of `decimal`. The error of a float32, as in 4.2999997, is removed first."""
    return float(Context(digit_count, rounding).create_decimal(f"{value:.6g}"))


def coarsen_range(value_range: dict[str, Any]) -> dict[str, Any]:
    """Round a stored `ValueRange`, and its tails outward: in a small cohort they are single patients' values."""
    first, *middle, last = value_range["stay_percentiles"]
    middle = [round_significant(value, 3) for value in middle]
    return {
        "minimum": round_significant(value_range["minimum"], 2, ROUND_FLOOR),
        "maximum": round_significant(value_range["maximum"], 2, ROUND_CEILING),
        "stay_percentiles": [
            round_significant(first, 2, ROUND_FLOOR),
            *middle,
            round_significant(last, 2, ROUND_CEILING),
        ],
    }


def coarsen_outliers(knots: list[float]) -> list[float]:
    """Round each end of a scale's ascending `knots` inward, if its gap exceeds twice the span of the inner knots.

    Such an end is one patient's extreme value. That value keeps its height, since a scale is constant beyond its ends.
    """
    knots = list(knots)
    for end, neighbour in ((0, 1), (-1, -2)) if len(knots) > 3 else ():
        is_inward = (knots[end] > knots[neighbour]) == (knots[end] > 0)
        if is_inward and abs(knots[end] - knots[neighbour]) > 2 * (knots[-2] - knots[1]):
            rounded = round_significant(knots[end], 2, ROUND_DOWN)
            knots[end] = rounded if abs(rounded) > abs(knots[neighbour]) else knots[end]
    return knots


@dataclass
class Redactor:
    """Replaces ids and rare values by numbered placeholders. Equal values get the same one in every file."""

    ids: Collection[str]
    rare_keys: set[str]
    """The rare values, as `normalize_name` gives them."""
    common_keys: set[str]
    """Names that are kept even if they have the form `RARE VALUE (unit)`."""
    counts: Counter[str] = field(default_factory=Counter)
    """The number of removed or rounded items, by description."""
    _placeholders: dict[str, str] = field(default_factory=dict)

    def make_placeholder(self, value: str) -> str:
        """Its form is unchanged by `normalize_name`, so it can also replace a key that was derived from `value`."""
        return self._placeholders.setdefault(normalize_name(value), f"{REMOVED}{len(self._placeholders) + 1}")

    def is_id(self, value: object) -> bool:
        return len(text := str(value)) >= MIN_ID_LENGTH and text in self.ids

    def redact_name(self, text: str) -> str:
        """Replace `text` if it is an id or a rare value, and either part of `NAME (unit)` or `NAME: level` likewise."""
        if self.is_id(text) or normalize_name(text) in self.rare_keys:
            return self.make_placeholder(text)
        for match in re.finditer(r" ?\(|: ", text) if normalize_name(text) not in self.common_keys else ():
            name, rest = text[: match.start()], text[match.end() :]
            name = self.make_placeholder(name) if normalize_name(name) in self.rare_keys else name
            if (redacted := name + match[0] + (self.redact_name(rest) if match[0] == ": " else rest)) != text:
                return redacted
        return text

    def redact_statistics(self, value: Any) -> Any:
        """Return the result of a plugin's `fit` without ids, rare values and paths."""
        if isinstance(value, dict):
            return {self.redact_statistics(key): self.redact_statistics(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.redact_statistics, value))
        if isinstance(value, str):
            redacted = self.redact_name(value)
            if (without_paths := remove_paths(redacted, keeps_file_name=False)) != redacted:
                return self.make_placeholder(value) if without_paths == REMOVED else without_paths
            return self.redact_expression(redacted, self.is_id)
        return 0 if isinstance(value, int) and self.is_id(value) else value

    def redact_expression(self, text: str, is_private: Callable[[str], bool]) -> str:
        """Replace the words and quoted strings of `text` that are private. A number becomes 0, so that rules parse."""

        def replace_word(match: re.Match[str]) -> str:
            if not is_private(match[0]):
                return match[0]
            return "0" if match[0].isdigit() else self.make_placeholder(match[0])

        return VALUE_PATTERN.sub(replace_word, text)
