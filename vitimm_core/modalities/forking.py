"""Worker processes for plugins that declare `FORK_SAFE`. A fork starts in milliseconds, and a spawn in seconds."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_POLL_SECONDS = 0.2
_idle_tasks = ContextVar[list[Callable[[], object]]]("idle_tasks")
_worker_function: Callable[[Any], Any]


def can_fork() -> bool:
    """macOS's system libraries do not survive a fork, and a daemonic process may not have children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


@contextmanager
def run_when_idle(*tasks: Callable[[], object]) -> Iterator[None]:
    """In this block, call each of `tasks` once while the process waits for forked workers, if it ever does.

    It suits a slow import that the caller needs later.
    """
    token = _idle_tasks.set(list(tasks))
    try:
        yield
    finally:
        _idle_tasks.reset(token)


def map_in_forks[T, R](function: Callable[[T], R], items: Sequence[T], worker_count: int) -> Iterator[R]:
    """Like `map`, in `worker_count` forked processes. They inherit `function`, so it need not be picklable."""
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (function, os.getpid()))
    try:
        with warnings.catch_warnings():
            # Arrow and OpenBLAS restart their threads after a fork, and `function` may use no other thread pool.
            warnings.filterwarnings("ignore", r".*fork\(\)")
            results = pool.map(_call_worker_function, items)
        tasks = _idle_tasks.get([])
        while tasks:
            tasks.pop(0)()
        yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def exit_with_parent(parent_id: int) -> None:
    """Start a thread that ends this worker when the process `parent_id` has ended, even by SIGKILL."""

    def wait_for_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(_POLL_SECONDS)
        os._exit(0)

    if sys.platform != "win32":  # there, a process keeps its parent's id, which may be that of a launcher
        threading.Thread(target=wait_for_parent, daemon=True).start()


def _initialize_worker(function: Callable[[Any], Any], parent_id: int) -> None:
    global _worker_function
    _worker_function = function
    gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # only the parent reports an interruption
        signal.signal(signal_number, signal.SIG_DFL)
    exit_with_parent(parent_id)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
