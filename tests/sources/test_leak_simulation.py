"""Tests that exports of pure noise, with randomly injected label leaks, are refused or score at chance."""

import json

import pandas as pd
import pytest
from sources.leaky_exports import GROUP_LEAKS, OTHER_LEAKS, SCAN_PLUGIN, make_noise_export, write_export
from sources.refusals import parse_first_answers

LEAKS = [*GROUP_LEAKS, *OTHER_LEAKS]
# About 48 test stays, in as few as 12 groups. An unguarded leak scores above 0.9.
MAX_CHANCE_AUROC = 0.8


def make_leaky_export(seed):
    """Return an export with the leak that `seed` selects, plus random others that are handled without a refusal."""
    export, leak = make_noise_export(seed), LEAKS[seed % len(LEAKS)]
    extra_leaks = [candidate for candidate in OTHER_LEAKS[:4] if export.rng.random() < 0.25]
    for inject in LEAKS:
        if inject is leak or inject in extra_leaks:
            inject(export)
    return export


@pytest.mark.parametrize("seed", range(len(LEAKS)))
def test_a_leaky_export_of_noise_is_refused_or_scores_at_chance(vitimm, tmp_path, seed):
    export = make_leaky_export(seed)
    (tmp_path / "scan.py").write_text(SCAN_PLUGIN)
    modalities = [
        "clinical",
        *["medications"] * export.needs_long_table,
        *[f"scan={tmp_path / 'scan.py'}"] * bool(export.files),
    ]
    command = ["train", "--data", write_export(export, tmp_path / "icu"), "--label", "died", "--model", "trees"]
    command += ["--out", tmp_path / "run", *(argument for name in modalities for argument in ("--modality", name))]
    result = vitimm(*command)
    if result.status:
        answers = parse_first_answers(result.err)
        assert result.status == 2
        assert answers, result.err
        if "--assume" in answers:  # the assumption would be false, so the refusal is the correct result
            return
        result = vitimm(*command, *answers)
    assert result.status == 0, result.err
    if LEAKS[seed % len(LEAKS)] in GROUP_LEAKS:
        splits = pd.read_csv(tmp_path / "run/predictions.csv").set_index("stay_id")["split"]
        assert splits.groupby(export.get_group_indices()[splits.index]).nunique().max() == 1
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"]["auroc"] < MAX_CHANCE_AUROC


def test_a_second_export_of_the_same_patients_is_not_tested_on_the_training_stays(vitimm, tmp_path):
    export, run = make_noise_export(1), tmp_path / "run"
    export.stays[export.choose_name("mrn", "person_id")] = [f"{number:05}" for number in export.stays["stay_id"]]
    first_directory = write_export(export, tmp_path / "first")
    assert (
        vitimm("train", "--data", first_directory, "--modality", "clinical", "--model", "trees", "--out", run).status
        == 0
    )
    new_ids = export.rng.permutation(len(export.stays))
    export.stays = export.stays.assign(stay_id=new_ids).astype({export.stays.columns[-1]: int})
    export.events = export.events.assign(stay_id=new_ids[export.events["stay_id"]])
    assert (
        vitimm("evaluate", run, "--data", write_export(export, tmp_path / "second"), "--out", tmp_path / "again").status
        == 0
    )
    test_stay_ids = pd.read_csv(tmp_path / "again/predictions.csv")["stay_id"]
    assert set(test_stay_ids) == set(new_ids[pd.read_csv(run / "predictions.csv").query("split == 'test'")["stay_id"]])
