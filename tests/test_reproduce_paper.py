"""The script that reproduces the paper's Table 1, with tiny models."""

import runpy
from pathlib import Path

import pandas as pd
from tiny_models import (
    make_tiny_text_encoder,
    no_report,  # noqa: F401
)

import vitimm_core
from vitimm_core.sources.synthetic import generate

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "examples/reproduce_paper/reproduce.py"))


def test_every_row_is_trained_once_and_compared_despite_an_interruption(tmp_path, monkeypatch):
    generate(tmp_path / "data", patients=50)
    tiny_encoder = {"encoder": "test_vit", "pretrained": False, "size": 96}
    tables = {
        "chart": tiny_encoder,
        "image": tiny_encoder | {"size": 32},
        "text": make_tiny_text_encoder(tmp_path / "text"),
    }
    settings = [f"{table}.{key}={value}" for table, values in tables.items() for key, value in values.items()]
    settings = [setting.replace("False", "false") for setting in settings] + ["epochs=1", "device=cpu"]
    arguments = [
        "--data",
        str(tmp_path / "data"),
        "--out",
        str(tmp_path),
        *(f"--set={setting}" for setting in settings),
    ]
    train = vitimm_core.train

    def interrupt_second_run(out, **flags):
        if out.name == "mortality-metra-X":
            raise KeyboardInterrupt
        return train(out=out, **flags)

    with monkeypatch.context() as patch:
        patch.setattr(vitimm_core, "train", interrupt_second_run)
        assert SCRIPT["main"](arguments) == 130
    weights_path = tmp_path / "runs/mortality-metra-C/weights.safetensors"
    modification_time = weights_path.stat().st_mtime_ns
    assert SCRIPT["main"](arguments) == 0
    assert weights_path.stat().st_mtime_ns == modification_time

    assert [len(pd.read_csv(tmp_path / name / "compare.csv")) for name in ("table1", "table1-ecg")] == [23, 2]
    runs = {directory.name: vitimm_core.Run(directory) for directory in (tmp_path / "runs").iterdir()}
    assert [name for name, run in runs.items() if run.config.data.allow_leak] == ["mortality-vitimm-CMXE-leak"]
    assert "diagnoses" in runs["mortality-vitimm-CMXE-leak"].model.spec.text_modalities
    assert all(
        "cxr" in run.config.data.required_modalities and run.config.model.preset == "paper" for run in runs.values()
    )
    assert runs["phenotyping-vitimm-E"].config.data.required_modalities == ["cxr", "ecg"]
    assert "Leak allowed" in (tmp_path / "table1/compare.html").read_text(encoding="utf-8")


def test_a_user_error_exits_2_with_a_message(tmp_path, capsys):
    assert SCRIPT["main"](["--data", "no-such-directory", "--out", str(tmp_path)]) == 2
    assert "does not exist" in capsys.readouterr().err
