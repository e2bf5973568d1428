"""What an outcome returns."""

from dataclasses import dataclass, field

import numpy as np

PRE_ADMISSION_HOURS = 24.0
"""How long before a stay's start a record can be an onset. An older one belongs to an earlier episode."""


@dataclass(frozen=True)
class Onsets:
    """The onsets of one outcome in the stays of a cohort."""

    hours: np.ndarray
    """For each stay of the dataset, the hour of its first onset; NaN if it has none or is not in the cohort."""
    definition: list[str]
    """The sentences by which the report states the outcome."""
    unknown_masks: dict[str, np.ndarray] = field(default_factory=dict)
    """By reason, a mask of the dataset's stays whose onset cannot be determined."""
    stay_counts: dict[str, int] = field(default_factory=dict)
    """For the audit, numbers of stays by description, such as those that never have a measurement."""
    baseline_scores: dict[str, np.ndarray] = field(default_factory=dict)
    """By name, a score for each sample from what is visible at its cut-off: higher is more risk, and NaN is none."""
    warnings: list[str] = field(default_factory=list)
    """The parts of the definition that the data does not support."""
    is_from_events: bool = True
    """Whether an onset is observable only as far as the dataset has events."""
