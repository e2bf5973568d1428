"""Fixtures shared by the core's tests and the plugins'."""

import gc
import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves
gc.set_threshold(50_000)  # torch and transformers create millions of objects, which each full collection traverses

# `make test` gives each worker the next file. These start first, so that no worker ends alone with a long file.
_SLOWEST_FILES = ("test_packaging.py", "test_fault_tolerance.py")
# With these, the suite exceeds its 20 minutes on two cores.
_SLOW_TESTS = (
    "test_a_real_stay_is_explained_in_its_units_without_horizontal_overflow",
    "test_a_sweep_in_workers_gives_the_scores_of_one_process",
    "test_an_ensemble_of_every_model_matches_predict",
    "test_each_modality_is_predictive_and_their_combination_is_better",
    "test_every_check_runs_with_tiny_encoders_and_gives_one_table",
    "test_every_row_is_trained_once_and_compared_despite_an_interruption",
    "test_meds_labels_agree_with_the_raw_lengths_of_stay",
    "test_nih_trains_and_predicts_its_fourteen_findings",
    "test_ptbxl_trains_and_predicts_with_only_some_records_present",
    "test_the_core_wheel_trains_with_any_single_plugin_wheel[cxr]",
    "test_the_core_wheel_trains_with_any_single_plugin_wheel[ecg]",
    "test_the_core_wheel_trains_with_any_single_plugin_wheel[medications]",
    "test_the_paper_preset_builds_and_takes_a_step",
    "test_the_paper_preset_with_four_modalities_fits_24_gb_and_is_refused_on_16",
    "test_the_real_demo_trains_both_tasks_and_scores_all_54_stays",
    "test_the_tutorial_runs_as_written_and_its_figure_learns",
    "test_the_tutorials_plugins_find_the_synthetic_cohorts_lactate",
)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)
    for item in items:
        if item.name in _SLOW_TESTS and not os.environ.get("VITIMM_TEST_SLOW"):
            item.add_marker(pytest.mark.skip(reason="slow: set VITIMM_TEST_SLOW=1"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory: pytest.TempPathFactory) -> None:
    os.environ["VITIMM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data() -> Path:
    """The directory of the open data sets."""
    if not os.environ.get("VITIMM_TEST_DATA"):
        pytest.skip("needs the open data sets: set VITIMM_TEST_DATA to their directory")
    return Path(os.environ["VITIMM_TEST_DATA"])
