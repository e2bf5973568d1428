"""Seeded property tests of the number and timestamp parsers."""

import contextlib
import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from vitimm_core import UserError
from vitimm_core.sources.readers.numbers import parse_numbers
from vitimm_core.sources.tables import Options
from vitimm_core.sources.tables.column_mapping import ColumnMapping
from vitimm_core.sources.tables.loading import read_mapped_table
from vitimm_core.sources.tables.times import parse_times


def make_table(cells, **options):
    frame = pd.DataFrame({"stay_id": "a", "x": list(cells)})
    return read_mapped_table(frame, ColumnMapping("events"), Options(**options))


def make_timestamps(count=200):
    rng = random.Random(0)
    return [datetime(1990, 1, 1) + timedelta(minutes=rng.randrange(30_000_000)) for _ in range(count)]


@pytest.mark.parametrize(
    ("thousands", "decimal"), [("", "."), ("", ","), (",", "."), (".", ","), ("\u202f", ","), ("’", ".")]
)
def test_numbers_round_trip_in_every_format(thousands, decimal):
    rng = random.Random(0)
    digit_counts = [rng.randrange(5) for _ in range(500)]
    numbers = [round(rng.uniform(-1, 1) * 10 ** rng.randrange(9), digits) for digits in digit_counts]
    translation = str.maketrans({",": thousands, ".": decimal, "-": "−"})
    texts = [
        f"{number:,.{digits}f}".translate(translation) for number, digits in zip(numbers, digit_counts, strict=True)
    ]
    assert parse_numbers(make_table(texts), "x").tolist() == numbers


def test_a_float_in_a_text_column_is_not_parsed_with_a_thousands_separator():
    assert parse_numbers(make_table([1.234, "2,5", "1.234"], decimal=","), "x").tolist() == [1.234, 2.5, 1234]


@pytest.mark.parametrize(
    "timestamp_format",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%S.%f",
        "%Y/%m/%d %H:%M:%S",
        "%d.%m.%Y %H.%M",
        "%d/%m/%y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%d%b%Y:%H:%M:%S",
        "%A, %B %d, %Y at %I:%M%p",
    ],
)
def test_timestamps_round_trip_in_every_format(timestamp_format):
    times = parse_times(make_table(timestamp.strftime(timestamp_format) for timestamp in make_timestamps()), "x")
    assert times.values.times.tolist() == make_timestamps()


def test_timestamps_with_utc_offsets_are_converted_to_utc():
    rng = random.Random(0)
    instants = [timestamp.replace(tzinfo=UTC) for timestamp in make_timestamps()]
    local_times = [instant.astimezone(timezone(timedelta(minutes=30 * rng.randrange(-24, 25)))) for instant in instants]
    assert (
        parse_times(make_table(instant.isoformat() for instant in local_times), "x").values.times.tolist() == instants
    )
    datetime_column = pd.DatetimeIndex(instants).tz_convert("America/New_York")
    assert parse_times(make_table(datetime_column), "x").values.times.tolist() == instants


def test_random_text_is_parsed_or_refused_without_crashes_or_missing_times():
    rng = random.Random(0)
    tokens = ["2024", "01", "13", "7", "000", "-", "/", ".", ",", ":", " ", "T", "e", "+", "may", "pm", "Z", "²"]
    for _ in range(150):
        cells = ["".join(rng.choices(tokens, k=rng.randint(1, 8))) for _ in range(rng.randint(1, 2))]
        with contextlib.suppress(UserError):
            assert not np.isinf(parse_numbers(make_table(cells), "x")).any()
        with contextlib.suppress(UserError):
            values = parse_times(make_table(cells), "x", required=True).values
            assert not pd.isna(getattr(values, "times", values)).any()
