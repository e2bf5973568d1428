"""Builds an estimator's training data from a dataset and a config: the cohort, its splits, targets and samples."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from vitimm_core.concepts.sentences import is_long_text
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.data.variable_counts import fit_input_schema
from vitimm_core.errors import UserError, format_names
from vitimm_core.modalities.facts import FACTS, FactEncoder
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.inputs import CohortInputs, fit_on_samples, load_modalities
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.modalities.validation import add_input_statistics
from vitimm_core.modalities.validation.study_fields import add_study_field_statistics
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_truncation import count_truncated_text, count_unencoded_facts
from vitimm_core.models.registry import get_model_definition
from vitimm_core.tasks import Task
from vitimm_core.tasks.label_screening import LabelScreening, screen_inputs
from vitimm_core.tasks.splits import SPLITS
from vitimm_core.tasks.subsampling import Subsample
from vitimm_core.training.labelled_cohort import LabelledCohort

_MAX_SCORED_SAMPLE_COUNT = 200_000


@dataclass
class CohortSelection:
    """A `LabelledCohort`, with the label screening and the input schema that were fitted on its training split."""

    labelled: LabelledCohort
    cutoff: Cutoff
    screening: LabelScreening
    """The inputs that copy or closely predict the label in the training split. `cutoff` excludes the copies."""

    @property
    def eligible(self) -> Cohort:
        return self.labelled.eligible

    @property
    def cohort(self) -> Cohort:
        return self.labelled.cohort

    @property
    def splits(self) -> np.ndarray:
        return self.labelled.splits

    @property
    def duplicates(self) -> Duplicates:
        return self.labelled.duplicates

    @cached_property
    def subsample(self) -> Subsample:
        """Raise `UserError` if the labels are invalid."""
        max_count = self.labelled.config.training.max_train_sample_count
        return Subsample.draw(self.cohort, self.splits, *self.labelled.encode_labels(), max_count)

    def select_loaded_samples(self) -> tuple[Cohort, np.ndarray]:
        """Return the samples that the plugins load, and a mask of those that `fit_on_samples` receives."""
        loaded_cohort, is_train = self.eligible, self.splits == "train"
        if self.cohort.hours is not None and len(self.cohort.rows) > _MAX_SCORED_SAMPLE_COUNT:
            with suppress(UserError):  # a preview needs no valid label
                is_left_out = is_train & ~self.subsample.fit_mask
                loaded_cohort = self.cohort.exclude_stays("training samples outside the subsample", is_left_out)
        return loaded_cohort, loaded_cohort.compute_membership_mask(self.cohort.select_samples(is_train))

    @classmethod
    def from_dataset(
        cls,
        dataset: PreparedDataset,
        config: TrainConfig,
        modalities: Sequence[Modality],
        user_splits: pd.Series | None,
        label_columns: list[str],
    ) -> CohortSelection:
        """Select the cohort by `LabelledCohort.from_dataset`, and `fit` it."""
        return cls.fit(LabelledCohort.from_dataset(dataset, config, modalities, user_splits, label_columns))

    @classmethod
    def fit(cls, labelled: LabelledCohort) -> CohortSelection:
        cohort, cutoff, config, screening = labelled.cohort, labelled.cutoff, labelled.config, LabelScreening()
        dataset, summaries, is_train = cohort.dataset, labelled.fingerprints.summaries, labelled.splits == "train"
        with suppress(UserError):  # a preview needs no valid label, and `fit_experiment` raises the error again
            task, targets = labelled.encode_labels()
            train_cohort = cohort.exclude_stays("not in the training split", ~is_train)
            groups = labelled.patient_groups[is_train]
            screening = screen_inputs(train_cohort, cutoff, summaries, task, targets[is_train], groups)
        facts = tuple(name for name in cutoff.facts if name not in screening.copied_facts)
        cutoff = replace(cutoff, facts=facts, excluded_variables=tuple(screening.copied_variables))
        train_rows = np.unique(cohort.rows[is_train])
        schema = fit_input_schema(dataset, train_rows, cutoff, config)
        for name, reason in screening.copied_study_fields.items():
            schema.study_fields.pop(name, None)
            print_message(f"The study field '{name}' {reason}, so no plugin receives it.")
        types = [f"{name} ({item.type})" for name, item in schema.study_fields.items()]
        if types:
            print_message(f"Study fields: {format_names(types)}.")
        schema = add_study_field_statistics(dataset, train_rows, replace(cutoff, schema=schema))
        cutoff = replace(cutoff, schema=schema)
        return cls(labelled, cutoff, screening)


@dataclass
class Experiment:
    """Everything that training needs. `inputs`, `splits` and `targets` have a row for each sample of the cohort."""

    spec: ModelSpec
    inputs: CohortInputs
    splits: np.ndarray
    targets: np.ndarray
    selection: CohortSelection
    subsample: Subsample

    @property
    def patient_groups(self) -> np.ndarray:
        """Each sample's group id, which is shared by the stays of one patient and by their duplicates."""
        return self.selection.duplicates.get_groups(self.inputs.cohort.rows)

    def replace_seed(self, seed: int) -> Experiment:
        """Return the experiment with the training seed `seed`, on which its samples and statistics do not depend."""
        return replace(self, spec=self.spec.model_copy(update={"config": self.spec.config.replace_settings(seed=seed)}))


def build_experiment(
    dataset: PreparedDataset,
    config: TrainConfig,
    modalities: Sequence[Modality],
    user_splits: pd.Series | None,
    init_modalities: Sequence[FittedModality] = (),
) -> Experiment:
    """Select the cohort, and return the result of `fit_experiment`. `user_splits` is from `--splits`."""
    labelled = LabelledCohort.from_config(dataset, config, modalities, user_splits)
    return fit_experiment(labelled, modalities, init_modalities)


def fit_experiment(
    labelled: LabelledCohort, modalities: Sequence[Modality], init_modalities: Sequence[FittedModality] = ()
) -> Experiment:
    """Fit every statistic on the training split, and render the samples. `init_modalities` are the `--init` run's."""
    selection, config, dataset = CohortSelection.fit(labelled), labelled.config, labelled.cohort.dataset
    cohort, cutoff, is_train = selection.cohort, selection.cutoff, selection.splits == "train"
    task, targets = labelled.encode_labels()
    _check_splits_and_targets(selection, task, targets[is_train])

    splits, subsample, workers = selection.splits, selection.subsample, config.device.worker_count
    loaded_cohort, is_loaded_train = selection.select_loaded_samples()
    if not (keep_mask := cohort.compute_membership_mask(loaded_cohort)).all():
        cohort = loaded_cohort
        splits, targets, subsample = splits[keep_mask], targets[keep_mask], subsample.select_samples(keep_mask)

    is_in_cohort = loaded_cohort.compute_membership_mask(cohort)
    init_by_name = {fitted.name: fitted for fitted in init_modalities}
    loaded_modalities = load_modalities(modalities, loaded_cohort, cutoff, workers)
    fitted_modalities = [
        fit_on_samples(loaded, loaded_cohort, cutoff, is_loaded_train, config, init_by_name.get(loaded.modality.name))
        for loaded in loaded_modalities
    ]
    inputs = CohortInputs.build(loaded_cohort, cutoff, loaded_modalities, fitted_modalities, workers)
    inputs = inputs.select_cohort(cohort, is_in_cohort)
    definition = get_model_definition(config.model.name)
    inputs.samples = inputs.samples.include_fact_sentence(definition.reads_fact_sentence(config))

    is_train = (splits == "train") & subsample.fit_mask
    train_samples = inputs.samples.select_samples(is_train)
    text_names = {name for texts in train_samples.get_texts() for name in texts}
    text_names = definition.select_text_modalities(text_names)
    fact_encoder = FactEncoder.fit(train_samples.get_facts())
    target_mean, target_std = task.fit_target_scale(targets[is_train])
    hours = cutoff.resolve_hours(selection.cohort.rows, selection.cohort.hours)
    spec = ModelSpec(
        config=config,
        task=task,
        modalities=fitted_modalities,
        fact_columns=list(cutoff.facts),
        excluded_variables=list(cutoff.excluded_variables),
        ingest_options=dataset.manifest.ingest_options,
        fact_encoder=fact_encoder,
        input_schema=add_input_statistics(inputs, fitted_modalities, fact_encoder, is_train),
        text_modalities=[name for name in (FACTS, *config.data.modality_names) if name in text_names],
        target_mean=target_mean,
        target_std=target_std,
        cutoff_range=(float(hours.min()), float(hours.max())),
    )
    spec = spec.model_copy(update={"long_text_modalities": _find_long_text_modalities(spec, train_samples)})
    spec = spec.mark_rare_values(cohort, selection.duplicates.get_groups(cohort.rows), cutoff)
    for fitted in fitted_modalities:
        if not (fitted.vision_config or fitted.feature_count or fitted.name in text_names):
            raise UserError(
                f"The plugin '{fitted.name}' produces no input that the model {config.model.name} can read. "
                "Remove it from --modality, or choose another --model."
            )
    inputs.truncation_counts = count_truncated_text(spec, inputs.samples) | count_unencoded_facts(spec, inputs)
    return Experiment(spec.attach_plugins(modalities), inputs, splits, targets, selection, subsample)


def _find_long_text_modalities(spec: ModelSpec, train_samples: SampleDataset) -> list[str]:
    if not spec.text_is_frozen or spec.config.model.text.legacy:
        return []
    names = [name for name in spec.text_modalities if name != FACTS]
    return [name for name in names if any(is_long_text(record.text) for record in train_samples.get_records(name))]


def _check_splits_and_targets(selection: CohortSelection, task: Task, train_targets: np.ndarray) -> None:
    stay_counts = {split: int((selection.splits == split).sum()) for split in SPLITS}
    if not all(stay_counts.values()):
        sizes = ", ".join(f"{count} {split}" for split, count in stay_counts.items())
        raise UserError(
            f"Training needs stays in every split, and has {sizes}. "
            f"Add labelled stays, or assign the splits with --splits.\n{selection.cohort.format_flow()}"
        )
    table = pd.DataFrame(train_targets)
    if (table.nunique() < 2).all():
        raise UserError(f"All {len(table)} training stays have the same label, so there is nothing to learn.")
    for column, is_missing in zip(task.outputs, table.isna().all(), strict=True):
        if is_missing:
            raise UserError(
                f"Label column '{column}' is missing for all {len(table)} training stays. "
                f"Remove '{column}' from --label."
            )
