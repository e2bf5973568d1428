"""The result files: `metrics.json` and `predictions.csv` for users, and `evidence.*` for later commands."""

from pathlib import Path

import numpy as np
import pandas as pd

from vitimm_core.data.utility import Utility
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.evaluation.summary import summarize_result
from vitimm_core.runs.sharing import is_portable_run, is_shared_run
from vitimm_core.storage.csv import write_csv
from vitimm_core.storage.files import write_file_atomically, write_json
from vitimm_core.storage.migrations.run import read_evaluation_files
from vitimm_core.storage.pretraining import FROM_SCRATCH_TITLE
from vitimm_core.storage.schemas.identities import select_prefixed_columns
from vitimm_core.storage.schemas.run import EVALUATION_FILE, EVALUATION_TABLE_FILE, METRICS_FILE, StoredEvaluationResult
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.calibration import Calibration

# The fields of `EvaluationResult` that evidence.parquet holds, each with the stored prefix of its columns.
_FRAME_PREFIXES = {"stays": "stays", "facts": "facts", "modality_presence": "present", "subgroup_columns": "groups"}
_ARRAY_PREFIXES = {"targets": "targets", "scores": "scores"}
_ABLATION_PREFIX = "without "
_BASELINE_PREFIX = "baselines"


def build_notice_column(notices: list[str], any_modality_mask: np.ndarray) -> dict[str, str | np.ndarray]:
    """Return the `notice` column of predictions, or no column if it would be empty.

    It has the titles of `notices`, and marks the stays for which `any_modality_mask` is False.
    """
    titles = [notice.partition(":")[0] for notice in notices if not notice.startswith(FROM_SCRATCH_TITLE)]
    if any_modality_mask.all():
        return {"notice": "; ".join(titles)} if titles else {}
    empty_stay_notice = "; ".join(["Nothing readable in this stay", *titles])
    return {"notice": np.where(any_modality_mask, "; ".join(titles), empty_stay_notice)}


def write_results(result: EvaluationResult, directory: Path) -> None:
    """Write `metrics.json`, `predictions.csv`, `evidence.json` and `evidence.parquet` to `directory`."""
    task = result.task
    write_json(directory / METRICS_FILE, summarize_result(result))

    columns = task.build_label_columns(result.targets) | task.build_score_columns(result.scores)
    notice_column = build_notice_column(result.notices, result.modality_presence.any(axis=1).to_numpy())
    write_csv(
        result.stays.filter(["stay_id", "hours", "prediction_time", "split", "fold", "seed"]).assign(
            **columns, **notice_column
        ),
        directory / "predictions.csv",
    )
    write_evaluation_result(result, directory)


def write_evaluation_result(result: EvaluationResult, directory: Path) -> None:
    """Write `evidence.json` and `evidence.parquet` to `directory`."""
    frames = {prefix: getattr(result, name).reset_index(drop=True) for name, prefix in _FRAME_PREFIXES.items()}
    frames |= {prefix: pd.DataFrame(getattr(result, name)) for name, prefix in _ARRAY_PREFIXES.items()}
    frames |= {_ABLATION_PREFIX + name: pd.DataFrame(scores) for name, scores in result.ablation_scores.items()}
    frames[_BASELINE_PREFIX] = pd.DataFrame(result.baseline_scores, pd.RangeIndex(len(result.stays)))
    table = pd.concat([frame.add_prefix(f"{prefix}/") for prefix, frame in frames.items()], axis=1)
    with write_file_atomically(directory / EVALUATION_TABLE_FILE) as temporary_path:
        table.to_parquet(temporary_path, index=False)
    write_json(directory / EVALUATION_FILE, StoredEvaluationResult.from_runtime(result).model_dump())


def read_evaluation_result(directory: Path) -> EvaluationResult:
    """Read the result that `write_results` wrote to `directory`, in any supported format."""
    if is_portable_run(directory):
        raise UserError(
            f"{directory.name} holds no predictions, so it cannot be compared or combined with other runs. Test it on "
            f"their test stays with vitimm evaluate, or fine-tune it with vitimm train --init {directory.name}."
        )
    if is_shared_run(directory):
        raise UserError(
            f"{directory} is a shared run, which holds no predictions. Use the run that it was exported from."
        )
    stored, table = read_evaluation_files(directory)

    def read_array(prefix: str) -> np.ndarray:
        return select_prefixed_columns(table, prefix).to_numpy(float, copy=True)

    values = StoredEvaluationResult.model_validate(stored).dump_for_runtime()
    values |= {"task": Task.model_validate(values["task"]), "calibration": Calibration(**values["calibration"])}
    values["utility"] = values["utility"] and Utility(**values["utility"])
    values |= {name: select_prefixed_columns(table, prefix) for name, prefix in _FRAME_PREFIXES.items()}
    values |= {name: read_array(prefix) for name, prefix in _ARRAY_PREFIXES.items()}
    baselines = select_prefixed_columns(table, _BASELINE_PREFIX)
    values["baseline_scores"] = {name: column.to_numpy(float) for name, column in baselines.items()}
    prefixes = dict.fromkeys(name.partition("/")[0] for name in table.columns if name.startswith(_ABLATION_PREFIX))
    ablation_scores = {prefix.removeprefix(_ABLATION_PREFIX): read_array(prefix) for prefix in prefixes}
    return EvaluationResult(**values, ablation_scores=ablation_scores)
