"""Chooses what a stay of a MEDS dataset is for a command, and gives ICU stays the ids of their samples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from vitimm_core.config.parts import DEFAULT_WINDOW_HOURS
from vitimm_core.data.dataset import PreparedDataset, add_hours
from vitimm_core.sources.preparation.labels import read_label_table
from vitimm_core.sources.preparation.spec import DataSpec
from vitimm_core.sources.readers.files import TableInput
from vitimm_core.sources.request import Request

MEDS_SOURCE = "meds"


def adapt_meds_request(
    request: Request, spec: DataSpec, resolve_labels: Callable[[TableInput], Path | None]
) -> Request:
    """Return `request` for subjects' whole records if `--labels` has times and no stay ids.

    A run whose window starts at hour 0 cannot score such a record, so it gets a stay for each row of MEDS labels, which
    `resolve_labels` converts to the path of Parquet files.
    """
    data = spec.context.config.data
    if spec.labels is None or request.options.timeline:
        return request
    table = read_label_table(spec.labels, spec)
    if not table.find_header("time") or table.find_header("stay_id"):
        return request
    has_fixed_window = not data.is_sliding and (spec.context.run_task or data.legacy_timelines)
    if has_fixed_window and table.find_header("time") == "prediction_time" and not table.separator:
        return replace(request, labels=resolve_labels(spec.labels), hours=spec.hours)
    return replace(request, options=request.options.model_copy(update={"timeline": "subject"}))


def rename_icu_stays(dataset: PreparedDataset, spec: DataSpec) -> PreparedDataset:
    """Name each ICU stay of MEDS data by its subject and the time of `--hours`. Other data is unchanged."""
    manifest, stays = dataset.manifest, dataset.stays
    if manifest.source != MEDS_SOURCE or manifest.horizon is not None or manifest.has_subject_timelines:
        return dataset
    # A run at the times of labels stores hour 0, but its labels were matched to the ids of the default hour.
    hours = spec.hours or DEFAULT_WINDOW_HOURS * spec.context.config.data.label_times
    times = add_hours(stays["start"], hours).dt.strftime("%Y-%m-%dT%H:%M:%S.%f")
    times = times.str.removesuffix(".000000").str.replace(r"(\.\d{3})000$", r"\1", regex=True)
    new_ids = (stays["subject_id"] + "@" + times).set_axis(stays["stay_id"])

    def rename_stays(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(stay_id=new_ids.reindex(table["stay_id"]).array)

    timed_labels = None if dataset.timed_labels is None else rename_stays(dataset.timed_labels)
    stays, studies, labels = map(rename_stays, (stays, dataset.studies, dataset.labels))
    return replace(dataset, stays=stays, studies=studies, labels=labels, timed_labels=timed_labels)
