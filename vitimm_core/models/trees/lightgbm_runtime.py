"""LightGBM, loaded so that it can share a process with PyTorch. Import it only from this module.

On macOS, PyTorch bundles one copy of libomp and LightGBM links to Homebrew's. The copy that is loaded second
crashes when it starts a worker thread (pytorch#191933, LightGBM#6595). So there PyTorch is loaded first, and
LightGBM is limited to one thread.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vitimm_core.errors import UserError, summarize_error

if sys.platform == "darwin":
    import torch  # noqa: F401


@contextmanager
def _hide_scikit_learn() -> Iterator[None]:
    """LightGBM imports scikit-learn if it is installed, which takes over a second, for wrappers that we do not use.

    Only the command line hides it, because a user's own Python process may need those wrappers.
    """
    if "vitimm_core.cli" not in sys.modules or "sklearn" in sys.modules:
        yield
        return
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["sklearn"]


try:
    with _hide_scikit_learn():
        import lightgbm as lightgbm
except OSError as error:
    install_command = "brew install libomp" if sys.platform == "darwin" else "apt install libgomp1"
    raise UserError(
        f"LightGBM cannot be loaded ({summarize_error(error)}). It needs an OpenMP runtime: {install_command}"
    ) from error


def _count_openmp_runtimes() -> int:
    from threadpoolctl import threadpool_info

    return sum(library["user_api"] == "openmp" for library in threadpool_info())


def get_thread_count() -> int:
    """Return PyTorch's thread count if it is loaded; else `OMP_NUM_THREADS`, or the number of physical cores."""
    if _IS_SINGLE_THREADED:
        return 1
    if torch_module := sys.modules.get("torch"):
        return torch_module.get_num_threads()
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting):
        return int(setting)
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)


_IS_SINGLE_THREADED = sys.platform == "darwin" and _count_openmp_runtimes() > 1
if _IS_SINGLE_THREADED:
    # Unlike the parameter num_threads, this also covers calls that take no parameters, such as loading a model.
    lightgbm.basic._LIB.LGBM_SetMaxThreads(1)
