"""A table that is read in chunks gives the result of one that is read whole, and blocks are sized by rows."""

import csv
import io
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sources.random_exports import write_random_export

from vitimm_core import Tables, UserError
from vitimm_core.data import partitioning
from vitimm_core.data.cutoff import group_rows_by_block
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import write_dataset
from vitimm_core.sources import tables
from vitimm_core.sources.readers import delimited, files
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.readers.raw_table import TableHint
from vitimm_core.sources.request import Request


def read_all_events(dataset):
    blocks = group_rows_by_block(dataset, np.arange(len(dataset.stays)))
    return pd.concat(pd.DataFrame(dataset.read_events(rows).to_pydict()) for rows in blocks)


def prepare_export(directory):
    """Return everything that is stored for the export in `directory`, or the error's message."""
    output_directory = Path(tempfile.mkdtemp(dir=directory.parent))
    try:
        write_dataset(tables.read(Request(directory, options=tables.Options())), "tables", output_directory)
    except UserError as error:
        return str(error)
    dataset = PreparedDataset.open(output_directory)
    events = read_all_events(dataset).sort_values(["stay", "variable"], kind="stable")
    return (
        dataset.manifest.model_dump(exclude={"id", "block_starts"}),
        dataset.stays.to_csv(),
        events.to_csv(index=False),
    )


def shrink_chunks(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "CHUNK_CELL_COUNT", rng.randrange(200, 600))
    monkeypatch.setattr(delimited, "BLOCK_BYTE_COUNT", rng.randrange(500, 3000))
    monkeypatch.setattr(partitioning, "BUFFER_ROW_COUNT", rng.randrange(20, 60))
    monkeypatch.setattr(partitioning, "BLOCK_ROW_COUNT", rng.randrange(20, 60))


@pytest.mark.parametrize("seed", range(12))
def test_the_dataset_or_the_error_does_not_depend_on_the_chunk_size(tmp_path, monkeypatch, seed):
    directory = write_random_export(tmp_path / "export", seed)
    expected = prepare_export(directory)
    shrink_chunks(monkeypatch, seed)
    assert prepare_export(directory) == expected


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_block_of_text_may_end_anywhere_in_a_row(tmp_path, monkeypatch, line_end):
    rng = random.Random(0)
    cells = ['"a,b"', f'"c{line_end}{line_end}d"', '"e ""f"""', '5" tube', "é", "g"]
    text = "".join(f"{index},{rng.choice(cells)},{rng.choice(cells)}{line_end}" for index in range(60))
    (path := tmp_path / "events.csv").write_bytes(f"stay_id,x,y{line_end}{text}".encode())
    for byte_count in (7, 23, 101):
        monkeypatch.setattr(delimited, "BLOCK_BYTE_COUNT", byte_count)
        frame = files.read_raw_table(path, TableHint("events", "stayid"), ReaderOptions()).frame
        assert frame.to_numpy().tolist() == list(csv.reader(io.StringIO(text, newline="")))
        assert frame.index.tolist() == list(range(2, 62))


def test_blocks_hold_whole_stays_and_a_bounded_number_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "BUFFER_ROW_COUNT", 300)
    monkeypatch.setattr(partitioning, "BLOCK_ROW_COUNT", 100)
    rng = np.random.default_rng(0)
    stay_rows = rng.permutation(np.repeat(np.arange(40), [250, 0, *rng.integers(0, 60, 37), 0]))
    events = pd.DataFrame({"stay_id": stay_rows.astype(str), "variable": "HR", "hours": np.arange(len(stay_rows))})
    write_dataset(Tables(pd.DataFrame({"stay_id": np.arange(40).astype(str)}), events), "test", tmp_path)
    dataset = PreparedDataset.open(tmp_path)
    row_counts = [len(dataset.read_events(rows)) for rows in group_rows_by_block(dataset, np.arange(40))]
    assert row_counts[0] == 250 and max(row_counts[1:]) <= 100 and np.mean(row_counts[1:]) > 50
    stored_hours = read_all_events(dataset).sort_values("stay", kind="stable")["hours"]
    assert stored_hours.tolist() == np.argsort(stay_rows, kind="stable").tolist()
