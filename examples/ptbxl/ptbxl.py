"""Predict PTB-XL's five diagnostic superclasses from the twelve-lead ECG, on the publisher's folds."""

import ast
import sys
from pathlib import Path

import pandas as pd
import typer

import vitimm_core

LABELS = ["NORM", "MI", "STTC", "CD", "HYP"]


def build_tables(data_directory: str | Path) -> dict[str, pd.DataFrame]:
    """Return `stays` and `studies`, with a stay for each 100 Hz record on disk that has a diagnostic statement."""
    data_directory = Path(data_directory).resolve()
    records = pd.read_csv(data_directory / "ptbxl_database.csv")
    superclass_by_code = (
        pd.read_csv(data_directory / "scp_statements.csv", index_col=0)["diagnostic_class"].dropna().to_dict()
    )
    records["classes"] = [
        {superclass_by_code[code] for code in ast.literal_eval(codes) if code in superclass_by_code}
        for codes in records["scp_codes"]
    ]
    records["path"] = [str(data_directory / f"{name}.hea") for name in records["filename_lr"]]
    available = records[[Path(path).is_file() for path in records["path"]]]
    labelled = available[available["classes"].map(bool).astype(bool)].reset_index(drop=True)
    print(f"{len(records):,} records listed, {len(available):,} on disk, {len(labelled):,} with a diagnosis.")

    stays = pd.DataFrame(
        {
            "stay_id": labelled["ecg_id"].astype(str),
            "subject_id": labelled["patient_id"].astype(int).astype(str),
            "split": labelled["strat_fold"].map({9: "val", 10: "test"}).fillna("train"),
            **{label: [int(label in classes) for classes in labelled["classes"]] for label in LABELS},
        }
    )
    # The labels were derived from the column `report`, so passing it as the study's text would leak them.
    return {"stays": stays, "studies": stays[["stay_id"]].assign(kind="ecg", path=labelled["path"])}


def main(
    data_directory: Path, out: Path, epochs: int | None = None, preset: str | None = None, set: list[str] | None = None
) -> None:
    """Train on PTB-XL in DATA_DIRECTORY, and write OUT/run and OUT/predictions.csv."""
    data = build_tables(data_directory)
    run = vitimm_core.train(
        data, modality="ecg", label=LABELS, out=out / "run", resume=True, epochs=epochs, preset=preset, set=set
    )
    is_test = data["stays"]["split"] == "test"
    unlabelled = {"stays": data["stays"].loc[is_test, ["stay_id"]], "studies": data["studies"][is_test]}
    vitimm_core.predict(run, unlabelled, out=out / "predictions.csv")


if __name__ == "__main__":
    try:
        typer.run(main)
    except (vitimm_core.UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
