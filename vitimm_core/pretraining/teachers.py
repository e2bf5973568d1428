"""A teacher of trees and a ridge model for each outcome. It labels every chart, also of data without that outcome."""

from functools import partial
from pathlib import Path

import numpy as np

from vitimm_core.console import print_message
from vitimm_core.models.fusion.teacher import TeacherEnsemble
from vitimm_core.pretraining.corpus import Corpus
from vitimm_core.pretraining.sampling import SampleBatch, build_samples
from vitimm_core.rendering.summary_features import RECENT_PRIMARY_FEATURE_MASK, extract_summary_features
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_bytes, hash_values
from vitimm_core.storage.source_hash import hash_stage_source
from vitimm_core.tasks.base import Task
from vitimm_core.tasks.splits import assign_group_folds

_SAMPLES_PER_STAY = 4
_MAX_SAMPLE_COUNT = 60_000
_MIN_CLASS_STAY_COUNT = 20
_CHUNK_SIZE = 512
_CONTEXT_REPEAT_COUNT = 4  # each tree draws a few columns, so repeats offer the context to more trees
_TASK = Task.model_validate({"kind": "binary", "columns": ["outcome"]})


def find_learnable_outcomes(corpus: Corpus) -> np.ndarray:
    """Return a mask of the outcomes that enough training stays have, and enough lack."""
    counts = [
        [len(np.unique(corpus.sample_stays[corpus.is_train_sample & (labels == value)])) for value in (0, 1)]
        for labels in corpus.labels.T
    ]
    return np.array([min(pair) >= _MIN_CLASS_STAY_COUNT for pair in counts], bool)


class OutcomeTeachers:
    """A stay is labelled by the models that were fitted without its fold."""

    def __init__(self, corpus: Corpus, sample_weights: np.ndarray, outcome_indices: np.ndarray) -> None:
        """Fit the teachers of `outcome_indices`, or take them from the cache."""
        self._corpus, self._stay_folds = corpus, assign_group_folds(corpus.stays["group"].to_numpy())
        self._teachers = {}
        arrays = (*corpus.points, corpus.sample_hours, sample_weights, self._stay_folds, corpus.stays["age"].to_numpy())
        corpus_hash = hash_values([hash_bytes(array.tobytes()) for array in arrays])
        for index in outcome_indices:
            key = hash_values(hash_stage_source(__name__), corpus_hash, hash_bytes(corpus.labels[:, index].tobytes()))
            directory = get_or_build_entry("teacher", key, partial(self._fit_teacher, index, sample_weights))
            self._teachers[index] = TeacherEnsemble.load(directory, _TASK)

    def predict_probabilities(self, indices: np.ndarray, batch: SampleBatch) -> np.ndarray:
        """Return samples × outcomes for the `batch` of the samples `indices`, with NaN if an outcome has no teacher."""
        probabilities = np.full((len(indices), len(self._corpus.outcomes)), np.nan, np.float32)
        if self._teachers:
            table, folds = self._build_table(batch), self._stay_folds[self._corpus.sample_stays[indices]]
            for index, teacher in self._teachers.items():
                probabilities[:, index] = _TASK.convert_to_scores(teacher.predict_logits(table, folds))[:, 0]
        return probabilities

    def _build_table(self, batch: SampleBatch) -> np.ndarray:
        features = extract_summary_features(batch.charts, self._corpus.layout, favours_recent=True)
        # The sum of the hour's ramps increases with the hour, and costs a tree one split.
        context = np.column_stack([batch.context[:, :3], batch.context[:, 3:].sum(1)])
        return np.hstack([features.reshape(len(features), -1), np.tile(context, _CONTEXT_REPEAT_COUNT)])

    def _fit_teacher(self, outcome_index: int, sample_weights: np.ndarray, directory: Path) -> None:
        corpus, rng = self._corpus, np.random.default_rng(0)
        print_message(f"Fitting the teacher of {corpus.outcomes[outcome_index]}.")
        weights = sample_weights * np.isfinite(corpus.labels[:, outcome_index])
        count = min(_SAMPLES_PER_STAY * len(np.unique(corpus.sample_stays[weights > 0])), _MAX_SAMPLE_COUNT)
        indices = rng.choice(len(weights), count, p=weights / weights.sum())
        chunks = np.array_split(indices, -(-count // _CHUNK_SIZE))
        table = np.concatenate([self._build_table(build_samples(corpus, chunk, rng)) for chunk in chunks])
        series_mask = np.tile(RECENT_PRIMARY_FEATURE_MASK, len(corpus.layout.series))
        is_context = np.arange(table.shape[1]) >= len(series_mask)
        primary_mask = is_context | np.resize(series_mask, len(is_context))
        targets, folds = corpus.labels[indices, outcome_index, None], self._stay_folds[corpus.sample_stays[indices]]
        teacher = TeacherEnsemble.fit(
            _TASK, table, targets, folds, primary_mask, is_context, _CONTEXT_REPEAT_COUNT, True
        )
        teacher.save(directory)
