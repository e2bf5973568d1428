"""Knowledge distillation: the teacher's out-of-fold predictions are blended into the targets.

They are also the targets of mixed samples, which combine the series of two stays.
The teacher is used only in training. The trained network predicts without it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np

from vitimm_core.console import print_message
from vitimm_core.evaluation.ensemble_weights import fit_ensemble_weights
from vitimm_core.modalities.samples import Sample
from vitimm_core.models.common.encoder_files import hash_local_encoder
from vitimm_core.models.fusion.teacher import TeacherEnsemble
from vitimm_core.models.trees.featurizer import TabularFeaturizer
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.rendering.summary_features import SUMMARY_FEATURE_COUNT
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_values
from vitimm_core.storage.source_hash import hash_stage_source
from vitimm_core.tasks.splits import assign_group_folds
from vitimm_core.training.context import TrainContext

_MAX_MIXED_FRACTION = 0.75
_HALF_WEIGHT_SAMPLE_COUNT = 200
_HALF_LABEL_WEIGHT_COUNT = 1000
_MAX_LOSS_RATIO = 0.97


class DistillationSampler:
    """A `BatchProvider`. Each sample's soft target comes from the models that were fitted without its fold."""

    def __init__(self, context: TrainContext, probe_logits: np.ndarray | None = None) -> None:
        """Fit the teacher, or take it from the cache. `probe_logits`, from `start_from_pretrained`, join it."""
        spec, config = context.spec, context.spec.config.training
        self._train, self._teacher_weight = context.train, config.distillation_weight
        self._folds = assign_group_folds(context.train.patient_groups)
        build_teacher = partial(_fit_teacher, context, self._folds)
        self._directory = get_or_build_entry("teacher", _make_cache_key(context, self._folds), build_teacher)
        self._task, teacher_logits = spec.task, np.load(self._directory / "logits.npy")
        self._probe_logits, self._probe_weights = np.zeros_like(teacher_logits), np.zeros((len(teacher_logits), 1))
        self.beats_probe = False
        """Whether the trees and the ridge model have found something that the probe cannot express."""
        if probe_logits is not None:
            is_probed = np.isfinite(probe_logits[:, 0])
            self._probe_logits = np.nan_to_num(probe_logits)
            self._probe_weights = _fit_probe_weights(context, teacher_logits, probe_logits)
            # The probe has already learnt what few labels can teach, and the network would only memorize them.
            self._teacher_weight += (1 - self._teacher_weight) * (1 - _shrink(_HALF_LABEL_WEIGHT_COUNT, context))
            losses = [
                spec.task.compute_loss(logits[is_probed], context.train.targets[is_probed])
                for logits in (probe_logits, teacher_logits)
            ]
            self.beats_probe = losses[1] < _MAX_LOSS_RATIO * losses[0]
        self._soft_targets = self._blend_logits(teacher_logits, slice(None))
        self._layouts = {modality.name: modality.layout for modality in spec.modalities if modality.layout}
        # One entry for each series of all charts. Traces are not mixed, so that all leads come from one stay.
        # Nor are lists, whose charts do not correspond between stays; nor charts whose features are cached;
        # nor pretrained charts, whose probe has not seen the mixed series.
        is_mixable = [
            (series.kind != "waveform" or series.source is not None)
            and not (modality.is_list or modality.is_frozen or modality.pretrained_concepts)
            for modality in spec.modalities
            for series in (modality.layout.series if modality.layout else ())
        ]
        self._is_mixable = np.array(is_mixable, bool)
        # If `min_steps` exceeds the step count of `epochs`, the surplus fraction of samples is mixed, not repeated.
        min_draw_count = max(config.min_steps * min(config.batch_size, len(self._folds)), 1)
        extra_fraction = 1 - config.epochs * len(self._folds) / min_draw_count
        self._mixed_fraction = min(extra_fraction, _MAX_MIXED_FRACTION) if self._is_mixable.any() else 0.0
        # Loaded here and not on first use, because LightGBM's parser can hang in a forked loader worker.
        self._teacher = TeacherEnsemble.load(self._directory, spec.task) if self._mixed_fraction > 0 else None

    @cached_property
    def _table(self) -> np.ndarray:
        return np.load(self._directory / "table.npy", mmap_mode="r")

    def __call__(self, indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> tuple[list[Sample], np.ndarray]:
        samples, hard_targets = self._train.get_batch(indices, rngs)
        targets = self._teacher_weight * self._soft_targets[indices] + (1 - self._teacher_weight) * hard_targets
        mixed_indices = [batch_index for batch_index, rng in enumerate(rngs) if rng.random() < self._mixed_fraction]
        if mixed_indices and self._teacher:
            rows, folds = self._table[indices[mixed_indices]], self._folds[indices[mixed_indices]]
            for row, batch_index, fold in zip(rows, mixed_indices, folds, strict=True):
                rng = rngs[batch_index]
                other_index = rng.choice(np.flatnonzero(self._folds == fold))
                series_mask = self._is_mixable & (rng.random(len(self._is_mixable)) < rng.uniform(0, 0.5))
                other = self._train.samples[other_index]
                samples[batch_index] = self._mix_series(samples[batch_index], other, series_mask)
                columns = np.flatnonzero(np.repeat(series_mask, SUMMARY_FEATURE_COUNT))
                row[columns] = self._table[other_index, columns]
            targets[mixed_indices] = self._blend_logits(
                self._teacher.predict_logits(rows, folds), indices[mixed_indices]
            )
        return samples, targets.astype(np.float32)

    def _blend_logits(self, teacher_logits: np.ndarray, indices: np.ndarray | slice) -> np.ndarray:
        """Return the soft targets of the training samples `indices`."""
        weights = self._probe_weights[indices]
        return self._task.convert_to_scores((1 - weights) * teacher_logits + weights * self._probe_logits[indices])

    def _mix_series(self, sample: Sample, other: Sample, series_mask: np.ndarray) -> Sample:
        """Return `sample` with the series selected by `series_mask` replaced by those of `other`.

        The result has no label. Its target is the teacher's out-of-fold prediction.
        """
        images = dict(sample.images)
        for name, layout in self._layouts.items():
            is_replaced, series_mask = np.split(series_mask, [len(layout.series)])
            charts = [
                chart.select_points(keep_mask[chart.series])
                for source, keep_mask in ((sample, ~is_replaced), (other, is_replaced))
                for chart in source.images.get(name, ())
                if isinstance(chart, ScaledChart)
            ]
            if charts and is_replaced.any():
                images[name] = [reduce(ScaledChart.merge_series, charts)]
        return replace(sample, images=images)


def _fit_probe_weights(context: TrainContext, teacher_logits: np.ndarray, probe_logits: np.ndarray) -> np.ndarray:
    """Return the probe's weight in each sample's soft target, as samples × 1. It is 0 where the probe is NaN.

    Few labels cannot show that the teacher is the worse of the two, so its weight is shrunk towards zero.
    """
    mask, train = np.isfinite(probe_logits[:, 0]), context.train
    weight, _ = fit_ensemble_weights(context.spec.task, [teacher_logits[mask], probe_logits[mask]], train.targets[mask])
    return mask[:, None] * (1 - weight * _shrink(_HALF_WEIGHT_SAMPLE_COUNT, context))


def _shrink(half_count: int, context: TrainContext) -> float:
    """Return a factor that grows from 0 to 1 with the number of training samples, and is 0.5 at `half_count`."""
    return len(context.train.targets) / (len(context.train.targets) + half_count)


def _make_cache_key(context: TrainContext, folds: np.ndarray) -> str:
    spec, train = context.spec, context.train
    configs = [modality.vision_config for modality in spec.modalities if modality.vision_config and not modality.layout]
    image_encoders: list[object] = [(config.model_dump(), hash_local_encoder(config.encoder)) for config in configs]
    image_encoders += [plugin.cache_key for plugin in spec.encoder_plugins.values()]
    text_key = spec.text_modalities and context.text_featurizer.loader.cache_key
    data = (
        train.samples.compute_hash(),
        train.targets.tolist(),
        folds.tolist(),
        spec.task.kind,
        spec.config.data.has_several_cutoffs,
    )
    return hash_values(hash_stage_source(__name__, type(spec.task).__module__), data, image_encoders, text_key)


def _fit_teacher(context: TrainContext, folds: np.ndarray, directory: Path) -> None:
    """Write to `directory` the teacher, the training samples' feature matrix, and their out-of-fold predictions."""
    print_message("Fitting the teacher.")
    task, targets = context.spec.task, context.train.targets
    featurizer = TabularFeaturizer(context.spec, context.text_featurizer, load_pretrained=True)
    table = featurizer.transform(context.train.samples, out_of_fold=True)
    primary_mask = featurizer.build_primary_feature_mask(table.shape[1])
    fact_arguments = featurizer.fact_columns, featurizer.fact_repeat_count
    teacher = TeacherEnsemble.fit(
        task, table, targets, folds, primary_mask, *fact_arguments, featurizer.has_several_cutoffs
    )
    teacher.save(directory)
    np.save(directory / "table.npy", table)
    np.save(directory / "logits.npy", teacher.predict_logits(table, folds))
