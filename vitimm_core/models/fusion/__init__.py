"""The vision-and-text model, which is the default: `--model vitimm`."""

from vitimm_core.config.train import TrainConfig
from vitimm_core.models.registry import TRAINING_LOOP_SETTINGS, ModelDefinition


class FusionDefinition(ModelDefinition):
    description = "A vision-and-text model"
    estimator_name = f"{__name__}.estimator:FusionEstimator"
    settings = TRAINING_LOOP_SETTINGS | {"members", "hidden", "direct_facts", "dropout", "reading_weight", "teacher"}
    renders_charts = True
    has_attention = True

    def describe_variant(self, config: TrainConfig) -> str:
        is_distilled = config.training.distillation_weight > 0
        return "It was distilled from trees and a ridge model, and predicts without them." if is_distilled else ""


DEFINITION = FusionDefinition()
