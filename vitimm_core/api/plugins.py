"""`vitimm plugins`. Listing imports no plugin, so heavy imports are deferred to --check."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from vitimm_core.errors import UserError
from vitimm_core.modalities.hook_listing import parse_hook_names
from vitimm_core.modalities.registry import MODALITY_GROUP, SOURCE_GROUP, format_distribution, list_entry_points

if TYPE_CHECKING:
    from vitimm_core.api.arguments import DataArgument

_CHECKED_STAY_COUNT = 8
_MAX_CANDIDATE_COUNT = 5000


@dataclass(frozen=True)
class PluginInfo:
    kind: str
    """`modality` or `source`."""
    name: str
    origin: str
    note: str = ""
    """A name conflict or, after a check, its result."""
    hooks: tuple[str, ...] = ()
    """A modality's hooks. Without a check, only those that the source of its entry module defines."""


def plugins(data: DataArgument = None, *, check: bool = False, **flags: Any) -> list[PluginInfo]:
    """Return the installed modalities and sources.

    With `check`, run the contract checks on each installed modality, or on those of the flag `modality`, with stays of
    `data` or of the synthetic cohort. If any fails, raise `UserError` after all have been checked.
    """
    if not check:
        if data is not None or flags:
            raise UserError("Only plugins --check takes data, modalities and settings. Add --check.")
        return [*_list_group("modality", MODALITY_GROUP), *_list_group("source", SOURCE_GROUP)]
    results = list(_check_modalities({"data": data, **flags}))
    if errors := [plugin.note for plugin, passed in results if not passed]:
        successes = [f"{plugin.name}: {plugin.note}" for plugin, passed in results if passed]
        raise UserError("\n".join([f"{len(errors)} of {len(results)} plugins failed.", *errors, *successes]))
    return [plugin for plugin, _ in results]


def _list_group(kind: str, group: str) -> Iterator[PluginInfo]:
    entries = list_entry_points(group)
    for entry in entries:
        conflicts = [format_distribution(other) for other in entries if other.name == entry.name and other is not entry]
        note = f"its name conflicts with {' and '.join(conflicts)}; uninstall one" if conflicts else ""
        hooks = parse_hook_names(entry.value) if group == MODALITY_GROUP else ()
        yield PluginInfo(kind, entry.name, format_distribution(entry), note, hooks)


def _check_modalities(flags: dict[str, Any]) -> Iterator[tuple[PluginInfo, bool]]:
    import numpy as np

    from vitimm_core.api.arguments import CommandArguments
    from vitimm_core.data.cohort import Cohort, build_cutoff, resolve_fact_columns
    from vitimm_core.data.cutoff import iter_visible_stays
    from vitimm_core.explanation.cutoffs import select_one_cutoff_per_stay
    from vitimm_core.modalities.modality import Modality
    from vitimm_core.sources.preparation import open_data
    from vitimm_core.tasks.sample_index import build_sample_index
    from vitimm_core.testing import CHECKS_WITHOUT_DATA, run_contract_checks

    arguments = CommandArguments.parse(**flags)
    installed_names = list(dict.fromkeys(entry.name for entry in list_entry_points()))
    config = arguments.build_config({"preset": "small", "modality": installed_names})
    dataset = open_data(arguments.build_data_spec(config.data.hours))
    config = arguments.adapt_config(config, dataset)
    cutoff = build_cutoff(config, resolve_fact_columns(dataset, config, []))
    all_stays = Cohort.from_dataset(dataset).select_samples(np.arange(min(len(dataset.stays), _MAX_CANDIDATE_COUNT)))
    cohort = select_one_cutoff_per_stay(build_sample_index(dataset, config, all_stays))
    noun = "synthetic stays" if dataset.manifest.synthetic else "stays"
    for plugin_spec, name in zip(config.data.modalities, config.data.modality_names, strict=True):
        try:
            modality = Modality.from_config(plugin_spec, config)
            candidates = iter_visible_stays(dataset, cohort.rows, cutoff, cohort.hours)
            stays = list(islice(modality.filter_present_stays(candidates), _CHECKED_STAY_COUNT))
            passed = run_contract_checks(modality, config, stays)
        except UserError as error:
            yield PluginInfo("modality", name, "", str(error)), False
            continue
        note = f"passed all {len(passed)} checks, on {len(stays)} {noun}"
        if not stays:
            note = (
                f"only partly checked ({' and '.join(CHECKS_WITHOUT_DATA)}): none of {len(cohort.rows):,} {noun} "
                "has this modality. Name --data that has it"
            )
        yield PluginInfo("modality", name, modality.origin, note, tuple(modality.hooks)), True
