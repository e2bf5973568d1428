"""Why a chart does not start from pretrained weights. Weights that the user has named must not go unused."""

from collections.abc import Sequence

from vitimm_core.config.overrides import format_setting_value
from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import VisionConfig
from vitimm_core.errors import UserError, format_names
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.initial_scales import find_conflicting_settings, list_new_charts
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.pretraining_manifest import PretrainingManifest
from vitimm_core.models.registry import get_model_definition
from vitimm_core.rendering.series_matching import get_transfer_key
from vitimm_core.storage.pretraining import find_pretraining_directory


def check_named_weights_suit_settings(config: TrainConfig, modalities: Sequence[Modality]) -> None:
    """Raise `UserError` if `config` names a pretraining directory and rules it out. This needs no data."""
    if not config.model.has_own_pretraining or not (manifest := _load_manifest(config)):
        return
    if not get_model_definition(config.model.name).renders_charts:
        raise _make_error(config, [f"--model {config.model.name} has no chart encoder. Remove that flag."])
    causes = [
        _describe_conflicts(item.name, item.get_vision_config("chart", config), config, manifest)
        for item in modalities
        if "render" in item.hooks
    ]
    if causes and all(causes):
        raise _make_error(config, causes)


def check_named_weights_are_used(
    config: TrainConfig, fitted_modalities: Sequence[FittedModality], init_modalities: Sequence[FittedModality]
) -> None:
    """Raise `UserError` if `config` names a pretraining directory, and no panel of any modality starts from it."""
    is_used = any(item.pretrained_concepts for item in list_new_charts(fitted_modalities, init_modalities))
    if config.model.has_own_pretraining and not is_used and (manifest := _load_manifest(config)):
        causes = [_describe_cause(item, config, manifest, init_modalities) for item in fitted_modalities]
        raise _make_error(config, causes)


def list_unused_weights_messages(
    config: TrainConfig, fitted_modalities: Sequence[FittedModality], init_modalities: Sequence[FittedModality]
) -> list[str]:
    """Return a line for each chart whose variables the weights have, if a setting but `pretrained` rules them out."""
    charts = [
        item
        for item in fitted_modalities
        if item.vision_config and item.vision_config.pretrained and not item.pretrained_concepts
        if item.layout and not (item.has_encoder_hook or _continues_init_run(item, init_modalities))
    ]
    if not (charts and get_model_definition(config.model.name).renders_charts and (manifest := _load_manifest(config))):
        return []
    keys, messages = set(map(get_transfer_key, manifest.layout.series)), []
    for item in charts:
        assert item.layout and item.vision_config
        if item.name == manifest.modality or not keys.isdisjoint(map(get_transfer_key, item.layout.series)):
            causes = [_describe_conflicts(item.name, item.vision_config, config, manifest)]
            if not config.data.use_concepts:
                causes.append("They match variables by concept, and use_concepts is false.")
            if cause := " ".join(filter(None, causes)):
                messages.append(
                    f"The pretrained chart weights are not used for {item.name}, which starts from random ones. {cause}"
                )
    return messages


def _load_manifest(config: TrainConfig) -> PretrainingManifest | None:
    directory = find_pretraining_directory(config)
    return PretrainingManifest.load(directory) if directory else None


def _make_error(config: TrainConfig, causes: list[str]) -> UserError:
    return UserError(
        f"No chart can start from the weights in {config.model.pretraining}. {' '.join(causes)} "
        "Correct that or, to train without them, remove --init (the setting pretraining)."
    )


def _continues_init_run(fitted: FittedModality, init_modalities: Sequence[FittedModality]) -> bool:
    encoders = {item.name: item.vision_config.encoder for item in init_modalities if item.vision_config}
    return fitted.vision_config is not None and encoders.get(fitted.name) == fitted.vision_config.encoder


def _describe_conflicts(
    name: str, vision_config: VisionConfig, config: TrainConfig, manifest: PretrainingManifest
) -> str:
    """Return a sentence on the settings of the modality `name` that the weights do not have, or ""."""
    if not (expected_values := find_conflicting_settings(name, vision_config, config, manifest)):
        return ""
    actual, expected = (
        ", ".join(f"{key}={format_setting_value(values[key])}" for key in expected_values)
        for values in (dict(vision_config), expected_values)
    )
    return f"{name} has {actual}, and the weights need {expected}."


def _describe_cause(
    fitted: FittedModality,
    config: TrainConfig,
    manifest: PretrainingManifest,
    init_modalities: Sequence[FittedModality],
) -> str:
    name = fitted.name
    if not (fitted.layout and fitted.vision_config):
        return f"{name} renders no chart."
    if fitted.has_encoder_hook or _continues_init_run(fitted, init_modalities):
        return f"{name} takes its encoder from {'its plugin' if fitted.has_encoder_hook else 'the --init run'}."
    if fitted.is_list:
        return f"{name} renders a list of charts."
    advice = "Map its variables with --concept NAME=CONCEPT." if config.data.use_concepts else "Set use_concepts=true."
    return _describe_conflicts(name, fitted.vision_config, config, manifest) or (
        f"{name} has no panel of one series with the concept or name, and the unit, of a pretrained variable "
        f"({format_names([series.concept or series.name for series in manifest.layout.series])}). {advice}"
    )
