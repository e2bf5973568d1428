"""Finds each stay's patient in any table that has patient ids, because splits are grouped by patient."""

from shlex import quote

import numpy as np
import pandas as pd

from vitimm_core.data.reading import BLANK_PATIENT_IDS
from vitimm_core.sources.readers.headers import has_name, has_words
from vitimm_core.sources.readers.ids import find_id_indices, parse_ids
from vitimm_core.sources.readers.raw_table import MISSING_MARKERS, TEXT_DTYPE, convert_to_text, match_texts
from vitimm_core.sources.readers.timestamps import is_timestamp_column
from vitimm_core.sources.tables.header_patterns import PATIENT_ID_PATTERNS, is_birth_name, is_outcome_name
from vitimm_core.sources.tables.user_table import UserTable

ID_SUFFIX = r"(?<!flu)(?<!ac)(?<!o)(?<!val)(?<!cov)(?<!lip)(?<!orb)(?<!rap)(?<!ca)(?<!ot)(?<!m)id\b"
"""A word that ends in `id`, other than `fluid`, `acid`, `covid` and the like."""
_ID_WORDS = (
    rf"{ID_SUFFIX}|hadmid"
    r"|\b(ids|identifier|mrn|key|hash|pseudonym|pseudo|token|ssn)\b|\w (no|nr|nbr|num|number)$|nummer$"
)
_NON_PATIENT_WORDS = (
    r"hospital|ward|site|unit|bed|room|cent(er|re)|clinic|facility|depart|service|location|doctor|physician"
    r"|provider|nurse|caregiver|surgeon|device|scanner|item|concept|type|visit n|admission n|stay n|seq"
)
_MEASUREMENT_WORDS = (
    r"icd|diagnos|\bdx\b|drg|cpt|procedure|zip|postcode|postal|year|cost|charge|score|\bage\b|reason|drug"
)
# Codes, hashes and personal names; not measurements or sentences.
_ID_TEXT = r"[a-z]+[-_ ]?[0-9][\w-]*|[0-9a-f-]{8,}|0[0-9]{2,}|[0-9]{3,}-[0-9-]+|[^\W\d]+,? [^\W\d]+"
_MAX_SAMPLE_ROW_COUNT = 2_000_000


def gather_patient_ids(stay_ids: pd.Series, tables: list[UserTable]) -> pd.Series | None:
    """Return the patient id for each of `stay_ids`, or None if none of `tables` has patient ids.

    The first non-blank id applies. A stay with none is its own patient.
    """
    if not any(table.find_nonempty_header("subject_id") for table in tables):
        return None
    patient_ids = pd.Series("", stay_ids.index, TEXT_DTYPE)
    for table in tables:
        stay_header, header = table.find_header("stay_id"), table.find_nonempty_header("subject_id")
        if not (stay_header and header):
            continue
        for chunk in table.iter_chunks():
            if (patient_ids != "").all():
                break
            stay_indices = find_id_indices(parse_ids(chunk, stay_header), pd.Index(stay_ids))
            ids = pd.Series(parse_ids(chunk, header, required=False), stay_indices)
            ids = ids[(ids != "") & (stay_indices >= 0)]
            ids = ids[~ids.index.duplicated()].astype(TEXT_DTYPE).reindex(stay_ids.index, fill_value="")
            patient_ids = patient_ids.mask(patient_ids == "", ids)
    patient_ids = patient_ids.groupby(patient_ids.str.casefold()).transform("min")
    if tables[0].find_header("stay_id"):
        tables[0].dropped[BLANK_PATIENT_IDS] = int((patient_ids == "").sum())
    return patient_ids.mask(patient_ids == "", stay_ids)


def add_repeated_id_questions(table: UserTable, stay_ids: pd.Series, patient_ids: pd.Series | None) -> None:
    """Add a question for each unread column that has one id per stay, and the same id for several patients.

    `patient_ids` has an entry for each of `stay_ids`. If it is None, each stay is its own patient.
    """
    headers = table.list_unmapped_headers()
    if patient_ids is not None and patient_ids.duplicated().any():
        headers = [header for header in headers if has_name(header, PATIENT_ID_PATTERNS)]
    if (stay_header := table.find_id_header()) is None or not headers:
        return
    parts: list[np.ndarray] = []
    for chunk in table.iter_chunks():
        parts.append(find_id_indices(parse_ids(chunk, stay_header), pd.Index(stay_ids)))
        if sum(map(len, parts)) >= _MAX_SAMPLE_ROW_COUNT:
            break
    stay_indices = np.concat(parts)[:_MAX_SAMPLE_ROW_COUNT]
    first_rows = np.flatnonzero(~pd.Series(stay_indices).duplicated() & (stay_indices >= 0))
    last_rows = np.flatnonzero(~pd.Series(stay_indices).duplicated(keep="last") & (stay_indices >= 0))
    first_rows, last_rows = (rows[np.argsort(stay_indices[rows])] for rows in (first_rows, last_rows))
    patients = (stay_ids if patient_ids is None else patient_ids).to_numpy()[stay_indices[first_rows]]
    taken_rows = np.union1d(first_rows, last_rows)
    for header in headers:
        cells = convert_to_text(table.take_rows(taken_rows, [header])[header]).str.casefold().set_axis(taken_rows)
        ids, last_ids = cells.loc[first_rows], cells.loc[last_rows]
        if (ids.to_numpy() != last_ids.to_numpy()).any():
            continue
        pairs = pd.DataFrame({"id": ids.array, "patient": patients}, first_rows)
        ids = pairs[~ids.isin(MISSING_MARKERS).to_numpy()].drop_duplicates()["id"]
        if (repeat_count := ids.duplicated(keep=False).sum()) and _may_be_patient_ids(table, header, ids):
            cause = (
                f"{table.format_column(header)} has ids that repeat, on {repeat_count:,} stays. "
                "If they identify patients, each patient's stays must be in one split."
            )
            flags = table.format_mapping("subject_id", header)
            if table.type == "stays" and not table.find_header("stay_id"):
                # The column that has served as both ids then identifies only the stay.
                flags += f" --column {quote(f'stay_id={stay_header}')}"
            table.add_question(cause, flags, table.format_ignore(header), topic="patient", header=header)


def _may_be_patient_ids(table: UserTable, header: str, ids: pd.Series) -> bool:
    """`ids` has the column's value for each stay, indexed by row index, with some value more than once."""
    counts = ids.value_counts()
    has_small_groups = len(counts) >= max(10, 0.15 * len(ids)) and counts.iloc[0] <= max(5, 0.1 * len(ids))
    if has_name(header, PATIENT_ID_PATTERNS):
        return True
    if has_words(header, _MEASUREMENT_WORDS) or is_outcome_name(header):
        return False
    if has_words(header, _ID_WORDS) and not match_texts(ids, "[01]|true|false|yes|no").all():
        return has_small_groups or not has_words(header, _NON_PATIENT_WORDS)
    if has_words(header, _NON_PATIENT_WORDS) or not has_small_groups:
        return False
    if is_birth_name(header) or is_timestamp_column(table, header):
        return False
    if table.type == "stays" and _has_same_demographics(table, ids):
        return True
    if match_texts(ids, r"[1-9][0-9]{0,17}(\.0+)?|0").all():
        return _are_id_numbers(ids.str.replace(r"\.0+$", "", regex=True).astype("int64").to_numpy())
    return bool(match_texts(ids, _ID_TEXT).mean() > 0.9)


def _has_same_demographics(table: UserTable, ids: pd.Series) -> bool:
    """Return whether the stays that share an id agree in age or in sex far more often than by chance."""
    is_repeat = ids.duplicated().to_numpy()
    for header in filter(None, map(table.find_nonempty_header, ("age", "sex"))):
        values = pd.Series(pd.factorize(table.frame[header])[0][ids.index])
        agreement = (values == values.groupby(ids.to_numpy()).transform("first"))[is_repeat].mean()
        chance = (values.value_counts(normalize=True) ** 2).sum()
        if agreement > 0.95 and chance ** is_repeat.sum() < 1e-6 and chance < 0.7:
            return True
    return False


def _are_id_numbers(numbers: np.ndarray) -> bool:
    """Return whether `numbers` fill their range, as serial numbers do, or repeat far more often than by chance."""
    distinct = np.unique(numbers)
    span = float(distinct[-1] - distinct[0] + 1)
    if len(distinct) >= max(40, 0.97 * span, 0.3 * len(numbers)) and not 1 < distinct[0] < 100:
        return True
    expected_count = len(numbers) ** 2 / (2 * max(np.subtract(*np.percentile(distinct, [75, 25])), 1))
    is_rounded, repeat_count = (distinct % 10 == 0).mean() > 0.5, len(numbers) - len(distinct)
    return bool(distinct[0] >= 1000 and not is_rounded and repeat_count > 3 * expected_count + 2)
