"""The stays of all data sets as flat arrays on one layout, with their cut-offs and outcomes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from vitimm_core.chart import Chart, Panel, Series
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.errors import UserError, format_names
from vitimm_core.modalities.inputs import fit_on_samples, load_modalities
from vitimm_core.modalities.loading import load_facts
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.slicing import should_slice, slice_charts
from vitimm_core.models.fusion.patient_context import SEX_CODES
from vitimm_core.rendering.layout import Layout, SeriesLayout, fit_layout
from vitimm_core.rendering.series_matching import get_transfer_key, list_pretrainable_series
from vitimm_core.rendering.time_axis import AXIS_HOURS
from vitimm_core.rendering.timeline_chart import TimelineChart
from vitimm_core.tasks import infer_task
from vitimm_core.training.experiment import CohortSelection
from vitimm_core.training.labelled_cohort import LabelledCohort

_MIN_STAY_COUNT = 10  # that have a variable, for it to be pretrained on; its scale would reveal fewer stays' values
_MAX_SCALE_POINT_COUNT = 200_000


@dataclass
class CorpusPart:
    """The training and validation stays of one data set, on its own layout."""

    cohort: Cohort
    layout: Layout
    timelines: list[TimelineChart]
    """One for each of `cohort.stay_rows`."""
    stays: pd.DataFrame
    """Likewise, with `age`, `sex`, `group` and `is_train`."""
    labels: pd.DataFrame
    """The binary outcomes of each sample of `cohort`, with NaN where unknown."""

    @property
    def train_rows(self) -> np.ndarray:
        return self.cohort.stay_rows[self.stays["is_train"]]

    @classmethod
    def load(
        cls,
        dataset: PreparedDataset,
        config: TrainConfig,
        modality: Modality,
        user_splits: pd.Series | None,
        label_columns: list[str],
    ) -> CorpusPart:
        """Raise `UserError` if `modality` does not render sliceable charts. The test split is never read."""
        # Selected without the labels, so that a stay with an unknown label still teaches the forecasts.
        labelled = LabelledCohort.from_dataset(dataset, config, [modality], user_splits, [], excludes_test=True)
        labelled = replace(labelled, label_columns=label_columns)
        cohort, is_train, workers = (
            labelled.cohort.require_nonempty(),
            labelled.splits == "train",
            config.device.worker_count,
        )
        labels = _encode_outcomes(cohort, label_columns)
        cutoff, charts = CohortSelection.fit(labelled).cutoff, None
        if should_slice(modality, cohort):
            (loaded,) = load_modalities([modality], cohort, cutoff, workers)
            fitted = fit_on_samples(loaded, cohort, cutoff, is_train, config, None)
            charts = slice_charts(loaded, fitted, cohort, cutoff, workers)
        if charts is None or fitted.layout is None:
            raise UserError(
                f"Pretraining needs charts of measurements that can be cut at any hour, and stays of several hours. "
                f"The plugin '{modality.name}' has none for this data. Name a SLICEABLE plugin with --modality."
            )
        is_first = np.diff(cohort.rows, prepend=-1) != 0
        facts, _ = load_facts(dataset, cohort.stay_rows, np.asarray(cohort.hours)[is_first], cutoff)
        stays = pd.DataFrame(facts, index=range(len(facts))).reindex(columns=["age", "sex"])
        stays = stays.assign(
            age=pd.to_numeric(stays["age"], errors="coerce"),
            sex=stays["sex"].map(SEX_CODES).fillna(0),
            group=labelled.patient_groups[is_first],
            is_train=is_train[is_first],
        )
        return cls(cohort, fitted.layout, list(map(charts.get_timeline, range(len(stays)))), stays, labels)


def _encode_outcomes(cohort: Cohort, label_columns: list[str]) -> pd.DataFrame:
    if not label_columns:
        return pd.DataFrame(index=range(len(cohort.rows)))
    labels = cohort.get_columns(label_columns)
    task = infer_task(labels, "binary", cohort.dataset.manifest.ingest_options.positive_classes)
    return pd.DataFrame(task.encode_targets(labels), columns=task.outputs)


@dataclass
class Corpus:
    """A sample is a stay at a cut-off."""

    layout: Layout
    """A column of panels, with one series in each."""
    points: TimelineChart
    offsets: np.ndarray
    """Stay `i` has the points from `offsets[i]` up to `offsets[i + 1]`."""
    stays: pd.DataFrame
    """The columns of `CorpusPart.stays`; `part`, the index of the data set; and `end_hours`, the last cut-off."""
    sample_stays: np.ndarray
    sample_hours: np.ndarray
    outcomes: list[str]
    labels: np.ndarray
    """Samples × outcomes, with NaN where unknown."""

    @classmethod
    def from_parts(cls, parts: Sequence[CorpusPart], init_layout: Layout | None, init_outcomes: list[str]) -> Corpus:
        """Merge variables by concept, and outcomes by name. Those of the initial weights come first, unchanged."""
        layout = _fit_shared_layout(parts, init_layout)
        index_by_key = {(get_transfer_key(item), item.unit): index for index, item in enumerate(layout.series)}
        timelines, is_onset_only = [], np.array([series.values == [1] for series in layout.series])
        for part in parts:
            indices = np.full(len(part.layout.series), -1, np.int16)
            for series in list_pretrainable_series(part.layout):
                indices[part.layout.series.index(series)] = index_by_key.get(
                    (get_transfer_key(series), series.unit), -1
                )
            if names := [series.name for series, index in zip(part.layout.series, indices, strict=True) if index < 0]:
                print_message(f"Not pretrained on, as too rare, in another unit or not numeric: {format_names(names)}.")
            for timeline in part.timelines:
                new_series = indices[timeline.series]
                new_series[is_onset_only[new_series] & (timeline.value == 0)] = -1
                order = np.argsort(new_series, kind="stable")[np.count_nonzero(new_series < 0) :]
                timelines.append(TimelineChart(new_series[order], *(column[order] for column in timeline[1:])))
        points = TimelineChart(*map(np.concatenate, zip(*timelines, strict=True)))
        for index, knots in enumerate(layout.knots):
            mask = points.series == index
            points.y[mask] = np.interp(points.value[mask], *knots)
        stays = pd.concat(
            [
                part.stays.assign(part=index, end_hours=np.asarray(part.cohort.hours)[part.cohort.is_last_sample])
                for index, part in enumerate(parts)
            ],
            ignore_index=True,
        )
        is_last_sample = np.concatenate([part.cohort.is_last_sample for part in parts])
        labels = pd.concat([part.labels for part in parts])
        outcomes = list(dict.fromkeys([*init_outcomes, *labels.columns]))
        return cls(
            layout,
            points,
            np.cumsum([0, *(len(timeline.series) for timeline in timelines)]),
            stays,
            is_last_sample.cumsum() - is_last_sample,
            np.concatenate([np.asarray(part.cohort.hours) for part in parts]),
            outcomes,
            labels.reindex(columns=outcomes).to_numpy(np.float32),
        )

    @cached_property
    def is_train_sample(self) -> np.ndarray:
        return self.stays["is_train"].to_numpy()[self.sample_stays]


def _fit_shared_layout(parts: Sequence[CorpusPart], init_layout: Layout | None) -> Layout:
    """Return the series of `init_layout`, then the other frequent ones, with scales fitted on the training stays."""
    series_by_key: dict[str, SeriesLayout] = {}
    values: dict[str, list[np.ndarray]] = defaultdict(list)
    stay_counts: Counter[str] = Counter()
    for part in parts:
        timelines = [part.timelines[index] for index in np.flatnonzero(part.stays["is_train"])]
        indices, part_values = (
            np.concatenate([getattr(item, name) for item in timelines]) for name in ("series", "value")
        )
        counts = np.bincount(
            np.concatenate([np.unique(item.series) for item in timelines]), minlength=len(part.layout.series)
        )
        for series in list_pretrainable_series(part.layout):
            key, index = get_transfer_key(series), part.layout.series.index(series)
            if series_by_key.setdefault(key, series).unit != series.unit:
                raise UserError(
                    f"The variable '{series.name}' has the unit '{series.unit}' in one data set and "
                    f"'{series_by_key[key].unit}' in another. Convert it, or map it with --concept."
                )
            values[key].append(part_values[indices == index])
            stay_counts[key] += counts[index]
    init_series = init_layout.series if init_layout else []
    init_keys, panels = (
        set(map(get_transfer_key, init_series)),
        [Panel(f"{index}") for index in range(len(init_series))],
    )
    for key in sorted(key for key in values if stay_counts[key] >= _MIN_STAY_COUNT and key not in init_keys):
        series, y = series_by_key[key], np.concatenate(values[key])
        y = y[:: -(-len(y) // _MAX_SCALE_POINT_COUNT)]
        panels.append(Panel(key, [Series(series.name, np.zeros(len(y)), y, unit=series.unit, concept=series.concept)]))
    if len(panels) == len(init_series):
        if init_layout:
            return init_layout
        raise UserError(
            f"No measurement occurs in {_MIN_STAY_COUNT} training stays, so there is nothing to pretrain on."
        )
    layout = fit_layout([Chart(panels, columns=1)], "rank", AXIS_HOURS)
    panel_layouts = (init_layout.panels if init_layout else []) + layout.panels[len(init_series) :]
    return Layout(panels=panel_layouts, series=init_series + layout.series, column_count=1)
