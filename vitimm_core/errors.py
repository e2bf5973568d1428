"""Errors that a user can fix. The command line prints them without a traceback, and exits with status 2."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from os import PathLike
from shlex import quote


class UserError(Exception):
    """An error in the data, the settings or a plugin. The message names the cause and the fix."""


class BadFile(UserError):
    """The file at `path` cannot be read. If `load` raises it for only a few stays, they are skipped and counted."""

    def __init__(self, path: str | PathLike[str], cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


def format_names(names: Sequence[str], limit: int = 20) -> str:
    """Return the first `limit` of `names`, separated by commas, and the number of the rest."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def make_unknown_name_error(noun: str, name: str, choices: Iterable[str], advice: str = "") -> UserError:
    """Return an error for an unknown `noun` called `name`, with the closest match, the valid `choices` and `advice`."""
    choices = sorted(choices)
    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(name.casefold(), choices_by_key, n=1)
    suggestion = f" Did you mean '{choices_by_key[matches[0]]}'?" if matches else ""
    available = "" if matches and len(choices) > 20 else f" Available: {format_names(choices, 40) or 'none'}."
    return UserError(f"Unknown {noun} '{name}'.{suggestion}{available} {advice}".strip())


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, to quote in a `UserError`."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def check_format_version(version: object, max_version: int, subject: str) -> None:
    """Raise `UserError` unless `version` is 1 to `max_version`. `subject`, such as "The run X", starts the message."""
    if not isinstance(version, int) or not 1 <= version <= max_version:
        raise UserError(
            f"{subject} has format version {version}, and this release reads versions up to {max_version}. "
            "Upgrade ViTiMM to open it."
        )


class TrainingInterrupted(KeyboardInterrupt):
    """Training received `signal`, and has saved a checkpoint at `step`."""

    def __init__(self, step: int, signal: int, run_directory: PathLike[str]) -> None:
        super().__init__(
            f"Stopped and saved at step {step}. To resume, run the same command with --resume and "
            f"--out {quote(str(run_directory))} (in Python, resume=True)."
        )
        self.step, self.signal, self.run_directory = step, signal, run_directory

    def __reduce__(self) -> tuple[object, ...]:
        return TrainingInterrupted, (self.step, self.signal, self.run_directory)
