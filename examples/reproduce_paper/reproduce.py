"""Train every row of the ViTiMM paper's Table 1, and compare them. Run it again to resume."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vitimm_core

MODALITY_BY_LETTER = {"C": "clinical", "M": "medications", "X": "cxr", "E": "ecg", "D": "diagnoses"}
INPUTS_BY_MODEL = {"metra": ["C", "X", "CX"], "medfuse": ["C", "X", "CX"], "vitimm": ["C", "X", "M", "E", "CX", "CMXE"]}


def iter_run_specs() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each run's table name, run name and flags. Only runs on the same stays can share a table."""
    for task in ("mortality", "phenotyping"):
        for model, inputs in INPUTS_BY_MODEL.items():
            for letters in inputs:
                flags = _build_flags(task, model, letters)
                if letters == "E":
                    yield "table1-ecg", f"{task}-{model}-E", flags | {"require": ["cxr", "ecg"]}
                else:
                    yield "table1", f"{task}-{model}-{letters}", flags
    # The paper's best mortality run also read the diagnoses that are coded after discharge.
    leak_flags = _build_flags("mortality", "vitimm", "DCMXE") | {"allow_leak": "discharge-diagnoses"}
    yield "table1", "mortality-vitimm-CMXE-leak", leak_flags


def _build_flags(task: str, model: str, letters: str) -> dict[str, Any]:
    return {
        "task": task,
        "model": model,
        "modality": [MODALITY_BY_LETTER[letter] for letter in letters],
        "require": ["cxr"],
    }


def reproduce_tables(out: Path, **common_flags: Any) -> None:
    runs_by_table: dict[str, list[Path]] = {}
    run_specs = list(iter_run_specs())
    for number, (table_name, name, flags) in enumerate(run_specs, 1):
        print(f"\nRun {number} of {len(run_specs)}: {name}", file=sys.stderr)
        run = vitimm_core.train(out=out / "runs" / name, resume=True, **flags, **common_flags)
        runs_by_table.setdefault(table_name, []).append(run.folder)
    for table_name, run_directories in runs_by_table.items():
        vitimm_core.compare(run_directories, out=out / table_name)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="MIMIC-IV, raw or prepared")
    parser.add_argument("--cxr", help="MIMIC-CXR-JPG")
    parser.add_argument("--cxr-reports", help="mimic-cxr-reports.zip")
    parser.add_argument("--ecg", help="MIMIC-IV-ECG")
    parser.add_argument("--out", required=True, type=Path, help="the directory for the runs and the tables")
    parser.add_argument("--splits", metavar="FILE:COLUMN", help="by default 72/8/20, by patient")
    parser.add_argument("--known", choices=["storetime", "charttime"], help="when a result counts as known")
    parser.add_argument("--preset", choices=["paper", "base", "small"], default="paper")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a setting for every run")
    try:
        reproduce_tables(**vars(parser.parse_args(argv)))
    except vitimm_core.UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
