"""A sample is one stay's model input: its images, feature vectors, texts and facts.

In-memory stays and cached cohorts use the same code: `transform_stay`, then `SampleDataset.__getitem__`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, overload

import numpy as np

from vitimm_core.modalities.codec import decode_value, encode_value
from vitimm_core.modalities.facts import CUTOFF_FACT, FACTS, format_facts
from vitimm_core.modalities.fitted_modality import FittedModality, VisualInput, has_content
from vitimm_core.modalities.loading import LoadedModality
from vitimm_core.modalities.memmap_store import MemmapStore
from vitimm_core.modalities.modality import Modality
from vitimm_core.rendering.scaled_chart import ChartMismatches, ScaledChart
from vitimm_core.stay import Facts, Stay
from vitimm_core.storage.files import hash_values
from vitimm_core.storage.source_hash import hash_stage_source

TEXT = "text"
"""In a list of modalities to mask, it stands for the texts of all of them."""


@dataclass(frozen=True)
class Sample:
    """`images`, `texts` and `features` are by modality name. An absent modality has no key."""

    facts: Facts
    images: dict[str, list[VisualInput]]
    """Oldest first. A list has one item unless the modality `is_list`."""
    texts: dict[str, str]
    """The facts' sentence under `FACTS`, if the model reads it, and then each modality's text in order."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """The vectors of `encode_features`, oldest first, with shape (vector_count, feature_count)."""

    @property
    def present_names(self) -> set[str]:
        """The names of the modalities that have an image, a text or a vector, with `FACTS` if it has a text."""
        return {*self.images, *self.texts, *self.features}

    def mask_modalities(self, names: Collection[str]) -> Sample:
        """Return a copy without the inputs of `names`, which may include `TEXT` and `FACTS`."""
        images = {name: image for name, image in self.images.items() if name not in names}
        texts = {name: text for name, text in self.texts.items() if name not in names and TEXT not in names}
        features = {name: vectors for name, vectors in self.features.items() if name not in names}
        return Sample(self.facts, images, texts, features)

    def replace_facts(self, facts: Facts) -> Sample:
        """Return a copy with `facts`, and with their sentence regenerated if the sample has one."""
        if FACTS not in self.texts:
            return replace(self, facts=facts)
        return replace(self, facts=facts, texts=_collect_texts(facts, self.mask_modalities([FACTS]).texts))

    @property
    def text(self) -> str:
        return " ".join(self.texts.values())


class RenderRecord(NamedTuple):
    """One modality's output for one stay, apart from its images and vectors.

    `unit_mismatches`, `unknown_series` and `dropped_counts` are copied from its `ChartMismatches`.
    """

    text: str
    is_present: bool
    """Whether there is a text, an image, a vector, or a chart with at least one point."""
    latest_hour: float | None
    """The hour of its latest data; relative to the cut-off if the window slides."""
    content_hash: str
    """The hash of the whole output. `--resume` compares it with `started.json`, so it must not change."""
    unit_mismatches: list[tuple[int, str]]
    unknown_series: list[str]
    dropped_counts: dict[str, int]
    image_count: int


def count_max_images(samples: Sequence[Sample], modality: FittedModality) -> int:
    """Return the length of the longest list of images that any of `samples` has for `modality`, and at least 1."""
    if not modality.is_list:
        return 1
    if isinstance(samples, SampleDataset):
        return max([1, *(record.image_count for record in samples.get_records(modality.name))])
    return max([1, *(len(sample.images.get(modality.name, ())) for sample in samples)])


def transform_stay(
    modality: Modality, fitted: FittedModality, data: Any, stay_id: str, cutoff_hours: float, window: float
) -> tuple[bytes, RenderRecord]:
    """Transform `data`, which `load` returned, and return its encoded images and vectors, and its record.

    `window` is the length of the time axis, in hours.
    """
    mismatches, latest_hour = ChartMismatches(), None
    images, features, text = fitted.transform(modality, data, stay_id, cutoff_hours, window, mismatches)
    if fitted.layout and (charts := [image for image in images if isinstance(image, ScaledChart)]):
        times = np.concatenate([chart.x[fitted.layout.arrays.has_time_axis[chart.series]] for chart in charts])
        latest_hour = round((float(times.max()) - fitted.has_sliding_window) * window, 4) if len(times) else None
    encoded = _encode_arrays(images, features)
    content_hash = hash_output(encoded + text.encode())
    is_present = has_content(images) or features is not None or bool(text)
    differences = mismatches.units, mismatches.unknown_series, mismatches.dropped_counts
    return encoded, RenderRecord(text, is_present, latest_hour, content_hash, *differences, len(images))


def hash_output(encoded: bytes) -> str:
    """Return a `RenderRecord.content_hash`."""
    return hashlib.sha256(encoded).hexdigest()[:12]


def _encode_arrays(images: Sequence[VisualInput], features: np.ndarray | None) -> bytes:
    """At most one image is encoded alone, as in format 1, because `--resume` compares the hashes of these bytes."""
    values = [tuple(image) if isinstance(image, ScaledChart) else image for image in images]
    return encode_value([features, *values] if len(values) > 1 or features is not None else next(iter(values), None))


def _unpack_arrays(decoded: Any) -> tuple[list[VisualInput], np.ndarray | None]:
    """Return the arguments of `_encode_arrays` from its decoded result."""
    features, *values = decoded if isinstance(decoded, list) else (None, decoded)
    return [
        ScaledChart(*value) if isinstance(value, tuple) else value for value in values if value is not None
    ], features


class RenderedModality(Protocol):
    """One modality's output for each sample. Indexing it gives the decoded result of `_encode_arrays`."""

    @property
    def records(self) -> list[RenderRecord]: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class SampleDataset(Sequence[Sample]):
    """A sequence of samples whose images are decoded on access.

    The `all_` fields cover every stay that was rendered. The methods cover those that `indices` selects, in order.
    """

    all_images: Mapping[str, RenderedModality | list[Any]]
    all_records: Mapping[str, list[RenderRecord]]
    all_facts: list[Facts]
    indices: np.ndarray
    masked_names: tuple[str, ...] = ()
    has_fact_sentence: bool = False

    @classmethod
    def from_stays(
        cls, stays: Sequence[Stay], modalities: Sequence[Modality], fitted_modalities: Sequence[FittedModality]
    ) -> Self:
        """Load and render `stays` in memory, without the cache."""
        rendered = {
            fitted.name: [
                transform_stay(modality, fitted, modality.load(deepcopy(stay)), stay.id, stay.cutoff, stay.window)
                for stay in stays
            ]
            for modality, fitted in zip(modalities, fitted_modalities, strict=True)
        }
        facts = add_cutoff_facts([stay.facts for stay in stays], [stay.cutoff for stay in stays], fitted_modalities)
        return cls.from_rendered(facts, rendered)

    @classmethod
    def from_rendered(cls, facts: list[Facts], rendered: Mapping[str, list[tuple[bytes, RenderRecord]]]) -> Self:
        """`rendered` holds, by modality name, the result of `transform_stay` for each stay."""
        images = {name: [decode_value(memoryview(image)) for image, _ in pairs] for name, pairs in rendered.items()}
        records = {name: [record for _, record in pairs] for name, pairs in rendered.items()}
        return cls(images, records, facts, np.arange(len(facts)))

    @classmethod
    def from_stores(cls, facts: list[Facts], stores: Mapping[str, RenderedModality]) -> Self:
        """`facts` and each modality's store have an item for each sample."""
        return cls(stores, {name: store.records for name, store in stores.items()}, facts, np.arange(len(facts)))

    def select_samples(self, selection: np.ndarray) -> Self:
        """Return the samples that `selection` selects: a boolean mask or an array of indices."""
        return replace(self, indices=self.indices[selection])

    def mask_modalities(self, *names: str) -> Self:
        """Return the samples with `Sample.mask_modalities` applied on access."""
        return replace(self, masked_names=(*self.masked_names, *names))

    def include_fact_sentence(self, is_included: bool) -> Self:
        """Return the samples with, or without, the facts' sentence among their `texts`."""
        return replace(self, has_fact_sentence=is_included)

    def isolate_modality(self, name: str) -> Self:
        """Return the samples with no facts and no modality other than `name`."""
        other_names = [other for other in self.modality_names if other != name]
        return replace(self, all_facts=[{}] * len(self.all_facts)).mask_modalities(FACTS, *other_names)

    @property
    def modality_names(self) -> list[str]:
        """The names of all modalities, including the masked ones."""
        return list(self.all_records)

    @property
    def any_modality_mask(self) -> np.ndarray:
        """True for each sample that has any input of an unmasked modality."""
        masks = [self.get_present_mask(name) for name in self.modality_names if name not in self.masked_names]
        return np.any([np.zeros(len(self), bool), *masks], axis=0)

    def get_facts(self) -> list[Facts]:
        return [self.all_facts[index] for index in self.indices]

    def get_texts(self) -> list[dict[str, str]]:
        """Return each sample's `texts` before masking, without decoding its images."""
        return list(map(self._get_stay_texts, self.indices))

    def get_unique_texts(self, names: Collection[str]) -> set[str]:
        """Return the distinct texts of the modalities `names`, with "" if a sample lacks one."""
        return {texts.get(name, "") for texts in self.get_texts() for name in names}

    def get_records(self, name: str) -> list[RenderRecord]:
        return [self.all_records[name][index] for index in self.indices]

    def get_present_mask(self, name: str) -> np.ndarray:
        return np.array([record.is_present for record in self.get_records(name)], bool)

    def get_hashes(self, name: str) -> list[str]:
        return [record.content_hash for record in self.get_records(name)]

    def get_latest_hour(self, name: str) -> float | None:
        """Return the hour of the latest data that any sample has of the modality `name`, or None."""
        hours = [record.latest_hour for record in self.get_records(name) if record.is_present]
        return max((hour for hour in hours if hour is not None), default=None)

    def compute_hash(self) -> str:
        """Return a hash of everything that a model receives."""
        hashes = {name: self.get_hashes(name) for name in self.modality_names}
        return hash_values(self.get_facts(), hashes, self.masked_names)

    def _get_stay_texts(self, stay_index: int) -> dict[str, str]:
        texts = {name: records[stay_index].text for name, records in self.all_records.items()}
        return _collect_texts(self.all_facts[stay_index] if self.has_fact_sentence else {}, texts)

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[sample_index] for sample_index in range(len(self))[index]]
        stay_index = self.indices[index]
        arrays = {name: _unpack_arrays(store[stay_index]) for name, store in self.all_images.items()}
        images = {name: modality_images for name, (modality_images, _) in arrays.items() if modality_images}
        features = {name: vectors for name, (_, vectors) in arrays.items() if vectors is not None}
        sample = Sample(self.all_facts[stay_index], images, self._get_stay_texts(stay_index), features)
        return sample.mask_modalities(self.masked_names) if self.masked_names else sample


def _collect_texts(facts: Facts, texts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in ({FACTS: format_facts(facts)} | texts).items() if text}


def add_cutoff_facts(
    facts: list[Facts], cutoff_hours: Sequence[float], fitted_modalities: Sequence[FittedModality]
) -> list[Facts]:
    """Return each sample's `facts`, with `CUTOFF_FACT` if the model's window slides."""
    if not any(fitted.has_sliding_window for fitted in fitted_modalities):
        return facts
    return [values | {CUTOFF_FACT: float(hours)} for values, hours in zip(facts, cutoff_hours, strict=True)]


def make_render_key(loaded: LoadedModality, fitted: FittedModality) -> str:
    """Return a cache key. A chart is cached as points, so one entry serves any encoder, style and panel size."""
    fitted_values = fitted.model_dump(exclude={"vision_config"}), not fitted.vision_config, fitted.render_shape
    return hash_values(hash_stage_source(__name__), loaded.store.directory.name, fitted_values)


def render_modality(loaded: LoadedModality, fitted: FittedModality, workers: int | None) -> MemmapStore[RenderRecord]:
    """Render the samples of `loaded` through the cache."""
    key, encode = make_render_key(loaded, fitted), partial(_render_loaded, loaded, fitted)
    title, is_fork_safe = f"Rendering {fitted.name}", loaded.modality.is_fork_safe
    return MemmapStore.build("rendered", key, RenderRecord, encode, len(loaded.rows), workers, title, is_fork_safe)


def _render_loaded(
    loaded: LoadedModality, fitted: FittedModality, indices: range
) -> Iterator[tuple[bytes, RenderRecord]]:
    has_time_axis = bool(fitted.layout and fitted.layout.arrays.has_time_axis.any())
    for index, (stay_id, data) in zip(indices, loaded.iter_data(indices), strict=True):
        hours, load_record = float(loaded.hours[index]), loaded.store.records[index]
        # A study that is the latest at many cut-offs is rendered once.
        if has_time_axis or index == indices.start or not loaded.repeats_previous_sample(index):
            encoded, record = transform_stay(loaded.modality, fitted, data, stay_id, hours, loaded.cutoff.window)
        else:
            record = record._replace(dropped_counts={})
        latest_hour = record.latest_hour  # `transform_stay` sets it only for a chart with a time axis
        if latest_hour is None and load_record.latest_hour is not None:
            latest_hour = load_record.latest_hour - hours * fitted.has_sliding_window
        yield encoded, record._replace(latest_hour=latest_hour)
