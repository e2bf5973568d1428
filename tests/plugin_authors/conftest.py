import site
import subprocess
import sys
from importlib import invalidate_caches

import pytest
import synthetic_data


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    return synthetic_data.write_cohort(synthetic_data.make_cohort(60), tmp_path_factory.mktemp("icu"))


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    """A directory on `sys.path`. The modules imported from it are removed after the test."""
    directory = tmp_path / "site"
    directory.mkdir()
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name, module in list(sys.modules.items()):
        if name.startswith("vitimm_") and str(getattr(module, "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def pip_install(site_directory):
    def install(*arguments):
        offline_flags = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet", "--target", site_directory]
        subprocess.run([sys.executable, "-m", "pip", "install", *offline_flags, *arguments], check=True)
        site.addsitedir(str(site_directory))
        invalidate_caches()

    return install


@pytest.fixture
def register_plugin(site_directory):
    """A function that writes an installed distribution: `register_plugin("vitimm_a", "name = vitimm_a", code)`."""

    def write_distribution(package, entry_point, code=""):
        dist_info = site_directory / f"{package}-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[vitimm.modalities]\n{entry_point}\n")
        (site_directory / package).mkdir()
        (site_directory / package / "__init__.py").write_text(code)
        invalidate_caches()
        return site_directory / package / "__init__.py"

    return write_distribution
