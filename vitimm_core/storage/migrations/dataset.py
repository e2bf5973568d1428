"""Migration of `dataset.json` from earlier formats."""

from typing import Any

from vitimm_core.storage.migrations import EMPTY_INGEST_OPTIONS


def migrate_dataset(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` with each key that format 1 lacks, set to what release 0.2.0 assumed. None means unknown.

    `format` keeps its value, because a run applies some checks only to newer datasets.
    """
    source, tasks = stored["source"], stored["tasks"]
    has_fixed_cutoff = source == "meds" and "mortality" not in tasks
    return {
        **dict.fromkeys(("hours", "has_patient_ids", "has_end_times", "has_result_times")),
        **{key: [] for key in ("block_starts", "untimed_variables", "columns", "questions", "mappings")},
        "stays_reach_cutoff": has_fixed_cutoff or source == "physionet2012",
        "has_fixed_cutoff": has_fixed_cutoff,
        "has_subject_timelines": False,
        "lookback_only_roots": [],
        "added_codes": None,
        "has_default_task": True,
        "header_suffixes": [".hea"],
        "label_event_kinds": {"phenotyping": "diagnosis"} if "phenotyping" in tasks else {},
        "utilities": {},
        "withheld_variables": {},
        "default_settings": {},
        "mapping_hash": "",
        "reading": EMPTY_INGEST_OPTIONS,
        **stored,
    }
