"""MeTra, as an `Estimator`."""

from vitimm_core.models.common.network_estimator import NetworkEstimator
from vitimm_core.models.metra.network import MeTra


class MeTraEstimator(NetworkEstimator):
    train_function_name = "vitimm_core.models.metra.training:train_network"
    build_network = MeTra
