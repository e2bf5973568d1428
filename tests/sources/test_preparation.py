import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from sources.user_tables import EVENTS_CSV, list_visible_events, open_test_dataset, write_tables

from vitimm_core import UserError
from vitimm_core.sources.preparation import DataSpec, open_data, prepare_data

REPOSITORY_ROOT = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "vitimm-source-example"
LOOSE_SOURCE = """
import pandas as pd
from vitimm_core import Tables
TAKES_LABELS = True
def read(request):
    ids = pd.read_parquet(request.labels)["sample"] if request.labels else ["a"]
    return Tables(pd.DataFrame({"stay_id": ids, "age": 1}), horizon=request.hours)
"""


@pytest.fixture
def install_sources(tmp_path, monkeypatch):
    def register_entry_points(**sources):
        dist_info = tmp_path / "site" / "extra-1.dist-info"
        dist_info.mkdir(parents=True)
        (dist_info / "METADATA").write_text("Name: extra\nVersion: 1\n")
        lines = [f"{name} = {module}" for name, module in sources.items()]
        (dist_info / "entry_points.txt").write_text("\n".join(["[vitimm.sources]", *lines]))
        monkeypatch.syspath_prepend(dist_info.parent)
        monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)

    return register_entry_points


def test_the_cached_dataset_is_reused_until_files_or_options_change(tmp_path):
    cached_directory = open_test_dataset(tmp_path).directory
    (tmp_path / "predictions.csv").write_text("stay_id,probability\n")
    assert open_data(DataSpec(tmp_path, hours=48)).directory == cached_directory
    assert open_data(DataSpec(tmp_path, options={"decimal": "."})).directory != cached_directory
    assert list_visible_events(open_test_dataset(tmp_path, events=EVENTS_CSV.replace("80", "81")))[0][3] == 81


def test_a_cache_hit_imports_no_other_source(tmp_path, install_sources, monkeypatch):
    install_sources(bedside="vitimm_bedside")
    open_test_dataset(tmp_path / "data")
    monkeypatch.delitem(sys.modules, "vitimm_bedside")
    open_data(DataSpec(tmp_path / "data"))
    assert "vitimm_bedside" not in sys.modules


def test_frames_are_keyed_by_their_content():
    def get_cached_directory(age):
        return open_data(DataSpec({"stays": pd.DataFrame({"stay_id": ["a"], "age": [age]})})).directory

    assert get_cached_directory(60) == get_cached_directory(60) != get_cached_directory(61)


def test_prepare_bypasses_the_cache_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.setenv("VITIMM_CACHE", str(tmp_path / "cache"))
    spec = DataSpec(write_tables(tmp_path / "data"), labels=pd.DataFrame({"stay_id": ["7"], "aki": [1]}))
    dataset = prepare_data(spec, tmp_path / "out")
    reopened = open_data(DataSpec(tmp_path / "out"))
    assert list_visible_events(reopened) == list_visible_events(dataset) != []
    assert reopened.get_column("aki")[1] == 1
    assert not (tmp_path / "cache").exists()
    with pytest.raises(UserError, match="already exists"):
        prepare_data(spec, tmp_path / "out")


def test_a_failed_prepare_leaves_no_output_directory(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        prepare_data(DataSpec(write_tables(tmp_path / "data"), labels=tmp_path / "no.csv"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"options": {"date_ordr": "dmy"}}, "Did you mean '--date-order'"),
        ({"options": {"date_order": "x"}}, "--date-order of the source 'tables'"),
        ({"source": "table"}, "Did you mean 'tables'"),
        ({"columns": {"patient": "stay_id"}}, "ROLE=HEADER"),
        ({"roots": {"cxr": Path()}}, "Unknown root 'cxr'"),
    ],
)
def test_mistyped_options_raise_specific_errors(tmp_path, spec, message):
    with pytest.raises(UserError, match=message):
        open_test_dataset(tmp_path, spec)


def test_a_broken_source_is_reported_only_when_no_source_matches(tmp_path, install_sources):
    install_sources(broken="no_such_module")
    assert open_test_dataset(tmp_path / "data").manifest.source == "tables"
    with pytest.raises(UserError, match=r"(?s)No source.*'broken' failed to import"):
        open_data(DataSpec(tmp_path))


def test_the_example_source_reads_the_file_in_its_readme(tmp_path, install_sources):
    project = tomllib.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    install_sources(**project["entry-points"]["vitimm.sources"])
    for directory in (tmp_path, write_tables(tmp_path / "both")):
        (directory / "a1.bedside.json").write_text(
            re.findall(r"```json(.*?)```", (EXAMPLE_DIRECTORY / "README.md").read_text(), re.S)[0]
        )
    assert len(list_visible_events(open_data(DataSpec(tmp_path)))) == 2
    assert list_visible_events(open_data(DataSpec(tmp_path, options={"delay": "15"}))) == [
        ("a1", "Heart rate", 0.5, 80)
    ]
    with pytest.raises(UserError, match="several sources: bedside, tables"):
        open_data(DataSpec(tmp_path / "both"))


def test_a_loose_source_is_reloaded_after_an_edit_and_receives_the_labels(tmp_path):
    file = tmp_path / "mine.py"
    for age in (1, 2):
        file.write_text(LOOSE_SOURCE.replace('"age": 1', f'"age": {age}'))
        spec = DataSpec(EXAMPLE_DIRECTORY, source=str(file), labels=pd.DataFrame({"sample": ["x"]}))
        assert open_data(spec).stays[["stay_id", "age"]].values.tolist() == [["x", age]]


def test_data_prepared_for_an_earlier_cutoff_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(LOOSE_SOURCE)
    prepare_data(DataSpec(EXAMPLE_DIRECTORY, 24, source=str(tmp_path / "mine.py")), tmp_path / "out")
    assert open_data(DataSpec(tmp_path / "out", 12)).manifest.horizon == 24
    with pytest.raises(UserError, match="only the first 24 hours"):
        open_data(DataSpec(tmp_path / "out"))


def test_the_example_tables_in_the_docs_are_read_as_documented(tmp_path):
    stays, events = re.findall(
        r"```csv\n(.*?)```", (REPOSITORY_ROOT / "docs" / "own-data.md").read_text("utf-8"), re.S
    )[:2]
    dataset = open_test_dataset(tmp_path, stays=stays, events=events)
    assert list_visible_events(dataset) == [("007", "Heart rate", 1, 88), ("008", "Heparin", 42, 5000)]


def test_editing_a_file_named_by_an_option_invalidates_the_cached_dataset(tmp_path):
    (tmp_path / "mine.py").write_text(
        LOOSE_SOURCE.replace('"age": 1', '"age": int(request.options.ages.read_text())')
        + "import pathlib, pydantic\nclass Options(pydantic.BaseModel):\n    ages: pathlib.Path\n"
    )
    for age in (1, 22):
        (tmp_path / "ages.txt").write_text(str(age))
        spec = DataSpec(EXAMPLE_DIRECTORY, source=str(tmp_path / "mine.py"), options={"ages": tmp_path / "ages.txt"})
        assert open_data(spec).stays["age"].tolist() == [age]


@pytest.mark.parametrize(
    ("source_name", "edited_file", "is_invalidated"),
    [
        ("meds", "sources/readers/published_csv.py", True),
        ("meds", "data/writer.py", True),
        ("meds", "sources/physionet2012.py", False),
        ("mine.py", "sources/readers/published_csv.py", True),
    ],
)
def test_the_code_hash_covers_only_code_that_the_source_can_run(tmp_path, source_name, edited_file, is_invalidated):
    package = shutil.copytree(REPOSITORY_ROOT / "vitimm_core", tmp_path / "vitimm_core")
    (tmp_path / "mine.py").write_text(LOOSE_SOURCE)
    script = f"""
from vitimm_core.sources.registry import load_source
from vitimm_core.storage import source_hash
source = load_source({source_name!r})
before = source.hash_code()
with open({str(package / edited_file)!r}, "a") as file:
    file.write("# edited")
source_hash.hash_stage_source.cache_clear()
source_hash._scan_module.cache_clear()
print(source.hash_code() != before)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == str(is_invalidated)
