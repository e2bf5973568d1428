"""The early-warning tutorial runs as it is written, on fewer stays."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]


def test_the_tutorial_leads_from_two_csv_files_to_a_cross_validated_report(
    vitimm, few_boosting_rounds, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/early-warning.md").read_text(encoding="utf-8")
    blocks = {language: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for language in ("sh", "csv", "toml")}
    (_, script, directory), *commands = map(shlex.split, "".join(blocks["sh"]).splitlines())
    runpy.run_path(ROOT / script)["main"](directory, "70")
    for name, block in zip(("stays", "events"), blocks["csv"], strict=True):
        assert Path(directory, f"{name}.csv").read_text().splitlines()[0] == block.splitlines()[0]
    Path("study.toml").write_text(blocks["toml"][0])
    for _, *arguments in commands:
        result = vitimm(*arguments)
        assert result.status == 0, result.err
    assert all(Path(name).exists() for name in re.findall(r"`((?:preview|runs|ward)/[\w/.]+)`", text))

    predictions = pd.read_csv("runs/warning/predictions.csv")
    assert predictions.groupby("stay_id")["fold"].nunique().max() == 1 and predictions["fold"].nunique() == 5
    assert not predictions.duplicated(["stay_id", "hours"]).any() and (predictions["hours"] % 4 == 0).all()
    assert json.loads(Path("runs/warning/metrics.json").read_text())["test"]["auroc"] > 0.7
    report = Path("runs/warning/report.html").read_text(encoding="utf-8").casefold()
    assert all(phrase in report for phrase in ("by hour", "lead time", "false alarms", "last lactate", "age &gt;= 18"))
    assert set(pd.read_csv("risks.csv")["hours"]) == {12}
