"""The sample index: the stays and cut-offs at which a model predicts."""

from collections.abc import Sequence

import numpy as np

from vitimm_core.config.parts import DEFAULT_WINDOW_HOURS
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.timelines import compute_end_hours
from vitimm_core.errors import UserError
from vitimm_core.limits import LIMITS

HOUR_DECIMALS = 9  # so that 0.1 + 2 * 0.1 sees an event at hour 0.3


def adapt_config_to_labels(
    config: TrainConfig, dataset: PreparedDataset, label_columns: Sequence[str], has_explicit_hours: bool
) -> TrainConfig:
    """Return `config`, with `label_times` set if the samples are the rows of `dataset.timed_labels`.

    They are if the label has times, if that table has only times and `--every` is not set, or if it is from `--labels`
    and no cut-off is set. The first cut-off then defaults to hour 0.
    """
    timed_names = dataset.timed_label_names
    has_timed_labels = any(name.partition("=")[0] in timed_names for name in label_columns)
    lists_times_only = dataset.timed_labels is not None and not timed_names and not config.data.every
    is_default = dataset.has_user_label_times and not has_explicit_hours
    if not (has_timed_labels or lists_times_only or is_default or config.data.label_times):
        return config
    hours, lookback = config.data.hours if has_explicit_hours else 0, config.data.lookback or DEFAULT_WINDOW_HOURS
    if dataset.manifest.has_subject_timelines and not config.data.is_sliding:
        hours, lookback = 0, config.data.hours  # hour 0 is no admission, so `--hours` alone is the window's length
    return config.replace_settings(label_times=True, hours=hours, lookback=lookback)


def build_sample_index(
    dataset: PreparedDataset, config: TrainConfig, stays: Cohort | None = None, max_hours: float = np.inf
) -> Cohort:
    """Return the samples that `config` defines, before any label is read.

    `stays` defaults to those that are eligible at the first cut-off. No cut-off is after `max_hours`.
    """
    data = config.data
    if data.is_sliding and not dataset.manifest.timed:
        raise UserError("The data has no times, so --every and --lookback cannot apply to it. Remove them.")
    horizon = np.inf if dataset.manifest.horizon is None else dataset.manifest.horizon
    if data.hours > horizon:
        raise UserError(f"The data holds only the first {horizon:g} hours, but --hours is {data.hours:g}. Lower it.")
    cohort = stays or Cohort.select_eligible_stays(dataset, data.hours)
    if stays is None and not data.is_sliding and "first_measurement_hours" in dataset.stays:
        is_unmeasured = cohort.stays["first_measurement_hours"] > data.hours
        cohort = cohort.exclude_stays("no measurement in the window", is_unmeasured)
    if data.label_times:
        cohort = _filter_label_times(expand_to_label_times(cohort), data.hours, data.every)
    elif data.every:
        cohort = _expand_to_grid(cohort, data.hours, data.every)
    if cohort.hours is not None:
        cohort = cohort.exclude_stays(f"after hour {horizon:g}, the last that the data holds", cohort.hours > horizon)
        reason = f"after hour {max_hours:g}, the run's last cut-off"
        cohort = cohort.exclude_stays(reason, np.asarray(cohort.hours) > max_hours)
    # The labels of a task on whole records define its cohort.
    is_defined_by_labels = dataset.manifest.has_subject_timelines and data.label_times and dataset.timed_label_names
    if cohort.hours is not None and stays is None and not is_defined_by_labels:
        for reason, column, is_late in (
            ("after the end of the stay", "end_hours", np.greater),
            ("outcome by the cut-off", "outcome_hours", np.greater_equal),
        ):
            cohort = cohort.exclude_stays(reason, is_late(cohort.hours, dataset.stays[column].to_numpy()[cohort.rows]))
    return cohort


def _expand_to_grid(cohort: Cohort, first_hour: float, step: float) -> Cohort:
    """Each stay has a cut-off at `first_hour` and every `step` hours after it, up to its end."""
    end_hours = np.minimum(compute_end_hours(cohort.dataset, cohort.rows), 1e9)
    min_count = int(cohort.dataset.manifest.are_stays_open_at_cutoff)
    counts = (np.floor(np.round((end_hours - first_hour) / step, 6)) + 1).clip(min_count)
    if counts.sum() > LIMITS["cut-offs"]:
        raise UserError(
            f"--every {step:g} gives {counts.sum():,.0f} samples, and the limit is {LIMITS['cut-offs']:,}. The longest "
            f"stay lasts {end_hours.max():,.0f} hours. Raise --every, or check the stays' ends and --time-unit."
        )
    counts = counts.astype(np.int64)
    step_indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    hours = np.round(first_hour + step * step_indices, HOUR_DECIMALS)
    return cohort.expand_stays("Samples at the cut-offs", np.repeat(cohort.rows, counts), hours)


def expand_to_label_times(cohort: Cohort) -> Cohort:
    """Return a sample for each timed label of the stays of `cohort`."""
    if cohort.dataset.timed_labels is None:
        raise UserError(
            "The samples are the rows of a table of labels, but the data has no labels with times. "
            "Add --labels FILE with a column 'time', or choose the cut-offs with --hours and --every."
        )
    index = cohort.dataset.timed_label_index
    rows, hours = (index.get_level_values(level).to_numpy() for level in (0, 1))
    return cohort.expand_stays("Samples in the labels", rows, hours)


def _filter_label_times(cohort: Cohort, first_hour: float, step: float | None) -> Cohort:
    cohort = cohort.exclude_stays(f"before hour {first_hour:g}", np.asarray(cohort.hours) < first_hour)
    if step:
        steps = np.round((np.asarray(cohort.hours) - first_hour) / step, 6)
        cohort = cohort.exclude_stays(f"between the cut-offs of --every {step:g}", steps != np.round(steps))
    return cohort
