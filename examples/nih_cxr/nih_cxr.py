"""Predict the 14 findings of NIH ChestX-ray14 from the radiograph, with a split by patient."""

import sys
from pathlib import Path

import pandas as pd
import typer

import vitimm_core

LABELS = [
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pleural_Thickening",
    "Pneumonia",
    "Pneumothorax",
]


def build_tables(data_directory: str | Path) -> dict[str, pd.DataFrame]:
    """Return `stays` and `studies`, with a stay for each PNG or JPEG radiograph under `data_directory`."""
    data_directory = Path(data_directory).resolve()
    entries = pd.read_csv(data_directory / "Data_Entry_2017_v2020.csv", dtype=str)
    path_by_stem = {
        path.stem: str(path) for path in sorted(data_directory.rglob("*")) if path.suffix in (".png", ".jpg")
    }
    entries["stay_id"] = entries["Image Index"].str.removesuffix(".png")
    available = entries[entries["stay_id"].isin(path_by_stem)].reset_index(drop=True)
    print(f"{len(entries):,} radiographs are listed, {len(available):,} are on disk.")

    findings = available["Finding Labels"].str.get_dummies("|").reindex(columns=LABELS, fill_value=0)
    stays = available[["stay_id"]].assign(subject_id=available["Patient ID"]).join(findings)
    if (test_list := data_directory / "test_list.txt").is_file():
        is_test = available["Image Index"].isin(test_list.read_text(encoding="utf-8").split())
        stays["split"] = is_test.map({True: "test", False: "train"})
    paths = available["stay_id"].map(path_by_stem)
    return {
        "stays": stays,
        "studies": available[["stay_id"]].assign(kind="cxr", path=paths, view=available["View Position"]),
    }


def main(
    data_directory: Path, out: Path, epochs: int | None = None, preset: str | None = None, set: list[str] | None = None
) -> None:
    """Train on the radiographs in DATA_DIRECTORY, and write OUT/run and OUT/predictions.csv."""
    data = build_tables(data_directory)
    run = vitimm_core.train(
        data, modality="cxr", label=LABELS, out=out / "run", resume=True, epochs=epochs, preset=preset, set=set
    )
    test_stays = pd.read_csv(run.folder / "predictions.csv", dtype=str).query("split == 'test'")[["stay_id"]]
    vitimm_core.predict(
        run, {"stays": test_stays, "studies": data["studies"].merge(test_stays)}, out=out / "predictions.csv"
    )


if __name__ == "__main__":
    try:
        typer.run(main)
    except (vitimm_core.UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
