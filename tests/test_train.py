"""Training, through the command line and the Python API."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from synthetic_data import FAST_SETTINGS, get_fast_flags, make_cohort, write_cohort

import vitimm_core
from vitimm_core import UserError
from vitimm_core.sources import synthetic
from vitimm_core.storage.csv import read_csv

pytestmark = pytest.mark.usefixtures("few_boosting_rounds")

MODALITIES = ["clinical", "medications", "ecg", "cxr"]


def train_run(data, output_directory, **settings):
    return vitimm_core.train(
        data, out=output_directory, **{"modality": "clinical", "label": "died", **FAST_SETTINGS, **settings}
    )


@pytest.fixture(scope="module")
def synthetic_data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    synthetic.generate(directory, patients=60, seed=1)
    return directory


@pytest.fixture(scope="module")
def four_modality_run(synthetic_data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "four_modalities"
    return vitimm_core.train(
        synthetic_data_directory, modality=MODALITIES, out=output_directory, **FAST_SETTINGS | {"teacher": 0.6}
    )


def test_an_injected_signal_is_learned_and_the_metrics_agree_with_the_predictions(vitimm, tmp_path):
    data, run = write_cohort(make_cohort(200), tmp_path / "data"), tmp_path / "run"
    process = vitimm("train", "--data", data, "--modality", "clinical", "--epochs", 25, "--out", run, *get_fast_flags())
    assert process.status == 0, process.err
    assert "small preset" in process.out

    metrics, table = json.loads((run / "metrics.json").read_text()), read_csv(run / "predictions.csv")
    assert list(table.columns) == ["stay_id", "split", "label", "probability"]
    assert metrics["test"]["auroc"] > 0.95
    for split in ("val", "test"):
        rows = table[table["split"] == split]
        assert metrics[split]["auroc"] == pytest.approx(roc_auc_score(rows["label"], rows["probability"]))
        assert metrics[split]["auprc"] == pytest.approx(average_precision_score(rows["label"], rows["probability"]))
    assert not (run / "checkpoints").exists()


def test_predict_reproduces_the_training_scores_with_the_synthetic_data_notice(
    four_modality_run, synthetic_data_directory
):
    trained, predicted = (
        read_csv(four_modality_run.folder / "predictions.csv"),
        vitimm_core.predict(four_modality_run, synthetic_data_directory),
    )
    assert predicted["stay_id"].tolist() == trained["stay_id"].tolist()
    assert predicted["probability"].to_numpy() == pytest.approx(trained["probability"].to_numpy(), abs=1e-5)
    assert set(predicted["notice"]) == {"Synthetic data"}
    assert "Synthetic data" in four_modality_run.metrics["notices"][0]
    assert len(vitimm_core.predict(four_modality_run, synthetic_data_directory, cohort="all")) > len(predicted)


def test_the_report_contains_no_stay_id(four_modality_run):
    page = (four_modality_run.folder / "report.html").read_text()
    assert "Synthetic data" in page
    assert not [stay for stay in read_csv(four_modality_run.folder / "predictions.csv")["stay_id"] if stay in page]


def test_the_encoder_skips_absent_and_masked_images(four_modality_run, synthetic_data_directory):
    batch_sizes = []
    encoder = four_modality_run.model.estimator.network.image_encoders["cxr-image"]
    hook = encoder.register_forward_hook(lambda _module, inputs, _output: batch_sizes.append(len(inputs[0])))
    stay_count = len(vitimm_core.predict(four_modality_run, synthetic_data_directory))
    radiograph_count = sum(batch_sizes)
    vitimm_core.predict(four_modality_run, synthetic_data_directory, without="cxr")
    hook.remove()
    assert 0 < radiograph_count < stay_count
    assert (
        sum(batch_sizes)
        == radiograph_count
        == pd.read_parquet(four_modality_run.folder / "evidence.parquet")["present/cxr"].sum()
    )


def test_modality_selection_limits_the_texts_and_does_not_change_the_splits(
    four_modality_run, synthetic_data_directory, tmp_path
):
    run = vitimm_core.train(
        synthetic_data_directory, modality="ecg", seed=7, require="cxr", out=tmp_path / "run", **FAST_SETTINGS
    )
    assert run.model.spec.text_modalities == ["ecg"]
    splits, all_splits = (
        read_csv(directory / "predictions.csv").set_index("stay_id")["split"]
        for directory in (run.folder, four_modality_run.folder)
    )
    assert len(splits) < len(all_splits)
    assert splits.equals(all_splits[splits.index])


def test_an_allowed_leak_is_stated_by_every_output(synthetic_data_directory, tmp_path):
    settings = {"modality": "diagnoses", "allow_leak": "discharge-diagnoses", **FAST_SETTINGS}
    run = vitimm_core.train(synthetic_data_directory, out=tmp_path / "run", **settings)
    vitimm_core.predict(run, synthetic_data_directory, out=tmp_path / "run" / "scores.csv")
    for name in ("metrics.json", "predictions.csv", "report.html", "scores.csv"):
        assert "--allow-leak discharge-diagnoses" in (run.folder / name).read_text()
    with pytest.raises(UserError, match="computed from the diagnosis events"):
        vitimm_core.train(synthetic_data_directory, task="phenotyping", out=tmp_path / "other", **settings)


def test_nothing_is_fitted_on_validation_or_test_stays(tmp_path):
    frames = make_cohort(facts=True)
    first_run = train_run(frames, tmp_path / "a", teacher=0.6, epochs=1)
    table = read_csv(first_run.folder / "predictions.csv")
    held_out_ids = table["stay_id"][table["split"] != "train"]
    frames["events"].loc[frames["events"]["stay_id"].isin(held_out_ids), "value"] += 100
    frames["stays"].loc[frames["stays"]["stay_id"].isin(held_out_ids), ["age", "died"]] = (30, 1)
    second_run = train_run(frames, tmp_path / "b", teacher=0.6, epochs=1)

    assert first_run.model.spec == second_run.model.spec
    first_weights, second_weights = (run.model.estimator.network.state_dict() for run in (first_run, second_run))
    assert all(np.allclose(first_weights[name], second_weights[name], atol=1e-4) for name in first_weights)


@pytest.mark.parametrize("model", ["vitimm", "trees"])
@pytest.mark.parametrize(
    ("labels", "kind", "columns", "metric"),
    [
        (["died", "noise"], "multilabel", ["probability_died", "probability_noise"], "auroc"),
        (["destination"], "multiclass", ["probability_dead", "probability_Home", "probability_ward"], "auroc"),
        (["days"], "regression", ["prediction"], "r2"),
    ],
)
def test_each_task_type_is_learned_with_unknown_labels_masked(tmp_path, model, labels, kind, columns, metric):
    frames, rng = make_cohort(200), np.random.default_rng(0)
    died = frames["stays"]["died"]
    frames["stays"] = frames["stays"].assign(
        noise=rng.choice([0, 1, np.nan], 200),
        destination=np.where(died, "dead", rng.choice(["Home", "ward"], 200)),
        days=1000 + 50 * died + rng.normal(0, 5, 200),
    )
    frames["stays"].loc[:4, ["died", "noise", "destination", "days"]] = None
    run = train_run(frames, tmp_path / "run", label=labels, model=model, epochs=15, teacher=0.6)

    assert run.task.kind == kind
    assert run.metrics["test"][metric] > 0.65
    assert list(vitimm_core.predict(run, frames).columns) == ["stay_id", *columns]
    assert ["label unknown", 5] in json.loads((run.folder / "evidence.json").read_text())["flow"]


@pytest.mark.parametrize(
    "vision_settings",
    [
        {"encoder": "mobilenetv4_conv_small", "pooling": "mean"},
        {"encoder": "resnet10t"},
        {"encoder": "swin_tiny_patch4_window7_224", "size": 64},
    ],
)
def test_a_run_with_any_timm_encoder_trains_and_reloads(tmp_path, vision_settings):
    frames = make_cohort(40)
    run = train_run(frames, tmp_path / "run", chart=vision_settings | {"pretrained": False}, epochs=1, precision="fp32")
    assert vitimm_core.predict(run.folder, frames)["probability"].between(0, 1).all()
    if vision_settings.get("pooling") == "mean":
        assert run.model.estimator.network.projection["clinical-image"].weight.shape[1] == 1280


def test_a_fine_tuned_text_encoder_reloads(tmp_path):
    frames = make_cohort(40, facts=True)
    run = train_run(frames, tmp_path / "run", text={"frozen": False, "facts": True}, epochs=1)
    trained = read_csv(run.folder / "predictions.csv")["probability"].to_numpy()
    assert vitimm_core.predict(run.folder, frames)["probability"].to_numpy() == pytest.approx(trained, abs=1e-5)


def test_precedence_is_flags_then_config_file_then_preset_then_defaults(vitimm, synthetic_data_directory, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text('modality = ["ecg"]\nmodel = "trees"\nseed = 3\ndropout = 0.3\n[ecg]\nseconds = 3\n')
    flags = ["--preset", "base", "--seed", 4, "--set", "ecg.seconds=4"]
    assert (
        vitimm(
            "train", "--data", synthetic_data_directory, "--config", config_path, *flags, "--out", tmp_path / "run"
        ).status
        == 0
    )
    run = vitimm_core.Run(tmp_path / "run")
    assert (run.config.model.text.tokens, run.config.model.dropout, run.config.training.seed) == (512, 0.3, 4)
    assert run.model.spec.modalities[0].options["seconds"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--modality", "ekg"], "Did you mean 'ecg'?"),
        (["--modality", "clinical"], "is duplicated or reserved"),
        (["--modality", "cxr"], "No training stay has data for 'cxr'"),
        (["--label", "dead"], "Unknown column 'dead'"),
        (["--task", "phenotyping"], "Name the outcome with --label"),
        (["--fact", "died"], "is an outcome"),
        (["--preset", "tiny"], "'small', 'base' or 'paper'"),
        (["--epochs", "0"], "epochs cannot be 0"),
        (["--hours", "nan"], "hours cannot be"),
        (["--epoch", "3"], "Did you mean 'epochs'?"),
        (["--set", "learning_rat=1"], "Did you mean 'learning_rate'?"),
        (["--set", "clinical.variable=all"], "Did you mean 'clinical.variables'?"),
        (["--set", "chart.encoder=vit_tiny_patch16_22"], "Unknown encoder"),
        (["--set", "chart.encoder=vgg11", "--set", "chart.blocks=2", "--set", "chart.pretrained=false"], "needs a ViT"),
        (
            ["--set", "chart.size=16", "--set", "chart.encoder=densenet121", "--set", "chart.pretrained=false"],
            "cannot take images of 16 × 16",
        ),
        (["--set", "learning_rate=1e30"], "became NaN or infinite"),
        (["--config", "missing.toml"], "Cannot read the config"),
        (["--device", "cuda:99"], "sees no GPU"),
        (["--splits", "missing.csv:split"], "missing.csv"),
    ],
)
def test_a_user_error_exits_2_and_names_its_cause(vitimm, tmp_path, flags, message):
    data = write_cohort(make_cohort(40), tmp_path / "data")
    common_flags = ["--data", data, "--modality", "clinical", "--out", tmp_path / "run", *get_fast_flags()]
    process = vitimm("train", *common_flags, *([] if "--epochs" in flags else ["--epochs", 3]), *flags)
    assert (process.status, message in process.err, "Traceback" in process.err) == (2, True, False), process.err
    assert len(process.err.splitlines()) <= 3
    assert not list(tmp_path.glob("run/[!.]*"))


def test_the_real_demo_trains_both_tasks_and_scores_all_54_stays(vitimm, real_data, tmp_path):
    data_arguments = [real_data / "mimic-iv-demo", "--ecg", real_data / "mimic-iv-ecg-demo"]
    stdout = vitimm("prepare", *data_arguments, "--out", tmp_path / "data").out
    for line in ("54  stays of 47 patients", "9  of them positive", "35  of them with a study of kind ecg"):
        assert line in stdout
    for task, output_count in (("mortality", 1), ("phenotyping", 25)):
        run = vitimm_core.train(
            tmp_path / "data", modality=MODALITIES[:3], task=task, out=tmp_path / task, **FAST_SETTINGS
        )
        assert vitimm("predict", run.folder, "--data", *data_arguments, "--out", tmp_path / "scores.csv").status == 0
        scores = read_csv(tmp_path / "scores.csv").set_index("stay_id")
        assert scores.shape == (54, output_count)
        assert ((scores > 0) & (scores < 1)).all(axis=None)
