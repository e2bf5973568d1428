"""The distributions can train when installed outside the checkout, with only their declared dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from synthetic_data import get_fast_flags

from vitimm_core.sources.synthetic import generate

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(directory.name.removeprefix("vitimm-") for directory in ROOT.glob("plugins/vitimm-*"))
OFFLINE_PIP_FLAGS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run_command(*arguments, **options):
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository with the distributed files of the working tree."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("vitimm_core", "plugins"):
        shutil.copytree(ROOT / name, directory / name)
    for name in (".gitignore", "pyproject.toml", "README.md", "LICENSE", "CHANGELOG.md", "CITATION.cff"):
        shutil.copy(ROOT / name, directory)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        run_command("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """The wheel of each distribution, built from its source archive as in a release."""
    dist_directory = tmp_path_factory.mktemp("dist")
    for directory in (repository, *repository.glob("plugins/*")):
        run_command(
            sys.executable,
            "-m",
            "hatchling",
            "build",
            "--target",
            "sdist",
            "--directory",
            dist_directory,
            cwd=directory,
        )
    run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        *OFFLINE_PIP_FLAGS,
        "--wheel-dir",
        dist_directory,
        *dist_directory.glob("*.tar.gz"),
    )
    return {wheel.name.split("-")[0].removeprefix("vitimm_"): wheel for wheel in dist_directory.glob("*.whl")}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    generate(directory := tmp_path_factory.mktemp("data"), patients=60)
    return directory


def list_required_distributions(requirements):
    """Return the names of the installed third-party distributions that `requirements` need, transitively."""
    pending, visited = [(text, "") for text in requirements], set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if requirement.name.startswith("vitimm") or (
            requirement.marker and not requirement.marker.evaluate({"extra": extra})
        ):
            continue
        library = distribution(requirement.name)
        for requested_extra in {"", *requirement.extras}:
            if (library.name, requested_extra) not in visited:
                visited.add((library.name, requested_extra))
                pending += [(dependency, requested_extra) for dependency in library.requires or ()]
    return {name for name, _ in visited}


def create_environment(directory, *packages):
    """Return a function that runs `vitimm` in a new venv. Dependencies are symlinked, to avoid large downloads."""
    venv.create(directory, symlinks=True)
    site_directory = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    run_command(sys.executable, "-m", "pip", "install", *OFFLINE_PIP_FLAGS, "--target", site_directory, *packages)
    for name in list_required_distributions(
        text for package in distributions(path=[str(site_directory)]) for text in package.requires
    ):
        library = distribution(name)
        for top_level_name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (site_directory / top_level_name).exists():
                (site_directory / top_level_name).symlink_to(library.locate_file(top_level_name))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda *arguments: run_command(
        directory / "bin/python", site_directory / "bin/vitimm", *arguments, cwd=directory, env=environment
    )


@pytest.mark.parametrize("plugin", PLUGINS)
def test_the_core_wheel_trains_with_any_single_plugin_wheel(wheels, data_directory, tmp_path, plugin):
    vitimm = create_environment(tmp_path, wheels["core"], wheels[plugin])
    assert {name for name in PLUGINS if f"vitimm-{name}" in vitimm("plugins")} == {plugin}
    assert "test stays" in vitimm(
        "train", "--data", data_directory, "--modality", plugin, "--epochs", "1", *get_fast_flags()
    )
    (run_file,) = tmp_path.glob("runs/*/run.json")
    assert run_file.with_name("report.html").exists()
    if plugin == "clinical":
        assert "pretraining on other ICUs" in run_file.with_name("evidence.json").read_text()
        assert "No medical device" in vitimm("predict", "icu-mortality", "--data", data_directory, "--out", "risk.csv")


def test_an_install_from_a_git_url_trains_and_scaffolds_a_plugin(repository, tmp_path):
    url = f"git+{repository.as_uri()}"
    vitimm = create_environment(tmp_path, url, f"{url}#subdirectory=plugins/vitimm-clinical")
    assert "Synthetic data" in vitimm("train", "--modality", "clinical", "--model", "trees", "--preset", "small")
    assert "Wrote vitimm-mine" in vitimm("new-plugin", "mine")


def test_the_distributions_the_citation_and_the_changelog_name_one_version():
    files = [ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")]
    (version,) = {tomllib.loads(file.read_text())["project"]["version"] for file in files}
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_every_package_requires_the_python_that_the_project_pins():
    paths = [ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml"), *ROOT.glob("examples/*/pyproject.toml")]
    expected_line = f'requires-python = ">={(ROOT / ".python-version").read_text().strip()}"'
    for path in [*paths, ROOT / "vitimm_core/api/scaffold/pyproject.toml.in"]:
        assert expected_line in path.read_text(), path
