"""The inputs of `Estimator.fit`. They exclude the test split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vitimm_core.data.cohort import Cohort
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.encoder_files import fetch_architectures
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.storage.pretraining import find_pretraining_directory
from vitimm_core.tasks.splits import assign_group_folds
from vitimm_core.training.experiment import Experiment
from vitimm_core.training.schedule import History

_EPOCH_SAMPLES_PER_STAY = 4
_MAX_EPOCH_SIZE = 6_000


@dataclass
class SplitData:
    samples: SampleDataset
    targets: np.ndarray
    """Samples × outputs, after `ModelSpec.transform_targets`."""
    patient_groups: np.ndarray
    epoch_size: int
    """The number of samples that an epoch draws."""

    def get_batch(self, indices: np.ndarray, _rngs: Sequence[np.random.Generator]) -> tuple[list[Sample], np.ndarray]:
        """The default `BatchProvider`: the samples at `indices`, and their targets."""
        return [self.samples[index] for index in indices], self.targets[indices]


@dataclass
class TrainContext:
    spec: ModelSpec
    train: SplitData
    val: SplitData
    device_context: DeviceContext
    text_featurizer: TextFeaturizer
    checkpoint_directory: Path
    init_directory: Path | None
    """The run that `--init` names."""
    init_spec: ModelSpec | None
    pretraining_directory: Path | None
    history: History = field(default_factory=list)
    """The validation results of the last stage that `fit_network` has run."""

    @classmethod
    def from_experiment(
        cls,
        experiment: Experiment,
        device_context: DeviceContext,
        directory: Path,
        init_directory: Path | None = None,
        init_spec: ModelSpec | None = None,
    ) -> TrainContext:
        """Select the splits, encode the texts, and fetch the encoders' configs. `directory` is for checkpoints."""
        spec, samples, cohort = experiment.spec, experiment.inputs.samples, experiment.inputs.cohort
        targets, patient_groups = spec.transform_targets(experiment.targets), experiment.patient_groups
        train, val = (
            SplitData(
                samples.select_samples(mask), targets[mask], patient_groups[mask], _choose_epoch_size(cohort, mask)
            )
            for mask in ((experiment.splits == split) & experiment.subsample.fit_mask for split in ("train", "val"))
        )
        text_featurizer = TextFeaturizer(spec, device_context.device_name)
        if spec.text_modalities and spec.text_is_frozen:
            text_featurizer.fit(train.samples, train.targets, assign_group_folds(train.patient_groups))
            text_featurizer.preload(samples, spec.text_modalities)  # this fits nothing, so it may see every split
        configs = [modality.vision_config for modality in spec.pixel_modalities if not modality.has_encoder_hook]
        names = [config.encoder for config in configs if config]
        spec = spec.model_copy(update={"architectures": fetch_architectures(names)})
        # `spec.config` has no local paths.
        pretraining_directory = find_pretraining_directory(experiment.selection.labelled.config)
        return cls(
            spec,
            train,
            val,
            device_context,
            text_featurizer,
            directory,
            init_directory,
            init_spec,
            pretraining_directory,
        )


def _choose_epoch_size(cohort: Cohort, mask: np.ndarray) -> int:
    """With several cut-offs, an epoch is a part of the samples in `mask`, because those of one stay are similar."""
    if cohort.hours is None:
        return int(mask.sum())
    return min(int(mask.sum()), _EPOCH_SAMPLES_PER_STAY * len(np.unique(cohort.rows[mask])), _MAX_EPOCH_SIZE)
