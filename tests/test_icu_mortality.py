"""The shipped run `icu-mortality` stands wherever a run directory does, and reads other hospitals' data."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from synthetic_data import write_cohort
from synthetic_hospital import drop_variables, edit_stays, edit_variable, make_hospital

import vitimm_core
from vitimm_core import Run
from vitimm_core.errors import UserError

NAME = "icu-mortality"
NOTICE_TITLES = ["Calibration is from other hospitals", "No medical device"]
FRAMES = make_hospital(60)


def test_it_scores_a_hospitals_tables_at_hour_24_and_names_what_they_lack(vitimm, tmp_path):
    data = write_cohort(FRAMES | {"stays": FRAMES["stays"].drop(columns="sex")}, tmp_path / "data")
    result = vitimm("predict", NAME, "--data", data, "--out", tmp_path / "scores.csv")
    assert result.status == 0 and "has changed" not in result.out
    assert re.search(r"lacks \d+ of the run's \d+ variables: .*GCS", result.out)
    assert "lacks 1 of the run's 2 facts: sex" in result.out
    table = pd.read_csv(tmp_path / "scores.csv")
    assert table["hours"].tolist() == [24] * 60 and set(table["notice"]) == {"; ".join(NOTICE_TITLES)}


@pytest.mark.parametrize(("name", "increase"), [("Lactate", 5), ("Heart rate", 40)])
def test_a_higher_value_raises_the_risk_of_those_stays_alone(name, increase):
    raised = edit_variable(FRAMES, name, lambda values: values + increase, FRAMES["stays"]["stay_id"][:20])
    before, after = (vitimm_core.predict(NAME, frames, hours=48)["probability"] for frames in (FRAMES, raised))
    assert (after[:20] > before[:20]).all() and np.allclose(after[20:], before[20:], atol=1e-6)


def test_merely_having_a_respiratory_rate_barely_changes_the_mean_risk(real_data):
    data = real_data / "mimic-iv-demo"
    risks = [vitimm_core.predict(NAME, data, without=names)["probability"].mean() for names in ([], ["RespRate"])]
    assert 0.8 < risks[0] / risks[1] < 1.3


def test_an_explanation_names_the_variables_that_the_data_lacks(tmp_path):
    record = vitimm_core.explain(NAME, FRAMES, stay="1", hours=24, out=tmp_path / "explanation")
    assert re.search(r"lacks \d+ of the run's 34 variables: .*GCS", " ".join(record["cautions"]))


def test_a_variable_with_no_concept_is_named_beside_the_flag_that_maps_it(capsys):
    vitimm_core.predict(NAME, edit_variable(drop_variables(FRAMES, "Troponin"), "Lactate", variable="BGA 7"))
    assert re.search(r"no concept: BGA 7\b.*--concept YOURS=CONCEPT", capsys.readouterr().out)


def test_it_takes_any_cutoff_from_6_to_48_hours():
    assert set(vitimm_core.predict(NAME, FRAMES, hours=7.5)["hours"]) == {7.5}
    assert set(vitimm_core.predict(NAME, FRAMES, every=21)["hours"]) == {6, 27, 48}
    with pytest.raises(UserError, match="hours 6 to 48, but --hours is 49"):
        vitimm_core.predict(NAME, FRAMES, hours=49)


def test_other_names_and_stated_units_give_the_same_scores():
    frames = edit_variable(FRAMES, "Creatinine", lambda values: values * 88.42, variable="creat", unit="umol/L")
    frames = edit_variable(frames, "Temperature", lambda values: values * 1.8 + 32, variable="Temp", unit="°F")
    scores, expected = (vitimm_core.predict(NAME, item)["probability"] for item in (frames, FRAMES))
    np.testing.assert_allclose(scores, expected, atol=0.01)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (drop_variables(FRAMES, "Lactate", "Creatinine", "FiO2"), "needs at least 4 .* the data has HR, Temp. Missing"),
        (edit_variable(FRAMES, "Creatinine", lambda values: values * 88.42, unit=""), "Creatinine.*--unit"),
        (edit_stays(FRAMES, age=FRAMES["stays"]["age"] * 365), "'age' is on another scale"),
    ],
)
def test_too_few_variables_or_an_implausible_unit_are_refused_by_name(frames, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        vitimm_core.predict(NAME, frames)


def test_evaluate_finds_a_label_of_death_and_its_report_has_the_notices(tmp_path):
    stays = FRAMES["stays"].assign(status=FRAMES["stays"]["died"].map({0: "Alive", 1: "Expired"})).drop(columns="died")
    vitimm_core.evaluate(NAME, FRAMES | {"stays": stays}, hours=48, out=tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/predictions.csv")["label"].tolist() == FRAMES["stays"]["died"].tolist()
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert all(text in report for text in [*NOTICE_TITLES, "The data lacks", "is tested against"])
    assert "cannot be checked:" not in report


def test_explain_takes_one_stay(tmp_path):
    vitimm_core.explain(NAME, FRAMES, stay="3", hours=12, out=tmp_path / "out")
    page = (tmp_path / "out/explanation.html").read_text(encoding="utf-8")
    assert all(title in page for title in NOTICE_TITLES)


def test_a_fine_tuned_run_names_its_origin_and_has_one_cutoff_and_its_own_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr("vitimm_core.report.write_report", lambda *_: None)
    run = vitimm_core.train(FRAMES, init=NAME, label="died", epochs=1, teacher=0, out=tmp_path)
    assert run.cutoff_range == (24, 24) and not run.is_portable
    assert f"fine-tuned from {NAME}" in (tmp_path / "evidence.json").read_text(encoding="utf-8")
    assert [notice.partition(":")[0] for notice in run.get_notices()] == NOTICE_TITLES[1:]


def test_its_export_is_portable_and_a_directory_of_its_name_takes_precedence(tmp_path, monkeypatch):
    shipped_directory = Run(NAME).folder
    exported = Run(vitimm_core.export(NAME, format="run", out=tmp_path / "copy"))
    assert exported.is_portable and exported.get_notices() == Run(NAME).get_notices()
    assert (exported.folder / "stay_hashes.npy").read_bytes() == (shipped_directory / "stay_hashes.npy").read_bytes()
    with pytest.raises(UserError, match="icu-mortality holds no predictions"):
        vitimm_core.compare([NAME, exported], out=tmp_path / "comparison")
    monkeypatch.chdir(tmp_path)
    exported.folder.rename(NAME)
    assert Run(NAME).folder.resolve() == tmp_path.resolve() / NAME


def test_its_files_have_no_local_path_and_its_card_has_the_notices():
    directory = Run(NAME).folder
    assert not any(re.search(r'"(/|~|[A-Z]:\\\\)\w+[/\\]', path.read_text()) for path in directory.glob("*.json"))
    assert json.loads((directory / "run.json").read_text())["spec"]["fact_columns"] == ["age", "sex"]
    card = " ".join((directory / "README.md").read_text(encoding="utf-8").casefold().split())
    assert all(title.casefold() in card for title in NOTICE_TITLES)


def test_evaluate_leaves_out_the_stays_of_physionet_2012_that_it_has_seen(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("vitimm_core.api.evaluate.write_report", lambda *_: None)
    source, data = real_data / "physionet2012", tmp_path / "data"
    (data / "set-a").mkdir(parents=True)
    for path in [*sorted((source / "set-a").iterdir())[:120], source / "Outcomes-a.txt"]:
        shutil.copyfile(path, data / path.relative_to(source))
    vitimm_core.evaluate(NAME, data, out=tmp_path / "out")
    splits = pd.read_csv(source / "raindrop_splits.csv", index_col=0).sort_index().head(120)
    is_scored = splits.index.isin(pd.read_csv(tmp_path / "out/predictions.csv")["stay_id"])
    assert is_scored[(splits == "test").any(axis=1)].all()
    assert is_scored[(splits == "train").all(axis=1)].mean() < 0.15  # those that pretraining dropped
