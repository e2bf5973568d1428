"""Classifies status strings, to detect doses that were not given and results that were withdrawn."""

import re
from typing import Literal

type Status = Literal["given", "not given", "no dose", "stopped", "withdrawn", "unknown"]

# The first matching pattern wins: `Not Flushed` is "no dose", and `Delayed Administered` is "given".
_PATTERNS: tuple[tuple[Status, str], ...] = (
    ("withdrawn", r"cancel\w*|in error|erroneous|void\w*|deleted|rewritten|invalid|rejected"),
    ("not given", r"not ?(given|administered|done|taken)|refus\w*|declin\w*|held|hold|withh[eo]ld|missed"),
    ("not given", r"omit\w*|skip\w*|wasted"),
    ("no dose", r"not|non|unavailable|returned"),
    ("given", r"given|administered|complete\w*|done|finished\w*|(re)?started|running|infusing|infused"),
    ("given", r"applied|flushed|bolus|new bag|change\w*|active|in progress|taken|final"),
    ("stopped", r"stop\w*|discontinu\w*|paused|suspended|removed|ended"),
    ("no dose", r"due|pending|planned|scheduled|ordered|delayed|draft|confirmed|assessed|reconciliation"),
)


def classify_status(text: str) -> Status:
    """Return the `Status` of `text`, a cell of a status column.

    "no dose" and "stopped" do not invalidate a measurement. A "stopped" row counts as a dose if it has an interval.
    """
    words = re.sub(r"[\W_]+", " ", text).casefold()
    return next((status for status, pattern in _PATTERNS if re.search(rf"\b({pattern})\b", words)), "unknown")
