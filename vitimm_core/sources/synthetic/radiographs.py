"""Generates chest radiographs and their reports, in the layouts of MIMIC-CXR-JPG and MIMIC-CXR."""

import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitimm_core.sources.synthetic import anatomy
from vitimm_core.sources.synthetic.csv_writer import write_table
from vitimm_core.sources.synthetic.patients import IcuStay

_GRADE_THRESHOLDS = (-0.8, 0.0, 0.6, 1.3)
_LUNG_FINDINGS = (
    "The lungs are clear.",
    "There is minimal atelectasis at the lung bases.",
    "There are mild patchy opacities in both lower zones.",
    "There are moderate opacities in both lungs, with small effusions.",
    "There is extensive dense consolidation in both lungs, with effusions.",
)
_HEART_SIZES = ("normal in size", "at the upper limit of normal", "mildly enlarged", "enlarged", "severely enlarged")
_IMPRESSIONS = (
    "No acute process.",
    "Basal atelectasis only.",
    "Mild pulmonary edema.",
    "Moderate pulmonary edema and cardiomegaly.",
    "Severe pulmonary edema or pneumonia, and marked cardiomegaly.",
)
_OTHER_FINDINGS = ("No pneumothorax.", "The bones are intact.", "A central line ends in the superior vena cava.")


def write_radiographs(directory: Path, stays: list[IcuStay], rng: np.random.Generator) -> None:
    """Write the JPEG images, their metadata table and the reports' zip file under `directory`."""
    directory.mkdir()
    rows: list[dict[str, Any]] = []
    with zipfile.ZipFile(directory / "mimic-cxr-reports.zip", "w") as archive:
        for stay in stays:
            for hours, views in _sample_studies(stay, rng):
                severity = stay.late_severity if hours > 48 else stay.severity.cxr + rng.normal(0, 0.1)
                study_id, time = 50_000_000 + len(rows), stay.compute_timestamp(hours)
                study_path = f"files/p{str(stay.subject_id)[:2]}/p{stay.subject_id}/s{study_id}"
                (directory / study_path).mkdir(parents=True)
                archive.writestr(zipfile.ZipInfo(f"{study_path}.txt"), _generate_report(severity, rng))
                for view in views:
                    dicom_id = "-".join(rng.bytes(4).hex() for _ in range(5))
                    pixels = anatomy.render_lateral(rng) if view == "LATERAL" else anatomy.render_frontal(severity, rng)
                    Image.fromarray(pixels).save(directory / study_path / f"{dicom_id}.jpg", quality=88)
                    ids = {"dicom_id": dicom_id, "subject_id": stay.subject_id, "study_id": study_id}
                    time_columns = {"StudyDate": f"{time:%Y%m%d}", "StudyTime": float(f"{time:%H%M%S}.5")}
                    rows.append(ids | {"ViewPosition": view} | time_columns)
    write_table(directory / "mimic-cxr-2.0.0-metadata.csv.gz", rows)


def _sample_studies(stay: IcuStay, rng: np.random.Generator) -> Iterator[tuple[float, list[str]]]:
    """Yield the hour and the views of each study of `stay`."""
    # The first patient has every modality, so that even the smallest cohort has each table.
    if rng.random() < 0.85 or stay.stay_id % 1000 == 0:
        if rng.random() < 0.1:
            yield rng.uniform(0.5, 6), ["AP"]
        yield rng.uniform(6, min(stay.length_hours, 47.5)), ["AP", "LATERAL"] if rng.random() < 0.08 else ["AP"]
    if stay.length_hours > 54 and rng.random() < 0.12:
        yield rng.uniform(48.5, 54), ["AP"]


def _generate_report(severity: float, rng: np.random.Generator) -> str:
    lung_grade, heart_grade = np.searchsorted(_GRADE_THRESHOLDS, severity + rng.normal(0, 0.3, 2))
    other_finding = _OTHER_FINDINGS[rng.integers(len(_OTHER_FINDINGS))]
    sections = {
        "EXAMINATION": "CHEST (PORTABLE AP)",
        "INDICATION": "___ year old in intensive care // interval change",
        "FINDINGS": f"{_LUNG_FINDINGS[lung_grade]} The heart is {_HEART_SIZES[heart_grade]}. {other_finding}",
        "IMPRESSION": _IMPRESSIONS[lung_grade],
    }
    paragraphs = ("\n ".join(textwrap.wrap(f"{name}:  {text}", 78)) for name, text in sections.items())
    return f"{'FINAL REPORT':>45}\n " + "\n \n ".join(paragraphs) + "\n"
