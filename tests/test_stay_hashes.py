"""Stay hashes recognise a stay by its data, in any export, and recognise no other stay."""

import numpy as np
import pandas as pd
import pytest
from synthetic_data import make_cohort

from vitimm_core.data.stay_hashes import (
    STAY_HASHES_FILE,
    compute_pretraining_mask,
    compute_shared_mask,
    write_stay_hashes,
)
from vitimm_core.errors import BadFile
from vitimm_core.sources.preparation import DataSpec, UserAnswers, open_data

STAY_COUNT, HASHED_COUNT = 400, 300
VITAL_SIGNS = {"physionet2012": ["HR", "SysABP", "NISysABP", "Temp"], "physionet2019": ["HR", "SBP", "Resp"]}


def open_frames(frames):
    return open_data(DataSpec(frames, 4, answers=UserAnswers(assume=("stays-reach-cutoff",), time_unit=("hours",))))


def match_all_stays(directory, dataset):
    return compute_pretraining_mask(directory, dataset, np.arange(len(dataset.stays)))


@pytest.fixture(
    scope="module", params=[("physionet2012", "set-a"), ("physionet2019", "training_setB")], ids=lambda item: item[0]
)
def challenge(request, real_data, tmp_path_factory):
    """The first stays of a challenge, and a directory with the hashes of the first `HASHED_COUNT` of those."""
    source, set_name = request.param
    directory = tmp_path_factory.mktemp(source)
    (directory / set_name).mkdir()
    for path in sorted((real_data / source / set_name).iterdir())[:STAY_COUNT]:
        (directory / set_name / path.name).symlink_to(path)
    dataset = open_data(DataSpec(directory))
    write_stay_hashes(hash_directory := tmp_path_factory.mktemp("hashes"), [(dataset, np.arange(HASHED_COUNT))])
    return dataset, hash_directory


@pytest.mark.parametrize(
    ("last_hour", "is_subset", "min_recall"), [(48, False, 0.95), (24, True, 0.8), (8, False, 0.6), (8, True, 0.2)]
)
def test_an_export_with_other_ids_and_names_is_recognised(challenge, last_hour, is_subset, min_recall):
    dataset, directory = challenge
    events = pd.concat(
        pd.read_parquet(path, columns=["stay", "hours", "variable", "value"]) for path in dataset.list_block_paths()
    )
    events = events[events["variable"].isin(VITAL_SIGNS[dataset.manifest.source]) | (not is_subset)]
    events = events[events["hours"] <= last_hour].sample(frac=1, random_state=0)
    table = pd.DataFrame(
        {
            "stay_id": "bed" + events["stay"].astype(str),
            "time": events["hours"].round(2) + 1,
            "variable": [f"item{code}" for code in pd.factorize(events["variable"])[0]],
            "value": events["value"].astype("float32"),
        }
    )
    stays = pd.DataFrame({"stay_id": [f"bed{row}" for row in range(STAY_COUNT)]})
    mask = match_all_stays(directory, open_frames({"stays": stays, "events": table}))
    assert mask[:HASHED_COUNT].mean() > min_recall
    assert not mask[HASHED_COUNT:].any()


def test_the_file_has_54_bytes_for_each_stay(challenge):
    assert (challenge[1] / STAY_HASHES_FILE).stat().st_size <= 128 + 54 * HASHED_COUNT


def test_the_mask_follows_the_rows_and_inherited_hashes_are_kept(tmp_path):
    first, second = (open_frames(make_cohort(60, seed)) for seed in (0, 1))
    write_stay_hashes(tmp_path / "first", [(first, np.arange(0, 60, 2))])
    assert compute_pretraining_mask(tmp_path / "first", first, np.array([7, 4, 4, 1])).tolist() == [0, 1, 1, 0]
    assert not match_all_stays(tmp_path / "first", second).any()
    assert not len(compute_pretraining_mask(tmp_path / "first", first, np.array([], int)))
    write_stay_hashes(tmp_path / "both", [(second, np.arange(60))], tmp_path / "first")
    assert [match_all_stays(tmp_path / "both", dataset).sum() for dataset in (first, second)] == [30, 60]
    assert np.flatnonzero(compute_shared_mask(first, np.arange(40), [(first, np.arange(35, 60))])).tolist() == [
        *range(35, 40)
    ]


def test_equal_templates_and_counters_identify_no_stay(tmp_path):
    frames = make_cohort(60)
    frames["events"]["value"] = np.arange(len(frames["events"])) % 48 + 1.0
    dataset = open_frames(frames)
    write_stay_hashes(tmp_path, [(dataset, np.arange(30))])
    assert not match_all_stays(tmp_path, dataset).any()


def test_the_stored_format_is_stable(tmp_path):
    values = {"a": [80, 91.5], "b": [120], "c": [36.6, 37.2, 37.25]}
    rows = [("1", name, hour, value) for name, series in values.items() for hour, value in enumerate(series)]
    events = pd.DataFrame(rows, columns=["stay_id", "variable", "time", "value"])
    stored = np.zeros((1, 18, 3), np.uint8)
    stored[0, :3] = [[244, 40, 95], [74, 175, 235], [22, 201, 192]]
    np.save(tmp_path / STAY_HASHES_FILE, stored)
    assert match_all_stays(tmp_path, open_frames({"stays": pd.DataFrame({"stay_id": ["1"]}), "events": events})).all()


@pytest.mark.parametrize("content", [None, b"", np.array([{}]), np.zeros(3)])
def test_a_missing_damaged_or_pickled_file_is_refused(tmp_path, content):
    if isinstance(content, bytes):
        (tmp_path / STAY_HASHES_FILE).write_bytes(content)
    elif content is not None:
        np.save(tmp_path / STAY_HASHES_FILE, content)
    with pytest.raises(BadFile, match="not a file of stay hashes"):
        match_all_stays(tmp_path, open_frames(make_cohort(5)))
