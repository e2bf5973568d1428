"""`--folds`, `--seeds` and `--split-by`."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from synthetic_data import FAST_SETTINGS
from synthetic_hospital import convert_to_dates, edit_stays, make_hospital
from tiny_models import make_tiny_text_encoder, no_report  # noqa: F401

import vitimm_core
from vitimm_core.api import members
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.errors import UserError
from vitimm_core.runs.pooling import pool_results
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.sources.preparation import open_data
from vitimm_core.tasks import infer_task
from vitimm_core.tasks.folds import assign_stratified_folds, select_validation_patients, sort_patients_by_label
from vitimm_core.training.labelled_cohort import LabelledCohort
from vitimm_core.training.plan import TrainingPlan

TREES = {"modality": "clinical", "model": "trees", "label": "died"}


@pytest.fixture(scope="module", autouse=True)
def limit_boosting_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitimm_core.models.trees.boosting.MAX_ROUND_COUNT", 20)
        yield


def make_patients(stay_count=90, **options):
    """Return a hospital with dates, in which the last 20 stays are readmissions of the first 20 patients."""
    frames = convert_to_dates(make_hospital(stay_count, **options))
    stay_ids = frames["stays"]["stay_id"].to_numpy()
    return edit_stays(frames, subject_id=[f"p{name}" for name in stay_ids[np.arange(stay_count) % (stay_count - 20)]])


def build_plan(frames, **flags):
    """Return the plan of `train`, and the stays with their `fold` or `split`. Nothing is fitted."""
    arguments = CommandArguments.parse(data=frames, **{"label": "died"} | flags)
    config = arguments.build_config()
    dataset = open_data(arguments.build_training_data_spec(config))
    plan = TrainingPlan(LabelledCohort.from_config(dataset, config, [], arguments.load_splits(dataset)), [], [])
    table = dataset.stays[["stay_id"]].assign(split=plan.labelled.stay_splits, fold=plan.stay_folds)
    stays = frames["stays"].drop(columns="split", errors="ignore")
    return plan, stays.merge(table.iloc[plan.labelled.cohort.stay_rows], on="stay_id")


def read_predictions(run):
    return pd.read_csv(run.folder / "predictions.csv", dtype={"stay_id": str})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frames = make_patients()
    run = vitimm_core.train(frames, out=tmp_path_factory.mktemp("folds") / "run", folds=3, seeds=2, seed=4, **TREES)
    return SimpleNamespace(frames=frames, run=run, predictions=read_predictions(run))


def test_each_stay_is_predicted_once_a_seed_on_the_same_folds(study):
    predictions = study.predictions.merge(study.frames["stays"], on="stay_id")
    assert list(study.predictions) == ["stay_id", "split", "fold", "seed", "label", "probability"]
    assert set(predictions["split"]) == {"test"}
    assert predictions.groupby("stay_id")["seed"].agg(list).tolist() == [[4, 5]] * 90
    assert (predictions["label"] == predictions["died"]).all()
    assert (predictions.groupby("subject_id")["fold"].nunique() == 1).all()
    assert predictions.groupby("stay_id")["probability"].nunique().max() == 2
    assert sorted(path.name for path in study.run.folder.glob("*/*/*.json")) == ["run.json"] * 6 + ["trees.json"] * 6
    assert not list(study.run.folder.glob("checkpoints*"))


def test_the_metrics_pool_the_predictions_and_count_each_stay_once(study):
    metrics, (labels, risks) = study.run.metrics, study.predictions[["label", "probability"]].to_numpy().T
    differences = risks[labels == 1][:, None] - risks[labels == 0]
    assert metrics["test"]["auroc"] == pytest.approx((np.sign(differences).mean() + 1) / 2, abs=1e-4)
    assert (metrics["test"]["stays"], metrics["test"]["positives"]) == (90, study.frames["stays"]["died"].sum())
    assert metrics["test"]["threshold"] == pytest.approx(risks.mean(), abs=1e-6)
    assert len(metrics["folds"]) == 6


@pytest.mark.parametrize(("offset", "is_expected"), [(0, False), (0.3, True)])
def test_a_pooled_auroc_that_the_folds_offsets_lower_gets_a_warning(study, offset, is_expected):
    result = read_evaluation_result(study.run.folder)
    folds, result.warnings = result.stays["fold"].to_numpy(), []
    result.scores = 0.1 + 0.01 * result.targets + offset * folds[:, None]
    pooled = pool_results([result.select_rows(folds == fold) for fold in range(3)], study.frames["stays"]["stay_id"])
    assert any(warning.startswith("The pooled AUROC is over") for warning in pooled.warnings) == is_expected


def test_a_stay_is_scored_by_the_members_that_held_it_out_and_new_stays_by_all(study):
    logits = []
    for index, (_, rows) in enumerate(study.predictions.groupby(["fold", "seed"])):
        scores = vitimm_core.predict(study.run.members[index], study.frames).set_index("stay_id")["probability"]
        assert scores[rows["stay_id"]].to_numpy() == pytest.approx(rows["probability"].to_numpy(), abs=1e-6)
        logits.append(np.log(scores / (1 - scores)))
    expected = 1 / (1 + np.exp(-np.mean(logits, axis=0)))
    assert vitimm_core.predict(study.run.folder, study.frames)["probability"].to_numpy() == pytest.approx(expected)


def test_evaluate_counts_every_patient_of_the_folds_as_seen(study, tmp_path):
    with pytest.raises(UserError, match="trained or tuned on"):
        vitimm_core.evaluate(study.run, study.frames, out=tmp_path / "same")
    new_frames = make_patients(40, seed=1, prefix="new")
    frames = {name: pd.concat([frame, new_frames[name]]) for name, frame in study.frames.items()}
    assert vitimm_core.evaluate(study.run, frames, out=tmp_path / "mixed")["test"]["stays"] == 40


def test_a_stopped_run_resumes_without_refitting_its_finished_members(study, tmp_path, monkeypatch):
    fit_model, seeds = members.fit_model, []

    def fit_or_stop(experiment, *arguments):
        seeds.append(experiment.spec.config.training.seed)
        if len(seeds) == 4:
            raise KeyboardInterrupt
        return fit_model(experiment, *arguments)

    monkeypatch.setattr(members, "fit_model", fit_or_stop)
    flags = TREES | {"out": tmp_path / "run", "folds": 3, "seeds": 2, "seed": 4, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        vitimm_core.train(study.frames, **flags)
    with pytest.raises(UserError, match="folds was 3 and is now 2"):
        vitimm_core.train(study.frames, **flags | {"folds": 2})
    run = vitimm_core.train(study.frames, **flags)
    assert seeds == [4, 5, 4, 5, 5, 4, 5]
    assert read_predictions(run).equals(study.predictions)
    assert run.metrics == study.run.metrics


def test_cross_validated_runs_combine_with_equal_weights_on_the_same_folds_only(study, tmp_path):
    other = vitimm_core.train(study.frames, out=tmp_path / "other", folds=3, **TREES)
    combined = vitimm_core.ensemble([study.run, other], out=tmp_path / "combined")
    assert combined.weights == [0.5, 0.5]
    assert read_predictions(combined)["fold"].equals(read_predictions(other)["fold"])
    assert combined.metrics["test"]["stays"] == len(vitimm_core.predict(combined, study.frames)) == 90
    repeated = vitimm_core.train(study.frames, out=tmp_path / "repeated", seeds=2, **TREES)
    with pytest.raises(UserError, match="their --folds differ"):
        vitimm_core.ensemble([study.run, repeated], out=tmp_path / "refused")
    predictions = read_predictions(repeated)
    assert "fold" not in predictions
    assert predictions.groupby("stay_id")["split"].agg(["size", "nunique"]).to_numpy().tolist() == [[2, 1]] * 90
    test_count = repeated.metrics["test"]["stays"]
    assert vitimm_core.evaluate(repeated, study.frames, out=tmp_path / "test")["test"]["stays"] == test_count


def test_label_screening_and_scales_see_only_the_training_part_of_a_fold(tmp_path):
    frames = edit_stays(make_hospital(160), site=np.repeat(["a", "b"], 80))
    stays = frames["stays"]
    noise = np.random.default_rng(0).integers(0, 2, 160)
    frames = edit_stays(frames, flag=stays["died"].where(stays["site"] == "a", noise), bmi=stays["bmi"] + stays.index)
    run = vitimm_core.train(frames, out=tmp_path / "run", folds=2, split_by="site", fact=["flag", "bmi"], **TREES)
    specs = [model.spec for model in run.models]  # fold 0 holds out site a
    assert ["flag" in spec.fact_columns for spec in specs] == [True, False]
    assert [spec.fact_encoder.numbers["bmi"][0] > 107 for spec in specs] == [True, False]
    warnings = json.loads((run.folder / "evidence.json").read_text())["warnings"]
    assert any(warning.startswith("In fold 1 only. Left out of the inputs: 'flag'") for warning in warnings)
    explanation = vitimm_core.explain(run, frames, stay="7", out=tmp_path / "explanation")
    scores = vitimm_core.predict(run, frames).set_index("stay_id")["probability"]
    assert explanation["probability"] == pytest.approx(scores["7"], abs=1e-6)


def check_members_reproduce_their_folds(run, frames, column):
    for fold, rows in read_predictions(run).groupby("fold"):
        scores = vitimm_core.predict(run.select_fold(fold), frames)
        scores = rows.merge(scores, "left", on=[name for name in ("stay_id", "hours") if name in rows])
        assert scores[f"{column}_x"].to_numpy() == pytest.approx(scores[f"{column}_y"].to_numpy(), abs=1e-4)


def test_all_cutoffs_of_a_stay_share_a_fold(tmp_path):
    run = vitimm_core.train(frames := make_hospital(50), out=tmp_path / "run", folds=2, every=24, **TREES)
    stays = read_predictions(run).groupby("stay_id")
    assert stays["hours"].agg(list).tolist() == [[24, 48, 72]] * 50
    assert (stays["fold"].nunique() == 1).all()
    check_members_reproduce_their_folds(run, frames, "probability")


def test_networks_store_their_frozen_text_encoder_once(tmp_path):
    frames, text = make_hospital(60), make_tiny_text_encoder(tmp_path / "encoder")
    settings = FAST_SETTINGS | {"modality": "clinical", "label": "bmi", "text": text, "epochs": 1}
    run = vitimm_core.train(frames, out=tmp_path / "run", folds=2, **settings)
    assert [path.parent for path in run.folder.rglob("model.safetensors")] == [run.folder / "text"]
    check_members_reproduce_their_folds(run, frames, "prediction")
    with pytest.raises(UserError, match="without --folds"):
        vitimm_core.train(frames, init=run, out=tmp_path / "refused")


@pytest.mark.parametrize("seed", range(12))
def test_folds_and_validation_splits_are_balanced_by_label(seed):
    rng = np.random.default_rng(seed)
    stay_count, fold_count, class_count = rng.integers(40, 300), rng.integers(2, 8), 2 + seed % 3
    patients = rng.integers(stay_count, size=stay_count).astype(str)
    labels = pd.Series(patients).map({name: int(rng.random() ** 2 * class_count) for name in patients})
    task = infer_task(frame := labels.to_frame("label"))
    order = sort_patients_by_label(task, task.encode_targets(frame), patients, np.arange(stay_count))
    classes = labels.groupby(patients).first()
    counts = pd.crosstab(classes, assign_stratified_folds(order, fold_count))
    assert counts.to_numpy().sum() == len(set(patients))
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1
    assert classes[select_validation_patients(order)].nunique() > 1


def test_folds_ignore_the_seed_and_the_row_order_and_keep_duplicates_together():
    frames = make_hospital(80)
    copies = {name: frame[frame["stay_id"].astype(int) < 10] for name, frame in frames.items()}
    frames = {
        name: pd.concat([frame, copies[name].assign(stay_id="copy" + copies[name]["stay_id"])])
        for name, frame in frames.items()
    }
    folds = build_plan(frames, folds=5)[1].set_index("stay_id")["fold"]
    shuffled = frames | {"stays": frames["stays"].sample(frac=1, random_state=0)}
    assert build_plan(shuffled, folds=5, seed=9)[1].set_index("stay_id")["fold"].to_dict() == folds.to_dict()
    assert all(folds[f"copy{index}"] == folds[str(index)] for index in range(10))


def test_folds_keep_the_test_stays_of_the_splits_flag_unseen_and_override_a_split_column(tmp_path):
    frames = edit_stays(make_hospital(60), split=np.repeat(["train", "val", "test"], 20))
    frames["stays"][["stay_id", "split"]].to_csv(path := tmp_path / "splits.csv", index=False)
    plan, stays = build_plan(frames, folds=4, splits=path)
    assert set(stays["stay_id"].astype(int)) == set(range(40))
    assert plan.labelled.cohort.flow[-1] == ("test split, kept out of the folds", 20)
    plan, stays = build_plan(frames, folds=4)
    assert len(stays) == 60
    assert plan.labelled.warnings[0].startswith("--folds overrides the data's own splits")


@pytest.mark.parametrize(
    ("name", "date_format"), [("start", None), ("surgery", "%d/%m/%Y"), ("surgery_month", "%Y-%m"), ("era", "%j")]
)
def test_a_split_by_date_tests_on_later_stays_of_new_patients(name, date_format):
    frames = make_patients(140)
    if date_format:
        frames = edit_stays(frames, **{name: frames["stays"]["start"].dt.strftime(date_format)})
    plan, stays = build_plan(frames, split_by=name)
    is_test = stays["split"] == "test"
    assert stays["start"][~is_test].max() < stays["start"][is_test].min()
    assert (stays.groupby("subject_id")["split"].nunique() == 1).all()
    assert set(stays["split"]) == {"train", "val", "test"}
    assert 15 <= is_test.sum() <= 30
    assert plan.labelled.cohort.flow[-1] == (f"patient's first stay is in an earlier period of {name}", 20)


def test_folds_by_date_are_consecutive_periods():
    stays = build_plan(make_patients(), split_by="start", folds=5)[1].sort_values("start")
    assert stays["fold"].tolist() == np.repeat(range(5), 14).tolist()


@pytest.mark.parametrize(("flags", "partition"), [({}, "is_test"), ({"folds": 3}, "fold")])
def test_a_split_by_hospital_holds_out_whole_hospitals(flags, partition):
    hospitals = np.random.default_rng(0).choice([73, 110, 167, 264, 420, 443, np.nan], 140)
    plan, stays = build_plan(edit_stays(make_patients(140), hospital_id=hospitals), split_by="hospital_id", **flags)
    stays["is_test"] = stays["split"] == "test"
    assert stays[partition].nunique() == flags.get("folds", 2)
    assert all((stays.groupby(name)[partition].nunique() == 1).all() for name in ("hospital_id", "subject_id"))
    flow = dict(plan.labelled.cohort.flow)
    assert flow["no value of hospital_id"] == np.isnan(hospitals).sum()
    assert flow["patient's first stay has another hospital_id"] == 140 - len(stays) - np.isnan(hospitals).sum()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"folds": 1}, "setting folds cannot be 1"),
        ({"seeds": 0}, "setting seeds cannot be 0"),
        ({"folds": 41}, "the cohort has 40 patients"),
        ({"split_by": "wrad"}, "ward"),
        ({"split_by": "start"}, "no stay has a value"),
        ({"split_by": "subject_id"}, "already by patient"),
        ({"split_by": "died"}, "names a label"),
        ({"split_by": "ward", "folds": 4}, "Use --folds 3"),
    ],
)
def test_an_impossible_design_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        build_plan(make_hospital(40), **flags)


@pytest.mark.parametrize("flags", [{}, {"out": "new/run"}, {"out": "new/run", "folds": 2}])
@pytest.mark.parametrize("error", [UserError, MemoryError])
def test_a_failed_command_leaves_no_empty_run(study, tmp_path, monkeypatch, flags, error):
    def raise_error(*_):
        raise error

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vitimm_core.models.trees.boosting.FoldBoosters.fit", raise_error)
    with pytest.raises(error):
        vitimm_core.train(study.frames, **TREES, **flags)
    assert not list(tmp_path.iterdir())
