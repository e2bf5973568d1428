"""The settings of a sweep: the grid that `--vary` gives, and the config file of one of its points."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from os import PathLike, fspath
from typing import Any

import pandas as pd
import tomli_w

from vitimm_core.api.arguments import CommandArguments
from vitimm_core.config.overrides import (
    ensure_list,
    flatten_settings,
    format_setting_value,
    merge_settings,
    parse_overrides,
)
from vitimm_core.config.train import PART_BY_SETTING
from vitimm_core.errors import UserError

MAX_SETTING_COUNT = 64
_COHORT_KEYS = ("hours", "every", "label_times", "where", "require", "split_by", "splits", "folds", "seeds")
_TOKEN_PATTERN = re.compile(r"\"(?:\\.|[^\"\\])*\"|'[^']*'|.", re.DOTALL)

type VaryArgument = Mapping[str, Any] | Iterable[str] | str


@dataclass(frozen=True)
class Setting:
    """One point of the grid."""

    name: str
    values: dict[str, Any]
    """The varied settings, by dotted key."""
    arguments: CommandArguments
    """The command's arguments, with `values`."""

    def format_toml(self, comments: Iterable[str]) -> str:
        """Return a file for `--config` with all arguments but the data, and the folds and seeds of the sweep."""
        arguments = self.arguments
        values = {key: value for key, value in arguments.data_options.items() if key != "data"}
        values |= arguments.source_options | arguments.answers | arguments.setting_values
        # Only a sweep takes both --splits and --split-by, which there assigns the folds.
        for key in ("folds", "seeds", "device", *["split_by"] * ("splits" in values)):
            values.pop(key, None)
        if none_keys := [key for key, value in flatten_settings(values).items() if value is None]:
            comments = [*comments, f"TOML has no none, so add: {' '.join(f'--set {key}=none' for key in none_keys)}"]
        header = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
        return header + tomli_w.dumps(_convert_to_toml(values))


def build_grid(arguments: CommandArguments, vary: VaryArgument) -> list[Setting]:
    """Return each combination of the values in `vary`. The config file's table `vary` supplies further keys."""
    base_values = dict(arguments.setting_values)
    choices = _parse_choices(base_values.pop("vary", {})) | _parse_choices(vary)
    if (count := math.prod(map(len, choices.values()))) < 2:
        raise UserError(
            "A sweep needs at least two settings. Add --vary KEY=A,B, as in --vary chart.style=filled,lines."
        )
    if count > MAX_SETTING_COUNT:
        raise UserError(f"--vary gives {count:,} settings, and the limit is {MAX_SETTING_COUNT}. Vary fewer values.")
    for key in choices:
        if key in _COHORT_KEYS or PART_BY_SETTING.get(key) == "task":
            raise UserError(
                f"--vary cannot take '{key}': it changes the samples, their labels or the folds, so the scores could "
                "not be paired. Run one sweep, or one train --folds, for each of its values."
            )
    all_names = {name for specs in choices.get("modality", ()) for name in _list_modality_names(specs)}
    settings, name_counts = [], Counter[str]()
    for combination in product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        setting_values = merge_settings(base_values, parse_overrides(values))
        for name in all_names - _list_modality_names(setting_values.get("modality", ())):
            setting_values.pop(name, None)  # the options of a modality that only other settings have
        name = ", ".join(f"{key}={format_setting_value(value)}" for key, value in values.items())
        name_counts[name] += 1
        name += f" ({name_counts[name]})" if name_counts[name] > 1 else ""
        settings.append(Setting(name, values, replace(arguments, setting_values=setting_values)))
    return settings


def _parse_choices(vary: VaryArgument) -> dict[str, list[Any]]:
    if isinstance(vary, Mapping):
        items = list(flatten_settings(vary).items())
    else:
        items = [(text.partition("=")[0], text.partition("=")[2]) for text in ensure_list(vary)]
    choices: dict[str, list[Any]] = {}
    for raw_key, raw_values in items:
        key = raw_key.strip().lstrip("-")
        key = key.replace("-", "_") if "." not in key else key
        if isinstance(raw_values, str):
            values = list(map(_parse_choice, _split_values(raw_values)))
        else:
            values = list(raw_values) if isinstance(raw_values, Iterable) else [raw_values]
        if not key or not values or any(isinstance(value, str) and not value for value in values):
            raise UserError(f"--vary takes KEY=A,B, but '{raw_key}' has an empty key or value.")
        if key in choices:
            raise UserError(f"--vary gives '{key}' twice. List all of its values once, as {key}=A,B,C.")
        choices[key] = values
    return choices


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN_PATTERN.findall(text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _parse_choice(text: str) -> Any:
    """Parse `text` as `--set` does. The strings in a list need no quotes."""
    value = parse_overrides([f"value={text}"])["value"]
    is_unquoted_list = value == text and text.startswith("[") and text.endswith("]")
    return list(map(_parse_choice, _split_values(text[1:-1]))) if is_unquoted_list else value


def _list_modality_names(plugin_specs: Any) -> set[str]:
    specs = plugin_specs if isinstance(plugin_specs, list | tuple) else [plugin_specs]
    return {str(spec).partition("=")[0] for spec in specs}


def _convert_to_toml(value: Any) -> Any:
    """Drop what TOML cannot hold: None, and tables that were passed in memory."""
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if item is not None and not isinstance(item, pd.DataFrame)]
        return {key: _convert_to_toml(item) for key, item in items}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_toml, value))
    return fspath(value) if isinstance(value, PathLike) else value.item() if hasattr(value, "item") else value
