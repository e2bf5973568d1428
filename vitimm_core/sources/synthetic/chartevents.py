"""Generates `icu/chartevents`: vital signs and laboratory results, with MIMIC's item ids."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from vitimm_core.sources.synthetic.csv_writer import write_table
from vitimm_core.sources.synthetic.patients import IcuStay

_DENSE_HOURS = 54
_LATE_INTERVAL_FACTOR = 4  # later measurements are this much rarer, which keeps the cohort small


class Item(NamedTuple):
    """A charted variable, and the distribution of its values."""

    itemid: int
    label: str
    unit: str | None
    baseline: float
    slope: float
    """The change in log value per unit of severity."""
    noise_scale: float
    """The scale of the noise in log value."""
    decimals: int
    max_value: float = np.inf


class ItemGroup(NamedTuple):
    """Items that are measured at the same times."""

    category: str
    interval_hours: float
    stay_fraction: float
    """The fraction of stays that have these items."""
    items: tuple[Item, ...]


# fmt: off
_ITEM_GROUPS = (
    ItemGroup("Routine Vital Signs", 1, 1.0, (
        Item(220045, "Heart Rate", "bpm", 88, 0.15, 0.05, 0),
        Item(220210, "Respiratory Rate", "insp/min", 19, 0.2, 0.1, 0),
        Item(220277, "O2 saturation pulseoxymetry", "%", 95.5, -0.02, 0.011, 0, 100),
        Item(220179, "Non Invasive Blood Pressure systolic", "mmHg", 116, -0.12, 0.06, 0),
        Item(220180, "Non Invasive Blood Pressure diastolic", "mmHg", 63, -0.12, 0.07, 0),
        Item(220181, "Non Invasive Blood Pressure mean", "mmHg", 79, -0.12, 0.06, 0))),
    ItemGroup("Routine Vital Signs", 4, 1.0, (Item(223761, "Temperature Fahrenheit", "°F", 98.9, 0.006, 0.005, 1),)),
    ItemGroup("Routine Vital Signs", 6, 0.1, (Item(223762, "Temperature Celsius", "°C", 37.2, 0.009, 0.007, 1),)),
    ItemGroup("Routine Vital Signs", 12, 0.2, (Item(228232, "PAR-Oxygen saturation", None, 1.7, -0.1, 0.2, 0, 2),)),
    ItemGroup("Neurological", 4, 1.0, (
        Item(220739, "GCS - Eye Opening", None, 3.2, -0.3, 0.13, 0, 4),
        Item(223900, "GCS - Verbal Response", None, 3.4, -0.4, 0.15, 0, 5),
        Item(223901, "GCS - Motor Response", None, 5.3, -0.2, 0.1, 0, 6))),
    ItemGroup("Respiratory", 4, 0.85, (Item(223835, "Inspired O2 Fraction", None, 48, 0.15, 0.1, -1, 100),)),
    ItemGroup("Hemodynamics", 2, 0.3, (
        Item(220059, "Pulmonary Artery Pressure systolic", "mmHg", 35, 0.05, 0.13, 0),
        Item(220060, "Pulmonary Artery Pressure diastolic", "mmHg", 17, 0.05, 0.13, 0),
        Item(220061, "Pulmonary Artery Pressure mean", "mmHg", 24, 0.05, 0.13, 0))),
    ItemGroup("Labs", 8, 1.0, (
        Item(227442, "Potassium (serum)", "mEq/L", 4.1, 0.04, 0.07, 1),
        Item(220645, "Sodium (serum)", "mEq/L", 139, 0.0, 0.017, 0),
        Item(220228, "Hemoglobin", "g/dl", 10.2, -0.06, 0.1, 1),
        Item(220615, "Creatinine (serum)", "mg/dL", 1.2, 0.45, 0.13, 1),
        Item(225624, "BUN", "mg/dL", 24, 0.45, 0.15, 0),
        Item(220546, "WBC", "K/uL", 11, 0.25, 0.16, 1),
        Item(227467, "INR", None, 1.35, 0.12, 0.1, 1))),
    ItemGroup("Labs", 6, 0.9, (
        Item(225668, "Lactic Acid", "mmol/L", 2.0, 0.55, 0.15, 1),
        Item(220224, "Arterial O2 pressure", "mmHg", 110, -0.15, 0.18, 0),
        Item(220235, "Arterial CO2 Pressure", "mmHg", 41, 0.03, 0.1, 0),
        Item(223830, "PH (Arterial)", "units", 7.37, -0.007, 0.004, 2),
        Item(226537, "Glucose (whole blood)", "mg/dL", 135, 0.08, 0.17, 0))),
    ItemGroup("Labs", 12, 0.5, (Item(220274, "PH (Venous)", "units", 7.34, -0.007, 0.004, 2),)),
    ItemGroup("Labs", 12, 0.75, (
        Item(225690, "Total Bilirubin", "mg/dL", 1.0, 0.4, 0.25, 1),
        Item(220644, "ALT", "IU/L", 45, 0.4, 0.35, 0))),
    ItemGroup("Labs", 10, 0.6, (
        Item(227429, "Troponin-T", "ng/mL", 0.1, 0.1, 0.5, 2),
        Item(225634, "CK (CPK)", "IU/L", 220, 0.1, 0.45, 0))),
    ItemGroup("Labs", 20, 0.3, (
        Item(225651, "Direct Bilirubin", "mg/dL", 0.6, 0.4, 0.3, 1),
        Item(227444, "C Reactive Protein (CRP)", "mg/L", 60, 0.3, 0.4, 1),
        Item(225636, "D-Dimer", "ng/mL", 1500, 0.3, 0.4, 0),
        Item(227446, "Brain Natiuretic Peptide (BNP)", "pg/mL", 2000, 0.0, 0.6, 0))),
)
# fmt: on
_WEIGHT_ITEM = Item(226512, "Admission Weight (Kg)", "kg", 80, 0, 0, 1)
_HEART_RATE_ITEM_ID = 220045


def list_item_rows() -> list[dict[str, Any]]:
    """Return the rows of `icu/d_items` for the charted items."""
    items = [(item, group.category) for group in _ITEM_GROUPS for item in group.items] + [(_WEIGHT_ITEM, "General")]
    return [
        {"itemid": item.itemid, "label": item.label, "linksto": "chartevents", "category": category}
        for item, category in items
    ]


def write_chartevents(directory: Path, stays: list[IcuStay], rng: np.random.Generator) -> None:
    """Write `icu/chartevents` under `directory`, up to the end of each stay."""
    stays = [stay for stay in stays if stay.exclusion != "unmeasured"]
    stay_indices, admission_hours = np.arange(len(stays)), np.zeros(len(stays))
    weights = np.array([stay.weight for stay in stays])
    frames = [_build_rows(_WEIGHT_ITEM, stay_indices, admission_hours, admission_hours, weights)]
    longest_hours = max(stay.length_hours for stay in stays)
    for group in _ITEM_GROUPS:
        frames += _sample_measurements(group, stays, rng, 0, _DENSE_HOURS)
    for group in _ITEM_GROUPS:
        late_group = group._replace(interval_hours=min(_LATE_INTERVAL_FACTOR * group.interval_hours, 48))
        frames += _sample_measurements(late_group, stays, rng, _DENSE_HOURS, longest_hours + late_group.interval_hours)
    stay_table = pl.DataFrame([stay.ids | {"intime": stay.intime} for stay in stays])
    rows = pl.concat(frames).sort("stay_index", "charttime", "itemid")
    rows = rows.hstack(stay_table[rows["stay_index"]]).with_columns(
        (pl.col("intime") + pl.duration(minutes=(pl.col(column) * 60).round().cast(pl.Int64))).alias(column)
        for column in ("charttime", "storetime")
    )
    key_columns = ("subject_id", "hadm_id", "stay_id", "charttime", "storetime", "itemid")
    table = rows.select(*key_columns, pl.col("valuenum").alias("value"), "valuenum", "valueuom")
    write_table(directory / "icu/chartevents.csv.gz", table)


def _sample_measurements(
    group: ItemGroup, stays: list[IcuStay], rng: np.random.Generator, first_hour: float, last_hour: float
) -> list[pl.DataFrame]:
    """Return one frame for each item of `group`, with the measurements of all `stays` between the two hours."""
    shape = (len(stays), max(int((last_hour - first_hour) / group.interval_hours), 0))
    hours = first_hour + (np.arange(shape[1]) + rng.uniform(0.05, 0.6, shape)) * group.interval_hours
    stay_parameters = np.array([(stay.length_hours, stay.severity.clinical, stay.late_severity) for stay in stays])
    length_hours, early_severity, late_severity = stay_parameters.T[:, :, None]
    mask = (hours < length_hours) & (rng.random(shape) < 0.94) & (rng.random((len(stays), 1)) < group.stay_fraction)
    known_hours = hours + (rng.lognormal(0.2, 0.7, shape) if group.category == "Labs" else rng.uniform(0, 0.3, shape))
    severity = np.where(hours > 48.1, late_severity, early_severity * (0.7 + 0.6 * hours / 48))
    frames = []
    for item in group.items:
        values = item.baseline * np.exp(item.slope * severity + item.noise_scale * _sample_noise(hours, rng))
        values = np.minimum(values, item.max_value).round(item.decimals)
        if item.itemid == _HEART_RATE_ITEM_ID:
            values[rng.random(shape) < 0.0005] = 8080  # a data-entry error
        frames.append(_build_rows(item, mask.nonzero()[0], hours[mask], known_hours[mask], values[mask]))
    return frames


def _sample_noise(hours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return noise of the shape of `hours`, (stays, times): a per-stay offset, a slow drift and measurement noise."""
    level, phase, period = rng.normal(size=(3, len(hours), 1))
    drift = np.sin(hours / (4 * np.exp(0.3 * period)) + 3 * phase)
    return 0.7 * level + 0.7 * drift + 0.5 * rng.normal(size=hours.shape)


def _build_rows(
    item: Item, stay_indices: np.ndarray, hours: np.ndarray, known_hours: np.ndarray, values: np.ndarray
) -> pl.DataFrame:
    frame = pl.DataFrame({"stay_index": stay_indices, "charttime": hours, "storetime": known_hours, "valuenum": values})
    return frame.with_columns(itemid=item.itemid, valueuom=pl.lit(item.unit, pl.String))
