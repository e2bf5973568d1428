"""Applies `--concept`, `--unit` and the user's vocabulary to a dataset, and finds the matches that are doubtful."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vitimm_core.concepts.mapper import ConceptMapper, VariableMapping, hash_mapping
from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.scale import describe_scale, fits_unit, format_flag, is_off_scale, list_fitting_units
from vitimm_core.concepts.vocabulary import NO_CONCEPT, Concept
from vitimm_core.console import print_message
from vitimm_core.data.concurrency import map_in_threads, prefetch_chunks
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.reading import OpenQuestionsError, Question
from vitimm_core.data.writer import write_block
from vitimm_core.errors import UserError, format_names, make_unknown_name_error
from vitimm_core.sources.preparation.spec import CommandContext
from vitimm_core.storage.cache import get_or_build_entry
from vitimm_core.storage.files import hash_values, read_json, write_json
from vitimm_core.storage.parquet import read_parquet

_MAX_SUGGESTED_COUNT = 2000


def apply_concepts(dataset: PreparedDataset, answers: ConceptAnswers, context: CommandContext) -> PreparedDataset:
    """Return `dataset` as mapped under its own, the run's and then the user's `answers`.

    What depends on the values of many stays is inferred only for training. A run's data is read by the run's answers.
    """
    if not context.config.data.use_concepts:
        return dataset
    stored, run_options = dataset.manifest.ingest_options.concepts, context.run_ingest_options
    stated = (stored.merge(run_options.concepts) if run_options else stored).merge(answers)
    inferred = run_options.concepts if run_options else stored if stated == stored.merge(ConceptAnswers()) else stated
    stated_fields = stated.model_dump(include={"concepts", "units", "vocabulary"})
    dataset = _replace_answers(dataset, inferred.model_copy(update=stated_fields))
    _check_answers(dataset, answers, checks_names=run_options is None)
    if run_options is None:
        # `--same-unit` and `--separate-units` say how to treat a variable's units, so they replace its conversion.
        dataset = _infer_answers(dataset, {*context.config.data.same_unit, *context.config.data.separate_units})
    dropped = {reason: count for reason, count in dataset.manifest.dropped.items() if not reason.endswith(", masked")}
    masked = [mapping for mapping in dataset.manifest.mappings if mapping.masked_count]
    if masked:
        names = format_names(list(dict.fromkeys(mapping.variable for mapping in masked)), 5)
        dropped[f"implausible values of {names}, masked"] = sum(mapping.masked_count for mapping in masked)
    return dataset.replace_manifest(dropped=dropped)


def rewrite_events(dataset: PreparedDataset) -> PreparedDataset:
    """Store the current mapping in the event files of `dataset`, if they hold another."""
    if dataset.has_current_mapping:
        return dataset
    paths = dataset.list_block_paths()
    blocks = map(dataset.update_concepts, prefetch_chunks(map(read_parquet, paths)))
    list(map_in_threads(lambda arguments: write_block(*arguments), zip(blocks, paths, strict=True)))
    return dataset.replace_manifest(mapping_hash=hash_mapping(dataset.manifest.ingest_options.concepts))


def print_mappings(dataset: PreparedDataset, lists_variables: bool) -> None:
    """Print the variables that have a concept, each on a line if `lists_variables`; and suggestions for others."""
    mappings = dataset.manifest.mappings
    mapped = sorted((item for item in mappings if item.concept), key=lambda item: (item.is_drug, item.concept))
    names, mapped_names = ({item.variable: None for item in items} for items in (mappings, mapped))
    if lists_variables and mapped:
        groups = defaultdict(list)
        for item in (item for item in mapped if not item.is_drug):
            groups[item.variable, item.concept].append(item)
        width = min(max((len(name) for name, _ in groups), default=0), 45)
        lines = [f"  {name:<{width}}  {_describe_mappings(items)}" for (name, _), items in groups.items()]
        drug_names = defaultdict(list)
        for item in (item for item in mapped if item.is_drug):
            drug_names[item.concept].append(item.variable)
        lines += [f"  {format_names(list(dict.fromkeys(items)), 3)}: {key}" for key, items in drug_names.items()]
        print_message("\n".join(["Variables, and the concept that each is read as:", *lines]))
    if unmapped_names := [name for name in names if name not in mapped_names] if lists_variables else []:
        print_message(f"No concept, so read under their own names: {format_names(unmapped_names)}.")
    elif mapped and not lists_variables:
        print_message(f"{len(mapped_names):,} of {len(names):,} variables have a concept; vitimm prepare lists them.")
    if suggestions := list(dict.fromkeys(_list_suggestions(dataset))):
        lines = [f"  {line}" for line in suggestions[: 20 if lists_variables else 3]]
        lines += [f"  and {len(suggestions) - len(lines)} more"] * (len(suggestions) > len(lines))
        print_message("\n".join(["Possible concepts, which are not assumed:", *lines]))


def _describe_mappings(mappings: list[VariableMapping]) -> str:
    """Describe the `mappings` of one variable to one concept, of which the first is the most frequent."""
    concept, unit = mappings[0].concept, mappings[0].concept_unit
    value_count = sum(item.count for item in mappings)
    notes = [f"{value_count:,} {'value' if value_count == 1 else 'values'}"]
    if converted_units := [item.unit for item in mappings if item.factor != 1]:
        notes.append(f"converted from {', '.join(dict.fromkeys(converted_units))}")
    if not mappings[0].unit and unit not in ("", "pH", "points", "ratio"):
        notes.append("unit assumed")
    if masked_count := sum(item.masked_count for item in mappings):
        notes.append(f"{masked_count:,} implausible")
    return f"{concept}{unit and f' in {unit}'} ({'; '.join(notes)})"


def _list_suggestions(dataset: PreparedDataset) -> Iterator[str]:
    answers = dataset.manifest.ingest_options.concepts
    matcher, answered_keys = dataset.concept_matcher, set(map(normalize_name, answers.concepts))
    for mapping in dataset.manifest.mappings[:_MAX_SUGGESTED_COUNT]:
        name = mapping.variable
        if mapping.concept or (normalize_name(name) in answered_keys and not mapping.candidate):
            continue
        if mapping.is_drug:
            yield from [format_flag("concept", name, drug.id)] if (drug := matcher.suggest_drug(name)) else []
        elif mapping.candidate:
            flag = format_flag("unit", name, "UNIT")
            yield f"'{name}' is in {mapping.unit}, which does not convert to {mapping.candidate}'s unit: {flag}"
        elif name in answers.unmapped and (concept := matcher.vocabulary.find_concept(name)):
            if is_off_scale(mapping, concept):
                cause, flags = describe_scale(mapping, concept)
                yield f"{cause} {flags[0]}"
        elif mapping.median is not None and (concept := matcher.suggest_concept(name)):
            is_fitting = (
                fits_unit(mapping, concept, mapping.unit) if mapping.unit else list_fitting_units(mapping, concept)
            )
            yield from [format_flag("concept", name, concept.id)] if is_fitting else []


def _replace_answers(dataset: PreparedDataset, answers: ConceptAnswers) -> PreparedDataset:
    """Return `dataset` with `answers` and their `mappings`. Its events are then mapped again whenever they are read."""
    manifest = dataset.manifest
    if answers == manifest.ingest_options.concepts and dataset.has_current_mapping:
        return dataset
    key = hash_values(manifest.id, hash_mapping(answers))

    def write_mappings(directory: Path) -> None:
        mapper = ConceptMapper(answers, manifest.source)
        for events in prefetch_chunks(map(read_parquet, dataset.list_block_paths())):
            mapper.map_events(events)
        write_json(directory / "mappings.json", [mapping.model_dump() for mapping in mapper.list_mappings()])

    stored_mappings = read_json(get_or_build_entry("variables", key, write_mappings) / "mappings.json")
    return dataset.replace_manifest(
        id=key,
        mappings=[VariableMapping(**values) for values in stored_mappings],
        ingest_options=manifest.ingest_options.model_copy(update={"concepts": answers}),
    )


def _check_answers(dataset: PreparedDataset, answers: ConceptAnswers, checks_names: bool) -> None:
    """Raise `UserError` for an answer that has no effect. New data for a run may lack a variable that it names."""
    mappings_by_key = defaultdict(list)
    for mapping in dataset.manifest.mappings:
        mappings_by_key[normalize_name(mapping.variable)].append(mapping)
    for flag, values in (("concept", answers.concepts), ("unit", answers.units)):
        for name, value in values.items():
            mappings = mappings_by_key[normalize_name(name)]
            if checks_names and not mappings:
                names = {mapping.variable for mapping in dataset.manifest.mappings}
                raise make_unknown_name_error("variable", name, names, f"--{flag} names a variable of the events.")
            if mappings and all(mapping.candidate for mapping in mappings):
                unit = value if flag == "unit" else mappings[0].unit
                raise UserError(
                    f"'{name}' is in {unit}, which does not convert to the unit of {mappings[0].candidate}. Give its "
                    f"unit with --unit, a factor under [vocabulary.{mappings[0].candidate}.conversions] in --config, "
                    f"or {format_flag('concept', name, NO_CONCEPT)}."
                )
            if flag == "unit" and mappings and all(mapping.unit != value for mapping in mappings):
                print_message(f"--unit is not used for '{name}', whose unit the data states: {mappings[0].unit}.")


def _infer_answers(dataset: PreparedDataset, unmapped_names: set[str]) -> PreparedDataset:
    """Complete the unstated units, and unmap `unmapped_names` and each usual name whose values contradict it.

    Raise `OpenQuestionsError` if they contradict the user's own answer.
    """
    answers = dataset.manifest.ingest_options.concepts
    inferred_units = answers.inferred_units | _infer_units(dataset.manifest.mappings)
    dataset = _replace_answers(dataset, answers := answers.model_copy(update={"inferred_units": inferred_units}))
    doubtful_names = [mapping.variable for mapping, _ in _find_doubtful_mappings(dataset)]
    unmapped = sorted({*answers.unmapped, *unmapped_names, *doubtful_names})
    dataset = _replace_answers(dataset, answers.model_copy(update={"unmapped": unmapped}))
    questions = []
    for mapping, concept in _find_doubtful_mappings(dataset):
        cause, flags = describe_scale(mapping, concept)
        flags.append(format_flag("concept", mapping.variable, NO_CONCEPT))
        questions.append(Question(message=cause, answers=flags))
    if questions:
        raise OpenQuestionsError(questions)
    return dataset


def _infer_units(mappings: list[VariableMapping]) -> dict[str, str]:
    """Return the unit of each variable that states only one, and not its concept's, for its events that state none."""
    units_by_name = defaultdict(list)
    for mapping in mappings:
        if mapping.concept and mapping.unit and mapping.basis != "code" and not mapping.is_drug:
            units_by_name[mapping.variable].append(mapping)
    return {
        name: items[0].unit
        for name, items in sorted(units_by_name.items())
        if all(item.factor == items[0].factor != 1 for item in items)
    }


def _find_doubtful_mappings(dataset: PreparedDataset) -> Iterator[tuple[VariableMapping, Concept]]:
    """A code is not doubted, since it fixes the test and its unit."""
    concepts = dataset.concept_matcher.vocabulary.concepts
    for mapping in dataset.manifest.mappings:
        if mapping.concept and mapping.basis != "code" and is_off_scale(mapping, concepts[mapping.concept]):
            yield mapping, concepts[mapping.concept]
