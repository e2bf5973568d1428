"""Generates patients, admissions, ICU stays and diagnoses, with each stay's latent severities and outcome."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.sources.synthetic.csv_writer import write_table

_SEVERITY_WEIGHT, _BASE_LOGIT = 2.0, -2.95
_CARE_UNITS = ("Medical Intensive Care Unit (MICU)", "Surgical Intensive Care Unit (SICU)", "Coronary Care Unit (CCU)")
_RACES = (
    "WHITE",
    "WHITE",
    "WHITE - OTHER EUROPEAN",
    "BLACK/AFRICAN AMERICAN",
    "HISPANIC OR LATINO",
    "ASIAN",
    "UNKNOWN",
)
# Keyed by patient index modulo 50, so that one patient in fifty fails each cohort rule.
_EXCLUSIONS = {7: "moved", 13: "two stays", 19: "child", 23: "no end", 29: "unmeasured", 31: "short", 37: "early death"}

# ICD-9 code, ICD-10 code, title, log-odds at average severity, and the severity that raises the log-odds.
_DIAGNOSES = (
    ("5849", "N179", "Acute kidney failure", -1.0, "clinical"),
    ("43491", "I639", "Cerebral infarction", -2.4, "ecg"),
    ("41071", "I214", "Myocardial infarction", -2.2, "ecg"),
    ("42731", "I480", "Atrial fibrillation", -0.8, "ecg"),
    ("5859", "N189", "Chronic kidney disease", -1.6, "clinical"),
    ("496", "J449", "Chronic obstructive pulmonary disease", -1.9, "cxr"),
    ("99859", "T814XXA", "Infection after a procedure", -1.7, "medications"),
    ("4263", "I447", "Left bundle branch block", -2.3, "ecg"),
    ("4280", "I509", "Heart failure", -1.0, "cxr"),
    ("41401", "I2510", "Coronary atherosclerosis", -1.1, "ecg"),
    ("25040", "E1122", "Type 2 diabetes with kidney disease", -2.3, "clinical"),
    ("25000", "E119", "Type 2 diabetes", -1.5, None),
    ("2724", "E785", "Hyperlipidaemia", -0.6, None),
    ("4019", "I10", "Essential hypertension", -0.4, None),
    ("2762", "E872", "Acidosis", -0.2, "clinical"),
    ("5789", "K922", "Gastrointestinal haemorrhage", -2.6, "clinical"),
    ("40390", "I129", "Hypertensive kidney disease", -1.8, "clinical"),
    ("570", "K7200", "Acute liver failure", -2.1, "clinical"),
    ("5184", "J810", "Acute pulmonary oedema", -2.1, "cxr"),
    ("47875", "J385", "Laryngeal spasm", -2.6, "medications"),
    ("5119", "J90", "Pleural effusion", -2.0, "cxr"),
    ("486", "J189", "Pneumonia", -1.6, "cxr"),
    ("51881", "J9601", "Acute respiratory failure", -1.0, "cxr"),
    ("0389", "A419", "Sepsis", -1.5, "medications"),
    ("78552", "R6521", "Septic shock", -1.9, "medications"),
    ("53081", "K219", "Gastro-oesophageal reflux", -1.2, None),
)


class Severity(NamedTuple):
    """A stay's latent severities. Each is standard normal, and named after the modality that it affects."""

    clinical: float
    medications: float
    cxr: float
    ecg: float


@dataclass(frozen=True)
class IcuStay:
    subject_id: int
    hadm_id: int
    stay_id: int
    intime: datetime
    length_hours: float
    weight: float
    severity: Severity
    dies: bool
    exclusion: str
    """A value of `_EXCLUSIONS`, or empty for an eligible stay."""

    @property
    def ids(self) -> dict[str, int]:
        return {"subject_id": self.subject_id, "hadm_id": self.hadm_id, "stay_id": self.stay_id}

    def compute_timestamp(self, hours: float) -> datetime:
        return self.intime + timedelta(minutes=round(hours * 60))

    @property
    def late_severity(self) -> float:
        """The severity after hour 48, which reveals the outcome."""
        return 2.5 if self.dies else -1.5


def write_patients(directory: Path, patient_count: int, rng: np.random.Generator) -> list[IcuStay]:
    """Write the `hosp` tables and `icu/icustays` under `directory`, and return the stays."""
    tables: dict[str, list[dict[str, Any]]] = {"hosp/patients": [], "hosp/admissions": [], "hosp/diagnoses_icd": []}
    stays: list[IcuStay] = []
    for patient_index in range(patient_count):
        exclusion, year = _EXCLUSIONS.get(patient_index % 50, ""), int(rng.integers(2110, 2190))
        age = 16 if exclusion == "child" else int(np.clip(rng.normal(65, 15), 18, 91))
        patient = {"subject_id": 10_000_000 + patient_index, "gender": "FM"[rng.integers(2)]}
        tables["hosp/patients"].append(patient | {"anchor_age": age, "anchor_year": year})
        race, weight = _RACES[rng.integers(len(_RACES))], round(rng.lognormal(4.35, 0.2), 1)
        insurance = "Medicare" if age >= 65 else ("Medicaid", "Other", "Other")[rng.integers(3)]
        demographics = {"insurance": insurance, "race": race}
        for admission_index in range(3 if not exclusion and rng.random() < 0.2 else 1):
            intime = datetime(year + 2 * admission_index, 1, 2) + timedelta(minutes=int(rng.integers(500_000)))
            stay = _sample_stay(10_000_000 + patient_index, len(stays), intime, weight, exclusion, rng)
            stays += [stay, _make_second_stay(stay)] if exclusion == "two stays" else [stay]
            tables["hosp/admissions"].append(_build_admission_row(stays[-1], stay) | demographics)
            tables["hosp/diagnoses_icd"] += _sample_diagnoses(stay, rng)
            if stay.dies or rng.random() < 0.35:
                break
    tables["icu/icustays"] = [_build_icustay_row(stay) for stay in stays]
    tables["hosp/d_icd_diagnoses"] = [
        {"icd_code": row[version - 9], "icd_version": version, "long_title": row[2]}
        for row in _DIAGNOSES
        for version in (9, 10)
    ]
    for name, rows in tables.items():
        write_table(directory / f"{name}.csv.gz", rows)
    return stays


def _sample_stay(
    subject_id: int, index: int, intime: datetime, weight: float, exclusion: str, rng: np.random.Generator
) -> IcuStay:
    severity = Severity(*np.clip(rng.normal(size=4), -2.7, 2.7).tolist())
    dies = exclusion == "early death" or rng.logistic() < _BASE_LOGIT + _SEVERITY_WEIGHT * sum(severity)
    hours = rng.uniform(8, 40) if exclusion in ("short", "early death") else 54 + rng.exponential(50)
    return IcuStay(subject_id, 20_000_000 + index, 30_000_000 + index, intime, hours, weight, severity, dies, exclusion)


def _make_second_stay(first: IcuStay) -> IcuStay:
    return replace(first, stay_id=first.stay_id + 1, intime=first.compute_timestamp(first.length_hours + 30))


def _build_admission_row(last_stay: IcuStay, first_stay: IcuStay) -> dict[str, Any]:
    end = last_stay.compute_timestamp(last_stay.length_hours if last_stay.dies else last_stay.length_hours + 72)
    return {
        "subject_id": first_stay.subject_id,
        "hadm_id": first_stay.hadm_id,
        "admittime": first_stay.compute_timestamp(-5),
        "dischtime": end,
        "deathtime": end if last_stay.dies else None,
        "hospital_expire_flag": int(last_stay.dies),
    }


def _build_icustay_row(stay: IcuStay) -> dict[str, Any]:
    has_end = stay.exclusion != "no end"
    return stay.ids | {
        "first_careunit": _CARE_UNITS[stay.stay_id % 3],
        "last_careunit": _CARE_UNITS[(stay.stay_id + (stay.exclusion == "moved")) % 3],
        "intime": stay.intime,
        "outtime": stay.compute_timestamp(stay.length_hours) if has_end else None,
        "los": round(stay.length_hours / 24, 4) if has_end else None,
    }


def _sample_diagnoses(stay: IcuStay, rng: np.random.Generator) -> list[dict[str, Any]]:
    version = int(rng.integers(9, 11))
    codes = [
        (icd9, icd10)[version - 9]
        for icd9, icd10, _, logit, modality in _DIAGNOSES
        if rng.logistic() < logit + (1.6 * getattr(stay.severity, modality) if modality else 0)
    ]
    ids = {"subject_id": stay.subject_id, "hadm_id": stay.hadm_id}
    return [ids | {"seq_num": index, "icd_code": code, "icd_version": version} for index, code in enumerate(codes, 1)]
