"""The script that a user would write for PhysioNet 2012, with pandas and LightGBM alone.

`python pandas_script.py DATA SPLITS_FILE SPLIT_COLUMN OUT` writes each stay's probability to the CSV file OUT.
"""

import io
import sys
from pathlib import Path

import lightgbm
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

DESCRIPTORS = ["Age", "Gender", "Height", "ICUType"]
AGGREGATES = ["first", "last", "min", "max", "mean", "std", "count"]
WINDOWS = [(0, 48), (0, 24), (24, 48), (36, 48)]
# Small trees on few columns and coarse bins: usual for a wide table, and faster than the defaults.
PARAMETERS = {"objective": "binary", "learning_rate": 0.03, "num_leaves": 15, "feature_fraction": 0.2, "max_bin": 63}


def read_events(directory: Path) -> pd.DataFrame:
    """Parse all records in one call, which is several times faster than a `read_csv` for each file."""
    bodies = (path.read_text().partition("\n")[2] for path in sorted(directory.glob("set-*/*.txt")))
    events = pd.read_csv(
        io.StringIO("\n".join(bodies)),
        names=["time", "variable", "value"],
        dtype={"time": "category", "variable": "category"},
    )
    events["stay"] = events["value"].where(events["variable"] == "RecordID").ffill().astype(int)
    events["hours"] = events["time"].map(lambda time: int(time[:2]) + int(time[3:]) / 60).astype(float)
    return events[(events["variable"] != "RecordID") & (events["value"] != -1)]


def build_features(events: pd.DataFrame) -> pd.DataFrame:
    is_descriptor = events["variable"].isin(DESCRIPTORS)
    blocks = [events[is_descriptor].groupby(["stay", "variable"])["value"].first().unstack()]
    for start, stop in WINDOWS:
        window = events[~is_descriptor & events["hours"].between(start, stop)]
        blocks.append(window.groupby(["stay", "variable"])["value"].agg(AGGREGATES).unstack())
    return pd.concat([block.set_axis(range(block.shape[1]), axis=1) for block in blocks], axis=1, ignore_index=True)


def main(directory: Path, splits_path: str, split_column: str, output_path: str) -> None:
    features = build_features(read_events(directory))
    outcomes = pd.concat(pd.read_csv(path, index_col="RecordID") for path in directory.glob("Outcomes-*.txt"))
    labels = outcomes["In-hospital_death"].reindex(features.index)
    splits = pd.read_csv(splits_path, index_col=0)[split_column].reindex(features.index)
    train, val = (lightgbm.Dataset(features[splits == name], labels[splits == name]) for name in ("train", "val"))
    callbacks = [lightgbm.early_stopping(50, verbose=False)]
    booster = lightgbm.train(PARAMETERS | {"verbose": -1}, train, 2000, valid_sets=[val], callbacks=callbacks)
    probabilities = pd.Series(booster.predict(features), features.index, name="probability")
    probabilities.to_csv(output_path)
    test = labels[splits == "test"], probabilities[splits == "test"]
    print(f"AUROC {roc_auc_score(*test):.3f}, AUPRC {average_precision_score(*test):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
