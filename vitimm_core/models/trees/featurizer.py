"""Converting samples to a table: the charts' summary features, the facts, and frozen encoders' features."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import TYPE_CHECKING, cast

import numpy as np

from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample, SampleDataset
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.text_features import TextFeaturizer
from vitimm_core.rendering.scaled_chart import ScaledChart
from vitimm_core.rendering.summary_features import (
    PRIMARY_FEATURE_MASK,
    RECENT_PRIMARY_FEATURE_MASK,
    SUMMARY_FEATURE_COUNT,
    extract_summary_features,
    fill_absent_series,
)

if TYPE_CHECKING:
    from vitimm_core.models.trees.image_encoders import TableImageEncoders

_SAMPLE_BATCH_SIZE = 256
_MIN_ROUTINE_COVERAGE = 0.9
_FACT_REPEAT_COUNT = 4


class TabularFeaturizer:
    """The columns are, in order: `SUMMARY_FEATURE_COUNT` per series of each chart; `fact_columns`; image features;
    text features; the vectors of `encode_features`. Of a list they hold the latest item, and the last columns hold the
    `_summarize_lists` of each such modality."""

    def __init__(self, spec: ModelSpec, text_featurizer: TextFeaturizer, load_pretrained: bool) -> None:
        self.spec, self.text_featurizer = spec, text_featurizer
        self.image_modalities = [modality for modality in spec.visual_modalities if not modality.layout]
        self.text_modalities = [name for name in spec.text_modalities if name != FACTS]
        series_count = sum(len(modality.layout.series) for modality in spec.modalities if modality.layout)
        chart_column_count = SUMMARY_FEATURE_COUNT * series_count
        self.has_several_cutoffs = spec.config.data.has_several_cutoffs
        # With several cut-offs each tree draws a few columns. Repeats offer the hour and other facts to more trees.
        self.fact_repeat_count = _FACT_REPEAT_COUNT if self.has_several_cutoffs else 1
        fact_column_count = spec.fact_encoder.feature_count * self.fact_repeat_count
        self.fact_columns = slice(chart_column_count, chart_column_count + fact_column_count)
        self.image_encoders: TableImageEncoders | None = None
        if spec.needs_torch:
            from vitimm_core.models.trees import image_encoders

            encoders = image_encoders.TableImageEncoders(self.image_modalities, spec, load_pretrained)
            self.image_encoders = encoders.eval().to(text_featurizer.device)
        self._frozen_encoders = self.image_encoders.frozen_encoders if self.image_encoders else {}

    def transform(self, samples: Sequence[Sample], out_of_fold: bool = False) -> np.ndarray:
        """Return samples × columns as float32, with NaN where a sample lacks an input.

        `out_of_fold` is for the training samples, as in `TextFeaturizer.transform`.
        """
        table, start = np.empty((0, 0), np.float32), 0
        for rows in self.iter_tables(samples, out_of_fold):
            table = table if start else np.empty((len(samples), rows.shape[1]), np.float32)
            table[start : start + len(rows)], start = rows, start + len(rows)
        return table

    def iter_tables(self, samples: Sequence[Sample], out_of_fold: bool = False) -> Iterator[np.ndarray]:
        """Yield the rows of `transform` in batches."""
        if self.text_modalities and isinstance(samples, SampleDataset):
            self.text_featurizer.preload(samples, self.text_modalities)
        for encoder in self._frozen_encoders.values() if isinstance(samples, SampleDataset) else ():
            encoder.preload(samples)
        for batch in batched(samples, _SAMPLE_BATCH_SIZE):
            yield self._transform_batch(batch, out_of_fold)

    def build_primary_feature_mask(self, column_count: int) -> np.ndarray:
        """Return a mask that is True for each series' primary summary features and for the facts.

        With several cut-offs it also has the recent summaries, and all columns of other inputs.
        """
        mask = np.full(column_count, self.has_several_cutoffs)
        series_mask = RECENT_PRIMARY_FEATURE_MASK if self.has_several_cutoffs else PRIMARY_FEATURE_MASK
        mask[: self.fact_columns.start] = np.resize(series_mask, self.fact_columns.start)
        mask[self.fact_columns] = True
        return mask

    def list_column_inputs(self, sample: Sample) -> np.ndarray:
        """Return the name of each column's modality, or `FACTS`. Any `sample` gives the same."""
        return np.array([name for name, block in self._build_blocks([sample], False) for _ in range(block.shape[1])])

    def _transform_batch(self, samples: Sequence[Sample], out_of_fold: bool) -> np.ndarray:
        return np.hstack([block for _, block in self._build_blocks(samples, out_of_fold)], dtype=np.float32)

    def _build_blocks(self, samples: Sequence[Sample], out_of_fold: bool) -> list[tuple[str, np.ndarray]]:
        blocks, list_blocks = [], []

        def add_items(name: str, item_features: np.ndarray, item_counts: list[int], is_list: bool) -> None:
            blocks.append((name, _select_latest(item_features, np.array(item_counts))))
            if is_list:
                list_blocks.append((name, _summarize_lists(item_features, np.array(item_counts))))

        def add_images(modality: FittedModality) -> None:
            image_lists = [sample.images.get(modality.name, []) for sample in samples]
            item_features = self._encode_images(modality, list(chain.from_iterable(image_lists)))
            add_items(modality.name, item_features, list(map(len, image_lists)), modality.is_list)

        for modality in self.spec.visual_modalities:
            if modality.layout:
                add_images(modality)
        facts = np.array([self.spec.fact_encoder.encode(sample.facts) for sample in samples])
        blocks.append((FACTS, np.tile(facts, self.fact_repeat_count)))
        for modality in self.image_modalities:
            add_images(modality)
        for name in self.text_modalities:
            texts = [sample.texts.get(name, "") for sample in samples]
            features = self.text_featurizer.transform(name, texts, out_of_fold)
            blocks.append((name, np.where([[bool(text)] for text in texts], features, np.nan)))
        for modality in self.spec.feature_modalities:
            vectors = [sample.features.get(modality.name, np.empty((0, modality.feature_count))) for sample in samples]
            add_items(modality.name, np.concatenate(vectors), list(map(len, vectors)), modality.is_feature_list)
        return blocks + list_blocks

    def _list_routine_series(self, modality: FittedModality) -> list[int]:
        """Return the series that almost every training stay has, for `--model trees`.

        A tree has too few of their missing values to learn a branch from, and sends them to the side of the low values.
        """
        schema, layout = self.spec.input_schema, modality.layout
        if self.spec.definition.is_network or not (schema.use_concepts and layout):
            return []
        pairs = zip(layout.series, schema.series_statistics.get(modality.name, ()), strict=False)
        return [
            index
            for index, (series, statistics) in enumerate(pairs)
            if series.kind == "samples" and not series.measure and (statistics.coverage or 0) >= _MIN_ROUTINE_COVERAGE
        ]

    def _encode_images(self, modality: FittedModality, images: list[VisualInput]) -> np.ndarray:
        """Return images × features: a chart's summary features, or the frozen encoder's features of any other image."""
        if modality.layout:
            features = extract_summary_features(
                cast(list[ScaledChart], images), modality.layout, self.has_several_cutoffs
            )
            fill_absent_series(features, modality.layout, self._list_routine_series(modality))
            return features.reshape(len(images), math.prod(features.shape[1:]))
        return self._frozen_encoders[modality.name].encode(images)


def _select_latest(item_features: np.ndarray, item_counts: np.ndarray) -> np.ndarray:
    """Return samples × features: the last of each sample's `item_counts` rows of `item_features`, or NaN."""
    latest = np.full((len(item_counts), item_features.shape[1]), np.nan, np.float32)
    latest[item_counts > 0] = item_features[item_counts.cumsum()[item_counts > 0] - 1]
    return latest


def _summarize_lists(item_features: np.ndarray, item_counts: np.ndarray) -> np.ndarray:
    """Return a row for each sample: each feature's minimum, maximum and change, and then the item count.

    The extremes show one abnormal item among many. The change is the latest item minus the mean of the earlier ones.
    """
    summaries = np.full((len(item_counts), 3, item_features.shape[1]), np.nan, np.float32)
    for summary, items in zip(summaries, np.split(item_features, item_counts.cumsum()[:-1]), strict=True):
        if len(items):
            summary[0], summary[1] = np.fmin.reduce(items), np.fmax.reduce(items)
            with np.errstate(invalid="ignore"):  # NaN where no earlier item has the feature
                summary[2] = items[-1] - np.nansum(items[:-1], 0) / np.isfinite(items[:-1]).sum(0)
    return np.column_stack([summaries.reshape(len(item_counts), -1), item_counts])
