import pytest
import torch

from vitimm_core.sources import synthetic


@pytest.fixture(scope="session")
def synthetic_data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("synthetic")
    synthetic.generate(data_directory, patients=30, seed=2)
    return data_directory


@pytest.fixture
def empty_compiler_cache():
    torch.compiler.reset()
