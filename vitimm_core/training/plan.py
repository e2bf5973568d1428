"""`TrainingPlan`: the models that one `train` command fits, which are one for each fold and seed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.initial_scales import list_new_charts
from vitimm_core.modalities.modality import Modality
from vitimm_core.training.experiment import Experiment, fit_experiment
from vitimm_core.training.labelled_cohort import LabelledCohort
from vitimm_core.training.unused_weights import check_named_weights_are_used

_MAX_RETAINED_SAMPLE_COUNT = 500_000  # over all folds; beyond it, an experiment is rebuilt from the disk cache


class Member(NamedTuple):
    fold: int | None
    """None without `--folds`."""
    seed: int


class TrainingPlan:
    """`labelled` has the samples of all folds. Its splits are those of fold 0."""

    def __init__(
        self, labelled: LabelledCohort, modalities: Sequence[Modality], init_modalities: Sequence[FittedModality]
    ) -> None:
        self.config, self._modalities, self.init_modalities = labelled.config, modalities, init_modalities
        training = self.config.training
        self.stay_folds = labelled.assign_folds(training.fold_count) if training.fold_count else None
        self.labelled = labelled if self.stay_folds is None else labelled.select_fold(self.stay_folds, 0)
        self.folds: Sequence[int | None] = range(training.fold_count) if training.fold_count else [None]
        seeds = range(training.seed, training.seed + training.seed_count)
        self.members = [Member(fold, seed) for fold in self.folds for seed in seeds]
        retained_count = max(1, _MAX_RETAINED_SAMPLE_COUNT // len(labelled.cohort.rows))
        self.get_experiment = lru_cache(retained_count)(self._fit_experiment)
        self._uses_pretraining: dict[int | None, bool] = {}

    @property
    def is_test(self) -> np.ndarray:
        """True for each sample of `labelled` that some model is tested on."""
        return (self.labelled.splits == "test") | (self.stay_folds is not None)

    @property
    def is_seen(self) -> np.ndarray:
        """True for each sample of `labelled` that some model is trained or tuned on."""
        return (self.labelled.splits != "test") | (self.stay_folds is not None)

    @property
    def uses_pretraining(self) -> bool:
        """Whether a chart of any fold starts from the pretraining directory."""
        for fold in self.folds:
            if fold not in self._uses_pretraining:
                self.get_experiment(fold)
        return any(self._uses_pretraining.values())

    def _fit_experiment(self, fold: int | None) -> Experiment:
        experiment = self._fit_fold(fold)
        check_named_weights_are_used(self.config, experiment.spec.modalities, self.init_modalities)
        new_charts = list_new_charts(experiment.spec.modalities, self.init_modalities)
        self._uses_pretraining[fold] = any(item.pretrained_concepts for item in new_charts)
        return experiment

    def _fit_fold(self, fold: int | None) -> Experiment:
        if fold is None or self.stay_folds is None:
            return fit_experiment(self.labelled, self._modalities, self.init_modalities)
        labelled = self.labelled.select_fold(self.stay_folds, fold)
        try:
            return fit_experiment(labelled, self._modalities, self.init_modalities)
        except UserError as error:
            if type(error) is not UserError:
                raise
            raise UserError(f"With fold {fold} of --folds {len(self.folds)} held out: {error}") from error

    def describe_design(self) -> str:
        """Return sentences on the folds, the seeds and `--split-by`, for the report; "" for a plain run."""
        column, fold_count, seed_count = self.labelled.split_column, len(self.folds), self.config.training.seed_count
        sentences = []
        if self.stay_folds is not None and column and column.is_time:
            sentences.append(
                f"It was cross-validated in {fold_count} consecutive periods of {column.name}. "
                "Each was scored by a model that was trained on all the others, later ones included."
            )
        elif self.stay_folds is not None:
            sentences.append(f"It was cross-validated in {fold_count} folds by {column.name if column else 'patient'}.")
        elif column and column.is_time:
            sentences.append(f"It was trained on the earlier stays by {column.name}, and tested on the later ones.")
        elif column:
            sentences.append(f"It was tested on values of {column.name} that it was not trained on.")
        if seed_count > 1:
            sentences.append(f"Training was repeated with {seed_count} seeds.")
        if len(self.members) > 1:
            sentences.append(f"New stays are scored by the mean logit of all {len(self.members)} models.")
        return " ".join(sentences)

    def format_partitions(self) -> list[str]:
        """Return a console line for each fold, or for the splits of `--split-by`. They may hold dates of stays."""
        column, rows = self.labelled.split_column, self.labelled.cohort.stay_rows
        if self.stay_folds is not None:
            partitions = {f"Fold {fold}": rows[self.stay_folds[rows] == fold] for fold in self.folds}
        elif column:
            is_test = self.labelled.stay_splits[rows] == "test"
            partitions = {"Training and validation": rows[~is_test], "Test": rows[is_test]}
        else:
            return []
        return [
            f"{title}: {len(part):,} stays{f', with {column.name} {column.format_values(part)}' if column else ''}."
            for title, part in partitions.items()
        ]
