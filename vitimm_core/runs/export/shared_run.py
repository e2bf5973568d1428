"""Writing a shared run: a run's model, without any record of its patients and without local paths."""

import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import vitimm_core
from vitimm_core.concepts.names import normalize_name
from vitimm_core.concepts.values import normalize_level
from vitimm_core.data.rare_values import iter_strings
from vitimm_core.data.stay_hashes import copy_stay_hashes
from vitimm_core.errors import UserError
from vitimm_core.evaluation.result import MIN_CELL_SIZE
from vitimm_core.modalities.facts import hash_level
from vitimm_core.modalities.plugin_files import list_plugin_files
from vitimm_core.modalities.registry import resolve_import_target
from vitimm_core.models.common.encoder_files import LOCAL_PREFIX, find_local_directory
from vitimm_core.runs.export.redaction import (
    REMOVED,
    Redactor,
    coarsen_outliers,
    coarsen_range,
    map_strings,
    remove_paths,
)
from vitimm_core.runs.results import read_evaluation_result
from vitimm_core.runs.run import EnsembleRun, Run
from vitimm_core.runs.sharing import OVERLAP_NOTICE, SHARED_TEXT_ENCODER, is_shared_run, read_source_name
from vitimm_core.runs.shipped import find_shipped_runs
from vitimm_core.storage import pretraining
from vitimm_core.storage.files import is_file, read_json, write_json
from vitimm_core.storage.schemas.run import (
    METRICS_FILE,
    RUN_MANIFEST_FILE,
    SHARED_FILE,
    TEXT_DIRECTORY,
    StoredRunManifest,
)

type JsonObject = dict[str, Any]
type LevelCounts = dict[str, Counter[str]]
"""By fact name, the number of patients with each level, which is as `normalize_level` gives it."""

_VOCABULARY_SUFFIXES = (".py", ".toml", ".csv", ".tsv", ".json")
_VOCABULARY_PACKAGES = ("concepts", "sources", "storage")
_RARE_SERIES = "rare variables or drugs that were drawn; each is now read as not recorded"
_RARE_FEATURES = "rare values of facts that have a feature, now salted hashes; these score as before"


def write_shared_run(run: Run, directory: Path) -> list[str]:
    """Write `run` to `directory` for sharing. Return sentences on the changes that can affect a score."""
    ids, level_counts = _read_patient_values(run)
    redactor = _create_redactor(run, ids, level_counts)
    counts, source_name = Counter[str](), remove_paths(read_source_name(run.folder) or "")
    for member in _iter_runs(run):
        member_directory = directory / member.folder.relative_to(run.folder)
        stored = StoredRunManifest.from_runtime(member.manifest).model_dump(mode="json")
        if not run.is_portable:
            stored["notices"] = list(dict.fromkeys([*stored["notices"], OVERLAP_NOTICE]))
        _copy_weights(member.folder, member_directory)
        if spec := member.manifest.spec:
            spec.definition.import_estimator_class().copy_for_sharing(member.folder, member_directory)
            _redact_spec(stored["spec"], redactor, level_counts)
            counts, redactor.counts = counts | redactor.counts, Counter()  # the members mostly have the same items
        stored = map_strings(stored, lambda text: text if text == SHARED_TEXT_ENCODER else remove_paths(text))
        write_json(member_directory / RUN_MANIFEST_FILE, stored)
        write_json(member_directory / SHARED_FILE, {"source": source_name, "portable": run.is_portable})
        if is_file(member.folder / METRICS_FILE):
            write_json(member_directory / METRICS_FILE, map_strings(member.metrics, remove_paths))
    # A hash of a few values can be guessed, so only those that an installed package has already published are shared.
    copy_stay_hashes([run.folder], directory, (pretraining.find_shipped_weights() | find_shipped_runs()).values())
    for path in directory.rglob("*config.json"):  # transformers records where it loaded a model from
        write_json(path, map_strings(read_json(path), remove_paths))

    lines = [f"{count:>8,}  {description}" for description, count in counts.items()]
    lines = ["Changed in the model, which can affect the stays that have them:", *lines] if lines else []
    if any(model.spec.rare_values is None for model in run.models):
        lines.append(
            "The run is from release 0.2.0, which did not count the patients of each variable. The names of rare "
            f"variables and drugs are therefore kept: review {RUN_MANIFEST_FILE}, or train again."
        )
    return lines


def _iter_runs(run: Run) -> Iterator[Run]:
    yield run
    for member in run.members if isinstance(run, EnsembleRun) else ():
        yield from _iter_runs(member)


def _copy_weights(run_directory: Path, output_directory: Path) -> None:
    for path in [*run_directory.glob("*.safetensors"), *run_directory.glob(f"{TEXT_DIRECTORY}/[!.]*")]:
        if path.is_file() and not path.is_symlink() and path.suffix != ".onnx":  # a link could point to any file
            (target := output_directory / path.relative_to(run_directory)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _read_patient_values(run: Run) -> tuple[set[str], LevelCounts | None]:
    """Return the run's stay and patient ids, and its level counts. A shared run has neither, and no rare level."""
    if is_shared_run(run.folder):
        return set(), None
    result, level_counts = read_evaluation_result(run.folder), {}
    for name, column in result.facts.items():
        levels = pd.Series(column.to_numpy(object)).dropna()
        levels = levels.map({cell: normalize_level(cell) for cell in levels.unique()})
        patients = pd.Series(result.patient_groups)[levels.index]
        level_counts[name] = Counter(patients.groupby(levels).nunique().to_dict())
    return {*result.stays["stay_id"], *result.stays["subject_id"]}, level_counts


def _create_redactor(run: Run, ids: set[str], level_counts: LevelCounts | None) -> Redactor:
    """A name that the settings, the core or an installed plugin spells out reveals no patient, so it is not rare."""
    specs = [model.spec for model in run.models]
    rare_keys = {key for spec in specs for key in spec.rare_values or ()}
    common_keys = {normalize_name(name) for spec in specs for name in spec.input_schema.variables or ()} - rare_keys
    keys_by_rarity: dict[bool, set[str]] = {True: set(), False: set()}
    for counts in (level_counts or {}).values():
        for level, count in counts.items():
            if re.search(r"[^\W\de]", level):  # a number in a plugin's statistics need not be a level
                keys_by_rarity[count < MIN_CELL_SIZE].add(normalize_name(level))
    rare_keys |= keys_by_rarity[True] - keys_by_rarity[False] - common_keys
    for spec in specs:
        rare_keys -= {normalize_name(text) for fitted in spec.modalities for text in iter_strings(fitted.options)}
        rare_keys -= {*map(normalize_name, [*spec.fact_columns, *spec.input_schema.study_fields])}
        for name in ["", *(fitted.name for fitted in spec.modalities if not fitted.is_loose)] if rare_keys else ():
            with suppress(UserError):  # the plugin is not installed here
                rare_keys -= _read_vocabulary(name)
    return Redactor(ids, rare_keys, common_keys)


@cache
def _read_vocabulary(modality_name: str) -> set[str]:
    """Return the normalized strings in the files of an installed plugin or, for "", of `_VOCABULARY_PACKAGES`."""
    if modality_name:
        paths = list_plugin_files(resolve_import_target(modality_name))
    else:
        paths = [path for name in _VOCABULARY_PACKAGES for path in Path(vitimm_core.__path__[0], name).rglob("*")]
    texts = (path.read_text("utf-8", "ignore") for path in paths if path.suffix in _VOCABULARY_SUFFIXES)
    cells = {cell for text in texts for separators in ('["\n]', '[",|\t\n]') for cell in re.split(separators, text)}
    return set(map(normalize_name, cells))


def _redact_spec(spec: JsonObject, redactor: Redactor, level_counts: LevelCounts | None) -> None:
    """Edit `spec`, a dumped `StoredModelSpec`, in place. No feature is removed, so the weights still fit."""
    schema = spec["input_schema"]
    for modality in spec["views"]:
        _redact_modality(modality, schema["series_statistics"].get(modality["name"], []), redactor)
    if level_counts is not None:
        _redact_fact_levels(spec, redactor, level_counts)
    for field in schema["study_fields"].values():
        field["levels"] = [level for level in field["levels"] if redactor.redact_name(level) == level]
    # Otherwise a variable of new data would reach a blank scale through its concept.
    concept_items = schema["variable_concepts"].items()
    schema["variable_concepts"] = {name: keys for name, keys in concept_items if redactor.redact_name(name) == name}
    for name in schema.keys() - {"facts", "study_fields"}:
        schema[name] = map_strings(schema[name], redactor.redact_name)
    series_statistics = [item for items in schema["series_statistics"].values() for item in items]
    for item in [*series_statistics, *schema["fact_statistics"].values(), *schema["study_field_statistics"].values()]:
        item["range"] = item["range"] and coarsen_range(item["range"])
    spec["excluded_variables"] = list(map(redactor.redact_name, spec["excluded_variables"]))
    spec["rare_values"] = spec["rare_values"] and []

    reading = spec["reading"]
    reading["concepts"] = map_strings(reading["concepts"], redactor.redact_name)
    # Keys have the form ROLE/VARIABLE, and headers TABLE.HEADER. In a wide table, a header is a variable's name.
    for name, separator in (("timed_variables", "/"), ("headers", ".")):
        pairs = [key.partition(separator) for key in reading[name]]
        reading[name] = [prefix + separator + redactor.redact_name(suffix) for prefix, _, suffix in pairs]

    def is_private(word: str) -> bool:
        return redactor.is_id(word) or normalize_name(word) in redactor.rare_keys

    settings = spec["settings"]
    for key in settings.keys() & {"where", "same_unit", "separate_units"}:
        settings[key] = map_strings(
            settings[key], lambda text: redactor.redact_expression(redactor.redact_name(text), is_private)
        )
    if find_local_directory(settings["text"]["encoder"]):
        settings["text"]["encoder"] = SHARED_TEXT_ENCODER
    local_names = [name for name in spec["architectures"] if find_local_directory(name) or name.count("/") > 1]
    new_names = {name: f"{LOCAL_PREFIX}encoder{number}" for number, name in enumerate(local_names, 1)}
    spec |= map_strings(spec, lambda text: new_names.get(text, text))


def _redact_modality(modality: JsonObject, series_statistics: list[JsonObject], redactor: Redactor) -> None:
    if isinstance(modality["stats"], dict) and "dropped" in modality["stats"]:
        modality["stats"]["dropped"] = {}  # it is for the report, and its reasons may list names
    statistics = redactor.redact_statistics(modality["stats"])
    redactor.counts[f"ids, paths or rare values in what the plugin '{modality['name']}' fitted"] += len(
        set(iter_strings(modality["stats"])) - set(iter_strings(statistics))
    )
    modality["stats"] = statistics
    if (options := map_strings(modality["options"], remove_paths)) != modality["options"]:
        redactor.counts[f"plugins with a path in an option, now a file name: '{modality['name']}'"] = 1
        modality["options"], modality["fingerprint"] = options, ""  # it covers the options, so could never match
    if not (layout := modality["layout"]):
        return
    for panel in layout["panels"]:
        panel["name"] = redactor.redact_name(panel["name"])
    for series, expected in zip(layout["series"], series_statistics, strict=True):
        name, series["name"] = series["name"], redactor.redact_name(series["name"])
        # The series of a common variable's rare level stays drawn, as 0 for every other level.
        if series["name"] != name and series["name"].startswith(REMOVED):
            series |= {"median": 0.0, "mean": 0.0, "sd": 1.0}
            series["levels"] = list(map(float, range(len(series["levels"]))))
            series["values"] = list(map(float, range(len(series["values"]))))
            expected |= {"coverage": 0.0, "range": None}
            redactor.counts[_RARE_SERIES] += 1
        else:
            if not np.allclose(knots := coarsen_outliers(series["values"]), series["values"], 1e-6, 0):
                series["values"] = knots
                redactor.counts["scales that ended at one patient's outlier, which is now rounded"] += 1


def _redact_fact_levels(spec: JsonObject, redactor: Redactor, level_counts: LevelCounts) -> None:
    def count_patients(name: str, level: str) -> int:
        return level_counts.get(name, Counter())[normalize_level(level)]

    schema, features = spec["input_schema"], spec["facts"]["levels"]
    for name, fact in schema["facts"].items():
        fact["levels"] = [level for level in fact["levels"] if count_patients(name, level) >= MIN_CELL_SIZE]
    for feature in features:
        if count_patients(*feature) < MIN_CELL_SIZE:  # the weights need the feature, so it keeps a hashed name
            feature[1] = hash_level(feature[1], secrets.token_hex(8))
            redactor.counts[_RARE_FEATURES] += 1
