"""Runs a sweep's fits in worker processes. A small network gains little from a second thread, so each gets a core."""

import io
import math
import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import redirect_stdout
from pickle import PicklingError
from typing import Any, Self

from vitimm_core.console import print_message
from vitimm_core.errors import summarize_error
from vitimm_core.modalities.forking import exit_with_parent
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.training.experiment import Experiment

_MAX_WORKER_COUNT = 8
_MAX_SAMPLE_COUNT = 50_000  # each worker holds its own table of the teacher's features
_MIN_STEP_COUNT = 1000  # over all fits; fewer do not repay the workers' imports
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

type FitTask = Callable[[], None]
"""A picklable function that stores its result in a file."""


class FitPool:
    """A context manager. When its block ends, every submitted task has finished."""

    def __init__(self, task_count: int, seed_count: int) -> None:
        """The sweep has `task_count` tasks, each of `seed_count` fits."""
        self._task_count, self._seed_count = task_count, seed_count
        self._executor: Any = None
        self._worker_count, self._is_broken = 0, False
        self._pending: dict[Future[None], tuple[FitTask, str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._wait_for_tasks(0)
        finally:
            if self._executor:
                self._executor.shutdown(kill_workers=bool(self._pending))

    def submit_task(self, task: FitTask, experiment: Experiment, title: str) -> None:
        """Run `task`, which fits `experiment`, in a worker or else now. It may raise an earlier task's error."""
        self._wait_for_tasks(self._worker_count)
        if self._is_broken or not (thread_count := self._count_shared_threads(experiment)):
            print_message(f"{title}.")
            task()
            return
        if not self._executor:
            self._start_workers(thread_count)
        try:
            future = self._executor.submit(_run_quietly, task)
        except BrokenExecutor as error:
            (future := Future()).set_exception(error)
        self._pending[future] = task, title

    def _count_shared_threads(self, experiment: Experiment) -> int:
        """Return the number of threads to divide among workers, or 0 if `experiment` is fitted in this process.

        It does not depend on which fits have finished, because a thread count can change a fit's rounding errors.
        """
        spec, training = experiment.spec, experiment.spec.config.training
        epoch_step_count = math.ceil((experiment.splits == "train").sum() / training.batch_size)
        step_count = max(training.epochs * epoch_step_count, training.min_steps) * self._task_count * self._seed_count
        is_suitable = spec.is_small_network and len(experiment.splits) <= _MAX_SAMPLE_COUNT
        if not is_suitable or step_count < _MIN_STEP_COUNT or spec.config.device.worker_count is not None:
            return 0
        import torch

        device_context = DeviceContext.for_model(spec)
        thread_count = min(torch.get_num_threads(), device_context.core_count)
        return thread_count if thread_count > 1 and not device_context.is_cuda else 0

    def _start_workers(self, thread_count: int) -> None:
        # Unlike multiprocessing, loky does not import the user's script again, which therefore needs no main guard.
        from joblib.externals.loky import ProcessPoolExecutor

        self._worker_count = min(thread_count, self._task_count, _MAX_WORKER_COUNT)
        environment = dict.fromkeys(_THREAD_VARIABLES, str(thread_count // self._worker_count))
        self._executor = ProcessPoolExecutor(
            self._worker_count, initializer=exit_with_parent, initargs=(os.getpid(),), env=environment
        )
        print_message(f"Fitting in {self._worker_count} processes.")

    def _wait_for_tasks(self, max_pending_count: int) -> None:
        while len(self._pending) > max_pending_count:
            future = next(iter(wait(self._pending, return_when=FIRST_COMPLETED).done))
            task, title = self._pending.pop(future)
            try:
                future.result()
            except (BrokenExecutor, PicklingError) as error:  # such as a worker that was killed for its memory
                if not self._is_broken:
                    print_message(f"The workers failed ({summarize_error(error)}). Continuing with workers=0.")
                self._is_broken = True
                task()
            print_message(f"{title}.")


def _run_quietly(task: FitTask) -> None:
    """The messages of simultaneous fits would be interleaved."""
    with redirect_stdout(io.StringIO()):
        task()
