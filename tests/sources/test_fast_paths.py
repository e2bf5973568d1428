"""Each fast path of the readers and the writer gives the result of the general path."""

import json
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sources.source_helpers import get_visible_stay, prepare_with_source
from sources.test_physionet2012 import RECORD, write_records
from sources.test_streaming import read_all_events

from vitimm_core import Tables, UserError
from vitimm_core.data import partitioning
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import write_dataset
from vitimm_core.sources import fhir, physionet2012
from vitimm_core.sources.fhir import events as fhir_events
from vitimm_core.sources.fhir import plain_observations
from vitimm_core.sources.readers import cleaning, delimited, fhir_resources, record_files, timestamps, typed_columns
from vitimm_core.sources.readers.options import ReaderOptions
from vitimm_core.sources.request import Request

CELLS_BY_TYPE = {
    "timestamp": [
        *("2024-03-01", "2024-03-01 14:30", "2024-03-01T14:30:59", "2024-03-01 14:30:59.25", "", "NULL", "soon"),
        *("2024-03-01 14", "2024-02-30 14:30", "2024-03-01 24:00", "2024-03-01 14:30:59Z", "0000-01-01", "2024"),
        *("2024-03-01 14+01", "2024-03-01 14:30:59.1234567", "2024-03-01 14:30:60", "2024-03-01 14:61", "-"),
    ],
    "number": ["1", "-2.5", "1e3", "+4", ".5", "5.", "", "NULL", "nan", "inf", "0x1F", "1_0", "1.234", " 7", "#NULL!"],
    "text": ["a", "", " b", "c\t", "\u00a0d", "e\u3000", "f\0", "°C", "UNK", ".a", "b'g'", "NASK", "x y"],
}


def read_column(path, type_name):
    try:
        chunks = typed_columns.iter_column_chunks([path], {"id": "id", "x": type_name}, ReaderOptions(), {})
        return [row for chunk in chunks for row in chunk.rows()]
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("type_name", CELLS_BY_TYPE)
def test_a_column_reads_the_same_without_the_fast_paths(tmp_path, monkeypatch, type_name):
    cells, rng = CELLS_BY_TYPE[type_name], random.Random(0)
    paths = [tmp_path / f"{index}.csv" for index in range(len(cells))]
    for path, cell in zip(paths, cells, strict=True):
        path.write_text("id,x\n" + "".join(f"7,{text}\n" for text in rng.sample([cells[0], cell], 2)), "utf-8")
    actual = [read_column(path, type_name) for path in paths]
    monkeypatch.setattr(cleaning, "_may_have_edge_bytes", lambda *arguments, **options: True)
    monkeypatch.setattr(delimited, "_parse_plain_cells", lambda *arguments: None)
    monkeypatch.setattr(typed_columns, "_parse_plain_numbers", lambda texts: None)
    for module in (timestamps, typed_columns):
        monkeypatch.setattr(module, "parse_iso_texts", lambda texts: None)
    assert actual == [read_column(path, type_name) for path in paths]


def write_events(directory, stay_rows, **fields):
    events = pd.DataFrame({"stay_id": stay_rows.astype(str), "variable": "HR", "hours": np.arange(len(stay_rows))})
    chunks = [events[start : start + 70] for start in range(0, len(events), 70)]
    directory.mkdir()
    write_dataset(Tables(pd.DataFrame({"stay_id": np.arange(40).astype(str)}), chunks, **fields), "test", directory)
    return PreparedDataset.open(directory)


def test_sorted_events_are_written_in_blocks_of_whole_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "BLOCK_ROW_COUNT", 100)
    stay_rows = np.repeat(np.arange(40), [0, 250, 0, *np.random.default_rng(0).integers(0, 60, 36), 0])
    dataset = write_events(tmp_path / "sorted", stay_rows, has_sorted_events=True)
    expected = [stay_rows.tolist(), list(range(len(stay_rows)))]
    assert len(dataset.manifest.block_starts) > 10
    assert read_all_events(dataset)[["stay", "hours"]].to_numpy().T.tolist() == expected


@pytest.mark.parametrize("stay_rows", [np.array([1, 0]), np.repeat([1, 0], 70)])
def test_events_that_are_wrongly_declared_sorted_are_refused(tmp_path, stay_rows):
    with pytest.raises(UserError, match="has_sorted_events"):
        write_events(tmp_path / "dataset", stay_rows, has_sorted_events=True)


def test_each_record_keeps_its_rows_across_batches_and_dialects(tmp_path, monkeypatch):
    monkeypatch.setattr(record_files, "_BATCH_FILE_COUNT", 2)
    header, _, body = RECORD.partition("\n")
    bodies = [body, "\n\n" + body, body.replace("\n", "\r"), body + " \n", body.replace("\n", ",\n")]
    texts = [f"{header}\n" + text.replace("HR,80", f"HR,{80 + index}") for index, text in enumerate(bodies)]
    records = {f"s{index}": text for index, text in enumerate(texts)}
    dataset = prepare_with_source(physionet2012, write_records(tmp_path, **records), tmp_path)
    for index in range(len(bodies)):
        assert get_visible_stay(dataset, index).events["value"].tolist() == [80 + index, 70, 72, 12]


def test_recognising_a_directory_does_not_import_polars(tmp_path):
    script = "import sys, pathlib; from vitimm_core.sources.registry import recognise_source as recognise; "
    script += "print(recognise(pathlib.Path(sys.argv[1])).name, 'polars' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, write_records(tmp_path, s0=RECORD)], text=True)
    assert output.split() == ["physionet2012", "False"]


@pytest.mark.parametrize(
    "line", ["7,NULL,a,b", "7,1e999,a,b", "7,2", '7,2,"a\nb",c', "id,x,y,z", '7,2,a,"b', "7,2,\xff,b"]
)
def test_a_late_irregular_row_reads_the_same_without_the_typed_parser(tmp_path, monkeypatch, line):
    monkeypatch.setattr(delimited, "BLOCK_BYTE_COUNT", 2**14)
    lines = [f"{index},{index / 4},{'y' * 100},z" for index in range(2000)]
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["id,x,y,z", *lines[:1500], line, *lines[1500:]]), "latin-1")
    actual = read_column(path, "number")
    monkeypatch.setattr(delimited, "_parse_plain_cells", lambda *arguments: None)
    assert actual == read_column(path, "number")


def test_observations_read_the_same_by_column_and_one_at_a_time(tmp_path, monkeypatch):
    rng, times = random.Random(0), ["2024-03-01T10:00:00Z", "2024-03-01T12:30:00.25+02:00", "2024-03-02", None]
    quantity = {"value": 70.5, "unit": "kilogram", "system": "http://unitsofmeasure.org", "code": "kg"}
    choices = {
        "status": ["final", "final", "amended", "cancelled", None],
        "subject": [{"reference": "Patient/p"}] * 5 + [{"reference": "Patient?identifier=x|y"}, {}, None],
        "code": [{"text": " Weight "}, {"coding": [{"system": "http://loinc.org", "code": "2823-3"}, {}]}, {}, None],
        "effectiveDateTime": [*times, *times[:2] * 2],
        "issued": times,
        "valueQuantity": [quantity, quantity | {"comparator": ">"}, {"value": 4}, {"unit": "g"}, {}, None, None],
        "valueString": [None, "12", " high ", ""],
        "valueInteger": [None] * 9 + [0],
        "component": [None] * 9 + [[{"code": {"text": "Systolic"}, "valueInteger": 120}]],
    }
    observations = [{key: rng.choice(values) for key, values in choices.items()} for _ in range(1000)]
    observations[500] |= {"valueQuantity": {"value": "4.5"}}
    period = {"start": "2024-03-01T08:00:00Z", "end": "2024-03-05T08:00:00Z"}
    encounter = {"id": "e", "class": {"code": "IMP"}, "subject": {"reference": "Patient/p"}, "period": period}
    resources = [encounter | {"resourceType": "Encounter"}]
    results = [{"reference": f"Observation/{index}"} for index in range(0, 1000, 3)]
    resources += [{"resourceType": "DiagnosticReport", "issued": "2024-03-03T09:00:00Z", "result": results}]
    resources += [{"resourceType": "Observation", "id": str(index)} | item for index, item in enumerate(observations)]
    (tmp_path / "export.ndjson").write_text("\n".join(map(json.dumps, resources)))
    monkeypatch.setattr(fhir_resources, "BLOCK_CHARACTER_COUNT", 2**16)

    def read_export(convert_block):
        monkeypatch.setattr(fhir_events, "convert_plain_observations", convert_block)
        tables = fhir.read(Request(tmp_path, options=fhir.Options()))
        return [events.to_pylist() for events in tables.events], tables.dropped

    def convert_and_record(block, index):
        plain_frames.append(frame := plain_observations.convert_plain_observations(block, index))
        return frame

    plain_frames = []
    assert read_export(convert_and_record) == read_export(lambda block, index: None)
    assert sum(frame is None for frame in plain_frames) == 1
    assert sum(len(frame) for frame in plain_frames if frame is not None) > 40
