"""Parsing of results that are not plain numbers: `>15`, `6.8 H`, `95%`, `(3.5)`, `120/80` and `positive`."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from vitimm_core.concepts.names import split_words

MAX_RESULT_LENGTH = 60
PLACEHOLDERS = (9999, 99999, 999999, 9999999, -999, -9999, -99999, -999999)
"""Numbers that stand for a missing measurement, whatever the variable."""

_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+[.,]\d+|\d+\.?|\.\d+)(?:e[-+]?\d{1,2})?"
_BOUND = r"[<>≤≥]=?|=?[<>]|(?:less|greater|more) than|above|below|over|under"
_FLAG = r"[(\[]?(?:h|l|hh|ll|a|hi|lo|high|low|crit|critical|abnormal)[)\]]?|[*!↑↓]{1,3}"
_RESULT = re.compile(
    rf"(?:(?P<bound>{_BOUND})|[=~≈])?\s*(?P<number>[-+]?{_NUMBER})"
    rf"(?:(?:\s*(?:{_FLAG})){{0,3}}|\s*(?P<unit>[%°/a-zμ]\S*)(?:\s+(?:{_FLAG}))?)",
    re.IGNORECASE,
)
_NEGATIVE = re.compile(rf"\(\s*({_NUMBER})\s*\)|({_NUMBER})\s*-")
_PAIR = re.compile(r"(\d{1,3}(?:[.,]\d+)?)\s*/\s*(\d{1,3}(?:[.,]\d+)?)\s*(?:\(\d+\))?\s*(?:mm ?hg)?", re.IGNORECASE)
_INFINITY = re.compile(r"([-+]?)(?:inf|infinity|∞)", re.IGNORECASE)
_WORDS_BY_GRADE = {
    0.0: "negative,neg,no,false,absent,not detected,undetected,nonreactive,non reactive,off",
    0.5: "trace,tr",
    1.0: "positive,pos,yes,true,present,detected,reactive,on,small,sm,mild,1+,+",
    2.0: "moderate,mod,2+,++",
    3.0: "large,lg,severe,3+,+++",
    4.0: "4+,++++",
}
_GRADES = {word: grade for grade, words in _WORDS_BY_GRADE.items() for word in words.split(",")}


class Result(NamedTuple):
    value: float
    unit: str = ""
    """The text after the number, which may not be a unit."""
    is_censored: bool = False
    """Whether `value` is only a bound."""


@lru_cache(maxsize=65536)
def parse_result(text: str) -> Result | None:
    """Return the one number that `text` states, or None."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip()
    if match := _INFINITY.fullmatch(text):
        return Result(-math.inf if match[1] == "-" else math.inf, is_censored=True)
    if match := _NEGATIVE.fullmatch(text):
        return Result(-_parse_decimal(match[1] or match[2]))
    if match := _RESULT.fullmatch(text):
        return Result(_parse_decimal(match["number"]), match["unit"] or "", bool(match["bound"]))
    return None


def parse_pair(text: str) -> tuple[float, float] | None:
    """Return the two numbers of a result such as `120/80`, or None."""
    match = _PAIR.fullmatch(text.strip())
    return (_parse_decimal(match[1]), _parse_decimal(match[2])) if match else None


def parse_grade(text: str) -> float | None:
    """Return the rank of a worded result, from 0 for `negative` to 3 for `large`; or None for any other text."""
    return _GRADES.get(text.strip() if "+" in text else split_words(text))


def _parse_decimal(text: str) -> float:
    has_thousands = re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?(e.*)?", text, re.IGNORECASE)
    return float(text.replace(",", "" if has_thousands else "."))
