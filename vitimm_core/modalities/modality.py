"""One selected plugin with its options. An exception in a hook becomes an error that names plugin, hook and stay."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from vitimm_core.chart import Chart
from vitimm_core.config.parts import MODALITY_NAME_PATTERN
from vitimm_core.config.train import NoOptions, TrainConfig, validate_settings
from vitimm_core.config.vision import VisionConfig
from vitimm_core.errors import BadFile, UserError, make_unknown_name_error
from vitimm_core.modalities import registry
from vitimm_core.modalities.hook_outputs import HookItems, convert_images, convert_texts, convert_vectors
from vitimm_core.modalities.importing import HOOK_NAMES, create_plugin_manager, format_plugin_error, import_plugin
from vitimm_core.modalities.plugin_files import list_imported_files, list_plugin_files, split_shipped_files
from vitimm_core.stay import Stay
from vitimm_core.storage.files import hash_file, hash_file_metadata, hash_values

OutputKind = Literal["chart", "image", "image list"]
FORMAT_1_PRESET = "format_1"
"""The key of a plugin's `PRESETS` with the values that reproduce its output for a run of format 1."""


class Modality:
    """An imported plugin. Each hook, which `hookspecs` documents, is called by the method of the same name."""

    def __init__(
        self, plugin_spec: str, preset_names: Sequence[str] = (), values: Mapping[str, Any] | None = None
    ) -> None:
        """`plugin_spec` is NAME or NAME=MODULE_OR_FILE. `values` override the plugin's `PRESETS` of `preset_names`."""
        self.name, _, target = plugin_spec.partition("=")
        if not re.fullmatch(MODALITY_NAME_PATTERN, self.name):
            example = f"{Path(self.name).stem}={self.name}" if self.name.endswith(".py") else "NAME=FILE.py"
            raise UserError(
                f"'{self.name}' is not a valid modality name: use letters, digits, _ and -. "
                f"Repeat --modality for several, and give a loose file as --modality {example}."
            )
        self.is_loose = bool(target)
        """Whether the user named its file or module, as opposed to an entry point."""
        target = registry.resolve_import_target(plugin_spec)
        self.origin = registry.format_distribution(None if self.is_loose else registry.find_entry_point(self.name))
        """The name and version of its distribution."""
        plugin_spec = f"{self.name}={target}" if self.is_loose else self.name
        self._init_arguments = (plugin_spec, tuple(preset_names), dict(values or {}))
        own_paths, shipped_paths = split_shipped_files(list_plugin_files(target))
        file_hashes = [hash_file(path) for path in own_paths if path.is_file()]
        imports_hash = hash_file_metadata([*list_imported_files(target), *shipped_paths])
        self._plugin = import_plugin(self.name, target)
        self._manager = create_plugin_manager(self.name, self._plugin)
        self.hooks = [hook for hook in HOOK_NAMES if getattr(self._manager.hook, hook).get_hookimpls()]
        self.is_sliceable = getattr(self._plugin, "SLICEABLE", False) is True
        """Whether the plugin opts in to `modalities.slicing`."""
        self.is_fork_safe = getattr(self._plugin, "FORK_SAFE", False) is True
        """Whether the plugin opts in to `modalities.forking`."""

        presets = getattr(self._plugin, "PRESETS", {})
        if not (isinstance(presets, Mapping) and all(isinstance(preset, Mapping) for preset in presets.values())):
            raise UserError(f"In the plugin '{self.name}', PRESETS must map each preset's name to a dict.")
        preset_values = {key: value for name in preset_names for key, value in presets.get(name, {}).items()}
        self.options = self._validate_options(preset_values | dict(values or {}))
        self.preset_vision_values = self.remove_options(preset_values)
        if FORMAT_1_PRESET in preset_names:
            self.preset_vision_values["waveform_panels"] = False
        module_name = "" if target.endswith(".py") else target
        self.fingerprint = hash_values(self.name, module_name, file_hashes, self._dump_validated_options())
        """The hash of its own files and its options. A run stores it, to detect that the plugin has changed."""
        self.cache_key = hash_values(self.fingerprint, imports_hash)

    @classmethod
    def from_config(cls, plugin_spec: str, config: TrainConfig) -> Self:
        """Import one plugin, with the preset, the model and the options of `config`."""
        extra_preset_names = [FORMAT_1_PRESET] if config.data.legacy_plugins else []
        values = config.data.modality_options.get(plugin_spec.partition("=")[0])
        return cls(plugin_spec, (config.model.preset, config.model.name, *extra_preset_names), values)

    @classmethod
    def list_from_config(cls, config: TrainConfig) -> list[Self]:
        """Import every plugin that `config` selects. Raise `UserError` if it selects none."""
        if not config.data.modalities:
            names = ", ".join(entry.name for entry in registry.list_entry_points()) or "none"
            raise UserError(f"Choose one modality or more with --modality. Installed: {names}.")
        return [cls.from_config(plugin_spec, config) for plugin_spec in config.data.modalities]

    def __reduce__(self) -> tuple[Any, ...]:
        """A plugin manager cannot be pickled, so a worker process imports the plugin again."""
        return Modality, self._init_arguments

    def remove_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` without the plugin's own options, which leaves the keys of `VisionConfig`."""
        return {key: value for key, value in values.items() if key not in type(self.options).model_fields}

    def get_vision_config(self, kind: OutputKind, config: TrainConfig) -> VisionConfig:
        """Return the config that applies if `render` returns `kind`.

        The encoder of an "image list" is frozen by default, since fine-tuning would encode each image in every epoch.
        """
        user_values = self.remove_options(config.data.modality_options.get(self.name, {}))
        return config.resolve_vision_config(
            "chart" if kind == "chart" else "image",
            self.name,
            self.preset_vision_values,
            user_values,
            prefers_frozen=kind == "image list" and "build_encoder" not in self.hooks,
        )

    def dump_vision_configs(self, config: TrainConfig) -> list[dict[str, Any]]:
        """Return every kind, for a cache key: which one applies is unknown until `render` has run."""
        return [self.get_vision_config(kind, config).model_dump() for kind in get_args(OutputKind)]

    def _dump_validated_options(self) -> dict[str, Any]:
        """Validate the defaults too, as reopening a run does: the default 10 of a float option then becomes 10.0."""
        values = self.options.model_dump()
        with suppress(ValidationError):
            return type(self.options).model_validate(values).model_dump()
        return values

    def _validate_options(self, values: Mapping[str, Any]) -> BaseModel:
        model = getattr(self._plugin, "Options", NoOptions)
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise UserError(f"In the plugin '{self.name}', Options must be a subclass of pydantic.BaseModel.")
        prefix, valid_keys = f"{self.name}.", model.model_fields.keys() | VisionConfig.model_fields.keys()
        for key in values.keys() - valid_keys:
            raise make_unknown_name_error("setting", f"{prefix}{key}", [prefix + valid_key for valid_key in valid_keys])
        return validate_settings(model, {key: values[key] for key in values.keys() & model.model_fields}, prefix)

    def filter_present_stays(self, stays: Iterable[Stay]) -> Iterator[Stay]:
        """Yield the `stays` for which `load` returns data. One with an unreadable file is skipped."""
        for stay in stays:
            with suppress(BadFile):
                if self.load(deepcopy(stay)) is not None:
                    yield stay

    def load(self, stay: Stay) -> Any:
        """Return the modality's data, or None if `stay` lacks it. `BadFile` propagates."""
        with self.wrap_hook_errors("load", stay.id):
            return self._manager.hook.load(stay=stay, options=self.options)

    def fit(self, samples: Sequence[Any]) -> Any:
        """Return the statistics of `samples` after a JSON round trip, as they will be read from the run."""
        with self.wrap_hook_errors("fit"):
            stats = self._manager.hook.fit(samples=samples, options=self.options)
            return json.loads(json.dumps(stats, default=_convert_numpy_value))

    def render(self, data: Any, shape: tuple[int, int], stats: Any, stay_id: str) -> HookItems[Chart | np.ndarray]:
        """Return charts, or uint8 pixels of `shape` (height, width), with or without a last axis of 3 channels."""
        with self.wrap_hook_errors("render", stay_id):
            output = self._manager.hook.render(data=data, size=max(shape), stats=stats, options=self.options)
            return convert_images(output, shape)

    def describe(self, data: Any, stats: Any, stay_id: str) -> str:
        """Return the stripped text, which is empty if the hook returns None. A blank line separates several texts."""
        with self.wrap_hook_errors("describe", stay_id):
            return convert_texts(self._manager.hook.describe(data=data, stats=stats, options=self.options))

    def encode_features(self, data: Any, stats: Any, stay_id: str) -> HookItems[np.ndarray]:
        """Return float32 vectors of equal length."""
        with self.wrap_hook_errors("encode_features", stay_id):
            return convert_vectors(self._manager.hook.encode_features(data=data, stats=stats, options=self.options))

    @property
    def has_pretrained_encoder(self) -> bool:
        """Whether its `build_encoder` hook declares the argument `pretrained`."""
        return any("pretrained" in hook.argnames for hook in self._manager.hook.build_encoder.get_hookimpls())

    def build_encoder(self, pretrained: bool) -> Any:
        """Return the plugin's own image encoder. `pretrained` is False if a run's weights will be loaded into it."""
        with self.wrap_hook_errors("build_encoder"):
            return self._manager.hook.build_encoder(pretrained=pretrained, options=self.options)

    @contextmanager
    def wrap_hook_errors(self, hook: str, stay_id: str | None = None) -> Iterator[None]:
        """Re-raise any exception, except a `BadFile` from `load`, as a `UserError` that names `hook` and `stay_id`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if hook == "load" and isinstance(error, BadFile):
                raise
            cause = error if isinstance(error, UserError) else format_plugin_error(error)
            location = "" if stay_id is None else f" on stay {stay_id}"
            raise UserError(f"The plugin '{self.name}' failed in {hook}{location}: {cause}") from error


def _convert_numpy_value(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it returned a {type(value).__name__}, which cannot be stored as JSON")
