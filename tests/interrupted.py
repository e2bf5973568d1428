"""Train repeatedly while being interrupted. This is a script, so that each attempt is a fast fork of one import.

Usage: interrupted.py DATA OUT SIGNAL INTERRUPTION_COUNT WORKER_COUNT EPOCH_COUNT
Prints each attempt's exit status and checkpointed step, as JSON.
"""

import gc
import json
import os
import random
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

from synthetic_data import FAST_SETTINGS

import vitimm_core
from vitimm_core import report
from vitimm_core.concepts.vocabulary import load_vocabulary
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.modalities.plugin_files import list_imported_files
from vitimm_core.modalities.pretraining_manifest import PretrainingManifest
from vitimm_core.models.common.weights import read_tensors
from vitimm_core.models.trees import boosting
from vitimm_core.storage.pretraining import find_default_weights
from vitimm_core.storage.source_hash import hash_stage_source
from vitimm_core.training import checkpoint, loop

SETTINGS = FAST_SETTINGS | {"modality": "clinical", "batch_size": 8, "teacher": 0.6, "drop_path": 0.1}
LAZY_MODULES = (
    *("torch._dynamo", "vitimm_clinical", "vitimm_core.api.train"),
    *("vitimm_core.models.fusion.estimator", "vitimm_core.models.fusion.training"),
    "vitimm_core.models.fusion.distillation",
)
"""Imported before the fork, because each attempt would otherwise import them again."""


def run_attempt(data, run_directory, signal_number):
    """Train in a child process, and return its exit status and its checkpoint's step.

    Unless `signal_number` is 0, it is sent at a random time after the first step, which may be during a save. It goes
    to the process group, loader workers included, as it would from a terminal or a scheduler.
    """
    read_descriptor, write_descriptor = os.pipe()
    if (child_id := os.fork()) == 0:
        os.setpgrp()
        sys.stdout = sys.stderr
        seed_step = loop._seed_step
        loop._seed_step = lambda *arguments: (os.write(write_descriptor, b"."), seed_step(*arguments))
        try:
            vitimm_core.train(data, out=run_directory, resume=True, **SETTINGS)
        except TrainingInterrupted as interruption:
            os._exit(128 + interruption.signal)
        os._exit(0)
    os.close(write_descriptor)
    if signal_number:
        for _ in range(random.randint(1, 14)):
            os.read(read_descriptor, 1)
        time.sleep(random.uniform(0, 0.02))
        os.killpg(child_id, signal_number)
    status = os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
    checkpoint_path = run_directory / "checkpoints" / "model.safetensors"
    return status, json.loads(read_tensors(checkpoint_path)[1]["state"])["step"] if checkpoint_path.exists() else 0


if __name__ == "__main__":
    for module_name in LAZY_MODULES:
        import_module(module_name)
    # Each attempt would also fill these caches again.
    hash_stage_source(*LAZY_MODULES)
    list_imported_files("vitimm_clinical")
    load_vocabulary()
    PretrainingManifest.load(find_default_weights())
    gc.freeze()  # a collection in a child would copy every page
    boosting.MAX_ROUND_COUNT = 150
    report.write_report = lambda *_: None
    random.seed(0)
    data, run_directory = sys.argv[1], Path(sys.argv[2])
    signal_number, interruption_count, SETTINGS["workers"], SETTINGS["epochs"] = map(int, sys.argv[3:])
    if signal_number == signal.SIGKILL:  # it allows no final save, and a step here takes milliseconds
        checkpoint._MIN_SAVE_INTERVAL_SECONDS, checkpoint._SAVE_INTERVAL_FACTOR = 0.01, 1
    signal_numbers = [signal_number] * interruption_count + [0]
    print(json.dumps([run_attempt(data, run_directory, number) for number in signal_numbers]))
