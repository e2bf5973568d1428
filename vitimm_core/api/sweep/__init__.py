"""`vitimm sweep`"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import Timeout

from vitimm_core.api.arguments import CommandArguments, DataArgument, StrPath
from vitimm_core.api.summaries import print_cohort_counts, print_dropped_counts
from vitimm_core.api.sweep.fits import (
    FITS_DIRECTORY,
    SettingCohort,
    apply_pretraining_guard,
    build_score_paths,
    select_cohorts,
    wrap_setting_errors,
    write_held_out_scores,
)
from vitimm_core.api.sweep.grid import Setting, VaryArgument, build_grid
from vitimm_core.api.sweep.workers import FitPool
from vitimm_core.api.train import check_test_patients_are_unseen, get_init_settings, open_init_run
from vitimm_core.api.unused_settings import find_unused_settings
from vitimm_core.config.overrides import format_setting_value, parse_overrides
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.errors import TrainingInterrupted, UserError
from vitimm_core.evaluation.sweep import rank_settings
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.initial_scales import list_new_charts
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.registry import get_model_definition
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.report.pages import write_text
from vitimm_core.report.sweep import PAGE_FILE, SettingCard, SweepReport
from vitimm_core.runs.audit import list_warnings
from vitimm_core.runs.run import Run
from vitimm_core.storage.files import hold_lock
from vitimm_core.training.experiment import Experiment
from vitimm_core.training.plan import TrainingPlan
from vitimm_core.training.run_directory import check_directory_is_free
from vitimm_core.training.unused_weights import list_unused_weights_messages

_DEFAULT_SETTINGS = {"folds": 3, "seeds": 3}
_ONE_SEED_WARNING = (
    "This sweep rests on one seed, so it cannot tell a setting's effect from training randomness, and tests no "
    "difference. Repeat it with --seeds 3 --resume."
)
_MAX_EXAMPLE_CANDIDATE_COUNT = 32
_CONFIG_FILE = "best.toml"


def sweep(
    data: DataArgument = None,
    *,
    out: StrPath,
    vary: VaryArgument = (),
    resume: bool = False,
    init: Run | StrPath | None = None,
    **flags: Any,
) -> pd.DataFrame:
    """Compare settings by cross-validation on the training and validation patients. No test label is read.

    `vary` has the values of each setting to vary: `{"chart.style": ["filled", "lines"]}`, or `KEY=A,B` strings. Each
    combination is fitted on the same `folds` (3), with each of `seeds` (3). `resume` reuses the fits in `out`. The
    other keywords are those of `train`. Write `sweep.csv`, `sweep.html` and `best.toml` to the directory `out`, and
    return the content of the first.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A sweep runs in one process. Start it without torchrun.")
    arguments = CommandArguments.parse(data=data, **flags)
    init_run = open_init_run(init, arguments)
    settings, directory = build_grid(arguments, vary), Path(out)
    configs = [_build_config(setting, init_run) for setting in settings]
    check_directory_is_free(directory, resume, (directory / FITS_DIRECTORY).is_dir())
    cohorts, runner = select_cohorts(settings, configs), _SweepRunner(directory, init_run)
    cohorts = apply_pretraining_guard(cohorts, runner.init_modalities)
    plan = runner.create_plan(cohorts[0])
    if init_run:
        check_test_patients_are_unseen(init_run, plan)
    labelled, fold_count, seed_count = plan.labelled, len(plan.folds), plan.config.training.seed_count
    task, targets = labelled.encode_labels()
    print_message(labelled.cohort.format_flow())
    print_cohort_counts(labelled.cohort, labelled.duplicates, task, targets)
    fit_count = len(settings) * len(plan.members)
    print_message(f"{len(settings)} settings × {fold_count} folds × {seed_count} seeds = {fit_count:,} fits.")

    with _lock_output_directory(directory):
        cards, scores = zip(*runner.cross_validate(cohorts, plan), strict=True)
        notices = [notice for cohort in cohorts for notice in cohort.notices] + runner.guard_notices
        report = SweepReport(
            task,
            list(cards),
            rank_settings(task, targets, labelled.patient_groups, scores),
            fold_count,
            f"{len(targets):,} {labelled.cohort.sample_noun} of {len(set(labelled.patient_groups)):,} patients",
            list(dict.fromkeys(notices + (init_run.get_inherited_notices() if init_run else []))),
            [*labelled.warnings, *runner.list_warnings(), *[_ONE_SEED_WARNING] * (seed_count == 1)],
        )
        table = report.write(directory)
        comments = [*report.notices, report.conclusion, f"Use it as: vitimm train --config {_CONFIG_FILE} --data DATA"]
        write_text(directory / _CONFIG_FILE, settings[report.best_index].format_toml(comments))
    lines = [report.format_summary(), report.conclusion, *report.warnings, *report.notices]
    lines += [f"Sweep: {directory / PAGE_FILE}", f"To test the best, train with --config {directory / _CONFIG_FILE}"]
    print_message("\n".join(lines))
    return table


def _build_config(setting: Setting, init_run: Run | None) -> TrainConfig:
    defaults = get_init_settings(init_run, setting.arguments) if init_run else {}
    config = setting.arguments.build_config(defaults | _DEFAULT_SETTINGS)
    if config.training.fold_count is None:
        raise UserError("The setting folds cannot be none in a sweep. Give --folds 2 or more.")
    omits_chart_encoder = "model" in setting.values and not get_model_definition(config.model.name).renders_charts
    if omits_chart_encoder or setting.values.get("chart.pretrained") is False:  # a baseline for the named weights
        setting.arguments.setting_values.pop("pretraining", None)
        config = config.replace_settings(pretraining=None)
    # Settings that vary the seed share none, so they are independent repeats.
    factor = config.training.seed_count if "seed" in setting.values else 1
    return config.replace_settings(seed=config.training.seed * factor)


@dataclass
class _SweepRunner:
    directory: Path
    init_run: Run | None
    guard_notices: list[str] = field(default_factory=list)
    _example_index: int | None = None
    _unused_keys: list[set[str]] = field(default_factory=list)
    _weights_warnings: list[str] = field(default_factory=list)
    _fold_warnings: dict[str, None] = field(default_factory=dict)

    @property
    def init_modalities(self) -> list[FittedModality]:
        return self.init_run.reference_model.spec.modalities if self.init_run else []

    def create_plan(self, cohort: SettingCohort) -> TrainingPlan:
        """The folds depend on the samples and their labels alone, so every setting gets the same."""
        return TrainingPlan(cohort.labelled, cohort.modalities, self.init_modalities)

    def cross_validate(self, cohorts: list[SettingCohort], plan: TrainingPlan) -> list[tuple[SettingCard, np.ndarray]]:
        """Return each setting's card, and its out-of-fold scores as seeds × samples × outputs.

        `plan` is that of the first setting.
        """
        try:
            with FitPool(len(cohorts) * len(plan.folds), plan.config.training.seed_count) as pool:
                submitted = [self._submit_fits(cohort, pool) for cohort in cohorts]
        except TrainingInterrupted as interruption:
            raise TrainingInterrupted(interruption.step, interruption.signal, self.directory) from None
        assert plan.stay_folds is not None
        original_order = np.argsort(np.argsort(plan.stay_folds[plan.labelled.cohort.rows], kind="stable"))
        return [
            (card, np.hstack([list(map(np.load, paths)) for paths in fold_paths])[:, original_order])
            for card, fold_paths in submitted
        ]

    def _submit_fits(self, cohort: SettingCohort, pool: FitPool) -> tuple[SettingCard, list[list[Path]]]:
        """Return the setting's card, and the files that will hold its scores, by fold and seed."""
        name, plan, fold_paths = cohort.setting.name, self.create_plan(cohort), []
        init_directory = self.init_run.folder if self.init_run else None
        for index, fold in enumerate(plan.folds):
            with wrap_setting_errors(name):
                experiment = plan.get_experiment(fold)
                if not index:
                    card = self._inspect_experiment(cohort, experiment)
            seeds = [member.seed for member in plan.members if member.fold == fold]
            paths = build_score_paths(experiment, seeds, self.directory, init_directory)
            task = partial(write_held_out_scores, experiment, paths, init_directory, name)
            pool.submit_task(task, experiment, f"{name}: fold {index + 1} of {len(plan.folds)}")
            fold_paths.append(list(paths.values()))
        return card, fold_paths

    def _inspect_experiment(self, cohort: SettingCohort, experiment: Experiment) -> SettingCard:
        """Record the caveats of a setting's first fold, and render the example, which is a held-out sample of it."""
        spec, setting = experiment.spec, cohort.setting
        samples = experiment.inputs.samples.select_samples(experiment.splits == "test")
        if self._example_index is None:
            print_dropped_counts(experiment.inputs.dropped_counts)
            # The sample with the most modalities and then the most points shows the settings best.
            candidates = range(0, len(samples), 1 + len(samples) // _MAX_EXAMPLE_CANDIDATE_COUNT)
            self._example_index = max(candidates, key=lambda index: _measure_content(samples[index]))
        self.guard_notices += cohort.guard_notices if list_new_charts(spec.modalities, self.init_modalities) else ()
        messages = list_unused_weights_messages(cohort.labelled.config, spec.modalities, self.init_modalities)
        self._weights_warnings += [f"With '{setting.name}': {message}" for message in messages]
        self._unused_keys.append(set(find_unused_settings(parse_overrides(setting.values), spec)))
        arrays = (experiment.splits, experiment.targets, experiment.patient_groups)
        self._fold_warnings |= dict.fromkeys(list_warnings(spec.task, *arrays, experiment.selection.screening))
        values = {key: format_setting_value(value) for key, value in setting.values.items()}
        return SettingCard.from_sample(setting.name, values, spec, samples[self._example_index])

    def list_warnings(self) -> list[str]:
        warnings = self._weights_warnings + [f"In the first fold: {warning}" for warning in self._fold_warnings]
        if unused_keys := ", ".join(sorted(set.intersection(*self._unused_keys))):
            warnings.append(f"Varied, but not used by the model with these modalities: {unused_keys}.")
        return warnings


def _measure_content(sample: Sample) -> tuple[int, int]:
    charts = [image for images in sample.images.values() for image in images if isinstance(image, ScaledChart)]
    return len(sample.present_names), sum(len(set(chart.series.tolist())) for chart in charts)


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` for one writer. If the sweep fails before any fit has a file, remove it again."""
    is_new = not directory.exists()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with hold_lock(directory / ".lock", blocking=False):
            (directory / FITS_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
            try:
                yield
            finally:
                with suppress(OSError):
                    (directory / FITS_DIRECTORY).rmdir()
    except Timeout as error:
        raise UserError(f"Another sweep is running in {directory}. Wait for it, or choose another --out.") from error
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()
