"""Idle OpenMP threads sleep, so that another busy program does not slow training disproportionately."""

import os
import subprocess
import sys

import pytest

# A worker that spins between two operations makes no voluntary context switch.
COUNT_WORKER_SLEEPS = """
import resource, time, torch
from vitimm_core.config.train import TrainConfig
from vitimm_core.models.common.device_context import DeviceContext

DeviceContext.for_training(TrainConfig.from_settings(device="cpu"))
values, initial_count = torch.ones(2**17), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(200):
    values.add_(1)
    end_time = time.perf_counter() + 3e-4
    while time.perf_counter() < end_time:
        pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - initial_count)
"""


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs GNU OpenMP and two cores")
@pytest.mark.parametrize("first_import", ["vitimm_core", "torch"])
def test_workers_sleep_between_operations_whichever_is_imported_first(first_import):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", f"import {first_import}\n{COUNT_WORKER_SLEEPS}"]
    assert int(subprocess.check_output(command, env=environment)) >= 50
