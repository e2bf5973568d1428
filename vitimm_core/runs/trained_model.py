"""`TrainedModel`: one estimator and its plugins. It converts new stays to its input schema."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vitimm_core.concepts.frames import summarize_mappings
from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.vocabulary import NO_CONCEPT
from vitimm_core.console import print_message
from vitimm_core.data.cohort import Cohort, build_cutoff
from vitimm_core.data.cutoff import Cutoff, read_fact_columns
from vitimm_core.data.input_schema import FactSchema, InputSchema
from vitimm_core.data.variable_counts import list_stay_variables
from vitimm_core.errors import UserError
from vitimm_core.modalities.fitted_modality import FittedModality
from vitimm_core.modalities.inputs import CohortInputs, load_modalities
from vitimm_core.modalities.modality import FORMAT_1_PRESET, Modality
from vitimm_core.modalities.samples import TEXT, Sample, SampleDataset
from vitimm_core.modalities.validation import InputCheck, StaysToCheck
from vitimm_core.models.common.device_context import choose_model_device
from vitimm_core.models.common.estimator import Estimator
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.runs.input_options import InputOptions
from vitimm_core.stay import Stay


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """The model of a single run. Its estimator and its plugins are loaded on first use."""

    directory: Path
    spec: ModelSpec = field(repr=False)
    plugin_specs: list[str]
    """The values of `--modality`, which name the loose plugins as NAME=FILE.py."""
    device_name: str
    is_portable: bool = False
    """The result of `is_portable_run`."""
    options: InputOptions = field(default_factory=InputOptions)
    unread_facts: set[str] = field(default_factory=set)
    """Facts that only other folds' models read, because this one's screening excluded them. Its run adds them."""
    _parent: TrainedModel | None = None

    def with_options(self, options: InputOptions) -> TrainedModel:
        """Return a model that has `options`, and shares this one's estimator and plugins."""
        return replace(self, options=options, _parent=self)

    @cached_property
    def estimator(self) -> Estimator:
        if self._parent:
            return self._parent.estimator
        estimator_class = self.spec.definition.import_estimator_class()
        needs_plugins = any(fitted.has_encoder_hook for fitted in self.spec.modalities)
        spec = self.spec.attach_plugins(self.modalities) if needs_plugins else self.spec
        return estimator_class.load(self.directory, spec, choose_model_device(spec, self.device_name))

    @cached_property
    def modalities(self) -> list[Modality]:
        """The plugins, parallel to `spec.modalities`."""
        if self._parent:
            return self._parent.modalities
        specs_by_name = {plugin_spec.partition("=")[0]: plugin_spec for plugin_spec in self.plugin_specs}
        if names := [item.name for item in self.spec.modalities if item.is_loose and item.name not in specs_by_name]:
            raise UserError(
                f"The run was trained with the loose plugin {', '.join(map(repr, names))}, and executes no file unless "
                f"you name it. Add {' '.join(f'--modality {name}=FILE.py' for name in names)}."
            )
        modalities = []
        for fitted in self.spec.modalities:
            # The stored options override the preset, so it supplies only those that the run does not have.
            modalities.append(Modality(specs_by_name.get(fitted.name, fitted.name), [FORMAT_1_PRESET], fitted.options))
            if fitted.fingerprint not in ("", modalities[-1].fingerprint) and not self.is_portable:
                origin = modalities[-1].origin
                versions = f"from {fitted.origin} to {origin}" if origin != fitted.origin else origin
                print_message(
                    f"The code of the plugin '{fitted.name}' has changed since training ({versions}). The scores "
                    "differ only if its output does. To rule that out, use the files that the run was trained with."
                )
        return modalities

    @cached_property
    def schema(self) -> InputSchema:
        """The stored input schema, with `--rename` and `--same-unit` applied."""
        schema, options = self.spec.input_schema, self.options
        assert schema
        # `--rename NAME=NAME` only selects a column for `_renamed_event_facts`.
        renames = {old: new for old, new in options.renames.items() if not (old == new in self._renamed_event_facts)}
        return schema.replace_fields(
            facts=schema.facts | self._renamed_event_facts,
            renames=renames,
            same_unit=[*schema.same_unit, *options.same_unit],
        )

    @cached_property
    def _renamed_event_facts(self) -> dict[str, FactSchema]:
        """The facts that the training data had as events, and that `--rename` reads from a column."""
        schema, encoder = self.spec.input_schema, self.spec.fact_encoder
        assert schema
        renamed_keys = set(map(normalize_name, self.options.renames.values()))
        return {
            name: FactSchema(type="number", concept=name if name in ("age", "weight", "height") else "")
            if name in encoder.numbers
            else FactSchema(type="category", levels=list(encoder.get_levels(name)))
            for name in schema.fact_statistics
            if name not in self.spec.fact_columns and normalize_name(name) in renamed_keys
        }

    @cached_property
    def concept_answers(self) -> ConceptAnswers:
        """The answers of the training data, with those that `--rename` and `--same-unit` imply."""
        concepts_by_key = {normalize_name(name): keys for name, keys in self.schema.variable_concepts.items()}
        renamed_concepts = {
            name: keys[0]
            for name, run_name in self.options.renames.items()
            if self.schema.has_variable(name)
            and len(keys := concepts_by_key.get(normalize_name(run_name), [NO_CONCEPT])) == 1
        }
        assumed_units = {
            concept: self.schema.units.get(key, [""])[0]
            for key in map(normalize_name, self.options.same_unit)
            for concept in concepts_by_key.get(key, ())
        }
        answers = self.spec.ingest_options.concepts
        return answers.model_copy(
            update={"concepts": answers.concepts | renamed_concepts, "assumed_units": assumed_units}
        )

    @cached_property
    def input_names(self) -> set[str]:
        """The names of the chart series, facts, study fields and variables."""
        names = {series.name for fitted in self.spec.modalities if fitted.layout for series in fitted.layout.series}
        schema = self.schema
        return names.union(self.spec.fact_columns, schema.fact_statistics, schema.study_fields, schema.variables or ())

    @cached_property
    def cutoff(self) -> Cutoff:
        """The training cut-off, which also hides the variables and facts of `--without`."""
        names = (*self.spec.fact_columns, *self._renamed_event_facts)
        facts = [name for name in names if normalize_name(name) not in self._masked_keys]
        excluded_variables = (*self.spec.excluded_variables, *sorted(self._masked_keys))
        return replace(build_cutoff(self.spec.config, facts), excluded_variables=excluded_variables, schema=self.schema)

    @cached_property
    def _masked_modalities(self) -> list[str]:
        return [name for name in self.options.without if name in (TEXT, *self.spec.config.data.modality_names)]

    @cached_property
    def _masked_keys(self) -> set[str]:
        """The normalized names of the masked variables and facts."""
        return {normalize_name(name) for name in self.options.without if name not in self._masked_modalities}

    @cached_property
    def _fitted_modalities(self) -> list[FittedModality]:
        """`spec.modalities`, with the series of `--without` masked."""
        fitted_modalities = []
        for fitted in self.spec.modalities:
            names = [series.name for series in fitted.layout.series] if fitted.layout else []
            # A variable's levels and parts are the series "NAME: LEVEL" and "NAME (1)".
            keys = [{normalize_name(name), normalize_name(re.sub(r": .+| \([12]\)$", "", name))} for name in names]
            update = {"masked_series_indices": [index for index, key in enumerate(keys) if key & self._masked_keys]}
            fitted_modalities.append(fitted.model_copy(update=update) if self._masked_keys else fitted)
        return fitted_modalities

    def build_sample(self, stay: Stay) -> Sample:
        """Return the sample of an in-memory stay, converted to the input schema but not validated against it."""
        return self._build_samples([stay])[1][0]

    def build_checked_samples(self, stays: Sequence[Stay]) -> tuple[SampleDataset, InputCheck]:
        """Return the samples of in-memory stays, and their comparison with the input schema."""
        stays, samples = self._build_samples(stays)
        variables, fitted_modalities = list_stay_variables(stays), self._fitted_modalities
        stays_to_check = StaysToCheck(
            self.schema, self.modalities, fitted_modalities, samples, variables, stays.__getitem__
        )
        if self.schema.use_concepts:
            stays_to_check.mappings = summarize_mappings([stay.events for stay in stays], self.concept_answers)
        return samples, self._create_check(stays_to_check)

    def _build_samples(self, stays: Sequence[Stay]) -> tuple[list[Stay], SampleDataset]:
        excluded_names = (*self.cutoff.excluded_variables, *self.unread_facts)
        conformed_stays = [self.schema.conform_stay(stay, self.concept_answers, excluded_names) for stay in stays]
        conformed_stays = list(map(self.cutoff.apply_lookback, conformed_stays))
        samples = SampleDataset.from_stays(conformed_stays, self.modalities, self._fitted_modalities)
        return conformed_stays, self._select_inputs(samples)

    def _select_inputs(self, samples: SampleDataset) -> SampleDataset:
        return samples.include_fact_sentence(self.spec.has_fact_sentence).mask_modalities(*self._masked_modalities)

    def load_inputs(self, cohort: Cohort, modality_names: Collection[str] = ()) -> CohortInputs:
        """Load and render `cohort` through the cache, for `modality_names` or, by default, all modalities."""
        names = modality_names or self.spec.config.data.modality_names
        modalities = [modality for modality in self.modalities if modality.name in names]
        fitted_modalities = [fitted for fitted in self._fitted_modalities if fitted.name in names]
        workers = self.spec.config.device.prediction_worker_count
        loaded_modalities = load_modalities(modalities, cohort, self.cutoff, workers)
        inputs = CohortInputs.build(cohort, self.cutoff, loaded_modalities, fitted_modalities, workers)
        return replace(inputs, samples=self._select_inputs(inputs.samples))

    def check_inputs(self, inputs: CohortInputs) -> InputCheck:
        """Compare the result of `load_inputs` with the input schema."""
        fitted_modalities = [item for item in self._fitted_modalities if item.name in inputs.samples.modality_names]
        fact_columns = read_fact_columns(inputs.cohort.dataset, inputs.cohort.rows[:0], self.cutoff)
        missing_columns = [
            name for name in self.cutoff.facts if name not in fact_columns and name in self.spec.fact_columns
        ]
        check = self._create_check(StaysToCheck.from_inputs(inputs, fitted_modalities), missing_columns)
        dataset = inputs.cohort.dataset
        return replace(check, columns=[*dataset.fact_names, *dataset.label_names])

    def _create_check(self, stays: StaysToCheck, missing_columns: Collection[str] = ()) -> InputCheck:
        stays = replace(
            stays,
            is_portable=self.is_portable,
            modalities=[modality for modality in stays.modalities if modality.name not in self._masked_modalities],
            fitted_modalities=[item for item in stays.fitted_modalities if item.name not in self._masked_modalities],
        )
        unchecked_keys = self._masked_keys
        if not self.spec.definition.reads_facts:
            unchecked_keys = unchecked_keys | set(map(normalize_name, self.schema.fact_statistics))
        return InputCheck(stays, self.spec.fact_encoder, unchecked_keys, missing_columns)
