"""Fits, calibrates and tests one model on one experiment: a plain run, or one fold and seed of a larger study."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vitimm_core.evaluation.result import EvaluationResult
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.models.common.estimator import Estimator
from vitimm_core.runs.collect import add_ablations, build_evaluation_result
from vitimm_core.runs.manifest import RunManifest
from vitimm_core.tasks.calibration import Calibration
from vitimm_core.tasks.splits import assign_group_folds
from vitimm_core.training.experiment import Experiment

if TYPE_CHECKING:
    from vitimm_core.models.common.device_context import DeviceContext
    from vitimm_core.training.schedule import History


@dataclass(frozen=True)
class FittedModel:
    estimator: Estimator
    calibration: Calibration
    scores: np.ndarray
    """The calibrated scores of every sample of the experiment, samples × outputs."""
    history: History


def fit_model(
    experiment: Experiment,
    device_context: DeviceContext,
    checkpoint_directory: Path,
    init_directory: Path | None = None,
) -> FittedModel:
    """Train and calibrate, without the test split's labels. It resumes from any files in `checkpoint_directory`."""
    from vitimm_core.training.context import TrainContext

    init_spec = RunManifest.load(init_directory).spec if init_directory else None
    context = TrainContext.from_experiment(experiment, device_context, checkpoint_directory, init_directory, init_spec)
    estimator = experiment.spec.definition.import_estimator_class().fit(context)
    logits = _predict_logits(estimator, experiment.inputs.samples)
    calibration = _fit_calibration(estimator, experiment, logits)
    return FittedModel(estimator, calibration, calibration.compute_scores(logits), context.history)


def evaluate_model(model: FittedModel, experiment: Experiment, run_name: str, notices: list[str]) -> EvaluationResult:
    """Return the result of `model` on the experiment's cohort, with the ablations on its test split."""
    spec, inputs, splits, selection = experiment.spec, experiment.inputs, experiment.splits, experiment.selection
    result = build_evaluation_result(
        run_name,
        [spec],
        [inputs],
        splits,
        experiment.targets,
        model.scores,
        model.calibration,
        notices,
        spec.config.task.subgroups,
        selection.duplicates,
        selection.screening,
    )
    result.history, test_samples = model.history, inputs.samples.select_samples(splits == "test")
    result.warnings += selection.labelled.warnings

    def compute_scores(samples: SampleDataset) -> np.ndarray:
        return model.calibration.compute_scores(_predict_logits(model.estimator, samples))

    add_ablations(result, [spec], lambda transform: compute_scores(transform(test_samples)))
    return result


def _predict_logits(estimator: Estimator, samples: SampleDataset) -> np.ndarray:
    return estimator.spec.inverse_transform_targets(estimator.predict_logits(samples))


def _fit_calibration(estimator: Estimator, experiment: Experiment, logits: np.ndarray) -> Calibration:
    spec, targets = experiment.spec, experiment.targets
    is_val, is_train = experiment.splits == "val", (experiment.splits == "train") & experiment.subsample.fit_mask
    train_logits, is_out_of_fold = logits[is_train], spec.definition.has_out_of_fold_predictions
    if is_out_of_fold:
        folds = assign_group_folds(experiment.patient_groups[is_train])
        train_logits = estimator.predict_out_of_fold(experiment.inputs.samples.select_samples(is_train), folds)
    offset, is_uniform = experiment.subsample.logit_offset, experiment.subsample.uniform_mask[is_train]
    training_pair = (train_logits[is_uniform] + offset, targets[is_train][is_uniform])
    calibration = Calibration.fit(spec.task, logits[is_val] + offset, targets[is_val], training_pair, is_out_of_fold)
    return calibration.absorb_offset(offset)
