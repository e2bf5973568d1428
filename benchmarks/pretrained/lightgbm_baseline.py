"""Plain LightGBM on pandas aggregates. Its settings are common defaults for tabular clinical data, and untuned."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.pretrained.experiment import Split
from benchmarks.pretrained.physionet2019 import compute_alarm_gains, read_rows
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.models.trees.lightgbm_runtime import lightgbm
from vitimm_core.tasks.splits import assign_splits

SETTINGS = {"num_leaves": 15, "subsample": 0.8, "subsample_freq": 1, "colsample_bytree": 0.3, "reg_lambda": 1}
AGGREGATES = ["first", "last", "min", "max", "mean", "std", "count"]
VITAL_SIGNS = ["HR", "O2Sat", "Temp", "SBP", "MAP", "DBP", "Resp"]
MIN_COVERAGE, MIN_EARLY_STOPPING_COUNT, NEGATIVE_FRACTION = 0.05, 500, 0.25


def fit_classifier(features: pd.DataFrame, labels: pd.Series, splits: pd.Series, **settings: float) -> np.ndarray:
    """Return a probability for every row. A validation split too small for early stopping is trained on instead."""
    is_train, is_val = splits == "train", splits == "val"
    settings = SETTINGS | {"learning_rate": 0.02, "min_child_samples": min(20, is_train.sum() // 20)} | settings
    model = lightgbm.LGBMClassifier(n_estimators=300, random_state=0, n_jobs=0, verbose=-1, **settings)
    if is_val.sum() < MIN_EARLY_STOPPING_COUNT:
        model.fit(features[is_train | is_val], labels[is_train | is_val])
    else:
        validation = {"eval_X": features[is_val], "eval_y": labels[is_val]}
        model.set_params(n_estimators=3000)
        callbacks = [lightgbm.early_stopping(50, verbose=False)]
        model.fit(features[is_train], labels[is_train], callbacks=callbacks, **validation)
    is_scored = splits.isin(["val", "test"])
    probabilities = np.full(len(features), np.nan)
    probabilities[is_scored] = model.predict_proba(features[is_scored])[:, 1]
    return probabilities


@cache
def aggregate_stays(directory: Path, hours: float) -> pd.DataFrame:
    """Return the facts, and the aggregates of each measurement that is known by `hours`, by `stay_id`.

    The variables are merged, converted and cleaned by concept, so the baseline has the network's inputs.
    """
    dataset, tables = PreparedDataset.open(directory), []
    rows = dataset.stays.index.to_series()
    for _, block_rows in rows.groupby(dataset.find_block_indices(rows.to_numpy())):
        events = dataset.read_events(block_rows.to_numpy()).to_pandas()
        is_measurement = events["kind"].isna() | (events["kind"] == "measurement")
        events = events[is_measurement & events["hours"].between(0, hours) & ~(events["known_hours"] > hours)]
        has_concept = events["concept"].notna() & (events["concept"] != "")
        events = events.assign(
            name=events["concept"].astype(str).where(has_concept, events["variable"].astype(str)),
            value=events["concept_value"].where(has_concept, events["value"]),
        )
        events = events.dropna(subset="value").sort_values("hours", kind="stable")
        tables.append(events.groupby(["stay", "name"])["value"].agg(AGGREGATES))
    aggregates = pd.concat(tables).unstack().reindex(rows)
    aggregates = aggregates.loc[:, aggregates.notna().mean() >= MIN_COVERAGE].sort_index(axis=1)
    aggregates.columns = [f"aggregate_{index}" for index in range(aggregates.shape[1])]  # LightGBM restricts names
    facts = dataset.stays[dataset.fact_names]
    facts = facts.astype(dict.fromkeys(facts.select_dtypes(exclude="number"), "category"))
    return pd.concat([facts, aggregates], axis=1).set_index(dataset.stays["stay_id"])


def predict_stays(split: Split) -> pd.DataFrame:
    stays = split.stays
    features = aggregate_stays(split.data_directory, split.flags["hours"]).loc[stays["stay_id"]].reset_index(drop=True)
    return stays.assign(probability=fit_classifier(features, stays["label"], stays["split"])).query("split == 'test'")


def build_hourly_features(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each variable's last value, its age, its count and its 12-hour change; 6-hour vital signs; the facts."""
    values, stay_codes = rows.loc[:, "HR":"Platelets"], rows["stay_id"].cat.codes
    last_values, is_measured = values.groupby(stay_codes).ffill(), values.notna()
    measured_hours = is_measured.mul(rows["hours"], axis=0).where(is_measured).groupby(stay_codes).ffill()
    windows = values[VITAL_SIGNS].groupby(stay_codes).rolling(6, min_periods=1)
    tables = {
        "last": last_values,
        "age": measured_hours.rsub(rows["hours"], axis=0),
        "count": is_measured.astype("float32").groupby(stay_codes).cumsum(),
        "change": last_values - last_values.groupby(stay_codes).shift(12),
        **{name: windows.agg(name).droplevel(0).astype("float32") for name in ("mean", "min", "max")},
        "fact": rows.loc[:, "Age":"hours"],
    }
    return pd.concat([table.add_prefix(f"{name}_") for name, table in tables.items()], axis=1)


def predict_hours(directory: Path) -> pd.DataFrame:
    """Train on a quarter of the negative hours. The alarm threshold maximizes the validation split's utility."""
    rows = read_rows(directory)
    stay_splits = assign_splits(rows["stay_id"].cat.categories.to_series(), None)
    samples = rows[["stay_id", "hours", "label"]].assign(split=stay_splits.to_numpy()[rows["stay_id"].cat.codes])
    is_dropped = (samples["label"] == 0) & (np.random.default_rng(0).random(len(samples)) >= NEGATIVE_FRACTION)
    splits = samples["split"].mask(is_dropped & (samples["split"] == "train"), "")
    features = build_hourly_features(rows)
    samples["probability"] = fit_classifier(features, rows["label"], splits, learning_rate=0.05, min_child_samples=200)
    validation = samples.query("split == 'val'").sort_values("probability", ascending=False)
    threshold = validation["probability"].iloc[compute_alarm_gains(validation).cumsum().argmax()]
    samples = samples.query("split == 'test'").astype({"stay_id": str})
    return samples.assign(patient_id=samples["stay_id"], is_alarm=samples["probability"] >= threshold)
