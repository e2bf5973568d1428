"""A study that `load` has decoded is reused for another cohort or cut-off, unless the result could differ."""

import numpy as np
import pandas as pd
import pytest
from loose_plugins import format_hook, write_plugin_file
from synthetic_data import write_cohort

from vitimm_core.data.cutoff import Cutoff
from vitimm_core.modalities.loading import LoadedModality
from vitimm_core.modalities.modality import Modality
from vitimm_core.sources.preparation import DataSpec, open_data

STAY_COUNT = 60


@pytest.fixture
def load_scans(tmp_path, monkeypatch):
    """A function that loads some stays, and returns their data, the ids that `load` was called on, and the result.

    Each stay has a scan and an event at hour 1, and another event at hour 30. Stay 0 also has a scan at hour 30.
    """
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path / "cache"))
    stays = pd.DataFrame({"stay_id": range(STAY_COUNT), "age": 50})
    studies = pd.DataFrame({"stay_id": [*range(STAY_COUNT), 0], "kind": "scan", "time": [1] * STAY_COUNT + [30]})
    studies["path"] = [f"{tmp_path}/{index}.txt" for index in studies.index]
    for index in studies.index:
        (tmp_path / f"{index}.txt").write_text(f"scan {index}")
    events = stays[["stay_id"]].merge(pd.DataFrame({"time": [1, 30], "variable": "Lactate", "value": 2}), how="cross")
    dataset = open_data(
        DataSpec(write_cohort({"stays": stays, "studies": studies, "events": events}, tmp_path / "icu"))
    )
    call_log = tmp_path / "calls"

    def load(rows, hours=48, expression="None", workers=0, facts=()):
        load_hook = format_hook(
            "load(stay)",
            "import copy, dataclasses",
            f"with open({str(call_log)!r}, 'a') as file: file.write(stay.id + ' ')",
            "stay.count_dropped('artefacts', 2)",
            f"return stay.last_study('scan').path.read_text(), {expression}",
        )
        modality = Modality(write_plugin_file(tmp_path, load_hook, format_hook("describe(data)", "return data[0]")))
        call_log.write_text("")
        loaded = LoadedModality.build(modality, dataset, np.array(rows), Cutoff(hours, hours, facts=facts), workers)
        return [data for _, data in loaded.iter_data(range(len(rows)))], call_log.read_text().split(), loaded

    return load


@pytest.mark.parametrize("workers", [0, 2])
def test_another_cohort_decodes_only_its_new_studies(load_scans, workers):
    load_scans(range(1, STAY_COUNT - 1))
    data, called_ids, loaded = load_scans(range(1, STAY_COUNT), workers=workers)
    assert called_ids == [str(STAY_COUNT - 1)]
    assert data == [(f"scan {index}", None) for index in range(1, STAY_COUNT)]
    assert all(record.dropped_counts == {"artefacts": 2} for record in loaded.store.records)


def test_another_cutoff_decodes_only_the_stays_whose_visible_studies_differ(load_scans):
    assert load_scans([0, 1])[0] == [(f"scan {STAY_COUNT}", None), ("scan 1", None)]
    data, called_ids, loaded = load_scans([0, 1], hours=24)
    assert (data, called_ids) == ([("scan 0", None), ("scan 1", None)], ["0"])
    assert [record.latest_hour for record in loaded.store.records] == [1, 1]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("stay.cutoff", 24),
        ("len(stay.events)", 1),
        ("vars(stay)['window']", 24),
        ("copy.deepcopy(stay).cutoff", 24),
        ("len(dataclasses.replace(stay).events)", 1),
    ],
)
def test_a_hook_that_reads_more_than_studies_is_reused_only_at_the_same_cutoff(load_scans, expression, expected):
    load_scans([1, 2], expression=expression)
    assert load_scans([2, 3], expression=expression)[1] == ["3"]
    assert load_scans([2], hours=24, expression=expression)[:2] == ([("scan 2", expected)], ["2"])


def test_a_hook_that_reads_facts_runs_again_when_they_change(load_scans):
    assert load_scans([1], expression="stay.facts")[0] == [("scan 1", {})]
    assert load_scans([1], expression="stay.facts", facts=("age",))[0] == [("scan 1", {"age": 50})]


def test_only_a_modified_file_is_decoded_again(load_scans, tmp_path):
    load_scans([1, 2])
    (tmp_path / "2.txt").write_text("corrected")
    assert load_scans([1, 2])[:2] == ([("scan 1", None), ("corrected", None)], ["2"])


def test_an_incomplete_cache_entry_is_not_reused(load_scans):
    directory = load_scans([1, 2])[2].store.directory
    next(directory.glob("*.bin")).unlink()
    assert load_scans([1])[:2] == ([("scan 1", None)], ["1"])
