"""Forked workers, prediction threads and a sweep's workers give the results of one thread."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from synthetic_data import FAST_SETTINGS, make_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.api.sweep import workers
from vitimm_core.modalities import memmap_store
from vitimm_core.modalities.codec import encode_value
from vitimm_core.modalities.forking import run_when_idle
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.models.common import evaluation_batches
from vitimm_core.models.common.device_context import DeviceContext

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
FLAGS = {"modality": "clinical", "label": "died", **FAST_SETTINGS, "epochs": 1, "min_steps": 0}
FLAGS |= {"chart": {"panel": [16, 16], "pretrained": False}}


@pytest.fixture
def two_cores(monkeypatch, tmp_path):
    """Use an empty cache, and lower every threshold so that small inputs run in parallel."""
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(memmap_store, "_count_cores", lambda: 2)
    monkeypatch.setattr(memmap_store, "_FORKED_CHUNK_SIZES", (10, 15))
    monkeypatch.setattr(evaluation_batches, "_MAX_BATCH_SIZE", 4)
    monkeypatch.setattr(workers, "_MIN_STEP_COUNT", 0)
    monkeypatch.setattr(DeviceContext, "core_count", 2)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def encode_process_ids(indices):
    return ((encode_value([index, os.getpid()]), ()) for index in indices)


@needs_fork
@pytest.mark.parametrize(
    ("is_fork_safe", "worker_count", "is_forked"), [(True, None, True), (True, 0, False), (False, None, False)]
)
def test_workers_are_forked_only_if_the_plugin_and_the_user_allow_it(two_cores, is_fork_safe, worker_count, is_forked):
    calls = []
    with run_when_idle(lambda: calls.append(os.getpid())):
        store = MemmapStore.build("loaded", "ids", tuple, encode_process_ids, 50, worker_count, "", is_fork_safe)
    indices, process_ids = zip(*(store[index] for index in range(50)), strict=True)
    assert list(indices) == list(range(50))
    assert (os.getpid() not in process_ids) == is_forked
    assert calls == [os.getpid()] * is_forked


@needs_fork
def test_an_error_in_a_forked_worker_reaches_the_user(two_cores):
    def encode_or_fail(indices):
        if 40 in indices:
            raise UserError("stay 40 is invalid")
        return encode_process_ids(indices)

    with pytest.raises(UserError, match="stay 40 is invalid"):
        MemmapStore.build("loaded", "ids", tuple, encode_or_fail, 50, None, "", True)


def test_parallel_prediction_gives_the_same_scores_and_embeddings(request, tmp_path):
    data = make_cohort(50, facts=True)
    run = vitimm_core.train(data, out=tmp_path / "run", **FLAGS)
    expected = vitimm_core.predict(run, data, embeddings=tmp_path / "expected.npz")
    request.getfixturevalue("two_cores")
    pd.testing.assert_frame_equal(vitimm_core.predict(run, data, embeddings=tmp_path / "new.npz"), expected, atol=1e-6)
    with np.load(tmp_path / "new.npz") as actual, np.load(tmp_path / "expected.npz") as embeddings:
        np.testing.assert_allclose(actual["fused"], embeddings["fused"], atol=1e-5)
    assert torch.get_num_threads() == 2


def test_a_sweep_in_workers_gives_the_scores_of_one_process(two_cores, tmp_path, capsys):
    data, flags = make_cohort(60), FLAGS | {"vary": "chart.style=filled,lines", "folds": 2, "seeds": 1}
    vitimm_core.sweep(data, out=tmp_path / "parallel", **flags)
    assert "Fitting in 2 processes" in (output := capsys.readouterr().out)
    assert "workers failed" not in output
    vitimm_core.sweep(data, out=tmp_path / "serial", workers=0, **flags)
    assert "processes" not in capsys.readouterr().out
    paths = list((tmp_path / "serial" / "fits").iterdir())
    assert len(paths) == 4
    for path in paths:
        np.testing.assert_allclose(np.load(tmp_path / "parallel" / "fits" / path.name), np.load(path), atol=1e-3)
