"""MedFuse (Hayat et al. 2022): `--model medfuse`."""

from vitimm_core.models.registry import HourlyModelDefinition


class MedFuseDefinition(HourlyModelDefinition):
    description = "MedFuse, an LSTM over hourly values and an image's features"
    estimator_name = f"{__name__}.estimator:MedFuseEstimator"
    settings = HourlyModelDefinition.settings | {"dropout"}


DEFINITION = MedFuseDefinition()
