"""`--labels` with a `time` column: a sample for each row, on any source."""

import numpy as np
import pandas as pd
import pytest
from sources.minimal_mimic import write_minimal_mimic
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.reading import OpenQuestionsError
from vitimm_core.sources.preparation import CommandContext, DataSpec, UserAnswers, open_data
from vitimm_core.tasks.sample_index import build_sample_index

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

STAYS = pd.DataFrame(
    {
        "stay_id": ["a", "b", "c"],
        "patient_id": ["p", "p", "q"],
        "start": ["2024-03-01 08:00", "2024-03-10 08:00", "2024-03-01 12:00"],
        "end": ["2024-03-04 08:00", "2024-03-13 08:00", "2024-03-04 12:00"],
    }
)
EVENTS = pd.DataFrame({"stay_id": list("abc"), "time": STAYS["start"], "variable": "HR", "value": 80})


def open_with_labels(command="preview", settings=None, **arguments):
    context = CommandContext(command, TrainConfig.from_settings(**(settings or {})))
    spec_values = {name: arguments.pop(name) for name in ("answers", "columns") if name in arguments}
    data = {"stays": STAYS, "events": EVENTS}
    return open_data(DataSpec(data, labels=pd.DataFrame(arguments), context=context, **spec_values))


def list_samples(dataset, *columns):
    return dataset.timed_labels[["stay_id", "hours", *columns]].to_numpy().tolist()


@pytest.mark.parametrize("header", ["time", "hours", "Prediction Time"])
def test_each_distinct_row_of_a_known_stay_is_a_sample(header):
    dataset = open_with_labels(stay_id=list("baaax"), **{header: [3, 7.5, 2, 2, 1]}, aki=[1, 1, 0, 0, 1])
    assert list_samples(dataset, "aki") == [["a", 2, 0], ["a", 7.5, 1], ["b", 3, 1]]
    assert dataset.manifest.default_task == ["aki"]
    assert dataset.manifest.dropped == {"duplicate labels": 1, "labels of stays that are not listed": 1}


def test_a_patient_id_and_a_timestamp_select_the_stay_and_outside_times_are_counted():
    times = ["2024-03-02 09:30", "2024-03-10 08:00", "2024-03-05 08:00", "2024-02-28 12:00"]
    dataset = open_with_labels(patient_id=list("pppq"), time=times, aki=[0, 1, 0, 1])
    assert list_samples(dataset) == [["a", 25.5], ["a", 96], ["b", 0], ["c", -48]]
    cohort = build_sample_index(dataset, TrainConfig.from_settings(label_times=True, hours=0))
    assert cohort.hours.tolist() == [25.5, 0]
    assert {reason: count for reason, count, _ in cohort.sample_flow[1:]} == {
        "before hour 0": 1,
        "after the end of the stay": 1,
    }


def test_a_date_without_a_time_is_the_start_of_its_day():
    assert list_samples(open_with_labels(stay_id=["a"], time=["2024-03-02"], aki=[1])) == [["a", 16]]


def test_a_row_at_or_after_its_outcome_time_is_dropped():
    dataset = open_with_labels(stay_id=list("aaa"), time=[1, 5, 9], outcome_time=[5, 5, 20], aki=1)
    assert list_samples(dataset) == [["a", 1], ["a", 9]]


def test_a_column_named_hours_is_the_label_if_label_names_it():
    dataset = open_with_labels(settings={"label": "hours"}, stay_id=["a", "b"], hours=[30, 40])
    assert dataset.timed_labels is None
    assert dataset.get_column("hours").tolist()[:2] == [30, 40]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"stay_id": ["a", "a"], "time": [2, 2], "aki": [0, 1]}, "row 2.*two labels"),
        ({"stay_id": ["a", "b"], "time": [2, None], "aki": [1, 0]}, "labels.outcome_time=time"),
        ({"stay_id": ["a", "b"], "time": [2, np.inf], "aki": [1, 0]}, "row 2"),
        ({"subject_id": ["p"], "time": [2], "aki": [1]}, "several stays"),
        ({"stay_id": ["x"], "time": [2], "aki": [1]}, "matches none"),
        ({"stay_id": ["a"], "time": ["02/03/2024 10:00"], "aki": [1]}, "--date-order"),
        ({"stay_id": ["a", "b"], "time": [600, 1200], "aki": [1, 0]}, "--time-unit time=minutes"),
        ({"stay_id": ["a", "a"], "at": ["2024-03-02 10:00", "2024-03-03 10:00"], "aki": [1, 0]}, "labels.time=at"),
    ],
)
def test_an_invalid_or_ambiguous_table_is_refused_with_its_fix(columns, message):
    with pytest.raises(UserError, match=message):
        open_with_labels(**columns)


def test_the_answers_about_times_and_classes_apply_to_timed_labels():
    columns = {"stay_id": list("aabb"), "offset": [60, 120, 60, 90], "course": ["Poor", "Good", "Good", "Inconnu"]}
    arguments = {"command": "train", "columns": {"labels.time": "offset"}, **columns}
    with pytest.raises(OpenQuestionsError, match="--positive-class Poor"):
        open_with_labels(answers=UserAnswers(time_unit=("minutes",)), **arguments)
    dataset = open_with_labels(answers=UserAnswers(time_unit=("minutes",), positive_class=("Poor",)), **arguments)
    assert dataset.timed_labels["hours"].tolist() == [1, 2, 1, 1.5]
    assert dataset.timed_labels["course"].isna().tolist() == [False, False, False, True]


def test_several_timed_columns_need_a_label():
    with pytest.raises(OpenQuestionsError, match="--label aki"):
        open_with_labels("train", stay_id=["a", "b"], time=2, aki=[0, 1], sepsis=[1, 0])


def test_prepare_stores_the_timed_labels_of_a_published_source(tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("subject_id,time,aki\n10000001,2156-01-02 06:00,1\n10000001,2156-01-04,0\n")
    vitimm_core.prepare(write_minimal_mimic(tmp_path / "raw"), labels=tmp_path / "labels.csv", out=tmp_path / "first")
    assert "2  samples" in capsys.readouterr().out
    vitimm_core.prepare(tmp_path / "first", out=tmp_path / "second")
    assert list_samples(open_data(DataSpec(tmp_path / "second")), "aki") == [["31", 30, 1], ["31", 72, 0]]


@pytest.fixture(scope="module")
def planted_data():
    """Tables in which the label at a time is whether the last value by then is high."""
    rng, stay_ids = np.random.default_rng(0), [f"s{index}" for index in range(60)]
    events = pd.DataFrame({"stay_id": np.repeat(stay_ids, 5), "time": np.tile([1, 21, 41, 61, 81], 60)})
    events = events.assign(variable="Marker", value=rng.normal(10, 2, len(events)))
    labels = events[["stay_id", "time"]].assign(high=(events["value"] > 10).astype(int))
    return {"stays": pd.DataFrame({"stay_id": stay_ids, "end": 90}), "events": events}, labels


def test_a_run_trains_predicts_and_evaluates_at_the_times_of_the_labels(planted_data, tmp_path):
    data, labels = planted_data
    run = vitimm_core.train(data, labels=labels, modality="clinical", model="trees", lookback=10, out=tmp_path / "run")
    assert run.metrics["test"]["auroc"] > 0.95
    times = pd.DataFrame({"stay_id": ["s1", "s1", "s2"], "time": [21, 61, 41]})
    predictions = vitimm_core.predict(run, data, labels=times)
    expected = times.rename(columns={"time": "hours"}).merge(pd.read_csv(run.folder / "predictions.csv"))
    assert predictions["probability"].tolist() == pytest.approx(expected["probability"].tolist(), abs=1e-5)
    metrics = vitimm_core.evaluate(run, data, labels=labels, out=tmp_path / "evaluation")
    assert metrics["test"]["auroc"] == pytest.approx(run.metrics["test"]["auroc"])


@pytest.mark.parametrize("every", [20, None])
def test_a_run_scores_given_times_only_if_it_was_trained_for_them(planted_data, tmp_path, every):
    data, _ = planted_data
    data = data | {"stays": data["stays"].assign(died=[0, 1] * 30)}
    run = vitimm_core.train(data, modality="clinical", model="trees", every=every, out=tmp_path / "run")
    times = pd.DataFrame({"stay_id": "s1", "time": [3, 33, 85]})
    if every:
        assert vitimm_core.predict(run, data, labels=times)["hours"].tolist() == [33]
    else:
        with pytest.raises(UserError, match="hour 48 only"):
            vitimm_core.predict(run, data, labels=times)
        assert len(vitimm_core.predict(run, data, labels=times.head(1).assign(time=48))) == 1
