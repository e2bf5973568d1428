"""`vitimm explain`"""

from pathlib import Path
from typing import Any

from vitimm_core.api.arguments import STUDY_SETTINGS, CommandArguments, DataArgument, StrPath
from vitimm_core.api.inference import build_inputs, check_stay_inputs, open_data_for_run, resolve_cutoffs, select_cohort
from vitimm_core.console import print_message
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.explanation.cohort import explain_cohort
from vitimm_core.explanation.cutoffs import select_one_cutoff_per_stay, select_samples_at_risk
from vitimm_core.explanation.stay import explain_stay
from vitimm_core.report.explanation import (
    JSON_FILE_NAME,
    PAGE_FILE_NAME,
    write_cohort_explanation,
    write_stay_explanation,
)
from vitimm_core.runs.input_options import OneOrMoreNames, RenameArgument
from vitimm_core.runs.run import Run, open_run
from vitimm_core.storage.files import check_directory_is_empty, read_json, write_directory_atomically
from vitimm_core.tasks.base import Task


def explain(
    run: Run | StrPath,
    data: DataArgument = None,
    *,
    out: StrPath,
    stay: str | int | None = None,
    label: str | int | None = None,
    hours: float | None = None,
    max_stays: int = 100,
    modality: OneOrMoreNames = (),
    without: OneOrMoreNames = (),
    rename: RenameArgument = (),
    same_unit: OneOrMoreNames = (),
    device: str = "auto",
    **flags: Any,
) -> dict[str, Any]:
    """Write `explanation.html` and `explanation.json` to the directory `out`, and return the latter's content.

    `stay` is the id of any stay of `data`. Without it, the effects are averaged over at most `max_stays` stays of the
    test split. `label` is one of the run's labels or classes; by default, the one with the highest probability.
    `hours` is a cut-off that the run was trained for; by default, the last of `stay`, or a random one of each stay.
    The other keywords are as in `predict`.
    """
    run, output_directory = open_run(run, modality, device).with_options(without, rename, same_unit), Path(out)
    check_directory_is_empty(output_directory)
    output_index = None if label is None else _find_output_index(run.task, str(label))
    if max_stays < 1:
        raise UserError(f"--max-stays must be at least 1, not {max_stays}.")
    sample_config = resolve_cutoffs(run, hours, None)
    arguments = CommandArguments.parse(data=data, **flags).restrict_settings("explain", *STUDY_SETTINGS)
    dataset = open_data_for_run(arguments, run, sample_config)
    notices = run.get_notices(dataset) + run.input_options.notices
    with write_directory_atomically(output_directory) as temporary_directory:
        if stay is None:
            cohort = select_samples_at_risk(run, select_cohort(run, dataset, sample_config, arguments=arguments))
            inputs = build_inputs(run, select_one_cutoff_per_stay(cohort.require_nonempty()))
            write_cohort_explanation(explain_cohort(run, inputs, output_index, max_stays), notices, temporary_directory)
        else:
            input_cautions = check_stay_inputs(run, dataset, row := dataset.find_stay_row(str(stay)))
            explanation = explain_stay(run, dataset, row, output_index, hours)
            explanation.cautions.extend(input_cautions)
            write_stay_explanation(explanation, notices, temporary_directory)
            notices = [*input_cautions, *notices]
        for path in temporary_directory.iterdir():
            path.chmod(0o600)  # so that it stays private if it is moved out of the directory
    privacy_warning = "" if stay is None else " It holds patient data."
    print_message("\n".join([*notices, f"Wrote {output_directory / PAGE_FILE_NAME}.{privacy_warning}"]))
    return read_json(output_directory / JSON_FILE_NAME)


def _find_output_index(task: Task, label: str) -> int:
    """An exact match takes precedence over a case-insensitive one."""
    for normalize in (str, str.casefold):
        if normalize(label) in (names := list(map(normalize, task.outputs))):
            return names.index(normalize(label))
    raise make_unknown_name_error(task.output_noun, label, task.outputs)
