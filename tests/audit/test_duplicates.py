"""Detection of the same patient or file under several ids."""

import shutil

import numpy as np
import pandas as pd
import pytest
from audit_helpers import concat_cohorts, make_noise_cohort, read_audit, renumber_stays, train_run
from PIL import Image

import vitimm_core
from vitimm_core import UserError
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.data.study_files import hash_studies
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.sources.preparation import open_data
from vitimm_core.storage.csv import read_csv
from vitimm_core.training.experiment import CohortSelection


def select_cohort(data, **flags):
    arguments = CommandArguments.parse(data=data, **flags)
    dataset = open_data(arguments.build_data_spec(48))
    return CohortSelection.from_dataset(dataset, arguments.build_config({}), [], arguments.load_splits(dataset), [])


def count_groups(frames):
    return select_cohort(frames).duplicates.stays["group"].nunique()


def copy_cohort(frames):
    return renumber_stays(frames, "copy" + frames["stays"]["stay_id"])


def make_radiograph_cohort(directory, image_indices):
    """Stay i has a file of its own, with the pixels of the noise image `image_indices[i]`."""
    stays = make_noise_cohort(len(image_indices))["stays"][["stay_id"]]
    stays["died"] = np.array(image_indices) % 3 == 0
    paths = [str(directory / f"{stay_id}.png") for stay_id in stays["stay_id"]]
    for path, index in zip(paths, image_indices, strict=True):
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (32, 32), np.uint8)).save(path)
    return {"stays": stays, "studies": stays[["stay_id"]].assign(kind="cxr", path=paths)}


def test_equal_series_share_a_split_and_a_fold_and_are_counted(tmp_path, capsys):
    frames = make_noise_cohort(200)
    run = train_run(concat_cohorts(frames, copy_cohort(frames)), tmp_path / "run")
    stays = read_evaluation_result(run.folder).stays
    assert (stays.groupby(stays["stay_id"].str.removeprefix("copy"))[["split", "group"]].nunique() == 1).all(axis=None)
    assert "400 stays are duplicates" in capsys.readouterr().out
    assert read_audit(run.folder)["Stays with the same series as another patient"] == "400"
    # Folds that separated the copies would reward memorizing them.
    training = read_csv(run.folder / "predictions.csv").query("split == 'train'")
    assert training["probability"].std() < 0.1
    assert run.metrics["test"]["auroc"] < 0.7


@pytest.mark.parametrize(
    "change_events",
    [
        lambda events: events.sample(frac=1, random_state=0),
        lambda events: events.assign(time=events["time"] + 0.5),
        lambda events: events.assign(variable=events["variable"] + " (new)"),
        lambda events: events[events["time"] < 42],
        lambda events: pd.concat([events, events.assign(variable="Urine", value=events["value"].to_numpy()[::-1])]),
    ],
    ids=["shuffled", "shifted", "renamed", "truncated", "added variable"],
)
def test_an_inexact_copy_is_detected(change_events):
    frames = make_noise_cohort(150, variables=("Heart rate", "Sodium", "Glucose"))
    copy = copy_cohort(frames)
    assert count_groups(concat_cohorts(frames, copy | {"events": change_events(copy["events"])})) <= 152


def test_identical_radiographs_share_a_split_whichever_modality_is_selected(tmp_path):
    frames = make_radiograph_cohort(tmp_path, np.arange(180) % 60)
    run = train_run(frames, tmp_path / "run", modality="cxr", seed=3)
    splits = read_csv(run.folder / "predictions.csv")["split"]
    assert (splits.groupby(splits.index % 60).nunique() == 1).all()
    assert splits.tolist() == select_cohort(frames).splits.tolist()
    assert read_audit(run.folder)["Stays with the same file as another patient"] == "180"
    assert read_audit(run.folder).filter(like="lossy copy").tolist() == ["unknown"]
    renumbered = renumber_stays(frames, np.arange(180) + 900)
    metrics = vitimm_core.evaluate(run, renumbered, out=tmp_path / "evaluation")
    assert metrics["test"]["stays"] == run.metrics["test"]["stays"]


@pytest.mark.parametrize("evidence", ["files", "series"])
def test_user_splits_that_separate_duplicates_are_refused(evidence, tmp_path):
    frames = make_noise_cohort(60)
    frames = concat_cohorts(frames, copy_cohort(frames))
    if evidence == "files":
        frames = make_radiograph_cohort(tmp_path, np.arange(120) % 60)
    frames["stays"]["split"] = np.repeat(["train", "test"], [100, 20])
    with pytest.raises(
        UserError, match=rf"separate 20 groups.*40 \(train\) and \w+ \(test\) have identical {evidence}"
    ):
        select_cohort(frames)
    frames["stays"]["split"] = np.tile(np.repeat(["train", "test"], [40, 20]), 2)
    splits = select_cohort(frames).splits
    assert splits[:60].tolist() == splits[60:].tolist()


@pytest.mark.parametrize(
    "make_values",
    [
        lambda rng, events: 80,
        lambda rng, events: rng.integers(0, 2, len(events)) * (rng.random(len(events)) < 0.2),
        lambda rng, events: events["time"] + rng.integers(0, 300, 600)[events["stay_id"].astype(int)],
        lambda rng, events: rng.integers(60, 120, 600)[events["stay_id"].astype(int)],
        lambda rng, events: events["value"].where(events["stay_id"].astype(int) % 3 > 0, events["time"] ** 2 % 17),
    ],
    ids=["default", "flags", "counter", "carried forward", "template"],
)
def test_low_entropy_series_merge_no_patients(make_values):
    frames = make_noise_cohort(600)
    frames["events"]["value"] = make_values(np.random.default_rng(0), frames["events"])
    assert count_groups(frames) == 600


def make_irregular_cohort(stay_count, schedule_count):
    """The stays share `schedule_count` sets of irregular times, and their values have a decimal."""
    frames, rng = make_noise_cohort(stay_count), np.random.default_rng(1)
    events = frames["events"]
    delays = rng.random((schedule_count, 48))[events["stay_id"].astype(int) % schedule_count, events["time"]]
    values = rng.normal(100, 12, len(events)).round(1)
    return frames | {"events": events.assign(time=events["time"] + delays, value=values)}


@pytest.mark.parametrize("convert", [np.round, lambda values: values * 0.62], ids=["rounded", "other unit"])
def test_irregular_times_identify_a_copy_with_changed_values(convert, tmp_path):
    frames = make_irregular_cohort(100, 100)
    copy = copy_cohort(frames)
    copy["events"]["value"] = convert(copy["events"]["value"])
    assert count_groups(concat_cohorts(frames, copy)) == 100
    if convert is np.round:
        run = train_run(frames, tmp_path / "run")
        metrics = vitimm_core.evaluate(run, copy, out=tmp_path / "evaluation")
        assert metrics["test"]["stays"] == run.metrics["test"]["stays"]


def test_a_shared_irregular_schedule_merges_no_patients():
    assert count_groups(make_irregular_cohort(600, 100)) == 600


@pytest.mark.parametrize("time_format", ["at %H:%M", "%d %b, %Hh", "%H%M", "%H.%M", "%d%H%M"])
def test_a_regular_series_of_clock_times_merges_no_patients(time_format):
    frames = make_noise_cohort(400, variables=("Sodium",))
    events = frames["events"]
    admission_hours = np.random.default_rng(0).uniform(0, 2000, 400)[events["stay_id"].astype(int)]
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(admission_hours + events["time"], unit="h")
    clock = events.assign(variable="Round", value=times.dt.strftime(time_format))
    assert count_groups(frames | {"events": pd.concat([events, clock])}) == 400


def test_lossless_images_are_compared_by_their_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)
    image = Image.fromarray(pixels)
    image.save(tmp_path / "0.png", compress_level=0)
    image.save(tmp_path / "1.PNG", compress_level=9)
    image.convert("RGB").save(tmp_path / "2.bmp")
    for name in ("3.png", "4.tif"):
        Image.fromarray(pixels.astype(np.uint16) + 300).save(tmp_path / name)
    Image.fromarray(pixels.T.astype(np.uint16) + 300).save(tmp_path / "5.png")
    (tmp_path / "6.png").write_bytes(b"truncated")
    hashes = hash_studies(sorted(tmp_path.iterdir()), [])
    assert pd.factorize(hashes)[0].tolist() == [0, 0, 0, 1, 1, 2, 3] and hashes[-1] == 0


def test_a_placeholder_image_merges_no_patients(tmp_path):
    selection = select_cohort(make_radiograph_cohort(tmp_path, np.arange(100).clip(max=60)))
    assert selection.duplicates.stays["group"].nunique() == 100
    assert selection.duplicates.stays["has_common_file"].sum() == 40


def test_records_directories_and_large_files_are_compared_by_content(tmp_path):
    rng = np.random.default_rng(0)
    signal, other_signal, video = rng.bytes(2000), rng.bytes(2000), bytearray(rng.bytes(1_000_000))
    for name, content in {"a": signal, "b": signal, "c": other_signal, "flat": bytes(100_000)}.items():
        (tmp_path / f"{name}.hea").write_text(f"{name} 1 500 1000\n{name}.dat 16\n# comment\n")
        (tmp_path / f"{name}.dat").write_bytes(content)
    (tmp_path / "slices").mkdir()
    (tmp_path / "slices" / "1.dcm").write_bytes(rng.bytes(2000))
    shutil.copytree(tmp_path / "slices", tmp_path / "copy")
    for name in ("first.avi", "second.avi"):
        (tmp_path / name).write_bytes(video)
    video[50_000] ^= 1
    (tmp_path / "edited.avi").write_bytes(video)
    names = ["a", "b.hea", "c", "slices", "copy", "first.avi", "second.avi", "edited.avi", "flat", "missing"]
    hashes = hash_studies([tmp_path / name for name in names], [".hea"])
    assert pd.factorize(hashes)[0].tolist() == [0, 0, 1, 2, 2, 3, 3, 4, 5, 5] and hashes[-1] == 0


def test_physionet_2012_has_one_duplicate_and_its_published_splits_stay_usable(real_data):
    directory = real_data / "physionet2012"
    selection = select_cohort(directory, splits=f"{directory / 'raindrop_splits.csv'}:split3")
    stays = selection.duplicates.stays.iloc[selection.cohort.rows].assign(split=selection.splits).query("shares_series")
    assert stays[["stay_id", "split"]].to_numpy().tolist() == [["134684", "train"], ["157361", "train"]]
    assert (selection.splits == "test").sum() == 1199
