"""Phrases that the checks' error messages share."""

import shlex


def format_flags(value: str, *flags: str) -> list[str]:
    """Return each of `flags` with `value`, quoted for a shell."""
    return [f"--{flag} {shlex.quote(value)}" for flag in flags]


def format_stay_count(stay_count: int) -> str:
    return f"{stay_count:,} stay{'s' * (stay_count != 1)}"


def format_coverage(description: str, present_count: int, stay_count: int, training_coverage: float | None) -> str:
    """Return a sentence that compares how many stays have an input with the fraction of training stays that had it."""
    subject = f"Only {present_count:,} of {stay_count:,} stays have" if present_count else "No stay has"
    if training_coverage is None:
        return f"{subject} {description}, which the run was trained on."
    return f"{subject} {description}, which {training_coverage:.0%} of the training stays had."
