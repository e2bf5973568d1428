"""Small synthetic cohorts, and settings under which they train in a second or two."""

import numpy as np
import pandas as pd

VARIABLES = ("Heart rate", "Lactate", "Sodium", "Urine")

# A one-block image encoder with random weights, and no teacher.
FAST_SETTINGS = {
    "chart": {"panel": [16, 16]},
    "members": 2,
    "image": {"blocks": 1, "pretrained": False, "size": 32},
    "teacher": 0,
    "epochs": 2,
    "device": "cpu",
}


def make_cohort(stay_count=120, seed=0, facts=False, prefix=""):
    """Return frames for `data=`. Stays that `died` have a high lactate in hours 36 to 48 only.

    `facts` adds age and sex, and `prefix` starts each stay id.
    """
    rng = np.random.default_rng(seed)
    ids = [f"{prefix}{number}" for number in range(stay_count)]
    died = rng.random(stay_count) < 0.4
    stays = pd.DataFrame({"stay_id": ids, "died": died.astype(int)})
    if facts:
        stays = stays.assign(age=rng.integers(6, 9, stay_count) * 10, sex=rng.choice(["F", "M"], stay_count))
    index = pd.MultiIndex.from_product([range(stay_count), VARIABLES, range(12)], names=["stay", "variable", "point"])
    events = index.to_frame(index=False)
    events["time"] = (4 * events["point"] + rng.uniform(0.2, 3.8, len(events))).round(2)
    has_signal = died[events["stay"]] & (events["variable"] == "Lactate") & (events["time"] >= 36)
    events["value"] = (rng.normal(10, 1, len(events)) + 4 * has_signal).round(3)
    events["stay_id"] = np.array(ids)[events["stay"]]
    return {"stays": stays, "events": events[["stay_id", "time", "variable", "value"]]}


def write_cohort(frames, directory):
    """Write each of `frames` as NAME.csv in `directory`, and return that."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


def get_fast_flags():
    """Return `FAST_SETTINGS` as `--set` flags, without `epochs` and `device`."""
    settings = {f"{kind}.{key}": value for kind in ("chart", "image") for key, value in FAST_SETTINGS[kind].items()}
    settings |= {"teacher": 0, "members": 2}
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={str(value).lower()}")]
