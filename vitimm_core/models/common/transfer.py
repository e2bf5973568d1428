"""For `--init`: copying a run's weights so that each follows its variable, fact or label, and never its position."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vitimm_core.console import print_message
from vitimm_core.models.common.spec import ModelSpec
from vitimm_core.models.common.weights import WEIGHTS_FILE, read_tensors
from vitimm_core.storage.tensor_names import rename_from_stored


class AxisMap(NamedTuple):
    """Which slices of a tensor correspond to which of the stored tensor's."""

    axis: int
    pairs: Mapping[int, int]
    """From an index along `axis` to the stored tensor's index. A negative one counts from the end."""
    clears_others: bool = False
    """Whether the other slices become zero, so that new inputs do not change the function at first."""


def match_keys(keys: Sequence[Hashable], init_keys: Sequence[Hashable]) -> dict[int, int]:
    """Return, by index into `keys`, the index of the equal item of `init_keys`."""
    init_indices = {key: index for index, key in enumerate(init_keys)}
    return {index: init_indices[key] for index, key in enumerate(keys) if key in init_indices}


def expand_pairs(pairs: Mapping[int, int], block_size: int) -> dict[int, int]:
    """Return the pairs of indices, where each of `pairs` is a pair of blocks of `block_size` consecutive ones."""
    return {
        new * block_size + item: old * block_size + item for new, old in pairs.items() for item in range(block_size)
    }


def match_outputs(spec: ModelSpec, init_spec: ModelSpec) -> dict[int, int]:
    """Outputs match by name. A single label may have another name at another hospital."""
    names, init_names = ([name.casefold() for name in item.task.outputs] for item in (spec, init_spec))
    return {0: 0} if len(names) == len(init_names) == 1 else match_keys(names, init_names)


@torch.no_grad()
def load_matching_weights(module: nn.Module, run_directory: Path, axis_maps: Mapping[str, Sequence[AxisMap]]) -> None:
    """Load each of the run's tensors that has the same name and shape in `module`, after its `axis_maps`."""
    state, loaded_count = module.state_dict(), 0
    for name, stored in rename_from_stored(read_tensors(run_directory / WEIGHTS_FILE)[0], state).items():
        if name in state:
            loaded_count += _copy_slices(state[name], stored.to(state[name].device), axis_maps.get(name, ()))
    fraction = loaded_count / sum(map(Tensor.numel, state.values()))
    print_message(f"{fraction:.0%} of the weights start from {run_directory}.")


def _copy_slices(target: Tensor, source: Tensor, axis_maps: Sequence[AxisMap]) -> int:
    """Return the number of copied elements, which is 0 if the shapes differ along an axis that is not mapped."""
    mapped_axes = {axis_map.axis for axis_map in axis_maps}
    if target.ndim != source.ndim or any(
        size != source.shape[axis] for axis, size in enumerate(target.shape) if axis not in mapped_axes
    ):
        return 0
    if not axis_maps:
        return target.copy_(source).numel()
    (axis, pairs, clears_others), *other_maps = axis_maps
    indices = torch.tensor(list(pairs), dtype=torch.long, device=target.device) % max(target.shape[axis], 1)
    source_indices = torch.tensor(list(pairs.values()), dtype=torch.long, device=target.device) % max(
        source.shape[axis], 1
    )
    slices = target.index_select(axis, indices)
    count = _copy_slices(slices, source.index_select(axis, source_indices), other_maps)
    if clears_others and count:
        target.zero_()
    target.index_copy_(axis, indices, slices)
    return count
