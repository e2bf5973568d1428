"""Preventing idle OpenMP threads from spinning.

By default they spin for milliseconds at each barrier. When another program holds a core, they spend their time
slices waiting for a thread that is not running, and training becomes tens of times slower. Importing
`vitimm_core` sets `OMP_WAIT_POLICY=PASSIVE`, but the runtime reads that only when it is loaded.
"""

import os
import threading
from functools import cache

import torch

import vitimm_core

_PARALLEL_ELEMENT_COUNT = 2**20  # enough for PyTorch to use its whole thread pool


@cache
def limit_openmp_spinning() -> None:
    """Where PyTorch was imported before `vitimm_core`, make GNU OpenMP spin only briefly.

    It does so while it manages more threads than there are CPUs, so this leaves some idle thread pools.
    """
    worker_count = torch.get_num_threads() - 1
    if not vitimm_core._OPENMP_POLICY_IS_LATE or not worker_count:
        return
    pool_count = (os.cpu_count() or 1) // worker_count
    barrier = threading.Barrier(pool_count + 1)

    def hold_thread_pool() -> None:
        torch.ones(_PARALLEL_ELEMENT_COUNT)
        barrier.wait()
        threading.Event().wait()

    for _ in range(pool_count):
        threading.Thread(target=hold_thread_pool, daemon=True).start()
    barrier.wait()
