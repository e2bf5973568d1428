"""Loader workers: they change no result, need no main guard, and neither hang nor outlive their parent."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from synthetic_data import FAST_SETTINGS, make_cohort, write_cohort
from tiny_models import no_report  # noqa: F401
from training_helpers import CPU

import vitimm_core
from vitimm_core.models.common.device_context import DeviceContext
from vitimm_core.models.common.loader import load_batches

# Item `key` is 23 MB of the value `key`, as large as a batch of the base preset.
LARGE_BATCHES = """
import multiprocessing, operator, sys, torch
from contextlib import closing
from functools import partial
from vitimm_core.models.common.loader import load_batches
from vitimm_core.models.common.device_context import DeviceContext

build = partial(operator.getitem, [[{"pixels": torch.full([2_900_000], key)}] for key in range(8)])
with closing(load_batches(build, range(8), DeviceContext(torch.device("cpu")), 2)) as batches:
"""


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_script_without_a_main_guard_runs_once_and_workers_change_nothing(tmp_path):
    settings = FAST_SETTINGS | {"modality": "clinical", "batch_size": 8, "teacher": 0.6, "min_steps": 40}
    data = write_cohort(make_cohort(), tmp_path / "data")
    script = "print('script started')\nimport vitimm_core\n"
    script += f"vitimm_core.train({str(data)!r}, workers=2, out='two', **{settings})"
    (tmp_path / "study.py").write_text(script)
    output = subprocess.check_output([sys.executable, "study.py"], cwd=tmp_path, text=True, timeout=300)
    assert output.count("script started") == 1
    assert "workers failed" not in output
    run = vitimm_core.train(data, workers=0, out=tmp_path / "none", **settings)
    assert (tmp_path / "two/predictions.csv").read_text() == (run.folder / "predictions.csv").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_and_their_fork_server_exit_when_the_parent_is_killed():
    script = LARGE_BATCHES + "    next(batches); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        process_ids = [parent.pid]
        for process_id in process_ids:
            process_ids += Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()
        parent.kill()
    assert len(process_ids) >= 4
    deadline = time.monotonic() + 30
    while any(map(is_running, process_ids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, process_ids))


def test_batches_arrive_with_the_shared_memory_of_a_default_container():
    mount_script = 'mount -t tmpfs -o size=64m none /dev/shm && "$@"'
    namespace_command = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount_script, "sh"]
    if sys.platform != "linux" or subprocess.run([*namespace_command, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = LARGE_BATCHES + "    print([int(batch['pixels'][-1]) for (batch,) in list(batches)])"
    assert (
        subprocess.check_output([*namespace_command, sys.executable, "-c", script], text=True, timeout=120)
        == f"{list(range(8))}\n"
    )


def test_the_remaining_batches_are_built_in_process_when_workers_die(capsys):
    expected = [[{"key": torch.tensor([key])}] for key in range(20)]
    received = []
    with closing(load_batches(expected.__getitem__, range(20), DeviceContext(CPU), 2)) as batches:
        for micro_batches in batches:
            received.append(micro_batches)
            for worker in multiprocessing.active_children() if len(received) == 1 else ():
                os.kill(worker.pid, signal.SIGKILL)
    assert received == expected
    assert "Continuing with workers=0" in capsys.readouterr().out
