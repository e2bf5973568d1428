"""The frozen encoders of a table's images. Only a model that has images or text imports this module, and torch."""

import torch
from torch import nn

from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.models.common.backbone import make_image_key
from vitimm_core.models.common.backbone_factory import create_backbone
from vitimm_core.models.common.frozen_images import FrozenImageEncoder
from vitimm_core.models.common.spec import ModelSpec


class TableImageEncoders(nn.Module):
    def __init__(self, modalities: list[FittedModality], spec: ModelSpec, load_pretrained: bool) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that encoders without pretrained weights ignore the run's seed
            backbones = [create_backbone(modality, spec, load_pretrained) for modality in modalities]
        pairs = list(zip(modalities, backbones, strict=True))
        self.encoders = nn.ModuleDict({make_image_key(modality.name): backbone for modality, backbone in pairs})
        self.frozen_encoders = {modality.name: FrozenImageEncoder(modality, backbone) for modality, backbone in pairs}
