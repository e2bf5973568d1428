"""No data that occurs, or becomes known, after the cut-off changes an image or a text."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from vitimm_core import Request, Tables
from vitimm_core.config.train import resolve_config
from vitimm_core.data.cohort import Cohort, build_cutoff
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays, read_visible_facts
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import write_dataset
from vitimm_core.modalities.fitted_modality import fit_modality
from vitimm_core.modalities.inputs import CohortInputs, fit_on_samples, load_modalities
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.registry import list_entry_points
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.modalities.slicing import SlicedCharts
from vitimm_core.sources import mimic, synthetic


def write_test_dataset(tables, directory):
    directory.mkdir()
    write_dataset(tables, "test", directory)
    return PreparedDataset.open(directory)


def get_visible_stay(tmp_path, events=(), studies=None, **cutoff_fields):
    tables = Tables(
        pd.DataFrame({"stay_id": ["a"]}),
        pd.DataFrame(events).assign(stay_id="a"),
        studies and pd.DataFrame(studies).assign(stay_id="a", root="here", kind="cxr"),
        roots={"here": tmp_path},
    )
    dataset = write_test_dataset(tables, tmp_path / str(len(list(tmp_path.iterdir()))))
    return next(iter_visible_stays(dataset, [0], Cutoff(**cutoff_fields)))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("raw")
    synthetic.generate(directory, patients=24, seed=3)
    raw_tables = mimic.read(Request(directory, 96.0, options=mimic.Options()))
    chunks = [chunk if isinstance(chunk, pd.DataFrame) else chunk.to_pandas() for chunk in raw_tables.events]
    events = pd.concat([chunk.astype({"stay_id": str}) for chunk in chunks], ignore_index=True)
    string_columns = ["kind", "variable", "code", "unit", "text"]
    studies, rng = raw_tables.studies, np.random.default_rng(0)
    studies = studies.assign(
        text=studies["text"].where(rng.random(len(studies)) < 0.7, ""),
        text_known_hours=studies["hours"] + rng.choice([0, 20, np.nan], len(studies)),
        lvef=rng.choice(["35", "52.5", "60", None], len(studies)),
        grade=rng.choice(["mild", "severe", None], len(studies)),
    )
    # Every tested cut-off sees a study that has a field and no report.
    first_index = studies["hours"][studies["hours"] >= 0].idxmin()
    studies.loc[first_index, ["text", "text_known_hours", "lvef"]] = "", studies["hours"][first_index], "35"
    return replace(raw_tables, events=events.astype(dict.fromkeys(string_columns, object)), studies=studies)


def perturb_future_events(tables, hours, rng):
    """Return `tables` unchanged up to `hours`, with later records changed, removed, added and shuffled."""
    events, studies = tables.events.copy(), tables.studies.copy()
    is_future = (events["hours"] > hours) | (events["known_hours"] > hours)
    events.loc[is_future, "value"] *= rng.uniform(0.5, 2, is_future.sum())
    events.loc[is_future, "text"] = "died"
    is_running = ~is_future & (events["end_hours"] > hours)
    start, end = events.loc[is_running, "hours"], events.loc[is_running, "end_hours"]
    later_end = hours + rng.uniform(0.01, 100, is_running.sum())
    events.loc[is_running, "value"] *= (later_end - start) / (end - start)
    events.loc[is_running, "end_hours"] = later_end
    past_events = events[~is_future & events["end_hours"].isna()]
    added_events = [
        past_events.sample(300, replace=True, random_state=rng).assign(
            hours=np.nextafter(hours, np.inf), known_hours=np.nan
        ),
        past_events.sample(300, replace=True, random_state=rng).assign(known_hours=hours + 0.001),
        past_events.sample(30, random_state=rng).assign(hours=hours + 1, kind="fact", variable="outcome"),
        past_events.sample(30, random_state=rng).assign(hours=hours + 1, variable="Comfort care", code=None),
    ]
    events = pd.concat([events[~is_future | (rng.random(len(events)) < 0.5)], *added_events])

    report_hours = studies["text_known_hours"].fillna(studies["hours"] + 4)
    studies.loc[report_hours > hours, ["text", "lvef", "grade"]] = "The patient has died."
    reassigned = studies.assign(stay_id=rng.permutation(studies["stay_id"].to_numpy()), lvef="died")
    late_studies = [reassigned.assign(hours=hours + 0.5), reassigned.assign(hours=hours - 0.1, known_hours=hours + 0.1)]
    labels = tables.labels.assign(mortality=1 - tables.labels["mortality"])
    return replace(
        tables,
        stays=tables.stays.assign(end_hours=500.0, outcome_hours=499.0),
        events=events.sample(frac=1, random_state=rng),
        studies=pd.concat([studies[studies["hours"] <= hours], *late_studies]).sample(frac=1, random_state=rng),
        labels=labels,
    )


def compute_model_inputs(dataset, hours, preset):
    """Return the stays, and each plugin's images and texts. Fitting here also tests the statistics for leaks."""
    cutoff = Cutoff(hours, hours, facts=tuple(dataset.fact_names))
    stays = list(iter_visible_stays(dataset, range(len(dataset.stays)), cutoff))
    config = resolve_config({"preset": preset, "hours": hours})
    inputs = {}
    for entry_point in list_entry_points():
        modality = Modality.from_config(entry_point.name, config)
        if loaded := [(stay.id, data) for stay in stays if (data := modality.load(stay)) is not None]:
            fitted = fit_modality(modality, loaded.copy, config)
            samples = SampleDataset.from_stays(stays, [modality], [fitted])
            pixels = [
                fitted.rasterize_input(rendered).tobytes()
                for sample in samples
                for images in sample.images.values()
                for rendered in images
            ]
            inputs[entry_point.name] = (pixels, [sample.text for sample in samples])
    return stays, inputs


@pytest.mark.parametrize(("seed", "preset"), [(0, "small"), (1, "paper"), (2, "small"), (3, "small")])
def test_data_after_the_cutoff_changes_no_image_or_text_of_any_plugin(tables, tmp_path, seed, preset):
    rng = np.random.default_rng(seed)
    hours = 48.0 if seed < 2 else float(rng.uniform(12, 60))
    stays, inputs = compute_model_inputs(write_test_dataset(tables, tmp_path / "a"), hours, preset)
    other_dataset = write_test_dataset(perturb_future_events(tables, hours, rng), tmp_path / "b")
    other_stays, other_inputs = compute_model_inputs(other_dataset, hours, preset)

    assert {"clinical", "medications", "ecg", "cxr"} <= inputs.keys()
    assert inputs == other_inputs
    studies = [study for stay in stays for study in stay.studies]
    assert any(isinstance(study.fields.get("lvef"), float) and not study.text for study in studies)
    # The stays are equal too, so this holds for any other plugin.
    for stay, other_stay in zip(stays, other_stays, strict=True):
        assert stay.events.equals(other_stay.events)
        assert (stay.id, stay.studies, stay.facts) == (other_stay.id, other_stay.studies, other_stay.facts)


def copy_stay(tables, stay_id, new_id):
    """Return the tables of the stay `stay_id` alone, under `new_id`."""
    frames = {name: getattr(tables, name) for name in ("stays", "events", "studies", "labels")}
    frames = {name: frame[frame["stay_id"].astype(str) == stay_id] for name, frame in frames.items()}
    return replace(tables, **{name: frame.assign(stay_id=new_id) for name, frame in frames.items()})


@pytest.mark.parametrize(("seed", "lookback"), [(0, 24.0), (1, 100.0)])
def test_at_every_cutoff_of_a_stay_later_data_changes_no_input_on_either_path(tables, tmp_path, seed, lookback):
    rng = np.random.default_rng(seed)
    hours = np.sort(np.r_[np.arange(12.0, 49, 12), rng.uniform(12, 48, 3)])
    events, studies = tables.events, tables.studies.astype({"stay_id": str})
    stay_ids = set(events["stay_id"][events["end_hours"].between(14, 48)])
    for kind in ("ecg", "cxr"):
        stay_ids &= set(studies["stay_id"][studies["hours"].between(0, 36) & (studies["kind"] == kind)])
    stay_id = sorted(stay_ids)[seed]
    # Copy `index` of the stay has another future after `hours[index]`, and the last copy has the true one.
    copies = [copy_stay(tables, stay_id, str(index)) for index in range(len(hours) + 1)]
    copies[:-1] = [perturb_future_events(copy, hour, rng) for copy, hour in zip(copies, hours, strict=False)]
    frames = {name: pd.concat([getattr(copy, name) for copy in copies]) for name in ("stays", "events", "studies")}
    dataset = write_test_dataset(replace(tables, **frames, labels=None), tmp_path / "data")
    rows = np.repeat(np.arange(len(copies)), len(hours))
    cohort = Cohort.from_dataset(dataset).expand_stays("Samples", rows, np.tile(hours, len(copies)))
    config = resolve_config({"hours": 12, "every": 1, "lookback": lookback, "workers": 0})
    cutoff, is_true_stay = build_cutoff(config, dataset.fact_names), rows == len(hours)

    def compute_inputs(modality):
        (loaded,) = load_modalities([modality], cohort, cutoff, 0)
        fitted = fit_on_samples(loaded, cohort, cutoff, is_true_stay, config, None)
        samples = CohortInputs.build(cohort, cutoff, [loaded], [fitted], 0).samples
        inputs = [
            (
                [fitted.rasterize_input(image).tobytes() for image in sample.images.get(modality.name, [])],
                sample.text,
                sample.facts,
            )
            for sample in samples
        ]
        return inputs, isinstance(samples.all_images[modality.name], SlicedCharts)

    for name in ("clinical", "medications", "ecg", "cxr"):
        modality = Modality.from_config(name, config)
        inputs, is_sliced = compute_inputs(modality)
        expected = inputs[-len(hours) :]
        assert is_sliced == (name == "clinical") and any(images for images, _, _ in expected)
        for index in range(len(hours)):
            assert inputs[index * len(hours) :][: index + 1] == expected[: index + 1], (name, hours[index])
        assert inputs[: len(hours)] != expected
        if is_sliced:
            modality.is_sliceable = False
            assert compute_inputs(modality) == (inputs, False)


def test_data_before_the_cutoff_changes_the_images(tables, tmp_path):
    events = tables.events.assign(value=tables.events["value"] * np.where(tables.events["hours"] > 40, 1.05, 1))
    inputs = compute_model_inputs(write_test_dataset(tables, tmp_path / "a"), 48.0, "small")[1]
    changed_dataset = write_test_dataset(replace(tables, events=events), tmp_path / "b")
    changed_inputs = compute_model_inputs(changed_dataset, 48.0, "small")[1]
    assert inputs["clinical"] != changed_inputs["clinical"]


def test_the_cutoff_is_inclusive(tmp_path):
    events = {"variable": "x", "hours": [48, 48 + 1 / 3.6e9], "value": [1.0, 2.0]}
    assert get_visible_stay(tmp_path, events).events["value"].tolist() == [1]


def test_a_result_is_visible_from_its_result_time_unless_known_is_charttime(tmp_path):
    events = {"variable": ["Lactate"], "hours": [47.0], "known_hours": [50.0], "value": [9.0]}
    assert get_visible_stay(tmp_path, events).events.empty
    assert get_visible_stay(tmp_path, events, known="charttime").events["value"].tolist() == [9]


def test_an_infusion_is_clipped_and_prorated(tmp_path):
    events = {"variable": ["Propofol"], "hours": [46.0], "end_hours": [54.0], "value": [800.0]}
    assert get_visible_stay(tmp_path, events).events[["end_hours", "value"]].to_numpy().tolist() == [[48, 200]]


def test_discharge_diagnoses_are_visible_only_when_that_leak_is_allowed(tmp_path):
    events = {"variable": ["Cardiac arrest", "x"], "kind": ["diagnosis", None], "hours": [np.inf, 60]}
    assert get_visible_stay(tmp_path, events, known="charttime").events.empty
    leaked = get_visible_stay(tmp_path, events, leaked_kinds=("diagnosis",)).events
    assert leaked[["variable", "hours"]].to_numpy().tolist() == [["Cardiac arrest", 48]]


def test_a_study_and_its_report_become_visible_at_their_own_times(tmp_path):
    studies = {"path": ["a", "b", "c"], "hours": [10.0, 45.0, 60.0], "text": ["early", "unwritten", "late"]}
    stay = get_visible_stay(tmp_path, studies=studies)
    assert [(study.hours, study.text) for study in stay.studies] == [(10, "early"), (45, "")]
    assert get_visible_stay(tmp_path, studies=studies, report_delay=3).last_study("cxr").text == "unwritten"
    assert get_visible_stay(tmp_path, studies=studies, hours=9).last_study("cxr") is None


@pytest.mark.parametrize("text", ["", "A report."])
def test_a_study_field_becomes_visible_with_the_report(tmp_path, text):
    studies = {"path": list("abc"), "hours": [10.0, 20.0, 45.0], "text_known_hours": [48, 48.1, None], "lvef": 55}
    for report_delay, last_fields in ((4, {}), (3, {"lvef": 55})):
        stay = get_visible_stay(tmp_path, studies=studies | {"text": text}, report_delay=report_delay)
        assert [study.fields for study in stay.studies] == [{"lvef": 55}, {}, last_fields]


def test_stays_that_ended_or_had_their_outcome_are_excluded_and_counted(tmp_path):
    stays = pd.DataFrame(
        {"stay_id": list("abcd"), "end_hours": [47.9, 48, None, 90], "outcome_hours": [None, None, 49, 48]}
    )
    cohort = Cohort.select_eligible_stays(write_test_dataset(Tables(stays), tmp_path / "a"), 48)
    assert cohort.stays["stay_id"].tolist() == ["b", "c"]
    assert cohort.flow[1:] == (("ended before hour 48", 1), ("outcome by hour 48", 1))


def test_the_first_fact_event_and_the_latest_update_count_at_each_cutoff(tmp_path):
    kinds, names = ["fact"] * 2 + ["fact_update"] * 2, ["weight"] * 2 + ["age"] * 2
    events = pd.DataFrame({"kind": kinds, "variable": names, "hours": [2, 5, 0, 5], "value": [80, 90, 60, 61]})
    dataset = write_test_dataset(Tables(pd.DataFrame({"stay_id": ["a"]}), events.assign(stay_id="a")), tmp_path / "a")
    arguments = dataset, np.zeros(3, int), Cutoff(1, 1, is_sliding=True), np.array([1, 4, 9])
    expected_facts = [{"age": 60}, {"age": 60, "weight": 80}, {"age": 61, "weight": 80}]
    assert [stay.facts for stay in iter_visible_stays(*arguments)] == expected_facts
    assert read_visible_facts(*arguments) == (expected_facts, {"Events seen": 4})
