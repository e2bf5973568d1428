"""Outcomes: the only code that reads what follows a cut-off. Each returns onsets, from which `labels` makes labels."""

import re
from collections.abc import Callable
from pathlib import Path

from vitimm_core.config.parts import TaskConfig, split_outcome_file
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.tasks.conditions import parse_rule
from vitimm_core.tasks.outcomes.base import Onsets
from vitimm_core.tasks.outcomes.death import find_death_onsets
from vitimm_core.tasks.outcomes.kdigo import find_aki_onsets
from vitimm_core.tasks.outcomes.labels import label_samples
from vitimm_core.tasks.outcomes.sepsis import find_sepsis_onsets
from vitimm_core.tasks.outcomes.threshold import find_rule_onsets
from vitimm_core.tasks.outcomes.treatments import find_vasopressor_onsets, find_ventilation_onsets
from vitimm_core.tasks.outcomes.user_file import find_file_onsets

_BUILT_IN_OUTCOMES: dict[str, Callable[[Cohort], Onsets]] = {
    "death": find_death_onsets,
    "aki": find_aki_onsets,
    "sepsis": find_sepsis_onsets,
    "vasopressors": find_vasopressor_onsets,
    "ventilation": find_ventilation_onsets,
}
_RULE_SYNTAX = re.compile(r"[<>=≥≤≠]|\sin\s?[(\[]", re.IGNORECASE)


def get_outcome_name(outcome: str) -> str:
    """Return the name of a built-in or a file's outcome, or a rule's canonical text. Raise `UserError` if invalid."""
    if name_and_file := split_outcome_file(outcome):
        return name_and_file[0]
    if _RULE_SYNTAX.search(outcome):
        return str(parse_rule(outcome, "--outcome"))
    if (name := outcome.strip().casefold()) not in _BUILT_IN_OUTCOMES:
        advice = "--outcome also takes a rule such as 'lactate > 4', or NAME=FILE.py. For a column, use --label."
        raise make_unknown_name_error("outcome", outcome, _BUILT_IN_OUTCOMES, advice)
    return name


def resolve_outcome_label(config: TaskConfig) -> str | None:
    """Return the name of the label that `--outcome` and `--within` define, or None without them."""
    if config.outcome is None:
        if config.within is not None:
            raise UserError("--within needs --outcome, such as --outcome death. Add it, or remove --within.")
        return None
    name = get_outcome_name(config.outcome)
    if config.labels or config.name:
        raise UserError(f"--outcome defines the label, so remove it or {'--label' if config.labels else '--task'}.")
    if config.within is None:
        raise UserError(f"--outcome '{name}' needs --within H: the label is an onset within H hours of the cut-off.")
    return f"{name} within {config.within:g} h"


def apply_outcome(cohort: Cohort, config: TaskConfig, cutoff: Cutoff) -> Cohort:
    """Return the samples of `cohort` that are at risk of the outcome of `config`, with its label.

    An outcome's file is executed, so `config` must come from the user's arguments and never from a stored run.
    """
    if (label_name := resolve_outcome_label(config)) is None:
        return cohort
    assert config.outcome and config.within
    name = get_outcome_name(config.outcome)
    if not cohort.dataset.manifest.timed:
        raise UserError(f"The data has no times, so the outcome '{name}' has no onset. Name a column with --label.")
    if name_and_file := split_outcome_file(config.outcome):
        onsets = find_file_onsets(cohort, name, Path(name_and_file[1]).expanduser())
    elif name in _BUILT_IN_OUTCOMES:
        onsets = _BUILT_IN_OUTCOMES[name](cohort)
    else:
        onsets = find_rule_onsets(cohort, parse_rule(config.outcome, "--outcome"), cutoff)
    return label_samples(cohort, onsets, label_name, config.within, cutoff)
