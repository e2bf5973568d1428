"""The source tree's main path, on whichever Python runs this. `make test-py312` runs it on 3.12 with torch 2.11."""

import importlib
import pkgutil

import pytest
from synthetic_data import FAST_SETTINGS
from tiny_models import make_tiny_text_encoder

import vitimm_core
from vitimm_core.sources.synthetic import generate

MODALITIES = ["clinical", "medications", "ecg", "cxr"]


@pytest.mark.parametrize("package_name", ["core", *MODALITIES])
def test_every_module_imports(package_name):
    """Before 3.14 annotations are evaluated at import, so a forward reference fails only there."""
    package = importlib.import_module(f"vitimm_{package_name}")
    names = {module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")}
    for name in sorted(names):
        assert importlib.import_module(name).__name__ == name


def test_four_modalities_train_with_loader_workers_predict_and_explain(tmp_path):
    generate(data_directory := tmp_path / "data", patients=80)
    settings = FAST_SETTINGS | {"text": make_tiny_text_encoder(tmp_path / "text"), "teacher": 0.5, "workers": 2}
    run = vitimm_core.train(data_directory, modality=MODALITIES, out=tmp_path / "run", **settings)
    assert (run.folder / "report.html").stat().st_size

    predictions = vitimm_core.predict(run.folder, data_directory)
    assert predictions["probability"].between(0, 1).all() and predictions["probability"].nunique() > 10
    vitimm_core.explain(run.folder, data_directory, stay=predictions["stay_id"].iloc[0], out=tmp_path / "explained")
    assert list((tmp_path / "explained").rglob("explanation.json"))
