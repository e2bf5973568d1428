"""The usual names of columns, and classification of a column by its header alone.

See `readers.headers` for the difference between name patterns and word patterns.
"""

from collections.abc import Mapping

from vitimm_core.concepts.names import split_words
from vitimm_core.sources.readers.headers import get_named_time_unit, has_name, has_words, normalize_header

_TIME = "(?:time|date|timestamp|dttm|dtm|dt|ts|at|offset|hours?|hrs|minutes?|mins|seconds|days?)+(?:utc|min|sec|h)?"
_ICU, _HOSPITAL = "(?:icu|unit|stay)?", "(?:hosp|hospital|visit|encounter)"
_DISCHARGE = f"(?:out|end|exit|disch|discharged?){_TIME}"
_ADMISSION = f"(?:in|start|adm|admit|admitted|admission){_TIME}"

# Each tuple of name patterns is in order of priority.
PATIENT_ID_PATTERNS = (
    "patientid",
    "patient",
    "mrn",
    "uniquepid|empi|medicalrecordn(?:umber|o)|nhsn(?:umber|o)|(?:pat|patient)mrn(?:id)?",
    "(?:person|patient|subject|subj|pat|pt|participant)(?:id|identifier|uid|key|number|num|nbr|no|nr)",
    "person|subject|pid",
)
STAY_START_PATTERNS = (f"{_ICU}{_ADMISSION}|admitted|dateofadmission", f"{_HOSPITAL}{_ADMISSION}")
_END_PATTERNS = {
    "end": (f"(?:{_ICU}|{_HOSPITAL}){_DISCHARGE}|(?:time|date)ofdischarge",),
    "outcome_time": (f"(?:death|died|deceased|outcome){_TIME}|dod|(?:time|date|datetime)ofdeath",),
}

_RESULT_TIME = f"(?:lab)?(?:result|resulted|store|stored|release|released|verified|available|known){_TIME}"
_REPORT_TIME = f"(?:report|reported|signed){_TIME}"
USUAL_NAMES: dict[str, Mapping[str, tuple[str, ...]]] = {
    "stays": {"subject_id": PATIENT_ID_PATTERNS, "start": STAY_START_PATTERNS, **_END_PATTERNS},
    "labels": {"time": ("predictiontime", "hours"), **_END_PATTERNS},
    "events": {
        "subject_id": PATIENT_ID_PATTERNS,
        "time": ("hours", "charttime", "timestamp|datetime|eventtime", "starttime"),
        "known": (_RESULT_TIME, _REPORT_TIME),
        "end": (f"(?:infusion|dose|drug)?(?:end|ended|stop|stopped){_TIME}|stop|infusion(?:end|stop)",),
        "unit": ("units|uom|unitofmeasure(?:ment)?|(?:value|result|dose|amount|lab)(?:units?|uom)|unitname",),
        "status": (
            "(?:dose|admin|administration|mar|emar)(?:status|action)|eventtxt|given|administered",
            "statusdescription|(?:med|medication|result)status",
            "orderstatus",
        ),
    },
    "studies": {
        "subject_id": PATIENT_ID_PATTERNS,
        "time": ("hours", "charttime"),
        "known": (_RESULT_TIME,),
        "text_known": (_REPORT_TIME,),
    },
    "splits": {},
}
"""For each table type and role, the name patterns of its alternative headers, in order of priority."""


_ID_NAMES = {"id", "mrn", "index", "row", "patient", "subject", "encounter"}
_OUTCOME_WORDS = (
    r"\b(label|outcome|target$|died|death|dead$|deceased|mortal|alive$"
    r"|hospital expire|expired$|surviv|disch|los\b|length of stay)"
)
_TIME_WORDS = r"(time|(?<!up)(?<!candi)date|timestamp|dttm|offset)\b|\b(dt|dtm|ts|when|taken|acquired)\b|\w at$"
# Quantities such as `prothrombin time` or `day of week`, which are not points in time.
_TIME_QUANTITY_WORDS = (
    r"\b(los|length|duration|prothrombin|thrombin|thromboplastin|refill|bleeding|clotting|bypass|clamp"
    r"|i?sch[ae]+mi[ac]|inspiratory|expiratory|insp|exp|rise|transit|deceleration|ejection|week|weekday)\b|\bof day"
)


def is_id_name(header: str) -> bool:
    words = split_words(header)
    return words in _ID_NAMES or words.endswith(" id") or has_name(header, PATIENT_ID_PATTERNS)


def is_outcome_name(header: str) -> bool:
    return has_words(header, _OUTCOME_WORDS)


def is_birth_name(header: str) -> bool:
    return has_words(header, r"birth|\b(dob|born)\b")


def is_delay_name(header: str) -> bool:
    return has_words(header, r"\btat\b|turn ?around|delay|latency|\blag\b|time to result")


def is_duration_name(header: str) -> bool:
    return is_delay_name(header) or has_words(header, r"duration|\bdur\b|dauer|dur[ée]e|laufzeit|run ?time")


def is_admission_name(header: str) -> bool:
    """Return whether `header` names a stay's start. `start_time` does not: it may be the start of a dose."""
    return has_name(header, STAY_START_PATTERNS) and not normalize_header(header).startswith("start")


def is_time_name(header: str, event_words: str) -> bool:
    """Return whether `header` names a point in time.

    A unit such as `hours` is sufficient only if the header also matches the word pattern `event_words`.
    """
    is_offset = bool(get_named_time_unit(header)) and has_words(header, event_words)
    return (is_offset or has_words(header, _TIME_WORDS)) and not has_words(header, _TIME_QUANTITY_WORDS)
