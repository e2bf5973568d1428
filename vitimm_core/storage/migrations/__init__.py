"""Conversion of the files of earlier formats to the current one, in memory. No other package tests a format version."""

EMPTY_INGEST_OPTIONS: dict[str, object] = {
    **{key: [] for key in ("ignore", "time_unit", "assume", "headers", "timed_variables")},
    **{key: {} for key in ("positive_classes", "columns", "options")},
    "concepts": {"unmapped": []}
    | {key: {} for key in ("concepts", "units", "vocabulary", "inferred_units", "assumed_units")},
}
"""Format 1 does not record how its raw files were read."""
