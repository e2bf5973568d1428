"""`--without`, `--rename` and `--same-unit`: how to read data that does not match a run's input schema."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from vitimm_core.concepts.names import normalize_name
from vitimm_core.config.overrides import ensure_list, parse_key_values
from vitimm_core.errors import UserError, make_unknown_name_error
from vitimm_core.modalities.samples import TEXT

OneOrMoreNames = str | Iterable[str]
RenameArgument = OneOrMoreNames | Mapping[str, str]


@dataclass(frozen=True)
class InputOptions:
    without: tuple[str, ...] = ()
    """The modalities, variables and facts to mask."""
    renames: dict[str, str] = field(default_factory=dict)
    """For a name in the data, the name in the run."""
    same_unit: tuple[str, ...] = ()
    """The variables and facts whose values are assumed to be in the run's unit."""

    @property
    def notices(self) -> list[str]:
        """What a performance report must state about these options."""
        names_by_template = {
            "Scored without {} (--without): the run was trained with more inputs.": self.without,
            "Units assumed (--same-unit): {} was taken to be in the run's unit.": self.same_unit,
        }
        return [template.format(", ".join(names)) for template, names in names_by_template.items() if names]

    def extend(self, without: OneOrMoreNames, rename: RenameArgument, same_unit: OneOrMoreNames) -> InputOptions:
        """Return these options plus the given flag values."""
        renames = {name: str(run_name).strip() for name, run_name in parse_key_values(rename, "--rename").items()}
        return InputOptions(
            (*self.without, *ensure_list(without)), self.renames | renames, (*self.same_unit, *ensure_list(same_unit))
        )

    def check_names(self, modality_names: Collection[str], input_names: Collection[str]) -> None:
        """Raise `UserError` for a name that the run does not have. `input_names` are its variables and facts."""
        input_keys = set(map(normalize_name, input_names))
        for name in set(self.without) - {TEXT, *modality_names}:
            if normalize_name(name) not in input_keys:
                raise make_unknown_name_error("modality, variable or fact", name, {*modality_names, *input_names})
        for name in self.same_unit:
            if normalize_name(name) not in input_keys:
                advice = "--same-unit takes the run's name for it."
                raise make_unknown_name_error("variable or fact", name, input_names, advice)
        # `Run.score` applies the renames again to stays that were read from a dataset, so they must be idempotent.
        target_keys = {
            normalize_name(new) for old, new in self.renames.items() if normalize_name(old) != normalize_name(new)
        }
        for name in self.renames:
            if normalize_name(name) in target_keys:
                raise UserError(f"--rename has '{name}' on both sides. Rename that variable in the data instead.")
