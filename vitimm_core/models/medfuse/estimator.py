"""MedFuse, as an `Estimator`."""

from vitimm_core.models.common.network_estimator import NetworkEstimator
from vitimm_core.models.medfuse.network import MedFuse


class MedFuseEstimator(NetworkEstimator):
    train_function_name = "vitimm_core.models.medfuse.training:train_network"
    build_network = MedFuse.build
