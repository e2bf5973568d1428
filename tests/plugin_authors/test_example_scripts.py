import runpy
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from synthetic_data import get_fast_flags

import vitimm_core

EXAMPLES = Path(__file__).parents[2] / "examples"
FAST_FLAGS = {"epochs": 1, "preset": "small", "set": get_fast_flags()[1::2]}


def load_example(script):
    return runpy.run_path(str(EXAMPLES / script))


def test_ptbxl_labels_and_folds_are_the_published_ones_and_the_report_is_omitted(real_data):
    ptbxl = load_example("ptbxl/ptbxl.py")
    data, labels = ptbxl["build_tables"](real_data / "ptbxl"), ptbxl["LABELS"]
    published = pd.read_csv(real_data / "ptbxl" / "labels_super_class.csv")
    published = published[published[labels].any(axis=1)]
    assert len(data["stays"]) == 1965
    assert (data["stays"][labels].to_numpy() == published[labels].to_numpy()).all()
    assert ((data["stays"]["split"] == "test") == (published["strat_fold"] == 10).to_numpy()).all()
    assert list(data["studies"]) == ["stay_id", "kind", "path"]


def test_ptbxl_trains_and_predicts_with_only_some_records_present(real_data, tmp_path):
    records = tmp_path / "ptbxl" / "records100" / "00000"
    records.mkdir(parents=True)
    for name in ("ptbxl_database.csv", "scp_statements.csv"):
        shutil.copy(real_data / "ptbxl" / name, tmp_path / "ptbxl")
    for file in (real_data / "ptbxl" / "records100" / "00000").glob("001??_lr.*"):
        shutil.copy(file, records)
    ptbxl = load_example("ptbxl/ptbxl.py")
    ptbxl["main"](tmp_path / "ptbxl", tmp_path / "out", **FAST_FLAGS)
    predicted = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert list(predicted) == ["stay_id", *(f"probability_{label}" for label in ptbxl["LABELS"])]
    assert len(predicted) == vitimm_core.Run(tmp_path / "out" / "run").metrics["test"]["stays"]


def test_nih_trains_and_predicts_its_fourteen_findings(real_data, tmp_path):
    nih = load_example("nih_cxr/nih_cxr.py")
    stays = nih["build_tables"](real_data / "nih-cxr")["stays"]
    assert (len(stays), stays["Infiltration"].sum(), stays["Pleural_Thickening"].sum()) == (621, 123, 68)
    nih["main"](real_data / "nih-cxr", tmp_path, **FAST_FLAGS)
    predicted = pd.read_csv(tmp_path / "predictions.csv")
    assert predicted.shape == (vitimm_core.Run(tmp_path / "run").metrics["test"]["stays"], 15)


def test_nih_takes_the_official_test_list_if_it_exists(real_data, tmp_path):
    shutil.copy(real_data / "nih-cxr" / "Data_Entry_2017_v2020.csv", tmp_path)
    for name in ("00000075_000.png", "00000100_000.png"):
        (tmp_path / name).touch()
    (tmp_path / "test_list.txt").write_text("00000100_000.png\n")
    assert load_example("nih_cxr/nih_cxr.py")["build_tables"](tmp_path)["stays"]["split"].tolist() == ["train", "test"]


@pytest.fixture(scope="module")
def meds_output_directory(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("meds")
    load_example("meds/meds_demo.py")["main"](real_data / "mimic-iv-demo-meds", out, **FAST_FLAGS)
    return out


def test_meds_labels_agree_with_the_raw_lengths_of_stay(real_data, meds_output_directory):
    days = pd.read_csv(real_data / "mimic-iv-demo" / "icu" / "icustays.csv.gz")["los"]
    labels = pd.read_parquet(meds_output_directory / "labels")
    assert (len(labels), labels["boolean_value"].sum()) == ((days > 1).sum(), (days > 3).sum())


def test_meds_predictions_are_of_the_held_out_subjects_in_the_evaluators_schema(meds_output_directory):
    predicted = pq.read_table(meds_output_directory / "predictions.parquet")
    held_out = pd.read_parquet(meds_output_directory / "labels" / "held_out.parquet")
    assert predicted.column_names == [*held_out, "predicted_boolean_value", "predicted_boolean_probability"]
    assert sorted(predicted["subject_id"].to_pylist()) == sorted(held_out["subject_id"])
