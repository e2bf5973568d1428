"""`vitimm compare`"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from vitimm_core.api.arguments import StrPath
from vitimm_core.console import print_message
from vitimm_core.errors import UserError
from vitimm_core.evaluation.comparison import RunPredictions
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.report.comparison import write_comparison
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.runs.run import Run


def compare(runs: Sequence[Run | StrPath], *, out: StrPath) -> pd.DataFrame:
    """Write the test metrics and paired tests of `runs` to the directory `out`, as HTML, CSV and LaTeX.

    Return the table of metrics, with a row for each run. It has the validation metrics, and the settings that differ.
    """
    opened_runs = [Run(run) for run in runs]
    if len(opened_runs) < 2:
        raise UserError(f"A comparison needs at least two runs, but got {len(opened_runs)}.")
    table = write_comparison([_read_predictions(run) for run in opened_runs], Path(out))
    notices = dict.fromkeys(notice for run in opened_runs for notice in run.get_notices())
    val_columns = [name for name in table if name.startswith("val_")]
    omitted = {"modalities", "settings", "notices", *val_columns} - {
        f"val_{run.task.primary_metric}" for run in opened_runs
    }
    columns = [name for name in table if not name.endswith(("_low", "_high")) and name not in omitted]
    lines = [table[columns].to_string(index=False, float_format="{:.3f}".format, na_rep="")]
    if differences := [f"  {row.run}: {row.settings}" for row in table.itertuples() if row.settings]:
        lines += ["Settings that differ:", *differences]
    print_message("\n".join([*lines, *table.attrs["warnings"], *notices, f"Comparison: {Path(out) / 'compare.html'}"]))
    return table


def _read_predictions(run: Run) -> RunPredictions:
    result = read_evaluation_result(run.folder)

    def convert_split(split: EvaluationResult) -> RunPredictions:
        return RunPredictions(
            name=run.folder.resolve().name,
            model="blend" if run.is_blend else run.config.model.name,  # a stored value of compare.csv
            modalities=run.modality_names,
            settings=result.settings,
            task=result.task,
            calibration=result.calibration,
            stays=split.stays.filter(["stay_id", "hours", "seed"]).assign(subject_id=split.patient_groups),
            targets=split.targets,
            scores=split.scores,
            notices=result.notices,
            warnings=result.warnings,
            has_patient_ids=result.has_patient_ids,
        )

    test, validation = (convert_split(result.select_split(name)) for name in ("test", "val"))
    return replace(test, validation=validation if len(validation.stays) else None)
