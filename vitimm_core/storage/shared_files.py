"""Files that the members of a run have in common, such as a frozen encoder's. The run stores one copy at its root."""

import shutil
from pathlib import Path

from vitimm_core.storage.files import hash_file, is_directory, path_exists
from vitimm_core.storage.schemas.run import MEMBERS_DIRECTORY


def locate_model_path(model_directory: Path, name: str) -> Path:
    """Return `model_directory / name` or, if it is a member's and does not exist, `name` at the run's root."""
    is_shared = model_directory.parent.name == MEMBERS_DIRECTORY and not path_exists(model_directory / name)
    return (model_directory.parent.parent if is_shared else model_directory) / name


def share_directory(member_directory: Path, name: str, ignored_file_name: str) -> None:
    """Move the member's subdirectory `name` to the run's root, or remove it if the root has an equal one.

    The comparison skips the file `ignored_file_name`.
    """
    own_directory, shared_directory = member_directory / name, member_directory.parent.parent / name
    if not is_directory(own_directory):
        return
    if not path_exists(shared_directory):
        own_directory.rename(shared_directory)
    elif _hash_files(own_directory, ignored_file_name) == _hash_files(shared_directory, ignored_file_name):
        shutil.rmtree(own_directory)


def _hash_files(directory: Path, ignored_file_name: str) -> dict[Path, str]:
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ignored_file_name)
    return {path.relative_to(directory): hash_file(path) for path in paths}
