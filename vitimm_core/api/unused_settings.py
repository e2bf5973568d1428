"""Finding the user's settings that have no effect with the selected model and modalities."""

from collections.abc import Mapping
from typing import Any

from vitimm_core.config.presets import read_model_presets
from vitimm_core.config.vision import VisionConfig
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.pretraining_manifest import ARCHITECTURE_SETTINGS
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.registry import get_model_definition


def find_unused_settings(user_values: Mapping[str, Any], spec: ModelSpec) -> list[str]:
    """Return the dotted keys of those `user_values` (`CommandArguments.setting_values`) that `spec` does not use."""
    names = [name for name in user_values if name in _find_unused_top_level_keys(spec)]
    names += [
        f"text.{key}" for key, value in user_values.get("text", {}).items() if not _uses_text_key(spec, key, value)
    ]
    for kind in ("chart", "image"):
        modalities = [modality for modality in spec.visual_modalities if bool(modality.layout) == (kind == "chart")]
        used_keys = {key for modality in modalities for key in _find_used_vision_keys(modality, spec)}
        names += [f"{kind}.{key}" for key in user_values.get(kind, {}) if key not in used_keys]
    for modality in spec.modalities:
        keys = [*user_values.get("options", {}).get(modality.name, {}), *user_values.get(modality.name, {})]
        unused_keys = VisionConfig.model_fields.keys() - _find_used_vision_keys(modality, spec) - set(modality.options)
        names += [f"{modality.name}.{key}" for key in keys if key in unused_keys]
    return names


def _uses_text_key(spec: ModelSpec, key: str, value: Any) -> bool:
    if key == "facts":
        return bool(value) == spec.has_fact_sentence
    return bool(spec.text_modalities) and (key != "frozen" or spec.definition.is_network)


def _find_unused_top_level_keys(spec: ModelSpec) -> set[str]:
    model_specific_keys = {key for name in read_model_presets() for key in get_model_definition(name).settings}
    trained = [modality for modality in spec.pixel_modalities if modality.has_backbone and not modality.is_frozen]
    has_fine_tuned_encoder = any(
        not modality.has_encoder_hook or spec.encoder_plugins[modality.name].has_pretrained_encoder
        for modality in trained
    )
    is_unused = {
        "fact": not spec.definition.reads_facts,
        "drop_path": all(modality.has_encoder_hook for modality in trained),
        "fine_tune": not (has_fine_tuned_encoder or any(modality.pretrained_concepts for modality in spec.modalities))
        and (spec.text_is_frozen or not spec.text_modalities),
        "reading_weight": not any(modality.layout and not modality.pretrained_concepts for modality in spec.modalities),
        "direct_facts": not spec.fact_encoder.feature_count,
    }
    unused_by_inputs = {key for key in is_unused if is_unused[key]}
    return unused_by_inputs | spec.task.unused_settings | (model_specific_keys - spec.definition.settings)


def _find_used_vision_keys(modality: FittedModality, spec: ModelSpec) -> set[str]:
    if not modality.vision_config:
        return set()
    if not modality.layout:
        return {"size"} | _find_used_encoder_keys(modality, spec)
    if not spec.definition.renders_charts:
        return set(spec.definition.chart_settings)
    keys = {"style", "scale", "size", "waveform_panels"} | (set() if modality.vision_config.size else {"panel"})
    if modality.uses_panel_transformer:
        keys |= {"pretrained", *ARCHITECTURE_SETTINGS}
    return keys | _find_used_encoder_keys(modality, spec)


def _find_used_encoder_keys(modality: FittedModality, spec: ModelSpec) -> set[str]:
    if modality.has_encoder_hook:
        return {"frozen", "pretrained"} if spec.encoder_plugins[modality.name].has_pretrained_encoder else {"frozen"}
    if not modality.has_backbone:
        return {"encoder"}
    return {"encoder", "pretrained", "frozen", "blocks"} | ({"pooling"} if modality.layout else set())
