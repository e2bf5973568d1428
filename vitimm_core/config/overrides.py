"""Parsing and merging of the settings that users give in a TOML file or as KEY=VALUE."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vitimm_core.errors import UserError


def ensure_list(values: str | Iterable[str]) -> list[str]:
    """Return the values of a repeatable flag as a list. A string is one value."""
    return [values] if isinstance(values, str) else list(values)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Nested tables are merged recursively."""
    merged = dict(base)
    for key, value in overrides.items():
        are_both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_settings(merged[key], value) if are_both_tables else value
    return merged


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `values` without nesting: `{"a": {"b": 1}}` becomes `{"a.b": 1}`, with `prefix` before each key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the TOML file of `--config` as nested dicts. A byte order mark is ignored."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config {path}: {error}.") from error


def parse_key_values(assignments: Mapping[str, Any] | Iterable[str] | str, flag: str) -> dict[str, Any]:
    """Return a mapping, or `KEY=VALUE` strings, as a dict. `flag` names the option in errors."""
    if isinstance(assignments, Mapping):
        return dict(assignments)
    values: dict[str, Any] = {}
    for key, separator, value in (item.partition("=") for item in ensure_list(assignments)):
        if not separator:
            raise UserError(f"{flag} takes KEY=VALUE, but got '{key}'.")
        if values.setdefault(key.strip(), value) != value:
            raise UserError(f"{flag} gives {key} twice, as '{values[key.strip()]}' and '{value}'. Keep one.")
    return values


def parse_overrides(assignments: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Return the values of `--set` as nested tables, one level for each dot in a key."""
    overrides: dict[str, Any] = {}
    for key, value in parse_key_values(assignments, "--set").items():
        value = value if isinstance(assignments, Mapping) else _parse_value(value)
        for part in reversed(key.split(".")):
            value = {part: value}
        overrides = merge_settings(overrides, value)
    return overrides


def format_setting_value(value: Any) -> str:
    """Return `value` for display, as `--vary` takes it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_setting_value, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _parse_value(text: str) -> Any:
    """Return `text` as a TOML value, None for `none`, or otherwise as a string."""
    try:
        return None if text == "none" else tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
