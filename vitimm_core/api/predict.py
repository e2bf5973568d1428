"""`vitimm predict`"""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pyarrow.parquet import read_schema

from vitimm_core.api.arguments import STUDY_SETTINGS, CommandArguments, DataArgument, StrPath
from vitimm_core.api.inference import build_inputs, open_data_for_run, resolve_cutoffs, select_cohort
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.runs.embeddings import check_embeddings_file, write_embeddings
from vitimm_core.runs.input_options import OneOrMoreNames, RenameArgument
from vitimm_core.runs.results import build_notice_column
from vitimm_core.runs.run import Run, open_run
from vitimm_core.runs.sharing import OVERLAP_NOTICE
from vitimm_core.storage.csv import write_csv
from vitimm_core.storage.files import write_file_atomically

_KEY_COLUMNS = {"stay_id", "hours", "prediction_time", "notice"}
_MEDS_SCORE_COLUMN = "predicted_boolean_probability"


def predict(
    run: Run | StrPath,
    data: DataArgument = None,
    *,
    out: StrPath | None = None,
    embeddings: StrPath | None = None,
    cohort: Literal["run", "all"] = "run",
    hours: float | None = None,
    every: float | None = None,
    modality: OneOrMoreNames = (),
    without: OneOrMoreNames = (),
    rename: RenameArgument = (),
    same_unit: OneOrMoreNames = (),
    device: str = "auto",
    **flags: Any,
) -> pd.DataFrame:
    """Return the id and the scores of each stay that meets the run's cohort rules. `cohort="all"` scores every stay.

    `hours` and `every` choose among the cut-offs that the run was trained for; `hours` alone selects one.
    `out` is a CSV or Parquet file to write; for MEDS data, Parquet has the schema that meds-evaluation reads.
    `embeddings` is a Parquet, CSV or NPZ file for each sample's features, by modality and fused.
    `modality` names the run's loose plugins, as NAME=FILE.py. `without` names modalities, variables or facts to mask.
    `rename` maps the data's names to the run's, as a mapping or as DATA_NAME=RUN_NAME. `same_unit` names inputs whose
    values are known to be in the run's unit. The other keywords are the flags of `vitimm predict`.
    """
    run = open_run(run, modality, device).with_options(without, rename, same_unit)
    if cohort not in ("run", "all"):
        raise make_unknown_name_error("cohort", cohort, ("run", "all"))
    if out is not None:
        _check_output_file(Path(out))
    if embeddings is not None:
        check_embeddings_file(Path(embeddings))
        if out is not None and Path(out).resolve() == Path(embeddings).resolve():
            raise UserError(f"--out and --embeddings are both {out}. Give each its own file.")
    config = resolve_cutoffs(run, hours, every)
    arguments = CommandArguments.parse(data=data, **flags).restrict_settings("predict", *STUDY_SETTINGS)
    dataset = open_data_for_run(arguments, run, config)
    scored_cohort = select_cohort(run, dataset, config, cohort == "run", arguments)
    inputs = build_inputs(run, scored_cohort)
    scores = run.score_samples(lambda model: inputs[model].samples)
    any_modality_mask = np.any([model_inputs.samples.any_modality_mask for model_inputs in inputs.values()], axis=0)
    notices = run.get_notices(dataset)
    score_notices = [notice for notice in notices if notice != OVERLAP_NOTICE]  # that one qualifies metrics only
    columns = run.task.build_score_columns(scores) | build_notice_column(score_notices, any_modality_mask)
    table = scored_cohort.get_sample_keys().assign(**columns)
    if embeddings is not None:
        counts = write_embeddings(inputs, scored_cohort.get_sample_keys(), Path(embeddings))
        print_message(f"Embeddings ({', '.join(f'{name} {count:,}' for name, count in counts.items())}): {embeddings}")
    if out is not None:
        _write_predictions(table, scores, run, scored_cohort, Path(out))
    noun = scored_cohort.sample_noun
    if empty_stay_count := int((~any_modality_mask).sum()):
        print_message(
            f"{noun.capitalize()} with no data for any modality, marked in the column 'notice': {empty_stay_count:,}."
        )
    summary = f"Scored {len(table):,} {noun}{f': {out}' if out else '.'}"
    print_message("\n".join([*notices, *run.input_options.notices, summary]))
    return table


def _check_output_file(path: Path) -> None:
    """Raise `UserError` unless `path` is absent, empty or an earlier output of `predict`."""
    if path.is_dir():
        raise UserError(f"--out must be a file, but {path} is a directory.")
    if path.suffix.casefold() in (".xlsx", ".xls"):
        raise UserError(f"predict writes CSV or Parquet. Use --out {path.with_suffix('.csv')}, which Excel opens.")
    if not path.is_file() or not path.stat().st_size:
        return
    columns: list[str] = []
    with suppress(ValueError):
        columns = read_schema(path).names if path.suffix == ".parquet" else list(pd.read_csv(path, nrows=0))
    score_columns = {name for name in columns if name.startswith(("probability", "prediction"))} - {"prediction_time"}
    has_only_output_columns = score_columns and set(columns) - score_columns <= _KEY_COLUMNS
    if not has_only_output_columns and _MEDS_SCORE_COLUMN not in columns:
        raise UserError(f"{path} already exists, and predict did not write it. Choose another --out.")


def _write_predictions(table: pd.DataFrame, scores: np.ndarray, run: Run, cohort: Cohort, path: Path) -> None:
    if path.suffix != ".parquet":
        write_csv(table, path)
    elif cohort.dataset.manifest.source in run.task.prediction_schemas:
        from vitimm_core.sources.meds import write_predictions

        has_labels = set(run.task.columns) <= set(cohort.dataset.label_names)
        targets = run.task.encode_targets(cohort.get_columns(run.task.columns)) if has_labels else scores * np.nan
        hours, threshold = run.cutoff.resolve_hours(cohort.rows, cohort.hours), run.calibration.thresholds[0]
        write_predictions(cohort.stays, hours, targets[:, 0], scores[:, 0], threshold, path)
    else:
        with write_file_atomically(path) as temporary_path:
            table.to_parquet(temporary_path, index=False)
