import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from synthetic_data import FAST_SETTINGS, make_cohort

from vitimm_core import Run, Stay, UserError, explain, predict, train
from vitimm_core.config.train import TrainConfig
from vitimm_core.explanation.ablation import compute_ablation_effects, rank_attributions
from vitimm_core.explanation.feature_groups import FeatureGroup, ablate_sample, iter_feature_groups
from vitimm_core.modalities.fitted_modality import fit_modality
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import SampleDataset
from vitimm_core.stay import EVENT_COLUMNS


def make_shifted_cohort(start, stay_count, **options):
    """Return a cohort whose signal, a high lactate, begins at hour `start`."""
    frames = make_cohort(stay_count, **options)
    frames["events"]["time"] = (frames["events"]["time"] + start - 36) % 48
    return frames


def make_stay(rows, **fields):
    defaults = {"kind": "measurement", "code": "", "end_hours": np.nan, "unit": "", "text": ""}
    events = pd.DataFrame([defaults | row for row in rows]).sort_values("hours", ignore_index=True)
    return Stay("a", events.filter(EVENT_COLUMNS), **fields)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("attributions") / "run"
    return train(data=make_cohort(200), modality="clinical", label="died", out=out, **FAST_SETTINGS | {"epochs": 15})


@pytest.fixture(scope="module")
def new_cohort():
    return make_cohort(30, seed=1, prefix="new")


@pytest.fixture(scope="module")
def positive_stay_id(new_cohort):
    return new_cohort["stays"].query("died == 1")["stay_id"].iloc[0]


@pytest.mark.parametrize(("model", "start"), [("vitimm", 36), ("vitimm", 12), ("trees", 36), ("trees", 12)])
def test_the_top_attribution_is_the_variable_and_quarter_with_the_signal(model, start, run, tmp_path):
    if (model, start) != ("vitimm", 36):
        settings = FAST_SETTINGS | {"epochs": 15, "model": model}
        run = train(data=make_shifted_cohort(start, 200), modality="clinical", label="died", out=tmp_path, **settings)
    frames, top_attributions = make_shifted_cohort(start, 80, seed=1), []
    for stay_id in frames["stays"].query("died == 1")["stay_id"]:
        rows = frames["events"][frames["events"]["stay_id"] == stay_id].rename(columns={"time": "hours"})
        sample = run.model.build_sample(make_stay(rows.to_dict("records")))
        scores, effects = compute_ablation_effects(run, {run.model: sample})
        if scores[0] >= run.calibration.thresholds[0]:
            top = rank_attributions(effects, 0)[0]
            top_attributions.append((top.group.name, top.group.get_hour_range(48), top.effect > 0))
    assert len(top_attributions) >= 20
    assert top_attributions.count(("Lactate", (start, start + 12), True)) >= 0.9 * len(top_attributions)


def test_an_effect_equals_the_change_in_prediction_when_its_events_are_deleted(
    run, new_cohort, positive_stay_id, tmp_path
):
    record = explain(run, new_cohort, stay=positive_stay_id, out=tmp_path)
    events = new_cohort["events"]
    ablated_cohort = new_cohort | {"events": events[(events["variable"] != "Lactate") | (events["time"] < 36)]}
    before, after = (
        predict(run, data).set_index("stay_id")["probability"][positive_stay_id]
        for data in (new_cohort, ablated_cohort)
    )

    top = record["attributions"][0]
    assert [top[key] for key in ("modality", "name", "start_hours", "end_hours")] == ["clinical", "Lactate", 36, 48]
    assert record["probability"] == pytest.approx(before, abs=1e-5)
    assert top["effect"] == pytest.approx(before - after, abs=1e-5)
    magnitudes = [abs(entry["effect"]) for entry in record["attributions"]]
    assert len(magnitudes) == 16 and magnitudes == sorted(magnitudes, reverse=True)
    assert [entry["name"] for entry in record["modalities"]] == ["clinical"]


def test_attributions_change_when_the_weights_are_shuffled(run, new_cohort, positive_stay_id, tmp_path):
    weights_path = shutil.copytree(run.folder, tmp_path / "random") / "weights.safetensors"
    rng = torch.Generator().manual_seed(0)
    shuffled = {
        name: tensor.flatten()[torch.randperm(tensor.numel(), generator=rng)].view(tensor.shape)
        for name, tensor in load_file(weights_path).items()
    }
    save_file(shuffled, weights_path)

    def read_effects(run, out):
        entries = explain(run, new_cohort, stay=positive_stay_id, out=tmp_path / out)["attributions"]
        return pd.Series({f"{entry['name']} {entry['start_hours']:g}": entry["effect"] for entry in entries})

    trained_effects, shuffled_effects = read_effects(run, "a"), read_effects(Run(weights_path.parent), "b")
    assert abs(shuffled_effects["Lactate 36"]) < 0.2 * trained_effects["Lactate 36"]
    assert abs(trained_effects.corr(shuffled_effects, method="spearman")) < 0.7


def test_a_run_with_one_cutoff_is_explained_at_no_other(run, new_cohort, positive_stay_id, tmp_path):
    record = explain(run, new_cohort, stay=positive_stay_id, out=tmp_path / "a")
    assert record["over_time"] == [{"hours": 48, "probability": record["probability"], "trained": True}]
    assert "Over time" not in (tmp_path / "a/explanation.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="trained at hour 48 only"):
        explain(run, new_cohort, stay=positive_stay_id, hours=24, out=tmp_path / "b")


def test_a_cohort_explanation_averages_the_test_split_and_identifies_no_stay(run, tmp_path):
    record = explain(run, make_cohort(200), out=tmp_path)
    test_predictions = pd.read_csv(run.folder / "predictions.csv").query("split == 'test'")
    assert (record["among"], record["stays"]) == ("the run's test split", len(test_predictions))
    assert (record["attributions"][0]["name"], record["attributions"][0]["start_hours"]) == ("Lactate", 36)
    assert not {"stay_id", "shown"} & {*record, *record["attributions"][0]}
    assert not re.search(r'<td[^>]* title="[^"]', (tmp_path / "explanation.html").read_text(encoding="utf-8"))


def test_on_other_data_a_cohort_explanation_uses_unseen_patients_up_to_max_stays(run, new_cohort, tmp_path):
    train_ids = pd.read_csv(run.folder / "predictions.csv", dtype=str).query("split == 'train'")["stay_id"][:9]
    mixed_cohort = {
        name: pd.concat([frame[frame["stay_id"].isin(train_ids)], new_cohort[name]])
        for name, frame in make_cohort(200).items()
    }
    assert explain(run, mixed_cohort, out=tmp_path / "all")["stays"] == 30
    capped = explain(run, mixed_cohort, out=tmp_path / "capped", max_stays=6)
    assert (capped["stays"], capped["among"]) == (6, "a random sample of the patients that the run has not seen")
    with pytest.raises(UserError, match="at least 5 patients"):
        explain(run, mixed_cohort, out=tmp_path / "refused", max_stays=4)
    assert not (tmp_path / "refused").exists()


def test_a_cohort_explanation_omits_feature_groups_that_few_patients_have(run, new_cohort, tmp_path):
    events = new_cohort["events"]
    rare_events = events[(events["variable"] != "Urine") | events["stay_id"].isin(["new0", "new1"])]
    record = explain(run, new_cohort | {"events": rare_events}, out=tmp_path)
    assert {entry["name"] for entry in record["variables"]} == {"Heart rate", "Lactate", "Sodium"}
    assert "Urine" not in (tmp_path / "explanation.html").read_text(encoding="utf-8")


DOSES = [(3, np.nan, 5), (12, np.nan, 1), (18, 30, 24), (40, np.nan, 2)]


def make_stay_with_doses(doses):
    drug = {"kind": "medication", "variable": "Heparin", "unit": "mg"}
    return make_stay([drug | {"hours": start, "end_hours": end, "value": dose} for start, end, dose in doses])


@pytest.fixture(scope="module")
def fitted_modalities():
    modality = Modality("medications")
    return [
        fit_modality(modality, lambda: [("a", modality.load(make_stay_with_doses(DOSES)))], TrainConfig.from_settings())
    ]


def build_sample(stay, fitted_modalities):
    return SampleDataset.from_stays([stay], [Modality("medications")], fitted_modalities).include_fact_sentence(True)[0]


@pytest.mark.parametrize(
    ("quarter", "value_text", "remaining_doses"),
    [
        (0, "5 mg in all", DOSES[1:]),
        (1, "13 mg in all", [DOSES[0], (24, 30, 12), DOSES[3]]),
        (2, "12 mg in all", [*DOSES[:2], (18, 24, 12), DOSES[3]]),
        (3, "2 mg in all", DOSES[:3]),
    ],
)
def test_ablating_a_quarter_of_a_cumulative_series_removes_only_its_doses(
    fitted_modalities, quarter, value_text, remaining_doses
):
    sample = build_sample(make_stay_with_doses(DOSES), fitted_modalities)
    (group,) = [group for group in iter_feature_groups(sample, fitted_modalities) if group.quarter == quarter]
    ablated = ablate_sample(sample, fitted_modalities, [group]).images["medications"][0]
    expected = build_sample(make_stay_with_doses(remaining_doses), fitted_modalities).images["medications"][0]
    x = np.linspace(0.001, 0.999, 200)
    assert group.value_text == value_text
    assert ablated.x[0] == expected.x[0]
    np.testing.assert_allclose(*(np.interp(x, chart.x, chart.y) for chart in (ablated, expected)), atol=1e-5)


def test_ablating_the_only_dose_removes_the_chart(fitted_modalities):
    sample = build_sample(make_stay_with_doses(DOSES[:1]), fitted_modalities)
    (group,) = [group for group in iter_feature_groups(sample, fitted_modalities) if group.kind == "quarter"]
    assert ablate_sample(sample, fitted_modalities, [group]).images == {}


def test_ablating_a_fact_also_removes_it_from_the_text(fitted_modalities):
    sample = build_sample(replace(make_stay_with_doses(DOSES), facts={"age": 70.0, "sex": "F"}), fitted_modalities)
    ablated = ablate_sample(sample, fitted_modalities, [FeatureGroup("fact", "facts", "age", ("age",))])
    assert (ablated.facts, ablated.text) == ({"sex": "F"}, "Patient: sex F. Medications: Heparin.")
