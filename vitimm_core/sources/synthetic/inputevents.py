"""Generates `icu/inputevents`: infusions and boluses, with MIMIC's item ids.

The doses of vasopressors and sedatives depend on the stay's severity.
"""

from collections.abc import Iterator
from math import exp
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.sources.synthetic.csv_writer import write_table
from vitimm_core.sources.synthetic.patients import IcuStay


class Drug(NamedTuple):
    itemid: int
    label: str
    unit: str
    dose: float
    """The amount per hour for an infusion, or per bolus."""
    is_infusion: bool
    logit: float
    """The log-odds that a stay of average severity receives the drug."""
    slope: float = 0.0
    """The change in log dose per unit of severity."""
    category: str = "Medications"


_DRUGS = (
    Drug(221906, "Norepinephrine", "mg", 0.35, True, 5.0, 0.7),
    Drug(221749, "Phenylephrine", "mg", 2.5, True, -0.5, 0.5),
    Drug(222315, "Vasopressin", "units", 1.6, True, -1.5, 0.5),
    Drug(222168, "Propofol", "mg", 110, True, 5.0, 0.55),
    Drug(221668, "Midazolam (Versed)", "mg", 1.5, True, -0.5, 0.5),
    Drug(225150, "Dexmedetomidine (Precedex)", "mcg", 40, True, -1.0),
    Drug(221744, "Fentanyl", "mcg", 55, True, 2.0, 0.4),
    Drug(221833, "Hydromorphone (Dilaudid)", "mg", 0.5, False, -0.7),
    Drug(221347, "Amiodarone", "mg", 35, True, -1.2),
    Drug(225166, "Potassium Chloride", "mEq", 20, False, 0.8),
    Drug(221456, "Calcium Gluconate", "grams", 2, False, 0.0),
    Drug(225974, "Metoprolol", "mg", 5, False, -0.4),
    Drug(221794, "Furosemide (Lasix)", "mg", 40, False, 0.2),
    Drug(229069, "Digoxin (Lanoxin)", "mg", 0.125, False, -2.3),
    Drug(223258, "Insulin - Regular", "units", 4, False, 0.3),
    Drug(223260, "Insulin - Glargine", "units", 12, False, -1.3),
    Drug(221319, "Alteplase (TPA)", "mg", 2, False, -3.0),
    Drug(225798, "Vancomycin", "dose", 1, False, -0.3, category="Antibiotics"),
    Drug(225158, "NaCl 0.9%", "ml", 60, True, 2.0, category="Fluids/Intake"),
)


def list_item_rows() -> list[dict[str, Any]]:
    """Return the rows of `icu/d_items` for the drugs."""
    return [
        {"itemid": drug.itemid, "label": drug.label, "linksto": "inputevents", "category": drug.category}
        for drug in _DRUGS
    ]


def write_inputevents(directory: Path, stays: list[IcuStay], rng: np.random.Generator) -> None:
    """Write `icu/inputevents` under `directory`."""
    rows = []
    for stay in stays:
        for drug in _DRUGS:
            if rng.logistic() < drug.logit + 3 * drug.slope * stay.severity.medications:
                rows += [_build_row(stay, drug, *dose, rng) for dose in _sample_doses(stay, drug, rng)]
    write_table(directory / "icu/inputevents.csv.gz", rows)


def _sample_doses(stay: IcuStay, drug: Drug, rng: np.random.Generator) -> Iterator[tuple[float, float, float]]:
    """Yield the start hour, end hour and amount of each row. An infusion's last row often extends past hour 48."""
    start = rng.uniform(-0.5, 3) if drug.slope else rng.uniform(0, 20)
    while start < min(stay.length_hours, 56):
        duration = rng.uniform(4, 14)
        if drug.is_infusion:
            severity = stay.late_severity if start > 48.1 else stay.severity.medications
            yield start, start + duration, duration * drug.dose * exp(drug.slope * severity + rng.normal(0, 0.2))
        else:
            yield start, start + 1 / 60, drug.dose
        start += duration if drug.slope else duration + rng.exponential(6)


def _build_row(
    stay: IcuStay, drug: Drug, start: float, end: float, amount: float, rng: np.random.Generator
) -> dict[str, Any]:
    # Only the unit's letter case varies, so that a plugin without unit conversion works on this cohort.
    is_upper_case = drug.unit == "mcg" and rng.random() < 0.3
    return stay.ids | {
        "starttime": stay.compute_timestamp(start),
        "endtime": max(stay.compute_timestamp(end), stay.compute_timestamp(start + 1 / 60)),
        "itemid": drug.itemid,
        "amount": round(amount, 5),
        "amountuom": drug.unit.upper() if is_upper_case else drug.unit,
        "patientweight": stay.weight,
        "statusdescription": "ChangeDose/Rate" if drug.is_infusion else "FinishedRunning",
    }
