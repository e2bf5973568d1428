"""Whole timelines: one prepared dataset serves every cut-off, and runs of format 1 see what they saw before."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sources.minimal_mimic import OPTIONAL_TABLE_HEADERS, write_minimal_mimic, write_text_file
from sources.source_helpers import get_visible_stay, prepare_with_source
from sources.user_tables import write_tables
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import Tables, UserError
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import write_dataset
from vitimm_core.runs.identities import compute_version_1_signatures
from vitimm_core.sources import mimic
from vitimm_core.sources.preparation import CommandContext, DataSpec, open_data
from vitimm_core.tasks.sample_index import build_sample_index

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"
ADDED_ROWS = {
    "chartevents": ["31,2155-12-31 22:00:00,,220045,70,70,bpm"],
    "outputevents": ["31,2156-01-01 00:30:00,2156-01-01 00:45:00,226559,150,ml"],
    "procedureevents": ["31,2156-01-02 00:00:00,2156-01-04 00:00:00,225792,2880,FinishedRunning"],
    "labevents": [
        "10000001,50912,2155-12-26 00:00:00,2155-12-26 01:00:00,___,1.1,mg/dL,",
        "10000001,50912,2155-12-20 00:00:00,,0.9,0.9,mg/dL,",
        "10000001,51003,2156-01-01 03:00:00,,,,ng/mL,<0.01.  CTROPNT > 0.10 NG/ML SUGGESTS ACUTE MI.",
        "10000001,51478,2156-01-01 04:00:00,,NEG,,mg/dL,",
        "10000001,50912,2156-01-02 23:00:00,2156-01-03 01:00:00,3,3,mg/dL,",
    ],
    "d_labitems": ["50912,Creatinine,Blood", "51003,Troponin T,Blood", "51478,Glucose,Urine"],
    "microbiologyevents": [
        "10000001,1,2156-01-01 00:00:00,2156-01-01 06:00:00,SPUTUM,GRAM STAIN",
        "10000001,1,2156-01-01 00:00:00,2156-01-01 06:00:00,SPUTUM,RESPIRATORY CULTURE",
        "10000001,2,2156-01-01 00:00:00,,URINE,URINE CULTURE",
        "10000001,3,2156-01-01 00:00:00,2156-01-01 07:00:00,MRSA SCREEN,MRSA SCREEN",
    ],
}
WINDOWED_SOURCE = """
import pandas as pd
from vitimm_core import Tables
def read(request):
    return Tables(pd.DataFrame({"stay_id": ["a"], "end_hours": 100}), horizon=request.hours)
"""


@pytest.fixture(scope="module")
def extended_dataset(tmp_path_factory):
    directory = write_minimal_mimic(tmp_path_factory.mktemp("raw"), **ADDED_ROWS)
    dose = "31,2156-01-02 22:00:00,2156-01-03 06:00:00,221906,8,mg,71,Stopped,0.2,mcg/kg/min"
    write_text_file(
        directory / "icu/inputevents.csv", f"{OPTIONAL_TABLE_HEADERS['icu/inputevents']},rate,rateuom\n{dose}\n"
    )
    return prepare_with_source(mimic, directory, tmp_path_factory.mktemp("prepared"))


def test_mimic_gives_earlier_results_urine_cultures_rates_and_ventilation(extended_dataset):
    events = get_visible_stay(extended_dataset, 31).events.fillna({"value": 0, "end_hours": 0})
    assert events[["kind", "code", "hours", "end_hours", "value", "text"]].to_numpy().tolist() == [
        ["measurement", "mimic/50912", -144, 0, 1.1, ""],
        ["measurement", "mimic/220045", -2, 0, 70, ""],
        ["measurement", "mimic/226559", 0.5, 0, 150, ""],
        ["measurement", "mimic/220045", 1, 0, 80, ""],
        ["measurement", "mimic/51003", 3, 0, 0, "<0.01"],
        ["measurement", "mimic/51478", 4, 0, 0, "NEG"],
        ["procedure", "mimic/culture", 6, 0, 1, "SPUTUM"],
        ["procedure", "mimic/225792", 24, 48, 0, ""],
        ["procedure", "mimic/culture", 24, 0, 1, "URINE"],
        ["rate", "mimic/221906", 46, 48, 0.2, ""],
        ["medication", "mimic/221906", 46, 48, 2, ""],
    ]
    assert {"urine_output", "mechanical_ventilation", "culture", "creatinine"} <= set(events["concept"])
    assert "Glucose (urine)" in set(events["variable"])


def test_a_run_of_format_1_sees_and_hashes_only_the_events_that_it_read(extended_dataset, tmp_path):
    events = get_visible_stay(extended_dataset, 31, is_legacy=True).events
    assert events[["code", "value"]].to_numpy().tolist() == [["mimic/220045", 80], ["mimic/221906", 2]]
    minimal_dataset = prepare_with_source(mimic, write_minimal_mimic(tmp_path / "raw"), tmp_path)
    expected = compute_version_1_signatures(Cohort.from_dataset(minimal_dataset), Cutoff())
    for cutoff in (Cutoff(), Cutoff(hours=0, is_sliding=True)):
        assert compute_version_1_signatures(Cohort.from_dataset(extended_dataset), cutoff) == expected


def test_a_stored_run_predicts_the_same_and_knows_its_patients_in_a_longer_timeline(tmp_path):
    """The patients have new ids, so only the signatures of their data can identify them."""
    old = PreparedDataset.open(FORMAT_1_DIRECTORY / "dataset")
    events = pd.read_parquet(old.directory / "events").astype({"variable": str, "code": object})
    events["stay_id"] = "new-" + old.stays["stay_id"].to_numpy(object)[events["stay"]]
    added = [events.assign(hours=events["hours"] - 100), events.assign(hours=0.0, code="mimic/226559", value=7.0)]
    stays, studies, labels = (
        table.assign(**{name: "new-" + table[name] for name in ("stay_id", "subject_id") if name in table})
        for table in (old.stays, old.studies, old.labels)
    )
    roots = dict.fromkeys(old.manifest.roots, FORMAT_1_DIRECTORY / "films")
    tables = Tables(
        stays, [events, *added], studies, labels.assign(days=1.5), roots=roots, added_codes=["mimic/226559"]
    )
    write_dataset(tables, "mimic", tmp_path)
    run = vitimm_core.Run(FORMAT_1_DIRECTORY / "runs/regression")
    expected = pd.read_csv(run.folder / "predictions.csv")["prediction"]
    assert vitimm_core.predict(run, tmp_path)["prediction"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    metrics = vitimm_core.evaluate(run, tmp_path, out=tmp_path / "evaluation")
    assert metrics["test"]["stays"] == run.metrics["test"]["stays"]


@pytest.mark.parametrize("write_data", [write_minimal_mimic, write_tables])
def test_one_cached_dataset_serves_every_cutoff(tmp_path, write_data):
    directory = write_data(tmp_path)
    assert len({open_data(DataSpec(directory, hours)).directory for hours in (0, 6, 48, 72)}) == 1


def test_a_source_that_keeps_a_window_is_asked_for_the_last_cutoff(tmp_path):
    (tmp_path / "mine.py").write_text(WINDOWED_SOURCE)
    config = TrainConfig.from_settings(hours=24, every=24)
    dataset = open_data(DataSpec(tmp_path, 24, source=str(tmp_path / "mine.py"), context=CommandContext(config=config)))
    assert build_sample_index(dataset, config).hours.tolist() == [24, 48, 72, 96]
    labels = pd.DataFrame({"stay_id": ["a"], "time": [90]})
    assert open_data(DataSpec(tmp_path, source=str(tmp_path / "mine.py"), labels=labels)).manifest.horizon > 90


@pytest.mark.parametrize("source", ["mimic", "physionet2012"])
def test_a_dataset_of_format_1_has_no_cutoff_beyond_its_horizon(tmp_path, source):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "dataset", tmp_path / "dataset")
    manifest = json.loads((directory / "dataset.json").read_text()) | {"source": source, "horizon": 48}
    (directory / "dataset.json").write_text(json.dumps(manifest))
    dataset = PreparedDataset.open(directory)
    dataset.stays["end_hours"] = 100.0 if source == "mimic" else float("nan")
    cohort = build_sample_index(dataset, TrainConfig.from_settings(hours=24, every=24))
    assert cohort.hours.tolist() == [24, 48] * len(dataset.stays)
    excluded_counts = {"after hour 48, the last that the data holds": 2 * len(dataset.stays)}
    assert {reason: count for reason, count, _ in cohort.sample_flow[1:]} == (
        excluded_counts if source == "mimic" else {}
    )
    with pytest.raises(UserError, match="only the first 48 hours"):
        build_sample_index(dataset, TrainConfig.from_settings(hours=49))
