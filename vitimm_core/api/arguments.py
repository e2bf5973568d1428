"""A command's keyword arguments, sorted into settings and a `DataSpec`.

The keywords are the command line's flags: `--allow-leak` is `allow_leak=`, and a repeatable flag takes a list.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vitimm_core.concepts.matching import ConceptAnswers
from vitimm_core.concepts.names import normalize_name
from vitimm_core.config.overrides import (
    ensure_list,
    flatten_settings,
    merge_settings,
    parse_key_values,
    parse_overrides,
    read_config_file,
)
from vitimm_core.config.parts import split_outcome_file
from vitimm_core.config.train import PART_BY_SETTING, TrainConfig, resolve_config
from vitimm_core.data.dataset import MANIFEST_FILE_NAME, PreparedDataset
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.sources.preparation import CommandContext, CommandName, DataSpec, UserAnswers, read_splits
from vitimm_core.storage.files import is_file, read_json
from vitimm_core.tasks.label_columns import resolve_label_columns
from vitimm_core.tasks.sample_index import adapt_config_to_labels

if TYPE_CHECKING:
    from vitimm_core.runs.run import Run

StrPath = str | PathLike[str]
DataArgument = StrPath | Mapping[str, pd.DataFrame] | None

_DATA_OPTIONS = ("data", "column", "labels", "studies", "study_field", "splits", "source", "root")
_ANSWER_FLAGS = ("ignore", "time_unit", "assume", "positive_class")
_CUTOFF_SETTINGS = ("hours", "every", "lookback", "label_times", "legacy_timelines")
_CONTEXT_SETTINGS = (
    *_CUTOFF_SETTINGS,
    "label",
    "task",
    "label_kind",
    "fact",
    "subgroup",
    "split_by",
    "outcome",
    "within",
    "where",
)
STUDY_SETTINGS = ("outcome", "within", "where")


@dataclass
class CommandArguments:
    setting_values: dict[str, Any] = field(default_factory=dict)
    """The settings that the user gave, by key."""
    data_options: dict[str, Any] = field(default_factory=dict)
    """The values of `_DATA_OPTIONS`, which locate the data."""
    source_options: dict[str, Any] = field(default_factory=dict)
    """All other keywords, which the source validates."""
    answers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The values of `_ANSWER_FLAGS`, which answer open questions about the data."""
    config_file_keys: frozenset[str] = frozenset()
    """The keys that only the config file gave."""
    command: CommandName = "preview"

    @classmethod
    def parse(
        cls, config: StrPath | None = None, set: Mapping[str, Any] | Iterable[str] | None = None, **flags: Any
    ) -> CommandArguments:
        """Merge the TOML file `config`, then `flags`, then the overrides in `set`. Later values take precedence."""
        arguments, file_values = cls(), read_config_file(Path(config)) if config else {}
        if modalities := flags.get("modality") or flags.get("modalities"):
            # The flags replace the file's modalities, so the TOML sections of unselected modalities are dropped.
            unselected = _parse_modality_names(file_values.get("modality", ())) - _parse_modality_names(modalities)
            file_values = {key: value for key, value in file_values.items() if key not in unselected}
        for key, value in [*file_values.items(), *flags.items()]:
            if value is not None and not (isinstance(value, list | tuple) and not value):
                arguments._add_argument("modality" if key == "modalities" else key, value)
        overrides = parse_overrides(set or {})
        arguments.setting_values = merge_settings(arguments.setting_values, overrides)
        arguments.config_file_keys = frozenset(file_values.keys() - flags.keys() - overrides.keys())
        return arguments

    def _add_argument(self, key: str, value: Any) -> None:
        if not isinstance(value, dict) or key.replace("-", "_") in _ANSWER_FLAGS:  # a TOML section keeps its name
            key = key.replace("-", "_")
        if key in _ANSWER_FLAGS:
            # Answers accumulate, so that a flag can answer the one question that the config file leaves open.
            values = _format_values(value)
            is_replaced = key == "positive_class" or (key == "time_unit" and any("=" not in item for item in values))
            self.answers[key] = tuple(dict.fromkeys([*(() if is_replaced else self.answers.get(key, ())), *values]))
        elif key == "column":
            mapping = flatten_settings(parse_key_values(value, "--column"))
            self.data_options[key] = self.data_options.get(key, {}) | mapping
        elif key in ("concept", "unit"):
            assignments = {name: str(item).strip() for name, item in parse_key_values(value, f"--{key}").items()}
            self.data_options[key] = self.data_options.get(key, {}) | assignments
        elif key == "vocabulary":
            if not (isinstance(value, Mapping) and all(isinstance(item, Mapping) for item in value.values())):
                raise UserError("`vocabulary` takes a table for each concept, such as [vocabulary.my_marker].")
            self.data_options[key] = merge_settings(self.data_options.get(key, {}), value)
        elif key in _DATA_OPTIONS:
            self.data_options[key] = value
        elif key in PART_BY_SETTING or isinstance(value, dict):
            self.setting_values = merge_settings(self.setting_values, {key: value})
        elif get_close_matches(key, PART_BY_SETTING, cutoff=0.85):
            raise make_unknown_name_error("setting", key, PART_BY_SETTING)
        else:
            self.source_options[key] = value

    @property
    def cohort_rules(self) -> list[str]:
        """The values of `--where`."""
        return TrainConfig.from_settings(where=self.setting_values.get("where", [])).data.cohort_rules

    def build_config(self, defaults: Mapping[str, Any] | None = None) -> TrainConfig:
        """Return the config. Precedence: the user's settings, then `defaults`, then a prepared dataset's `hours`.

        With `every`, the first cut-off defaults to `every`.
        """
        data, settings = _expand_path(self.data_options.get("data")), dict(defaults or {})
        if isinstance(data, Path) and is_file(data / MANIFEST_FILE_NAME):
            manifest = read_json(data / MANIFEST_FILE_NAME)
            if isinstance(manifest, dict) and manifest.get("hours"):
                settings.setdefault("hours", manifest["hours"])
            if isinstance(manifest, dict):
                settings = self._select_prepared_settings(manifest.get("default_settings", {})) | settings
        if self.setting_values.get("every") and "hours" not in (defaults or {}):
            settings["hours"] = self.setting_values["every"]
        rules = {"where": list(dict.fromkeys([*settings.get("where", []), *self.cohort_rules]))}
        return resolve_config(merge_settings(settings, self.setting_values) | rules)

    def _select_prepared_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that `prepare` stored. A dataset never names a file to execute."""
        keys = {"every", *STUDY_SETTINGS}
        if self.setting_values.keys() & {"label", "task"} or "labels" in self.data_options:
            keys -= {"outcome", "within"} if "outcome" not in self.setting_values else set()
        elif split_outcome_file(str(stored.get("outcome", ""))) and "outcome" not in self.setting_values:
            keys -= {"outcome", "within"}
        return {key: value for key, value in stored.items() if key in keys}

    def adapt_config(self, config: TrainConfig, dataset: PreparedDataset) -> TrainConfig:
        """Return `config` with the cut-offs of the labels of `dataset`, if they have times."""
        if dataset.timed_labels is None:
            return config
        has_labels = config.task.labels or config.task.name or dataset.manifest.default_task
        label_columns = resolve_label_columns(dataset, config) if has_labels else []
        has_explicit_hours = not self.setting_values.keys().isdisjoint(("hours", "every"))
        return adapt_config_to_labels(config, dataset, label_columns, has_explicit_hours)

    def restrict_settings(self, command: str, *allowed_keys: str) -> CommandArguments:
        """Keep only `allowed_keys`, for a command that takes its other settings from a run. Return `self`.

        Other keys of the config file are dropped, so that the training config can be reused; other flags raise.
        """
        self.command = "evaluate" if command == "evaluate" else "predict"
        if invalid_keys := sorted(self.setting_values.keys() - {*allowed_keys, *self.config_file_keys}):
            raise UserError(f"{command} takes '{invalid_keys[0]}' from the run, so it cannot be set here.")
        self.setting_values = {key: value for key, value in self.setting_values.items() if key in allowed_keys}
        return self

    def build_data_spec(self, hours: float) -> DataSpec:
        """Return how to read the data for a cut-off at `hours`."""
        context_settings = {key: value for key, value in self.setting_values.items() if key in _CONTEXT_SETTINGS}
        options = self.data_options
        return DataSpec(
            data=_expand_path(options.get("data")),
            hours=hours,
            columns=dict(options.get("column", {})),
            labels=_expand_path(options.get("labels")),
            studies=_expand_path(options.get("studies")),
            study_fields=tuple(name.strip() for name in _format_values(options.get("study_field", ()))),
            source=options.get("source"),
            options=self.source_options,
            roots={name: Path(root) for name, root in parse_key_values(options.get("root", {}), "--root").items()},
            has_splits="splits" in options,
            answers=UserAnswers(**self.answers),
            concept_answers=ConceptAnswers(
                concepts=options.get("concept", {}),
                units=options.get("unit", {}),
                vocabulary=options.get("vocabulary", {}),
            ),
            context=CommandContext(self.command, TrainConfig.from_settings(**context_settings)),
        )

    def build_training_data_spec(self, config: TrainConfig, command: CommandName = "train") -> DataSpec:
        return replace(self.build_data_spec(config.data.hours), context=CommandContext(command, config))

    def build_inference_data_spec(self, run: Run) -> DataSpec:
        """New data is read with the run's `--ignore` and study fields and, except by `evaluate`, with its `--assume`.

        Call `restrict_settings` first, which sets `command`.
        """
        spec, run_options = self.build_data_spec(run.config.data.hours), run.reference_model.spec.ingest_options
        used_columns = {name.casefold() for name in (*spec.columns.values(), *spec.context.config.task.labels)}
        # An ignored column is COLUMN or TABLE.COLUMN. It is read after all if this command names it.
        ignore = {name for name in run_options.ignore if used_columns.isdisjoint(_list_column_spellings(name))}
        assume = (*spec.answers.assume, *(() if self.command == "evaluate" else run_options.assume))
        answers = replace(spec.answers, ignore=tuple({*spec.answers.ignore, *ignore}), assume=assume)
        config = spec.context.config.replace_settings(
            **run.config.get_settings(("fact", "split_by", *_CUTOFF_SETTINGS))
        )
        config = config.replace_settings(use_concepts=any(model.schema.use_concepts for model in run.models))
        concept_answers = ConceptAnswers()
        for model in (model for model in run.models if model.schema.use_concepts):
            concept_answers = concept_answers.merge(model.concept_answers)
        run_options = run_options.model_copy(update={"concepts": concept_answers})
        context = CommandContext(self.command, config, run.task, run_options)
        field_keys = {normalize_name(name): name for model in run.models for name in model.schema.study_fields}
        renamed = [old for old, new in run.input_options.renames.items() if normalize_name(new) in field_keys]
        study_fields = (*spec.study_fields, *field_keys.values(), *renamed)
        return replace(spec, study_fields=study_fields, answers=answers, context=context)

    def load_splits(self, dataset: PreparedDataset) -> pd.Series | None:
        """Return each stay's split from `--splits`, or None without that flag."""
        if "splits" not in self.data_options:
            return None
        column_mapping = self.data_options.get("column", {})
        return read_splits(str(self.data_options["splits"]), dataset, column_mapping, self.source_options)


def _list_column_spellings(name: str) -> tuple[str, str]:
    return name.casefold(), name.casefold().partition(".")[2]


def _format_values(value: object) -> list[str]:
    """Return a Python or TOML value as the strings that the command line would give."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [str(int(item) if isinstance(item, bool) else item) for item in items]


def _parse_modality_names(plugin_specs: str | Iterable[str]) -> frozenset[str]:
    return frozenset(str(plugin_spec).partition("=")[0] for plugin_spec in ensure_list(plugin_specs))


def _expand_path(value: Any) -> Any:
    return Path(value).expanduser() if isinstance(value, str | PathLike) else value
