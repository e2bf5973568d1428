"""Choosing a modality's `Backbone`."""

from vitimm_core.config.vision import CHART_ENCODERS
from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.models.common.backbone import Backbone
from vitimm_core.models.common.plugin_backbone import PluginBackbone
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.timm_models import TimmBackbone
from vitimm_core.models.common.transformers_models import TransformersBackbone


def create_backbone(modality: FittedModality, spec: ModelSpec, load_pretrained: bool, drop_path: float = 0) -> Backbone:
    """Without `load_pretrained`, nothing is downloaded, because the caller will load a run's weights."""
    config = modality.vision_config
    assert config
    pretrained, architecture = load_pretrained and config.pretrained, spec.architectures.get(config.encoder)
    if modality.has_encoder_hook:
        return PluginBackbone(modality, spec.encoder_plugins[modality.name], pretrained)
    if config.encoder in CHART_ENCODERS:
        raise UserError(
            f"The encoder '{config.encoder}' reads charts, and the modality '{modality.name}' renders none. "
            f"Set {modality.name}.encoder to a timm model or a transformers model."
        )
    if isinstance(architecture, dict) and "architecture" not in architecture:
        return TransformersBackbone(modality, architecture, pretrained, drop_path)
    return TimmBackbone(modality, spec.architectures, pretrained, drop_path)
