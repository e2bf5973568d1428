"""`--outcome`, `--within` and `--where`, on timelines that are planted on a grid so that boundaries are frequent."""

import json

import numpy as np
import pandas as pd
import pytest
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.sources.preparation import open_data
from vitimm_core.tasks.outcomes.labels import collect_baseline_scores
from vitimm_core.tasks.study import select_study_samples

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

RULE = {"outcome": "marker > 4", "within": 6, "every": 3, "lookback": 9}
OUTCOME_FILE = '''
def find_onset(stay):
    """The first marker above 4."""
    events = stay.events
    return events["hours"][(events["variable"] == "marker") & (events["value"] > 4) & (events["hours"] >= -24)].min()
'''


def make_tables(seed, stay_count=60):
    rng = np.random.default_rng(seed)
    ends = rng.integers(2, 24, stay_count) * 1.5
    died = rng.random(stay_count) < 0.4
    stays = pd.DataFrame(
        {
            "stay_id": [f"{seed}-{index}" for index in range(stay_count)],
            "end": ends,
            "death_time": np.where(died, ends + rng.choice([0, 0, 3, 30], stay_count), np.nan),
            "age": rng.choice([40, 64, 65, 80, np.nan], stay_count),
            "sex": rng.choice(["F", "M"], stay_count),
            "ward": rng.choice(["3", "4", "CCU"], stay_count),
            "los": ends / 24,
            "died": died.astype(int),
        }
    )
    rows = []
    for stay_id, end in zip(stays["stay_id"], ends, strict=True):
        times = np.r_[-30, -1.5, np.arange(0, end + 4, 1.5)]
        for time in times[rng.random(len(times)) < 0.6]:
            value = rng.choice([rng.uniform(1, 4), 4, 5], p=[0.82, 0.12, 0.06])
            rows.append((stay_id, "marker", time, time + rng.choice([0, 0, 1.5, 6]), value, "mmol/L"))
        rows += [(stay_id, "tone", time, time, rng.normal(80, 9), "") for time in np.arange(0, end, 1.5)]
    return {
        "stays": stays,
        "events": pd.DataFrame(rows, columns=["stay_id", "variable", "time", "known", "value", "unit"]),
    }


def select_samples(tables, horizon=None, **flags):
    arguments = CommandArguments.parse(data=tables, **flags)
    config = arguments.build_config()
    dataset = open_data(arguments.build_training_data_spec(config, "preview"))
    return select_study_samples(dataset.replace_manifest(horizon=horizon), config)


def read_labels(cohort, name):
    keys = cohort.get_sample_keys()
    return dict(zip(zip(keys["stay_id"], keys["hours"], strict=True), cohort.sample_columns[name], strict=True))


def compute_expected_labels(tables, outcome, within, every):
    """A loop over stays and cut-offs that shares no code with the product."""
    labels = {}
    for stay in tables["stays"].itertuples():
        events = tables["events"].query("stay_id == @stay.stay_id and variable == 'marker' and time >= -24")
        times = [stay.death_time] if outcome == "death" else events["time"][events["value"] > 4].tolist()
        onset = min([time for time in times if not np.isnan(time)], default=np.inf)
        cutoff = every
        while cutoff <= stay.end and cutoff < onset and cutoff != stay.death_time:
            labels[stay.stay_id, cutoff] = int(onset <= cutoff + within)
            cutoff += every
    return labels


@pytest.mark.parametrize(("seed", "within", "every"), [(0, 6, 3), (1, 1.5, 1.5), (2, 12, 4.5)])
@pytest.mark.parametrize("outcome", ["death", "marker > 4", "file"])
def test_labels_match_an_independent_implementation(seed, within, every, outcome, tmp_path):
    tables = make_tables(seed)
    (tmp_path / "mine.py").write_text(OUTCOME_FILE)
    flag = f"file={tmp_path / 'mine.py'}" if outcome == "file" else outcome
    cohort = select_samples(tables, outcome=flag, within=within, every=every)
    expected = compute_expected_labels(tables, outcome, within, every)
    assert read_labels(cohort, f"{outcome} within {within:g} h") == expected
    assert 0 < sum(expected.values()) < len(expected)
    ends = tables["stays"].set_index("stay_id")["end"]
    early_count = sum(not label and ends[stay_id] < hours + within for (stay_id, hours), label in expected.items())
    assert (
        "Follow-up",
        f"Negative samples whose stay ends within {within:g} hours",
        early_count,
    ) in cohort.notes.checks
    assert cohort.sample_flow[0][1] - sum(count for _, count, _ in cohort.sample_flow[1:]) == len(expected)


def test_an_onset_on_a_boundary_is_not_moved_by_rounding():
    stays = pd.DataFrame({"stay_id": ["a"], "end": [2.0]})
    events = pd.DataFrame({"stay_id": "a", "variable": "marker", "time": [0, 0.8], "value": [1, 5]})
    flags = {"outcome": "marker>4", "within": 0.1, "every": 0.1, "time_unit": "hours"}
    labels = read_labels(select_samples({"stays": stays, "events": events}, **flags), "marker > 4 within 0.1 h")
    assert labels == {("a", step / 10): step == 7 for step in range(1, 8)}


def test_samples_whose_follow_up_passes_the_end_of_the_data_are_excluded_whatever_their_label():
    tables = make_tables(0)
    expected = {key: label for key, label in compute_expected_labels(tables, "rule", 6, 3).items() if key[1] <= 12}
    assert read_labels(select_samples(tables, horizon=18, **RULE), "marker > 4 within 6 h") == expected
    with pytest.raises(UserError, match="only the first 8 hours"):
        select_samples(tables, horizon=8, **RULE)


def test_the_baseline_is_the_last_measurement_that_is_known_and_within_the_lookback():
    tables = make_tables(3)
    cohort, markers = select_samples(tables, **RULE), tables["events"].query("variable == 'marker'")
    expected = []
    for stay_id, hours in cohort.get_sample_keys().itertuples(index=False):
        is_visible = (markers["stay_id"] == stay_id) & (markers["known"] <= hours) & (markers["time"] >= hours - 9)
        expected.append(markers["value"][is_visible].iloc[-1] if is_visible.any() else np.nan)
    is_train = np.arange(len(expected)) % 2 == 0
    scores = collect_baseline_scores(cohort, np.where(is_train, "train", "test"))["Last marker"]
    assert np.isnan(expected).any()
    assert scores == pytest.approx(np.nan_to_num(expected, nan=np.nanmedian(np.array(expected)[is_train])))


def test_a_rule_may_have_alternatives_words_and_a_unit():
    stays = pd.DataFrame({"stay_id": list("abcd"), "end": 30.0})
    rows = [("a", "Heart rhythm", 7, "vt", ""), ("b", "marker", 8, "0.5", "mmol/L"), ("c", "Heart rhythm", 7, "SR", "")]
    tables = {"stays": stays, "events": pd.DataFrame(rows, columns=["stay_id", "variable", "time", "value", "unit"])}
    cohort = select_samples(tables, outcome="heart_rhythm in (VT, VF) OR marker≤0.5mmol/l", within=6, hours=4)
    assert cohort.sample_columns["heart_rhythm in (VT, VF) or marker <= 0.5mmol/l within 6 h"].tolist() == [1, 1, 0, 0]


def test_a_time_of_outcome_counts_as_death_only_for_those_who_died():
    tables = make_tables(0)
    stays = tables["stays"].drop(columns="death_time").assign(outcome_time=tables["stays"]["end"])
    stays.loc[stays["died"].idxmax(), "outcome_time"] = np.nan
    cohort = select_samples(tables | {"stays": stays}, outcome="death", within=1000, hours=1)
    assert ("died at an unknown time", 1) in cohort.flow
    assert cohort.sample_columns["death within 1000 h"].tolist() == stays["died"].iloc[cohort.rows].tolist()
    with pytest.raises(UserError, match="'died' says who died, but not when"):
        select_samples(tables | {"stays": stays.drop(columns="outcome_time")}, outcome="death", within=6, hours=1)


@pytest.mark.parametrize(
    ("rules", "query"),
    [
        (["age >= 65"], "age >= 65"),
        (["sex != M"], "sex == 'F'"),
        (["age > 200", "age < 300"], "age > 200"),
        (["AGE<65", "sex = Female"], "age < 65 and sex == 'F'"),
        (["ward in (3.0, 'ccu') and age != 40 or los > 1"], "ward != '4' and age > 40 or los > 1"),
        (["ward not in [CCU]", "end_hours <= 12"], "ward != 'CCU' and end <= 12"),
    ],
)
def test_where_selects_the_stays_and_names_rules_on_the_future(rules, query):
    tables = make_tables(0)
    cohort = select_samples(tables, where=rules, hours=1)
    assert cohort.stays["stay_id"].tolist() == tables["stays"].query(query)["stay_id"].tolist()
    assert sum(count for _, count in cohort.flow[1:]) == len(tables["stays"]) - len(cohort.rows)
    assert bool(cohort.notes.warnings) == ("los" in query or "end" in query)


def test_where_compares_dates():
    tables = make_tables(0)
    tables["stays"]["start"] = pd.date_range("2020-01-01", periods=60, freq="D")
    assert select_samples(tables, where="start >= 2020-02-01", hours=1).rows.tolist() == list(range(31, 60))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"outcome": "marker > 4"}, "needs --within"),
        ({"within": 6}, "needs --outcome"),
        ({"outcome": "death", "within": 0}, "within cannot be 0"),
        ({"outcome": "death", "within": 6, "label": "died"}, "remove it or --label"),
        ({"outcome": "deth", "within": 6}, "Did you mean 'death'"),
        ({"outcome": "markr > 4", "within": 6}, "Did you mean 'marker'"),
        ({"outcome": "marker > 4 mg/dL", "within": 6}, "the data is in mmol/L"),
        ({"outcome": "marker > 4,5", "within": 6}, "Write a number"),
        ({"outcome": "marker > 4 and tone < 60", "within": 6}, "joins conditions with 'and'"),
        ({"outcome": "mine=absent.py", "within": 6}, "does not exist"),
        ({"where": "agee > 3"}, "Did you mean 'age'"),
        ({"where": "sex == femal"}, "Did you mean 'female'"),
        ({"where": "sex > 3"}, "needs numbers"),
        ({"where": "los > 2 days"}, "plain number"),
        ({"where": "18 <= age < 65"}, "cannot parse"),
        ({"where": "len(age) > 0"}, r"Unknown column 'len\(age\)'"),
        ({"where": "age > " + "1" * 3000}, "the limit is"),
    ],
)
def test_an_invalid_outcome_or_rule_is_refused_with_its_cause(flags, message):
    with pytest.raises(UserError, match=message):
        select_samples(make_tables(0, 20), hours=3, **flags)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def onset(stay): pass", "has no find_onset"),
        ("def find_onset(stay): return True", "returned True for stay 0-0"),
        ("def find_onset(stay):\n    return stay.facts['absent']", r"failed on stay 0-0: KeyError.*line 2"),
    ],
)
def test_a_faulty_outcome_file_is_refused_with_its_cause(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        select_samples(make_tables(0, 20), hours=1, outcome=str(tmp_path / "mine.py"), within=6)


def test_a_prepared_dataset_supplies_its_outcome_and_rules_as_defaults(tmp_path, capsys):
    tables = make_tables(0)
    with pytest.raises(UserError, match="Unknown column"):
        vitimm_core.prepare(tables, out=tmp_path / "data", where="agee > 1", hours=3)
    vitimm_core.prepare(tables, out=tmp_path / "data", outcome="death", within=6, every=3, where="age >= 65")
    output = capsys.readouterr()
    assert "positive for death within 6 h" in output.out + output.err
    cohort = select_samples(tmp_path / "data", where="sex == male")
    stays = tables["stays"].query("age >= 65 and sex == 'M'")
    assert read_labels(cohort, "death within 6 h") == compute_expected_labels(tables | {"stays": stays}, "death", 6, 3)
    assert not select_samples(tmp_path / "data", label="died").sample_columns


@pytest.fixture(scope="module")
def rule_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rule") / "run"
    flags = RULE | {"where": ["age >= 60", "los > 0.3"], "modality": "clinical", "model": "trees"}
    return vitimm_core.train(make_tables(4, 240), out=directory, **flags)


def test_a_run_stores_its_onsets_baseline_definition_and_audit(rule_run):
    result = read_evaluation_result(rule_run.folder)
    assert np.array_equal(result.stays["onset_hours"] <= result.stays["hours"] + 6, result.targets[:, 0])
    assert result.baseline_scores["Last marker"].shape == (len(result.stays),)
    assert "marker > 4 mmol/L" in " ".join(result.outcome_definition)
    assert [check for check in result.checks if check[0] == "Cohort rules"] == [
        ("Cohort rules", "los > 0.3", "known only after the cut-off")
    ]
    assert {"fails age >= 60", "no value for age >= 60", "fails los > 0.3"} <= dict(result.cohort_flow).keys()


def test_evaluate_derives_the_labels_again_and_predict_does_not_read_the_future(rule_run, tmp_path):
    tables = make_tables(5)
    vitimm_core.evaluate(rule_run, tables, out=tmp_path / "test")
    result = read_evaluation_result(tmp_path / "test")
    keys = result.stays[["stay_id", "hours"]].itertuples(index=False, name=None)
    stays = tables["stays"].query("age >= 60 and los > 0.3")
    expected = compute_expected_labels(tables | {"stays": stays}, "rule", 6, 3)
    assert dict(zip(keys, result.targets[:, 0], strict=True)) == expected

    predictions = vitimm_core.predict(rule_run, tables, hours=3)
    assert predictions["stay_id"].tolist() == tables["stays"].query("age >= 60 and death_time != 3")["stay_id"].tolist()
    past = {"stays": tables["stays"].drop(columns=["los", "died"]), "events": tables["events"].query("time <= 3")}
    pd.testing.assert_frame_equal(vitimm_core.predict(rule_run, past, hours=3, time_unit="hours"), predictions)
    assert len(vitimm_core.predict(rule_run, tables, hours=3, cohort="all", where="age < 50")) == sum(
        tables["stays"]["age"] < 50
    )
    young_stay_ids = tables["stays"].query("age < 50 and death_time != 3")["stay_id"].tolist()
    assert vitimm_core.predict(rule_run, tables, hours=3, where="age < 50")["stay_id"].tolist() == young_stay_ids
    with pytest.raises(UserError, match="not death within 6 h"):
        vitimm_core.predict(rule_run, tables, outcome="death")


def test_an_outcome_file_runs_only_when_named_and_its_path_is_not_stored(tmp_path, vitimm):
    path = tmp_path / "private_directory" / "mine.py"
    path.parent.mkdir()
    path.write_text(OUTCOME_FILE)
    for name, seed in (("train", 4), ("test", 5)):
        (tmp_path / name).mkdir()
        for table_name, table in make_tables(seed, 120).items():
            table.to_csv(tmp_path / name / f"{table_name}.csv", index=False)
    run, outcome = tmp_path / "run", ("--outcome", f"mine={path}")
    flags = ("--within", 12, "--hours", 3, "--modality", "clinical", "--model", "trees")
    assert vitimm("train", "--data", tmp_path / "train", *outcome, *flags, "--out", run).status == 0
    assert not any("private_directory" in file.read_text() for file in run.glob("*.json"))
    assert "The first marker above 4." in json.loads((run / "evidence.json").read_text())["outcome_definition"]
    data = ("--data", tmp_path / "test")
    assert "--outcome mine=FILE.py" in vitimm("evaluate", run, *data, "--out", tmp_path / "out").err
    assert vitimm("evaluate", run, *data, *outcome, "--out", tmp_path / "out").status == 0
    path.write_text("raise RuntimeError")
    assert vitimm("predict", run, *data, *outcome, "--out", tmp_path / "risks.csv").status == 0
