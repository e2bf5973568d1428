"""Generates twelve-lead ECGs and their machine statements, in the layout of MIMIC-IV-ECG."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitimm_core.sources.synthetic.csv_writer import write_table
from vitimm_core.sources.synthetic.patients import IcuStay

_SAMPLE_RATE_HZ, _DURATION_SECONDS, _UNITS_PER_MV = 250, 10, 200
_LEADS = ("I", "II", "III", "aVR", "aVF", "aVL", "V1", "V2", "V3", "V4", "V5", "V6")
# Each wave's amplitude in mV, in leads I, II and V1 to V6.
_WAVE_AMPLITUDES = np.array(
    [
        [0.08, 0.14, 0.05, 0.06, 0.06, 0.07, 0.07, 0.07],  # P
        [-0.06, -0.08, 0.0, 0.0, 0.0, -0.04, -0.09, -0.1],  # Q
        [0.75, 1.1, 0.25, 0.5, 0.85, 1.35, 1.4, 1.1],  # R
        [-0.14, -0.2, -1.0, -1.35, -0.95, -0.55, -0.3, -0.14],  # S
        [0.35, -0.55, 0.6, 1.0, 1.1, 0.9, 0.6, 0.4],  # ST, per mV of ST shift
        [0.2, 0.3, 0.08, 0.42, 0.44, 0.38, 0.3, 0.22],  # T
    ]
)
# Maps those 8 leads to all 12: the other limb leads are linear combinations of I and II.
_LEAD_MATRIX = np.zeros((8, 12))
_LEAD_MATRIX[:2, :6] = [[1, 0, -1, -0.5, -0.5, 1], [0, 1, 1, -0.5, 1, -0.5]]
_LEAD_MATRIX[2:, 6:] = np.eye(6)


class EcgParameters(NamedTuple):
    beats_per_minute: float
    qrs_seconds: float
    st_millivolts: float

    @classmethod
    def from_severity(cls, severity: float, rng: np.random.Generator) -> "EcgParameters":
        rate, qrs_width, st_shift = severity + rng.normal(0, 0.2, 3)
        st_millivolts = 0.16 * np.logaddexp(0, 1.5 * st_shift) - 0.04
        return cls(86 * np.exp(0.22 * rate), 0.102 * np.exp(0.2 * qrs_width), st_millivolts)


def write_ecgs(directory: Path, stays: list[IcuStay], rng: np.random.Generator) -> None:
    """Write the WFDB records, `record_list.csv` and `machine_measurements.csv` under `directory`."""
    records: list[dict[str, Any]] = []
    measurements = []
    for stay in stays:
        early_hours = [rng.uniform(0.2, min(stay.length_hours, 47))] if rng.random() < 0.75 or not records else []
        late_hours = [rng.uniform(48.5, 54)] if stay.length_hours > 54 and rng.random() < 0.06 else []
        for hours in early_hours + late_hours:
            parameters = EcgParameters.from_severity(stay.late_severity if hours > 48 else stay.severity.ecg, rng)
            study_id = 40_000_000 + len(records)
            path = f"files/p{str(stay.subject_id)[:4]}/p{stay.subject_id}/s{study_id}/{study_id}"
            _write_record(directory / path, _generate_signal(parameters, rng))
            ids = {"subject_id": stay.subject_id, "study_id": study_id, "ecg_time": stay.compute_timestamp(hours)}
            records.append(ids | {"file_name": study_id, "path": path})
            statements = dict(enumerate(_generate_statements(parameters)))
            measurements.append(ids | {f"report_{index}": statements.get(index) for index in range(18)})
    write_table(directory / "record_list.csv", records)
    write_table(directory / "machine_measurements.csv", measurements)


def _generate_signal(parameters: EcgParameters, rng: np.random.Generator) -> np.ndarray:
    """Return a recording in mV, of shape (samples, 12)."""
    time = np.arange(_SAMPLE_RATE_HZ * _DURATION_SECONDS) / _SAMPLE_RATE_HZ
    period, qrs = 60 / parameters.beats_per_minute, parameters.qrs_seconds
    intervals = rng.normal(period, 0.015 * period, int(_DURATION_SECONDS / period) + 6)
    beat_times = intervals.cumsum() - rng.uniform(2, 3) * period
    t_peak = 0.27 * period**0.5 + 0.2 * qrs
    wave_centers = np.array([-0.11 - qrs / 2, -0.28 * qrs, 0, 0.26 * qrs, 0.58 * t_peak, t_peak])
    wave_widths = np.array([0.02, 0.08 * qrs, 0.12 * qrs, 0.12 * qrs, 0.25 * t_peak, 0.04])
    next_beats = np.searchsorted(beat_times, time)
    waves = sum(
        np.exp(-0.5 * (((time - beat_times[indices])[:, None] - wave_centers) / wave_widths) ** 2)
        for indices in (next_beats - 1, next_beats)
    )
    amplitudes = _WAVE_AMPLITUDES * rng.normal(1, 0.08, _WAVE_AMPLITUDES.shape)
    amplitudes[4] *= parameters.st_millivolts
    baseline_wander = 0.03 * np.sin(time[:, None] * rng.uniform(1.2, 2.2) + rng.uniform(0, 6, 8))
    return (waves @ amplitudes + baseline_wander + rng.normal(0, 0.007, baseline_wander.shape)) @ _LEAD_MATRIX


def _write_record(path: Path, millivolts: np.ndarray) -> None:
    """Write `millivolts` in WFDB format 16. The wfdb library's validation would dominate the generation time."""
    samples = (millivolts * _UNITS_PER_MV).round().astype("<i2")
    checksums = samples.sum(axis=0, dtype=np.int64) % 2**16
    lines = [f"{path.name} {len(_LEADS)} {_SAMPLE_RATE_HZ} {len(samples)}"] + [
        f"{path.name}.dat 16 {_UNITS_PER_MV}.0(0)/mV 16 0 {first_sample} {checksum} 0 {lead}"
        for lead, first_sample, checksum in zip(_LEADS, samples[0], checksums, strict=True)
    ]
    path.parent.mkdir(parents=True)
    path.with_suffix(".hea").write_text("\n".join(lines) + "\n", encoding="ascii")
    path.with_suffix(".dat").write_bytes(samples.tobytes())


def _generate_statements(parameters: EcgParameters) -> list[str | None]:
    """Return the machine's statements. None is an empty column, as in `machine_measurements.csv`."""
    rate, qrs, st_shift = parameters
    rhythm = "Sinus tachycardia" if rate > 100 else "Sinus bradycardia" if rate < 60 else "Sinus rhythm"
    conduction = "Bundle branch block" if qrs > 0.13 else "Conduction delay" if qrs > 0.11 else None
    st_statement = "Anterior ST elevation" if st_shift > 0.2 else "Nonspecific ST changes" if st_shift > 0.07 else None
    summary = "Abnormal ECG" if conduction or st_shift > 0.2 else "Borderline ECG" if st_statement else "Normal ECG"
    return [rhythm, conduction, st_statement, summary]
