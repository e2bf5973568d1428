"""`vitimm cache`"""

from pathlib import Path

from vitimm_core.console import print_message
from vitimm_core.storage.cache import clear_cache, measure_cache_sizes


def cache(clear: bool = False) -> dict[Path, int]:
    """Return the size in bytes of each cache directory. `clear` then removes the entries that are not being written."""
    sizes = measure_cache_sizes()
    if clear and (locked_count := clear_cache()):
        print_message(f"Kept {locked_count} of the entries, which another command is writing. Clear again later.")
    return sizes
