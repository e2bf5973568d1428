"""Divide a sample into feature groups, which are the units of attribution, and remove groups from it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import batched
from typing import Literal, Self

import numpy as np

from vitimm_core.concepts.sentences import Span, remove_sentences, split_sentences
from vitimm_core.explanation.formatting import format_number, format_positions, format_value_range
from vitimm_core.modalities.facts import FACTS
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput
from vitimm_core.modalities.samples import Sample
from vitimm_core.rendering.layout import Layout, make_series_key
from vitimm_core.rendering.scaled_chart import ScaledChart

type GroupKind = Literal[
    "quarter", "signal", "fact", "text", "region", "vector", "variable", "image", "passage", "modality"
]
COMPOSITE_KINDS: tuple[GroupKind, ...] = ("variable", "image", "passage", "modality")
"""Groups of these kinds contain other groups, so they are ranked separately."""

QUARTER_COUNT = 4
_MAX_PART_COUNT = 32  # a longer list is divided into blocks of consecutive items
_BLOCK_SIZE_BASE = 16
_MAX_FLAT_SENTENCE_COUNT = 256  # higher, because a frozen encoder caches each sentence's features
_REGION_GRID_SIZE = 3
_REGION_NAMES = (
    *("upper left", "upper middle", "upper right"),
    *("middle left", "centre", "middle right"),
    *("lower left", "lower middle", "lower right"),
)


@dataclass(frozen=True)
class FeatureGroup:
    """A set of a sample's inputs that are removed together."""

    kind: GroupKind
    """A series on the time axis is a `variable`, which consists of `quarter`s. Any other series is a `signal`.
    A `text` is one sentence, and a `passage` a block of sentences or the whole text. An `image` is one item of a list
    of images or charts, or a block of them."""
    modality: str
    name: str = field(compare=False)
    key: tuple[str, ...] = ()
    """Names or sentences that identify it within the modality. Indices would not, as an ensemble's layouts differ."""
    quarter: int | None = None
    value_text: str = field(default="", compare=False)
    """Its content in this sample, such as "4.1 to 6.3 mmol/L"."""
    item_indices: tuple[int, ...] = ()
    """Its items in a list of images or vectors. They are negative, so that lists of any length align at the latest."""
    positions: tuple[int, ...] = field(default=(), compare=False)
    """The numbers of those items, or of its sentences, for display. The first is 1."""

    @property
    def full_name(self) -> str:
        """`name`, after the position of the image that it is in, as in "image 3, upper left"."""
        if not self.item_indices:
            return self.name
        items = format_positions("vector" if self.kind == "vector" else "image", self.positions)
        return items if self.kind in ("image", "vector") else f"{items}, {self.name}"

    @property
    def is_divisible(self) -> bool:
        """Whether `iter_subgroups` divides it. The parts of other composite groups come from `iter_feature_groups`."""
        return self.kind == "image" or (self.kind == "passage" and bool(self.key))

    def get_hour_range(self, window: float, start: float = 0.0) -> tuple[float, float] | tuple[None, None]:
        """Return a quarter's start and end in the `window` hours from `start`, or (None, None) for any other kind."""
        if self.quarter is None:
            return None, None
        return start + window * self.quarter / QUARTER_COUNT, start + window * (self.quarter + 1) / QUARTER_COUNT

    def remove_stay_details(self) -> Self:
        """Return an equal group for a cohort: it has no values, and positions count back from the latest item."""
        name = " ".join(self.key) if self.kind in ("text", "passage") and self.key else self.name
        return replace(self, name=name, value_text="", positions=self.item_indices)


def iter_feature_groups(sample: Sample, modalities: Sequence[FittedModality]) -> Iterator[FeatureGroup]:
    """Yield the feature groups that are present in `sample`, except the parts of those that are `is_divisible`."""
    for modality in modalities:
        name = modality.name
        if name in sample.present_names:
            yield FeatureGroup("modality", name, name)
        if images := sample.images.get(name):
            if modality.is_list:
                yield from _iter_list_groups(name, range(-len(images), 0), len(images))
            else:
                yield from _iter_image_groups(modality, images[0])
        if name in sample.features:
            yield from _iter_vector_groups(modality, *sample.features[name].shape)
        if text := sample.texts.get(name):
            yield FeatureGroup("passage", name, "text", value_text=text)
            yield from _iter_text_groups(name, text, list(_index_sentences(text)), _MAX_FLAT_SENTENCE_COUNT)
    if sample.facts:
        yield FeatureGroup("modality", FACTS, FACTS)
    for name, value in sample.facts.items():
        value_text = value if isinstance(value, str) else format_number(value)
        yield FeatureGroup("fact", FACTS, name, (name,), value_text=value_text)


def iter_subgroups(group: FeatureGroup, sample: Sample, modalities: Sequence[FittedModality]) -> Iterator[FeatureGroup]:
    """Yield the parts in `sample` of a `group` that `is_divisible`: smaller blocks, items, or an image's parts."""
    if group.kind == "passage":
        text = sample.texts.get(group.modality, "")
        sentences = [sentence for sentence in group.key if sentence in _index_sentences(text)]
        yield from _iter_text_groups(group.modality, text, sentences, _MAX_PART_COUNT)
        return
    images = sample.images.get(group.modality, [])
    indices = [index for index in group.item_indices if -index <= len(images)]
    if len(group.item_indices) > 1:
        yield from _iter_list_groups(group.modality, indices, len(images))
    elif indices:
        modality = next(modality for modality in modalities if modality.name == group.modality)
        for part in _iter_image_groups(modality, images[indices[0]]):
            yield replace(part, item_indices=group.item_indices, positions=group.positions)


def _split_into_blocks[Item](items: Sequence[Item], max_flat_count: int) -> list[tuple[Item, ...]]:
    """Return a block for each item, or at most `_MAX_PART_COUNT` blocks if there are over `max_flat_count` items.

    Blocks are counted from the last item, so that those of different stays align.
    """
    block_size = 1
    while len(items) > max_flat_count and len(items) > block_size * _MAX_PART_COUNT:
        block_size *= _BLOCK_SIZE_BASE
    return [block[::-1] for block in batched(reversed(items), block_size)][::-1]


def _iter_list_groups(modality_name: str, indices: Sequence[int], image_count: int) -> Iterator[FeatureGroup]:
    for block in _split_into_blocks(indices, _MAX_PART_COUNT):
        positions = tuple(image_count + index + 1 for index in block)
        yield FeatureGroup("image", modality_name, "image", item_indices=block, positions=positions)


def _iter_vector_groups(modality: FittedModality, vector_count: int, feature_count: int) -> Iterator[FeatureGroup]:
    """Every vector is a group, however long the list, since no encoder has to run."""
    group = FeatureGroup("vector", modality.name, "vector", value_text=f"{feature_count:,} features")
    if not modality.is_feature_list:
        yield group
        return
    for index in range(vector_count):
        yield replace(group, item_indices=(index - vector_count,), positions=(index + 1,))


@lru_cache(maxsize=16)
def _index_sentences(text: str) -> dict[str, dict[int, Span]]:
    """Return each distinct sentence of `text`, with whitespace collapsed, and its spans by sentence number.

    Repeats are removed together. Otherwise each copy of a finding that notes carry forward would mask the others.
    """
    spans: dict[str, dict[int, Span]] = {}
    for position, (start, end) in enumerate(split_sentences(text), 1):
        spans.setdefault(" ".join(text[start:end].split()), {})[position] = (start, end)
    return spans


def _iter_text_groups(
    modality_name: str, text: str, sentences: Sequence[str], max_flat_count: int
) -> Iterator[FeatureGroup]:
    spans = _index_sentences(text)
    for block in _split_into_blocks(sentences, max_flat_count):
        name = format_positions("sentence", [min(spans[sentence]) for sentence in block]) if len(spans) > 1 else "text"
        positions = tuple(sorted(position for sentence in block for position in spans[sentence]))
        kind: GroupKind = "text" if len(block) == 1 else "passage"
        yield FeatureGroup(kind, modality_name, name, block, value_text=" ".join(block), positions=positions)


def _iter_image_groups(modality: FittedModality, image: VisualInput) -> Iterator[FeatureGroup]:
    if modality.layout and isinstance(image, ScaledChart):
        return _iter_chart_groups(modality.name, modality.layout, image)
    return (FeatureGroup("region", modality.name, name, (name,)) for name in _REGION_NAMES)


def _iter_chart_groups(modality_name: str, layout: Layout, chart: ScaledChart) -> Iterator[FeatureGroup]:
    name_counts = Counter(series.name for series in layout.series)
    for series_index in np.unique(chart.series[np.isfinite(chart.value) & ~layout.arrays.is_derived[chart.series]]):
        series, points = layout.series[series_index], chart.select_points(chart.series == series_index)
        panel = layout.panels[series.panel]
        name = series.name if name_counts[series.name] == 1 else f"{panel.name} {series.name}"
        group = FeatureGroup("signal", modality_name, name, make_series_key(panel.name, series.name))
        if series.kind == "waveform" or not panel.has_time_axis:
            yield replace(group, value_text=format_value_range(points.value, series.unit))
            continue
        is_cumulative = series.kind == "cumulative"
        values, quarters = _compute_increments(points)[1:] if is_cumulative else (points.value, _get_quarters(points.x))
        for quarter in (None, *range(QUARTER_COUNT)):
            group_values = values if quarter is None else values[quarters == quarter]
            group = replace(group, kind="variable" if quarter is None else "quarter", quarter=quarter)
            if is_cumulative and group_values.any():
                yield replace(group, value_text=f"{format_value_range(group_values.sum(), series.unit)} in all")
            elif not is_cumulative and len(group_values):
                yield replace(group, value_text=format_value_range(group_values, series.unit))


def ablate_sample(sample: Sample, modalities: Sequence[FittedModality], groups: Iterable[FeatureGroup]) -> Sample:
    """Return a copy of `sample` without `groups`. A group that is absent from `sample` is ignored."""
    layouts = {modality.name: modality.layout for modality in modalities}
    images: dict[str, dict[int, VisualInput]] = {name: _index_items(items) for name, items in sample.images.items()}
    vectors: dict[str, dict[int, np.ndarray]] = {name: _index_items(items) for name, items in sample.features.items()}
    for group in groups:
        name, indices = group.modality, group.item_indices or (-1,)
        if name == FACTS:
            facts = {fact: value for fact, value in sample.facts.items() if group.key not in ((), (fact,))}
            sample = sample.replace_facts(facts)
        elif group.kind == "modality":
            sample, images[name], vectors[name] = sample.mask_modalities([name]), {}, {}
        elif group.kind in ("text", "passage"):
            texts = sample.texts | {name: _ablate_text(sample.texts.get(name, ""), group)}
            sample = replace(sample, texts={key: text for key, text in texts.items() if text})
        elif group.kind == "vector":
            vectors[name] = {index: vector for index, vector in vectors.get(name, {}).items() if index not in indices}
        else:
            for index in images.get(name, {}).keys() & indices:
                if (
                    group.kind != "image"
                    and (image := _ablate_image(images[name][index], layouts[name], group)) is not None
                ):
                    images[name][index] = image
                else:
                    del images[name][index]
    return replace(
        sample,
        images={name: list(items.values()) for name, items in images.items() if items},
        features={name: np.stack(list(items.values())) for name, items in vectors.items() if items},
    )


def _index_items[Item](items: Collection[Item]) -> dict[int, Item]:
    """Return `items` by their negative indices, which thus stay valid while items are removed."""
    return dict(enumerate(items, -len(items)))


def _ablate_text(text: str, group: FeatureGroup) -> str:
    if not group.key:
        return ""
    spans = _index_sentences(text)
    return remove_sentences(text, [span for sentence in group.key for span in spans.get(sentence, {}).values()])


def _ablate_image(image: VisualInput, layout: Layout | None, group: FeatureGroup) -> VisualInput | None:
    """Return None for a chart with no point left, because training has absent charts but no blank ones."""
    if not isinstance(image, ScaledChart):
        return _occlude_region(image, _REGION_NAMES.index(group.name)) if group.kind == "region" else image
    assert layout
    if group.kind == "region" or (series_index := layout.series_indices.get((group.key[0], group.key[1]))) is None:
        return image
    is_in_series = layout.arrays.source[image.series] == series_index  # a waveform includes its derived series
    if group.quarter is None or not is_in_series.any():
        chart = image.select_points(~is_in_series)
    elif layout.series[series_index].kind == "cumulative":
        chart = _remove_increments(image, layout, series_index, group.quarter)
    else:
        # As if nothing had been measured in this quarter: the line joins the remaining points.
        chart = image.select_points(~is_in_series | (_get_quarters(image.x) != group.quarter))
    return chart if len(chart.x) else None


def _get_quarters(x: np.ndarray) -> np.ndarray:
    """Return the quarter of each `x` in 0..1. A boundary belongs to the later quarter, and 1 to the last."""
    return np.minimum((x * QUARTER_COUNT).astype(int), QUARTER_COUNT - 1)


def _compute_increments(points: ScaledChart) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a cumulative series' x, its increment up to each x, and the quarter of each increment.

    A point is interpolated at each boundary between quarters, so that no increment spans two of them.
    """
    boundaries = np.setdiff1d(np.arange(1, QUARTER_COUNT) / QUARTER_COUNT, points.x)
    boundaries = boundaries[(boundaries > points.x[0]) & (boundaries < points.x[-1])]
    indices = np.searchsorted(points.x, boundaries)
    x = np.insert(points.x, indices, boundaries)
    totals = np.insert(points.value.astype(float), indices, np.interp(boundaries, points.x, points.value))
    return x, np.diff(totals, prepend=0), _get_quarters(x - np.diff(x, prepend=x[0]) / 2)


def _remove_increments(chart: ScaledChart, layout: Layout, series_index: int, quarter: int) -> ScaledChart:
    """Recompute a cumulative series without `quarter`. Dropping its points would leave them in later totals."""
    x, increments, quarters = _compute_increments(chart.select_points(chart.series == series_index))
    totals = np.cumsum(increments * (quarters != quarter))
    first_index = max(int(np.argmax(totals != 0)) - 1, 0) if totals.any() else len(x)  # the last leading zero
    new_columns = (np.full(len(x), series_index), x, np.interp(totals, *layout.knots[series_index]), totals)
    start, stop = np.searchsorted(chart.series, [series_index, series_index + 1])
    series, x, y, value = (
        np.concatenate([column[:start], new_column[first_index:].astype(column.dtype), column[stop:]])
        for column, new_column in zip(chart[:4], new_columns, strict=True)
    )
    return ScaledChart(series, x, y, value, chart.cutoff_x)


def _occlude_region(pixels: np.ndarray, region_index: int) -> np.ndarray:
    """Return a copy of `pixels` with one region set to the image's mean colour."""
    rows, columns = (
        slice(length * index // _REGION_GRID_SIZE, length * (index + 1) // _REGION_GRID_SIZE)
        for length, index in zip(pixels.shape, divmod(region_index, _REGION_GRID_SIZE), strict=False)
    )
    occluded = pixels.copy()
    occluded[rows, columns] = pixels.mean((0, 1)).round()
    return occluded
