"""A run recognises its patients in another export, and treats other patients as unseen."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audit_helpers import add_variable, concat_cohorts, make_noise_cohort, renumber_stays, train_run
from synthetic_data import make_cohort
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import Run, UserError
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.fingerprints import FINGERPRINT_VERSION, Fingerprints
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

STAY_COUNT = 200
ROWS = np.arange(STAY_COUNT)
SHUFFLED_ROWS = np.random.default_rng(0).permutation(STAY_COUNT)
MRNS = pd.Series(np.random.default_rng(0).choice(10**6, STAY_COUNT, replace=False)).map("{:08}".format)
FORMAT_1_RUN = Path(__file__).parents[1] / "formats/1/run/members/0"


def make_export(seed=0, stay_ids=ROWS, **columns):
    frames = renumber_stays(make_noise_cohort(STAY_COUNT, seed), stay_ids)
    return frames | {"stays": frames["stays"].assign(**columns)}


def scale_values(frames):
    """Change every value, as a new unit or calibration would, so that no series is equal."""
    return frames | {"events": frames["events"].assign(value=frames["events"]["value"] * 1.01)}


def count_evaluated_stays(run, frames, tmp_path):
    return vitimm_core.evaluate(run, frames, out=tmp_path / "evaluation")["test"]["stays"]


@pytest.fixture(scope="module")
def run_with_mrns(tmp_path_factory):
    return train_run(make_export(mrn=MRNS), tmp_path_factory.mktemp("runs") / "run", model="vitimm", epochs=1)


@pytest.fixture(scope="module")
def run_without_mrns(tmp_path_factory):
    return train_run(make_export(), tmp_path_factory.mktemp("runs") / "run")


SAME_PATIENT_EXPORTS = {
    "row numbers": make_export(stay_ids=SHUFFLED_ROWS, mrn=MRNS),
    "stripped zeros": make_export(stay_ids=SHUFFLED_ROWS, mrn=MRNS.str.lstrip("0")),
    "new ids": make_export(stay_ids=ROWS + 5000, mrn=[f"x{row}" for row in ROWS]),
    "no patient column": make_export(stay_ids=SHUFFLED_ROWS),
    "new ids and variable": add_variable(make_export(stay_ids=ROWS + 5000), "Weight", ROWS + 40, time=0),
    "other values, stripped zeros": scale_values(make_export(stay_ids=SHUFFLED_ROWS, mrn=MRNS.str.lstrip("0"))),
    "other values, only stay ids": scale_values(make_export()),
    "readmitted": make_export(seed=1, mrn=MRNS),
}


@pytest.mark.parametrize("frames", SAME_PATIENT_EXPORTS.values(), ids=SAME_PATIENT_EXPORTS)
def test_evaluate_excludes_seen_patients_in_a_new_export(run_with_mrns, frames, tmp_path):
    assert count_evaluated_stays(run_with_mrns, frames, tmp_path) == run_with_mrns.metrics["test"]["stays"]


@pytest.mark.parametrize("name", ["no patient column", "new ids and variable", "other values, only stay ids"])
def test_a_run_without_patient_ids_recognizes_seen_patients(run_without_mrns, name, tmp_path):
    expected = run_without_mrns.metrics["test"]["stays"]
    assert count_evaluated_stays(run_without_mrns, SAME_PATIENT_EXPORTS[name], tmp_path) == expected


def test_other_patients_with_the_same_row_numbers_are_evaluated(run_with_mrns, run_without_mrns, tmp_path):
    assert count_evaluated_stays(run_without_mrns, make_export(seed=1), tmp_path / "a") == STAY_COUNT
    assert count_evaluated_stays(run_with_mrns, make_export(seed=1, mrn="b" + MRNS), tmp_path / "b") == STAY_COUNT


def test_an_export_of_old_and_new_patients_keeps_the_new_ones(run_without_mrns, tmp_path):
    frames = concat_cohorts(make_export(seed=1), make_export(stay_ids=ROWS + STAY_COUNT))
    expected = STAY_COUNT + run_without_mrns.metrics["test"]["stays"]
    assert count_evaluated_stays(run_without_mrns, frames, tmp_path) == expected


def test_equal_patient_ids_count_as_seen_unless_sex_or_age_contradicts_them(tmp_path, capsys):
    sexes = np.random.default_rng(0).choice(["F", "M"], (2, STAY_COUNT))
    patient_ids = [f"p{row}" for row in ROWS]
    run = train_run(make_export(subject_id=patient_ids, sex=sexes[0]), tmp_path / "run")
    readmissions = make_export(1, ROWS + 1000, subject_id=patient_ids, sex=sexes[0])
    assert count_evaluated_stays(run, readmissions, tmp_path / "a") == run.metrics["test"]["stays"]
    assert "so they count as seen" in capsys.readouterr().out
    assert (
        count_evaluated_stays(run, make_export(1, subject_id=patient_ids, sex=sexes[1]), tmp_path / "b") == STAY_COUNT
    )


def test_stays_with_a_single_value_are_recognized_under_new_ids(tmp_path):
    frames = make_export()
    values = np.random.default_rng(0).normal(90, 10, STAY_COUNT).round(3)
    frames = add_variable(frames | {"events": frames["events"][:0]}, "Heart rate", values)
    run = train_run(frames, tmp_path / "run")
    assert count_evaluated_stays(run, renumber_stays(frames, ROWS + 5000), tmp_path) == run.metrics["test"]["stays"]


def test_init_refuses_to_test_on_patients_that_have_new_ids(run_with_mrns, tmp_path):
    with pytest.raises(UserError, match="would inflate the test metrics"):
        train_run(SAME_PATIENT_EXPORTS["new ids"], tmp_path / "run", model="vitimm", init=run_with_mrns)


def test_ensemble_refuses_a_member_trained_on_another_members_test_patients(run_without_mrns, tmp_path):
    other_run = train_run(make_export(stay_ids=SHUFFLED_ROWS), tmp_path / "other")
    with pytest.raises(UserError, match="trained or tuned on the patients"):
        vitimm_core.ensemble([run_without_mrns, other_run], out=tmp_path / "ensemble")


def make_format_1_export(seed=0):
    """The stays and events that the stored run was trained on, at `seed` 0."""
    frames = make_cohort(40, seed, facts=True)
    return frames | {"events": frames["events"][::3]}


@pytest.mark.parametrize("change", ["none", "new ids", "earlier variable", "other hospital"])
def test_a_run_of_format_1_recognizes_its_patients(change, tmp_path):
    frames = {
        "none": make_format_1_export(),
        "new ids": renumber_stays(make_format_1_export(), range(500, 540)),
        "earlier variable": add_variable(make_format_1_export(), "Weight", np.arange(40) + 50, time=-1),
        "other hospital": make_format_1_export(seed=1),
    }[change]
    test_count = (read_csv(FORMAT_1_RUN / "predictions.csv")["split"] == "test").sum()
    expected = 40 if change == "other hospital" else test_count
    assert count_evaluated_stays(Run(FORMAT_1_RUN), frames, tmp_path) == expected


def test_a_run_initialized_from_format_1_recognizes_both_cohorts(tmp_path):
    frames = renumber_stays(make_cohort(100, 1, facts=True), range(500, 600))
    run = vitimm_core.train(
        frames,
        init=FORMAT_1_RUN,
        text={"encoder": str(FORMAT_1_RUN / "text")},
        modality="clinical",
        epochs=1,
        teacher=0,
        out=tmp_path / "run",
    )
    assert run.config.data.legacy_plugins and run.model.spec.modalities[0].vision_config.encoder == "panels"
    combined_frames = concat_cohorts(make_format_1_export(), frames)
    expected = run.metrics["test"]["stays"] + Run(FORMAT_1_RUN).metrics["test"]["stays"]
    assert count_evaluated_stays(run, combined_frames, tmp_path) == expected


def test_an_ensemble_of_format_1_runs_recognizes_their_patients(tmp_path):
    ensemble = vitimm_core.ensemble([FORMAT_1_RUN, FORMAT_1_RUN.with_name("1")], out=tmp_path / "ensemble")
    frames = renumber_stays(make_format_1_export(), range(500, 540))
    assert count_evaluated_stays(ensemble, frames, tmp_path) == ensemble.metrics["test"]["stays"]


def test_tokens_do_not_change_within_a_signature_version():
    """If this fails, increment `FINGERPRINT_VERSION` and keep computing the old tokens for the runs that store them."""
    directory = FORMAT_1_RUN.parents[2]
    dataset = PreparedDataset.open(directory / "dataset")
    dataset.manifest.roots = dict.fromkeys(dataset.manifest.roots, str(directory / "films"))
    tokens = Fingerprints.from_dataset(dataset, np.arange(40), Cutoff()).tokens["token"].to_numpy()
    assert (FINGERPRINT_VERSION, int(tokens.sum())) == (2, 13810660922496767008)
