"""`dataset.json`: its stored keys, its migration, and what a source declares in it."""

import json
from pathlib import Path

import pandas as pd
import pytest

from vitimm_core import Tables, UserError
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import check_label_leakage
from vitimm_core.data.dataset import DatasetManifest, PreparedDataset
from vitimm_core.data.study_files import list_content_files
from vitimm_core.data.writer import write_dataset
from vitimm_core.storage.schemas.dataset import StoredDataset

FORMAT_1_JSON = json.loads((Path(__file__).parent / "formats/1/dataset/dataset.json").read_text())


def load_format_1_manifest(directory, **stored_values):
    (directory / "dataset.json").write_text(json.dumps(FORMAT_1_JSON | stored_values))
    return DatasetManifest.load(directory)


def test_saving_keeps_every_stored_key_and_writes_the_current_format(tmp_path):
    assert DatasetManifest.model_fields.keys() == StoredDataset.model_fields.keys()
    load_format_1_manifest(tmp_path).save(tmp_path)
    assert json.loads((tmp_path / "dataset.json").read_text()).items() >= (FORMAT_1_JSON | {"format": 2}).items()


@pytest.mark.parametrize(
    ("source", "task_name", "expected"),
    [
        ("mimic", "phenotyping", (False, False, {"phenotyping": "diagnosis"})),
        ("physionet2012", "mortality", (True, False, {})),
        ("meds", "mortality", (False, False, {})),
        ("meds", "readmission", (True, True, {})),
    ],
)
def test_format_1_gets_the_declarations_of_its_source(tmp_path, source, task_name, expected):
    manifest = load_format_1_manifest(tmp_path, source=source, tasks={task_name: ["died"]})
    assert (manifest.stays_reach_cutoff, manifest.has_fixed_cutoff, manifest.label_event_kinds) == expected
    assert manifest.header_suffixes == [".hea"]


def test_a_leak_is_refused_only_for_labels_that_are_computed_from_the_leaked_events(tmp_path):
    tasks = {"coding": ["sepsis", "stroke"], "mortality": ["died"]}
    tables = Tables(pd.DataFrame({"stay_id": ["1"]}), tasks=tasks, label_event_kinds={"coding": "diagnosis"})
    write_dataset(tables, "test", tmp_path)
    dataset, leaky_config = PreparedDataset.open(tmp_path), TrainConfig.from_settings(allow_leak="discharge-diagnoses")
    check_label_leakage(dataset, TrainConfig.from_settings(), ["sepsis"])
    check_label_leakage(dataset, leaky_config, ["died"])
    with pytest.raises(UserError, match=r"task 'coding'.*Remove --allow-leak"):
        check_label_leakage(dataset, leaky_config, ["sepsis"])


def test_a_header_stands_for_its_content_files_only_if_its_suffix_is_declared(tmp_path):
    (tmp_path / "scan.idx").write_text("scan\n# comment\nscan.raw 16\n")
    (tmp_path / "scan.raw").touch()
    for name in ("scan", "scan.idx"):
        assert list_content_files(tmp_path / name, [".idx"]) == [tmp_path / "scan.raw"]
    assert list_content_files(tmp_path / "scan.idx", []) == [tmp_path / "scan.idx"]
