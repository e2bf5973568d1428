"""`TrainConfig`, and the precedence of settings: defaults, then the preset, the TOML file and flags."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, model_serializer, model_validator

from vitimm_core.config.overrides import merge_settings
from vitimm_core.config.parts import (
    DataConfig,
    DeviceConfig,
    FrozenConfig,
    ModelConfig,
    TaskConfig,
    TrainingConfig,
    split_outcome_file,
)
from vitimm_core.config.presets import get_preset_settings, get_vision_preset
from vitimm_core.config.vision import CHART_ENCODERS, PANEL_MLP, PANEL_VIT, VisionConfig
from vitimm_core.errors import UserError, make_unknown_name_error


class NoOptions(BaseModel):
    """The options of a modality or a source that declares none."""


class TrainConfig(FrozenConfig):
    """Validated from, and dumped to, one flat mapping of the user-facing setting keys."""

    data: DataConfig
    task: TaskConfig
    model: ModelConfig
    training: TrainingConfig
    device: DeviceConfig

    @classmethod
    def from_settings(cls, **settings: Any) -> TrainConfig:
        """Return the defaults, overridden by `settings`. No preset is applied; `resolve_config` does that."""
        return validate_settings(cls, settings)

    def get_settings(self, keys: Collection[str]) -> dict[str, Any]:
        """Return the values of the user-facing setting `keys`."""
        return {key: value for key, value in self.model_dump().items() if key in keys}

    def replace_settings(self, **settings: Any) -> TrainConfig:
        """Return a validated copy with `settings`, given by their user-facing keys."""
        return self.from_settings(**self.model_dump() | settings)

    def remove_local_paths(self) -> TrainConfig:
        """Return the config to store, in which an outcome's file is `FILE.py` and a pretraining directory `DIR`."""
        settings = {"pretraining": "DIR"} if self.model.has_own_pretraining else {}
        if name_and_path := split_outcome_file(self.task.outcome or ""):
            settings["outcome"] = f"{name_and_path[0]}=FILE.py"
        return self.replace_settings(**settings) if settings else self

    @model_validator(mode="before")
    @classmethod
    def _group_by_part(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        parts: dict[str, Any] = {part_name: {} for part_name in cls.model_fields}
        for key, value in settings.items():
            parts[PART_BY_SETTING.get(key, "data")][key] = value  # any part rejects an unknown key
        return parts

    @model_serializer
    def _flatten_parts(self) -> dict[str, Any]:
        return {key: value for _, part in self for key, value in part.model_dump().items()}

    def resolve_vision_config(
        self,
        kind: Literal["chart", "image"],
        modality_name: str,
        plugin_values: Mapping[str, Any],
        user_values: Mapping[str, Any],
        prefers_frozen: bool = False,
    ) -> VisionConfig:
        """Apply, in order: the preset, the plugin's preset, the user's values for `kind`, and for the modality.

        If the preset has a frozen encoder, `frozen` selects it. That defaults to `prefers_frozen`. A choice of encoder
        overrides that default, and a plugin's `frozen` that comes with no encoder of its own.
        """
        user_overrides = {**getattr(self.model, kind), **user_values}
        if _chooses_encoder(user_overrides) and not _chooses_encoder(plugin_values):
            plugin_values = {key: value for key, value in plugin_values.items() if key != "frozen"}
        overrides = {**plugin_values, **user_overrides}
        is_frozen = overrides.get("frozen", prefers_frozen and not _chooses_encoder(overrides))
        values: dict[str, Any] = {}
        preset_values = get_vision_preset(self.model.preset, self.model.name, kind, is_frozen)
        if self.data.legacy_plugins and preset_values.get("encoder") == PANEL_VIT:
            preset_values = preset_values | {"encoder": PANEL_MLP}
        for layer in (preset_values, plugin_values, getattr(self.model, kind), user_values):
            if "encoder" in layer:
                values.pop("blocks", None)  # a block count applies to one encoder only
            elif layer.get("blocks") and values.get("encoder") in CHART_ENCODERS:
                del values["encoder"]
            values |= layer
        return validate_settings(VisionConfig, values, f"{modality_name}.")


def _chooses_encoder(vision_values: Mapping[str, Any]) -> bool:
    return "encoder" in vision_values or bool(vision_values.get("blocks")) or not vision_values.get("pretrained", True)


PART_BY_SETTING: dict[str, str] = {
    field.alias or name: part_name
    for part_name, part in TrainConfig.__pydantic_fields__.items()
    for name, field in part.annotation.model_fields.items()  # type: ignore[union-attr]
}
"""For each user-facing setting key, the field of `TrainConfig` that holds it."""


def resolve_config(user_values: Mapping[str, Any]) -> TrainConfig:
    """Apply `user_values` over their preset. A table named after a modality holds that modality's values."""
    settings = {key: value for key, value in user_values.items() if key in PART_BY_SETTING}
    requested = validate_settings(TrainConfig, settings)
    modality_names = requested.data.modality_names
    for name in modality_names:
        if modality_names.count(name) > 1 or name in PART_BY_SETTING or name == "facts":
            raise UserError(f"The modality name '{name}' is duplicated or reserved. List it once, or rename it.")
    for key in user_values.keys() - settings.keys():
        if key not in modality_names or not isinstance(user_values[key], Mapping):
            advice = "A modality's settings need that modality to be selected."
            raise make_unknown_name_error("setting", key, [*PART_BY_SETTING, *modality_names], advice)
        settings = merge_settings(settings, {"options": {key: user_values[key]}})
    preset_values = get_preset_settings(requested.model.preset, requested.model.name, len(modality_names))
    if "epochs" in settings:
        preset_values["min_steps"] = 0  # so that training does not exceed an explicit `epochs`
    config = validate_settings(TrainConfig, merge_settings(preset_values, settings))
    validate_settings(VisionConfig, config.model.chart, "chart.")
    validate_settings(VisionConfig, config.model.image, "image.")
    return config


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    """Return `values` as `model`, or raise a `UserError` that names the setting as `prefix` + its key."""
    is_flattened = model is TrainConfig
    keys = PART_BY_SETTING.keys() if is_flattened else model.model_fields.keys()
    for key in values.keys() - keys:
        raise make_unknown_name_error("setting", prefix + key, [prefix + name for name in keys])
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        name = prefix + ".".join(map(str, details["loc"][is_flattened:]))
        raise UserError(f"The setting {name} cannot be {details['input']!r}: {details['msg']}.") from error
