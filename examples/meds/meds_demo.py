"""Predict at hour 24 whether an ICU stay will last more than three days, on MIMIC-IV in the MEDS format."""

import sys
from pathlib import Path

import pandas as pd
import pyarrow.dataset
import typer
from pyarrow.compute import field, starts_with

import vitimm_core

CUTOFF_HOURS = 24
LONG_STAY_DURATION = pd.Timedelta(days=3)


def build_labels(data_directory: str | Path) -> pd.DataFrame:
    """Return MEDS labels, with a row for each ICU stay that ends after its prediction time."""
    shards = pyarrow.dataset.dataset(Path(data_directory) / "data")

    def read_event_times(code: str, column_name: str) -> pd.DataFrame:
        rows = shards.to_table(["subject_id", "time"], filter=starts_with(field("code"), code)).to_pandas()
        return rows.dropna().drop_duplicates().sort_values("time").rename(columns={"time": column_name})

    stays = pd.merge_asof(
        read_event_times("ICU_ADMISSION", "start"),
        read_event_times("ICU_DISCHARGE", "end"),
        left_on="start",
        right_on="end",
        by="subject_id",
        direction="forward",
        allow_exact_matches=False,
    )
    stays["prediction_time"] = (stays["start"] + pd.Timedelta(hours=CUTOFF_HOURS)).dt.as_unit("us")
    stays["boolean_value"] = stays["end"] - stays["start"] > LONG_STAY_DURATION
    return stays.loc[stays["end"] > stays["prediction_time"], ["subject_id", "prediction_time", "boolean_value"]]


def main(
    data_directory: Path, out: Path, epochs: int | None = None, preset: str | None = None, set: list[str] | None = None
) -> None:
    """Train on the MEDS data in DATA_DIRECTORY, and write OUT/labels, OUT/run and OUT/predictions.parquet."""
    splits = pd.read_parquet(data_directory / "metadata" / "subject_splits.parquet")
    labels_directory = out / "labels"
    labels_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for split, rows in build_labels(data_directory).merge(splits).groupby("split"):
        rows.drop(columns="split").to_parquet(labels_directory / f"{split}.parquet", index=False)

    run = vitimm_core.train(
        data_directory,
        labels=labels_directory,
        hours=CUTOFF_HOURS,
        modality="clinical",
        out=out / "run",
        resume=True,
        epochs=epochs,
        preset=preset,
        set=set,
    )
    # meds-evaluation scores every row that it is given, so predict only the held-out subjects.
    vitimm_core.predict(
        run, data_directory, labels=labels_directory / "held_out.parquet", out=out / "predictions.parquet"
    )


if __name__ == "__main__":
    try:
        typer.run(main)
    except (vitimm_core.UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
