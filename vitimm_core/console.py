"""Messages and progress bars on standard output. Text is never interpreted as markup or as control codes."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import track

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def replace_control_codes(text: str) -> str:
    """Return `text` with U+FFFD for each control character except tab and newline."""
    return _CONTROL_CODES.sub("\N{REPLACEMENT CHARACTER}", text)


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """The reader of standard output has exited, as `head` does. Discard all further output, and continue."""
        self.quiet = True
        with Path(os.devnull).open("w") as sink:
            os.dup2(sink.fileno(), sys.stdout.fileno())


def _create_console() -> Console:
    is_main_process = os.environ.get("RANK", "0") == "0"
    return _PipeSafeConsole(markup=False, emoji=False, highlight=False, quiet=not is_main_process)


def print_message(message: str) -> None:
    """Print `message`. In distributed training, only the main process prints."""
    _create_console().print(replace_control_codes(message), soft_wrap=True)


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Iterate over the `total` `items`, with a progress bar if standard output is a terminal."""
    console = _create_console()
    if console.is_terminal and total > 1:
        description = replace_control_codes(description).replace("[", "(")  # a bracket would start markup
        items = track(items, description, total, console=console, transient=True)
    return iter(items)
