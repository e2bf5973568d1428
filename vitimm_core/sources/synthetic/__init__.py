"""Generates a synthetic cohort in MIMIC's raw layout, so that the demo runs the real readers.

Each stay has four independent severities. Each affects one modality only and has the same weight in the risk of death,
so a model needs all four modalities to score well. Data after hour 48 reveals the outcome, so a leak shows as an
implausibly high score.
"""

from pathlib import Path

from vitimm_core.console import print_message
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.source_hash import hash_stage_source

_NOTICE = "This data is synthetic. It describes no real patient, and its scores do not apply to real data.\n"
SOURCE_NAME = "mimic"
"""The source that reads the generated files."""


def generate(folder: str | Path, patients: int = 1000, seed: int = 0) -> None:
    """Write the directories `hosp`, `icu`, `cxr` and `ecg` under `folder`.

    `patients` is the number of patients. The same `patients` and `seed` give the same bytes.
    """
    import numpy as np

    from vitimm_core.sources.mimic.layout import SYNTHETIC_MARKER
    from vitimm_core.sources.synthetic import chartevents, ecgs, inputevents, radiographs
    from vitimm_core.sources.synthetic.csv_writer import write_table
    from vitimm_core.sources.synthetic.patients import write_patients

    directory = Path(folder)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SYNTHETIC_MARKER).write_text(_NOTICE, encoding="utf-8")
    rngs = np.random.default_rng(seed).spawn(5)
    stays = write_patients(directory, patients, rngs[0])
    chartevents.write_chartevents(directory, stays, rngs[1])
    inputevents.write_inputevents(directory, stays, rngs[2])
    radiographs.write_radiographs(directory / "cxr", stays, rngs[3])
    ecgs.write_ecgs(directory / "ecg", stays, rngs[4])
    # Written last: the reader requires this table, so an interrupted generation causes an error.
    write_table(directory / "icu/d_items.csv.gz", [*chartevents.list_item_rows(), *inputevents.list_item_rows()])


def get_default_cohort() -> Path:
    """Return the directory of the cohort that is used without `--data`. It is cached until its code changes."""

    def build_cohort(directory: Path) -> None:
        print_message("Generating the synthetic cohort.")
        generate(directory)

    return get_or_build_entry("synthetic", hash_stage_source(__name__), build_cohort)
