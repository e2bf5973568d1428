"""A preview's stays, and its fitted modalities: from the training split, from a subset of it, or from a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from vitimm_core.api.arguments import CommandArguments
from vitimm_core.api.inference import open_data_for_run
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort, list_notices
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import make_unknown_name_error
from vitimm_core.explanation.cutoffs import select_trained_cutoffs
from vitimm_core.modalities.fitted_modality import FittedModality, fit_modality
from vitimm_core.modalities.inputs import describe_studies, fit_loaded_modality, fit_on_samples, load_modalities
from vitimm_core.modalities.loading import LoadedModality
from vitimm_core.modalities.modality import Modality
from vitimm_core.runs.run import Run
from vitimm_core.sources.preparation import open_data
from vitimm_core.stay import Stay
from vitimm_core.storage.files import hash_values
from vitimm_core.tasks.label_columns import resolve_label_columns
from vitimm_core.training.experiment import CohortSelection
from vitimm_core.training.pretraining_overlap import PretrainingGuard

_GALLERY_SIZE = 6
_SPLIT_DESCRIPTIONS = {
    "train": "A training stay.",
    "val": "A validation stay.",
    "test": "A test stay.",
    "cohort": "In the cohort.",
    "": "Not in the cohort.",
}
_SUBSET_SIZE = 32
_MAX_SUBSET_CANDIDATE_COUNT = 2000
_MAX_EXAMPLE_CANDIDATE_COUNT = 256


@dataclass
class PreviewCohort:
    """All stays of a dataset, including those that training would exclude."""

    dataset: PreparedDataset
    cutoff: Cutoff
    samples: Cohort
    """The samples that the plugins load."""
    is_train: np.ndarray
    """A mask of the `samples` that training fits on."""
    split_names: np.ndarray
    """For each stay of the dataset, a key of `_SPLIT_DESCRIPTIONS`."""
    notices: list[str]
    first_hours: np.ndarray
    """For each stay of the dataset, its first cut-off."""
    last_hours: np.ndarray
    guard: PretrainingGuard | None = None
    """None for a run, whose settings are fixed."""
    _stay_cache: dict[tuple[str, float], Stay] = field(default_factory=dict)

    @classmethod
    def from_config(cls, arguments: CommandArguments, config: TrainConfig, modalities: list[Modality]) -> Self:
        """Select the cohort and the splits as `train` does, but without requiring a label."""
        dataset = open_data(arguments.build_data_spec(config.data.hours))
        config = arguments.adapt_config(config, dataset)
        has_labels = config.task.labels or config.task.name or config.task.outcome or dataset.manifest.default_task
        labels = resolve_label_columns(dataset, config) if has_labels else []
        selection = CohortSelection.from_dataset(dataset, config, modalities, arguments.load_splits(dataset), labels)
        split_names = np.full(len(dataset.stays), "", object)
        split_names[selection.cohort.rows] = selection.splits
        samples, is_train = selection.select_loaded_samples()
        hours = _compute_cutoff_ranges(selection.eligible, config.data.hours)
        notices, guard = list_notices(config, dataset), PretrainingGuard(selection.labelled)
        return cls(dataset, selection.cutoff, samples, is_train, split_names, notices, *hours, guard)

    @classmethod
    def from_run(cls, arguments: CommandArguments, run: Run) -> Self:
        """Use the cut-offs of `run`. No stay has a split."""
        dataset = open_data_for_run(arguments, run)
        samples = select_trained_cutoffs(run, Cohort.select_eligible_stays(dataset, run.config.data.hours))
        split_names = np.where(np.isin(np.arange(len(dataset.stays)), samples.rows), "cohort", "")
        is_train, hours = np.zeros(len(samples.rows), bool), _compute_cutoff_ranges(samples, run.cutoff_range[0])
        return cls(dataset, run.cutoff, samples, is_train, split_names, run.get_notices(dataset), *hours)

    @property
    def all_rows(self) -> np.ndarray:
        return np.arange(len(self.split_names))

    @property
    def training_rows(self) -> np.ndarray:
        return np.flatnonzero(self.split_names == "train")

    def load_modality(self, modality: Modality, rows: np.ndarray, workers: int | None) -> LoadedModality:
        """Load each stay of `rows` at its last cut-off."""
        hours = None if self.samples.hours is None else self.last_hours[rows]
        return LoadedModality.build(modality, self.dataset, rows, self.cutoff, workers, hours)

    def iter_stays(self, rows: np.ndarray) -> Iterator[Stay]:
        """Yield each stay of `rows` at its last cut-off."""
        return iter_visible_stays(self.dataset, rows, self.cutoff, self.last_hours[rows])

    def get_stay(self, stay_id: str, hours: float | Literal["first", "last"]) -> Stay:
        """Return the stay at the cut-off `hours`, or at its first or last."""
        row = self.dataset.find_stay_row(stay_id)
        if isinstance(hours, str):
            hours = float((self.first_hours if hours == "first" else self.last_hours)[row])
        if (stay_id, hours) not in self._stay_cache:
            stays = iter_visible_stays(self.dataset, [row], self.cutoff, np.array([hours]))
            self._stay_cache[stay_id, hours] = next(stays)
        return self._stay_cache[stay_id, hours]

    def describe_split(self, stay_id: str) -> str:
        return _SPLIT_DESCRIPTIONS[self.split_names[self.dataset.find_stay_row(stay_id)]]

    def choose_examples(self, modality_counts: Counter[str]) -> list[str]:
        """Return the ids of stays with many modalities. Training stays rank first, so that test stays remain unseen."""
        stay_ids = self.dataset.stays["stay_id"].tolist()
        counts = np.array([modality_counts[stay_id] for stay_id in stay_ids])
        order = np.lexsort([-counts, ~np.isin(self.split_names, ["train", "cohort"]), counts == 0])
        return [stay_ids[row] for row in order[:_GALLERY_SIZE]]


def _compute_cutoff_ranges(cohort: Cohort, default_hours: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last cut-off of each stay of the dataset; `default_hours` if `cohort` has none."""
    first_hours, last_hours = np.full((2, len(cohort.dataset.stays)), default_hours, float)
    if cohort.hours is not None:
        first_hours[cohort.stay_rows] = cohort.hours[np.searchsorted(cohort.rows, cohort.stay_rows)]
        last_hours[cohort.stay_rows] = cohort.hours[cohort.is_last_sample]
    return first_hours, last_hours


@dataclass
class PreviewFit:
    modalities: dict[str, Modality]
    fitted_modalities: dict[str, FittedModality] = field(default_factory=dict)
    """A modality that no stay has is missing here."""
    notices: list[str] = field(default_factory=list)
    modality_counts: Counter[str] = field(default_factory=Counter)
    """By stay id, the number of modalities that were loaded for it."""
    run_directory: Path | None = None

    @classmethod
    def from_training_split(cls, cohort: PreviewCohort, modalities: list[Modality], config: TrainConfig) -> Self:
        """Fit as `train` does. A modality that no training stay has is fitted on all stays of the dataset."""
        fit, workers = cls({modality.name: modality for modality in modalities}), config.device.worker_count
        for modality in modalities:
            samples, cutoff, fitted = cohort.samples, cohort.cutoff, None
            if cohort.is_train.any():
                (loaded,) = load_modalities([modality], samples, cutoff, workers)
                if np.isin(loaded.rows[loaded.present_mask], cohort.training_rows).any():
                    fitted = fit_on_samples(loaded, samples, cutoff, cohort.is_train, config, None)
            if fitted is None:
                loaded = cohort.load_modality(modality, cohort.all_rows, workers)
                fit.notices.append(_describe_fallback(modality.name, loaded.present_mask.sum()))
                if not loaded.present_mask.any():
                    fit.notices.append(describe_studies(loaded))
                    continue
            fit.fitted_modalities[modality.name] = fitted or fit_loaded_modality(loaded, cohort.all_rows, config)
            fit._count_present_stays(loaded)
        return fit

    @classmethod
    def from_run(cls, cohort: PreviewCohort, run: Run, plugin_specs: Sequence[str], count_modalities: bool) -> Self:
        """Take each modality from the first model of `run` that has it.

        If `plugin_specs` has a plain NAME, only the modalities that it lists are taken.
        """
        names = [spec.partition("=")[0] for spec in plugin_specs]
        for name in set(names) - set(run.modality_names):
            raise make_unknown_name_error("modality", name, run.modality_names, "Choose among the run's modalities.")
        requested_names = run.modality_names if all("=" in spec for spec in plugin_specs) else names
        notices = [f"Rendered with the statistics of {run.folder}."]
        fit = cls({}, notices=notices, run_directory=run.reference_model.directory)
        for model in run.models:
            for modality, fitted in zip(model.modalities, model.spec.modalities, strict=True):
                if fitted.name in requested_names and fitted.name not in fit.modalities:
                    fit.modalities[fitted.name], fit.fitted_modalities[fitted.name] = modality, fitted
        rows = (cohort.samples.stay_rows if len(cohort.samples.rows) else cohort.all_rows)[
            :_MAX_EXAMPLE_CANDIDATE_COUNT
        ]
        for modality in fit.modalities.values() if count_modalities else ():
            fit._count_present_stays(cohort.load_modality(modality, rows, None))
        return fit

    def _count_present_stays(self, loaded: LoadedModality) -> None:
        self.modality_counts.update(loaded.dataset.stays["stay_id"].iloc[np.unique(loaded.rows[loaded.present_mask])])


class SubsetFitter:
    """For `--watch`: keeps a few stays in memory for each modality, and refits only the modalities that changed."""

    def __init__(self, cohort: PreviewCohort) -> None:
        self.cohort = cohort
        self._subsets: dict[str, tuple[list[Stay], bool]] = {}
        """By modality name: the stays, and whether they are from the training split."""
        self._fitted: dict[str, tuple[str, FittedModality | None]] = {}
        """By modality name: the hash of its code and settings, and the result."""

    def fit(self, modalities: list[Modality], config: TrainConfig) -> PreviewFit:
        notice = (
            f"To render quickly, --watch fits the statistics on at most {_SUBSET_SIZE} training stays. "
            "Run without it for the model's exact pixels."
        )
        fit = PreviewFit({modality.name: modality for modality in modalities}, notices=[notice])
        for name, modality in fit.modalities.items():
            key = hash_values(modality.cache_key, modality.dump_vision_configs(config))
            if name not in self._fitted or self._fitted[name][0] != key:
                self._fitted[name] = key, self._fit_modality(modality, config)
            if fitted := self._fitted[name][1]:
                fit.fitted_modalities[name] = fitted
            stays, is_training_split = self._subsets[name]
            fit.modality_counts.update(stay.id for stay in stays)
            if not is_training_split:
                fit.notices.append(_describe_fallback(name, len(stays)))
        return fit

    def _fit_modality(self, modality: Modality, config: TrainConfig) -> FittedModality | None:
        stays, _ = self._subsets.get(modality.name, ([], False))
        if not any(modality.filter_present_stays(stays)):
            for rows, is_training_split in ((self.cohort.training_rows, True), (self.cohort.all_rows, False)):
                candidates = self.cohort.iter_stays(rows[:_MAX_SUBSET_CANDIDATE_COUNT])
                stays = list(islice(modality.filter_present_stays(candidates), _SUBSET_SIZE))
                self._subsets[modality.name] = stays, is_training_split
                if stays:
                    break
        load_data = cache(lambda index: modality.load(deepcopy(stays[index])))

        def iter_data() -> Iterator[tuple[str, Any]]:
            """Lazy, because only one stay is needed from a plugin that renders images and has no `fit` hook."""
            return ((stay.id, data) for index, stay in enumerate(stays) if (data := load_data(index)) is not None)

        hours = [
            stay.cutoff for index, stay in enumerate(stays) if config.data.is_sliding and load_data(index) is not None
        ]
        return fit_modality(modality, iter_data, config, sample_hours=hours) if stays else None


def _describe_fallback(name: str, stay_count: int) -> str:
    if not stay_count:
        return f"No stay has '{name}' by the cut-off: its load hook returned None for every stay that was tried."
    return f"No training stay has '{name}', so it is fitted on {stay_count:,} other stays. train would refuse it."
