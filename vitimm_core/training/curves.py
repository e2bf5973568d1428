"""The training curves in the run directory, which are updated after each validation."""

import shutil
import time
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from vitimm_core.storage.csv import read_csv, write_csv
from vitimm_core.storage.schemas.run import MEMBERS_DIRECTORY
from vitimm_core.training.schedule import SELECTION_METRIC, History

CURVES_FILE = "curves.csv"
TENSORBOARD_DIRECTORY = "tensorboard"


def write_curves(checkpoint_directory: Path, stage: str, history: History) -> None:
    """Replace the rows of `stage` in the run's `curves.csv`. If TensorBoard is installed, also log the latest entry.

    In a run with folds or seeds, `checkpoint_directory` ends in `-N`, and the stage becomes `members/N/STAGE`.
    """
    run_directory, member = checkpoint_directory.parent, checkpoint_directory.name.partition("-")[2]
    stage = f"{MEMBERS_DIRECTORY}/{member}/{stage}" if member else stage
    path, table = run_directory / CURVES_FILE, pd.DataFrame(history).drop(columns=SELECTION_METRIC)
    table.insert(0, "stage", stage)
    other_stages = read_csv(path).query("stage != @stage") if path.is_file() else []
    write_csv(pd.concat([other_stages, table]) if len(other_stages) else table, path)
    if find_spec("tensorboard"):
        _append_event(run_directory / TENSORBOARD_DIRECTORY / stage, table.drop(columns="stage").iloc[-1].to_dict())


def remove_curves(run_directory: Path) -> None:
    (run_directory / CURVES_FILE).unlink(missing_ok=True)
    shutil.rmtree(run_directory / TENSORBOARD_DIRECTORY, ignore_errors=True)


def _append_event(directory: Path, entry: dict[str, float]) -> None:
    """`SummaryWriter` would start a thread, which is unsafe in a process that forks loader workers."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=int(entry.pop("step")))
    for name, value in entry.items():
        event.summary.value.add(tag=name, simple_value=value)
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "events.out.tfevents.vitimm").open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())
