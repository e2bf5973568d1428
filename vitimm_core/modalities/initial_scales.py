"""Giving a chart the scales and the panel size that its initial weights were trained with."""

from collections.abc import Iterable
from pathlib import Path

from vitimm_core.config.train import TrainConfig
from vitimm_core.config.vision import PANEL_VIT, PRETRAINED_PANEL_SIZE, VisionConfig
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.pretraining_manifest import ARCHITECTURE_SETTINGS, PretrainingManifest
from vitimm_core.models.registry import get_model_definition
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.series_matching import (
    adopt_scales,
    get_transfer_key,
    list_pretrainable_series,
    match_panels,
)
from vitimm_core.storage.pretraining import find_pretraining_directory

_PRETRAINED_SETTINGS: dict[str, object] = {
    "pretrained": True,
    "encoder": PANEL_VIT,
    "style": "filled",
    "scale": "rank",
    "size": None,
}


def adopt_initial_scales(fitted: FittedModality, config: TrainConfig, init: FittedModality | None) -> FittedModality:
    """Return `fitted` with the scales of `init`, which is from the `--init` run, or else of the pretrained weights.

    It is unchanged unless the panel transformer reads it.
    """
    if not (fitted.uses_panel_transformer and get_model_definition(config.model.name).renders_charts):
        return fitted
    layout, vision_config = fitted.layout, fitted.vision_config
    assert layout and vision_config
    if init and init.layout and init.vision_config and init.uses_panel_transformer:
        if vision_config.scale != init.vision_config.scale:
            return fitted
        matches = match_panels(layout, init.layout)
        pretrained_panels = {
            item.panel for item in init.layout.series if get_transfer_key(item) in init.pretrained_concepts
        }
        settings = init.vision_config.model_dump(include=ARCHITECTURE_SETTINGS - vision_config.model_fields_set)
        settings["panel"] = vision_config.panel or init.renderer.panel_size
        return _replace_scales(fitted, init.layout, matches, pretrained_panels, settings)

    if fitted.is_list or not (directory := find_initial_weights(fitted.name, vision_config, config)):
        return fitted
    manifest = PretrainingManifest.load(directory)
    if not (matches := match_pretrained_panels(layout, manifest.layout)):
        return fitted
    settings = manifest.architecture | {"panel": PRETRAINED_PANEL_SIZE}
    return _replace_scales(fitted, manifest.layout, matches, set(matches.values()), settings)


def list_new_charts(
    fitted_modalities: Iterable[FittedModality], init_modalities: Iterable[FittedModality] = ()
) -> list[FittedModality]:
    """Return the modalities whose panel transformer does not come from the `--init` run, so may be pretrained."""
    init_names = {item.name for item in init_modalities if item.uses_panel_transformer}
    return [item for item in fitted_modalities if item.uses_panel_transformer and item.name not in init_names]


def find_initial_weights(modality_name: str, vision_config: VisionConfig, config: TrainConfig) -> Path | None:
    """Return the pretraining directory for a modality's charts, or None if there is none that suits the settings."""
    if not (vision_config.pretrained and (directory := find_pretraining_directory(config))):
        return None
    manifest = PretrainingManifest.load(directory)
    return None if find_conflicting_settings(modality_name, vision_config, config, manifest) else directory


def find_conflicting_settings(
    modality_name: str, vision_config: VisionConfig, config: TrainConfig, manifest: PretrainingManifest
) -> dict[str, object]:
    """Return the value that the weights of `manifest` need, for each key of `vision_config` that has another."""
    user_values = config.model.chart | config.data.modality_options.get(modality_name, {})
    expected = _PRETRAINED_SETTINGS | {key: value for key, value in manifest.architecture.items() if key in user_values}
    expected |= {"panel": PRETRAINED_PANEL_SIZE} if vision_config.panel else {}
    return {key: value for key, value in expected.items() if getattr(vision_config, key) != value}


def match_pretrained_panels(layout: Layout, pretrained_layout: Layout) -> dict[int, int]:
    """Like `match_panels`, for the panels that are drawn as in pretraining and have the same `get_transfer_key`."""
    matches = match_panels(layout, pretrained_layout, by_key_only=True)
    return {
        series.panel: matches[series.panel] for series in list_pretrainable_series(layout) if series.panel in matches
    }


def _replace_scales(
    fitted: FittedModality,
    reference: Layout,
    matches: dict[int, int],
    pretrained_panels: set[int],
    settings: dict[str, object],
) -> FittedModality:
    """`pretrained_panels` are indices into `reference.panels`, and `settings` are `VisionConfig` values."""
    assert fitted.layout and fitted.vision_config
    keys = [get_transfer_key(item) for item in fitted.layout.series if matches.get(item.panel) in pretrained_panels]
    update = {
        "layout": adopt_scales(fitted.layout, reference, matches),
        "vision_config": fitted.vision_config.model_copy(update=settings),
        "pretrained_concepts": keys,
    }
    return FittedModality.model_validate(dict(fitted) | update)
