"""Cohorts without signal, and fast training runs on them."""

import numpy as np
import pandas as pd
from synthetic_data import FAST_SETTINGS

import vitimm_core
from vitimm_core.storage.csv import read_csv


def make_noise_cohort(stay_count=200, seed=0, variables=("Heart rate", "Sodium")):
    """Return frames for `data=` in which nothing predicts `died`. Values are integers, as in charted data."""
    rng = np.random.default_rng(seed)
    ids = np.arange(stay_count).astype(str)
    stays = pd.DataFrame({"stay_id": ids, "end": 100, "died": (rng.random(stay_count) < 0.3).astype(int)})
    index = pd.MultiIndex.from_product([ids, variables, np.arange(1, 48, 4)], names=["stay_id", "variable", "time"])
    events = index.to_frame(index=False).assign(value=rng.normal(100, 12, len(index)).round())
    return {"stays": stays, "events": events}


def add_variable(frames, name, values, time=2.0, **columns):
    """Return `frames` with one event for each stay whose entry in `values` is not missing."""
    events = pd.DataFrame({"stay_id": frames["stays"]["stay_id"], "variable": name, "time": time, "value": values})
    return frames | {"events": pd.concat([frames["events"], events.assign(**columns).dropna(subset="value")])}


def renumber_stays(frames, new_ids):
    mapping = dict(zip(frames["stays"]["stay_id"], map(str, new_ids), strict=True))
    return {name: frame.assign(stay_id=frame["stay_id"].map(mapping)) for name, frame in frames.items()}


def concat_cohorts(*cohorts):
    return {name: pd.concat([frames[name] for frames in cohorts], ignore_index=True) for name in cohorts[0]}


def train_run(frames, output_directory, **settings):
    defaults = {"modality": "clinical", "label": "died", "model": "trees", **FAST_SETTINGS}
    return vitimm_core.train(frames, out=output_directory, **defaults | settings)


def read_audit(directory):
    return read_csv(directory / "report" / "leak_audit.csv").set_index("Of")["Found"].astype(str)


def read_page_head(directory):
    page = (directory / "report.html").read_text("utf-8").replace("&#39;", "'")
    return page[page.index("<header>") : page.index("</header>")]
