"""`vitimm pretrain`"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitimm_core.api.arguments import CommandArguments, DataArgument, StrPath
from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import VisionConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import list_notices
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.stay_hashes import write_stay_hashes
from vitimm_core.errors import UserError
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.pretraining_manifest import ARCHITECTURE_SETTINGS, PretrainingManifest
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.pretraining.corpus import Corpus, CorpusPart
from vitimm_core.pretraining.fitting import count_steps, drop_unlearnable_outcomes, fit_pretraining_network
from vitimm_core.sources.preparation import open_data
from vitimm_core.storage.files import hash_bytes, hash_values
from vitimm_core.storage.pretraining import (
    find_pretraining_directory,
    hash_pretrained_weights,
    is_pretraining_directory,
)
from vitimm_core.storage.schemas.run import RUN_FORMAT, StoredResumeState
from vitimm_core.tasks.label_columns import resolve_label_columns
from vitimm_core.training.run_directory import (
    check_output_directory,
    flatten_resume_settings,
    open_run_directory,
    remove_checkpoints,
)

_DEFAULT_SETTINGS = {"hours": 1, "every": 1, "batch_size": 64, "teacher": 0.7, "average": 0.05}
_DEFAULT_EPOCH_COUNT = 40
_CONTINUED_LEARNING_RATE = 5e-4
_DEFAULT_SPLITS = "default"


def pretrain(
    data: DataArgument | Sequence[DataArgument] = None,
    *,
    out: StrPath,
    splits: StrPath | Sequence[StrPath] = (),
    resume: bool = False,
    init: StrPath | None = None,
    **flags: Any,
) -> Path:
    """Pretrain the chart encoder on the training stays of `data`, write it to the directory `out`, and return that.

    `data` is one data set or a list, and `splits` has a FILE:COLUMN or "default" for each. It continues from the
    pretraining directory `init`, or from the shipped weights unless `set={"chart.pretrained": False}`. The other
    keywords are the flags of `vitimm pretrain`. Pass the result to `train` as `init`.
    """
    data_list: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    splits_list: list[Any] = list(splits) if isinstance(splits, list | tuple) else [splits]
    if splits_list and len(splits_list) != len(data_list):
        raise UserError(
            f"There are {len(data_list)} values of --data and {len(splits_list)} of --splits. "
            f"Give --splits once for each, with '{_DEFAULT_SPLITS}' for a data set's usual splits."
        )
    arguments = CommandArguments.parse(pretraining=init and str(init), **flags)
    config, modality, vision_config, init_directory = _resolve_settings(arguments)
    check_output_directory(Path(out), resume)
    parts = [
        _load_part(arguments, config, modality, part_data, part_splits)
        for part_data, part_splits in zip(data_list, splits_list or [_DEFAULT_SPLITS] * len(data_list), strict=True)
    ]
    previous = PretrainingManifest.load(init_directory) if init_directory else None
    corpus = Corpus.from_parts(parts, previous.layout if previous else None, previous.outcomes if previous else [])
    learnable_indices = drop_unlearnable_outcomes(corpus, len(previous.outcomes) if previous else 0)
    notices = [notice for part in parts for notice in list_notices(config, part.cohort.dataset)]
    datasets = [{"source": part.cohort.dataset.manifest.source, "stay_count": len(part.train_rows)} for part in parts]
    manifest = PretrainingManifest(
        modality=modality.name,
        architecture=vision_config.model_dump(include=ARCHITECTURE_SETTINGS),
        layout=corpus.layout,
        outcomes=corpus.outcomes,
        datasets=(previous.datasets if previous else []) + datasets,
        step_count=count_steps(corpus, config),
        notices=list(dict.fromkeys((previous.notices if previous else []) + notices)),
        validation={},
    )
    print_message(
        f"{len(corpus.layout.series)} variables; outcomes: {', '.join(corpus.outcomes) or 'none'}. "
        f"Starting from {init or ('the shipped weights' if init_directory else 'random weights')}"
        + (f", which already predict {', '.join(previous.outcomes)}." if previous and previous.outcomes else ".")
    )

    device_context, state = DeviceContext.for_training(config), _build_resume_state(config, corpus, bool(previous))
    with (
        device_context.exit_promptly_on_error(),
        open_run_directory(Path(out), device_context, state, config, resume) as directory,
    ):
        device_context.barrier()
        if is_pretraining_directory(directory):
            print_message(f"{directory} has already finished.")
            return directory
        manifest.validation = fit_pretraining_network(
            corpus, learnable_indices, config, vision_config, device_context, directory, init_directory
        )
        if device_context.is_main_process:
            write_stay_hashes(directory, [(part.cohort.dataset, part.train_rows) for part in parts], init_directory)
            manifest.save(directory)
        device_context.barrier()
        remove_checkpoints(directory)
    validation_count = (~corpus.stays["is_train"]).sum()
    lines = [
        f"On the {validation_count:,} validation stays, {name}: {value:.3f}"
        for name, value in manifest.validation.items()
    ]
    print_message("\n".join([*lines, *manifest.notices, f"Pretrained: {directory}. Pass it to vitimm train --init."]))
    return directory


def _resolve_settings(arguments: CommandArguments) -> tuple[TrainConfig, Modality, VisionConfig, Path | None]:
    """Return also the directory of the initial weights, if there are any."""
    defaults: dict[str, Any] = dict(_DEFAULT_SETTINGS)
    if "epochs" not in arguments.setting_values:
        defaults |= {"epochs": _DEFAULT_EPOCH_COUNT, "min_steps": 300}
    if directory := find_pretraining_directory(arguments.build_config(defaults)):
        defaults["modality"] = PretrainingManifest.load(directory).modality
    config = arguments.build_config(defaults)
    if len(modalities := Modality.list_from_config(config)) != 1:
        raise UserError(f"Pretraining takes one --modality, but has {len(modalities)}.")
    vision_config = modalities[0].get_vision_config("chart", config)
    if not (directory and vision_config.pretrained):
        return config, modalities[0], vision_config, None
    architecture = PretrainingManifest.load(directory).architecture
    if changed := [
        key
        for key in vision_config.model_fields_set & ARCHITECTURE_SETTINGS
        if getattr(vision_config, key) != architecture[key]
    ]:
        raise UserError(
            f"The initial weights have chart.{changed[0]}={architecture[changed[0]]}. "
            "Remove that setting, or add --set chart.pretrained=false."
        )
    config = arguments.build_config(defaults | {"learning_rate": _CONTINUED_LEARNING_RATE})
    return config, modalities[0], vision_config.model_copy(update=architecture), directory


def _load_part(
    arguments: CommandArguments, config: TrainConfig, modality: Modality, data: DataArgument, splits: StrPath
) -> CorpusPart:
    options = arguments.data_options | ({} if data is None else {"data": data})
    arguments = replace(arguments, data_options=options | ({} if splits == _DEFAULT_SPLITS else {"splits": splits}))
    dataset = open_data(arguments.build_training_data_spec(config, "pretrain"))
    part = CorpusPart.load(dataset, config, modality, arguments.load_splits(dataset), _list_outcomes(dataset, config))
    print_message(part.cohort.format_flow())
    print_message(f"{len(part.train_rows):,} of these stays are pretrained on. The others are for validation.")
    return part


def _list_outcomes(dataset: PreparedDataset, config: TrainConfig) -> list[str]:
    """Return the columns of `--label`, of `--task` or of the data's default task, if there is any."""
    has_task = config.task.labels or config.task.name or config.task.outcome or dataset.manifest.default_task
    return resolve_label_columns(dataset, config) if has_task else []


def _build_resume_state(config: TrainConfig, corpus: Corpus, is_continued: bool) -> StoredResumeState:
    arrays = {"measurements": corpus.points.y, "labels": corpus.labels, "splits": corpus.is_train_sample}
    data_hashes = {name: hash_values(hash_bytes(array.tobytes())) for name, array in arrays.items()}
    settings = flatten_resume_settings(config.remove_local_paths())
    settings["pretrained_weights"] = hash_pretrained_weights(config) if is_continued else None
    return StoredResumeState.from_runtime({"format": RUN_FORMAT, "settings": settings, "data_hashes": data_hashes})
