"""Parsing of timestamps in common formats. The order of day and month is inferred or required, never assumed."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitimm_core.errors import UserError
from vitimm_core.sources.readers.chunk_store import Arrays
from vitimm_core.sources.readers.raw_table import RawTable, match_texts

_TIMESTAMP = (
    r"^(?P<date>.*?)(?:(?:t|,? +(?:at |- )?|[:_])(?P<hour>\d{1,2})[:.h](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d(?:[.,]\d+)?))? ?(?:(?P<meridiem>[ap])\.?m\.?)? ?"
    r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?)?)?$"
)
_ISO_TIMESTAMP = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ tT][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,9})?)?)?"
_SHORT_WORD = r"[A-Za-z/.?\\-]{0,4}"  # such as the missing-value marker NULL
_ISO_SLICES = {"date": (0, 10), "hour": (11, 13), "minute": (14, 16), "second": (17, 29)}
_ISO_LENGTHS = (10, 16, 19, *range(21, 27))
"""Those of `_ISO_TIMESTAMP`, to the microsecond. Arrow also accepts an hour alone."""
_MONTHS = re.findall(r"\w+", "january february march april may june july august september october november december")
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+"
_DATE_PART = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE_SEPARATOR = r"(?:[-/., ]+|(?<=[0-9])(?=[a-z])|(?<=[a-z])(?=[0-9]))"
_DATE = re.compile(_DATE_SEPARATOR.join([_DATE_PART] * 3) + r"\.?")
_ANY_ORDER = ""
_MICROSECONDS_PER_DAY = 86_400_000_000
INVALID_TIME_CAUSE = "is not a valid time. Write all times as hours, or all as timestamps such as 2024-03-01 14:30."

type _DateCandidates = dict[str, datetime.date]
"""The dates that one text can mean, keyed by order (`dmy`, `mdy`, `ymd`), or by `_ANY_ORDER` if unambiguous."""


@dataclass(frozen=True)
class Timestamps:
    """A parsed column. Each field has one entry per row."""

    times: pd.DatetimeIndex
    """In UTC if the time zone is known, and otherwise naive. NaT where the cell is blank."""
    is_date_only: np.ndarray
    """True where the cell has no time of day."""
    is_midnight: np.ndarray
    """True where the cell has the explicit time of day 00:00:00."""


def is_timestamp_column(table: RawTable, header: str) -> bool:
    """Return whether the column has a datetime dtype, or most of a sample of its cells are dates."""
    if not table.is_text(header):
        return table.frame[header].dtype.kind == "M"
    texts = table.sample_cells(header).head(20)
    # Eight digits alone are more often an id than a date.
    if not len(texts) or match_texts(texts, r"[-+]?[0-9]*[.,]?[0-9]*").mean() > 0.5:
        return False
    dates = _split_timestamps(texts.str.slice(0, 80))["date"].to_pylist()
    return sum(bool(_parse_date_candidates(date, None)) for date in dates) > len(dates) / 2


def parse_timestamps(table: RawTable, header: str, end_of_day: bool = False) -> Timestamps:
    """Parse a column of timestamps, and raise `UserError` for an invalid or ambiguous cell.

    A date without a time of day is the start of that day or, with `end_of_day`, the start of the next.
    """

    def parse() -> Timestamps:
        table.summarize(("date order", header), lambda: _resolve_date_order(table, header))
        table.check_rows(header, lambda chunk: _parse_local_times(chunk, header)["is_invalid"], INVALID_TIME_CAUSE)
        arrays = _parse_local_times(table, header)
        times, is_date_only = arrays["times"].view("M8[us]"), arrays["is_date_only"]
        is_midnight = (arrays["times"] % _MICROSECONDS_PER_DAY == 0) & ~np.isnat(times) & ~is_date_only
        if end_of_day and is_date_only.any():
            times = times + (is_date_only * np.timedelta64(1, "D")).astype("m8[us]")
        utc_times = _apply_offsets(table, header, pd.DatetimeIndex(times), arrays["offsets"])
        return Timestamps(utc_times, is_date_only, is_midnight)

    return table.memoize(("timestamps", header, end_of_day), parse)


def infer_date_order(table: RawTable, header: str) -> str:
    """Return `dmy` or `mdy` if a sample of the column is valid in only that order; otherwise an empty string."""
    if not table.is_text(header) or not match_texts(table.sample_cells(header), r"(\d\d?[-/.]){2}.+").any():
        return ""
    sample, orders = table.sample_rows(200, [header]), []
    for order in ("dmy", "mdy"):
        with suppress(UserError):
            options = table.options.model_copy(update={"date_order": order})
            parse_timestamps(replace(sample, options=options), header)
            orders.append(order)
    return orders[0] if len(orders) == 1 else ""


def parse_iso_texts(texts: pd.Series) -> np.ndarray | None:
    """Return `texts` as M8[us], if each is a naive ISO 8601 timestamp or, giving NaT, has at most four bytes."""
    strings = pa.chunked_array(pa.array(texts))
    lengths = pc.binary_length(strings).to_numpy()
    if not (np.isin(lengths, _ISO_LENGTHS) | (is_short := lengths <= 4)).all():
        return None
    times = np.full(len(texts), np.datetime64("NaT", "us"))
    strings = strings.filter(~is_short) if is_short.any() else strings
    try:
        strings[:1].cast(pa.timestamp("us"))  # Arrow is slow to reject a whole column
        times[~is_short] = strings.cast(pa.timestamp("us")).to_numpy()
    except pa.ArrowInvalid:
        return None
    return None if (times < np.datetime64("1000")).any() else times


def convert_to_utc(local_times: pd.DatetimeIndex, timezone: str) -> pd.DatetimeIndex:
    """Convert naive `local_times` in `timezone` to UTC.

    A time that occurs twice at the end of daylight saving time is the later instant, which cannot leak.
    """
    is_dst = np.zeros(len(local_times), bool)
    return local_times.tz_localize(timezone, ambiguous=is_dst, nonexistent="shift_forward").tz_convert("UTC")


def _apply_offsets(table: RawTable, header: str, times: pd.DatetimeIndex, offsets: np.ndarray) -> pd.DatetimeIndex:
    """Convert local `times` to UTC by `offsets` (minutes) or, where these are NaN, by `--timezone`."""

    def compute_offset_mask(chunk: RawTable) -> np.ndarray:
        return ~np.isnan(_parse_local_times(chunk, header)["offsets"])

    timezone, chunks = table.options.timezone, table.iter_chunks()
    if not table.summarize(("has offsets", header), lambda: any(compute_offset_mask(chunk).any() for chunk in chunks)):
        return convert_to_utc(times, timezone) if timezone else times
    utc_times = (times - np.nan_to_num(offsets).astype("m8[m]")).tz_localize("UTC")
    if timezone:
        return utc_times.where(~np.isnan(offsets), convert_to_utc(times, timezone))
    cause = "has no time zone, but other rows have one. Set its zone, such as --timezone Europe/Berlin."
    table.check_rows(header, lambda chunk: ~compute_offset_mask(chunk) & ~chunk.compute_blank_mask(header), cause)
    return utc_times


def _parse_local_times(chunk: RawTable, header: str) -> Arrays:
    """Return each row's `times` (local, in microseconds), `offsets` (minutes or NaN), `is_date_only`, `is_invalid`."""
    parse = _parse_datetimes if chunk.frame[header].dtype.kind == "M" else _parse_texts
    return chunk.memoize_arrays(("local times", header), lambda: parse(chunk, header))


def _parse_datetimes(chunk: RawTable, header: str) -> Arrays:
    times = pd.DatetimeIndex(chunk.get_column(header)).as_unit("us")
    offsets, false_mask = np.full(len(times), np.nan, np.float32), np.zeros(len(times), bool)
    if times.tz is not None:
        utc_times, times = times.tz_convert(None), times.tz_localize(None)
        offsets = ((times - utc_times) / pd.Timedelta(minutes=1)).to_numpy(np.float32)
    return {
        "times": times.to_numpy().view(np.int64),
        "offsets": offsets,
        "is_date_only": false_mask,
        "is_invalid": false_mask,
    }


def _parse_iso_column(chunk: RawTable, header: str) -> Arrays:
    """Return each row's `times` and `is_date_only`, or nothing if `parse_iso_texts` does not apply to the chunk."""

    def parse() -> Arrays:
        codes, texts = chunk.encode_texts(header)
        if (times := parse_iso_texts(texts)) is None:
            return {}
        is_date_only = pc.binary_length(pa.chunked_array(pa.array(texts))).to_numpy() == _ISO_LENGTHS[0]
        return {"times": times.view(np.int64)[codes], "is_date_only": is_date_only[codes]}

    return chunk.memoize_arrays(("ISO times", header), parse)


def _parse_texts(chunk: RawTable, header: str) -> Arrays:
    if arrays := _parse_iso_column(chunk, header):
        is_invalid = np.isnat(arrays["times"].view("M8[us]")) & ~chunk.compute_blank_mask(header)
        return arrays | {"offsets": np.full(len(is_invalid), np.nan, np.float32), "is_invalid": is_invalid}
    order = chunk.summarize(("date order", header), lambda: _resolve_date_order(chunk, header))
    codes, parts, is_blank = chunk.factorize(header)[0], _split_column(chunk, header), chunk.compute_blank_mask(header)
    date_texts = parts["date"].dictionary_encode()
    candidates = (_parse_date_candidates(text, chunk.options.date_order) for text in date_texts.dictionary.to_pylist())
    dates = np.array([dates.get(_ANY_ORDER, dates.get(order)) for dates in candidates], "M8[us]")
    hour, minute, second = (_parse_digits(parts[name]) for name in ("hour", "minute", "second"))
    is_am, is_pm = (np.asarray(pc.equal(parts["meridiem"], letter)) for letter in "ap")
    is_valid = (minute < 60) & (second < 61) & (hour <= np.where(is_am | is_pm, 12, 24))
    is_valid &= (hour < 24) | (minute + second == 0)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    clock_times = np.round(((hour * 60 + minute) * 60 + second) * 1e6).astype("m8[us]")
    times = dates[date_texts.indices.to_numpy()] + clock_times
    zones = parts["zone"].dictionary_encode()
    offsets = np.array([*map(_parse_offset, zones.dictionary.to_pylist())], np.float32)[zones.indices.to_numpy()]
    return {
        "times": times.view(np.int64)[codes],
        "offsets": offsets[codes],
        "is_date_only": np.asarray(pc.equal(parts["hour"], ""))[codes] & ~is_blank,
        "is_invalid": (np.isnat(times) | ~is_valid)[codes] & ~is_blank,
    }


def _split_column(chunk: RawTable, header: str) -> dict[str, pa.Array]:
    """Return `_split_timestamps` of the chunk's distinct texts."""
    return chunk.memoize(("timestamp parts", header), lambda: _split_timestamps(chunk.factorize(header)[1]))


def _split_timestamps(texts: pd.Series) -> dict[str, pa.Array]:
    """Return an array for each named group of `_TIMESTAMP`, with empty strings for absent parts."""
    strings = pa.chunked_array(pa.array(texts)).combine_chunks()
    if match_texts(texts, f"{_ISO_TIMESTAMP}|{_SHORT_WORD}").all():  # slicing is several times faster than capturing
        binary, empty = strings.cast(pa.large_binary()), pa.repeat("", len(strings))
        slices = {
            name: pc.binary_slice(binary, *bounds).view(pa.large_string()) for name, bounds in _ISO_SLICES.items()
        }
        return slices | {"meridiem": empty, "zone": empty}
    strings = pc.utf8_lower(strings)
    if not pc.all(pc.string_is_ascii(strings)).as_py():
        strings = pc.utf8_normalize(strings, "NFKC")
    parts = pc.extract_regex(strings, _TIMESTAMP)
    return {field.name: part.fill_null("") for field, part in zip(parts.type, parts.flatten(), strict=True)}


def _parse_digits(digits: pa.Array) -> np.ndarray:
    return pc.utf8_lpad(pc.replace_substring(digits, ",", "."), 1, "0").cast(pa.float64()).to_numpy()


def _parse_offset(zone: str) -> float:
    """Return the UTC offset in minutes of a suffix such as `+01:00` or `z`, or NaN if `zone` is empty."""
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (-1 if "-" in zone else 1) * (int(digits[:2]) * 60 + int(digits[2:])) if zone else np.nan


def _resolve_date_order(table: RawTable, header: str) -> str:
    """Return the one order in which all dates of the column are read. Raise `UserError` if there is none."""
    candidates_by_text: dict[str, _DateCandidates] = {}
    for chunk in table.iter_chunks() if table.frame[header].dtype.kind != "M" else ():
        if _parse_iso_column(chunk, header):
            continue
        if not match_texts(chunk.factorize(header)[1], f"[0-9]{{4}}-.*|{_SHORT_WORD}").all():
            for text in _split_column(chunk, header)["date"].unique().to_pylist():
                if (dates := _parse_date_candidates(text, table.options.date_order)) and _ANY_ORDER not in dates:
                    candidates_by_text[text] = dates

    def check_dates(mask: np.ndarray, cause: str) -> None:
        texts = pa.array(list(compress(candidates_by_text, mask)), pa.large_string())

        def compute_row_mask(chunk: RawTable) -> np.ndarray:
            return np.asarray(pc.is_in(_split_column(chunk, header)["date"], texts))[chunk.factorize(header)[0]]

        if len(texts):
            table.check_rows(header, compute_row_mask, cause)

    candidates = list(candidates_by_text.values())
    orders = _find_valid_orders(candidates)
    if not orders:
        first_order = set(candidates[int(np.argmin(list(map(len, candidates))))])
        is_conflict = np.array([not first_order.issubset(dates) for dates in candidates])
        check_dates(is_conflict, "has day and month in another order than other rows. Use one order.")
    if len(orders) > 1 and _compute_ambiguity_mask(candidates, orders).any():
        table_dates = set(_split_timestamps(table.sample_all_texts())["date"].to_pylist())
        orders = orders & _find_valid_orders([_parse_date_candidates(text, None) for text in table_dates]) or orders
        cause = f"is an ambiguous date. Add {' or '.join(f'--date-order {order}' for order in sorted(orders))}."
        check_dates(_compute_ambiguity_mask(candidates, orders), cause)
    return min(orders)


def _find_valid_orders(candidates: list[_DateCandidates]) -> set[str]:
    """Return the date orders in which every order-dependent text is valid."""
    order_dependent = (dates for dates in candidates if dates and _ANY_ORDER not in dates)
    return {"dmy", "mdy", "ymd"}.intersection(*order_dependent)


def _compute_ambiguity_mask(candidates: list[_DateCandidates], orders: set[str]) -> np.ndarray:
    return np.array([len({dates.get(order) for order in orders}) > 1 for dates in candidates], bool)


@lru_cache(2**16)  # the chunks of a column have the same dates
def _parse_date_candidates(text: str, date_order: str | None) -> _DateCandidates:
    text = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1-\2-\3", re.sub(_WEEKDAY, "", text))
    if not (match := _DATE.fullmatch(text)):
        return {}
    parts = match.groups()
    if len(parts[0]) == 4 and parts[0].isdigit():
        order = "ymd"
    elif parts[0].isalpha() or parts[1].isalpha():
        order = "mdy" if parts[0].isalpha() else "ymd" if date_order == "ymd" and len(parts[2]) < 4 else "dmy"
    else:
        usual_orders = ["dmy"] if "." in text else ["dmy", "mdy", "ymd"] if "-" in text else ["dmy", "mdy"]
        orders = [date_order] if date_order else usual_orders
        return {order: date for order in orders if (date := _build_date(parts, order))}
    return {_ANY_ORDER: date} if (date := _build_date(parts, order)) else {}


def _build_date(parts: tuple[str, ...], order: str) -> datetime.date | None:
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    month = next((str(number) for number, name in enumerate(_MONTHS, 1) if name.startswith(month)), month)
    try:
        century = {2: 2000 if int(year) < 69 else 1900, 4: 0}[len(year)]
        return datetime.date(century + int(year), int(month), int(day))
    except (ValueError, KeyError):
        return None
