"""Cross-validates the settings of a sweep. Each fit's held-out scores are stored, so that none is repeated."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from vitimm_core.api.fitting import fit_model
from vitimm_core.api.sweep.grid import Setting
from vitimm_core.config.train import PART_BY_SETTING, TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import list_notices
from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.modality import Modality
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.sources.preparation import open_data
from vitimm_core.storage.files import hash_values, hold_lock, read_json, write_file_atomically
from vitimm_core.storage.pretraining import hash_pretrained_weights
from vitimm_core.storage.schemas.run import RUN_MANIFEST_FILE
from vitimm_core.training.experiment import Experiment
from vitimm_core.training.labelled_cohort import LabelledCohort
from vitimm_core.training.pretraining_overlap import PretrainingGuard
from vitimm_core.training.unused_weights import check_named_weights_suit_settings

FITS_DIRECTORY = "fits"


@dataclass(frozen=True)
class SettingCohort:
    """A setting, with its plugins and its samples. These exclude the test split."""

    setting: Setting
    modalities: list[Modality]
    labelled: LabelledCohort
    guard_notices: Sequence[str] = ()
    """From `PretrainingGuard.resolve_config`."""

    @property
    def notices(self) -> list[str]:
        return list_notices(self.labelled.config, self.labelled.cohort.dataset)


def select_cohorts(settings: list[Setting], configs: list[TrainConfig]) -> list[SettingCohort]:
    """Return the cohort of each setting. Raise `UserError` if one is invalid, or if their samples differ."""
    all_modalities = [Modality.list_from_config(config) for config in configs]
    for config, modalities in zip(configs, all_modalities, strict=True):
        for modality in modalities:
            modality.dump_vision_configs(config)  # raises for an invalid value now, not after other settings' fits
        check_named_weights_suit_settings(config, modalities)
    cohorts, labelled_by_key = [], {}
    for setting, config, modalities in zip(settings, configs, all_modalities, strict=True):
        arguments, data_values = setting.arguments, config.data.model_dump()
        if not config.data.required_modalities:  # then the plugins select no stay
            del data_values["modality"], data_values["options"]
        if (key := hash_values(data_values)) not in labelled_by_key:
            dataset = open_data(arguments.build_training_data_spec(config))
            splits, adapted_config = arguments.load_splits(dataset), arguments.adapt_config(config, dataset)
            labelled_by_key[key] = LabelledCohort.from_config(dataset, adapted_config, modalities, splits, True)
        labelled = labelled_by_key[key]
        labelled = replace(labelled, config=arguments.adapt_config(config, labelled.cohort.dataset))
        cohorts.append(SettingCohort(setting, modalities, labelled))
        _check_cohorts_are_paired(cohorts[0], cohorts[-1])
    return cohorts


def apply_pretraining_guard(
    cohorts: list[SettingCohort], init_modalities: Sequence[FittedModality]
) -> list[SettingCohort]:
    """Return `cohorts`, which have the same stays, with the configs of `PretrainingGuard.resolve_config`."""
    guard, guarded_cohorts = PretrainingGuard(cohorts[0].labelled), []
    for cohort in cohorts:
        config, notices = guard.resolve_config(cohort.labelled.config, cohort.modalities, init_modalities)
        guarded_cohorts.append(replace(cohort, labelled=replace(cohort.labelled, config=config), guard_notices=notices))
    return guarded_cohorts


def _check_cohorts_are_paired(first: SettingCohort, second: SettingCohort) -> None:
    pair = (first.labelled, second.labelled)
    if pair[0].cohort is pair[1].cohort:
        return
    keys, other_keys = (item.cohort.get_sample_keys().assign(group=item.patient_groups) for item in pair)
    if not (keys.equals(other_keys) and np.array_equal(*(item.encode_labels()[1] for item in pair), equal_nan=True)):
        raise UserError(
            f"The settings '{first.setting.name}' and '{second.setting.name}' have different samples, patients or "
            f"labels ({len(keys):,} and {len(other_keys):,} samples), so their scores cannot be paired. "
            "Remove --require, or run one sweep for each."
        )


def build_score_paths(
    experiment: Experiment, seeds: list[int], directory: Path, init_directory: Path | None
) -> dict[int, Path]:
    """Return, by seed, the file in the sweep's `directory` for the scores of the experiment's held-out fold.

    Its name has the hash of the fit's settings and inputs, so a changed fit is never reused.
    """
    key = _hash_experiment(experiment, init_directory)
    return {seed: directory / FITS_DIRECTORY / f"{key}-{seed}.npy" for seed in seeds}


def write_held_out_scores(
    experiment: Experiment, score_paths: dict[int, Path], init_directory: Path | None, setting_name: str
) -> None:
    """Fit each seed whose file in `score_paths` is missing, and write its scores as samples × outputs."""
    for seed, path in score_paths.items():
        checkpoint_directory = path.with_suffix("") / "checkpoints"
        # Identical settings have the same files, and two workers may fit them at once.
        with hold_lock(path.with_suffix(".lock")), wrap_setting_errors(setting_name):
            if path.is_file():
                print_message(f"Seed {seed} has already finished.")
            else:
                device_context = DeviceContext.for_model(experiment.spec)
                model = fit_model(experiment.replace_seed(seed), device_context, checkpoint_directory, init_directory)
                with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                    np.save(file, model.scores[experiment.splits == "test"])
            shutil.rmtree(checkpoint_directory.parent, ignore_errors=True)


@contextmanager
def wrap_setting_errors(setting_name: str) -> Iterator[None]:
    """Add `setting_name` to the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"The setting '{setting_name}' failed. {error}") from error


def _hash_experiment(experiment: Experiment, init_directory: Path | None) -> str:
    spec, samples = experiment.spec, experiment.inputs.samples
    keys = {key for key, part in PART_BY_SETTING.items() if part != "device"} - {"seed", "seeds", "folds"}
    is_pretrained = any(fitted.pretrained_concepts for fitted in spec.modalities)
    return hash_values(
        version("vitimm-core"),
        spec.config.get_settings(keys),
        [(fitted.fingerprint, samples.get_hashes(fitted.name)) for fitted in spec.modalities],
        experiment.inputs.cohort.get_sample_keys().to_dict("list"),
        [experiment.splits.tolist(), experiment.targets.tolist(), experiment.patient_groups.tolist()],
        samples.get_facts(),
        is_pretrained and hash_pretrained_weights(experiment.selection.labelled.config),
        init_directory and read_json(init_directory / RUN_MANIFEST_FILE),
    )
