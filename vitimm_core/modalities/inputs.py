"""Runs a cohort through its plugins: load, filter by the required modalities, fit, and render."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from vitimm_core.concepts.names import normalize_name
from vitimm_core.config.train import TrainConfig
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.cutoff import Cutoff, count_unreadable_facts, count_unreadable_study_fields, iter_visible_stays
from vitimm_core.errors import UserError, format_names
from vitimm_core.modalities.cohort_loader import LoadRecord
from vitimm_core.modalities.facts import CUTOFF_FACT
from vitimm_core.modalities.fitted_modality import FittedModality, fit_modality
from vitimm_core.modalities.initial_scales import adopt_initial_scales
from vitimm_core.modalities.loading import LoadedModality, load_facts
from vitimm_core.modalities.modality import Modality
from vitimm_core.modalities.samples import (
    RenderedModality,
    RenderRecord,
    SampleDataset,
    add_cutoff_facts,
    render_modality,
)
from vitimm_core.modalities.slicing import load_timelines, should_slice, slice_charts
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_values, read_json, write_json
from vitimm_core.storage.source_hash import hash_stage_source
from vitimm_core.tasks.subsampling import select_evenly

_FITTED_SAMPLES_PER_STAY = 3
_FITTED_COUNT_RANGE = (1_000, 6_000)


def load_modalities(
    modalities: Sequence[Modality], cohort: Cohort, cutoff: Cutoff, workers: int | None
) -> list[LoadedModality]:
    """Run each modality's `load` on the samples of `cohort`, in `workers` processes (None: automatic).

    Where `should_slice` holds, the result has each stay's timeline instead of its samples.
    """
    return [
        (load_timelines if should_slice(modality, cohort) else _load_samples)(modality, cohort, cutoff, workers)
        for modality in modalities
    ]


def _load_samples(modality: Modality, cohort: Cohort, cutoff: Cutoff, workers: int | None) -> LoadedModality:
    return LoadedModality.build(modality, cohort.dataset, cohort.rows, cutoff, workers, cohort.hours)


def filter_required_modalities(
    cohort: Cohort, config: TrainConfig, modalities: Sequence[Modality], cutoff: Cutoff
) -> Cohort:
    """Return the stays of `cohort` that have every modality of `--require`, which need not be among `modalities`."""
    modality_by_name, candidates = {modality.name: modality for modality in modalities}, cohort
    dataset, keep_mask = cohort.dataset, np.ones(len(cohort.rows), bool)
    for name in config.data.required_modalities:
        modality = modality_by_name.get(name) or Modality.from_config(name, config)
        mask = _load_samples(modality, candidates, cutoff, config.device.worker_count).present_mask
        if views := dataset.manifest.required_views.get(name):
            stays = iter_visible_stays(dataset, candidates.rows, cutoff, candidates.hours)
            mask &= [any(study.kind == name and study.view in views for study in stay.studies) for stay in stays]
        reason = f"no {' or '.join(views) + ' ' if views else ''}{name} by the cut-off"
        cohort, keep_mask = cohort.exclude_stays(reason, ~mask[keep_mask]), keep_mask & mask
    return cohort.require_nonempty()


def fit_on_samples(
    loaded: LoadedModality,
    cohort: Cohort,
    cutoff: Cutoff,
    is_train: np.ndarray,
    config: TrainConfig,
    init: FittedModality | None,
) -> FittedModality:
    """Fit on the samples of `cohort` where `is_train`; with several cut-offs, on an evenly spaced subset of them.

    `loaded` is from `load_modalities`, with the same `cohort` and `cutoff`.
    """
    indices = np.flatnonzero(is_train)
    max_count = int(np.clip(_FITTED_SAMPLES_PER_STAY * len(np.unique(cohort.rows[indices])), *_FITTED_COUNT_RANGE))
    if should_slice(loaded.modality, cohort):
        cohort = cohort.select_samples(select_evenly(indices, max_count))
        loaded = _load_samples(loaded.modality, cohort, cutoff, config.device.worker_count)
        indices = np.arange(len(cohort.rows))
    if cohort.hours is not None:
        indices = select_evenly(indices[loaded.present_mask[indices]], max_count)
    return fit_loaded_modality(loaded, indices, config, init)


def fit_loaded_modality(
    loaded: LoadedModality, training_indices: np.ndarray, config: TrainConfig, init: FittedModality | None = None
) -> FittedModality:
    """Fit on the stays at `training_indices` of `loaded.rows`, through the cache. `init` is from the `--init` run."""
    modality, init_layout = loaded.modality, init.layout if init else None
    present_indices = training_indices[loaded.present_mask[training_indices]]
    if not len(present_indices):
        dropped_counts = _sum_dropped_counts(loaded.store.records)
        reasons = "".join(f" Dropped: {count:,} {reason}." for reason, count in dropped_counts.items())
        raise UserError(
            f"No training stay has data for '{modality.name}' by the cut-off.{reasons} {describe_studies(loaded)} "
            "Add its files (--studies, --doses for medications, or the source's option), or remove it from --modality."
        )
    arguments = present_indices.tolist(), modality.dump_vision_configs(config), init_layout and init_layout.model_dump()
    key = hash_values(hash_stage_source(__name__), loaded.store.directory.name, modality.origin, arguments)

    def write_entry(directory: Path) -> None:
        hours = loaded.hours[present_indices].tolist()
        fitted = fit_modality(modality, partial(loaded.iter_data, present_indices), config, init_layout, hours)
        write_json(directory / "fitted.json", fitted.model_dump())

    fitted = FittedModality.model_validate(read_json(get_or_build_entry("fitted", key, write_entry) / "fitted.json"))
    return adopt_initial_scales(fitted, config, init)


@dataclass
class CohortInputs:
    """One model's inputs for a cohort. `samples` and `facts` follow the order of `cohort.rows`."""

    cohort: Cohort
    cutoff: Cutoff
    loaded_modalities: list[LoadedModality]
    samples: SampleDataset
    audit_counts: dict[str, int]
    """The counts of visible, withheld and clipped records, over all loaded stays. A zero count has no key."""
    truncation_counts: dict[str, int] = field(default_factory=dict)
    """By reason, what the model's text encoder does not read. The commands that report it set it."""

    @classmethod
    def build(
        cls,
        cohort: Cohort,
        cutoff: Cutoff,
        loaded_modalities: Sequence[LoadedModality],
        fitted_modalities: Sequence[FittedModality],
        workers: int | None,
    ) -> Self:
        """Render the samples of `cohort`. `loaded_modalities` is from `load_modalities`, with the same arguments."""
        stores: dict[str, RenderedModality] = {}
        loaded_modalities = list(loaded_modalities)
        for index, (loaded, fitted) in enumerate(zip(loaded_modalities, fitted_modalities, strict=True)):
            if should_slice(loaded.modality, cohort):
                if charts := slice_charts(loaded, fitted, cohort, cutoff, workers):
                    stores[fitted.name] = charts
                    continue
                print_message(
                    f"The plugin '{fitted.name}' runs at every cut-off, which is slower: "
                    "slices of its chart of a whole stay differ from its charts at the cut-offs."
                )
                loaded_modalities[index] = loaded = _load_samples(loaded.modality, cohort, cutoff, workers)
            stores[fitted.name] = render_modality(loaded, fitted, workers)
        hours = cutoff.resolve_hours(cohort.rows, cohort.hours)
        facts, audit_counts = load_facts(cohort.dataset, cohort.rows, hours, cutoff)
        samples = SampleDataset.from_stores(add_cutoff_facts(facts, hours.tolist(), fitted_modalities), stores)
        return cls(cohort, cutoff, loaded_modalities, samples, audit_counts)

    def select_cohort(self, cohort: Cohort, mask: np.ndarray) -> Self:
        """Return the inputs of `cohort`, whose samples are those of this cohort where `mask` is True."""
        return replace(self, cohort=cohort, samples=self.samples.select_samples(mask))

    @property
    def facts(self) -> pd.DataFrame:
        facts = pd.DataFrame(self.samples.get_facts(), index=range(len(self.samples))).drop(
            columns=CUTOFF_FACT, errors="ignore"
        )
        return facts.astype(dict.fromkeys(facts.columns[facts.dtypes == "object"], "string"))

    @property
    def dropped_counts(self) -> dict[str, int]:
        """By reason, the counts of what the source, the input schema, the plugins and the text encoder dropped."""
        dataset = self.cohort.dataset
        schema, blocked_variables = self.cutoff.get_schema(dataset), self.cutoff.get_blocked_variables(dataset)
        # The source counts each withheld column of a wide table as dropped. Omit those that the run's schema reads.
        read_columns = [
            f"column '{name}'"
            for name in dataset.manifest.withheld_variables
            if normalize_name(schema.resolve_variable(name, "")[0]) not in blocked_variables
        ]
        source_counts = dataset.manifest.dropped.items()
        counts = {reason: count for reason, count in source_counts if not any(text in reason for text in read_columns)}
        for name, count in count_unreadable_facts(dataset, self.cohort.stay_rows, self.cutoff).items():
            prefix = "implausible or " if schema.facts[name].concept else ""
            counts[f"{prefix}non-numeric cells of the fact '{name}', read as missing"] = count
        for name, count in count_unreadable_study_fields(dataset, self.cohort.stay_rows, self.cutoff).items():
            counts[f"non-numeric cells of the study field '{name}', read as missing"] = count
        for loaded in self.loaded_modalities:
            name = loaded.modality.name
            plugin_counts = _sum_dropped_counts([*loaded.store.records, *self.samples.all_records[name]])
            unit = " (summed over samples)" if len(loaded.rows) > len(np.unique(loaded.rows)) else ""
            counts |= {f"{name}: {reason}{unit}": count for reason, count in plugin_counts.items()}
        return counts | self.truncation_counts


def describe_studies(loaded: LoadedModality) -> str:
    """Return what a plugin that finds no data may have missed: the kinds of study, and the fields that it lacks."""
    dataset, field_names = loaded.dataset, list(loaded.cutoff.get_schema(loaded.dataset).study_fields)
    message = f"The data's kinds of study: {', '.join(sorted(set(dataset.studies['kind']))) or 'none'}."
    if flags := [column.note for column in dataset.manifest.columns if column.note.startswith("--study-field")]:
        message += f" If the plugin reads another column of the studies, add its flag: {format_names(flags)}."
    if withheld_names := [name for name in dataset.study_field_names if name not in field_names]:
        message += f" It does not receive the fields {format_names(withheld_names)}, which copy the label."
    return message


def _sum_dropped_counts(records: Iterable[LoadRecord | RenderRecord]) -> Counter[str]:
    return sum((Counter(record.dropped_counts) for record in records if record.dropped_counts), Counter())
