"""Reading and writing tensors as safetensors, a format that cannot run code when it is loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from vitimm_core.errors import BadFile
from vitimm_core.storage.files import is_file, write_file_atomically
from vitimm_core.storage.shared_files import locate_model_path
from vitimm_core.storage.tensor_names import rename_from_stored, rename_to_stored

WEIGHTS_FILE = "weights.safetensors"
SHARED_WEIGHTS_FILE = "shared.safetensors"
"""At the root of a run of `--folds` or `--seeds`: the tensors that all its members have, such as frozen encoders'."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` to `path` atomically, with `metadata` in the file's header."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    storage_addresses = set()
    for name, tensor in cpu_tensors.items():
        if (address := tensor.untyped_storage().data_ptr()) in storage_addresses:
            cpu_tensors[name] = tensor.clone()  # safetensors refuses tied weights
        storage_addresses.add(address)
    with write_file_atomically(path) as temporary_path:
        try:
            save_file(cpu_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the file's tensors, under their stored names, and its metadata."""
    try:
        # safetensors reports every failure to open a file as FileNotFoundError, so Python opens it first.
        with path.open("rb"), safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except PermissionError:
        raise
    except (SafetensorError, OSError) as error:
        raise BadFile(path, f"it is missing or damaged ({error}). Restore it, or train again.") from error


def save_weights(module: nn.Module, run_directory: Path) -> None:
    """Write the state dict of `module` to the run's weights file."""
    write_tensors(run_directory / WEIGHTS_FILE, rename_to_stored(module.state_dict()))


def share_weights(member_directories: Sequence[Path], run_directory: Path) -> None:
    """Move the tensors that are equal in all members' weights files to the run's `SHARED_WEIGHTS_FILE`."""
    paths = [directory / WEIGHTS_FILE for directory in member_directories]
    is_resumed = is_file(shared_path := run_directory / SHARED_WEIGHTS_FILE)
    shared = read_tensors(shared_path if is_resumed else paths[0])[0]
    for tensors in (read_tensors(path)[0] for path in ([] if is_resumed else paths[1:])):
        shared = {name: tensor for name, tensor in shared.items() if name in tensors and tensor.equal(tensors[name])}
    if not shared:
        return
    write_tensors(shared_path, shared)
    for path in paths:
        write_tensors(path, {name: tensor for name, tensor in read_tensors(path)[0].items() if name not in shared})


def load_weights(module: nn.Module, run_directory: Path) -> None:
    """Load the run's weights file into `module`, which it must match exactly."""
    path = run_directory / WEIGHTS_FILE
    shared_path = locate_model_path(run_directory, SHARED_WEIGHTS_FILE)
    tensors = (read_tensors(shared_path)[0] if is_file(shared_path) else {}) | read_tensors(path)[0]
    try:
        module.load_state_dict(rename_from_stored(tensors, module.state_dict()))
    except RuntimeError as error:
        raise BadFile(path, f"its weights do not fit the run's model: {str(error)[:300]}") from error
