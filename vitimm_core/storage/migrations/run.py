"""Migration of a run's files. It uses stored keys and its own constants, so that no runtime change affects it."""

from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from vitimm_core.concepts.values import normalize_level
from vitimm_core.concepts.vocabulary import VOCABULARY_VERSION
from vitimm_core.errors import UserError, check_format_version
from vitimm_core.storage.files import is_file, read_json
from vitimm_core.storage.migrations import EMPTY_INGEST_OPTIONS
from vitimm_core.storage.parquet import read_parquet
from vitimm_core.storage.schemas.identities import (
    KEY_COLUMNS,
    TOKEN_COLUMNS,
    encode_labels_and_facts,
    select_prefixed_columns,
)
from vitimm_core.storage.schemas.run import EVALUATION_FILE, EVALUATION_TABLE_FILE, RUN_FORMAT, TEST_STAYS_FILE

type JsonObject = dict[str, Any]

# The ranks of a value range: its minimum and maximum, then its `stay_percentiles`.
_RANGE_Z_SCORES = np.array([NormalDist().inv_cdf(percentile / 100) for percentile in (0.5, 99.5, 1, 5, 50, 95, 99)])
_PANEL_Z_SCORE_SPAN = 5.9  # the height of a panel under format 1's rank scale, in standard deviations


def migrate_run_manifest(stored: JsonObject, directory: Path) -> JsonObject:
    """Return the content of `run.json` in the current format. Raise `UserError` for an unknown format or vocabulary."""
    check_format_version(stored["format"], RUN_FORMAT, f"The run {directory}")
    if stored["format"] == 1:
        stored["member_folds"] = []
    if stored["format"] == 1 and (spec := stored["spec"]):
        spec |= {"excluded_variables": [], "reading": EMPTY_INGEST_OPTIONS, "input_schema": _derive_input_schema(spec)}
        spec["task"]["truths"], spec["long_text_modalities"], spec["rare_values"] = [], [], None
        spec["input_schema"] |= {"study_fields": {}, "study_field_statistics": {}}
        spec["input_schema"] |= {"source": "", "optional_facts": [], "variable_concepts": {}}
        spec["settings"]["text"]["legacy"], spec["cutoff_range"] = True, [spec["settings"]["hours"]] * 2
        spec["settings"]["legacy_timelines"] = spec["settings"]["text"]["facts"] = True
        spec["settings"]["legacy_plugins"] = True
        spec["settings"]["use_concepts"] = spec["input_schema"]["use_concepts"] = False
        for modality in spec["views"]:
            modality |= {"withheld_series": [], "has_encoder_hook": False, "is_list": False}
            modality |= {"feature_count": 0, "is_feature_list": False, "has_sliding_window": False}
            modality |= {"carries_earlier_points": False, "pretrained_concepts": []}
            if modality["layout"]:
                modality["picture"]["waveform_panels"] = False
                for series in modality["layout"]["series"]:
                    series |= {"source": None, "measure": "", "band_statistics": [], "concept": ""}
    version = stored.setdefault("vocabulary_version", 1)
    if version != VOCABULARY_VERSION and stored["spec"] and stored["spec"]["input_schema"]["use_concepts"]:
        raise UserError(
            f"The run {directory} was trained with version {version} of the concept vocabulary, and this release has "
            f"version {VOCABULARY_VERSION}, so its scores could change. "
            f"Use ViTiMM {stored['release']}, or train again."
        )
    return stored


def read_evaluation_files(directory: Path) -> tuple[JsonObject, pd.DataFrame]:
    """Return `evidence.json` and `evidence.parquet` in the current format. They state no version of their own."""
    stored, table = read_json(directory / EVALUATION_FILE), read_parquet(directory / EVALUATION_TABLE_FILE).to_pandas()
    if "stays/group" not in table:  # format 1
        table["stays/group"] = patient_ids = table["stays/subject_id"]
        has_patient_ids = bool(patient_ids.ne(table["stays/stay_id"]).any())
        stored = {"has_patient_ids": has_patient_ids, "checks": [], "warnings": [], "columns": []} | stored
        stored["sample_flow"], stored["utility"] = [], None
        stored["outcome_definition"] = []
        stored["task"].setdefault("truths", [])
    return stored, table


def read_identity_table(path: Path) -> pd.DataFrame:
    """Return `seen.parquet` or `tested.parquet` in the current format.

    Format 1 has no `tested.parquet`, and only ids and signatures in `seen.parquet`. Its evaluation files have the rest.
    """
    table = None if path.name == TEST_STAYS_FILE and not is_file(path) else read_parquet(path).to_pandas()
    if table is not None and "version" in table:
        return table
    stored, evaluation_table = read_evaluation_files(path.parent)
    stays, facts, targets = (select_prefixed_columns(evaluation_table, name) for name in ("stays", "facts", "targets"))
    if "signature" not in stays:  # not format 1, so the file is lost, and this raises `BadFile`
        return read_parquet(path).to_pandas()
    output_names = stored["task"]["classes"] or stored["task"]["columns"]
    identities = stays[KEY_COLUMNS].assign(**encode_labels_and_facts(output_names, targets.to_numpy(float), facts))
    if table is None:
        table = identities[stays["split"] == "test"].assign(group=0)
    else:
        table = table.merge(identities, "left", KEY_COLUMNS)
    return table.assign(version=1, **dict.fromkeys(TOKEN_COLUMNS, [()] * len(table)))


def _derive_input_schema(spec: JsonObject) -> JsonObject:
    """Format 1 has no input schema, but its scales give types, units and approximate ranges. Coverage is unknown."""
    facts, fact_statistics = {}, {}
    for name in spec["fact_columns"]:
        levels = [level for fact_name, level in spec["facts"]["levels"] if fact_name == name]
        if mean_and_std := spec["facts"]["numbers"].get(name):
            facts[name] = {"type": "number", "levels": [], "concept": ""}
            fact_statistics[name] = _make_statistics("", _estimate_normal_percentiles(*mean_and_std))
        else:
            # Levels are stored case-folded, so only those that a file can spell as numbers are normalized.
            numeric_levels = [level for level in levels if normalize_level(level).lstrip("-")[:1].isdigit()]
            facts[name] = {"type": "category", "levels": numeric_levels, "concept": ""}
            if levels:
                fact_statistics[name] = _make_statistics("", None)
    series_statistics = {
        modality["name"]: [_make_statistics(item["unit"], _estimate_percentiles(item)) for item in layout["series"]]
        for modality in spec["views"]
        if (layout := modality["layout"])
    }
    return (
        {"facts": facts, "fact_statistics": fact_statistics, "series_statistics": series_statistics}
        | {"variables": None, "withheld_variables": [], "renames": {}, "stay_count": 0, "modality_coverage": {}}
        | {"units": {}, "same_unit": [], "separate_units": []}
    )


def _estimate_percentiles(series: JsonObject) -> np.ndarray | None:
    if series["kind"] != "samples" or series["median"] <= 0:
        return None
    if len(series["values"]) <= 2:  # fixed limits or z-scores, which hold no percentiles
        return _estimate_normal_percentiles(series["mean"], series["sd"])
    return np.interp(0.5 + _RANGE_Z_SCORES / _PANEL_Z_SCORE_SPAN, series["heights"], series["values"])


def _estimate_normal_percentiles(mean: float, std: float) -> np.ndarray | None:
    """Return None unless 0 < `std` < `mean`: a wider variable is skewed, so these two give no percentiles."""
    return mean + _RANGE_Z_SCORES * std if 0 < std < mean else None


def _make_statistics(unit: str, percentiles: np.ndarray | None) -> JsonObject:
    value_range = None
    if percentiles is not None:
        minimum, maximum, *stay_percentiles = percentiles.clip(0).tolist()
        value_range = {"minimum": minimum, "maximum": maximum, "stay_percentiles": stay_percentiles}
    return {"unit": unit, "coverage": None, "range": value_range}
