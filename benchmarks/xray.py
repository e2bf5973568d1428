"""Time three epochs of 384-pixel radiographs from 2,500 × 3,000 JPEGs, in one process, from an empty cache."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.common import MISSING_DATA_MESSAGE, BenchmarkResult, find_dataset_directory, measure_seconds
from vitimm_core.config.train import resolve_config
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff
from vitimm_core.modalities.inputs import CohortInputs, fit_loaded_modality, load_modalities
from vitimm_core.modalities.modality import Modality
from vitimm_core.sources.preparation import DataSpec, open_data

IMAGE_COUNT, EPOCH_COUNT = 200, 3


def measure_xray_loading() -> BenchmarkResult:
    """The baseline decodes every JPEG in every epoch."""
    if not (source_directory := find_dataset_directory("cxr-formats")):
        return MISSING_DATA_MESSAGE
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, VITIMM_CACHE=f"{directory}/cache"):
        paths = _write_radiographs(source_directory, Path(directory))
        stays = pd.DataFrame({"stay_id": [path.stem for path in paths]})
        frames = {"stays": stays, "studies": stays.assign(kind="cxr", path=list(map(str, paths)))}
        cohort, config = Cohort.from_dataset(open_data(DataSpec(frames))), resolve_config({"preset": "paper"})
        modality = Modality.from_config("cxr", config)

        def run_vitimm_epochs() -> None:
            loaded_modalities = load_modalities([modality], cohort, Cutoff(), 0)
            fitted_modality = fit_loaded_modality(loaded_modalities[0], cohort.rows, config)
            samples = CohortInputs.build(cohort, Cutoff(), loaded_modalities, [fitted_modality], 0).samples
            for sample in list(samples) * EPOCH_COUNT:
                fitted_modality.rasterize_input(sample.images["cxr"][0])

        def run_baseline_epochs() -> None:
            for path in paths * EPOCH_COUNT:
                np.asarray(Image.open(path).resize((384, 384), Image.Resampling.BILINEAR).convert("RGB"))

        baseline_seconds, vitimm_seconds = measure_seconds(run_baseline_epochs), measure_seconds(run_vitimm_epochs)
        megabytes = np.mean([path.stat().st_size for path in paths]) / 1e6
    return {
        "ratio": baseline_seconds / vitimm_seconds,
        "baseline ms per image": 1e3 * baseline_seconds / IMAGE_COUNT,
        "ViTiMM ms per image": 1e3 * vitimm_seconds / IMAGE_COUNT,
        "MB per image": megabytes,
    }


def _write_radiographs(source_directory: Path, output_directory: Path) -> list[Path]:
    """Write `IMAGE_COUNT` copies of real radiographs, enlarged and saved at MIMIC-CXR-JPG's quality."""
    contents = []
    for path in sorted(source_directory.glob("*.jpg")):
        Image.open(path).convert("L").resize((2500, 3000)).save(output_directory / path.name, quality=95)
        contents.append((output_directory / path.name).read_bytes())
    paths = [output_directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    for index, path in enumerate(paths):
        path.write_bytes(contents[index % len(contents)])
    return paths
