"""An outcome from the user's own file, whose function `find_onset` receives each stay's whole timeline."""

import hashlib
import inspect
import math
import traceback
from dataclasses import replace
from numbers import Real
from pathlib import Path

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.input_schema import InputSchema
from vitimm_core.data.timelines import compute_end_hours
from vitimm_core.errors import UserError, summarize_error
from vitimm_core.module_loading import import_source_file
from vitimm_core.storage.files import is_file
from vitimm_core.tasks.outcomes.base import Onsets

_CONTRACT = "It needs a function find_onset(stay) that returns the hour of the onset, or None."


def find_file_onsets(cohort: Cohort, name: str, path: Path) -> Onsets:
    """Execute the file at `path`, and call its `find_onset` once for each stay of `cohort`."""
    subject = f"The outcome '{name}' ({path})"
    if not is_file(path):
        raise UserError(f"The file {path} of the outcome '{name}' does not exist. Correct the path in --outcome.")
    try:
        module = import_source_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{subject} failed to import: {_format_error(error, path)}") from error
    if not callable(find_onset := getattr(module, "find_onset", None)):
        raise UserError(f"{subject} has no find_onset. {_CONTRACT}")

    dataset, rows = cohort.dataset, cohort.stay_rows
    columns = (*dataset.fact_names, *dataset.labels.columns.drop("stay_id"))
    stays = iter_visible_stays(dataset, rows, Cutoff(math.inf, math.inf, facts=columns, schema=InputSchema()))
    hours, outcome_hours = np.full(len(dataset.stays), np.nan), dataset.stays["outcome_hours"].tolist()
    for row, stay, end_hours in zip(rows, stays, compute_end_hours(dataset, rows).tolist(), strict=True):
        facts = stay.facts if math.isnan(outcome_hours[row]) else stay.facts | {"outcome_time": outcome_hours[row]}
        try:
            onset = find_onset(replace(stay, facts=facts, cutoff=end_hours, window=end_hours))
        except (Exception, SystemExit) as error:
            raise UserError(f"{subject} failed on stay {stay.id}: {_format_error(error, path)}") from error
        if onset is None:
            continue
        if not isinstance(onset, Real) or isinstance(onset, bool) or math.isinf(onset):
            value = repr(onset) if np.isscalar(onset) else f"a {type(onset).__name__}"
            raise UserError(f"{subject} returned {value} for stay {stay.id}. {_CONTRACT}")
        hours[row] = onset

    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    description = " ".join((inspect.getdoc(find_onset) or module.__doc__ or "").split())
    definition = [f"The onset is computed by the user's own file, whose SHA-256 starts with {digest}.", description]
    return Onsets(hours, [sentence for sentence in definition if sentence])


def _format_error(error: BaseException, path: Path) -> str:
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return summarize_error(error) + (f" (line {line_numbers[-1]})" if line_numbers else "")
