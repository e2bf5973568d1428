"""The outcome `death`, from the stays' `outcome_hours`."""

import re

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import split_words
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.label_values import find_known_encoding, list_classes, mentions_death, normalize_labels
from vitimm_core.errors import UserError
from vitimm_core.tasks.outcomes.base import Onsets

_DEATH_NAME = re.compile(r"mortal|death|\b(died|dead|deceased|dod|expired?)\b")


def is_death_name(header: str) -> bool:
    return bool(_DEATH_NAME.search(split_words(header)))


def find_death_onsets(cohort: Cohort) -> Onsets:
    """Return the times of death.

    `outcome_hours` may also hold a survivor's discharge. So unless its column is named as a death, it counts only for
    the stays that a label of death marks, if the data has such a label.
    """
    dataset = cohort.dataset
    hours = dataset.stays["outcome_hours"].to_numpy(float)
    has_time, labels = np.isfinite(hours), read_death_labels(dataset)
    label_name = max(labels, key=lambda name: ((labels[name] == 1) == has_time).sum(), default=None)
    if not has_time.any():
        advice = "Add a column 'death_time' to the stays or to --labels"
        if label_name is None:
            raise UserError(f"--outcome death needs times of death, and the data has none. {advice}.")
        raise UserError(
            f"--outcome death needs times of death. The column '{label_name}' says who died, but not when. "
            f"{advice}, or predict it with --label '{label_name}' in place of --outcome."
        )
    headers = [column.header for column in dataset.manifest.columns if column.role == "outcome_time"]
    is_named_as_death = bool(headers) and all(map(is_death_name, headers))
    origin = f"in the column '{', '.join(headers)}'" if headers else "that the source records"
    definition, unknown_masks = f"The onset is the time of death {origin}", {}
    if label_name is not None:
        died = labels[label_name]
        if not is_named_as_death:
            hours, definition = np.where(died == 1, hours, np.nan), f"{definition}, where '{label_name}' is positive"
        unknown_masks["died at an unknown time"] = (died == 1) & ~has_time
        unknown_masks[f"'{label_name}' unknown"] = np.isnan(died) & np.isnan(hours) & (not is_named_as_death)
    return Onsets(hours, [f"{definition}."], unknown_masks, is_from_events=False)


def read_death_labels(dataset: PreparedDataset) -> dict[str, np.ndarray]:
    """Return, for each label column that records death, 1, 0 or NaN for each stay."""
    labels = {}
    for name in dataset.labels.columns.drop("stay_id"):
        column = dataset.get_column(name)
        classes = list_classes(column).keys()
        if death_classes := set(filter(mentions_death, classes)):
            encoding: dict[str, float] | None = {value: float(value in death_classes) for value in classes}
        else:
            encoding = find_known_encoding(classes) if is_death_name(name) else None
        if encoding:
            labels[name] = pd.to_numeric(normalize_labels(column).map(encoding)).to_numpy(float)
    return labels
