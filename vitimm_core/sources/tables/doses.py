"""Finds the event rows whose status shows that they record no dose or a withdrawn result."""

from collections import Counter
from collections.abc import Callable, Iterator
from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.sources.readers.headers import contains_header, has_name, has_words, normalize_header
from vitimm_core.sources.readers.raw_table import MISSING_MARKERS, TEXT_DTYPE, match_texts
from vitimm_core.sources.readers.statuses import Status, classify_status
from vitimm_core.sources.tables.header_patterns import is_id_name
from vitimm_core.sources.tables.unread_columns import is_time_column, is_unit_column
from vitimm_core.sources.tables.user_table import UserTable

type DoseRows = Callable[[], Iterator[tuple[UserTable, np.ndarray]]]
"""Starts a pass over a table, which yields each chunk with the row indices of its doses."""

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
_FLAG_PATTERNS = (
    "(?:is|was|dose)?(?:(?:not)?(?:given|administered)|refused|(?:with)?held|omitted|cancell?ed)(?:flag|yn|ind)?",
)
_NON_STATUS_WORDS = (
    r"route|\bform\b|freq|categ|class|group|site|ward|location|depart|source|name|\bunit|\bby\b|\bprn\b"
    r"|nurse|provider|prescriber|user|component|bag|bolus|\bcontinu|\bstat\b|urgen|priority"
)
_ROUTES = r"(?i:i\.?[vm]\.?|p\.?[or]\.?|s\.?[cql]\.?|ng|oral\w*|intra\w+|sub[ck]u\w*|topical|inhal\w+)"
EXCLUDED_STATUSES = ("not given", "withdrawn")
_MAX_STATUS_COUNT = 8
_MAX_DISTINCT_TEXT_COUNT = 100


class StatusFilter:
    """Applies the status and flag columns of `table` to each of its chunks."""

    def __init__(self, table: UserTable) -> None:
        headers = table.list_unmapped_headers() if table.find_header("variable") else []
        flag_headers = [name for name in headers if has_name(name, _FLAG_PATTERNS) and _is_boolean_column(table, name)]
        table.role_overrides |= dict.fromkeys(flag_headers, ("status", ""))
        self.headers = [*table.find_nonempty_headers("status"), *flag_headers]
        self._table, self._unknown_texts = table, {header: list[str]() for header in self.headers}

    def compute_mask(self, chunk: UserTable, rows: np.ndarray, is_dose: np.ndarray, has_end: np.ndarray) -> np.ndarray:
        """Return a boolean mask over `rows`: False where a status excludes the row, which is counted in `dropped`."""
        keep_mask = np.ones(len(rows), bool)
        for header in self.headers:
            codes, texts = chunk.factorize(header)
            codes, statuses = codes[rows], np.array([_classify_cell(chunk, header, text) for text in texts])
            drop_mask = np.isin(statuses, EXCLUDED_STATUSES)[codes] | (is_dose & (statuses == "no dose")[codes])
            drop_mask |= is_dose & (statuses == "stopped")[codes] & ~has_end
            is_unknown = is_dose & (statuses == "unknown")[codes]
            if chunk.options.given:
                drop_mask |= is_unknown
            else:
                unknown_texts = {*self._unknown_texts[header], *texts.iloc[np.unique(codes[is_unknown])]}
                self._unknown_texts[header] = sorted(unknown_texts)[:_MAX_STATUS_COUNT]
            for text, count in zip(texts, np.bincount(codes[drop_mask], minlength=len(texts)), strict=True):
                name = header if _parse_boolean(text) is not None and normalize_header(header) != "given" else "status"
                chunk.dropped[f"events whose {name} is '{text[:40]}'"] += int(count)
            keep_mask &= ~drop_mask
        return keep_mask

    def add_questions(self) -> None:
        """Add a question for each column in which `compute_mask` has found doses with an unrecognised status."""
        table = self._table
        for header, texts in self._unknown_texts.items():
            if texts:
                cause = (
                    f"{table.format_column(header)} has the unrecognised dose statuses {', '.join(texts)}. "
                    "List those that mean given; doses with the others are then excluded."
                )
                table.add_question(cause, f"--given {quote(','.join(texts))}", table.format_ignore(header))


def _classify_cell(table: UserTable, header: str, text: str) -> Status:
    if text.casefold() in MISSING_MARKERS or contains_header((table.options.given or "").split(","), text):
        return "given"
    if has_name(header, _FLAG_PATTERNS) and (value := _parse_boolean(text)) is not None:
        is_negated = has_words(header, "not|refused|held|omitted|cancel")
        return "given" if value != is_negated else "not given"
    return classify_status(text)


def _parse_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.casefold().removesuffix(".0"))


def _is_boolean_column(table: UserTable, header: str) -> bool:
    return table.has_values(header) and None not in map(_parse_boolean, table.sample_cells(header))


def add_status_questions(table: UserTable, headers: list[str], iter_dose_rows: DoseRows) -> None:
    """Add a question for each of `headers` that may have statuses. Each answer includes any `--given` it needs."""
    if table.find_nonempty_header("status"):
        return
    for header in (header for header in headers if _may_be_status_column(table, header, iter_dose_rows)):
        counts: Counter[str] = Counter()
        for chunk, rows in iter_dose_rows():
            counts.update(chunk.get_text(header).iloc[rows].value_counts(sort=False).to_dict())
        texts = [text for text, _ in counts.most_common()]
        unknown_texts = [text for text in texts if _classify_cell(table, header, text) == "unknown"]
        flag = table.format_mapping("status", header)
        answers = [f"{flag} --given {quote(text)}" for text in unknown_texts[:_MAX_STATUS_COUNT]]
        cause = "may contain statuses, and is not read. Doses that were not given would be counted."
        cause += " --given lists the values that mean given, separated by commas." if answers else ""
        answers = [*(answers or [flag]), table.format_ignore(header)]
        table.add_question(f"{table.format_column(header)} {cause}", *answers)


def _may_be_status_column(table: UserTable, header: str, iter_dose_rows: DoseRows) -> bool:
    """Return whether the column has known statuses or, in any language, a few values that vary within a drug."""
    if has_name(header, _FLAG_PATTERNS):
        return table.has_values(header)
    if not table.is_text(header) and not _is_boolean_column(table, header):
        return False
    texts = _find_distinct_texts(
        ((chunk, slice(None)) for chunk in table.iter_chunks()), header, _MAX_DISTINCT_TEXT_COUNT
    )
    if texts is not None:
        statuses = {classify_status(text) for text in texts if len(text.split()) <= 3}
        is_named = has_words(header, r"status|state\b|action") and table.find_nonempty_header("kind")
        if is_named or statuses.intersection(EXCLUDED_STATUSES):
            return True
    dose_texts = _find_distinct_texts(iter_dose_rows(), header, _MAX_STATUS_COUNT)
    if (
        dose_texts is None
        or len(dose_texts) < 2
        or is_id_name(header)
        or has_words(header, _NON_STATUS_WORDS)
        or match_texts(dose_texts, _ROUTES).any()
        or (match_texts(dose_texts, ".*[0-9].*").any() and not _is_boolean_column(table, header))
        or is_unit_column(table, header)
        or is_time_column(table, header)
    ):
        return False
    texts_by_drug: dict[str, str] = {}
    for chunk, rows in iter_dose_rows():
        columns = {name: chunk.get_text(name).iloc[rows].array for name in (table.require_header("variable"), header)}
        pairs = pd.DataFrame(columns).drop_duplicates().itertuples(index=False)
        if any(texts_by_drug.setdefault(drug, text) != text for drug, text in pairs):
            return True
    return False


def _find_distinct_texts(
    parts: Iterator[tuple[UserTable, np.ndarray | slice]], header: str, max_count: int
) -> pd.Series | None:
    """Return the distinct cells in the given rows of each chunk, or None if there are over `max_count`."""
    distinct_texts: set[str] = set()
    for chunk, rows in parts:
        codes, texts = chunk.factorize(header)
        distinct_texts.update(texts.iloc[pd.unique(codes[rows])[: max_count + 1]])
        if len(distinct_texts) > max_count:
            return None
    return pd.Series(sorted(distinct_texts), dtype=TEXT_DTYPE)
