"""Measures the unit, range and coverage of each chart series and fact in some samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vitimm_core.data.input_schema import InputSchema, InputStatistics, ValueRange
from vitimm_core.modalities.facts import CUTOFF_FACT, FactEncoder, matches_level
from vitimm_core.modalities.fitted_modality import FittedModality, has_content
from vitimm_core.modalities.samples import Sample
from vitimm_core.rendering.layout import Layout
from vitimm_core.rendering.scaled_chart import ScaledChart, find_group_bounds

_MAX_STAY_COUNT = 2000
_MIN_STAY_COUNT_FOR_RANGE = 10


class ObservedValues(NamedTuple):
    """The values of one series or fact in the observed samples."""

    stay_count: int
    magnitudes: np.ndarray
    """The non-zero absolute values. A cumulative series contributes only its last value in each stay."""
    stay_medians: np.ndarray
    """The median of `magnitudes` in each stay that has any."""
    sample_indices: frozenset[int] = frozenset()
    """Of the samples that have the series. Empty for a fact."""

    def summarize(self, total_stay_count: int, unit: str = "") -> InputStatistics:
        value_range = None
        if len(self.stay_medians) >= _MIN_STAY_COUNT_FOR_RANGE:
            minimum, maximum = np.percentile(self.magnitudes, (0.5, 99.5))
            stay_percentiles = np.percentile(self.stay_medians, (1, 5, 50, 95, 99)).tolist()
            value_range = ValueRange(minimum=minimum, maximum=maximum, stay_percentiles=stay_percentiles)
        return InputStatistics(unit=unit, coverage=self.stay_count / total_stay_count, range=value_range)


class InputComparison(NamedTuple):
    """One series or fact, in the training stays (`expected`) and in new stays (`observed`)."""

    name: str
    expected: InputStatistics
    observed: ObservedValues


@dataclass
class ObservedInputs:
    """The inputs in at most `_MAX_STAY_COUNT` evenly spaced samples."""

    sample_indices: range
    modality_counts: Counter[str]
    """By modality name, the number of those samples that have it."""
    series: dict[str, list[ObservedValues]]
    """By modality name, parallel to the series of its layout."""
    facts: dict[str, ObservedValues]
    """A categorical value counts only if the model has a feature for it."""

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], fitted_modalities: Sequence[FittedModality], fact_encoder: FactEncoder
    ) -> Self:
        indices = range(0, len(samples), -(-len(samples) // _MAX_STAY_COUNT))
        modality_counts: Counter[str] = Counter()
        charts: dict[str, dict[int, list[ScaledChart]]] = defaultdict(dict)
        stay_facts = []
        for index in indices:
            sample = samples[index]
            image_names = {name for name, images in sample.images.items() if has_content(images)}
            modality_counts.update(image_names.union(sample.texts, sample.features))
            for name, images in sample.images.items():
                charts[name][index] = [image for image in images if isinstance(image, ScaledChart)]
            stay_facts.append(sample.facts)
        layouts = {fitted.name: fitted.layout for fitted in fitted_modalities if fitted.layout}
        series = {name: _observe_series(charts[name], layout) for name, layout in layouts.items()}
        observed_facts = {}
        for name in dict.fromkeys([*fact_encoder.numbers, *(name for name, _ in fact_encoder.levels)]):
            values, levels = [facts[name] for facts in stay_facts if name in facts], fact_encoder.get_levels(name)
            numbers = np.abs([value for value in values if not isinstance(value, str) and name in fact_encoder.numbers])
            level_count = sum(
                matches_level(value, level) for value in values if isinstance(value, str) for level in levels
            )
            magnitudes = numbers[numbers > 0]
            observed_facts[name] = ObservedValues(len(numbers) + level_count, magnitudes, magnitudes)
        return cls(indices, modality_counts, series, observed_facts)

    @property
    def stay_count(self) -> int:
        return len(self.sample_indices)

    def compare_series(self, fitted: FittedModality, schema: InputSchema, measure: str = "") -> list[InputComparison]:
        """Pair each unmasked series of `fitted` with its training statistics in `schema`.

        These are the plugin's own series or, with `measure`, the series of that measure derived from its waveforms.
        """
        return [
            InputComparison(series.name, schema.series_statistics[fitted.name][index], self.series[fitted.name][index])
            for index, series in enumerate(fitted.layout.series if fitted.layout else ())
            if series.measure == measure and index not in fitted.masked_series_indices
        ]


def _observe_series(charts: Mapping[int, list[ScaledChart]], layout: Layout) -> list[ObservedValues]:
    """`charts` is by sample index."""
    is_present, sample_indices = np.zeros((len(layout.series), len(charts)), bool), np.array(list(charts))
    points = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for stay_index, chart in ((index, chart) for index, items in enumerate(charts.values()) for chart in items):
        _, last_indices = find_group_bounds(chart.series)
        is_present[chart.series[last_indices], stay_index] = True
        keep_mask = ~layout.arrays.is_cumulative[chart.series]
        keep_mask[last_indices] = True
        keep_mask &= ~layout.arrays.is_waveform[chart.series] & (chart.value != 0)
        points.append((chart.series[keep_mask], np.full(keep_mask.sum(), stay_index), chart.value[keep_mask]))
    series, stays, values = (np.concatenate(column) for column in zip(*points, strict=True))
    order = np.lexsort([np.abs(values), stays, series])
    series, stays, magnitudes = series[order], stays[order], np.abs(values[order])
    first, last = find_group_bounds(series * len(charts) + stays)
    medians = (magnitudes[(first + last) // 2] + magnitudes[(first + last + 1) // 2]) / 2
    boundaries = np.arange(1, len(layout.series))
    series_magnitudes = np.split(magnitudes, np.searchsorted(series, boundaries))
    series_medians = np.split(medians, np.searchsorted(series[first], boundaries))
    index_sets = [frozenset(sample_indices[mask].tolist()) for mask in is_present]
    return list(map(ObservedValues, map(len, index_sets), series_magnitudes, series_medians, index_sets))


def fit_statistics(
    schema: InputSchema,
    training_samples: Sequence[Sample],
    fitted_modalities: Sequence[FittedModality],
    fact_encoder: FactEncoder,
) -> InputSchema:
    """Return `schema` with the coverage of each modality, and the statistics of each series and fact."""
    observed = ObservedInputs.from_samples(training_samples, fitted_modalities, fact_encoder)
    stay_count, counts = observed.stay_count, observed.modality_counts
    return schema.replace_fields(
        stay_count=stay_count,
        modality_coverage={fitted.name: counts[fitted.name] / stay_count for fitted in fitted_modalities},
        series_statistics={
            fitted.name: [
                values.summarize(stay_count, series.unit)
                for values, series in zip(observed.series[fitted.name], fitted.layout.series, strict=True)
            ]
            for fitted in fitted_modalities
            if fitted.layout
        },
        fact_statistics={
            name: values.summarize(stay_count) for name, values in observed.facts.items() if name != CUTOFF_FACT
        },
    )
