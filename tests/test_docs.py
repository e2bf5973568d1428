"""The docs match the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic_data import make_cohort, write_cohort

from vitimm_core.config.overrides import read_config_file
from vitimm_core.config.parts import TextEncoderConfig
from vitimm_core.config.train import PART_BY_SETTING, TrainConfig, resolve_config
from vitimm_core.config.vision import VisionConfig
from vitimm_core.limits import LIMITS
from vitimm_core.testing import check_modality

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md"), *ROOT.glob("plugins/*/*.md")]


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def read_code_block(name, language):
    return re.search(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)[1]


def test_every_setting_is_documented_with_its_default():
    text = read_page("docs/settings.md")
    names = {*PART_BY_SETTING, *VisionConfig.model_fields, *(f"text.{name}" for name in TextEncoderConfig.model_fields)}
    assert {name for name in names if f"`{name}`" not in text} == {"chart", "image", "options", "text"}
    for name, default in re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", text, re.MULTILINE):
        assert TrainConfig.from_settings().model_dump()[name] == float(default), name


def test_the_limits_are_documented():
    text = read_page("docs/promises.md")
    assert {quantity for quantity, limit in LIMITS.items() if f"{limit:,}" not in text} == {"unpacked bytes"}


def test_the_example_config_is_valid(tmp_path):
    (tmp_path / "config.toml").write_text(read_code_block("docs/settings.md", "toml"))
    assert resolve_config(read_config_file(tmp_path / "config.toml")).data.modality_options == {"ecg": {"seconds": 5}}


def test_the_modality_flag_overrides_the_example_config(vitimm, tmp_path):
    (tmp_path / "config.toml").write_text(read_code_block("docs/settings.md", "toml"))
    flags = ["--data", write_cohort(make_cohort(20), tmp_path / "data"), "--stay", 1, "--out", tmp_path]
    assert vitimm("preview", "--config", tmp_path / "config.toml", "--modality", "clinical", *flags).status == 0
    assert [file.name for file in tmp_path.glob("*.png")] == ["clinical.png"]


def test_prepare_takes_its_data_by_position_or_as_a_flag(vitimm, tmp_path):
    data = write_cohort(make_cohort(20), tmp_path / "data")
    for index, arguments in enumerate([(data,), ("--data", data), ("--decimal", ".", f"--data={data}")]):
        result = vitimm("prepare", *arguments, "--out", tmp_path / str(index))
        assert result.status == 0, result.err
        assert "20  stays in the data" in result.out
    assert "--data is given more than once" in vitimm("prepare", data, "--data", data, "--out", tmp_path / "x").err


def test_the_tutorials_plugins_find_the_synthetic_cohorts_lactate(tmp_path):
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", read_page("docs/plugins.md"), re.DOTALL)):
        if "@hookimpl" in code:
            (file := tmp_path / f"lactate{index}.py").write_text(code)
            assert "equal pixels" in check_modality(f"lactate={file}")


def test_the_readmes_plugin_passes_the_contract_checks(tmp_path):
    (tmp_path / "lactate.py").write_text(read_code_block("README.md", "python"))
    assert "equal pixels" in check_modality(f"lactate={tmp_path / 'lactate.py'}")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_link_targets_and_command_flags_exist(vitimm, path):
    text = path.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (path.parent / target).exists(), target
    assert not re.search(r"pip install (-\S+ )*['\"]?vitimm", text)
    for command, arguments in re.findall(r"^\s*vitimm ([a-z-]+)(.*)$", text, re.MULTILINE):
        help_result = vitimm(command, "--help")
        assert help_result.status == 0, command
        source_flags = {"--date-order", "--delay"}
        assert {flag for flag in re.findall(r" (--[a-z-]+)", arguments) if flag not in help_result.out} <= source_flags


def test_help_and_config_validation_import_no_heavy_library():
    script = """
import sys, vitimm_core.cli
from vitimm_core.config.train import resolve_config
resolve_config({"model": "metra"})
print(*{"torch", "pandas", "numpy", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
