"""A cache key depends on the code that its stage runs, and on no other code."""

import ast
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from synthetic_data import get_fast_flags, make_cohort, write_cohort

from vitimm_core.storage import source_hash

CORE_DIRECTORY = Path(source_hash.__file__).parents[1]
MODULE_SOURCES = {
    "stage.py": """
from typing import TYPE_CHECKING
import numpy
import vitimm_core.direct
from vitimm_core.package import submodule
if TYPE_CHECKING:
    from vitimm_core.annotations import Type

def run():
    from vitimm_core.lazy import function
""",
    "direct.py": "from vitimm_core.indirect import function",
    "indirect.py": "import vitimm_core.stage",
    **dict.fromkeys(["package/__init__.py", "package/submodule.py", "package/sibling.py"], ""),
    **dict.fromkeys(["lazy.py", "annotations.py", "unrelated.py"], ""),
}


def test_a_stage_hash_covers_exactly_the_modules_that_it_imports_at_run_time(tmp_path, monkeypatch):
    def compute_hash(directory, edited_name):
        (directory / "package").mkdir(parents=True)
        for name, source in MODULE_SOURCES.items():
            (directory / name).write_text(source + ("\nedited = True" if name == edited_name else ""))
        monkeypatch.setattr(source_hash, "_PACKAGE_DIRECTORY", directory)
        return source_hash.hash_stage_source.__wrapped__("vitimm_core.stage")

    original_hash = compute_hash(tmp_path / "original", None)
    ignored_names = {
        name for index, name in enumerate(MODULE_SOURCES) if compute_hash(tmp_path / str(index), name) == original_hash
    }
    assert ignored_names == {"package/sibling.py", "annotations.py", "unrelated.py"}


def test_the_import_scanner_misses_no_import_that_the_parser_finds():
    for path in CORE_DIRECTORY.rglob("*.py"):
        source = path.read_text("utf-8")
        statements = [
            node for node in ast.parse(source).body if ast.unparse(getattr(node, "test", ast.Pass())) != "TYPE_CHECKING"
        ]
        nodes = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.ImportFrom))
        expected = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        missed_names = expected - set(source_hash._iter_imported_names(source))
        assert not [name for name in missed_names if name.startswith("vitimm_core")], path


def test_the_core_has_no_relative_import_which_a_stage_hash_would_miss():
    pattern = re.compile(r"^\s*from \.", re.MULTILINE)
    assert [path for path in CORE_DIRECTORY.rglob("*.py") if pattern.search(path.read_text("utf-8"))] == []


@pytest.fixture
def core_copy(tmp_path):
    return shutil.copytree(CORE_DIRECTORY, tmp_path / "vitimm_core", ignore=shutil.ignore_patterns("__pycache__"))


def test_editing_the_report_rebuilds_no_cache_entry_and_editing_the_cutoff_does(preloaded_python, tmp_path, core_copy):
    write_cohort(make_cohort(60), tmp_path / "data")

    def train_and_list_entries(output_name):
        flags = ["--data", "data", "--modality", "clinical", "--label", "died", "--epochs", "1", "--out", output_name]
        fast_flags = [flag.replace("teacher=0", "teacher=0.5") for flag in get_fast_flags()]
        command = [*preloaded_python, "-m", "vitimm_core", "train", *flags, *fast_flags]  # -m imports from `cwd`
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"VITIMM_CACHE": "cache"}, check=True)
        return set(tmp_path.glob("cache/*/*"))

    def append_statement(paths):
        for path in paths:
            path.write_text(path.read_text("utf-8") + "\nEDITED = True\n", "utf-8")

    entries = train_and_list_entries("first")
    namespaces = {entry.parent.name for entry in entries}
    assert namespaces >= {"datasets", "variables", "loaded", "fitted", "rendered", "teacher"}
    append_statement(path for name in ("report", "explanation", "cli") for path in (core_copy / name).rglob("*.py"))
    assert train_and_list_entries("second") == entries
    append_statement([core_copy / "data/cutoff/rule.py"])
    assert {entry.parent.name for entry in train_and_list_entries("third") - entries} == namespaces
