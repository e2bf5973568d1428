"""The panel transformer's input besides pixels: age, sex and the cut-off's hour, on scales that no data set changes."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from vitimm_core.modalities.facts import CUTOFF_FACT
from vitimm_core.models.common.spec import ModelSpec

SEX_CODES = {"female": -1.0, "male": 1.0}
_AGE_MEAN, _AGE_STD = 63.0, 17.0
_HOUR_KNOTS = (0, 3, 6, 12, 24, 36, 48, 60, 72, 120, 336)
CONTEXT_FEATURE_COUNT = 3 + len(_HOUR_KNOTS) - 1


def encode_context(values: Tensor) -> Tensor:
    """Return samples × `CONTEXT_FEATURE_COUNT`.

    The columns of `values` are the age in years, 1 if that is known, the code of the sex or 0, and the cut-off's hour.
    """
    age, has_age, sex, hours = values.unbind(1)
    hour_ramps = [((hours - start) / (stop - start)).clamp(0, 1) for start, stop in pairwise(_HOUR_KNOTS)]
    return torch.stack([((age - _AGE_MEAN) / _AGE_STD).clamp(-3, 3) * has_age, has_age - 1, sex / 2, *hour_ramps], 1)


class PatientContext(nn.Module):
    """Computes `encode_context` from a run's encoded facts, so that an exported model needs no other input."""

    weight: Tensor
    bias: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        encoder, schemas = spec.fact_encoder, spec.input_schema.facts
        weight, bias = torch.zeros(encoder.feature_count, 4), torch.tensor([0, 0, 0, spec.config.data.hours])
        # An age from events has no schema. One that has a schema without the concept is not in years.
        age_names = [name for name in encoder.numbers if (schemas[name].concept if name in schemas else name) == "age"]
        for index, (name, (mean, std)) in enumerate(encoder.numbers.items()):
            if name == CUTOFF_FACT:
                weight[2 * index, 3], bias[3] = std, mean
            elif name in age_names[:1] and spec.config.model.direct_facts:
                weight[2 * index, 0], bias[0], weight[2 * index + 1, 1] = std, mean, 1
        for index, (name, level) in enumerate(encoder.levels, 2 * len(encoder.numbers)):
            if name == "sex" and spec.config.model.direct_facts:
                weight[index, 2] = SEX_CODES.get(level, 0)
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, facts: Tensor) -> Tensor:
        with torch.autocast(facts.device.type, enabled=False):
            return encode_context(
                facts @ self.weight + self.bias if len(self.weight) else self.bias.expand(facts.shape[0], 4)
            )
