import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sources.source_helpers import prepare_with_source

from vitimm_core import UserError
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cutoff import Cutoff, iter_visible_stays, read_visible_facts
from vitimm_core.sources import mimic, synthetic
from vitimm_core.tasks.sample_index import build_sample_index


@pytest.fixture(scope="module")
def synthetic_cohort(tmp_path_factory):
    dataset = prepare_with_source(mimic, synthetic.get_default_cohort(), tmp_path_factory.mktemp("prepared"))
    rows = build_sample_index(dataset, TrainConfig.from_settings()).rows
    stays = list(iter_visible_stays(dataset, rows, Cutoff()))
    _, audit = read_visible_facts(dataset, rows, Cutoff())
    return dataset, stays, dataset.get_column("mortality")[rows].to_numpy(), audit


def extract_features(stay):
    """Return one simple feature per modality, computed from the `Stay` that a plugin receives."""
    values_by_variable = stay.events.groupby("variable")["value"]
    radiographs = [study for study in stay.studies if study.view == "AP"]
    ecg = stay.last_study("ecg")
    signal = ecg and np.fromfile(ecg.path.with_suffix(".dat"), "<i2").reshape(-1, 12)
    return {
        "clinical": np.log(values_by_variable.median().reindex(["Creatinine (serum)", "BUN"])).mean(),
        "medications": np.log(values_by_variable.sum().reindex(["Norepinephrine", "Propofol"])).mean(),
        "cxr": np.mean(Image.open(radiographs[-1].path)) if radiographs else np.nan,
        "ecg": np.log(np.abs(signal).mean()) if ecg else np.nan,
    }


def test_each_modality_is_predictive_and_their_combination_is_better(synthetic_cohort):
    _, stays, died, _ = synthetic_cohort
    table = pd.DataFrame(map(extract_features, stays))
    assert table.notna().mean()[["cxr", "ecg"]].tolist() == pytest.approx([0.85, 0.75], abs=0.04)
    table = ((table - table.mean()) / table.std()).fillna(0)
    single_aurocs = [roc_auc_score(died, table[name]) for name in table]
    combined_auroc = roc_auc_score(
        died, cross_val_predict(LogisticRegression(), table, died, method="decision_function")
    )
    assert all(0.65 < auroc < 0.78 for auroc in single_aurocs) and combined_auroc > 0.88
    assert np.abs(table.corr().to_numpy() - np.eye(4)).max() < 0.12


def test_the_cohort_exercises_every_exclusion_rule_and_the_cutoff(synthetic_cohort):
    dataset, stays, died, audit = synthetic_cohort
    assert dataset.manifest.synthetic and 950 < len(stays) < 1050 and 0.2 < died.mean() < 0.3
    assert set(dataset.stays["excluded"]) == {"", *dataset.manifest.rules}
    assert (dataset.stays["outcome_hours"] < 48).any() and (dataset.stays["first_measurement_hours"] > 48).any()
    assert audit["Events withheld"] and audit["Intervals clipped at the cut-off"]
    assert set(dataset.studies["view"].dropna()) == {"AP", "LATERAL"}
    assert any((stay.events["kind"] == "diagnosis").any() for stay in stays)
    assert dataset.labels[dataset.manifest.tasks["phenotyping"]].mean().between(0.04, 0.6).all()


def test_generation_is_deterministic_for_a_seed(tmp_path):
    def generate_files(name, seed):
        synthetic.generate(tmp_path / name, patients=2, seed=seed)
        files = filter(lambda path: path.is_file(), (tmp_path / name).rglob("*"))
        return {file.relative_to(tmp_path / name): file.read_bytes() for file in files}

    assert generate_files("a", 1) == generate_files("b", 1) != generate_files("c", 2)
    assert len(prepare_with_source(mimic, tmp_path / "a", tmp_path).stays) >= 2


def test_an_interrupted_cohort_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vitimm_core.sources.synthetic.ecgs.write_ecgs", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        synthetic.generate(tmp_path / "raw", patients=2)
    with pytest.raises(UserError, match="has no icu/"):
        prepare_with_source(mimic, tmp_path / "raw", tmp_path)
