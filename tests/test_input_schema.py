"""A run reads new data by its input schema, and refuses by name the data that does not match."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_data import write_cohort
from synthetic_hospital import (
    RARE_VARIABLE,
    convert_to_wide,
    drop_variables,
    edit_stays,
    edit_variable,
    make_hospital,
    select_stays,
)
from tiny_models import (
    make_tiny_text_encoder,
    no_report,  # noqa: F401
)

import vitimm_core
from vitimm_core import Run, Stay, UserError
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

NEW_DATA = make_hospital(40, seed=1, prefix="new")
README_PLUGIN = re.search(
    r"```python\n(.*?)```", Path(__file__).parents[1].joinpath("README.md").read_text("utf-8"), re.S
)[1]
UNIT_IGNORING_PLUGIN = README_PLUGIN.replace("import Chart", "import Panel, Series, Chart").replace(
    "Chart.from_events(data)", 'Chart([Panel("L", [Series("L", data["hours"], data["value"])])])'
)
CONVERTING_PLUGIN = UNIT_IGNORING_PLUGIN.replace('data["value"]', 'data["value"] / (1 + 8 * (data["unit"] == "mg/dL"))')


def train_run(frames, directory, **settings):
    settings = {"modality": "clinical", "label": "died", "model": "trees"} | settings
    return vitimm_core.train(frames, out=directory / "run", **settings)


def predict(run, frames, **flags):
    return vitimm_core.predict(run, frames, **flags).set_index("stay_id")["probability"]


def assert_same_scores(actual, expected):
    pd.testing.assert_series_equal(actual, expected[actual.index], rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(make_hospital(), tmp_path_factory.mktemp("schema"), fact=["ward", "bmi"])


@pytest.fixture(scope="module")
def format_1_run(run, tmp_path_factory):
    """The same model with only those fields of `run.json` that format 1 has."""
    directory = shutil.copytree(run.folder, tmp_path_factory.mktemp("format-1") / "run")
    manifest = json.loads((directory / "run.json").read_text("utf-8")) | {"format": 1}
    del manifest["spec"]["input_schema"]
    (directory / "run.json").write_text(json.dumps(manifest), "utf-8")
    return Run(directory)


@pytest.fixture(params=["run", "format_1_run"])
def any_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected(run):
    return predict(run, NEW_DATA)


def test_the_schema_is_fitted_on_the_training_split_alone(tmp_path):
    frames = edit_stays(make_hospital(60), split=np.resize(["train", "train", "val", "test"], 60))
    held_out = frames["stays"]["stay_id"][frames["stays"]["split"] != "train"]
    changed = edit_variable(frames, "Lactate", lambda values: values * 2, held_out, variable="Urea")
    changed = edit_stays(
        changed, bmi=frames["stays"]["bmi"].astype(object).mask(lambda _: frames["stays"]["split"] != "train", "high")
    )
    first, second = (
        train_run(data, tmp_path / name, fact="bmi").model.spec.input_schema
        for name, data in (("first", frames), ("second", changed))
    )
    assert first.model_dump() == second.model_dump()
    lactate = next(entry for entry in first.series_statistics["clinical"] if entry.unit == "mmol/L")
    assert (first.facts["bmi"].type, lactate.coverage) == ("number", 1)
    assert lactate.range.stay_percentiles[2] == pytest.approx(1.6, abs=0.3)


@pytest.mark.parametrize("text", ["unknown", "Not done", "see note"])
def test_text_in_a_numeric_fact_is_missing_and_changes_no_other_score(any_run, expected, text, capsys):
    is_first = NEW_DATA["stays"].index == 0
    actual = predict(any_run, edit_stays(NEW_DATA, bmi=NEW_DATA["stays"]["bmi"].astype(object).mask(is_first, text)))
    assert_same_scores(actual[1:], expected)
    assert "1  non-numeric cells of the fact 'bmi'" in capsys.readouterr().out
    assert actual.iloc[0] == predict(any_run, edit_stays(NEW_DATA, bmi=NEW_DATA["stays"]["bmi"].mask(is_first))).iloc[0]


def test_text_in_a_numeric_fact_trains_like_a_blank_cell(tmp_path):
    frames = make_hospital(60)
    bmi = frames["stays"]["bmi"].astype(object)
    with_text, with_blank = (
        predict(train_run(edit_stays(frames, bmi=bmi.mask(bmi.index < 8, cell)), tmp_path / name, fact="bmi"), NEW_DATA)
        for name, cell in (("text", "unknown"), ("blank", None))
    )
    assert_same_scores(with_text, with_blank)


def test_a_fact_remains_categorical_in_a_file_that_has_only_its_numeric_levels(any_run, expected):
    numeric = select_stays(NEW_DATA, NEW_DATA["stays"]["stay_id"][NEW_DATA["stays"]["ward"] != "CCU"])
    assert_same_scores(predict(any_run, edit_stays(numeric, ward=numeric["stays"]["ward"].astype(float))), expected)
    assert (
        predict(any_run, edit_stays(NEW_DATA, ward=3)) - predict(any_run, edit_stays(NEW_DATA, ward=4))
    ).mean() > 0.05


def test_a_constant_column_of_one_patients_wide_table_is_read(any_run, expected, tmp_path, capsys):
    stay_ids = NEW_DATA["events"].query("variable == 'FiO2' and value == 100")["stay_id"][:1]
    frames = convert_to_wide(select_stays(NEW_DATA, stay_ids))
    assert_same_scores(predict(any_run, frames), expected)
    assert "FiO2" not in capsys.readouterr().out


def test_other_spellings_of_names_and_units_give_the_same_scores(any_run, expected):
    frames = edit_variable(NEW_DATA, "Heart rate", unit="/min", variable="HEART RATE")
    frames = edit_variable(edit_variable(frames, "Creatinine", unit="MG/DL"), "Temperature", unit="degC")
    assert_same_scores(predict(any_run, edit_variable(frames, "Lactate", unit="")), expected)


def test_renamed_variables_are_refused_until_mapped(any_run, expected):
    frames = edit_variable(edit_variable(NEW_DATA, "Heart rate", variable="Puls"), "Lactate", variable="Lactat")
    for stay_ids in (NEW_DATA["stays"]["stay_id"], ["new3"]):
        with pytest.raises(UserError, match=r"(?s)'Heart rate'.*Puls.*--rename Lactat=Lactate") as error:
            predict(any_run, select_stays(frames, stay_ids))
        assert ("--concept Lactat=lactate" in str(error.value)) == any_run.config.data.use_concepts
    assert_same_scores(predict(any_run, frames, rename={"Puls": "Heart rate", "Lactat": "Lactate"}), expected)
    if any_run.config.data.use_concepts:
        assert_same_scores(predict(any_run, frames, concept=["Puls=heart_rate", "Lactat=lactate"]), expected)


@pytest.mark.parametrize("new_name", ["Lactate (arterial)", "BGA 7"])
@pytest.mark.parametrize("renamed_count", [16, 32])
def test_a_variable_renamed_in_some_stays_is_refused_until_mapped(run, expected, new_name, renamed_count):
    frames = edit_variable(NEW_DATA, "Lactate", None, NEW_DATA["stays"]["stay_id"][:renamed_count], variable=new_name)
    with pytest.raises(UserError, match=re.escape(f"--rename '{new_name}=Lactate'")):
        predict(run, frames)
    assert_same_scores(predict(run, frames, rename={new_name: "Lactate"}), expected)


def test_a_rarer_variable_beside_an_unrelated_new_one_is_not_refused(run):
    is_lactate = NEW_DATA["events"]["variable"] == "Lactate"
    is_dropped = is_lactate & NEW_DATA["events"]["stay_id"].isin(NEW_DATA["stays"]["stay_id"][:28])
    urea = NEW_DATA["events"][is_lactate & NEW_DATA["events"]["stay_id"].isin(NEW_DATA["stays"]["stay_id"][::2])]
    events = pd.concat([NEW_DATA["events"][~is_dropped], urea.assign(variable="Urea")])
    assert len(predict(run, NEW_DATA | {"events": events})) == 40


def test_a_variable_with_only_text_values_is_not_reported_as_absent(run, capsys):
    frames = select_stays(NEW_DATA, ["new1"])
    events = frames["events"]
    values = events["value"].astype(object).mask(events["variable"] == "Lactate", "haemolysed")
    predict(run, frames | {"events": events.assign(value=values)})
    assert "usable values of Lactate" in capsys.readouterr().out


def test_a_small_factor_is_another_scale_if_the_distributions_hardly_overlap(run):
    frames = make_hospital(60, seed=2, prefix="new")
    with pytest.raises(UserError, match="'Heart rate' is on another scale"):
        predict(run, edit_variable(frames, "Heart rate", lambda values: values * 0.62))
    assert len(predict(run, edit_variable(frames, "Heart rate", lambda values: values * 1.25))) == 60


@pytest.mark.parametrize(
    ("name", "convert", "unit", "stay_counts"),
    [
        ("Creatinine", lambda values: values * 88.4, "µmol/L", (40, 1)),
        ("Creatinine", lambda values: values * 88.4, "", (40, 1)),
        ("Creatinine", lambda values: values * 88.4, "mg/dL", (40,)),
        ("Lactate", lambda values: values * 9, "", (40,)),
        ("Temperature", lambda values: values * 1.8 + 32, "", (40, 1)),
        ("FiO2", lambda values: values / 100, "", (40, 1)),
    ],
)
def test_another_unit_is_converted_or_refused(any_run, expected, name, convert, unit, stay_counts):
    frames = edit_variable(NEW_DATA, name, convert, unit=unit)
    if any_run.config.data.use_concepts and (unit == "µmol/L" or name in ("Temperature", "FiO2")):
        pd.testing.assert_series_equal(predict(any_run, frames), expected, rtol=0, atol=0.02)
        return
    cause = "is in µmol/L" if unit == "µmol/L" else "is on another scale"
    for stay_count in stay_counts:
        with pytest.raises(UserError, match=f"1. '{name}' {cause}") as error_info:
            predict(any_run, select_stays(frames, NEW_DATA["stays"]["stay_id"][:stay_count]))
        assert "\n2. " not in str(error_info.value)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"age": NEW_DATA["stays"]["age"] * 12}, "'age' is on another scale"),
        ({"ward": "North"}, "No stay has a readable fact 'ward'"),
        ({"bmi": "obese"}, "No stay has a readable fact 'bmi'"),
    ],
)
def test_a_fact_with_another_coding_is_refused(any_run, columns, cause):
    with pytest.raises(UserError, match=cause):
        predict(any_run, edit_stays(NEW_DATA, **columns))


def test_valid_but_extreme_data_is_not_refused(any_run, expected):
    extreme = select_stays(NEW_DATA, ["new0"])
    for name, value in {"Creatinine": 14, "Lactate": 22, "Heart rate": 210, "Temperature": 28}.items():
        extreme = edit_variable(extreme, name, value=value)
    assert predict(any_run, extreme).iloc[0] > expected["new0"]
    assert_same_scores(predict(any_run, select_stays(NEW_DATA, expected.nlargest(20).index)), expected)
    assert len(predict(any_run, drop_variables(NEW_DATA, RARE_VARIABLE))) == 40
    assert len(predict(any_run, drop_variables(select_stays(NEW_DATA, ["new0", "new1"]), "Lactate"))) == 2


@pytest.mark.parametrize("command", ["predict", "evaluate", "explain"])
def test_one_error_lists_every_problem_with_a_flag_that_works(run, vitimm, tmp_path, command):
    frames = edit_variable(NEW_DATA, "Creatinine", lambda values: values * 88.4, unit="")
    frames = edit_variable(edit_variable(frames, "Lactate", variable="Lactat"), "FiO2", unit="L/min")
    frames = drop_variables(frames, "Temperature") | {"stays": NEW_DATA["stays"].drop(columns="sex")}
    arguments = [command, run.folder, "--data", write_cohort(frames, tmp_path / "data"), "--out", tmp_path / "out"]
    arguments += ["--stay", "new1"] if command == "explain" else []
    failure = vitimm(*arguments)
    assert (failure.status, (tmp_path / "out").exists()) == (2, False)
    flags = [line for line in re.findall(r"^(?:     |  or )(--.*)$", failure.err, re.M) if "YOURS" not in line]
    flags.remove("--concept Lactat=lactate")  # an alternative to --rename
    flags = [flag for flag in flags if not flag.startswith(("--same-unit", "--without Lactate", "--without Crea"))]
    assert sorted(flags) == [
        "--rename Lactat=Lactate",
        "--unit Creatinine=umol/L",
        *(f"--without {name}" for name in ("FiO2", "Temperature", "sex")),
    ]
    result = vitimm(*arguments, *shlex.split(" ".join(flags)))
    assert (result.status, "Scored without" in result.out) == (0, True)


def test_without_scores_like_stays_that_lack_the_input_and_same_unit_accepts_a_label(run, expected):
    one_stay = select_stays(NEW_DATA, ["new1"])
    expected_without = predict(run, edit_stays(drop_variables(one_stay, "Lactate"), bmi=np.nan))
    assert_same_scores(expected_without, predict(run, NEW_DATA, without=["lactate", "bmi"]))
    assert expected_without.iloc[0] != expected["new1"]
    relabelled = edit_variable(NEW_DATA, "Heart rate", unit="Schläge/min")
    assert_same_scores(predict(run, relabelled, same_unit="Heart rate"), expected)
    with pytest.raises(UserError, match="Did you mean 'Lactate'"):
        predict(run, NEW_DATA, without="Lactat")


def test_an_added_variable_is_named_and_changes_no_score(run, expected, capsys):
    urea = NEW_DATA["events"].query("variable == 'Lactate'").assign(variable="Urea")
    assert_same_scores(predict(run, NEW_DATA | {"events": pd.concat([NEW_DATA["events"], urea])}), expected)
    assert "not trained on them: Urea." in capsys.readouterr().out


def make_stay(frames, stay_id):
    frames = select_stays(frames, [stay_id])
    events = frames["events"].rename(columns={"time": "hours"}).drop(columns="stay_id").sort_values("hours")
    events = events.assign(kind="measurement", code="", text="", end_hours=np.nan)
    facts = frames["stays"].iloc[0][["age", "ward", "bmi"]].to_dict()
    return Stay(stay_id, events, facts=facts | {"sex": {"F": "female", "M": "male"}[frames["stays"]["sex"].item()]})


def test_stays_in_memory_are_read_and_refused_like_files(run, expected):
    stay_id = NEW_DATA["stays"]["stay_id"][NEW_DATA["stays"]["ward"] == "3"].iloc[0]
    respelt = edit_stays(edit_variable(NEW_DATA, "Heart rate", unit="/min", variable="heart_rate"), ward=3)
    assert run.score([make_stay(respelt, stay_id)])[0, 0] == pytest.approx(expected[stay_id])
    stay = make_stay(edit_variable(NEW_DATA, "Creatinine", lambda values: values * 88.4, unit=""), stay_id)
    for score in (run.score, lambda stays: vitimm_core.onnx_inputs(run, stays)):
        with pytest.raises(UserError, match="'Creatinine' is on another scale"):
            score([stay])
    assert run.score([stay], without=["Creatinine"]) == Run(run.folder, without="Creatinine").score([stay])


def test_each_member_of_an_ensemble_reads_by_its_own_schema(run, format_1_run, expected, tmp_path):
    ensemble = vitimm_core.ensemble([run, format_1_run], out=tmp_path / "ensemble")
    renamed = edit_variable(NEW_DATA, "Lactate", variable="Lactic acid")
    with pytest.raises(UserError, match="'Lactate'"):
        predict(ensemble, renamed)
    assert_same_scores(predict(ensemble, renamed, rename="Lactic acid=Lactate"), predict(ensemble, NEW_DATA))


def make_two_unit_hospital(unit="mg/dL"):
    frames = make_hospital(80)
    return edit_variable(frames, "Lactate", lambda values: values * 9, frames["stays"]["stay_id"][::4], unit=unit)


def write_plugin(directory, code):
    (directory / "lactate.py").write_text(code, "utf-8")
    return f"lactate={directory / 'lactate.py'}"


@pytest.mark.parametrize(
    "code", [None, README_PLUGIN, UNIT_IGNORING_PLUGIN], ids=["clinical", "readme", "unit-ignoring"]
)
def test_two_units_that_do_not_convert_are_refused_for_any_plugin_in_training_and_afterwards(code, tmp_path):
    modality = write_plugin(tmp_path, code) if code else "clinical"
    with pytest.raises(
        UserError, match=r"(?s)'Lactate' is in mmol/L, but in U/L in 20 stays.*--separate-units Lactate"
    ):
        train_run(make_two_unit_hospital("U/L"), tmp_path, modality=modality)
    run = train_run(make_two_unit_hospital(), tmp_path, modality=modality, separate_units="Lactate")
    assert (
        max(series.mean for series in run.model.spec.modalities[0].layout.series if series.name in ("L", "Lactate")) < 3
    )
    run = train_run(make_hospital(60), tmp_path / "one-unit", modality=modality)
    with pytest.raises(UserError, match="'Lactate' is in U/L in 1 stay, where mmol/L is expected"):
        predict(run, edit_variable(NEW_DATA, "Lactate", lambda values: values * 9, ["new5"], unit="U/L"))
    assert_same_scores(predict(run, edit_variable(NEW_DATA, "Lactate", variable="LACTATE")), predict(run, NEW_DATA))
    with pytest.raises(UserError, match=r"--rename (LAK|YOURS)=L"):
        predict(run, edit_variable(NEW_DATA, "Lactate", variable="LAK"))


def test_a_plugin_that_reads_unconverted_values_is_refused_two_units(tmp_path):
    with pytest.raises(UserError, match="'Lactate' is in mmol/L, but in mg/dL in 20 stays"):
        train_run(make_two_unit_hospital(), tmp_path, modality=write_plugin(tmp_path, UNIT_IGNORING_PLUGIN))


def test_two_units_within_one_stay_are_refused_by_a_preview(tmp_path):
    frames = make_hospital(30)
    frames["events"].loc[frames["events"].query("variable == 'Lactate'").index[2], "unit"] = "U/L"
    with pytest.raises(UserError, match="'Lactate' is in mmol/L, but in U/L"):
        vitimm_core.preview(frames, modality=write_plugin(tmp_path, README_PLUGIN), stay="0", out=tmp_path / "out")


def test_a_plugin_that_converts_units_may_be_given_both(tmp_path):
    run = train_run(make_two_unit_hospital(), tmp_path, modality=write_plugin(tmp_path, CONVERTING_PLUGIN))
    converted = predict(run, edit_variable(NEW_DATA, "Lactate", lambda values: values * 9, unit="mg/dL"))
    assert converted.to_numpy() == pytest.approx(predict(run, NEW_DATA).to_numpy(), abs=0.02)


@pytest.mark.parametrize(("stay_step", "is_refused"), [(1, True), (2, False)])
def test_a_missing_modality_is_refused_only_if_training_stays_rarely_lacked_it(stay_step, is_refused, tmp_path):
    frames = make_hospital(60)
    doses = frames["stays"][["stay_id"]][::stay_step].assign(time=2, variable="Heparin", value=5000, unit="units")
    events = pd.concat([frames["events"].assign(kind="measurement"), doses.assign(kind="medication")])
    text = make_tiny_text_encoder(tmp_path / "text")
    run = train_run(frames | {"events": events}, tmp_path, modality=["clinical", "medications"], text=text)
    masked_scores = predict(run, NEW_DATA, without="medications")
    if is_refused:
        with pytest.raises(UserError, match=r"(?s)No stay has the modality 'medications'.*--without medications"):
            predict(run, NEW_DATA)
    else:
        assert_same_scores(predict(run, NEW_DATA), masked_scores)


def test_a_stay_with_nothing_readable_is_marked_in_its_row(run, tmp_path):
    frames = make_hospital(60)
    frames["events"] = frames["events"][frames["events"]["stay_id"] != "7"]
    for _ in range(2):  # the marked file can be replaced
        vitimm_core.predict(run, frames, out=tmp_path / "risks.csv")
    for path in (tmp_path / "risks.csv", train_run(frames, tmp_path).folder / "predictions.csv"):
        notices = read_csv(path).set_index("stay_id")["notice"].fillna("")
        assert notices[notices != ""].to_dict() == {"7": "Nothing readable in this stay"}
    assert list(vitimm_core.predict(run, NEW_DATA).columns) == ["stay_id", "probability"]


@pytest.mark.parametrize("command", ["predict", "evaluate", "explain"])
def test_a_run_of_real_data_is_not_applied_to_the_synthetic_cohort(run, vitimm, tmp_path, command):
    result = vitimm(command, run.folder, "--out", tmp_path / "out")
    assert (result.status, "--data" in result.err, (tmp_path / "out").exists()) == (2, True, False)
