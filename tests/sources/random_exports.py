"""Writes seeded, irregular exports, in which the evidence for each decision about a column is in few of its rows."""

import gzip
import random
from datetime import datetime, timedelta

import pandas as pd

STAY_COUNT = 12
_TIME_FORMATS = ("%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%Y%m%d%H%M", "hours", "minutes")
_FAULTS = {
    "time": ("", "31/31/2024 10:00", "13/01/2024 10:00", "01/13/2024 10:00", "2024-01-02 10:00+01:00"),
    "stay_id": ("", "1.2E+11", "unlisted"),
    "variable": ("",),
    "end": ("2001-01-01 10:00", "-5"),
    "status": ("odd", "strange"),
}


def write_random_export(directory, seed):
    """Write `stays` and `events` in one of many shapes and formats. About a third have invalid cells."""
    rng = random.Random(seed)
    starts = [datetime(2024, 1, 1, rng.randrange(24)) + timedelta(days=rng.randrange(6)) for _ in range(STAY_COUNT)]
    starts[-1] += timedelta(days=14 * (rng.random() < 0.9))
    ends = [start + timedelta(hours=100) for start in starts]
    stays = pd.DataFrame({"stay_id": [f"s{index}" for index in range(STAY_COUNT)], "start": starts, "end": ends})
    stays = stays.assign(subject_id=[f"p{index // 2}" for index in range(STAY_COUNT)], died=[0, 1] * (STAY_COUNT // 2))
    time_format, is_wide = rng.choice(_TIME_FORMATS), rng.random() < 0.3
    rows = _make_rows(rng, starts, time_format, is_wide)
    rows += rng.choices(rows, k=15)
    if rng.random() < 0.7:
        rng.shuffle(rows)
    events = pd.DataFrame(rows)
    optional_headers = ["known", "end", "status", "order_id", "duration_minutes", "deathtime", "note", "state"]
    events = events.drop(columns=[name for name in optional_headers if rng.random() < 0.6], errors="ignore")
    for header in (header for header in _FAULTS if header in events and rng.random() < 0.08):
        events.loc[rng.sample(range(len(events)), 3), header] = rng.choices(_FAULTS[header], k=3)
    if "%" in time_format and rng.random() < 0.25:
        events["patient_id"] = events.pop("stay_id").map(dict(zip(stays["stay_id"], stays["subject_id"], strict=True)))
    elif rng.random() < 0.3:
        events["subject_id"] = events["stay_id"].map(stays.set_index("stay_id").pop("subject_id"))
        stays = stays.drop(columns="subject_id")
    if " " in time_format and rng.random() < 0.3:
        parts = events["time"].str.partition(" ")
        events = events.assign(time=parts[2], date=parts[0])
    if not is_wide and rng.random() < 0.15:
        events = events.rename(columns={"variable": "what", "value": "number"})
    directory.mkdir(parents=True)
    stays.to_csv(directory / "stays.csv", index=False)
    _write_events(rng, events, directory)
    return directory


def _make_rows(rng, starts, time_format, is_wide):
    def format_time(stay, hours, is_date=False):
        if "%" not in time_format:
            return f"{hours * (60 if time_format == 'minutes' else 1):.2f}"
        time = starts[stay] + timedelta(hours=hours)
        return (time.replace(hour=0, minute=0) if is_date else time).strftime(time_format)

    numbers = rng.choice((["1.250", "80", "7.5"], ["1,250"] * 6 + ["80"] * 12 + ["7,5"], ["3", "5"]))
    numbers = ["1,250", "80"] if rng.random() < 0.08 else numbers
    rows, has_joined_end = [], rng.random() < 0.3
    for index in range(rng.randrange(100, 180)):
        stay, hours = rng.randrange(STAY_COUNT), rng.randrange(240) / 4
        variable = rng.choice(["HR", "HR", "hr", "Weight", "Lactate", "Heparin", "Heparin", "Rare"][: 7 + index % 2])
        is_dose = variable == "Heparin" and not is_wide
        is_date = variable == "Weight" or (variable == "Rare" and stay % 2)
        value = rng.choice([*numbers * 5, "", ">15", "Held"])
        row = {"stay_id": f"s{stay}", "time": format_time(stay, hours, is_date)}
        if is_wide:
            row |= {"hr": value, "hr_unit": rng.choice(["bpm", "BPM", "bpm"]), "lactate": rng.choice(["", "", value])}
            row |= {"lactate_result_time": rng.choice(["", format_time(stay, hours + 2)])}
            row |= {"height": str(150 + stay), "flag": rng.choice(["", str(stay % 2)])}
        else:
            row |= {"variable": variable, "value": value, "kind": "medication" * is_dose}
            row |= {"unit": "" if is_dose else rng.choice(["g/L", "g/l", "g/L", ""]), "order_id": str(index // 2)}
            row |= {"status": rng.choice(["given", "given", "held", "stopped"]), "state": rng.choice("AB")}
            row |= {"duration_minutes": rng.choice(["", "30"]), "note": rng.choice(["", 'a "b"\nc,\n\nd', "e"])}
        row["known"] = format_time(stay, hours + 1) if variable == "Lactate" and rng.random() < 0.8 else ""
        end_hours = 100 if has_joined_end else hours + rng.randrange(25, 60) if is_dose else None
        row["end"] = "" if end_hours is None else format_time(stay, end_hours)
        row["deathtime"] = format_time(stay, 70 + index % 3) if stay % 2 else ""
        rows.append(row)
    return rows


def _write_events(rng, events, directory):
    file_format = rng.choice(("csv", "csv", "csv.gz", "parquet", "feather", "parts"))
    if file_format == "parts":
        (directory / "events").mkdir()
        half = len(events) // 2
        events[:half].to_csv(directory / "events" / "0.csv", index=False)
        _convert_numbers(events[half:]).iloc[:, ::-1].to_parquet(directory / "events" / "1.parquet")
    elif file_format in ("parquet", "feather"):
        getattr(_convert_numbers(events), f"to_{file_format}")(directory / f"events.{file_format}")
    else:
        separator = rng.choice(",;\t")
        text = events.to_csv(index=False, sep=separator, lineterminator=rng.choice(("\n", "\r\n")))
        # A quote within an unquoted cell, a comment and a row of totals.
        text = text.replace("e" + separator + "\n", '5" tube\n', 1).replace("\ns3", "\n# a comment\ns3", 1)
        data = ("Export of events\n\n" + text + "Total" + separator + "5\n").encode()
        (directory / f"events.{file_format}").write_bytes(gzip.compress(data) if "gz" in file_format else data)


def _convert_numbers(events):
    numbers = {name: pd.to_numeric(column, errors="coerce") for name, column in events.items()}
    return events.assign(
        **{name: column for name, column in numbers.items() if (column.notna() == (events[name] != "")).all()}
    )
