"""Differences between Python versions and operating systems, simulated where this system lacks them."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from loose_plugins import RENDER_HOOK, write_plugin_file

from vitimm_core.modalities.codec import encode_value
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.modalities.modality import Modality
from vitimm_core.stay import Stay
from vitimm_core.storage.cache import clear_cache, get_or_build_entry

needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux's /proc")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_a_plugins_annotations_may_name_types_that_it_never_imports_at_run_time(tmp_path):
    source = """
    from typing import TYPE_CHECKING
    from pydantic import BaseModel
    if TYPE_CHECKING:
        import pandas as pd
        from vitimm_core import Stay

    class Options(BaseModel):
        scale: Scale = 2

    Scale = int

    @hookimpl
    def load(stay: Stay, options: Options) -> pd.Series | None:
        return options.scale
    """
    assert Modality(write_plugin_file(tmp_path, source, RENDER_HOOK), values={"scale": "3"}).load(Stay("1")) == 3
    assert Modality(write_plugin_file(tmp_path, source, RENDER_HOOK)).load(Stay("1")) == 2


@needs_proc
def test_a_store_holds_few_file_descriptors(tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path))

    def encode_squares(indices):
        return ((encode_value(index**2), ()) for index in indices)

    store = MemmapStore.build("loaded", "squares", tuple, encode_squares, 200, 2, "")
    descriptor_count = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    reopened_store = MemmapStore(store.directory, tuple)
    added_count = len(os.listdir("/proc/self/fd")) - descriptor_count  # noqa: PTH208
    assert added_count <= (0 if sys.version_info >= (3, 13) else 3)  # before 3.13, one for each writer
    clear_cache()
    assert [reopened_store[index] for index in range(200)] == [index**2 for index in range(200)]


@needs_proc
def test_the_cache_works_where_an_open_file_cannot_be_unlinked_as_on_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path))
    unlink = Path.unlink

    def unlink_unless_open(path, missing_ok=False):
        if path.suffix in (".lock", ".turn") and path.resolve() in map(Path.resolve, Path("/proc/self/fd").iterdir()):
            raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink_unless_open)
    entry_directory = get_or_build_entry("text", "a" * 24, lambda directory: (directory / "value").write_text("1"))
    assert (entry_directory / "value").read_text() == "1"
    assert (clear_cache(), entry_directory.exists()) == (0, False)


@needs_proc
def test_lightgbm_starts_no_thread_on_macos_with_two_openmp_runtimes():
    script = """
import os, sys
sys.modules["sklearn"] = sys.modules["pandas"] = None  # optional, and slow to import
import lightgbm, numpy, threadpoolctl

def starts_threads():
    thread_count = len(os.listdir("/proc/self/task"))
    table = numpy.random.default_rng(0).random((2000, 8))
    booster = lightgbm.train({"num_threads": 2, "verbose": -1}, lightgbm.Dataset(table, table[:, 0]), 2)
    lightgbm.Booster(model_str=booster.model_to_string()).predict(table)
    return len(os.listdir("/proc/self/task")) > thread_count

threadpoolctl.threadpool_info = lambda: [{"user_api": "openmp"}] * 2
sys.platform, sys.modules["torch"] = "darwin", sys
import vitimm_core.models.trees.lightgbm_runtime
del sys.modules["torch"]
assert not starts_threads()
lightgbm.basic._LIB.LGBM_SetMaxThreads(-1)
assert starts_threads()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("python_version", "expected_advice"), [((3, 14), 'pip install ".[onnx]"'), ((3, 15), "under Python 3.14")]
)
def test_export_without_onnxruntime_prints_one_line_of_advice(
    vitimm, tmp_path, monkeypatch, python_version, expected_advice
):
    monkeypatch.setattr("vitimm_core.api.export.find_spec", lambda name: name != "onnxruntime")
    monkeypatch.setattr("vitimm_core.api.export.sys", SimpleNamespace(version_info=python_version))
    result = vitimm("export", Path(__file__).parent / "formats/1/run", "--out", tmp_path)
    [line] = result.err.splitlines()
    assert result.status == 2 and "needs onnxruntime" in line and expected_advice in line
