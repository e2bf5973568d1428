from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from sources.source_helpers import get_visible_stay, prepare_with_source
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.data.cohort import Cohort, build_cutoff
from vitimm_core.data.cutoff import iter_visible_stays
from vitimm_core.errors import UserError
from vitimm_core.sources import meds, mimic
from vitimm_core.sources.preparation import DataSpec, open_data, prepare_data
from vitimm_core.tasks.sample_index import build_sample_index

PREDICTION_TIME = datetime(2150, 1, 3, 8)
SAMPLE_ID = "1@2150-01-03T08:00:00"


def compute_time(hours):
    """Return the time `hours` after the start of the 48-hour window that ends at `PREDICTION_TIME`."""
    return PREDICTION_TIME + timedelta(hours=hours - 48)


def make_row(time, code, value=None, **extra_columns):
    return {"subject_id": 1, "time": time, "code": code, "numeric_value": value} | extra_columns


def write_meds(tmp_path, rows, labels=None):
    for name in ("data/train", "metadata", "task"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    pl.DataFrame(rows).write_parquet(tmp_path / "data/train/0.parquet")
    labels = labels or [{"subject_id": 1, "prediction_time": PREDICTION_TIME, "boolean_value": True}]
    pl.DataFrame(labels).write_parquet(tmp_path / "task/0.parquet")
    return tmp_path


def prepare_meds(tmp_path, rows, labels=None, **options):
    """Return a stay for each label, as for a run whose window starts at hour 0."""
    return prepare_with_source(meds, write_meds(tmp_path, rows, labels), tmp_path, labels=tmp_path / "task", **options)


def list_label_samples(directory, **flags):
    """Return the stay that a plugin receives for each label, as in training."""
    arguments = CommandArguments.parse(data=directory, labels=directory / "task", **flags)
    dataset = open_data(arguments.build_training_data_spec(config := arguments.build_config(), "preview"))
    cohort = build_sample_index(dataset, config := arguments.adapt_config(config, dataset))
    return list(iter_visible_stays(dataset, cohort.rows, build_cutoff(config, dataset.fact_names), cohort.hours))


@pytest.mark.parametrize("history_hours", [1, 1 / 7, 300_000.123])
def test_a_label_sees_its_subjects_record_to_the_microsecond(tmp_path, history_hours):
    rows = [
        make_row(compute_time(48 - history_hours), "FIRST"),
        make_row(PREDICTION_TIME, "HR", 80.1),
        make_row(PREDICTION_TIME + timedelta(microseconds=1), "HR", 90.0),
    ]
    [stay] = list_label_samples(write_meds(tmp_path, rows))
    assert (stay.id, stay.events["value"].dropna().tolist()) == ("1", [80.1])


@pytest.mark.parametrize("flags", [{"hours": 24}, {"lookback": 24}])
def test_labels_are_samples_of_one_record_with_a_look_back_and_an_age(tmp_path, flags):
    rows = [
        make_row(None, "GENDER//F"),
        make_row(None, "BLOOD_GROUP//A"),
        make_row(datetime(2100, 1, 4), "MEDS_BIRTH"),
        *(make_row(compute_time(hours), "HR", float(hours)) for hours in (-9000, 23, 25, 80)),
    ]
    labels = [
        {"subject_id": subject, "prediction_time": compute_time(hours).replace(tzinfo=UTC), "boolean_value": True}
        for subject, hours in [(1, 48), (1, 96), (1, 9000), (2, 48)]
    ]
    stays = list_label_samples(write_meds(tmp_path, rows, labels), **flags)
    assert [stay.facts for stay in stays] == [{"age": age, "sex": "female"} for age in (49, 50, 51)]
    assert [stay.events["value"].dropna().tolist() for stay in stays] == [[25], [80], []]
    assert all("BLOOD_GROUP//A" in set(stay.events["code"]) for stay in stays)


def test_meds_labels_train_and_predict_in_the_schema_of_meds_evaluation(tmp_path, few_boosting_rounds):
    values = np.random.default_rng(0).normal(80, 10, (60, 2))
    keys = [(subject, index, compute_time(100.001 * index + subject)) for subject, index in np.ndindex(60, 2)]
    rows = [make_row(time, "Marker", values[subject, index], subject_id=subject) for subject, index, time in keys]
    labels = pd.DataFrame(rows).rename(columns={"time": "prediction_time"})
    labels = labels[["subject_id", "prediction_time"]].assign(boolean_value=labels["numeric_value"] > 80)
    data = write_meds(tmp_path / "raw", rows, labels.to_dict("records"))
    run = vitimm_core.train(data, labels=data / "task", modality="clinical", model="trees", out=tmp_path / "run")
    assert run.metrics["test"]["auroc"] > 0.95
    vitimm_core.prepare(data, out=tmp_path / "prepared")
    for columns in (list(labels), ["subject_id", "prediction_time"]):
        table = vitimm_core.predict(run, tmp_path / "prepared", labels=labels[columns], out=tmp_path / "out.parquet")
        written = pd.read_parquet(tmp_path / "out.parquet")
        pd.testing.assert_frame_equal(written.iloc[:, :-2], labels[columns])
        assert table["prediction_time"].equals(labels["prediction_time"])


@pytest.mark.parametrize("hours", [48, 1 / 7, 100_000])
def test_the_prediction_time_is_inclusive_to_the_microsecond(tmp_path, hours):
    rows = [make_row(PREDICTION_TIME, "HR", 80.1), make_row(PREDICTION_TIME + timedelta(microseconds=1), "HR", 90.0)]
    stay = get_visible_stay(prepare_meds(tmp_path, rows, hours=hours), SAMPLE_ID, hours=hours)
    assert stay.events[["kind", "variable", "value"]].to_numpy().tolist() == [["measurement", "HR", 80.1]]


def test_each_label_has_its_own_window_and_age(tmp_path):
    rows = [
        make_row(None, "GENDER//F"),
        make_row(datetime(2100, 1, 4), "MEDS_BIRTH"),
        make_row(compute_time(10), "HR", 1.0),
    ]
    labels = [
        {"subject_id": subject, "prediction_time": compute_time(hours), "categorical_value": value}
        for subject, hours, value in [(1, 48, "a"), (1, 96, "b"), (2, 48, "a")]
    ]
    dataset = prepare_meds(tmp_path, [*rows, make_row(compute_time(60), "HR", 2.0)], labels)
    first, second = get_visible_stay(dataset, SAMPLE_ID), get_visible_stay(dataset, "1@2150-01-05T08:00:00")
    assert (first.facts, second.facts["age"]) == ({"age": 49, "sex": "female"}, 50)
    assert (first.events["hours"].tolist(), second.events["hours"].tolist()) == ([10], [12])
    assert dataset.get_column("label").tolist() == ["a", "b", "a"]
    assert dataset.stays["excluded"].tolist() == ["", "", "subject not in the data"]


def test_both_lab_code_formats_map_to_one_code(tmp_path):
    rows = [
        make_row(compute_time(1), "LAB//50971//mEq/L", 4.1),
        make_row(compute_time(2), "LAB//RESULT//50971//mEq/L", 4.2),
    ]
    events = get_visible_stay(prepare_meds(tmp_path, rows), SAMPLE_ID).events
    assert events[["code", "unit"]].to_numpy().tolist() == [["mimic/50971", "mEq/L"]] * 2


@pytest.mark.parametrize(("order_id", "expected_doses"), [(7, [[46, 48, 0.1], [46, 48, 2.0]]), (None, [])])
def test_a_running_infusion_is_prorated_at_the_prediction_time(tmp_path, order_id, expected_doses):
    for end in (50, 70):
        rows = [
            make_row(compute_time(46), "INFUSION_START//221906", 0.1, order_id=order_id, unit="mcg/kg/min"),
            make_row(compute_time(end), "INFUSION_END//221906", end - 46.0, order_id=order_id, unit="mg"),
        ]
        events = get_visible_stay(prepare_meds(tmp_path, rows), SAMPLE_ID).events
        assert events[["hours", "end_hours", "value"]].to_numpy().tolist() == expected_doses


def test_date_only_rows_and_billing_codes_are_withheld_until_known(tmp_path):
    rows = [
        make_row(compute_time(-900), "DIAGNOSIS//ICD//9//4280"),
        make_row(datetime(2150, 1, 2), "PROCEDURE//ICD//9//7094"),
        make_row(datetime(2150, 1, 3), "Weight (Lbs)", 150.0),
        make_row(datetime(2150, 1, 3), "MEDS_DEATH"),
        make_row(compute_time(60), "HOSPITAL_DISCHARGE//DIED"),
        make_row(compute_time(60), "DIAGNOSIS//ICD//9//78552"),
    ]
    events = get_visible_stay(prepare_meds(tmp_path, rows), SAMPLE_ID).events
    assert events[["kind", "code"]].to_numpy().tolist() == [["diagnosis", "DIAGNOSIS//ICD//9//4280"]]


def test_invalid_data_and_labels_raise_specific_errors(tmp_path):
    rows = [make_row(PREDICTION_TIME, "HR", 1.0)]
    with pytest.raises(UserError, match=r"no ICU_ADMISSION.*--labels"):
        prepare_with_source(meds, write_meds(tmp_path, rows), tmp_path, timeline="icu")
    with pytest.raises(UserError, match="two labels"):
        prepare_meds(
            tmp_path,
            rows,
            [{"subject_id": 1, "prediction_time": PREDICTION_TIME, "integer_value": value} for value in (0, 1)],
        )
    with pytest.raises(UserError, match="no column prediction_time"):
        prepare_meds(tmp_path, rows, [{"subject_id": 1, "time": PREDICTION_TIME}])
    with pytest.raises(UserError, match="requires a timestamp"):
        prepare_meds(tmp_path, [make_row("X", "HR", 1.0)])
    (tmp_path / "data/train/0.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(UserError, match=r"0\.parquet: it is not valid"):
        prepare_with_source(meds, tmp_path, tmp_path)


def test_the_meds_demo_agrees_with_the_raw_demo(real_data, tmp_path):
    assert meds.recognise(real_data / "mimic-iv-demo-meds") and not meds.recognise(real_data / "mimic-iv-demo")
    meds_dataset = prepare_with_source(meds, real_data / "mimic-iv-demo-meds", tmp_path)
    mimic_dataset = prepare_with_source(mimic, real_data / "mimic-iv-demo", tmp_path)
    assert meds_dataset.get_column("mortality").tolist() == mimic_dataset.get_column("mortality").tolist()
    end_differences = mimic_dataset.stays["end_hours"] - meds_dataset.stays["end_hours"]
    assert end_differences.min() == 0 == end_differences.quantile(0.8)  # a few leave the hospital before the ICU
    assert meds_dataset.stays.groupby("split")["subject_id"].nunique().to_dict() == {"train": 80, "val": 10, "test": 10}
    for index in mimic_dataset.stays.index[
        (mimic_dataset.stays["excluded"] == "") & (mimic_dataset.stays["end_hours"] >= 48)
    ][:8]:
        stays = [
            get_visible_stay(dataset, dataset.stays["stay_id"][index]) for dataset in (meds_dataset, mimic_dataset)
        ]
        expected = stays[1].events.query("kind != 'diagnosis' and value == value and code != 'mimic/culture'")
        actual = stays[0].events[stays[0].events["code"].str.startswith("mimic/")].dropna(subset="value")
        actual, expected = (
            events[events["hours"].between(0, 36) & (events["kind"] != "rate")] for events in (actual, expected)
        )
        columns = ["code", "hours", "end_hours", "value"]
        actual, expected = (events[columns].sort_values(columns, ignore_index=True) for events in (actual, expected))
        assert len(expected) > 300
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-6)
        is_point_event = expected["end_hours"].isna()
        pd.testing.assert_frame_equal(actual[is_point_event], expected[is_point_event], check_exact=True)


def test_predictions_have_the_schema_of_meds_evaluation(tmp_path):
    stays = pd.DataFrame({"subject_id": ["1", "2", "3"], "start": pd.to_datetime([compute_time(0)] * 3)})
    path = tmp_path / "predictions.parquet"
    meds.write_predictions(stays, 48, np.array([1, np.nan, 0]), np.array([0.25, 0.5, 0.75]), 0.5, path)
    table = pq.read_table(path)
    assert [str(dtype) for dtype in table.schema.types] == ["int64", "timestamp[us]", "bool", "bool", "float"]
    assert [tuple(record.values()) for record in table.to_pylist()] == [
        (1, PREDICTION_TIME, True, False, 0.25),
        (3, PREDICTION_TIME, False, True, 0.75),
    ]
    with pytest.raises(UserError, match="integer subject ids"):
        meds.write_predictions(stays.assign(subject_id="007"), 48, np.ones(3), np.ones(3), 0.5, path)


def test_a_stay_discharged_from_hospital_before_the_cutoff_is_excluded(tmp_path):
    rows = [make_row(compute_time(0), "ICU_ADMISSION//MICU"), make_row(compute_time(30), "HOSPITAL_DISCHARGE//HOME")]
    for end in ([], [make_row(compute_time(50), "ICU_DISCHARGE//MICU")]):
        dataset = prepare_with_source(meds, write_meds(tmp_path, rows + end), tmp_path)
        assert Cohort.select_eligible_stays(dataset, 48).flow[1:] == (("ended before hour 48", 1),)


def test_a_time_zone_is_refused_and_rows_without_a_code_are_counted(tmp_path):
    zoned_time = PREDICTION_TIME.replace(tzinfo=ZoneInfo("America/New_York"))
    with pytest.raises(UserError, match="America/New_York"):
        prepare_meds(
            tmp_path, [make_row(compute_time(50), "HR", 1.0)], [{"subject_id": 1, "prediction_time": zoned_time}]
        )
    dataset = prepare_meds(tmp_path, [make_row(PREDICTION_TIME, "HR", 1.0), make_row(PREDICTION_TIME, None, 2.0)])
    assert dataset.manifest.dropped == {"rows with no code": 1}


def test_a_prepared_icu_stay_serves_any_cutoff_under_the_id_of_that_time(tmp_path):
    rows = [make_row(compute_time(0), "ICU_ADMISSION//MICU"), make_row(compute_time(60), "HR", 1.0)]
    prepare_data(DataSpec(write_meds(tmp_path / "raw", rows), 24), tmp_path / "out")
    assert get_visible_stay(open_data(DataSpec(tmp_path / "out")), SAMPLE_ID).events["value"].count() == 0
    later_stay = get_visible_stay(open_data(DataSpec(tmp_path / "out", 72)), "1@2150-01-04T08:00:00", hours=72)
    assert later_stay.events["value"].count() == 1


def test_a_procedure_is_an_interval_that_does_not_reveal_its_end(tmp_path):
    for end_rows in ([], [make_row(compute_time(60), "PROCEDURE//END//225792")]):
        rows = [make_row(compute_time(40), "PROCEDURE//START//225792"), *end_rows]
        events = get_visible_stay(prepare_meds(tmp_path, rows), SAMPLE_ID).events.query("kind == 'procedure'")
        assert events[["code", "hours", "end_hours"]].to_numpy().tolist() == [["mimic/225792", 40, 48]]


def test_split_names_are_normalized(tmp_path):
    raw_directory = write_meds(tmp_path, [make_row(PREDICTION_TIME, "HR", 1.0)])
    pl.DataFrame({"subject_id": [1], "split": "Validation"}).write_parquet(
        raw_directory / "metadata/subject_splits.parquet"
    )
    assert prepare_with_source(meds, raw_directory, tmp_path, labels=raw_directory / "task").stays[
        "split"
    ].tolist() == ["val"]


def test_unadministered_and_duplicate_doses_are_dropped(tmp_path):
    codes = ["Heparin//Administered"] * 3 + [
        "Insulin//Not Given",
        "Insulin//Hold Dose",
        "STOP//Heparin",
        "START//Saline",
    ]
    dataset = prepare_meds(tmp_path, [make_row(compute_time(1), f"MEDICATION//{code}") for code in codes])
    assert get_visible_stay(dataset, SAMPLE_ID).events["code"].tolist() == [
        "MEDICATION//Heparin//Administered",
        "MEDICATION//START//Saline",
    ]
    assert dataset.manifest.dropped == {
        "medication rows whose status is stopped or not given": 3,
        "duplicate doses": 2,
    }
