"""A synthetic hospital export with units, mixed facts and dates, as long or wide tables."""

import numpy as np
import pandas as pd

UNITS = {"Heart rate": "bpm", "Creatinine": "mg/dL", "Lactate": "mmol/L", "Temperature": "°C", "FiO2": "%"}
RARE_VARIABLE = "Troponin"


def make_hospital(stay_count=160, seed=0, prefix=""):
    """Return frames for `data=`. The risk rises with each variable but temperature, with `bmi`, and in ward 3."""
    rng = np.random.default_rng(seed)
    severity, ward = rng.normal(size=stay_count), rng.choice(["3", "4", "CCU"], stay_count)
    bmi = rng.normal(27, 4, stay_count).round(1)
    logits = 2 * severity + 2.5 * (ward == "3") + 0.3 * (bmi - 27) - 1.5
    stays = pd.DataFrame(
        {
            "stay_id": [f"{prefix}{index}" for index in range(stay_count)],
            "died": (rng.logistic(size=stay_count) < logits) * 1,
            "age": rng.integers(30, 90, stay_count),
            "sex": rng.choice(["F", "M"], stay_count),
            "ward": ward,
            "bmi": bmi,
            "end": 72,
        }
    )
    indices = np.repeat(np.arange(stay_count), 4)
    rows = pd.DataFrame({"stay_id": stays["stay_id"].to_numpy()[indices]})
    rows["time"] = np.tile([1, 15, 30, 45], stay_count) + rng.integers(1, 100, len(rows)) / 60
    level, noise = severity[indices], rng.normal(size=(5, len(rows)))
    values = {
        "Heart rate": (85 + 10 * level + 6 * noise[0]).round(),
        "Creatinine": np.exp(0.4 * level + 0.15 * noise[1]).round(2),
        "Lactate": (1.6 * np.exp(0.4 * level + 0.2 * noise[2])).round(2),
        "Temperature": (37 + 0.5 * noise[3]).round(1),
        "FiO2": np.where(level > 1, 100, (45 + 10 * level + 6 * noise[4]).clip(21).round()),
        RARE_VARIABLE: np.where(indices % 12 == 5, np.exp(noise[0] - 3).round(3), np.nan),
    }
    events = rows.assign(**values).melt(["stay_id", "time"]).dropna(ignore_index=True)
    return {"stays": stays, "events": events.assign(unit=events["variable"].map(UNITS).fillna("ng/mL"))}


def select_stays(frames, stay_ids):
    return {name: frame[frame["stay_id"].isin(stay_ids)] for name, frame in frames.items()}


def edit_variable(frames, name, convert=None, stay_ids=None, **columns):
    """Return a copy in which the rows of variable `name` have `columns` replaced, and their values converted."""
    events = frames["events"].copy()
    mask = (events["variable"] == name) & (stay_ids is None or events["stay_id"].isin(stay_ids))
    if convert:
        events.loc[mask, "value"] = convert(events.loc[mask, "value"])
    for column, value in columns.items():
        events.loc[mask, column] = value
    return frames | {"events": events}


def drop_variables(frames, *names):
    return frames | {"events": frames["events"][~frames["events"]["variable"].isin(names)]}


def edit_stays(frames, **columns):
    return frames | {"stays": frames["stays"].assign(**columns)}


def convert_to_wide(frames):
    events = frames["events"].pivot_table("value", ["stay_id", "time"], "variable")
    return frames | {"events": events.reset_index().rename_axis(columns=None)}


def convert_to_dates(frames):
    """Return a copy with timestamps in place of hours."""
    stays, events = frames["stays"], frames["events"]
    starts = pd.Timestamp("2024-03-01 06:30") + pd.to_timedelta(np.arange(len(stays)) * 29, "h")
    times = events["stay_id"].map(pd.Series(starts, stays["stay_id"])) + pd.to_timedelta(events["time"], "h")
    return {
        "stays": stays.assign(start=starts, end=starts + pd.Timedelta(hours=72)),
        "events": events.assign(time=times.dt.round("min")),
    }
