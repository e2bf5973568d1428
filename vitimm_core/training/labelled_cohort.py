"""The samples of a study and their splits or folds, before anything is fitted. All folds and seeds share them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort, build_cutoff, check_label_leakage, resolve_fact_columns
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.duplicates import Duplicates
from vitimm_core.data.fingerprints import Fingerprints
from vitimm_core.data.label_values import compute_unlabelled_mask
from vitimm_core.errors import UserError
from vitimm_core.modalities.inputs import filter_required_modalities
from vitimm_core.modalities.modality import Modality
from vitimm_core.tasks import Task, infer_task
from vitimm_core.tasks.folds import assign_stratified_folds, select_validation_patients, sort_patients_by_label
from vitimm_core.tasks.label_columns import resolve_label_columns
from vitimm_core.tasks.splits import assign_splits
from vitimm_core.tasks.study import select_study_samples
from vitimm_core.training.split_column import SplitColumn


@dataclass(frozen=True)
class LabelledCohort:
    """Labels and splits are not yet validated, because `preview` needs neither."""

    config: TrainConfig
    label_columns: list[str]
    cutoff: Cutoff
    """It has no input schema, and excludes no copy of the label."""
    eligible: Cohort
    """The samples that the plugins load. They depend on no split, so runs and folds share the cache."""
    cohort: Cohort
    stay_splits: np.ndarray
    """The split name of each stay of the dataset. It is meaningful only for the stays of `cohort`."""
    fingerprints: Fingerprints
    duplicates: Duplicates
    split_column: SplitColumn | None
    warnings: list[str]
    """Caveats about the splits."""

    @classmethod
    def from_config(
        cls,
        dataset: PreparedDataset,
        config: TrainConfig,
        modalities: Sequence[Modality],
        user_splits: pd.Series | None,
        excludes_test: bool = False,
    ) -> LabelledCohort:
        """Check the label columns of `config`, and return the result of `from_dataset`, which must not be empty."""
        label_columns = resolve_label_columns(dataset, config)
        check_label_leakage(dataset, config, label_columns)
        for name in config.task.subgroups:
            dataset.get_column(name)  # raises for an unknown column now, not after training
        labelled = cls.from_dataset(dataset, config, modalities, user_splits, label_columns, excludes_test)
        labelled.cohort.require_nonempty()
        return labelled

    @classmethod
    def from_dataset(
        cls,
        dataset: PreparedDataset,
        config: TrainConfig,
        modalities: Sequence[Modality],
        user_splits: pd.Series | None,
        label_columns: list[str],
        excludes_test: bool = False,
    ) -> LabelledCohort:
        """The splits are `user_splits` (`--splits`), else by `--split-by`, else the dataset's, else by patient id.

        With `--folds` and no `user_splits`, every stay is train until `select_fold`. `excludes_test`, or `--folds`
        with `user_splits`, removes the test split before any label is read.
        """
        has_folds, split_by = config.training.fold_count is not None, config.training.split_column
        if split_by and user_splits is not None and not (has_folds or excludes_test):
            raise UserError("--split-by and --splits both assign the splits. Remove one of them, or add --folds.")
        excludes_test = excludes_test or (has_folds and user_splits is not None)
        split_column = SplitColumn.from_dataset(dataset, split_by, label_columns) if split_by else None
        cutoff = build_cutoff(config, resolve_fact_columns(dataset, config, label_columns))
        cohort = eligible = select_study_samples(dataset, config)
        fingerprints = Fingerprints.from_dataset(dataset, eligible.stay_rows, cutoff)
        duplicates = Duplicates.from_fingerprints(dataset.stays, fingerprints)
        warnings, groups = split_column.list_warnings() if split_column else [], duplicates.stays["group"]
        has_test_split, has_stored_splits = excludes_test or not has_folds, (dataset.stays["split"] != "").any()
        if user_splits is None and has_stored_splits:
            if has_test_split and not split_column:
                user_splits = dataset.stays["split"]
            else:
                flag = "--split-by" if split_column else "--folds"
                warnings.append(f"{flag} overrides the data's own splits, so their test stays may be trained on.")
        if user_splits is not None:
            user_splits = duplicates.reconcile_splits(user_splits)
        splits = assign_splits(groups, user_splits) if has_test_split else pd.Series("train", groups.index)
        if len(eligible.rows):
            cohort = filter_required_modalities(eligible, config, modalities, cutoff)
        if split_column:
            cohort = cohort.exclude_stays(f"no value of {split_by}", split_column.values.isna().to_numpy()[cohort.rows])
            if has_test_split and user_splits is None:
                cohort, splits = _split_by_column(cohort.require_nonempty(), split_column, groups)
        stay_splits = splits.to_numpy(object)
        cohort = cohort.exclude_stays("not listed in the splits", stay_splits[cohort.rows] == "")
        if excludes_test:
            reason = f"test split, {'kept out of the folds' if has_folds else 'which is not read'}"
            cohort = cohort.exclude_stays(reason, stay_splits[cohort.rows] == "test")
        if not (is_unlabelled := compute_unlabelled_mask(cohort.get_columns(label_columns))).all():
            cohort = cohort.exclude_stays("label unknown", is_unlabelled)
        return cls(
            config,
            label_columns,
            cutoff,
            eligible,
            cohort,
            stay_splits,
            fingerprints,
            duplicates,
            split_column,
            warnings,
        )

    @property
    def splits(self) -> np.ndarray:
        """The split name of each sample of `cohort`."""
        return self.stay_splits[self.cohort.rows]

    @property
    def patient_groups(self) -> np.ndarray:
        """Each sample's group id, which is shared by the stays of one patient and by their duplicates."""
        return self.duplicates.get_groups(self.cohort.rows)

    def encode_labels(self) -> tuple[Task, np.ndarray]:
        """Return the task, and the targets of `cohort` (samples × outputs)."""
        labels, options = self.cohort.get_columns(self.label_columns), self.cohort.dataset.manifest.ingest_options
        task = infer_task(labels, self.config.task.label_kind, options.positive_classes)
        return task, task.encode_targets(labels)

    def assign_folds(self, fold_count: int) -> np.ndarray:
        """Return the fold of each stay of the dataset, or -1. They follow `--split-by`, or are stratified by label."""
        rows, groups = self.cohort.stay_rows, self.duplicates.get_groups(self.cohort.stay_rows)
        if (patient_count := len(set(groups))) < fold_count:
            raise UserError(
                f"--folds is {fold_count}, but the cohort has {patient_count} patients. "
                f"Lower --folds.\n{self.cohort.format_flow()}"
            )
        stay_folds = np.full(len(self.stay_splits), -1)
        if self.split_column:
            folds = self.split_column.assign_folds(rows, groups, fold_count)
            stay_folds[rows] = np.where(self.split_column.compute_crossing_mask(rows, groups, folds), -1, folds)
        else:
            patients = sort_patients_by_label(*self.encode_labels(), self.patient_groups, self.cohort.rows)
            stay_folds[rows] = assign_stratified_folds(patients, fold_count).reindex(groups)
        return stay_folds

    def select_fold(self, stay_folds: np.ndarray, fold: int) -> LabelledCohort:
        """Return the cohort with `fold` as its test split, and a tenth of the other patients as its validation split.

        `stay_folds` is from `assign_folds`, of this or another cohort of the dataset. A stay in no fold is excluded.
        """
        reason = self.split_column.exclusion_reason if self.split_column else "in no fold"
        labelled = replace(self, cohort=self.cohort.exclude_stays(reason, stay_folds[self.cohort.rows] < 0))
        (task, targets), rows, groups = labelled.encode_labels(), labelled.cohort.rows, labelled.patient_groups
        is_train = stay_folds[rows] != fold
        val_patients = select_validation_patients(
            sort_patients_by_label(task, targets[is_train], groups[is_train], rows[is_train])
        )
        conditions = [stay_folds < 0, stay_folds == fold, self.duplicates.stays["group"].isin(val_patients)]
        return replace(labelled, stay_splits=np.select(conditions, ["", "test", "val"], "train").astype(object))


def _split_by_column(cohort: Cohort, split_column: SplitColumn, groups: pd.Series) -> tuple[Cohort, pd.Series]:
    """Return `cohort` without the stays that would put a patient in two splits, and each dataset stay's split."""
    rows = cohort.stay_rows
    splits = split_column.assign_test_split(rows, patient_groups := groups.to_numpy(object)[rows])
    crossing_rows = rows[split_column.compute_crossing_mask(rows, patient_groups, splits.to_numpy()[rows])]
    cohort = cohort.exclude_stays(split_column.exclusion_reason, np.isin(cohort.rows, crossing_rows))
    return cohort, assign_splits(groups, splits.mask(splits.index.isin(crossing_rows), ""))
