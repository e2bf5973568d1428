"""Interruptions, full disks, damaged files and concurrent commands lose no work and leave no partial output."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import SafetensorError
from synthetic_data import FAST_SETTINGS, get_fast_flags, make_cohort, write_cohort

import vitimm_core
from vitimm_core import UserError
from vitimm_core.errors import TrainingInterrupted
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.training import loop
from vitimm_core.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_cohort(make_cohort(150), tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def train_with_interruptions(preloaded_python, data_directory):
    def run_script(run_directory, signal_number, interruption_count, worker_count=0, epoch_count=8):
        command = [*preloaded_python, Path(__file__).with_name("interrupted.py"), data_directory, run_directory]
        command += map(str, (int(signal_number), interruption_count, worker_count, epoch_count))
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    return run_script


@pytest.fixture(scope="module")
def uninterrupted_predictions(train_with_interruptions, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "uninterrupted"
    train_with_interruptions(run_directory, 0, 0)
    return (run_directory / "predictions.csv").read_text()


def test_twenty_kills_end_in_the_predictions_of_an_uninterrupted_run(train_with_interruptions, tmp_path):
    train_with_interruptions(tmp_path / "uninterrupted", 0, 0, epoch_count=30)
    uninterrupted_predictions = (tmp_path / "uninterrupted" / "predictions.csv").read_text()
    *killed_attempts, (status, _) = train_with_interruptions(tmp_path / "run", signal.SIGKILL, 20, epoch_count=30)
    steps = [step for _, step in killed_attempts]
    assert ([status for status, _ in killed_attempts], status) == ([-9] * 20, 0)
    assert steps == sorted(steps)
    assert steps[-1] > 50
    assert (tmp_path / "run" / "predictions.csv").read_text() == uninterrupted_predictions


@pytest.mark.parametrize(
    ("signal_number", "worker_count"), [(signal.SIGINT, 2), (signal.SIGTERM, 2), (signal.SIGTERM, 0)]
)
def test_a_signal_saves_a_checkpoint_before_exit(
    train_with_interruptions, uninterrupted_predictions, tmp_path, signal_number, worker_count
):
    (status, step), _ = train_with_interruptions(tmp_path / "run", signal_number, 1, worker_count)
    assert (status, step > 0) == (128 + signal_number, True)
    assert (tmp_path / "run" / "predictions.csv").read_text() == uninterrupted_predictions


@pytest.fixture
def stopped_run(data_directory, tmp_path, monkeypatch, request):
    """A run that SIGTERM stopped at its first step. An indirect parameter adds settings."""
    settings = FAST_SETTINGS | getattr(request, "param", {})
    with (
        monkeypatch.context() as patch,
        pytest.raises(TrainingInterrupted, match=f"--resume and --out {tmp_path / 'run'} "),
    ):
        patch.setattr(loop, "_seed_step", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        vitimm_core.train(data_directory, modality="clinical", out=tmp_path / "run", **settings)
    return tmp_path / "run"


def test_resuming_with_other_settings_or_data_is_refused_with_the_difference(data_directory, stopped_run):
    def resume_training(source, **changes):
        return vitimm_core.train(source, modality="clinical", out=stopped_run, resume=True, **FAST_SETTINGS | changes)

    with pytest.raises(UserError, match="epochs was 2 and is now 3"):
        resume_training(data_directory, epochs=3)
    frames = make_cohort(150)
    frames["events"].loc[0, "value"] += 1
    with pytest.raises(UserError, match="images or texts of clinical differ"):
        resume_training(frames)
    with pytest.raises(UserError, match="has not finished"):
        vitimm_core.predict(stopped_run, data_directory)
    assert resume_training(make_cohort(150), micro_batch=8).metrics["test"]["stays"] > 0


@pytest.mark.parametrize("stopped_run", [{"preset": "base"}], indirect=True)
def test_a_setting_that_started_json_lacks_counts_as_its_default(data_directory, stopped_run):
    # As if a later release had added these. The base preset overrides the defaults of the last two.
    state = json.loads((stopped_run / "started.json").read_text())
    for key in ("drop_path", "fine_tune", "text.tokens"):
        del state["settings"][key]
    (stopped_run / "started.json").write_text(json.dumps(state))
    settings = FAST_SETTINGS | {"modality": "clinical", "preset": "base", "out": stopped_run, "resume": True}

    with pytest.raises(UserError, match=r": fine_tune was 0.01 and is now 0.5\."):
        vitimm_core.train(data_directory, fine_tune=0.5, **settings)
    assert vitimm_core.train(data_directory, **settings).metrics["test"]["stays"] > 0


def test_an_existing_output_directory_is_not_overwritten(vitimm, data_directory, stopped_run, tmp_path):
    flags = ["--data", data_directory, "--modality", "clinical", *get_fast_flags()]
    process = vitimm("train", *flags, "--out", stopped_run)
    assert (process.status, "add --resume" in process.err) == (2, True)
    assert vitimm("train", *flags, "--out", data_directory, "--resume").status == 2
    assert vitimm("prepare", data_directory, "--out", stopped_run).status == 2
    assert (stopped_run / "checkpoints" / "model.safetensors").exists()


def test_a_nonfinite_loss_stops_training_before_the_weight_update(data_directory, tmp_path, monkeypatch):
    train_step, weights = Trainer.train_step, []

    def train_step_with_nan(self, batches, *arguments):
        if arguments[-1] == 2:
            batches[0]["dropout_mask"][0, 0] = torch.nan
        loss = train_step(self, batches, *arguments)
        weights.append(torch.cat([parameter.detach().flatten() for parameter in self.parameters]))
        return loss

    monkeypatch.setattr(Trainer, "train_step", train_step_with_nan)
    with pytest.raises(UserError, match="became NaN or infinite by step 3"):
        vitimm_core.train(data_directory, modality="clinical", out=tmp_path / "run", **FAST_SETTINGS)
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(weights[1], weights[2])


def test_a_full_disk_leaves_no_partial_dataset(vitimm, data_directory, tmp_path, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        failed_process = vitimm("prepare", data_directory, "--out", tmp_path / "prepared")
    assert (failed_process.status, "Free some space" in failed_process.err) == (2, True)
    assert not (tmp_path / "prepared").exists()
    assert vitimm("prepare", data_directory, "--out", tmp_path / "prepared").status == 0


def test_a_full_disk_while_writing_the_run_keeps_the_final_checkpoint(vitimm, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    data_directory = write_cohort(make_cohort(facts=True), tmp_path / "data")
    flags = ["train", "--data", data_directory, "--modality", "clinical", "--epochs", 1, *get_fast_flags()]
    flags += ["--set", "text.facts=true"]
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.save_pretrained", raise_disk_full)
        failed_process = vitimm(*flags, "--out", tmp_path / "run")
    assert (failed_process.status, "with --resume" in failed_process.err) == (2, True)
    assert "has not finished" in vitimm("predict", tmp_path / "run", "--out", tmp_path / "p.csv").err
    resumed_process = vitimm(*flags, "--out", tmp_path / "run", "--resume")
    assert (resumed_process.status, "Resuming at step 2 of 2" in resumed_process.out) == (0, True)


def test_a_killed_prepare_leaves_no_partial_dataset(vitimm, data_directory, tmp_path):
    script = "import os, sys, vitimm_core; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    script += "vitimm_core.prepare(sys.argv[1], out=sys.argv[2])"
    assert (
        subprocess.run([sys.executable, "-c", script, data_directory, tmp_path / "prepared"], check=False).returncode
        == -9
    )
    assert not (tmp_path / "prepared").exists()
    assert vitimm("prepare", data_directory, "--out", tmp_path / "prepared").status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["prepared"]


def test_concurrent_commands_build_a_cache_entry_once_and_read_it_complete():
    build_directories, file_counts = [], []

    def build_entry(directory):
        build_directories.append(directory)
        (directory / "a").write_text("first")
        time.sleep(0.1)
        (directory / "b").write_text("second")

    threads = [
        threading.Thread(
            target=lambda: file_counts.append(len(list(get_or_build_entry("fitted", "shared", build_entry).glob("?"))))
        )
        for _ in range(4)
    ]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert (len(build_directories), file_counts) == (1, [2] * 4)


def write_radiograph_cohort(directory, stay_count):
    ids = [str(index) for index in range(stay_count)]
    for index in range(stay_count):
        Image.radial_gradient("L").resize((32, 32)).rotate(index).save(directory / f"{index}.png")
    stays = pd.DataFrame({"stay_id": ids, "label": [index % 2 for index in range(stay_count)]})
    studies = pd.DataFrame({"stay_id": ids, "kind": "cxr", "path": [f"{name}.png" for name in ids]})
    return write_cohort({"stays": stays, "studies": studies}, directory)


def test_one_bad_image_is_skipped_and_counted_and_many_stop_the_run(vitimm, tmp_path):
    data_directory = write_radiograph_cohort(tmp_path, 60)
    flags = ["train", "--data", data_directory, "--modality", "cxr", "--epochs", 1, *get_fast_flags(), "--out"]
    assert "unreadable" not in vitimm(*flags, tmp_path / "intact").out
    os.truncate(data_directory / "7.png", 100)
    one_bad_file = vitimm(*flags, tmp_path / "one")
    assert (one_bad_file.status, "7.png" in one_bad_file.out, "1  cxr: unreadable files" in one_bad_file.out) == (
        0,
        True,
        True,
    )
    for index in range(10):
        os.truncate(data_directory / f"{index}.png", 100)
    many_bad_files = vitimm(*flags, tmp_path / "many")
    assert (many_bad_files.status, "cannot load 10 of 60 stays" in many_bad_files.err) == (2, True)


def test_the_cache_command_lists_and_clears_entries(vitimm, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path / "cache"))
    vitimm_core.train(data_directory, modality="clinical", out=tmp_path / "run", **FAST_SETTINGS)
    (tmp_path / "cache" / "datasets" / "mine.txt").write_text("not the cache's")
    assert str(tmp_path / "cache" / "loaded") in vitimm("cache").out
    assert sum(vitimm_core.cache().values()) > 0
    vitimm("cache", "--clear")
    assert [path.name for path in (tmp_path / "cache").glob("*/*")] == ["mine.txt"]


def test_clearing_the_cache_keeps_an_entry_that_is_being_written(vitimm, tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path))

    def build_entry(directory):
        (directory / "a").write_text("first")
        assert "Kept 1 of the entries" in vitimm("cache", "--clear").out

    assert (get_or_build_entry("fitted", "a" * 24, build_entry) / "a").read_text() == "first"


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 3)])
def test_a_cache_entry_with_a_missing_or_truncated_file_is_rebuilt(data_directory, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path / "cache"))
    settings = FAST_SETTINGS | {"modality": "clinical", "teacher": 0.6}
    first_run = vitimm_core.train(data_directory, out=tmp_path / "first", **settings)
    for entry in (tmp_path / "cache").glob("*/[!.]*"):
        damage(max(entry.rglob("[!.]*.*"), key=lambda path: path.stat().st_size))
    assert vitimm_core.train(data_directory, out=tmp_path / "second", **settings).metrics == first_run.metrics


def test_a_message_carries_no_markup_and_no_control_codes(vitimm, data_directory, tmp_path):
    process = vitimm(
        "train", "--data", data_directory, "--modality", "clinical", "--label", "[red]\x1b[2J", "--out", tmp_path / "a"
    )
    assert ("[red]" in process.err, "\x1b" in process.err) == (True, False)
