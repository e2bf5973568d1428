"""MeTra (Khader et al. 2023): `--model metra`."""

from vitimm_core.models.registry import HourlyModelDefinition


class MeTraDefinition(HourlyModelDefinition):
    description = "MeTra, a transformer over hourly values and image patches"
    estimator_name = f"{__name__}.estimator:MeTraEstimator"


DEFINITION = MeTraDefinition()
