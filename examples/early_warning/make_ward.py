"""Writes two CSV files of synthetic stays for docs/early-warning.md: `python make_ward.py DIRECTORY [STAY_COUNT]`.

Each stay has a hidden severity. In some it rises: the vital signs follow it at once, and lactate some hours later.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

# Unit, hours between values, mean, change for each unit of severity, noise, lag in hours, and hours until known.
VARIABLES = {
    "Heart rate": ("bpm", 1, 82, 18, 7, 0, 0),
    "MAP": ("mmHg", 1, 80, -10, 6, 0, 0),
    "Respiratory rate": ("/min", 2, 17, 5, 2.5, 0, 0),
    "Lactate": ("mmol/L", 6, 1.6, 4.0, 0.4, 6, 1),
}


def make_events(start: pd.Timestamp, length: float, rng: np.random.Generator) -> pd.DataFrame:
    """Return the events of one stay of `length` hours."""
    rise_hour = rng.uniform(6, length) if rng.random() < 0.4 else np.inf
    tables = []
    for name, (unit, interval, mean, effect, noise, lag, delay) in VARIABLES.items():
        hours = np.arange(rng.uniform(0, interval), length, interval)
        severity = np.clip((hours - lag - rise_hour) / 12, 0, 1.3)
        values = mean + effect * severity + noise * (rng.normal() * 0.8 + rng.normal(size=len(hours)))
        times = (start + pd.to_timedelta(hours, "h")).round("min")
        columns = {"time": times, "result_time": times + pd.Timedelta(hours=delay), "variable": name}
        tables.append(pd.DataFrame(columns | {"value": values.clip(mean / 4).round(1), "unit": unit}))
    return pd.concat(tables).sort_values("time")


def main(directory: str, stay_count: str = "300") -> None:
    rng, count = np.random.default_rng(0), int(stay_count)
    starts = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 365 * 1440, count)), "min")
    lengths = rng.integers(20, 90, count)
    stays = pd.DataFrame({"stay_id": [f"S{number}" for number in range(1, count + 1)]})
    stays["patient_id"] = [f"P{number}" for number in rng.integers(0, 5 * count, count)]
    stays["start"], stays["end"] = starts, starts + pd.to_timedelta(lengths, "h")
    stays["age"], stays["sex"] = rng.integers(16, 90, count), rng.choice(["F", "M"], count)
    events = {name: make_events(*stay, rng) for name, *stay in zip(stays["stay_id"], starts, lengths, strict=True)}
    Path(directory).mkdir(parents=True, exist_ok=True)
    stays.to_csv(Path(directory, "stays.csv"), index=False)
    table = pd.concat(events, names=["stay_id", None]).reset_index("stay_id")
    table.to_csv(Path(directory, "events.csv"), index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
